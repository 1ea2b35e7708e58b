//! Moves data between registers and memory.
//!
//! This file has all the machine's accesses through raw addresses. They are relaxed atomics, since
//! blocks on other threads may use the same words, so a kernel's race is no undefined behaviour here.

use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, fence};

use super::Area;
use crate::checks::{Touch, Transfer};
use crate::float::{Format, Rounding};
use crate::ir::Update;
use crate::registers::{LANES, Location, Registers, Word, lanes_of};
use crate::types::{Type, ones};

#[derive(Clone, Copy)]
pub enum Kind {
    Load,
    /// Loads one byte into this byte of a register, which is zero.
    Byte(Location, usize),
    Store,
    /// With its two inputs.
    Update(Update, [Location; 2]),
}

/// The accesses of some lanes, which have been checked but not yet made.
pub struct Moving<'m, 'r> {
    kind: Kind,
    touch: &'m Touch<'m, 'm>,
    registers: &'m mut Registers<'r>,
}

/// Evaluates `$body` with `$at` as a function that gives the atomic of `$bytes` at a host's address.
/// That function has the same conditions as `from_ptr`.
macro_rules! sized {
    ($bytes:expr, $at:ident => $body:expr) => {
        match $bytes {
            1 => sized!(@ AtomicU8, $at => $body),
            2 => sized!(@ AtomicU16, $at => $body),
            4 => sized!(@ AtomicU32, $at => $body),
            _ => sized!(@ AtomicU64, $at => $body),
        }
    };
    (@ $Atomic:ident, $at:ident => $body:expr) => {{
        let $at = |address: usize| $Atomic::from_ptr(with_exposed_provenance_mut(address));
        $body
    }};
}

#[inline(always)]
pub fn extend(word: u64, bytes: usize, is_signed: bool) -> u64 {
    let spare = 64 - 8 * bytes;
    if is_signed { ((word << spare) as i64 >> spare) as u64 } else { word }
}

/// # Safety
/// So many bytes can be read at `host`, which is a multiple of that.
#[inline(always)]
pub unsafe fn read(host: usize, bytes: usize) -> u64 {
    // SAFETY: the caller's promise.
    unsafe { sized!(bytes, at => at(host).load(Relaxed) as _) }
}

impl<'m, 'r> Moving<'m, 'r> {
    /// # Safety
    /// Each lane of `touch` has an aligned address, at which its bytes can be read, and written if `kind` does.
    #[inline(always)]
    pub unsafe fn new(
        kind: Kind,
        touch: &'m Touch<'m, 'm>,
        registers: &'m mut Registers<'r>,
    ) -> Self {
        Self { kind, touch, registers }
    }

    /// Calls `visit` with each of the lanes, and the address of one of its elements.
    #[inline(always)]
    fn for_each(touch: &Touch, lanes: u32, element: usize, mut visit: impl FnMut(usize, usize)) {
        let (hosts, offset) = (touch.hosts, element * touch.site.access.bytes);
        match lanes & touch.lanes {
            u32::MAX => (0..LANES).for_each(|lane| visit(lane, hosts[lane] + offset)),
            lanes => lanes_of(lanes).for_each(|lane| visit(lane, hosts[lane] + offset)),
        }
    }

    #[inline(always)]
    fn load(&mut self, lanes: u32) {
        let (touch, access) = (self.touch, &self.touch.site.access);
        for (element, &output) in touch.data.iter().enumerate() {
            macro_rules! into {
                ($Word:ty) => {{
                    let row = <$Word>::row_mut(self.registers, output);
                    // SAFETY: the promise of `new`.
                    unsafe {
                        sized!(access.bytes, at => {
                            Self::for_each(touch, lanes, element, |lane, host| row[lane] = at(host).load(Relaxed) as _)
                        })
                    }
                    if access.is_signed && access.bytes < size_of::<$Word>() {
                        let extend = |lane: usize| row[lane] = extend(row[lane] as _, access.bytes, true) as _;
                        lanes_of(lanes & touch.lanes).for_each(extend);
                    }
                }};
            }
            if output.is_wide() { into!(u64) } else { into!(u32) }
        }
    }

    #[inline(always)]
    fn store(&self, lanes: u32) {
        let touch = self.touch;
        for (element, &input) in touch.data.iter().enumerate() {
            macro_rules! from {
                ($Word:ty) => {{
                    let row = <$Word>::row(self.registers, input);
                    // SAFETY: the promise of `new`.
                    unsafe {
                        sized!(touch.site.access.bytes, at => {
                            Self::for_each(touch, lanes, element, |lane, host| at(host).store(row[lane] as _, Relaxed))
                        })
                    }
                }};
            }
            if input.is_wide() { from!(u64) } else { from!(u32) }
        }
    }

    #[inline(never)]
    fn update(&mut self, update: Update, inputs: [Location; 2], lanes: u32) {
        let (touch, is_global) = (self.touch, self.touch.region.area != Area::Shared);
        for lane in lanes_of(lanes & touch.lanes) {
            let [x, y] =
                inputs.map(|at| self.registers.lane(at, lane) & ones(8 * touch.bytes as u64));
            // SAFETY: the promise of `new`.
            let old = unsafe {
                sized!(touch.bytes, at => {
                    let new = |old| Some(updated(update, is_global, old as _, x, y) as _);
                    at(touch.hosts[lane]).fetch_update(SeqCst, SeqCst, new).unwrap_or_else(|old| old) as _
                })
            };
            self.registers.set_lane(touch.data[0], lane, old);
        }
    }
}

impl Transfer for Moving<'_, '_> {
    #[inline(always)]
    fn run(&mut self, lanes: u32) {
        // A fence beside each strong access makes the host order at least what the kernel's does.
        let is_strong = self.touch.site.access.is_strong();
        if is_strong {
            fence(Release);
        }
        match self.kind {
            Kind::Load => self.load(lanes),
            Kind::Store => self.store(lanes),
            Kind::Update(update, inputs) => self.update(update, inputs, lanes),
            Kind::Byte(output, byte) => {
                for lane in lanes_of(lanes & self.touch.lanes) {
                    // SAFETY: the promise of `new`.
                    let value = unsafe { read(self.touch.hosts[lane], 1) } as u32;
                    u32::row_mut(self.registers, output)[lane] |= value << (8 * byte);
                }
            }
        }
        if is_strong {
            fence(Acquire);
        }
    }

    fn changes(&self, lane: usize) -> u32 {
        let (touch, bytes) = (self.touch, self.touch.site.access.bytes);
        let inputs = match &self.kind {
            _ if touch.lanes >> lane & 1 == 0 => return 0,
            Kind::Store => touch.data,
            Kind::Update(Update::Exchange, inputs) => &inputs[..1],
            _ => return u32::MAX,
        };
        inputs.iter().enumerate().fold(0, |changes, (element, &input)| {
            // SAFETY: the promise of `new`, for this lane of the touch.
            let old = unsafe { read(touch.hosts[lane] + element * bytes, bytes) };
            let difference = (old ^ self.registers.lane(input, lane)).to_le_bytes();
            let changed =
                (0..bytes).fold(0, |all, byte| all | u32::from(difference[byte] != 0) << byte);
            changes | changed << (element * bytes)
        })
    }
}

fn updated(update: Update, is_global: bool, old: u64, x: u64, y: u64) -> u64 {
    match update {
        Update::Add(Type::Pair(format))
        | Update::Min(Type::Pair(format))
        | Update::Max(Type::Pair(format)) => {
            let half =
                |shift: u32| combined(update, format, old >> shift & 0xffff, x >> shift & 0xffff);
            half(16) << 16 | half(0)
        }
        Update::Add(Type::Float(Format::F32)) if is_global => Format::F32.flush(combined(
            update,
            Format::F32,
            Format::F32.flush(old),
            Format::F32.flush(x),
        )),
        Update::Add(Type::Float(format))
        | Update::Min(Type::Float(format))
        | Update::Max(Type::Float(format)) => combined(update, format, old, x),
        Update::Add(_) => old.wrapping_add(x),
        Update::Min(of) => of.value(old).min(of.value(x)) as u64,
        Update::Max(of) => of.value(old).max(of.value(x)) as u64,
        Update::And => old & x,
        Update::Or => old | x,
        Update::Xor => old ^ x,
        Update::Exchange => x,
        Update::CompareAndSwap if old == x => y,
        Update::CompareAndSwap => old,
        Update::Increment if old >= x => 0,
        Update::Increment => old + 1,
        Update::Decrement if old == 0 || old > x => x,
        Update::Decrement => old - 1,
        Update::Arrive { drops } => {
            let expected = (old >> 32).wrapping_sub(if drops { x } else { 0 }) & ones(31);
            match old.wrapping_sub(x) & ones(32) {
                0 => !old & 1 << 63 | expected << 32 | expected,
                pending => old & 1 << 63 | expected << 32 | pending,
            }
        }
    }
}

/// The sum, the least or the greatest of two numbers.
fn combined(update: Update, format: Format, x: u64, y: u64) -> u64 {
    let value = |word| f64::from_bits(Format::F64.encode(format.decode(word), Rounding::Nearest));
    match (update, format) {
        (Update::Add(_), Format::F32) => {
            match f32::from_bits(x as u32) + f32::from_bits(y as u32) {
                sum if sum.is_nan() => ones(31),
                sum => sum.to_bits().into(),
            }
        }
        (Update::Add(_), _) => format
            .encode(format.decode(x).plus(format.decode(y), Rounding::Nearest), Rounding::Nearest),
        _ if value(y).is_nan() => x,
        _ if value(x).is_nan()
            || value(x).total_cmp(&value(y)).is_lt() == matches!(update, Update::Max(_)) =>
        {
            y
        }
        _ => x,
    }
}
