//! Gives the buffers of a tape their memory.

use std::sync::Arc;

use super::Arena;
use super::schedule::{Aim, Extent, Schedule, schedule};
use crate::base::error::{Call, ErrorKind, Outcome, invalid};
use crate::runtime::recording::TapeStep;
use crate::runtime::{ALIGNMENT, Buffer};

/// What became of one of the tape's buffers.
pub(super) enum Slot {
    /// Others can see the buffer, so the graph keeps it alive and uses its memory.
    Kept(Arc<Buffer>),
    /// Only the graph has the buffer, so it needs no memory of its own. It takes this many bytes in the arena.
    Temporary(usize),
}

pub(super) struct Layout {
    pub slots: Vec<Slot>,
    pub schedule: Schedule,
    /// Whether the pool had room for the temporaries.
    pub fits: bool,
}

impl Layout {
    /// If `in_order`, each step follows the one before it, whatever they read and write.
    pub fn new(
        origin: Call,
        buffers: &[Arc<Buffer>],
        steps: &[TapeStep],
        arena: &Arena,
        in_order: bool,
    ) -> Outcome<Self> {
        let slots = slots(buffers, steps);
        let (mut extents, mut total) = (Vec::new(), 0usize);
        for slot in &slots {
            extents.push(match *slot {
                Slot::Kept(ref buffer) => {
                    buffer.address(arena.user())?;
                    Extent { bytes: buffer.bytes(), temporary: false }
                }
                Slot::Temporary(bytes) => {
                    total = total.saturating_add(bytes + ALIGNMENT);
                    Extent { bytes, temporary: true }
                }
            });
        }
        if total > isize::MAX as usize {
            return Err(invalid("capture", "the size of its temporaries overflows"));
        }
        let uses: Vec<_> = steps.iter().map(|step| &step.uses[..]).collect();
        let attempt = |aim| {
            let schedule = schedule(&uses, &extents, aim);
            match arena.at_least(origin, schedule.arena_bytes) {
                Err(cause) if matches!(*cause, ErrorKind::OutOfMemory { .. }) => {
                    Ok((schedule, false))
                }
                outcome => outcome.map(|_| (schedule, true)),
            }
        };
        let (schedule, fits) = match attempt(if in_order { Aim::InOrder } else { Aim::Parallel })? {
            (_, false) if !in_order => attempt(Aim::Small)?,
            first => first,
        };
        Ok(Self { slots, schedule, fits })
    }
}

/// A buffer that no step uses is an empty temporary, which keeps nothing alive.
fn slots(buffers: &[Arc<Buffer>], steps: &[TapeStep]) -> Vec<Slot> {
    let mut used = vec![false; buffers.len()];
    steps.iter().flat_map(|step| &step.uses).for_each(|one| used[one.buffer] = true);
    let slot = |(buffer, used): (&Arc<Buffer>, bool)| match used {
        false => Slot::Temporary(0),
        true if buffer.is_temporary() => Slot::Temporary(buffer.bytes()),
        true => Slot::Kept(buffer.clone()),
    };
    buffers.iter().zip(used).map(slot).collect()
}
