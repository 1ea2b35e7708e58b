//! Shares a launch's blocks among the pool's threads.
//!
//! A thread runs a block to its end, unless the block only polls global memory. It then sets that block
//! aside and starts another, which may be the one that the first is waiting for.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Run;
use super::block::{Block, Pause};
use crate::launch::Launch;
use crate::limits::RESIDENT_BLOCKS;

/// A shuffled order keeps within runs of so many blocks, since a block may wait for those before it.
const SHUFFLED: u64 = RESIDENT_BLOCKS as u64 / 2;

pub struct Blocks {
    pub count: u64,
    seed: Option<u64>,
    /// How many have been started.
    taken: AtomicU64,
}

impl Blocks {
    pub fn new(launch: &Launch) -> Self {
        let count = launch.blocks.iter().map(|&blocks| u64::from(blocks)).product();
        Self { count, seed: launch.shuffle, taken: AtomicU64::new(0) }
    }

    fn take(&self) -> Option<u64> {
        let place = Some(self.taken.fetch_add(1, Relaxed)).filter(|&place| place < self.count)?;
        let Some(seed) = self.seed else { return Some(place) };
        let first = place - place % SHUFFLED;
        let mut order: Vec<_> = (first..self.count.min(first + SHUFFLED)).collect();
        fastrand::Rng::with_seed(seed ^ first).shuffle(&mut order);
        Some(order[(place - first) as usize])
    }

    /// One thread's share of the launch. Returns the number of its thread-instructions.
    pub fn work(&self, run: &Run) -> u64 {
        let (mut waiting, mut spare) = (VecDeque::<Box<Block>>::new(), Vec::new());
        // How many turns have ended in polling since a block last started or ended.
        let mut stalled = 0;
        while run.fault.get().is_none() {
            let may_start = waiting.len() < RESIDENT_BLOCKS
                && (run.launch.is_cooperative || stalled >= waiting.len());
            let started = may_start.then(|| self.take()).flatten().map(|number| {
                let mut block = spare.pop().unwrap_or_else(|| Box::new(Block::new(run)));
                block.start(number);
                stalled = 0;
                block
            });
            let Some(mut block) = started.or_else(|| waiting.pop_front()) else { break };
            match block.run() {
                Ok(Pause::Ended) => {
                    spare.push(block);
                    stalled = 0;
                }
                Ok(Pause::Polling) => {
                    waiting.push_back(block);
                    stalled += 1;
                    if stalled > 2 * waiting.len() {
                        std::thread::yield_now();
                    }
                }
                Err(fault) => drop(run.fault.set(*fault)),
            }
        }
        spare.into_iter().map(|block| block.finish()).sum()
    }
}
