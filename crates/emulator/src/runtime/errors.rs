//! What surrounds each call, each thread's last error, and the names of errors.

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;

use super::abi::IS_PER_THREAD;
use crate::core::{Error, Result, contexts, work};
use crate::report;

thread_local! {
    static LAST: Cell<i32> = const { Cell::new(0) };
}

/// Makes `error` the calling thread's last, and gives its number.
pub fn fail(error: Error) -> i32 {
    LAST.set(error as i32);
    error as i32
}

/// Runs the body of an exported function.
pub(super) fn call(
    name: &'static str,
    is_per_thread: bool,
    body: &mut dyn FnMut() -> Result,
) -> i32 {
    if work::is_in_host_call() {
        report::say(&format!("{name} is called from a host function, which may not use CUDA"));
        return fail(Error::NotPermitted);
    }
    if !name.starts_with('_') {
        contexts::IS_STARTED.store(true, Relaxed);
    }
    IS_PER_THREAD.set(is_per_thread);
    match catch_unwind(AssertUnwindSafe(|| report::within_call(name, body))) {
        Ok(Ok(())) => 0,
        Ok(Err(Error::NotReady)) => Error::NotReady as i32,
        Ok(Err(error)) => fail(error),
        Err(_) => fail(Error::Unknown),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> i32 {
    LAST.replace(0)
}

#[unsafe(no_mangle)]
extern "C" fn cudaPeekAtLastError() -> i32 {
    LAST.get()
}

/// The names of the errors, without their prefix. Each has the number that precedes it, or else the next one.
const NAMES: &str = "\
    1 InvalidValue MemoryAllocation InitializationError CudartUnloading ProfilerDisabled \
    ProfilerNotInitialized ProfilerAlreadyStarted ProfilerAlreadyStopped InvalidConfiguration 12 \
    InvalidPitchValue InvalidSymbol 16 InvalidHostPointer InvalidDevicePointer InvalidTexture \
    InvalidTextureBinding InvalidChannelDescriptor InvalidMemcpyDirection AddressOfConstant \
    TextureFetchFailed TextureNotBound SynchronizationError InvalidFilterSetting \
    InvalidNormSetting MixedDeviceExecution 31 NotYetImplemented MemoryValueTooLarge 34 \
    StubLibrary InsufficientDriver CallRequiresNewerDriver InvalidSurface 43 \
    DuplicateVariableName DuplicateTextureName DuplicateSurfaceName DevicesUnavailable 49 \
    IncompatibleDriverContext 52 MissingConfiguration PriorLaunchFailure 65 \
    LaunchMaxDepthExceeded LaunchFileScopedTex LaunchFileScopedSurf SyncDepthExceeded \
    LaunchPendingCountExceeded 98 InvalidDeviceFunction 100 NoDevice InvalidDevice \
    DeviceNotLicensed SoftwareValidityNotEstablished 127 StartupFailure 200 InvalidKernelImage \
    DeviceUninitialized 205 MapBufferObjectFailed UnmapBufferObjectFailed ArrayIsMapped \
    AlreadyMapped NoKernelImageForDevice AlreadyAcquired NotMapped NotMappedAsArray \
    NotMappedAsPointer ECCUncorrectable UnsupportedLimit DeviceAlreadyInUse \
    PeerAccessUnsupported InvalidPtx InvalidGraphicsContext NvlinkUncorrectable \
    JitCompilerNotFound UnsupportedPtxVersion JitCompilationDisabled UnsupportedExecAffinity \
    UnsupportedDevSideSync Contained 300 InvalidSource FileNotFound SharedObjectSymbolNotFound \
    SharedObjectInitFailed OperatingSystem 400 InvalidResourceHandle IllegalState LossyQuery 500 \
    SymbolNotFound 600 NotReady 700 IllegalAddress LaunchOutOfResources LaunchTimeout \
    LaunchIncompatibleTexturing PeerAccessAlreadyEnabled PeerAccessNotEnabled 708 \
    SetOnActiveProcess ContextIsDestroyed Assert TooManyPeers HostMemoryAlreadyRegistered \
    HostMemoryNotRegistered HardwareStackError IllegalInstruction MisalignedAddress \
    InvalidAddressSpace InvalidPc LaunchFailure CooperativeLaunchTooLarge TensorMemoryLeak 800 \
    NotPermitted NotSupported SystemNotReady SystemDriverMismatch CompatNotSupportedOnDevice \
    MpsConnectionFailed MpsRpcFailure MpsServerNotReady MpsMaxClientsReached \
    MpsMaxConnectionsReached MpsClientTerminated CdpNotSupported CdpVersionMismatch 900 \
    StreamCaptureUnsupported StreamCaptureInvalidated StreamCaptureMerge StreamCaptureUnmatched \
    StreamCaptureUnjoined StreamCaptureIsolation StreamCaptureImplicit CapturedEvent \
    StreamCaptureWrongThread Timeout GraphExecUpdateFailure ExternalDevice InvalidClusterSize \
    FunctionNotLoaded InvalidResourceType InvalidResourceConfiguration 999 Unknown 10000 \
    ApiFailureBase";

/// The texts that programs are known to compare or to search their logs for. Any other is its name in words.
const TEXTS: [(i32, &CStr); 11] = [
    (0, c"no error"),
    (1, c"invalid argument"),
    (2, c"out of memory"),
    (9, c"invalid configuration argument"),
    (100, c"no CUDA-capable device is detected"),
    (101, c"invalid device ordinal"),
    (600, c"device not ready"),
    (700, c"an illegal memory access was encountered"),
    (710, c"device-side assert triggered"),
    (719, c"unspecified launch failure"),
    (801, c"operation not supported"),
];

/// The name and the text of each status.
static STATUSES: LazyLock<HashMap<i32, [CString; 2]>> = LazyLock::new(|| {
    let mut all = HashMap::from([(0, [c"cudaSuccess".into(), CString::default()])]);
    let mut number = 0;
    for word in NAMES.split(' ') {
        if let Ok(start) = word.parse() {
            number = start;
            continue;
        }
        let (mut text, mut is_in_word) = (String::new(), false);
        for c in word.chars() {
            text.extend((is_in_word && c.is_uppercase()).then_some(' '));
            text.push(c.to_ascii_lowercase());
            is_in_word = c.is_lowercase();
        }
        let both = [format!("cudaError{word}"), text];
        all.insert(number, both.map(|text| CString::new(text).unwrap_or_default()));
        number += 1;
    }
    TEXTS
        .iter()
        .for_each(|&(number, text)| _ = all.entry(number).and_modify(|one| one[1] = text.into()));
    all
});

/// Part 0 is the name of a status, and part 1 its text.
pub fn look_up(status: i32, part: usize) -> *const c_char {
    STATUSES.get(&status).map_or(c"unrecognized error code".as_ptr(), |both| both[part].as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorName(status: i32) -> *const c_char {
    look_up(status, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(status: i32) -> *const c_char {
    look_up(status, 1)
}
