//! Borrowed streams, and NCCL's watchdog.

use std::ffi::{c_int, c_void};
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use anabranch::{Communicator, CommunicatorId, Device, ErrorKind, Reduction, Result, Stream};

use crate::common::{device, fails, read};
use crate::mock::{MOCK, calls, compile, leaks, link_libraries, with_driver, with_variables};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Peer {
    Present,
    Unreachable,
    Silent,
    Dead,
}

impl Peer {
    fn set(self) {
        // SAFETY: this is the function's type.
        unsafe { MOCK.get::<extern "C" fn(c_int)>(b"mock_peer").unwrap()(self as c_int) }
    }
}

fn join(device: &Device, timeout: Duration) -> Result<Communicator> {
    Communicator::builder().timeout(timeout).join(device, 0, 2, &CommunicatorId::new(device)?)
}

const LONG: Duration = Duration::from_secs(60);
const SHORT: Duration = Duration::from_millis(50);

#[test]
fn a_communicator_is_destroyed_after_its_work_and_its_graphs() {
    with_driver(13000, &[], || {
        {
            let device = device();
            let (world, s) = (join(&device, LONG)?, device.streams().compute());
            let mut x = s.zeros::<f32>(1)?;
            // Once foreign code has had a stream, waits show among the calls.
            // SAFETY: the code enqueues nothing.
            unsafe { s.foreign("nothing", (), |lent, ()| lent.stream().map(drop))? };
            let graph =
                device.capture(|s| s.all_reduce_in_place(&world, Reduction::Sum, &mut x))?;
            calls();
            s.all_reduce_in_place(&world, Reduction::Sum, &mut x)?;
            assert_eq!(
                calls(),
                "cuEventCreate cuEventRecord \
                 cuLaunchKernel ncclAllReduce ncclCommGetAsyncError cuLaunchKernel"
            );
            drop(world);
            s.replay(&graph)?;
            drop(graph);
            assert_eq!(
                calls(),
                "cuEventCreate cuEventRecord \
                 cuGraphLaunch cuGraphExecDestroy cuStreamSynchronize ncclCommDestroy"
            );
        }
        assert_eq!(leaks(), "");
        Ok(())
    });
}

#[test]
fn a_missing_peer_aborts_the_communicator_and_leaks_nothing() {
    with_driver(13000, &[], || {
        Peer::Unreachable.set();
        let error = join(&device(), SHORT).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::PeerTimeout { .. }), "{error}");
        assert!(calls().contains("ncclCommAbort"));
        assert_eq!(leaks(), "");

        for (peer, replayed) in [
            (Peer::Unreachable, false),
            (Peer::Silent, false),
            (Peer::Silent, true),
            (Peer::Dead, false),
            (Peer::Dead, true),
        ] {
            Peer::Present.set();
            let world = join(&device(), LONG)?;
            let s = world.device().streams().compute();
            let mut x = s.zeros::<f32>(1)?;
            let mut reduce = |s: &Stream| s.all_reduce_in_place(&world, Reduction::Sum, &mut x);
            let graph = replayed.then(|| world.device().capture(&mut reduce)).transpose()?;
            peer.set();
            world.set_timeout(if peer == Peer::Dead { LONG } else { SHORT })?;
            let issued = graph.as_ref().map_or_else(|| reduce(&s), |graph| s.replay(graph));
            let error = issued.and_then(|()| s.synchronize()).unwrap_err();
            match (peer, error.kind()) {
                (Peer::Dead, ErrorKind::PeerLost { .. }) => {}
                (Peer::Unreachable | Peer::Silent, ErrorKind::PeerTimeout { .. }) => {}
                _ => panic!("{peer:?}: {error}"),
            }
            assert_eq!(reduce(&s).unwrap_err().kind(), error.kind());
            drop((world, graph, x, s));
            assert!(calls().contains("ncclCommAbort"));
            assert_eq!(leaks(), "", "{peer:?}");
        }
        Ok(())
    });
}

fn capture_with_a_rank_in_the_same_process(version: &str, registers: &str, is_safe: bool) {
    let install = |folder: &std::path::Path| {
        compile(folder, 13000, &[&format!("-DNCCL_VERSION={version}")]);
        link_libraries(folder, 13);
    };
    with_variables(&[("NCCL_GRAPH_REGISTER", registers)], install, || {
        let (device, other) = (device(), device());
        let id = CommunicatorId::new(&device)?;
        let world = Communicator::builder().join(&device, 0, 2, &id)?;
        let _neighbour = Communicator::builder().join(&other, 1, 2, &id)?;
        let s = device.streams().compute();
        let (mut small, mut x) = (s.zeros::<f32>(1)?, s.zeros::<f32>(1 << 20)?);
        // An array within one page is registered rightly.
        device.capture(|s| s.all_reduce_in_place(&world, Reduction::Sum, &mut small))?;
        let mut reduce = |s: &Stream| s.all_reduce_in_place(&world, Reduction::Sum, &mut x);
        match is_safe {
            true => drop(device.capture(&mut reduce)?),
            false => drop(fails(device.capture(&mut reduce), "NCCL_GRAPH_REGISTER=0")),
        }
        reduce(&s)?;
        s.synchronize()
    });
}

#[test]
fn a_capture_that_nccl_would_register_wrongly_is_refused() {
    capture_with_a_rank_in_the_same_process("22707", "1", false);
}

#[test]
fn that_capture_works_without_registration() {
    capture_with_a_rank_in_the_same_process("22707", "0", true);
}

#[test]
fn that_capture_works_from_nccl_2_28() {
    capture_with_a_rank_in_the_same_process("22802", "1", true);
}

/// The stand-in aborts the process if a stream is used after it has been destroyed.
#[test]
fn a_borrowed_stream_is_never_touched_once_its_owner_has_gone() {
    struct Owner(usize, Sender<c_int>);

    impl Drop for Owner {
        fn drop(&mut self) {
            // SAFETY: this is the function's type.
            let destroy =
                unsafe { MOCK.get::<extern "C" fn(usize) -> c_int>(b"cuStreamDestroy_v2") };
            self.1.send(destroy.unwrap()(self.0)).unwrap();
        }
    }

    with_driver(13000, &[], || {
        for waited in [true, false] {
            let (device, (sender, destroyed), mut raw) = (device(), channel(), 0);
            let ours = device.streams().compute();
            let (x, mut y) = (ours.array_from(&[1, 2])?, ours.alloc(2)?);
            // SAFETY: this is the function's type, and the owner keeps the stream that it makes.
            let borrowed = unsafe {
                let name = b"cuStreamCreateWithPriority";
                MOCK.get::<extern "C" fn(&mut usize, c_int) -> c_int>(name).unwrap()(&mut raw, 1);
                device.borrow_stream(raw as *mut c_void, Owner(raw, sender))?
            };
            let gate = borrowed.stall()?;
            borrowed.copy(&x, &mut y)?;
            borrowed.wait_for(&ours)?;
            drop(borrowed);
            assert!(destroyed.recv_timeout(SHORT).is_err());
            gate.open();
            if waited {
                device.synchronize()?;
                assert_eq!(destroyed.recv_timeout(LONG), Ok(0));
                assert_eq!(read(&device.new_stream()?, &y), [1, 2]);
                device.synchronize().and_then(|()| device.trim())?;
            }
            drop((device, ours, x, y));
            assert!(waited || destroyed.recv_timeout(LONG) == Ok(0));
            assert_eq!(leaks(), "");
        }
        Ok(())
    });
}

#[test]
fn dropped_borrowed_streams_keep_no_events() {
    with_driver(13000, &[], || {
        let (device, (owner, dropped)) = (device(), channel::<()>());
        for _ in 0..100 {
            let mut raw = 0;
            // SAFETY: this is the function's type, and the stream is never destroyed.
            let borrowed = unsafe {
                let name = b"cuStreamCreateWithPriority";
                MOCK.get::<extern "C" fn(&mut usize, c_int) -> c_int>(name).unwrap()(&mut raw, 1);
                device.borrow_stream(raw as *mut c_void, owner.clone())?
            };
            borrowed.synchronize()?;
        }
        drop(owner);
        assert!(dropped.recv().is_err());
        assert_eq!(crate::mock::alive(c"event"), 0);
        Ok(())
    });
}
