//! Code, streams and memory that are not ours.

mod code;
mod host;
mod memory;
mod streams;

use std::ffi::c_void;
use std::sync::LazyLock;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use anabranch::Device;

static DRIVER: LazyLock<libloading::Library> = LazyLock::new(|| {
    // SAFETY: this is the driver, which the device under test has loaded.
    unsafe { libloading::Library::new("libcuda.so.1") }.unwrap()
});

/// Calls a function of the driver with these arguments' types, and gives its status.
macro_rules! status {
    (@infer $argument:expr) => { _ };
    ($name:ident($($argument:expr),*)) => {
        crate::foreign::DRIVER
            .get::<unsafe extern "C" fn($(crate::foreign::status!(@infer $argument)),*) -> i32>(
                stringify!($name).as_bytes(),
            )
            .unwrap()($($argument),*)
    };
}
use status;

/// Like `status`, for a call that must succeed.
macro_rules! cu {
    ($($call:tt)*) => { assert_eq!(crate::foreign::status!($($call)*), 0, stringify!($($call)*)) };
}
use cu;

/// Makes a GPU's context current on this thread.
fn enter(device: &Device) {
    let context: *mut c_void = device.raw_context().unwrap();
    // SAFETY: the context is never released.
    unsafe { cu!(cuCtxSetCurrent(context)) };
}

/// Tells its receiver when it is dropped.
struct Witness(Sender<()>);

struct Watcher(Receiver<()>);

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
