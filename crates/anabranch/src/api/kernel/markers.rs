//! The parameters for a `bool`, an array that may be absent, and one that only orders a launch.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::signature::Sealed;
use super::{Accesses, Argument, In, InPaged, InTable, Out, OutPaged, OutTable, Parameter};
use crate::backend::{ArgumentKind, ArgumentList};

/// A parameter for a `bool`, on both devices.
#[derive(Debug)]
pub enum Bool {}

/// A parameter for an array or table `P` that may be absent. It takes an `Option` of what `P` takes.
///
/// For `None` a GPU's code gets a null pointer, as it does for an empty array.
#[derive(Debug)]
pub struct Optional<P>(PhantomData<fn() -> P>);

/// An array or table `P` that the launch reads or writes, but that is no parameter of the GPU's code.
///
/// Use it for memory that the kernel reaches by an address that it has from elsewhere, such as a
/// struct. A CPU body gets it as it does any other.
#[derive(Debug)]
pub struct Ordered<P>(PhantomData<fn() -> P>);

/// The parameters that are passed as an address.
pub trait Addressed: Parameter {}

impl<T: Pod> Addressed for In<T> {}
impl<T: Pod> Addressed for Out<T> {}
impl<T: Pod> Addressed for InTable<T> {}
impl<T: Pod> Addressed for OutTable<T> {}
impl<T: Pod> Addressed for InPaged<T> {}
impl<T: Pod> Addressed for OutPaged<T> {}
impl<P: Addressed> Addressed for Optional<P> {}

impl Sealed for Bool {}
impl Sealed<(Bool,)> for bool {}

impl Parameter for Bool {
    type Host<'a> = bool;
    const SIZE: Option<usize> = Some(1);

    unsafe fn host<'a>(list: &ArgumentList, index: usize, _: &[usize]) -> Self::Host<'a> {
        list.value::<u8>(index) != 0
    }
}

impl Argument<'_, Bool> for bool {
    #[inline]
    fn bind(self, _: &mut Accesses, list: &mut ArgumentList) {
        list.push_value(&[self.into()]);
    }
}

impl<P> Sealed for Optional<P> {}
impl<P, A: Sealed<(P,)>> Sealed<(Optional<P>,)> for Option<A> {}

impl<P: Addressed> Parameter for Optional<P> {
    type Host<'a> = Option<P::Host<'a>>;
    const IS_TABLE: bool = P::IS_TABLE;
    const IS_INPUT: bool = P::IS_INPUT;

    unsafe fn host<'a>(list: &ArgumentList, index: usize, at: &[usize]) -> Self::Host<'a> {
        // SAFETY: the caller's promise. Unless it is a null pointer, the argument was bound to `P`.
        (list.all()[index].kind != ArgumentKind::Value).then(|| unsafe { P::host(list, index, at) })
    }
}

impl<'a, P: Addressed, A: Argument<'a, P>> Argument<'a, Optional<P>> for Option<A> {
    #[inline]
    fn bind(self, accesses: &mut Accesses<'a>, list: &mut ArgumentList) {
        match self {
            Some(argument) => argument.bind(accesses, list),
            None => list.push_value(&0usize.to_ne_bytes()),
        }
    }
}

impl<P> Sealed for Ordered<P> {}

impl<P: Addressed> Parameter for Ordered<P> {
    type Host<'a> = P::Host<'a>;
    const SIZE: Option<usize> = None;
    const IS_TABLE: bool = P::IS_TABLE;

    unsafe fn host<'a>(list: &ArgumentList, index: usize, at: &[usize]) -> Self::Host<'a> {
        // SAFETY: the caller's promise, and the argument was bound to `P`.
        unsafe { P::host(list, index, at) }
    }
}

/// One implementation for any argument would overlap that for plain data.
macro_rules! ordered {
    ($($argument:ty),*) => {$(
        impl<'a, P, A> Sealed<(Ordered<P>,)> for $argument where Self: Sealed<(P,)> {}

        impl<'a, P: Addressed, A> Argument<'a, Ordered<P>> for $argument
        where
            Self: Argument<'a, P>,
        {
            #[inline]
            fn bind(self, accesses: &mut Accesses<'a>, list: &mut ArgumentList) {
                Argument::<P>::bind(self, accesses, list);
                list.withhold_last();
            }
        }
    )*};
}
ordered!(&'a A, &'a mut A, Option<A>);
