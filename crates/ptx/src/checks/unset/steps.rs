//! Follows unset values from register to register, in a warp that is tainted.

use std::array::from_fn;

use smallvec::SmallVec;

use super::{CLEAN, Source, Taint, Unset, rules};
use crate::checks::findings::Findings;
use crate::ir::{Exchange, Matrix, Mma, Op, Pure};
use crate::kernel::Step;
use crate::masks::Masks;
use crate::registers::{LANES, Location, Registers, Row, first_lane, lanes_of, mask_of};
use crate::types::ones;

impl<'a> Unset<'a> {
    /// Comes before a step. The lanes of `path` are at it, and those of `lanes` pass its guard.
    #[inline(never)]
    pub fn follow(
        &mut self,
        findings: &mut Findings,
        warp: usize,
        pc: usize,
        registers: &Registers,
        path: u32,
        lanes: u32,
    ) {
        let step = &self.run.kernel.code[pc];
        let inputs = step.inputs();
        let guard = step
            .guard
            .map(|(predicate, _)| predicate)
            .filter(|&at| self.lanes(warp, at) & path != 0);
        if let Op::Pure(pure) = step.op {
            // A guard that is unset leaves it open whether the output changes, as the condition of a select would.
            let open: SmallVec<[_; 1]> = guard
                .iter()
                .flat_map(|&at| lanes_of(self.lanes(warp, at) & path).map(move |lane| (at, lane)))
                .map(|(at, lane)| (lane, self.get(warp, at, lane)))
                .collect();
            self.compute(pure, step, warp, registers, lanes);
            for (lane, taint) in open {
                self.set(
                    warp,
                    step.operands[0],
                    lane,
                    Taint { bits: !0, is_computed: true, ..taint },
                );
            }
            return;
        }
        let mut require = |this: &mut Self, register: Location, lanes: u32, user: &str| {
            if let lanes @ 1.. = this.lanes(warp, register) & lanes {
                let lane = first_lane(lanes);
                this.report(findings, warp, lane, pc, user, this.get(warp, register, lane).source);
                this.clean(warp, register, lanes);
            }
        };
        guard.into_iter().for_each(|guard| require(self, guard, path, "a branch"));
        match &step.op {
            Op::Load(_) | Op::Store(_) | Op::Atomic(..) => {
                return require(self, inputs[0], lanes, "an address");
            }
            Op::LoadPrefix(_) => {
                require(self, inputs[1], lanes, "the size of a copy");
                require(
                    self,
                    inputs[0],
                    lanes & mask_of(|lane| registers.lane(inputs[1], lane) != 0),
                    "an address",
                );
            }
            Op::Branch(_) | Op::Call(_) => {
                inputs.iter().for_each(|&at| require(self, at, lanes, "a branch"))
            }
            Op::Barrier(_) => inputs.iter().for_each(|&at| require(self, at, lanes, "a barrier")),
            Op::External(_) => {
                inputs.iter().for_each(|&at| require(self, at, lanes, "an argument"))
            }
            Op::Exchange(Exchange::ActiveMask) => {}
            Op::Exchange(_) => return require(self, inputs[0], lanes, "a mask of lanes"),
            Op::Mma(mma) => return self.multiply(mma, step, warp),
            _ => {}
        }
        step.outputs().iter().for_each(|&output| self.clean(warp, output, lanes));
    }

    fn compute(&mut self, pure: Pure, step: &Step, warp: usize, registers: &Registers, lanes: u32) {
        let (output, inputs) = (step.operands[0], step.inputs());
        let tainted = inputs.iter().fold(0, |all, &input| all | self.lanes(warp, input)) & lanes;
        let moved = rules::moved_inputs(pure).filter(|_| tainted != 0);
        let moved = moved.map(|count| (count, self.moved_bits(step, count, warp, registers)));
        for lane in lanes_of(tainted) {
            let taints: [_; 4] =
                from_fn(|at| inputs.get(at).map_or(CLEAN, |&at| self.get(warp, at, lane)));
            let values = from_fn(|at| inputs.get(at).map_or(0, |&at| registers.lane(at, lane)));
            let (bits, is_computed) = match moved {
                Some((count, bits)) if taints[count..].iter().all(|taint| taint.bits == 0) => {
                    (bits[lane], false)
                }
                _ => rules::apply(pure, values, taints.map(|taint| taint.bits)),
            };
            // The input to blame is the one that a select takes, or else any.
            let is_select = pure == Pure::Select && taints[2].bits == 0;
            let taken = is_select.then(|| taints[usize::from(values[2] == 0)]);
            let blamed =
                taken.or(taints.into_iter().find(|taint| taint.bits != 0)).unwrap_or(CLEAN);
            self.set(
                warp,
                output,
                lane,
                Taint { bits, is_computed: is_computed || blamed.is_computed, ..blamed },
            );
        }
        self.clean(warp, output, lanes & !tainted);
    }

    /// Runs a step that only moves bits on the unset bits of its first `count` inputs.
    fn moved_bits(
        &self,
        step: &Step,
        count: usize,
        warp: usize,
        registers: &Registers,
    ) -> [u64; LANES] {
        let mut rows = [Row::default(); 10];
        let mut scratch = Registers { rows: &mut rows, base: 0, warps: 1, warp: 0 };
        let place = |(at, real): (usize, &Location)| Location::new(2 * at, real.is_wide(), false);
        let operands: SmallVec<[_; 5]> = step.operands.iter().enumerate().map(place).collect();
        for (at, (&real, &copy)) in step.inputs().iter().zip(&operands[1..]).enumerate() {
            let words = if at < count {
                from_fn(|lane| self.get(warp, real, lane).bits)
            } else {
                registers.get(real)
            };
            scratch.set(copy, u32::MAX, words);
        }
        step.routine
            .iter()
            .for_each(|routine| routine(&mut scratch, &operands, &Masks::of_warps(1)));
        scratch.get(operands[0])
    }

    /// An unset element of A spoils a row of the result, and one of B a column.
    fn multiply(&mut self, mma: &Mma, step: &Step, warp: usize) {
        let mut inputs = step.inputs();
        let mut spoilt = Vec::new();
        for matrix in [Matrix::A, Matrix::B, Matrix::C] {
            let fragments = mma.fragments(matrix);
            let (own, (packed, bits)) =
                (&inputs[..fragments.registers()], (fragments.packed(), fragments.of.bits()));
            inputs = &inputs[own.len()..];
            for (index, &register) in own.iter().enumerate() {
                for lane in lanes_of(self.lanes(warp, register)) {
                    let taint = self.get(warp, register, lane);
                    spoilt.resize(fragments.products() * mma.m * mma.n, None);
                    for part in (0..packed)
                        .filter(|&part| taint.bits >> (part as u32 * bits) & ones(bits.into()) != 0)
                    {
                        let [product, row, column] = fragments.place(lane, index * packed + part);
                        let rows = if matrix == Matrix::B { 0..mma.m } else { row..row + 1 };
                        let columns =
                            if matrix == Matrix::A { 0..mma.n } else { column..column + 1 };
                        rows.for_each(|row| {
                            spoilt[(product * mma.m + row) * mma.n..][columns.clone()]
                                .fill(Some(taint))
                        });
                    }
                }
            }
        }
        let fragments = mma.fragments(Matrix::D);
        let (packed, bits) = (fragments.packed(), fragments.of.bits());
        for (index, &output) in step.outputs().iter().enumerate() {
            self.clean(warp, output, u32::MAX);
            for (lane, part) in (0..LANES * packed)
                .take_while(|_| !spoilt.is_empty())
                .map(|at| (at / packed, at % packed))
            {
                let [product, row, column] = fragments.place(lane, index * packed + part);
                if let Some(taint) = spoilt[(product * mma.m + row) * mma.n + column] {
                    let bits = self.get(warp, output, lane).bits
                        | ones(bits.into()) << (part as u32 * bits);
                    self.set(warp, output, lane, Taint { bits, is_computed: true, ..taint });
                }
            }
        }
    }

    /// Each part is a step and its lanes, and a lane's result depends on the values of its `sources`.
    #[inline(never)]
    pub fn exchange(&mut self, warp: usize, parts: &[(usize, u32)], sources: &[u32; LANES]) {
        let (code, mut values, mut tainted) = (&self.run.kernel.code, [CLEAN; LANES], 0);
        for &(pc, lanes) in parts {
            let value = code[pc].inputs()[1];
            tainted |= self.lanes(warp, value) & lanes;
            lanes_of(tainted & lanes).for_each(|lane| values[lane] = self.get(warp, value, lane));
        }
        for &(pc, lanes) in parts {
            let (Op::Exchange(kind), &[result, flag]) = (&code[pc].op, code[pc].outputs()) else {
                continue;
            };
            self.clean(warp, flag, lanes);
            for lane in lanes_of(lanes) {
                let (unset, control) =
                    (sources[lane] & tainted, self.get(warp, code[pc].inputs()[2], lane));
                let first = values[first_lane(unset)];
                let taint = match kind {
                    _ if control.bits != 0 => Taint { bits: !0, is_computed: true, ..control },
                    _ if sources[lane] == 0 => {
                        let source =
                            Source::Shuffle { pc: pc as u32, thread: (warp * LANES + lane) as u16 };
                        Taint { bits: !0, is_computed: true, source }
                    }
                    _ if unset == 0 => CLEAN,
                    Exchange::ShuffleUp
                    | Exchange::ShuffleDown
                    | Exchange::ShuffleButterfly
                    | Exchange::ShuffleIndex => first,
                    Exchange::Ballot => Taint { bits: unset.into(), is_computed: true, ..first },
                    _ => Taint { bits: !0, is_computed: true, ..first },
                };
                self.set(warp, result, lane, taint);
            }
        }
    }
}
