//! Copies and fills of every shape.

use super::contexts::device_of;
use crate::core::copy::{Fill, Transfer};
use crate::core::error::{require, valid};
use crate::core::{Error, Handle, Result};
use crate::runtime::abi::{In, Out, Stream};
use crate::runtime::copies::{
    self as runtime, BatchAttributes, BatchCopy3D, Extent, MaybeCopy, Pitched, Volume,
    between_peers, copy, linear, rows,
};

/// The values of `CUmemorytype`.
const HOST: u32 = 1;
const DEVICE: u32 = 2;
const ARRAY: u32 = 3;
const UNIFIED: u32 = 4;

/// The memory of one side of a copy. Its kind says which member counts.
#[repr(C)]
#[derive(Clone, Copy)]
struct Memory {
    kind: u32,
    on_host: usize,
    on_device: usize,
    array: usize,
}

/// One side of `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Side2D {
    position: [usize; 2],
    memory: Memory,
    pitch: usize,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Copy2D {
    from: Side2D,
    to: Side2D,
    extent: [usize; 2],
}

/// One side of `CUDA_MEMCPY3D`, or with a context of `CUDA_MEMCPY3D_PEER`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Side3D {
    position: Extent,
    level: usize,
    memory: Memory,
    context: Handle,
    pitch: usize,
    height: usize,
}

/// Either of those two.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Copy3D {
    from: Side3D,
    to: Side3D,
    extent: Extent,
}

/// The runtime's `cudaMemcpyKind` for two kinds of memory.
fn direction(to: u32, from: u32) -> i32 {
    match (to, from) {
        (UNIFIED, _) | (_, UNIFIED) => 4,
        _ => i32::from(to != HOST) + 2 * i32::from(from != HOST),
    }
}

impl Side3D {
    fn volume(self) -> Result<Volume> {
        let Self {
            position,
            level,
            memory: Memory { kind, on_host, on_device, .. },
            pitch,
            height,
            ..
        } = self;
        valid((HOST..=UNIFIED).contains(&kind) && level == 0)?;
        let address = if kind == HOST { on_host } else { on_device };
        let memory = Pitched { address, pitch, width: pitch, height };
        Ok(Volume { array: (kind == ARRAY).into(), position, memory })
    }
}

impl Copy3D {
    pub fn transfer(self) -> Result<MaybeCopy> {
        let (kind, extent) = (direction(self.to.memory.kind, self.from.memory.kind), self.extent);
        runtime::Copy3D { from: self.from.volume()?, to: self.to.volume()?, extent, kind }
            .transfer()
    }

    fn between_peers(self) -> Result<MaybeCopy> {
        check_peers(self.to.context, self.from.context)?;
        self.transfer().map(between_peers)
    }

    /// Parameters that give the same copy.
    pub fn of(copy: &Transfer) -> Self {
        let runtime::Copy3D { from, to, extent, kind } = runtime::Copy3D::of(copy);
        let side = |Volume { position, memory: Pitched { address, pitch, height, .. }, .. },
                    bit: i32| {
            let (kind, on_host, on_device) = match kind {
                4 => (UNIFIED, 0, address),
                _ if kind & bit != 0 => (DEVICE, 0, address),
                _ => (HOST, address, 0),
            };
            let memory = Memory { kind, on_host, on_device, array: 0 };
            Side3D { position, level: 0, memory, context: 0, pitch, height }
        };
        Self { from: side(from, 2), to: side(to, 1), extent }
    }
}

impl Copy2D {
    fn transfer(self) -> Result<MaybeCopy> {
        let [from, to] = [self.from, self.to].map(|Side2D { position: [x, y], memory, pitch }| {
            Side3D { position: Extent([x, y, 0]), level: 0, memory, context: 0, pitch, height: 0 }
        });
        Copy3D { from, to, extent: Extent([self.extent[0], self.extent[1], 1]) }.transfer()
    }
}

fn check_peers(to: Handle, from: Handle) -> Result {
    require(to != 0 && from != 0, Error::InvalidContext)?;
    device_of(to).and(device_of(from)).map(drop)
}

fn peer_copy(to: usize, from: usize, bytes: usize, contexts: [Handle; 2]) -> Result<MaybeCopy> {
    check_peers(contexts[0], contexts[1])?;
    linear(to, from, bytes, direction(DEVICE, DEVICE)).map(between_peers)
}

/// Fills `height` rows of `width` elements.
fn fill<T: Into<u32>>(
    to: usize,
    pitch: Option<usize>,
    value: T,
    [width, height]: [usize; 2],
    stream: Option<Stream>,
) -> Result {
    let width = width.checked_mul(size_of::<T>()).ok_or(Error::InvalidValue)?;
    let pitch = pitch.filter(|_| height > 1).unwrap_or(width);
    match rows(to, pitch, width, height)? {
        region if region.bytes() == 0 => copy(None, stream),
        region => Fill::new(region, value.into(), size_of::<T>())?
            .submit(stream.unwrap_or(Stream::DEFAULT).get(), stream.is_some()),
    }
}

/// Exports a call that uses the default stream and its asynchronous twin. In `$body`, `$stream` tells them apart.
macro_rules! export_pairs {
    ($([$plain:ident, $ptds:ident, $twin:ident, $ptsz:ident]($($name:ident: $type:ty),*) |$stream:ident| $body:expr;)*) => {
        export!($(
            #[also($ptds)]
            fn $plain($($name: $type),*) -> Result {
                let $stream = None;
                $body
            }

            #[also($ptsz)]
            fn $twin($($name: $type,)* stream: Stream) -> Result {
                let $stream = Some(stream);
                $body
            }
        )*);
    };
}

export_pairs! {
    [cuMemcpy, cuMemcpy_ptds, cuMemcpyAsync, cuMemcpyAsync_ptsz]
        (to: usize, from: usize, bytes: usize) |on| copy(linear(to, from, bytes, direction(UNIFIED, UNIFIED))?, on);
    [cuMemcpyHtoD_v2, cuMemcpyHtoD_v2_ptds, cuMemcpyHtoDAsync_v2, cuMemcpyHtoDAsync_v2_ptsz]
        (to: usize, from: usize, bytes: usize) |on| copy(linear(to, from, bytes, direction(DEVICE, HOST))?, on);
    [cuMemcpyDtoH_v2, cuMemcpyDtoH_v2_ptds, cuMemcpyDtoHAsync_v2, cuMemcpyDtoHAsync_v2_ptsz]
        (to: usize, from: usize, bytes: usize) |on| copy(linear(to, from, bytes, direction(HOST, DEVICE))?, on);
    [cuMemcpyDtoD_v2, cuMemcpyDtoD_v2_ptds, cuMemcpyDtoDAsync_v2, cuMemcpyDtoDAsync_v2_ptsz]
        (to: usize, from: usize, bytes: usize) |on| copy(linear(to, from, bytes, direction(DEVICE, DEVICE))?, on);
    [cuMemcpyPeer, cuMemcpyPeer_ptds, cuMemcpyPeerAsync, cuMemcpyPeerAsync_ptsz]
        (to: usize, to_context: Handle, from: usize, from_context: Handle, bytes: usize)
        |on| copy(peer_copy(to, from, bytes, [to_context, from_context])?, on);
    [cuMemcpy2D_v2, cuMemcpy2D_v2_ptds, cuMemcpy2DAsync_v2, cuMemcpy2DAsync_v2_ptsz]
        (given: In<Copy2D>) |on| copy(given.get()?.transfer()?, on);
    [cuMemcpy3D_v2, cuMemcpy3D_v2_ptds, cuMemcpy3DAsync_v2, cuMemcpy3DAsync_v2_ptsz]
        (given: In<Copy3D>) |on| copy(given.get()?.transfer()?, on);
    [cuMemcpy3DPeer, cuMemcpy3DPeer_ptds, cuMemcpy3DPeerAsync, cuMemcpy3DPeerAsync_ptsz]
        (given: In<Copy3D>) |on| copy(given.get()?.between_peers()?, on);
    [cuMemsetD8_v2, cuMemsetD8_v2_ptds, cuMemsetD8Async, cuMemsetD8Async_ptsz]
        (to: usize, value: u8, count: usize) |on| fill(to, None, value, [count, 1], on);
    [cuMemsetD16_v2, cuMemsetD16_v2_ptds, cuMemsetD16Async, cuMemsetD16Async_ptsz]
        (to: usize, value: u16, count: usize) |on| fill(to, None, value, [count, 1], on);
    [cuMemsetD32_v2, cuMemsetD32_v2_ptds, cuMemsetD32Async, cuMemsetD32Async_ptsz]
        (to: usize, value: u32, count: usize) |on| fill(to, None, value, [count, 1], on);
    [cuMemsetD2D8_v2, cuMemsetD2D8_v2_ptds, cuMemsetD2D8Async, cuMemsetD2D8Async_ptsz]
        (to: usize, pitch: usize, value: u8, width: usize, height: usize)
        |on| fill(to, Some(pitch), value, [width, height], on);
    [cuMemsetD2D16_v2, cuMemsetD2D16_v2_ptds, cuMemsetD2D16Async, cuMemsetD2D16Async_ptsz]
        (to: usize, pitch: usize, value: u16, width: usize, height: usize)
        |on| fill(to, Some(pitch), value, [width, height], on);
    [cuMemsetD2D32_v2, cuMemsetD2D32_v2_ptds, cuMemsetD2D32Async, cuMemsetD2D32Async_ptsz]
        (to: usize, pitch: usize, value: u32, width: usize, height: usize)
        |on| fill(to, Some(pitch), value, [width, height], on);
}

share! {
    cuMemcpy2DUnaligned_v2 | cuMemcpy2DUnaligned_v2_ptds(given: In<Copy2D>) = cuMemcpy2D_v2;
    cuMemcpyBatchAsync | cuMemcpyBatchAsync_ptsz(
        to: In<usize>, from: In<usize>, sizes: In<usize>, count: usize, attributes: In<BatchAttributes>,
        starts: In<usize>, runs: usize, failed: Out<usize>, stream: Stream
    ) = runtime::cudaMemcpyBatchAsync_abi12;
    cuMemcpyBatchAsync_v2 | cuMemcpyBatchAsync_v2_ptsz(
        to: In<usize>, from: In<usize>, sizes: In<usize>, count: usize, attributes: In<BatchAttributes>,
        starts: In<usize>, runs: usize, stream: Stream
    ) = runtime::cudaMemcpyBatchAsync;
    cuMemcpy3DBatchAsync | cuMemcpy3DBatchAsync_ptsz
        (count: usize, all: In<BatchCopy3D>, failed: Out<usize>, flags: u64, stream: Stream)
        = runtime::cudaMemcpy3DBatchAsync_abi12;
    cuMemcpy3DBatchAsync_v2 | cuMemcpy3DBatchAsync_v2_ptsz
        (count: usize, all: In<BatchCopy3D>, flags: u64, stream: Stream) = runtime::cudaMemcpy3DBatchAsync;
}
