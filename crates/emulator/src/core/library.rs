//! All that the front of a library needs: it puts a routine on a stream.
//!
//! The core orders or captures the routine. As it runs, the routine names the bytes that it uses, which may depend
//! on factors and tables in the device's memory. The core checks them, and compares them with those of other
//! operations. The routine must name just the bytes that it uses, or a correct program may get a report.

use std::ops::Range;
use std::sync::Arc;

use anabranch_ptx::{Mark, Marks};

use super::history::Verb;
use super::job::Job;
use super::memory;
use super::region::merged;
use super::streams::{self, Wait};
use super::work::Work;
use super::{Error, Handle, Result, lock, marks};
use crate::report;

/// What a routine is given when it runs.
pub struct Call<'a> {
    job: &'a mut Job,
}

impl Call<'_> {
    /// Notes that the routine reads or writes these ranges of one allocation. It gives the number to add, with
    /// wrapping, to their addresses to get the host's. Those stay valid until the routine ends.
    ///
    /// An access that the device cannot make is reported, and gives [`Error::IllegalAddress`].
    pub fn touch(
        &mut self,
        ranges: impl Iterator<Item = Range<usize>>,
        is_written: bool,
    ) -> Result<usize> {
        let mut ranges = ranges.peekable();
        let Some(first) = ranges.peek().cloned() else { return Ok(0) };
        let operation = self.job.operation.clone();
        let refuse = |bytes: Range<usize>| {
            report::bad_operand(&operation.site, operation.device, bytes.start, bytes.len());
            Error::IllegalAddress
        };
        let within = memory::find(first.start).ok_or_else(|| refuse(first))?;
        let inside = |bytes: Range<usize>| match within.allows(
            operation.device,
            bytes.clone(),
            is_written,
        ) {
            true => Ok(bytes.start - within.address..bytes.end - within.address),
            false => Err(refuse(bytes)),
        };
        let offsets = ranges.map(inside).collect::<Result<Vec<_>>>()?;
        // The members of a batch are mostly in the same allocations, and then share their touches.
        let verb = if is_written { Verb::Write } else { Verb::Read };
        let mut recent = self.job.touches.iter_mut().rev().take(8);
        match recent.find(|(one, touch)| Arc::ptr_eq(one, &within) && touch.verb == verb) {
            Some((_, touch)) => touch.ranges.extend(offsets),
            None => self.job.touch_ranges(&within, offsets, verb),
        }
        Ok(within.host.wrapping_sub(within.address))
    }

    /// Reports an operand whose address is no multiple of `alignment`, and gives [`Error::MisalignedAddress`].
    pub fn check_alignment(&self, address: usize, alignment: usize) -> Result {
        if address.is_multiple_of(alignment) {
            return Ok(());
        }
        report::misaligned_operand(&self.job.operation.site, address, alignment);
        Err(Error::MisalignedAddress)
    }

    /// The marks of unset bytes by their addresses in the host, if those are being followed. The routine must
    /// mark what it writes.
    pub fn marks(&self) -> Option<&'static Marks> {
        marks()
    }

    /// The mark for what the routine computes from a byte that has this one.
    pub fn computed_from(&self, mark: Mark) -> Mark {
        let site = &self.job.operation.site;
        let describe = || format!("an operand of {} at {}", site.call, site.place());
        let marks = marks().filter(|_| !mark.is_computed());
        marks.map_or(mark, |marks| marks.computed(&site.key(), describe))
    }

    /// Reports that the routine hands the host a result with this mark, which came from the byte at `address`.
    pub fn report_unset_result(&self, address: usize, mark: Mark) {
        if let Some((within, marks)) = memory::find(address).zip(marks()) {
            let at = address - within.address + within.host;
            report::unset_result(&self.job.operation, None, &within, at, &marks.origin(mark));
        }
    }
}

/// The work of one call of a library.
pub struct Routine {
    shares_with_host: bool,
    body: Box<Body>,
}

type Body = dyn Fn(&mut Call) -> Result + Send + Sync;

impl Routine {
    /// `pointers` are those that the program has passed, or `None` if it has passed a table of them.
    pub fn new(
        pointers: Option<&[usize]>,
        body: impl Fn(&mut Call) -> Result + Send + Sync + 'static,
    ) -> Self {
        let is_shared =
            |&address: &usize| memory::find(address).is_some_and(|one| one.is_host_visible());
        let shares_with_host = pointers.is_none_or(|pointers| pointers.iter().any(is_shared));
        Self { shares_with_host, body: Box::new(body) }
    }

    /// Puts it on a `cudaStream_t`, or into the graph that the stream is capturing. It runs on another thread, once
    /// for each launch of such a graph. If it fails or panics, so does the device.
    pub fn submit(self, stream: Handle, wait: Wait) -> Result {
        streams::submit(stream, Work::Library(Arc::new(self)), wait)
    }

    pub(super) fn shares_with_host(&self) -> bool {
        self.shares_with_host
    }

    pub(super) fn run(&self, job: &mut Job) -> Result {
        let result = (self.body)(&mut Call { job });
        for (_, touch) in &mut job.touches {
            touch.ranges = merged(std::mem::take(&mut touch.ranges));
        }
        result
    }
}

/// The calling thread's device. It fails if there is none, or if that has failed.
pub fn current_device() -> Result<usize> {
    lock()?.usable_device()
}
