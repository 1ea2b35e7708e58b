//! What a device says about itself, as single attributes and as `cudaDeviceProp`.

use super::abi::{In, Out};
use crate::core::devices::*;
use crate::core::error::{require, valid};
use crate::core::{Error, Result, SETTINGS};

/// The largest pitch of a copy.
pub const MOST_PITCH: usize = i32::MAX as usize;
/// The most bytes of the cache that can be set aside.
pub const PERSISTING_CACHE: usize = 1 << 20;

/// The value of a `cudaDeviceAttr`. What we lack, such as textures, has 0.
pub fn attribute(id: usize, device: usize) -> usize {
    match id {
        1 => MOST_THREADS[0] as usize,
        2..=4 => MOST_THREADS[id - 2] as usize,
        5..=7 => MOST_BLOCKS[id - 5] as usize,
        8 => DEFAULT_SHARED,
        // The bytes of constants, and the registers of a block and of a multiprocessor.
        9 | 12 | 82 => 1 << 16,
        // The size of a warp, and the alignment of a texture's pitch.
        10 | 51 => 32,
        11 => MOST_PITCH,
        // The two clocks, in kHz. A kernel's clock counts nanoseconds.
        13 | 36 => 1_000_000,
        // The alignments of textures and of surfaces.
        14 | 30 => 512,
        16 => PROCESSORS,
        // The PCI bus.
        33 => device + 1,
        // The bits of the memory bus.
        37 => 64,
        // The second-level cache, the part of it that can be set aside, and the largest window for that.
        38 => 4 * PERSISTING_CACHE,
        108 => PERSISTING_CACHE,
        109 => 128 << 20,
        39 => PROCESSOR_THREADS,
        // The copy engines, and how much faster single precision is than double.
        40 | 87 => 2,
        75 => CAPABILITY.0,
        76 => CAPABILITY.1,
        81 => PROCESSOR_SHARED,
        // The group of a board with several GPUs.
        85 => device,
        97 => MOST_SHARED,
        106 => PROCESSOR_BLOCKS,
        111 => RESERVED_SHARED,
        // Overlapping copies and kernels, mapped memory, unified addresses, priorities and both first-level caches.
        15 | 31 | 19 | 41 | 78..=80 => 1,
        // Managed memory with concurrent access, preemption, cooperative launches, registered memory and pools.
        83 | 89 | 90 | 95 | 91 | 99 | 113 | 115 => 1,
        // Virtual memory and all of the stream memory operations, for which only the driver has names.
        102 | 122 | 123 => 1,
        // The domains of memory synchronisation.
        126 => 1,
        _ => 0,
    }
}

/// A run of the members of `cudaDeviceProp`.
enum Members {
    /// An `int` for each of these attributes.
    Ints(&'static [usize]),
    /// The same, but only in version 12.
    Old(&'static [usize]),
    /// A `size_t` for this attribute.
    Size(usize),
    /// This many `int`s that are 0.
    Zeros(usize),
}

/// The members that follow `totalGlobalMem`, up to the last that is not 0.
#[rustfmt::skip]
const LAYOUT: &[Members] = {
    use Members::*;
    &[
        Size(8), Ints(&[12, 10]), Size(11), Ints(&[1, 2, 3, 4, 5, 6, 7]), Old(&[13]), Size(9), Ints(&[75, 76]),
        Size(14), Size(51), Old(&[15]), Ints(&[16]), Old(&[17]), Ints(&[18, 19]), Old(&[20, 69]), Zeros(39),
        Size(30), Ints(&[31, 32, 33, 34, 50, 35, 40, 41]), Old(&[36]), Ints(&[37, 38, 108, 39, 78, 79, 80]),
        Size(81), Ints(&[82, 83, 84, 85, 86]), Old(&[87]), Ints(&[88, 89, 90, 91, 95]), Old(&[96]),
        Size(97), Ints(&[100, 101, 106, 109]), Size(111), Ints(&[99, 112, 113, 114, 115]),
    ]
};

/// The bytes of a device's `cudaDeviceProp`.
pub fn properties(device: usize, is_version_12: bool) -> Vec<u8> {
    let mut bytes = b"Anabranch emulated GPU".to_vec();
    bytes.resize(256, 0);
    // The UUID, and then the members that only Windows sets.
    bytes.extend(b"anabranch-gpu-\0".iter().chain(&[device as u8]));
    bytes.resize(288, 0);
    bytes.extend(SETTINGS.memory.to_ne_bytes());
    for members in LAYOUT {
        match *members {
            Members::Old(_) if !is_version_12 => {}
            Members::Ints(ids) | Members::Old(ids) => {
                bytes.extend(
                    ids.iter().flat_map(|&id| (attribute(id, device) as i32).to_ne_bytes()),
                );
            }
            Members::Size(id) => {
                bytes.resize(bytes.len().next_multiple_of(8), 0);
                bytes.extend(attribute(id, device).to_ne_bytes());
            }
            Members::Zeros(count) => bytes.resize(bytes.len() + 4 * count, 0),
        }
    }
    bytes.resize(if is_version_12 { 1032 } else { 1008 }, 0);
    bytes
}

export!(
    fn cudaGetDeviceProperties(out: Out<u8>, device: i32) -> Result {
        out.set_all(&properties(numbered(device)?, false))
    }

    #[also(cudaGetDeviceProperties_v2)]
    fn cudaGetDeviceProperties_abi12(out: Out<u8>, device: i32) -> Result {
        out.set_all(&properties(numbered(device)?, true))
    }

    fn cudaDeviceGetAttribute(out: Out<i32>, id: u32, device: i32) -> Result {
        let device = numbered(device)?;
        valid((1..=147).contains(&id))?;
        out.set(attribute(id as usize, device) as i32)
    }

    fn cudaChooseDevice(out: Out<i32>, wanted: In<u8>) -> Result {
        valid(!wanted.is_null())?;
        numbered(0).and_then(|_| out.set(0))
    }

    fn cudaDeviceGetPCIBusId(out: Out<u8>, room: i32, device: i32) -> Result {
        let mut text = format!("0000:{:02X}:00.0", numbered(device)? + 1).into_bytes();
        valid(room > 0)?;
        text.truncate(room as usize - 1);
        text.push(0);
        out.set_all(&text)
    }

    fn cudaDeviceGetByPCIBusId(out: Out<i32>, text: In<u8>) -> Result {
        let text = String::from_utf8_lossy(&text.text()?).into_owned();
        let parts = text.split([':', '.']).map(|part| i32::from_str_radix(part, 16).ok());
        let bus = match parts.collect::<Option<Vec<_>>>().ok_or(Error::InvalidValue)?[..] {
            [bus, 0, 0] if text.contains('.') => bus,
            [0, bus, 0] | [0, bus, 0, 0] => bus,
            _ => 0,
        };
        out.set(numbered(bus.saturating_sub(1))? as i32)
    }

    fn cudaDeviceCanAccessPeer(out: Out<i32>, device: i32, peer: i32) -> Result {
        out.set((numbered(device)? != numbered(peer)?).into())
    }

    fn cudaDeviceGetP2PAttribute(out: Out<i32>, id: u32, device: i32, peer: i32) -> Result {
        require(numbered(device)? != numbered(peer)?, Error::InvalidDevice)?;
        valid((1..=5).contains(&id))?;
        // Access and native atomics are supported.
        out.set(matches!(id, 2 | 3).into())
    }

    fn cudaRuntimeGetVersion(out: Out<i32>) -> Result {
        out.set(13_000)
    }

    fn cudaRuntimeGetVersion_abi12(out: Out<i32>) -> Result {
        out.set(12_090)
    }

    fn cudaDriverGetVersion(out: Out<i32>) -> Result {
        out.set(SETTINGS.cuda.0 as i32)
    }
);
