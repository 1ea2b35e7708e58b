//! The advice and the prefetches that a program has given for managed memory. They can be read back, and
//! change nothing else, since all memory is in one place here.

use std::collections::BTreeMap;
use std::ops::Range;

/// What holds for one page. A location is a device's number, or -1 for the host.
#[derive(Clone, Copy, Default)]
pub struct Hint {
    /// Whether it is expected to be mostly read.
    pub is_read_mostly: bool,
    /// Where it should stay.
    pub preferred: Option<i32>,
    /// Where it was last prefetched to.
    pub prefetched: Option<i32>,
    /// Bit `n + 1` is set if location `n` is expected to access it.
    pub accessed_by: u32,
}

/// Each entry holds from its page's number up to the next entry.
#[derive(Default)]
pub struct Hints(BTreeMap<usize, Hint>);

impl Hints {
    fn pages(bytes: Range<usize>) -> Range<usize> {
        bytes.start / 4096..bytes.end.div_ceil(4096)
    }

    /// The hints of all the pages that some bytes touch, to be read or changed.
    pub fn of(&mut self, bytes: Range<usize>) -> impl Iterator<Item = &mut Hint> {
        let pages = Self::pages(bytes);
        for edge in [pages.start, pages.end] {
            let hint = self.0.range(..=edge).next_back().map(|entry| *entry.1);
            self.0.insert(edge, hint.unwrap_or_default());
        }
        self.0.range_mut(pages).map(|entry| entry.1)
    }
}
