//! The threads that help with large copies.
//!
//! They are kept between copies, because starting them takes about 2 ms.
//! They are not the CPU pool's, because they block while a stream is busy.

use std::sync::mpsc::{Receiver, Sender, channel};

use parking_lot::Mutex;

use crate::base::error::{Outcome, system};

/// The threads of one copy, with the caller's. More only compete for memory bandwidth.
pub(super) const MOST_THREADS: usize = 14;

type Job<'a> = Box<dyn FnOnce() -> Outcome + Send + 'a>;

/// The channel to a helper thread, which ends when this is dropped. Each message is a job, and the channel for its
/// outcome.
type Helper = Sender<(Job<'static>, Sender<Outcome>)>;

/// The idle helpers. A copy never waits for another's: it starts more.
#[derive(Default)]
pub(super) struct CopyThreads(Mutex<Vec<Helper>>);

/// Waits, even in a panic, until no job is left to report.
struct Reports(Receiver<Outcome>);

impl Drop for Reports {
    fn drop(&mut self) {
        self.0.iter().for_each(drop);
    }
}

impl CopyThreads {
    /// Runs `own` here, and each of `jobs` on a helper for as long as threads can be had.
    pub(super) fn run<'a>(
        &self,
        jobs: impl Iterator<Item = impl FnOnce() -> Outcome + Send + 'a>,
        own: impl FnOnce() -> Outcome,
    ) -> Outcome {
        // Declared before the sender, so that it is dropped after it.
        let reports;
        let (report, receiver) = channel();
        reports = Reports(receiver);
        let start = |job| {
            let idle = self.0.lock().pop();
            let helper = idle.or_else(start_helper)?;
            // SAFETY: only the lifetime changes. A helper keeps its sender until the job is gone,
            // and this function cannot end before all the senders have been dropped.
            let job = unsafe { std::mem::transmute::<Job<'a>, Job<'static>>(Box::new(job)) };
            helper.send((job, report.clone())).ok().map(|()| helper)
        };
        let helpers: Vec<_> = jobs.map_while(start).collect();
        drop(report);

        let own = own();
        let theirs: Vec<_> = reports.0.iter().collect();
        if theirs.len() < helpers.len() {
            return Err(system("stage a copy", "a thread panicked"));
        }
        let mut idle = self.0.lock();
        idle.extend(helpers);
        // Enough for an upload beside a download.
        idle.truncate(2 * MOST_THREADS);
        theirs.into_iter().fold(own, Outcome::and)
    }
}

fn start_helper() -> Option<Helper> {
    let (helper, jobs): (Helper, _) = channel();
    let work = move || jobs.into_iter().for_each(|(job, report)| _ = report.send(job()));
    std::thread::Builder::new().name("anabranch-copy".into()).spawn(work).ok().map(|_| helper)
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_same_threads_help_again() {
        let (threads, seen) =
            (CopyThreads::default(), Mutex::new(std::collections::HashSet::new()));
        let job = || {
            seen.lock().insert(std::thread::current().id());
            Ok(())
        };
        (0..5).for_each(|_| threads.run([job; 3].into_iter(), job).unwrap());
        assert_eq!(seen.lock().len(), 4);
    }

    #[test]
    fn two_copies_have_their_own_helpers() {
        let (threads, all) = (CopyThreads::default(), Barrier::new(6));
        let job = || Ok(_ = all.wait());
        let copy = || threads.run([job; 2].into_iter(), job);
        let outcomes = std::thread::scope(|scope| {
            [scope.spawn(copy), scope.spawn(copy)].map(|thread| thread.join().unwrap())
        });
        assert_eq!((outcomes, threads.0.lock().len()), ([Ok(()), Ok(())], 4));
    }

    #[test]
    fn a_helpers_failure_or_panic_is_an_error() {
        let threads = CopyThreads::default();
        let run = |job: fn() -> Outcome| threads.run([job].into_iter(), || Ok(()));
        assert_eq!(run(|| Err(system("copy", "no"))), Err(system("copy", "no")));
        assert!(run(|| panic!()).unwrap_err().to_string().contains("panicked"));
        assert_eq!(run(|| Ok(())), Ok(()));
    }

    #[test]
    fn a_panic_of_the_caller_waits_for_the_helpers() {
        let ended = AtomicBool::new(false);
        let job = || {
            std::thread::sleep(Duration::from_millis(300));
            ended.store(true, Ordering::Relaxed);
            Ok(())
        };
        let panic = || std::panic::resume_unwind(Box::new(()));
        let run = || CopyThreads::default().run([job].into_iter(), panic);
        assert!(catch_unwind(AssertUnwindSafe(run)).is_err() && ended.load(Ordering::Relaxed));
    }
}
