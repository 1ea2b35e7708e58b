//! The one path of every operation: order, enqueue, stamp.

use smallvec::SmallVec;

use super::Stream;
use crate::backend::{Queue, Space};
use crate::device::{Access, Locks};
use crate::error::{Call, Outcome};
use crate::memory::User;
use crate::order::Stamp;

impl Stream {
    /// Issues an operation, or records it if a capture is under way.
    ///
    /// `enqueue` gets the address at which each access starts. It may rely on the queue contract for
    /// those ranges: each is valid and ordered against all other work, and stays so until this has
    /// finished. Whether two of them overlap is for the caller to know.
    #[inline]
    pub(crate) fn submit<F>(&self, call: Call, accesses: &[Access], enqueue: F) -> Outcome
    where
        F: Fn(&Queue, &[usize]) -> Outcome + Send + Sync + 'static,
    {
        match self.active_recording() {
            Some(recording) => recording.add(call, accesses, std::sync::Arc::new(enqueue)),
            // Lent, since it may own users' values, which must not be dropped under the locks.
            None => self.issue(call, accesses, None, &enqueue).map(drop),
        }
    }

    #[inline]
    pub(crate) fn check_usable(&self) -> Outcome {
        let timelines = &self.device.0.timelines;
        timelines.check_caller().and_then(|()| timelines.health())
    }

    /// Issues an operation now, whatever is being captured. It also comes after `after`.
    #[inline]
    pub(crate) fn issue(
        &self,
        call: Call,
        accesses: &[Access],
        after: Option<Stamp>,
        enqueue: impl FnOnce(&Queue, &[usize]) -> Outcome,
    ) -> Outcome<Stamp> {
        let mut enqueue = Some(enqueue);
        self.issue_erased(call, accesses, after, &mut |queue, at| {
            enqueue.take().map_or(Ok(()), |enqueue| enqueue(queue, at))
        })
    }

    /// One copy of this serves all operations, which keeps it in the processor's caches.
    fn issue_erased(
        &self,
        call: Call,
        accesses: &[Access],
        after: Option<Stamp>,
        enqueue: &mut dyn FnMut(&Queue, &[usize]) -> Outcome,
    ) -> Outcome<Stamp> {
        self.check_usable()?;
        let mut touches_host = false;
        for access in accesses {
            self.device.check_owns("array", &access.buffer.device)?;
            touches_host |= access.buffer.space == Space::Pinned;
        }
        let timelines = &self.device.0.timelines;
        let mut turn = timelines.turn(&self.lane);
        let mut locks = Locks::new(accesses);
        locks.acquire();

        let mut addresses = SmallVec::<[usize; 16]>::new();
        for index in 0..accesses.len() {
            addresses
                .push(locks.prepare(index, User::Stream(&self.lane), |stamp| turn.follow(stamp))?);
        }
        after.into_iter().for_each(|stamp| turn.follow(stamp));
        turn.wait()?;

        let timed = match timelines.recorder.is_on() {
            true => self.observe(call, after.is_some(), turn.waited(), &mut locks),
            false => None,
        };
        // Stamped even if it fails, since a part of it may have been enqueued.
        let enqueued = enqueue(&self.lane.queue, &addresses);
        if let Some(begun) = timed {
            timelines.recorder.end(&self.lane.queue, begun);
        }
        let stamp = turn.advance();
        locks.record(stamp);
        enqueued?;
        if !accesses.is_empty() {
            turn.mark_if_shared(touches_host)?;
        }
        drop(locks);
        drop(turn);

        if self.device.0.config.debug_sync && !self.is_stalled() {
            timelines.wait(stamp)?;
        }
        Ok(stamp)
    }
}
