//! Copies between the host and the device.

use anabranch::{Array, Config, Device, Stream};
use anyhow::{Result, ensure};

use crate::tiny::{Operands, Tiny};
use crate::{Sampler, TINY_LEN, check_tiny, noise, sampler};

/// The size of the large copies.
pub const LARGE_BYTES: usize = 256 << 20;

struct Large {
    stream: Stream,
    host: Vec<u8>,
    array: Array<u8>,
}

impl Large {
    /// Checks both directions of copying.
    fn new(stream: Stream) -> Result<Self> {
        let (sent, mut host) = (noise(LARGE_BYTES, 5), vec![0; LARGE_BYTES]);
        let array = stream.array_from(&sent)?;
        stream.download(&array, &mut host)?;
        ensure!(host == sent, "the bytes changed on their way to the device and back");
        Ok(Self { stream, host, array })
    }

    fn finish(&mut self) -> Result<()> {
        Ok(self.stream.synchronize()?)
    }
}

pub(crate) fn upload_vec(config: &Config) -> Result<Sampler> {
    let large = Large::new(Device::open(config.clone())?.streams().upload())?;
    Ok(sampler(large, 1, |x| Ok(x.stream.upload(&x.host, &mut x.array)?), Large::finish))
}

pub(crate) fn download_vec(config: &Config) -> Result<Sampler> {
    let large = Large::new(Device::open(config.clone())?.streams().download())?;
    Ok(sampler(large, 1, |x| Ok(x.stream.download(&x.array, &mut x.host)?), Large::finish))
}

pub(crate) fn upload_pinned(config: &Config) -> Result<Sampler> {
    let mut x = Large::new(Device::open(config.clone())?.streams().upload())?;
    let pinned = x.stream.device().pinned_from(&noise(LARGE_BYTES, 6))?;
    x.stream.copy(&pinned, &mut x.array)?;
    x.stream.download(&x.array, &mut x.host)?;
    ensure!(x.host == *pinned.read()?, "the bytes changed on their way to the device and back");
    Ok(sampler(x, 2, move |x| Ok(x.stream.copy(&pinned, &mut x.array)?), Large::finish))
}

/// 1 KiB up, a kernel, and 1 KiB down, each on its stream of the device's group.
pub fn round_trip(config: &Config) -> Result<Sampler> {
    let (device, tiny) = Tiny::open(config)?;
    let streams = device.streams();
    let (upload, compute, download) = (streams.upload(), streams.compute(), streams.download());
    let mut state = (Operands::new(&compute)?, vec![0; TINY_LEN]);
    state.0.values[0].reverse();
    let trip = move |(x, result): &mut (Operands, Vec<u32>)| {
        upload.upload(&x.values[0], &mut x.a)?;
        tiny.launch(&compute, &x.a, &x.b, &mut x.c)?;
        Ok(download.download(&x.c, result)?)
    };
    trip(&mut state)?;
    check_tiny(&state.0.values[0], &state.0.values[1], 1, &state.1)?;
    Ok(sampler(state, 500, trip, |_| Ok(())))
}
