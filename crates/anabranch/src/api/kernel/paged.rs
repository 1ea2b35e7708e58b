//! A kernel's parameters for paged arrays.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;

use super::signature::Sealed;
use super::{Accesses, Argument, Parameter};
use crate::api::array::{Paged, PagedMut};
use crate::backend::{ArgumentList, BlockList};
use crate::base::memory::{slice, slice_mut};
use crate::order::Bits;
use crate::runtime::Access;

/// A parameter for a [`Paged`] array: on a GPU a `const T*` to block 0, and on the CPU [`Blocks`].
#[derive(Debug)]
pub struct InPaged<T>(PhantomData<fn() -> T>);

/// A parameter for a [`PagedMut`] array: `T*` and [`BlocksMut`].
#[derive(Debug)]
pub struct OutPaged<T>(PhantomData<fn() -> T>);

/// The blocks of a paged array that a CPU body may read.
pub struct Blocks<'a, T> {
    /// That of block 0.
    address: usize,
    list: BlockList<'a>,
    _elements: PhantomData<&'a [T]>,
}

/// The blocks of a paged array that a CPU body may read and write.
#[derive(Debug)]
pub struct BlocksMut<'a, T>(Blocks<'a, T>, PhantomData<&'a mut [T]>);

impl<'a, T> Blocks<'a, T> {
    /// The number of elements in a block.
    pub fn block_len(&self) -> usize {
        self.list.block_len
    }

    /// The block with this number, if it is in the launch's set.
    pub fn get(&self, number: u32) -> Option<&'a [T]> {
        let (number, len) = (number as usize, self.block_len());
        // SAFETY: the block lies within the array, and the launch follows every write to it. A
        // `BlocksMut` lets the result live only as long as its own shared borrow.
        Bits::has(self.list.used, number).then(|| unsafe { slice(self.start(number), len) })
    }

    fn start(&self, number: usize) -> usize {
        self.address + number * self.block_len() * size_of::<T>()
    }
}

impl<T> BlocksMut<'_, T> {
    /// The number of elements in a block.
    pub fn block_len(&self) -> usize {
        self.0.block_len()
    }

    /// The block with this number, if it is in the launch's set.
    pub fn get(&self, number: u32) -> Option<&[T]> {
        self.0.get(number)
    }

    /// The block with this number, if it is among the set's written ones.
    pub fn get_mut(&mut self, number: u32) -> Option<&mut [T]> {
        let (number, len) = (number as usize, self.block_len());
        // SAFETY: the launch has the block to itself, and `self` is borrowed for as long.
        let block = || unsafe { slice_mut(self.0.start(number), len) };
        Bits::has(self.0.list.written, number).then(block)
    }

    /// All the written blocks with their numbers, in ascending order.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (u32, &mut [T])> {
        let blocks = &self.0;
        // SAFETY: as in `get_mut`, and each number comes once.
        let block = |number| unsafe { slice_mut(blocks.start(number), blocks.block_len()) };
        Bits::numbers(blocks.list.written).map(move |number| (number as u32, block(number)))
    }
}

impl<T> Clone for Blocks<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Blocks<'_, T> {}

impl<T> fmt::Debug for Blocks<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Blocks([{}; {}])", std::any::type_name::<T>(), self.block_len())
    }
}

impl<T> Sealed for InPaged<T> {}
impl<T> Sealed for OutPaged<T> {}
impl<T> Sealed<(InPaged<T>,)> for &Paged<'_, T> {}
impl<T> Sealed<(InPaged<T>,)> for &PagedMut<'_, T> {}
impl<T> Sealed<(OutPaged<T>,)> for &mut PagedMut<'_, T> {}

impl<T: Pod> Parameter for InPaged<T> {
    type Host<'a> = Blocks<'a, T>;
    const IS_INPUT: bool = true;

    unsafe fn host<'a>(list: &ArgumentList, index: usize, at: &[usize]) -> Self::Host<'a> {
        // SAFETY: the list belongs to the launch, which is running for all of `'a`.
        let (operand, list) = unsafe { &*std::ptr::from_ref(list) }.blocks(index);
        Blocks { address: at[operand], list, _elements: PhantomData }
    }
}

impl<T: Pod> Parameter for OutPaged<T> {
    type Host<'a> = BlocksMut<'a, T>;

    unsafe fn host<'a>(list: &ArgumentList, index: usize, at: &[usize]) -> Self::Host<'a> {
        // SAFETY: the caller's promise.
        BlocksMut(unsafe { InPaged::<T>::host(list, index, at) }, PhantomData)
    }
}

impl<'a, T: Pod> Argument<'a, InPaged<T>> for &'a Paged<'_, T> {
    fn bind(self, accesses: &mut Accesses<'a>, list: &mut ArgumentList) {
        bind(self, self.read(), accesses, list);
    }
}

impl<'a, T: Pod> Argument<'a, InPaged<T>> for &'a PagedMut<'_, T> {
    fn bind(self, accesses: &mut Accesses<'a>, list: &mut ArgumentList) {
        bind(self, self.read(), accesses, list);
    }
}

impl<'a, T: Pod> Argument<'a, OutPaged<T>> for &'a mut PagedMut<'_, T> {
    fn bind(self, accesses: &mut Accesses<'a>, list: &mut ArgumentList) {
        bind(self, self.write(), accesses, list);
    }
}

fn bind<'a, T>(
    paged: &Paged<T>,
    access: Access<'a>,
    accesses: &mut Accesses<'a>,
    list: &mut ArgumentList,
) {
    push::<T, T>(paged, access.is_write(), accesses.0.len(), list);
    accesses.0.push(access);
}

/// Adds the argument for `operand`, whose elements a CPU body takes as `E`s.
pub(super) fn push<T, E>(
    Paged { view, paging }: &Paged<T>,
    is_written: bool,
    operand: usize,
    list: &mut ArgumentList,
) {
    let block_len = paging.block_bytes / size_of::<E>();
    let mut blocks = BlockList { block_len, used: &[], written: &[] };
    // A GPU is given only the address, so that its graphs need no patch for other blocks.
    if view.device().core.backend().capabilities().runs_on_host {
        (blocks.used, blocks.written) = (paging.choice.used.words(), paging.choice.written.words());
    }
    list.push_blocks::<E>(is_written, operand, blocks);
}
