//! Everything may be dropped in any order, on any thread, with work pending.

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::process::Stdio;
use std::sync::Mutex;
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use anabranch::{Device, Matmul, Result, Stream};

use crate::common::{Kernels, blocker, child, cpu, device, is_child, streams, without_hanging};

type Things = Vec<Box<dyn Send>>;

/// One of everything, in the order that `seed` gives, behind work that is still running.
fn everything(device: Device, seed: u32) -> Result<Things> {
    let (kernels, s, pool) = (Kernels::load(&device), device.new_stream()?, device.graph_pool());
    let (x, mut y, mut host) = (s.full(4, 1)?, s.zeros(4)?, device.pinned(4)?);
    let options = anabranch::CaptureOptions::new().pool(&pool);
    let graph = device.capture_with(options, |s| kernels.plus(s, &s.duplicate(&x)?, &mut y, 1))?;
    let (aux, mut product) = (s.aux()?, s.zeros::<f32>(4)?);
    aux.matmul(&Matmul::new(2, 2, 2), &s.zeros(4)?, &s.zeros(4)?, &mut product)?;
    s.host_function("linger", &mut host, |_| std::thread::sleep(Duration::from_millis(5)))?;
    s.replay(&graph)?;
    aux.copy(&y, &mut host)?;
    let (event, pending) = (s.record_event()?, aux.to_vec(&y)?);
    let table = s.pointer_table([product.view_mut()])?;
    macro_rules! boxed {
        ($($thing:ident)*) => { vec![$((stringify!($thing), Box::new($thing) as Box<dyn Send>)),*] };
    }
    let mut things = boxed!(device kernels s pool x y host graph aux product event pending table);
    things.sort_by_key(|(name, _)| {
        let mut hasher = DefaultHasher::new();
        (seed, name).hash(&mut hasher);
        hasher.finish()
    });
    Ok(things.into_iter().map(|(_, thing)| thing).collect())
}

thread_local!(static UNTIL_EXIT: RefCell<Things> = RefCell::default());

struct Farewell;

impl Drop for Farewell {
    fn drop(&mut self) {
        println!("all dropped");
    }
}

fn drop_everything_everywhere() -> Result<()> {
    let places: [fn(Things); 3] = [
        drop,
        |things| std::thread::spawn(|| drop(things)).join().unwrap(),
        |things| std::thread::spawn(|| UNTIL_EXIT.set(things)).join().unwrap(),
    ];
    let kept = device();
    let rounds = if kept.is_gpu() { 6 } else { 45 };
    for (seed, place) in (0..rounds).zip(places.iter().cycle()) {
        place(everything(device(), seed)?);
        place(everything(kept.clone(), seed)?);
        assert_eq!([kept.memory().live, kept.pinned_memory().live], [0; 2]);
    }
    let mut things = everything(kept, rounds)?;
    things.push(Box::new(Farewell));
    UNTIL_EXIT.set(things);
    Ok(())
}

#[test]
fn any_order_of_dropping_is_quiet_even_at_exit() {
    if is_child() {
        drop_everything_everywhere().unwrap();
        std::process::exit(0);
    }
    let output = child().output().unwrap();
    assert_eq!((output.status.code(), &*String::from_utf8_lossy(&output.stderr)), (Some(0), ""));
    assert!(String::from_utf8_lossy(&output.stdout).contains("all dropped"));
}

/// Runs the calling test in a child process that exits after `body`, and gives what that printed.
fn printed_by_exit(body: fn() -> Result<()>) -> String {
    if is_child() {
        body().unwrap();
        std::process::exit(0);
    }
    let mut child = child().stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let start = Instant::now();
    while child.try_wait().unwrap().is_none() && start.elapsed() < Duration::from_secs(50) {
        std::thread::sleep(Duration::from_millis(10));
    }
    // This ends a child that hangs, which then fails the assertion.
    child.kill().unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

#[test]
fn a_host_function_may_drop_the_last_handles_of_its_device() -> Result<()> {
    without_hanging(|| {
        let stream = device().streams().compute();
        let ((give, given), (say, said)) = (channel::<Things>(), channel());
        let (given, say_later) = (Mutex::new(given), say.clone());
        let graph = stream.device().capture(|s| s.full(4, 1).map(drop))?;
        stream.replay(&graph)?;
        stream.host_function("drop", (), move |()| {
            drop(given.lock().unwrap().recv());
            _ = say.send("dropped");
        })?;
        stream.host_function("later", (), move |()| _ = say_later.send("later"))?;
        give.send(vec![Box::new(graph), Box::new(stream)]).unwrap();
        // The list ends once the device has let go of both functions.
        assert_eq!(Vec::from_iter(said), ["dropped", "later"]);
        Ok(())
    })
}

fn say_slowly(stream: &Stream, text: &'static str) -> Result<()> {
    stream.host_function(text, (), move |()| {
        std::thread::sleep(Duration::from_millis(100));
        println!("<{text}>");
    })
}

#[test]
fn host_functions_that_are_queued_at_exit_run() {
    let printed = printed_by_exit(|| {
        let [dropped, replayed] = [device(), device()].map(|device| device.streams().compute());
        say_slowly(&dropped, "first").and_then(|()| say_slowly(&dropped, "second"))?;
        replayed.replay(&replayed.device().capture(|s| say_slowly(s, "in a graph"))?)?;
        drop((dropped, replayed));
        let open = device().streams().compute();
        say_slowly(&open, "on an open device").map(|()| std::mem::forget(open))
    });
    for text in ["<first>", "<second>", "<in a graph>", "<on an open device>"] {
        assert!(printed.contains(text), "{text} is not in {printed}");
    }
}

/// Holds up a stream for longer than the exit waits for an open device.
fn linger(stream: &Stream) -> Result<()> {
    stream.host_function("linger", (), |()| std::thread::sleep(Duration::from_secs(3)))
}

#[test]
fn the_exit_waits_for_a_device_that_a_host_function_has_dropped() {
    let printed = printed_by_exit(|| {
        let stream = device().streams().compute();
        let ((give, given), (say, said)) = (channel::<Stream>(), channel());
        let given = Mutex::new(given);
        stream.host_function("drop", (), move |()| {
            drop(given.lock().unwrap().recv());
            _ = say.send(());
        })?;
        linger(&stream).and_then(|()| say_slowly(&stream, "last"))?;
        give.send(stream).unwrap();
        said.recv().unwrap();
        Ok(())
    });
    assert!(printed.contains("<last>"), "{printed}");
}

#[test]
fn the_exit_waits_for_a_device_whose_last_handle_a_host_function_owns() {
    let printed = printed_by_exit(|| {
        let stream = device().streams().compute();
        let (own, (release, wait)) = (stream.clone(), blocker());
        stream.host_function("own", (), move |()| {
            let _own = &own;
            wait();
        })?;
        linger(&stream).and_then(|()| say_slowly(&stream, "last"))?;
        drop((stream, release));
        Ok(())
    });
    assert!(printed.contains("<last>"), "{printed}");
}

#[test]
fn a_device_may_be_dropped_before_the_gate_that_holds_it_is_opened() {
    let printed = printed_by_exit(|| {
        let [source, held] = [cpu(), device()].map(|device| device.streams().compute());
        let gate = source.stall()?;
        source.host_function("behind the gate", (), |()| ())?;
        held.wait_event(&source.record_event()?)?;
        linger(&held).and_then(|()| say_slowly(&held, "last"))?;
        drop(held);
        gate.open();
        Ok(())
    });
    assert!(printed.contains("<last>"), "{printed}");
}

#[test]
fn a_host_function_may_end_the_process_while_its_device_closes() {
    let printed = printed_by_exit(|| {
        device().streams().compute().host_function("exit", (), |()| {
            std::thread::sleep(Duration::from_millis(100));
            println!("<exiting>");
            std::process::exit(0)
        })
    });
    assert!(printed.contains("<exiting>"), "{printed}");
}

#[test]
fn a_thread_may_end_the_process_while_another_is_stuck_closing_a_device() {
    let printed = printed_by_exit(|| {
        let stream = device().streams().compute();
        stream.host_function("block", (), |()| std::thread::sleep(Duration::MAX))?;
        say_slowly(&stream, "never")?;
        std::thread::spawn(|| drop(stream));
        std::thread::sleep(Duration::from_millis(100));
        Ok(())
    });
    assert!(!printed.contains("<never>"), "{printed}");
}

#[test]
fn a_closed_gate_or_a_blocked_function_of_an_open_device_does_not_prevent_the_exit() {
    let printed = printed_by_exit(|| {
        let [stalled, blocked, free] = streams(&cpu());
        std::mem::forget(stalled.stall()?);
        blocked.host_function("block", (), |()| std::thread::sleep(Duration::MAX))?;
        say_slowly(&stalled, "never").and_then(|()| say_slowly(&blocked, "never"))?;
        say_slowly(&free, "free")
    });
    assert!(printed.contains("<free>") && !printed.contains("<never>"), "{printed}");
}

#[test]
fn a_gate_that_stays_closed_does_not_prevent_the_exit() {
    let printed = printed_by_exit(|| {
        let stalled = device().streams().compute();
        std::mem::forget(stalled.stall()?);
        say_slowly(&stalled, "never").map(|()| std::mem::forget(stalled))
    });
    assert!(!printed.contains("<never>"), "{printed}");
}

#[test]
fn a_host_function_may_end_the_process_after_dropping_its_device() {
    let printed = printed_by_exit(|| {
        let stream = device().streams().compute();
        let (give, given) = channel::<Stream>();
        let given = Mutex::new(given);
        stream.host_function("exit", (), move |()| {
            drop(given.lock().unwrap().recv());
            println!("<exiting>");
            std::process::exit(0)
        })?;
        give.send(stream).unwrap();
        std::thread::sleep(Duration::from_secs(60));
        std::process::abort()
    });
    assert!(printed.contains("<exiting>"), "{printed}");
}
