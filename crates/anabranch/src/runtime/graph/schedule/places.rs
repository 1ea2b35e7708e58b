//! Chooses the places of a graph's temporaries in its arena, as they come and go.

use std::cell::Cell;

use super::node_list::NodeList;
use crate::order::Stamp;
use crate::runtime::memory::{Block, Heap};

/// With this many free places, the arena no longer grows just to avoid an edge.
const MOST_PLACES: usize = 256;
/// How many earlier users of free places are looked at for one temporary.
const MOST_LOOKS: usize = 4096;

/// The free places of the arena, and the nodes that used each of them last.
pub(super) struct Places {
    /// The free places. This reuses the pool's heap, whose stamps mean something else here: a stamp's timeline is an
    /// index into `last_users`, and its number is the step at which the place was freed.
    heap: Heap,
    /// For each temporary that has been freed, the nodes that the next one in its place must follow.
    last_users: Vec<NodeList>,
    arena_bytes: usize,
}

impl Places {
    pub fn new() -> Self {
        let mut heap = Heap::default();
        heap.add_region(0..usize::MAX, false);
        Self { heap, last_users: Vec::new(), arena_bytes: 0 }
    }

    /// The end of the highest place that has been taken.
    pub fn arena_bytes(&self) -> usize {
        self.arena_bytes
    }

    /// A place whose earlier users are all ancestors already. It may grow the arena to `allowance`.
    pub fn place_without_edges(
        &mut self,
        len: usize,
        allowance: usize,
        is_ancestor: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let may_grow = self.heap.extent_count() < MOST_PLACES;
        let room = if may_grow { allowance.max(self.arena_bytes) } else { self.arena_bytes };
        let looks = Cell::new(0);
        let comes_first = |&user: &usize| {
            looks.set(looks.get() + 1);
            looks.get() <= MOST_LOOKS && is_ancestor(user)
        };
        let accept =
            |stamp: Stamp| self.last_users[stamp.timeline as usize].nodes().iter().all(comes_first);
        self.heap.find_run(len, true, accept).filter(|place| place + len <= room)
    }

    /// The place that was freed longest ago, whose users are the likeliest to have finished.
    pub fn oldest_place(&mut self, len: usize) -> Option<usize> {
        self.heap.oldest_busy(len)
    }

    /// A low place, whatever edges it needs.
    pub fn lowest_place(&mut self, len: usize) -> usize {
        self.heap.find_run(len, true, |_| true).unwrap_or(self.arena_bytes)
    }

    /// Takes a free place for a temporary that `node` uses first. Gives the nodes that it must follow.
    pub fn take(&mut self, place: usize, len: usize, node: usize) -> Vec<usize> {
        self.arena_bytes = self.arena_bytes.max(place + len);
        let mut needs = Vec::new();
        for stamp in self.heap.take(place, len).stamps.iter() {
            self.last_users[stamp.timeline as usize].follow(node, &mut needs);
        }
        needs
    }

    /// Frees the place of a temporary that `node` is the last to use.
    pub fn free(&mut self, place: usize, len: usize, node: usize, last_users: NodeList) {
        let stamp = Stamp { timeline: self.last_users.len() as u32, number: node as u64 };
        self.last_users.push(last_users);
        self.heap.free(Block { address: place, len, stamps: stamp.into() });
    }
}
