//! The registers of a running block, and routines that work on all 32 lanes of them.
//!
//! A narrow register is one row with a word for each lane, and a wide one takes two rows. A block's first
//! rows hold the values that all its warps share. Those of each gang follow, where the rows that
//! its warps have for one register lie side by side.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use crate::masks::Masks;
use crate::vectors::vector_functions;

pub const LANES: usize = 32;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Row([u32; LANES]);

/// Where a register is. The top bits say whether it is a warp's own, and whether it is wide.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Location(u32);

impl Location {
    pub fn new(row: usize, is_wide: bool, is_private: bool) -> Self {
        Self(u32::from(is_private) << 31 | u32::from(is_wide) << 30 | row as u32)
    }

    #[inline(always)]
    pub fn is_wide(self) -> bool {
        self.0 >> 30 & 1 == 1
    }

    #[inline(always)]
    pub fn is_private(self) -> bool {
        self.0 >> 31 == 1
    }

    /// Its first row, for a gang of so many `warps` whose rows start at `base`.
    #[inline(always)]
    pub fn row(self, base: usize, warps: usize) -> usize {
        let row = (self.0 << 2 >> 2) as usize;
        if self.is_private() { base + row * warps } else { row }
    }
}

/// The registers as one gang sees them. Each write takes a mask of the lanes that it changes.
pub struct Registers<'a> {
    pub rows: &'a mut [Row],
    /// Where the gang's rows start, and how many warps it has.
    pub base: usize,
    pub warps: usize,
    /// The warp of the gang whose registers are read and written.
    pub warp: usize,
}

/// The lanes of a mask, from the lowest.
#[inline]
pub fn lanes_of(mut mask: u32) -> impl Iterator<Item = usize> + Clone {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| first_lane(mask));
        mask &= mask.wrapping_sub(1);
        lane
    })
}

#[inline(always)]
pub fn first_lane(mask: u32) -> usize {
    mask.trailing_zeros() as usize % LANES
}

/// The lanes for which `holds` does.
#[inline(always)]
pub fn mask_of(holds: impl Fn(usize) -> bool) -> u32 {
    let mut mask = 0;
    for (lane, bit) in BITS.iter().enumerate() {
        mask |= bit & u32::from(holds(lane)).wrapping_neg();
    }
    mask
}

/// Each value that the lanes of `mask` hold, with the lanes that hold it.
#[inline]
pub fn groups<T: Copy + PartialEq>(
    values: [T; LANES],
    mut mask: u32,
) -> impl Iterator<Item = (T, u32)> {
    std::iter::from_fn(move || {
        let value = values[lanes_of(mask).next()?];
        let group = mask_of(|lane| values[lane] == value) & mask;
        mask &= !group;
        Some((value, group))
    })
}

/// Each lane's bit in a mask. Loops that take it from here can be vectorised without variable shifts.
pub const BITS: [u32; LANES] = {
    let (mut bits, mut lane) = ([0; LANES], 0);
    while lane < LANES {
        bits[lane] = 1 << lane;
        lane += 1;
    }
    bits
};

/// What a register holds for each lane.
pub trait Word: Pod + Default {
    /// How many rows a register takes.
    const ROWS: usize = size_of::<Self>() / 4;

    fn blend(row: &mut [Self; LANES], mask: u32, words: [Self; LANES]);

    /// The row of a register for the gang's first warp, and how much further on it is for each next one.
    #[inline(always)]
    fn locate(registers: &Registers, at: Location) -> (usize, usize) {
        (at.row(registers.base, registers.warps), usize::from(at.is_private()) * Self::ROWS)
    }

    #[inline(always)]
    fn at(rows: &[Row], (first, stride): (usize, usize), warp: usize) -> &[Self; LANES] {
        &bytemuck::cast_slice(
            &rows[first + warp * stride..=first + warp * stride + (Self::ROWS - 1)],
        )[0]
    }

    #[inline(always)]
    fn at_mut(
        rows: &mut [Row],
        (first, stride): (usize, usize),
        warp: usize,
    ) -> &mut [Self; LANES] {
        &mut bytemuck::cast_slice_mut(
            &mut rows[first + warp * stride..=first + warp * stride + (Self::ROWS - 1)],
        )[0]
    }

    #[inline(always)]
    fn row<'a>(registers: &'a Registers, at: Location) -> &'a [Self; LANES] {
        Self::at(registers.rows, Self::locate(registers, at), registers.warp)
    }

    #[inline(always)]
    fn row_mut<'a>(registers: &'a mut Registers, at: Location) -> &'a mut [Self; LANES] {
        let place = Self::locate(registers, at);
        Self::at_mut(registers.rows, place, registers.warp)
    }

    #[inline(always)]
    fn write(registers: &mut Registers, at: Location, mask: u32, words: [Self; LANES]) {
        Self::blend(Self::row_mut(registers, at), mask, words)
    }
}

macro_rules! words {
    ($($type:ty),*) => {$(
        impl Word for $type {
            #[inline(always)]
            fn blend(row: &mut [Self; LANES], mask: u32, words: [Self; LANES]) {
                if mask == u32::MAX {
                    *row = words;
                    return;
                }
                for lane in 0..LANES {
                    let chosen = Self::from(mask & BITS[lane] != 0).wrapping_neg();
                    row[lane] = words[lane] & chosen | row[lane] & !chosen;
                }
            }
        }
    )*};
}
words!(u32, u64);

impl Registers<'_> {
    /// The words of a register of either width.
    #[inline(always)]
    pub fn get(&self, at: Location) -> [u64; LANES] {
        let mut words = [0; LANES];
        match at.is_wide() {
            true => words = *u64::row(self, at),
            false => words.iter_mut().zip(u32::row(self, at)).for_each(|(to, &x)| *to = x.into()),
        }
        words
    }

    /// Writes a register of either width.
    #[inline(always)]
    pub fn set(&mut self, at: Location, mask: u32, words: [u64; LANES]) {
        match at.is_wide() {
            true => u64::write(self, at, mask, words),
            false => u32::write(self, at, mask, from_fn(|lane| words[lane] as u32)),
        }
    }

    /// Gives some lanes the same word.
    #[inline(always)]
    pub fn fill(&mut self, at: Location, mask: u32, word: u64) {
        match at.is_wide() {
            true => u64::write(self, at, mask, [word; LANES]),
            false => u32::write(self, at, mask, [word as u32; LANES]),
        }
    }

    #[inline(always)]
    pub fn lane(&self, at: Location, lane: usize) -> u64 {
        if at.is_wide() { u64::row(self, at)[lane] } else { u32::row(self, at)[lane].into() }
    }

    #[inline(always)]
    pub fn set_lane(&mut self, at: Location, lane: usize, word: u64) {
        match at.is_wide() {
            true => u64::row_mut(self, at)[lane] = word,
            false => u32::row_mut(self, at)[lane] = word as u32,
        }
    }

    /// The lanes of all the gang's warps in which a predicate is true.
    #[inline(always)]
    pub fn masks(&self, predicate: Location) -> Masks {
        true_lanes(self.rows, u32::locate(self, predicate), self.warps)
    }

    /// Turns to each warp that has any of the `lanes`, and calls `work` with those.
    #[inline(always)]
    pub fn for_each(&mut self, lanes: &Masks, mut work: impl FnMut(&mut Self, u32)) {
        for (warp, lanes) in lanes.iter() {
            self.warp = warp;
            work(self, lanes);
        }
    }
}

vector_functions! {
    fn true_lanes(rows: &[Row], place: (usize, usize), warps: usize) -> Masks {
        let mut masks = Masks::default();
        for (warp, mask) in masks.0.iter_mut().enumerate().take(warps) {
            *mask = u32::at(rows, place, warp).iter().zip(BITS).fold(0, |mask, (word, bit)| mask | word & bit);
        }
        masks
    }
}

/// A type as which a word can be read.
pub trait Lane: Copy + 'static {
    type Word: Word;

    fn from_word(word: Self::Word) -> Self;
    fn to_word(self) -> Self::Word;
}

macro_rules! lanes {
    ($($type:ty: $word:ty, $from:expr, $to:expr;)*) => {$(
        impl Lane for $type {
            type Word = $word;

            #[inline(always)]
            fn from_word(word: $word) -> Self {
                $from(word)
            }

            #[inline(always)]
            fn to_word(self) -> $word {
                $to(self)
            }
        }
    )*};
}
lanes! {
    u32: u32, u32::from, u32::from;
    i32: u32, u32::cast_signed, i32::cast_unsigned;
    // A GPU's arithmetic in `f32` gives just this NaN.
    f32: u32, f32::from_bits, |x: f32| if x.is_nan() { 0x7fff_ffff } else { x.to_bits() };
    bool: u32, |word| word != 0, |is_true| u32::from(is_true).wrapping_neg();
    u64: u64, u64::from, u64::from;
    i64: u64, u64::cast_signed, i64::cast_unsigned;
    f64: u64, f64::from_bits, f64::to_bits;
}

/// Writes some lanes of the outputs among some registers, from the inputs that follow them.
pub type Routine = Box<dyn Fn(&mut Registers, &[Location], &Masks) + Send + Sync>;

/// The work of a [`Routine`]. `Kind` only keeps its implementations apart.
pub trait Work<Kind>: Send + Sync + 'static {
    /// This is inlined, so that it gets the target features of its caller.
    fn apply(&self, registers: &mut Registers, operands: &[Location], lanes: &Masks);
}

// A function of one lane's values must not panic, since it also gets what inactive lanes hold.
macro_rules! lanewise {
    ($($Input:ident $row:ident $place:literal),*) => {
        impl<F, Output: Lane, $($Input: Lane),*> Work<(Output, $($Input),*)> for F
        where
            F: Fn($($Input),*) -> Output + Send + Sync + 'static,
        {
            #[inline(always)]
            fn apply(&self, registers: &mut Registers, operands: &[Location], lanes: &Masks) {
                $(let $row = $Input::Word::locate(registers, operands[$place]);)*
                let output = Output::Word::locate(registers, operands[0]);
                let rows = &mut *registers.rows;
                for (warp, mask) in lanes.iter() {
                    $(let $row = $Input::Word::at(rows, $row, warp);)*
                    let mut words = [Output::Word::default(); LANES];
                    for (lane, word) in words.iter_mut().enumerate() {
                        *word = self($($Input::from_word($row[lane])),*).to_word();
                    }
                    Word::blend(Output::Word::at_mut(rows, output, warp), mask, words);
                }
            }
        }
    };
}
lanewise!(A a 1);
lanewise!(A a 1, B b 2);
lanewise!(A a 1, B b 2, C c 3);

/// Compiles `work` for the widest vectors that are worth having.
pub fn vectorised<Kind>(work: impl Work<Kind>) -> Routine {
    #[cfg(target_arch = "x86_64")]
    if crate::vectors::has_avx2() {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<Kind>(work: impl Work<Kind>) -> Routine {
            // A closure has the target features of the function that it is written in.
            Box::new(move |registers, operands, lanes| work.apply(registers, operands, lanes))
        }
        // SAFETY: the processor has both features.
        return unsafe { with_avx2(work) };
    }
    Box::new(move |registers, operands, lanes| work.apply(registers, operands, lanes))
}

/// Calls `function` for each active lane, with the words of its inputs and then zeros. This is for rare
/// instructions, and for those that do the same in many types.
pub fn lane_by_lane(function: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static) -> Routine {
    fn erased(function: Box<dyn Fn([u64; 4]) -> u64 + Send + Sync>) -> Routine {
        Box::new(move |registers, operands, lanes| {
            registers.for_each(lanes, |registers, lanes| {
                for lane in lanes_of(lanes) {
                    let word =
                        |at: usize| operands.get(1 + at).map_or(0, |&at| registers.lane(at, lane));
                    let result = function(from_fn(word));
                    registers.set_lane(operands[0], lane, result);
                }
            })
        })
    }
    erased(Box::new(function))
}
