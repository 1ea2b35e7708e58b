//! What foreign code is lent: pointers, the stream, the context and the libraries' handles.

use std::ffi::c_void;
use std::ptr::null_mut;

use anabranch::{Array, Foreign, Probe, Result, Stream};
use libloading::Library;

use crate::common::{config, device, fails, gpu, let_others_run, read, stall, streams};

type Handle = *mut c_void;

/// Calls a function of a loaded library, and checks its status.
macro_rules! call {
    ($library:expr, $name:ident($($value:expr => $type:ty),*)) => {{
        let library = Library::new($library).unwrap();
        let function = library.get::<unsafe extern "C" fn($($type),*) -> i32>(stringify!($name).as_bytes());
        assert_eq!(function.unwrap()($($value),*), 0, stringify!($name));
    }};
}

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
                call!("libcuda.so.1", cuMemcpyAsync(to => *mut u8, from => *const u8, 3 => usize, stream => Handle));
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
            call!(&cublas, cublasGetStream_v2(all[1] => Handle, &mut of_cublas => *mut Handle));
            call!(CUDNN, cudnnGetStream(all[2] => Handle, &mut of_cudnn => *mut Handle));
            call!("libcuda.so.1", cuCtxGetCurrent(&mut context => *mut Handle));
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
            call!(&cublas, cublasSscal_v2(handle => Handle, 3 => i32, &2.0 => *const f32, x => *mut f32, 1 => i32));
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
        (s.array_from(&[1.0f32, 2.0])?, s.array_from(&[10.0f32, 20.0])?, s.zeros(2)?);
    // SAFETY: the descriptor describes the two elements of each operand.
    unsafe {
        s.foreign("sum", (&a, &b, &mut c), |foreign, (a, b, c)| {
            let (cudnn, sum, mut shape) = (foreign.cudnn()?, foreign.sum_descriptor()?, null_mut());
            call!(CUDNN, cudnnCreateTensorDescriptor(&mut shape => *mut Handle));
            call!(CUDNN, cudnnSetTensor4dDescriptor(
                shape => Handle, 0 => i32, 0 => i32, 1 => i32, 2 => i32, 1 => i32, 1 => i32
            ));
            call!(CUDNN, cudnnOpTensor(
                cudnn => Handle, sum => Handle,
                &1.0 => *const f32, shape => Handle, a => *const f32,
                &1.0 => *const f32, shape => Handle, b => *const f32,
                &0.0 => *const f32, shape => Handle, c => *mut f32
            ));
            call!(CUDNN, cudnnDestroyTensorDescriptor(shape => Handle));
            Ok(())
        })?;
    }
    assert_eq!(read(&s, &c), [11.0, 22.0]);
    Ok(())
}
