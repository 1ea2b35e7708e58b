//! Copies between two physical GPUs.

use anabranch::{Config, Device, DeviceSelector, Result};

use crate::common::{MIB, cpu_with_ptx, device_with, fails, read};
use crate::mock::{calls, leaks, with_driver};

fn pair(order: [usize; 2], edit: fn(&mut Config)) -> [Device; 2] {
    order.map(|index| {
        device_with(|config| {
            config.device = DeviceSelector::Cuda(index);
            edit(config);
        })
    })
}

/// Copies each way, on each device's stream, between all kinds of memory. Each source is overwritten at once.
fn copy_every_way(edit: fn(&mut Config), route: &str) -> Result<()> {
    for order in [[0, 1], [1, 0]] {
        let devices = pair(order, edit);
        // The later rounds map new pages, and the last maps them where some have been given back.
        for (len, trims) in [(3, false), (MIB + 5, true), (2 * MIB, false)] {
            for (from, to, issuer) in [(0, 1, 0), (0, 1, 1), (1, 0, 0), (1, 0, 1)] {
                let [source, target, s] =
                    [from, to, issuer].map(|at| devices[at].streams().compute());
                let values: Vec<u32> = (0..len).map(|_| fastrand::u32(..)).collect();
                let (mut x, mut pinned_x) =
                    (source.array_from(&values)?, devices[from].pinned_from(&values)?);
                let (mut y, mut z) = (target.alloc(len)?, target.alloc(len)?);
                let (mut pinned_y, mut pinned_z) =
                    (devices[to].pinned(len)?, devices[to].pinned(len)?);
                calls();
                s.copy(&x, &mut y)?;
                let made = calls();
                assert!(made.contains(route), "{made}");
                s.copy(&x, &mut pinned_y)?;
                s.copy(&pinned_x, &mut z)?;
                s.copy(&pinned_x, &mut pinned_z)?;
                source.upload(&vec![0; len], &mut x)?;
                source.synchronize()?;
                pinned_x.write()?.fill(0);
                assert!(*pinned_y.read()? == values && *pinned_z.read()? == values);
                assert!(read(&target, &y) == values && read(&target, &z) == values);
            }
            for device in devices.iter().filter(|_| trims) {
                device.synchronize().and_then(|()| device.trim())?;
            }
        }
        drop(devices);
        assert_eq!(leaks(), "");
    }
    Ok(())
}

#[test]
fn peers_copy_directly() {
    with_driver(13000, &["-DGPUS=2"], || copy_every_way(|_| {}, "(direct)"));
}

#[test]
fn peers_copy_directly_without_virtual_memory() {
    let edit: fn(&mut Config) = |config| config.without.virtual_memory = true;
    with_driver(13000, &["-DGPUS=2"], || copy_every_way(edit, "(direct)"));
}

#[test]
fn gpus_that_are_not_peers_copy_through_the_host() {
    with_driver(13000, &["-DGPUS=2", "-DNO_PEERS"], || copy_every_way(|_| {}, "(staged)"));
}

#[test]
fn a_setting_keeps_peers_apart() {
    let edit: fn(&mut Config) = |config| config.without.peer_access = true;
    with_driver(13000, &["-DGPUS=2"], || copy_every_way(edit, "(staged)"));
}

#[test]
fn peers_are_not_introduced_while_a_gate_is_closed() {
    with_driver(13000, &["-DGPUS=2"], || {
        let [a, b] = pair([0, 1], |_| {}).map(|device| device.streams().compute());
        let (x, mut y) = (a.array_from(&[7])?, b.alloc(1)?);
        let gate = a.stall()?;
        calls();
        b.copy(&x, &mut y)?;
        assert!(!calls().contains("Access"));
        gate.open();
        assert_eq!(read(&b, &y), [7]);
        b.copy(&x, &mut y)?;
        assert!(calls().contains("(direct)"));
        Ok(())
    });
}

#[test]
fn a_gpu_counts_as_the_host_for_the_unset_values_of_the_cpu() {
    with_driver(13000, &[], || {
        let (gpu, s) =
            (crate::common::device().streams().compute(), cpu_with_ptx().streams().compute());
        let (mut there, mut x) = (gpu.alloc::<i32>(4)?, s.alloc(4)?);
        s.copy(&x, &mut there)?;
        s.copy(&there.slice(..3)?, &mut x.slice_mut(..3)?)?;
        s.add_scalar(&mut x, 1)?;
        s.copy(&x.slice(..3)?, &mut there.slice_mut(..3)?).and_then(|()| s.synchronize())?;
        let copied = s.copy(&x, &mut there).and_then(|()| s.synchronize());
        fails(copied, "from an unset value has reached the host, at offset 12");
        fails(gpu.synchronize(), "from an unset value");
        Ok(())
    });
}
