//! The operations whose result depends on their inputs alone.

use crate::float::{Format, Rounding};
use crate::types::Type;

/// An operation that names no type works on whole registers, as wide as its output.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pure {
    Copy,
    /// Extends or cuts the integer in the input's low bits to the whole output.
    Resize(Type),
    /// So many low bits of the first input, with the second input above them.
    Join(u32),
    /// So many `bits` from place `shift` on.
    Part {
        shift: u32,
        bits: u32,
    },
    /// The first input where the third is true, and else the second.
    Select,

    Add,
    Sub,
    Mul,
    MulAdd,
    /// Of two narrow integers.
    MulWide {
        is_signed: bool,
    },
    /// The bits of the product from place `shift` on.
    MulHigh {
        of: Type,
        shift: u32,
    },
    /// A sum or a difference that stays in the range of its type.
    Saturating {
        of: Type,
        subtracts: bool,
    },
    /// A sum or a difference with a carry in its third input, or the carry that comes out of that.
    Carry {
        bits: u32,
        subtracts: bool,
        gives_carry: bool,
    },
    Distance(Type),
    /// The inputs of the next four fill their registers.
    Min(Type),
    Max(Type),
    Div(Type),
    Rem(Type),
    Clamp {
        from: Type,
        to: Type,
    },
    /// `dp4a`, or `dp2a` with the first of the second input's bytes that it takes.
    Dot {
        are_signed: [bool; 2],
        first_byte: Option<u32>,
    },
    Video(Video),

    And,
    Or,
    Xor,
    Not,
    /// `lop3`, with its truth table.
    Table(u8),
    ShiftLeft,
    ShiftRight {
        is_signed: bool,
    },
    Funnel {
        is_left: bool,
        clamps: bool,
    },
    CountOnes,
    LeadingZeros(Type),
    Reverse(Type),
    /// `bfind`.
    HighestBit {
        of: Type,
        from_top: bool,
    },
    /// `bfe` and `bfi`.
    Extract(Type),
    Insert,
    /// `bmsk` and `szext`.
    Mask {
        wraps: bool,
    },
    Extend {
        of: Type,
        wraps: bool,
    },
    /// `fns`.
    NthBit,
    /// `prmt`, perhaps in a mode that stands for four selectors.
    Permute(Option<[u16; 4]>),

    /// The inputs are integers that fill their registers, or `f32` or `f64`.
    Compare(Relation, Type),
    /// Whether a number is in a class. The bits stand for zero, subnormal, normal, infinite and NaN.
    Classify(Format, u8),
    /// Only `fma` and the operations on signs come in 16-bit formats.
    Real(RealOp, Format, Rounding),
    /// Turns a subnormal number into a zero.
    Flush(Format),
    Convert {
        from: Format,
        to: Format,
        rounding: Rounding,
        stays_finite: bool,
    },
    /// Rounds to a whole number in the same format.
    Round(Format, Rounding),
    ToInteger {
        from: Format,
        to: Type,
        rounding: Rounding,
    },
    FromInteger {
        from: Type,
        to: Format,
        rounding: Rounding,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RealOp {
    Add,
    Sub,
    Mul,
    Fma,
    Div,
    Min {
        keeps_nan: bool,
    },
    Max {
        keeps_nan: bool,
    },
    Reciprocal,
    Sqrt,
    ReciprocalSqrt,
    Exp2,
    Log2,
    Sin,
    Cos,
    Tanh,
    /// Limits a number to the range from 0 to 1.
    Saturate,
    Rectify,
    Abs,
    Neg,
    /// The second input with the sign of the first.
    CopySign,
}

/// The outcomes of a comparison for which it is true.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Relation {
    pub less: bool,
    pub equal: bool,
    pub greater: bool,
    pub unordered: bool,
}

/// Arithmetic on the two halves or four bytes of a word, as in `__vsubss4`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Video {
    pub op: VideoOp,
    pub bits: u8,
    /// Of the result's parts, and of each input's.
    pub are_signed: [bool; 3],
    pub saturates: bool,
    /// Whether the parts are added to the third input.
    pub accumulates: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum VideoOp {
    Add,
    Sub,
    Average,
    Distance,
    Min,
    Max,
    Compare(Relation),
}

impl Relation {
    pub const EQUAL: Self = Self { less: false, equal: true, greater: false, unordered: false };
    pub const UNEQUAL: Self = Self { less: true, equal: false, greater: true, unordered: false };
    pub const LESS: Self = Self { less: true, equal: false, greater: false, unordered: false };
    pub const AT_LEAST: Self = Self { less: false, equal: true, greater: true, unordered: false };

    pub fn named(name: &str) -> Option<Self> {
        let (less, equal, greater) = match name.strip_suffix('u').unwrap_or(name) {
            "eq" => (false, true, false),
            "ne" => (true, false, true),
            "lt" | "lo" => (true, false, false),
            "le" | "ls" => (true, true, false),
            "gt" | "hi" => (false, false, true),
            "ge" | "hs" => (false, true, true),
            "num" => (true, true, true),
            "nan" => (false, false, false),
            _ => return None,
        };
        Some(Self { less, equal, greater, unordered: name.ends_with('u') || name == "nan" })
    }

    #[inline(always)]
    pub fn holds<T: PartialOrd>(self, x: T, y: T) -> bool {
        let (less, equal, greater) = (x < y, x == y, x > y);
        let is_ordered = less | equal | greater;
        less & self.less
            | equal & self.equal
            | greater & self.greater
            | !is_ordered & self.unordered
    }
}
