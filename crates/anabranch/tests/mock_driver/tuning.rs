//! Who tunes, and that a shape keeps its plan whatever happens later.
//!
//! With `ALGORITHMS` the stand-in for cuBLASLt suggests two. The second is faster, and needs less workspace.

use std::ffi::c_int;
use std::path::Path;

use anabranch::{
    Attention, AttentionInputs, Conv2d, Device, Epilogue, ErrorKind, F8E4M3, Layout, LibraryCall,
    Matmul, MemoryLimit, Result, Stream, Tuning, bf16,
};

use crate::common::{MIB, device_with};
use crate::mock::{self, MOCK, calls, with_driver};

const TIMED: &str = "cuEventElapsedTime";
const FIRST: &str = "cublasLtMatmul algorithm0";
const FASTEST: &str = "cublasLtMatmul algorithm1";

fn with_algorithms(body: impl FnOnce() -> Result<()>) {
    with_driver(13000, &["-DALGORITHMS", "-DCUDNN_VERSION=91900"], body);
}

/// A device with the default tuning. Its calls go straight to the library, so that the log shows them.
fn open(folder: Option<&Path>, limit: usize) -> Device {
    device_with(|config| {
        (config.tuning, config.auto_graphs) = (Tuning::default(), false);
        config.cache_dir = folder.map(Into::into);
        config.memory_limit = MemoryLimit::Bytes(limit * MIB);
    })
}

const fn square(n: usize) -> Matmul {
    Matmul::new(n, n, n)
}

/// What a product of squares asks of the driver and the libraries.
fn multiply(s: &Stream, product: Matmul, n: usize) -> Result<String> {
    let (a, mut c) = (s.alloc::<f32>(n * n)?, s.alloc(n * n)?);
    calls();
    s.matmul(&product, &a, &a, &mut c).map(|()| calls())
}

/// The routine that ran last.
fn routine(made: &str) -> &str {
    made.rfind("cublasLtMatmul ")
        .filter(|_| !made.ends_with("Kernel"))
        .map_or("plain", |at| &made[at..])
}

fn prepare(device: &Device, product: Matmul) -> Result<String> {
    calls();
    device.prepare(&LibraryCall::matmul::<f32>(&product)).map(|()| calls())
}

#[test]
fn by_default_neither_a_hot_shape_nor_a_captured_one_is_tuned() {
    with_algorithms(|| {
        let device = open(None, 512);
        let s = device.streams().compute();
        for _ in 0..10_000 {
            let made = multiply(&s, square(2048), 2048)?;
            assert!(!made.contains(TIMED) && made.ends_with(FIRST), "{made}");
        }
        for n in [2048, 16] {
            assert!(!device.capture(|s| multiply(s, square(n), n))?.output().contains(TIMED));
            assert_eq!(routine(&multiply(&s, square(n), n)?), FIRST);
        }
        Ok(())
    });
}

#[test]
fn a_mode_that_tunes_does_so_only_at_the_first_use() {
    with_algorithms(|| {
        let device = open(None, 512);
        let s = device.streams().compute();
        let adaptive = |s: &Stream, n| multiply(s, square(n).tuning(Tuning::Adaptive), n);
        assert!(device.capture(|s| adaptive(s, 16))?.output().contains(TIMED));
        assert_eq!(routine(&adaptive(&s, 16)?), FASTEST);
        assert!(!adaptive(&s, 17)?.contains(TIMED));
        assert!(!device.capture(|s| adaptive(s, 17))?.output().contains(TIMED));
        assert_eq!(adaptive(&s, 17)?, FIRST);
        assert!(multiply(&s, square(18).tuning(Tuning::Quick), 18)?.contains(TIMED));
        assert_eq!(multiply(&s, square(18).tuning(Tuning::Quick), 18)?, FASTEST);
        Ok(())
    });
}

#[test]
fn prepare_tunes_for_this_run_and_later_ones() {
    with_algorithms(|| {
        for tuning in [Tuning::Stored, Tuning::Quick, Tuning::Thorough] {
            let folder = tempfile::tempdir().unwrap();
            let device = open(Some(folder.path()), 512);
            assert!(prepare(&device, square(16).tuning(tuning))?.contains(TIMED));
            assert_eq!(prepare(&device, square(16).tuning(tuning))?, "");
            let made = multiply(&device.streams().compute(), square(16), 16)?;
            assert!(made.ends_with(FASTEST) && !made.contains("Heuristic"), "{made}");

            let later = open(Some(folder.path()), 512);
            let made = multiply(&later.streams().compute(), square(16), 16)?;
            assert!(made.ends_with(FASTEST) && !made.contains(TIMED), "{made}");
        }
        let device = open(None, 512);
        for tuning in [Tuning::Off, Tuning::Deterministic] {
            let made = prepare(&device, square(16).tuning(tuning))?;
            assert!(made.contains(FIRST) && !made.contains(TIMED), "{made}");
        }
        Ok(())
    });
}

#[test]
fn no_call_plans_after_it_has_been_prepared() {
    with_algorithms(|| {
        let device = open(None, 512);
        let s = device.streams().compute();
        let check = |prepared: LibraryCall, call: &mut dyn FnMut() -> Result<()>| {
            calls();
            device.capture(|s| device.prepare(&prepared).and_then(|()| s.zeros::<u8>(1)))?;
            // Paged attention has one routine, which is ours, so nothing is timed.
            let is_attention = format!("{prepared:?}").contains("Attention");
            assert_eq!(calls().contains(TIMED), !is_attention, "{prepared:?}");
            call()?;
            let made = calls();
            let plans = made.contains("Heuristic") || made.contains("cudnnBackendGetAttribute");
            assert!(!plans, "{prepared:?}: {made}");
            Result::Ok(())
        };
        let (x, mut y) = (s.alloc::<bf16>(4096)?, s.alloc::<bf16>(4096)?);
        let (bias, mut wide) = (s.alloc(100)?, s.alloc::<f32>(4096)?);
        let product = square(64).transpose_b(true).scaled(2.0, 1.0);
        let bias = bias.slice(8..72)?;
        let prepared = LibraryCall::matmul::<bf16>(&product).bias().gelu();
        let epilogue = Epilogue::new().bias(&bias).gelu();
        check(prepared.byte_offsets(&[0, 0, 0, 16]), &mut || {
            s.matmul_fused(&product, &x, &x, epilogue, &mut y)
        })?;
        check(LibraryCall::matmul_to_f32::<bf16>(&product).relu(), &mut || {
            s.matmul_to_f32(&product, &x, &x, Epilogue::new().relu(), &mut wide)
        })?;
        let (narrow, scale) = (s.alloc::<F8E4M3>(4096)?, s.alloc(1)?);
        check(LibraryCall::matmul_fp8::<F8E4M3, F8E4M3, bf16>(&product), &mut || {
            s.matmul_fp8(&product, (&narrow, &scale), (&narrow, &scale), Epilogue::new(), &mut y)
        })?;
        let (bytes, mut sums) = (s.alloc(4096)?, s.alloc(4096)?);
        check(LibraryCall::matmul_i8(&square(64)), &mut || {
            s.matmul_i8(&square(64), &bytes, &bytes, &mut sums)
        })?;

        let conv = Conv2d::new([1, 64, 8, 8], [64, 64, 1, 1]);
        check(LibraryCall::conv2d::<bf16>(&conv).residual(), &mut || {
            s.conv2d_fused(&conv, &x, &x, Epilogue::new().residual(&x), &mut y)
        })?;
        check(LibraryCall::conv2d_backward_data::<bf16>(&conv), &mut || {
            s.conv2d_backward_data(&conv, &x, &x, &mut y)
        })?;
        check(LibraryCall::conv2d_backward_filter::<bf16>(&conv), &mut || {
            s.conv2d_backward_filter(&conv, &x, &x, &mut y)
        })?;

        let attention = Attention::new([1, 1, 64, 64], 256).key_heads(1);
        let (pool, lens, table) = (s.alloc(256 * 64)?, s.alloc(1)?, s.alloc(16)?);
        let prepared = LibraryCall::attention::<bf16>(&attention).query_lens().key_lens();
        check(prepared.pages(16, pool.len()), &mut || {
            let inputs = AttentionInputs::new(&x, &pool, &pool).query_lens(&lens).key_lens(&lens);
            s.attention(&attention, inputs.pages(16, &table), &mut y)
        })
    });
}

#[test]
fn a_shape_in_use_keeps_its_plan_through_tuning_and_eviction() {
    with_algorithms(|| {
        let folder = tempfile::tempdir().unwrap();
        let device = open(Some(folder.path()), 512);
        // These go to cuBLASLt, but their plans are in the smaller cache.
        let conv = |len| Conv2d::new([1, 1, 1, len], [1; 4]).layout(Layout::Nhwc);
        let convolve = |device: &Device, len| {
            let s = device.streams().compute();
            let (x, mut y) = (s.alloc::<f32>(len)?, s.alloc(len)?);
            calls();
            s.conv2d(&conv(len), &x, &x.slice(..1)?, &mut y).map(|()| calls())
        };
        let [in_use, prepared] = [300, 301];
        assert_eq!(routine(&convolve(&device, in_use)?), FIRST);
        for len in [in_use, prepared] {
            device.prepare(&LibraryCall::conv2d::<f32>(&conv(len)))?;
            assert!(calls().contains(TIMED));
        }
        assert_eq!(convolve(&device, in_use)?, FIRST);
        let evict = || (400..1430).try_for_each(|len| convolve(&device, len).map(drop));
        evict()?;
        let made = convolve(&device, in_use)?;
        assert!(made.contains("Heuristic") && made.ends_with(FIRST), "{made}");
        assert_eq!(routine(&convolve(&open(Some(folder.path()), 512), in_use)?), FASTEST);

        std::fs::remove_dir_all(folder.path().join("plans")).unwrap();
        let made = convolve(&device, prepared)?;
        assert!(made.contains("Heuristic") && made.ends_with(FASTEST), "{made}");
        Ok(())
    });
}

#[test]
fn a_full_pool_changes_a_plan_only_if_the_mode_allows_it() {
    with_algorithms(|| {
        let device = open(None, 32);
        let (s, adaptive) = (device.streams().compute(), square(16).tuning(Tuning::Adaptive));
        for product in [square(16), adaptive] {
            assert_eq!(routine(&multiply(&s, product, 16)?), FIRST);
        }
        device.synchronize().and_then(|()| device.trim())?;
        let ballast = s.alloc::<u8>(30 * MIB)?;
        let in_a_graph = device.capture(|s| multiply(s, square(16), 16)).map(|_| String::new());
        for outcome in [multiply(&s, square(16), 16), in_a_graph] {
            assert!(matches!(outcome.unwrap_err().kind(), ErrorKind::OutOfMemory { .. }));
        }
        assert_eq!(routine(&multiply(&s, adaptive, 16)?), FASTEST);
        // A new shape takes a plan that fits.
        assert_eq!(routine(&multiply(&s, square(17), 17)?), FASTEST);
        drop(ballast);
        assert_eq!(routine(&multiply(&s, square(16), 16)?), FIRST);
        assert_eq!(routine(&multiply(&s, square(17), 17)?), FASTEST);
        Ok(())
    });
}

#[test]
fn with_no_room_for_a_probe_a_call_keeps_the_plain_routine_but_prepare_fails() {
    with_algorithms(|| {
        let device = open(None, 4);
        let s = device.streams().compute();
        let ballast: Vec<_> = (0..511).map(|_| s.alloc::<u8>(8192)).collect::<Result<_>>()?;
        assert_eq!(routine(&multiply(&s, square(16), 16)?), "plain");
        let error = prepare(&device, square(17)).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::OutOfMemory { .. }), "{error}");
        drop(ballast);
        for _ in 0..100 {
            assert_eq!(routine(&multiply(&s, square(16), 16)?), "plain");
        }
        prepare(&device, square(17))?;
        assert_eq!(routine(&multiply(&s, square(17), 17)?), FASTEST);
        Ok(())
    });
}

/// Sets the state of the hook in cuBLASLt's heuristics, unless `state` is negative, and gives it.
fn hook(state: c_int) -> c_int {
    // SAFETY: this is the function's type.
    unsafe { MOCK.get::<extern "C" fn(c_int) -> c_int>(b"mock_hold_heuristic").unwrap()(state) }
}

/// Runs `meanwhile` while another thread is in the middle of preparing `product`, and gives that one's result.
fn while_preparing<T>(
    device: &Device,
    product: Matmul,
    meanwhile: impl FnOnce() -> Result<T>,
) -> Result<(T, Result<String>)> {
    let [open, armed, holding] = [0, 1, 2];
    hook(armed);
    std::thread::scope(|scope| {
        let preparing = scope.spawn(|| prepare(device, product));
        while hook(-1) != holding {
            std::thread::yield_now();
        }
        let value = meanwhile();
        hook(open);
        Ok((value?, preparing.join().unwrap()))
    })
}

#[test]
fn a_gate_that_closes_during_a_search_counts_against_no_candidate() {
    with_algorithms(|| {
        let device = open(None, 512);
        let s = device.streams().compute();
        // The gate closes once the heuristics have returned, since they may load code.
        let (gate, prepared) = while_preparing(&device, square(16), || {
            std::thread::spawn(|| {
                std::thread::sleep(std::time::Duration::from_millis(500));
                hook(0)
            });
            s.stall()
        })?;
        assert!(prepared.unwrap_err().to_string().contains("Gate"));
        drop(gate);
        prepare(&device, square(16))?;
        assert_eq!(routine(&multiply(&s, square(16), 16)?), FASTEST);
        Ok(())
    });
}

#[test]
fn other_threads_go_on_during_prepare_and_the_first_plan_to_be_found_stays() {
    with_algorithms(|| {
        let folder = tempfile::tempdir().unwrap();
        let device = open(Some(folder.path()), 512);
        let s = device.streams().compute();
        multiply(&s, square(17), 17)?;
        let ((), prepared) = while_preparing(&device, square(16), || {
            assert_eq!(multiply(&s, square(17), 17)?, FIRST);
            assert!(prepare(&device, square(18))?.contains(TIMED));
            assert_eq!(routine(&multiply(&s, square(16), 16)?), FIRST);
            Ok(())
        })?;
        prepared?;
        assert_eq!(multiply(&s, square(16), 16)?, FIRST);
        let later = open(Some(folder.path()), 512);
        assert_eq!(routine(&multiply(&later.streams().compute(), square(16), 16)?), FASTEST);
        Ok(())
    });
}

/// The call may fail, but the shape must not be left with a worse plan.
#[test]
fn a_failure_that_passes_counts_against_no_candidate() {
    with_algorithms(|| {
        let ([out_of_memory, unknown], product) = ([2, 999], square(16).tuning(Tuning::Quick));
        for status in [out_of_memory, 900, 901, 908, unknown] {
            let mut reached_the_probe = false;
            for call in 0.. {
                let device = open(None, 512);
                let s = device.streams().compute();
                let (a, mut c) = (s.alloc::<f32>(256)?, s.alloc(256)?);
                mock::fail(call, status);
                let _ = s.matmul(&product, &a, &a, &mut c);
                let failed = mock::failed();
                mock::fail(usize::MAX, 0);
                reached_the_probe |= failed == "cuGraphLaunch";
                // Without a workspace for it, an algorithm is passed over by design.
                if !(status == out_of_memory && failed.starts_with("cuMem")) {
                    let made = multiply(&s, product, 16)?;
                    assert_eq!(routine(&made), FASTEST, "after {failed} failed with {status}");
                }
                if failed.is_empty() {
                    break;
                }
            }
            assert!(reached_the_probe);
        }
        Ok(())
    });
}

#[test]
fn by_default_no_engine_that_adds_with_atomics_is_taken_even_if_it_is_stored() {
    with_driver(13000, &["-DATOMICS"], || {
        let folder = tempfile::tempdir().unwrap();
        let s = open(Some(folder.path()), 512).streams().compute();
        let (x, mut dw) = (s.alloc::<f32>(4096)?, s.alloc(4096)?);
        for (tuning, takes_it) in [(Tuning::Quick, true), (Tuning::default(), false)] {
            let conv = Conv2d::new([1, 64, 8, 8], [64, 64, 1, 1]).tuning(tuning);
            calls();
            s.conv2d_backward_filter(&conv, &x, &x, &mut dw)?;
            assert_eq!(calls().contains("cudnnBackendExecute"), takes_it);
        }
        Ok(())
    });
}
