//! Wrapping others' memory, and lending ours.

use anabranch::{Array, Device, ErrorKind, Matmul, Pod, Stream};

use super::{Watcher, Witness, enter, witness};
use crate::common::{device, fails, gpu, let_others_run, read, stall, streams};
use crate::raw::cu;

/// 64 KiB, aligned to 256 bytes, from an allocator that is not the pool's.
pub struct Outside {
    pub address: usize,
    host: Option<Vec<u8>>,
    _witness: Witness,
}

impl Outside {
    pub fn new(device: &Device) -> (Self, Watcher) {
        let (_witness, watcher) = witness();
        let mut host = (!device.is_gpu()).then(|| vec![0u8; 65 << 10]);
        let mut address = 0usize;
        match &mut host {
            Some(bytes) => address = bytes.as_mut_ptr().expose_provenance().next_multiple_of(256),
            // SAFETY: the call stores one address.
            None => unsafe {
                enter(device);
                cu!(cuMemAlloc_v2(&raw mut address, 64usize << 10));
            },
        }
        (Self { address, host, _witness }, watcher)
    }

    pub fn wrap<T: Pod>(self, stream: &Stream, offset: usize, len: usize) -> Array<T> {
        assert!(offset + len * size_of::<T>() <= 64 << 10);
        let pointer = std::ptr::with_exposed_provenance_mut(self.address + offset);
        // SAFETY: the range is within the memory that this owns.
        unsafe { stream.wrap(pointer, len, self) }.unwrap()
    }
}

impl Drop for Outside {
    fn drop(&mut self) {
        if self.host.is_none() {
            // SAFETY: the memory is this one's. The library makes a context current for an owner.
            unsafe { cu!(cuMemFree_v2(self.address)) };
        }
    }
}

#[test]
fn an_owner_outlives_the_work_and_the_graphs_on_its_memory() {
    let device = device();
    let [first, second] = streams(&device);
    let ((outside, watcher), mut copy) = (Outside::new(&device), first.zeros(8).unwrap());
    let (live, mut x) = (device.memory().live, outside.wrap::<i32>(&first, 4, 8));
    assert_eq!(device.memory().live, live);
    first.sequence(&mut x, 1).unwrap();
    let graph = device.capture(|s| s.copy(&x, &mut copy)).unwrap();
    drop(x);
    first.synchronize().unwrap();
    watcher.assert_alive();

    second.replay(&graph).unwrap();
    first.zero(&mut copy).unwrap();
    let stalled = stall(&second);
    second.replay(&graph).unwrap();
    drop(graph);
    watcher.assert_alive();
    stalled.open();
    watcher.wait_for_drop();
    assert_eq!(read(&first, &copy), [1, 2, 3, 4, 5, 6, 7, 8]);
}

#[test]
fn a_wrapped_array_starts_after_its_stream_and_its_release_follows_its_work() {
    let device = device();
    let [giver, user] = streams(&device);
    let (outside, watcher) = Outside::new(&device);
    let (waits, stalled) = (device.counters().host_waits, stall(&giver));
    let mut x = outside.wrap::<i32>(&giver, 0, 4);
    user.fill(&mut x, 1).unwrap();
    let_others_run();
    assert!(!user.is_idle().unwrap());
    stalled.open();

    let stalled = stall(&user);
    user.add_scalar(&mut x, 1).unwrap();
    // SAFETY: the memory is next used on the same stream.
    let outside: Outside = unsafe { giver.release(&mut x) }.unwrap();
    assert!(x.is_empty());
    let again = outside.wrap::<i32>(&giver, 0, 4);
    let result = giver.to_vec(&again).unwrap();
    watcher.assert_alive();
    assert_eq!(device.counters().host_waits, waits);
    stalled.open();
    assert_eq!(result.wait().unwrap(), [2; 4]);
    drop(again);
    watcher.wait_for_drop();
}

#[test]
fn what_cannot_be_wrapped_or_released_is_refused() {
    let device = device();
    let stream = device.streams().compute();
    let (outside, watcher) = Outside::new(&device);
    // SAFETY: each of these calls is refused, or wraps nothing.
    let wrap = |address, len| unsafe {
        stream.wrap(std::ptr::with_exposed_provenance_mut::<u32>(address), len, ())
    };
    for (address, len) in [(0, 1), (outside.address + 2, 1), (usize::MAX - 3, 2)] {
        let error = wrap(address, len).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::InvalidArgument { argument: "pointer", .. }));
    }
    let error = wrap(outside.address, usize::MAX).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::SizeOverflow { .. }));
    assert_eq!(read(&stream, &wrap(0, 0).unwrap()), [0u32; 0]);
    let error = device.capture(|s| stream.wait_for(s).and_then(|()| wrap(0, 0))).unwrap_err();
    assert_eq!(*error.kind(), ErrorKind::IllegalInCapture);

    let mut x = outside.wrap::<i32>(&stream, 0, 2);
    let graph = device.capture(|s| s.fill(&mut x, 9)).unwrap();
    stream.replay(&graph).unwrap();
    // SAFETY: each of these calls is refused.
    let refusals = unsafe {
        let shared = stream.release::<Outside>(&mut x).map(drop);
        drop(graph);
        let own = stream.release::<()>(&mut stream.zeros::<u8>(1).unwrap());
        [(shared, "still has it"), (stream.release::<()>(&mut x), "not wrap"), (own, "not wrap")]
    };
    for (outcome, text) in refusals {
        fails(outcome, text);
    }
    assert_eq!(read(&stream, &x), [9; 2]);
    drop(x);
    watcher.wait_for_drop();
}

#[test]
fn memory_at_an_odd_address_is_not_taken_for_aligned() {
    let device = device();
    let stream = device.streams().compute();
    let ((outside, watcher), n) = (Outside::new(&device), 64);
    let mut a = outside.wrap::<f32>(&stream, 4, n * n);
    fails(a.view().cast::<u64>(), "aligned to 4 bytes, not 8");

    stream.sequence(&mut a, 0.0).unwrap();
    let (ones, mut sums) = (stream.full(n * n, 1.0).unwrap(), stream.alloc(n * n).unwrap());
    stream.matmul(&Matmul::new(n, n, n), &a, &ones, &mut sums).unwrap();
    let row_sum = |at: usize| (0..n).map(|column| at / n * n + column).sum::<usize>() as f32;
    assert!(read(&stream, &sums) == (0..n * n).map(row_sum).collect::<Vec<_>>());
    drop(a);
    watcher.wait_for_drop();
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_ordinary_host_memory_cannot_be_wrapped() {
    let mut values = vec![0u8; 16];
    // SAFETY: the call is refused.
    let outcome = unsafe { gpu().streams().compute().wrap(values.as_mut_ptr(), 16, ()) };
    fails(outcome, "neither device memory nor pinned");
}

/// The borrower is an array wrapped around the loan's pointer, which the lender knows nothing of.
#[test]
fn a_loan_is_ordered_at_both_ends() {
    let device = device();
    let [lender, borrower] = streams(&device);
    for (round, late) in [&lender, &borrower].into_iter().enumerate() {
        let mut x = lender.zeros::<i32>(4).unwrap();
        device.synchronize().unwrap();
        let (waits, stalled) = (device.counters().host_waits, stall(late));
        lender.fill(&mut x, 5).unwrap();
        let loan = borrower.lend(x).unwrap();
        // SAFETY: the memory is used only on the borrower's stream, during the loan.
        let mut alias = unsafe { borrower.wrap(loan.as_ptr(), loan.len(), ()) }.unwrap();
        borrower.add_scalar(&mut alias, 1).unwrap();
        let x = loan.take_back().unwrap();
        let result = lender.to_vec(&x).unwrap();
        let_others_run();
        assert_eq!(device.counters().host_waits, waits);
        stalled.open();
        assert_eq!(result.wait().unwrap(), [6; 4], "round {round}");
    }
}

#[test]
fn a_lent_array_is_refused_to_graphs_and_for_good_if_the_loan_is_forgotten() {
    let device = device();
    let [stream, borrower] = streams(&device);
    let mut x = stream.zeros::<i32>(4).unwrap();
    let graph = device.capture(|s| s.add_scalar(&mut x, 1)).unwrap();
    let loan = borrower.lend(&mut x).unwrap();
    assert_eq!(*stream.replay(&graph).unwrap_err().kind(), ErrorKind::Lent);
    drop(loan);
    stream.replay(&graph).unwrap();
    assert_eq!(read(&stream, &x), [1; 4]);
    let error = device.capture(|s| s.lend(&mut x).map(drop)).unwrap_err();
    assert_eq!(*error.kind(), ErrorKind::IllegalInCapture);

    std::mem::forget(borrower.lend(&mut x).unwrap());
    assert_eq!(*stream.zero(&mut x).unwrap_err().kind(), ErrorKind::Lent);
    assert_eq!(*borrower.lend(&mut x).unwrap_err().kind(), ErrorKind::Lent);
    drop((x, graph));
    assert_eq!(device.memory().live, 256);
}
