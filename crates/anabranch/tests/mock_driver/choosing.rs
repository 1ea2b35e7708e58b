//! Which of several installed copies of a library is taken, and what the user is told if none will do.

use std::path::Path;

use anabranch::{Device, DeviceSelector, Out, Probe, Result};

use crate::common::{config, device, device_with, fails};
use crate::installations::{Installation, assert_advises, assert_loaded, convolve, is_refused};
use crate::mock::{calls, compile, with_driver, with_variables};

/// Runs `body` with the libraries that `install` puts in `new`, for CUDA 13, and in `old`, for CUDA 12.
/// They are searched in that order, and the loader knows `on_loaders_path`.
fn with_both(
    (driver, capabilities): (u32, &str),
    on_loaders_path: &str,
    install: impl FnOnce(&Installation, &Installation),
    body: impl FnOnce(Probe) -> Result<()>,
) {
    let install = |root: &Path| {
        compile(root, driver, &["-DGPUS=2", &format!("-DCAPABILITIES={capabilities}")]);
        install(
            &Installation { root, folder: "new", cuda: 13 },
            &Installation { root, folder: "old", cuda: 12 },
        );
    };
    let loader = format!("@:@/{on_loaders_path}");
    let variables = [("ANABRANCH_LIBRARY_PATH", "@/new:@/old"), ("LD_LIBRARY_PATH", &loader)];
    with_variables(&variables, install, || body(Probe::new(&config())));
}

fn everything(new: &Installation, old: &Installation) {
    new.nvrtc().cublas().nccl().cudnn(19, &[]);
    old.nvrtc().cublas().nccl().cudnn(10, &[]);
}

fn takes_the_old(probe: Probe) -> Result<()> {
    assert_loaded(&probe.nvrtc, "old", "12.0");
    assert_loaded(&probe.cublas_lt, "old", "12.1.0");
    assert_loaded(&probe.cudnn, "old", "9.10.0");
    assert_loaded(&probe.nccl, "old", "2.28.9");
    assert_advises(&probe.advice, "new/libcudnn.so.9: it ");
    device().kernel::<(Out<u8>,)>("kernel").cuda("").load()?;
    convolve(&device())?;
    assert!(calls().contains("cudnnBackendExecute"));
    Ok(())
}

#[test]
fn a_cuda_12_driver_gets_its_own_libraries_though_others_come_first() {
    with_both((12080, "90"), "", everything, takes_the_old);
}

#[test]
fn cudnn_is_whole_though_the_loader_would_find_the_parts_of_another() {
    with_both((12080, "90"), "new", everything, takes_the_old);
}

#[test]
fn an_old_gpu_under_a_new_driver_gets_cuda_12_libraries() {
    with_both((13000, "61"), "", everything, takes_the_old);
}

#[test]
fn a_sound_machine_gets_the_newest_and_no_advice() {
    with_both((13000, "90"), "old", everything, |probe| {
        assert_loaded(&probe.nvrtc, "new", "13.0");
        assert_loaded(&probe.cudnn, "new", "9.19.0");
        assert_eq!(probe.advice, [""; 0]);
        convolve(&device())
    });
}

#[test]
fn an_old_gpu_beside_a_new_one_gets_its_own_nvrtc_but_cannot_get_a_second_cudnn() {
    with_both((13000, "90,61"), "", everything, |probe| {
        assert_loaded(&probe.nvrtc, "new", "13.0");
        let mut config = config();
        config.device = DeviceSelector::Cuda(1);
        assert_loaded(&Probe::new(&config).nvrtc, "old", "12.0");
        fails(convolve(&Device::open(config)?), "the process has loaded another cuDNN");
        convolve(&device())
    });
}

#[test]
fn a_cudnn_that_has_dropped_the_gpu_is_refused() {
    let install = |_: &Installation, old: &Installation| _ = old.cublas().cudnn(11, &[]);
    with_both((12080, "70"), "", install, |probe| {
        if is_refused(&probe.cudnn, "needs compute capability 7.5, but the GPU has 7.0") {
            assert_advises(&probe.advice, "pip install \"nvidia-cudnn-cu12>=9,<9.11\"");
        }
        Ok(())
    });
}

/// Libraries of CUDA 12.4 come first, on the loader's path. Those of 12.8 may lie in a toolkit.
fn after_cuda_12_4(capability: u32, has_newer: bool, body: impl FnOnce(Probe) -> Result<()>) {
    let install = |root: &Path| {
        compile(root, 12080, &[&format!("-DCAPABILITIES={capability}")]);
        Installation { root, folder: "old", cuda: 12 }.nvrtc_of(4).cublas_of(4).cudnn(1, &[]);
        if has_newer {
            Installation { root, folder: "new/lib", cuda: 12 }
                .nvrtc_of(8)
                .cublas_of(8)
                .cudnn(7, &[]);
        }
    };
    let variables = [("LD_LIBRARY_PATH", "@:@/old"), ("CUDA_HOME", "@/new")];
    with_variables(&variables, install, || body(Probe::new(&config())));
}

#[test]
fn blackwell_passes_over_libraries_that_are_too_old_for_it() {
    after_cuda_12_4(120, true, |probe| {
        assert_loaded(&probe.nvrtc, "new", "12.8");
        assert_loaded(&probe.cublas_lt, "new", "12.8.0");
        assert_loaded(&probe.cudnn, "new", "9.7.0");
        assert_advises(
            &probe.advice,
            "libcublasLt.so.12: compute capability 12.0 needs version 12.8",
        );
        assert_advises(&probe.advice, "libcudnn.so.9: compute capability 12.0 needs version 9.7");
        convolve(&device())
    });
}

#[test]
fn hopper_takes_those_libraries() {
    after_cuda_12_4(90, true, |probe| {
        assert_loaded(&probe.cublas_lt, "old", "12.4.0");
        assert_loaded(&probe.cudnn, "old", "9.1.0");
        convolve(&device())
    });
}

#[test]
fn blackwell_with_only_old_libraries_gets_their_nvrtc_and_advice() {
    after_cuda_12_4(100, false, |probe| {
        // A machine's own NVRTC cannot be hidden.
        assert!(probe.nvrtc.is_ok());
        if is_refused(&probe.cublas_lt, "needs version 12.8 or later") {
            assert_advises(&probe.advice, "pip install \"nvidia-cublas-cu12>=12.8\"");
        }
        if is_refused(&probe.cudnn, "needs version 9.7 or later") {
            assert_advises(&probe.advice, "pip install \"nvidia-cudnn-cu12>=9.7,<10\"");
        }
        Ok(())
    });
}

#[test]
fn a_cudnn_whose_files_tell_nothing_is_judged_once_it_is_loaded() {
    let install =
        |new: &Installation, _: &Installation| _ = new.cublas().cudnn(19, &["-DUNMARKED"]);
    with_both((12080, "90"), "", install, |probe| {
        is_refused(&probe.cudnn, "it is built for CUDA 13");
        Ok(())
    });
}

#[test]
fn a_shim_that_opens_another_copy_by_its_whole_version_is_refused() {
    let install = |new: &Installation, old: &Installation| {
        new.cudnn(19, &[]);
        old.cublas().cudnn(19, &[]);
        let link = new.root.join("libcudnn_graph.so.9.19.0");
        std::os::unix::fs::symlink("new/libcudnn_graph.so.9", link).unwrap();
    };
    with_both((12080, "90"), "", install, |probe| {
        is_refused(&probe.cudnn, "opens the parts of another cuDNN");
        Ok(())
    });
}

fn lacks(file: &str, reason: &str) {
    let install = |new: &Installation, old: &Installation| {
        old.cublas();
        new.cublas().cudnn(19, &[]).remove(file);
    };
    with_both((13000, "90"), "", install, |probe| {
        if is_refused(&probe.cudnn, reason) {
            assert_advises(&probe.advice, "pip uninstall nvidia-cudnn-cu12 nvidia-cudnn-cu13");
            fails(convolve(&device()), reason);
        }
        Ok(())
    });
}

#[test]
fn a_cudnn_without_its_graph_library_is_an_error() {
    lacks("libcudnn_graph.so.9", "it lacks its libcudnn_graph.so.9");
}

#[test]
fn a_cudnn_without_its_engines_is_an_error() {
    lacks("libcudnn_engines_precompiled.so.9", "it lacks its libcudnn_engines_precompiled.so.9");
}

#[test]
fn a_cudnn_without_the_cublas_of_its_own_version_is_an_error() {
    lacks("libcublasLt.so.13", "it needs the cuBLASLt of CUDA 13");
}

#[test]
fn a_cudnn_for_cuda_12_gets_its_own_cublas_beside_the_newer() {
    let install = |new: &Installation, old: &Installation| {
        new.cublas();
        old.cublas().cudnn(10, &[]);
    };
    with_both((13000, "90"), "", install, |_| convolve(&device()));
}

#[test]
fn an_nvrtc_without_its_companion_and_an_nccl_for_a_newer_driver_are_refused() {
    let install = |new: &Installation, old: &Installation| {
        new.nccl();
        old.nvrtc().remove("libnvrtc-builtins.so.12.0");
    };
    with_both((12080, "90"), "", install, |probe| {
        if is_refused(&probe.nvrtc, "it lacks its libnvrtc-builtins.so.12.0") {
            assert_advises(&probe.advice, "pip install nvidia-cuda-nvrtc-cu12");
            assert_advises(&probe.advice, "nvidia-cuda-nvcc-cu12 nvidia-cuda-cccl-cu12");
        }
        if is_refused(&probe.nccl, "it is built for CUDA 13") {
            assert_advises(&probe.advice, "pip install \"nvidia-nccl-cu12>=2.27\"");
        }
        Ok(())
    });
}

fn behind_shims(variable: &str, pythons: &str, wanted: &str) {
    let site = |version| {
        format!("manager/{pythons}/{version}/lib/python3.11/site-packages/nvidia/nccl/lib")
    };
    let install = |root: &Path| {
        compile(root, 13000, &[]);
        for version in ["3.9.1", "3.11.7", "3.12.2"] {
            Installation { root, folder: &site(version), cuda: 13 }.nccl();
        }
    };
    with_variables(&[("PATH", "@/manager/shims"), ("PYENV_VERSION", variable)], install, || {
        assert_loaded(&Probe::new(&config()).nccl, &site(wanted), "2.28.9");
        Ok(())
    });
}

#[test]
fn wheels_are_found_in_the_python_that_pyenv_chooses() {
    behind_shims("3.11", "versions", "3.11.7");
}

#[test]
fn wheels_are_found_in_the_newest_python_of_asdf() {
    behind_shims("system", "installs/python", "3.12.2");
}

fn advises(status: &str, advice: &str) {
    with_driver(13000, &[&format!("-DINIT_STATUS={status}")], || {
        let probe = Probe::new(&config());
        assert_advises(&[probe.advice, vec![probe.gpus.unwrap_err()]].concat(), advice);
        assert!(!device_with(|config| config.device = DeviceSelector::Auto).is_gpu());
        Ok(())
    });
}

#[test]
fn a_toolkits_stub_is_named() {
    advises("34", "take its folder off the library path");
}

#[test]
fn a_driver_that_does_not_match_its_kernel_module_gets_advice() {
    advises("803", "Restart the machine");
}

#[test]
fn a_gpu_that_is_too_old_is_named_and_passed_over() {
    with_driver(12080, &["-DGPUS=2", "-DCAPABILITIES=50,52"], || {
        fails(Device::open(config()), "compute capability 5.0, but 5.2 or more is needed");
        let chosen = device_with(|config| config.device = DeviceSelector::Auto);
        assert_eq!(chosen.info().id, DeviceSelector::Cuda(1));
        Ok(())
    });
}
