//! Shares buffers with cudarc in both directions, with no copy and no wait on the host.

use std::sync::Arc;

use anabranch::Stream;
use anabranch_examples::{gpu, with_stall};
use anyhow::{Context, Result, ensure};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtrMut};

const LEN: usize = 1 << 16;

struct Streams {
    cudarc: Arc<CudaStream>,
    /// The same stream, as Anabranch sees it.
    borrowed: Stream,
    compute: Stream,
}

fn main() -> Result<()> {
    let device = gpu()?;
    let context = CudaContext::new(0)?;
    for (name, cudarc) in [("new", context.new_stream()?), ("default", context.default_stream())] {
        // SAFETY: the clone keeps the stream alive, and nothing captures it.
        let borrowed = unsafe { device.borrow_stream(cudarc.cu_stream().cast(), cudarc.clone())? };
        let streams = Streams { cudarc, borrowed, compute: device.streams().compute() };
        // The first round also loads kernels, which may wait for all streams.
        let rounds = [
            ("nothing", None),
            ("cudarc", Some(&streams.borrowed)),
            ("Anabranch", Some(&streams.compute)),
        ];
        for (round, (side, stalled)) in (1..).zip(rounds) {
            let case = format!("on cudarc's {name} stream, with {side} stalled");
            wrap_and_return(&streams, stalled, round * 1000).context(case.clone())?;
            wrap_for_good(&streams, stalled, round * 2000).context(case.clone())?;
            lend(&streams, stalled, round * 3000).context(case.clone())?;
            println!("ok {case}");
        }
    }
    device.synchronize()?;
    Ok(context.check_err()?)
}

/// cudarc writes its buffer, Anabranch adds to it, and cudarc reads it.
fn wrap_and_return(streams: &Streams, stalled: Option<&Stream>, base: i32) -> Result<()> {
    let Streams { cudarc, borrowed, compute } = streams;
    let source = cudarc.clone_htod(&numbers(base))?;
    let (mut slice, mut result) = (cudarc.alloc_zeros::<i32>(LEN)?, cudarc.alloc_zeros(LEN)?);
    cudarc.synchronize()?;

    let _slice = with_stall(stalled, borrowed, || {
        cudarc.memcpy_dtod(&source, &mut slice)?;
        let pointer = slice.device_ptr_mut(cudarc).0 as *mut i32;
        // SAFETY: the slice owns the memory, and all its work so far is on this stream.
        let mut array = unsafe { borrowed.wrap(pointer, LEN, slice)? };
        compute.add_scalar(&mut array, 1)?;
        // SAFETY: the slice is next used, and freed, on this stream.
        let slice: CudaSlice<i32> = unsafe { borrowed.release(&mut array)? };
        cudarc.memcpy_dtod(&slice, &mut result)?;
        Ok(slice)
    })?;
    check("returned to cudarc", &download(cudarc, &result)?, base + 1)
}

/// cudarc's buffer is dropped before Anabranch has read it, and cudarc goes on allocating.
fn wrap_for_good(streams: &Streams, stalled: Option<&Stream>, base: i32) -> Result<()> {
    let Streams { cudarc, borrowed, compute } = streams;
    let source = cudarc.clone_htod(&numbers(base))?;
    let (mut slice, mut result) = (cudarc.alloc_zeros::<i32>(LEN)?, compute.alloc(LEN)?);
    cudarc.synchronize()?;

    let _next = with_stall(stalled, compute, || {
        cudarc.memcpy_dtod(&source, &mut slice)?;
        let pointer = slice.device_ptr_mut(cudarc).0 as *mut i32;
        // SAFETY: the slice owns the memory, and all its work so far is on this stream.
        let array = unsafe { borrowed.wrap(pointer, LEN, slice)? };
        compute.copy(&array, &mut result)?;
        drop(array);
        Ok(cudarc.alloc_zeros::<i32>(LEN)?)
    })?;
    check("taken from cudarc", &compute.to_vec(&result)?.wait()?, base)
}

/// Anabranch writes its array, cudarc reads and overwrites it, and Anabranch adds to that.
fn lend(streams: &Streams, stalled: Option<&Stream>, base: i32) -> Result<()> {
    let Streams { cudarc, borrowed, compute } = streams;
    let (source, mut seen) = (cudarc.clone_htod(&numbers(-base))?, cudarc.alloc_zeros(LEN)?);
    let mut array = compute.zeros::<i32>(LEN)?;
    cudarc.synchronize()?;

    with_stall(stalled, compute, || {
        compute.sequence(&mut array, base)?;
        let loan = borrowed.lend(&mut array)?;
        // SAFETY: the slice is used only on this stream during the loan, and never frees the memory.
        let mut slice =
            unsafe { cudarc.upgrade_device_ptr::<i32>(loan.as_ptr() as u64, loan.len()) };
        let copied = cudarc
            .memcpy_dtod(&slice, &mut seen)
            .and_then(|()| cudarc.memcpy_dtod(&source, &mut slice));
        slice.leak();
        loan.take_back()?;
        compute.add_scalar(&mut array, 1)?;
        Ok(copied?)
    })?;
    check("lent to cudarc", &download(cudarc, &seen)?, base)?;
    check("taken back", &compute.to_vec(&array)?.wait()?, 1 - base)
}

fn download(stream: &Arc<CudaStream>, slice: &CudaSlice<i32>) -> Result<Vec<i32>> {
    let values = stream.clone_dtoh(slice)?;
    stream.synchronize()?;
    Ok(values)
}

fn numbers(base: i32) -> Vec<i32> {
    (base..).take(LEN).collect()
}

fn check(what: &str, values: &[i32], base: i32) -> Result<()> {
    ensure!(values == numbers(base), "the buffer {what} does not count up from {base}");
    Ok(())
}
