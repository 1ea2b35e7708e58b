//! A kernel in the form that the machine runs.

use std::collections::HashMap;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::lanes::{Compute, Register, Rows};
use crate::limits;
use crate::module::{Module, Place};
use crate::types::Space;

/// An entry point that is ready to run.
pub struct Kernel {
    pub(crate) module: Arc<Module>,
    pub(crate) code: Vec<Instruction>,
    /// The entry point, then the functions that it can call.
    pub(crate) functions: Vec<Function>,
    /// The place in that list of each of those, by its number in the module.
    pub(crate) linked: HashMap<usize, usize>,
    pub(crate) constants: Rows,
    pub(crate) parameters: Vec<Slot>,
    /// The name and size of each shared variable. The first stands for the dynamic shared memory.
    pub(crate) shared: Vec<(String, usize)>,
    pub(crate) most_threads: Option<usize>,
    pub(crate) required_threads: Option<[usize; 3]>,
}

impl Kernel {
    /// The size of each parameter in bytes.
    pub fn parameter_sizes(&self) -> Vec<usize> {
        self.parameters.iter().map(|slot| slot.bytes).collect()
    }

    /// The bytes of its shared variables.
    pub fn static_shared_bytes(&self) -> usize {
        self.shared.iter().map(|(_, bytes)| bytes).sum()
    }

    /// The most threads that a block may have.
    pub fn most_threads(&self) -> usize {
        self.most_threads.unwrap_or(usize::MAX).min(1024)
    }

    /// Says why a GPU would refuse a block of this shape with this much dynamic shared memory.
    pub fn check_block(&self, threads: [usize; 3], shared_bytes: usize) -> Result<(), String> {
        let count = threads.into_iter().fold(1, usize::saturating_mul);
        let most = self.most_threads.unwrap_or(usize::MAX).min(1024);
        let shared = self.shared.iter().fold(shared_bytes, |sum, one| sum.saturating_add(one.1));
        match self.required_threads {
            Some(required) if required != threads => {
                Err(format!("the kernel needs blocks of {required:?} threads, not {threads:?}"))
            }
            _ if !(1..=most).contains(&count) => {
                Err(format!("the kernel allows 1 to {most} threads in a block, not {count}"))
            }
            _ if shared > limits::SHARED_BYTES => Err(format!(
                "a block has at most {} bytes of shared memory, not {shared}",
                limits::SHARED_BYTES
            )),
            _ => Ok(()),
        }
    }
}

/// A range of the kernel's parameters, or of a function's part of the stack.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub offset: usize,
    pub bytes: usize,
}

#[derive(Default)]
pub struct Function {
    /// The place of its first instruction.
    pub start: usize,
    /// The size of its frame. The first narrow row holds each lane's return address.
    pub narrow_rows: usize,
    pub wide_rows: usize,
    pub stack_bytes: usize,
    pub parameters: Vec<Slot>,
    pub results: Vec<Slot>,
}

pub struct Instruction {
    pub op: Op,
    /// The outputs, then the inputs.
    pub registers: SmallVec<[Register; 4]>,
    pub outputs: usize,
    /// A predicate, and the value that it has in the lanes that take part.
    pub guard: Option<(Register, bool)>,
    /// One instruction of PTX may become several here. The first of those counts as it.
    pub counts: bool,
    pub place: Place,
}

pub enum Op {
    Compute(Compute, Flow),
    /// Reads a special register that differs among threads or launches.
    Special(Special),
    /// Gives the generic address of this byte of the function's part of the stack.
    StackAddress(usize),
    /// Reads from the kernel's parameter `index`, at a place among them that is known to be inside it.
    Parameter {
        index: usize,
        slot: Slot,
        is_signed: bool,
    },
    /// Has an output for each element, and takes the address.
    Load(Access),
    /// Takes the address, then each element.
    Store(Access),
    /// Gives the old value, and takes the address and two values. The function makes the new value of those three.
    Atomic(Access, Box<dyn Fn([u64; 3]) -> u64 + Send + Sync>),
    Fence,
    /// With other than one target, it takes the index of the one to go to.
    Branch(SmallVec<[usize; 1]>),
    /// With no callee, it takes the function's address.
    Call(Box<Call>),
    Return,
    Exit,
    Trap,
    /// Lets other threads run.
    Yield,
    /// Gives one value, and takes the barrier's number, its count of threads or 0, and a predicate.
    Barrier(Barrier),
    /// Gives a value and a predicate, and takes the mask of members, a value and two controls.
    Exchange(Exchange),
    /// `vprintf`, with its result and arguments.
    Print,
    /// `__assertfail`, which takes the condition's text, the file's name and the line.
    AssertionFailed,
}

/// How an address among the inputs of a computation reaches its result.
#[derive(Clone, Copy, PartialEq)]
pub enum Flow {
    Kept,
    /// An input is multiplied, so it is an index rather than an address.
    Scaled,
    /// The result may be any address.
    Unknown,
}

#[derive(Clone, Copy)]
pub enum Special {
    /// The next four hold an axis.
    Thread(usize),
    Block(usize),
    Threads(usize),
    Blocks(usize),
    Lane,
    Warp,
    DynamicSharedBytes,
    Nanoseconds,
}

#[derive(Clone, Copy)]
pub struct Access {
    /// `None` for a generic address.
    pub space: Option<Space>,
    pub offset: i64,
    /// Of one element.
    pub bytes: usize,
    pub is_signed: bool,
    pub origins: Origins,
}

/// The parameters from which a value may have been computed, with a bit for each of the first 63.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Origins(pub u64);

impl Origins {
    /// The value may be an address that came another way, such as from memory.
    pub const UNKNOWN: Self = Self(1 << 63);

    pub fn parameter(index: usize) -> Self {
        Self(1 << index.min(63))
    }
}

pub struct Call {
    /// The next two are places among the kernel's functions.
    pub callee: Option<usize>,
    pub caller: usize,
    pub arguments: Vec<Slot>,
    pub results: Vec<Slot>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Barrier {
    pub kind: BarrierKind,
    /// Whether all threads must be at the same instruction.
    pub is_aligned: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum BarrierKind {
    Sync,
    /// Counts the warp as having arrived, but does not hold it.
    Arrive,
    /// The next three reduce the threads' predicates.
    Count,
    All,
    Any,
}

/// What the lanes of a warp do together.
#[derive(Clone, Copy, PartialEq)]
pub enum Exchange {
    Sync,
    ActiveMask,
    ShuffleUp,
    ShuffleDown,
    ShuffleButterfly,
    ShuffleIndex,
    VoteAll,
    VoteAny,
    VoteUniform,
    Ballot,
    MatchAny,
    MatchAll,
    Sum,
    And,
    Or,
    Xor,
    Min { is_signed: bool },
    Max { is_signed: bool },
}
