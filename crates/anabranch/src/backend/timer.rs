//! Reads the time at points in a queue, on one scale for the host and all devices.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::{Backend, Either, Queue, cpu, cuda, mixed};
use crate::base::error::Outcome;
use crate::trace::now;

/// A GPU gives the time between events as an `f32`, which is finer than the events up to this far.
const REACH: Duration = Duration::from_secs(1);

fn nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos() as u64
}

/// Notes when a queue comes to it. Once it has run, any queue of its device can record it again.
pub(crate) struct Timer(pub(super) Either<CpuTime, cuda::Event>);

/// The time at which a CPU queue came to a timer, or 0 until then.
type CpuTime = Arc<AtomicU64>;

impl Timer {
    pub fn new(queue: &Queue) -> Outcome<Self> {
        Ok(Self(match &queue.0 {
            Either::Cpu(_) => Either::Cpu(Arc::default()),
            Either::Cuda(queue) => Either::Cuda(queue.event(true)?),
        }))
    }

    pub fn record(&self, queue: &Queue) -> Outcome {
        match &queue.0 {
            Either::Cpu(queue) => self.record_on_cpu(queue),
            Either::Cuda(queue) => queue.record(self.0.cuda()?),
        }
    }

    pub(super) fn record_on_cpu(&self, queue: &cpu::Queue) -> Outcome {
        let time = self.0.cpu()?.clone();
        time.store(0, Ordering::Relaxed);
        queue.push(move |cpu| cpu.fault().check().map(|()| time.store(now(), Ordering::Release)))
    }

    /// The time since another timer of the device, or zero if that ran later. The queues of both
    /// have come past them.
    pub fn since(&self, start: &Self) -> Outcome<Duration> {
        match (&start.0, &self.0) {
            (Either::Cpu(start), Either::Cpu(end)) => {
                let [start, end] = [start, end].map(|time| time.load(Ordering::Acquire));
                Ok(Duration::from_nanos(end.saturating_sub(start)))
            }
            (Either::Cuda(start), Either::Cuda(end)) => end.since(start),
            _ => Err(mixed()),
        }
    }

    pub fn has_run(&self) -> bool {
        match &self.0 {
            Either::Cpu(time) => time.load(Ordering::Acquire) != 0,
            Either::Cuda(event) => event.is_done() == Ok(true),
        }
    }

    /// Waits for the timer if closing the device waits for its work anyway, as it does on a GPU. A
    /// CPU device may be closed by the very worker that would have to finish.
    pub fn wait_before_closing(&self) {
        if let Either::Cuda(event) = &self.0 {
            let _ = event.synchronize();
        }
    }
}

/// Ties a device's timers to [`now`]: for a GPU, an event and the time at which it ran.
pub(crate) struct Origin(Option<(cuda::Event, u64)>);

impl Origin {
    pub fn new(backend: &Backend) -> Outcome<Self> {
        let Either::Cuda(gpu) = &backend.device else { return Ok(Self(None)) };
        gpu.with_private_queue(|queue| {
            let (queue, mut time) = (queue.0.cuda()?, 0);
            let event = queue.event(true)?;
            // The first round may have to wake the GPU, and so returns long after the event ran.
            for _ in 0..2 {
                queue.record(&event)?;
                event.synchronize()?;
                time = now();
            }
            Ok(Self(Some((event, time))))
        })
    }

    /// The times of two timers that have run, in that order. Their readings are lost.
    pub fn interval(&mut self, timers: &mut [Timer; 2]) -> Outcome<(u64, u64)> {
        match (&mut self.0, timers) {
            (None, [Timer(Either::Cpu(start)), Timer(Either::Cpu(end))]) => {
                Ok((start.load(Ordering::Relaxed), end.load(Ordering::Relaxed)))
            }
            (Some((origin, time)), [Timer(Either::Cuda(start)), Timer(Either::Cuda(end))]) => {
                let after = start.since(origin)?;
                let before = if after.is_zero() { origin.since(start)? } else { Duration::ZERO };
                let started = (*time + nanoseconds(after)).saturating_sub(nanoseconds(before));
                let ended = started + nanoseconds(end.since(start)?);
                if after > REACH {
                    std::mem::swap(origin, start);
                    *time = started;
                }
                Ok((started, ended))
            }
            _ => Err(mixed()),
        }
    }
}
