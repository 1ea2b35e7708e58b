//! Keeps the records of the accesses to some memory.
//!
//! A word's records take 24 bytes, unless it has more than three. Most often neighbouring threads touch
//! neighbouring words, and then one set of records serves a whole line of 16 words.

use std::array::from_fn;
use std::ops::Range;

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use super::clock::Clock;
use super::record::Record;

pub const LINE: usize = 64;
pub const PAGE: usize = 64 * LINE;
const SHARDS: usize = 64;

/// Up to three records. If the first has no bytes but is not zero, it is the number of a list of them.
#[derive(Clone, Copy, Default)]
pub struct Cell([Record; 3]);

#[derive(Clone)]
enum Line {
    /// The records of its first word. Each thread touched so many words, and the next thread the next ones.
    Run {
        words: u8,
        cell: Cell,
    },
    Words(Box<[Cell; LINE / 4]>),
}

const UNTOUCHED: Line = Line::Run { words: 0, cell: Cell([Record(0); 3]) };

pub struct Shadow {
    lines: Box<[Line]>,
    /// Those that may have records.
    touched: Range<usize>,
    lists: Vec<Vec<Record>>,
    /// What the strong writes of a word have released: to one block, or with `None` to the device.
    pub released: FxHashMap<(usize, Option<u64>), Clock>,
}

/// The records of a cell, for changing. They are in the order in which they were made.
pub struct Records<'a> {
    cell: &'a mut Cell,
    lists: &'a mut Vec<Vec<Record>>,
}

impl Cell {
    #[inline(always)]
    fn list(&self) -> Option<usize> {
        (self.0[0].bytes() == 0 && self.0[0].0 != 0).then(|| (self.0[0].0 >> 8) as usize - 1)
    }
}

impl Records<'_> {
    /// Some at the end may have no bytes.
    #[inline(always)]
    pub fn all(&mut self) -> &mut [Record] {
        match self.cell.list() {
            Some(list) => &mut self.lists[list],
            None => &mut self.cell.0,
        }
    }

    /// Keeps the first `count`, and adds one.
    #[inline(always)]
    pub fn put(&mut self, count: usize, record: Record) {
        match (self.cell.list(), count) {
            (None, ..3) => {
                self.cell.0[count..].fill(Record(0));
                self.cell.0[count] = record;
            }
            (None, _) => {
                self.lists.push([&self.cell.0[..], &[record]].concat());
                *self.cell = Cell([Record((self.lists.len() as u64) << 8), Record(0), Record(0)]);
            }
            (Some(list), _) => {
                self.lists[list].truncate(count);
                self.lists[list].push(record);
            }
        }
    }
}

impl Shadow {
    pub fn new(bytes: usize) -> Self {
        let lines = vec![UNTOUCHED; bytes.div_ceil(LINE)].into();
        Self { lines, touched: 0..0, lists: Vec::new(), released: FxHashMap::default() }
    }

    /// Drops all records.
    pub fn clear(&mut self) {
        self.lines[std::mem::take(&mut self.touched)].fill(UNTOUCHED);
        self.lists.clear();
    }

    #[inline(always)]
    fn touch(&mut self, line: usize) {
        let first = if self.touched.is_empty() { line } else { self.touched.start.min(line) };
        self.touched = first..self.touched.end.max(line + 1);
    }

    /// The records of the line that starts at byte `at`, if it has been touched only so many words to a thread.
    #[inline(always)]
    pub fn run(&mut self, at: usize, words_each: u8) -> Option<Records<'_>> {
        self.touch(at / LINE);
        match &mut self.lines[at / LINE] {
            Line::Run { words, cell } if *words == 0 || *words == words_each => {
                *words = words_each;
                Some(Records { cell, lists: &mut self.lists })
            }
            _ => None,
        }
    }

    /// The records of the word that has byte `at`.
    #[inline(always)]
    pub fn word(&mut self, at: usize) -> Records<'_> {
        if let Line::Run { words, cell } = self.lines[at / LINE] {
            self.divide(at / LINE, words, cell);
        }
        let cell = match &mut self.lines[at / LINE] {
            Line::Words(cells) => &mut cells[at % LINE / 4],
            Line::Run { cell, .. } => cell,
        };
        Records { cell, lists: &mut self.lists }
    }

    /// Gives each word of a line its own records.
    fn divide(&mut self, line: usize, words: u8, cell: Cell) {
        self.touch(line);
        let list = cell.list().map(|list| std::mem::take(&mut self.lists[list]));
        let of_word = |word: usize| {
            let further = word >> words.max(1).ilog2();
            let moved = |record: Record| {
                if record.bytes() == 0 { record } else { record.of_thread(further) }
            };
            let Some(list) = &list else { return Cell(cell.0.map(moved)) };
            self.lists.push(list.iter().copied().map(moved).collect());
            Cell([Record((self.lists.len() as u64) << 8), Record(0), Record(0)])
        };
        self.lines[line] = Line::Words(Box::new(from_fn(of_word)));
    }

    /// Drops the records of the words in a range.
    pub fn forget(&mut self, bytes: Range<usize>) {
        for at in bytes.step_by(4) {
            if !matches!(self.lines[at / LINE], Line::Run { words: 0, .. }) {
                *self.word(at).cell = Cell::default();
            }
        }
    }
}

/// The shadow of global memory, which all the blocks of a launch share.
pub struct GlobalShadow {
    /// How many bits of a stamp are left for a block's time.
    pub time_bits: u32,
    shards: Box<[Shard]>,
}

/// The pages that one lock guards. Each has a cache line to itself.
#[derive(Default)]
#[repr(align(64))]
struct Shard(Mutex<FxHashMap<usize, Shadow>>);

impl GlobalShadow {
    pub fn new(blocks: u64) -> Self {
        let block_bits = blocks.next_power_of_two().ilog2().max(1);
        Self {
            time_bits: 32u32.saturating_sub(block_bits),
            shards: (0..SHARDS).map(|_| Shard::default()).collect(),
        }
    }

    /// The shadow of the page that has an address. No other thread's access to it is checked meanwhile.
    #[inline]
    pub fn lock(&self, address: usize) -> parking_lot::MappedMutexGuard<'_, Shadow> {
        let page = address / PAGE;
        MutexGuard::map(self.shards[page % SHARDS].0.lock(), |pages| {
            pages.entry(page).or_insert_with(|| Shadow::new(PAGE))
        })
    }
}
