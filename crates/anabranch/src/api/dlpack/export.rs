//! Lending arrays as tensors.

use super::tensor::Dense;
use super::{DataType, Tensor};
use crate::api::array::{AsView, AsViewMut};
use crate::api::foreign::Claim;
use crate::api::stream::Stream;
use crate::base::error::{Call, Outcome, Result, invalid};
use crate::base::memory::Space;
use crate::base::number::Number;
use crate::runtime::Access;

impl Stream {
    /// Lends an array or view, as a row-major tensor of this shape, to a consumer that works on this
    /// stream. On a GPU that is the [borrowed](crate::Device::borrow_stream) stream which the consumer
    /// gave to `__dlpack__`.
    ///
    /// The consumer's work there comes after all the earlier work on the elements, and once the tensor is
    /// deleted, our work comes after all that the stream had by then. On a GPU the host waits for
    /// neither. DLPack has no streams on the CPU, so there this call waits for the elements.
    ///
    /// Until the tensor is deleted, other use of the whole array fails with
    /// [`Lent`](crate::ErrorKind::Lent). The array may be dropped meanwhile.
    #[track_caller]
    pub fn export_dlpack<T: Number>(
        &self,
        array: &mut impl AsViewMut<T>,
        shape: &[usize],
    ) -> Result<Tensor> {
        self.enter_uncaptured("export_dlpack", |call| {
            self.export(call, array.as_view_mut().write(), DataType::of::<T>(), shape)
        })
    }

    /// Like [`export_dlpack`](Self::export_dlpack), with the read-only flag. The array can still be read,
    /// and be exported in this way again.
    #[track_caller]
    pub fn export_dlpack_read_only<T: Number>(
        &self,
        array: &impl AsView<T>,
        shape: &[usize],
    ) -> Result<Tensor> {
        self.enter_uncaptured("export_dlpack_read_only", |call| {
            self.export(call, array.as_view().read(), DataType::of::<T>(), shape)
        })
    }

    fn export(
        &self,
        call: Call,
        access: Access,
        data_type: DataType,
        shape: &[usize],
    ) -> Outcome<Tensor> {
        let device = self.core.device();
        device.check_owns("array", access.buffer.device())?;
        let layout = Dense::new(data_type, shape, access.range.len())?;
        if access.buffer.space() == Space::Pinned {
            return Err(invalid("array", "it is pinned, and only device arrays can be exported"));
        }
        let has_streams = device.backend().capabilities().raw_streams;
        if has_streams && !self.core.is_borrowed() {
            let reason = "the consumer cannot work on it; borrow the consumer's stream";
            return Err(invalid("stream", reason));
        }
        let address = access.address(self.core.user())?;
        let claim = Claim::start(call, self, &access)?;
        if !has_streams {
            device.wait(&access.buffer.pending(access.range.clone(), access.is_write()))?;
        }
        layout.tensor(address, self.device().dlpack_device(), !access.is_write(), claim)
    }
}
