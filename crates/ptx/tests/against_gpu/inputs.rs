//! Random words that hold numbers of some type.

use half::{bf16, f16};

#[derive(Clone, Copy)]
pub enum Fill {
    Bits,
    /// Bits among which zeros, infinities, NaNs and the ends of the range are common, in lanes of so many.
    Edges(u32),
    /// Whole numbers from −2 to 2 in this type, whose sums are exact in any order.
    Whole(&'static str),
    /// Numbers from −1 to 1.
    Real(&'static str),
    /// Says which two of each four columns a sparse matrix has. With `true` they are neighbours, as TF32 needs.
    Metadata(bool),
}

/// The same words for the same name.
pub fn words(name: &str, len: usize, fill: impl Fn(usize) -> Fill) -> Vec<u32> {
    let mut dice = fastrand::Rng::with_seed(
        name.bytes().fold(0u64, |seed, byte| seed.wrapping_mul(31) + u64::from(byte)),
    );
    (0..len).map(|at| fill(at).word(&mut dice, at)).collect()
}

impl Fill {
    fn word(self, dice: &mut fastrand::Rng, at: usize) -> u32 {
        let packed = |bits: u32, part: &mut dyn FnMut() -> u32| {
            (0..32 / bits).fold(0, |word, place| word | part() << (place * bits))
        };
        match self {
            Self::Bits => dice.u32(..),
            Self::Edges(bits) => packed(bits, &mut || {
                let kept =
                    [!0, !0, 0xff80_0000, 0x807f_ffff, 0x8000_0000, 0xbfff_0000, 0x87ff_ffff]
                        [dice.usize(..7)];
                (dice.u32(..) & kept
                    | [0, 0, 0x3c00_0000, 0x3f00_0000, 0x7c00_0000, 0x7f80_0000][dice.usize(..6)])
                    >> (32 - bits)
            }),
            Self::Metadata(is_paired) => packed(4, &mut || {
                [4, 14, 8, 12, 9, 13][dice.usize(..if is_paired { 2 } else { 6 })]
            }),
            Self::Whole(of) | Self::Real(of) => {
                let mut number = || {
                    if let Self::Whole(_) = self {
                        f32::from(dice.i8(-2..3))
                    } else {
                        2.0 * dice.f32() - 1.0
                    }
                };
                match of {
                    "f16" => packed(16, &mut || f16::from_f32(number()).to_bits().into()),
                    "bf16" => packed(16, &mut || bf16::from_f32(number()).to_bits().into()),
                    "e5m2" => packed(8, &mut || (f16::from_f32(number()).to_bits() >> 8).into()),
                    // Scaling moves the exponent into the four low bits of its field.
                    "e4m3" => packed(8, &mut || {
                        let bits = u32::from(f16::from_f32(number() / 256.0).to_bits());
                        bits >> 8 & 0x80 | bits >> 7 & 0x7f
                    }),
                    "f32" | "tf32" => number().to_bits(),
                    "f64" if at % 2 == 1 => (f64::from(number()).to_bits() >> 32) as u32,
                    _ => dice.u32(..),
                }
            }
        }
    }

    pub fn numbers(self, word: u32) -> impl Iterator<Item = f64> {
        match self {
            Self::Real("f16") => {
                [word, word >> 16].map(|half| f16::from_bits(half as u16).to_f64()).into_iter()
            }
            _ => [f32::from_bits(word).into(); 2].into_iter(),
        }
    }
}
