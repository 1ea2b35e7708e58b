//! A device's chains, and when another is worth building or patching.
//!
//! Building costs about three times as much as issuing the same operations eagerly. So it is paid for
//! out of a credit, which a timeline that thrashes the cache uses up. Its runs are then issued eagerly.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use lru::LruCache;

use super::runs::LIBRARY_COST;
use crate::backend::{Backend, Chain, Step};
use crate::base::sync::{Mutex, Rank};

/// The most steps in all of a device's chains.
pub(super) const MOST_STEPS: usize = 8192;
/// About what a GPU's driver takes for a chain, and for each of its steps.
const CHAIN_BYTES: usize = 100 << 10;
const STEP_BYTES: usize = 3 << 10;
/// The most chains for one run.
const MOST_VARIANTS: usize = 64;
/// The credit that building one step takes. Each operation that is held earns 1.
const PRICE: usize = 256;
/// What replaying one step earns, which is less than half of the time that it saves.
const REWARD: usize = 24;
const MOST_CREDIT: usize = 2048 * PRICE;
/// Patching a library call takes the host as long as so many launches.
const PATCH_COST: usize = LIBRARY_COST + 2;

/// A timeline, and the hash of one of its runs.
pub(super) type Key = (u32, u64);

pub(in crate::runtime::timelines) struct Chains {
    by_run: Mutex<LruCache<Key, Variants>>,
    totals: Arc<Totals>,
}

/// The layers of a model make the same run on different weights. Library calls are slow to patch, so such
/// a run has a chain for each layer. They are in the order of their last use.
type Variants = VecDeque<(Chain, Share)>;

#[derive(Default)]
struct Totals {
    chains: AtomicUsize,
    steps: AtomicUsize,
}

/// A chain's part of the totals.
struct Share {
    totals: Arc<Totals>,
    steps: usize,
}

/// What a timeline may still spend on building.
pub(super) struct Credit(usize);

/// A chain that is ready to replay the steps that it was prepared for. All of its run's chains are out of the cache
/// until this is dropped, so no other thread patches them.
pub(super) struct Prepared<'a> {
    cache: &'a Chains,
    key: Key,
    variants: Variants,
    /// How many steps were patched, or `None` if the chain is new.
    pub patched: Option<usize>,
}

impl Chains {
    pub fn new() -> Self {
        Self { by_run: Mutex::new(Rank::Leaf, LruCache::unbounded()), totals: Arc::default() }
    }

    /// An estimate of the device memory that a GPU's driver needs for the chains.
    pub fn bytes(&self) -> usize {
        self.totals.chains.load(Relaxed) * CHAIN_BYTES
            + self.totals.steps.load(Relaxed) * STEP_BYTES
    }

    /// Drops the chains of one timeline, or of all.
    pub fn clear(&self, timeline: Option<u32>) {
        let mut by_run = self.by_run.lock();
        let keys = by_run.iter().map(|(key, _)| *key);
        let keys =
            Vec::from_iter(keys.filter(|key| timeline.is_none_or(|timeline| timeline == key.0)));
        let removed = Vec::from_iter(keys.iter().map(|key| by_run.pop(key)));
        drop(by_run);
        drop(removed);
    }

    /// A chain for `steps`, which are the run of this key. `None` if they are to be issued eagerly.
    pub(super) fn prepare(
        &self,
        backend: &Backend,
        key: Key,
        steps: &[Step],
        credit: &mut Credit,
    ) -> Option<Prepared<'_>> {
        credit.earn(steps.len());
        let _unstalled = backend.keep_unstalled()?;
        let variants = self.by_run.lock().get_mut(&key).map(std::mem::take).unwrap_or_default();
        let mut prepared = Prepared { cache: self, key, variants, patched: None };
        let price = steps.len() * PRICE;
        let can_build = credit.0 >= price && prepared.variants.len() < MOST_VARIANTS;
        let made = match take(&mut prepared.variants, steps, can_build) {
            Some((mut chain, share)) => backend.patch(&mut chain, steps).map(|count| {
                prepared.patched = Some(count);
                (chain, share)
            }),
            None if can_build => {
                credit.0 -= price;
                let share = self.make_room(steps.len())?;
                backend.chain(steps).map(|chain| (chain, share))
            }
            None => return None,
        };
        let made =
            made.inspect_err(|cause| log::debug!("a run is issued eagerly: {cause}")).ok()?;
        prepared.variants.push_back(made);
        credit.earn(steps.len() * REWARD);
        Some(prepared)
    }

    /// Counts a new chain, and drops those that have gone unused for longest until it fits.
    fn make_room(&self, steps: usize) -> Option<Share> {
        let totals = &*self.totals;
        totals.chains.fetch_add(1, Relaxed);
        totals.steps.fetch_add(steps, Relaxed);
        let share = Share { totals: self.totals.clone(), steps };
        while totals.chains.load(Relaxed) > Chain::MOST || totals.steps.load(Relaxed) > MOST_STEPS {
            let evicted = self.by_run.lock().pop_lru()?;
            drop(evicted);
        }
        Some(share)
    }
}

/// Removes the first chain in which few library calls differ from `steps`. If there is none, and no other
/// can be built, it removes the one that was used last, unless patching that would cost more than it saves.
fn take(variants: &mut Variants, steps: &[Step], can_build: bool) -> Option<(Chain, Share)> {
    let calls = steps.iter().filter(|step| step.operation.is_library_call()).count();
    let differs_in_at_most = |chain: &Chain, most: usize| {
        let pairs = steps.iter().zip(chain.steps());
        let mut differing =
            pairs.filter(|(new, old)| new.operation.is_library_call() && new != old);
        // Two runs may have one hash.
        chain.steps().len() == steps.len() && differing.nth(most).is_none()
    };
    if let Some(at) = variants.iter().position(|(chain, _)| differs_in_at_most(chain, calls / 4)) {
        return variants.remove(at);
    }
    let affordable = (steps.len() + calls * (LIBRARY_COST - 1)) / PATCH_COST;
    let is_worth_it = !can_build && differs_in_at_most(&variants.back()?.0, affordable);
    if is_worth_it { variants.pop_back() } else { None }
}

impl Prepared<'_> {
    pub fn chain(&self) -> Option<&Chain> {
        self.variants.back().map(|(chain, _)| chain)
    }
}

impl Drop for Prepared<'_> {
    fn drop(&mut self) {
        let mut by_run = self.cache.by_run.lock();
        match self.variants.is_empty() {
            true => by_run.pop(&self.key),
            false => by_run.put(self.key, std::mem::take(&mut self.variants)),
        };
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.totals.chains.fetch_sub(1, Relaxed);
        self.totals.steps.fetch_sub(self.steps, Relaxed);
    }
}

impl Default for Credit {
    fn default() -> Self {
        Self(MOST_CREDIT)
    }
}

impl Credit {
    fn earn(&mut self, credit: usize) {
        self.0 = MOST_CREDIT.min(self.0 + credit);
    }
}
