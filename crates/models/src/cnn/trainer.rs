//! Whole epochs: shuffling, prefetching and replaying.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anabranch::{Error, Graph, Pending, Result};

use super::{Batch, Cnn, Example};

/// The steps between two looks at the loss.
const REPORT_EVERY: usize = 16;

/// Trains a [`Cnn`] on examples in host memory.
///
/// If the network is [data-parallel](Cnn::data_parallel), every rank needs the same examples, batch
/// size and seed, and takes its share of each batch. The steps are then those of a single device.
#[derive(Debug)]
pub struct Trainer {
    cnn: Cnn,
    /// One is uploaded while the other is in use.
    batches: [Batch; 2],
    /// The step for one of the batches and a number of examples on all ranks together.
    graphs: HashMap<(usize, usize), Graph>,
    eager: bool,
    rng: fastrand::Rng,
}

/// How far an [epoch](Trainer::epoch) has come.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Progress {
    /// The examples that the device has finished with.
    pub examples: usize,
    /// The mean loss of the last batch of them.
    pub loss: f32,
}

impl Trainer {
    /// A trainer that takes `batch_size` examples a step, in orders that depend only on `seed`.
    pub fn new(cnn: Cnn, batch_size: usize, seed: u64) -> Result<Self> {
        let batches =
            [Batch::new(cnn.device(), batch_size)?, Batch::new(cnn.device(), batch_size)?];
        // Forked, so that a seed shared with the weights gives unrelated numbers.
        let rng = fastrand::Rng::with_seed(seed).fork();
        Ok(Self { cnn, batches, graphs: HashMap::new(), eager: false, rng })
    }

    /// Whether each step is issued operation by operation. By default it is replayed as a graph.
    #[must_use]
    pub fn eager(self, eager: bool) -> Self {
        Self { eager, ..self }
    }

    /// The network.
    pub fn cnn(&self) -> &Cnn {
        &self.cnn
    }

    /// Learns from each example once, in a new random order. The last batch may be short. `report`
    /// is called every few steps and after the last. A loss that is no longer finite is an error.
    pub fn epoch(&mut self, examples: &[Example], mut report: impl FnMut(Progress)) -> Result<()> {
        self.check_ranks_agree(examples.len())?;
        let mut shuffled = examples.to_vec();
        self.rng.shuffle(&mut shuffled);
        let mut deliver = |(examples, loss): (usize, Pending<Vec<f32>>)| {
            let loss = loss.wait()?[0];
            if !loss.is_finite() {
                return Err(Error::other(format!("training has diverged: the loss is {loss}")));
            }
            report(Progress { examples, loss });
            Ok(())
        };
        let (mut issued, mut requested) = (0, None);
        for (index, batch) in shuffled.chunks(self.batches[0].capacity()).enumerate() {
            self.step(index % 2, batch)?;
            issued += batch.len();
            if index % REPORT_EVERY == 0 || issued == shuffled.len() {
                // Each loss is read at the next request, so that the device never runs out of work.
                requested
                    .replace((issued, self.cnn.request_loss()?))
                    .map(&mut deliver)
                    .transpose()?;
            }
        }
        requested.map_or(Ok(()), deliver)
    }

    /// The share of `examples` whose likeliest class is their label: NaN if there are none.
    pub fn accuracy(&mut self, examples: &[Example]) -> Result<f64> {
        let streams = self.cnn.device().streams();
        let (compute, mut guesses) = (streams.compute(), Vec::new());
        for (index, examples) in examples.chunks(self.batches[0].capacity()).enumerate() {
            let batch = &mut self.batches[index % 2];
            batch.load(examples)?;
            guesses.push(streams.download().to_vec(&self.cnn.classify(&compute, batch)?)?);
        }
        let guesses = guesses.into_iter().map(Pending::wait).collect::<Result<Vec<_>>>()?.concat();
        let right = guesses.iter().zip(examples).filter(|(guess, example)| **guess == example.1);
        Ok(right.count() as f64 / examples.len() as f64)
    }

    /// Otherwise they would wait for steps that never come, or skip some examples and repeat others.
    fn check_ranks_agree(&self, examples: usize) -> Result<()> {
        let Some(world) = &self.cnn.world else { return Ok(()) };
        let own = [examples as u64, self.batches[0].capacity() as u64, self.rng.get_seed()];
        let s = world.device().streams().compute();
        let mut all = s.alloc(world.size())?;
        s.all_gather(world, &s.array_from(&[own])?, &mut all)?;
        let all = s.to_vec(&all)?.wait()?;
        let Some(rank) = all.iter().position(|one| *one != all[0]) else { return Ok(()) };
        let describe = |rank: usize| {
            format!("rank {rank} has {} examples in batches of {}", all[rank][0], all[rank][1])
        };
        Err(Error::other(if all[rank][..2] == all[0][..2] {
            format!("ranks 0 and {rank} have different seeds")
        } else {
            format!("{}, but {}", describe(0), describe(rank))
        }))
    }

    fn step(&mut self, slot: usize, examples: &[Example]) -> Result<()> {
        let (device, batch) = (self.cnn.device().clone(), &mut self.batches[slot]);
        let compute = device.streams().compute();
        let (rank, size) = self.cnn.world.as_ref().map_or((0, 1), |one| (one.rank(), one.size()));
        let total = examples.len();
        batch.load(&examples[rank * total / size..(rank + 1) * total / size])?;
        if self.eager {
            return self.cnn.step_on_share(&compute, batch, total);
        }
        let graph = match self.graphs.entry((slot, total)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(device.capture(|s| self.cnn.step_on_share(s, batch, total))?)
            }
        };
        compute.replay(graph)
    }
}
