//! cuBLASLt's descriptors. A program may keep one in its own memory and copy it, so each is just the values of its
//! attributes, packed into the space that the oldest header reserves.

use crate::libraries::blas::{ALLOC_FAILED, INTERNAL_ERROR, INVALID_VALUE, valid};
use crate::libraries::boundary::{Pointer, Status, require};

/// The attributes of a kind of descriptor, each with its number, its bytes and its default.
pub struct Kind(&'static [(u32, usize, i64)]);

#[rustfmt::skip]
pub const LAYOUT: Kind = Kind(&[
    (0, 4, 0), (1, 4, 0), (2, 8, 0), (3, 8, 0), (4, 8, 0), (5, 4, 1), (6, 8, 0), (7, 8, 0), (8, 4, 0),
]);
#[rustfmt::skip]
pub const PRODUCT: Kind = Kind(&[
    (0, 4, 0), (1, 4, 0), (2, 4, 0), (3, 4, 0), (4, 4, 0), (5, 4, 0), (6, 4, 2), (7, 4, 1), (8, 8, 0), (10, 8, 0),
    (11, 8, 0), (12, 8, 0), (13, 8, 0), (14, 8, 0), (15, 4, 0), (17, 8, 0), (18, 8, 0), (19, 8, 0), (20, 8, 0),
    (21, 8, 0), (22, 4, -1), (23, 8, 0), (24, 8, 0), (25, 1, 0), (26, 4, -1), (31, 4, 0), (32, 4, 0), (33, 4, 0),
    (34, 4, 0), (35, 4, 0), (36, 8, 0), (37, 4, 0),
]);
#[rustfmt::skip]
const PREFERENCE: Kind = Kind(&[
    (0, 4, 0), (1, 8, 0), (3, 4, 7), (5, 4, 256), (6, 4, 256), (7, 4, 256), (8, 4, 256), (9, 4, 0), (12, 8, -1),
]);
pub const TRANSFORM: Kind = Kind(&[(0, 4, 0), (1, 4, 0), (2, 4, 0), (3, 4, 0)]);
#[rustfmt::skip]
pub const ALGORITHM: Kind = Kind(&[
    (0, 4, 0), (1, 4, 0), (2, 4, 0), (3, 4, 0), (4, 4, 0), (5, 4, 0), (6, 4, 0), (7, 2, 0), (8, 2, 0),
]);

/// The size of the largest descriptor in NVIDIA's headers. A program may copy that many bytes of one that we made.
const MOST_BYTES: usize = 256;

impl Kind {
    fn bytes(&self) -> usize {
        self.0.iter().map(|attribute| attribute.1).sum()
    }

    /// The offset and the size of an attribute.
    fn find(&self, attribute: u32) -> Status<(usize, usize)> {
        let place = self.0.iter().position(|one| one.0 == attribute).ok_or(INVALID_VALUE)?;
        Ok((Kind(&self.0[..place]).bytes(), self.0[place].1))
    }

    /// The defaults, apart from the attributes that are `given`.
    fn packed(&self, given: &[(u32, i64)]) -> impl Iterator<Item = u8> {
        self.0.iter().flat_map(|&(number, bytes, default)| {
            let value = given.iter().find(|one| one.0 == number).map_or(default, |one| one.1);
            value.to_le_bytes().into_iter().take(bytes)
        })
    }

    /// Makes a descriptor in the program's memory, where there is room for `space` bytes.
    pub fn initialise(&self, descriptor: Pointer, space: usize, given: &[(u32, i64)]) -> Status {
        require(space >= self.bytes(), ALLOC_FAILED)?;
        self.packed(given)
            .enumerate()
            .try_for_each(|(i, byte)| descriptor.set(i, byte))
            .ok_or(INVALID_VALUE)
    }

    fn create(&self, to: Pointer, given: &[(u32, i64)]) -> Status {
        valid(to.address() != 0)?;
        let mut space = Box::new([0u64; MOST_BYTES / 8]);
        let bytes = bytemuck::bytes_of_mut(&mut *space);
        bytes.iter_mut().zip(self.packed(given)).for_each(|(byte, value)| *byte = value);
        to.set(0, Box::into_raw(space).expose_provenance()).ok_or(INVALID_VALUE)
    }

    fn set(&self, descriptor: Pointer, attribute: u32, from: Pointer, bytes: usize) -> Status {
        let (offset, size) = self.find(attribute)?;
        valid(bytes == size)?;
        (0..size)
            .try_for_each(|i| descriptor.set(offset + i, from.get::<u8>(i)?))
            .ok_or(INVALID_VALUE)
    }

    /// With no room for the value, it only gives its size.
    fn get(
        &self,
        descriptor: Pointer,
        attribute: u32,
        to: Pointer,
        bytes: usize,
        written: Pointer,
    ) -> Status {
        let (offset, size) = self.find(attribute)?;
        valid(bytes == size || (bytes == 0 && written.address() != 0))?;
        (0..bytes)
            .try_for_each(|i| to.set(i, descriptor.get::<u8>(offset + i)?))
            .ok_or(INVALID_VALUE)?;
        written.set(0, size);
        Ok(())
    }
}

fn destroy(descriptor: Pointer) -> Status {
    let space =
        std::ptr::with_exposed_provenance_mut::<[u64; MOST_BYTES / 8]>(descriptor.address());
    if !space.is_null() {
        // SAFETY: the program vouches that `create` made it, and that it is destroyed once.
        drop(unsafe { Box::from_raw(space) });
    }
    Ok(())
}

/// A descriptor that the program has passed.
pub struct Descriptor(Pointer, &'static Kind);

impl Descriptor {
    pub fn at(pointer: Pointer, kind: &'static Kind) -> Status<Self> {
        valid(pointer.address() != 0).map(|()| Self(pointer, kind))
    }

    /// An attribute, with its sign extended.
    pub fn get(&self, attribute: u32) -> i64 {
        let (offset, size) = self.1.find(attribute).expect("the kind has this attribute");
        let byte = |i| i64::from(self.0.get::<u8>(offset + i).unwrap_or(0));
        let unused = 64 - 8 * size;
        (0..size).fold(0, |value, i| value | byte(i) << (8 * i)) << unused >> unused
    }
}

/// Exports the functions that set and get the attributes of each kind.
macro_rules! attributes {
    ($($kind:ident $set:literal $get:literal;)*) => {$(
        exports! { INTERNAL_ERROR;
            $set (descriptor: Pointer, attribute: u32, from: Pointer, bytes: usize) {
                $kind.set(descriptor, attribute, from, bytes)
            }
            $get (descriptor: Pointer, attribute: u32, to: Pointer, bytes: usize, written: Pointer) {
                $kind.get(descriptor, attribute, to, bytes, written)
            }
        }
    )*};
}

attributes! {
    LAYOUT "cublasLtMatrixLayoutSetAttribute" "cublasLtMatrixLayoutGetAttribute";
    PRODUCT "cublasLtMatmulDescSetAttribute" "cublasLtMatmulDescGetAttribute";
    PREFERENCE "cublasLtMatmulPreferenceSetAttribute" "cublasLtMatmulPreferenceGetAttribute";
    TRANSFORM "cublasLtMatrixTransformDescSetAttribute" "cublasLtMatrixTransformDescGetAttribute";
    ALGORITHM "cublasLtMatmulAlgoConfigSetAttribute" "cublasLtMatmulAlgoConfigGetAttribute";
}

exports! { INTERNAL_ERROR;
    "cublasLtMatrixLayoutCreate" (to: Pointer, kind: u32, rows: i64, columns: i64, leading: i64) {
        LAYOUT.create(to, &[(0, kind.into()), (2, rows), (3, columns), (4, leading)])
    }
    "cublasLtMatrixLayoutInit_internal" (at: Pointer, space: usize, kind: u32, rows: i64, columns: i64, leading: i64) {
        LAYOUT.initialise(at, space, &[(0, kind.into()), (2, rows), (3, columns), (4, leading)])
    }
    "cublasLtMatmulDescCreate" (to: Pointer, compute: u32, scale: u32) {
        PRODUCT.create(to, &[(0, compute.into()), (1, scale.into())])
    }
    "cublasLtMatmulDescInit_internal" (at: Pointer, space: usize, compute: u32, scale: u32) {
        PRODUCT.initialise(at, space, &[(0, compute.into()), (1, scale.into())])
    }
    "cublasLtMatmulPreferenceCreate" (to: Pointer) { PREFERENCE.create(to, &[]) }
    "cublasLtMatmulPreferenceInit_internal" (at: Pointer, space: usize) { PREFERENCE.initialise(at, space, &[]) }
    "cublasLtMatrixTransformDescCreate" (to: Pointer, scale: u32) { TRANSFORM.create(to, &[(0, scale.into())]) }
    "cublasLtMatrixTransformDescInit_internal" (at: Pointer, space: usize, scale: u32) {
        TRANSFORM.initialise(at, space, &[(0, scale.into())])
    }
    "cublasLtMatrixLayoutDestroy" (descriptor: Pointer) { destroy(descriptor) }
    "cublasLtMatmulDescDestroy" (descriptor: Pointer) { destroy(descriptor) }
    "cublasLtMatmulPreferenceDestroy" (descriptor: Pointer) { destroy(descriptor) }
    "cublasLtMatrixTransformDescDestroy" (descriptor: Pointer) { destroy(descriptor) }
}
