//! Virtual memory: reserved addresses, physical memory, and the mappings of one to the other.
//!
//! A reservation is one [`Allocation`], so that an access may run from one mapping into the next. Physical memory
//! is a range of a file in memory. It keeps its contents when it is mapped elsewhere, or at two addresses.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use anabranch_ptx::Mark;
use parking_lot::{Mutex, RwLock};

use super::error::valid;
use super::history::Verb;
use super::job::Job;
use super::memory::{self, Allocation, Space};
use super::region::Region;
use super::work::Work;
use super::{Error, Handle, Result, lock, marks, new_handle, schedule};

/// Physical memory and mappings come in multiples of this.
pub const GRANULARITY: usize = 2 << 20;

/// The file of all physical memory, and its length. Freed ranges are holes, and are not used again.
static FILE: Mutex<Option<(File, usize)>> = Mutex::new(None);

/// Memory of a device that has no address of its own.
pub struct Physical {
    /// The handle by which the program knows it.
    pub handle: Handle,
    /// That device.
    pub device: usize,
    /// Its place in the file.
    range: Range<usize>,
    /// How often it has been mapped, and where that was first.
    mapped: AtomicUsize,
    first_place: Mutex<(Weak<Allocation>, Range<usize>)>,
}

impl Physical {
    /// Takes this many bytes of a device's memory.
    pub fn new(device: usize, bytes: usize) -> Result<Arc<Self>> {
        valid(bytes > 0 && bytes.is_multiple_of(GRANULARITY))?;
        memory::take(device, bytes)?;
        let range = extend_file(bytes).inspect_err(|_| memory::give_back(device, bytes))?;
        let (mapped, first_place) = Default::default();
        Ok(Arc::new(Self { handle: new_handle(), device, range, mapped, first_place }))
    }
}

fn extend_file(bytes: usize) -> Result<Range<usize>> {
    let mut file = FILE.lock();
    if file.is_none() {
        // SAFETY: the name is a C string, and a descriptor that the call gives is ours alone.
        *file = unsafe {
            let new = libc::memfd_create(c"anabranch".as_ptr(), libc::MFD_CLOEXEC);
            (new >= 0).then(|| (File::from_raw_fd(new), 0))
        };
    }
    let (file, length) = file.as_mut().ok_or(Error::OperatingSystem)?;
    file.set_len((*length + bytes) as u64).or(Err(Error::MemoryAllocation))?;
    *length += bytes;
    Ok(*length - bytes..*length)
}

fn descriptor() -> i32 {
    FILE.lock().as_ref().map_or(-1, |file| file.0.as_raw_fd())
}

impl Drop for Physical {
    fn drop(&mut self) {
        let hole = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        // SAFETY: the range is this object's, and is mapped nowhere.
        unsafe {
            libc::fallocate(descriptor(), hole, self.range.start as _, self.range.len() as _)
        };
        memory::give_back(self.device, self.range.len());
    }
}

/// Some addresses that have memory.
#[derive(Clone)]
pub struct Mapping {
    /// Those addresses.
    pub range: Range<usize>,
    /// That memory.
    pub memory: Arc<Physical>,
    /// A bit for each device that may read it, and for each that may write it.
    rights: [u32; 2],
}

impl Mapping {
    /// The `CUmemAccess_flags` of a device: 0 for no access, 1 to read, and 3 to write as well.
    pub fn access(&self, device: usize) -> u32 {
        (self.rights[0] >> device & 1) | (self.rights[1] >> device & 1) << 1
    }
}

/// The mappings of one reservation.
#[derive(Default)]
pub struct Mappings(RwLock<Table>);

#[derive(Default)]
struct Table {
    by_address: BTreeMap<usize, Mapping>,
    /// For each device that has asked since the last change, the longest ranges in which it has one kind of access.
    runs: HashMap<usize, Vec<(Range<usize>, u32)>>,
}

impl Table {
    /// The addresses of the mappings that make up exactly this range.
    fn covering(&self, range: &Range<usize>) -> Result<Vec<usize>> {
        let mut end = range.start;
        let within = self.by_address.range(range.clone());
        let joined =
            within.take_while(|one| *one.0 == std::mem::replace(&mut end, one.1.range.end));
        let joined: Vec<_> = joined.map(|one| *one.0).collect();
        let last = joined.last().map(|last| self.by_address[last].range.end);
        valid(last == Some(range.end)).map(|()| joined)
    }

    fn runs_of(&self, device: usize) -> Vec<(Range<usize>, u32)> {
        let all = self.by_address.values().map(|one| (one.range.clone(), one.access(device)));
        let mut runs: Vec<_> = all.filter(|run| run.1 != 0).collect();
        runs.dedup_by(|next, last| {
            let joins = (next.0.start, next.1) == (last.0.end, last.1);
            last.0.end = if joins { next.0.end } else { last.0.end };
            joins
        });
        runs
    }
}

impl Mappings {
    /// The mapping that holds an address.
    pub fn at(&self, address: usize) -> Option<Mapping> {
        let table = self.0.read();
        let (_, found) = table.by_address.range(..=address).next_back()?;
        found.range.contains(&address).then(|| found.clone())
    }

    /// The addresses around one that a device can use in the same way, and whether it may write them.
    pub(super) fn run(&self, device: usize, address: usize) -> Option<(Range<usize>, bool)> {
        loop {
            if let Some(runs) = self.0.read().runs.get(&device) {
                let (range, access) = runs.get(runs.partition_point(|run| run.0.end <= address))?;
                return range.contains(&address).then(|| (range.clone(), *access == 3));
            }
            let mut table = self.0.write();
            let runs = table.runs_of(device);
            table.runs.insert(device, runs);
        }
    }
}

/// The reservation that holds all of some addresses, and those addresses.
fn reservation(address: usize, bytes: usize) -> Result<(Arc<Allocation>, Range<usize>)> {
    let found = memory::find(address).filter(|one| bytes > 0 && one.holds(address, bytes));
    found.map(|found| (found, address..address + bytes)).ok_or(Error::InvalidValue)
}

fn table(reservation: &Allocation) -> Result<&RwLock<Table>> {
    reservation.mappings().map(|mappings| &mappings.0).ok_or(Error::InvalidValue)
}

fn in_host(reservation: &Allocation, range: &Range<usize>) -> Range<usize> {
    let start = range.start - reservation.address + reservation.host;
    start..start + range.len()
}

/// Puts a part of the file at some addresses of the host's, or else pages of zeros.
fn place(pages: &Range<usize>, offset: Option<usize>) -> Result {
    let (kind, file) = match offset {
        Some(_) => (libc::MAP_SHARED, descriptor()),
        None => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1),
    };
    let (flags, rights) =
        (kind | libc::MAP_FIXED | libc::MAP_NORESERVE, libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: the pages belong to a reservation, are only reached through raw pointers, and stay usable.
    let start = unsafe {
        libc::mmap(pages.start as _, pages.len(), rights, flags, file, offset.unwrap_or(0) as _)
    };
    if start == libc::MAP_FAILED { Err(Error::MemoryAllocation) } else { Ok(()) }
}

/// Gives some reserved addresses the start of a physical memory. As yet no device may use them.
pub fn map(address: usize, bytes: usize, memory: Arc<Physical>) -> Result {
    let (within, range) = reservation(address, bytes)?;
    let mut table = table(&within)?.write();
    let last = table.by_address.range(..range.end).next_back();
    valid(last.is_none_or(|last| last.1.range.end <= address))?;
    valid(address.is_multiple_of(GRANULARITY) && bytes.is_multiple_of(GRANULARITY))?;
    valid(bytes <= memory.range.len())?;
    let pages = in_host(&within, &range);
    place(&pages, Some(memory.range.start))?;
    // Marks go by addresses, so memory counts as set once it has had two.
    let mut first = memory.first_place.lock();
    if memory.mapped.fetch_add(1, Relaxed) == 0 {
        *first = (Arc::downgrade(&within), range.clone());
        marks().inspect(|marks| marks.mark(pages, Mark::UNSET));
    } else if let Some((other, marks)) = first.0.upgrade().zip(marks()) {
        marks.forget(in_host(&other, &first.1));
    }
    drop(first);
    table.by_address.insert(address, Mapping { range, memory, rights: [0; 2] });
    Ok(())
}

/// Sets the `CUmemAccess_flags` of a device for some whole mappings.
pub fn set_access(address: usize, bytes: usize, device: usize, flags: u32) -> Result {
    let (within, range) = reservation(address, bytes)?;
    let mut table = table(&within)?.write();
    for start in table.covering(&range)? {
        table.by_address.entry(start).and_modify(|mapping| {
            for (bit, rights) in mapping.rights.iter_mut().enumerate() {
                *rights = *rights & !(1 << device) | (flags >> bit & 1) << device;
            }
        });
    }
    table.runs.remove(&device);
    Ok(())
}

/// The end of some mappings. Nothing waits for their users, so it is checked against them.
pub struct Unmapping {
    within: Arc<Allocation>,
    range: Range<usize>,
}

impl Unmapping {
    pub(super) fn run(&self, job: &mut Job) -> Result {
        job.touch(&self.within, Region::new(self.range.start, self.range.len()), Verb::Free);
        let pages = in_host(&self.within, &self.range);
        let mut table = table(&self.within)?.write();
        place(&pages, None)?;
        marks().inspect(|marks| marks.forget(pages));
        for start in table.covering(&self.range).unwrap_or_default() {
            table.by_address.remove(&start);
        }
        table.runs.clear();
        Ok(())
    }
}

/// Ends some whole mappings.
pub fn unmap(address: usize, bytes: usize) -> Result {
    let (within, range) = reservation(address, bytes)?;
    table(&within)?.read().covering(&range)?;
    let device = within.device_at(address);
    schedule::run_alone(lock()?, device, Work::Unmap(Arc::new(Unmapping { within, range })))
}

/// Reserves addresses that start at a multiple of `alignment`, which is a power of two.
pub fn reserve(bytes: usize, alignment: usize) -> Result<usize> {
    let space = Space::Reserved(Arc::default());
    memory::reserve(space, bytes, alignment.max(GRANULARITY)).map(|new| new.address)
}

/// Frees a whole reservation that has no mapping.
pub fn unreserve(address: usize, bytes: usize) -> Result {
    let (within, _) = reservation(address, bytes)?;
    valid(within.bytes == bytes && table(&within)?.read().by_address.is_empty())?;
    memory::remove(&within);
    Ok(())
}
