//! Arrays that other code has for a while.

use std::borrow::BorrowMut;
use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;

use crate::api::array::Array;
use crate::api::stream::Stream;
use crate::backend::Operation;
use crate::base::error::{Call, Outcome, Result};
use crate::runtime::{Access, Buffer, Mode};

/// An array that other code may read and write, in order on one stream. See [`Stream::lend`].
///
/// Dropping a loan ends it too. Forgetting it leaks the memory, which then stays
/// [lent](crate::ErrorKind::Lent).
#[must_use = "dropping the loan ends it"]
pub struct Loan<T, A = Array<T>> {
    claim: Claim,
    array: A,
    address: usize,
    len: usize,
    _elements: PhantomData<fn() -> T>,
}

/// Other code's use of a range of a buffer, on one stream. Dropping it ends that use.
pub(crate) struct Claim {
    stream: Stream,
    /// `None` once the loan has ended.
    buffer: Option<ManuallyDrop<Arc<Buffer>>>,
    range: Range<usize>,
    mode: Mode,
    call: Call,
}

impl Stream {
    /// Lends an array, given by `&mut` or by value, to code that works on this stream. That is usually
    /// a [borrowed](crate::Device::borrow_stream) one.
    ///
    /// Later work on the stream comes after all the earlier work on the array. Once the loan has ended,
    /// work on the array comes after all that the stream had by then. The host waits for neither.
    /// Meanwhile, a graph that uses the array cannot be replayed.
    ///
    /// To lend a view, or only for reading, use [`foreign`](Self::foreign) on the same stream.
    #[track_caller]
    pub fn lend<T, A: BorrowMut<Array<T>>>(&self, mut array: A) -> Result<Loan<T, A>> {
        self.enter_uncaptured("lend", |call| {
            let lent = array.borrow_mut();
            self.check_owns("array", lent.device())?;
            let (buffer, len) = (lent.buffer_mut().clone(), lent.len());
            let address = buffer.address(self.core.user())?;
            let claim = Claim::start(call, self, &buffer.write())?;
            Ok(Loan { claim, array, address, len, _elements: PhantomData })
        })
    }
}

impl<T, A> Loan<T, A> {
    /// The device address of the elements, for work on the stream until the loan ends. An empty
    /// array's is null.
    pub fn as_ptr(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Ends the loan, and gives back what was lent. If the device has failed, the end of the borrower's work cannot
    /// be known, so the memory stays lent for good.
    #[track_caller]
    pub fn take_back(mut self) -> Result<A> {
        self.claim
            .stream
            .clone()
            .enter("Loan::take_back", |call| self.claim.end(call))
            .map(|()| self.array)
    }
}

impl<T, A> fmt::Debug for Loan<T, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Loan([{}; {}] to {:?})", std::any::type_name::<T>(), self.len, self.claim.stream)
    }
}

impl Claim {
    /// Two empty operations, this one and the one at the end, enclose the borrower's work and stand for it.
    pub fn start(call: Call, stream: &Stream, access: &Access) -> Outcome<Self> {
        let (buffer, range) = (access.buffer, access.range.clone());
        let mode = if access.is_write() { Mode::Borrower } else { Mode::Read };
        buffer.start_loan(access.is_write())?;
        buffer.expose();
        let first = [access.clone().with_mode(mode)];
        let started = stream.core.submit_ordering(call, Operation::Nothing, &first);
        started.inspect_err(|_| buffer.end_claim())?;
        let buffer = Some(ManuallyDrop::new(buffer.clone()));
        Ok(Self { stream: stream.clone(), buffer, range, mode, call })
    }

    fn end(&mut self, call: Call) -> Outcome {
        let Some(buffer) = self.buffer.take() else { return Ok(()) };
        let last = [Access { range: self.range.clone(), mode: self.mode, ..buffer.write() }];
        self.stream.core.submit_ordering(call, Operation::Nothing, &last)?;
        ManuallyDrop::into_inner(buffer).end_claim();
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // Nothing can be issued from within an operation, where a garbage collector may run a deleter.
        let device = self.stream.core.device();
        if self.buffer.is_some() && device.check_caller().is_err() {
            let (stream, range) = (self.stream.clone(), self.range.clone());
            let later = Self {
                stream,
                buffer: self.buffer.take(),
                range,
                mode: self.mode,
                call: self.call,
            };
            return device.drop_after(Default::default(), Box::new(later));
        }
        if let Err(cause) = self.end(self.call) {
            log::warn!("a lent array was not taken back: {}", self.call.blame(cause));
        }
    }
}
