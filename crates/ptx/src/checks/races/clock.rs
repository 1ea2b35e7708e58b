//! Vector clocks for millions of threads.
//!
//! A clock is an immutable binary trie with a leaf for each warp or block of which it knows anything. Clocks
//! that were made from each other share most of their nodes, and a join skips what is shared. So passing a
//! clock along all the blocks of a grid takes n log n time.

use std::sync::Arc;

use crate::registers::LANES;

/// For each thread, the time before which all its accesses are known.
#[derive(Clone, Default)]
pub struct Clock(Option<Arc<Node>>);

struct Node {
    /// The bits that all the keys below it have in common, which are those above `bit`.
    prefix: u64,
    /// The bit that tells its children apart, or 0 in a leaf.
    bit: u64,
    contents: Contents,
}

enum Contents {
    Times(Box<[u32; LANES]>),
    Children([Arc<Node>; 2]),
}

/// The key of a warp. The 33rd stands for the whole block.
fn key(block: u64, warp: usize) -> u64 {
    block << 6 | warp as u64
}

impl Clock {
    pub fn of_warp(block: u64, warp: usize, times: [u32; LANES]) -> Self {
        let leaf =
            Node { prefix: key(block, warp), bit: 0, contents: Contents::Times(times.into()) };
        Self(Some(leaf.into()))
    }

    pub fn of_block(block: u64, time: u32) -> Self {
        if time == 0 { Self(None) } else { Self::of_warp(block, 32, [time; LANES]) }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Whether the two are one value. Equal clocks that were made apart are not.
    pub fn is(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }

    pub fn knows(&self, block: u64, thread: usize, time: u32) -> bool {
        let get = |key: u64| {
            let mut node = self.0.as_deref()?;
            loop {
                match &node.contents {
                    Contents::Times(times) => {
                        return (node.prefix == key).then(|| times[thread % LANES]);
                    }
                    Contents::Children(children) => {
                        node = &children[usize::from(key & node.bit != 0)]
                    }
                }
            }
        };
        [thread / LANES, 32].into_iter().any(|warp| get(key(block, warp)) > Some(time))
    }

    pub fn join(&mut self, other: &Self) {
        match (&self.0, &other.0) {
            (Some(ours), Some(theirs)) => self.0 = Some(join(ours, theirs)),
            (None, _) => self.0 = other.0.clone(),
            (_, None) => {}
        }
    }
}

/// Gives one of the two themselves if it knows all that the other does.
fn join(one: &Arc<Node>, other: &Arc<Node>) -> Arc<Node> {
    let (wide, narrow) = if one.bit >= other.bit { (one, other) } else { (other, one) };
    let above = |bit: u64| !(bit | bit.saturating_sub(1));
    let node = |prefix, bit, contents| Arc::new(Node { prefix, bit, contents });
    let difference = (wide.prefix ^ narrow.prefix) & above(wide.bit);
    if difference != 0 {
        let bit = 1 << difference.ilog2();
        let children = if wide.prefix & bit == 0 { [wide, narrow] } else { [narrow, wide] };
        return node(wide.prefix & above(bit), bit, Contents::Children(children.map(Arc::clone)));
    }
    match (&wide.contents, &narrow.contents) {
        _ if Arc::ptr_eq(one, other) => one.clone(),
        (Contents::Times(ours), Contents::Times(theirs)) => {
            match std::array::from_fn(|lane| ours[lane].max(theirs[lane])) {
                times if times == **ours => wide.clone(),
                times if times == **theirs => narrow.clone(),
                times => node(wide.prefix, 0, Contents::Times(times.into())),
            }
        }
        (Contents::Children(ours), theirs) => {
            let theirs = match theirs {
                Contents::Children(theirs) if narrow.bit == wide.bit => Some(theirs),
                _ => None,
            };
            let children = [0, 1].map(|side| match theirs {
                Some(theirs) => join(&ours[side], &theirs[side]),
                None if usize::from(narrow.prefix & wide.bit != 0) == side => {
                    join(&ours[side], narrow)
                }
                None => ours[side].clone(),
            });
            let are = |old: &[Arc<Node>; 2]| {
                old.iter().zip(&children).all(|(old, new)| Arc::ptr_eq(old, new))
            };
            match (are(ours), theirs.is_some_and(are)) {
                (true, _) => wide.clone(),
                (_, true) => narrow.clone(),
                _ => node(wide.prefix, wide.bit, Contents::Children(children)),
            }
        }
        // The wider node is a leaf only if both are.
        (Contents::Times(_), _) => narrow.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joins_equal_those_of_plain_vectors() {
        const BLOCKS: [u64; 6] = [0, 1, 2, 7, 64, 1 << 30];
        let mut dice = fastrand::Rng::with_seed(1);
        let mut clocks = vec![(Clock::default(), [[0; 3 * LANES]; 6]); 8];
        for step in 1..3000 {
            let (block, warp, to) = (dice.usize(..6), dice.usize(..3), dice.usize(..8));
            let mut plain = [[0; 3 * LANES]; 6];
            let other = match dice.u8(..4) {
                0 => {
                    let times = std::array::from_fn(|_| dice.u32(..step));
                    plain[block][warp * LANES..][..LANES].copy_from_slice(&times);
                    (Clock::of_warp(BLOCKS[block], warp, times), plain)
                }
                1 => {
                    plain[block].fill(step / 2);
                    (Clock::of_block(BLOCKS[block], step / 2), plain)
                }
                _ => clocks[dice.usize(..8)].clone(),
            };
            let (clock, plain) = &mut clocks[to];
            clock.join(&other.0);
            for (block, times) in plain.iter_mut().enumerate() {
                for (thread, time) in times.iter_mut().enumerate() {
                    *time = other.1[block][thread].max(*time);
                    assert!(!clock.knows(BLOCKS[block], thread, *time));
                    assert!(*time == 0 || clock.knows(BLOCKS[block], thread, *time - 1));
                }
            }
        }
    }
}
