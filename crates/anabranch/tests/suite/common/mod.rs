//! What the tests share.

#![allow(dead_code)]

mod child;
pub mod heap;
mod kernels;
pub mod reals;
mod stall;
mod threads;

use std::future::IntoFuture;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;

use anabranch::{
    AsView, Config, CpuKernels, Device, DeviceSelector, Error, Pod, Result, Stream, Tuning,
};
pub use child::{child, in_child, is_child, this_program};
pub use kernels::Kernels;
pub use stall::{let_others_run, stall};
#[allow(unused_imports)]
pub use threads::{blocker, on_threads, without_hanging};

pub const MIB: usize = 1 << 20;

/// The environment's settings, but with the CPU as the default device, no tuning and no disk cache.
pub fn config() -> Config {
    let mut config = Config::from_env().unwrap();
    if config.device == DeviceSelector::Auto {
        config.device = DeviceSelector::Cpu;
    }
    config.tuning = Tuning::Off;
    config.cache_dir = None;
    config
}

/// A fresh opening of the device under test.
pub fn device() -> Device {
    device_with(|_| {})
}

/// Like [`device`], with edited settings.
pub fn device_with(edit: impl FnOnce(&mut Config)) -> Device {
    let mut config = config();
    edit(&mut config);
    Device::open(config).unwrap()
}

/// Like [`device_with`], for a test that needs virtual memory whatever `ANABRANCH_WITHOUT` says.
pub fn mapping_device(edit: impl FnOnce(&mut Config)) -> Device {
    device_with(|config| {
        config.without.virtual_memory = false;
        edit(config);
    })
}

/// Like [`device`], but the CPU whichever device is under test.
pub fn cpu() -> Device {
    device_with(|config| config.device = DeviceSelector::Cpu)
}

/// Like [`device`], for a test that makes no sense on the CPU.
pub fn gpu() -> Device {
    let device = device();
    assert!(device.is_gpu(), "this test needs ANABRANCH_DEVICE=cuda");
    device
}

/// The CPU, which runs kernels' code for the GPU even where they have a Rust body.
pub fn cpu_with_ptx() -> Device {
    device_with(|config| {
        (config.device, config.cpu_kernels) = (DeviceSelector::Cpu, CpuKernels::Ptx)
    })
}

/// New streams of `device`, whose pools have grown, so that small arrays need no call that may wait
/// for a stalled stream.
pub fn streams<const N: usize>(device: &Device) -> [Stream; N] {
    device.reserve_pinned(2 * MIB).unwrap();
    let streams = [(); N].map(|()| device.new_stream().unwrap());
    drop(streams[0].alloc::<u8>(1).unwrap());
    streams
}

/// The contents of an array, fetched by `stream`.
#[track_caller]
pub fn read<T: Pod>(stream: &Stream, array: &impl AsView<T>) -> Vec<T> {
    stream.to_vec(array).unwrap().wait().unwrap()
}

/// Whether the device has recorded no event, but for those that the host takes when it waits long for a GPU.
pub fn has_no_events_between_streams(device: &Device) -> bool {
    let counters = device.counters();
    counters.event_records <= if device.is_gpu() { counters.host_waits } else { 0 }
}

/// Checks that a call failed with a message that has this text.
#[track_caller]
pub fn fails<T>(result: Result<T>, text: &str) -> Error {
    let Err(error) = result else { panic!("no error, where one was to say {text:?}") };
    assert!(error.to_string().contains(text), "{text:?} is not in: {error}");
    error
}

/// Runs a future on this thread, and polls it only when it is woken.
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
    let mut future = std::pin::pin!(future.into_future());
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => std::thread::park(),
        }
    }
}
