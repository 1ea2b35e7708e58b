//! Running a test's work on other threads.

use std::sync::Mutex;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use anabranch::Result;

/// Runs `work` on `count` threads at once, each with its index.
pub fn on_threads(count: i32, work: impl Fn(i32) -> Result<()> + Sync) -> Result<()> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads = Vec::from_iter((0..count).map(|index| scope.spawn(move || work(index))));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

/// Runs `test`, and fails if it has not ended after a minute, or ten under an emulator.
pub fn without_hanging(test: fn() -> Result<()>) -> Result<()> {
    let (sender, result) = channel();
    std::thread::spawn(move || sender.send(test()));
    let minutes = if std::env::var_os("SUITE_EMULATOR").is_some() { 10 } else { 1 };
    result.recv_timeout(Duration::from_secs(60 * minutes)).expect("the test hung or panicked")
}

/// A function that blocks until the sender is dropped.
pub fn blocker() -> (Sender<()>, impl Fn() + Send + Sync + 'static) {
    let (release, released) = channel();
    let released = Mutex::new(released);
    (release, move || _ = released.lock().unwrap().recv())
}
