//! Launches of kernels: what a GPU would refuse, and their run on the PTX machine.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anabranch_emulator_settings::Check;
use anabranch_ptx::{Fault, FaultKind, Heap, Touched};
use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::devices::*;
use super::error::{require, valid};
use super::guards::InUse;
use super::history::{Touch, Verb};
use super::job::Job;
use super::memory::{self, Allocation};
use super::modules::Function;
use super::{Error, Result, checks, lock, marks, schedule};
use crate::report;

/// The size of a launch.
#[derive(Clone, Copy)]
pub struct Shape {
    /// Along x, y and z.
    pub blocks: [u32; 3],
    /// In each block.
    pub threads: [u32; 3],
    /// The dynamic shared memory of each block.
    pub shared_bytes: usize,
    /// Whether the grid can synchronise.
    pub is_cooperative: bool,
}

/// A kernel with its arguments.
pub struct Launch {
    /// The kernel.
    pub function: Arc<Function>,
    /// The handle by which the program named the kernel, which it can ask a graph's node for.
    pub handle: usize,
    /// The size.
    pub shape: Shape,
    arguments: Vec<Vec<u8>>,
    /// The address of each argument, for the same purpose as the handle.
    pub pointers: Vec<usize>,
    heap: Option<Arc<Heap>>,
}

/// How many blocks of a kernel fit on one multiprocessor.
pub fn occupancy(function: &Function, threads: usize, shared_bytes: usize) -> usize {
    if threads > function.kernel.most_threads()
        || shared_bytes > function.most_dynamic_shared.load(Relaxed)
    {
        return 0;
    }
    let shared = shared_bytes + function.kernel.static_shared_bytes() + RESERVED_SHARED;
    let by_threads = PROCESSOR_THREADS / threads.max(1).next_multiple_of(32);
    PROCESSOR_BLOCKS.min(by_threads).min(PROCESSOR_SHARED / shared.next_multiple_of(128))
}

/// What kernels have printed since the host last waited.
static OUTPUT: Mutex<String> = Mutex::new(String::new());
/// Output is written early once there is this much.
const OUTPUT_BYTES: usize = 1 << 20;

/// Writes that text to C's `stdout`, where it takes its place among the host's own.
pub(super) fn flush_output() {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    let mut text = OUTPUT.lock();
    if !text.is_empty() {
        // SAFETY: the bytes are the string's, and C's streams may be used from any thread.
        unsafe {
            libc::fwrite(text.as_ptr().cast(), 1, text.len(), stdout);
            libc::fflush(stdout);
        }
        text.clear();
    }
}

fn print(text: &str) {
    let mut output = OUTPUT.lock();
    output.push_str(text);
    if output.len() > OUTPUT_BYTES {
        drop(output);
        flush_output();
    }
}

thread_local! {
    /// A worker's own threads, for kernels that may spin. In the shared pool they could starve what they wait for.
    static OWN_POOL: OnceCell<Option<ThreadPool>> = const { OnceCell::new() };
}

impl Launch {
    /// Checks a launch as a GPU does. There is an argument of the right size for each parameter.
    pub fn new(
        function: Arc<Function>,
        handle: usize,
        shape: Shape,
        arguments: Vec<Vec<u8>>,
    ) -> Result<Self> {
        let count = |sizes: [u32; 3], most: [u32; 3]| {
            let fits = sizes.iter().zip(most).all(|(size, most)| (1..=most).contains(size));
            require(fits, Error::InvalidConfiguration)?;
            Ok(sizes.iter().map(|&size| size as usize).product::<usize>())
        };
        let threads = count(shape.threads, MOST_THREADS)?;
        let blocks = count(shape.blocks, MOST_BLOCKS)?;
        require(threads <= MOST_THREADS[0] as usize, Error::InvalidConfiguration)?;
        valid(shape.shared_bytes <= function.most_dynamic_shared.load(Relaxed))?;
        let sizes = shape.threads.map(|size| size as usize);
        valid(function.kernel.check_block(sizes, shape.shared_bytes).is_ok())?;
        let resident = PROCESSORS * occupancy(&function, threads, shape.shared_bytes);
        require(!shape.is_cooperative || blocks <= resident, Error::CooperativeLaunchTooLarge)?;
        let heap = if function.uses_heap { Some(lock()?.heap(function.device)) } else { None };
        let pointers = arguments.iter().map(|bytes| bytes.as_ptr().expose_provenance()).collect();
        Ok(Self { function, handle, shape, arguments, pointers, heap })
    }

    /// The same launch, cooperative or not.
    pub fn with_cooperation(&self, is_cooperative: bool) -> Result<Self> {
        let shape = Shape { is_cooperative, ..self.shape };
        Self::new(self.function.clone(), self.handle, shape, self.arguments.clone())
    }

    /// Managed memory is often reached through tables, but pinned memory nearly always through an argument.
    pub(super) fn may_share_with_host(&self) -> bool {
        let words = self.arguments.iter().flat_map(|bytes| bytes.as_chunks().0);
        let mut found = words.filter_map(|&word| memory::find(usize::from_ne_bytes(word)));
        memory::has_managed() || found.any(|one| one.is_host_visible())
    }

    pub(super) fn run(&self, job: &mut Job) -> Result {
        let Self { function, shape, .. } = self;
        // The allocations that the kernel has asked for, by their addresses in the host's memory.
        let (used, in_use) = (Mutex::new(BTreeMap::new()), Mutex::new(Vec::new()));
        let find = |address: usize| {
            let found = memory::nearest(address)?;
            let (part, is_written) = found.part_for(function.device, address)?;
            used.lock().entry(found.host).or_insert_with(|| {
                if found.is_host_visible() {
                    in_use.lock().push(InUse::new(found.clone()));
                    if function.may_signal {
                        schedule::publish(&job.clock);
                    }
                }
                found.clone()
            });
            let (address, host) = (part.start, part.start - found.address + found.host);
            Some(anabranch_ptx::Allocation { address, host, bytes: part.len(), is_written })
        };
        let report = |fault: Fault| report::kernel_fault(&job.operation, &fault);
        let arguments: Vec<_> = self.arguments.iter().map(Vec::as_slice).collect();
        let launch = anabranch_ptx::Launch {
            blocks: shape.blocks,
            threads: shape.threads,
            shared_bytes: shape.shared_bytes,
            is_cooperative: shape.is_cooperative,
            arguments: &arguments,
            allocations: Some(&find),
            heap: self.heap.as_deref(),
            finds_races: checks(Check::Races),
            marks: marks(),
            takes_footprint: [Check::Order, Check::Host, Check::Memory, Check::Unset]
                .into_iter()
                .any(checks),
            report: Some(&report),
            print: Some(&print),
            ..Default::default()
        };
        // SAFETY: `used` keeps each allocation that the machine is given mapped, and `in_use` keeps it free of
        // guards. Other threads touch the same bytes meanwhile only where the program lets them, as on a GPU.
        let run = || unsafe { function.kernel.run(&launch) };
        let outcome = OWN_POOL.with(|own| {
            let may_starve = function.may_poll && shape.blocks != [1; 3];
            let own = may_starve.then(|| own.get_or_init(|| ThreadPoolBuilder::new().build().ok()));
            own.and_then(Option::as_ref).map_or_else(run, |pool| pool.install(run))
        });
        job.in_use.append(&mut in_use.lock());
        let outcome = outcome.map_err(|fault| {
            report::kernel_fault(&job.operation, &fault);
            match fault.kind {
                FaultKind::OutOfBounds | FaultKind::ReadOnly => Error::IllegalAddress,
                FaultKind::Misaligned => Error::MisalignedAddress,
                FaultKind::Assertion if fault.message.contains("assert") => Error::Assert,
                _ => Error::LaunchFailure,
            }
        })?;
        let used = used.into_inner();
        outcome.footprint.into_iter().for_each(|touched| self.note(job, &used, touched));
        Ok(())
    }

    /// Divides the footprint of one place in the code among the allocations. The device's heap is left out.
    fn note(&self, job: &mut Job, used: &BTreeMap<usize, Arc<Allocation>>, touched: Touched) {
        let Touched { place, is_written, is_atomic, ranges } = touched;
        let verb = if is_written { Verb::Write } else { Verb::Read };
        let mut rest = &ranges[..];
        while let Some(first) = rest.first() {
            let given = used.range(..=first.start).next_back().map(|entry| entry.1.clone());
            // The machine finds a module's variables without asking.
            let found = given.filter(|one| one.host_range().contains(&first.start));
            let Some(within) = found.or_else(|| memory::find(first.start)) else {
                rest = &rest[1..];
                continue;
            };
            let (start, end) = (within.host, within.host + within.bytes);
            let own;
            (own, rest) = rest.split_at(rest.partition_point(|range| range.start < end).max(1));
            let ranges =
                own.iter().map(|one| one.start - start..one.end.min(end) - start).collect();
            if is_atomic && within.is_host_visible() {
                job.follows_host = true;
                self.function.has_polled_host.fetch_or(!is_written, Relaxed);
            }
            let (operation, place) = (job.operation.clone(), Some(place.clone()));
            job.touches.push((within, Touch { operation, verb, is_atomic, place, ranges }));
        }
    }
}
