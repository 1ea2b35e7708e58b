//! What other CUDA code in the process must not notice, and the exit of a process whose threads are busy.

use std::ffi::c_int;
use std::sync::mpsc;

use anabranch::{Conv2d, Device, Matmul, Result};

use crate::common::{device, device_with, read};
use crate::mock::{self, MOCK, count, with_driver};

/// Plans, loops until library calls are replayed or cannot be, captures, waits in each way, and closes.
fn does_everything(device: Device, captures: bool) -> Result<u64> {
    let s = device.new_stream()?;
    let (a, mut c) = (s.zeros::<f32>(4096)?, s.zeros::<f32>(4096)?);
    let (product, convolution) =
        (Matmul::new(64, 64, 64), Conv2d::new([1, 64, 8, 8], [64, 64, 1, 1]));
    let mut pass = |s: &anabranch::Stream| {
        s.matmul(&product, &a, &a, &mut c)?;
        s.conv2d(&convolution, &a, &a, &mut c)
    };
    for _ in 0..2000 {
        pass(&s).and_then(|()| s.synchronize())?;
    }
    if captures {
        s.replay(&device.capture(&mut pass)?)?;
    }
    pollster::block_on(s.to_vec(&a)?)?;
    // SAFETY: the handles are only made.
    unsafe { s.foreign("handles", (), |lent, ()| lent.cublas().and(lent.cudnn()).map(drop))? };
    assert_eq!(read(&s, &s.array_from(&[1, 2])?), [1, 2]);
    device.trim()?;
    Ok(device.counters().replayed)
}

#[test]
fn no_stream_of_the_primary_context_is_captured() {
    with_driver(13000, &[], || {
        assert!(does_everything(device(), true)? > 0);
        assert_eq!(count("mock_shared_captures"), 0);
        Ok(())
    });
}

fn only_a_capture_falls_back(open: fn() -> Device) -> Result<()> {
    assert_eq!(does_everything(open(), false)?, 0);
    assert_eq!(count("mock_shared_captures"), 0);
    does_everything(open(), true)?;
    assert_eq!(count("mock_shared_captures"), 1);
    Ok(())
}

#[test]
fn with_an_old_driver_library_calls_stay_out_of_automatic_graphs() {
    with_driver(12030, &[], || only_a_capture_falls_back(device));
}

#[test]
fn a_setting_turns_green_contexts_off() {
    let open = || device_with(|config| config.without.green_contexts = true);
    with_driver(13000, &[], || only_a_capture_falls_back(open));
}

#[test]
fn a_routine_that_fails_in_a_green_context_is_still_used() {
    with_driver(13000, &["-DNO_LIBRARIES_IN_GREEN"], || {
        only_a_capture_falls_back(device)?;
        assert!(count("mock_routines_run") > 8000);
        Ok(())
    });
}

#[test]
fn a_capture_in_global_mode_is_neither_spoilt_nor_noticed() {
    with_driver(13000, &[], || {
        count("mock_begin_global_capture");
        does_everything(device(), true)?;
        assert_eq!(count("mock_is_capture_spoilt"), 0);
        // SAFETY: this is the function's type.
        let exchange = unsafe {
            MOCK.get::<extern "C" fn(&mut c_int) -> c_int>(b"cuThreadExchangeStreamCaptureMode")
        };
        let mut mode = 2;
        exchange.unwrap()(&mut mode);
        assert_eq!(mode, 0, "the thread has its own mode back");
        Ok(())
    });
}

#[test]
fn later_devices_use_the_handles_of_earlier_ones() {
    with_driver(13000, &[], || {
        let alive = || [c"cublas", c"cublasLt", c"cudnn", c"stream"].map(mock::alive);
        does_everything(device(), true)?;
        let first = alive();
        does_everything(device(), true)?;
        assert_eq!(alive(), first);
        Ok(())
    });
}

/// The stand-in's exit handler is registered after ours, and it aborts if a product comes later.
fn leave_threads_multiplying() -> Result<()> {
    let (started, all) = mpsc::channel();
    for size in 16..20 {
        let started = started.clone();
        std::thread::spawn(move || -> Result<()> {
            let s = device().new_stream()?;
            let (a, mut c) = (s.zeros::<f32>(size * size)?, s.zeros::<f32>(size * size)?);
            s.set_auto_graphs(false);
            loop {
                s.matmul(&Matmul::new(size, size, size), &a, &a, &mut c).unwrap();
                let _ = started.send(());
                std::thread::yield_now();
            }
        });
    }
    all.iter().take(1000).for_each(drop);
    Ok(())
}

#[test]
fn main_may_return_while_other_threads_are_in_a_library() {
    with_driver(13000, &[], leave_threads_multiplying);
}

#[test]
fn a_thread_may_exit_the_process_while_others_are_in_a_library() {
    with_driver(13000, &[], || {
        leave_threads_multiplying()?;
        // The parent looks for the test harness's verdict.
        println!("test result: ok. 1 passed");
        std::process::exit(0)
    });
}
