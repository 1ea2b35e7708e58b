//! Further orderings of a heap's extents, so that no search has to visit them all.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::{Class, Extent, SEARCH_LIMIT};
use crate::order::Stamp;

#[derive(Debug, Default)]
pub(super) struct Index {
    /// The timeline, number and extent's address of every stamp.
    by_stamp: BTreeSet<(u32, u64, usize)>,
    by_age: BTreeSet<BusyExtent>,
    /// The start and end of each *stretch*: mapped extents that are adjacent within one region,
    /// whatever their stamps. A stretch is as long as it can be.
    stretches: BTreeMap<usize, usize>,
    /// The length and start of each stretch.
    stretches_by_size: BTreeSet<(usize, usize)>,
}

/// Ordered by size class, and within a class from the oldest work to the newest.
#[derive(Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct BusyExtent {
    size_class: u32,
    /// The highest number among its stamps.
    latest: u64,
    address: usize,
    len: usize,
}

impl BusyExtent {
    fn of(address: usize, extent: &Extent) -> Option<Self> {
        let latest = extent.stamps.iter().map(|stamp| stamp.number).max()?;
        Some(Self { size_class: size_class(extent.len), latest, address, len: extent.len })
    }

    /// A key that comes before all the extents of a size class.
    fn first_of(size_class: u32) -> Self {
        Self { size_class, ..Self::default() }
    }
}

/// Lengths are in one class if they have the same number of binary digits.
fn size_class(len: usize) -> u32 {
    usize::BITS - len.leading_zeros()
}

impl Index {
    /// The keys of `regions` are the addresses that no stretch may cross.
    pub fn insert(&mut self, address: usize, extent: &Extent, regions: &BTreeMap<usize, usize>) {
        if extent.class == Class::Hole {
            return;
        }
        self.by_stamp
            .extend(extent.stamps.iter().map(|stamp| (stamp.timeline, stamp.number, address)));
        self.by_age.extend(BusyExtent::of(address, extent));

        let mut stretch = address..address + extent.len;
        if !regions.contains_key(&stretch.end)
            && let Some(next) = self.take_stretch_at(stretch.end)
        {
            stretch.end = next.end;
        }
        if !regions.contains_key(&address)
            && let Some(previous) = self.take_stretch_at(address.saturating_sub(1))
        {
            stretch.start = previous.start;
        }
        self.add_stretch(stretch);
    }

    pub fn remove(&mut self, address: usize, extent: &Extent) {
        for stamp in extent.stamps.iter() {
            self.by_stamp.remove(&(stamp.timeline, stamp.number, address));
        }
        if let Some(busy) = BusyExtent::of(address, extent) {
            self.by_age.remove(&busy);
        }
        if let Some(stretch) = self.take_stretch_at(address) {
            self.add_stretch(stretch.start..address);
            self.add_stretch(address + extent.len..stretch.end);
        }
    }

    /// The stretches of at least `len` bytes, from the shortest up.
    pub fn stretches(&self, len: usize) -> impl Iterator<Item = Range<usize>> {
        self.stretches_by_size.range((len, 0)..).map(|&(len, start)| start..start + len)
    }

    /// The address of the busy extent of at least `len` bytes whose work was issued longest ago. It
    /// may miss one that comes after many older ones which are only a little too short.
    pub fn oldest_busy(&self, len: usize) -> Option<usize> {
        let largest = self.by_age.last()?.size_class;
        let oldest_of_each_class = (size_class(len)..=largest).filter_map(|class| {
            let members = BusyExtent::first_of(class)..BusyExtent::first_of(class + 1);
            self.by_age.range(members).take(SEARCH_LIMIT).find(|busy| busy.len >= len)
        });
        let oldest = oldest_of_each_class.min_by_key(|busy| (busy.latest, busy.len));
        oldest.map(|busy| busy.address)
    }

    /// The latest stamp of each timeline.
    pub fn latest_stamps(&self) -> impl Iterator<Item = Stamp> {
        let last_of_lower_timeline = |&&(timeline, ..): &&(u32, u64, usize)| {
            self.by_stamp.range(..(timeline, 0, 0)).next_back()
        };
        std::iter::successors(self.by_stamp.last(), last_of_lower_timeline)
            .map(|&(timeline, number, _)| Stamp { timeline, number })
    }

    /// The address of each extent that has a finished stamp, once for each such stamp.
    pub fn extents_with_finished_work(&self, finished: impl Fn(Stamp) -> bool) -> Vec<usize> {
        let mut addresses = Vec::new();
        for Stamp { timeline, .. } in self.latest_stamps() {
            let stamps = self.by_stamp.range((timeline, 0, 0)..=(timeline, u64::MAX, usize::MAX));
            let done = stamps.take_while(|&&(_, number, _)| finished(Stamp { timeline, number }));
            addresses.extend(done.map(|&(.., address)| address));
        }
        addresses
    }

    /// Removes the stretch that includes the byte at `address`, if there is one.
    fn take_stretch_at(&mut self, address: usize) -> Option<Range<usize>> {
        let (&start, &end) = self.stretches.range(..=address).next_back()?;
        if end <= address {
            return None;
        }
        self.stretches.remove(&start);
        self.stretches_by_size.remove(&(end - start, start));
        Some(start..end)
    }

    fn add_stretch(&mut self, stretch: Range<usize>) {
        if !stretch.is_empty() {
            self.stretches.insert(stretch.start, stretch.end);
            self.stretches_by_size.insert((stretch.len(), stretch.start));
        }
    }
}
