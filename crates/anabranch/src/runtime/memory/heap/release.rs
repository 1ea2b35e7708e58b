//! Choosing what the back end can take back: whole pages, or whole regions if there are no pages.

use std::ops::Range;

use super::{Block, Class, Heap};

impl Heap {
    /// Removes idle memory for good, until `wanted` bytes are found.
    pub fn take_idle(&mut self, wanted: usize, page: Option<usize>) -> Vec<Range<usize>> {
        let least = (Class::Anyone, self.least_unit(page), 0);
        let idle = self.by_size.range(least..(Class::Timeline(0), 0, 0)).rev();
        let ranges = self.units_in(idle.map(|&(_, len, start)| start..start + len), wanted, page);
        for range in &ranges {
            self.take(range.start, range.len());
            self.forget(range, page);
        }
        ranges
    }

    /// Takes whole pages or regions even if they have unfinished work, until `wanted` bytes are found. The caller
    /// must [`free`](Self::free) each block again, or [`forget`](Self::forget) it.
    pub fn take_units(&mut self, wanted: usize, page: Option<usize>) -> Vec<Block> {
        let least = self.least_unit(page);
        let stretches = Vec::from_iter(self.index().stretches(least));
        let ranges = self.units_in(stretches.into_iter().rev(), wanted, page);
        ranges.into_iter().map(|range| self.take(range.start, range.len())).collect()
    }

    /// Notes that memory which has been taken is going back to the back end.
    pub fn forget(&mut self, range: &Range<usize>, page: Option<usize>) {
        if page.is_none() {
            self.regions.remove(&range.start);
        }
        self.forget_large_pages(range);
    }

    /// Removes a region if all of it is a hole, and says whether it did.
    pub fn remove_region_if_unmapped(&mut self, region: Range<usize>) -> bool {
        let is_hole = self.by_size.contains(&(Class::Hole, region.len(), region.start));
        if is_hole {
            self.remove(region.start);
            self.regions.remove(&region.start);
        }
        is_hole
    }

    fn least_unit(&self, page: Option<usize>) -> usize {
        page.or_else(|| self.regions.values().copied().min()).unwrap_or(0)
    }

    /// About `wanted` bytes of whole units, from the ends of the `free` ranges.
    fn units_in(
        &self,
        mut free: impl Iterator<Item = Range<usize>>,
        wanted: usize,
        page: Option<usize>,
    ) -> Vec<Range<usize>> {
        let (mut ranges, mut left) = (Vec::new(), wanted);
        while left > 0
            && let Some(free) = free.next()
        {
            let range = match page {
                Some(page) => {
                    let end = self.round_down(free.end, page);
                    let first_wanted = self.round_down(end.saturating_sub(left), page);
                    self.round_up(free.start, page).max(first_wanted)..end
                }
                None if self.regions.get(&free.start) == Some(&free.len()) => free,
                None => continue,
            };
            left = left.saturating_sub(range.len());
            ranges.extend((!range.is_empty()).then_some(range));
        }
        ranges
    }
}
