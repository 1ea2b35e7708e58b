//! Which GPUs there are, and what they can do.

use std::ffi::c_int;

use super::libraries;
use super::sys::driver::*;
use super::sys::text;
use crate::base::config::Config;
use crate::base::error::Outcome;

pub(super) const HOPPER: (u32, u32) = (9, 0);
/// What the built-in kernels are compiled for.
pub(crate) const OLDEST_GPU: (u32, u32) = (5, 2);

/// Facts about a GPU that need no context.
#[derive(Clone)]
pub(crate) struct Properties {
    pub name: String,
    pub capability: (u32, u32),
    pub memory: usize,
    pub device: c_int,
    pub(super) multiprocessors: usize,
    pub(super) max_shared_bytes: c_int,
    pub(super) can_map: bool,
}

/// The driver's numbers of the GPUs that `config` lets the program see, in its order.
pub(crate) fn visible_ordinals(config: &Config) -> Outcome<Vec<usize>> {
    let driver = libraries::driver(&config.library_path)?;
    let mut count = 0;
    // SAFETY: the calls only initialise the driver and store the count.
    unsafe {
        driver.cuInit(0)?;
        driver.cuDeviceGetCount(&mut count)?;
    }
    config.visible_among(count as usize)
}

pub(crate) fn properties(ordinal: usize, config: &Config) -> Outcome<Properties> {
    let driver = libraries::driver(&config.library_path)?;
    let (mut device, mut memory, mut name) = (0, 0, [0u8; 256]);
    // SAFETY: each call stores one value, and the name's length is given.
    unsafe {
        driver.cuDeviceGet(&mut device, ordinal as c_int)?;
        driver.cuDeviceTotalMem_v2(&mut memory, device)?;
        driver.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device)?;
    }
    let attribute = |attribute| {
        let mut value = 0;
        // SAFETY: the call stores one value.
        unsafe { driver.cuDeviceGetAttribute(&mut value, attribute, device) }.map(|()| value)
    };
    Ok(Properties {
        name: text(&name),
        capability: (
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? as u32,
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)? as u32,
        ),
        memory,
        device,
        multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        max_shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        can_map: attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)? != 0,
    })
}
