//! What the devices say about themselves. A `CUdevice` is a device's number.

use crate::core::devices::{CAPABILITY, numbered};
use crate::core::error::valid;
use crate::core::{Result, SETTINGS};
use crate::runtime::abi::{In, Out};
use crate::runtime::properties::{self, properties};

share! {
    cuDeviceGetAttribute(out: Out<i32>, id: u32, device: i32) = properties::cudaDeviceGetAttribute;
    cuDeviceGetPCIBusId(out: Out<u8>, room: i32, device: i32) = properties::cudaDeviceGetPCIBusId;
    cuDeviceGetByPCIBusId(out: Out<i32>, text: In<u8>) = properties::cudaDeviceGetByPCIBusId;
    cuDeviceCanAccessPeer(out: Out<i32>, device: i32, peer: i32) = properties::cudaDeviceCanAccessPeer;
    cuDeviceGetP2PAttribute(out: Out<i32>, id: u32, device: i32, peer: i32) = properties::cudaDeviceGetP2PAttribute;
}

export!(
    fn cuDeviceGetCount(out: Out<i32>) -> Result {
        out.set(SETTINGS.gpus as i32)
    }

    fn cuDeviceGet(out: Out<i32>, number: i32) -> Result {
        numbered(number).and_then(|_| out.set(number))
    }

    fn cuDeviceGetName(out: Out<u8>, room: i32, device: i32) -> Result {
        let all = properties(numbered(device)?, false);
        valid(room > 0)?;
        let name = all.into_iter().take_while(|&byte| byte != 0).take(room as usize - 1);
        out.set_all(&name.chain([0]).collect::<Vec<_>>())
    }

    #[also(cuDeviceGetUuid)]
    fn cuDeviceGetUuid_v2(out: Out<u8>, device: i32) -> Result {
        out.set_all(&properties(numbered(device)?, false)[256..272])
    }

    fn cuDeviceTotalMem_v2(out: Out<usize>, device: i32) -> Result {
        numbered(device).and_then(|_| out.set(SETTINGS.memory))
    }

    fn cuDeviceComputeCapability(major: Out<i32>, minor: Out<i32>, device: i32) -> Result {
        numbered(device)?;
        major.set(CAPABILITY.0 as i32).and(minor.set(CAPABILITY.1 as i32))
    }

    // Only the multi-process service gives contexts an affinity.
    fn cuDeviceGetExecAffinitySupport(out: Out<i32>, kind: u32, device: i32) -> Result {
        numbered(device).and(valid(kind == 0)).and_then(|()| out.set(0))
    }
);
