//! A stream's memory operations, which wait for a word in memory or write one.
//!
//! They count as atomic accesses. So a wait orders its stream after whatever wrote the word.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use anabranch_ptx::Mark;

use super::clock::Clock;
use super::copy::Side;
use super::error::valid;
use super::history::Verb;
use super::job::Job;
use super::memory::{Allocation, Space};
use super::region::Region;
use super::{Error, Result, lock, marks, schedule};

/// What is done with a word and a value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Deed {
    /// The word is set.
    Write,
    /// The stream waits until the word has reached the value, counting in a circle.
    AtLeast,
    /// It waits until the two are equal.
    Equal,
    /// It waits until some bit is set in both.
    And,
    /// It waits until some bit is set in neither.
    Nor,
}

/// One operation on a word of 4 or 8 bytes.
pub struct Word {
    within: Arc<Allocation>,
    region: Region,
    deed: Deed,
    value: u64,
}

/// Operations that run one after another.
pub struct Words {
    /// Those operations.
    pub all: Vec<Word>,
    /// The program's own description, which it can ask a graph's node for.
    pub given: Vec<[u64; 6]>,
}

impl Word {
    /// Checks that `device` can do this.
    pub fn new(
        device: usize,
        address: usize,
        bytes: usize,
        deed: Deed,
        value: u64,
    ) -> Result<Self> {
        let region = Region::new(address, bytes);
        let within = Side::new(region, true)?.allocation.ok_or(Error::InvalidValue)?;
        valid(address.is_multiple_of(bytes) && !matches!(within.space, Space::Managed))?;
        valid(within.allows(device, address..address + bytes, deed == Deed::Write))?;
        Ok(Self { within, region, deed, value })
    }

    /// Whether the wait is over. Both numbers are moved to the high end of 64 bits, so that both widths wrap alike.
    fn is_met(&self, host: usize) -> bool {
        // SAFETY: the word is aligned, and within an allocation that we keep alive and free of guards.
        let word = unsafe {
            match self.region.width {
                4 => AtomicU32::from_ptr(with_exposed_provenance_mut(host)).load(Acquire).into(),
                _ => AtomicU64::from_ptr(with_exposed_provenance_mut(host)).load(Acquire),
            }
        };
        let shift = 64 - 8 * self.region.width;
        match self.deed {
            Deed::AtLeast => (word.wrapping_sub(self.value) << shift) as i64 >= 0,
            Deed::And => (word & self.value) << shift != 0,
            Deed::Nor => !(word | self.value) << shift != 0,
            Deed::Equal | Deed::Write => (word ^ self.value) << shift == 0,
        }
    }

    fn write(&self, job: &mut Job, host: usize) {
        // Whoever sees the value must find this write in the history, and the host may be among them.
        job.check(&Clock::default());
        if self.within.is_host_visible() {
            schedule::publish(&job.clock);
        }
        marks().inspect(|marks| marks.mark(host..host + self.region.width, Mark::SET));
        let word = with_exposed_provenance_mut::<u64>(host);
        // SAFETY: as above.
        unsafe {
            match self.region.width {
                4 => AtomicU32::from_ptr(word.cast()).store(self.value as u32, Release),
                _ => AtomicU64::from_ptr(word).store(self.value, Release),
            }
        }
    }

    fn wait(&self, job: &mut Job, host: usize) -> Result {
        let mut pause = Duration::from_micros(20);
        while !self.is_met(host) && lock()?.devices[job.operation.device].fault.is_none() {
            std::thread::sleep(pause);
            pause = (pause * 5 / 4).min(Duration::from_millis(1));
        }
        job.follows_host |= self.within.is_host_visible();
        // A kernel or a copy that wrote the word enters the history only when it ends.
        if !self.within.is_host_visible() {
            schedule::let_others_end(&job.operation);
        }
        job.check(&Clock::default());
        Ok(())
    }
}

impl Words {
    pub(super) fn run(&self, job: &mut Job) -> Result {
        for word in &self.all {
            let verb = if word.deed == Deed::Write { Verb::Write } else { Verb::Read };
            let host = job.touch(&word.within, word.region, verb);
            job.touches.iter_mut().for_each(|(_, touch)| touch.is_atomic = true);
            match word.deed {
                Deed::Write => word.write(job, host),
                _ => word.wait(job, host)?,
            }
        }
        Ok(())
    }
}
