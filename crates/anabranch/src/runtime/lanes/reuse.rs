//! Hands the lanes of dropped streams to new streams.
//!
//! A lane's numbering goes on when it is reused, so old stamps stay valid.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ffi::c_void;
use std::sync::Arc;

use super::{Kind, Lane, Lanes};
use crate::backend::Queue;
use crate::base::error::Outcome;
use crate::order::Stamps;

/// With this many spare lanes still busy, a new stream queues behind the oldest. A GPU has no more
/// hardware queues than this, and a host that runs ahead would otherwise make lanes without end.
const MOST_SPARES: usize = 32;

#[derive(Default)]
pub(super) struct Registry {
    /// Every lane that is not parked, and so may have work.
    awake: BTreeSet<u32>,
    /// The ordinary lanes that no stream has, and then the urgent ones.
    unused: [Unused; 2],
    /// The lane of each stream handle that has been borrowed.
    borrowed: HashMap<usize, u32>,
    /// How many streams have each of those lanes. A lane that none has is not listed.
    borrowers: HashMap<u32, usize>,
}

#[derive(Default)]
struct Unused {
    /// The lanes of the streams that were dropped last, oldest first. They may still have work.
    spare: VecDeque<u32>,
    /// Further lanes, which have no work, and have given up their threads, events and graphs.
    parked: Vec<u32>,
}

impl Registry {
    fn unused(&mut self, kind: Kind) -> &mut Unused {
        &mut self.unused[usize::from(kind == Kind::Urgent)]
    }
}

impl Lanes {
    /// A lane for a new stream. An unused one is taken if its old work cannot delay the new: that
    /// work has finished, or `parent`, which the new stream is about to follow, has waited for it.
    pub fn acquire(&self, kind: Kind, parent: Option<&Lane>, name: &str) -> Outcome<Arc<Lane>> {
        let lane = match self.take_unused(kind, parent, false) {
            Some(lane) => lane,
            None => {
                let spare = self.registry.lock().unused(kind).spare.clone();
                // A lane that cannot be asked counts as busy; the next wait reports why.
                spare.into_iter().find(|&lane| {
                    self.refresh(lane).is_ok() && self.is_finished(self.lane(lane).latest())
                });
                match self.take_unused(kind, parent, true) {
                    Some(lane) => lane,
                    None => self.add(self.backend.queue(kind == Kind::Urgent)?, kind),
                }
            }
        };
        self.registry.lock().awake.insert(lane.index);
        lane.set_name(name);
        lane.set_batches(self.batches);
        lane.set_lent(false);
        Ok(lane.clone())
    }

    fn take_unused(
        &self,
        kind: Kind,
        parent: Option<&Lane>,
        or_oldest: bool,
    ) -> Option<&Arc<Lane>> {
        let is_free = |&index: &u32| {
            let last = self.lane(index).latest();
            self.is_finished(last) || parent.is_some_and(|lane| lane.has_waited_for(last))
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
        index.map(|index| self.lane(index))
    }

    /// Takes back the lane of a dropped stream. It may return a lane, which the caller must
    /// [`park`](Self::park) once its work has finished: a borrowed one that no stream has any more, or the
    /// oldest of too many spare ones.
    pub fn release(&self, lane: &Lane) -> Option<&Lane> {
        let mut registry = self.registry.lock();
        if lane.kind == Kind::Borrowed {
            let others = registry.borrowers.remove(&lane.index)? - 1;
            registry.borrowers.extend((others > 0).then_some((lane.index, others)));
            return (others == 0).then(|| &**self.lane(lane.index));
        }
        let spare = &mut registry.unused(lane.kind).spare;
        spare.push_back(lane.index);
        let surplus = if spare.len() > MOST_SPARES { spare.pop_front() } else { None };
        surplus.map(|index| &**self.lane(index))
    }

    /// Frees what an idle lane that no stream has can do without, until it is needed again.
    pub fn park(&self, index: u32) {
        let lane = self.lane(index);
        lane.queue.stop_threads();
        lane.drop_events();
        lane.forget_waits();
        lane.forget_runs();
        self.chains.clear(Some(index));
        let mut registry = self.registry.lock();
        if lane.kind != Kind::Borrowed {
            registry.unused(lane.kind).parked.push(index);
        } else if registry.borrowers.contains_key(&index) || !self.is_finished(lane.latest()) {
            // Its stream has been borrowed again meanwhile.
            return;
        }
        registry.awake.remove(&index);
    }

    /// The lane of another's stream, which is the same for the same handle.
    ///
    /// # Safety
    /// `raw` is a stream whenever an operation is issued there, and until an event follows that.
    pub unsafe fn borrow(&self, raw: *mut c_void) -> Outcome<Arc<Lane>> {
        // SAFETY: the caller's promise, and dropping the lanes waits for this one's last event.
        let queue = unsafe { self.backend.borrow_queue(raw)? };
        Ok(self.lane_of_handle(queue.raw_stream()?.addr(), queue))
    }

    /// Counts one more borrower of `handle`. Its lane gets `queue` if it is new.
    fn lane_of_handle(&self, handle: usize, queue: Queue) -> Arc<Lane> {
        let (mut queue, mut registry) = (Some(queue), self.registry.lock());
        if !registry.borrowed.contains_key(&handle)
            && let Some(queue) = queue.take()
        {
            registry.borrowed.insert(handle, self.add(queue, Kind::Borrowed).index);
        }
        let lane = self.lane(registry.borrowed[&handle]);
        *registry.borrowers.entry(lane.index).or_default() += 1;
        registry.awake.insert(lane.index);
        drop(registry);
        if queue.is_none() {
            lane.set_name("borrowed");
        }
        lane.clone()
    }

    /// The last operation of each lane that may have work.
    pub fn latest(&self) -> Stamps {
        let mut all = Stamps::default();
        self.registry.lock().awake.iter().for_each(|&lane| all.insert(self.lane(lane).latest()));
        all
    }
}

#[cfg(all(test, not(shuttle)))]
mod tests {
    use super::*;
    use crate::{Config, Device, DeviceSelector};

    #[test]
    fn a_borrowed_lane_is_visited_only_while_it_has_a_stream_or_work() {
        let device = Device::open(Config { device: DeviceSelector::Cpu, ..Config::default() });
        let device = device.unwrap();
        let lanes = device.core.lanes();
        let borrow = |handle| lanes.lane_of_handle(handle, lanes.backend.queue(false).unwrap());
        let release = |lane: &Lane| lanes.release(lane).map(|unused| unused.index);
        let own = lanes.latest().len();
        for handle in 0..2000 {
            lanes.park(release(&borrow(handle)).unwrap());
        }
        assert_eq!(lanes.latest().len(), own);

        let (lane, again) = (borrow(7), borrow(7));
        assert_eq!((release(&again), release(&lane)), (None, Some(lane.index)));
        // The parking that is now due comes late: after a new borrower, and then after its work.
        let third = borrow(7);
        lanes.park(lane.index);
        lanes.lock(&third).unwrap().finish(false).unwrap();
        assert_eq!(release(&third), Some(lane.index));
        lanes.park(lane.index);
        assert_eq!(lanes.latest().len(), own + 1);
        device.synchronize().unwrap();
        lanes.park(lane.index);
        assert_eq!(lanes.latest().len(), own);
    }
}
