//! A kernel's parameters, and the arguments that fit them.

use std::marker::PhantomData;

use bytemuck::Pod;
use smallvec::SmallVec;

use crate::api::array::{AsView, AsViewMut, PointerTable};
use crate::backend::{ArgumentKind, ArgumentList};
use crate::base::memory::{slice, slice_mut};
use crate::runtime::{Access, Mode};

/// Seals the traits here, and collects the accesses of one operation.
#[derive(Default)]
pub struct Accesses<'a>(pub(crate) SmallVec<[Access<'a>; 8]>);

pub trait Sealed<P = ()> {}

/// A parameter for an array that the kernel reads: `const T*` on a GPU and `&[T]` on the CPU.
#[derive(Debug)]
pub struct In<T>(PhantomData<fn() -> T>);

/// A parameter for an array that the kernel writes, and may read: `T*` and `&mut [T]`.
#[derive(Debug)]
pub struct Out<T>(PhantomData<fn() -> T>);

/// A parameter for a [`PointerTable`] whose targets are read: `const T* const*` and `Vec<&[T]>`.
#[derive(Debug)]
pub struct InTable<T>(PhantomData<fn() -> T>);

/// A parameter for a [`PointerTable`] whose targets are written: `T* const*` and `Vec<&mut [T]>`.
#[derive(Debug)]
pub struct OutTable<T>(PhantomData<fn() -> T>);

/// One parameter of a kernel: [`In`], [`Out`], [`InTable`], [`OutTable`],
/// [`InPaged`](crate::InPaged), [`OutPaged`](crate::OutPaged), one of those in
/// [`Optional`](crate::Optional) or [`Ordered`](crate::Ordered), [`InMap`](crate::InMap),
/// [`OutMap`](crate::OutMap), [`Bool`](crate::Bool), or plain data passed by value.
pub trait Parameter: Sealed + 'static {
    /// What a CPU body gets.
    type Host<'a>;
    /// `None` if the code for a GPU does not take it.
    #[doc(hidden)]
    const SIZE: Option<usize> = Some(size_of::<usize>());
    #[doc(hidden)]
    const IS_TABLE: bool = false;
    /// Whether it is the address of an array that is only read.
    #[doc(hidden)]
    const IS_INPUT: bool = false;

    /// What a CPU body gets for argument `index`, given the address of each operand.
    ///
    /// # Safety
    /// The argument was bound to this parameter. Its launch is running for all of `'a`, and no write
    /// among its operands overlaps another.
    #[doc(hidden)]
    unsafe fn host<'a>(list: &ArgumentList, index: usize, at: &[usize]) -> Self::Host<'a>;
}

/// A value that fits parameter `P`: `&` or `&mut` to an array, view or table, or the plain data itself.
pub trait Argument<'a, P: Parameter>: Sealed<(P,)> {
    #[doc(hidden)]
    fn bind(self, accesses: &mut Accesses<'a>, list: &mut ArgumentList);
}

impl<T: Pod> Sealed for T {}
impl<T: Pod> Sealed<(T,)> for T {}

impl<T: Pod + Send + Sync> Parameter for T {
    type Host<'a> = T;
    const SIZE: Option<usize> = Some(size_of::<T>());

    unsafe fn host<'a>(list: &ArgumentList, index: usize, _: &[usize]) -> Self::Host<'a> {
        list.value(index)
    }
}

impl<T: Pod + Send + Sync> Argument<'_, T> for T {
    #[inline]
    fn bind(self, _: &mut Accesses, list: &mut ArgumentList) {
        list.push_value(bytemuck::bytes_of(&self));
    }
}

macro_rules! arrays {
    ($parameter:ident, $table:ident, $view:ident, $as_view:ident, $access:ident, $slice:ident, $mode:expr $(, $mut:tt)?) => {
        impl<T> Sealed for $parameter<T> {}
        impl<T, V: $view<T>> Sealed<($parameter<T>,)> for &$($mut)? V {}

        impl<T: Pod> Parameter for $parameter<T> {
            type Host<'a> = &'a $($mut)? [T];
            const IS_INPUT: bool = matches!($mode, Mode::Read);

            unsafe fn host<'a>(list: &ArgumentList, index: usize, at: &[usize]) -> Self::Host<'a> {
                let (operand, lens) = list.address(index);
                // SAFETY: the caller's promise.
                unsafe { $slice(at[operand], lens[0]) }
            }
        }

        impl<'a, T: Pod, V: $view<T>> Argument<'a, $parameter<T>> for &'a $($mut)? V {
            #[inline(always)]
            fn bind(self, accesses: &mut Accesses<'a>, list: &mut ArgumentList) {
                let view = self.$as_view();
                let kind = ArgumentKind::Array { is_written: $mode == Mode::Write };
                list.push_address::<T>(kind, accesses.0.len(), &[view.len()]);
                accesses.0.push(view.$access());
            }
        }

        impl<T> Sealed for $table<T> {}
        impl<T> Sealed<($table<T>,)> for &$($mut)? PointerTable<T> {}

        impl<T: Pod> Parameter for $table<T> {
            type Host<'a> = Vec<&'a $($mut)? [T]>;
            const IS_TABLE: bool = true;

            unsafe fn host<'a>(list: &ArgumentList, index: usize, at: &[usize]) -> Self::Host<'a> {
                let (table, lens) = list.address(index);
                let targets = at[table + 1..].iter().zip(lens);
                // SAFETY: the caller's promise. The targets' accesses follow the table's own.
                targets.map(|(&address, &len)| unsafe { $slice(address, len) }).collect()
            }
        }

        impl<'a, T: Pod> Argument<'a, $table<T>> for &'a $($mut)? PointerTable<T> {
            fn bind(self, accesses: &mut Accesses<'a>, list: &mut ArgumentList) {
                let kind = ArgumentKind::Table { is_written: $mode == Mode::Write };
                list.push_address::<T>(kind, accesses.0.len(), &self.lens);
                accesses.0.extend(self.accesses($mode));
            }
        }
    };
}

arrays!(In, InTable, AsView, as_view, read, slice, Mode::Read);
arrays!(Out, OutTable, AsViewMut, as_view_mut, write, slice_mut, Mode::Write, mut);

/// A kernel's parameters: a tuple of up to 16 [`Parameter`]s, or [`Dynamic`](crate::Dynamic).
pub trait Signature: Sealed<Accesses<'static>> + 'static {
    /// What a CPU body gets: a tuple of each parameter's [`Host`](Parameter::Host).
    type Host<'a>;
    /// `None` if only the arguments tell.
    #[doc(hidden)]
    const SIZES: Option<&'static [Option<usize>]>;
    #[doc(hidden)]
    const HAS_TABLE: bool;
    /// Each parameter's [`Parameter::IS_INPUT`], beside [`SIZES`](Self::SIZES).
    #[doc(hidden)]
    const INPUTS: &'static [bool] = &[];

    /// # Safety
    /// As for [`Parameter::host`].
    #[doc(hidden)]
    unsafe fn host<'a>(list: &ArgumentList, at: &[usize]) -> Self::Host<'a>;
}

/// A tuple with an [`Argument`] for each parameter of `S`, or [`DynamicArguments`](crate::DynamicArguments).
pub trait Arguments<'a, S: Signature>: Sealed<[S; 0]> {
    #[doc(hidden)]
    fn bind(self, accesses: &mut Accesses<'a>, list: &mut ArgumentList);
}

macro_rules! tuples {
    ([$($P:ident $A:ident $i:tt)*] $($rest:tt)*) => {
        impl<$($P),*> Sealed<Accesses<'static>> for ($($P,)*) {}
        impl<$($P, $A),*> Sealed<[($($P,)*); 0]> for ($($A,)*) {}

        #[allow(unused, clippy::unused_unit)]
        impl<$($P: Parameter),*> Signature for ($($P,)*) {
            type Host<'a> = ($($P::Host<'a>,)*);
            const SIZES: Option<&'static [Option<usize>]> = Some(&[$($P::SIZE),*]);
            const HAS_TABLE: bool = false $(|| $P::IS_TABLE)*;
            const INPUTS: &'static [bool] = &[$($P::IS_INPUT),*];

            unsafe fn host<'a>(list: &ArgumentList, at: &[usize]) -> Self::Host<'a> {
                // SAFETY: the caller's promise.
                unsafe { ($($P::host(list, $i, at),)*) }
            }
        }

        #[allow(unused, clippy::unused_unit)]
        impl<'a, $($P: Parameter, $A: Argument<'a, $P>),*> Arguments<'a, ($($P,)*)> for ($($A,)*) {
            #[inline]
            fn bind(self, accesses: &mut Accesses<'a>, list: &mut ArgumentList) {
                $(self.$i.bind(accesses, list);)*
            }
        }

        tuples!(@next [$($P $A $i)*] $($rest)*);
    };
    (@next [$($done:tt)*]) => {};
    (@next [$($done:tt)*] $P:ident $A:ident $i:tt $($rest:tt)*) => {
        tuples!([$($done)* $P $A $i] $($rest)*);
    };
}

tuples!([] P0 A0 0 P1 A1 1 P2 A2 2 P3 A3 3 P4 A4 4 P5 A5 5 P6 A6 6 P7 A7 7 P8 A8 8 P9 A9 9
    P10 A10 10 P11 A11 11 P12 A12 12 P13 A13 13 P14 A14 14 P15 A15 15);
