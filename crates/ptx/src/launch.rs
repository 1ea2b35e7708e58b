//! What a launch is given, and what it gives back.

use std::ops::Range;
use std::sync::Arc;

use crate::error::Fault;
use crate::heap::Heap;
use crate::marks::Marks;

/// One launch of a [`Kernel`](crate::Kernel). The default has no threads and no checks but those of bounds.
#[derive(Clone, Copy, Default)]
pub struct Launch<'a> {
    /// Along x, y and z.
    pub blocks: [u32; 3],
    /// In each block.
    pub threads: [u32; 3],
    /// The dynamic shared memory of each block.
    pub shared_bytes: usize,
    /// Whether the grid can synchronise. It may then have at most [`RESIDENT_BLOCKS`](crate::RESIDENT_BLOCKS).
    pub is_cooperative: bool,
    /// The bytes of each parameter.
    pub arguments: &'a [&'a [u8]],
    /// The memory that the kernel may use, beside its module's variables and the next two.
    pub operands: &'a [Operand<'a>],
    /// Gives the allocation that holds an address, or else the one that the address most likely overran.
    pub allocations: Option<&'a (dyn Fn(usize) -> Option<Allocation> + Sync)>,
    /// Without a heap, `malloc` gives null.
    pub heap: Option<&'a Heap>,
    /// Whether to look for races among the launch's threads.
    pub finds_races: bool,
    /// The marks of global memory, if unset values are to be followed.
    pub marks: Option<&'a Marks>,
    /// Whether to fill in [`Outcome::footprint`].
    pub takes_footprint: bool,
    /// Gets the races and the uses of unset values, once for each place in the code, and the launch goes on.
    /// Without it, the first of them ends the launch, as other mistakes always do.
    pub report: Option<&'a (dyn Fn(Fault) + Sync)>,
    /// Gets the text of each `printf`.
    pub print: Option<&'a (dyn Fn(&str) + Sync)>,
    /// A seed by which the blocks, and the warps of each, run in a shuffled order.
    pub shuffle: Option<u64>,
    /// Fails the launch if a block has not ended after about this many thread-instructions.
    pub instruction_limit: Option<u64>,
}

/// What a launch has done.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// The number of instructions, counted once for each thread that ran them.
    pub thread_instructions: u64,
    /// The bytes of global memory that were touched, for each place in the code.
    pub footprint: Vec<Touched>,
}

/// The bytes of global memory that one place in the code has read, or written.
#[derive(Clone, Debug)]
pub struct Touched {
    /// The line, as in [`Fault::place`].
    pub place: Arc<str>,
    /// An atomic counts as a write.
    pub is_written: bool,
    /// Whether the accesses were atomic or volatile. Two such accesses do not race.
    pub is_atomic: bool,
    /// In order, and apart from each other.
    pub ranges: Vec<Range<usize>>,
}

/// A range of the host's memory that a launch may use.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    /// Its provenance has been exposed.
    pub address: usize,
    /// Its length.
    pub bytes: usize,
    /// Whether the kernel may write it.
    pub is_written: bool,
    /// The number by which faults name the parameter that it was given for.
    pub parameter: usize,
    /// How the kernel finds it.
    pub role: Role,
    /// The parts of it that the kernel may use, if it may not use all.
    pub blocks: Option<Blocks<'a>>,
}

/// Memory that a launch may use although it was not declared, as any CUDA kernel may.
#[derive(Clone, Copy, Debug)]
pub struct Allocation {
    /// The address by which the kernel knows it.
    pub address: usize,
    /// Where its bytes are in the host's memory, with exposed provenance. This equals `address` modulo 256.
    /// Marks and footprints go by this address.
    pub host: usize,
    /// Its length.
    pub bytes: usize,
    /// Whether the kernel may write it.
    pub is_written: bool,
}

/// Some of the equal blocks of an [`Operand`]. Block `n` is bit `n % 64` of word `n / 64` in a set.
#[derive(Clone, Copy, Debug)]
pub struct Blocks<'a> {
    /// The length of one.
    pub bytes: usize,
    /// Those that may be read.
    pub used: &'a [u64],
    /// Those that may be written, if the operand may.
    pub written: &'a [u64],
}

impl Blocks<'_> {
    /// The first block that an access needs and may not have. The access is not empty.
    #[inline(always)]
    pub(crate) fn first_refused(&self, offset: u64, bytes: u64, writes: bool) -> Option<u64> {
        let (set, size) = (if writes { self.written } else { self.used }, self.bytes.max(1) as u64);
        let has = |n: u64| set.get((n / 64) as usize).is_some_and(|word| word >> (n % 64) & 1 == 1);
        (offset / size..=offset.saturating_add(bytes - 1) / size).find(|&number| !has(number))
    }
}

/// How a kernel finds an [`Operand`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The argument at this place is its address.
    Argument(usize),
    /// It is the item with this number of a table.
    Item(usize),
    /// The kernel has its address by some other way.
    Unpassed,
}
