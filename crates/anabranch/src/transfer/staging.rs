//! Copies between arrays and ordinary host memory, through pinned slots.
//!
//! The driver copies pageable memory on one thread, and may block behind other work while it does.
//! Here several threads each fill one slot while the device drains another.

use std::sync::Arc;

use parking_lot::Mutex;

use super::threads::MOST_THREADS;
use super::turns::{InTurn, is_short_of_memory};
use super::{State, copy, shared, uncached};
use crate::backend::Operation;
use crate::base::error::{Call, Outcome, check_len};
use crate::base::memory::{Space, slice, slice_mut};
use crate::runtime::{Access, Buffer, DeviceCore, HostUse, Mode, StreamCore, User};

/// Small enough to stay in a core's cache between the host's copy and the device's.
pub(super) const SLOT: usize = 1 << 20;
/// A copy of up to this size is staged whole, by the caller alone.
const ONE_PIECE: usize = 4 << 20;
/// A thread is worth waking for this many bytes, which also fit in its slots without a wait.
const THREAD_SHARE: usize = 2 * SLOT;
/// A copy of this size outgrows the caches, and is long enough to gain from slots twice as large.
const HUGE: usize = 64 << 20;

/// Copies one slice to another of the same length.
type HostCopy = fn(&mut [u8], &[u8]);

/// A pinned buffer that the caller keeps. If there is no room while other calls are staging, this
/// waits for them.
pub(crate) fn pinned_buffer(
    call: Call,
    device: &Arc<DeviceCore>,
    bytes: usize,
) -> Outcome<Arc<Buffer>> {
    match Slot::new(call, device, bytes) {
        outcome if is_short_of_memory(&outcome) => Ok(Slot::in_turn(call, device, bytes)?.memory.0),
        outcome => outcome.map(|slot| slot.0),
    }
}

/// Copies `bytes` to a range of the same length, and returns once they may be reused.
pub(crate) fn upload(call: Call, stream: &StreamCore, bytes: &[u8], to: Access) -> Outcome {
    let (device, to) = (stream.device(), to.with_mode(Mode::Write));
    check_len("the destination", bytes.len(), to.range.len())?;
    device.check_owns("array", to.buffer.device())?;
    if bytes.len() <= one_piece(device) || stream.is_capturing() {
        let slot = &mut Slot::in_turn(call, device, bytes.len())?.memory;
        slot.fill(bytes, <[u8]>::copy_from_slice)?;
        return slot.send(call, stream, to);
    }
    // Other threads may issue the pieces.
    stream.declare_outside_captures(call.into(), std::slice::from_ref(&to))?;
    match to.buffer.is_shared() {
        true => shared::upload(call, stream, bytes, to),
        false => upload_pieces(call, stream, bytes, to),
    }
}

/// Uploads by one operation for each piece. `to` is a write.
pub(super) fn upload_pieces(call: Call, stream: &StreamCore, bytes: &[u8], to: Access) -> Outcome {
    let device = stream.device();
    let division = Division::new(device, bytes.len())?;
    division.run(call, device, bytes.chunks(division.slot), |slots, pieces| {
        for (count, (offset, piece)) in pieces.enumerate() {
            let slot = &mut slots[count % 2];
            slot.fill(piece, division.host_copy)?;
            slot.send(call, stream, to.part(offset, piece.len()))?;
        }
        Ok(())
    })?;
    // One empty write of the whole makes the pieces a single span in the array's history.
    stream.submit_ordering(call, Operation::Nothing, &[to])
}

/// Copies a range to `bytes` of the same length, and blocks until they are there.
pub(crate) fn download(call: Call, stream: &StreamCore, from: Access, bytes: &mut [u8]) -> Outcome {
    let device = stream.device();
    check_len("the destination", from.range.len(), bytes.len())?;
    device.check_owns("array", from.buffer.device())?;
    if bytes.len() <= one_piece(device) {
        let slot = &mut Slot::in_turn(call, device, bytes.len())?.memory;
        slot.receive(call, stream, from)?;
        return slot.drain(bytes, <[u8]>::copy_from_slice);
    }
    // Other threads may issue the pieces.
    stream.declare_outside_captures(call.into(), std::slice::from_ref(&from))?;
    // Another thread may call `try_write` on a pinned array.
    match from.buffer.is_shared() || from.buffer.space() == Space::Pinned {
        true => shared::download(call, stream, from, bytes),
        false => download_pieces(call, stream, from, bytes),
    }
}

/// Downloads by one operation for each piece.
pub(super) fn download_pieces(
    call: Call,
    stream: &StreamCore,
    from: Access,
    bytes: &mut [u8],
) -> Outcome {
    let device = stream.device();
    let division = Division::new(device, bytes.len())?;
    division.run(call, device, bytes.chunks_mut(division.slot), |[next, previous], pieces| {
        let mut waiting: Option<&mut [u8]> = None;
        for piece in pieces.map(Some).chain([None]) {
            if let Some((offset, piece)) = &piece {
                next.receive(call, stream, from.part(*offset, piece.len()))?;
            }
            if let Some(piece) = waiting {
                previous.drain(piece, division.host_copy)?;
            }
            waiting = piece.map(|(_, piece)| piece);
            std::mem::swap(next, previous);
        }
        Ok(())
    })
}

/// The most that is staged in one piece, which is less if pinned memory is short.
fn one_piece(device: &DeviceCore) -> usize {
    device.config().pinned_limit.map_or(ONE_PIECE, |limit| (limit / 2).clamp(SLOT, ONE_PIECE))
}

/// A pinned buffer that nobody else can use from the host. No piece is longer than its slot.
pub(super) struct Slot(pub Arc<Buffer>);

impl Slot {
    fn new(call: Call, device: &Arc<DeviceCore>, bytes: usize) -> Outcome<Self> {
        Buffer::new(call, device, Space::Pinned, bytes, User::Host).map(Self)
    }

    pub fn in_turn(
        call: Call,
        device: &Arc<DeviceCore>,
        bytes: usize,
    ) -> Outcome<InTurn<'_, Self>> {
        device.attachment::<State>()?.turns.take(device, || Self::new(call, device, bytes))
    }

    fn fill(&mut self, piece: &[u8], host_copy: HostCopy) -> Outcome {
        let guard = self.0.host_guard(HostUse::Write)?;
        // SAFETY: the guard gives this thread the whole buffer.
        host_copy(&mut unsafe { slice_mut(guard.address(), self.0.bytes()) }[..piece.len()], piece);
        Ok(())
    }

    fn drain(&self, piece: &mut [u8], host_copy: HostCopy) -> Outcome {
        let guard = self.0.host_guard(HostUse::Read)?;
        // SAFETY: nothing writes the buffer while the guard lives.
        host_copy(piece, &unsafe { slice(guard.address(), self.0.bytes()) }[..piece.len()]);
        Ok(())
    }

    fn send(&self, call: Call, stream: &StreamCore, to: Access) -> Outcome {
        // SAFETY: `to` is a write of another buffer, and the slot has room for as many bytes.
        unsafe { copy(call, stream, self.0.read().part(0, to.range.len()), to) }
    }

    fn receive(&self, call: Call, stream: &StreamCore, from: Access) -> Outcome {
        let to = self.0.write().part(0, from.range.len());
        // SAFETY: `from` is in another buffer, and the slot has room for as many bytes.
        unsafe { copy(call, stream, from, to) }
    }
}

/// How a large copy is divided.
#[derive(Clone, Copy)]
struct Division {
    slot: usize,
    /// The caller takes part, even if this is 0.
    threads: usize,
    host_copy: HostCopy,
}

impl Division {
    fn new(device: &DeviceCore, bytes: usize) -> Outcome<Self> {
        device.backend().check_may_wait()?;
        let free = device.memory(Space::Pinned).headroom();
        let slot = if bytes >= HUGE && free >= HUGE { 2 * SLOT } else { SLOT };
        let most = device.cpu_pool().threads().min(MOST_THREADS);
        let wanted = bytes.next_multiple_of(slot) / THREAD_SHARE;
        // Helpers are optional, so they leave half of the free memory to other calls.
        let threads = wanted.min(most).min(free / 2 / (2 * slot));
        let host_copy = if bytes >= HUGE { uncached::copy } else { <[u8]>::copy_from_slice };
        Ok(Self { slot, threads, host_copy })
    }

    /// Runs `work` on this thread and some others. Each has two slots, and takes pieces of that
    /// size with their offsets.
    fn run<P: Send>(
        self,
        call: Call,
        device: &Arc<DeviceCore>,
        pieces: impl Iterator<Item = P> + Send,
        work: impl Fn(&mut [Slot; 2], &mut dyn Iterator<Item = (usize, P)>) -> Outcome + Sync,
    ) -> Outcome {
        let State { threads, turns } = device.attachment()?;
        let slots =
            || Ok([Slot::new(call, device, self.slot)?, Slot::new(call, device, self.slot)?]);
        let mut own = turns.take(device, slots)?;
        let pieces = Mutex::new((0..).step_by(self.slot).zip(pieces));
        let run = &|slots: &mut _| work(slots, &mut std::iter::from_fn(|| pieces.lock().next()));
        // A helper that cannot get memory or a thread leaves its share to the others.
        let helpers = (1..self.threads).map_while(|_| slots().ok());
        threads.run(helpers.map(|mut slots| move || run(&mut slots)), || run(&mut own.memory))
    }
}
