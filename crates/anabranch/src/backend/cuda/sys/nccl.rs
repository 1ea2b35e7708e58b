//! `nccl.h`.

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::{Failure, Handle, Status, Table, constants, functions, owned};

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct UniqueId(pub [u8; NCCL_UNIQUE_ID_BYTES as usize]);

/// `ncclConfig_t` as version 2.17 has it. Later versions fill in the fields that they add.
#[repr(C)]
pub(crate) struct Settings {
    size: usize,
    magic: c_uint,
    version: c_uint,
    pub blocking: c_int,
    cluster_and_block_counts: [c_int; 3],
    pub network: *const c_char,
}

impl Settings {
    pub const NON_BLOCKING: Self = Self {
        size: size_of::<Self>(),
        magic: 0xcafe_beef,
        version: 21700,
        blocking: 0,
        cluster_and_block_counts: [NCCL_CONFIG_UNDEF_INT; 3],
        network: std::ptr::null(),
    };
}

functions! {
    Nccl, survives_exit: true;
    status {
        fn ncclGetUniqueId(id: *mut UniqueId);
        fn ncclCommInitRankConfig(communicator: *mut Handle, size: c_int, id: UniqueId, rank: c_int, settings: Handle);
        fn ncclCommGetAsyncError(communicator: Handle, status: *mut c_int);
        fn ncclCommDestroy(communicator: Handle);
        fn ncclCommAbort(communicator: Handle);
        fn ncclGroupStart();
        fn ncclGroupEnd();

        fn ncclAllReduce(from: *const c_void, to: *mut c_void, len: usize, kind: c_int, reduction: c_int, communicator: Handle, stream: Handle);
        fn ncclReduceScatter(from: *const c_void, to: *mut c_void, len: usize, kind: c_int, reduction: c_int, communicator: Handle, stream: Handle);
        fn ncclAllGather(from: *const c_void, to: *mut c_void, len: usize, kind: c_int, communicator: Handle, stream: Handle);
        fn ncclBroadcast(from: *const c_void, to: *mut c_void, len: usize, kind: c_int, root: c_int, communicator: Handle, stream: Handle);
        fn ncclSend(from: *const c_void, len: usize, kind: c_int, peer: c_int, communicator: Handle, stream: Handle);
        fn ncclRecv(to: *mut c_void, len: usize, kind: c_int, peer: c_int, communicator: Handle, stream: Handle);
    }
    value {
        fn ncclGetVersion(version: *mut c_int) -> c_int;
        fn ncclGetErrorString(code: c_int) -> *const c_char;
        fn ncclGetLastError(communicator: Handle) -> *const c_char;
    }
}

constants! {
    NCCL_UNIQUE_ID_BYTES = 128;
    NCCL_CONFIG_UNDEF_INT = c_int::MIN;
    ncclRemoteError = 6;
    ncclInProgress = 7;
    ncclSum = 0;
    ncclProd = 1;
    ncclMax = 2;
    ncclMin = 3;
    ncclAvg = 4;
    ncclInt8 = 0;
    ncclUint8 = 1;
    ncclInt32 = 2;
    ncclUint32 = 3;
    ncclInt64 = 4;
    ncclUint64 = 5;
    ncclFloat16 = 6;
    ncclFloat32 = 7;
    ncclFloat64 = 8;
    ncclBfloat16 = 9;
}

impl Nccl {
    /// The state of what a communicator does in the background.
    ///
    /// # Safety
    /// The communicator is alive, and no other thread is calling with it.
    pub unsafe fn state(&'static self, communicator: Handle) -> Status {
        let mut code = 0;
        // SAFETY: the caller's promise, and the call stores one value.
        unsafe { self.ncclCommGetAsyncError(communicator, &mut code)? };
        match code {
            0 => Ok(()),
            _ => Err(Failure { function: "NCCL", code: Some(code), library: self }),
        }
    }
}

impl Table for Nccl {
    fn status_name(&'static self, code: c_int) -> Option<String> {
        // SAFETY: the library returns static C strings.
        let (name, detail) = unsafe {
            (owned(self.ncclGetErrorString(code)?)?, owned(self.ncclGetLastError(Handle::NULL)?)?)
        };
        Some(if detail.is_empty() { name } else { format!("{name}: {}", detail.trim()) })
    }
}
