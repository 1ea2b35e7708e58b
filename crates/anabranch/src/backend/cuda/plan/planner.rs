//! Gives each request one plan for as long as the device is open.
//!
//! Plans differ in their last bits, so a request keeps the first that it is given. Plans are large and
//! their caches evict them, but the [`Choices`] say how to build the same ones again.

use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::{Condvar, Mutex};

use super::GpuPlan;
use super::choices::Choices;
use super::classes::Classes;
use super::search::{Effort, Found, Search};
use crate::backend::cuda::Queue;
use crate::backend::library::{Occasion, PlanRequest};
use crate::backend::{Problem, Scratch, Work};
use crate::base::config::Tuning;
use crate::base::error::Outcome;

/// How many plans of each sort are kept. A convolution's takes about 70 KiB, and a product's about 2.
const MOST_PRODUCTS: NonZeroUsize = NonZeroUsize::new(8192).unwrap();
const MOST_CONVOLUTIONS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// How many requests' choices are remembered. Each takes 32 bytes.
const MOST_CHOICES: usize = 1 << 18;

pub(crate) struct Planner {
    products: Mutex<LruCache<PlanRequest, Found>>,
    convolutions: Mutex<LruCache<PlanRequest, Found>>,
    choices: Mutex<Choices>,
    classes: Classes,
    /// The problems that a candidate has got wrong, for which none is taken on trust.
    suspects: Mutex<LruCache<Problem, ()>>,
    /// The requests that are being tuned. Another thread that would tune one of them waits for the result.
    tuning: Mutex<Vec<PlanRequest>>,
    tuned: Condvar,
    /// Held while one candidate is timed, since two at once would spoil each other's times.
    stopwatch: Mutex<()>,
}

/// The right to tune a request.
struct Turn<'a>(&'a Planner, &'a PlanRequest);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.tuning.lock().retain(|other| other != self.1);
        self.0.tuned.notify_all();
    }
}

impl Planner {
    pub fn new() -> Self {
        Self {
            products: Mutex::new(LruCache::sparse(MOST_PRODUCTS)),
            convolutions: Mutex::new(LruCache::sparse(MOST_CONVOLUTIONS)),
            choices: Mutex::new(Choices::new(MOST_CHOICES)),
            classes: Classes::new(),
            suspects: Mutex::new(LruCache::sparse(MOST_PRODUCTS)),
            tuning: Mutex::default(),
            tuned: Condvar::new(),
            stopwatch: Mutex::default(),
        }
    }

    fn cache(&self, request: &PlanRequest) -> &Mutex<LruCache<PlanRequest, Found>> {
        match request.problem.work {
            Work::Matmul(_) => &self.products,
            _ => &self.convolutions,
        }
    }

    fn cached(&self, request: &PlanRequest) -> Option<Found> {
        self.cache(request).lock().get(request).cloned()
    }

    /// The request's plan, if it is in the cache.
    pub fn known(&self, request: &PlanRequest) -> Option<Arc<GpuPlan>> {
        self.cache(request).lock().get(request).map(|found| found.plan.clone())
    }

    /// The request's plan, which is searched for if it has none. The caller has `queue` to itself, with
    /// its context current.
    pub fn plan(
        &self,
        queue: &Queue,
        request: &PlanRequest,
        occasion: Occasion,
        scratch: &dyn Scratch,
    ) -> Outcome<Arc<GpuPlan>> {
        let tunes = request.is_tuned_on(occasion);
        let _turn = tunes.then(|| self.turn(request));
        let search = Search::new(queue, request, scratch, &self.classes, &self.stopwatch);
        search.is_suspect.set(self.suspects.lock().contains(&request.problem));
        let plan = self.settle(&search, request, occasion).and_then(|kept| {
            // The request keeps a plan that it had before, so a better one can only serve later runs.
            let is_too_late = tunes && occasion == Occasion::Prepare && !kept.is_tuned;
            if is_too_late && search.can_tune() && queue.context.disk_cache.has_folder() {
                search.run(Effort::Fastest, false)?;
            }
            Ok(kept.plan)
        });
        if search.is_suspect.get() {
            self.suspects.lock().put(request.problem, ());
        }
        plan
    }

    fn turn<'a>(&'a self, request: &'a PlanRequest) -> Turn<'a> {
        let mut tuning = self.tuning.lock();
        self.tuned.wait_while(&mut tuning, |tuning| tuning.contains(request));
        tuning.push(*request);
        Turn(self, request)
    }

    /// The plan that the request has had before, or else a new one. Of several threads that search at
    /// once, all take the plan of the first to finish.
    fn settle(&self, search: &Search, request: &PlanRequest, occasion: Occasion) -> Outcome<Found> {
        loop {
            if let Some(found) = self.cached(request) {
                return Ok(found);
            }
            let (earlier, is_full) = {
                let choices = self.choices.lock();
                (choices.get(request), choices.is_full())
            };
            let found = match earlier {
                Some(choice) => search.rebuild(choice)?,
                // This choice will not be remembered, so it must be one that a later search makes again.
                None if is_full => return Ok(self.keep(request, search.run(Effort::First, false)?)),
                None => self.choose(search, request, occasion)?,
            };
            if self.choices.lock().insert(request, found.choice) {
                return Ok(self.keep(request, found));
            }
        }
    }

    /// A plan for a request that has never had one.
    fn choose(&self, search: &Search, request: &PlanRequest, occasion: Occasion) -> Outcome<Found> {
        let effort = if request.is_tuned_on(occasion) { Effort::Fastest } else { Effort::Stored };
        let found = match self.tuned_in_another_mode(request) {
            Some(found) => found,
            // A call should run in whatever memory there is. `prepare` can be repeated when there is more.
            None => search.run(effort, occasion != Occasion::Prepare)?,
        };
        search.shrink_to_fit(found)
    }

    /// What the default mode would otherwise have to find on disk and build again.
    fn tuned_in_another_mode(&self, request: &PlanRequest) -> Option<Found> {
        let modes =
            (request.tuning == Tuning::Stored).then_some([Tuning::Thorough, Tuning::Quick])?;
        let cached = |tuning| self.cached(&PlanRequest { tuning, ..*request });
        modes.into_iter().filter_map(cached).find(|found| found.is_tuned && found.is_deterministic)
    }

    fn keep(&self, request: &PlanRequest, found: Found) -> Found {
        let mut cache = self.cache(request).lock();
        if let Some(kept) = cache.get(request) {
            return kept.clone();
        }
        let evicted = cache.push(*request, found.clone());
        drop(cache);
        drop(evicted);
        found
    }
}
