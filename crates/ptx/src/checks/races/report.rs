//! Describes a race.

use super::order::Order;
use super::record::Record;
use crate::checks::Touch;
use crate::checks::findings::{Finding, Findings};
use crate::error::FaultKind;
use crate::machine::Mistake;

/// One lane of a touch, and the earlier access that it races with.
#[derive(Clone, Copy)]
pub struct Race {
    pub lane: usize,
    pub new: Record,
    pub old: Record,
    /// Whether the earlier one is an asynchronous copy that has not been waited for.
    pub is_in_flight: bool,
}

fn noun(record: Record) -> &'static str {
    match (record.is_strong(), record.writes()) {
        (false, false) => "a read",
        (false, true) => "a write",
        (true, false) => "an atomic or volatile read",
        (true, true) => "an atomic or volatile write",
    }
}

impl Race {
    #[cold]
    pub fn report(self, findings: &mut Findings, order: &Order, touch: &Touch) {
        let Self { lane, new, old, is_in_flight } = self;
        findings.add(
            touch.warp,
            touch.pc,
            old.line().map_or(u64::MAX, |line| line as u64),
            |findings| {
                let (kernel, region) = (findings.run.kernel, &touch.region);
                let (offset, bytes) = (touch.host(lane) - region.host, touch.bytes);
                let plural = if bytes == 1 { "" } else { "s" };
                let message = format!(
                    "{} of {bytes} byte{plural} at offset {offset} of {}",
                    noun(new),
                    region.name
                );
                let other = old.line().map(|line| kernel.module.describe(kernel.lines[line]));
                let sequel = format!(
                    ", races with {} by {}, at {}. {}",
                    if is_in_flight { "an asynchronous copy" } else { noun(old) },
                    findings.thread(order.block_of(old), old.thread()),
                    other.as_deref().unwrap_or("another line"),
                    self.advice(order.distance(old, new), kernel.synchronises_in_parts),
                );
                let mistake =
                    Mistake::new(FaultKind::Race, lane, message).at(region.name, offset as i64);
                Finding { mistake, other, sequel }
            },
        );
    }

    fn advice(self, distance: u8, may_have_fences: bool) -> &'static str {
        match distance {
            _ if self.is_in_flight => {
                "A wait for the copy, such as cp.async.wait_group, is probably missing"
            }
            _ if self.old.is_strong() && self.new.is_strong() => {
                "The scope of an atomic probably needs to be the device"
            }
            2 if may_have_fences => {
                "The blocks probably need an atomic here, or a __threadfence() before a flag is set and after it is seen"
            }
            2 => {
                "Nothing orders blocks, so they probably need an atomic here, or places of their own"
            }
            _ if self.old.line() == self.new.line() => {
                "The threads probably need an atomic here, places of their own, or a barrier between the two"
            }
            1 => "A __syncthreads() between them is probably missing",
            _ => "A __syncwarp() or __syncthreads() between them is probably missing",
        }
    }
}
