//! Copies between the first GPU and the last. On a machine with one, they are between two openings of it.

use anabranch::{Array, Config, Device, DeviceSelector, Result, Stream};

use crate::common::{MIB, device_with, fails, gpu, in_child, mapping_device, read};
use crate::raw::{cu, status};

/// The number of the last GPU, and whether it and the first can reach each other's memory.
fn last_gpu() -> (usize, bool) {
    let (_started, mut count, mut are_peers) = (gpu(), 0, 0);
    // SAFETY: each call stores one value.
    unsafe {
        cu!(cuDeviceGetCount(&raw mut count));
        cu!(cuDeviceCanAccessPeer(&raw mut are_peers, 0, count - 1));
    }
    (count as usize - 1, are_peers != 0)
}

/// Runs a test in a process of its own, since the gate of any other would put off the introduction of peers.
fn alone(test: impl FnOnce() -> Result<()>) {
    in_child(&[], || test().unwrap());
}

fn pair(edit: impl Fn(&mut Config)) -> [Device; 2] {
    [0, last_gpu().0].map(|index| {
        mapping_device(|config| {
            config.device = DeviceSelector::Cuda(index);
            edit(config);
        })
    })
}

/// Whether the GPU of `s` has been given access to `x`, whose stream is `owner`. The driver's plain copy needs that.
fn reaches(s: &Stream, owner: &Stream, x: &Array<u32>) -> Result<bool> {
    let mut y = s.alloc::<u32>(x.len())?;
    owner.device().synchronize()?;
    // SAFETY: both arrays are as long as the copy, and `x` is idle until that has ended.
    let status = unsafe {
        let from = owner.foreign("address", (x,), |_, (from,)| Ok(from))?;
        s.foreign("plain copy", (&mut y,), |lent, (to,)| {
            Ok(status!(cuMemcpyAsync(to, from, 4 * x.len(), lent.stream()?)))
        })?
    };
    s.synchronize().map(|()| status == 0)
}

/// Copies each way, on each device's stream, between all kinds of memory. Each source is overwritten at once.
/// `is_open` says whether one GPU must reach the other's arrays afterwards, if that is known.
fn copy_every_way(edit: fn(&mut Config), is_open: Option<bool>) -> Result<()> {
    let devices = pair(edit);
    // The later rounds map new pages, and the last maps them where some have been given back.
    for (len, trims) in [(3, false), (MIB + 5, true), (2 * MIB, false)] {
        for (from, to, issuer) in [(0, 1, 0), (0, 1, 1), (1, 0, 0), (1, 0, 1)] {
            let [source, target, s] = [from, to, issuer].map(|at| devices[at].streams().compute());
            let values: Vec<u32> = (0..len).map(|_| fastrand::u32(..)).collect();
            let (mut x, mut pinned_x) =
                (source.array_from(&values)?, devices[from].pinned_from(&values)?);
            let (mut y, mut z) = (target.alloc(len)?, target.alloc(len)?);
            let (mut pinned_y, mut pinned_z) = (devices[to].pinned(len)?, devices[to].pinned(len)?);
            s.copy(&x, &mut y)?;
            s.copy(&x, &mut pinned_y)?;
            s.copy(&pinned_x, &mut z)?;
            s.copy(&pinned_x, &mut pinned_z)?;
            source.upload(&vec![0; len], &mut x)?;
            source.synchronize()?;
            pinned_x.write()?.fill(0);
            assert!(*pinned_y.read()? == values && *pinned_z.read()? == values);
            assert!(read(&target, &y) == values && read(&target, &z) == values);
            if let Some(is_open) = is_open {
                let either = reaches(&target, &source, &x)? || reaches(&source, &target, &y)?;
                assert_eq!(either, is_open, "{len} from {from} by {issuer}");
            }
        }
        for device in devices.iter().filter(|_| trims) {
            device.synchronize().and_then(|()| device.trim())?;
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_peers_copy_directly() {
    alone(|| {
        let (last, are_peers) = last_gpu();
        copy_every_way(|config| config.without.peer_access = false, Some(last == 0 || are_peers))
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_a_setting_keeps_peers_apart() -> Result<()> {
    copy_every_way(|config| config.without.peer_access = true, Some(last_gpu().0 == 0))
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_peers_copy_without_virtual_memory() -> Result<()> {
    copy_every_way(|config| config.without.virtual_memory = true, None)
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_peers_are_not_introduced_while_a_gate_is_closed() {
    alone(|| {
        let ((last, are_peers), devices) =
            (last_gpu(), pair(|config| config.without.peer_access = false));
        let [a, b] = devices.map(|one| one.streams().compute());
        let (x, mut y) = (a.array_from(&[7])?, b.alloc(1)?);
        let gate = a.stall()?;
        b.copy(&x, &mut y)?;
        gate.open();
        assert_eq!((read(&b, &y), reaches(&b, &a, &x)?), (vec![7], last == 0));
        b.copy(&x, &mut y)?;
        assert_eq!(reaches(&b, &a, &x)?, last == 0 || are_peers);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_a_tensor_has_the_drivers_number_of_its_gpu() -> Result<()> {
    let last = last_gpu().0;
    let device = device_with(|config| config.visible_devices = Some(vec![last]));
    // SAFETY: the legacy stream always exists.
    let stream = unsafe { device.borrow_stream(std::ptr::null_mut(), ())? };
    let tensor = stream.export_dlpack(&mut stream.alloc::<i32>(1)?, &[])?;
    assert_eq!(tensor.device(), (2, last as i32));
    // SAFETY: nothing else uses the memory.
    let imported = unsafe { gpu().streams().compute().import_dlpack::<i32>(tensor) };
    if last > 0 {
        fails(imported, &format!("the driver's GPU {last}, but the stream to the driver's GPU 0"));
    }
    Ok(())
}
