//! Launches that need more than `cuLaunchKernel`: those with a [`Manner`] or with tensor maps.

use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};

use super::properties::HOPPER;
use super::sys::driver::*;
use super::{Context, Function, Queue, libraries};
use crate::backend::{Launch, MAP_BYTES, Manner, Tiling};
use crate::base::error::{Outcome, unsupported};
use crate::base::grid::Grid;

/// A larger cluster needs a permission.
const PORTABLE_CLUSTER: usize = 8;

/// The type of a map's elements, for each `NumberKind`. Narrow integers are only ever moved.
const ELEMENTS: [c_int; 12] = [
    CU_TENSOR_MAP_DATA_TYPE_UINT8,
    CU_TENSOR_MAP_DATA_TYPE_UINT16,
    CU_TENSOR_MAP_DATA_TYPE_INT32,
    CU_TENSOR_MAP_DATA_TYPE_INT64,
    CU_TENSOR_MAP_DATA_TYPE_UINT8,
    CU_TENSOR_MAP_DATA_TYPE_UINT16,
    CU_TENSOR_MAP_DATA_TYPE_UINT32,
    CU_TENSOR_MAP_DATA_TYPE_UINT64,
    CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
    CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
    CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
    CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
];

impl Launch {
    #[inline]
    pub(super) fn is_extended(&self) -> bool {
        self.function.1 != Manner::default() || self.arguments.has_maps()
    }
}

impl Context {
    fn require_hopper(&self, feature: &str) -> Outcome {
        let (name, (major, minor)) = (&self.properties.name, self.properties.capability);
        if (major, minor) >= HOPPER {
            return Ok(());
        }
        Err(unsupported(format!(
            "{feature} needs compute capability 9.0, but {name} has {major}.{minor}"
        )))
    }

    /// Fails if this GPU or its driver cannot launch a kernel so.
    pub fn check_manner(&self, kernel: &str, manner: Manner) -> Outcome {
        if manner.cluster.is_some() {
            self.require_hopper(&format!("kernel {kernel}, which has clusters,"))?;
        }
        if manner.starts_early {
            let feature = format!("kernel {kernel}, which starts early,");
            self.require_hopper(&feature)?;
            // An older driver cannot capture it.
            if libraries::driver(&self.library_path)?.version[..] < [12, 3][..] {
                return Err(unsupported(format!("{feature} needs a driver for CUDA 12.3")));
            }
        }
        let (mut can, attribute) = (1, CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH);
        if manner.is_cooperative {
            // SAFETY: the call stores one value.
            unsafe {
                self.enter()?.cuDeviceGetAttribute(&mut can, attribute, self.properties.device)?
            };
        }
        let name = &self.properties.name;
        match can {
            0 => Err(unsupported(format!(
                "kernel {kernel} is cooperative, which {name} does not allow"
            ))),
            _ => Ok(()),
        }
    }

    pub fn allow_cluster(&self, function: &Function, manner: Manner) -> Outcome {
        if manner.cluster_blocks() > PORTABLE_CLUSTER {
            let permission = CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;
            // SAFETY: the function is alive.
            unsafe { self.enter()?.cuFuncSetAttribute(function.raw, permission, 1)? };
        }
        Ok(())
    }

    /// `grid` has been checked.
    pub fn resident_blocks(&self, function: &Function, grid: &Grid) -> Outcome<usize> {
        let (driver, mut each) = (self.enter()?, 0);
        let (threads, shared) =
            (grid.threads().iter().product::<usize>() as c_int, grid.shared_bytes());
        // SAFETY: the function is alive, and the call stores one value.
        unsafe {
            driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                &mut each,
                function.raw,
                threads,
                shared,
            )?
        };
        Ok(each as usize * self.properties.multiprocessors)
    }

    fn encode(&self, address: usize, tiling: &Tiling) -> Outcome<EncodedMap> {
        self.require_hopper("a tensor map")?;
        let swizzle = match tiling.swizzle {
            0 => CU_TENSOR_MAP_SWIZZLE_NONE,
            32 => CU_TENSOR_MAP_SWIZZLE_32B,
            64 => CU_TENSOR_MAP_SWIZZLE_64B,
            _ => CU_TENSOR_MAP_SWIZZLE_128B,
        };
        let mut map = EncodedMap([0; MAP_BYTES]);
        // SAFETY: each list has a value for each dimension that it needs, and the call only stores the map.
        unsafe {
            self.enter()?.cuTensorMapEncodeTiled(
                &mut map,
                ELEMENTS[tiling.kind as usize],
                tiling.rank,
                with_exposed_provenance_mut(address),
                tiling.sizes.as_ptr(),
                tiling.stride_bytes[1..].as_ptr(),
                tiling.tile.as_ptr(),
                [1; 5].as_ptr(),
                CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )?
        };
        Ok(map)
    }
}

impl Queue {
    /// # Safety
    /// The queue contract, and `at` holds the addresses of the launch's operands.
    #[inline(never)]
    pub(super) unsafe fn launch_extended(&self, launch: &Launch, at: &[usize]) -> Outcome {
        let Launch { function, grid, arguments } = launch;
        let encode = |map: Option<(usize, &Tiling)>| {
            map.map(|(operand, tiling)| self.context.encode(at[operand], tiling)).transpose()
        };
        let maps = arguments.maps().map(encode).collect::<Outcome<Vec<_>>>()?;
        let pointer = |(plain, map): (*const u8, &Option<EncodedMap>)| -> *const c_void {
            map.as_ref().map_or(plain, |map| map.0.as_ptr()).cast()
        };
        let pointers = Vec::from_iter(arguments.pointers(at).zip(&maps).map(pointer));

        let Manner { is_cooperative, starts_early, cluster } = function.1;
        let attributes = [
            (CU_LAUNCH_ATTRIBUTE_COOPERATIVE, is_cooperative.then_some([1, 0, 0])),
            (
                CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                starts_early.then_some([1, 0, 0]),
            ),
            (CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, cluster),
        ];
        let attribute = |(id, value): (c_int, Option<[u8; 3]>)| {
            Some(LaunchAttribute { id, value: value?.map(u32::from), ..Default::default() })
        };
        let attributes = Vec::from_iter(attributes.into_iter().filter_map(attribute));
        let settings = LaunchSettings {
            blocks: grid.blocks().map(|count| count as u32),
            threads: grid.threads().map(|count| count as u32),
            shared_bytes: grid.shared_bytes() as u32,
            stream: self.raw,
            attributes: attributes.as_ptr(),
            attribute_count: attributes.len() as u32,
        };
        let (driver, raw) = (self.context.enter()?, function.0.cuda()?.raw);
        // SAFETY: the caller's promise. The driver copies the settings and the parameters.
        Ok(unsafe { driver.cuLaunchKernelEx(&settings, raw, pointers.as_ptr(), null_mut()) }?)
    }
}
