//! Hands the timelines of dropped streams to new streams.
//!
//! A timeline's numbering goes on when it is reused, so old stamps stay valid.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ffi::c_void;
use std::sync::Arc;

use super::{Kind, Timeline, Timelines};
use crate::backend::Queue;
use crate::base::error::Outcome;
use crate::order::Stamps;

/// With this many spare timelines still busy, a new stream queues behind the oldest. A GPU has no more
/// hardware queues than this, and a host that runs ahead would otherwise make timelines without end.
const MOST_SPARES: usize = 32;

#[derive(Default)]
pub(super) struct Registry {
    /// Every timeline that is not parked, and so may have work.
    awake: BTreeSet<u32>,
    /// The ordinary timelines that no stream has, and then the urgent ones.
    unused: [Unused; 2],
    /// The timeline of each stream handle that has been borrowed.
    borrowed: HashMap<usize, u32>,
    /// How many streams have each of those timelines. A timeline that none has is not listed.
    borrowers: HashMap<u32, usize>,
}

#[derive(Default)]
struct Unused {
    /// The timelines of the streams that were dropped last, oldest first. They may still have work.
    spare: VecDeque<u32>,
    /// Further timelines, which have no work, and have given up their threads, events and graphs.
    parked: Vec<u32>,
}

impl Registry {
    fn unused(&mut self, kind: Kind) -> &mut Unused {
        &mut self.unused[usize::from(kind == Kind::Urgent)]
    }
}

impl Timelines {
    /// A timeline for a new stream. An unused one is taken if its old work cannot delay the new: that
    /// work has finished, or `parent`, which the new stream is about to follow, has waited for it.
    pub fn acquire(
        &self,
        kind: Kind,
        parent: Option<&Timeline>,
        name: &str,
    ) -> Outcome<Arc<Timeline>> {
        let timeline = match self.take_unused(kind, parent, false) {
            Some(timeline) => timeline,
            None => {
                let spare = self.registry.lock().unused(kind).spare.clone();
                // A timeline that cannot be asked counts as busy; the next wait reports why.
                spare.into_iter().find(|&timeline| {
                    self.refresh(timeline).is_ok()
                        && self.is_finished(self.timeline(timeline).latest())
                });
                match self.take_unused(kind, parent, true) {
                    Some(timeline) => timeline,
                    None => self.add(self.backend.queue(kind == Kind::Urgent)?, kind),
                }
            }
        };
        self.registry.lock().awake.insert(timeline.index);
        timeline.set_name(name);
        timeline.set_batches(self.batches);
        timeline.set_lent(false);
        Ok(timeline.clone())
    }

    fn take_unused(
        &self,
        kind: Kind,
        parent: Option<&Timeline>,
        or_oldest: bool,
    ) -> Option<&Arc<Timeline>> {
        let is_free = |&index: &u32| {
            let last = self.timeline(index).latest();
            self.is_finished(last) || parent.is_some_and(|timeline| timeline.has_waited_for(last))
        };
        let mut registry = self.registry.lock();
        let Unused { spare, parked } = registry.unused(kind);
        let index = match spare.iter().position(is_free) {
            Some(at) => spare.remove(at),
            None if or_oldest && parked.is_empty() && spare.len() == MOST_SPARES => {
                spare.pop_front()
            }
            None => parked.pop(),
        };
        index.map(|index| self.timeline(index))
    }

    /// Takes back the timeline of a dropped stream. It may return a timeline, which the caller must
    /// [`park`](Self::park) once its work has finished: a borrowed one that no stream has any more, or the
    /// oldest of too many spare ones.
    pub fn release(&self, timeline: &Timeline) -> Option<&Timeline> {
        let mut registry = self.registry.lock();
        if timeline.kind == Kind::Borrowed {
            let others = registry.borrowers.remove(&timeline.index)? - 1;
            registry.borrowers.extend((others > 0).then_some((timeline.index, others)));
            return (others == 0).then(|| &**self.timeline(timeline.index));
        }
        let spare = &mut registry.unused(timeline.kind).spare;
        spare.push_back(timeline.index);
        let surplus = if spare.len() > MOST_SPARES { spare.pop_front() } else { None };
        surplus.map(|index| &**self.timeline(index))
    }

    /// Frees what an idle timeline that no stream has can do without, until it is needed again.
    pub fn park(&self, index: u32) {
        let timeline = self.timeline(index);
        timeline.queue.stop_threads();
        timeline.drop_events();
        timeline.forget_waits();
        timeline.forget_runs();
        self.chains.clear(Some(index));
        let mut registry = self.registry.lock();
        if timeline.kind != Kind::Borrowed {
            registry.unused(timeline.kind).parked.push(index);
        } else if registry.borrowers.contains_key(&index) || !self.is_finished(timeline.latest()) {
            // Its stream has been borrowed again meanwhile.
            return;
        }
        registry.awake.remove(&index);
    }

    /// The timeline of another's stream, which is the same for the same handle.
    ///
    /// # Safety
    /// `raw` is a stream whenever an operation is issued there, and until an event follows that.
    pub unsafe fn borrow(&self, raw: *mut c_void) -> Outcome<Arc<Timeline>> {
        // SAFETY: the caller's promise, and dropping the timelines waits for this one's last event.
        let queue = unsafe { self.backend.borrow_queue(raw)? };
        Ok(self.timeline_of_handle(queue.raw_stream()?.addr(), queue))
    }

    /// Counts one more borrower of `handle`. Its timeline gets `queue` if it is new.
    fn timeline_of_handle(&self, handle: usize, queue: Queue) -> Arc<Timeline> {
        let (mut queue, mut registry) = (Some(queue), self.registry.lock());
        if !registry.borrowed.contains_key(&handle)
            && let Some(queue) = queue.take()
        {
            registry.borrowed.insert(handle, self.add(queue, Kind::Borrowed).index);
        }
        let timeline = self.timeline(registry.borrowed[&handle]);
        *registry.borrowers.entry(timeline.index).or_default() += 1;
        registry.awake.insert(timeline.index);
        drop(registry);
        if queue.is_none() {
            timeline.set_name("borrowed");
        }
        timeline.clone()
    }

    /// The last operation of each timeline that may have work.
    pub fn latest(&self) -> Stamps {
        let mut all = Stamps::default();
        self.registry
            .lock()
            .awake
            .iter()
            .for_each(|&timeline| all.insert(self.timeline(timeline).latest()));
        all
    }
}

#[cfg(all(test, not(shuttle)))]
mod tests {
    use super::*;
    use crate::{Config, Device, DeviceSelector};

    #[test]
    fn a_borrowed_timeline_is_visited_only_while_it_has_a_stream_or_work() {
        let device = Device::open(Config { device: DeviceSelector::Cpu, ..Config::default() });
        let device = device.unwrap();
        let timelines = device.core.timelines();
        let borrow =
            |handle| timelines.timeline_of_handle(handle, timelines.backend.queue(false).unwrap());
        let release = |timeline: &Timeline| timelines.release(timeline).map(|unused| unused.index);
        let own = timelines.latest().len();
        for handle in 0..2000 {
            timelines.park(release(&borrow(handle)).unwrap());
        }
        assert_eq!(timelines.latest().len(), own);

        let (timeline, again) = (borrow(7), borrow(7));
        assert_eq!((release(&again), release(&timeline)), (None, Some(timeline.index)));
        // The parking that is now due comes late: after a new borrower, and then after its work.
        let third = borrow(7);
        timelines.park(timeline.index);
        timelines.lock(&third).unwrap().finish(false).unwrap();
        assert_eq!(release(&third), Some(timeline.index));
        timelines.park(timeline.index);
        assert_eq!(timelines.latest().len(), own + 1);
        device.synchronize().unwrap();
        timelines.park(timeline.index);
        assert_eq!(timelines.latest().len(), own);
    }
}
