//! Happens-before by brute force. It shares nothing with the machine: each thread has the set of all the accesses
//! in its past, and each access is compared with all the earlier ones to its bytes.

use std::collections::{BTreeSet, HashMap};

use super::program::{Kind, Op, Program};

#[derive(Clone, Copy, PartialEq)]
pub enum Model {
    Ptx,
    /// The machine also lets a fence work through barriers, and a fence of any scope acquire.
    WithIdioms,
}

/// A bit for each access.
#[derive(Clone, Copy)]
struct Set([u64; 48]);

const EMPTY: Set = Set([0; 48]);

impl Set {
    fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(ours, theirs)| *ours |= theirs);
    }

    fn insert(&mut self, access: usize) {
        self.0[access / 64] |= 1 << (access % 64);
    }
}

#[derive(Clone)]
struct Thread {
    past: Set,
    /// The past at its last fence of either scope, and at its last one for the device.
    fenced: [Set; 2],
    /// What the flags that it has seen were set after: by threads of its block, and by others.
    seen: [Set; 2],
    /// Its asynchronous copies, of which the last group is open.
    groups: Vec<Vec<usize>>,
}

/// The pairs of operations that race.
pub fn races(program: &Program, model: Model) -> BTreeSet<[usize; 2]> {
    let (size, is_lenient) = (program.threads, model == Model::WithIdioms);
    let mut threads =
        vec![
            Thread { past: EMPTY, fenced: [EMPTY; 2], seen: [EMPTY; 2], groups: vec![Vec::new()] };
            program.blocks * size
        ];
    let (mut accesses, mut flags, mut found) = (0, HashMap::new(), BTreeSet::new());
    // For each byte of global memory and of each block's shared memory: the access, operation, block and kind.
    let mut bytes = vec![Vec::<(usize, usize, usize, Kind)>::new(); 512 * (program.blocks + 1)];
    let meet =
        |threads: &mut [Thread], arrives: &dyn Fn(usize) -> bool, waits: &dyn Fn(usize) -> bool| {
            let mut all = [EMPTY; 5];
            for (_, one) in threads.iter().enumerate().filter(|one| arrives(one.0)) {
                let sets = [&one.past, &one.fenced[0], &one.fenced[1], &one.seen[0], &one.seen[1]];
                all.iter_mut().zip(sets).for_each(|(all, set)| all.add(set));
            }
            for (_, one) in threads.iter_mut().enumerate().filter(|one| waits(one.0)) {
                one.past = all[0];
                if is_lenient {
                    (one.fenced, one.seen) = ([all[1], all[2]], [all[3], all[4]]);
                }
            }
        };
    for (at, &op) in program.ops.iter().enumerate() {
        match op {
            Op::Nothing => {}
            Op::Access(access) => {
                for number in access.threads() {
                    let (thread, block) = (&mut threads[number], number / size);
                    for byte in access.range(number) {
                        let earlier =
                            &mut bytes[byte + if access.is_shared { 512 * (block + 1) } else { 0 }];
                        for &(old, old_at, old_block, old_kind) in &*earlier {
                            let is_harmless = match (old_kind, access.kind) {
                                (Kind::Atomic(one), Kind::Atomic(other)) => {
                                    (one && other) || old_block == block
                                }
                                kinds => kinds == (Kind::Read, Kind::Read),
                            };
                            if !is_harmless && thread.past.0[old / 64] >> (old % 64) & 1 == 0 {
                                found.insert([old_at, at]);
                            }
                        }
                        earlier.push((accesses, at, block, access.kind));
                    }
                    match access.kind {
                        Kind::AsyncCopy => thread.groups.last_mut().unwrap().push(accesses),
                        _ => thread.past.insert(accesses),
                    }
                    accesses += 1;
                }
            }
            Op::Barrier { arriving, waiting } => {
                let among = |warps: u32| move |thread: usize| warps >> (thread / 32) & 1 == 1;
                threads
                    .chunks_mut(size)
                    .for_each(|block| meet(block, &among(arriving), &among(waiting)));
            }
            Op::Meeting { lanes } => {
                let is_member = |lane: usize| lanes >> lane & 1 == 1;
                let warps = threads.chunks_mut(size).flat_map(|block| block.chunks_mut(32));
                warps.for_each(|warp| meet(warp, &is_member, &is_member));
            }
            Op::Fence { thread, is_wide } => {
                let Thread { past, fenced, seen, .. } = &mut threads[thread];
                seen[..1 + usize::from(is_wide || is_lenient)]
                    .iter()
                    .for_each(|seen| past.add(seen));
                fenced[..1 + usize::from(is_wide)].fill(*past);
            }
            Op::Flag { thread, flag, sets: true, orders } => {
                let Thread { past, fenced, .. } = threads[thread];
                flags.insert(flag, (thread / size, if orders { [past; 2] } else { fenced }));
            }
            Op::Flag { thread, flag, orders, .. } => {
                let (block, released) = flags[&flag];
                let (Thread { past, seen, .. }, is_other) =
                    (&mut threads[thread], usize::from(block != thread / size));
                if orders { past } else { &mut seen[is_other] }.add(&released[is_other]);
            }
            Op::Commit => threads.iter_mut().for_each(|thread| thread.groups.push(Vec::new())),
            Op::Wait(latest) => {
                for Thread { past, groups, .. } in &mut threads {
                    let done = &groups[..groups.len().saturating_sub(1 + latest)];
                    done.iter().flatten().for_each(|&copy| past.insert(copy));
                }
            }
        }
    }
    found
}
