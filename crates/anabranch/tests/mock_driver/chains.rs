//! What automatic graphs ask of the driver, and what happens when it refuses.

use anabranch::{Array, Device, Grid, Kernel, Matmul, Out, Result, Stream};

use crate::common::{device, read};
use crate::mock::{self, calls, count, with_driver};

/// A loop of copies, which the stand-in really does, and of launches, on changing addresses.
struct Looper {
    stream: Stream,
    kernel: Kernel<(Out<i32>,)>,
    table: Array<i32>,
    passes: usize,
}

impl Looper {
    fn new(device: &Device) -> Result<Self> {
        let stream = device.streams().compute();
        let table = stream.array_from(&Vec::from_iter(0..100))?;
        Ok(Self { kernel: device.kernel("k").ptx("").load()?, stream, table, passes: 0 })
    }

    /// Gives the calls that the pass made, and checks its result.
    fn pass(&mut self) -> Result<String> {
        self.passes += 1;
        let (s, start) = (&self.stream, self.passes % 90);
        let mut x = s.alloc(100)?;
        s.synchronize()?;
        calls();
        for at in [start, start + 1] {
            s.copy(&self.table.slice(at..at + 1)?, &mut x.slice_mut(at - start..at - start + 1)?)?;
            // SAFETY: the stand-in's kernel does nothing.
            unsafe { s.launch(&self.kernel, Grid::for_len(1), (&mut x.slice_mut(at..)?,))? };
        }
        let made = calls();
        assert_eq!(read(s, &x.slice(..2)?), [start as i32, start as i32 + 1]);
        Ok(made)
    }

    /// The calls of the first pass that calls `function`. A pass that is too slow is issued eagerly.
    fn pass_that_calls(&mut self, function: &str) -> Result<String> {
        let mut passes = std::iter::repeat_with(|| self.pass()).take(100_000);
        passes.find(|made| !made.as_ref().is_ok_and(|made| !made.contains(function))).unwrap()
    }
}

#[test]
fn a_replay_patches_each_step_that_changed_and_launches_once() {
    with_driver(13000, &[], || {
        let mut looper = Looper::new(&device())?;
        let patches = "cuGraphExecKernelNodeSetParams_v2 ".repeat(4);
        assert_eq!(looper.pass_that_calls("SetParams")?, patches + "cuGraphLaunch");
        drop(looper);
        assert_eq!(mock::leaks(), "");
        Ok(())
    });
}

#[test]
fn a_run_is_issued_eagerly_if_its_graph_cannot_be_built_patched_or_launched() {
    with_driver(13000, &[], || {
        for function in [
            "cuGraphCreate",
            "cuGraphAddKernelNode_v2",
            "cuGraphInstantiateWithFlags",
            "cuGraphExecKernelNodeSetParams_v2",
            "cuGraphLaunch",
        ] {
            let mut looper = Looper::new(&device())?;
            mock::run_out_of_memory_in(function);
            let made = looper.pass_that_calls(function)?;
            assert_eq!(mock::failed(), function);
            assert!(made.ends_with(&"cuMemcpyAsync cuLaunchKernel ".repeat(2).trim()), "{made}");
            assert!(looper.pass_that_calls("SetParams")?.ends_with("cuGraphLaunch"));
            drop(looper);
            assert_eq!(mock::leaks(), "", "after a failure of {function}");
        }
        Ok(())
    });
}

#[test]
fn a_kernel_that_starts_early_gets_a_programmatic_edge_from_the_kernel_before() {
    with_driver(13000, &[], || {
        let device = device();
        let named = || device.kernel::<(Out<i32>,)>("k").ptx("");
        // SAFETY: the stand-in's kernel does nothing.
        let (plain, early) = (named().load()?, unsafe { named().start_early() }.load()?);
        let s = device.streams().compute();
        let mut x = s.zeros(1)?;
        let pass = |_| {
            s.add_scalar(&mut x, 1).unwrap();
            for kernel in [&early, &plain, &early] {
                // SAFETY: as above.
                unsafe { s.launch(kernel, Grid::for_len(1), (&mut x,)).unwrap() };
            }
            s.synchronize().unwrap();
            Some(calls()).filter(|made| made.contains("cuGraphLaunch"))
        };
        let (made, node) = ((0..100_000).find_map(pass).unwrap(), "cuGraphAddKernelNode_v2");
        let end = format!("{node} {node} cuGraphAddDependencies_v2 ").repeat(2);
        assert!(made.contains(&end), "{made}");
        Ok(())
    });
}

/// A loop of products, of which the last has this many rows, and a factor that changes.
fn products(s: &Stream, rows: usize, pass: usize) -> Result<String> {
    let (a, mut c) = (s.alloc::<f32>(4096)?, s.alloc::<f32>(4096)?);
    s.synchronize()?;
    calls();
    for (rows, alpha) in [(8, 2.0), (8, 2.0), (8, 2.0), (rows, 2.0 + pass as f32)] {
        let product = Matmul::new(rows, 64, 64).scaled(alpha, 0.0);
        s.matmul(&product, &a.slice(..rows * 64)?, &a, &mut c.slice_mut(..rows * 64)?)?;
    }
    Ok(calls())
}

/// The stand-in aborts if a patch changes a kernel.
#[test]
fn a_library_call_is_patched_within_its_plan_and_never_across_plans() {
    with_driver(13000, &[], || {
        let s = device().streams().compute();
        for rows in [5, 8, 5, 7] {
            let mut passes = (0..100_000).map(|pass| products(&s, rows, pass).unwrap());
            assert!(passes.any(|made| made.contains("cuGraphExecChildGraphNodeSetParams")));
        }
        Ok(())
    });
}

#[test]
fn products_are_issued_eagerly_if_they_cannot_be_recorded_or_patched() {
    with_driver(13000, &[], || {
        for function in [
            "cuStreamBeginCapture_v2",
            "cuStreamEndCapture",
            "cuGraphKernelNodeSetParams_v2",
            "cuGraphAddChildGraphNode",
            "cuGraphExecChildGraphNodeSetParams",
        ] {
            let s = device().streams().compute();
            products(&s, 8, 0)?;
            mock::run_out_of_memory_in(function);
            let mut passes = (0..100_000).map(|pass| products(&s, 8, pass).unwrap());
            let made = passes.find(|made| made.contains(function)).unwrap();
            assert!(made.ends_with("cublasLtMatmul") && !made.contains("cuGraphLaunch"), "{made}");
            assert!(passes.any(|made| made.ends_with("cuGraphLaunch")), "after {function}");
            drop(s);
            assert_eq!(mock::leaks(), "", "after a failure of {function}");
        }
        Ok(())
    });
}

#[test]
fn graphs_are_bounded_for_the_device_and_building_them_never_makes_the_driver_wait() {
    with_driver(13000, &[], || {
        let device = device();
        let streams = Vec::from_iter((0..100).map(|_| device.new_stream().unwrap()));
        let (growths, idle) = (count("mock_slot_growths"), mock::alive(c"executable"));
        for s in &streams {
            let mut x = s.zeros::<u8>(1)?;
            let goal = device.counters().graphs_built + 4;
            while device.counters().graphs_built < goal {
                s.synchronize()?;
                (0..60).try_for_each(|_| s.add_scalar(&mut x, 1))?;
            }
        }
        assert_eq!(count("mock_slot_growths"), growths);
        assert!(mock::alive(c"executable") <= idle);
        assert!((25 << 20..50 << 20).contains(&device.memory().auto_graphs));
        device.trim()?;
        assert_eq!((device.memory().auto_graphs, mock::alive(c"executable")), (0, 0));
        Ok(())
    });
}

#[test]
fn a_device_that_finds_no_room_for_graphs_still_builds_them() {
    with_driver(13000, &[], || {
        for function in ["cuGraphCreate", "cuGraphInstantiateWithFlags"] {
            mock::run_out_of_memory_in(function);
            let mut looper = Looper::new(&device())?;
            assert_eq!(mock::failed(), function);
            looper.pass_that_calls("cuGraphLaunch")?;
            drop(looper);
            assert_eq!(mock::leaks(), "");
        }
        Ok(())
    });
}
