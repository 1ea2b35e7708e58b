//! The typed form of a kernel, which the analyses read and the machine's compiler consumes.
//!
//! A [`Program`] is an entry point and the functions that it can call, as one list of instructions. One
//! instruction of PTX becomes one or a few of these. They keep the scope and the ordering of each access, and
//! whatever the machine cannot run is there as [`Op::Opaque`]. In a well-formed program:
//!
//! - each instruction has the registers that its [`Op`] describes, of the widths that its types give;
//! - a register belongs to one function, and a branch stays within its function;
//! - each function ends with an instruction that has no guard and does not fall through.

mod flow;
mod memory;
mod pure;
mod tensor;

use std::collections::HashMap;
use std::ops::Range;

use smallvec::SmallVec;

use crate::error::{FaultKind, LoadError};
use crate::module::Place;
pub use flow::FlowGraph;
pub use memory::{Access, Copies, Ordering, Scope, Update};
pub use pure::{Pure, RealOp, Relation, Video, VideoOp};
pub use tensor::{Fragments, Matrix, Mma};

#[derive(Debug, Default)]
pub struct Program {
    pub code: Vec<Instruction>,
    /// The entry point, then the functions that it can call.
    pub functions: Vec<Function>,
    /// The place in that list of each of those, by its number in the module.
    pub linked: HashMap<usize, usize>,
    /// How many registers there are, other than constants.
    pub registers: usize,
    /// The bits of each constant.
    pub constants: Vec<u64>,
    pub parameters: Vec<Slot>,
    /// The first stands for the dynamic shared memory.
    pub shared: Vec<SharedVariable>,
    /// Why the machine cannot run it, if the reason is no single instruction.
    pub refusal: Option<LoadError>,
}

#[derive(Debug, Default)]
pub struct SharedVariable {
    /// The phrase by which messages name it.
    pub name: String,
    pub bytes: usize,
    /// Whether it is the part that CUDA keeps for cooperative groups, which starts as zeros.
    pub is_reserved: bool,
}

#[derive(Debug, Default)]
pub struct Function {
    pub code: Range<usize>,
    pub stack_bytes: usize,
    pub parameters: Vec<Slot>,
    pub results: Vec<Slot>,
}

/// A range of the kernel's parameters, or of a function's part of the stack.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub offset: usize,
    pub bytes: usize,
}

/// A register or a constant. One of up to 32 bits is *narrow*, and the bits above its own size hold anything.
/// A predicate is narrow too, with all bits set for true.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Register {
    pub number: u32,
    pub is_wide: bool,
    pub is_constant: bool,
}

#[derive(Debug)]
pub struct Instruction {
    pub op: Op,
    /// The outputs, then the inputs.
    pub registers: SmallVec<[Register; 4]>,
    pub outputs: usize,
    /// A predicate, and the value that it has in the lanes that take part.
    pub guard: Option<(Register, bool)>,
    /// Whether it is the first of those that came from one instruction of PTX.
    pub counts: bool,
    pub place: Place,
}

#[derive(Debug)]
pub enum Op {
    /// Gives one value that depends on its inputs alone.
    Pure(Pure),
    /// Reads a special register.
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
    /// Like a load of words, but also takes a count of bytes. It reads only so many, and gives zeros for the rest.
    LoadPrefix(Access),
    /// Takes the address, then each element.
    Store(Access),
    /// Gives the old value, and takes the address and two values.
    Atomic(Access, Update),
    Fence(Scope),
    /// Groups the thread's asynchronous copies, or waits for them.
    Copies(Copies),
    /// `griddepcontrol.wait`.
    WaitForGrids,
    /// With other than one target, it takes the index of the one to go to.
    Branch(SmallVec<[usize; 1]>),
    /// With no callee, it takes the function's address.
    Call(Box<Call>),
    Return,
    Exit,
    /// Ends the launch with this mistake.
    Trap(FaultKind, &'static str),
    /// Lets other threads run.
    Yield,
    /// Gives one value, and takes the barrier's number, its count of threads or 0, and a predicate.
    Barrier(Barrier),
    /// Gives a value and a predicate, and takes the mask of members, a value and two controls.
    Exchange(Exchange),
    /// Gives the fragments of D. It takes those of A, B and C, and then a sparse A's metadata.
    Mma(Box<Mma>),
    /// Gives the function's result, and takes its arguments in wide registers.
    External(External),
    /// An instruction that the machine lacks. Its outputs get values of which nothing is known.
    Opaque(Box<LoadError>),
}

#[derive(Clone, Copy, Debug)]
pub enum Special {
    /// The next four hold an axis.
    Thread(usize),
    Block(usize),
    Threads(usize),
    Blocks(usize),
    Lane,
    Warp,
    DynamicSharedBytes,
    /// The address of the words with which a cooperative grid synchronises, or null.
    GridWorkspace,
    Nanoseconds,
}

/// The functions that CUDA provides to kernels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum External {
    Print,
    AssertionFailed,
    Malloc,
    Free,
}

#[derive(Debug)]
pub struct Call {
    /// The next two are places among the program's functions.
    pub callee: Option<usize>,
    pub caller: usize,
    pub arguments: Vec<Slot>,
    pub results: Vec<Slot>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Barrier {
    pub kind: BarrierKind,
    /// Whether all threads must be at the same instruction.
    pub is_aligned: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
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
#[derive(Clone, Copy, Debug, PartialEq)]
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

impl Program {
    /// The bits of a register, if it is a constant.
    pub fn constant(&self, register: Register) -> Option<u64> {
        register.is_constant.then(|| self.constants[register.number as usize])
    }

    /// For each register, the place of the only instruction that writes it, if there is just one and it has
    /// no guard.
    pub fn definitions(&self) -> Vec<Option<usize>> {
        let (mut only, mut seen) = (vec![None; self.registers], vec![false; self.registers]);
        for (at, instruction) in self.code.iter().enumerate() {
            for output in instruction.outputs() {
                let is_first = !std::mem::replace(&mut seen[output.index()], true);
                only[output.index()] = (is_first && instruction.guard.is_none()).then_some(at);
            }
        }
        only
    }
}

impl Register {
    pub fn index(self) -> usize {
        self.number as usize
    }
}

impl Instruction {
    pub fn outputs(&self) -> &[Register] {
        &self.registers[..self.outputs]
    }

    pub fn inputs(&self) -> &[Register] {
        &self.registers[self.outputs..]
    }

    /// The registers other than constants, and whether each is an output. The guard and the inputs come first.
    pub fn variables(&mut self) -> impl Iterator<Item = (&mut Register, bool)> {
        let (outputs, inputs) = self.registers.split_at_mut(self.outputs);
        let inputs = self.guard.iter_mut().map(|(guard, _)| guard).chain(inputs);
        let all = inputs.map(|one| (one, false)).chain(outputs.iter_mut().map(|one| (one, true)));
        all.filter(|(register, _)| !register.is_constant)
    }
}

impl Op {
    /// How it uses the memory at its first input, and whether it writes there.
    pub fn access(&self) -> Option<(&Access, bool)> {
        match self {
            Self::Load(access) | Self::LoadPrefix(access) => Some((access, false)),
            Self::Store(access) | Self::Atomic(access, _) => Some((access, true)),
            _ => None,
        }
    }
}
