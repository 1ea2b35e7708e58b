//! Which nodes a node already comes after, in a bounded amount of memory for each node.
//!
//! Recent nodes are known exactly, from a window of bits. For older ones, the graph is divided into
//! *strands*, in which each node comes after the one before it. A node remembers how far along a few
//! long strands its ancestors reach. An ancestor may be missed, which costs a needless edge, but none
//! is ever invented.

use smallvec::SmallVec;

/// The length of the window, in words of 64 nodes.
const WORDS: usize = 32;
/// How many strands a node remembers.
const STRANDS: usize = 16;

/// The ancestors of every node so far.
#[derive(Default)]
pub(super) struct Ancestry {
    nodes: Vec<Node>,
    strands: Vec<Strand>,
}

#[derive(Default)]
struct Strand {
    len: usize,
    /// The last node that needed any of this strand, and the furthest position that it needed.
    needed: Option<(usize, usize)>,
}

struct Node {
    ancestors: Ancestors,
    link: Link,
    /// The first node that followed this one. Later nodes soon forget a short strand, but may remember the strand of
    /// that successor.
    first_successor: Option<usize>,
}

/// A node's place in its strand.
#[derive(Clone, Copy)]
struct Link {
    strand: usize,
    position: usize,
}

/// The ancestors of one node.
pub(super) struct Ancestors {
    node: usize,
    /// Node `n` is bit `n % 64` of word `n / 64 % WORDS`.
    window: [u64; WORDS],
    /// The last ancestor in each of the strands along which they reach furthest.
    furthest: SmallVec<[Link; 2]>,
}

impl Ancestry {
    /// The ancestors of the next node, before it has any edge.
    pub fn none(&self) -> Ancestors {
        Ancestors { node: self.nodes.len(), window: [0; WORDS], furthest: SmallVec::new() }
    }

    /// Adds `earlier` and its own ancestors to `ancestors`, unless it is known to be among them.
    /// Says whether it was added.
    pub fn extend(&self, ancestors: &mut Ancestors, earlier: usize) -> bool {
        if self.includes(ancestors, earlier) {
            return false;
        }
        let Node { ancestors: inherited, link, .. } = &self.nodes[earlier];
        for word in ancestors.first_word()..=earlier / 64 {
            let itself = u64::from(word == earlier / 64) << (earlier % 64);
            ancestors.window[word % WORDS] |= inherited.window[word % WORDS] | itself;
        }
        inherited.furthest.iter().chain([link]).for_each(|&link| ancestors.reach(link));
        true
    }

    /// Whether `earlier`, which is a node before theirs, is known to be among `ancestors`.
    pub fn includes(&self, ancestors: &Ancestors, earlier: usize) -> bool {
        if earlier / 64 >= ancestors.first_word() {
            return ancestors.window_has(earlier);
        }
        let known = |node: usize| {
            node < ancestors.node
                && (ancestors.window_has(node) || ancestors.has_reached(self.nodes[node].link))
        };
        known(earlier) || self.nodes[earlier].first_successor.is_some_and(known)
    }

    /// Whether one node is known to come before another.
    pub fn precedes(&self, earlier: usize, later: usize) -> bool {
        earlier < later && self.includes(&self.nodes[later].ancestors, earlier)
    }

    /// Adds the next node, which comes after all of `needs`. Gives its predecessors: those of
    /// `needs` that no other implies, from the latest down.
    pub fn add_node(&mut self, mut needs: Vec<usize>) -> SmallVec<[usize; 2]> {
        needs.sort_unstable_by(|a, b| b.cmp(a));
        needs.dedup();
        let mut ancestors = self.none();
        needs.retain(|&need| {
            let implied = self.is_implied_by_later_need(need);
            self.note_need(need);
            !implied && self.extend(&mut ancestors, need)
        });
        for &predecessor in &needs {
            self.nodes[predecessor].first_successor.get_or_insert(ancestors.node);
        }
        let link = self.append_to_strand(&ancestors, &needs);
        self.nodes.push(Node { ancestors, link, first_successor: None });
        SmallVec::from_slice(&needs)
    }

    /// Whether the next node has already needed a node further along the strand of `need`, or of its
    /// first successor. This finds what a node that joins very many strands could not remember.
    fn is_implied_by_later_need(&self, need: usize) -> bool {
        let is_passed = |node: usize| {
            let Link { strand, position } = self.nodes[node].link;
            let needed = self.strands[strand].needed;
            needed.is_some_and(|(by, furthest)| by == self.nodes.len() && furthest >= position)
        };
        is_passed(need) || self.nodes[need].first_successor.is_some_and(is_passed)
    }

    /// Notes on its strand that the next node comes after `need`.
    fn note_need(&mut self, need: usize) {
        let Link { strand, position } = self.nodes[need].link;
        let needed = &mut self.strands[strand].needed;
        *needed = Some((self.nodes.len(), position)).max(*needed);
    }

    /// Lengthens the longest strand whose last node is an ancestor, or else starts a new one.
    fn append_to_strand(&mut self, ancestors: &Ancestors, predecessors: &[usize]) -> Link {
        // A young strand may be too short to be remembered, and can grow only through a direct edge.
        let direct = predecessors.iter().map(|&node| &self.nodes[node].link);
        let is_last = |link: &&Link| link.position + 1 == self.strands[link.strand].len;
        let ends = ancestors.furthest.iter().chain(direct).filter(is_last);
        let longest = ends.max_by_key(|link| link.position).map(|link| link.strand);
        let strand = longest.unwrap_or_else(|| {
            self.strands.push(Strand::default());
            self.strands.len() - 1
        });
        let position = self.strands[strand].len;
        self.strands[strand].len += 1;
        Link { strand, position }
    }
}

impl Ancestors {
    fn first_word(&self) -> usize {
        (self.node / 64).saturating_sub(WORDS - 1)
    }

    fn window_has(&self, earlier: usize) -> bool {
        earlier / 64 >= self.first_word()
            && self.window[earlier / 64 % WORDS] >> (earlier % 64) & 1 == 1
    }

    fn has_reached(&self, link: Link) -> bool {
        self.furthest
            .iter()
            .any(|held| held.strand == link.strand && held.position >= link.position)
    }

    /// Notes an ancestor's link. If there is no room, it competes with the least advanced one.
    fn reach(&mut self, link: Link) {
        let same_chain = self.furthest.iter().position(|held| held.strand == link.strand);
        let rival = match same_chain {
            Some(at) => self.furthest.get_mut(at),
            None if self.furthest.len() < STRANDS => return self.furthest.push(link),
            None => self.furthest.iter_mut().min_by_key(|held| held.position),
        };
        if let Some(rival) = rival.filter(|rival| rival.position < link.position) {
            *rival = link;
        }
    }
}
