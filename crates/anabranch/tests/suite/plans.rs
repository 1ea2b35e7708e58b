//! Shapes that NVIDIA's routines are known to get wrong, and plans in a pool that is nearly full.

use anabranch::{
    Array, Conv2d, Device, Epilogue, Grid, Layout, Matmul, MemoryLimit, Out, Result, Stream,
    Tuning, bf16, f16,
};

use crate::common::{MIB, device, device_with, gpu, read};

const MODES: [Tuning; 4] = [Tuning::Off, Tuning::Deterministic, Tuning::Stored, Tuning::Quick];

fn halves(s: &Stream, len: usize, value: f32) -> Result<Array<f16>> {
    s.full(len, f16::from_f32(value))
}

fn widened(s: &Stream, array: &Array<f16>) -> Vec<f32> {
    read(s, array).into_iter().map(f32::from).collect()
}

#[test]
fn a_bias_may_start_anywhere_in_a_flat_buffer() -> Result<()> {
    let s = device().streams().compute();
    let conv = Conv2d::new([1, 64, 56, 56], [64, 64, 3, 3]).padding([1, 1]).layout(Layout::Nhwc);
    let (x, w) = (halves(&s, 64 * 56 * 56, 1.0)?, halves(&s, 64 * 64 * 9, 1.0)?);
    let flat = halves(&s, 100, 1.0)?;
    for (tuning, start) in MODES.into_iter().flat_map(|mode| [1, 2, 4].map(|start| (mode, start))) {
        let (bias, mut y) = (flat.slice(start..start + 64)?, halves(&s, x.len(), 0.0)?);
        s.conv2d_fused(&conv.tuning(tuning), &x, &w, Epilogue::new().bias(&bias).relu(), &mut y)?;
        let y = widened(&s, &y);
        assert_eq!([y[0], y[64], y[57 * 64]], [257.0, 385.0, 577.0]);
    }
    Ok(())
}

#[test]
fn a_stride_past_the_input_leaves_no_element_unwritten() -> Result<()> {
    let s = device().streams().compute();
    let conv = Conv2d::new([2, 1, 1, 8], [3, 1, 3, 2]).stride([1, 9]).padding([1, 1]);
    let (x, w) = (s.full(16, 1.0f32)?, s.full(18, 1.0)?);
    let residual = s.array_from(&[10.0, 20.0, 30.0, 40.0, 50.0, 60.0])?;
    for tuning in MODES {
        let (conv, mut y) = (conv.dilation([1, 5]).tf32(true).tuning(tuning), s.zeros(6)?);
        s.conv2d_fused(&conv, &x, &w, Epilogue::new().residual(&residual), &mut y)?;
        assert_eq!(read(&s, &y), [11.0, 21.0, 31.0, 41.0, 51.0, 61.0]);
    }
    Ok(())
}

#[test]
fn an_alpha_of_zero_reads_no_input_and_keeps_the_epilogue() -> Result<()> {
    let s = device().streams().compute();
    let (a, b) = (s.full(512, f32::NAN)?, s.full(512_000, f32::NAN)?);
    for tuning in MODES {
        let (product, mut c) = (Matmul::new(1, 1000, 512).scaled(0.0, 1.0), s.full(1000, -1.0)?);
        s.matmul_fused(&product.tuning(tuning), &a, &b, Epilogue::new().relu(), &mut c)?;
        assert_eq!(read(&s, &c), [0.0; 1000]);
    }
    Ok(())
}

#[test]
fn strides_and_dilations_may_be_huge() -> Result<()> {
    let s = device().streams().compute();
    let w = halves(&s, 24, 1.0)?;
    for (stride, dilation) in [(1000, 1 << 30), (65_536, 1), (1000, 65_536)] {
        let conv =
            Conv2d::new([1, 4, 3, 5], [2, 4, 1, 3]).stride([stride, 1]).dilation([dilation, 1]);
        let mut dx = halves(&s, 60, 9.0)?;
        s.conv2d_backward_data(&conv, &halves(&s, 6, 1.0)?, &w, &mut dx)?;
        let channel = [&[2.0, 4.0, 6.0, 4.0, 2.0][..], &[0.0; 10]].concat();
        assert_eq!(widened(&s, &dx), channel.repeat(4));
    }
    // Only the middle tap ever meets the input.
    let (far, mut y) = ([1 << 30; 2], halves(&s, 4, 9.0)?);
    let conv = Conv2d::new([1, 1, 2, 2], [1, 1, 3, 3]).dilation(far).padding(far);
    s.conv2d(&conv, &halves(&s, 4, 3.0)?, &w.slice(..9)?, &mut y)?;
    assert_eq!(widened(&s, &y), [3.0; 4]);
    Ok(())
}

/// cuDNN's engines for these fault, abort or hang.
#[test]
fn the_input_gradient_takes_a_stride_with_a_dilation_or_a_large_one() -> Result<()> {
    let s = device().streams().compute();
    for (stride, dilation, width) in [(2, 3, 20), (3, 2, 20), (33, 1, 80), (257, 1, 600)] {
        let conv = Conv2d::new([1, 8, 1, width], [8, 8, 1, 3]).layout(Layout::Nhwc);
        let conv = conv.stride([1, stride]).dilation([1, dilation]);
        let (dy, w) = (halves(&s, conv.output_len()?, 1.0)?, halves(&s, 192, 1.0)?);
        let mut expected = vec![[0.0; 8]; width];
        for (place, tap) in (0..dy.len() / 8).flat_map(|place| (0..3).map(move |tap| (place, tap)))
        {
            expected[place * stride + tap * dilation].iter_mut().for_each(|sum| *sum += 8.0);
        }
        for tuning in MODES {
            let mut dx = halves(&s, 8 * width, 9.0)?;
            s.conv2d_backward_data(&conv.tuning(tuning), &dy, &w, &mut dx)?;
            assert_eq!(widened(&s, &dx), expected.as_flattened());
        }
    }
    Ok(())
}

#[test]
fn the_filter_gradient_takes_padding_that_is_wider_than_the_filter() -> Result<()> {
    let s = device().streams().compute();
    let conv = Conv2d::new([2, 37, 16, 110], [1, 37, 1, 1]).padding([0, 16]).layout(Layout::Nhwc);
    let (x, dy) = (s.full(2 * 37 * 16 * 110, bf16::ONE)?, s.full(conv.output_len()?, bf16::ONE)?);
    for tuning in MODES {
        let mut dw = s.zeros(37)?;
        s.conv2d_backward_filter(&conv.tuning(tuning), &dy, &x, &mut dw)?;
        assert_eq!(read(&s, &dw), [bf16::from_f32(3520.0); 37]);
    }
    Ok(())
}

/// Visiting every tap for each input would take 2⁴⁰ steps.
#[test]
#[ignore = "needs a GPU"]
fn gpu_only_the_input_gradient_of_huge_patches_visits_one_tap_each() -> Result<()> {
    let s = gpu().streams().compute();
    let conv = Conv2d::new([1, 1, 2048, 2048], [1, 1, 512, 512]).stride([512; 2]);
    let (dy, w, mut dx) = (s.full(16, 2.0f32)?, s.full(1 << 18, 3.0)?, s.zeros(1 << 22)?);
    s.conv2d_backward_data(&conv, &dy, &w, &mut dx)?;
    assert_eq!([s.min(&dx)?.wait()?, s.max(&dx)?.wait()?], [Some(6.0); 2]);
    Ok(())
}

/// The operands are too large for a probe.
#[test]
#[ignore = "needs a GPU"]
fn gpu_only_a_large_sum_is_not_rounded_before_it_is_scaled_or_added_to() -> Result<()> {
    let (s, n, k) = (gpu().streams().compute(), 65_536, 4096);
    let (a, b, mut c) = (halves(&s, k, 32.0)?, halves(&s, k * n, 1.0)?, halves(&s, n, 0.0)?);
    let (product, bias) = (Matmul::new(1, n, k).scaled(0.5, 0.0), halves(&s, n, -32_768.0)?);
    s.matmul_fused(&product, &a, &b, Epilogue::new().bias(&bias), &mut c)?;
    assert_eq!(widened(&s, &c), vec![32_768.0; n]);
    Ok(())
}

#[test]
fn a_sum_is_not_rounded_before_its_bias_is_added() -> Result<()> {
    let s = device().streams().compute();
    for (tuning, [m, n, k]) in MODES
        .into_iter()
        .flat_map(|mode| [[2, 3, 512], [16, 64, 4096], [1, 1000, 512]].map(|shape| (mode, shape)))
    {
        let (a, b) = (halves(&s, m * k, 65_536.0 / k as f32)?, halves(&s, k * n, 1.0)?);
        let (bias, mut c) = (halves(&s, n, -32_768.0)?, halves(&s, m * n, 0.0)?);
        s.matmul_fused(
            &Matmul::new(m, n, k).tuning(tuning),
            &a,
            &b,
            Epilogue::new().bias(&bias),
            &mut c,
        )?;
        assert_eq!(widened(&s, &c), vec![32_768.0; m * n]);
    }
    Ok(())
}

#[test]
fn an_outer_product_is_not_rounded_between_its_two_addends() -> Result<()> {
    let s = device().streams().compute();
    let (a, b) = (halves(&s, 1, 0.75)?, halves(&s, 256, 1.0 + 0.5f32.powi(10))?);
    let (bias, residual) = (halves(&s, 256, -64.75)?, halves(&s, 256, 64.0)?);
    for tuning in MODES {
        let (epilogue, mut c) = (Epilogue::new().bias(&bias).residual(&residual), s.zeros(256)?);
        s.matmul_fused(&Matmul::new(1, 256, 1).tuning(tuning), &a, &b, epilogue, &mut c)?;
        assert_eq!(widened(&s, &c), [0.75 * 0.5f32.powi(10); 256]);
    }
    Ok(())
}

/// The operands take 128 MiB on a GPU. The CPU gets a smaller batch, to save time.
#[test]
fn a_convolution_runs_in_whatever_memory_its_operands_leave() -> Result<()> {
    for (limit, captured) in [(160, false), (160, true), (600, false), (600, true)] {
        let device = device_with(|config| config.memory_limit = MemoryLimit::Bytes(limit * MIB));
        let (s, batch) = (device.streams().compute(), if device.is_gpu() { 32 } else { 1 });
        let conv = Conv2d::new([batch, 64, 128, 128], [64, 64, 3, 3]).tuning(Tuning::Adaptive);
        let (x, w) = (halves(&s, batch * MIB, 1.0)?, halves(&s, 64 * 64 * 9, 1.0)?);
        let mut y = s.alloc(conv.output_len()?)?;
        s.conv2d(&conv, &x, &w, &mut y)?;
        s.fill(&mut y, f16::ZERO)?;
        // In a capture the pool fills after the call, which has by then been given a workspace.
        let fill_pool = || {
            device
                .streams()
                .upload()
                .alloc::<u8>(device.memory().limit - device.memory().live - 8 * MIB)
        };
        let _ballast = if captured {
            let mut ballast = None;
            let graph = device.capture(|s| {
                s.conv2d(&conv, &x, &w, &mut y)?;
                ballast = Some(std::thread::scope(|scope| scope.spawn(fill_pool).join().unwrap())?);
                Ok(())
            })?;
            s.replay(&graph).map(|()| ballast)?
        } else {
            let ballast = fill_pool()?;
            s.conv2d(&conv, &x, &w, &mut y).map(|()| Some(ballast))?
        };
        assert_eq!([s.min(&y)?.wait()?, s.max(&y)?.wait()?], [Some(f16::from_f32(576.0)); 2]);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU with 12 GiB"]
fn gpu_only_tuning_takes_little_memory_for_huge_operands() -> Result<()> {
    let device = gpu();
    let s = device.streams().compute();
    let conv =
        Conv2d::new([144, 64, 512, 512], [64, 64, 3, 3]).padding([1, 1]).layout(Layout::Nhwc);
    let (x, w) = (halves(&s, 144 * 16 * MIB, 1.0)?, halves(&s, 64 * 64 * 9, 1.0)?);
    let (mut y, operands) = (halves(&s, x.len(), 0.0)?, device.memory().live);
    s.conv2d(&conv.tuning(Tuning::Quick), &x, &w, &mut y)?;
    assert_eq!(
        [s.min(&y)?.wait()?, s.max(&y)?.wait()?],
        [256.0, 576.0].map(|n| Some(f16::from_f32(n)))
    );
    assert!(device.memory().peak_live < operands + 3072 * MIB, "{:?}", device.memory());
    Ok(())
}

#[test]
#[ignore = "needs 9 GiB"]
fn large_memory_leading_dimensions_go_past_32_bits() -> Result<()> {
    let (s, leading) = (device().streams().compute(), (1 << 32) + 8);
    let (mut far, b, mut c) = (s.alloc(leading + 64)?, halves(&s, 64 * 64, 1.0)?, s.alloc(128)?);
    s.fill(&mut far.slice_mut(..64)?, f16::ONE)?;
    s.fill(&mut far.slice_mut(leading..)?, f16::NEG_ONE)?;
    s.matmul(&Matmul::new(2, 64, 64).leading(leading, 64, 64), &far, &b, &mut c)?;
    assert_eq!(widened(&s, &c), [[64.0; 64], [-64.0; 64]].concat());
    s.matmul(&Matmul::new(2, 64, 64).leading(64, 64, leading), &c, &b, &mut far)?;
    assert_eq!(read(&s, &far.slice(leading..)?), [f16::from_f32(-4096.0); 64]);
    Ok(())
}

/// Takes all the memory that the driver has left, and leaves it in the pool's cache.
fn cache_everything(device: &Device) {
    let (s, mut held, mut bytes) = (device.streams().compute(), Vec::new(), 1 << 36);
    while bytes >= 2 * MIB {
        match s.alloc::<u8>(bytes) {
            Ok(array) => held.push(array),
            Err(_) => bytes /= 2,
        }
    }
}

#[test]
#[ignore = "takes all of a GPU's memory"]
fn gpu_only_whole_card_the_pool_makes_room_for_the_driver_and_the_libraries() -> Result<()> {
    let device = gpu();
    let s = device.streams().compute();
    let (x, mut y) = (s.full(4096, 1.0f32)?, s.zeros(4096)?);
    let source = r#"__device__ float table[64 << 20];
        extern "C" __global__ void copy(float* y) { y[0] = table[0] += 5; }"#;
    cache_everything(&device);
    let kernel = device.kernel::<(Out<f32>,)>("copy").cuda(source).load()?;
    // SAFETY: the kernel writes one element.
    unsafe { s.launch(&kernel, Grid::linear(1, 1), (&mut y,))? };
    assert_eq!(read(&s, &y)[0], 5.0);
    cache_everything(&device);
    s.matmul(&Matmul::new(64, 64, 64), &x, &x, &mut y)?;
    assert_eq!(read(&s, &y), [64.0; 4096]);
    cache_everything(&device);
    s.conv2d(&Conv2d::new([1, 64, 8, 8], [64, 64, 1, 1]), &x, &x, &mut y)?;
    assert_eq!(read(&s, &y), [64.0; 4096]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_a_graph_outlives_the_eviction_of_its_plan() -> Result<()> {
    let device = gpu();
    let s = device.streams().compute();
    let (x, w, mut y) = (s.full(16_000, 1.0f32)?, s.full(192, 1.0)?, s.zeros(16_000)?);
    let mut convolve = |s: &Stream, len: usize| {
        let conv = Conv2d::new([1, 8, 1, len], [8, 8, 1, 3]);
        s.conv2d(&conv, &x.slice(..8 * len)?, &w, &mut y.slice_mut(..8 * (len - 2))?)
    };
    let graph = device.capture(|s| convolve(s, 2000))?;
    (3..1100).try_for_each(|len| convolve(&s, len).and_then(|()| s.replay(&graph)))?;
    s.fill(&mut y, 0.0)?;
    s.replay(&graph)?;
    drop(graph);
    assert!(read(&s, &y.slice(..8 * 1998)?).iter().all(|sum| (sum - 24.0).abs() < 1e-4));
    Ok(())
}
