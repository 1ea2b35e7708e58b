//! Code, streams and memory that are not ours.

mod code;
mod host;
pub mod memory;
mod streams;
mod temporaries;

use std::ffi::c_void;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use anabranch::Device;

use crate::raw::cu;

/// Makes a GPU's context current on this thread.
fn enter(device: &Device) {
    let context: *mut c_void = device.raw_context().unwrap();
    // SAFETY: the context is never released.
    unsafe { cu!(cuCtxSetCurrent(context)) };
}

/// Tells its receiver when it is dropped.
struct Witness(Sender<()>);

pub struct Watcher(Receiver<()>);

fn witness() -> (Witness, Watcher) {
    let (sender, receiver) = channel();
    (Witness(sender), Watcher(receiver))
}

impl Drop for Witness {
    fn drop(&mut self) {
        let _ = self.0.send(());
    }
}

impl Watcher {
    #[track_caller]
    fn assert_alive(&self) {
        assert!(self.0.recv_timeout(Duration::from_millis(10)).is_err(), "it was dropped early");
    }

    #[track_caller]
    fn wait_for_drop(&self) {
        self.0.recv_timeout(Duration::from_secs(20)).expect("it was never dropped");
    }
}
