//! Each call to the driver or a library fails in turn. Nothing may leak, and the device must go on working.

use std::collections::BTreeSet;

use anabranch::{
    Conv2d, Device, DeviceSelector, Epilogue, Grid, Matmul, MemoryLimit, Out, Result, Tuning,
};

use crate::common::MIB;
use crate::mock::{self, with_driver};

const OUT_OF_MEMORY: i32 = 2;
const UNKNOWN: i32 = 999;

/// Making room for automatic graphs takes hundreds of like calls, whose failure `chains` tests.
fn config() -> anabranch::Config {
    let mut config = crate::common::config();
    config.auto_graphs = false;
    config
}

/// Runs `work` once for each call that opening, using and closing a device makes, with that call
/// failing, and after each failure once more. `reached` must be among those calls.
fn fail_each_call(tuning: Tuning, reached: &[&str], work: fn(&Device) -> Result<()>) -> Result<()> {
    let mut config = config();
    (config.tuning, config.memory_limit) = (tuning, MemoryLimit::Bytes(80 * MIB));
    let mut functions = BTreeSet::new();
    for status in [OUT_OF_MEMORY, UNKNOWN] {
        for call in 0.. {
            mock::fail(call, status);
            let outcome = Device::open(config.clone()).and_then(|device| {
                let outcome = work(&device);
                let (failed, live) =
                    (mock::failed(), [device.memory().live, device.pinned_memory().live]);
                assert_eq!(live, [0; 2], "after a failure of {failed}");
                if !failed.is_empty() {
                    work(&device)
                        .unwrap_or_else(|error| panic!("after a failure of {failed}: {error}"));
                }
                outcome
            });
            let (failed, leaks) = (mock::failed(), mock::leaks());
            if let Err(error) = outcome {
                let named = !failed.is_empty() && error.to_string().contains(&failed);
                let exhausted = status == OUT_OF_MEMORY && error.to_string().contains("out of ");
                assert!(named || exhausted, "{error}, after a failure of {failed}");
            }
            // What the driver refuses to take back is all that may stay.
            let releases = ["Destroy", "Free", "Release", "Unmap", "Unload"];
            let allowed = usize::from(releases.iter().any(|verb| failed.contains(verb)));
            assert!(
                leaks.split_whitespace().count() <= allowed,
                "{leaks} leaked when {failed} failed"
            );
            if failed.is_empty() {
                println!("{call} calls failed in turn");
                break;
            }
            functions.insert(failed);
        }
    }
    assert!(reached.iter().all(|name| functions.contains(*name)), "{functions:?}");
    Ok(())
}

fn copies(device: &Device) -> Result<()> {
    let (group, values) = (device.streams(), Vec::from_iter(0..1000));
    let (x, mut large) = (group.upload().array_from(&values)?, group.upload().alloc(MIB)?);
    group.compute().with_aux(|aux| aux.copy(&x, &mut large.slice_mut(MIB - 1000..)?))?;
    drop(x);
    let _reused = device.new_stream()?.array_from(&[-1; 1000])?;
    let mut host = device.pinned(1000)?;
    group.download().copy(&large.slice(MIB - 1000..)?, &mut host)?;
    let least = group.download().min(&large)?;
    assert_eq!(*host.read()?, values);
    least.wait()?;
    drop((large, host));
    device.synchronize()?;
    device.trim()?;
    device.trim_pinned().map(drop)
}

#[test]
fn memory_and_copies_survive_any_failing_call() {
    let reached = ["cuInit", "cuMemMap", "cuMemHostAlloc", "cuEventRecord", "cuStreamWaitEvent"];
    with_driver(13000, &[], || fail_each_call(Tuning::Off, &reached, copies));
}

#[test]
fn memory_without_mapping_survives_any_failing_call() {
    with_driver(12000, &["-DNO_MAPPING"], || {
        fail_each_call(Tuning::Off, &["cuMemAlloc_v2"], copies)
    });
}

#[test]
fn kernels_graphs_and_foreign_code_survive_any_failing_call() {
    let work = |device: &Device| {
        let (a, b) = (device.new_stream()?, device.streams().compute());
        let kernel = device.kernel::<(Out<i32>,)>("kernel").cuda("source").load()?;
        let (mut x, mut host) = (a.alloc(2)?, device.pinned(2)?);
        // SAFETY: the kernel does nothing, and the foreign code enqueues nothing.
        let graph = device.capture(|s| unsafe {
            let mut temporary = s.duplicate(&x)?;
            s.launch(&kernel, Grid::for_len(1), (&mut temporary,))?;
            s.foreign("look", &x, |lent, _| lent.cublas().and_then(|_| lent.sum_descriptor()))?;
            s.copy(&temporary, &mut host)
        })?;
        a.upload(&[1, 2], &mut x)?;
        b.replay(&graph)?;
        drop(graph);
        a.host_function("swap", &mut host, |host| host.swap(0, 1))?;
        assert_eq!(*host.read()?, [2, 1]);
        Ok(())
    };
    let reached =
        ["nvrtcCompileProgram", "cuStreamEndCapture", "cuGraphLaunch", "cuLaunchHostFunc"];
    with_driver(13000, &[], || fail_each_call(Tuning::Off, &reached, work));
}

#[test]
fn tuning_a_product_survives_any_failing_call() {
    let work = |device: &Device| {
        let s = device.streams().compute();
        let (a, mut c) = (s.alloc::<f32>(256)?, s.alloc(256)?);
        s.matmul_fused(
            &Matmul::new(16, 16, 16),
            &a,
            &a,
            Epilogue::new().bias(&a.slice(..16)?),
            &mut c,
        )?;
        s.synchronize()
    };
    let reached = ["cublasLtMatmul", "cuEventElapsedTime"];
    with_driver(13000, &[], || fail_each_call(Tuning::Quick, &reached, work));
}

#[test]
fn a_convolution_survives_any_failing_call() {
    let work = |device: &Device| {
        let s = device.streams().compute();
        let (x, mut y) = (s.alloc::<f32>(18 * 18)?, s.alloc(256)?);
        s.conv2d(&Conv2d::new([1, 1, 18, 18], [1, 1, 3, 3]), &x, &x.slice(..9)?, &mut y)?;
        s.synchronize()
    };
    let reached = ["cudnnBackendFinalize", "cudnnBackendExecute"];
    with_driver(13000, &[], || fail_each_call(Tuning::Off, &reached, work));
}

#[test]
fn copies_between_gpus_survive_any_failing_call() {
    let work = |device: &Device| {
        let (here, there) = (device.streams().compute(), Device::open(config())?.new_stream()?);
        let mut x = here.array_from(&[1, 2])?;
        let y = there.duplicate(&x)?;
        here.upload(&[3, 4], &mut x)?;
        assert_eq!(here.to_vec(&here.duplicate(&y)?)?.wait()?, [1, 2]);
        Ok(())
    };
    with_driver(13000, &[], || fail_each_call(Tuning::Off, &["cuStreamWaitEvent"], work));
}

#[test]
fn copies_between_peers_survive_any_failing_call() {
    let work = |device: &Device| {
        let mut second = config();
        second.device = DeviceSelector::Cuda(1);
        let (here, there) = (device.streams().compute(), Device::open(second)?.new_stream()?);
        let (mut x, mut host) = (here.array_from(&[1, 2])?, there.device().pinned(2)?);
        let y = there.duplicate(&x)?;
        there.copy(&x, &mut host)?;
        here.upload(&[3, 4], &mut x)?;
        assert_eq!(*host.read()?, [1, 2]);
        assert_eq!(here.to_vec(&here.duplicate(&y)?)?.wait()?, [1, 2]);
        Ok(())
    };
    let reached = ["cuMemcpyPeerAsync", "cuCtxEnablePeerAccess"];
    with_driver(13000, &["-DGPUS=2"], || fail_each_call(Tuning::Off, &reached, work));
}
