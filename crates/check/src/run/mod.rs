//! Runs a program on its devices, through the public interface alone.
//!
//! The model has accepted every step, so each slot that one uses is filled, and no thread ever waits
//! for the lock of an array, an event or a graph.

mod arrays;
mod concurrent;
mod copies;
mod memory;
mod waits;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::{Arc, Mutex, OnceLock, RwLock};
use std::time::{Duration, Instant};

use anabranch::{CaptureOptions, Error, Graph, GraphPool, Grid, Pending, Result, Stream};

use self::arrays::{Arrays, Storage};
use self::waits::FlaggedEvent;
use crate::ballast::Ballast;
use crate::program::{
    DEVICES, GRAPHS, MAIN, MOST_GROWN, Program, SLOTS, Step, device_of, slots_of,
};
use crate::rig::Rig;

pub type Results = BTreeMap<usize, Vec<u32>>;

/// A stream or an auxiliary stream's guard.
type Handle = Arc<dyn Deref<Target = Stream> + Send + Sync>;

thread_local! {
    /// The stream of the capture that this thread is making.
    static CAPTURING: RefCell<Option<Stream>> = const { RefCell::new(None) };
}

/// `rigs` has each device that the program uses.
pub fn run(rigs: [Option<&Rig>; DEVICES], program: &Program) -> Result<Results> {
    let devices = || rigs.iter().flatten().map(|rig| &rig.device);
    let live = || -> usize {
        devices().map(|device| device.memory().live + device.pinned_memory().live).sum()
    };
    let before = live();
    let machine = Machine::new(rigs, program)?;
    let missed_wait = machine.missed_wait.clone();
    let results = machine.run(&program.steps)?;
    devices().try_for_each(|device| device.synchronize())?;
    if let Some(problem) = missed_wait.get() {
        return Err(Error::other(problem.clone()));
    }
    // The flag by which a GPU waited for the CPU is freed on another thread, a moment later.
    let deadline = Instant::now() + Duration::from_secs(5);
    while live() != before {
        if Instant::now() > deadline {
            let after = live();
            return Err(Error::other(format!("{after} bytes stay live, but {before} were before")));
        }
        std::thread::yield_now();
    }
    Ok(results)
}

struct Machine<'a> {
    sites: Vec<Option<Site<'a>>>,
    streams: Mutex<BTreeMap<usize, Handle>>,
    auto_graphs: bool,
    arrays: Arrays,
    events: [RwLock<Option<FlaggedEvent>>; SLOTS],
    graphs: [RwLock<Option<Graph>>; GRAPHS],
    graph_pool: GraphPool,
    pending: Mutex<Vec<(usize, Pending<Vec<u32>>)>>,
    results: Mutex<Results>,
    /// Describes the first explicit wait that did not hold its stream back.
    missed_wait: Arc<OnceLock<String>>,
}

/// A device, with the ballast that keeps its pools full during one program.
///
/// A thread that lifts several ballasts takes a device pool's first, then pinned pools' in the
/// order of their devices.
struct Site<'a> {
    rig: &'a Rig,
    device_ballast: Ballast<'a>,
    pinned_ballast: Ballast<'a>,
}

impl<'a> Site<'a> {
    fn new(rig: &'a Rig, room: Option<usize>) -> Result<Self> {
        let ballast = |pinned| Ballast::new(&rig.device, pinned, room);
        Ok(Self { rig, device_ballast: ballast(false)?, pinned_ballast: ballast(true)? })
    }
}

impl<'a> Machine<'a> {
    fn new(rigs: [Option<&'a Rig>; DEVICES], program: &Program) -> Result<Self> {
        let (room, auto_graphs) =
            (program.setup.tight.then_some(program.room), program.auto_graphs);
        let mut streams = BTreeMap::new();
        for (device, rig) in rigs.iter().enumerate() {
            let Some(rig) = rig else { continue };
            let group = rig.device.streams();
            let mut standard = match device {
                MAIN => vec![group.compute(), group.upload(), group.download()],
                _ => vec![group.compute()],
            }
            .into_iter()
            .chain([group.device_to_device(0)]);
            for slot in slots_of(device) {
                let stream = standard.next().map_or_else(|| rig.device.new_stream(), Ok)?;
                stream.set_auto_graphs(auto_graphs);
                streams.insert(slot, handle(stream));
            }
        }
        let sites = rigs.iter().map(|rig| rig.map(|rig| Site::new(rig, room)).transpose());
        Ok(Self {
            sites: sites.collect::<Result<_>>()?,
            streams: Mutex::new(streams),
            auto_graphs,
            arrays: Arrays::default(),
            events: Default::default(),
            graphs: Default::default(),
            graph_pool: rigs[MAIN].unwrap().device.graph_pool(),
            pending: Mutex::default(),
            results: Mutex::default(),
            missed_wait: Arc::default(),
        })
    }

    fn run(self, steps: &[Step]) -> Result<Results> {
        self.steps(steps)?;
        // Dropped while their work may still run.
        drop((self.arrays, self.events, self.graphs, self.streams));
        let mut results = self.results.into_inner().unwrap();
        for (result, pending) in self.pending.into_inner().unwrap().into_iter().rev() {
            results.insert(result, pending.wait()?);
        }
        Ok(results)
    }

    fn steps(&self, steps: &[Step]) -> Result<()> {
        steps.iter().try_for_each(|step| self.step(step))
    }

    fn step(&self, step: &Step) -> Result<()> {
        match *step {
            Step::New { streams: [stream, filler], array, len, pinned, base } => {
                let (site, stream) = (self.site_of(array), self.stream(stream));
                let mut slot = self.arrays.slot(array).write().unwrap();
                *slot = None;
                let new = slot.insert(match pinned {
                    true => Storage::Pinned(
                        site.pinned_ballast.making_room(|| site.rig.device.pinned(len))?,
                    ),
                    false => {
                        Storage::Device(site.device_ballast.making_room(|| stream.alloc(len))?)
                    }
                });
                base.map_or(Ok(()), |base| {
                    self.stream(filler).sequence(&mut new.view_mut(), base)
                })?;
            }
            Step::Growable { stream, array } => {
                let new = self.stream(stream).alloc_growable(1, MOST_GROWN)?;
                *self.arrays.slot(array).write().unwrap() = Some(Storage::Device(new));
            }
            Step::Grow { stream, by, base } => self.grow(stream, by, base)?,
            Step::Drop { array } => *self.arrays.slot(array).write().unwrap() = None,
            Step::Sequence { stream, to, base } => {
                self.arrays.write(to, [], |to, []| self.stream(stream).sequence(to, base))?;
            }
            Step::Add { stream, to, value } => {
                self.arrays.write(to, [], |to, []| self.stream(stream).add_scalar(to, value))?;
            }
            Step::Copy { stream, from, to } => {
                self.arrays.write(to, [from], |to, [from]| self.stream(stream).copy(&from, to))?;
            }
            Step::Relay { streams, from, to, spare } => self.relay(streams, from, to, spare)?,
            Step::Transfer { stream, new_stream, from, to } => {
                self.transfer(&self.issuer(stream, new_stream)?, from, to)?;
            }
            Step::Duplicate { stream, new_stream, from, array } => {
                self.duplicate(&self.issuer(stream, new_stream)?, from, array)?;
            }
            Step::Mix { stream, from, to, micros } => {
                self.arrays.write(to, from, |to, [a, b]| {
                    let (mix, stream, len) =
                        (&self.site_of(stream).rig.mix, self.stream(stream), to.len());
                    // SAFETY: the kernel touches `len` elements of each view, and all are that long.
                    unsafe {
                        stream.launch(mix, Grid::for_len(len), (&a, &b, to, len as u32, micros))
                    }
                })?
            }
            Step::MixBlocks { stream, pool, block_len, blocks, micros } => {
                self.mix_blocks(stream, pool, block_len, blocks, micros)?;
            }
            Step::Share { streams, array, middle, values } => {
                self.share(streams, array, middle, values)?;
            }
            Step::Reverse { stream, to } => self.arrays.write(to, [], |to, []| {
                self.stream(stream).host_function("reverse", to, |values| values.reverse())
            })?,
            Step::Upload { stream, to, base } => self.arrays.write(to, [], |to, []| {
                let (values, site) = (sequence(base, to.len()), self.site_of(stream));
                site.pinned_ballast.making_room(|| self.stream(stream).upload(&values, to))
            })?,
            Step::Download { result, stream, from, blocking } => {
                self.arrays.read(from, |from| {
                    let (ballast, stream) =
                        (&self.site_of(stream).pinned_ballast, self.stream(stream));
                    if blocking {
                        let mut values = vec![0; from.len()];
                        ballast.making_room(|| stream.download(&from, &mut values))?;
                        self.results.lock().unwrap().insert(result, values);
                    } else {
                        let pending = ballast.making_room(|| stream.to_vec(&from))?;
                        self.pending.lock().unwrap().push((result, pending));
                    }
                    Ok(())
                })?
            }
            Step::HostRead { result, from } => {
                let Some(Storage::Pinned(array)) = &*self.arrays.slot(from.array).read().unwrap()
                else {
                    unreachable!()
                };
                let values = array.read()?[from.range()].to_vec();
                self.results.lock().unwrap().insert(result, values);
            }
            Step::HostWrite { to, base } => {
                let Some(Storage::Pinned(array)) =
                    &mut *self.arrays.slot(to.array).write().unwrap()
                else {
                    unreachable!()
                };
                array.write()?[to.range()].copy_from_slice(&sequence(base, to.len));
            }
            Step::Stall { stream, micros } => {
                let idle = &self.site_of(stream).rig.idle;
                // SAFETY: the kernel touches no memory.
                unsafe { self.stream(stream).launch(idle, Grid::linear(1, 1), (micros,))? };
            }
            Step::WaitFor { stream, other } => self.wait_for(stream, other)?,
            Step::RecordEvent { stream } => self.record_event(stream)?,
            Step::WaitEvent { stream, event } => self.wait_event(stream, event)?,
            Step::Synchronize { stream } => self.stream(stream).synchronize()?,
            Step::Fork { stream, primary } => {
                self.replace(stream, Arc::new(self.in_slot(primary).aux()?))
            }
            Step::Renew { stream } => {
                self.replace(stream, handle(self.site_of(stream).rig.device.new_stream()?))
            }
            Step::Trim { device } => _ = self.site(device).rig.device.trim()?,
            Step::Capture { graph, shared_pool, in_order, ref body } => {
                let options = CaptureOptions::new().in_order(in_order);
                let options = if shared_pool { options.pool(&self.graph_pool) } else { options };
                let Site { rig, device_ballast, .. } = self.site(MAIN);
                // A capture drops arrays, so it cannot be tried twice.
                let captured = device_ballast
                    .lifted(|| rig.device.capture_with(options, |s| self.record(s, body)))?;
                *self.graphs[graph].write().unwrap() = Some(captured);
            }
            Step::Replay { stream, graph, rival: None } => {
                self.stream(stream).replay(self.graphs[graph].read().unwrap().as_ref().unwrap())?;
            }
            Step::Replay { stream, graph, rival: Some(rival) } => {
                self.threads(
                    &[stream, rival]
                        .map(|stream| vec![Step::Replay { stream, graph, rival: None }]),
                )?;
            }
            Step::DropGraph { graph } => *self.graphs[graph].write().unwrap() = None,
            Step::Threads(ref bodies) => self.threads(bodies)?,
            Step::Pool { device, ref jobs } => self.in_pool(device, jobs)?,
        }
        Ok(())
    }

    fn site(&self, device: usize) -> &Site<'a> {
        self.sites[device].as_ref().unwrap()
    }

    fn site_of(&self, slot: usize) -> &Site<'a> {
        self.site(device_of(slot))
    }

    /// Runs `work`, which may need pinned memory of either slot's device if their devices differ.
    fn between<R>(&self, [a, b]: [usize; 2], mut work: impl FnMut() -> Result<R>) -> Result<R> {
        if device_of(a) == device_of(b) {
            return work();
        }
        let [first, second] = [a.min(b), a.max(b)].map(|slot| &self.site_of(slot).pinned_ballast);
        first.making_room(|| second.making_room(&mut work))
    }

    /// Issues `steps` to a capture's stream. Other threads may be using the streams in the slots.
    fn record(&self, stream: &Stream, steps: &[Step]) -> Result<()> {
        CAPTURING.set(Some(stream.clone()));
        let outcome = self.steps(steps);
        CAPTURING.set(None);
        outcome
    }

    /// The stream in `slot`, or that of this thread's capture.
    fn stream(&self, slot: usize) -> Stream {
        CAPTURING.with_borrow(Clone::clone).unwrap_or_else(|| self.in_slot(slot))
    }

    fn in_slot(&self, slot: usize) -> Stream {
        Stream::clone(&self.streams.lock().unwrap()[&slot])
    }

    /// The stream in `slot`, or a new one of the same device, which in a capture is a fork.
    fn issuer(&self, slot: usize, new_stream: bool) -> Result<Stream> {
        if !new_stream {
            return Ok(self.stream(slot));
        }
        let new = self.site_of(slot).rig.device.new_stream()?;
        CAPTURING.with_borrow(|capturing| capturing.iter().try_for_each(|s| new.wait_for(s)))?;
        Ok(new)
    }

    fn replace(&self, slot: usize, new: Handle) {
        new.set_auto_graphs(self.auto_graphs);
        let old = self.streams.lock().unwrap().insert(slot, new);
        // An auxiliary stream joins here, where other threads can go on.
        drop(old);
    }
}

fn handle(stream: Stream) -> Handle {
    Arc::new(Box::new(stream))
}

fn sequence(base: u32, len: usize) -> Vec<u32> {
    (0..len as u32).map(|index| base.wrapping_add(index)).collect()
}
