//! Finds the memory behind each access, and checks that the thread may use it so.

use super::block::Context;
use super::gang::{Frame, Gang};
use super::regions::{Area, Name, Region};
use super::spread::{self, Window};
use super::step::each_warp;
use super::transfer::{Kind, Moving, read};
use super::{Attempt, Mistake};
use crate::analysis::origins::Origins;
use crate::checks::{Touch, stack_place};
use crate::error::FaultKind;
use crate::ir::Op;
use crate::kernel::{Site, Step};
use crate::masks::Masks;
use crate::registers::{LANES, Location, Registers, Word, first_lane, mask_of};
use crate::types::{Space, window};

/// All that the lanes of a path can address.
pub struct Memory<'m, 'a> {
    pub context: &'m mut Context<'a>,
    gang: &'m mut Gang,
    /// The warp of the gang whose accesses are being made.
    pub warp: usize,
    frame: Frame,
}

/// What one lane wants to do, for finding its region.
#[derive(Clone, Copy)]
struct Wish {
    space: Option<Space>,
    origins: Origins,
    bytes: u64,
    writes: bool,
}

impl<'m, 'a> Memory<'m, 'a> {
    #[inline(always)]
    pub fn new(gang: &'m mut Gang, context: &'m mut Context<'a>, frame: Frame) -> Self {
        Self { context, gang, warp: 0, frame }
    }

    /// Runs a load, a store or an atomic.
    #[inline(always)]
    pub fn access(&mut self, step: &Step, registers: &mut Registers, lanes: &Masks) -> Attempt {
        let (outputs, inputs, mut lanes) = (step.outputs(), step.inputs(), *lanes);
        let (kind, data) = match step.op {
            Op::Store(_) => (Kind::Store, &inputs[1..]),
            Op::Atomic(_, update) => (Kind::Update(update, [inputs[1], inputs[2]]), outputs),
            _ => (Kind::Load, outputs),
        };
        if let Op::LoadPrefix(_) = step.op {
            each_warp(registers, &lanes.clone(), |registers, mask| {
                self.load_prefixes(step, registers, mask)
                    .map(|whole| lanes.0[registers.warp] = whole)
            })?;
        }
        self.transfer(step, registers, kind, data, 0, &lanes)
    }

    /// Does an [`Op::LoadPrefix`] for the lanes that read less than the whole, and gives the others.
    #[inline(never)]
    fn load_prefixes(&mut self, step: &Step, registers: &mut Registers, mask: u32) -> Attempt<u32> {
        let (outputs, counts) = (step.outputs(), *u32::row(registers, step.inputs()[1]));
        let reading = |byte: usize| mask & mask_of(|lane| counts[lane] as usize > byte);
        let short = mask & !reading(4 * outputs.len() - 1);
        if short != 0 {
            outputs.iter().for_each(|&output| registers.fill(output, short, 0));
        }
        for byte in (0..).take_while(|&byte| short & reading(byte) != 0) {
            let kind = Kind::Byte(outputs[byte / 4], byte % 4);
            self.transfer(
                step,
                registers,
                kind,
                &[],
                byte as u64,
                &Masks::of(registers.warp, short & reading(byte)),
            )
            .map_err(|mut mistake| {
                mistake.lane %= LANES;
                mistake
            })?;
        }
        Ok(mask & !short)
    }

    /// Checks and makes the accesses of the lanes. Each starts `skipped` bytes after its address.
    #[inline(never)]
    fn transfer(
        &mut self,
        step: &Step,
        registers: &mut Registers,
        kind: Kind,
        data: &[Location],
        skipped: u64,
        lanes: &Masks,
    ) -> Attempt {
        let (run, number, addresses) = (self.context.run, step.site as usize, step.inputs()[0]);
        let site = &run.kernel.sites[number];
        let bytes = (data.len() * site.access.bytes).max(1);
        let _whole = (site.access.is_strong() && data.len() > 1).then(|| run.vectors.lock());
        let (region, start) = match &self.context.windows[number] {
            _ if data.is_empty() => (Region::NONE, 0),
            window => (window.region, window.start),
        };
        let (pc, host) = (self.gang.pc, region.host + start as usize);
        let mut touch = Touch {
            site,
            step,
            pc,
            warp: 0,
            lanes: 0,
            bytes,
            data,
            region,
            host,
            offsets: [0; LANES],
            is_run: false,
        };
        each_warp(registers, lanes, |registers, mut left| {
            touch.warp = self.gang.first + registers.warp;
            while left != 0 {
                // Most often all lanes are in the window that this step used the last time.
                let window = &self.context.windows[number];
                let known = touch
                    .region
                    .lasts
                    .then(|| window.measure(&mut touch.offsets, registers, addresses, left));
                match known.flatten() {
                    Some(is_run) => (touch.lanes, touch.is_run) = (left, is_run),
                    None => self.move_window(&mut touch, registers, skipped, left)?,
                }
                // SAFETY: each offset is that of an aligned access within the region, which allows it.
                let mut moving = unsafe { Moving::new(&kind, &touch, registers) };
                self.context.checks.access(&touch, &mut moving);
                left &= !touch.lanes;
            }
            Ok(())
        })?;
        if touch.region.area == Area::Global {
            self.context.has_polled |= site.observes;
            self.context.has_stored |= site.writes && !site.observes;
        }
        Ok(())
    }

    /// Makes `touch` that of the first of some lanes, and of all the others that are in the window around it.
    #[inline(never)]
    fn move_window(
        &mut self,
        touch: &mut Touch<'_, 'a>,
        registers: &Registers,
        skipped: u64,
        lanes: u32,
    ) -> Attempt {
        let (&Site { access, origins, writes, .. }, addresses) =
            (touch.site, touch.step.inputs()[0]);
        let (first, bytes) = (first_lane(lanes), touch.bytes as u64);
        let given = registers.lane(addresses, first);
        let address = given.wrapping_add_signed(access.offset).wrapping_add(skipped);
        let address = match access.space {
            Some(Space::Shared) => window::SHARED | address << 32 >> 32,
            Some(Space::Local) => window::LOCAL | address << 32 >> 32,
            _ => address,
        };
        self.warp = registers.warp;
        let mut region =
            self.find(Wish { space: access.space, origins, bytes, writes }, address, first)?;
        // The single bytes of a prefix need other windows than the step's whole accesses do.
        region.lasts &= !touch.data.is_empty();
        let window = Window::around(region, address - region.start, bytes, given);
        let is_run = window
            .measure(&mut touch.offsets, registers, addresses, lanes)
            .filter(|_| region.blocks.is_none());
        touch.lanes = if is_run.is_some() {
            lanes
        } else {
            window.allowed(&mut touch.offsets, lanes, writes)
        };
        (touch.region, touch.host, touch.is_run) =
            (region, region.host + window.start as usize, is_run == Some(true));
        if region.area == Area::Local {
            spread::interleave(&mut touch.offsets, window.start as u32, touch.lanes);
            (touch.host, touch.is_run) = (region.host, false);
        }
        self.context.windows[touch.step.site as usize] = window;
        Ok(())
    }

    /// Reads one number for one lane's `printf`.
    pub fn read(&mut self, address: u64, bytes: usize, lane: usize) -> Attempt<u64> {
        let wish =
            Wish { space: None, origins: Origins::UNKNOWN, bytes: bytes as u64, writes: false };
        let region = self.find(wish, address, lane)?;
        let offset = (address - region.start) as usize;
        let host = region.host
            + if region.area == Area::Local { stack_place(offset, lane) } else { offset };
        self.context.checks.printed(self.gang.first + self.warp, lane, self.gang.pc, &region, host);
        // SAFETY: the region holds these bytes, which are aligned.
        Ok(unsafe { read(host, bytes) })
    }

    /// The region that allows one lane's access at a generic address.
    #[inline(never)]
    fn find(&mut self, wish: Wish, address: u64, lane: usize) -> Attempt<Region<'a>> {
        let Wish { bytes, writes, .. } = wish;
        let what = || {
            let (verb, plural) =
                (if writes { "write" } else { "read" }, if bytes == 1 { "" } else { "s" });
            format!("a {verb} of {bytes} byte{plural}")
        };
        let Some(region) = self.region(wish, address) else {
            let launch = self.context.run.launch;
            let place = match window::of(address) {
                window::SHARED => {
                    format!("{:#x} in shared memory, which is in no variable", address as u32)
                }
                _ if launch.heap.is_some_and(|heap| heap.holds(address as usize)) => {
                    format!("{address:#x} in the heap, which is freed or was never allocated")
                }
                _ if launch.allocations.is_some() => {
                    format!("{address:#x}, which is in no allocation")
                }
                _ => format!("{address:#x}, which is in none of the operands"),
            };
            let mistake =
                Mistake::new(FaultKind::OutOfBounds, lane, format!("{} at {place}", what()));
            return Err(Mistake {
                address: (address < window::SHARED).then_some(address as usize),
                ..mistake
            }
            .into());
        };
        let offset = address.wrapping_sub(region.start) as i64;
        let refused = |writes| region.blocks?.first_refused(offset.try_into().ok()?, bytes, writes);
        let (kind, why) = if let Some(block) = refused(false) {
            (FaultKind::OutOfBounds, format!("was not given its block {block}"))
        } else if !region.holds(address, bytes) {
            (FaultKind::OutOfBounds, format!("has {} bytes", region.bytes))
        } else if writes && !region.is_writable {
            (FaultKind::ReadOnly, "may only be read".into())
        } else if let Some(block) = refused(true).filter(|_| writes) {
            (FaultKind::ReadOnly, format!("may only be read in its block {block}"))
        } else if address & (bytes - 1) != 0 {
            (FaultKind::Misaligned, "is not aligned there".into())
        } else {
            return Ok(region);
        };
        let message = format!("{} at offset {offset} of {}, which {why}", what(), region.name);
        Err(Mistake::new(kind, lane, message).at(region.name, offset).into())
    }

    /// The region that an access is within, or else the one that it most likely meant. Its start and its host's
    /// address are equal modulo 8.
    fn region(&mut self, wish: Wish, address: u64) -> Option<Region<'a>> {
        let run = self.context.run;
        let region = |area, start, base: usize, bytes: usize, name| Region {
            start,
            bytes: bytes as u64,
            host: base,
            base,
            area,
            is_writable: area != Area::Parameters,
            lasts: area != Area::Local,
            name: Name::Other(name),
            blocks: None,
        };
        match (wish.space, window::of(address)) {
            (None | Some(Space::Shared), window::SHARED) => {
                let variable = ((address - window::SHARED) / window::SLOT).checked_sub(1)? as usize;
                let slot = *self.context.shared_slots.get(variable)?;
                let base = self.context.shared.as_mut_ptr().expose_provenance();
                let (start, name) = (
                    window::SHARED + window::shared_variable(variable),
                    &run.kernel.shared[variable].name,
                );
                Some(Region {
                    host: base + slot.offset,
                    ..region(Area::Shared, start, base, slot.bytes, name)
                })
            }
            (None | Some(Space::Local), window::LOCAL) => {
                let bytes = self.frame.stack as usize
                    + run.kernel.functions[self.frame.function as usize].stack_bytes;
                let base = self.gang.warps[self.warp].stack.as_mut_ptr().expose_provenance();
                Some(region(Area::Local, window::LOCAL, base, bytes, "the thread's stack"))
            }
            (None, window::PARAMETERS) => {
                let (bytes, base) =
                    (8 * run.parameters.len(), run.parameters.as_ptr().expose_provenance());
                Some(region(
                    Area::Parameters,
                    window::PARAMETERS,
                    base,
                    bytes,
                    "the kernel's parameters",
                ))
            }
            _ => run.regions.find(address, wish.bytes, wish.origins),
        }
    }
}
