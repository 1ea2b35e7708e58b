//! The asynchronous copies to shared memory that no thread has waited for yet.

use std::collections::VecDeque;
use std::ops::Range;

use super::record::Record;
use crate::ir::Copies;

#[derive(Default)]
pub struct InFlight {
    /// For each word of shared memory, the copy that is writing it, if any. It grows as it is needed.
    words: Vec<Record>,
    threads: Vec<Groups>,
    count: usize,
}

#[derive(Clone, Default)]
struct Groups {
    committed: u64,
    /// Each with the number of its group, in order.
    copies: VecDeque<(u64, Record, Range<usize>)>,
}

impl InFlight {
    pub fn clear(&mut self) {
        if self.count > 0 {
            *self = Self::default();
        }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// A copy that is writing any of these bytes.
    #[inline]
    pub fn find(&self, bytes: Range<usize>) -> Option<Record> {
        let mut words =
            (bytes.start / 4..bytes.end.div_ceil(4)).map_while(|word| self.words.get(word));
        words.find(|record| record.bytes() != 0).copied()
    }

    pub fn start(&mut self, record: Record, bytes: Range<usize>) {
        self.words.resize(self.words.len().max(bytes.end / 4), Record::default());
        self.words[bytes.start / 4..bytes.end / 4].fill(record);
        self.threads.resize(self.threads.len().max(record.thread() + 1), Groups::default());
        let groups = &mut self.threads[record.thread()];
        // A thread that never waits keeps no more copies than there are words.
        if groups.copies.len() > self.words.len() {
            self.count -= usize::from(groups.copies.pop_back().is_some());
        }
        groups.copies.push_back((groups.committed, record, bytes));
        self.count += 1;
    }

    /// Calls `end` for each of the thread's copies that this instruction waits for.
    pub fn follow(
        &mut self,
        thread: usize,
        copies: Copies,
        mut end: impl FnMut(Record, Range<usize>),
    ) {
        let Some(groups) = self.threads.get_mut(thread) else { return };
        let unfinished = match copies {
            Copies::Commit => return groups.committed += 1,
            Copies::Wait(latest) => groups.committed.saturating_sub(latest.into()),
            Copies::WaitForAll => u64::MAX,
        };
        while groups.copies.front().is_some_and(|copy| copy.0 < unfinished)
            && let Some((_, record, bytes)) = groups.copies.pop_front()
        {
            self.words[bytes.start / 4..bytes.end / 4].fill(Record::default());
            self.count -= 1;
            end(record, bytes);
        }
    }
}
