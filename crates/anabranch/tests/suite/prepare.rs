//! Planning ahead of use, and that a shape keeps its bits.

use anabranch::{
    Array, Attention, Conv2d, ErrorKind, LibraryCall, Matmul, Result, Stream, Tuning, bf16,
};

use crate::common::{device, device_with, read};

/// Values whose sums depend on the order of their terms.
fn values(s: &Stream, len: usize) -> Result<Array<bf16>> {
    let value =
        |at: usize| bf16::from_f32((at.wrapping_mul(2_654_435_761) % 1999) as f32 / 999.0 - 1.0);
    s.array_from(&(0..len).map(value).collect::<Vec<_>>())
}

#[test]
fn a_product_keeps_its_bits_when_it_is_hot_captured_or_prepared() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let device = device_with(|config| {
        (config.tuning, config.cache_dir) = (Tuning::default(), Some(folder.path().into()));
    });
    let ([m, n, k], repeats) =
        if device.is_gpu() { ([48, 4096, 14_336], 10_000) } else { ([8, 32, 64], 20) };
    let (s, product) = (device.streams().compute(), Matmul::new(m, n, k).transpose_b(true));
    let (a, b, mut c) = (values(&s, m * k)?, values(&s, n * k)?, s.alloc(m * n)?);
    s.matmul(&product, &a, &b, &mut c)?;
    let first = read(&s, &c);

    (0..repeats).try_for_each(|_| s.matmul(&product, &a, &b, &mut c))?;
    assert!(read(&s, &c) == first);
    device.prepare(&LibraryCall::matmul::<bf16>(&product))?;
    s.matmul(&product, &a, &b, &mut c)?;
    assert!(read(&s, &c) == first);
    s.fill(&mut c, bf16::ZERO)?;
    s.replay(&device.capture(|s| s.matmul(&product, &a, &b, &mut c))?)?;
    assert!(read(&s, &c) == first);
    Ok(())
}

#[test]
fn threads_may_prepare_during_a_capture_which_records_none_of_it() -> Result<()> {
    let device = device_with(|config| config.tuning = Tuning::default());
    let (s, product) = (device.streams().compute(), Matmul::new(64, 64, 64));
    let conv = Conv2d::new([1, 64, 8, 8], [64, 64, 1, 1]);
    let (x, mut y) = (s.full(4096, 1.0f32)?, s.zeros(4096)?);
    let calls = [LibraryCall::matmul::<f32>(&product), LibraryCall::conv2d::<f32>(&conv)];
    let prepare = || calls.iter().try_for_each(|call| device.prepare(call));
    let graph = device.capture(|s| {
        let operations = device.counters().operations;
        std::thread::scope(|scope| {
            let other = scope.spawn(prepare);
            prepare().and(other.join().unwrap())
        })?;
        assert_eq!(device.counters().operations, operations);
        s.matmul(&product, &x, &x, &mut y)
    })?;
    s.replay(&graph)?;
    assert_eq!(read(&s, &y), [64.0; 4096]);
    s.fill(&mut y, 0.0)?;
    s.conv2d(&conv, &x, &x, &mut y)?;
    assert_eq!(read(&s, &y), [64.0; 4096]);
    Ok(())
}

#[test]
fn prepare_refuses_what_no_call_could_be() -> Result<()> {
    let (device, product) = (device(), Matmul::new(16, 16, 16));
    let (conv, attention) = (Conv2d::new([1, 4, 8, 8], [4, 4, 3, 3]), Attention::new([1; 4], 16));
    let huge = Matmul::new(usize::MAX, usize::MAX, 2);
    for (call, words) in [
        (LibraryCall::matmul::<f32>(&product.leading(8, 16, 16)), "a leading dimension of 8"),
        (LibraryCall::matmul::<f32>(&huge), "over 1 TiB"),
        (LibraryCall::matmul::<f32>(&product).key_lens(), "only attention"),
        (LibraryCall::matmul::<f32>(&product).byte_offsets(&[0; 4]), "3 operands, but 4 offsets"),
        (LibraryCall::matmul::<f32>(&product).byte_offsets(&[0, 2]), "an element's 4 bytes"),
        (LibraryCall::matmul_i8(&product.scaled(2.0, 0.0)), "must be 0 or 1"),
        (LibraryCall::matmul_i8(&product).relu(), "epilogue"),
        (LibraryCall::conv2d::<f32>(&conv.groups(3)), "groups"),
        (LibraryCall::conv2d_backward_data::<f32>(&conv).bias(), "epilogue"),
        (LibraryCall::attention::<f32>(&attention.key_heads(2)), "2 heads of keys"),
        (LibraryCall::attention::<f32>(&attention).pages(16, 17), "whole pages of 16"),
        (LibraryCall::attention::<f32>(&attention).residual(), "epilogue"),
    ] {
        let error = device.prepare(&call).unwrap_err();
        let is_typed = matches!(error.kind(), ErrorKind::InvalidArgument { .. });
        assert!(is_typed && error.to_string().contains(words), "{call:?}: {error}");
    }
    let no_images = Conv2d::new([0, 4, 8, 8], [4, 4, 3, 3]);
    device.prepare(&LibraryCall::conv2d_backward_filter::<f32>(&no_images))?;
    device.prepare(&LibraryCall::matmul::<f32>(&Matmul::new(0, 16, 16)))
}
