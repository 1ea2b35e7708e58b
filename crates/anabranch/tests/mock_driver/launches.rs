//! Cooperative, clustered and early launches, and tensor maps.

use anabranch::{
    Device, ErrorKind, Grid, In, InMap, Kernel, KernelBuilder, Out, Result, TensorMap,
};

use crate::common::{device, fails};
use crate::mock::{calls, with_driver};

fn plain(device: &Device) -> KernelBuilder<'_, (Out<i32>,)> {
    device
        .kernel("k")
        .ptx(".version 7.0 .target sm_52 .address_size 64 .entry k(.param .u64 x) { ret; }")
}

fn mapped(device: &Device) -> Result<Kernel<(InMap<f32>,)>> {
    let ptx = ".version 7.0 .target sm_52 .address_size 64 .entry k(.param .align 64 .b8 x[128]) { ret; }";
    device.kernel("k").ptx(ptx).load()
}

#[test]
fn each_launch_has_its_attributes_eagerly_and_in_a_graph() {
    with_driver(13000, &[], || {
        let device = device();
        let (s, grid) = (device.streams().compute(), Grid::new([4, 2, 1], [32, 1, 1]));
        let mut x = s.zeros(1)?;
        // SAFETY: the kernel does nothing.
        let early = unsafe { plain(&device).start_early() };
        for (kernel, attributes) in [
            (plain(&device).cooperative().load()?, "cooperative"),
            (early.clusters([2, 2, 1]).load()?, "programmatic cluster"),
        ] {
            let expected = format!("cuLaunchKernelEx {attributes}");
            // SAFETY: as above.
            let mut launch =
                |s: &_| unsafe { anabranch::Stream::launch(s, &kernel, grid, (&mut x,)) };
            for _ in 0..100 {
                launch(&s)?;
                assert!(calls().contains(&expected));
            }
            let graph = device.capture(launch)?;
            assert!(calls().contains(&expected));
            s.replay(&graph)?;
        }
        s.synchronize()
    });
}

#[test]
fn the_driver_gets_plain_ascii_and_no_non_coherent_load_after_a_wait() {
    let ptx = ".version 7.8 .target sm_90 .address_size 64 // Größe
        .entry other() { ret; }
        .entry k(.param .u64 x, .param .u64 y) {
            .reg .b32 %word; .reg .b64 %x, %y; ld.param.u64 %x, [x]; ld.param.u64 %y, [y];
            griddepcontrol.wait; ld.global.nc.u32 %word, [%x]; st.global.u32 [%y], %word; ret;
        }";
    with_driver(13000, &[], || {
        let device = device();
        // SAFETY: the kernel waits before it touches its operands.
        unsafe { device.kernel::<(In<i32>, Out<i32>)>("k").ptx(ptx).start_early() }.load()?;
        let log = calls();
        assert!(log.contains("coherent") && !log.contains("late_load"), "{log}");
        // The kernels share one module, and so would share its variables.
        device.kernel::<()>("other").ptx(ptx).load()?;
        assert!(!calls().contains("cuModuleLoadDataEx"));
        let refused = device.kernel::<(In<i32>, In<i32>)>("k").ptx(ptx).load();
        fails(refused, "kernel k writes parameter 1 at PTX line 5");
        Ok(())
    });
}

#[test]
fn a_map_is_encoded_with_the_address_that_a_graph_gives_its_temporary() {
    with_driver(13000, &[], || {
        let device = device();
        let kernel = mapped(&device)?;
        let map = TensorMap::new([60, 7, 2], [32, 4, 1]).strides([1, 64, 512]).swizzle(128);
        // SAFETY: the kernel does nothing.
        let graph = device.capture(|s| unsafe {
            s.launch(&kernel, Grid::linear(1, 1), (map.of(&s.alloc::<f32>(1024)?)?,))
        })?;
        assert_eq!(graph.temporary_bytes(), 4096);
        assert!(calls().contains("cuTensorMapEncodeTiled"));
        Ok(())
    });
}

#[test]
fn an_older_gpu_says_what_it_lacks() {
    with_driver(13000, &["-DCAPABILITIES=80"], || {
        let (device, lack) = (device(), "needs compute capability 9.0, but Mock 0 has 8.0");
        let (s, map) = (device.streams().compute(), TensorMap::new([4], [4]));
        let x = s.zeros(4)?;
        // SAFETY: the kernels do nothing.
        let errors = unsafe {
            [
                fails(plain(&device).clusters([2, 1, 1]).load(), lack),
                fails(plain(&device).start_early().load(), lack),
                fails(s.launch(&mapped(&device)?, Grid::linear(1, 1), (map.of(&x)?,)), lack),
            ]
        };
        assert!(errors.iter().all(|error| matches!(error.kind(), ErrorKind::Unsupported { .. })));
        s.synchronize()
    });
}

#[test]
fn so_does_an_older_driver() {
    with_driver(12000, &[], || {
        let device = device();
        // SAFETY: the kernel does nothing.
        fails(unsafe { plain(&device).start_early() }.load(), "needs a driver for CUDA 12.3");
        Ok(())
    });
}
