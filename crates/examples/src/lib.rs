//! What the examples share: opening a GPU, and stalls that would expose a missing wait.

use std::time::Duration;

use anabranch::{Config, Device, DeviceSelector, Stream};
use anyhow::{Result, ensure};

/// Opens the first GPU. The program fails if it is still running a minute later, as it would be if
/// the host waited for a stalled stream.
pub fn gpu() -> Result<Device> {
    std::thread::spawn(|| {
        std::thread::sleep(Duration::from_secs(60));
        eprintln!("Error: stuck for a minute");
        // SAFETY: the call only ends the process, without the driver's exit handlers, which could wait.
        unsafe { libc::_exit(1) }
    });
    let mut config = Config::from_env()?;
    config.device = DeviceSelector::Cuda(0);
    let device = Device::open(config)?;
    // Pinning more memory later would wait for all streams.
    device.reserve_pinned(8 << 20)?;
    Ok(device)
}

/// Issues `work` while `stalled`, if given, stands still. The work on `last` must be held up by that.
pub fn with_stall<R>(
    stalled: Option<&Stream>,
    last: &Stream,
    work: impl FnOnce() -> Result<R>,
) -> Result<R> {
    let Some(stalled) = stalled else { return work() };
    let gate = stalled.stall()?;
    let result = work()?;
    std::thread::sleep(Duration::from_millis(20));
    ensure!(!last.is_idle()?, "{last:?} did not wait for {stalled:?}");
    gate.open();
    Ok(result)
}
