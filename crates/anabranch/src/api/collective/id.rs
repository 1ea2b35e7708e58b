//! What the ranks of a new communicator must all know.

use std::fmt;

use crate::api::device::Device;
use crate::backend::Id;
use crate::base::error::{Call, Outcome, Result, check_len};

/// Names one communicator that is about to be formed. One rank makes it, and passes it to the others.
///
/// For GPUs its bytes are NCCL's `ncclUniqueId`, which holds an address that the maker listens on.
#[derive(Clone, PartialEq, Eq)]
pub struct CommunicatorId(pub(super) Id);

impl CommunicatorId {
    /// A new id, for devices of the same kind as `device`. This process must last until all have joined.
    #[track_caller]
    pub fn new(device: &Device) -> Result<Self> {
        Call::run("CommunicatorId::new", |_| Self::make(device))
    }

    pub(super) fn make(device: &Device) -> Outcome<Self> {
        device.core.check_caller()?;
        device.core.backend().new_communicator_id().map(Self)
    }

    /// The id whose [bytes](Self::as_bytes) these are.
    #[track_caller]
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Call::run("CommunicatorId::from_bytes", |_| {
            let mut id: Id = [0; _];
            check_len("the id", id.len(), bytes.len())?;
            id.copy_from_slice(bytes);
            Ok(Self(id))
        })
    }

    /// The id's 128 bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

/// Leaves out the bytes, since whoever knows them can join.
impl fmt::Debug for CommunicatorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommunicatorId").finish_non_exhaustive()
    }
}
