//! The pseudo-random generators, with the seeding and the order of results that cuRAND has.
//!
//! A generator has many subsequences, which take turns to give the next *item*: a number, or a pair of normal ones.
//! The algorithms are Marsaglia's XORWOW, L'Ecuyer's MRG32k3a, and Philox4x32-10 of Salmon and others.

use std::f64::consts::TAU;
use std::sync::LazyLock;

#[derive(Clone, Copy, PartialEq)]
pub enum Algorithm {
    Xorwow,
    Mrg,
    Philox,
}

/// The state of one subsequence.
#[derive(Clone, Copy)]
pub enum Source {
    /// The five words of the shift register, and the counter that is added to its output.
    Xorwow([u32; 5], u32),
    Mrg([[u64; 3]; 2]),
    /// The key, the subsequence, and the number of words that have been taken from it.
    Philox(u64, u64, u64),
}

const WEYL_STEP: u32 = 362_437;
const MODULI: [u64; 2] = [4_294_967_087, 4_294_944_443];
const TWO_TO_32: f64 = (1u64 << 32) as f64;

fn shift([a, b, c, d, e]: [u32; 5]) -> [u32; 5] {
    let t = a ^ (a >> 2);
    [b, c, d, e, e ^ (e << 4) ^ t ^ (t << 1)]
}

fn recur([[a, b, c], [x, y, z]]: [[u64; 3]; 2]) -> [[u64; 3]; 2] {
    let [m, n] = MODULI;
    [
        [b, c, (1_403_580 * b + 810_728 * (m - a)) % m],
        [y, z, (527_612 * z + 1_370_589 * (n - x)) % n],
    ]
}

fn philox(key: u64, subsequence: u64, count: u64) -> [u32; 4] {
    let halves = |word: u64| [word as u32, (word >> 32) as u32];
    let ([mut a, mut b], [mut c, mut d]) = (halves(count), halves(subsequence));
    let mut key = halves(key);
    for _ in 0..10 {
        let [[low_a, high_a], [low_c, high_c]] =
            [u64::from(a) * 0xd251_1f53, u64::from(c) * 0xcd9e_8d57].map(halves);
        [a, b, c, d] = [high_c ^ b ^ key[0], low_c, high_a ^ d ^ key[1], low_a];
        key = [key[0].wrapping_add(0x9e37_79b9), key[1].wrapping_add(0xbb67_ae85)];
    }
    [a, b, c, d]
}

/// A state on which a step is a linear map. A map is given by its images of the basis.
trait Linear: Copy {
    fn apply(self, map: &[Self]) -> Self;

    /// The maps for 1, 2, 4 and so on steps, up to the distance between subsequences.
    fn powers(step: Vec<Self>, last: usize) -> Vec<Vec<Self>> {
        let square = |map: &Vec<Self>| Some(map.iter().map(|image| image.apply(map)).collect());
        std::iter::successors(Some(step), square).take(last + 1).collect()
    }

    /// The states of `count` subsequences, each after `steps` steps.
    fn spread(self, powers: &[Vec<Self>], steps: u64, count: usize) -> impl Iterator<Item = Self> {
        let chosen = (0..64).filter(|bit| steps >> bit & 1 == 1);
        let first = chosen.fold(self, |state, bit| state.apply(&powers[bit]));
        std::iter::successors(Some(first), |state| Some(state.apply(powers.last()?))).take(count)
    }
}

impl Linear for [u32; 5] {
    fn apply(self, map: &[Self]) -> Self {
        let mut sum = [0; 5];
        for bit in (0..160).filter(|bit| self[bit / 32] >> (bit % 32) & 1 == 1) {
            sum.iter_mut().zip(map[bit]).for_each(|(word, image)| *word ^= image);
        }
        sum
    }
}

impl Linear for [[u64; 3]; 2] {
    fn apply(self, map: &[Self]) -> Self {
        let sum = |part: usize, i: usize| {
            (0..3).map(|j| self[part][j] * map[j][part][i] % MODULI[part]).sum::<u64>()
                % MODULI[part]
        };
        [0, 1].map(|part| [0, 1, 2].map(|i| sum(part, i)))
    }
}

static XORWOW_POWERS: LazyLock<Vec<Vec<[u32; 5]>>> = LazyLock::new(|| {
    let basis = |bit: usize| std::array::from_fn(|word| u32::from(word == bit / 32) << (bit % 32));
    Linear::powers((0..160).map(basis).map(shift).collect(), 67)
});

static MRG_POWERS: LazyLock<Vec<Vec<[[u64; 3]; 2]>>> = LazyLock::new(|| {
    let basis = |j| [[0, 1, 2].map(|i| u64::from(i == j)); 2];
    Linear::powers((0..3).map(basis).map(recur).collect(), 76)
});

impl Source {
    fn word(&mut self) -> u32 {
        match self {
            Self::Xorwow(words, counter) => {
                (*words, *counter) = (shift(*words), counter.wrapping_add(WEYL_STEP));
                words[4].wrapping_add(*counter)
            }
            Self::Mrg(state) => {
                *state = recur(*state);
                ((state[0][2] + MODULI[0] - state[1][2] - 1) % MODULI[0] + 1) as u32
            }
            Self::Philox(key, subsequence, taken) => {
                *taken += 1;
                philox(*key, *subsequence, (*taken - 1) / 4)[(*taken - 1) as usize % 4]
            }
        }
    }

    /// 32 random bits.
    pub fn bits(&mut self) -> u32 {
        match self {
            // Its words end a little below 2³², and are stretched to fill the range.
            Self::Mrg(_) => (f64::from(self.word()) * 1.000_000_048_662) as u32,
            _ => self.word(),
        }
    }

    /// A number above 0 and up to 1. With `precise`, it has 53 random bits if the algorithm has whole words.
    pub fn uniform(&mut self, precise: bool) -> f64 {
        match self {
            Self::Mrg(_) => f64::from(self.word()) / MODULI[0] as f64,
            _ if precise => {
                let bits = u64::from(self.word()) ^ u64::from(self.word()) << 21;
                (bits as f64 + 0.5) / (1u64 << 53) as f64
            }
            _ => f64::from(self.word() as f32 + 0.5) / TWO_TO_32,
        }
    }

    /// Two normal numbers, by the method of Box and Muller.
    pub fn normal(&mut self, precise: bool) -> [f64; 2] {
        let radius = (-2.0 * self.uniform(precise).ln()).sqrt();
        let (sin, cos) = (TAU * self.uniform(precise)).sin_cos();
        [radius * sin, radius * cos]
    }

    /// A Poisson number, by inversion. It adds up probabilities outward from the mode, which never underflow.
    pub fn poisson(&mut self, rate: f64, at_mode: f64) -> f64 {
        let mut rest = self.uniform(false) - at_mode;
        let ([mut up, mut down], [mut above, mut below]) = ([rate.floor(); 2], [at_mode; 2]);
        while rest > 0.0 && above > 1e-18 {
            up += 1.0;
            above *= rate / up;
            rest -= above;
            if rest <= 0.0 {
                return up;
            }
            below *= down / rate;
            down = (down - 1.0).max(0.0);
            rest -= below;
        }
        if rest > 0.0 { rate.floor() } else { down }
    }
}

/// The probability of a Poisson distribution's mode.
pub fn poisson_mode(rate: f64) -> f64 {
    (1..=rate as u32).map(|k| (rate / f64::from(k)).ln()).fold(-rate, |sum, term| sum + term).exp()
}

/// The subsequences of one generator.
pub struct Engine {
    algorithm: Algorithm,
    seed: u64,
    /// Is filled at the first use, since the offset counts items of the kind that is asked for then.
    sources: Vec<Source>,
    /// Stands for the subsequence in use by Philox, which has no state but its position.
    counter: Source,
}

impl Engine {
    pub fn new(algorithm: Algorithm, seed: u64) -> Self {
        Self { algorithm, seed, sources: Vec::new(), counter: Source::Philox(seed, 0, 0) }
    }

    /// The source of item number `position`, which takes `words` words. Items must be asked for in order. Philox's
    /// positions count words instead.
    pub fn source(&mut self, position: u64, words: u64) -> &mut Source {
        let count = match self.algorithm {
            Algorithm::Xorwow => 4096,
            Algorithm::Mrg => 81920,
            Algorithm::Philox => {
                let (block, count) = (position / 4, 65536);
                self.counter =
                    Source::Philox(self.seed, block % count, block / count * 4 + position % 4);
                return &mut self.counter;
            }
        };
        let (round, turn) = (position / count as u64, (position % count as u64) as usize);
        if self.sources.is_empty() {
            let words = if self.algorithm == Algorithm::Mrg { words.min(2) } else { words };
            self.sources = self.seeded(round * words, count);
            self.sources[..turn].iter_mut().for_each(|one| (0..words).for_each(|_| _ = one.word()));
        }
        &mut self.sources[turn]
    }

    fn seeded(&self, steps: u64, count: usize) -> Vec<Source> {
        let [low, high] = [self.seed as u32, (self.seed >> 32) as u32];
        if self.algorithm == Algorithm::Mrg {
            let salted = [low ^ 0x5555_5555, high ^ 0xaaaa_aaaa].map(u64::from);
            let [x, y] = if self.seed == 0 { [1, 1] } else { salted };
            let part = |factors: [u64; 3], modulus| factors.map(|factor| factor * 12345 % modulus);
            let first = [part([x, y, x], MODULI[0]), part([y, x, y], MODULI[1])];
            return first.spread(&MRG_POWERS, steps, count).map(Source::Mrg).collect();
        }
        let x = (low ^ 0xaad2_6b49).wrapping_mul(1_099_087_573);
        let y = (high ^ 0xf7dc_efdd).wrapping_mul(2_591_861_531);
        let plus = u32::wrapping_add;
        let first = [
            plus(123_456_789, x),
            362_436_069 ^ x,
            plus(521_288_629, y),
            88_675_123 ^ y,
            plus(5_783_321, x),
        ];
        let counter =
            [x, y, WEYL_STEP.wrapping_mul(steps as u32)].into_iter().fold(6_615_241, plus);
        first
            .spread(&XORWOW_POWERS, steps, count)
            .map(|words| Source::Xorwow(words, counter))
            .collect()
    }
}
