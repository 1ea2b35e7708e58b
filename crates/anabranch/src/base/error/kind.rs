//! What can go wrong.

use super::KernelMistake;
use crate::base::memory_report::MemoryReport;

/// The cause of an [`Error`](crate::Error).
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or environment variable is malformed.
    #[error("{name} is {value:?}, but must be {accepted}")]
    #[non_exhaustive]
    Setting {
        /// The setting or variable.
        name: String,
        /// The value it had.
        value: String,
        /// The values it accepts.
        accepted: String,
    },
    /// The device that was asked for cannot be opened.
    #[error("device {device} is unavailable: {reason}")]
    #[non_exhaustive]
    DeviceUnavailable {
        /// The device, such as `cuda:0`.
        device: String,
        /// What was looked for and what was found.
        reason: String,
    },
    /// One of NVIDIA's libraries cannot be loaded.
    #[error("{library} is unavailable: {reason}")]
    #[non_exhaustive]
    LibraryUnavailable {
        /// The library, such as `cuDNN`.
        library: &'static str,
        /// What was looked for and what was found.
        reason: String,
    },
    /// The installed driver or library lacks a function that this call needs.
    #[error("the installed NVIDIA software has no function {symbol}; it is probably too old")]
    #[non_exhaustive]
    MissingSymbol {
        /// The function.
        symbol: &'static str,
    },
    /// The driver or one of NVIDIA's libraries reported an error.
    #[error("{function} failed with {name} ({code})")]
    #[non_exhaustive]
    Driver {
        /// The function that failed, such as `cuLaunchKernel`.
        function: &'static str,
        /// Its status code.
        code: i32,
        /// NVIDIA's name for the code, such as `CUDA_ERROR_INVALID_VALUE`.
        name: String,
    },
    /// A pool cannot supply the memory, even after trimming. The device still works.
    #[error(
        "out of {pool} memory: {requested} bytes requested, {live} live, {cached} cached, limit {limit}{}",
        arrays.as_ref().map(|report| format!("; {report}")).unwrap_or_default()
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// `"device"` or `"pinned"`.
        pool: &'static str,
        /// Bytes asked for.
        requested: usize,
        /// Bytes held by arrays.
        live: usize,
        /// Bytes that the pool holds but no array uses.
        cached: usize,
        /// The most that the pool may hold.
        limit: usize,
        /// What held the memory, if [arrays are tracked](crate::Config::track_arrays).
        arrays: Option<MemoryReport>,
    },
    /// An array's size in bytes would exceed `isize::MAX`.
    #[error("the size of {len} elements of {element_size} bytes overflows")]
    #[non_exhaustive]
    SizeOverflow {
        /// Elements asked for.
        len: usize,
        /// Bytes per element.
        element_size: usize,
    },
    /// A range does not lie inside its array.
    #[error("range {start}..{end} is not within {len} elements")]
    #[non_exhaustive]
    OutOfBounds {
        /// The first element of the range.
        start: usize,
        /// One past its last element.
        end: usize,
        /// The length of the array.
        len: usize,
    },
    /// An operand's length does not fit the operation.
    #[error("{operand} has {actual} elements, but {expected} are needed")]
    #[non_exhaustive]
    LengthMismatch {
        /// The operand.
        operand: &'static str,
        /// The length that the operation needs.
        expected: usize,
        /// The length it has.
        actual: usize,
    },
    /// An argument, such as a shape or a grid, makes no sense.
    #[error("invalid {argument}: {reason}")]
    #[non_exhaustive]
    InvalidArgument {
        /// The argument.
        argument: &'static str,
        /// What is wrong with it, with the values.
        reason: String,
    },
    /// An array, kernel or event was used with a device that did not make it.
    #[error("the {object} belongs to {owner}, but the stream to {user}")]
    #[non_exhaustive]
    WrongDevice {
        /// The kind of object.
        object: &'static str,
        /// The device that made it, with the number of that opening.
        owner: String,
        /// The stream's device, likewise.
        user: String,
    },
    /// A kernel's code was rejected by NVRTC or the driver, or is not PTX that the CPU can read.
    #[error("kernel {kernel} does not compile:\n{log}")]
    #[non_exhaustive]
    Compile {
        /// The kernel's name.
        kernel: String,
        /// The compiler's log.
        log: String,
    },
    /// A kernel's parameters differ from those it was declared with.
    #[error(
        "kernel {kernel} takes {} arguments of {actual:?} bytes, but was declared with {} of {declared:?}",
        actual.len(), declared.len()
    )]
    #[non_exhaustive]
    KernelSignature {
        /// The kernel's name.
        kernel: String,
        /// The size of each declared parameter.
        declared: Vec<usize>,
        /// The size of each parameter in the compiled code.
        actual: Vec<usize>,
    },
    /// A kernel's code writes through a parameter that is declared or given as one that it only reads.
    #[error(
        "kernel {kernel} writes parameter {parameter} at {line}, but may only read it; declare it as written"
    )]
    #[non_exhaustive]
    KernelWritesInput {
        /// The kernel's name.
        kernel: String,
        /// Counted from 0 in the kernel's signature.
        parameter: usize,
        /// The place of a store, such as `<source>:12` or `PTX line 40`.
        line: String,
    },
    /// A kernel's CPU body or a host function panicked. Like a fault on a GPU, this ends all work on the device.
    #[error("kernel {kernel} panicked: {message}")]
    #[non_exhaustive]
    KernelPanicked {
        /// The kernel's name.
        kernel: String,
        /// The panic's message.
        message: String,
    },
    /// A kernel's code was caught in a mistake as it ran. Like a fault on a GPU, this ends all work on the device.
    #[error("kernel {kernel} failed: {description}")]
    #[non_exhaustive]
    KernelFault {
        /// The kernel's name.
        kernel: String,
        /// The kind of mistake.
        mistake: KernelMistake,
        /// All that is known of it, in words.
        description: String,
        /// The parameter whose array it meant, counted from 0 in the kernel's signature.
        parameter: Option<usize>,
        /// The place of the access, in bytes from the start of that array or of a variable.
        offset: Option<i64>,
        /// `blockIdx`.
        block: Option<[usize; 3]>,
        /// `threadIdx`.
        thread: Option<[usize; 3]>,
        /// Such as `<source>:12`, or `PTX line 40` for PTX that does not record the lines of its source.
        line: Option<String>,
    },
    /// Device work conflicts with a live host borrow of a pinned array.
    #[error("the host has borrowed a pinned array that this operation uses; drop the guard first")]
    HostBorrowed,
    /// An array is used while other code has it on [loan](crate::Loan), or after a forgotten one.
    #[error(
        "an array that this operation uses is lent to other code; its loan or export must end first"
    )]
    Lent,
    /// The call needs recorded work to have run, or is otherwise impossible in a capture.
    #[error("this cannot be done in a capture, whose work runs only when the graph is replayed")]
    IllegalInCapture,
    /// A capture's closure issued work that seems meant for the graph to a stream that the capture does
    /// not record. See [`Device::capture`](crate::Device::capture).
    #[error(
        "{operation} is on a stream that the capture does not record, but {}; issue it to the stream \
         that the capture's closure is given, make its stream wait for that one first, or move it \
         out of the closure",
        recorded.as_ref().map_or_else(
            || "the capture recorded nothing else".to_owned(),
            |recorded| format!("it shares an array or a wait with the capture's {recorded}")
        )
    )]
    #[non_exhaustive]
    OutsideCapture {
        /// The operation outside the capture, and where the program issued it.
        operation: String,
        /// Likewise, the capture's operation on the same elements, or its wait for that stream. `None` if the capture is empty.
        recorded: Option<String>,
    },
    /// The device was opened by a process of which this one is a fork.
    #[error("a forked child cannot use its parent's devices")]
    Forked,
    /// Other ranks of a communicator did not come in time. In a collective, this fails the device.
    #[error("rank {rank} timed out after {timeout:?}, waiting for {awaited}")]
    #[non_exhaustive]
    PeerTimeout {
        /// The rank that gave up.
        rank: usize,
        /// What it waited for.
        awaited: String,
        /// The communicator's time-out.
        timeout: std::time::Duration,
    },
    /// Another rank of a communicator has exited or left. In a collective, this fails the device.
    #[error("a peer is lost: {reason}")]
    #[non_exhaustive]
    PeerLost {
        /// What is known of it.
        reason: String,
    },
    /// Two ranks on CPU devices made calls that do not fit together. This fails the devices.
    #[error("rank {} is in {}, but rank {} in {}", ranks[0], calls[0], ranks[1], calls[1])]
    #[non_exhaustive]
    CollectiveMismatch {
        /// The two ranks.
        ranks: [usize; 2],
        /// Their calls.
        calls: [String; 2],
    },
    /// Made by [`Error::other`](crate::Error::other).
    #[error("{message}")]
    #[non_exhaustive]
    Other {
        /// The message.
        message: String,
    },
    /// The device cannot do this.
    #[error("{reason}")]
    #[non_exhaustive]
    Unsupported {
        /// What was asked, and why it cannot be done.
        reason: String,
    },
    /// The operating system refused a request.
    #[error("cannot {action}: {message}")]
    #[non_exhaustive]
    System {
        /// What was tried.
        action: &'static str,
        /// The system's message.
        message: String,
    },
}
