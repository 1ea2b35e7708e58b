//! The memory of graphs' temporaries.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use crate::base::error::{Call, Outcome};
use crate::base::memory::Space;
use crate::base::sync::{Mutex, Rank};
use crate::runtime::{Buffer, DeviceCore, Role, User};

/// One block, which grows to what the largest of its graphs needs. Each replay writes all of it.
pub(crate) struct Arena {
    device: Arc<DeviceCore>,
    block: Mutex<Option<Arc<Buffer>>>,
    /// The blocks of those graphs' berths, which cannot move, by address. Later captures reuse them.
    berths: Mutex<HashMap<usize, Weak<Buffer>>>,
}

impl Arena {
    pub fn new(device: &Arc<DeviceCore>) -> Self {
        Self {
            device: device.clone(),
            block: Mutex::new(Rank::Leaf, None),
            berths: Mutex::new(Rank::Leaf, HashMap::new()),
        }
    }

    pub fn device(&self) -> &Arc<DeviceCore> {
        &self.device
    }

    pub fn bytes(&self) -> usize {
        let berths: usize = self.berth_blocks().iter().map(|block| block.bytes()).sum();
        berths + self.block.lock().as_ref().map_or(0, |block| block.bytes())
    }

    pub fn berth_blocks(&self) -> Vec<Arc<Buffer>> {
        self.berths.lock().values().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn share_berths<'a>(&self, blocks: impl Iterator<Item = &'a Arc<Buffer>>) {
        let mut berths = self.berths.lock();
        berths.retain(|_, block| block.strong_count() > 0);
        berths.extend(blocks.map(|block| (block.address_if_any(), Arc::downgrade(block))));
    }

    /// Tells a pool who will be the first to use a graph's memory.
    pub(super) fn user(&self) -> User<'_> {
        User::Stream(self.device.standard_timeline(Role::Compute))
    }

    /// The block, which is first replaced by a larger one if it has less than `bytes`.
    pub(super) fn at_least(&self, call: Call, bytes: usize) -> Outcome<Arc<Buffer>> {
        let too_small = match &mut *self.block.lock() {
            Some(block) if block.bytes() >= bytes => return Ok(block.clone()),
            block => block.take(),
        };
        // Freed first, to make room. Should the allocation fail, a later replay takes what it needs.
        drop(too_small);
        let new = Buffer::new(call, &self.device, Space::Device, bytes, self.user())?;
        // Allocating may block, so it is done outside the lock, and another thread may be quicker.
        let mut block = self.block.lock();
        let smaller = block.take_if(|other| other.bytes() < bytes);
        let chosen = block.get_or_insert_with(|| new.clone()).clone();
        drop((block, smaller));
        Ok(chosen)
    }
}
