//! Which results of a built-in depend on unset values.

use anabranch_ptx::Mark;

use super::{Elements, End, Input, Tracker, follow_copy, joined};
use crate::backend::cpu::Cpu;
use crate::backend::{BlockCopy, Broadcast, Builtin, Numbers};
use crate::base::error::Outcome;
use crate::base::shape::ConvShape;

impl Tracker<'_> {
    /// `cpu` is the device that has these marks.
    pub fn after_builtin(&self, cpu: &Cpu, work: &Builtin, at: &[usize]) -> Outcome {
        let input = |Numbers { kind, len }, reader| {
            let (address, size) = (at[0], kind.size());
            Input { address, len, size, reader, name: "its array" }
        };
        let set = |operand: usize, bytes: usize| self.set(at[operand]..at[operand] + bytes);
        match *work {
            Builtin::Fill { len, ref element } => set(0, len * element.len()),
            Builtin::Sequence { to, .. } => set(0, to.len * to.kind.size()),
            // A digest only serves to compare an array with itself.
            Builtin::Digest { .. } => set(1, 8),
            Builtin::Random { len, .. } => set(1, 4 * len),
            Builtin::Add { to, .. } => {
                let (old, size) = (self.read(input(to, "add_scalar")), to.kind.size());
                return self.finish(at[0], to.len, size, old.are_set(), |index| old.get(index));
            }
            Builtin::Extreme { of, greatest } => {
                let mut found = Mark::SET;
                let reader = if greatest { "max" } else { "min" };
                self.for_each_input(input(of, reader), |_, mark| found = joined([found, mark]));
                return self.finish(at[1], 1, 8, found == Mark::SET, |_| found);
            }
            Builtin::Broadcast { kind, ref shape } => {
                return self.broadcast(shape, kind.size(), at);
            }
            Builtin::BiasGradient { kind, ref shape, .. } => {
                return self.bias_gradient(shape, kind.size(), at);
            }
            Builtin::CopyBlocks(BlockCopy { block_bytes, ref pairs, .. }) => {
                let end = |address| End { address, owner: Some(cpu) };
                for pair in pairs.iter() {
                    let [from, to] = pair.map(|block| block as usize * block_bytes);
                    follow_copy(end(at[0] + from), end(at[at.len() - 1] + to), block_bytes, from)?;
                }
            }
        }
        Ok(())
    }

    /// Marks the `len` elements of a result. Unless it is known that they `are_set`, `mark` gives each one's.
    fn finish(
        &self,
        address: usize,
        len: usize,
        size: usize,
        are_set: bool,
        mark: impl Fn(usize) -> Mark,
    ) -> Outcome {
        if are_set {
            self.set(address..address + len * size);
            return Ok(());
        }
        self.write(address, size, (0..len).map(mark));
        self.settle_result(address, len * size)
    }

    /// A factor of zero says that its operand is not wanted.
    fn broadcast(&self, shape: &Broadcast, size: usize, at: &[usize]) -> Outcome {
        let steps = || shape.sizes.iter().zip(shape.strides).take(shape.rank);
        let read = |address, len, factor: f32, name| match factor {
            0.0 => Elements::default(),
            _ => self.read(Input { address, len, size, reader: "add_broadcast", name }),
        };
        let last: usize = steps().map(|(size, stride)| (size - 1) * stride).sum();
        let a = read(at[0], shape.len, shape.alpha.0, "`a`");
        let b = read(at[1], last + 1, shape.beta.0, "`b`");
        self.finish(at[2], shape.len, size, a.are_set() && b.are_set(), |index| {
            let (_, place) = steps().fold((index, 0), |(rest, place), (size, stride)| {
                (rest / size, place + rest % size * stride)
            });
            joined([a.get(index), b.get(place)])
        })
    }

    fn bias_gradient(&self, shape: &ConvShape, size: usize, at: &[usize]) -> Outcome {
        let (len, channels) = (shape.output_len(), shape.out_channels);
        let step = shape.layout.steps(shape.tensors()[2])[1];
        let (reader, name) = ("conv2d_backward_bias", "the output's gradient");
        let mut sums = Elements::default();
        self.for_each_input(Input { address: at[0], len, size, reader, name }, |run, mark| {
            sums.0.resize(channels, Mark::SET);
            let touched = (run.start / step..run.end.div_ceil(step)).take(channels);
            touched.for_each(|place| sums.0[place % channels] = mark);
        });
        self.finish(at[1], channels, size, sums.are_set(), |channel| sums.get(channel))
    }
}
