//! Streams that have joined a capture by waiting for one of its streams.
//!
//! A fork is the handle that waited, with its clones. A stream that the program made has no other
//! handles. But any code can ask the device for a standard or numbered stream, and expects its work
//! there to run. So another handle to such a fork records only on the thread that forked it, and not
//! even there if that thread belongs to a `rayon` pool, and so may be running another job.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::ThreadId;

use super::Recording;
use crate::base::sync::{Mutex, Rank};
use crate::runtime::StreamCore;

/// The forks of all the open captures of one device.
pub(super) struct Forks {
    /// How many timelines have any, so that other work usually takes no lock.
    count: AtomicUsize,
    by_timeline: Mutex<HashMap<u32, Vec<Fork>>>,
}

struct Fork {
    /// Keeping the handle also keeps its timeline from going to a new stream.
    stream: StreamCore,
    /// The thread on which the timeline's other handles record too.
    thread: Option<ThreadId>,
    recording: Arc<Recording>,
}

impl Forks {
    pub fn new() -> Self {
        Self { count: AtomicUsize::new(0), by_timeline: Mutex::new(Rank::Leaf, HashMap::new()) }
    }

    /// Makes `stream` a fork, unless it is one or the capture has ended. Says whether it is now a fork
    /// of `recording`.
    pub fn add(&self, stream: &StreamCore, recording: &Arc<Recording>) -> bool {
        let thread = rayon::current_thread_index().is_none().then(|| std::thread::current().id());
        let mut by_timeline = self.by_timeline.lock();
        // A capture closes before it takes this lock to remove its forks.
        if !recording.is_open() {
            return false;
        }
        let forks = by_timeline.entry(stream.index()).or_default();
        if let Some(fork) = forks.iter().find(|fork| fork.stream.is_clone_of(stream)) {
            return Arc::ptr_eq(&fork.recording, recording);
        }
        // The new fork replaces one whose handle is gone. Otherwise code that asks the device for the same stream
        // before each wait would make the list long.
        let is_replaced = |fork: &mut Fork| {
            Arc::strong_count(&fork.stream.lease) == 1
                && fork.thread == thread
                && Arc::ptr_eq(&fork.recording, recording)
        };
        let _replaced = Vec::from_iter(forks.extract_if(.., is_replaced));
        forks.push(Fork { stream: stream.clone(), thread, recording: recording.clone() });
        self.count.store(by_timeline.len(), Ordering::Relaxed);
        // Dropping a stream's last handle takes other locks.
        drop(by_timeline);
        true
    }

    /// The capture that takes what this thread issues to `stream`, if that is a fork.
    pub fn find(&self, stream: &StreamCore) -> Option<Arc<Recording>> {
        if self.count.load(Ordering::Relaxed) == 0 {
            return None;
        }
        let thread = Some(std::thread::current().id());
        let by_timeline = self.by_timeline.lock();
        let forks = by_timeline.get(&stream.index())?;
        let own = forks.iter().find(|fork| fork.stream.is_clone_of(stream));
        let fork = own.or_else(|| forks.iter().rfind(|fork| fork.thread == thread))?;
        Some(fork.recording.clone())
    }

    /// Lets the forks of a capture that has ended run their work again.
    pub fn remove(&self, recording: &Arc<Recording>) {
        let (mut by_timeline, mut ended) = (self.by_timeline.lock(), Vec::new());
        by_timeline.retain(|_, forks| {
            ended.extend(forks.extract_if(.., |fork| Arc::ptr_eq(&fork.recording, recording)));
            !forks.is_empty()
        });
        self.count.store(by_timeline.len(), Ordering::Relaxed);
        // Dropping a stream's last handle takes other locks.
        drop(by_timeline);
    }
}
