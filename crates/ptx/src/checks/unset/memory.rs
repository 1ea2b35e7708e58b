//! Follows unset values between registers and memory.

use std::ops::Range;
use std::sync::Arc;

use super::{CLEAN, Source, Taint, Unset};
use crate::checks::Touch;
use crate::checks::findings::Findings;
use crate::ir::{Op, Update};
use crate::machine::{Area, Region};
use crate::marks::{Chunk, Mark, Marks, PAGE, Page};
use crate::registers::{LANES, lanes_of};
use crate::types::ones;

/// The marks of all that a block can address. Those of global memory go by the host's addresses, and the others
/// by the place within their area.
pub struct Memory<'a> {
    global: &'a Marks,
    /// The chunks that were used last, each at a place that its number gives.
    chunks: [Option<(usize, Arc<Chunk>)>; 16],
    pub shared: Vec<u8>,
    /// For each warp.
    pub stacks: Vec<Vec<u8>>,
}

impl<'a> Memory<'a> {
    pub fn new(global: &'a Marks, shared_bytes: usize, warps: usize) -> Self {
        Self {
            global,
            chunks: Default::default(),
            shared: vec![0; shared_bytes],
            stacks: vec![Vec::new(); warps],
        }
    }

    #[inline(always)]
    fn chunk(&mut self, address: usize) -> &Chunk {
        let number = Chunk::number(address);
        let known = &mut self.chunks[number % 16];
        known.take_if(|known| known.0 != number);
        &known.get_or_insert_with(|| (number, self.global.chunk_to_mark(address))).1
    }

    #[inline(always)]
    fn own(&mut self, area: Area, warp: usize) -> &mut [u8] {
        if area == Area::Shared { &mut self.shared } else { &mut self.stacks[warp] }
    }

    /// May be false for bytes that share a word with unset ones. The bytes are in one page.
    #[inline(always)]
    fn is_set(&mut self, area: Area, warp: usize, bytes: Range<usize>) -> bool {
        match area {
            Area::Parameters => true,
            Area::Global => match self.chunk(bytes.start).page(bytes.start).marks() {
                Ok(mark) => mark == Mark::SET,
                Err(words) => Page::is_set(words, bytes),
            },
            _ => match self.own(area, warp)[bytes] {
                [a, b, c, d] => [a, b, c, d] == [0; 4],
                ref marks => marks.iter().fold(0, |all, mark| all | mark) == 0,
            },
        }
    }

    fn get(&mut self, area: Area, warp: usize, at: usize) -> Mark {
        match area {
            Area::Parameters => Mark::SET,
            Area::Global => {
                self.chunk(at).page(at).marks().unwrap_or_else(|words| Page::byte(words, at))
            }
            _ => Mark(self.own(area, warp)[at]),
        }
    }

    #[inline(always)]
    fn mark(&mut self, area: Area, warp: usize, bytes: Range<usize>, mark: Mark) {
        match area {
            Area::Global => self.chunk(bytes.start).mark(bytes, mark),
            _ => self.own(area, warp)[bytes].fill(mark.0),
        }
    }
}

impl<'a> Unset<'a> {
    #[inline(never)]
    pub fn access(&mut self, findings: &Findings, touch: &Touch<'_, 'a>) {
        let &Touch { warp, lanes, bytes, ref region, site, .. } = touch;
        let (area, mut unset) = (region.area, 0);
        // Most often all the bytes between the lanes' are set.
        let span = touch.span();
        let span = span.start - region.base..span.end - region.base;
        let is_short = span.len() <= 1024 && span.start / PAGE == (span.end - 1) / PAGE;
        if is_short && touch.is_run && !site.reads {
            self.memory.mark(area, warp, span, Mark::SET);
        } else if !(is_short && self.memory.is_set(area, warp, span)) {
            for lane in lanes_of(lanes) {
                let own = touch.host(lane) - region.base..touch.host(lane) - region.base + bytes;
                match site.reads {
                    true => unset |= u32::from(!self.memory.is_set(area, warp, own)) << lane,
                    false => self.memory.mark(area, warp, own, Mark::SET),
                }
            }
        }
        if unset != 0 || self.is_tainted(warp) {
            self.follow_access(findings, touch, unset);
        }
    }

    /// The lanes of `unset` may read unset bytes. A store's bytes have been marked as set.
    #[inline(never)]
    fn follow_access(&mut self, findings: &Findings, touch: &Touch<'_, 'a>, unset: u32) {
        let (warp, size, inputs) = (touch.warp, touch.site.access.bytes, touch.step.inputs());
        match touch.step.op {
            Op::Store(_) => {
                for (element, &input) in touch.data.iter().enumerate() {
                    for lane in lanes_of(self.lanes(warp, input) & touch.lanes) {
                        self.store(
                            findings,
                            touch,
                            lane,
                            element * size,
                            self.get(warp, input, lane),
                        );
                    }
                }
            }
            Op::Atomic(_, update) => {
                let tainted = touch.lanes
                    & (unset | self.lanes(warp, inputs[1]) | self.lanes(warp, inputs[2]));
                for lane in lanes_of(tainted) {
                    let [old, x, y] = [
                        self.load(touch, lane, 0),
                        self.get(warp, inputs[1], lane),
                        self.get(warp, inputs[2], lane),
                    ];
                    let any = [old, x, y]
                        .into_iter()
                        .find(|taint| taint.bits & ones(8 * size as u64) != 0);
                    // Setting or clearing bits gives those their values, and marks are for whole bytes.
                    let new = match (update, any) {
                        (Update::Exchange | Update::And | Update::Or, _) | (_, None) => x,
                        (_, Some(taint)) => Taint { bits: !0, is_computed: true, ..taint },
                    };
                    let at = touch.host(lane) - touch.region.base;
                    self.memory.mark(touch.region.area, warp, at..at + size, Mark::SET);
                    self.store(findings, touch, lane, 0, new);
                    self.set(warp, touch.data[0], lane, old);
                }
                self.clean(warp, touch.data[0], touch.lanes & !tainted);
            }
            _ => {
                for (element, &output) in touch.data.iter().enumerate() {
                    self.clean(warp, output, touch.lanes);
                    for lane in lanes_of(unset) {
                        let taint = self.load(touch, lane, element * size);
                        self.set(warp, output, lane, taint);
                    }
                }
            }
        }
    }

    /// The taint of the element that starts so many bytes into a lane's access.
    fn load(&mut self, touch: &Touch<'_, 'a>, lane: usize, skipped: usize) -> Taint<'a> {
        let (region, host, mut taint) = (&touch.region, touch.host(lane) + skipped, CLEAN);
        for byte in (0..touch.site.access.bytes).rev() {
            let mark = self.memory.get(region.area, touch.warp, host + byte - region.base);
            if mark.is_computed() {
                (taint.is_computed, taint.source) = (true, Source::Marked(mark));
            } else if mark == Mark::UNSET && !taint.is_computed {
                let offset = match (region.area, host + byte - region.host) {
                    (Area::Local, place) => place / (32 * LANES) * 32 + place % 32,
                    (_, offset) => offset,
                };
                let thread = (touch.warp * LANES + lane) as u16;
                taint.source =
                    Source::Read { pc: touch.pc as u32, thread, name: region.name, offset };
            }
            taint.bits |= if mark == Mark::SET { 0 } else { 255 << (8 * byte) };
        }
        taint
    }

    /// A byte that has some copied bits and some set ones, as a bit field has, counts as set.
    fn store(
        &mut self,
        findings: &Findings,
        touch: &Touch,
        lane: usize,
        skipped: usize,
        taint: Taint,
    ) {
        let start = touch.host(lane) + skipped - touch.region.base;
        for (at, bits) in (start..).zip(taint.bits.to_le_bytes()).take(touch.site.access.bytes) {
            if bits == 255 || (bits != 0 && taint.is_computed) {
                let mark = self.mark_of(findings, taint);
                self.memory.mark(touch.region.area, touch.warp, at..at + 1, mark);
            }
        }
    }

    pub fn print(
        &mut self,
        findings: &mut Findings,
        warp: usize,
        lane: usize,
        pc: usize,
        region: &Region,
        host: usize,
    ) {
        let mark = self.memory.get(region.area, warp, host - region.base);
        if mark.is_computed() {
            self.report(findings, warp, lane, pc, "the text of a printf", Source::Marked(mark));
        }
    }
}
