//! The arrays that foreign code and host functions declare. They are bound as a kernel's arguments are.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use crate::api::array::{
    Array, OwnedView, OwnedViewMut, Paged, PagedMut, PinnedArray, View, ViewMut,
};
use crate::api::kernel::{Accesses, Argument, In, InPaged, Out, OutPaged, Parameter};
use crate::backend::ArgumentList;

/// What an operation reads and writes: `&` or `&mut` to an array, pinned array or view, a tuple of
/// up to 12 operands, or a `Vec` of them.
///
/// A [`Paged`] or [`PagedMut`] array is one too. It gives a pointer to block 0, even in place of a slice.
pub trait Operands<'a>: Sealed {
    /// The same structure, with `*const T` for each `&` and `*mut T` for each `&mut`. An empty array's
    /// pointer is null.
    type Pointers;
    /// The same structure, with `&[T]` for each `&` and `&mut [T]` for each `&mut`.
    type Slices<'s>;
    #[doc(hidden)]
    type Saved: for<'s> Saved<Pointers = Self::Pointers, Slices<'s> = Self::Slices<'s>>;

    #[doc(hidden)]
    fn bind(self, accesses: &mut Accesses<'a>, list: &mut ArgumentList) -> Self::Saved;
}

pub trait Sealed {}

/// The structure of some operands, with each one's place in their list.
pub trait Saved: Send + Sync + 'static {
    type Pointers;
    type Slices<'s>;

    fn pointers(&self, list: &ArgumentList, at: &[usize]) -> Self::Pointers;

    /// # Safety
    /// The accesses at `at` are in host memory, and their operation is running for all of `'s`.
    unsafe fn slices<'s>(&self, list: &ArgumentList, at: &[usize]) -> Self::Slices<'s>;
}

/// The place of an operand in the list, where it was bound as an argument of the parameter `P`.
pub struct Bound<P>(usize, PhantomData<fn() -> P>);

macro_rules! operands {
    ($P:ident, $pointer:ty, $slice:ty, $to_slice:expr; $($operand:ty),*) => {
        impl<T: Pod> Saved for Bound<$P<T>> {
            type Pointers = $pointer;
            type Slices<'s> = $slice;

            fn pointers(&self, list: &ArgumentList, at: &[usize]) -> $pointer {
                std::ptr::with_exposed_provenance_mut::<T>(at[list.address(self.0).0])
            }

            unsafe fn slices<'s>(&self, list: &ArgumentList, at: &[usize]) -> Self::Slices<'s> {
                // SAFETY: the caller's promise. Rust's borrows kept writes apart from the rest.
                $to_slice(unsafe { $P::<T>::host(list, self.0, at) }, self.pointers(list, at))
            }
        }

        $(
            impl<'a, T> Sealed for $operand {}

            impl<'a, T: Pod> Operands<'a> for $operand {
                type Pointers = $pointer;
                type Slices<'s> = $slice;
                type Saved = Bound<$P<T>>;

                fn bind(self, accesses: &mut Accesses<'a>, list: &mut ArgumentList) -> Self::Saved {
                    Argument::<$P<T>>::bind(self, accesses, list);
                    Bound(list.all().len() - 1, PhantomData)
                }
            }
        )*
    };
}

operands!(In, *const T, &'s [T], |slice, _| slice;
    &'a Array<T>, &'a Arc<Array<T>>, &'a PinnedArray<T>, &'a View<'_, T>,
    &'a ViewMut<'_, T>, &'a OwnedView<T>, &'a OwnedViewMut<T>);
operands!(Out, *mut T, &'s mut [T], |slice, _| slice;
    &'a mut Array<T>, &'a mut PinnedArray<T>, &'a mut ViewMut<'_, T>, &'a mut OwnedViewMut<T>);
operands!(InPaged, *const T, *const T, |_, pointer| pointer; &'a Paged<'_, T>, &'a PagedMut<'_, T>);
operands!(OutPaged, *mut T, *mut T, |_, pointer| pointer; &'a mut PagedMut<'_, T>);

impl<O> Sealed for Vec<O> {}

impl<'a, O: Operands<'a>> Operands<'a> for Vec<O> {
    type Pointers = Vec<O::Pointers>;
    type Slices<'s> = Vec<O::Slices<'s>>;
    type Saved = Vec<O::Saved>;

    fn bind(self, accesses: &mut Accesses<'a>, list: &mut ArgumentList) -> Self::Saved {
        self.into_iter().map(|operand| operand.bind(accesses, list)).collect()
    }
}

impl<S: Saved> Saved for Vec<S> {
    type Pointers = Vec<S::Pointers>;
    type Slices<'s> = Vec<S::Slices<'s>>;

    fn pointers(&self, list: &ArgumentList, at: &[usize]) -> Self::Pointers {
        self.iter().map(|saved| saved.pointers(list, at)).collect()
    }

    unsafe fn slices<'s>(&self, list: &ArgumentList, at: &[usize]) -> Self::Slices<'s> {
        // SAFETY: the caller's promise.
        self.iter().map(|saved| unsafe { saved.slices(list, at) }).collect()
    }
}

macro_rules! tuples {
    ([$($O:ident $i:tt)*] $($rest:tt)*) => {
        impl<$($O),*> Sealed for ($($O,)*) {}

        #[allow(unused, clippy::unused_unit)]
        impl<'a, $($O: Operands<'a>),*> Operands<'a> for ($($O,)*) {
            type Pointers = ($($O::Pointers,)*);
            type Slices<'s> = ($($O::Slices<'s>,)*);
            type Saved = ($($O::Saved,)*);

            fn bind(self, accesses: &mut Accesses<'a>, list: &mut ArgumentList) -> Self::Saved {
                ($(self.$i.bind(accesses, list),)*)
            }
        }

        #[allow(unused, clippy::unused_unit)]
        impl<$($O: Saved),*> Saved for ($($O,)*) {
            type Pointers = ($($O::Pointers,)*);
            type Slices<'s> = ($($O::Slices<'s>,)*);

            fn pointers(&self, list: &ArgumentList, at: &[usize]) -> Self::Pointers {
                ($(self.$i.pointers(list, at),)*)
            }

            unsafe fn slices<'s>(&self, list: &ArgumentList, at: &[usize]) -> Self::Slices<'s> {
                // SAFETY: the caller's promise.
                unsafe { ($(self.$i.slices(list, at),)*) }
            }
        }

        tuples!(@next [$($O $i)*] $($rest)*);
    };
    (@next [$($done:tt)*]) => {};
    (@next [$($done:tt)*] $O:ident $i:tt $($rest:tt)*) => {
        tuples!([$($done)* $O $i] $($rest)*);
    };
}

tuples!([] O0 0 O1 1 O2 2 O3 3 O4 4 O5 5 O6 6 O7 7 O8 8 O9 9 O10 10 O11 11);
