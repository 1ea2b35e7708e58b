//! A stream's memory operations.

use std::sync::Arc;

use crate::core::error::{require, valid};
use crate::core::streams::{self, Wait};
use crate::core::words::{Deed, Word, Words};
use crate::core::work::Work;
use crate::core::{Error, Result, lock};
use crate::runtime::abi::{In, Stream};

/// `CUstreamBatchMemOpParams`: the kind, an address, a value and flags, each in a word of its own.
pub type Operation = [u64; 6];

const WAIT_32: u32 = 1;
const WRITE_32: u32 = 2;
const FLUSH: u32 = 3;
const WAIT_64: u32 = 4;
const WRITE_64: u32 = 5;
const BARRIER: u32 = 6;

/// There is none for a barrier, since all writes here are seen in order.
fn word(device: usize, [kind, address, value, flags, ..]: Operation) -> Result<Option<Word>> {
    const FLUSHES: u32 = 1 << 30;
    let (kind, flags) = (kind as u32, flags as u32);
    let deed = match kind {
        WAIT_32 | WAIT_64 => {
            require(flags & FLUSHES == 0, Error::NotSupported)?;
            let waits = [Deed::AtLeast, Deed::Equal, Deed::And, Deed::Nor];
            waits.get(flags as usize).copied().ok_or(Error::InvalidValue)?
        }
        WRITE_32 | WRITE_64 => valid(flags <= 1).map(|()| Deed::Write)?,
        FLUSH => return Err(Error::NotSupported),
        _ => return valid(kind == BARRIER).map(|()| None),
    };
    Word::new(device, address as usize, if kind < WAIT_64 { 4 } else { 8 }, deed, value).map(Some)
}

/// Checks a batch for a device.
pub fn prepare(device: usize, given: Vec<Operation>, flags: u32) -> Result<Work> {
    valid(flags == 0 && (1..256).contains(&given.len()))?;
    let all =
        given.iter().filter_map(|&one| word(device, one).transpose()).collect::<Result<_>>()?;
    Ok(Work::Words(Arc::new(Words { all, given })))
}

fn submit(stream: Stream, given: Vec<Operation>, flags: u32) -> Result {
    let device = lock()?.stream(stream.get())?.device;
    streams::submit(stream.get(), prepare(device, given, flags)?, Wait::No)
}

fn submit_one(stream: Stream, kind: u32, address: u64, value: u64, flags: u32) -> Result {
    submit(stream, vec![[kind.into(), address, value, flags.into(), 0, 0]], 0)
}

export!(
    #[also(cuStreamWaitValue32_v2_ptsz, cuStreamWaitValue32, cuStreamWaitValue32_ptsz)]
    fn cuStreamWaitValue32_v2(stream: Stream, address: u64, value: u32, flags: u32) -> Result {
        submit_one(stream, WAIT_32, address, value.into(), flags)
    }

    #[also(cuStreamWaitValue64_v2_ptsz, cuStreamWaitValue64, cuStreamWaitValue64_ptsz)]
    fn cuStreamWaitValue64_v2(stream: Stream, address: u64, value: u64, flags: u32) -> Result {
        submit_one(stream, WAIT_64, address, value, flags)
    }

    #[also(cuStreamWriteValue32_v2_ptsz, cuStreamWriteValue32, cuStreamWriteValue32_ptsz)]
    fn cuStreamWriteValue32_v2(stream: Stream, address: u64, value: u32, flags: u32) -> Result {
        submit_one(stream, WRITE_32, address, value.into(), flags)
    }

    #[also(cuStreamWriteValue64_v2_ptsz, cuStreamWriteValue64, cuStreamWriteValue64_ptsz)]
    fn cuStreamWriteValue64_v2(stream: Stream, address: u64, value: u64, flags: u32) -> Result {
        submit_one(stream, WRITE_64, address, value, flags)
    }

    #[also(cuStreamBatchMemOp_v2_ptsz, cuStreamBatchMemOp, cuStreamBatchMemOp_ptsz)]
    fn cuStreamBatchMemOp_v2(stream: Stream, count: u32, all: In<Operation>, flags: u32) -> Result {
        valid(count < 256).and_then(|()| submit(stream, all.all(count as usize)?, flags))
    }
);
