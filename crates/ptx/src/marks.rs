//! Which bytes of global memory hold values, from one launch or copy to the next.
//!
//! Each byte has a [`Mark`]. A page whose bytes all have the same one keeps just that, so marking a large
//! array is cheap. Whoever may read or write some bytes may do the same to their marks, from any thread.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};

pub(crate) const PAGE: usize = 4096;
const CHUNK: usize = 512 * PAGE;
/// The state of a page whose bytes each have a mark of their own.
const MIXED: u16 = 256;

/// What a byte holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark(pub(crate) u8);

impl Mark {
    /// A value.
    pub const SET: Self = Self(0);
    /// Nothing yet, or a copy of that.
    pub const UNSET: Self = Self(1);
    /// Stands for all the origins that the table has no room for.
    const FORGOTTEN: Self = Self(2);

    /// Whether the byte was computed from an unset value. [`Marks::origin`] says from which.
    pub fn is_computed(self) -> bool {
        self.0 > 1
    }

    /// The mark of each byte of a word.
    pub(crate) fn repeated(self) -> u32 {
        u32::from(self.0) * 0x0101_0101
    }
}

#[derive(Default)]
pub(crate) struct Page {
    /// The mark of all its bytes, or [`MIXED`].
    state: AtomicU16,
    /// Each word has the marks of four bytes.
    words: OnceLock<Box<[AtomicU32]>>,
}

pub(crate) struct Chunk {
    pages: Box<[Page]>,
    /// Is held while one of the pages becomes mixed.
    mixing: Mutex<()>,
}

/// The marks of all addresses. Those that were never marked are [set](Mark::SET).
#[derive(Default)]
pub struct Marks {
    chunks: RwLock<HashMap<usize, Arc<Chunk>>>,
    /// For each mark above [`Mark::FORGOTTEN`]: what tells it from the others, and its description.
    origins: Mutex<Vec<(String, String)>>,
}

/// The parts of `range` that each lie within one multiple of `size`.
fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let mut start = range.start;
    std::iter::from_fn(move || {
        let end = (start / size + 1).saturating_mul(size).min(range.end);
        (start < end).then(|| std::mem::replace(&mut start, end)..end)
    })
}

impl Marks {
    /// Gives all the bytes of `range` one mark.
    pub fn mark(&self, range: Range<usize>, mark: Mark) {
        for part in pieces(range, CHUNK) {
            let chunk = match mark {
                Mark::SET => self.chunk(part.start),
                _ => Some(self.chunk_to_mark(part.start)),
            };
            let Some(chunk) = chunk else { continue };
            pieces(part, PAGE).for_each(|bytes| chunk.mark(bytes, mark));
        }
    }

    /// Calls `visit` for each run of bytes in `range` that have the same mark and are not set, in order.
    pub fn for_each_unset(&self, range: Range<usize>, mut visit: impl FnMut(Range<usize>, Mark)) {
        let mut run = (0..0, Mark::SET);
        let mut add = |bytes: Range<usize>, mark: Mark| {
            if (run.0.end, run.1) == (bytes.start, mark) {
                run.0.end = bytes.end;
            } else if let (ended, mark @ Mark(1..)) = std::mem::replace(&mut run, (bytes, mark)) {
                visit(ended, mark);
            }
        };
        for part in pieces(range, CHUNK) {
            let Some(chunk) = self.chunk(part.start) else { continue };
            for bytes in pieces(part, PAGE) {
                match chunk.page(bytes.start).marks() {
                    Ok(mark) => add(bytes, mark),
                    Err(words) if Page::is_set(words, bytes.clone()) => {}
                    Err(words) => bytes.for_each(|at| add(at..at + 1, Page::byte(words, at))),
                }
            }
        }
        add(0..0, Mark::SET);
    }

    /// The first byte of `range` that is not set, with its mark. With `computed`, it passes over those that
    /// are merely [unset](Mark::UNSET).
    pub fn first_unset(&self, range: Range<usize>, computed: bool) -> Option<(usize, Mark)> {
        pieces(range, 16 * PAGE).find_map(|part| {
            let mut first = None;
            self.for_each_unset(part, |run, mark| {
                first = first.or((mark.is_computed() || !computed).then_some((run.start, mark)));
            });
            first
        })
    }

    /// Follows a copy between two ranges that do not overlap.
    pub fn copy(&self, from: usize, to: usize, bytes: usize) {
        self.mark(to..to + bytes, Mark::SET);
        self.for_each_unset(from..from + bytes, |run, mark| {
            self.mark(run.start - from + to..run.end - from + to, mark);
        });
    }

    /// Frees the marks of addresses that hold no memory any more. They count as set afterwards.
    pub fn forget(&self, range: Range<usize>) {
        for part in pieces(range, CHUNK) {
            match part.len() {
                CHUNK => drop(self.chunks.write().remove(&(part.start / CHUNK))),
                _ => self.mark(part, Mark::SET),
            }
        }
    }

    /// The mark for what is computed from an unset value that some code has read. `reader` names that code,
    /// and the first `description` that is given for it stays.
    ///
    /// A description is a phrase such as "a read of parameter 0 by kernel scale, at scale.cu:3".
    pub fn computed(&self, reader: &str, description: impl FnOnce() -> String) -> Mark {
        let mut origins = self.origins.lock();
        let place = origins.iter().position(|origin| origin.0 == reader).unwrap_or(origins.len());
        let Ok(mark) = u8::try_from(place + 1 + usize::from(Mark::FORGOTTEN.0)) else {
            return Mark::FORGOTTEN;
        };
        if place == origins.len() {
            origins.push((reader.into(), description()));
        }
        Mark(mark)
    }

    /// The description that was given for a [computed](Self::computed) mark.
    pub fn origin(&self, mark: Mark) -> String {
        let place = usize::from(mark.0).wrapping_sub(1 + usize::from(Mark::FORGOTTEN.0));
        self.origins.lock().get(place).map_or_else(|| "an earlier read".into(), |one| one.1.clone())
    }

    fn chunk(&self, address: usize) -> Option<Arc<Chunk>> {
        self.chunks.read().get(&(address / CHUNK)).cloned()
    }

    pub(crate) fn chunk_to_mark(&self, address: usize) -> Arc<Chunk> {
        self.chunk(address).unwrap_or_else(|| {
            let pages = (0..CHUNK / PAGE).map(|_| Page::default()).collect();
            let new = Arc::new(Chunk { pages, mixing: Mutex::new(()) });
            self.chunks.write().entry(address / CHUNK).or_insert(new).clone()
        })
    }
}

impl Chunk {
    /// The number of the chunk that has an address.
    pub fn number(address: usize) -> usize {
        address / CHUNK
    }

    #[inline]
    pub fn page(&self, address: usize) -> &Page {
        &self.pages[address % CHUNK / PAGE]
    }

    /// Marks some bytes of one page.
    #[inline]
    pub fn mark(&self, bytes: Range<usize>, mark: Mark) {
        let page = self.page(bytes.start);
        let words = match page.marks() {
            Ok(old) if old == mark => return,
            _ if bytes.len() == PAGE => return page.state.store(mark.0.into(), Release),
            Ok(_) => self.mix(page),
            Err(words) => words,
        };
        let (start, marks) = (bytes.start % PAGE, mark.repeated());
        if (bytes.start | bytes.end).is_multiple_of(4) {
            let words = &words[start / 4..][..bytes.len() / 4];
            return words.iter().for_each(|word| word.store(marks, Relaxed));
        }
        // Other threads may own the other bytes of a word.
        for part in pieces(start..start + bytes.len(), 4) {
            let chosen = u32::MAX >> (32 - 8 * part.len()) << (8 * (part.start % 4));
            let changed = |old| Some(old & !chosen | marks & chosen).filter(|&new| new != old);
            let _ = words[part.start / 4].fetch_update(Relaxed, Relaxed, changed);
        }
    }

    #[cold]
    fn mix<'a>(&self, page: &'a Page) -> &'a [AtomicU32] {
        let _mixing = self.mixing.lock();
        let words = page.words.get_or_init(|| bytemuck::zeroed_slice_box(PAGE / 4));
        if let Ok(mark) = page.marks() {
            words.iter().for_each(|word| word.store(mark.repeated(), Relaxed));
            page.state.store(MIXED, Release);
        }
        words
    }
}

impl Page {
    /// The one mark of all its bytes, or else the marks of each.
    #[inline]
    pub fn marks(&self) -> Result<Mark, &[AtomicU32]> {
        match (self.state.load(Acquire), self.words.get()) {
            (MIXED, Some(words)) => Err(words),
            (mark, _) => Ok(Mark(mark as u8)),
        }
    }

    #[inline]
    pub fn byte(words: &[AtomicU32], address: usize) -> Mark {
        Mark((words[address % PAGE / 4].load(Relaxed) >> (8 * (address % 4))) as u8)
    }

    /// Whether the whole of each word that overlaps `bytes` is set.
    #[inline]
    pub fn is_set(words: &[AtomicU32], bytes: Range<usize>) -> bool {
        let words = &words[bytes.start % PAGE / 4..=(bytes.end - 1) % PAGE / 4];
        words.iter().fold(0, |all, word| all | word.load(Relaxed)) == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_follow_a_plain_array_through_random_changes() {
        let (base, len) = (3 * CHUNK - 5 * PAGE - 3, 12 * PAGE);
        let (marks, mut plain) = (Marks::default(), vec![Mark::SET; len]);
        let kinds = [Mark::SET, Mark::UNSET, marks.computed("k", || "a read".into())];
        let mut dice = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let most = [5, 300, len / 2][dice.usize(..3)];
            let bytes = dice.usize(..most);
            let [from, to] = [(); 2].map(|()| dice.usize(..len - bytes));
            if from.abs_diff(to) >= bytes && dice.bool() {
                marks.copy(base + from, base + to, bytes);
                plain.copy_within(from..from + bytes, to);
            } else {
                let mark = kinds[dice.usize(..3)];
                marks.mark(base + to..base + to + bytes, mark);
                plain[to..to + bytes].fill(mark);
            }
            let mut found = vec![Mark::SET; len];
            marks.for_each_unset(base..base + len, |run, mark| {
                found[run.start - base..run.end - base].fill(mark)
            });
            assert!(found == plain);
            let first = (from..len).find(|&at| plain[at].is_computed()).map(|at| base + at);
            assert_eq!(marks.first_unset(base + from..base + len, true).map(|one| one.0), first);
        }
    }

    #[test]
    fn origins_past_the_bound_share_one_mark() {
        let marks = Marks::default();
        let all: Vec<_> =
            (0..300).map(|n| marks.computed(&n.to_string(), || n.to_string())).collect();
        assert_eq!(marks.origin(marks.computed("7", || "other".into())), "7");
        assert!(all[299].is_computed() && marks.origin(all[299]) == "an earlier read");
    }
}
