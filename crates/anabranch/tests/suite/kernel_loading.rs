//! What either device finds out from a kernel's code before it runs it.

use anabranch::{
    CpuKernels, Device, Dynamic, DynamicArguments, ErrorKind, Grid, In, InPaged, Optional, Ordered,
    Out, Result,
};

use crate::common::{device, device_with, fails, read};

/// Copies one word from `x` to `y`, on line 7.
const COPY: &str = ".version 7.0
.target sm_52
.address_size 64
.visible .entry copy_word(.param .u64 x, .param .u64 y) {
    .reg .b32 %word; .reg .b64 %x, %y;
    ld.param.u64 %x, [x]; ld.param.u64 %y, [y]; ld.u32 %word, [%x];
    st.u32 [%y], %word;
}
";

/// The parameter and the line for which a kernel was refused.
#[track_caller]
fn written<T>(result: Result<T>) -> (usize, String) {
    match fails(result, "may only read it").kind() {
        ErrorKind::KernelWritesInput { parameter, line, .. } => (*parameter, line.clone()),
        other => panic!("{other}"),
    }
}

#[test]
fn a_kernel_that_writes_an_input_is_refused_with_the_line() -> Result<()> {
    let device = device();
    macro_rules! load {
        ($($parameter:ty),*) => {
            device.kernel::<($($parameter,)*)>("copy_word").ptx(COPY).load()
        };
    }
    let line = || "PTX line 7".to_owned();
    assert_eq!(written(load!(In<i32>, In<i32>)), (1, line()));
    assert_eq!(written(load!(Out<i32>, InPaged<i32>)), (1, line()));
    assert_eq!(written(load!(Ordered<Out<i32>>, In<i32>, Optional<In<i32>>)), (2, line()));
    load!(In<i32>, Ordered<In<i32>>, Optional<Out<i32>>)?;
    load!(In<i32>, u64).map(drop)
}

#[test]
fn a_dynamic_kernel_is_refused_at_the_launch_and_the_device_goes_on() -> Result<()> {
    let s = device().streams().compute();
    let kernel = s.device().kernel::<Dynamic>("copy_word").ptx(COPY).load()?;
    let (x, mut y) = (s.full(1, 7)?, s.zeros::<i32>(1)?);
    // SAFETY: the kernel copies the one element, unless it is refused.
    let launch = |list: &DynamicArguments| unsafe { s.launch(&kernel, Grid::linear(1, 1), list) };
    let refused =
        launch(DynamicArguments::new().ordered_read(x.view()).read(x.view()).read(y.view()));
    assert_eq!(written(refused), (2, "PTX line 7".into()));
    launch(DynamicArguments::new().read(x.view()).write(y.view_mut()))?;
    assert_eq!(read(&s, &y), [7]);
    Ok(())
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_the_line_of_a_store_is_the_source_s_also_from_the_cache() {
    let source = "extern \"C\" __global__ void clear(const int* x) {
        ((int*)x)[threadIdx.x] = 0;
    }";
    let cache = tempfile::tempdir().unwrap();
    for _ in 0..2 {
        let device = device_with(|config| {
            (config.cache_dir, config.cpu_kernels) = (Some(cache.path().into()), CpuKernels::Ptx);
        });
        let refused = device.kernel::<(In<i32>,)>("clear").cuda(source).load();
        assert_eq!(written(refused), (0, "<source>:2".into()));
    }
}

fn copy_with(device: &Device, ptx: &str) -> Result<Vec<i32>> {
    let kernel = device.kernel::<(In<i32>, Out<i32>)>("copy_word").ptx(ptx).load()?;
    let s = device.streams().compute();
    let (x, mut y) = (s.full(1, 7)?, s.zeros(1)?);
    // SAFETY: the kernel copies the one element.
    unsafe { s.launch(&kernel, Grid::linear(1, 1), (&x, &mut y))? };
    Ok(read(&s, &y))
}

#[test]
fn odd_characters_get_the_same_verdict_on_either_device() -> Result<()> {
    let device = device();
    let commented = COPY.replace("sm_52", "sm_52 // Größe → 4 字节").replace("{\n", "{ /* é */\n");
    for ptx in [
        format!("\u{feff}{commented}"),
        format!("{COPY}.file 1 \"/home/josé/noyau.cu\"\n"),
        format!("{COPY}\x0b\x0c\x1a\0"),
        commented.replace('\n', "\r\n"),
        commented.replace('\n', "\r"),
    ] {
        assert_eq!(copy_with(&device, &ptx)?, [7], "{ptx:?}");
        let refused = device.kernel::<(In<i32>, In<i32>)>("copy_word").ptx(&ptx).load();
        assert_eq!(written(refused).1, "PTX line 7");
    }
    // The character is in a function that the kernel does not use.
    let stray = format!("{COPY}.func unused() {{\u{a0}ret; }}");
    let error = fails(copy_with(&device, &stray), "PTX line 9: the character U+00A0");
    assert!(matches!(error.kind(), ErrorKind::Compile { .. }));
    Ok(())
}
