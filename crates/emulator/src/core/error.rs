//! Why a call fails.

/// The errors that the emulator gives, with the numbers of `cudaError_t`. The driver's mostly agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
#[expect(missing_docs, reason = "each has the name and the meaning that CUDA gives it")]
pub enum Error {
    InvalidValue = 1,
    MemoryAllocation = 2,
    InitializationError = 3,
    InvalidConfiguration = 9,
    InvalidPitchValue = 12,
    InvalidSymbol = 13,
    InvalidMemcpyDirection = 21,
    MissingConfiguration = 52,
    InvalidDeviceFunction = 98,
    NoDevice = 100,
    InvalidDevice = 101,
    InvalidImage = 200,
    InvalidContext = 201,
    NoKernelImageForDevice = 209,
    UnsupportedLimit = 215,
    PeerAccessUnsupported = 217,
    InvalidPtx = 218,
    UnsupportedPtxVersion = 222,
    UnsupportedExecAffinity = 224,
    FileNotFound = 301,
    OperatingSystem = 304,
    InvalidResourceHandle = 400,
    IllegalState = 401,
    NotFound = 500,
    NotReady = 600,
    IllegalAddress = 700,
    LaunchOutOfResources = 701,
    PeerAccessAlreadyEnabled = 704,
    PeerAccessNotEnabled = 705,
    ContextIsDestroyed = 709,
    Assert = 710,
    HostMemoryAlreadyRegistered = 712,
    HostMemoryNotRegistered = 713,
    MisalignedAddress = 716,
    LaunchFailure = 719,
    CooperativeLaunchTooLarge = 720,
    NotPermitted = 800,
    NotSupported = 801,
    StreamCaptureUnsupported = 900,
    StreamCaptureInvalidated = 901,
    StreamCaptureMerge = 902,
    StreamCaptureUnmatched = 903,
    StreamCaptureUnjoined = 904,
    StreamCaptureIsolation = 905,
    StreamCaptureImplicit = 906,
    CapturedEvent = 907,
    StreamCaptureWrongThread = 908,
    GraphExecUpdateFailure = 910,
    InvalidClusterSize = 912,
    InvalidResourceType = 914,
    InvalidResourceConfiguration = 915,
    Unknown = 999,
}

/// The result of a call.
pub type Result<T = ()> = std::result::Result<T, Error>;

/// Fails with `error` unless the condition holds.
pub fn require(condition: bool, error: Error) -> Result {
    if condition { Ok(()) } else { Err(error) }
}

/// Fails with [`Error::InvalidValue`] unless the condition holds.
pub fn valid(condition: bool) -> Result {
    require(condition, Error::InvalidValue)
}

/// Says on the standard error stream that `what`, a noun, is not supported, and gives the error for that.
pub fn unsupported<T>(what: &str) -> Result<T> {
    crate::report::say(&format!("{what} is not supported by the emulator"));
    Err(Error::NotSupported)
}
