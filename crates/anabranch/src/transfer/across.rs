//! Waits and copies between two devices.
//!
//! Stamps never leave their device. One device waits for another through an event or, where it cannot
//! wait for the other's events, through a gate that the other opens.
//!
//! The operation that opens a gate is always enqueued before the wait for it. A call of the driver on this thread can
//! block until the GPU is idle, so a GPU must never wait for something that the thread has yet to do.

use std::sync::Arc;

use super::{State, copy_operation};
use crate::backend::{Backend, Operation, Queue, RemoteEvent};
use crate::base::error::{Call, Outcome};
use crate::base::memory::Space;
use crate::order::Stamp;
use crate::runtime::{Access, Buffer, DeviceCore, GateCore, OpenOperation, Role, StreamCore, User};

/// Makes later work on `stream` wait for the operation `stamp` of `source`, which may be its own device.
pub(crate) fn wait_for(
    call: Call,
    stream: &StreamCore,
    source: &Arc<DeviceCore>,
    stamp: Stamp,
) -> Outcome {
    if Arc::ptr_eq(stream.device(), source) {
        return stream.submit_ordering(call, Operation::After(stamp), &[]);
    }
    let Some(event) = source.export(stamp)? else { return Ok(()) };
    stream.device().backend().will_wait_for(source.backend());
    let Some(gate) = gate_between(call, stream.device(), source)? else {
        return stream.submit_ordering(call, Operation::WaitForEvent(event), &[]);
    };
    let relay = StreamCore::new(source, false)?;
    relay.submit_ordering(call, Operation::After(stamp), &[])?;
    relay.submit_ordering(call, gate.open_operation(stream.device()), &[])?;
    stream.submit_ordering(call, gate.wait_operation(), gate.access().as_slice())
}

/// A gate for `waiter`, if it cannot wait for the events of `source`.
fn gate_between(
    call: Call,
    waiter: &Arc<DeviceCore>,
    source: &DeviceCore,
) -> Outcome<Option<GateCore>> {
    let has_events = waiter.backend().can_wait_for_events_of(source.backend());
    (!has_events).then(|| GateCore::new(call, waiter)).transpose()
}

/// One end of a copy: a range, and a stream of the device that owns it.
struct End<'a> {
    stream: &'a StreamCore,
    access: Access<'a>,
}

/// Who moves the bytes between two ends that can reach each other.
#[derive(Clone, Copy, PartialEq)]
enum Method {
    Copier,
    /// The copier, in the special form for the device memory of two GPUs.
    Peers,
    /// The copier's end is pinned memory, and the lender's is device memory that only the lender can address.
    Lender,
}

impl Method {
    fn between(lender: &End, copier: &End) -> Self {
        let are_peers = lender.backend().is_peer_of(copier.backend());
        match [lender, copier].map(|end| end.access.buffer.space()) {
            [Space::Device, Space::Device] if are_peers => Self::Peers,
            [Space::Device, Space::Pinned] if are_peers => Self::Lender,
            _ => Self::Copier,
        }
    }
}

impl End<'_> {
    fn backend(&self) -> &Backend {
        self.stream.device().backend()
    }
}

/// Copies between ranges of two devices, of which one is that of `stream`.
///
/// # Safety
/// `to` is a write, and the ranges have the same length.
pub(super) unsafe fn copy(call: Call, stream: &StreamCore, from: Access, to: Access) -> Outcome {
    let [sender, receiver] = [&from, &to].map(|end| match end.buffer.device() {
        device if Arc::ptr_eq(device, stream.device()) => stream.clone(),
        device => StreamCore::standard(device, Role::BetweenDevices(stream.index() as usize)),
    });
    if sender != *stream {
        stream.device().check_owns("destination", receiver.device())?;
    }
    for end in [&sender, &receiver] {
        end.device().check_usable().and_then(|()| end.refuse_in_capture())?;
    }
    for (waiter, source) in [(&sender, &receiver), (&receiver, &sender)] {
        waiter.device().backend().will_wait_for(source.device().backend());
    }
    let (from, to) = (End { stream: &sender, access: from }, End { stream: &receiver, access: to });
    let (lender, copier) =
        if sender.device().locks_before(receiver.device()) { (from, to) } else { (to, from) };

    let (device, End { stream, access }) = (lender.stream.device(), &lender);
    let is_direct =
        copier.stream.device().backend().can_reach(device.backend(), access.buffer.space());
    // The copier's array may get its memory only now, which can block, so no timeline is locked yet.
    copier.access.address(copier.stream.user())?;
    if Method::between(&lender, &copier) == Method::Peers {
        device.backend().admit(copier.stream.device().backend())?;
    }
    if is_direct && device.backend().can_wait_for_events_of(copier.stream.device().backend()) {
        // SAFETY: the caller's promise.
        return unsafe { lend_and_copy(call, lender, copier, None, None) };
    }
    let in_turn = device.attachment::<State>()?.turns.take(device, || {
        let stage = || Buffer::new(call, device, Space::Pinned, access.range.len(), User::Host);
        let staged = (!is_direct).then(stage).transpose()?;
        Ok((gate_between(call, device, copier.stream.device())?, staged))
    })?;
    let (gate, staged) = (in_turn.memory.0.as_ref(), &in_turn.memory.1);
    // SAFETY: the caller's promise, and the staged buffer is new and of the same length.
    unsafe {
        match staged {
            None => lend_and_copy(call, lender, copier, gate, None),
            Some(staged) => {
                let lender = End { stream, access: staged.write() };
                lend_and_copy(call, lender, copier, gate, Some(access))
            }
        }
    }
}

/// Makes the copy as one operation on each device. One of them moves the bytes, and the other does nothing but last
/// from before that work until after it.
///
/// If the copier cannot reach the lender's array, that is `hidden`, and what is lent is a write of a
/// buffer that stands in for it. The lender's operation then also copies between those two, so that
/// other threads see the whole as one step.
///
/// # Safety
/// Exactly one of the two arrays is written, all the ranges have the same length, and the copier can
/// reach both ends.
unsafe fn lend_and_copy(
    call: Call,
    lender: End,
    copier: End,
    gate: Option<&GateCore>,
    hidden: Option<&Access>,
) -> Outcome {
    let flag = gate.and_then(GateCore::access);
    let accesses = Vec::from_iter([&lender.access].into_iter().chain(hidden).cloned().chain(flag));
    let own = std::slice::from_ref(&copier.access);
    lender.stream.declare_outside_captures(call.into(), &accesses)?;
    copier.stream.declare_outside_captures(call.into(), own)?;

    let lending = lender.stream.open(call.into(), &accesses, None)?;
    let lent = lending.address(0);
    // SAFETY: each range is the access of an operation that starts before the work on it, and that ends after
    // that work or else never gives the memory back. The gate's memory, if any, is the lender's last access.
    unsafe {
        if let Some(hidden) = hidden.filter(|hidden| !hidden.is_write()) {
            lending
                .enqueue(&copy_operation(hidden, &lender.access), &[lending.address(1), lent])?;
        }
        let wait_for_lender = wait_for_end(&lending)?;
        let copying = copier.stream.open(call.into(), own, Some(&lending))?;
        copying.enqueue(&wait_for_lender, &[])?;

        let mut ends = [(&lender, lent), (&copier, copying.address(0))];
        if !copier.access.is_write() {
            ends.reverse();
        }
        let operation = copy_operation(&ends[0].0.access, &ends[1].0.access);
        let [from, to] = ends.map(|(end, address)| (end.backend(), address));
        let (method, queue) = (Method::between(&lender, &copier), copying.queue());
        match method {
            Method::Copier if copier.backend().capabilities().runs_on_host => {
                queue.copy_on_host(from, to, &operation)?
            }
            Method::Copier => copying.enqueue(&operation, &[from.1, to.1])?,
            Method::Peers => queue.copy_between(from, to, copier.access.range.len())?,
            Method::Lender => {
                lending.enqueue(&wait_for_end(&copying)?, &[])?;
                lending.enqueue(&operation, &[from.1, to.1])?;
            }
        }
        if method == Method::Lender {
            outlast(&copying, &copier.access, wait_for_end(&lending), lending.queue())?;
            copying.close()?;
        } else {
            let wait = match gate {
                Some(gate) => copying
                    .enqueue(&gate.open_operation(lender.stream.device()), &[])
                    .map(|()| gate.wait_operation()),
                None => wait_for_end(&copying),
            };
            let closed = copying.close();
            outlast(&lending, &lender.access, wait, queue).and(closed)?;
        }
        if let Some(hidden) = hidden.filter(|hidden| hidden.is_write()) {
            lending
                .enqueue(&copy_operation(&lender.access, hidden), &[lent, lending.address(1)])?;
        }
    }
    lending.close_and_wait_if_debugging()
}

/// Makes `idler` end only after the work on its range `lent`, which is on the queue `worker`. If the `wait` for that
/// cannot be made or enqueued, the host waits.
///
/// # Safety
/// The queue contract, for the wait.
unsafe fn outlast(
    idler: &OpenOperation,
    lent: &Access,
    wait: Outcome<Operation>,
    worker: &Queue,
) -> Outcome {
    // SAFETY: the caller's promise.
    let waited = wait.and_then(|wait| unsafe { idler.enqueue(&wait, &[]) });
    if let Err(cause) = &waited
        && worker.synchronize().is_err()
    {
        // Not even the host can tell when the work ends, so the memory is never reused.
        std::mem::forget(lent.buffer.clone());
        return Err(idler.stream().device().backend().fault().set(cause.clone()));
    }
    waited
}

/// The operation by which another device waits for all that `open` has enqueued so far.
fn wait_for_end(open: &OpenOperation) -> Outcome<Operation> {
    let event = open.queue().event()?;
    open.queue().record(&event)?;
    Ok(Operation::WaitForEvent(RemoteEvent::new(open.stream().device().backend(), Arc::new(event))))
}
