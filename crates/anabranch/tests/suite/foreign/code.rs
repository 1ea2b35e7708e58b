//! Foreign code as an operation.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anabranch::{Array, Error, ErrorKind, Foreign, Result, Stream};

use crate::common::{device, fails, gpu, let_others_run, read, stall, streams};
use crate::raw::{cu, status};

/// Copies as another library would: on the raw stream, or on the CPU on the spot.
///
/// # Safety
/// The pointers are the operation's, for `len` elements.
unsafe fn raw_copy(foreign: &Foreign, from: *const i32, to: *mut i32, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match foreign.stream() {
            Ok(stream) => cu!(cuMemcpyAsync(to, from, len * 4, stream)),
            Err(_) => std::ptr::copy(from, to, len),
        }
    }
}

/// Copies through scratch memory, and then ends as `ending` does.
fn relay(
    stream: &Stream,
    from: &Array<i32>,
    to: &mut Array<i32>,
    ending: fn() -> Result<u8>,
) -> Result<u8> {
    let len = from.len();
    assert_eq!(to.len(), len);
    // SAFETY: the copies stay within the operands and the scratch memory.
    unsafe {
        stream.foreign("relay", (from, to), |foreign, (from, to)| {
            let middle = foreign.scratch(len * 4)?.cast::<i32>();
            assert!(middle.addr().is_multiple_of(256));
            raw_copy(foreign, from, middle, len);
            raw_copy(foreign, middle, to, len);
            ending()
        })
    }
}

const ENDINGS: [fn() -> Result<u8>; 3] =
    [|| Ok(7), || Err(Error::other("no luck")), || panic!("on purpose")];

#[track_caller]
fn assert_ended(ending: usize, outcome: std::thread::Result<Result<u8>>) {
    match (ending, outcome) {
        (0, Ok(Ok(7))) => {}
        (1, Ok(Err(error))) => assert!(error.to_string().contains("no luck"), "{error}"),
        (2, Err(panic)) => assert_eq!(panic.downcast_ref(), Some(&"on purpose")),
        (_, outcome) => panic!("ending {ending} gave {outcome:?}"),
    }
}

#[test]
fn foreign_work_is_ordered_even_if_the_code_then_fails_or_panics() {
    let device = device();
    let [producer, middle, consumer] = streams(&device);
    let (mut x, mut y) = (producer.zeros(64).unwrap(), producer.zeros(64).unwrap());
    relay(&middle, &x, &mut y, ENDINGS[0]).unwrap();
    for (index, ending) in ENDINGS.into_iter().enumerate() {
        let (value, stalled) = (index as i32 + 1, stall(&producer));
        producer.fill(&mut x, value).unwrap();
        // On the CPU the call itself waits.
        stalled.open_soon();
        assert_ended(index, catch_unwind(AssertUnwindSafe(|| relay(&middle, &x, &mut y, ending))));
        consumer.fill(&mut x, -1).unwrap();
        assert_eq!(read(&consumer, &y), [value; 64]);
    }
    device.synchronize().unwrap();
    assert_eq!(device.memory().live, 512);
}

#[test]
fn scratch_memory_is_not_a_block_that_is_still_being_read() {
    let device = device();
    let [reader, other] = streams(&device);
    let (x, mut y) = (other.full(64, 1).unwrap(), other.zeros(64).unwrap());
    let (old, mut kept) = (other.full(64, 2).unwrap(), other.zeros(64).unwrap());
    relay(&other, &x, &mut y, ENDINGS[0]).unwrap();
    let stalled = stall(&reader);
    reader.copy(&old, &mut kept).unwrap();
    drop(old);
    stalled.open_soon();
    relay(&other, &x, &mut y, ENDINGS[0]).unwrap();
    assert_eq!((read(&other, &y), read(&other, &kept)), (vec![1; 64], vec![2; 64]));
}

#[test]
fn operands_may_be_views_lists_or_empty() {
    let stream = device().streams().compute();
    let (source, empty) = (stream.array_from(&[1, 2, 3]).unwrap(), stream.zeros::<u8>(0).unwrap());
    let mut targets = [(); 2].map(|()| stream.zeros::<i32>(2).unwrap());
    let operands = (&source.slice(1..).unwrap(), targets.iter_mut().collect::<Vec<_>>(), &empty);
    // SAFETY: the view and each target have two elements.
    let outcome = unsafe {
        stream.foreign("spread", operands, |foreign, (from, targets, nothing)| {
            assert!(nothing.is_null());
            targets.into_iter().for_each(|to| raw_copy(foreign, from, to, 2));
            Ok(())
        })
    };
    outcome.unwrap();
    targets.iter().for_each(|target| assert_eq!(read(&stream, target), [2, 3]));
}

#[test]
fn using_the_device_from_inside_is_an_error_and_no_deadlock() {
    let device = device();
    let stream = device.streams().compute();
    let (x, mut y) = (stream.full(4, 1).unwrap(), stream.zeros::<i32>(4).unwrap());
    // SAFETY: nothing is enqueued.
    let outcome = unsafe {
        stream.foreign("nosy", &x, |foreign, _| {
            for refused in [
                stream.copy(&x, &mut y),
                stream.synchronize(),
                x.ready().wait(),
                stream.host_function("inner", (), |()| {}),
                stream.foreign("inner", &x, |_, _| Ok(())),
                stream.lend(&mut y).map(drop),
                device.capture(|_| Ok(())).map(drop),
            ] {
                fails(refused, "cannot use a device");
            }
            fails(foreign.scratch(usize::MAX), "overflow");
            foreign.scratch(1 << 60)
        })
    };
    assert!(matches!(outcome.unwrap_err().kind(), ErrorKind::OutOfMemory { .. }));
    assert_eq!(read(&stream, &x), [1; 4]);
}

#[test]
fn a_gpu_captures_foreign_code_and_the_cpu_refuses() {
    let device = device();
    let [first, second] = streams(&device);
    let mut x = first.zeros::<i32>(64).unwrap();
    let capture = |x: &Array<i32>, ending| {
        device.capture(|s| {
            let (mut a, mut b, mut aside) = (s.duplicate(x)?, s.alloc(64)?, s.alloc(64)?);
            s.add_scalar(&mut a, 1)?;
            let value = relay(s, &a, &mut b, ending)?;
            relay(s, x, &mut aside, ending)?;
            s.add_scalar(&mut b, 10)?;
            Ok((value, b, aside))
        })
    };
    if !device.is_gpu() {
        fails(capture(&x, ENDINGS[0]), "use a host function");
        return;
    }
    for ending in [1, 2] {
        let attempt = || capture(&x, ENDINGS[ending]).map(|graph| graph.output().0);
        assert_ended(ending, catch_unwind(AssertUnwindSafe(attempt)));
    }
    let graph = capture(&x, ENDINGS[0]).unwrap();
    assert_eq!(graph.edges().collect::<Vec<_>>(), [(0, 1), (1, 2), (2, 4)]);
    let nested = device.capture(|s| s.replay(&graph)).unwrap();
    second.replay(&graph).and_then(|()| second.replay(&nested)).unwrap();
    for round in 1..=2 {
        let stalled = stall(&first);
        first.fill(&mut x, round).unwrap();
        if round == 1 { second.replay(&graph) } else { second.replay(&nested) }.unwrap();
        let_others_run();
        stalled.open();
        let (_, b, aside) = graph.output();
        assert_eq!((read(&first, b), read(&first, aside)), (vec![round + 11; 64], vec![round; 64]));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_foreign_code_that_spoils_its_capture_harms_nothing() {
    let device = gpu();
    let stream = device.streams().compute();
    let (x, mut y) = (stream.full(4, 5).unwrap(), stream.zeros(4).unwrap());
    // SAFETY: the call fails, since a stream cannot be waited for while it is captured.
    let spoiled = device.capture(|s| unsafe {
        s.foreign("impatient", (), |foreign, ()| {
            Ok(status!(cuStreamSynchronize(foreign.stream()?)))
        })
    });
    assert!(matches!(spoiled.unwrap_err().kind(), ErrorKind::Driver { .. }));
    stream.replay(&device.capture(|s| relay(s, &x, &mut y, ENDINGS[0])).unwrap()).unwrap();
    assert_eq!(read(&stream, &y), [5; 4]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_handles_belong_to_a_stream_and_a_capture_has_one_workspace() {
    let device = gpu();
    let [first, second] = streams(&device);
    // SAFETY: nothing is enqueued.
    let handles = |stream: &Stream| unsafe {
        stream.foreign("handles", (), |foreign, ()| {
            Ok([foreign.stream()?, foreign.cublas()?, foreign.cudnn()?])
        })
    };
    let (mine, theirs) = (handles(&first).unwrap(), handles(&second).unwrap());
    assert_eq!(handles(&first).unwrap(), mine);
    assert!(mine.iter().zip(&theirs).all(|(a, b)| !a.is_null() && a != b));

    let graph = device.capture(|s| (0..4).try_for_each(|_| handles(s).map(drop))).unwrap();
    assert!(device.memory().live <= 32 << 20);
    first.replay(&graph).and_then(|()| first.synchronize()).unwrap();
}
