//! Memory for the arrays and scratch that foreign code uses in a capture.
//!
//! That code runs once and at once, so it needs addresses before the arena can be laid out. A buffer
//! with no memory gets a *berth* instead: a range of a block that never moves, which passes to a later
//! buffer once this one has been dropped. Only the end of the capture shows which buffers were
//! temporaries, and [`settle`](Tape::settle) then rewrites the steps to match.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use super::lineage::Lineage;
use super::{Recording, Tape, TapeStep, Use};
use crate::backend::Operation;
use crate::base::error::{ErrorKind, Outcome};
use crate::order::Stamp;
use crate::runtime::graph::FREE_ALLOWANCE;
use crate::runtime::memory::{Block, Heap};
use crate::runtime::{ALIGNMENT, Access, Buffer, User};

/// How many buffers with berths are looked at, for each new one, to see whether they have been dropped.
const MOST_LOOKS: usize = 256;

#[derive(Default)]
pub(super) struct Berths {
    /// By address.
    blocks: BTreeMap<usize, Arc<Buffer>>,
    /// The free berths. The number of a stamp here counts the steps up to the last that used the berth.
    free: Heap,
    /// The berth of each buffer that has had one, by its place on the tape.
    given: HashMap<usize, Berth>,
    /// The buffers with berths that were still alive when they were last looked at, by their places on the tape.
    occupants: VecDeque<usize>,
    block_bytes: usize,
    occupied_bytes: usize,
    lineage: Lineage,
}

#[derive(Clone, Copy)]
struct Berth {
    address: usize,
    /// Whether it is all of a block that was made for this buffer.
    is_own: bool,
}

/// How readily a berth is reused where that orders steps which were independent.
#[derive(Clone, Copy, PartialEq)]
enum Reuse {
    PastAllowance,
    Always,
}

impl Recording {
    /// The address of `buffer` for foreign code with these `operands`, and whether that is a berth's.
    pub(super) fn address_for_code(
        &self,
        buffer: &Arc<Buffer>,
        operands: &[Access],
        user: User,
    ) -> Outcome<(usize, bool)> {
        if buffer.address_if_any() != 0 || buffer.bytes() == 0 {
            return Ok((buffer.address_if_any(), false));
        }
        let find = |reuse| self.with_tape(|tape| tape.find_berth(buffer, operands, reuse));
        let address = match find(Reuse::PastAllowance)? {
            Some(address) => address,
            // Allocating may block, so it is done outside the lock.
            None => match buffer.block_for_berth(user) {
                Ok(block) => self.with_tape(|tape| tape.give_new_berth(buffer, &block))?,
                Err(cause) if matches!(*cause, ErrorKind::OutOfMemory { .. }) => {
                    find(Reuse::Always)?.ok_or(cause)?
                }
                Err(cause) => return Err(cause),
            },
        };
        Ok((address, true))
    }
}

impl Berths {
    /// Adds a block whose berths are all free.
    pub fn add_block(&mut self, block: &Arc<Buffer>) {
        let (address, len) = (block.address_if_any(), padded(block));
        self.free.add_region(address..address + len, true);
        self.blocks.insert(address, block.clone());
        self.block_bytes += len;
    }

    fn give(&mut self, place: usize, len: usize, berth: Berth) -> usize {
        self.free.take(berth.address, len);
        self.given.insert(place, berth);
        self.occupants.push_front(place);
        self.occupied_bytes += len;
        berth.address
    }

    /// The block that holds a berth, and the berth's offset there.
    fn locate(&self, berth: Berth) -> Option<(Arc<Buffer>, usize)> {
        let (start, block) = self.blocks.range(..=berth.address).next_back()?;
        Some((block.clone(), berth.address - start))
    }
}

impl Tape {
    /// The berth that `buffer` has, or one that has been free since before its first step.
    fn find_berth(
        &mut self,
        buffer: &Arc<Buffer>,
        operands: &[Access],
        reuse: Reuse,
    ) -> Option<usize> {
        let (place, len) = (self.place(buffer), padded(buffer));
        if let Some(berth) = self.berths.given.get(&place) {
            return Some(berth.address);
        }
        self.berths.lineage.catch_up(&self.steps, self.buffers.len());
        self.free_dropped_berths();
        let known = |one: &Access| Some((self.find(one.buffer)?, one.is_write()));
        let start = self.berths.lineage.first_step(place, operands.iter().filter_map(known));
        let Berths { free, block_bytes, occupied_bytes, .. } = &mut self.berths;
        let allowance = FREE_ALLOWANCE.max((*occupied_bytes + len).saturating_mul(2));
        let may_add_edges = reuse == Reuse::Always || *block_bytes + len > allowance;
        let last_step = |stamp: Stamp| stamp.number as usize - 1;
        let address =
            free.find_run(len, false, |stamp| start.follows(last_step(stamp))).or_else(|| {
                may_add_edges
                    .then(|| free.find_run(len, false, |stamp| last_step(stamp) < start.number))?
            })?;
        Some(self.berths.give(place, len, Berth { address, is_own: false }))
    }

    /// Gives `buffer` all of `block`, unless another thread has found it a berth meanwhile.
    fn give_new_berth(&mut self, buffer: &Arc<Buffer>, block: &Arc<Buffer>) -> usize {
        let (place, address) = (self.place(buffer), block.address_if_any());
        self.berths.add_block(block);
        match self.berths.given.get(&place) {
            Some(berth) => berth.address,
            None => self.berths.give(place, padded(buffer), Berth { address, is_own: true }),
        }
    }

    /// Frees the berths of buffers that have been dropped. It looks at the newest buffers first, and at the older
    /// ones in turn.
    fn free_dropped_berths(&mut self) {
        let Berths { free, given, occupants, occupied_bytes, lineage, .. } = &mut self.berths;
        for _ in 0..occupants.len().min(MOST_LOOKS) {
            let Some(place) = occupants.pop_front() else { return };
            if !self.buffers[place].is_alone() {
                occupants.push_back(place);
                continue;
            }
            // A buffer has no step if its code failed.
            let steps = lineage.last_step(place).map_or(self.steps.len(), |last| last + 1);
            let stamps = (steps > 0).then_some(Stamp { timeline: 0, number: steps as u64 });
            let (address, len) = (given[&place].address, padded(&self.buffers[place]));
            free.free(Block { address, len, stamps: stamps.into_iter().collect() });
            *occupied_bytes -= len;
        }
    }

    /// Makes the steps use the memory that their foreign code was given. The capture has ended.
    ///
    /// A temporary moves into its berth. A buffer that lives on takes over the block if that was its
    /// own. Otherwise it needs memory that nothing else writes, so it is copied to and from its berth.
    pub(super) fn settle(&mut self) {
        self.workspace = None;
        let berths = std::mem::take(&mut self.berths);
        // For each buffer, its block, its offset there, and whether it moves in.
        let mut homes = HashMap::new();
        for (&place, &berth) in &berths.given {
            let (buffer, Some((block, offset))) = (&self.buffers[place], berths.locate(berth))
            else {
                continue;
            };
            // A graph of the same pool that was replayed in this capture may write all of the block.
            let moves = buffer.is_temporary() && self.find(&block).is_none();
            if moves || !(berth.is_own && buffer.take_over(&block)) {
                homes.insert(place, (block, offset, moves));
            }
        }
        if homes.is_empty() {
            return;
        }
        for mut step in std::mem::take(&mut self.steps) {
            let copy = |from: &Use, to: &Use| TapeStep {
                name: "copy".into(),
                location: step.location,
                operation: Operation::Copy {
                    bytes: from.range.len(),
                    both_pinned: false,
                    offset: from.range.start,
                },
                uses: vec![Use { write: false, ..from.clone() }, Use { write: true, ..to.clone() }],
                paged: Vec::new(),
                berthed: Vec::new(),
            };
            let mut copies_back = Vec::new();
            for (index, one) in step.uses.iter_mut().enumerate() {
                let Some(&(ref block, offset, moves)) = homes.get(&one.buffer) else { continue };
                let range = one.range.start + offset..one.range.end + offset;
                let is_copied =
                    !moves && !range.is_empty() && step.berthed.get(index) == Some(&true);
                if moves || is_copied {
                    let in_berth = Use { buffer: self.place(block), range, write: one.write };
                    let own = std::mem::replace(one, in_berth);
                    self.steps.extend(is_copied.then(|| copy(&own, one)));
                    copies_back.extend((is_copied && own.write).then(|| copy(one, &own)));
                }
            }
            self.steps.push(step);
            self.steps.append(&mut copies_back);
        }
    }
}

fn padded(buffer: &Buffer) -> usize {
    buffer.bytes().next_multiple_of(ALIGNMENT)
}
