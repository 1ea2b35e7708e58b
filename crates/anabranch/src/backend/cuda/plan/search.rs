//! Finds a plan among the libraries' candidates: a stored one, the first that is right, or the fastest.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::choices::{Choice, Listing, Place};
use super::classes::{Classes, bucket};
use super::own::Own;
use super::probe::{Probe, Trial};
use super::refusal::unless_refused;
use super::sample::Sample;
use super::sources::{Candidate, SOURCES, Source, is_trusted};
use super::stages::{Route, could_round_early};
use super::{GpuPlan, Method};
use crate::backend::cuda::{Context, Queue, libraries};
use crate::backend::library::PlanRequest;
use crate::backend::{Scratch, Work};
use crate::base::config::Tuning;
use crate::base::error::{ErrorKind, Outcome, unsupported};

/// The most memory for the operands of a probe that only verifies, and for one that also times.
const VERIFYING_MEMORY: usize = 256 << 20;
const TUNING_MEMORY: usize = 1 << 30;
/// A candidate that needs a larger workspace is not timed.
const TUNING_WORKSPACE: usize = 2 << 30;
/// The plain routine takes about a millisecond over so many terms, and is then better than a guess.
const FEW_TERMS: usize = 1 << 28;
/// Part of the key of a stored choice. It changes whenever older choices must not be used.
const FORMAT: u32 = 3;

/// Which candidate a search looks for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effort {
    /// The first that is right.
    First,
    /// A stored one, or else the first that is right.
    Stored,
    /// A stored one, or else the fastest.
    Fastest,
}

#[derive(Clone)]
pub(super) struct Found {
    pub plan: Arc<GpuPlan>,
    pub choice: Choice,
    /// Whether it was timed against others, in this run or an earlier one.
    pub is_tuned: bool,
    /// Whether it gives the same bits each time.
    pub is_deterministic: bool,
}

pub(super) struct Search<'a> {
    queue: &'a Queue,
    request: &'a PlanRequest,
    scratch: &'a dyn Scratch,
    classes: &'a Classes,
    stopwatch: &'a Mutex<()>,
    /// The size of a probe or a workspace that there was no memory for.
    lacked: Cell<Option<usize>>,
    /// Whether a candidate for the problem has been wrong, in this search or an earlier one.
    pub is_suspect: Cell<bool>,
}

impl<'a> Search<'a> {
    /// The caller has `queue` to itself, with its context current.
    pub fn new(
        queue: &'a Queue,
        request: &'a PlanRequest,
        scratch: &'a dyn Scratch,
        classes: &'a Classes,
        stopwatch: &'a Mutex<()>,
    ) -> Self {
        let (lacked, is_suspect) = (None.into(), false.into());
        Self { queue, request, scratch, classes, stopwatch, lacked, is_suspect }
    }

    /// If memory is too short to try the candidates, this fails unless it `may_make_do` without them.
    pub fn run(&self, effort: Effort, may_make_do: bool) -> Outcome<Found> {
        let Some(own) = self.own(self.request.workspace_limit == usize::MAX)? else {
            return self.ask_libraries(effort, may_make_do);
        };
        // cuDNN compiles for a second, so it is tried only where the caller has asked for tuning.
        let problem = &self.request.problem;
        if effort != Effort::Fastest
            || !matches!(problem.work, Work::Attention(_))
            || !is_trusted(problem)
        {
            return Ok(own);
        }
        match self.ask_libraries(effort, may_make_do) {
            Ok(found) if found.choice == Choice::Plain => Ok(own),
            Err(cause) if matches!(*cause, ErrorKind::LibraryUnavailable { .. }) => Ok(own),
            found => found,
        }
    }

    /// Our routine for tensor cores, if one suits.
    fn own(&self, has_workspace: bool) -> Outcome<Option<Found>> {
        let context = &self.queue.context;
        Ok(Own::new(context, &self.request.problem, has_workspace)?.map(|own| Found {
            plan: Arc::new(GpuPlan::new(context, self.request, Method::Own(own))),
            choice: Choice::Own { has_workspace },
            is_tuned: false,
            is_deterministic: true,
        }))
    }

    fn ask_libraries(&self, effort: Effort, may_make_do: bool) -> Outcome<Found> {
        let problem = &self.request.problem;
        self.queue.context.load_plain_kernels(&problem.work)?;
        if !is_trusted(problem) {
            return Ok(self.plain());
        }
        // A library that is missing is an error, rather than a reason to be slow without a word.
        let versions = self.versions()?;
        if effort != Effort::First
            && let Some(found) = self.recall(&versions)?
        {
            return Ok(found);
        }
        if self.may_share(effort)
            && let Some(found) = self.first_of_bucket()?
        {
            return Ok(found);
        }
        let key = (effort == Effort::Fastest).then(|| self.key(&versions, self.request.tuning));
        let found = self.among_candidates(self.request, key.as_deref())?;
        match self.lacked.get() {
            Some(bytes) if !may_make_do && !found.is_tuned => Err(self.scratch.lack(bytes)),
            _ => Ok(found),
        }
    }

    /// Whether the search may build on those for other row counts. Its outcome then depends on which came
    /// before, so it may not if it must be the same in every run, or be found again.
    fn may_share(&self, effort: Effort) -> bool {
        let PlanRequest { ref problem, tuning, workspace_limit } = *self.request;
        effort == Effort::Stored
            && tuning != Tuning::Deterministic
            && workspace_limit == usize::MAX
            && Probe::fits(problem, VERIFYING_MEMORY)
            && bucket(problem).is_some()
    }

    /// Whether the candidates could be timed, given enough memory.
    pub fn can_tune(&self) -> bool {
        is_trusted(&self.request.problem) && Probe::fits(&self.request.problem, TUNING_MEMORY)
    }

    /// `found`, or a plan with a smaller workspace if there is no room for that one's.
    pub fn shrink_to_fit(&self, mut found: Found) -> Outcome<Found> {
        let mut asked = *self.request;
        while let Some(room) = self.scratch.room_if_short_of(found.plan.workspace_bytes())? {
            if let Some(own) = self.own(false)? {
                return Ok(own);
            }
            asked = asked.smaller(room);
            found = self.among_candidates(&asked, None)?;
        }
        if found.choice == Choice::Plain && self.lacked.get().is_some() {
            let work = &self.request.problem.work;
            log::warn!("for lack of memory, {work:?} keeps the plain routine, which is slow");
        }
        Ok(found)
    }

    /// The plan of an earlier search on this device, which needs no probe.
    pub fn rebuild(&self, choice: Choice) -> Outcome<Found> {
        let work = &self.request.problem.work;
        let lost = || unsupported(format!("the library no longer offers the plan for {work:?}"));
        match choice {
            Choice::Plain => Ok(self.plain()),
            Choice::Own { has_workspace } => self.own(has_workspace)?.ok_or_else(lost),
            Choice::Library(place) => self.at(place)?.ok_or_else(lost),
        }
    }

    /// The first candidate for `asked` that is right or, given a `key` to store it under, the fastest.
    fn among_candidates(&self, asked: &PlanRequest, key: Option<&str>) -> Outcome<Found> {
        let problem = &asked.problem;
        let fits =
            Probe::fits(problem, if key.is_some() { TUNING_MEMORY } else { VERIFYING_MEMORY });
        let probe = if fits { Probe::new(self.queue, problem, self.scratch)? } else { None };
        self.lacked.set((fits && probe.is_none()).then(|| Sample::bytes(problem)));
        match (&probe, key) {
            (Some(probe), Some(key)) => self.fastest(probe, key),
            (None, _) if self.is_suspect.get() || problem.work.all_terms() <= FEW_TERMS => {
                Ok(self.plain())
            }
            (probe, _) => self.first(asked, probe.as_ref()),
        }
    }

    fn plain(&self) -> Found {
        log::debug!("the plain routine takes {:?}", self.request);
        let plan = Arc::new(GpuPlan::new(&self.queue.context, self.request, Method::Plain));
        Found { plan, choice: Choice::Plain, is_tuned: false, is_deterministic: true }
    }

    /// All that the candidates and their times depend on, apart from the request.
    fn versions(&self) -> Outcome<String> {
        let Context { properties, library_path, without, .. } = &*self.queue.context;
        let mut handles = self.queue.handles.lock();
        let versions = match self.request.problem.work {
            Work::Matmul(_) => [Some(&handles.cublas_lt(self.queue)?.library.version), None],
            _ => {
                let cudnn = handles.cudnn(self.queue)?.library;
                [Some(&cudnn.version), Some(&cudnn.cublas_lt(library_path)?.version)]
            }
        };
        let driver = &libraries::driver(library_path)?.version;
        let gpu = (&properties.name, properties.multiprocessors, driver, without.bf16);
        Ok(format!("{} {gpu:?} {versions:?}", env!("CARGO_PKG_VERSION")))
    }

    /// What a search in the mode `tuning` stores its choice under.
    fn key(&self, versions: &str, tuning: Tuning) -> String {
        let tuning = if tuning == Tuning::Adaptive { Tuning::Quick } else { tuning };
        format!("{FORMAT} {versions} {:?} {SOURCES:?}", PlanRequest { tuning, ..*self.request })
    }

    /// The plan that an earlier search verified, chose and stored.
    fn recall(&self, versions: &str) -> Outcome<Option<Found>> {
        let modes: &[Tuning] = match self.request.tuning {
            Tuning::Off | Tuning::Deterministic => &[],
            _ if !self.queue.context.disk_cache.may_have("plans") => &[],
            Tuning::Thorough => &[Tuning::Thorough],
            _ => &[Tuning::Thorough, Tuning::Quick, Tuning::Stored],
        };
        for &tuning in modes {
            let stored = self.queue.context.disk_cache.get("plans", &self.key(versions, tuning));
            let Some(&[source, index]) = stored.as_deref() else { continue };
            let workspace_limit = self.request.workspace_limit;
            let place = Place { source, index, tuning, workspace_limit, listing: Listing::ALL };
            if let Some(found) = self.at(place)? {
                return Ok(Some(Found { is_tuned: true, ..found }));
            }
        }
        Ok(None)
    }

    /// Builds the candidate at `place`, if there is one.
    fn at(&self, place: Place) -> Outcome<Option<Found>> {
        let Place { source, tuning, workspace_limit, listing, .. } = place;
        let asked = PlanRequest { tuning, workspace_limit, ..*self.request };
        let candidates = self.candidates(&asked, source, listing)?;
        let candidate = candidates.iter().find(|(other, _)| *other == place);
        candidate.map_or(Ok(None), |(_, candidate)| self.build(place, candidate))
    }

    /// The first candidate that builds and, if there is a probe, is right.
    fn first(&self, asked: &PlanRequest, probe: Option<&Probe>) -> Outcome<Found> {
        for (number, source, listing) in listings(false) {
            let needs_proof = source.route == Route::Fused && could_round_early(&asked.problem);
            if needs_proof && probe.is_none() {
                continue;
            }
            for (place, candidate) in self.candidates(asked, number, listing)? {
                let Some(found) = self.build(place, &candidate)? else { continue };
                let verify = |trial: &Trial| self.verify(trial, source, &candidate);
                if probe.map_or(Ok(Some(true)), |probe| self.try_out(probe, &found.plan, verify))?
                    == Some(true)
                {
                    return Ok(found);
                }
            }
        }
        Ok(self.plain())
    }

    /// The first candidate for the bucket that is right, which takes a probe only if its class has no
    /// verdict. `None` if there is none, or if one cannot be tried: the next may be far slower than what the
    /// library suggests for the problem itself.
    fn first_of_bucket(&self) -> Outcome<Option<Found>> {
        let (problem, mut probe) = (&self.request.problem, None);
        for (number, source, listing) in listings(true) {
            for (place, candidate) in self.candidates(self.request, number, listing)? {
                let Some(class) = candidate.class(problem, source.route) else { return Ok(None) };
                let verdict = self.classes.verdict(&class);
                if verdict == Some(false) {
                    self.is_suspect.set(true);
                    continue;
                }
                let Some(found) = self.build(place, &candidate)? else { return Ok(None) };
                if verdict == Some(true) {
                    return Ok(Some(found));
                }
                if probe.is_none() {
                    probe = Probe::new(self.queue, problem, self.scratch)?;
                }
                let Some(probe) = &probe else { return Ok(None) };
                let verify = |trial: &Trial| self.verify(trial, source, &candidate);
                let Some(is_right) = self.try_out(probe, &found.plan, verify)? else {
                    return Ok(None);
                };
                self.classes.note(class, problem, is_right);
                if is_right {
                    return Ok(Some(found));
                }
            }
        }
        Ok(None)
    }

    /// The fastest candidate that is right, of those that there is time for. It is stored under `key`.
    fn fastest(&self, probe: &Probe, key: &str) -> Outcome<Found> {
        let thorough = self.request.tuning == Tuning::Thorough;
        let patience = Duration::from_secs(if thorough { 30 } else { 1 });
        // The time counts from the first candidate that is right, by when the library has loaded.
        let mut deadline = None;
        let mut best: Option<(Duration, [u8; 2], Found)> = None;
        'sources: for (number, source) in (0..).zip(&SOURCES) {
            let is_needless = source.route == Route::Apart && !self.request.problem.has_epilogue();
            if best.is_some() && (is_needless || source.is_last_resort()) {
                continue;
            }
            // How many more to try of those that are ready to run, and of those that must compile.
            let mut allowance = match (thorough, source.route) {
                (true, Route::Fused) => [usize::MAX, 8],
                (false, Route::Fused) => [12, 0],
                _ => [3, 0],
            };
            let mut first_trial = None::<Instant>;
            for (place, candidate) in self.candidates(self.request, number, Listing::ALL)? {
                let left = &mut allowance[usize::from(candidate.compiles())];
                if first_trial.is_some_and(|ended| ended.elapsed() > patience) {
                    break;
                }
                if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                    break 'sources;
                }
                let found = if *left > 0 { self.build(place, &candidate)? } else { None };
                let Some(found) = found.filter(|it| it.plan.workspace_bytes() <= TUNING_WORKSPACE)
                else {
                    continue;
                };
                let time_if_right = |trial: &Trial| {
                    let is_right = self.verify(trial, source, &candidate)?;
                    is_right.then(|| self.time(trial)).transpose()
                };
                let time = self.try_out(probe, &found.plan, time_if_right)?.flatten();
                first_trial.get_or_insert_with(Instant::now);
                let Some(time) = time else { continue };
                log::trace!("{candidate} from {source:?} takes {time:?}");
                *left -= 1;
                deadline.get_or_insert(Instant::now() + patience);
                if best.as_ref().is_none_or(|(least, ..)| time < *least) {
                    best = Some((time, [place.source, place.index], found));
                }
            }
        }
        let Some((time, choice, found)) = best else { return Ok(self.plain()) };
        log::debug!("{:?} takes {time:?} with choice {choice:?}", self.request);
        if self.lacked.get().is_none() {
            self.queue.context.disk_cache.put("plans", key, &choice);
        }
        Ok(Found { is_tuned: true, ..found })
    }

    /// What the source with this number suggests when `asked`, less what the request's mode rules out.
    fn candidates(
        &self,
        asked: &PlanRequest,
        source: u8,
        listing: Listing,
    ) -> Outcome<Vec<(Place, Candidate)>> {
        let Some(from) = SOURCES.get(usize::from(source)) else { return Ok(Vec::new()) };
        let list = || from.candidates(self.queue, asked, listing, self.classes);
        let all = unless_refused(self.queue, list)?;
        let PlanRequest { tuning, workspace_limit, .. } = *asked;
        let place = |index| Place { source, index, tuning, workspace_limit, listing };
        let may_vary = !matches!(self.request.tuning, Tuning::Stored | Tuning::Deterministic);
        let placed = (0..=u8::MAX).map(place).zip(all.unwrap_or_default());
        Ok(placed.filter(|(_, candidate)| may_vary || candidate.is_deterministic()).collect())
    }

    fn build(&self, place: Place, candidate: &Candidate) -> Outcome<Option<Found>> {
        let plan = unless_refused(self.queue, || candidate.build(self.queue, self.request))?;
        let plan = plan.flatten().filter(|plan| plan.workspace_bytes() <= place.workspace_limit);
        Ok(plan.map(|plan| Found {
            plan: Arc::new(plan),
            choice: Choice::Library(place),
            is_tuned: false,
            is_deterministic: candidate.is_deterministic(),
        }))
    }

    /// `None` if the plan refuses to run, or there is no memory for its workspace.
    fn try_out<R>(
        &self,
        probe: &Probe,
        plan: &GpuPlan,
        test: impl Fn(&Trial) -> Outcome<R>,
    ) -> Outcome<Option<R>> {
        let Some(trial) = probe.trial(plan, self.scratch)? else {
            self.lacked.set(Some(plan.workspace_bytes()));
            return Ok(None);
        };
        unless_refused(self.queue, || test(&trial))
    }

    fn verify(&self, trial: &Trial, source: &Source, candidate: &Candidate) -> Outcome<bool> {
        let is_right = trial.is_right()?;
        if !is_right {
            self.is_suspect.set(true);
            log::debug!("{candidate} from {source:?} is wrong for {:?}", self.request.problem);
        }
        Ok(is_right)
    }

    fn time(&self, trial: &Trial) -> Outcome<Duration> {
        let _alone = self.stopwatch.lock();
        trial.time()
    }
}

/// Each source with its number and what to ask it for, in the order of a search for the first that is right.
fn listings(of_bucket: bool) -> impl Iterator<Item = (u8, &'static Source, Listing)> {
    let all = (0..).zip(&SOURCES).map(|(number, source)| (number, source, false));
    [(0, &SOURCES[0], true)].into_iter().chain(all).map(move |(number, source, only_first)| {
        (number, source, Listing { only_first, of_bucket })
    })
}
