//! The addresses of a warp's access, as offsets of 32 bits, so that a few vector instructions check them all.

use super::regions::Region;
use crate::checks::stack_place;
use crate::registers::{BITS, LANES, Location, Registers, Word, first_lane, lanes_of};
use crate::vectors::vector_functions;

pub type Offsets = [u32; LANES];

/// A window has at most so many bytes on each side of the access that it was made for.
const REACH: u64 = 1 << 29;

/// The part of a region in which one step makes its accesses. Offsets count from its start, which is aligned.
#[derive(Clone, Copy)]
pub struct Window<'a> {
    pub region: Region<'a>,
    /// Where it starts: in the region, and as a value of the step's address register.
    pub start: u64,
    origin: u64,
    /// The size of an access is 2 to this power.
    shift: u32,
    /// How many such accesses it has room for.
    room: u32,
}

impl<'a> Window<'a> {
    pub const NONE: Self = Self { region: Region::NONE, start: 0, origin: 0, shift: 0, room: 0 };

    /// The window around an aligned access of so many `bytes`, at `offset` in a region that holds it. The
    /// address register had the value `given`.
    pub fn around(region: Region<'a>, offset: u64, bytes: u64, given: u64) -> Self {
        let (before, after) =
            (offset.min(REACH) & !(bytes - 1), (region.bytes - offset).min(REACH));
        let (shift, room) = (bytes.trailing_zeros(), ((before + after) / bytes) as u32);
        Self { region, start: offset - before, origin: given.wrapping_sub(before), shift, room }
    }

    /// Sets the `offsets` of some lanes, which have their addresses in a register. The other lanes get the first
    /// one's. If all are within the window, this says whether each lane's bytes follow those of the one before.
    #[inline(always)]
    pub fn measure(
        &self,
        offsets: &mut Offsets,
        registers: &Registers,
        addresses: Location,
        lanes: u32,
    ) -> Option<bool> {
        if !addresses.is_wide() {
            narrow_distances(offsets, u32::row(registers, addresses), self.origin as u32);
        } else if wide_distances(offsets, u64::row(registers, addresses), self.origin) >> 32 != 0 {
            let words = u64::row(registers, addresses);
            for lane in lanes_of(lanes) {
                offsets[lane] =
                    words[lane].wrapping_sub(self.origin).try_into().unwrap_or(u32::MAX);
            }
        }
        if lanes != u32::MAX {
            fill_others(offsets, lanes);
        }
        let (first, last) = (offsets[0], offsets[LANES - 1]);
        let is_run =
            last.checked_sub(first) == Some(31 << self.shift) && gaps(offsets, self.shift) == 0;
        let (greatest, bits) =
            if is_run { (last, first) } else { (greatest(offsets), any_bits(offsets)) };
        (greatest >> self.shift < self.room && bits.trailing_zeros() >= self.shift)
            .then_some(is_run)
    }

    /// Those of the lanes whose accesses the window and its region allow. The first lane's is one of them, and
    /// the others get its offset.
    pub fn allowed(&self, offsets: &mut Offsets, lanes: u32, writes: bool) -> u32 {
        let is_allowed = |&lane: &usize| {
            let (start, bytes) = (self.start + u64::from(offsets[lane]), 1 << self.shift);
            let refused =
                self.region.blocks.and_then(|blocks| blocks.first_refused(start, bytes, writes));
            offsets[lane].rotate_right(self.shift) < self.room && refused.is_none()
        };
        let kept = lanes_of(lanes).filter(is_allowed).fold(0, |all, lane| all | 1 << lane);
        fill_others(offsets, kept);
        kept
    }
}

vector_functions! {
    /// Gives the bits that are set in any whole distance.
    fn wide_distances(offsets: &mut Offsets, words: &[u64; LANES], origin: u64) -> u64 {
        (0..LANES).for_each(|lane| offsets[lane] = (words[lane] as u32).wrapping_sub(origin as u32));
        words.iter().fold(0, |all, word| all | word.wrapping_sub(origin))
    }

    fn narrow_distances(offsets: &mut Offsets, words: &[u32; LANES], origin: u32) {
        (0..LANES).for_each(|lane| offsets[lane] = words[lane].wrapping_sub(origin));
    }

    fn fill_others(offsets: &mut Offsets, lanes: u32) {
        let first = offsets[first_lane(lanes)];
        for (offset, bit) in offsets.iter_mut().zip(BITS) {
            let kept = u32::from(lanes & bit != 0).wrapping_neg();
            *offset = *offset & kept | first & !kept;
        }
    }

    /// Zero just if each offset is 2^`shift` more than the one before.
    fn gaps(offsets: &Offsets, shift: u32) -> u32 {
        offsets.iter().zip(0u32..).fold(0, |all, (offset, lane)| all | offset.wrapping_sub(lane << shift) ^ offsets[0])
    }

    fn greatest(offsets: &Offsets) -> u32 {
        offsets.iter().fold(0, |greatest, &offset| greatest.max(offset))
    }

    fn any_bits(offsets: &Offsets) -> u32 {
        offsets.iter().fold(0, |all, offset| all | offset)
    }

    /// Turns offsets from byte `start` of each lane's own stack into those among the warp's stacks.
    pub fn interleave(offsets: &mut Offsets, start: u32, lanes: u32) {
        for (lane, offset) in offsets.iter_mut().enumerate() {
            *offset = stack_place((start + *offset) as usize, lane) as u32;
        }
        fill_others(offsets, lanes);
    }
}
