//! What is remembered of one access to one word.

use crate::ir::Scope;
use crate::kernel::Site;
use crate::registers::LANES;

/// From the lowest bits up: the word's bytes (4), flags (4), the line (14), the thread (10), and a *stamp* (32).
/// The stamp is the block's number above the block's time, and the more blocks there are, the fewer bits the
/// time has. A record with no bytes stands for no access.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Record(pub u64);

const WRITES: u64 = 1 << 4;
const STRONG: u64 = 1 << 5;
/// It is strong, with the scope of the device.
const WIDE: u64 = 1 << 6;
/// A later write that it was ordered before has changed the word.
const OVERWRITTEN: u64 = 1 << 7;
/// Stands for this line and all later ones.
const LAST_LINE: u32 = (1 << 14) - 1;

impl Record {
    /// It has no bytes yet.
    #[inline(always)]
    pub fn new(site: &Site, thread: usize, stamp: u32) -> Self {
        let strength = match (site.access.is_strong(), site.access.scope) {
            (false, _) => 0,
            (true, Scope::Block) => STRONG,
            (true, Scope::Device) => STRONG | WIDE,
        };
        let flags = strength | if site.writes { WRITES } else { 0 };
        Self(u64::from(site.line.min(LAST_LINE)) << 8 | flags).of_thread(thread).at(stamp)
    }

    #[inline(always)]
    pub fn bytes(self) -> u8 {
        self.0 as u8 & 15
    }

    #[inline(always)]
    pub fn with_bytes(self, bytes: u8) -> Self {
        Self(self.0 & !15 | u64::from(bytes))
    }

    #[inline(always)]
    pub fn thread(self) -> usize {
        (self.0 as u32 >> 22) as usize
    }

    #[inline(always)]
    pub fn warp(self) -> usize {
        self.thread() / LANES
    }

    /// The same access by the thread that is so many further on.
    #[inline(always)]
    pub fn of_thread(self, further: usize) -> Self {
        Self(self.0 + ((further as u64) << 22))
    }

    #[inline(always)]
    pub fn stamp(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    pub fn at(self, stamp: u32) -> Self {
        Self(u64::from(stamp) << 32 | u64::from(self.0 as u32))
    }

    pub fn line(self) -> Option<usize> {
        Some(self.0 as u32 >> 8 & LAST_LINE)
            .filter(|&line| line != LAST_LINE)
            .map(|line| line as usize)
    }

    #[inline(always)]
    pub fn writes(self) -> bool {
        self.0 & WRITES != 0
    }

    #[inline(always)]
    pub fn is_strong(self) -> bool {
        self.0 & STRONG != 0
    }

    #[inline(always)]
    pub fn is_overwritten(self) -> bool {
        self.0 & OVERWRITTEN != 0
    }

    pub fn overwritten(self) -> Self {
        Self(self.0 | OVERWRITTEN)
    }

    /// Whether both are strong, and each is in the other's scope.
    #[inline(always)]
    pub fn is_atomic_with(self, other: Self, is_same_block: bool) -> bool {
        self.0 & other.0 & if is_same_block { STRONG } else { WIDE } != 0
    }

    /// Whether whatever conflicts with `older` on these bytes conflicts with this too.
    #[inline(always)]
    pub fn covers(self, older: Self) -> bool {
        let is_as_weak = !self.is_strong() || (self.0 ^ older.0) & (STRONG | WIDE) == 0;
        is_as_weak && (self.writes() || !older.writes())
    }

    /// Whether they differ only in who made them, where and when.
    #[inline(always)]
    pub fn is_like(self, other: Self) -> bool {
        self.0 as u8 == other.0 as u8
    }
}
