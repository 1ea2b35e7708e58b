//! Finds the memory behind each access, and checks that the thread may use it so.

use super::block::Context;
use super::regions::{Area, Name, Region};
use super::transfer::{Kind, Moving, read};
use super::warp::{Frame, Warp};
use super::{Attempt, Mistake};
use crate::analysis::origins::Origins;
use crate::checks::{Touch, stack_place};
use crate::error::FaultKind;
use crate::ir::Op;
use crate::kernel::Step;
use crate::registers::{BITS, LANES, Location, Registers, Word, first_lane, lanes_of, mask_of};
use crate::types::{Space, window};

/// All that the lanes of a path can address.
pub struct Memory<'m, 'a> {
    pub context: &'m mut Context<'a>,
    warp: &'m mut Warp,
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
    pub fn new(warp: &'m mut Warp, context: &'m mut Context<'a>, frame: Frame) -> Self {
        Self { context, warp, frame }
    }

    /// Runs a load, a store or an atomic.
    #[inline(always)]
    pub fn access(&mut self, step: &Step, registers: &mut Registers, mask: u32) -> Attempt {
        let (outputs, inputs) = (step.outputs(), step.inputs());
        let access = &self.context.run.kernel.sites[step.site as usize].access;
        let (kept, window) = match access.space {
            Some(Space::Shared) => (u32::MAX.into(), window::SHARED),
            Some(Space::Local) => (u32::MAX.into(), window::LOCAL),
            _ => (u64::MAX, 0),
        };
        let mut addresses = registers.get(inputs[0]);
        addresses
            .iter_mut()
            .for_each(|at| *at = at.wrapping_add_signed(access.offset) & kept | window);
        let (kind, data, mask) = match step.op {
            Op::Load(_) => (Kind::Load, outputs, mask),
            Op::Store(_) => (Kind::Store, &inputs[1..], mask),
            Op::Atomic(_, update) => (Kind::Update(update, [inputs[1], inputs[2]]), outputs, mask),
            _ => (Kind::Load, outputs, self.load_prefixes(step, registers, &addresses, mask)?),
        };
        self.transfer(step, registers, kind, data, &addresses, mask)
    }

    /// Does an [`Op::LoadPrefix`] for the lanes that read less than the whole, and gives the others.
    #[inline(never)]
    fn load_prefixes(
        &mut self,
        step: &Step,
        registers: &mut Registers,
        addresses: &[u64; LANES],
        mask: u32,
    ) -> Attempt<u32> {
        let (outputs, counts) = (step.outputs(), *u32::row(registers, step.inputs()[1]));
        let reading = |byte: usize| mask & mask_of(|lane| counts[lane] as usize > byte);
        let short = mask & !reading(4 * outputs.len() - 1);
        outputs
            .iter()
            .take_while(|_| short != 0)
            .for_each(|&output| registers.fill(output, short, 0));
        for byte in (0..).take_while(|&byte| short & reading(byte) != 0) {
            let (kind, addresses) = (
                Kind::Byte(outputs[byte / 4], byte % 4),
                addresses.map(|at| at.wrapping_add(byte as u64)),
            );
            self.transfer(step, registers, kind, &[], &addresses, short & reading(byte))?;
        }
        Ok(mask & !short)
    }

    /// Checks and makes the accesses of the lanes, one region at a time. Most often all use the region that
    /// this step used the last time.
    #[inline(always)]
    fn transfer(
        &mut self,
        step: &Step,
        registers: &mut Registers,
        kind: Kind,
        data: &[Location],
        addresses: &[u64; LANES],
        mut left: u32,
    ) -> Attempt {
        let (run, number) = (self.context.run, step.site as usize);
        let site = &run.kernel.sites[number];
        let bytes = if data.is_empty() { 1 } else { (data.len() * site.access.bytes) as u64 };
        while left != 0 {
            let (first, known) = (first_lane(left), &self.context.regions[number]);
            let address = addresses[first];
            if !(known.lasts && known.holds(address, bytes)) || address & (bytes - 1) != 0 {
                let wish = Wish {
                    space: site.access.space,
                    origins: site.origins,
                    bytes,
                    writes: site.writes,
                };
                self.context.regions[number] = self.find(wish, address, first)?;
            }
            let region = &self.context.regions[number];
            let (mut hosts, mut strays, mut scattered) = ([0; LANES], 0, 0);
            let (room, mut expected) = (region.bytes - bytes, addresses[0]);
            for lane in 0..LANES {
                // Regions are shorter than 2^63, so one of the two is negative just if the access is outside.
                let offset = addresses[lane].wrapping_sub(region.start);
                let misplaced = offset
                    | room.wrapping_sub(offset)
                    | (addresses[lane] & (bytes - 1)).wrapping_neg();
                strays |= (misplaced as i64 >> 63) as u64 & u64::from(BITS[lane]);
                scattered |= addresses[lane] ^ expected;
                expected = expected.wrapping_add(bytes);
                hosts[lane] = region.host.wrapping_add(offset as usize);
            }
            let mut lanes = left & !(strays as u32);
            if let Some(blocks) = region.blocks {
                let refused = |&lane: &usize| {
                    blocks
                        .first_refused(addresses[lane] - region.start, bytes, site.writes)
                        .is_some()
                };
                lanes_of(lanes).filter(refused).for_each(|lane| lanes &= !BITS[lane]);
            }
            if region.area == Area::Local {
                for lane in lanes_of(lanes) {
                    hosts[lane] = region.host + stack_place(hosts[lane] - region.host, lane);
                }
            }
            let is_run = lanes == u32::MAX && scattered == 0 && region.area != Area::Local;
            let touch = Touch {
                site,
                step,
                pc: self.warp.pc,
                warp: self.warp.index,
                lanes,
                bytes: bytes as usize,
                data,
                region,
                hosts: &hosts,
                is_run,
            };
            if region.area == Area::Global {
                self.context.has_polled |= site.observes;
                self.context.has_stored |= site.writes && !site.observes;
            }
            let _whole = (site.access.is_strong() && data.len() > 1).then(|| run.vectors.lock());
            // SAFETY: each of these lanes has an aligned address within the region, which allows the access.
            let mut moving = unsafe { Moving::new(kind, &touch, registers) };
            self.context.checks.access(&touch, &mut moving);
            left &= !lanes;
        }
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
        self.context.checks.printed(self.warp.index, lane, self.warp.pc, &region, host);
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
                let base = self.warp.stack.as_mut_ptr().expose_provenance();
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
