//! Kernels whose parameters are known only at run time.

use std::fmt;

use bytemuck::Pod;

use super::signature::Sealed;
use super::{
    Accesses, Arguments, Blocks, BlocksMut, InPaged, OutPaged, Parameter, Signature, paged,
};
use crate::api::array::{Paged, PagedMut, View, ViewMut};
use crate::backend::{ArgumentKind, ArgumentList};
use crate::base::memory::{slice, slice_mut};
use crate::runtime::Access;

/// The signature of a kernel that is launched with [`DynamicArguments`].
///
/// Their number and sizes are checked against the code at each launch, wherever those of a tuple would
/// be checked at load. So is that the code writes no array that is given to be read.
///
/// ```
/// use anabranch::{Device, Dynamic, DynamicArguments, Grid, HostArgument};
///
/// let device = Device::global()?;
/// let copy = device
///     .kernel::<Dynamic>("copy")
///     .cuda(r#"extern "C" __global__ void copy(const int* x, int* y) { y[threadIdx.x] = x[threadIdx.x]; }"#)
///     .cpu(|mut arguments| {
///         if let [HostArgument::In(x), HostArgument::Out(y)] = &mut arguments[..] {
///             y.copy_from_slice(x);
///         }
///     })
///     .load()?;
///
/// let stream = device.streams().compute();
/// let (x, mut y) = (stream.array_from(&[1, 2])?, stream.alloc::<i32>(2)?);
/// let mut arguments = DynamicArguments::new();
/// arguments.read(x.view()).write(y.view_mut());
/// // SAFETY: each thread reads one element of `x` and writes one of `y`.
/// unsafe { stream.launch(&copy, Grid::linear(2, 2), arguments)? };
/// assert_eq!(stream.to_vec(&y)?.wait()?, [1, 2]);
/// # Ok::<(), anabranch::Error>(())
/// ```
#[derive(Debug)]
pub enum Dynamic {}

/// Any number of arguments for a [`Dynamic`] kernel, in the order of its parameters.
///
/// A launch takes the list or a reference to it. Its values may have 32,764 bytes in all.
#[derive(Default)]
pub struct DynamicArguments<'a> {
    accesses: Vec<Access<'a>>,
    list: ArgumentList,
}

/// What the CPU body of a [`Dynamic`] kernel gets for one argument.
#[derive(Debug)]
#[non_exhaustive]
pub enum HostArgument<'a> {
    /// The bytes of a value.
    Value(Vec<u8>),
    /// The bytes of an array that is read. Unless there are none, they are aligned for its elements.
    In(&'a [u8]),
    /// The same for an array that is written.
    Out(&'a mut [u8]),
    /// The bytes of the blocks of a paged array that is read.
    InPaged(Blocks<'a, u8>),
    /// The same for one that is written.
    OutPaged(BlocksMut<'a, u8>),
}

impl<'a> DynamicArguments<'a> {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an array that the kernel reads.
    pub fn read<T: Pod>(&mut self, view: View<'a, T>) -> &mut Self {
        self.array(view.read())
    }

    /// Adds an array that the kernel writes, and may read.
    pub fn write<T: Pod>(&mut self, view: ViewMut<'a, T>) -> &mut Self {
        self.array(view.write())
    }

    /// Adds a paged array that the kernel reads.
    pub fn read_blocks<T: Pod>(&mut self, paged: &'a Paged<T>) -> &mut Self {
        paged::push::<T, u8>(paged, false, self.accesses.len(), &mut self.list);
        self.accesses.push(paged.read());
        self
    }

    /// Adds a paged array that the kernel writes too.
    pub fn write_blocks<T: Pod>(&mut self, paged: &'a mut PagedMut<T>) -> &mut Self {
        paged::push::<T, u8>(paged, true, self.accesses.len(), &mut self.list);
        self.accesses.push(paged.write());
        self
    }

    /// Adds a value.
    pub fn value<T: Pod>(&mut self, value: T) -> &mut Self {
        self.bytes(bytemuck::bytes_of(&value))
    }

    /// Adds a value, given as its bytes.
    pub fn bytes(&mut self, value: &[u8]) -> &mut Self {
        self.list.push_value(value);
        self
    }

    /// Like [`read`](Self::read), for an array that is [no parameter](crate::Ordered) of the GPU's code.
    pub fn ordered_read<T: Pod>(&mut self, view: View<'a, T>) -> &mut Self {
        self.read(view).list.withhold_last();
        self
    }

    /// Like [`write`](Self::write), for an array that is [no parameter](crate::Ordered) of the GPU's code.
    pub fn ordered_write<T: Pod>(&mut self, view: ViewMut<'a, T>) -> &mut Self {
        self.write(view).list.withhold_last();
        self
    }

    fn array(&mut self, access: Access<'a>) -> &mut Self {
        let kind = ArgumentKind::Array { is_written: access.is_write() };
        self.list.push_address::<u8>(kind, self.accesses.len(), &[access.range.len()]);
        self.accesses.push(access);
        self
    }
}

impl fmt::Debug for DynamicArguments<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DynamicArguments({})", self.list.all().len())
    }
}

impl Sealed<Accesses<'static>> for Dynamic {}

impl Signature for Dynamic {
    type Host<'a> = Vec<HostArgument<'a>>;
    const SIZES: Option<&'static [Option<usize>]> = None;
    const HAS_TABLE: bool = false;

    unsafe fn host<'a>(list: &ArgumentList, at: &[usize]) -> Self::Host<'a> {
        let one = |index: usize| {
            let (operand, bytes) = list.address(index);
            // SAFETY: the caller's promise. The list borrowed each view, so no write overlaps another.
            unsafe {
                match list.all()[index].kind {
                    ArgumentKind::Array { is_written: true } => {
                        HostArgument::Out(slice_mut(at[operand], bytes[0]))
                    }
                    ArgumentKind::Array { is_written: false } => {
                        HostArgument::In(slice(at[operand], bytes[0]))
                    }
                    ArgumentKind::Paged { is_written: true } => {
                        HostArgument::OutPaged(OutPaged::host(list, index, at))
                    }
                    ArgumentKind::Paged { is_written: false } => {
                        HostArgument::InPaged(InPaged::host(list, index, at))
                    }
                    _ => HostArgument::Value(list.bytes(index).to_vec()),
                }
            }
        };
        (0..list.all().len()).map(one).collect()
    }
}

macro_rules! lists {
    ($($list:ty),*) => {$(
        impl<'a> Sealed<[Dynamic; 0]> for $list {}

        impl<'a> Arguments<'a, Dynamic> for $list {
            fn bind(self, accesses: &mut Accesses<'a>, list: &mut ArgumentList) {
                accesses.0.extend(self.accesses.iter().cloned());
                list.clone_from(&self.list);
            }
        }
    )*};
}
lists!(DynamicArguments<'a>, &DynamicArguments<'a>, &mut DynamicArguments<'a>);
