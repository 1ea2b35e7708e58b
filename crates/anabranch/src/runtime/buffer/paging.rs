//! Accesses that use only some blocks of their range.

use std::sync::Arc;

use crate::base::error::{Outcome, invalid};
use crate::base::sync::{Mutex, Rank};
use crate::order::{Bits, Scatter};

/// The blocks that one operation may touch.
#[derive(Default)]
pub(crate) struct Choice {
    /// The blocks that are read or written.
    pub used: Arc<Bits>,
    pub written: Arc<Bits>,
    /// How many are used.
    pub count: usize,
}

/// A choice that can be replaced. The graphs that share it look at it for each replay.
pub(crate) struct Selection(Mutex<Arc<Choice>>);

impl Selection {
    pub fn new(choice: Arc<Choice>) -> Self {
        Self(Mutex::new(Rank::Leaf, choice))
    }

    pub fn get(&self) -> Arc<Choice> {
        self.0.lock().clone()
    }

    pub fn set(&self, choice: Arc<Choice>) {
        *self.0.lock() = choice;
    }
}

/// Divides the range of an access into blocks, of which it reads the used ones. If it is a write, it
/// also writes the written ones.
#[derive(Clone)]
pub(crate) struct Paging {
    /// It is not zero.
    pub block_bytes: usize,
    pub choice: Arc<Choice>,
    /// Where the choice came from.
    pub selection: Arc<Selection>,
}

impl Paging {
    /// Blocks that no [`Selection::set`] will replace. `used` has all the `written` ones too.
    pub fn fixed(block_bytes: usize, used: Arc<Bits>, written: Arc<Bits>) -> Self {
        let choice = Arc::new(Choice { count: used.count(), used, written });
        Self { block_bytes, selection: Arc::new(Selection::new(choice.clone())), choice }
    }

    /// Fails unless all the blocks lie within `bytes`.
    pub fn check(&self, bytes: usize) -> Outcome {
        let (end, blocks) = (self.choice.used.end(), bytes / self.block_bytes);
        if end > blocks {
            let (last, size) = (end - 1, self.block_bytes);
            let reason =
                format!("it names block {last}, but the array has {blocks} blocks of {size} bytes");
            return Err(invalid("block set", reason));
        }
        Ok(())
    }

    /// The blocks that an access at `start` reads, and then any that it writes. The flag of each part says whether it
    /// is written.
    pub(super) fn parts(&self, start: usize, write: bool) -> impl Iterator<Item = (Scatter, bool)> {
        let parts = [(&self.choice.used, false), (&self.choice.written, true)];
        parts.into_iter().take(1 + usize::from(write)).map(move |(blocks, write)| {
            (Scatter { start, block_bytes: self.block_bytes, blocks: blocks.clone() }, write)
        })
    }
}
