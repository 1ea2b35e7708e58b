//! Keeps a pool nearly full, without letting a program run out of memory.

use std::sync::Mutex;

use anabranch::{Device, Error, ErrorKind, Result};

/// Below the size at which a pool would take pages of another heap.
const LARGEST_PIECE: usize = 768 << 10;
const BLOCK: usize = 256;

pub struct Ballast<'a> {
    device: &'a Device,
    pinned: bool,
    /// The bytes to leave free. `None` leaves all.
    room: Option<usize>,
    pieces: Mutex<Vec<Box<dyn Send>>>,
}

impl<'a> Ballast<'a> {
    pub fn new(device: &'a Device, pinned: bool, room: Option<usize>) -> Result<Self> {
        let ballast = Self { device, pinned, room, pieces: Mutex::default() };
        ballast.lifted(|| Ok(()))?;
        Ok(ballast)
    }

    /// Runs `work`, and if the pool had no room for it, runs it again without the ballast.
    pub fn making_room<R>(&self, mut work: impl FnMut() -> Result<R>) -> Result<R> {
        match work() {
            Err(error) if is_out_of_memory(&error) => self.lifted(work),
            other => other,
        }
    }

    /// Runs `work` without the ballast, then fills the pool again.
    pub fn lifted<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        let Some(room) = self.room else { return work() };
        let mut pieces = self.pieces.lock().unwrap();
        pieces.clear();
        let result = work()?;
        let mut largest = LARGEST_PIECE;
        loop {
            let pool = if self.pinned { self.device.pinned_memory() } else { self.device.memory() };
            let bytes = pool.limit.saturating_sub(pool.live + room).min(largest) / BLOCK * BLOCK;
            if bytes == 0 {
                return Ok(result);
            }
            match self.piece(bytes) {
                Err(error) if is_out_of_memory(&error) => largest = bytes / 2,
                piece => pieces.push(piece?),
            }
        }
    }

    fn piece(&self, bytes: usize) -> Result<Box<dyn Send>> {
        Ok(match self.pinned {
            true => Box::new(self.device.pinned::<u8>(bytes)?),
            false => Box::new(self.device.streams().compute().alloc::<u8>(bytes)?),
        })
    }
}

pub fn is_out_of_memory(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::OutOfMemory { .. })
}
