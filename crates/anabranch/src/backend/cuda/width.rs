//! Bounds how many nodes of a graph are independent of each other.
//!
//! The driver's time to instantiate a graph grows with the square of that number, and a GPU runs far
//! fewer kernels at once. So the nodes are threaded onto a bounded number of branches.

/// Up to this many branches cost the driver no more for each node than one does.
const MOST_BRANCHES: usize = 256;

/// Branches of nodes, in each of which every node follows the one before.
#[derive(Default)]
pub(super) struct Branches {
    /// The last node of each branch.
    ends: std::collections::BTreeSet<usize>,
}

impl Branches {
    /// Adds the next node, and returns an earlier one that it must follow besides its predecessors.
    /// That is the end of the branch that has not grown for the longest, if no branch can be started.
    pub fn add(&mut self, node: usize, predecessors: &[usize]) -> Option<usize> {
        let continues = predecessors.iter().any(|before| self.ends.remove(before));
        self.ends.insert(node);
        if !continues && self.ends.len() > MOST_BRANCHES { self.ends.pop_first() } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_graph_that_is_too_wide_gains_edges() {
        let added = |width: usize| {
            let mut branches = Branches::default();
            let add = |node: usize| branches.add(node, node.checked_sub(width).as_slice());
            (0..10_000).map(add).collect::<Vec<_>>()
        };
        assert!(added(MOST_BRANCHES).iter().all(Option::is_none));
        let wanted: Vec<_> = (0..10_000usize).map(|node| node.checked_sub(MOST_BRANCHES)).collect();
        assert_eq!(added(usize::MAX), wanted);
    }
}
