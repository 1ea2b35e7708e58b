//! The arguments of a launch.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use smallvec::SmallVec;

use crate::order::Bits;

/// The arguments of a launch, in the order of the kernel's parameters.
// It is `pub` only because the sealed traits of kernels' signatures mention it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ArgumentList {
    arguments: SmallVec<[Argument; 16]>,
    /// The arguments' plain data, each padded to whole words.
    words: SmallVec<[u64; 16]>,
    has_maps: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Argument {
    pub kind: ArgumentKind,
    /// Whether the code for a GPU takes it. If not, it only orders the launch.
    pub is_passed: bool,
    /// The bytes of a value, or of one element of an array.
    pub size: u32,
    /// The operand whose address the kernel gets, unless this is a value.
    operand: u32,
    /// Where the plain data starts. For an array, that is its length, which only the CPU uses.
    first_word: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ArgumentKind {
    Value,
    Array {
        is_written: bool,
    },
    /// An array of pointers. Its operand is followed by one for each target, and it has their lengths.
    Table {
        is_written: bool,
    },
    /// Some blocks of an array. It has the length of a block, the number of words in the set of used
    /// blocks, that set, and the set of written ones.
    Paged {
        is_written: bool,
    },
    /// An array that a GPU gets as a tensor map. It has its length, and then a [`Tiling`].
    Map {
        is_written: bool,
    },
}

/// The size of a `CUtensorMap`.
pub(crate) const MAP_BYTES: usize = 128;

/// A checked tensor map without its address. Dimensions go from the fastest to the slowest.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Tiling {
    pub sizes: [u64; 5],
    pub stride_bytes: [u64; 5],
    pub tile: [u32; 5],
    pub rank: u32,
    /// A `NumberKind`.
    pub kind: u32,
    /// In bytes, or 0.
    pub swizzle: u32,
}

/// The blocks of a paged array that a launch may touch, as the words of [`Bits`](crate::order::Bits).
#[derive(Clone, Copy)]
pub(crate) struct BlockList<'a> {
    /// In elements.
    pub block_len: usize,
    pub used: &'a [u64],
    pub written: &'a [u64],
}

impl ArgumentList {
    /// Adds a value.
    #[inline(always)]
    pub(crate) fn push_value(&mut self, bytes: &[u8]) {
        self.push(ArgumentKind::Value, bytes.len(), 0, bytes);
    }

    /// Adds the address of an operand, with the lengths of the arrays of `T` that it stands for.
    #[inline(always)]
    pub(crate) fn push_address<T>(&mut self, kind: ArgumentKind, operand: usize, lens: &[usize]) {
        self.push(kind, size_of::<T>(), operand, bytemuck::cast_slice(lens));
    }

    /// Adds the address of an operand that is paged.
    pub(crate) fn push_blocks<T>(&mut self, is_written: bool, operand: usize, blocks: BlockList) {
        let head = [blocks.block_len, blocks.used.len()];
        self.push_address::<T>(ArgumentKind::Paged { is_written }, operand, &head);
        self.words.extend_from_slice(blocks.used);
        self.words.extend_from_slice(blocks.written);
    }

    /// Adds a tensor map of an operand that has `len` elements.
    pub(crate) fn push_map<T>(
        &mut self,
        is_written: bool,
        operand: usize,
        len: usize,
        tiling: &Tiling,
    ) {
        self.push_address::<T>(ArgumentKind::Map { is_written }, operand, &[len]);
        self.words.extend_from_slice(bytemuck::cast_slice(std::slice::from_ref(tiling)));
        self.has_maps = true;
    }

    #[inline]
    pub(super) fn has_maps(&self) -> bool {
        self.has_maps
    }

    /// For each argument that the code for a GPU takes, its operand and tiling if it is a tensor map.
    pub(super) fn maps(&self) -> impl Iterator<Item = Option<(usize, &Tiling)>> {
        let passed = self.arguments.iter().enumerate().filter(|(_, one)| one.is_passed);
        passed.map(|(index, one)| {
            let tiling = || &bytemuck::cast_slice(&self.words[self.words_of(index)][1..])[0];
            matches!(one.kind, ArgumentKind::Map { .. }).then(|| (one.operand as usize, tiling()))
        })
    }

    #[inline(always)]
    fn push(&mut self, kind: ArgumentKind, size: usize, operand: usize, bytes: &[u8]) {
        let (size, first_word) = (size.try_into().unwrap_or(u32::MAX), self.words.len() as u32);
        self.arguments.push(Argument {
            kind,
            is_passed: true,
            size,
            operand: operand as u32,
            first_word,
        });
        for part in bytes.chunks(size_of::<u64>()) {
            let mut word = [0; _];
            word[..part.len()].copy_from_slice(part);
            self.words.push(u64::from_ne_bytes(word));
        }
    }

    /// Keeps the latest argument from the code for a GPU.
    pub(crate) fn withhold_last(&mut self) {
        self.arguments.last_mut().into_iter().for_each(|last| last.is_passed = false);
    }

    pub(crate) fn all(&self) -> &[Argument] {
        &self.arguments
    }

    /// The bytes of the value that argument `index` was pushed as.
    pub(crate) fn bytes(&self, index: usize) -> &[u8] {
        &bytemuck::cast_slice(&self.words[self.words_of(index)])
            [..self.arguments[index].size as usize]
    }

    pub(crate) fn value<T: Pod>(&self, index: usize) -> T {
        bytemuck::pod_read_unaligned(self.bytes(index))
    }

    /// The operand and the lengths that argument `index` was pushed with.
    pub(crate) fn address(&self, index: usize) -> (usize, &[usize]) {
        (
            self.arguments[index].operand as usize,
            bytemuck::cast_slice(&self.words[self.words_of(index)]),
        )
    }

    /// The operand and the blocks that argument `index` was pushed with.
    pub(crate) fn blocks(&self, index: usize) -> (usize, BlockList<'_>) {
        let (head, sets) = self.words[self.words_of(index)].split_at(2);
        let (used, written) = sets.split_at(head[1] as usize);
        (self.address(index).0, BlockList { block_len: head[0] as usize, used, written })
    }

    /// Gives other blocks to the argument for `operand`, which is paged.
    pub(crate) fn set_blocks(&mut self, operand: usize, used: &[u64], written: &[u64]) {
        let is_it = |one: &Argument| {
            matches!(one.kind, ArgumentKind::Paged { .. }) && one.operand == operand as u32
        };
        let Some(index) = self.arguments.iter().position(is_it) else { return };
        let old = self.words_of(index);
        let (before, after) = (&self.words[..=old.start], &self.words[old.end..]);
        let words = [before, &[used.len() as u64], used, written, after].concat();
        for later in &mut self.arguments[index + 1..] {
            later.first_word = (later.first_word as usize + words.len() - self.words.len()) as u32;
        }
        self.words = words.into();
    }

    /// Calls `visit` for each range that a launch may write, given the addresses of its operands. It also gets
    /// the number of the argument, and the address of the array or view.
    pub(super) fn for_each_written(
        &self,
        at: &[usize],
        mut visit: impl FnMut(usize, usize, Range<usize>),
    ) {
        for (index, argument) in self.arguments.iter().enumerate() {
            let ((operand, lens), size) = (self.address(index), argument.size as usize);
            let mut visit = |start: usize, first: usize, len: usize| {
                visit(index, start, start + first * size..start + (first + len) * size)
            };
            match argument.kind {
                ArgumentKind::Array { is_written: true }
                | ArgumentKind::Map { is_written: true } => visit(at[operand], 0, lens[0]),
                ArgumentKind::Table { is_written: true } => {
                    at[operand + 1..].iter().zip(lens).for_each(|(&at, &len)| visit(at, 0, len));
                }
                ArgumentKind::Paged { is_written: true } => {
                    let BlockList { block_len, written, .. } = self.blocks(index).1;
                    Bits::numbers(written)
                        .for_each(|n| visit(at[operand], n * block_len, block_len));
                }
                _ => {}
            }
        }
    }

    /// For each argument that the code for a GPU takes, its number and whether it is an array that is only read.
    pub(crate) fn passed_inputs(&self) -> impl Iterator<Item = (usize, bool)> {
        let passed = self.arguments.iter().enumerate().filter(|(_, one)| one.is_passed);
        passed.map(|(index, one)| {
            let is_input = matches!(
                one.kind,
                ArgumentKind::Array { is_written: false }
                    | ArgumentKind::Paged { is_written: false }
            );
            (index, is_input)
        })
    }

    /// The argument that an operand belongs to.
    pub(crate) fn argument_of(&self, operand: usize) -> usize {
        let has_begun =
            |one: &Argument| one.kind != ArgumentKind::Value && one.operand as usize <= operand;
        self.arguments.iter().rposition(has_begun).unwrap_or(0)
    }

    fn words_of(&self, index: usize) -> Range<usize> {
        let start = |argument: &Argument| argument.first_word as usize;
        start(&self.arguments[index])..self.arguments.get(index + 1).map_or(self.words.len(), start)
    }

    /// The size of each argument that the code for a GPU takes.
    pub(crate) fn passed_sizes(&self) -> impl Iterator<Item = usize> + Clone {
        self.arguments.iter().filter(|one| one.is_passed).map(|one| match one.kind {
            ArgumentKind::Value => one.size as usize,
            ArgumentKind::Map { .. } => MAP_BYTES,
            _ => size_of::<usize>(),
        })
    }

    /// Where the bytes of each of those are, given the addresses of the operands. For a tensor map it
    /// gives only the address.
    #[inline(always)]
    pub(super) fn pointers<'a>(&'a self, at: &'a [usize]) -> impl Iterator<Item = *const u8> {
        self.arguments.iter().filter(|one| one.is_passed).map(|one| match one.kind {
            ArgumentKind::Value => self.words[one.first_word as usize..].as_ptr().cast(),
            _ => std::ptr::from_ref(&at[one.operand as usize]).cast(),
        })
    }
}
