//! Compares a new access with the records of a word, and decides which of them are worth keeping.
//!
//! A record goes once a later access covers it, since whatever would race with the one would with the other.
//! Of like accesses that are not ordered among themselves, two are enough if they are as far apart as any, so
//! long as only whole warps and whole blocks synchronise: no later access can be ordered after both of them
//! without being after all. Other kernels keep more.

use super::order::Order;
use super::record::Record;
use super::shadow::Records;

/// How many like records a word keeps, in each of those two kinds of kernel.
pub const KEPT: [usize; 2] = [2, 32];

/// Whether a write changes the bytes that it has in common with an older access, in any lane and in all.
#[derive(Clone, Copy)]
pub struct Change {
    pub in_any: bool,
    pub in_all: bool,
}

pub struct Judge<'a> {
    pub order: &'a Order,
    pub kept: usize,
    /// Whether the new access is a strong read whose value is used. It then follows the write that it reads.
    pub observes: bool,
}

impl Judge<'_> {
    /// Adds `new` to the records, and gives one that it races with. `change` takes some bytes of the word.
    #[inline(always)]
    pub fn visit(
        &self,
        mut records: Records,
        new: Record,
        mut change: impl FnMut(u8) -> Change,
    ) -> Option<Record> {
        let all = records.all();
        let (mut count, mut alike, mut race, mut overwritten) = (0, 0, None, None::<Record>);
        for place in 0..all.len() {
            let mut old = all[place];
            let common = old.bytes() & new.bytes();
            if common != 0 && self.order.precedes(old, new) {
                if new.covers(old) && (!old.is_overwritten() || new.writes()) {
                    // Writes of one value do not race. But such a write must still follow whatever came before
                    // that value, so the latest of those accesses stays.
                    let is_replaced =
                        !old.writes() || old.is_overwritten() || change(common).in_all;
                    if new.writes() && !new.is_strong() && is_replaced {
                        let later = overwritten.filter(|other| other.stamp() > old.stamp());
                        overwritten = later.or(Some(old.with_bytes(common).overwritten()));
                    }
                    old = old.with_bytes(old.bytes() & !common);
                }
            } else if common != 0 && (old.writes() || new.writes()) {
                if old.is_atomic_with(new, self.order.distance(old, new) < 2) {
                    let is_seen = self.observes && old.writes() && !old.is_overwritten();
                    old = if is_seen { old.with_bytes(old.bytes() & !common) } else { old };
                } else if old.is_overwritten() {
                    race = race.or((new.writes() && !change(common).in_any).then_some(old));
                } else if !(old.writes() && new.writes()) || change(common).in_any {
                    race = Some(old);
                }
            }
            // A record that has lost all its bytes is not stored, since the cell would take it for a list's number.
            if old.bytes() != 0 {
                all[count] = old;
                count += 1;
            }
            alike += usize::from(old.is_like(new));
        }
        if alike >= self.kept {
            let dropped = self.least_telling(&all[..count], new);
            all.copy_within(dropped + 1..count, dropped);
            count -= 1;
        }
        if let Some(overwritten) = overwritten {
            records.put(count, overwritten);
            count += 1;
        }
        records.put(count, new);
        race
    }

    /// The place of the record, among those like `new`, that is closest to the next of them.
    #[inline(always)]
    fn least_telling(&self, records: &[Record], new: Record) -> usize {
        let (mut next, mut best) = (new, (u8::MAX, 0));
        for (place, &record) in records.iter().enumerate().rev().filter(|one| one.1.is_like(new)) {
            best = best.min((self.order.distance(record, next), place));
            next = record;
        }
        best.1
    }
}
