//! Making arrays of tensors.

use std::ops::Deref;

use super::{DataType, Tensor, abi};
use crate::api::array::{Array, AsView, Sealed, View};
use crate::api::stream::Stream;
use crate::base::error::{Call, ErrorKind, Outcome, Result, invalid};
use crate::base::number::Number;

/// An imported array that operations may only read. It dereferences to an [`Array`].
#[derive(Debug)]
pub struct ReadOnlyArray<T>(Array<T>);

impl<T> Deref for ReadOnlyArray<T> {
    type Target = Array<T>;

    fn deref(&self) -> &Array<T> {
        &self.0
    }
}

impl<T> Sealed<T> for ReadOnlyArray<T> {}

impl<T> AsView<T> for ReadOnlyArray<T> {
    fn as_view(&self) -> View<'_, T> {
        self.0.view()
    }
}

impl Stream {
    /// Makes an array of a tensor's elements, with no copy and no wait on the host. The tensor must be of
    /// `T`, on this device, dense, row-major and not read-only.
    ///
    /// The contents are those that the work so far on this stream leaves. So on a GPU, call this on the
    /// [borrowed](crate::Device::borrow_stream) stream that the producer's `__dlpack__` was given.
    ///
    /// The tensor is the owner that [`wrap`](Self::wrap) describes: it is deleted once the array and its
    /// work are gone, or at once if the call fails, and [`release`](Self::release) gives it back.
    ///
    /// # Safety
    /// Other uses of the elements are ordered before this point of the stream, or after `release` or the
    /// tensor's deletion, or go through the array. On the CPU the elements are initialised.
    #[track_caller]
    pub unsafe fn import_dlpack<T: Number>(&self, tensor: Tensor) -> Result<Array<T>> {
        self.enter_uncaptured("import_dlpack", |call| {
            if tensor.is_read_only() {
                return Err(invalid("tensor", "it is read-only; use import_dlpack_read_only"));
            }
            // SAFETY: the caller's promise.
            unsafe { self.import(call, tensor) }
        })
    }

    /// Like [`import_dlpack`](Self::import_dlpack), for a tensor that may be read-only.
    ///
    /// # Safety
    /// As for `import_dlpack`, but other code may read the elements at any time.
    #[track_caller]
    pub unsafe fn import_dlpack_read_only<T: Number>(
        &self,
        tensor: Tensor,
    ) -> Result<ReadOnlyArray<T>> {
        // SAFETY: the caller's promise, and the result gives no way to write.
        self.enter_uncaptured("import_dlpack_read_only", |call| unsafe {
            self.import(call, tensor)
        })
        .map(ReadOnlyArray)
    }

    /// # Safety
    /// As for [`import_dlpack`](Self::import_dlpack).
    unsafe fn import<T: Number>(&self, call: Call, tensor: Tensor) -> Outcome<Array<T>> {
        let (theirs, ours) = (tensor.device(), self.device().dlpack_device());
        let is_reachable = matches!(
            (theirs.0, ours.0),
            (abi::CPU | abi::CUDA_HOST, abi::CPU) | (abi::CUDA_MANAGED, abi::CUDA)
        );
        if theirs != ours && !is_reachable {
            let [owner, user] = [theirs, ours].map(device_name);
            return Err(Box::new(ErrorKind::WrongDevice { object: "tensor", owner, user }));
        }
        let (found, wanted) = (tensor.data_type(), DataType::of::<T>());
        if found != wanted {
            return Err(invalid("tensor", format!("its elements are {found}, not {wanted}")));
        }
        let len = tensor.dense_bytes()? / size_of::<T>();
        let pointer = std::ptr::with_exposed_provenance_mut(tensor.address());
        // SAFETY: the tensor keeps these elements alive, and the caller orders their other uses.
        unsafe { self.wrapped(call, pointer, len, tensor) }
    }
}

fn device_name((kind, number): (i32, i32)) -> String {
    match kind {
        abi::CPU | abi::CUDA_HOST => "cpu".into(),
        abi::CUDA => format!("the driver's GPU {number}"),
        _ => format!("device {number} of DLPack's type {kind}"),
    }
}
