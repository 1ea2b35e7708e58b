//! Runs a program on a device, through the public interface alone.
//!
//! The model has accepted every step, so each slot that one uses is filled, and no thread ever waits
//! for an array's or a graph's lock.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::{Arc, Barrier, Mutex, RwLock};

use anabranch::{
    Array, CaptureOptions, Error, Graph, GraphPool, Grid, Pending, PinnedArray, Result, Stream,
    View, ViewMut,
};

use crate::ballast::{Ballast, is_out_of_memory};
use crate::model::SMALL_RELAY;
use crate::program::{ARRAYS, GRAPHS, Program, STREAMS, Span, Step};
use crate::rig::Rig;

pub type Results = BTreeMap<usize, Vec<u32>>;

/// A stream or an auxiliary stream's guard.
type Handle = Arc<dyn Deref<Target = Stream> + Send + Sync>;

pub fn run(rig: &Rig, program: &Program) -> Result<Results> {
    let device = &rig.device;
    let live = || device.memory().live + device.pinned_memory().live;
    let before = live();
    let results =
        Machine::new(rig, program.setup.tight.then_some(program.room))?.run(&program.steps)?;
    device.synchronize()?;
    match live() {
        after if after == before => Ok(results),
        after => Err(Error::other(format!(
            "{after} bytes are live afterwards, but {before} were before"
        ))),
    }
}

struct Machine<'a> {
    rig: &'a Rig,
    streams: Mutex<Vec<Handle>>,
    arrays: [RwLock<Option<Storage>>; ARRAYS],
    graphs: [RwLock<Option<Graph>>; GRAPHS],
    graph_pool: GraphPool,
    device_ballast: Ballast<'a>,
    pinned_ballast: Ballast<'a>,
    pending: Mutex<Vec<(usize, Pending<Vec<u32>>)>>,
    results: Mutex<Results>,
}

enum Storage {
    Device(Array<u32>),
    Pinned(PinnedArray<u32>),
}

impl Storage {
    fn view(&self) -> View<'_, u32> {
        match self {
            Self::Device(array) => array.view(),
            Self::Pinned(array) => array.view(),
        }
    }

    fn view_mut(&mut self) -> ViewMut<'_, u32> {
        match self {
            Self::Device(array) => array.view_mut(),
            Self::Pinned(array) => array.view_mut(),
        }
    }
}

impl<'a> Machine<'a> {
    fn new(rig: &'a Rig, room: Option<usize>) -> Result<Self> {
        let group = rig.device.streams();
        let mut streams =
            vec![group.compute(), group.upload(), group.download(), group.device_to_device(0)];
        while streams.len() < STREAMS {
            streams.push(rig.device.new_stream()?);
        }
        Ok(Self {
            rig,
            streams: Mutex::new(streams.into_iter().map(handle).collect()),
            arrays: Default::default(),
            graphs: Default::default(),
            graph_pool: rig.device.graph_pool(),
            device_ballast: Ballast::new(&rig.device, false, room)?,
            pinned_ballast: Ballast::new(&rig.device, true, room)?,
            pending: Mutex::default(),
            results: Mutex::default(),
        })
    }

    fn run(self, steps: &[Step]) -> Result<Results> {
        self.steps(steps)?;
        // Dropped while their work may still run.
        drop((self.arrays, self.graphs, self.streams));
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
        let device = &self.rig.device;
        match *step {
            Step::New { streams: [stream, filler], array, len, pinned, base } => {
                let (stream, mut slot) = (self.stream(stream), self.arrays[array].write().unwrap());
                *slot = None;
                let new = slot.insert(match pinned {
                    true => {
                        Storage::Pinned(self.pinned_ballast.making_room(|| device.pinned(len))?)
                    }
                    false => {
                        Storage::Device(self.device_ballast.making_room(|| stream.alloc(len))?)
                    }
                });
                base.map_or(Ok(()), |base| {
                    self.stream(filler).sequence(&mut new.view_mut(), base)
                })?;
            }
            Step::Drop { array } => *self.arrays[array].write().unwrap() = None,
            Step::Sequence { stream, to, base } => {
                self.write(to, [], |to, []| self.stream(stream).sequence(to, base))?;
            }
            Step::Add { stream, to, value } => {
                self.write(to, [], |to, []| self.stream(stream).add_scalar(to, value))?;
            }
            Step::Copy { stream, from, to } => {
                self.write(to, [from], |to, [from]| self.stream(stream).copy(&from, to))?;
            }
            Step::Relay { streams, from, to, spare } => {
                self.write(to, [from], |to, [from]| self.relay(streams, from, to, spare))?;
            }
            Step::Mix { stream, from, to, micros } => self.write(to, from, |to, [a, b]| {
                let (stream, len) = (self.stream(stream), to.len());
                // SAFETY: the kernel touches `len` elements of each view, and all are that long.
                unsafe {
                    stream.launch(
                        &self.rig.mix,
                        Grid::for_len(len),
                        (&a, &b, to, len as u32, micros),
                    )
                }
            })?,
            Step::Reverse { stream, to } => self.write(to, [], |to, []| {
                self.stream(stream).host_function("reverse", to, |values| values.reverse())
            })?,
            Step::Upload { stream, to, base } => self.write(to, [], |to, []| {
                let values = sequence(base, to.len());
                self.pinned_ballast.making_room(|| self.stream(stream).upload(&values, to))
            })?,
            Step::Download { result, stream, from, blocking } => {
                let (stream, slot) = (self.stream(stream), self.arrays[from.array].read().unwrap());
                let from = slot.as_ref().unwrap().view().slice(from.range())?;
                if blocking {
                    let mut values = vec![0; from.len()];
                    self.pinned_ballast.making_room(|| stream.download(&from, &mut values))?;
                    self.results.lock().unwrap().insert(result, values);
                } else {
                    let pending = self.pinned_ballast.making_room(|| stream.to_vec(&from))?;
                    self.pending.lock().unwrap().push((result, pending));
                }
            }
            Step::HostRead { result, from } => {
                let Some(Storage::Pinned(array)) = &*self.arrays[from.array].read().unwrap() else {
                    unreachable!()
                };
                let values = array.read()?[from.range()].to_vec();
                self.results.lock().unwrap().insert(result, values);
            }
            Step::HostWrite { to, base } => {
                let Some(Storage::Pinned(array)) = &mut *self.arrays[to.array].write().unwrap()
                else {
                    unreachable!()
                };
                array.write()?[to.range()].copy_from_slice(&sequence(base, to.len));
            }
            // SAFETY: the kernel touches no memory.
            Step::Stall { stream, micros } => unsafe {
                self.stream(stream).launch(&self.rig.idle, Grid::linear(1, 1), (micros,))?;
            },
            Step::WaitFor { stream, other } => self.stream(stream).wait_for(&self.stream(other))?,
            Step::Synchronize { stream } => self.stream(stream).synchronize()?,
            Step::Fork { stream, primary } => {
                self.replace(stream, Arc::new(self.stream(primary).aux()?))
            }
            Step::Renew { stream } => self.replace(stream, handle(device.new_stream()?)),
            Step::Trim => _ = device.trim()?,
            Step::Capture { graph, shared_pool, in_order, ref body } => {
                let options = CaptureOptions::new().in_order(in_order);
                let options = if shared_pool { options.pool(&self.graph_pool) } else { options };
                // A capture drops arrays, so it cannot be tried twice.
                let captured = self
                    .device_ballast
                    .lifted(|| device.capture_with(options, |_| self.steps(body)))?;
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
        }
        Ok(())
    }

    fn stream(&self, slot: usize) -> Stream {
        Stream::clone(&self.streams.lock().unwrap()[slot])
    }

    fn replace(&self, slot: usize, new: Handle) {
        let old = std::mem::replace(&mut self.streams.lock().unwrap()[slot], new);
        // An auxiliary stream joins here, where other threads can go on.
        drop(old);
    }

    /// Lends views for an operation. Inputs may lie in the target's array, on either side of it.
    fn write<const N: usize>(
        &self,
        to: Span,
        from: [Span; N],
        operation: impl FnOnce(&mut ViewMut<u32>, [View<u32>; N]) -> Result<()>,
    ) -> Result<()> {
        let others = from
            .map(|from| (from.array != to.array).then(|| self.arrays[from.array].read().unwrap()));
        let mut slot = self.arrays[to.array].write().unwrap();
        let (before, rest) = slot.as_mut().unwrap().view_mut().split_at(to.start)?;
        let (mut target, after) = rest.split_at(to.len)?;
        let view = |index: usize| match (&others[index], from[index]) {
            (Some(slot), from) => slot.as_ref().unwrap().view().slice(from.range()),
            (None, from) if from.range().end <= to.start => before.slice(from.range()),
            (None, from) => {
                after.slice(Span { start: from.start - to.range().end, ..from }.range())
            }
        };
        let views: Vec<_> = (0..N).map(view).collect::<Result<_>>()?;
        operation(&mut target, views.try_into().unwrap())
    }

    fn relay(
        &self,
        streams: [usize; 2],
        from: View<u32>,
        to: &mut ViewMut<u32>,
        spare: usize,
    ) -> Result<()> {
        let [first, second] = streams.map(|stream| self.stream(stream));
        let mut between = match self.device_ballast.making_room(|| first.alloc(spare + from.len()))
        {
            // Other threads' large arrays may have filled the pool.
            Err(error) if spare > SMALL_RELAY && is_out_of_memory(&error) => {
                return second.copy(&from, to);
            }
            other => other?,
        };
        first.copy(&from, &mut between.slice_mut(spare..)?)?;
        second.copy(&between.slice(spare..)?, to)
    }

    fn threads(&self, bodies: &[Vec<Step>]) -> Result<()> {
        let start = Barrier::new(bodies.len());
        let run = |body: &[Step]| {
            start.wait();
            self.steps(body)
        };
        std::thread::scope(|scope| {
            let others: Vec<_> = bodies[1..].iter().map(|body| scope.spawn(|| run(body))).collect();
            others
                .into_iter()
                .fold(run(&bodies[0]), |result, thread| result.and(thread.join().unwrap()))
        })
    }
}

fn handle(stream: Stream) -> Handle {
    Arc::new(Box::new(stream))
}

fn sequence(base: u32, len: usize) -> Vec<u32> {
    (0..len as u32).map(|index| base.wrapping_add(index)).collect()
}
