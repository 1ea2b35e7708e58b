//! Examples on their way to the device.

use anabranch::{Array, Device, Error, PinnedArray, Result, View};

use super::{CLASSES, PIXELS};

/// An image's 28×28 grey pixels, row by row, and its class from 0 to 9.
pub type Example<'a> = (&'a [u8; PIXELS], u8);

/// Room on a device for some [`Example`]s.
///
/// A graph that was captured with a batch reads whatever was loaded last, but always as many
/// examples as the batch had then.
#[derive(Debug)]
pub struct Batch {
    // Both hold all the pixels and then all the labels, so that one copy moves them.
    staged: PinnedArray<u8>,
    resident: Array<u8>,
    len: usize,
}

impl Batch {
    /// The largest capacity. It keeps the kernels' indices within 32 bits.
    pub const MAX_LEN: usize = 65_536;

    /// An empty batch with room for `capacity` examples.
    pub fn new(device: &Device, capacity: usize) -> Result<Self> {
        if !(1..=Self::MAX_LEN).contains(&capacity) {
            let most = Self::MAX_LEN;
            return Err(Error::other(format!(
                "a batch holds 1 to {most} examples, not {capacity}"
            )));
        }
        let bytes = capacity * (PIXELS + 1);
        let resident = device.streams().upload().alloc(bytes)?.named("batch");
        Ok(Self { staged: device.pinned(bytes)?, resident, len: 0 })
    }

    /// Replaces the examples. They go through pinned memory and the upload stream, so this waits
    /// only for the batch's previous upload.
    pub fn load(&mut self, examples: &[Example]) -> Result<()> {
        let (len, capacity) = (examples.len(), self.capacity());
        if len > capacity {
            return Err(Error::other(format!("{len} examples do not fit a batch of {capacity}")));
        }
        if let Some((_, label)) = examples.iter().find(|one| usize::from(one.1) >= CLASSES) {
            return Err(Error::other(format!("label {label} is not below {CLASSES}")));
        }
        {
            let mut staged = self.staged.write()?;
            let (images, labels) = staged.split_at_mut(len * PIXELS);
            for ((image, label), example) in
                images.as_chunks_mut().0.iter_mut().zip(labels).zip(examples)
            {
                (*image, *label) = (*example.0, example.1);
            }
        }
        let (upload, used) = (self.resident.device().streams().upload(), ..len * (PIXELS + 1));
        upload.copy(&self.staged.slice(used)?, &mut self.resident.slice_mut(used)?)?;
        self.len = len;
        Ok(())
    }

    /// The number of examples.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no examples.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The most examples that fit.
    pub fn capacity(&self) -> usize {
        self.resident.len() / (PIXELS + 1)
    }

    pub(super) fn pixels(&self) -> Result<View<'_, u8>> {
        self.resident.slice(..self.len * PIXELS)
    }

    pub(super) fn labels(&self) -> Result<View<'_, u8>> {
        self.resident.slice(self.len * PIXELS..self.len * (PIXELS + 1))
    }
}
