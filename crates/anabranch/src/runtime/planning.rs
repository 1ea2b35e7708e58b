//! Gives products, convolutions and attention a plan and a workspace.

use std::sync::Arc;

use super::{Buffer, DeviceCore, StreamCore, User};
use crate::backend::{Lent, Occasion, Operation, Plan, PlanRequest, Scratch};
use crate::base::error::{Call, Cause, ErrorKind, Outcome};
use crate::base::memory::Space;

impl StreamCore {
    /// The plan for `request`, with its workspace if it needs one.
    pub fn plan(
        &self,
        call: Call,
        mut request: PlanRequest,
    ) -> Outcome<(Plan, Option<Arc<Buffer>>)> {
        loop {
            let plan = match self.device.backend().known_plan(&request) {
                Some(plan) => plan,
                None => {
                    let occasion =
                        if self.is_capturing() { Occasion::Capture } else { Occasion::Call };
                    self.device.plan(call, &request, occasion, Some(self))?
                }
            };
            let bytes = plan.workspace_bytes();
            if bytes == 0 {
                return Ok((plan, None));
            }
            if !request.may_fall_back() {
                return Ok((plan, Some(self.allocate(call, bytes)?)));
            }
            if let Some(workspace) = self.optional_workspace(call, bytes)? {
                return Ok((plan, Some(workspace)));
            }
            request = request.smaller(self.device.headroom().min(bytes - 1));
        }
    }

    /// A workspace, or `None` if the pool has no room for it.
    fn optional_workspace(&self, call: Call, bytes: usize) -> Outcome<Option<Arc<Buffer>>> {
        // In a capture the memory is taken only later, so a failed allocation cannot show that there is no room.
        if bytes > self.device.headroom() {
            return Ok(None);
        }
        if_there_is_room(self.allocate(call, bytes))
    }
}

impl DeviceCore {
    /// Plans `request` ahead of its use.
    pub fn prepare(self: &Arc<Self>, call: Call, request: &PlanRequest) -> Outcome {
        self.plan(call, request, Occasion::Prepare, None).map(drop)
    }

    /// `stream` is the one that will allocate the plan's workspace, if that is about to happen.
    fn plan(
        self: &Arc<Self>,
        call: Call,
        request: &PlanRequest,
        occasion: Occasion,
        stream: Option<&StreamCore>,
    ) -> Outcome<Plan> {
        let scratch = SpareMemory { call, device: self, stream };
        let plan = || self.load_code(|backend| backend.plan(request, occasion, &scratch));
        self.timelines().planning.on(plan)
    }

    fn headroom(&self) -> usize {
        self.memory(Space::Device).headroom()
    }

    /// If the last operand of `operation` is a workspace that it may do without, the operation that does.
    pub(super) fn without_workspace(
        self: &Arc<Self>,
        call: Call,
        operation: &Operation,
    ) -> Outcome<Option<Operation>> {
        let Operation::Library { ref plan, alpha, beta, ref blocks } = *operation else {
            return Ok(None);
        };
        if plan.workspace_bytes() == 0 || !plan.request().may_fall_back() {
            return Ok(None);
        }
        let plan = self.plan(call, &plan.request().smaller(0), Occasion::Capture, None)?;
        Ok(Some(Operation::Library { plan, alpha, beta, blocks: blocks.clone() }))
    }
}

fn if_there_is_room<T>(outcome: Outcome<T>) -> Outcome<Option<T>> {
    match outcome {
        Err(cause) if matches!(*cause, ErrorKind::OutOfMemory { .. }) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Idle memory from the device's pool, in which plans are tried out.
struct SpareMemory<'a> {
    call: Call,
    device: &'a Arc<DeviceCore>,
    stream: Option<&'a StreamCore>,
}

impl Scratch for SpareMemory<'_> {
    fn take(&self, bytes: usize) -> Outcome<Option<Lent>> {
        let Self { call, device, .. } = *self;
        // Half is left, so that planning does not make other threads' allocations fail.
        if bytes > device.headroom() / 2 {
            return Ok(None);
        }
        let take = |user| if_there_is_room(Buffer::new(call, device, Space::Device, bytes, user));
        let buffer = match take(User::HostAtOnce)? {
            None if !device.backend().has_lowered_flag() => take(User::Host)?,
            buffer => buffer,
        };
        Ok(buffer.map(|buffer| Lent { address: buffer.address_if_any(), _owner: Box::new(buffer) }))
    }

    fn lack(&self, bytes: usize) -> Cause {
        let memory = self.device.memory(Space::Device);
        Box::new(ErrorKind::OutOfMemory {
            pool: "device",
            // `take` uses only half of the free memory, so twice the size is needed.
            requested: 2 * bytes,
            live: memory.live,
            cached: memory.cached(),
            limit: memory.limit,
            arrays: None,
        })
    }

    fn room_if_short_of(&self, bytes: usize) -> Outcome<Option<usize>> {
        let Some(stream) = self.stream.filter(|_| bytes > 0) else { return Ok(None) };
        let is_short = stream.optional_workspace(self.call, bytes)?.is_none();
        Ok(is_short.then(|| self.device.headroom().min(bytes - 1)))
    }
}
