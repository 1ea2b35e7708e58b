//! GPUs and machines that lack something, and the settings that act as if they did.

use std::path::Path;

use anabranch::{Config, Device, ErrorKind, Matmul, Result, bf16};

use crate::common::{MIB, cpu, device, device_with, read};
use crate::installations::build;
use crate::mock::{self, calls, compile, with_driver, with_variables};

/// Each array is too large for the addresses of those before it.
fn takes_ever_larger_arrays(device: &Device) -> Result<()> {
    let s = device.streams().compute();
    for step in 1..=20 {
        drop(s.alloc::<u8>(step * 40 * MIB)?);
        device.trim()?;
    }
    assert_eq!(read(&s, &s.array_from(&[1, 2])?), [1, 2]);
    Ok(())
}

#[test]
fn a_gpu_with_few_addresses_does_not_run_out_of_them() {
    with_driver(13000, &["-DADDRESSES=(2ul<<30)"], || takes_ever_larger_arrays(&device()));
}

#[test]
fn a_process_with_few_addresses_does_not_run_out_of_them() {
    with_driver(13000, &[], || {
        let limit = libc::rlimit { rlim_cur: 4 << 30, rlim_max: 4 << 30 };
        // SAFETY: the call reads one value.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
        takes_ever_larger_arrays(&device_with(|config| {
            (config.device, config.threads) = (anabranch::DeviceSelector::Cpu, 1);
        }))
    });
}

#[test]
fn a_setting_turns_virtual_memory_off() {
    with_driver(13000, &[], || {
        takes_ever_larger_arrays(&device_with(|config| config.without.virtual_memory = true))?;
        let made = calls();
        assert!(made.contains("cuMemAlloc_v2") && !made.contains("cuMemAddressReserve"), "{made}");
        Ok(())
    });
}

/// The GPU must not read what the CPU device has yet to write.
fn waits_for_the_cpu(edit: fn(&mut Config)) -> Result<String> {
    let (gpu, host) = (device_with(edit).streams().compute(), cpu().streams().compute());
    let (mut x, mut y) = (host.zeros::<i32>(1)?, gpu.array_from(&[0])?);
    let gate = host.stall()?;
    host.add_scalar(&mut x, 5)?;
    gpu.copy(&x, &mut y)?;
    let copied = gpu.record_event()?;
    assert!((0..10).all(|_| !copied.is_done().unwrap()));
    gate.open();
    assert_eq!(read(&gpu, &y), [5]);
    Ok(calls())
}

#[test]
fn a_gpu_without_stream_memory_operations_waits_in_a_kernel() {
    with_driver(13000, &["-DNO_STREAM_MEMORY_OPS"], || waits_for_the_cpu(|_| {}).map(drop));
}

#[test]
fn a_setting_turns_stream_memory_operations_off() {
    with_driver(13000, &[], || {
        assert!(waits_for_the_cpu(|_| {})?.contains("cuStreamWaitValue32_v2"));
        let made = waits_for_the_cpu(|config| config.without.stream_memory_ops = true)?;
        assert!(!made.contains("cuStreamWaitValue32_v2"));
        Ok(())
    });
}

#[test]
fn gpus_that_are_not_peers_copy_through_the_host() {
    with_driver(13000, &["-DGPUS=2", "-DNO_PEERS"], || {
        let open =
            |index| device_with(|config| config.device = anabranch::DeviceSelector::Cuda(index));
        let [here, there] = [0, 1].map(|index| open(index).streams().compute());
        assert_eq!(read(&there, &there.duplicate(&here.array_from(&[1, 2])?)?), [1, 2]);
        let made = calls();
        assert!(
            made.contains("cuMemcpyPeerAsync") && !made.contains("cuCtxEnablePeerAccess"),
            "{made}"
        );
        Ok(())
    });
}

fn asks_cublas<T: anabranch::Float>(device: &Device, [m, n, k]: [usize; 3]) -> Result<bool> {
    let s = device.streams().compute();
    let (a, b, mut c) = (s.alloc::<T>(m * k)?, s.alloc(k * n)?, s.alloc(m * n)?);
    calls();
    s.matmul(&Matmul::new(m, n, k), &a, &b, &mut c)?;
    Ok(calls().contains("cublasLtMatrixLayoutCreate"))
}

#[test]
fn bf16_stays_with_our_own_kernels_on_an_old_gpu_or_by_a_setting() {
    with_driver(13000, &["-DGPUS=2", "-DCAPABILITIES=80,75"], || {
        assert!(asks_cublas::<bf16>(&device(), [16; 3])?);
        let old = device_with(|config| config.device = anabranch::DeviceSelector::Cuda(1));
        for device in [old, device_with(|config| config.without.bf16 = true)] {
            assert!(
                !asks_cublas::<bf16>(&device, [16; 3])? && asks_cublas::<f32>(&device, [16; 3])?
            );
        }
        Ok(())
    });
}

fn is_asked_for_long_matrices(cuda: u32, expected: bool) {
    with_driver(cuda, &[], || {
        const LONG: usize = 65_535 * 32 + 1;
        assert!(asks_cublas::<f32>(&device(), [LONG - 2, 2, 2])?);
        for shape in [[LONG, 2, 2], [2, LONG, 2], [2, 2, LONG]] {
            assert_eq!(asks_cublas::<f32>(&device(), shape)?, expected, "{shape:?}");
        }
        Ok(())
    });
}

#[test]
fn cublas_12_0_gets_no_dimension_that_it_mishandles() {
    is_asked_for_long_matrices(12000, false);
}

#[test]
fn cublas_12_1_gets_them() {
    is_asked_for_long_matrices(12010, true);
}

#[test]
fn a_containers_limit_gives_an_error_before_it_is_reached() {
    const LIMIT: usize = 400 * MIB;
    fn fill<T>(
        mut allocate: impl FnMut() -> Result<T>,
        mut write: impl FnMut(&mut T) -> Result<()>,
    ) -> Result<()> {
        let mut all = Vec::new();
        let error = loop {
            match allocate() {
                Ok(array) => all.push(array),
                Err(error) => break error,
            }
            assert!(all.len() <= 40);
        };
        assert!(matches!(error.kind(), ErrorKind::OutOfMemory { .. }), "{error}");
        all.iter_mut().try_for_each(&mut write)?;
        let program = libloading::os::unix::Library::this();
        // SAFETY: this is the function's type.
        let resident = unsafe { program.get::<extern "C" fn() -> usize>(b"resident_bytes") };
        let resident = resident.unwrap()();
        assert!((LIMIT * 3 / 4..LIMIT).contains(&resident), "{resident}");
        Ok(())
    }
    let install = |folder: &Path| {
        compile(folder, 13000, &["-DRESIDENT"]);
        build("container.c", &folder.join("container.so"), &[&format!("-DLIMIT={LIMIT}l")]);
    };
    with_variables(&[("LD_PRELOAD", "@/container.so")], install, || {
        let _other_data = std::hint::black_box(vec![1u8; 100 * MIB]);
        let (host, gpu) = (cpu(), device());
        assert_eq!((host.info().memory, gpu.pinned_memory().limit), (LIMIT, LIMIT));
        let s = host.streams().compute();
        fill(|| s.alloc::<u8>(10 * MIB), |array| s.fill(array, 1).and_then(|()| s.synchronize()))?;
        host.trim()?;
        fill(|| gpu.pinned::<u8>(10 * MIB), |array| array.write().map(|mut bytes| bytes.fill(1)))?;
        drop(gpu);
        assert_eq!(mock::leaks(), "");
        Ok(())
    });
}
