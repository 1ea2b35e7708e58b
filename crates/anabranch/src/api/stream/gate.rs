//! Holding a stream still.

use std::fmt;

use super::Stream;
use crate::api::device::Device;
use crate::backend::ProgramsGate;
use crate::base::error::{Call, Outcome, Result};
use crate::runtime::GateCore;

/// Holds back a stream's work until it is opened or dropped. See [`Stream::stall`].
#[must_use = "dropping the gate opens it"]
pub struct Gate {
    pub(crate) core: GateCore,
    device: Device,
    _held: Option<ProgramsGate>,
}

impl Gate {
    /// Lets the stream go on.
    pub fn open(self) {}

    /// A closed gate, which no stream waits for yet.
    pub(crate) fn closed(call: Call, device: &Device) -> Outcome<Self> {
        Ok(Self { core: GateCore::new(call, &device.core)?, device: device.clone(), _held: None })
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.core.open();
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gate(on {})", self.device)
    }
}

impl Stream {
    /// Holds back all later work on this stream until the gate is opened, so that a test can make a
    /// race certain. Nothing that waits only for the stream's earlier work is held back.
    ///
    /// On a GPU, a call that must load code waits two seconds for the gate to open, and then fails. Trimming
    /// keeps what the driver could free only after waiting for all streams. A GPU also has few hardware
    /// queues (8, unless `CUDA_DEVICE_MAX_CONNECTIONS` says otherwise), and streams that share one stall
    /// together.
    #[track_caller]
    pub fn stall(&self) -> Result<Gate> {
        self.enter_uncaptured("stall", |call| {
            let close = || Gate::closed(call, self.device());
            let (held, mut gate) = ProgramsGate::new(self.core.device().backend(), close)?;
            gate._held = Some(held);
            self.core.submit_ordering(
                call,
                gate.core.wait_operation(),
                gate.core.access().as_slice(),
            )?;
            Ok(gate)
        })
    }
}
