//! What foreign code is lent: pointers, the stream, the context and the libraries' handles.

use std::ffi::c_void;
use std::ptr::null_mut;

use anabranch::{Array, Foreign, Probe, Result, Stream};

use crate::common::{config, device, fails, gpu, let_others_run, read, stall, streams};
use crate::raw::cu;

const CUDNN: &str = "libcudnn.so.9";

fn cublas() -> String {
    format!("libcublas.so.{}", &Probe::new(&config()).cublas_lt.unwrap().version[..2])
}

#[test]
fn foreign_code_gets_pointers_and_its_turn() -> Result<()> {
    let device = device();
    let [a, b] = streams(&device);
    let (mut x, mut y) = (a.zeros::<u8>(4)?, b.zeros::<u8>(4)?);
    stall(&a).open_soon();
    a.sequence(&mut x, 1)?;
    // SAFETY: three bytes go from one operand to the other, on the stream or on the spot.
    unsafe {
        b.foreign("copy", (&x.slice(1..)?, &mut y), |foreign, (from, to)| {
            if device.is_gpu() {
                let stream = foreign.stream()?;
                cu!(cuMemcpyAsync(to, from, 3usize, stream));
            } else {
                fails(foreign.cublas(), "");
                to.copy_from(from, 3);
            }
            fails(a.synchronize(), "cannot use a device");
            Ok(())
        })?;
    }
    assert_eq!(read(&a, &y), [2, 3, 4, 0]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_each_stream_has_its_own_handles_bound_to_it() -> Result<()> {
    let (device, cublas) = (gpu(), cublas());
    let lent = |foreign: &Foreign, ()| {
        let all = [foreign.stream()?, foreign.cublas()?, foreign.cudnn()?, foreign.cublas_lt()?];
        let [mut of_cublas, mut of_cudnn, mut context] = [null_mut(); 3];
        // SAFETY: each call stores one handle.
        unsafe {
            cu!(&cublas, cublasGetStream_v2(all[1], &raw mut of_cublas));
            cu!(CUDNN, cudnnGetStream(all[2], &raw mut of_cudnn));
            cu!(cuCtxGetCurrent(&raw mut context));
        }
        assert_eq!([of_cublas, of_cudnn, context], [all[0], all[0], device.raw_context().unwrap()]);
        Ok(all)
    };
    // SAFETY: no work is enqueued, and the handles are only compared afterwards.
    let handles = |s: &Stream| unsafe { s.foreign("look", (), lent) };
    let main = device.streams().compute();
    let (first, of_aux) = (handles(&main)?, main.with_aux(handles)?);
    assert_eq!(handles(&main)?, first);
    assert!(!first.contains(&null_mut()) && !of_aux.contains(&null_mut()));
    // cuBLASLt's handles belong to no stream, and the library may give out one for all.
    assert!((0..3).all(|at| first[at] != of_aux[at]), "{first:?} {of_aux:?}");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_cublas_work_is_ordered_and_captured() -> Result<()> {
    let (device, cublas) = (gpu(), cublas());
    let [a, b] = streams(&device);
    // SAFETY: the call scales the operand's three elements, on the handle's stream.
    let double = |s: &Stream, x: &mut Array<f32>| unsafe {
        s.foreign("double", x, |foreign, x| {
            let handle = foreign.cublas()?;
            cu!(&cublas, cublasSscal_v2(handle, 3i32, &2.0f32, x, 1i32));
            Ok(())
        })
    };
    let mut x = a.zeros(3)?;
    let graph = device.capture(|s| double(s, &mut x))?;
    double(&b, &mut x)?;
    let stalled = stall(&a);
    a.sequence(&mut x, 1.0)?;
    double(&b, &mut x)?;
    let_others_run();
    stalled.open();
    a.replay(&graph)?;
    assert_eq!(read(&b, &x), [4.0, 8.0, 12.0]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_the_sum_descriptor_adds_tensors() -> Result<()> {
    let s = gpu().streams().compute();
    let (a, b, mut c) =
        (s.array_from(&[1.0f32, 2.0])?, s.array_from(&[10.0f32, 20.0])?, s.zeros::<f32>(2)?);
    // SAFETY: the descriptor describes the two elements of each operand.
    unsafe {
        s.foreign("sum", (&a, &b, &mut c), |foreign, (a, b, c)| {
            let (cudnn, sum, mut shape) =
                (foreign.cudnn()?, foreign.sum_descriptor()?, null_mut::<c_void>());
            cu!(CUDNN, cudnnCreateTensorDescriptor(&raw mut shape));
            cu!(CUDNN, cudnnSetTensor4dDescriptor(shape, 0i32, 0i32, 1i32, 2i32, 1i32, 1i32));
            cu!(
                CUDNN,
                cudnnOpTensor(cudnn, sum, &1.0f32, shape, a, &1.0f32, shape, b, &0.0f32, shape, c)
            );
            cu!(CUDNN, cudnnDestroyTensorDescriptor(shape));
            Ok(())
        })?;
    }
    assert_eq!(read(&s, &c), [11.0, 22.0]);
    Ok(())
}
