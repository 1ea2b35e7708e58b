//! Large copies between ordinary host memory and a [shared](Buffer::is_shared) buffer.
//!
//! Another thread's work on the buffer must not come between two pieces of such a copy. Nor can that
//! thread be made to wait for the last piece, which may be behind a gate that it has yet to open. So the
//! pieces pass through a scratch buffer on the device, and a single operation touches the shared one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::staging::{SLOT, Slot, download_pieces, upload_pieces};
use super::{copy, copy_operation};
use crate::base::error::{Call, Outcome};
use crate::base::memory::{Space, slice_mut};
use crate::base::sync::poll_until;
use crate::runtime::{Access, Buffer, StreamCore, User};

/// `to` is a write of as many bytes.
pub(super) fn upload(call: Call, stream: &StreamCore, bytes: &[u8], to: Access) -> Outcome {
    let Some(scratch) = scratch(call, stream, bytes.len())? else {
        let fill = |at, slot: &mut [u8]| slot.copy_from_slice(&bytes[at..][..slot.len()]);
        return in_one_operation(call, stream, to, fill);
    };
    upload_pieces(call, stream, bytes, scratch.write())?;
    // SAFETY: the scratch buffer is another one, of the same length.
    unsafe { copy(call, stream, scratch.read(), to) }
}

/// `from` is a read of as many bytes.
pub(super) fn download(call: Call, stream: &StreamCore, from: Access, bytes: &mut [u8]) -> Outcome {
    let Some(scratch) = scratch(call, stream, bytes.len())? else {
        let drain = |at, slot: &mut [u8]| bytes[at..][..slot.len()].copy_from_slice(slot);
        return in_one_operation(call, stream, from, drain);
    };
    // SAFETY: the scratch buffer is another one, of the same length.
    unsafe { copy(call, stream, from, scratch.write())? };
    download_pieces(call, stream, scratch.read(), bytes)
}

/// Device memory that needs no wait, if taking it leaves at least as much to other calls.
fn scratch(call: Call, stream: &StreamCore, bytes: usize) -> Outcome<Option<Arc<Buffer>>> {
    let device = stream.device();
    device.backend().check_may_wait()?;
    let fits = bytes <= device.memory(Space::Device).headroom() / 2;
    Ok(fits
        .then(|| Buffer::new(call, device, Space::Device, bytes, User::HostAtOnce).ok())
        .flatten())
}

/// The slower way, for a pool with no such room: one operation passes all the pieces through one slot.
/// `exchange` gets the offset of each and its bytes there, to fill if `array` is written, or else to read.
///
/// Other threads' work on the stream or the array waits on the host until that operation ends. So it
/// starts once the earlier work has finished. Work that has got ahead of it since, such as a gate or a
/// collective, may need one of those threads to go on. If that work lasts, the operation ends with nothing
/// done. Unless a gate may be the cause, the next attempt is twice as patient, so a busy stream gets its turn.
fn in_one_operation(
    call: Call,
    stream: &StreamCore,
    array: Access,
    mut exchange: impl FnMut(usize, &mut [u8]),
) -> Outcome {
    let (device, is_upload) = (stream.device(), array.is_write());
    let mut patience = Duration::from_millis(1);
    loop {
        let mut earlier = array.buffer.pending(array.range.clone(), is_upload);
        earlier.insert(stream.end(call)?);
        device.wait(&earlier)?;

        let slot = Slot::in_turn(call, device, SLOT)?;
        let staged = slot.memory.0.write();
        let open = stream.open(call.into(), &[array.clone(), staged.clone()], None)?;
        let (reached, began) = (open.queue().event()?, Instant::now());
        open.queue().record(&reached)?;
        poll_until(|| began.elapsed() > patience || reached.is_done().unwrap_or(true));
        if !reached.is_done()? {
            open.close()?;
            patience *= if device.backend().may_be_stalled() { 1 } else { 2 };
            continue;
        }
        for at in (0..array.range.len()).step_by(SLOT) {
            let piece = array.part(at, SLOT.min(array.range.len() - at));
            let (there, here) = (open.address(0) + at, open.address(1));
            // SAFETY: the slot is this call's alone, and no copy is using it between two pieces.
            let mut exchange = || exchange(at, unsafe { slice_mut(here, piece.range.len()) });
            let ends = if is_upload { [here, there] } else { [there, here] };
            is_upload.then(&mut exchange);
            // SAFETY: both ranges lie within the operation's accesses.
            unsafe { open.enqueue(&copy_operation(&piece, &staged), &ends)? };
            open.queue().synchronize()?;
            (!is_upload).then(exchange);
        }
        return open.close().and_then(|()| device.check_usable());
    }
}
