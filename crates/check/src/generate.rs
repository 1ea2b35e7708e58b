//! Makes the program that a seed stands for.

use fastrand::Rng;

use crate::model::{self, SMALL_RELAY};
use crate::program::{ARRAYS, GRAPHS, Program, STREAMS, Setup, Span, Step};

pub fn generate(seed: u64) -> Program {
    let mut rng = Rng::with_seed(seed);
    let setup = Setup { tight: rng.bool(), merged: rng.u8(..5) == 0, hostile: rng.u8(..4) > 0 };
    let (fresh, room) = (rng.u8(..100) == 0, 256 * rng.usize(1..32));
    let mut streams: Vec<_> = (0..STREAMS).collect();
    rng.shuffle(&mut streams);
    streams.truncate(rng.usize(2..=STREAMS));
    let slots = rng.usize(2..=ARRAYS);
    let mut maker = Maker {
        rng,
        // A device orders its first stream differently until a second starts.
        streams: if fresh { streams[..1].to_vec() } else { streams.clone() },
        arrays: vec![None; slots],
        readable: (0..slots).collect(),
        writable: (0..slots).collect(),
        graphs: Vec::new(),
        large: !setup.tight,
        results: 0,
    };
    let mut steps: Vec<_> = (0..slots).map(|array| maker.new_array(array)).collect();
    steps.extend(maker.steps(8, Place::Top));
    maker.streams = streams;
    let count = maker.rng.usize(8..40);
    steps.extend(maker.steps(count, Place::Top));
    for array in 0..slots {
        if let Some((len, _)) = maker.arrays[array] {
            steps.push(maker.download(Span { array, start: 0, len }, false));
        }
    }
    model::evaluate(&mut steps);
    Program { setup, fresh, room, steps }
}

/// Knows enough of the program so far to make most of its steps valid.
struct Maker {
    rng: Rng,
    streams: Vec<usize>,
    /// Each array's length, and whether it is pinned.
    arrays: Vec<Option<(usize, bool)>>,
    readable: Vec<usize>,
    writable: Vec<usize>,
    graphs: Vec<usize>,
    /// Whether there is room for arrays that take whole pages.
    large: bool,
    results: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Top,
    Thread,
    Capture,
}

impl Maker {
    fn steps(&mut self, count: usize, place: Place) -> Vec<Step> {
        let mut steps = Vec::new();
        for _ in 0..count {
            steps.extend(self.step(place));
            // A stream that frees an array and asks for the same size gets the block that it still uses.
            if let Some(&Step::Mix { stream, to, .. }) = steps.last()
                && self.rng.u8(..6) == 0
                && let Some((len, _)) = self.arrays[to.array]
            {
                steps.push(self.allocation(stream, to.array, len));
            }
        }
        steps
    }

    fn step(&mut self, place: Place) -> Option<Step> {
        let (stream, other, base) = (self.stream(), self.stream(), self.rng.u32(..));
        let eager = place != Place::Capture;
        Some(match self.rng.u8(..100) {
            0..10 => {
                let array = *self.rng.choice(&self.writable)?;
                self.new_array(array)
            }
            10..12 => {
                let array = *self.rng.choice(&self.writable)?;
                self.arrays[array] = None;
                Step::Drop { array }
            }
            12..16 => Step::Sequence { stream, to: self.target(false)?, base },
            16..22 => Step::Add { stream, to: self.target(false)?, value: base },
            22..31 => {
                let (to, [from]) = self.operands()?;
                Step::Copy { stream, from, to }
            }
            31..37 => {
                let (to, [from]) = self.operands()?;
                let spare = match self.rng.u8(..16) {
                    0 if self.large && eager => self.rng.usize(1 << 18..3 << 18),
                    1..4 => self.rng.usize(..=SMALL_RELAY),
                    _ => 0,
                };
                Step::Relay { streams: [stream, other], from, to, spare }
            }
            37..52 => {
                let (to, from) = self.operands()?;
                let micros = if self.rng.u8(..4) == 0 { self.micros() } else { 0 };
                Step::Mix { stream, from, to, micros }
            }
            52..54 => Step::Reverse { stream, to: self.target(true)? },
            54..58 => Step::Upload { stream, to: self.target(false)?, base },
            58..64 if eager => {
                let (from, blocking) = (self.source(false)?, self.rng.u8(..6) == 0);
                self.download(from, blocking)
            }
            64..67 if eager => Step::HostRead { from: self.source(true)?, result: self.result() },
            67..71 if eager => Step::HostWrite { to: self.target(true)?, base },
            71..76 => Step::Stall { stream, micros: self.micros() },
            76..78 => Step::WaitFor { stream, other },
            78 if eager => Step::Synchronize { stream },
            79..82 => Step::Fork { stream, primary: other },
            82 => Step::Renew { stream },
            83 if eager => Step::Trim,
            84..88 if eager => {
                let (graph, count) = (self.rng.usize(..GRAPHS), self.rng.usize(2..14));
                let body = self.steps(count, Place::Capture);
                self.graphs.push(graph);
                Step::Capture {
                    graph,
                    shared_pool: self.rng.bool(),
                    in_order: self.rng.u8(..8) == 0,
                    body,
                }
            }
            88..97 => {
                let rival = (eager && self.rng.u8(..8) == 0).then_some(other);
                Step::Replay { stream, graph: *self.rng.choice(&self.graphs)?, rival }
            }
            97 => Step::DropGraph { graph: self.graphs.pop()? },
            98.. if place == Place::Top => self.threads(),
            _ => return None,
        })
    }

    /// Each array is written by one thread, or read by all.
    fn threads(&mut self) -> Step {
        let count = self.rng.usize(2..=4);
        let all = self.readable.clone();
        let owners: Vec<_> = all.iter().map(|_| self.rng.usize(..=count)).collect();
        let owned_by =
            |owner| all.iter().copied().filter(|&array| owners[array] == owner).collect();
        let bodies = (0..count).map(|thread| {
            self.writable = owned_by(thread);
            self.readable = [owned_by(thread), owned_by(count)].concat();
            self.steps(12, Place::Thread)
        });
        let bodies = bodies.collect();
        (self.readable, self.writable) = (all.clone(), all);
        Step::Threads(bodies)
    }

    fn new_array(&mut self, array: usize) -> Step {
        let len = if self.rng.bool() { 64 * self.rng.usize(1..=3) } else { self.rng.usize(1..300) };
        let stream = self.stream();
        self.allocation(stream, array, len)
    }

    fn allocation(&mut self, stream: usize, array: usize, len: usize) -> Step {
        let pinned = self.rng.u8(..4) == 0;
        self.arrays[array] = Some((len, pinned));
        let base = (self.rng.u8(..24) > 0).then(|| self.rng.u32(..));
        let filler = if self.rng.bool() { stream } else { self.stream() };
        Step::New { streams: [stream, filler], array, len, pinned, base }
    }

    fn download(&mut self, from: Span, blocking: bool) -> Step {
        Step::Download { result: self.result(), stream: self.stream(), from, blocking }
    }

    fn result(&mut self) -> usize {
        self.results += 1;
        self.results
    }

    fn stream(&mut self) -> usize {
        self.streams[self.rng.usize(..self.streams.len())]
    }

    fn micros(&mut self) -> u32 {
        self.rng.u32(20..200)
    }

    fn target(&mut self, pinned: bool) -> Option<Span> {
        self.span(self.writable.clone(), pinned)
    }

    fn source(&mut self, pinned: bool) -> Option<Span> {
        self.span(self.readable.clone(), pinned)
    }

    /// All of one of these arrays, or a part, which may be empty.
    fn span(&mut self, mut among: Vec<usize>, only_pinned: bool) -> Option<Span> {
        among.retain(|&array| self.arrays[array].is_some_and(|(_, pinned)| pinned || !only_pinned));
        let array = self.rng.choice(among)?;
        let (len, _) = self.arrays[array]?;
        let (a, b) = if self.rng.bool() {
            (0, len)
        } else {
            (self.rng.usize(..=len), self.rng.usize(..=len))
        };
        Some(Span { array, start: a.min(b), len: a.abs_diff(b) })
    }

    /// Spans of one length. Those in the target's own array come after it.
    fn operands<const N: usize>(&mut self) -> Option<(Span, [Span; N])> {
        let mut to = self.target(false)?;
        let mut from = [to; N];
        for from in &mut from {
            *from = self.source(false)?;
            if from.array == to.array {
                to.len /= 2;
                *from = Span { start: to.range().end, ..to };
            }
            to.len = to.len.min(from.len);
        }
        Some((to, from.map(|from| Span { len: to.len, ..from })))
    }
}
