//! Moves data between registers and memory.
//!
//! This file has all the machine's accesses through raw addresses. Those to global memory that may be
//! written are relaxed atomics, since blocks on other threads may use the same words.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, fence};

use bytemuck::Pod;

use super::Area;
use crate::checks::{Touch, Transfer};
use crate::float::{Format, Rounding};
use crate::ir::Update;
use crate::registers::{LANES, Location, Registers, Word, lanes_of};
use crate::types::{Type, ones};
use crate::vectors::vector_functions;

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
    kind: &'m Kind,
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
    /// Each offset of `touch` gives an aligned address, at which its bytes can be read, and written if `kind` does.
    #[inline(always)]
    pub unsafe fn new(
        kind: &'m Kind,
        touch: &'m Touch<'m, 'm>,
        registers: &'m mut Registers<'r>,
    ) -> Self {
        Self { kind, touch, registers }
    }

    /// Whether other threads of the host may use the memory meanwhile.
    #[inline(always)]
    fn is_contended(&self) -> bool {
        self.touch.region.is_writable && self.touch.region.area == Area::Global
    }

    /// Loads the element of each lane that starts so many bytes into its access. It is a `T`, which `widen`
    /// turns into a word of the output.
    #[inline(always)]
    fn gather<T: Pod + Default + TryFrom<u64>, W: Word>(
        &mut self,
        output: Location,
        skipped: usize,
        widen: impl Fn(T) -> W,
    ) {
        let (touch, mut words) = (self.touch, [W::default(); LANES]);
        let (first, is_whole) = (touch.host(0), touch.is_run && touch.bytes == size_of::<T>());
        macro_rules! each {
            ($lane:ident => $value:expr) => {{
                for ($lane, word) in words.iter_mut().enumerate() {
                    *word = widen($value);
                }
                W::write(self.registers, output, touch.lanes, words)
            }};
        }
        // SAFETY: the promise of `new`. A whole run is just the elements of the 32 lanes, and nothing else
        // writes memory that is not contended.
        unsafe {
            let plain = |host: usize| with_exposed_provenance::<T>(host);
            let atomic = |host: usize| read(host, size_of::<T>()).try_into().unwrap_or_default();
            match (self.is_contended(), is_whole) {
                (false, true) => each!(lane => plain(first).add(lane).read()),
                (false, false) => {
                    each!(lane => plain(touch.host + skipped).byte_add(touch.offsets[lane] as usize).read())
                }
                (true, true) => each!(lane => atomic(first + lane * size_of::<T>())),
                (true, false) => each!(lane => atomic(touch.host(lane) + skipped)),
            }
        }
    }

    #[inline(never)]
    fn load_each(&mut self, output: Location, skipped: usize, lanes: u32) {
        let access = &self.touch.site.access;
        for lane in lanes_of(lanes) {
            // SAFETY: the promise of `new`.
            let word = unsafe { read(self.touch.host(lane) + skipped, access.bytes) };
            self.registers.set_lane(output, lane, extend(word, access.bytes, access.is_signed));
        }
    }

    #[inline(never)]
    fn store(&self, lanes: u32) {
        let (touch, bytes) = (self.touch, self.touch.site.access.bytes);
        let (first, is_whole) =
            (touch.host(0), lanes == u32::MAX && touch.is_run && touch.bytes == bytes);
        for (element, &input) in touch.data.iter().enumerate() {
            macro_rules! from {
                ($Word:ty) => {{
                    let row = <$Word>::row(self.registers, input);
                    // SAFETY: as in `gather`.
                    unsafe {
                        if is_whole && bytes == size_of::<$Word>() && !self.is_contended() {
                            return with_exposed_provenance_mut::<[$Word; LANES]>(first).write(*row);
                        }
                        sized!(bytes, at => if is_whole {
                            for (lane, &word) in row.iter().enumerate() {
                                at(first + lane * size_of_val(at(first))).store(word as _, Relaxed);
                            }
                        } else {
                            for lane in lanes_of(lanes) {
                                at(touch.host(lane) + element * bytes).store(row[lane] as _, Relaxed);
                            }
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
        for lane in lanes_of(lanes) {
            let [x, y] =
                inputs.map(|at| self.registers.lane(at, lane) & ones(8 * touch.bytes as u64));
            // SAFETY: the promise of `new`.
            let old = unsafe {
                sized!(touch.bytes, at => {
                    let new = |old| Some(updated(update, is_global, old as _, x, y) as _);
                    at(touch.host(lane)).fetch_update(SeqCst, SeqCst, new).unwrap_or_else(|old| old) as _
                })
            };
            self.registers.set_lane(touch.data[0], lane, old);
        }
    }
}

vector_functions! {
    /// Makes the loads of all the touch's lanes.
    fn load(moving: &mut Moving) {
        let (touch, access) = (moving.touch, &moving.touch.site.access);
        for (element, &output) in touch.data.iter().enumerate() {
            let (skipped, is_signed) = (element * access.bytes, access.is_signed);
            match (access.bytes, output.is_wide()) {
                (4, false) => moving.gather(output, skipped, |x: u32| x),
                (8, _) => moving.gather(output, skipped, |x: u64| x),
                (2, false) if !is_signed => moving.gather(output, skipped, |x: u16| u32::from(x)),
                (1, false) if !is_signed => moving.gather(output, skipped, |x: u8| u32::from(x)),
                _ => moving.load_each(output, skipped, touch.lanes),
            }
        }
    }
}

impl Transfer for Moving<'_, '_> {
    #[inline(always)]
    fn run(&mut self, lanes: u32) {
        let lanes = lanes & self.touch.lanes;
        if lanes == 0 {
            return;
        }
        // A fence beside each strong access makes the host order at least what the kernel's does.
        let is_strong = self.touch.site.access.is_strong();
        if is_strong {
            fence(Release);
        }
        match *self.kind {
            // A gather reads for all lanes, which is wasted on a few.
            Kind::Load if lanes == self.touch.lanes => load(self),
            Kind::Load => {
                for (&output, element) in self.touch.data.iter().zip(0..) {
                    self.load_each(output, element * self.touch.site.access.bytes, lanes);
                }
            }
            Kind::Store => self.store(lanes),
            Kind::Update(update, inputs) => self.update(update, inputs, lanes),
            Kind::Byte(output, byte) => {
                for lane in lanes_of(lanes) {
                    // SAFETY: the promise of `new`.
                    let value = unsafe { read(self.touch.host(lane), 1) } as u32;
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
        let inputs = match self.kind {
            _ if touch.lanes >> lane & 1 == 0 => return 0,
            Kind::Store => touch.data,
            Kind::Update(Update::Exchange, inputs) => &inputs[..1],
            _ => return u32::MAX,
        };
        inputs.iter().enumerate().fold(0, |changes, (element, &input)| {
            // SAFETY: the promise of `new`, for this lane of the touch.
            let old = unsafe { read(touch.host(lane) + element * bytes, bytes) };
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
