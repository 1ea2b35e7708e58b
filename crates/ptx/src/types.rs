//! PTX's types and state spaces.

use crate::float::Format;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Predicate,
    /// The next three hold their number of bits.
    Bits(u32),
    Unsigned(u32),
    Signed(u32),
    Float(Format),
    /// Two numbers in one register.
    Pair(Format),
}

pub const B32: Type = Type::Bits(32);
pub const B64: Type = Type::Bits(64);
pub const F32: Type = Type::Float(Format::F32);
pub const F64: Type = Type::Float(Format::F64);

impl Type {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::Predicate,
            "f16" => Self::Float(Format::F16),
            "bf16" => Self::Float(Format::Bf16),
            "tf32" => Self::Float(Format::Tf32),
            "f32" => F32,
            "f64" => F64,
            "f16x2" => Self::Pair(Format::F16),
            "bf16x2" => Self::Pair(Format::Bf16),
            "e4m3x2" => Self::Pair(Format::E4m3),
            "e5m2x2" => Self::Pair(Format::E5m2),
            _ => {
                let (kind, bits @ ("8" | "16" | "32" | "64" | "128")) = name.split_at_checked(1)?
                else {
                    return None;
                };
                let bits = bits.parse().ok()?;
                match kind {
                    "b" => Self::Bits(bits),
                    "u" => Self::Unsigned(bits),
                    "s" => Self::Signed(bits),
                    _ => return None,
                }
            }
        })
    }

    /// Like [`named`](Self::named), but also for the types that only come packed.
    pub fn of_element(name: &str) -> Option<Self> {
        Some(match name {
            "e4m3" => Self::Float(Format::E4m3),
            "e5m2" => Self::Float(Format::E5m2),
            "s4" => Self::Signed(4),
            "u4" => Self::Unsigned(4),
            "s2" => Self::Signed(2),
            "u2" => Self::Unsigned(2),
            "b1" => Self::Unsigned(1),
            _ => return Self::named(name),
        })
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Predicate => 1,
            Self::Bits(bits) | Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::Float(format) => format.bits(),
            Self::Pair(format) => 2 * format.bits(),
        }
    }

    pub fn bytes(self) -> usize {
        self.bits().div_ceil(8) as usize
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::Signed(_))
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Self::Bits(_) | Self::Unsigned(_) | Self::Signed(_))
    }

    /// The format of a float, or of each half of a pair.
    pub fn format(self) -> Option<Format> {
        match self {
            Self::Float(format) | Self::Pair(format) => Some(format),
            _ => None,
        }
    }

    /// The integer of this type that the low bits of `word` hold.
    pub fn value(self, word: u64) -> i128 {
        let spare = 64 - self.bits();
        match self.is_signed() {
            true => ((word << spare) as i64 >> spare).into(),
            false => (word << spare >> spare).into(),
        }
    }

    /// The integer of this type that is nearest to `value`.
    pub fn clamp(self, value: i128) -> i128 {
        match self.is_signed() {
            true => value.clamp(-1 << (self.bits() - 1), (1 << (self.bits() - 1)) - 1),
            false => value.clamp(0, (1 << self.bits()) - 1),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Register,
    Global,
    Constant,
    Shared,
    Local,
    Parameter,
}

impl Space {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "reg" => Self::Register,
            "global" => Self::Global,
            "const" => Self::Constant,
            "shared" | "shared::cta" => Self::Shared,
            "local" => Self::Local,
            "param" | "param::entry" | "param::func" => Self::Parameter,
            _ => return None,
        })
    }
}

/// Generic addresses. Global and constant memory have their real addresses, so a pointer means the
/// same in every launch. Each other space has a window of 4 GiB, above all real addresses.
pub mod window {
    pub const SHARED: u64 = 0x7100 << 48;
    pub const LOCAL: u64 = 0x7200 << 48;
    pub const PARAMETERS: u64 = 0x7300 << 48;
    /// The address of a function is this plus its number in the module.
    pub const FUNCTIONS: u64 = 0x7400 << 48;

    /// The window that an address lies in, if it lies in any.
    pub fn of(address: u64) -> u64 {
        address >> 32 << 32
    }

    /// Each shared variable lies in the middle of a slot of its own, so that an overrun of one
    /// cannot reach another. Slot 0 is empty, and slot 1 holds the dynamic shared memory.
    pub const SLOT: u64 = 1 << 20;

    pub fn shared_variable(index: usize) -> u64 {
        (index as u64 + 1) * SLOT + SLOT / 2
    }
}

/// A word with its lowest `count` bits set, for any count.
#[inline(always)]
pub fn ones(count: u64) -> u64 {
    if count >= 64 { !0 } else { !(!0 << count) }
}

/// Combines three words bit by bit, by the truth table of `lop3`.
#[inline(always)]
pub fn by_table(table: u8, [x, y, z]: [u64; 3]) -> u64 {
    let row = |row: u8| u64::from(table >> row & 1).wrapping_neg();
    let choose = |by: u64, if_clear: u64, if_set: u64| if_set & by | if_clear & !by;
    let by_z = |first: u8| choose(z, row(first), row(first + 1));
    choose(x, choose(y, by_z(0), by_z(2)), choose(y, by_z(4), by_z(6)))
}
