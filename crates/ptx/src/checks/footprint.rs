//! Collects the bytes of global memory that each line of a kernel reads and writes.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::Touch;
use crate::kernel::Kernel;
use crate::launch::Touched;
use crate::registers::{LANES, lanes_of};
use crate::types::ones;

const PAGE: usize = 4096;

/// A line of the kernel, whether its access writes, and whether that is strong.
type User = (u32, bool, bool);

/// For each user and page, a bit for each byte.
#[derive(Default)]
pub struct Footprint(FxHashMap<(User, usize), Box<[u64; PAGE / 64]>>);

impl Footprint {
    pub fn add(&mut self, touch: &Touch) {
        let user = (touch.site.line, touch.site.writes, touch.site.access.is_strong());
        let mut run = 0..0;
        if touch.is_run {
            run = touch.host(0)..touch.host(0) + LANES * touch.bytes;
        }
        for host in
            lanes_of(if touch.is_run { 0 } else { touch.lanes }).map(|lane| touch.host(lane))
        {
            if !(run.start..=run.end).contains(&host) {
                self.insert(user, std::mem::replace(&mut run, host..host));
            }
            run.end = run.end.max(host + touch.bytes);
        }
        self.insert(user, run);
    }

    fn insert(&mut self, user: User, Range { mut start, end }: Range<usize>) {
        while start < end {
            let page = start / PAGE;
            let bits = self.0.entry((user, page)).or_insert_with(|| Box::new([0; PAGE / 64]));
            while start < end.min((page + 1) * PAGE) {
                let count = (end - start).min(64 - start % 64);
                bits[start % PAGE / 64] |= ones(count as u64) << (start % 64);
                start += count;
            }
        }
    }

    pub fn merge(&mut self, other: Self) {
        for (key, new) in other.0 {
            let add = |old: &mut Box<[u64; _]>| {
                old.iter_mut().zip(*new).for_each(|(old, new)| *old |= new)
            };
            self.0.entry(key).and_modify(add).or_insert(new);
        }
    }

    pub fn into_ranges(self, kernel: &Kernel) -> Vec<Touched> {
        let mut pages: Vec<_> = self.0.into_iter().collect();
        pages.sort_unstable_by_key(|page| page.0);
        let of_user = pages.chunk_by(|one, other| one.0.0 == other.0.0).map(|pages| {
            let mut ranges = Vec::<Range<usize>>::new();
            for ((_, page), words) in pages {
                for (base, &(mut word)) in (page * PAGE..).step_by(64).zip(words.iter()) {
                    while word != 0 {
                        let first = word.trailing_zeros();
                        let last = first + (word >> first).trailing_ones();
                        word &= !ones(last.into());
                        let (start, end) = (base + first as usize, base + last as usize);
                        match ranges.last_mut() {
                            Some(before) if before.end == start => before.end = end,
                            _ => ranges.push(start..end),
                        }
                    }
                }
            }
            let (line, is_written, is_atomic) = pages[0].0.0;
            let place = kernel.module.describe(kernel.lines[line as usize]).into();
            Touched { place, is_written, is_atomic, ranges }
        });
        of_user.collect()
    }
}
