//! Copies and fills of every shape.

use super::abi::{In, Location, Out, Stream};
use super::properties::MOST_PITCH;
use super::registry;
use crate::core::copy::{Fill, Side, Transfer};
use crate::core::devices::numbered;
use crate::core::error::{require, unsupported, valid};
use crate::core::region::Region;
use crate::core::{Error, Result, lock, streams};

/// `cudaExtent`, whose width is in bytes, or `cudaPos`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Extent(pub [usize; 3]);

/// `cudaPitchedPtr`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Pitched {
    pub address: usize,
    pub pitch: usize,
    pub width: usize,
    pub height: usize,
}

/// One side of `cudaMemcpy3DParms`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Volume {
    pub array: usize,
    pub position: Extent,
    pub memory: Pitched,
}

/// `cudaMemcpy3DParms`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Copy3D {
    pub from: Volume,
    pub to: Volume,
    pub extent: Extent,
    pub kind: i32,
}

/// `cudaMemcpy3DPeerParms`.
#[repr(C)]
#[derive(Clone, Copy)]
struct PeerCopy3D {
    from: Volume,
    from_device: i32,
    to: Volume,
    to_device: i32,
    extent: Extent,
}

/// `cudaMemcpyAttributes`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct BatchAttributes {
    source_order: u32,
    hints: [Location; 2],
    flags: u32,
}

/// `cudaMemcpy3DOperand`.
#[repr(C)]
#[derive(Clone, Copy)]
struct BatchOperand {
    kind: u32,
    address: usize,
    pitch: usize,
    height: usize,
    hint: Location,
}

/// `cudaMemcpy3DBatchOp`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct BatchCopy3D {
    from: BatchOperand,
    to: BatchOperand,
    extent: Extent,
    source_order: u32,
    flags: u32,
}

const DEVICE_TO_DEVICE: i32 = 3;
const INFERRED: i32 = 4;

/// A copy, or none if it is empty.
pub type MaybeCopy = Option<Transfer>;

fn transfer(to: Region, from: Region, kind: i32) -> Result<MaybeCopy> {
    require((0..=INFERRED).contains(&kind), Error::InvalidMemcpyDirection)?;
    if to.bytes() == 0 {
        return Ok(None);
    }
    let (to, from) =
        (Side::new(to, matches!(kind, 1 | 3))?, Side::new(from, matches!(kind, 2 | 3))?);
    // SAFETY: the regions come from the C caller, who keeps them valid for as long as CUDA asks.
    unsafe { Transfer::new(to, from, kind) }.map(Some)
}

pub fn linear(to: usize, from: usize, bytes: usize, kind: i32) -> Result<MaybeCopy> {
    transfer(Region::new(to, bytes), Region::new(from, bytes), kind)
}

/// The same copy, for a call that names the two devices.
pub fn between_peers(mut copy: MaybeCopy) -> MaybeCopy {
    copy.iter_mut().for_each(|copy| copy.is_between_peers = true);
    copy
}

/// The address of some bytes of a variable.
fn in_symbol(symbol: usize, offset: usize, bytes: usize) -> Result<usize> {
    let variable = registry::variable(symbol)?;
    valid(offset.saturating_add(bytes) <= variable.bytes).map(|()| variable.address + offset)
}

pub fn to_symbol(
    symbol: usize,
    from: usize,
    bytes: usize,
    offset: usize,
    kind: i32,
) -> Result<MaybeCopy> {
    require(matches!(kind, 1 | 3 | 4), Error::InvalidMemcpyDirection)?;
    linear(in_symbol(symbol, offset, bytes)?, from, bytes, kind)
}

pub fn from_symbol(
    to: usize,
    symbol: usize,
    bytes: usize,
    offset: usize,
    kind: i32,
) -> Result<MaybeCopy> {
    require(matches!(kind, 2..=4), Error::InvalidMemcpyDirection)?;
    linear(to, in_symbol(symbol, offset, bytes)?, bytes, kind)
}

pub fn rows(address: usize, pitch: usize, width: usize, height: usize) -> Result<Region> {
    let fits =
        width == 0 || height == 0 || (width <= pitch && (pitch <= MOST_PITCH || height == 1));
    require(fits, Error::InvalidPitchValue)?;
    Ok(Region::new(address, width).repeated(height, pitch))
}

impl Volume {
    fn whole(memory: Pitched) -> Self {
        Self { array: 0, position: Extent::default(), memory }
    }

    fn region(&self, Extent([width, height, depth]): Extent) -> Result<Region> {
        if self.array != 0 {
            return unsupported("a copy to or from a CUDA array");
        }
        let (Extent([x, y, z]), Pitched { address, pitch, height: layer, .. }) =
            (self.position, self.memory);
        let is_empty = width == 0 || height == 0 || depth == 0;
        let fits = x.saturating_add(width) <= pitch || (height, depth, y, z) == (1, 1, 0, 0);
        require(is_empty || fits, Error::InvalidPitchValue)?;
        valid(is_empty || y.saturating_add(height) <= layer || (depth, z) == (1, 0))?;
        let row = z.saturating_mul(layer).saturating_add(y);
        let address = address.saturating_add(row.saturating_mul(pitch)).saturating_add(x);
        Ok(Region {
            address,
            width,
            repeats: [(height, pitch), (depth, pitch.saturating_mul(layer))],
        })
    }
}

impl Copy3D {
    pub fn transfer(&self) -> Result<MaybeCopy> {
        transfer(self.to.region(self.extent)?, self.from.region(self.extent)?, self.kind)
    }

    /// Parameters that give the same copy.
    pub fn of(copy: &Transfer) -> Self {
        let volume = |Region { address, width, repeats: [(rows, pitch), (_, step)] }: Region| {
            let height = step.checked_div(pitch).unwrap_or(0).max(rows);
            Volume::whole(Pitched { address, pitch: pitch.max(width), width, height })
        };
        let Region { width, repeats: [(height, _), (depth, _)], .. } = copy.to.region;
        let (from, to) = (volume(copy.from.region), volume(copy.to.region));
        Self { from, to, extent: Extent([width, height, depth]), kind: copy.kind }
    }
}

impl PeerCopy3D {
    fn transfer(self) -> Result<MaybeCopy> {
        let Self { from, from_device, to, to_device, extent } = self;
        numbered(from_device).and(numbered(to_device))?;
        Copy3D { from, to, extent, kind: DEVICE_TO_DEVICE }.transfer().map(between_peers)
    }
}

/// Runs a copy in the default stream, or in the given one as an asynchronous call does.
pub fn copy(copy: MaybeCopy, stream: Option<Stream>) -> Result {
    let handle = stream.unwrap_or(Stream::DEFAULT).get();
    match copy {
        Some(copy) => copy.submit(handle, stream.is_some()),
        None => lock()?.resolve(handle).map(drop),
    }
}

fn fill(region: Result<Region>, value: i32, stream: Option<Stream>) -> Result {
    match region.or(Err(Error::InvalidValue))? {
        region if region.bytes() == 0 => copy(None, stream),
        region => {
            let fill = Fill::new(region, u32::from(value as u8), 1)?;
            fill.submit(stream.unwrap_or(Stream::DEFAULT).get(), stream.is_some())
        }
    }
}

/// Checks all the copies of a batch, each with its `cudaMemcpySrcAccessOrder`, and then submits them.
fn batch(
    all: impl Iterator<Item = Result<(MaybeCopy, u32)>>,
    failed: Out<usize>,
    stream: Stream,
) -> Result {
    const DURING_CALL: u32 = 2;
    failed.offer(usize::MAX);
    valid(stream.get() != streams::LEGACY)?;
    lock()?.forbid_capture(stream.get())?;
    let checked = all.map(|one| one.and_then(|one| valid((1..=3).contains(&one.1)).map(|()| one)));
    let checked = checked.enumerate().map(|(n, one)| one.inspect_err(|_| failed.offer(n)));
    for (one, order) in checked.collect::<Result<Vec<_>>>()? {
        // A pageable source is always read during the call.
        let must_wait =
            order == DURING_CALL && one.as_ref().is_some_and(|one| one.from.allocation.is_some());
        copy(one, Some(stream))?;
        if must_wait {
            streams::synchronize(stream.get())?;
        }
    }
    Ok(())
}

/// The copies of a batch, in which each of the attributes holds from its start up to the next.
fn linear_batch(
    [to, from, sizes]: [In<usize>; 3],
    count: usize,
    attributes: Vec<BatchAttributes>,
    starts: Vec<usize>,
) -> impl Iterator<Item = Result<(MaybeCopy, u32)>> {
    (0..count).map(move |n| {
        let own = starts.partition_point(|&start| start <= n).checked_sub(1);
        let order = attributes[own.ok_or(Error::InvalidValue)?].source_order;
        Ok((linear(to.at(n)?, from.at(n)?, sizes.at(n)?, INFERRED)?, order))
    })
}

impl BatchCopy3D {
    fn transfer(self) -> Result<(MaybeCopy, u32)> {
        let Extent([width, rows, _]) = self.extent;
        let [from, to] =
            [self.from, self.to].map(|BatchOperand { kind, address, pitch, height, .. }| {
                let or = |given: usize, packed: usize| if given == 0 { packed } else { given };
                let memory =
                    Pitched { address, pitch: or(pitch, width), width, height: or(height, rows) };
                Volume { array: usize::from(kind != 1), ..Volume::whole(memory) }
            });
        Ok((
            Copy3D { from, to, extent: self.extent, kind: INFERRED }.transfer()?,
            self.source_order,
        ))
    }
}

export!(
    #[also(cudaMemcpy_ptds)]
    fn cudaMemcpy(to: usize, from: usize, bytes: usize, kind: i32) -> Result {
        copy(linear(to, from, bytes, kind)?, None)
    }

    #[also(cudaMemcpyAsync_ptsz)]
    fn cudaMemcpyAsync(to: usize, from: usize, bytes: usize, kind: i32, stream: Stream) -> Result {
        copy(linear(to, from, bytes, kind)?, Some(stream))
    }

    #[also(cudaMemcpy2D_ptds)]
    fn cudaMemcpy2D(
        to: usize,
        to_pitch: usize,
        from: usize,
        from_pitch: usize,
        width: usize,
        height: usize,
        kind: i32,
    ) -> Result {
        let to = rows(to, to_pitch, width, height)?;
        copy(transfer(to, rows(from, from_pitch, width, height)?, kind)?, None)
    }

    #[also(cudaMemcpy2DAsync_ptsz)]
    fn cudaMemcpy2DAsync(
        to: usize,
        to_pitch: usize,
        from: usize,
        from_pitch: usize,
        width: usize,
        height: usize,
        kind: i32,
        stream: Stream,
    ) -> Result {
        let to = rows(to, to_pitch, width, height)?;
        copy(transfer(to, rows(from, from_pitch, width, height)?, kind)?, Some(stream))
    }

    #[also(cudaMemcpy3D_ptds)]
    fn cudaMemcpy3D(parameters: In<Copy3D>) -> Result {
        copy(parameters.get()?.transfer()?, None)
    }

    #[also(cudaMemcpy3DAsync_ptsz)]
    fn cudaMemcpy3DAsync(parameters: In<Copy3D>, stream: Stream) -> Result {
        copy(parameters.get()?.transfer()?, Some(stream))
    }

    fn cudaMemcpyPeer(
        to: usize,
        to_device: i32,
        from: usize,
        from_device: i32,
        bytes: usize,
    ) -> Result {
        numbered(to_device).and(numbered(from_device))?;
        copy(between_peers(linear(to, from, bytes, DEVICE_TO_DEVICE)?), None)
    }

    fn cudaMemcpyPeerAsync(
        to: usize,
        to_device: i32,
        from: usize,
        from_device: i32,
        bytes: usize,
        stream: Stream,
    ) -> Result {
        numbered(to_device).and(numbered(from_device))?;
        copy(between_peers(linear(to, from, bytes, DEVICE_TO_DEVICE)?), Some(stream))
    }

    #[also(cudaMemcpy3DPeer_ptds)]
    fn cudaMemcpy3DPeer(parameters: In<PeerCopy3D>) -> Result {
        copy(parameters.get()?.transfer()?, None)
    }

    #[also(cudaMemcpy3DPeerAsync_ptsz)]
    fn cudaMemcpy3DPeerAsync(parameters: In<PeerCopy3D>, stream: Stream) -> Result {
        copy(parameters.get()?.transfer()?, Some(stream))
    }

    #[also(cudaMemcpyToSymbol_ptds)]
    fn cudaMemcpyToSymbol(
        symbol: usize,
        from: usize,
        bytes: usize,
        offset: usize,
        kind: i32,
    ) -> Result {
        copy(to_symbol(symbol, from, bytes, offset, kind)?, None)
    }

    #[also(cudaMemcpyToSymbolAsync_ptsz)]
    fn cudaMemcpyToSymbolAsync(
        symbol: usize,
        from: usize,
        bytes: usize,
        offset: usize,
        kind: i32,
        stream: Stream,
    ) -> Result {
        copy(to_symbol(symbol, from, bytes, offset, kind)?, Some(stream))
    }

    #[also(cudaMemcpyFromSymbol_ptds)]
    fn cudaMemcpyFromSymbol(
        to: usize,
        symbol: usize,
        bytes: usize,
        offset: usize,
        kind: i32,
    ) -> Result {
        copy(from_symbol(to, symbol, bytes, offset, kind)?, None)
    }

    #[also(cudaMemcpyFromSymbolAsync_ptsz)]
    fn cudaMemcpyFromSymbolAsync(
        to: usize,
        symbol: usize,
        bytes: usize,
        offset: usize,
        kind: i32,
        stream: Stream,
    ) -> Result {
        copy(from_symbol(to, symbol, bytes, offset, kind)?, Some(stream))
    }

    #[also(cudaMemcpyBatchAsync_ptsz)]
    fn cudaMemcpyBatchAsync(
        to: In<usize>,
        from: In<usize>,
        sizes: In<usize>,
        count: usize,
        attributes: In<BatchAttributes>,
        starts: In<usize>,
        runs: usize,
        stream: Stream,
    ) -> Result {
        let all = linear_batch([to, from, sizes], count, attributes.all(runs)?, starts.all(runs)?);
        batch(all, Out::NULL, stream)
    }

    #[also(cudaMemcpyBatchAsync_ptsz_abi12)]
    fn cudaMemcpyBatchAsync_abi12(
        to: In<usize>,
        from: In<usize>,
        sizes: In<usize>,
        count: usize,
        attributes: In<BatchAttributes>,
        starts: In<usize>,
        runs: usize,
        failed: Out<usize>,
        stream: Stream,
    ) -> Result {
        let all = linear_batch([to, from, sizes], count, attributes.all(runs)?, starts.all(runs)?);
        batch(all, failed, stream)
    }

    #[also(cudaMemcpy3DBatchAsync_ptsz)]
    fn cudaMemcpy3DBatchAsync(
        count: usize,
        all: In<BatchCopy3D>,
        flags: u64,
        stream: Stream,
    ) -> Result {
        valid(flags == 0)?;
        batch((0..count).map(|n| all.at(n)?.transfer()), Out::NULL, stream)
    }

    #[also(cudaMemcpy3DBatchAsync_ptsz_abi12)]
    fn cudaMemcpy3DBatchAsync_abi12(
        count: usize,
        all: In<BatchCopy3D>,
        failed: Out<usize>,
        flags: u64,
        stream: Stream,
    ) -> Result {
        valid(flags == 0)?;
        batch((0..count).map(|n| all.at(n)?.transfer()), failed, stream)
    }

    #[also(cudaMemset_ptds)]
    fn cudaMemset(to: usize, value: i32, bytes: usize) -> Result {
        fill(Ok(Region::new(to, bytes)), value, None)
    }

    #[also(cudaMemsetAsync_ptsz)]
    fn cudaMemsetAsync(to: usize, value: i32, bytes: usize, stream: Stream) -> Result {
        fill(Ok(Region::new(to, bytes)), value, Some(stream))
    }

    #[also(cudaMemset2D_ptds)]
    fn cudaMemset2D(to: usize, pitch: usize, value: i32, width: usize, height: usize) -> Result {
        fill(rows(to, pitch, width, height), value, None)
    }

    #[also(cudaMemset2DAsync_ptsz)]
    fn cudaMemset2DAsync(
        to: usize,
        pitch: usize,
        value: i32,
        width: usize,
        height: usize,
        stream: Stream,
    ) -> Result {
        fill(rows(to, pitch, width, height), value, Some(stream))
    }

    #[also(cudaMemset3D_ptds)]
    fn cudaMemset3D(to: Pitched, value: i32, extent: Extent) -> Result {
        fill(Volume::whole(to).region(extent), value, None)
    }

    #[also(cudaMemset3DAsync_ptsz)]
    fn cudaMemset3DAsync(to: Pitched, value: i32, extent: Extent, stream: Stream) -> Result {
        fill(Volume::whole(to).region(extent), value, Some(stream))
    }
);
