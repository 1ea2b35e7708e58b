//! Buffers whose memory is mapped only as far as they have grown.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Buffer, Source};
use crate::base::error::{Call, Outcome};
use crate::base::memory::Space;
use crate::base::sync::AtomicUsize;
use crate::order::Stamps;
use crate::runtime::{DeviceCore, User};

impl Buffer {
    /// A buffer that spans `bytes` of addresses, of which the `first` are usable.
    pub fn growable(
        origin: Call,
        device: &Arc<DeviceCore>,
        first: usize,
        bytes: usize,
        user: User,
    ) -> Outcome<Arc<Self>> {
        let address = device.pool(Space::Device).take_addresses(first, bytes, user)?;
        let mut buffer =
            Self::assemble(origin, device, Space::Device, bytes, address, Stamps::default());
        buffer.source = Source::Growable(AtomicUsize::new(0));
        buffer.grow(first).map(|()| Arc::new(buffer))
    }

    #[inline]
    pub fn is_growable(&self) -> bool {
        matches!(self.source, Source::Growable(_))
    }

    /// How many of the buffer's bytes operations may use. It never falls.
    pub fn usable_bytes(&self) -> usize {
        match &self.source {
            Source::Growable(grown) => grown.load(Ordering::Acquire),
            _ => self.bytes,
        }
    }

    /// Makes the first `bytes` usable. Only the holder of the one `&mut` to the array may call this.
    pub fn grow(&self, bytes: usize) -> Outcome {
        let old = self.usable_bytes();
        if let Source::Growable(grown) = &self.source
            && (old + 1..=self.bytes).contains(&bytes)
        {
            let work = self.device.pool(self.space).extend(self.address_if_any(), old, bytes)?;
            let mut state = self.state.lock();
            state.history.inherit(&work);
            grown.store(bytes, Ordering::Release);
            self.update_ledger(state.name.clone());
        }
        Ok(())
    }
}
