//! Makes the case that a seed stands for.

use anabranch::{Layout, Tuning};
use fastrand::Rng;

use super::case::{
    Activation, Axis, Batching, Case, Convolution, Element, Epilogue, Inputs, Memory, Pass,
    Product, Work,
};

/// The largest stride, padding or dilation that a convolution may have.
const LARGEST: usize = i32::MAX as usize;
/// Cases up to this cost have operands that fit in the small pool.
const MODERATE: usize = 1 << 23;

pub fn generate(seed: u64) -> Case {
    let mut rng = Rng::with_seed(seed);
    // The libraries keep their fastest routines for sizes and addresses that are multiples of 8.
    let mut maker = Maker { round: rng.u8(..5) < 2, rng };
    let budget = maker.weighted(&[(850, 1 << 20), (147, MODERATE), (3, 1 << 28)]);
    let passes = [
        (30, Some(Pass::Forward)),
        (14, Some(Pass::InputGradient)),
        (14, Some(Pass::FilterGradient)),
        (2, Some(Pass::BiasGradient)),
        (40, None),
    ];
    let pass = maker.weighted(&passes);
    let work = loop {
        let work = match pass {
            Some(pass) => Work::Convolution(pass, maker.convolution()),
            None => Work::Product(maker.product()),
        };
        // A large budget is for large cases alone.
        let least = if budget > 1 << 20 { budget / 32 } else { 0 };
        if work.cost().is_some_and(|cost| (least..=budget).contains(&cost)) {
            break work;
        }
    };
    // Tuning a convolution is slow, and a thorough search runs a compiler.
    let (quick, thorough) = if pass.is_some() { (40, 1) } else { (200, 100) };
    let spare = if maker.rng.bool() { 0 } else { maker.spread(1 << 22) };
    let short = if budget <= MODERATE { 4 } else { 0 };
    let case = Case {
        work,
        inputs: Inputs::Same,
        element: maker.pick(&[Element::F32, Element::F16, Element::Bf16]),
        tf32: maker.rng.bool(),
        tuning: maker.weighted(&[
            (120, Tuning::Off),
            (200, Tuning::Stored),
            (320, Tuning::Deterministic),
            (320, Tuning::Adaptive),
            (quick, Tuning::Quick),
            (thorough, Tuning::Thorough),
        ]),
        epilogue: match pass {
            None | Some(Pass::Forward) => maker.epilogue(),
            Some(_) => Epilogue::default(),
        },
        offsets: [(); 5].map(|()| maker.offset()),
        captured: maker.percent(4),
        memory: maker.weighted(&[
            (92, Memory::Plenty),
            (short, Memory::Short(spare)),
            (short, Memory::ShortLater(spare)),
        ]),
        data: seed,
    };
    match work {
        Work::Product(shape) if budget <= 1 << 20 && shape.batch <= 3 && maker.percent(15) => {
            maker.short(case, shape)
        }
        Work::Product(shape) if maker.percent(35) => maker.mixed(case, shape, budget),
        _ => case,
    }
}

struct Maker {
    rng: Rng,
    round: bool,
}

impl Maker {
    /// A product of the kind that a GPU has a kernel of ours for: a few rows, whole vectors and 16 bits.
    fn short(&mut self, mut case: Case, shape: Product) -> Case {
        let [m, n, k] = [self.rng.usize(1..=16), self.spread(300), 8 * self.spread(400)];
        let (batch, transposed) = (self.pick(&[1, 1, 3]), [false, true]);
        let gaps = |maker: &mut Self| [8, 8, 1].map(|step| step * maker.pick(&[0, 0, 1, 5]));
        let (row_gaps, batching) = (gaps(self), gaps(self).map(Batching::Apart));
        case.work =
            Work::Product(Product { m, n, k, batch, transposed, row_gaps, batching, ..shape });
        case.offsets[..2].fill(self.pick(&[0, 8]));
        (case.element, case.inputs) = self.pick(&[
            (Element::F16, Inputs::Same),
            (Element::Bf16, Inputs::Same),
            (Element::F32, Inputs::F16),
            (Element::F32, Inputs::Bf16),
        ]);
        case
    }

    fn percent(&mut self, chance: u8) -> bool {
        self.rng.u8(..100) < chance
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn weighted<T: Copy>(&mut self, choices: &[(u32, T)]) -> T {
        let mut ticket = self.rng.u32(..choices.iter().map(|choice| choice.0).sum::<u32>());
        for &(weight, choice) in choices {
            match ticket.checked_sub(weight) {
                Some(rest) => ticket = rest,
                None => return choice,
            }
        }
        choices[0].1
    }

    /// A number from 1 to `most`, of which each order of magnitude is as likely.
    fn spread(&mut self, most: usize) -> usize {
        ((most as f64).powf(self.rng.f64()) as usize).clamp(1, most)
    }

    fn size(&mut self) -> usize {
        match self.rng.u8(..100) {
            0..14 => 1,
            14..50 => self.rng.usize(2..10),
            50..78 => self.rng.usize(10..130),
            78..93 => (1 << self.rng.u8(4..12)) + self.rng.usize(..3) - 1,
            93..98 => self.spread(70_000),
            98 => self.rng.usize(65_530..65_545),
            _ => self.spread(3_000_000),
        }
    }

    /// A size along which memory may be contiguous.
    fn width(&mut self) -> usize {
        let size = self.size();
        if self.round && self.percent(92) { size.next_multiple_of(8) } else { size }
    }

    fn offset(&mut self) -> usize {
        match self.percent(if self.round { 15 } else { 50 }) {
            true => self.pick(&[1, 2, 3, 4, 6, 8, 16, 24, 32, 64]),
            false => 0,
        }
    }

    fn gap(&mut self) -> usize {
        let gap = match self.rng.u8(..20) {
            0..14 => 0,
            14..19 => self.rng.usize(1..20),
            _ => self.spread(1 << 22),
        };
        if self.round && self.percent(85) { gap.next_multiple_of(8) } else { gap }
    }

    fn epilogue(&mut self) -> Epilogue {
        let activations = [(3, None), (3, Some(Activation::Relu)), (1, Some(Activation::Gelu))];
        let (bias, residual) = (self.percent(55), self.percent(35));
        Epilogue { bias, residual, activation: self.weighted(&activations) }
    }

    fn product(&mut self) -> Product {
        let mut sizes = [(); 3].map(|()| if self.percent(1) { 0 } else { self.width() });
        let mut many = self.size();
        // A batch that outgrows a grid's last dimension is affordable only if its matrices are tiny.
        if self.percent(1) {
            (sizes, many) = (sizes.map(|size| size % 3 + 1), self.rng.usize(65_530..65_545));
        }
        let [m, n, k] = sizes;
        let batching = [true, true, false].map(|is_input| match self.rng.u8(..8) {
            0 if is_input => Batching::Sliding(self.gap()),
            1 => Batching::SideBySide,
            _ => Batching::Apart(self.gap()),
        });
        Product {
            m,
            n,
            k,
            batch: self.weighted(&[(1, 0), (64, 1), (35, many)]),
            transposed: [self.rng.bool(), self.rng.bool()],
            row_gaps: [(); 3].map(|()| self.gap()),
            batching,
            wild_distances: self.percent(10),
            alpha: self.weighted(&[(12, 1.0), (2, 0.0), (2, -0.5), (1, 2.0), (1, 0.3)]),
            beta: self.weighted(&[(12, 0.0), (3, 1.0), (2, -0.5), (1, 0.7)]),
        }
    }

    /// Gives the inputs of a product other types than its result.
    fn mixed(&mut self, mut case: Case, mut shape: Product, budget: usize) -> Case {
        let fp8 = Inputs::Fp8([self.percent(30), self.percent(30)]);
        case.inputs =
            self.weighted(&[(1, Inputs::F16), (1, Inputs::Bf16), (3, fp8), (2, Inputs::I8)]);
        if case.inputs != fp8 {
            case.element = Element::F32;
        }
        if case.inputs == Inputs::I8 {
            [shape.alpha, shape.beta] =
                [shape.alpha, shape.beta].map(|factor| f32::from(factor != 0.0));
            case.epilogue = Epilogue::default();
        }
        // Only such shapes reach a GPU's routines for 8-bit inputs.
        let [m, n, k] = [shape.m, shape.n, shape.k].map(|size| size.next_multiple_of(16));
        let (row_gaps, batching) =
            (shape.row_gaps.map(|gap| gap / 16 * 16), [Batching::Apart(0); 3]);
        let round = Product { m, n, k, transposed: [false, true], row_gaps, batching, ..shape };
        let is_affordable = Work::Product(round).cost().is_some_and(|cost| cost <= budget);
        Case {
            work: Work::Product(if is_affordable && self.percent(60) { round } else { shape }),
            ..case
        }
    }

    fn convolution(&mut self) -> Convolution {
        let (many, groups) = (self.size(), self.width());
        let (groups, channels) = match self.rng.u8(..10) {
            0 => (groups, [1, self.pick(&[1, 1, 1, 2, 3])]),
            1 => (self.rng.usize(2..6), [self.width(), self.width()]),
            2 => (groups, [self.pick(&[2, 3, 4, 8, 16]); 2]),
            3 => (1, [self.rng.usize(1..5), self.width()]),
            _ => (1, [self.width(), self.width()]),
        };
        let down = self.axis();
        let axes = match self.rng.u8(..10) {
            0..4 => [down; 2],
            4 => [Axis { input: 1, filter: 1, stride: 1, padding: 0, dilation: 1 }, down],
            _ => [down, self.axis()],
        };
        let batch = self.weighted(&[(1, 0), (40, 1), (25, 2), (34, many)]);
        Convolution {
            layout: self.pick(&[Layout::Nchw, Layout::Nhwc]),
            batch,
            groups,
            channels,
            axes,
        }
    }

    fn axis(&mut self) -> Axis {
        let [a, b, c] = [(); 3].map(|()| self.size());
        let filter = self.weighted(&[(8, 1), (2, 2), (10, 3), (1, 4), (2, 5), (1, 7), (1, a)]);
        let stride = self.weighted(&[(14, 1), (5, 2), (1, 3), (1, 4), (2, b)]);
        let dilation = self.weighted(&[(16, 1), (2, 2), (1, 3), (2, c)]);
        let (reach, any) = (dilation * (filter - 1), self.size());
        let padding = self.weighted(&[(8, 0), (8, reach / 2), (2, 1), (1, reach), (1, any)]);
        let input = self.size() + reach.saturating_sub(2 * padding);
        let axis = Axis { input, filter, stride, padding, dilation };
        if self.percent(4) { self.extreme(axis) } else { axis }
    }

    /// Takes some of the settings of `axis` out to their limits, and keeps the output small.
    fn extreme(&mut self, axis: Axis) -> Axis {
        let any = self.spread(LARGEST);
        let huge = self.pick(&[1000, 32_767, 32_768, 65_535, 65_536, 1 << 30, LARGEST, any, any]);
        let filter = axis.filter.min(3);
        match self.rng.u8(..4) {
            0 => Axis { stride: huge, ..axis },
            1 => Axis { filter: 1, dilation: huge, ..axis },
            2 => {
                Axis { filter, dilation: huge, padding: (huge * (filter - 1)).div_ceil(2), ..axis }
            }
            _ => Axis { stride: huge.div_ceil(self.rng.usize(1..3)), padding: huge, ..axis },
        }
    }
}
