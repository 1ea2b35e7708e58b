//! Runs of operations that are enqueued as one, in their written order.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::FixedState;
use smallvec::SmallVec;

use super::{Backend, BlockCopy, Builtin, Either, Launch, Operation, Queue, Unmarked, cuda};
use crate::base::error::{Outcome, unsupported};
use crate::order::Rule;

/// A chain copies by a kernel, which is slower than the driver on a large range that is not aligned.
const LARGEST_COPY: usize = 4 << 20;

/// An operation with the addresses of its operands.
#[derive(Clone)]
pub(crate) struct Step {
    pub operation: Operation,
    pub addresses: SmallVec<[usize; 6]>,
    /// New arrays that must be marked as unset before this pass runs the step. A chain does not keep them.
    pub unmarked: Vec<Unmarked>,
}

impl PartialEq for Step {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.operation == other.operation && self.addresses == other.addresses
    }
}

/// A graph in which each step follows the one before, and can be given other arguments.
///
/// It keeps no CPU kernel alive, since a body may own anything, even its device.
pub(crate) struct Chain {
    graph: Option<cuda::ChainGraph>,
    /// They keep the graph's code loaded, and are shared with the replays that a CPU queue has yet to run.
    steps: Arc<Vec<Step>>,
}

impl Operation {
    pub(super) fn starts_early(&self) -> bool {
        matches!(self, Self::Launch(launch) if launch.function.1.starts_early)
    }

    /// Whether a node of this operation can be patched to do `other`, as far as operations show that.
    fn can_become(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Library { plan, .. }, Self::Library { plan: other, .. }) => plan == other,
            _ => self.starts_early() == other.starts_early(),
        }
    }

    #[inline]
    pub fn is_library_call(&self) -> bool {
        matches!(self, Self::Library { .. })
    }

    /// A hash of what stays the same from one pass of a loop to the next: the kernels, but not the scalars, lengths
    /// or numbers of blocks. It covers all that the device could refuse. So once one operation has been enqueued,
    /// others with its pattern can be held back without delaying an error.
    ///
    /// `None` if that cannot be promised, or a chain cannot hold the operation.
    #[inline]
    pub fn pattern(&self) -> Option<u64> {
        let (hasher, kind) = (FixedState::default(), std::mem::discriminant(self));
        Some(match self {
            Self::Launch(Launch { function, grid, arguments }) if !arguments.has_maps() => {
                hasher.hash_one((kind, function.pattern(grid)?))
            }
            Self::Library { plan, .. } if plan.joins_chains() => {
                hasher.hash_one((kind, plan.request()))
            }
            Self::Copy { bytes: ..=LARGEST_COPY, .. } => hasher.hash_one(kind),
            Self::Builtin(work) => {
                let kernels = match *work {
                    Builtin::Fill { ref element, .. } => element.len(),
                    Builtin::Sequence { to, .. }
                    | Builtin::Add { to, .. }
                    | Builtin::Extreme { of: to, .. } => to.kind as usize,
                    Builtin::Digest { .. } => 0,
                    Builtin::Random { normal, .. } => normal.is_some().into(),
                    Builtin::Broadcast { kind, .. } => kind as usize,
                    Builtin::BiasGradient { kind, parts, .. } => {
                        2 * kind as usize + usize::from(parts > 1)
                    }
                    Builtin::CopyBlocks(ref copy) if copy.pairs.len() <= BlockCopy::FEW => 0,
                    Builtin::CopyBlocks(_) => return None,
                };
                hasher.hash_one((kind, std::mem::discriminant(work), kernels))
            }
            _ => return None,
        })
    }
}

impl Step {
    fn for_chain(&self) -> Self {
        let mut step = Self { unmarked: Vec::new(), ..self.clone() };
        if let Operation::Launch(launch) = &mut step.operation {
            launch.function.disown_body();
        }
        step
    }
}

impl Chain {
    /// How many a device may have. It makes room for them when it opens.
    pub const MOST: usize = 256;

    pub fn steps(&self) -> &[Step] {
        &self.steps
    }
}

impl Backend {
    /// Makes a chain of `steps`, each of which has a pattern. Nothing runs. It may wait for all streams if
    /// other code has used up the room that the device made.
    pub fn chain(&self, steps: &[Step]) -> Outcome<Chain> {
        let graph =
            self.device.cuda().ok().map(|gpu| cuda::ChainGraph::new(gpu, steps)).transpose()?;
        Ok(Chain { steps: Arc::new(steps.iter().map(Step::for_chain).collect()), graph })
    }

    /// Makes `chain` equal to as many `steps`, and counts those that differed. Replays that have been
    /// enqueued do not change. After an error the chain is of no use.
    pub fn patch(&self, chain: &mut Chain, steps: &[Step]) -> Outcome<usize> {
        let mut patched = 0;
        for (index, step) in steps.iter().enumerate() {
            let old = &chain.steps[index];
            if step != old && (Rule::Patch.holds() || step.addresses != old.addresses) {
                if !old.operation.can_become(&step.operation) {
                    return Err(unsupported("a patch cannot change a plan or an edge"));
                }
                if let Some(graph) = &mut chain.graph {
                    graph.patch(self.device.cuda()?, index, step)?;
                }
                Arc::make_mut(&mut chain.steps)[index] = step.for_chain();
                patched += 1;
            }
        }
        Ok(patched)
    }
}

impl Queue {
    /// Enqueues all of `steps` and removes them. It uses `chain` if it can, and says whether it did.
    ///
    /// # Safety
    /// The queue contract for each step, all of which have patterns. The chain is this device's, and
    /// equal to them.
    pub unsafe fn enqueue_steps(
        &self,
        steps: &mut Vec<Step>,
        chain: Option<&Chain>,
    ) -> Outcome<bool> {
        match &self.0 {
            Either::Cpu(queue) => {
                let (steps, replayed) = (std::mem::take(steps), chain.map(|one| one.steps.clone()));
                // SAFETY: the caller's promise.
                unsafe { queue.enqueue_steps(steps, replayed) }.map(|()| chain.is_some())
            }
            // SAFETY: the caller's promise. Steps that have patterns leave nothing to be kept.
            Either::Cuda(queue) => unsafe {
                let graph = chain.and_then(|chain| chain.graph.as_ref());
                if graph.is_some_and(|graph| graph.replay(queue).is_ok()) {
                    steps.clear();
                    return Ok(true);
                }
                let enqueue =
                    |step: Step| queue.enqueue(&step.operation, &step.addresses).map(drop);
                steps.drain(..).try_for_each(enqueue).map(|()| false)
            },
        }
    }
}
