//! `cuda.h`.

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::{Handle, Table, constants, functions, owned};
use crate::base::grid::Grid;

/// `CUmemAllocationProp`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct AllocationProperties {
    pub kind: c_int,
    pub handle_types: c_int,
    pub location: [c_int; 2],
    pub unused: [u64; 2],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(crate) struct AccessDescription {
    pub location: [c_int; 2],
    pub flags: c_int,
}

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
pub(crate) struct KernelNodeParameters {
    pub function: Handle,
    pub blocks: [c_uint; 3],
    pub threads: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub parameters: *const *const c_void,
    pub extra: *mut c_void,
    pub kernel: Handle,
    pub context: Handle,
}

impl KernelNodeParameters {
    pub const EMPTY: Self = Self {
        function: Handle::NULL,
        blocks: [0; 3],
        threads: [0; 3],
        shared_bytes: 0,
        parameters: std::ptr::null(),
        extra: std::ptr::null_mut(),
        kernel: Handle::NULL,
        context: Handle::NULL,
    };

    pub fn new(function: Handle, grid: &Grid, parameters: &[*const c_void]) -> Self {
        Self {
            function,
            blocks: grid.blocks().map(|count| count as u32),
            threads: grid.threads().map(|count| count as u32),
            shared_bytes: grid.shared_bytes() as u32,
            parameters: parameters.as_ptr(),
            ..Self::EMPTY
        }
    }
}

/// `CUgraphNodeParams`, for a node that sets or copies memory.
#[repr(C)]
pub(crate) struct NodeParameters {
    pub kind: [c_int; 4],
    pub words: [usize; 30],
}

impl NodeParameters {
    /// The places among the words of a memset's context, a copy's context and a copy's description.
    pub const PLACES: [usize; 3] = [5, 1, 2];

    pub fn new(kind: c_int) -> Self {
        Self { kind: [kind, 0, 0, 0], words: [0; _] }
    }

    /// Sets a memset's context, and gives the place of its `CUDA_MEMSET_NODE_PARAMS`.
    pub fn memset(&mut self, context: Handle) -> *mut [usize; 5] {
        self.words[Self::PLACES[0]] = context.0.expose_provenance();
        self.words.as_mut_ptr().cast()
    }

    /// Sets a copy's context, and gives the place of its `CUDA_MEMCPY3D`.
    pub fn memcpy(&mut self, context: Handle) -> *mut [usize; 25] {
        self.words[Self::PLACES[1]] = context.0.expose_provenance();
        self.words[Self::PLACES[2]..].as_mut_ptr().cast()
    }
}

/// `CUdevResource`.
#[repr(C)]
pub(crate) struct Resource(pub [u64; 18]);

/// `CUgraphEdgeData`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Edge {
    pub from_port: u8,
    pub to_port: u8,
    pub kind: u8,
    pub unused: [u8; 5],
}

/// `CUlaunchConfig`.
#[repr(C)]
pub(crate) struct LaunchSettings {
    pub blocks: [c_uint; 3],
    pub threads: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

/// `CUlaunchAttribute`.
#[derive(Default)]
#[repr(C, align(8))]
pub(crate) struct LaunchAttribute {
    pub id: c_int,
    pub padding: c_uint,
    pub value: [c_uint; 3],
    pub unused: [c_uint; 13],
}

/// `CUtensorMap`.
#[repr(C, align(128))]
pub(crate) struct EncodedMap(pub [u8; 128]);

functions! {
    Driver, survives_exit: true;
    status {
        fn cuInit(flags: c_uint);
        fn cuGetErrorName(code: c_int, name: *mut *const c_char);
        fn cuDeviceGetCount(count: *mut c_int);
        fn cuDeviceGet(device: *mut c_int, ordinal: c_int);
        fn cuDeviceGetName(name: *mut c_char, len: c_int, device: c_int);
        fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int);
        fn cuDeviceTotalMem_v2(bytes: *mut usize, device: c_int);
        fn cuDevicePrimaryCtxRetain(context: *mut Handle, device: c_int);
        fn cuDeviceCanAccessPeer(possible: *mut c_int, device: c_int, peer: c_int);
        fn cuCtxEnablePeerAccess(peer: Handle, flags: c_uint);
        fn cuCtxGetCurrent(context: *mut Handle);
        fn cuCtxSetCurrent(context: Handle);
        fn cuThreadExchangeStreamCaptureMode(mode: *mut c_int);
        fn cuDeviceGetDevResource(device: c_int, resource: *mut Resource, kind: c_int);
        fn cuDevResourceGenerateDesc(description: *mut Handle, resources: *mut Resource, count: c_uint);
        fn cuGreenCtxCreate(green: *mut Handle, description: Handle, device: c_int, flags: c_int);
        fn cuCtxFromGreenCtx(context: *mut Handle, green: Handle);

        fn cuStreamCreateWithPriority(stream: *mut Handle, flags: c_int, priority: c_int);
        fn cuStreamDestroy_v2(stream: Handle);
        fn cuStreamGetCtx(stream: Handle, context: *mut Handle);
        fn cuStreamIsCapturing(stream: Handle, status: *mut c_int);
        fn cuStreamQuery(stream: Handle);
        fn cuStreamSynchronize(stream: Handle);
        fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
        fn cuStreamWaitValue32_v2(stream: Handle, address: usize, value: u32, flags: c_int);
        fn cuEventCreate(event: *mut Handle, flags: c_int);
        fn cuEventDestroy_v2(event: Handle);
        fn cuEventRecord(event: Handle, stream: Handle);
        fn cuEventQuery(event: Handle);
        fn cuEventSynchronize(event: Handle);
        fn cuEventElapsedTime(milliseconds: *mut f32, start: Handle, end: Handle);

        fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
        fn cuMemAlloc_v2(address: *mut usize, bytes: usize);
        fn cuMemFree_v2(address: usize);
        fn cuMemHostAlloc(address: *mut *mut c_void, bytes: usize, flags: c_int);
        fn cuMemFreeHost(address: *mut c_void);
        fn cuMemGetAllocationGranularity(bytes: *mut usize, properties: *const AllocationProperties, option: c_int);
        fn cuMemAddressReserve(address: *mut usize, bytes: usize, alignment: usize, hint: usize, flags: u64);
        fn cuMemAddressFree(address: usize, bytes: usize);
        fn cuMemCreate(memory: *mut u64, bytes: usize, properties: *const AllocationProperties, flags: u64);
        fn cuMemRelease(memory: u64);
        fn cuMemMap(address: usize, bytes: usize, offset: usize, memory: u64, flags: u64);
        fn cuMemUnmap(address: usize, bytes: usize);
        fn cuMemSetAccess(address: usize, bytes: usize, access: *const AccessDescription, count: usize);
        fn cuPointerGetAttributes(count: c_uint, attributes: *mut c_int, values: *mut *mut c_void, address: usize);
        fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: usize, bytes: usize, stream: Handle);
        fn cuMemcpyAsync(to: usize, from: usize, bytes: usize, stream: Handle);
        fn cuMemcpyPeerAsync(to: usize, destination: Handle, from: usize, source: Handle, bytes: usize, stream: Handle);

        fn cuModuleLoadDataEx(module: *mut Handle, image: *const c_void, count: c_uint, options: *mut c_int, values: *mut *mut c_void);
        fn cuModuleUnload(module: Handle);
        fn cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
        fn cuFuncGetParamInfo(function: Handle, index: usize, offset: *mut usize, bytes: *mut usize);
        fn cuFuncGetAttribute(value: *mut c_int, attribute: c_int, function: Handle);
        fn cuFuncSetAttribute(function: Handle, attribute: c_int, value: c_int);
        fn cuLaunchKernel(
            function: Handle, blocks_x: c_uint, blocks_y: c_uint, blocks_z: c_uint,
            threads_x: c_uint, threads_y: c_uint, threads_z: c_uint, shared_bytes: c_uint,
            stream: Handle, parameters: *const *const c_void, extra: *mut *mut c_void
        );
        fn cuLaunchKernelEx(
            settings: *const LaunchSettings, function: Handle, parameters: *const *const c_void, extra: *mut *mut c_void
        );
        fn cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks: *mut c_int, function: Handle, threads: c_int, shared_bytes: usize);
        fn cuTensorMapEncodeTiled(
            map: *mut EncodedMap, element: c_int, rank: c_uint, address: *mut c_void, sizes: *const u64,
            strides: *const u64, tile: *const c_uint, steps: *const c_uint, interleave: c_int, swizzle: c_int,
            promotion: c_int, fill: c_int
        );
        fn cuLaunchHostFunc(stream: Handle, function: *const c_void, data: *mut c_void);

        fn cuStreamBeginCapture_v2(stream: Handle, mode: c_int);
        fn cuStreamGetCaptureInfo_v2(stream: Handle, status: *mut c_int, id: *mut u64, graph: *mut Handle, nodes: *mut *const Handle, count: *mut usize);
        fn cuStreamUpdateCaptureDependencies(stream: Handle, nodes: *mut Handle, count: usize, mode: c_int);
        fn cuGraphAddChildGraphNode(node: *mut Handle, graph: Handle, before: *const Handle, count: usize, child: Handle);
        fn cuGraphCreate(graph: *mut Handle, flags: c_uint);
        fn cuGraphAddKernelNode_v2(node: *mut Handle, graph: Handle, before: *const Handle, count: usize, kernel: *const KernelNodeParameters);
        fn cuGraphAddDependencies_v2(graph: Handle, from: *const Handle, to: *const Handle, edges: *const Edge, count: usize);
        fn cuGraphExecKernelNodeSetParams_v2(executable: Handle, node: Handle, kernel: *const KernelNodeParameters);
        fn cuGraphExecChildGraphNodeSetParams(executable: Handle, node: Handle, child: Handle);
        fn cuGraphGetNodes(graph: Handle, nodes: *mut Handle, count: *mut usize);
        fn cuGraphNodeGetType(node: Handle, kind: *mut c_int);
        fn cuGraphKernelNodeGetParams_v2(node: Handle, kernel: *mut KernelNodeParameters);
        fn cuGraphKernelNodeSetParams_v2(node: Handle, kernel: *const KernelNodeParameters);
        fn cuGraphKernelNodeGetAttribute(node: Handle, attribute: c_int, value: *mut [c_uint; 16]);
        fn cuGraphMemsetNodeGetParams(node: Handle, memset: *mut [usize; 5]);
        fn cuGraphMemcpyNodeGetParams(node: Handle, copy: *mut [usize; 25]);
        fn cuGraphNodeSetParams(node: Handle, parameters: *mut NodeParameters);
        fn cuStreamEndCapture(stream: Handle, graph: *mut Handle);
        fn cuGraphInstantiateWithFlags(executable: *mut Handle, graph: Handle, flags: u64);
        fn cuGraphLaunch(executable: Handle, stream: Handle);
        fn cuGraphExecDestroy(executable: Handle);
        fn cuGraphDestroy(graph: Handle);
    }
    value {
        fn cuDriverGetVersion(version: *mut c_int) -> c_int;
    }
}

constants! {
    CUDA_ERROR_INVALID_VALUE = 1;
    CUDA_ERROR_OUT_OF_MEMORY = 2;
    CUDA_ERROR_STUB_LIBRARY = 34;
    CUDA_ERROR_NO_DEVICE = 100;
    CUDA_ERROR_NOT_FOUND = 500;
    CUDA_ERROR_NOT_READY = 600;
    CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED = 704;
    CUDA_ERROR_NOT_SUPPORTED = 801;
    CUDA_ERROR_SYSTEM_NOT_READY = 802;
    CUDA_ERROR_SYSTEM_DRIVER_MISMATCH = 803;
    CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE = 804;
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16;
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75;
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76;
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97;
    CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102;
    CU_STREAM_NON_BLOCKING = 1;
    CU_STREAM_WAIT_VALUE_EQ = 1;
    CU_STREAM_CAPTURE_MODE_RELAXED = 2;
    CU_STREAM_SET_CAPTURE_DEPENDENCIES = 1;
    CU_STREAM_CAPTURE_STATUS_NONE = 0;
    CU_DEV_RESOURCE_TYPE_SM = 1;
    CU_GREEN_CTX_DEFAULT_STREAM = 1;
    CU_GRAPH_NODE_TYPE_KERNEL = 0;
    CU_GRAPH_NODE_TYPE_MEMCPY = 1;
    CU_GRAPH_NODE_TYPE_MEMSET = 2;
    CU_EVENT_DEFAULT = 0;
    CU_EVENT_DISABLE_TIMING = 2;
    CU_MEMHOSTALLOC_PORTABLE = 1;
    CU_MEMHOSTALLOC_DEVICEMAP = 2;
    CU_MEM_ALLOCATION_TYPE_PINNED = 1;
    CU_MEM_LOCATION_TYPE_DEVICE = 1;
    CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3;
    CU_MEM_ALLOC_GRANULARITY_RECOMMENDED = 1;
    CU_MEMORYTYPE_DEVICE = 2;
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2;
    CU_POINTER_ATTRIBUTE_IS_MANAGED = 8;
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9;
    CU_JIT_ERROR_LOG_BUFFER = 5;
    CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6;
    CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES = 1;
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8;
    CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH = 11;
    CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14;
    CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH = 95;
    CU_LAUNCH_ATTRIBUTE_COOPERATIVE = 2;
    CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4;
    CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6;
    CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC = 1;
    CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC = 1;
    CU_TENSOR_MAP_DATA_TYPE_UINT8 = 0;
    CU_TENSOR_MAP_DATA_TYPE_UINT16 = 1;
    CU_TENSOR_MAP_DATA_TYPE_UINT32 = 2;
    CU_TENSOR_MAP_DATA_TYPE_INT32 = 3;
    CU_TENSOR_MAP_DATA_TYPE_UINT64 = 4;
    CU_TENSOR_MAP_DATA_TYPE_INT64 = 5;
    CU_TENSOR_MAP_DATA_TYPE_FLOAT16 = 6;
    CU_TENSOR_MAP_DATA_TYPE_FLOAT32 = 7;
    CU_TENSOR_MAP_DATA_TYPE_FLOAT64 = 8;
    CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 = 9;
    CU_TENSOR_MAP_SWIZZLE_NONE = 0;
    CU_TENSOR_MAP_SWIZZLE_32B = 1;
    CU_TENSOR_MAP_SWIZZLE_64B = 2;
    CU_TENSOR_MAP_SWIZZLE_128B = 3;
    CU_TENSOR_MAP_INTERLEAVE_NONE = 0;
    CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2;
    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0;
}

impl Table for Driver {
    fn status_name(&'static self, code: c_int) -> Option<String> {
        let mut name = std::ptr::null();
        // SAFETY: the driver stores a static C string, or null.
        unsafe { self.cuGetErrorName(code, &mut name).ok().and_then(|()| owned(name)) }
    }
}
