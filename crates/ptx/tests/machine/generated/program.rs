//! Straight-line kernels in which chosen threads do each operation. Threads are numbered through the grid.

use std::ops::Range;

use fastrand::Rng;

#[derive(Clone)]
pub struct Program {
    pub blocks: usize,
    pub threads: usize,
    pub ops: Vec<Op>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Read,
    Write,
    /// With the scope of the device, or else of the block.
    Atomic(bool),
    AsyncCopy,
}

#[derive(Clone, Copy)]
pub struct Access {
    pub kind: Kind,
    pub is_shared: bool,
    pub first: usize,
    pub count: usize,
    pub start: usize,
    pub bytes: usize,
    /// The elements from one thread's to the next one's.
    pub stride: usize,
}

#[derive(Clone, Copy)]
pub enum Op {
    Nothing,
    Access(Access),
    /// In each block, with a bit for each warp that arrives and for each that also waits.
    Barrier {
        arriving: u32,
        waiting: u32,
    },
    /// `__syncwarp`, in each warp.
    Meeting {
        lanes: u32,
    },
    Fence {
        thread: usize,
        is_wide: bool,
    },
    /// Sets a flag or waits for it, perhaps with a release or an acquire.
    Flag {
        thread: usize,
        flag: usize,
        sets: bool,
        orders: bool,
    },
    Commit,
    /// For all groups of copies but so many.
    Wait(usize),
}

impl Access {
    pub fn threads(&self) -> Range<usize> {
        self.first..self.first + self.count
    }

    pub fn range(&self, thread: usize) -> Range<usize> {
        let start = (self.start + (thread - self.first) * self.stride * self.bytes) % 512;
        start..start + self.bytes
    }
}

impl Op {
    /// The operation with less order, or none.
    pub fn weakened(self, partly: bool) -> Option<Self> {
        Some(match self {
            Self::Access(access @ Access { kind: Kind::Atomic(true), .. }) => {
                Self::Access(Access { kind: Kind::Atomic(false), ..access })
            }
            Self::Flag { thread, flag, sets, orders: true } => {
                Self::Flag { thread, flag, sets, orders: false }
            }
            Self::Access(_) | Self::Flag { .. } => return None,
            Self::Fence { thread, is_wide: true } if partly => {
                Self::Fence { thread, is_wide: false }
            }
            Self::Meeting { lanes } if partly => Self::Meeting { lanes: lanes & (lanes - 1) },
            Self::Wait(latest) if partly => Self::Wait(latest + 1),
            _ => Self::Nothing,
        })
    }
}

impl Program {
    pub fn warps(&self) -> u32 {
        !(!0 << self.threads.div_ceil(32))
    }

    /// The bits of `kinds` choose among the kinds of access and of order, so that many kernels have only a few.
    pub fn random_access(&self, dice: &mut Rng, kinds: u8) -> Op {
        let is_shared = dice.bool();
        let kind = match dice.u8(..8) {
            0 | 2.. if kinds & 0xe1 == 1 => Kind::Atomic(true),
            0 if kinds & 1 != 0 => Kind::Atomic(true),
            1 if kinds & 2 != 0 && is_shared => Kind::AsyncCopy,
            choice => [Kind::Read, Kind::Write][usize::from(choice % 2)],
        };
        let bytes = if matches!(kind, Kind::Read | Kind::Write) {
            [1, 2, 4, 4, 4, 8, 16][dice.usize(..7)]
        } else {
            4
        };
        let (all, is_tidy) = (self.blocks * self.threads, dice.bool());
        let first = dice.usize(..all) & if is_tidy { !15 } else { !0 };
        let count = [1, 1, 2, 16, 32, 70][dice.usize(..6)].min(all - first);
        let start = dice.usize(..256) & if is_tidy { !63 } else { !(bytes - 1) };
        Op::Access(Access {
            kind,
            is_shared,
            first,
            count,
            start,
            bytes,
            stride: [0, 1, 1, 1, 2][dice.usize(..5)],
        })
    }

    /// Operations that may order `new` after the operation at `earlier`.
    pub fn random_ordering(&self, dice: &mut Rng, kinds: u8, earlier: usize, new: &Op) -> Vec<Op> {
        let (Some(Op::Access(old)), Op::Access(new)) = (self.ops.get(earlier), new) else {
            return Vec::new();
        };
        let (from, to, all) = (dice.usize(old.threads()), dice.usize(new.threads()), self.warps());
        let [(from_block, source), (to_block, target)] =
            [from, to].map(|one| (one / self.threads, one % self.threads));
        let barrier = Op::Barrier { arriving: all, waiting: all };
        let mut ops =
            if old.kind == Kind::AsyncCopy { vec![Op::Commit, Op::Wait(0)] } else { Vec::new() };
        if kinds & 4 != 0 && (from_block != to_block || dice.u8(..3) == 0) {
            let (flag, is_wide) = (self.ops.len(), from_block != to_block || dice.bool());
            let [releases, acquires] = [dice.bool(), dice.bool()];
            ops.extend((old.count > 1).then_some(barrier));
            ops.extend((!releases).then_some(Op::Fence { thread: from, is_wide }));
            ops.push(Op::Flag { thread: from, flag, sets: true, orders: releases });
            ops.push(Op::Flag { thread: to, flag, sets: false, orders: acquires });
            ops.extend((!acquires).then_some(Op::Fence { thread: to, is_wide }));
            ops.extend((new.count > 1).then_some(barrier));
        } else if from_block == to_block && source / 32 == target / 32 && dice.u8(..4) > 0 {
            let some = dice.u32(..) | dice.u32(..) | 1 << (source % 32) | 1 << (target % 32);
            ops.push(Op::Meeting { lanes: if kinds & 8 != 0 && dice.bool() { some } else { !0 } });
        } else if from_block == to_block && kinds & 16 != 0 {
            let waiting = 1 << (target / 32) | dice.u32(..) & all;
            ops.push(Op::Barrier { arriving: waiting | 1 << (source / 32), waiting });
        } else if from_block == to_block {
            ops.push(barrier);
        }
        ops
    }

    /// Each operation has a line of its own, after the first. Each write stores its operation's number.
    pub fn text(&self) -> String {
        let lines = self.ops.iter().enumerate().map(|(at, op)| match *op {
            Op::Nothing => String::new(),
            Op::Access(access) => access_text(access, at),
            Op::Barrier { waiting, .. } if waiting == self.warps() => "bar.sync 0;".into(),
            // A warp that only arrives could run on to the next use of the barrier, so those are far apart.
            Op::Barrier { arriving, waiting } => {
                let earlier = self.ops[..at].iter().filter(|op| matches!(op, Op::Barrier { waiting, .. } if *waiting != self.warps()));
                let (number, count) = (1 + earlier.count() % 15, 32 * arriving.count_ones());
                let warps = |warps: u32| format!("shr.u32 %r0, %t, 5; bfe.u32 %r0, {warps}, %r0, 1; setp.ne.u32 %p0, %r0, 0;");
                format!("{} @%p0 bar.sync {number}, {count}; {} @%p0 bar.arrive {number}, {count};", warps(waiting), warps(arriving & !waiting))
            }
            Op::Meeting { lanes } => {
                format!("bfe.u32 %r0, {lanes}, %laneid, 1; setp.ne.u32 %p0, %r0, 0; @%p0 bar.warp.sync {lanes};")
            }
            Op::Fence { thread, is_wide } => format!("setp.eq.u32 %p0, %i, {thread}; @%p0 fence.acq_rel.{};", scope(is_wide)),
            Op::Flag { thread, flag, sets: true, orders } => {
                let ordering = if orders { "release" } else { "relaxed" };
                format!("setp.eq.u32 %p0, %i, {thread}; @%p0 st.{ordering}.gpu.u32 [%y+{}], 1;", 512 + 4 * flag)
            }
            Op::Flag { thread, flag, orders, .. } => {
                let (ordering, place) = (if orders { "acquire" } else { "relaxed" }, 512 + 4 * flag);
                format!("setp.eq.u32 %p0, %i, {thread}; poll{at}: @%p0 ld.{ordering}.gpu.u32 %r0, [%y+{place}]; setp.eq.and.u32 %p0, %r0, 0, %p0; @%p0 bra poll{at};")
            }
            Op::Commit => "cp.async.commit_group;".into(),
            Op::Wait(latest) => format!("cp.async.wait_group {latest};"),
        });
        lines.fold(String::new(), |text, line| text + "\n" + &line)
    }
}

fn scope(is_wide: bool) -> &'static str {
    if is_wide { "gpu" } else { "cta" }
}

fn access_text(
    Access { kind, is_shared, first, count, start, bytes, stride }: Access,
    at: usize,
) -> String {
    let (base, space) = if is_shared { ("cells", "shared") } else { ("%y", "global") };
    let (of, data) = match bytes {
        ..=4 => (format!("u{}", 8 * bytes), "%r1"),
        8 => ("v2.u32".into(), "{%r1, %r2}"),
        _ => ("v4.u32".into(), "{%r1, %r2, %r3, %r4}"),
    };
    let access = match kind {
        Kind::Read => format!("ld.{space}.{of} {data}, [%d0]"),
        Kind::Write => format!("st.{space}.{of} [%d0], {data}"),
        Kind::Atomic(is_wide) => {
            format!("red.relaxed.{}.{space}.xor.b32 [%d0], 0x80808080", scope(is_wide))
        }
        Kind::AsyncCopy => format!("cp.async.ca.shared.global [%d0], [%x+{}], 4", 4 * at),
    };
    let (value, step) = ((at + 1) * 0x0101_0101, stride * bytes);
    format!(
        "sub.u32 %r0, %i, {first}; setp.lt.u32 %p0, %r0, {count}; mad.lo.u32 %r0, %r0, {step}, {start}; and.b32 %r0, %r0, 511; \
         mov.u64 %d1, {base}; mad.wide.u32 %d0, %r0, 1, %d1; mov.u32 %r1, {value}; mov.u32 %r2, %r1; mov.u32 %r3, %r1; mov.u32 %r4, %r1; @%p0 {access};"
    )
}
