//! Floating-point arithmetic in every format and rounding mode, for what the host cannot do itself.
//!
//! An operation gives an exact [`Real`], or one whose lowest bit stands for all that was cut off far
//! below any format's precision. [`Format::encode`] then rounds it once.

pub mod quick;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    E4m3,
    E5m2,
    F16,
    Bf16,
    Tf32,
    F32,
    F64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    /// Ties go to the even neighbour.
    Nearest,
    /// Ties go away from zero.
    NearestAway,
    Zero,
    Down,
    Up,
}

#[derive(Clone, Copy, Debug)]
pub enum Real {
    Nan,
    Infinite {
        negative: bool,
    },
    /// ± `mantissa` × 2^`exponent`.
    Finite {
        negative: bool,
        mantissa: u128,
        exponent: i32,
    },
}

use Real::{Finite, Infinite, Nan};

impl Format {
    /// The bits of the exponent, of the fraction, and of padding below those.
    fn fields(self) -> (u32, u32, u32) {
        match self {
            Self::E4m3 => (4, 3, 0),
            Self::E5m2 => (5, 2, 0),
            Self::F16 => (5, 10, 0),
            Self::Bf16 => (8, 7, 0),
            Self::Tf32 => (8, 10, 13),
            Self::F32 => (8, 23, 0),
            Self::F64 => (11, 52, 0),
        }
    }

    pub fn bits(self) -> u32 {
        let (exponent, fraction, padding) = self.fields();
        1 + exponent + fraction + padding
    }

    /// The exponent of the smallest positive number.
    fn least_exponent(self) -> i32 {
        let (exponent, fraction, _) = self.fields();
        2 - (1 << (exponent - 1)) - fraction as i32
    }

    /// The encoding of the largest finite number, without padding. E4M3 has no infinity.
    fn largest(self) -> u64 {
        let (exponent, fraction, _) = self.fields();
        if self == Self::E4m3 { 0x7e } else { (((1 << exponent) - 1) << fraction) - 1 }
    }

    /// The number that the low bits of `word` hold.
    pub fn decode(self, word: u64) -> Real {
        let (exponent, fraction, padding) = self.fields();
        let negative = word >> (self.bits() - 1) & 1 == 1;
        let magnitude = word >> padding & ((1 << (exponent + fraction)) - 1);
        if magnitude > self.largest() {
            let is_infinite = magnitude == self.largest() + 1 && self != Self::E4m3;
            return if is_infinite { Infinite { negative } } else { Nan };
        }
        let binade = (magnitude >> fraction).saturating_sub(1);
        let mantissa = (magnitude - (binade << fraction)).into();
        Finite { negative, mantissa, exponent: self.least_exponent() + binade as i32 }
    }

    pub fn encode(self, value: Real, rounding: Rounding) -> u64 {
        self.encode_up_to(value, rounding, self.largest() + 1)
    }

    /// Like [`encode`](Self::encode), but with the largest finite number in place of infinity.
    pub fn encode_finite(self, value: Real, rounding: Rounding) -> u64 {
        self.encode_up_to(value, rounding, self.largest())
    }

    fn encode_up_to(self, value: Real, rounding: Rounding, infinity: u64) -> u64 {
        let (exponent_bits, fraction, padding) = self.fields();
        let sign = 1 << (exponent_bits + fraction);
        let (negative, magnitude) = match value {
            Nan => (false, sign - 1),
            Infinite { negative } => (negative, infinity),
            Finite { negative, mantissa: 0, .. } => (negative, 0),
            Finite { negative, mantissa, exponent } => {
                let top = exponent + mantissa.ilog2() as i32;
                let unit = (top - fraction as i32).max(self.least_exponent());
                let units = rounding.shift(negative, mantissa, unit - exponent);
                // The leading bit of a normal number carries into the exponent's field.
                let magnitude = (((unit - self.least_exponent()) as u128) << fraction) + units;
                let magnitude = match magnitude > self.largest().into() {
                    true if rounding.truncates(negative) => self.largest(),
                    true => infinity,
                    false => magnitude as u64,
                };
                (negative, magnitude)
            }
        };
        (magnitude | if negative { sign } else { 0 }) << padding
    }

    /// Turns a subnormal number into a zero of the same sign.
    #[inline]
    pub fn flush(self, word: u64) -> u64 {
        let (exponent, fraction, padding) = self.fields();
        let is_tiny = word >> (fraction + padding) & ((1 << exponent) - 1) == 0;
        if is_tiny { word & 1 << (self.bits() - 1) } else { word }
    }
}

impl Rounding {
    fn truncates(self, negative: bool) -> bool {
        self == Self::Zero || self == if negative { Self::Up } else { Self::Down }
    }

    /// `mantissa` ÷ 2^`places`, rounded. It is below 2^127, and so is the result.
    fn shift(self, negative: bool, mantissa: u128, places: i32) -> u128 {
        if places <= 0 {
            return mantissa << -places;
        }
        // Two more bits are kept: the half, and whether anything lies below that.
        let longer = if places == 1 { mantissa << 1 } else { shift_sticky(mantissa, places - 2) };
        let (kept, rest) = (longer >> 2, longer & 3);
        let goes_up = match self {
            Self::Nearest => rest > 2 || (rest == 2 && kept & 1 == 1),
            Self::NearestAway => rest >= 2,
            _ => rest != 0 && !self.truncates(negative),
        };
        kept + u128::from(goes_up)
    }
}

/// Shifts right, and sets the lowest bit if any bit that was lost was set.
fn shift_sticky(mantissa: u128, places: i32) -> u128 {
    let kept = mantissa.checked_shr(places as u32).unwrap_or(0);
    kept | u128::from(mantissa != 0 && mantissa.trailing_zeros() < places as u32)
}

/// The same number, with its leading bit at place `top`, which is no lower than it was.
fn normalise(mantissa: u128, exponent: i32, top: u32) -> (u128, i32) {
    let places = top - mantissa.ilog2();
    (mantissa << places, exponent - places as i32)
}

impl Real {
    pub fn from_integer(value: i128) -> Self {
        Finite { negative: value < 0, mantissa: value.unsigned_abs(), exponent: 0 }
    }

    /// The neighbouring whole number.
    pub fn round(self, rounding: Rounding) -> Self {
        match self {
            Finite { negative, mantissa, exponent: exponent @ ..0 } => {
                let mantissa = rounding.shift(negative, mantissa, -exponent);
                Finite { negative, mantissa, exponent: 0 }
            }
            other => other,
        }
    }

    /// The neighbouring integer, or one past the range of every integer type. `None` for NaN.
    pub fn to_integer(self, rounding: Rounding) -> Option<i128> {
        let magnitude = match self.round(rounding) {
            Nan => return None,
            Infinite { .. } => 1 << 64,
            Finite { mantissa, exponent, .. } => (mantissa as i128) << exponent.min(64),
        };
        Some(if self.is_negative() { -magnitude } else { magnitude })
    }

    fn is_negative(self) -> bool {
        matches!(self, Infinite { negative: true } | Finite { negative: true, .. })
    }

    pub fn negate(self) -> Self {
        match self {
            Nan => Nan,
            Infinite { negative } => Infinite { negative: !negative },
            Finite { negative, mantissa, exponent } => {
                Finite { negative: !negative, mantissa, exponent }
            }
        }
    }

    /// The rounding decides the sign of a sum that is exactly zero. Each term is a decoded number, or
    /// the product of two.
    pub fn plus(self, other: Self, rounding: Rounding) -> Self {
        let agree = self.is_negative() == other.is_negative();
        let negative = if agree { self.is_negative() } else { rounding == Rounding::Down };
        let zero = Finite { negative, mantissa: 0, exponent: 0 };
        match (self, other) {
            (Nan, _) | (_, Nan) => Nan,
            (Infinite { .. }, Infinite { .. }) if !agree => Nan,
            (Finite { mantissa: 0, .. }, Finite { mantissa: 0, .. }) => zero,
            (Infinite { .. }, _) | (_, Finite { mantissa: 0, .. }) => self,
            (_, Infinite { .. }) | (Finite { mantissa: 0, .. }, _) => other,
            (Finite { mantissa: a, exponent: i, .. }, Finite { mantissa: b, exponent: j, .. }) => {
                let ((a, i), (b, j)) = (normalise(a, i, 125), normalise(b, j, 125));
                let exponent = i.max(j);
                let (a, b) = (shift_sticky(a, exponent - i), shift_sticky(b, exponent - j));
                let negative = if a > b { self } else { other }.is_negative();
                match if agree { a + b } else { a.abs_diff(b) } {
                    0 => zero,
                    mantissa => Finite { negative, mantissa, exponent },
                }
            }
        }
    }

    /// This and the next two take decoded numbers.
    pub fn times(self, other: Self) -> Self {
        let negative = self.is_negative() != other.is_negative();
        match (self, other) {
            (Finite { mantissa: a, exponent: i, .. }, Finite { mantissa: b, exponent: j, .. }) => {
                Finite { negative, mantissa: a * b, exponent: i + j }
            }
            (Nan | Finite { mantissa: 0, .. }, _) | (_, Nan | Finite { mantissa: 0, .. }) => Nan,
            _ => Infinite { negative },
        }
    }

    pub fn over(self, other: Self) -> Self {
        let negative = self.is_negative() != other.is_negative();
        match (self, other) {
            (Nan, _) | (_, Nan) | (Infinite { .. }, Infinite { .. }) => Nan,
            (Finite { mantissa: 0, .. }, Finite { mantissa: 0, .. }) => Nan,
            (Infinite { .. }, _) | (_, Finite { mantissa: 0, .. }) => Infinite { negative },
            (Finite { mantissa: 0, .. }, _) | (_, Infinite { .. }) => {
                Finite { negative, mantissa: 0, exponent: 0 }
            }
            (Finite { mantissa: a, exponent: i, .. }, Finite { mantissa: b, exponent: j, .. }) => {
                let (a, i) = normalise(a, i, 125);
                Finite { negative, mantissa: (a / b) | u128::from(a % b != 0), exponent: i - j }
            }
        }
    }

    pub fn square_root(self) -> Self {
        match self {
            Finite { mantissa: 0, .. } | Infinite { negative: false } => self,
            Finite { negative: false, mantissa, exponent } => {
                let (square, exponent) = match normalise(mantissa, exponent, 124) {
                    (square, exponent) if exponent % 2 != 0 => (square << 1, exponent - 1),
                    even => even,
                };
                let root = square.isqrt();
                let mantissa = root | u128::from(root * root != square);
                Finite { negative: false, mantissa, exponent: exponent / 2 }
            }
            _ => Nan,
        }
    }
}

#[cfg(test)]
mod tests;
