//! Hints about managed memory.

use super::abi::{In, Location, Out, Stream};
use crate::core::error::valid;
use crate::core::hints::Hint;
use crate::core::memory::{self, Space};
use crate::core::streams::{self, Wait};
use crate::core::work::Work;
use crate::core::{Error, Result, lock};

/// The number that stands for no location.
const NOWHERE: i32 = -2;

/// Visits the hint for each part of a range of managed memory.
fn visit(address: usize, bytes: usize, visit: impl FnMut(&mut Hint)) -> Result {
    lock()?.usable_device()?;
    let found = memory::find_live(address).ok_or(Error::InvalidValue)?;
    valid(matches!(found.space, Space::Managed) && bytes > 0 && found.holds(address, bytes))?;
    found.hints.lock().of(address..address + bytes).for_each(visit);
    Ok(())
}

fn number(location: Location) -> Result<i32> {
    Ok(location.device()?.map_or(-1, |device| device as i32))
}

fn prefetch(address: usize, bytes: usize, to: Location, flags: u32, stream: Stream) -> Result {
    valid(flags == 0)?;
    let to = number(to)?;
    visit(address, bytes, |hint| hint.prefetched = Some(to))?;
    streams::submit(stream.get(), Work::Marker, Wait::No)
}

fn advise(address: usize, bytes: usize, advice: u32, location: Location) -> Result {
    valid((1..=6).contains(&advice))?;
    let at = if matches!(advice, 3 | 5 | 6) { number(location)? } else { 0 };
    visit(address, bytes, |hint| match advice {
        1 | 2 => hint.is_read_mostly = advice == 1,
        3 | 4 => hint.preferred = (advice == 3).then_some(at),
        5 => hint.accessed_by |= 1 << (at + 1),
        _ => hint.accessed_by &= !(1 << (at + 1)),
    })
}

/// Gives what holds for all of a range.
fn read_back(out: Out<i32>, room: usize, id: u32, address: usize, bytes: usize) -> Result {
    let mut shared: Option<Hint> = None;
    visit(address, bytes, |hint| {
        let all = shared.get_or_insert(*hint);
        all.is_read_mostly &= hint.is_read_mostly;
        all.accessed_by &= hint.accessed_by;
        all.preferred = all.preferred.filter(|_| all.preferred == hint.preferred);
        all.prefetched = all.prefetched.filter(|_| all.prefetched == hint.prefetched);
    })?;
    let hint = shared.unwrap_or_default();
    valid(room == 4 || (id == 3 && room > 0 && room.is_multiple_of(4)))?;
    let location = if matches!(id, 2 | 5 | 6) { hint.preferred } else { hint.prefetched };
    match id {
        1 => out.set(hint.is_read_mostly.into()),
        2 | 4 | 6 | 8 => out.set(location.unwrap_or(NOWHERE)),
        5 | 7 => out.set(location.map_or(0, |id| Location::numbered(id).kind as i32)),
        3 => {
            let users = (-1..31).filter(|at| hint.accessed_by >> (at + 1) & 1 == 1);
            out.set_all(&users.chain(std::iter::repeat(NOWHERE)).take(room / 4).collect::<Vec<_>>())
        }
        _ => Err(Error::InvalidValue),
    }
}

export!(
    #[also(cudaMemPrefetchAsync_ptsz, cudaMemPrefetchAsync_v2, cudaMemPrefetchAsync_v2_ptsz)]
    fn cudaMemPrefetchAsync(
        address: usize,
        bytes: usize,
        to: Location,
        flags: u32,
        stream: Stream,
    ) -> Result {
        prefetch(address, bytes, to, flags, stream)
    }

    #[also(cudaMemPrefetchAsync_ptsz_abi12)]
    fn cudaMemPrefetchAsync_abi12(address: usize, bytes: usize, to: i32, stream: Stream) -> Result {
        prefetch(address, bytes, Location::numbered(to), 0, stream)
    }

    #[also(cudaMemAdvise_v2)]
    fn cudaMemAdvise(address: usize, bytes: usize, advice: u32, location: Location) -> Result {
        advise(address, bytes, advice, location)
    }

    fn cudaMemAdvise_abi12(address: usize, bytes: usize, advice: u32, device: i32) -> Result {
        advise(address, bytes, advice, Location::numbered(device))
    }

    fn cudaMemRangeGetAttribute(
        out: Out<i32>,
        room: usize,
        id: u32,
        address: usize,
        bytes: usize,
    ) -> Result {
        read_back(out, room, id, address, bytes)
    }

    fn cudaMemRangeGetAttributes(
        outs: In<Out<i32>>,
        rooms: In<usize>,
        ids: In<u32>,
        count: usize,
        address: usize,
        bytes: usize,
    ) -> Result {
        (0..count)
            .try_for_each(|n| read_back(outs.at(n)?, rooms.at(n)?, ids.at(n)?, address, bytes))
    }

    // The host and the device may use managed memory at the same time, so attaching it restricts nobody.
    #[also(cudaStreamAttachMemAsync_ptsz)]
    fn cudaStreamAttachMemAsync(
        stream: Stream,
        address: usize,
        bytes: usize,
        flags: u32,
    ) -> Result {
        const SINGLE: u32 = 4;
        let found = memory::find_live(address).ok_or(Error::InvalidValue)?;
        valid(matches!(found.space, Space::Managed) && found.address == address)?;
        valid(matches!(flags, 1 | 2 | SINGLE) && (bytes == 0 || bytes == found.bytes))?;
        valid(flags != SINGLE || stream.get() != streams::LEGACY)?;
        lock()?.forbid_capture(stream.get())
    }
);
