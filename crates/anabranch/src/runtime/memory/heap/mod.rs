//! Free address ranges: splitting, fitting and coalescing.

mod index;
mod large;
mod release;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use index::Index;
use smallvec::SmallVec;

use crate::order::{Stamp, Stamps};

/// A search gives up on one part of the heap after it has passed over this many extents.
const SEARCH_LIMIT: usize = 256;
/// How many of the lowest extents a stream looks at before it turns to the best fit.
const LOWEST_TRIED: usize = 48;
/// How many stretches of adjacent free memory a search tries, in a heap too large to search whole.
const STRETCHES_TRIED: usize = 8;

/// A range of memory, with the work that may still be using it.
#[derive(Debug)]
pub(crate) struct Block {
    pub address: usize,
    pub len: usize,
    pub stamps: Stamps,
}

impl Block {
    pub fn range(&self) -> Range<usize> {
        self.address..self.address + self.len
    }
}

/// Who can use a free extent at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    /// Nobody: the addresses are reserved, but no memory is behind them.
    Hole,
    Anyone,
    Timeline(u32),
    /// Several timelines have work on it.
    Contended,
}

#[derive(Debug)]
struct Extent {
    len: usize,
    class: Class,
    stamps: Stamps,
}

/// The free memory, as *extents*: ranges whose bytes all have the same unfinished work.
///
/// Neighbours coalesce only when their stamps are equal. Joining an idle extent to a busy one would
/// make all of it busy. A request that needs both takes a *run* of adjacent extents instead.
#[derive(Debug, Default)]
pub(crate) struct Heap {
    extents: BTreeMap<usize, Extent>,
    by_size: BTreeSet<(Class, usize, usize)>,
    /// The length of each range that the back end supplied. Nothing spans two of them.
    regions: BTreeMap<usize, usize>,
    /// The start of each large page, whether it is free or not.
    large_pages: BTreeSet<usize>,
    busy_bytes: usize,
    idle_bytes: usize,
    /// Most requests need only `by_size`, and should not pay for keeping this up to date. So it is
    /// built on first use, and dropped once its upkeep has cost more than building it again would.
    index: Option<Index>,
    changes_since_index_used: usize,
}

impl Heap {
    pub fn add_region(&mut self, range: Range<usize>, mapped: bool) {
        self.regions.insert(range.start, range.len());
        self.add(range, mapped);
    }

    /// Adds idle memory, or a hole.
    pub fn add(&mut self, range: Range<usize>, mapped: bool) {
        let class = if mapped { Class::Anyone } else { Class::Hole };
        self.coalesce(range.start, Extent { len: range.len(), class, stamps: Stamps::default() });
    }

    pub fn free(&mut self, Block { address, len, stamps }: Block) {
        let class = match *stamps {
            [] => Class::Anyone,
            [only] => Class::Timeline(only.timeline),
            _ => Class::Contended,
        };
        self.coalesce(address, Extent { len, class, stamps });
    }

    pub fn extent_count(&self) -> usize {
        self.extents.len()
    }

    /// Free bytes that still carry stamps.
    pub fn busy_bytes(&self) -> usize {
        self.busy_bytes
    }

    /// Free bytes that are mapped, and carry no stamps.
    pub fn idle_bytes(&self) -> usize {
        self.idle_bytes
    }

    /// The work on `range`, or `None` unless all of it is in the heap. An extent starts where it does.
    pub fn work_on(&self, range: Range<usize>) -> Option<Stamps> {
        let (mut work, mut end) = (Stamps::default(), range.start);
        for (&start, extent) in self.extents.range(range.clone()) {
            end = (start == end).then_some(start + extent.len)?;
            work.merge(&extent.stamps);
        }
        (end >= range.end).then_some(work)
    }

    /// The start of the lowest run of `len` bytes that is idle or busy on `timeline` alone, if that is
    /// quickly found. Unlike the best fit, it does not depend on which of the timeline's work has finished.
    /// So each pass of a loop gets the same addresses, and its graphs need no patches.
    pub fn lowest_fit(&self, len: usize, timeline: u32) -> Option<usize> {
        let usable =
            |extent: &Extent| [Class::Anyone, Class::Timeline(timeline)].contains(&extent.class);
        self.first_run_among(self.extents.iter().take(LOWEST_TRIED), len, usable)
    }

    /// The start of the smallest extent that holds `len` bytes and is idle, or busy on `timeline` alone.
    pub fn best_fit(&self, len: usize, timeline: Option<u32>) -> Option<usize> {
        let classes = timeline.map(Class::Timeline).into_iter().chain([Class::Anyone]);
        let fits = classes.filter_map(|class| self.smallest(class, len));
        fits.min_by_key(|&(len, _)| len).map(|(_, address)| address)
    }

    /// The start of a run of `len` bytes whose stamps all pass `accept`. It may include holes if
    /// `holes` is set.
    ///
    /// Up to [`SEARCH_LIMIT`] extents, this is the run with the lowest address. A larger heap is
    /// searched only in the likely places, so a run among many refused extents may be missed. An idle
    /// extent or a hole that fits is never missed, and nor is a mapped run if `accept` passes all.
    pub fn find_run(
        &mut self,
        len: usize,
        holes: bool,
        accept: impl Fn(Stamp) -> bool,
    ) -> Option<usize> {
        let usable = |extent: &Extent| {
            (holes || extent.class != Class::Hole) && extent.stamps.iter().copied().all(&accept)
        };
        let lowest = self.first_run_among(self.extents.iter().take(SEARCH_LIMIT), len, usable);
        if lowest.is_some() || self.extents.len() <= SEARCH_LIMIT {
            return lowest;
        }
        let stretches: Vec<_> = self.index().stretches(len).take(STRETCHES_TRIED).collect();
        let search = |range| self.first_run_among(self.extents.range(range), len, usable);
        let mapped = stretches.into_iter().find_map(search).or_else(|| self.best_fit(len, None));
        mapped.or_else(|| {
            let (_, hole) = self.smallest(Class::Hole, len).filter(|_| holes)?;
            // Starting in the free memory just before the hole leaves fewer pages to map.
            search(hole.saturating_sub(len)..hole + 1).or(Some(hole))
        })
    }

    /// The start of `len` mapped bytes, if possible those whose work was issued longest ago.
    pub fn oldest_busy(&mut self, len: usize) -> Option<usize> {
        self.index().oldest_busy(len).or_else(|| self.find_run(len, false, |_| true))
    }

    /// Removes `len` free bytes at `address`, which is the start of an extent or inside one.
    pub fn take(&mut self, address: usize, len: usize) -> Block {
        let end = address + len;
        let mut stamps = SmallVec::<[Stamp; 4]>::new();
        while let Some((&start, extent)) = self.extents.range(..end).next_back()
            && start + extent.len > address
            && let Some(extent) = self.remove(start)
        {
            stamps.extend_from_slice(&extent.stamps);
            for rest in [start..address, end..start + extent.len] {
                if !rest.is_empty() {
                    let stamps = extent.stamps.clone();
                    self.insert(
                        rest.start,
                        Extent { len: rest.len(), class: extent.class, stamps },
                    );
                }
            }
        }
        Block { address, len, stamps: stamps.into_iter().collect() }
    }

    /// The whole pages that must be mapped before the run at `range` can be used.
    pub fn holes_in(&self, range: Range<usize>, page: usize) -> Vec<Range<usize>> {
        let end = range.end.next_multiple_of(page);
        let holes = self.extents.range(range).filter(|(_, extent)| extent.class == Class::Hole);
        holes.map(|(&start, extent)| start..end.min(start + extent.len)).collect()
    }

    /// The latest work on any free extent, from each timeline.
    pub fn outstanding(&mut self) -> Stamps {
        self.index().latest_stamps().collect()
    }

    /// Drops finished stamps, which lets extents coalesce. A timeline's work finishes in order.
    pub fn forget_finished(&mut self, finished: impl Fn(Stamp) -> bool) {
        for address in self.index().extents_with_finished_work(&finished) {
            if let Some(Extent { len, mut stamps, .. }) = self.remove(address) {
                stamps.remove_if(&finished);
                self.free(Block { address, len, stamps });
            }
        }
    }

    /// The length and address of the smallest extent of `class` that holds `len` bytes.
    fn smallest(&self, class: Class, len: usize) -> Option<(usize, usize)> {
        let mut fits = self.by_size.range((class, len, 0)..=(class, usize::MAX, usize::MAX));
        fits.next().map(|&(_, len, address)| (len, address))
    }

    /// The start of the first run of `len` usable bytes that begins within the search limit.
    fn first_run_among<'a>(
        &self,
        extents: impl Iterator<Item = (&'a usize, &'a Extent)>,
        len: usize,
        usable: impl Fn(&Extent) -> bool,
    ) -> Option<usize> {
        let mut run = 0..0;
        for (passed, (&address, extent)) in extents.enumerate() {
            if run.is_empty() || run.end != address || self.regions.contains_key(&address) {
                if passed >= SEARCH_LIMIT {
                    return None;
                }
                run = address..address;
            }
            run.end = if usable(extent) { address + extent.len } else { run.start };
            if run.len() >= len {
                return Some(run.start);
            }
        }
        None
    }

    fn index(&mut self) -> &Index {
        self.changes_since_index_used = 0;
        self.index.get_or_insert_with(|| {
            let mut index = Index::default();
            for (&address, extent) in &self.extents {
                index.insert(address, extent, &self.regions);
            }
            index
        })
    }

    /// Counts a change to the extents, and drops the index if it has long gone unused.
    fn count_change(&mut self) {
        self.changes_since_index_used += 1;
        if self.changes_since_index_used > self.extents.len() + SEARCH_LIMIT {
            self.index = None;
        }
    }

    fn coalesce(&mut self, mut address: usize, mut extent: Extent) {
        let alike = |a: &Extent, b: &Extent| a.class == b.class && a.stamps == b.stamps;
        let end = address + extent.len;
        if self.extents.get(&end).is_some_and(|next| alike(next, &extent))
            && !self.regions.contains_key(&end)
        {
            extent.len += self.remove(end).map_or(0, |next| next.len);
        }
        if let Some((&start, before)) = self.extents.range(..address).next_back()
            && start + before.len == address
            && alike(before, &extent)
            && !self.regions.contains_key(&address)
        {
            extent.len += self.remove(start).map_or(0, |before| before.len);
            address = start;
        }
        self.insert(address, extent);
    }

    fn insert(&mut self, address: usize, extent: Extent) {
        self.by_size.insert((extent.class, extent.len, address));
        self.busy_bytes += if extent.stamps.is_empty() { 0 } else { extent.len };
        self.idle_bytes += if extent.class == Class::Anyone { extent.len } else { 0 };
        if let Some(index) = &mut self.index {
            index.insert(address, &extent, &self.regions);
            self.count_change();
        }
        self.extents.insert(address, extent);
    }

    fn remove(&mut self, address: usize) -> Option<Extent> {
        let extent = self.extents.remove(&address)?;
        self.by_size.remove(&(extent.class, extent.len, address));
        self.busy_bytes -= if extent.stamps.is_empty() { 0 } else { extent.len };
        self.idle_bytes -= if extent.class == Class::Anyone { extent.len } else { 0 };
        if let Some(index) = &mut self.index {
            index.remove(address, &extent);
            self.count_change();
        }
        Some(extent)
    }
}
