//! Collectives among the CPU devices of one process.
//!
//! A rank posts its call and waits. Whoever completes a match moves the data, under the lock that a
//! rank needs in order to give up, so no memory is touched after its rank's operation has ended.

mod data;
mod rendezvous;

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rendezvous::{Post, Rendezvous};

use super::Cpu;
use crate::backend::{Collective, Id, Seat, nonce};
use crate::base::error::{Outcome, invalid};

/// How often a waiting rank looks at the clock and at its device.
const PAUSE: Duration = Duration::from_millis(10);
/// How often a waiting thread of the pool looks for other work.
const POOL_PAUSE: Duration = Duration::from_micros(100);
const ID_PREFIX: &[u8; 16] = b"anabranch on cpu";

/// The communicators that some ranks have yet to join.
static FORMING: Mutex<BTreeMap<Id, Weak<World>>> = Mutex::new(BTreeMap::new());

struct World {
    rendezvous: Mutex<Rendezvous>,
    changed: Condvar,
}

/// Its queued operations keep it alive, so the peers see it leave only after those.
pub(crate) struct Member {
    world: Arc<World>,
    seat: Seat,
}

impl Member {
    pub fn new_id() -> Id {
        let mut id = [0; _];
        id[..48].copy_from_slice(&[*ID_PREFIX, this_process(), nonce().to_le_bytes()].concat());
        id
    }

    pub(super) fn ranks(&self) -> usize {
        self.seat.size
    }

    pub fn is_cpu_id(id: &Id) -> bool {
        id.starts_with(ID_PREFIX)
    }

    /// Blocks until all ranks have joined.
    pub fn join(id: Id, seat: Seat, since: Instant) -> Outcome<Self> {
        if id[16..32] != this_process() {
            let reason =
                "it comes from another process, but CPU devices communicate only within one";
            return Err(invalid("communicator id", reason));
        }
        let mut forming = FORMING.lock();
        forming.retain(|_, world| world.strong_count() > 0);
        let world = forming.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| {
            Arc::new(World {
                rendezvous: Mutex::new(Rendezvous::new(seat.size)),
                changed: Condvar::new(),
            })
        });
        forming.insert(id, Arc::downgrade(&world));
        let mut rendezvous = world.rendezvous.lock();
        rendezvous.join(&seat)?;
        if rendezvous.absent().is_empty() {
            forming.remove(&id);
            world.changed.notify_all();
        }
        drop(forming);
        while !rendezvous.absent().is_empty() {
            let waited =
                seat.check_time(since, || format!("ranks {:?} to join", rendezvous.absent()));
            rendezvous.health().and(waited).map_err(|cause| rendezvous.fail(cause))?;
            world.changed.wait_for(&mut rendezvous, PAUSE);
        }
        drop(rendezvous);
        Ok(Self { world, seat })
    }

    /// Blocks until the other ranks have done their part of `call`.
    ///
    /// # Safety
    /// The memory at `from` and `to` is this call's to use until it returns.
    pub(super) unsafe fn take_part(
        &self,
        cpu: &Cpu,
        call: Collective,
        from: usize,
        to: usize,
    ) -> Outcome {
        let (World { rendezvous, changed }, rank, since) =
            (&*self.world, self.seat.rank, Instant::now());
        let mut rendezvous = rendezvous.lock();
        rendezvous.health()?;
        // SAFETY: this returns only once the post is gone, or the rendezvous has failed.
        let posted = unsafe { rendezvous.post(rank, Post { call, from, to }) };
        changed.notify_all();
        posted.map_err(|cause| rendezvous.fail(cause))?;
        while rendezvous.is_waiting(rank) {
            let awaited = || rendezvous.describe_wait(rank);
            let hope = rendezvous.health().and_then(|()| cpu.fault.check()).and_then(|()| {
                rendezvous.check_peers(rank).and_then(|()| self.seat.check_time(since, awaited))
            });
            hope.map_err(|cause| rendezvous.fail(cause))?;
            // In a graph this is a thread of the pool, which other nodes need.
            let pause = match MutexGuard::unlocked(&mut rendezvous, rayon::yield_now) {
                None => PAUSE,
                Some(rayon::Yield::Idle) => POOL_PAUSE,
                Some(rayon::Yield::Executed) => continue,
            };
            if rendezvous.is_waiting(rank) {
                changed.wait_for(&mut rendezvous, pause);
            }
        }
        Ok(())
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.world.rendezvous.lock().leave(self.seat.rank);
        self.world.changed.notify_all();
    }
}

fn this_process() -> [u8; 16] {
    static PROGRAM: LazyLock<u128> = LazyLock::new(nonce);
    (*PROGRAM ^ u128::from(std::process::id())).to_le_bytes()
}
