//! Finds a plan among the libraries' candidates: the first that is right, or the fastest.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::Plan;
use super::probe::{Probe, Trial};
use super::sources::{Candidate, SOURCES, Source, is_trusted};
use super::stages::{Route, could_round_early};
use crate::backend::cuda::{Context, Queue, libraries};
use crate::backend::library::PlanRequest;
use crate::backend::{Scratch, Work};
use crate::base::config::Tuning;
use crate::base::error::{ErrorKind, Outcome};

/// The most memory for the operands of a probe that only verifies, and for one that also times.
const VERIFYING_MEMORY: usize = 256 << 20;
const TUNING_MEMORY: usize = 1 << 30;
/// A candidate that needs a larger workspace is not timed.
const TUNING_WORKSPACE: usize = 2 << 30;
/// The plain routine takes about a millisecond over so many terms, and is then better than a guess.
const FEW_TERMS: usize = 1 << 28;
/// Part of the key of a stored choice. It changes whenever older choices must not be used.
const FORMAT: u32 = 3;

/// Whether a better plan may yet be found.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standing {
    /// There was too little memory to try the candidates.
    Provisional,
    /// It has not been timed against others.
    Untuned,
    Final,
}

pub(super) struct Search<'a> {
    queue: &'a Queue,
    request: &'a PlanRequest,
    scratch: &'a dyn Scratch,
    was_short_of_memory: Cell<bool>,
    /// Whether a candidate for the problem has been wrong, in this search or an earlier one.
    pub is_suspect: Cell<bool>,
}

impl<'a> Search<'a> {
    /// The caller has `queue` to itself, with its context current.
    pub fn new(queue: &'a Queue, request: &'a PlanRequest, scratch: &'a dyn Scratch) -> Self {
        Self {
            queue,
            request,
            scratch,
            was_short_of_memory: false.into(),
            is_suspect: false.into(),
        }
    }

    /// A plan, or `None` if the caller `has_one` and nothing better can be found now.
    pub fn run(&self, has_one: bool) -> Outcome<(Option<Plan>, Standing)> {
        let (context, PlanRequest { problem, tuning, .. }) = (&self.queue.context, self.request);
        context.load_plain_kernels(&problem.work)?;
        if !is_trusted(problem) {
            return Ok((Some(self.plain()), Standing::Final));
        }
        // A library that is missing is an error, rather than a reason to be slow without a word.
        let key = self.key()?;
        if let Some(plan) = self.recall(&key)? {
            return Ok((Some(plan), Standing::Final));
        }
        let times = matches!(tuning, Tuning::Quick | Tuning::Thorough);
        let fits = Probe::fits(problem, if times { TUNING_MEMORY } else { VERIFYING_MEMORY });
        let probe = if fits { Probe::new(self.queue, problem, self.scratch)? } else { None };
        self.was_short_of_memory.set(fits && probe.is_none());
        let plan = match &probe {
            Some(probe) if times => Some(self.fastest(probe, &key)?),
            Some(probe) => Some(self.first(Some(probe))?),
            None if has_one => None,
            None if self.is_suspect.get() || problem.work.all_terms() <= FEW_TERMS => {
                Some(self.plain())
            }
            None => Some(self.first(None)?),
        };
        let standing = if times { Standing::Final } else { Standing::Untuned };
        Ok((plan, if self.was_short_of_memory.get() { Standing::Provisional } else { standing }))
    }

    fn plain(&self) -> Plan {
        log::debug!("the plain routine takes {:?}", self.request);
        Plan::new(&self.queue.context, self.request, None)
    }

    /// All that the candidates and their times depend on.
    fn key(&self) -> Outcome<String> {
        let Context { properties, library_path, without, .. } = &*self.queue.context;
        let mut handles = self.queue.handles.lock();
        let versions = match self.request.problem.work {
            Work::Matmul(_) => [Some(&handles.cublas_lt(self.queue)?.library.version), None],
            _ => {
                let cudnn = handles.cudnn(self.queue)?.library;
                [Some(&cudnn.version), Some(&cudnn.cublas_lt(library_path)?.version)]
            }
        };
        let mut request = *self.request;
        if request.tuning == Tuning::Adaptive {
            request.tuning = Tuning::Quick;
        }
        let driver = &libraries::driver(library_path)?.version;
        let gpu = (&properties.name, properties.multiprocessors, driver, without.bf16);
        let release = env!("CARGO_PKG_VERSION");
        Ok(format!("{FORMAT} {release} {gpu:?} {versions:?} {request:?} {SOURCES:?}"))
    }

    /// The plan that an earlier search verified, chose and stored.
    fn recall(&self, key: &str) -> Outcome<Option<Plan>> {
        if matches!(self.request.tuning, Tuning::Off | Tuning::Deterministic) {
            return Ok(None);
        }
        let choice = self.queue.context.disk_cache.get("plans", key);
        let Some(&[source, index]) = choice.as_deref() else { return Ok(None) };
        let Some(source) = SOURCES.get(usize::from(source)) else { return Ok(None) };
        self.candidates(source, false)?
            .get(usize::from(index))
            .map_or(Ok(None), |one| self.build(one))
    }

    /// The first candidate that builds and, if there is a probe, is right.
    fn first(&self, probe: Option<&Probe>) -> Outcome<Plan> {
        let all = SOURCES.iter().map(|source| (source, false));
        for (source, only_first) in [(&SOURCES[0], true)].into_iter().chain(all) {
            let needs_proof =
                source.route == Route::Fused && could_round_early(&self.request.problem);
            if needs_proof && probe.is_none() {
                continue;
            }
            for candidate in self.candidates(source, only_first)? {
                let Some(plan) = self.build(&candidate)? else { continue };
                let verify = |trial: &Trial| self.verify(trial, source, &candidate);
                if probe.map_or(Ok(Some(true)), |probe| self.try_out(probe, &plan, verify))?
                    == Some(true)
                {
                    return Ok(plan);
                }
            }
        }
        Ok(self.plain())
    }

    /// The fastest candidate that is right, of those that there is time for. It is stored under `key`.
    fn fastest(&self, probe: &Probe, key: &str) -> Outcome<Plan> {
        let thorough = self.request.tuning == Tuning::Thorough;
        let patience = Duration::from_secs(if thorough { 30 } else { 1 });
        // The time counts from the first candidate that is right, by when the library has loaded.
        let mut deadline = None;
        let mut best: Option<(Duration, [u8; 2], Plan)> = None;
        'sources: for (place, source) in (0..).zip(&SOURCES) {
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
            for (index, candidate) in (0..=u8::MAX).zip(self.candidates(source, false)?) {
                let left = &mut allowance[usize::from(candidate.compiles())];
                if first_trial.is_some_and(|ended| ended.elapsed() > patience) {
                    break;
                }
                if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                    break 'sources;
                }
                let plan = if *left > 0 { self.build(&candidate)? } else { None };
                let Some(plan) = plan.filter(|plan| plan.workspace_bytes() <= TUNING_WORKSPACE)
                else {
                    continue;
                };
                let time_if_right = |trial: &Trial| match self.verify(trial, source, &candidate)? {
                    true => trial.time().map(Some),
                    false => Ok(None),
                };
                let time = self.try_out(probe, &plan, time_if_right)?.flatten();
                first_trial.get_or_insert_with(Instant::now);
                let Some(time) = time else { continue };
                log::trace!("{candidate} from {source:?} takes {time:?}");
                *left -= 1;
                deadline.get_or_insert(Instant::now() + patience);
                if best.as_ref().is_none_or(|(least, ..)| time < *least) {
                    best = Some((time, [place, index], plan));
                }
            }
        }
        let Some((time, choice, plan)) = best else { return Ok(self.plain()) };
        log::debug!("{:?} takes {time:?} with choice {choice:?}", self.request);
        if !self.was_short_of_memory.get() {
            self.queue.context.disk_cache.put("plans", key, &choice);
        }
        Ok(plan)
    }

    fn candidates(&self, source: &Source, only_first: bool) -> Outcome<Vec<Candidate>> {
        let candidates = source.candidates(self.queue, self.request, only_first);
        Ok(self.unless_refused(candidates)?.unwrap_or_default())
    }

    fn build(&self, candidate: &Candidate) -> Outcome<Option<Plan>> {
        Ok(self.unless_refused(candidate.build(self.queue, self.request))?.flatten())
    }

    /// `None` if the plan refuses to run, or there is no memory for its workspace.
    fn try_out<R>(
        &self,
        probe: &Probe,
        plan: &Plan,
        test: impl FnOnce(&Trial) -> Outcome<R>,
    ) -> Outcome<Option<R>> {
        let Some(trial) = probe.trial(plan, self.scratch)? else {
            self.was_short_of_memory.set(true);
            return Ok(None);
        };
        self.unless_refused(test(&trial))
    }

    fn verify(&self, trial: &Trial, source: &Source, candidate: &Candidate) -> Outcome<bool> {
        let is_right = trial.is_right()?;
        if !is_right {
            self.is_suspect.set(true);
            log::debug!("{candidate} from {source:?} is wrong for {:?}", self.request.problem);
        }
        Ok(is_right)
    }

    /// Turns a library's refusal into `None`. A lack of memory and a fault of the device stay errors.
    fn unless_refused<T>(&self, outcome: Outcome<T>) -> Outcome<Option<T>> {
        outcome.map(Some).or_else(|cause| {
            let is_refusal = matches!(
                *cause,
                ErrorKind::Driver { .. }
                    | ErrorKind::Unsupported { .. }
                    | ErrorKind::LibraryUnavailable { .. }
            );
            if !is_refusal || self.queue.context.may_lack_memory(&cause) {
                return Err(cause);
            }
            log::trace!("a candidate is refused: {cause}");
            self.queue.synchronize().map(|()| None)
        })
    }
}
