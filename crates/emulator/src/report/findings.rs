//! The words for each kind of mistake.

use std::ops::Range;
use std::sync::Arc;

use anabranch_emulator_settings::Kind;
use anabranch_ptx::{Fault, FaultKind};

use super::output::{Party, Report, stream_name};
use super::site::Site;
use crate::core::arena::is_mapped;
use crate::core::history::{Touch, Verb};
use crate::core::memory::{self, Allocation, Freed};
use crate::core::schedule::Operation;
use crate::core::streams::Label;

impl<'a> Party<'a> {
    fn of(operation: &'a Operation, verb: &'a str, place: Option<&'a str>) -> Self {
        let name = operation.kernel.as_deref().unwrap_or(operation.site.call);
        Self { name, verb, place, site: Some(&operation.site), operation: Some(operation) }
    }

    fn touching(touch: &'a Touch) -> Self {
        let verb = match touch.verb {
            Verb::Read => "reads",
            Verb::Write => "writes",
            Verb::Allocate => "allocates",
            Verb::Free => "frees",
        };
        Self::of(&touch.operation, verb, touch.place.as_deref())
    }

    fn calling(site: &'a Site, verb: &'a str) -> Self {
        Self { name: site.call, verb, place: None, site: Some(site), operation: None }
    }

    fn host(site: &'a Site, is_write: Option<bool>) -> Self {
        let verb = is_write.map_or("touches", |writes| if writes { "writes" } else { "reads" });
        Self { name: "the host", ..Self::calling(site, verb) }
    }

    fn freeing(freed: &'a Freed) -> Option<Self> {
        match freed {
            Freed::Call(site) => Some(Self::calling(site, "freed it")),
            Freed::Operation(operation) => Some(Self::of(operation, "freed it", None)),
            Freed::NotYetAllocated => None,
        }
    }
}

fn byte(allocation: &Allocation, address: usize) -> Option<(&Allocation, Option<Range<usize>>)> {
    let offset = address.checked_sub(allocation.address).filter(|&one| one < allocation.bytes);
    Some((allocation, offset.map(|offset| offset..offset + 1)))
}

/// Two operations touch the same bytes, and nothing orders them.
pub fn unordered(mut touches: [&Touch; 2], allocation: &Allocation, bytes: Range<usize>) {
    // The one that should come first is the allocation, or else the one that is no free, or else the older.
    touches.sort_by_key(|one| {
        (one.verb != Verb::Allocate, one.verb == Verb::Free, one.operation.serial)
    });
    let parties = touches.map(Party::touching);
    let ([first, second], [early, late]) = (touches.map(|one| &one.operation), &parties);
    let (from, to) = (stream_name(&first.stream), stream_name(&second.stream));
    let (early, late) = (early.name, late.name);
    let mut advice = match (&first.graph, &second.graph, &*second.stream) {
        (Some(one), Some(other), _) if Arc::ptr_eq(one, other) => format!(
            "missing: an edge in the graph from {early} to {late}. In a capture, an event makes one."
        ),
        (.., Label::Host) => format!("missing: a wait for {from} before {late}."),
        _ => format!(
            "missing: an event that is recorded in {from} after {early}, and that {to} waits for before {late}."
        ),
    };
    if ["cudaMem", "cuMemcpy", "cuMemset"].iter().any(|start| early.starts_with(start))
        && !early.ends_with("Async")
        && first.graph.is_none()
    {
        advice += &format!(" {early} can return before its work is done.");
    }
    let summary = match touches.map(|one| one.verb) {
        [_, Verb::Free] => "memory is freed while another operation may still use it",
        [Verb::Allocate, _] => "memory may be used before it has been allocated",
        _ => "two operations touch the same bytes, and nothing orders them",
    };
    let (summary, memory) = (summary.into(), Some((allocation, Some(bytes))));
    Report { kind: Kind::Unordered, summary, parties: parties.into(), memory, advice }.send();
}

fn freed_use(user: Party, allocation: &Allocation, address: usize, freed: &Freed) {
    let summary = format!("{} uses memory that has been freed", user.name);
    let parties = [user].into_iter().chain(Party::freeing(freed)).collect();
    let (memory, advice) = (byte(allocation, address), String::new());
    Report { kind: Kind::UseAfterFree, summary, parties, memory, advice }.send();
}

/// An operation touches memory after it was freed.
pub fn use_after_free(touch: &Touch, allocation: &Allocation, freed: &Freed) {
    let address = allocation.address + touch.ranges.first().map_or(0, |bytes| bytes.start);
    freed_use(Party::touching(touch), allocation, address, freed);
}

/// The current call is given an address in freed memory.
pub fn freed_argument(allocation: &Allocation, address: usize, freed: &Freed) {
    freed_use(Party::calling(&Site::here(), "is given it"), allocation, address, freed);
}

/// The host touches pinned or managed memory that has been freed, or that `touch` is using.
pub fn host_access(
    site: Site,
    allocation: &Allocation,
    address: usize,
    is_write: Option<bool>,
    touch: Option<Touch>,
) {
    let host = Party::host(&site, is_write);
    if let Some(freed) = allocation.freed() {
        return freed_use(host, allocation, address, &freed);
    }
    let Some(touch) = touch else { return };
    let (device, stream) = (Party::touching(&touch), stream_name(&touch.operation.stream));
    let summary = format!("the host {} memory that {} may still be using", host.verb, device.name);
    let advice = format!(
        "missing: a wait for {stream}, or for an event recorded there after {}, before the host's access.",
        device.name
    );
    let (parties, memory) = (vec![device, host], byte(allocation, address));
    Report { kind: Kind::HostAccess, summary, parties, memory, advice }.send();
}

/// The host touches device memory.
pub fn device_pointer(site: Site, address: usize, is_write: Option<bool>) {
    let (host, allocation) = (Party::host(&site, is_write), memory::nearest(address));
    let summary = format!("the host {} device memory, at {address:#x}", host.verb);
    let memory = allocation.as_ref().and_then(|allocation| byte(allocation, address));
    let advice = "Copy it with cudaMemcpy, or allocate it with cudaMallocManaged.".into();
    Report { kind: Kind::DevicePointer, summary, parties: vec![host], memory, advice }.send();
}

/// The kind of report and the advice for an address that a device cannot use.
fn diagnose(address: usize, device: usize, near: Option<&Allocation>) -> (Kind, String) {
    match near {
        Some(near) if !near.is_reachable_from(device) => {
            let advice = format!(
                "missing: device {device}'s access to this memory of device {}, which \
                 cudaDeviceEnablePeerAccess gives, or cudaMemPoolSetAccess for a pool.",
                near.device
            );
            (Kind::OutOfBounds, advice)
        }
        Some(near) if near.part_for(device, address).is_none() => {
            let advice = match near.mappings().and_then(|mappings| mappings.at(address)) {
                Some(_) => format!(
                    "missing: device {device}'s access to this mapping, which cuMemSetAccess gives."
                ),
                None => "No memory is mapped at the address.".into(),
            };
            (Kind::OutOfBounds, advice)
        }
        None if !memory::is_in_window(address) && is_mapped(address) => {
            let advice = "The address is in the host's pageable memory. Copy the data to the device, \
                          or use pinned or managed memory.";
            (Kind::HostPointer, advice.into())
        }
        _ => (Kind::OutOfBounds, String::new()),
    }
}

/// A library is given an operand that the device cannot use.
pub fn bad_operand(site: &Site, device: usize, address: usize, bytes: usize) {
    let near = memory::nearest(address);
    let (kind, advice) = diagnose(address, device, near.as_deref());
    let summary = format!(
        "{} needs {bytes} bytes at {address:#x}, which are not within memory that the device can use",
        site.call
    );
    let memory = near.as_ref().and_then(|near| byte(near, address));
    Report { kind, summary, parties: vec![Party::calling(site, "is called")], memory, advice }
        .send();
}

/// A library finds an operand in a table that is not aligned as its documentation demands.
pub fn misaligned_operand(site: &Site, address: usize, alignment: usize) {
    let summary = format!("{} is given {address:#x} in a table of pointers", site.call);
    let advice = format!("For these sizes, each such pointer must be a multiple of {alignment}.");
    let near = memory::nearest(address);
    let memory = near.as_ref().and_then(|near| byte(near, address));
    let parties = vec![Party::calling(site, "is called")];
    Report { kind: Kind::Misaligned, summary, parties, memory, advice }.send();
}

/// The PTX machine has found a mistake within a kernel.
pub fn kernel_fault(operation: &Operation, fault: &Fault) {
    let near = fault.address.and_then(memory::nearest);
    let (kind, advice) = match (fault.kind, fault.address) {
        (FaultKind::OutOfBounds, Some(address)) if fault.offset.is_none() => {
            diagnose(address, operation.device, near.as_deref())
        }
        (FaultKind::OutOfBounds, _) => (Kind::OutOfBounds, String::new()),
        (FaultKind::ReadOnly, _) => (Kind::ReadOnly, String::new()),
        (FaultKind::Misaligned, _) => (Kind::Misaligned, String::new()),
        (FaultKind::Barrier, _) => (Kind::Barrier, String::new()),
        (FaultKind::Race, _) => (Kind::Race, String::new()),
        (FaultKind::Unset, _) => (Kind::UnsetValue, String::new()),
        (FaultKind::Assertion | FaultKind::Other, _) => (Kind::Trap, String::new()),
    };
    let Fault { message, thread, block, sequel, .. } = fault;
    let summary = format!("{message}, in thread {thread:?} of block {block:?}{sequel}");
    let mut parties = vec![Party::of(operation, "does so", Some(&fault.place))];
    parties.extend(fault.other.as_deref().map(|place| {
        let name = if kind == Kind::UnsetValue { "the read" } else { "the other access" };
        Party { name, verb: "is", place: Some(place), site: None, operation: None }
    }));
    let memory = near.as_deref().map(|near| (near, None));
    Report { kind, summary, parties, memory, advice }.send();
}

/// An operation hands the host a byte that was computed from an unset value. `at` is where the byte is kept.
pub fn unset_result(
    operation: &Operation,
    place: Option<Arc<str>>,
    allocation: &Allocation,
    at: usize,
    origin: &str,
) {
    let summary = "a result that depends on a value that was never set reaches the host".into();
    let parties = vec![Party::of(operation, "hands it over", place.as_deref())];
    let memory = byte(allocation, at - allocation.host + allocation.address);
    let advice = format!("The unset value came from {origin}.");
    Report { kind: Kind::UnsetValue, summary, parties, memory, advice }.send();
}
