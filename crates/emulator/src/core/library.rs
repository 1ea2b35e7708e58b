//! All that the front of a library needs: it puts a named piece of work on a stream.
//!
//! ```ignore
//! let alpha = unsafe { Scalar::<f32>::new(alpha, pointer_mode_is_device) }?;
//! let accesses = vec![Access::read(x, 4 * n), Access::update(y, 4 * n)];
//! library::enqueue(stream, "cublasSaxpy", accesses, move |call| {
//!     let (alpha, x, y) = (alpha.get(call)?, call.address(0), call.address(1));
//!     // Compute on `x` and `y`, which are now addresses in the host's memory.
//!     Ok(())
//! })
//! ```
//!
//! The core checks the pointers, orders or captures the work, compares it with other operations and keeps the
//! marks of unset bytes. An access must name just the bytes that the routine uses, or a correct program may get
//! a report. The memory can overlap as the program likes, and a racing program changes it meanwhile.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use anabranch_ptx::Mark;
use bytemuck::Pod;

use super::error::require;
use super::history::Verb;
use super::job::Job;
use super::memory::{self, Allocation};
use super::region::Region;
use super::streams::{self, Wait};
use super::work::Work;
use super::{Error, Handle, Result, devices, lock, marks};
use crate::report::{self, Site};

/// Some bytes of device, pinned or managed memory, and what a routine does with them.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    region: Region,
    is_read: bool,
    is_written: bool,
}

impl Access {
    /// The routine reads these bytes, and its results depend on them.
    pub fn read(address: usize, bytes: usize) -> Self {
        Self { region: Region::new(address, bytes), is_read: true, is_written: false }
    }

    /// It sets them all. Use this too if it is not yet known whether their old values matter.
    pub fn write(address: usize, bytes: usize) -> Self {
        Self { region: Region::new(address, bytes), is_read: false, is_written: true }
    }

    /// It sets them all, and its results depend on their old values.
    pub fn update(address: usize, bytes: usize) -> Self {
        Self { is_read: true, ..Self::write(address, bytes) }
    }

    /// The same for `count` such ranges, `pitch` bytes apart. Use it once for a matrix, and again for a batch.
    pub fn repeated(self, count: usize, pitch: usize) -> Self {
        Self { region: self.region.repeated(count, pitch), ..self }
    }

    /// Finds the allocation, which an empty access does not have, or reports why the device cannot use it.
    fn find(&self, device: usize, site: &Site) -> Result<Option<Arc<Allocation>>> {
        let (address, span) = (self.region.address, self.region.span());
        let found = memory::find(address).filter(|found| {
            found.holds(address, span)
                && found.is_reachable_from(device)
                && (found.is_writable() || !self.is_written)
        });
        if found.is_none() && span > 0 {
            report::bad_operand(site, device, address, span);
            return Err(Error::IllegalAddress);
        }
        Ok(found.filter(|_| span > 0))
    }
}

/// What a routine is given when it runs.
pub struct Call<'a> {
    job: &'a mut Job,
    addresses: Vec<*mut u8>,
    /// Whether an operand that was read held no value at all.
    has_read_unset: bool,
}

impl Call<'_> {
    /// The host's address for the first byte of one of the accesses that were given, counted from 0.
    pub fn address(&self, access: usize) -> *mut u8 {
        self.addresses[access]
    }

    /// Adds an access that is known only now, such as one through a table of pointers, and gives its address.
    pub fn resolve(&mut self, access: Access) -> Result<*mut u8> {
        let found = access.find(self.job.operation.device, &self.job.operation.site)?;
        Ok(self.enter(access, found.as_ref()))
    }

    /// Reads one value from an address of the device's.
    pub fn read<T: Pod>(&mut self, address: usize) -> Result<T> {
        let from = self.resolve(Access::read(address, size_of::<T>()))?;
        // SAFETY: the bytes are within an allocation that the job keeps alive, and any bytes are a `T`.
        Ok(unsafe { from.cast::<T>().read_unaligned() })
    }

    /// Writes one value to an address of the device's.
    pub fn write<T: Pod>(&mut self, address: usize, value: T) -> Result {
        let to = self.resolve(Access::write(address, size_of::<T>()))?;
        // SAFETY: the bytes are within a writable allocation that the job keeps alive.
        unsafe { to.cast::<T>().write_unaligned(value) };
        Ok(())
    }

    fn enter(&mut self, access: Access, within: Option<&Arc<Allocation>>) -> *mut u8 {
        // An empty access gets an address that is aligned for any type.
        let Some(within) = within else { return std::ptr::without_provenance_mut(256) };
        let verb = if access.is_written { Verb::Write } else { Verb::Read };
        let host = self.job.touch(within, access.region, verb);
        if let Some(marks) = marks().filter(|_| access.is_read && !self.has_read_unset) {
            // Which results depend on a partly unset operand is not known, so only a wholly unset one counts.
            let is_unset = |bytes: std::ops::Range<usize>| {
                let mut missing = bytes.len();
                marks.for_each_unset(bytes, |run, _| missing -= run.len());
                missing == 0
            };
            self.has_read_unset =
                is_unset(host..host + 1) && access.region.ranges(host).into_iter().all(is_unset);
        }
        with_exposed_provenance_mut(host)
    }
}

/// A number that a routine gets by a pointer to either side, as cuBLAS's `alpha` is.
#[derive(Clone, Copy, Debug)]
pub enum Scalar<T> {
    /// It was read from the host's memory when the call was made.
    Value(T),
    /// It is read from this address when the routine runs.
    OnDevice(usize),
}

impl<T: Pod> Scalar<T> {
    /// # Safety
    /// Unless it is on the device, `pointer` is null or can be read.
    pub unsafe fn new(pointer: *const T, is_on_device: bool) -> Result<Self> {
        require(!pointer.is_null(), Error::InvalidValue)?;
        Ok(match is_on_device {
            true => Self::OnDevice(pointer.addr()),
            // SAFETY: the caller vouches for it.
            false => Self::Value(unsafe { pointer.read_unaligned() }),
        })
    }

    /// Its value, within the routine.
    pub fn get(self, call: &mut Call) -> Result<T> {
        match self {
            Self::Value(value) => Ok(value),
            Self::OnDevice(address) => call.read(address),
        }
    }
}

/// The work of one call of a library.
pub struct Routine {
    operands: Vec<(Access, Option<Arc<Allocation>>)>,
    body: Box<Body>,
}

type Body = dyn Fn(&mut Call) -> Result + Send + Sync;

impl Routine {
    pub(super) fn shares_with_host(&self) -> bool {
        self.operands.iter().flat_map(|operand| &operand.1).any(|one| one.is_host_visible())
    }

    pub(super) fn run(&self, job: &mut Job) -> Result {
        let mut call = Call { job, addresses: Vec::new(), has_read_unset: false };
        for (access, within) in &self.operands {
            let address = call.enter(*access, within.as_ref());
            call.addresses.push(address);
        }
        (self.body)(&mut call)?;
        let Some(marks) = marks() else { return Ok(()) };
        let site = &call.job.operation.site;
        let describe = || format!("an operand of {} at {}", site.call, site.place());
        let mark = call.has_read_unset.then(|| marks.computed(&site.key(), describe));
        for (within, touch) in call.job.touches.iter().filter(|one| one.1.verb == Verb::Write) {
            for bytes in &touch.ranges {
                let bytes = within.host + bytes.start..within.host + bytes.end;
                marks.mark(bytes, mark.unwrap_or(Mark::SET));
            }
        }
        Ok(())
    }
}

fn submit(
    stream: Handle,
    name: &'static str,
    accesses: Vec<Access>,
    body: Box<Body>,
    wait: Wait,
) -> Result {
    report::within_call(name, || {
        let device = lock()?.stream(stream)?.device;
        let site = Site::here();
        let operands = accesses.into_iter().map(|one| Ok((one, one.find(device, &site)?)));
        let routine = Routine { operands: operands.collect::<Result<_>>()?, body };
        streams::submit(stream, Work::Library(Arc::new(routine)), wait)
    })
}

/// Puts a routine on a `cudaStream_t`, or into the graph that the stream is capturing. `name` is for reports.
///
/// The routine runs on another thread, once for each launch of such a graph. If it fails or panics, so does the
/// device. An access that the device cannot make is reported, and gives [`Error::IllegalAddress`].
pub fn enqueue(
    stream: Handle,
    name: &'static str,
    accesses: Vec<Access>,
    routine: impl Fn(&mut Call) -> Result + Send + Sync + 'static,
) -> Result {
    submit(stream, name, accesses, Box::new(routine), Wait::No)
}

/// Does the same, waits for the routine, and gives its result. This cannot be captured.
pub fn compute<T: Send + 'static>(
    stream: Handle,
    name: &'static str,
    accesses: Vec<Access>,
    routine: impl Fn(&mut Call) -> Result<T> + Send + Sync + 'static,
) -> Result<T> {
    let (sender, result) = std::sync::mpsc::channel();
    let body = move |call: &mut Call| routine(call).map(|value| drop(sender.send(value)));
    submit(stream, name, accesses, Box::new(body), Wait::Done)?;
    result.try_recv().or(Err(Error::Unknown))
}

/// The calling thread's device. It fails if there is none, or if that has failed.
pub fn current_device() -> Result<usize> {
    lock()?.usable_device()
}

/// Waits for all the work of the calling thread's device, as destroying a handle of cuBLAS does.
pub fn synchronize_device() -> Result {
    devices::synchronize(devices::current())
}

/// Prints a line on the standard error stream, unless the same one has been printed before.
pub fn say(message: &str) {
    report::say(message);
}
