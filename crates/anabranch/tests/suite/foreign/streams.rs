//! Borrowing others' streams.

use std::ffi::c_void;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::atomic::{AtomicU32, Ordering};

use anabranch::ErrorKind;

use super::memory::Outside;
use super::{Witness, enter, witness};
use crate::common::{cpu, gpu, let_others_run, read, stall, streams};
use crate::raw::{cu, status};

const NOT_READY: i32 = 600;

/// A non-blocking stream of the current context.
struct Raw(usize, Option<Witness>);

impl Raw {
    fn new() -> Self {
        let mut stream = 0usize;
        // SAFETY: the call stores one handle.
        unsafe { cu!(cuStreamCreate(&raw mut stream, 1u32)) };
        Self(stream, None)
    }

    fn handle(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        // SAFETY: the stream is this one's.
        unsafe { cu!(cuStreamDestroy_v2(self.0)) };
    }
}

/// Stalls raw streams without the library's knowledge, until it is dropped or four seconds pass.
struct RawStall(&'static AtomicU32);

impl RawStall {
    /// Pins memory, so it must be made before anything is stalled. That is never freed.
    fn new() -> Self {
        let mut flag = null_mut::<u32>();
        // SAFETY: the call stores the address of four mapped bytes.
        let flag = unsafe {
            cu!(cuMemHostAlloc(&raw mut flag, 4usize, 3u32));
            flag.write(0);
            AtomicU32::from_ptr(flag)
        };
        std::thread::spawn(move || {
            std::thread::sleep(std::time::Duration::from_secs(4));
            flag.store(1, Ordering::SeqCst);
        });
        Self(flag)
    }

    fn hold(&self, stream: *mut c_void) {
        // SAFETY: the stream is alive, and the flag is never freed.
        unsafe { cu!(cuStreamWaitValue32_v2(stream, self.0.as_ptr(), 1u32, 1u32)) };
    }

    #[track_caller]
    fn open(self) {
        assert_eq!(self.0.load(Ordering::SeqCst), 0, "something waited for the stalled stream");
    }
}

impl Drop for RawStall {
    fn drop(&mut self) {
        self.0.store(1, Ordering::SeqCst);
    }
}

#[test]
fn the_cpu_has_no_raw_streams() {
    // SAFETY: the call is refused.
    let error = unsafe { cpu().borrow_stream(null_mut(), ()) }.unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::Unsupported { .. }));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_work_on_a_borrowed_stream_is_in_order_with_its_owners() {
    let device = gpu();
    let [ours, follower] = streams(&device);
    enter(&device);
    let own = Raw::new();
    for raw in [own.handle(), null_mut(), without_provenance_mut(1)] {
        // SAFETY: the stream outlives the handle and its work, and is not captured.
        let borrowed = unsafe { device.borrow_stream(raw, ()) }.unwrap();
        let ((outside, watcher), late) = (Outside::new(&device), RawStall::new());
        // SAFETY: the address holds four elements, in order on this stream.
        let set = |address: usize, value: u32| unsafe {
            cu!(cuMemsetD32Async(address, value, 4usize, raw));
        };
        set(outside.address, 1);
        borrowed.synchronize().unwrap();

        late.hold(raw);
        set(outside.address, 7);
        assert!(!borrowed.is_idle().unwrap());
        follower.wait_for(&borrowed).unwrap();
        let mut x = outside.wrap::<u32>(&borrowed, 0, 4);
        ours.add_scalar(&mut x, 1).unwrap();
        let first = ours.to_vec(&x).unwrap();
        let loan = borrowed.lend(&mut x).unwrap();
        set(loan.as_ptr().addr(), 20);
        drop(loan);
        let second = ours.to_vec(&x).unwrap();
        let_others_run();
        assert!(!follower.is_idle().unwrap() && !first.is_ready().unwrap());
        late.open();
        assert_eq!((first.wait().unwrap(), second.wait().unwrap()), (vec![8; 4], vec![20; 4]));

        let stalled = stall(&ours);
        ours.add_scalar(&mut x, 1).unwrap();
        borrowed.add_scalar(&mut x, 1).unwrap();
        let_others_run();
        // SAFETY: the stream is alive.
        assert_eq!(unsafe { status!(cuStreamQuery(raw)) }, NOT_READY);
        stalled.open();
        assert_eq!(read(&ours, &x), [22; 4]);
        drop((x, borrowed));
        watcher.wait_for_drop();
        device.synchronize().unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_nothing_waits_for_what_the_owner_queues_later() {
    let device = gpu();
    let [ours] = streams(&device);
    enter(&device);
    let (raw, late) = (Raw::new(), RawStall::new());
    let handle = raw.handle();
    // SAFETY: the owner keeps the stream alive, and it is not captured.
    let borrowed = unsafe { device.borrow_stream(handle, raw) }.unwrap();
    let x = borrowed.full(4, 3).unwrap();
    late.hold(handle);
    x.ready().wait().unwrap();
    assert_eq!(read(&ours, &x), [3; 4]);
    device.synchronize().unwrap();
    late.open();
    borrowed.synchronize().unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_a_streams_owner_goes_after_its_work_and_the_device_carries_on() {
    let device = gpu();
    let [ours] = streams(&device);
    enter(&device);
    let mut x = ours.zeros::<i32>(4).unwrap();
    for round in 1..=3 {
        let (mut raw, (owned, watcher)) = (Raw::new(), witness());
        raw.1 = Some(owned);
        // SAFETY: the owner keeps the stream alive, and it is not captured.
        let borrowed = unsafe { device.borrow_stream(raw.handle(), raw) }.unwrap();
        let stalled = stall(&borrowed);
        borrowed.add_scalar(&mut x, 1).unwrap();
        drop(borrowed);
        watcher.assert_alive();
        stalled.open();
        watcher.wait_for_drop();
        assert_eq!(read(&device.new_stream().unwrap(), &x), [round; 4]);
        device.synchronize().unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_unfit_streams_are_refused_and_other_contexts_left_alone() {
    let device = gpu();
    // SAFETY: each of these calls is refused.
    let refusal = |raw| unsafe { device.borrow_stream(raw, ()) }.unwrap_err().to_string();
    assert!(refusal(without_provenance_mut(2)).contains("per-thread"));

    enter(&device);
    let (captured, mut graph) = (Raw::new(), 0usize);
    let (mut gpu, mut other, mut current) = (0i32, 0usize, 0usize);
    // SAFETY: each call stores one value, or takes what this test has made.
    unsafe {
        cu!(cuStreamBeginCapture_v2(captured.handle(), 2i32));
        assert!(refusal(captured.handle()).contains("capturing"));
        cu!(cuStreamEndCapture(captured.handle(), &raw mut graph));
        cu!(cuGraphDestroy(graph));

        cu!(cuCtxGetDevice(&raw mut gpu));
        cu!(cuCtxCreate_v2(&raw mut other, 0u32, gpu));
        assert!(refusal(Raw::new().handle()).contains("another context"));
        let stream = device.streams().compute();
        assert_eq!(read(&stream, &stream.full(1, 4).unwrap()), [4]);
        cu!(cuCtxGetCurrent(&raw mut current));
        assert_eq!(current, other);
        cu!(cuCtxDestroy_v2(other));
    }
}
