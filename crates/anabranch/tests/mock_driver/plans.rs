//! How plans are verified, and what happens to plans and kernels that leave their caches.

use anabranch::{
    Attention, AttentionInputs, Conv2d, Device, Epilogue, F8E4M3, Grid, Matmul, Out, Result,
    Stream, Tuning, bf16,
};

use crate::common::{MIB, device, device_with};
use crate::mock::{self, calls, with_driver};

const TIMED: &str = "cuEventElapsedTime";

fn multiply(s: &Stream, product: Matmul, n: usize) -> Result<String> {
    let (a, mut c) = (s.alloc::<f32>(n * n)?, s.alloc(n * n)?);
    calls();
    s.matmul(&product, &a, &a, &mut c).map(|()| calls())
}

/// Direct launches on a second stream would slow every graph of the process down.
#[test]
fn a_search_launches_only_graphs() {
    with_driver(13000, &[], || {
        let s = device().streams().compute();
        let made = multiply(&s, Matmul::new(16, 16, 16).tuning(Tuning::Quick), 16)?;
        let (mut is_capturing, mut direct) = (false, Vec::new());
        for call in made.split(' ') {
            match call {
                "cuStreamBeginCapture_v2" | "cuStreamEndCapture" => is_capturing ^= true,
                "cuLaunchKernel" | "cublasLtMatmul" if !is_capturing => direct.push(call),
                _ => {}
            }
        }
        assert!(made.contains(TIMED) && direct == ["cublasLtMatmul"], "{made}");
        Ok(())
    });
}

#[test]
fn a_routine_that_fails_its_probe_is_neither_used_nor_stored() {
    with_driver(13000, &["-DWRONG_RESULTS"], || {
        let folder = tempfile::tempdir().unwrap();
        let s =
            device_with(|config| config.cache_dir = Some(folder.path().into())).streams().compute();
        for tuning in [Tuning::Off, Tuning::Deterministic, Tuning::Stored, Tuning::Quick] {
            let product = Matmul::new(16, 16, 16).tuning(tuning);
            assert!(multiply(&s, product, 16)?.contains("cublasLtMatmul "));
            assert_eq!(multiply(&s, product, 16)?, "cuLaunchKernel");
        }
        assert!(!folder.path().join("plans").exists());
        Ok(())
    });
}

#[test]
fn the_plans_of_convolutions_are_bounded() {
    with_driver(13000, &[], || {
        let s = device().streams().compute();
        let (x, mut y) = (s.alloc::<f32>(2000)?, s.alloc(2000)?);
        let mut convolve = |len| {
            let conv = Conv2d::new([1, 1, 1, len], [1; 4]);
            s.conv2d(&conv, &x.slice(..len)?, &x.slice(..1)?, &mut y.slice_mut(..len)?)?;
            s.synchronize()
        };
        (301..=1330).try_for_each(&mut convolve)?;
        let full = mock::alive(c"descriptor");
        (1331..1400).try_for_each(&mut convolve)?;
        assert_eq!(mock::alive(c"descriptor"), full);
        Ok(())
    });
}

fn load(device: &Device, number: usize) -> Result<anabranch::Kernel<(Out<u8>,)>> {
    device.kernel("kernel").ptx(&format!("// {number}")).load()
}

/// The mock aborts if a kernel is launched, or runs, after its module has been unloaded.
#[test]
fn unused_modules_are_bounded_and_outlive_their_work() {
    with_driver(13000, &[], || {
        let device = device();
        let s = device.streams().compute();
        let mut x = s.alloc(1)?;
        // SAFETY: the kernel does nothing.
        let mut launch =
            |s: &Stream, kernel| unsafe { s.launch(&kernel, Grid::for_len(1), (&mut x,)) };
        let (held, graph) = (load(&device, 0)?, device.capture(|s| launch(s, load(&device, 1)?))?);
        (2..600).try_for_each(|number| launch(&s, load(&device, number)?))?;
        s.synchronize()?;
        load(&device, 599)?;
        assert!(mock::alive(c"module") <= 256 + 4, "{}", mock::alive(c"module"));
        launch(&s, held)?;
        s.replay(&graph)?;
        s.synchronize()
    });
}

#[test]
fn the_pool_is_trimmed_when_the_driver_or_a_library_has_no_memory() {
    with_driver(13000, &[], || {
        let device = device();
        let s = device.streams().compute();
        let (a, mut c, mut bytes) = (s.alloc::<f32>(256)?, s.alloc(256)?, s.alloc(1)?);
        let kernel = load(&device, 0)?;
        let mut streams = Vec::new();
        let steps: [(&str, &mut dyn FnMut() -> Result<()>); 5] = [
            ("cuModuleLoadDataEx", &mut || load(&device, 1).map(drop)),
            // SAFETY: the kernel does nothing.
            ("cuLaunchKernel", &mut || unsafe {
                s.launch(&kernel, Grid::for_len(1), (&mut bytes,))
            }),
            ("cuStreamCreateWithPriority", &mut || {
                device.new_stream().map(|new| streams.push(new))
            }),
            ("cuGraphInstantiateWithFlags", &mut || device.capture(|s| s.zeros::<u8>(1)).map(drop)),
            ("cublasLtMatmul", &mut || s.matmul(&Matmul::new(16, 16, 16), &a, &a, &mut c)),
        ];
        for (function, step) in steps {
            drop(s.alloc::<u8>(64 * MIB)?);
            mock::run_out_of_memory_in(function);
            step()?;
            assert!(
                mock::failed() == function && device.memory().cached() < 64 * MIB,
                "{function}"
            );
        }
        Ok(())
    });
}

/// The stand-in aborts unless each stored tensor of the graph, and no other, is given an address.
#[test]
fn cudnn_takes_only_long_dense_attention_that_is_tuned() {
    with_driver(13000, &["-DCUDNN_VERSION=91900"], || {
        let s = device().streams().compute();
        let (pool, lens, table) = (s.alloc::<bf16>(256 * 64)?, s.alloc(1)?, s.alloc(16)?);
        for form in 0..48 {
            let [causal, has_lens, is_paged, is_tuned] = [1, 2, 4, 8].map(|bit| form & bit != 0);
            let queries = [1, 200, 256][form / 16];
            let shape = Attention::new([1, queries, 64, 64], 256).key_heads(1).causal(causal);
            let shape = if is_tuned { shape.tuning(anabranch::Tuning::Quick) } else { shape };
            let (q, mut out) = (s.alloc(queries * 64 * 64)?, s.alloc(queries * 64 * 64)?);
            let inputs = AttentionInputs::new(&q, &pool, &pool);
            let inputs = if has_lens { inputs.key_lens(&lens) } else { inputs };
            let inputs = if is_paged { inputs.pages(16, &table) } else { inputs };
            calls();
            s.attention(&shape, inputs, &mut out)?;
            s.synchronize()?;
            let (made, is_dense) = (calls(), !has_lens && !is_paged);
            assert_eq!(
                made.contains("cudnn"),
                is_tuned && is_dense && queries > 1,
                "{form}: {made}"
            );
        }
        Ok(())
    });
}

#[test]
fn a_short_product_of_a_new_shape_is_one_launch_on_a_gpu_with_tensor_cores() {
    with_driver(13000, &["-DGPUS=2", "-DCAPABILITIES=80,75"], || {
        for (index, has_tensor_cores) in [(0, true), (1, false)] {
            let device =
                device_with(|config| config.device = anabranch::DeviceSelector::Cuda(index));
            let s = device.streams().compute();
            let (a, mut c) = (s.alloc::<anabranch::f16>(256 * 256)?, s.alloc(17 * 256)?);
            for rows in 1..=17 {
                s.synchronize()?;
                calls();
                let product = Matmul::new(rows, 256, 256).transpose_b(true).strides(0, 0, 0);
                s.matmul(&product, &a, &a, &mut c)?;
                let is_own = has_tensor_cores && rows <= 16;
                assert!(rows == 1 || (calls() == "cuLaunchKernel") == is_own, "{rows} rows");
            }
        }
        Ok(())
    });
}

/// The kernels of ours that run around the library for a product in fp8.
fn kernels_around_fp8(capability: &str, k: usize, expected: usize) {
    with_driver(13000, &[capability], || {
        let s = device().streams().compute();
        let (a, scale, mut c) =
            (s.alloc::<F8E4M3>(64 * k)?, s.alloc(1)?, s.alloc::<bf16>(64 * 64)?);
        let product = Matmul::new(64, 64, k).transpose_b(true);
        for _ in 0..2 {
            calls();
            s.matmul_fp8(&product, (&a, &scale), (&a, &scale), Epilogue::new(), &mut c)?;
        }
        s.synchronize()?;
        let made = calls();
        assert!(made.split(' ').any(|call| call == "cublasLtMatmul"), "{made}");
        assert_eq!(made.matches("cuLaunchKernel").count(), expected, "{made}");
        Ok(())
    });
}

#[test]
fn fp8_goes_straight_to_the_library() {
    kernels_around_fp8("-DCAPABILITIES=90", 64, 0);
}

#[test]
fn fp8_in_ragged_rows_is_widened_first() {
    kernels_around_fp8("-DCAPABILITIES=90", 65, 3);
}

#[test]
fn so_is_any_on_an_older_gpu() {
    kernels_around_fp8("-DCAPABILITIES=80", 64, 3);
}
