//! Finds races in shared and global memory.
//!
//! Two accesses race if they touch the same byte, one of them writes, neither happens before the other, and they
//! are not both strong and in each other's scope. That is PTX's memory model. Each word keeps [records](record)
//! of its accesses, and each block knows which records are in its [past](order), so the verdict does not depend
//! on which of the two ran first.
//!
//! Some idioms that work on every GPU rest on more than the model promises, and are accepted:
//!
//! - Writes of the same value do not race with each other.
//! - An atomic whose result is used acquires, as in a lock or the ticket of a grid's last block.
//! - A thread's flag releases what has been fenced by any thread that it has waited for.
//! - Shuffles, votes and the tensor cores' instructions order their lanes, as `__syncwarp` does.
//! - A thread that has ended counts as having reached each later barrier.
//! - The loads that [`tests_before_atomics`](crate::analysis::idioms::tests_before_atomics) finds are strong.

mod clock;
mod copies;
mod judge;
mod order;
mod record;
mod report;
mod shadow;

use super::findings::Findings;
use super::{Event, Touch, Transfer};
use crate::ir::Scope;
use crate::machine::{Area, Run};
use crate::registers::{LANES, first_lane, lanes_of, mask_of};
use crate::types::ones;
use copies::InFlight;
use judge::{Change, Judge, KEPT};
use order::Order;
use record::Record;
use report::Race;
pub use shadow::GlobalShadow;
use shadow::{LINE, PAGE, Shadow};

pub struct Races<'a> {
    global: &'a GlobalShadow,
    shared: Shadow,
    in_flight: InFlight,
    order: Order,
    kept: usize,
}

/// The lanes of a touch that lie in one [`Shadow`], while they are checked and made.
struct Pass<'p, 'a> {
    touch: &'p Touch<'p, 'p>,
    transfer: &'p mut dyn Transfer,
    findings: &'p mut Findings<'a>,
    order: &'p mut Order,
    shadow: &'p mut Shadow,
    /// The host's address of the shadow's first byte.
    start: usize,
    /// The record of lane 0, with no bytes.
    record: Record,
    kept: usize,
    /// The lanes that have been checked, but whose accesses have not been made.
    due: u32,
}

impl<'a> Races<'a> {
    pub fn new(run: &Run, global: &'a GlobalShadow, shared_bytes: usize) -> Self {
        Self {
            global,
            shared: Shadow::new(shared_bytes),
            in_flight: InFlight::default(),
            order: Order::new(run.warps(), global.time_bits),
            kept: KEPT[usize::from(run.kernel.synchronises_in_parts)],
        }
    }

    pub fn start(&mut self, block: u64) {
        self.order.start(block);
        self.shared.clear();
        self.shared.released.clear();
        self.in_flight.clear();
    }

    pub fn tell(&mut self, event: &Event) {
        match *event {
            Event::Met { warp, lanes, is_whole } => self.order.meet(warp, lanes, is_whole),
            Event::Arrived { warp, barrier } => self.order.arrive(warp, barrier),
            Event::Opened { barrier, warps, is_whole } => {
                self.order.open(barrier, warps, is_whole);
                if is_whole {
                    self.shared.clear();
                }
            }
            Event::Fenced { warp, lanes, scope } => self.order.fence(warp, lanes, scope),
            // A copy that has been waited for counts as a write at that moment.
            Event::Copies { warp, lanes, copies } => {
                for lane in lanes_of(lanes) {
                    self.in_flight.follow(warp * LANES + lane, copies, |record, bytes| {
                        let Some(stamp) = self.order.stamp() else { return };
                        let judge = Judge { order: &self.order, kept: self.kept, observes: false };
                        let unchanged = |_| Change { in_any: false, in_all: false };
                        for at in bytes.step_by(4) {
                            judge.visit(self.shared.word(at), record.at(stamp), unchanged);
                        }
                    });
                }
            }
            // Whoever had these bytes before has freed them.
            Event::Allocated(ref bytes) => {
                for page in (bytes.start / PAGE * PAGE..bytes.end).step_by(PAGE) {
                    let within = bytes.start.saturating_sub(page)..PAGE.min(bytes.end - page);
                    self.global.lock(page).forget(within);
                }
            }
            _ => {}
        }
    }

    /// A page of global memory stays locked until its lanes' accesses have been made, so its records and its
    /// values change in the same order.
    pub fn access(&mut self, findings: &mut Findings, touch: &Touch, transfer: &mut dyn Transfer) {
        let Some(stamp) = self.order.stamp() else { return transfer.run(touch.lanes) };
        let record = Record::new(touch.site, touch.warp * LANES, stamp);
        if touch.region.area == Area::Shared
            && (!self.in_flight.is_empty() || touch.site.access.is_async)
        {
            self.check_copies(findings, touch, transfer, record);
        }
        let (order, kept) = (&mut self.order, self.kept);
        let mut check = |shadow: &mut Shadow, start, lanes| {
            Pass { touch, transfer, findings, order, shadow, start, record, kept, due: 0 }
                .check(lanes)
        };
        if touch.region.area == Area::Shared {
            return check(&mut self.shared, touch.region.base, touch.lanes);
        }
        let mut left = touch.lanes;
        while left != 0 {
            let page = touch.host(first_lane(left)) / PAGE;
            let lanes = match touch.is_run && touch.host(LANES - 1) / PAGE == page {
                true => left,
                false => left & mask_of(|lane| touch.host(lane) / PAGE == page),
            };
            check(&mut self.global.lock(page * PAGE), page * PAGE, lanes);
            left &= !lanes;
        }
    }

    fn check_copies(
        &mut self,
        findings: &mut Findings,
        touch: &Touch,
        transfer: &dyn Transfer,
        first: Record,
    ) {
        let bytes = |lane: usize| {
            let start = touch.host(lane) - touch.region.base;
            start..start + touch.bytes
        };
        for lane in lanes_of(touch.lanes) {
            if let Some(old) = self.in_flight.find(bytes(lane))
                && transfer.changes(lane) != 0
            {
                let race = Race { lane, new: first.of_thread(lane), old, is_in_flight: true };
                race.report(findings, &self.order, touch);
            }
        }
        for lane in lanes_of(if touch.site.access.is_async { touch.lanes } else { 0 }) {
            self.in_flight.start(first.of_thread(lane).with_bytes(15), bytes(lane));
        }
    }
}

impl Pass<'_, '_> {
    fn check(mut self, mut left: u32) {
        let touch @ &Touch { site, bytes, is_run, .. } = self.touch;
        let is_weak = !site.access.is_strong();
        // How many lanes fill a line, if their records can serve it as a whole.
        let fill = LINE / bytes.max(4);
        let may_run = is_weak && bytes >= 4 && !self.order.has_clock(self.touch.warp);
        while left != 0 {
            let lane = first_lane(left);
            let (host, run) = (touch.host(lane), (ones(fill as u64) << lane) as u32);
            let is_line = may_run
                && (host - self.start).is_multiple_of(LINE)
                && lane + fill <= LANES
                && left & run == run
                && (is_run || (1..fill).all(|next| touch.host(lane + next) == host + next * bytes));
            if is_line && self.check_line(lane, run) {
                left &= !run;
                continue;
            }
            left &= !(1 << lane);
            self.check_words(lane);
            if !is_weak {
                self.synchronise(lane);
            } else if !site.writes
                && self.kept == KEPT[0]
                && lane > 0
                && touch.host(lane - 1) == host
                && self.touch.lanes >> (lane - 1) & 1 == 1
            {
                // Two lanes have read these bytes, and the records would keep no more.
                let same = (lane + 1..LANES).take_while(|&next| touch.host(next) == host).count();
                let skipped = left & (ones(same as u64) << lane << 1) as u32;
                (left, self.due) = (left & !skipped, self.due | skipped);
            }
        }
        self.transfer.run(self.due);
    }

    /// Returns false if the line's words have records of their own.
    #[inline(always)]
    fn check_line(&mut self, lane: usize, lanes: u32) -> bool {
        let (touch, new) = (self.touch, self.record.of_thread(lane).with_bytes(15));
        let Some(records) = self.shadow.run(touch.host(lane) - self.start, (touch.bytes / 4) as u8)
        else {
            return false;
        };
        let mut changed = None;
        let change = |_| {
            let changed = *changed.get_or_insert_with(|| {
                self.transfer.run(std::mem::take(&mut self.due));
                lanes_of(lanes)
                    .fold(0, |all, lane| all | u32::from(self.transfer.changes(lane) != 0) << lane)
            });
            Change { in_any: changed != 0, in_all: changed == lanes }
        };
        let judge = Judge { order: self.order, kept: self.kept, observes: false };
        if let Some(old) = judge.visit(records, new, change) {
            let further = changed
                .filter(|&changed| changed != 0)
                .map_or(0, |changed| first_lane(changed) - lane);
            let race = Race {
                lane: lane + further,
                new: new.of_thread(further),
                old: old.of_thread(further),
                is_in_flight: false,
            };
            race.report(self.findings, self.order, touch);
        }
        self.due |= lanes;
        true
    }

    #[inline(always)]
    fn check_words(&mut self, lane: usize) {
        let (touch, at) = (self.touch, self.touch.host(lane) - self.start);
        let bytes = (ones(touch.bytes.min(4) as u64) << (at % 4)) as u8;
        let new = self.record.of_thread(lane).with_bytes(bytes);
        let judge = Judge { order: self.order, kept: self.kept, observes: touch.site.observes };
        for word in (0..touch.bytes).step_by(4) {
            let change = |common: u8| {
                self.transfer.run(std::mem::take(&mut self.due));
                let is_changed =
                    (self.transfer.changes(lane) >> word << (at % 4)) as u8 & common != 0;
                Change { in_any: is_changed, in_all: is_changed }
            };
            if let Some(old) = judge.visit(self.shadow.word(at + word), new, change) {
                Race { lane, new, old, is_in_flight: false }.report(
                    self.findings,
                    self.order,
                    touch,
                );
            }
        }
        self.due |= 1 << lane;
    }

    /// Passes clocks between a lane and the word of its strong access.
    fn synchronise(&mut self, lane: usize) {
        let (site, thread) = (self.touch.site, self.touch.warp * LANES + lane);
        let (word, access) = ((self.touch.host(lane) - self.start) / 4, &site.access);
        let (released, keys) =
            (&mut self.shadow.released, [(word, Some(self.order.block)), (word, None)]);
        let acquires = access.ordering.acquires() || (site.writes && site.observes);
        if site.reads && (site.observes || acquires) && !released.is_empty() {
            let scopes = if access.scope == Scope::Device { 2 } else { 1 };
            for clock in keys[..scopes].iter().filter_map(|key| released.get(key)) {
                self.order.observe(thread, clock, acquires);
            }
        }
        if site.writes {
            let new = self.order.released_by(thread, access.scope, access.ordering.releases());
            for (key, clock) in keys.into_iter().zip([new.block, new.device]) {
                // An atomic passes on what the word had, and a store starts anew.
                if !site.reads && !released.is_empty() {
                    released.remove(&key);
                }
                if !clock.is_empty() {
                    released.entry(key).or_default().join(&clock);
                }
            }
            // The lanes that follow come after this one's release.
            if let (true, Some(stamp)) = (access.ordering.releases(), self.order.stamp()) {
                self.record = self.record.at(stamp);
            }
        }
    }
}
