//! Copies and fills.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anabranch_ptx::Mark;

use super::error::valid;
use super::history::Verb;
use super::job::Job;
use super::memory::{self, Allocation, Freed, Space};
use super::region::Region;
use super::streams::{self, Wait};
use super::work::Work;
use super::{Error, Handle, Result, devices, lock, marks};
use crate::report;

/// The source or the target of a copy or a fill.
#[derive(Clone)]
pub struct Side {
    /// Its bytes.
    pub region: Region,
    /// Without one, it is pageable memory of the host.
    pub allocation: Option<Arc<Allocation>>,
}

impl Side {
    /// Finds the memory of a region that is not empty. With `is_on_device`, it cannot be pageable.
    pub fn new(region: Region, is_on_device: bool) -> Result<Self> {
        let Region { address, .. } = region;
        let Some(found) = memory::find(address) else {
            let fits = address != 0 && address.checked_add(region.span()).is_some();
            valid(fits && !is_on_device && !memory::is_in_window(address))?;
            return Ok(Self { region, allocation: None });
        };
        if let Some(freed @ Freed::Call(_)) = found.freed() {
            report::freed_argument(&found, address, &freed);
            return Err(Error::InvalidValue);
        }
        valid(found.holds(address, region.span()))?;
        Ok(Self { region, allocation: Some(found) })
    }

    /// The device whose own memory it is.
    pub(super) fn device(&self) -> Option<usize> {
        self.allocation
            .as_ref()
            .filter(|one| !one.is_host_visible())
            .map(|one| one.device_at(self.region.address))
    }

    /// Fails if it is virtual memory that is not all mapped, or not open to a device. That is its own by default.
    fn check_mapped(&self, device: Option<usize>, is_written: bool) -> Result {
        let Some(within) = self.allocation.as_ref().filter(|one| one.mappings().is_some()) else {
            return Ok(());
        };
        let (start, end) = (self.region.address, self.region.address + self.region.span());
        let device = device.unwrap_or_else(|| within.device_at(start));
        let is_allowed = within.allows(device, start..end, is_written);
        if !is_allowed {
            report::say(&format!(
                "{} is given virtual memory that is not mapped, or to which device {device} has not been \
                 given that access by cuMemSetAccess",
                report::Site::here().call
            ));
        }
        valid(is_allowed)
    }

    fn is_pageable(&self) -> bool {
        self.allocation.is_none()
    }

    fn is_shared(&self) -> bool {
        self.allocation.as_ref().is_some_and(|one| one.is_host_visible())
    }

    fn syncs_copies(&self) -> bool {
        self.allocation.as_ref().is_some_and(|one| one.syncs_copies.load(Relaxed))
    }

    /// Whether it is pageable or pinned, which managed memory is not.
    fn is_on_host(&self) -> bool {
        let space = self.allocation.as_ref().map(|one| &one.space);
        matches!(space, None | Some(Space::Pinned(_) | Space::Registered(_)))
    }

    fn touch(&self, job: &mut Job, verb: Verb) -> usize {
        let within = self.allocation.as_ref();
        within.map_or(self.region.address, |within| job.touch(within, self.region, verb))
    }
}

/// A copy between two regions of one shape.
pub struct Transfer {
    /// The target.
    pub to: Side,
    /// The source.
    pub from: Side,
    /// The kind that the program gave, which it can ask a graph's node for.
    pub kind: i32,
    /// Whether the program named the two devices, so that neither needs access to the other's virtual memory.
    pub is_between_peers: bool,
    /// The rows of a pageable source, as they were when the call was made.
    staged: Option<Vec<u8>>,
}

impl Transfer {
    /// # Safety
    /// A side that is pageable stays valid for as long as CUDA asks: during the call that submits the copy, or
    /// until the last launch of a graph that has it.
    pub unsafe fn new(to: Side, from: Side, kind: i32) -> Result<Self> {
        valid(to.allocation.as_ref().is_none_or(|one| one.is_writable()))?;
        Ok(Self { to, from, kind, is_between_peers: false, staged: None })
    }

    /// Checks that a device can make the copy.
    pub fn check_for(&self, device: usize) -> Result {
        let device = (!self.is_between_peers).then_some(device);
        self.to.check_mapped(device, true).and(self.from.check_mapped(device, false))
    }

    /// Submits the copy, and waits for as much as CUDA's rules for its two kinds of memory say.
    pub fn submit(mut self, stream: Handle, is_async: bool) -> Result {
        let (is_captured, is_legacy) = {
            let mut state = lock()?;
            let stream = state.resolve(stream)?;
            self.check_for(state.streams[&stream].device)?;
            (state.is_capturing(stream)?, state.is_legacy(stream))
        };
        let Self { to, from, .. } = &self;
        // In a default stream, a copy between two devices is ordered with all the work of both.
        let peers = to.device().zip(from.device()).filter(|(to, from)| to != from);
        let peers = peers.filter(|_| is_legacy || !is_async);
        if let Some((to, from)) = peers {
            [devices::current(), to, from].into_iter().try_for_each(devices::synchronize)?;
        }
        let wait = match is_async {
            true if is_captured => Wait::No,
            _ if peers.is_some() => Wait::Done,
            _ if to.is_pageable() || (to.is_on_host() && from.is_on_host()) => Wait::Done,
            false if self.shares_with_host() || to.syncs_copies() || from.syncs_copies() => {
                Wait::Done
            }
            false if from.is_pageable() => Wait::Earlier,
            true if from.is_pageable() => {
                self.stage()?;
                Wait::No
            }
            _ => Wait::No,
        };
        streams::submit(stream, Work::Copy(Arc::new(self)), wait)
    }

    fn stage(&mut self) -> Result {
        let (region, mut staged) = (self.from.region, Vec::<u8>::new());
        staged.try_reserve_exact(region.bytes()).or(Err(Error::MemoryAllocation))?;
        for row in region.rows() {
            let row = with_exposed_provenance(region.address + row);
            // SAFETY: whoever made the transfer vouched for its pageable source.
            staged.extend_from_slice(unsafe { std::slice::from_raw_parts(row, region.width) });
        }
        let (width, rows) = (region.width, region.repeats[0].0);
        let repeats = [(rows, width), (region.repeats[1].0, rows * width)];
        self.from.region = Region { address: staged.as_ptr().expose_provenance(), width, repeats };
        self.staged = Some(staged);
        Ok(())
    }

    pub(super) fn shares_with_host(&self) -> bool {
        self.to.is_shared() || self.from.is_shared()
    }

    pub(super) fn run(&self, job: &mut Job) {
        let (from, to) = (self.from.touch(job, Verb::Read), self.to.touch(job, Verb::Write));
        let bytes = self.to.region.width;
        let mut unset = None;
        for (from_row, to_row) in self.from.region.rows().zip(self.to.region.rows()) {
            let (from, to) = (from + from_row, to + to_row);
            let target = with_exposed_provenance_mut::<u8>(to);
            // SAFETY: each side is within an allocation that we keep alive, or was vouched for.
            unsafe { target.copy_from(with_exposed_provenance(from), bytes) };
            let Some(marks) = marks() else { continue };
            if self.to.is_pageable() || self.to.is_shared() {
                let is_marked = unset.is_none() && !self.from.is_pageable();
                unset = if is_marked { marks.first_unset(from..from + bytes, true) } else { unset };
            } else if self.from.is_pageable() || from.abs_diff(to) < bytes {
                marks.mark(to..to + bytes, Mark::SET);
            } else {
                marks.copy(from, to, bytes);
            }
        }
        if let (Some((at, mark)), Some(source), Some(marks)) =
            (unset, &self.from.allocation, marks())
        {
            report::unset_result(&job.operation, None, source, at, &marks.origin(mark));
        }
    }
}

/// Sets each element of a region to one value.
pub struct Fill {
    /// The region.
    pub to: Side,
    /// Its low bytes are the element.
    pub value: u32,
    /// 1, 2 or 4. It divides the address and the length of each row.
    pub element_bytes: usize,
}

impl Fill {
    /// A fill of a region that is not empty.
    pub fn new(region: Region, value: u32, element_bytes: usize) -> Result<Self> {
        let pitches = region.repeats.iter().filter(|axis| axis.0 > 1).map(|axis| axis.1);
        let bits = pitches.fold(region.address | region.width, |all, pitch| all | pitch);
        valid(matches!(element_bytes, 1 | 2 | 4) && bits.is_multiple_of(element_bytes))?;
        let to = Side::new(region, true)?;
        valid(to.allocation.as_ref().is_some_and(|one| one.is_writable()))?;
        Ok(Self { to, value, element_bytes })
    }

    /// Checks that a device can make the fill.
    pub fn check_for(&self, device: usize) -> Result {
        self.to.check_mapped(Some(device), true)
    }

    /// Submits the fill. Even one that is not asynchronous waits only if the host can see the memory.
    pub fn submit(self, stream: Handle, is_async: bool) -> Result {
        let device = lock()?.stream(stream)?.device;
        self.check_for(device)?;
        let waits = self.shares_with_host() || self.to.syncs_copies();
        let wait = if !is_async && waits { Wait::Done } else { Wait::No };
        streams::submit(stream, Work::Fill(Arc::new(self)), wait)
    }

    pub(super) fn shares_with_host(&self) -> bool {
        self.to.is_shared()
    }

    pub(super) fn run(&self, job: &mut Job) {
        let to = self.to.touch(job, Verb::Write);
        for bytes in self.to.region.ranges(to) {
            let (start, count) = (with_exposed_provenance_mut::<u8>(bytes.start), bytes.len());
            // SAFETY: the bytes are within an allocation that we keep alive, and are aligned for the element.
            unsafe {
                match self.element_bytes {
                    1 => start.write_bytes(self.value as u8, count),
                    2 => (0..count / 2).for_each(|n| *start.cast::<u16>().add(n) = self.value as _),
                    _ => (0..count / 4).for_each(|n| *start.cast::<u32>().add(n) = self.value),
                }
            }
            marks().inspect(|marks| marks.mark(bytes, Mark::SET));
        }
    }
}
