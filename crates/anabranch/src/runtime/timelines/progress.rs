//! How far a timeline has come, and who may say so.
//!
//! Operations are numbered from 1, and each counter is the number of the last one to reach its stage:
//!
//! ```text
//! finished ≤ enqueued ≤ issued
//! ```
//!
//! - The *issued* operations have returned to the program, or are about to. One more may already be stamped.
//! - The *enqueued* ones are on the queue. The batch holds exactly those between the two counters.
//! - The host knows that the *finished* ones have ended. Any thread may raise this counter.
//!
//! Only [`Timelines::publish`] raises the first two. It records the event, and then stores `enqueued` and `issued` in that
//! order. So while it runs, a reader may see `finished` or `enqueued` ahead of the next counter.
//!
//! A timeline has three locks, which are taken in this order. Readers of the counters take none.
//!
//! | Lock | Its holder | May block on the queue |
//! |---|---|---|
//! | `state` | Issues the next operation. It enqueues only after it has emptied the batch | Yes |
//! | `batch` | Holds an operation back, or sends all that are held. Any thread may send | Yes |
//! | `events` | Looks up or adds an event | No |
//!
//! The other fields are hints, which decide only *when* an event is recorded or a run ends. An event that turns out to be
//! missing is recorded late, so a stale hint costs time and never order.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Kind, RecordedEvent, Timeline, Timelines};
use crate::base::error::Outcome;
use crate::base::sync::{AtomicBool, AtomicU64};
use crate::order::{Clock, Stamp};

#[derive(Default)]
pub(super) struct Progress {
    issued: AtomicU64,
    enqueued: AtomicU64,
    finished: AtomicU64,
    /// The last operation that the host or another timeline has asked for. The run that has it ends there.
    pub demanded: AtomicU64,
    /// Another thread needs an event, and could not take the locks. The next to enqueue records one.
    pub event_wanted: AtomicBool,
    /// The host is polling the queue, or is about to wait for a download. The next to issue first records an event,
    /// to which the host can turn, so that its wait does not last through later work.
    pub is_awaited: AtomicBool,
    /// The host has waited for an operation with others queued behind it. From then on, operations on pinned memory
    /// leave events even if no other timeline has work.
    pub host_overlaps: AtomicBool,
}

/// How far the operations that are published have come.
pub(super) enum Stage<'a> {
    Held,
    Enqueued {
        /// What the timeline had waited for before them.
        clock: &'a mut Clock,
        spare_event: &'a mut Option<Arc<RecordedEvent>>,
        /// Whether the last of them uses pinned memory.
        touches_host: bool,
    },
}

impl Timelines {
    /// Lets other threads see the operations up to `number`, and records an event after them if any is likely to
    /// wait. They count even if that fails. The caller holds `batch`, or holds `state` and has emptied the batch.
    #[inline(always)]
    pub(super) fn publish(&self, timeline: &Timeline, number: u64, stage: Stage) -> Outcome {
        let (progress, mut recorded) = (&timeline.progress, Ok(()));
        if let Stage::Enqueued { clock, spare_event, touches_host } = stage {
            if self.is_shared()
                || timeline.kind == Kind::Borrowed
                || progress.event_wanted.load(Relaxed)
                || (touches_host && progress.host_overlaps.load(Relaxed))
            {
                progress.event_wanted.store(false, Relaxed);
                clock.forget(|stamp| self.is_finished(stamp));
                recorded = timeline.record_event(number, clock, spare_event);
            }
            progress.enqueued.store(number, Release);
        }
        // A thread that sends held operations must not store this: they count as issued already, and the next
        // operation may have been published since `enqueued` caught up.
        if progress.issued.load(Relaxed) < number {
            progress.issued.store(number, Release);
        }
        recorded
    }
}

impl Timeline {
    /// The last operation that has been issued.
    #[inline]
    pub(in crate::runtime) fn latest(&self) -> Stamp {
        Stamp { timeline: self.index, number: self.progress.issued.load(Acquire) }
    }

    #[inline]
    pub(super) fn enqueued(&self) -> u64 {
        self.progress.enqueued.load(Acquire)
    }

    /// Acquire, because whoever learns that work has finished may go on to touch its memory.
    #[inline]
    pub(super) fn finished(&self) -> u64 {
        self.progress.finished.load(Acquire)
    }

    pub(super) fn set_finished(&self, number: u64) {
        self.progress.finished.fetch_max(number, Release);
    }
}
