//! What the check for races reports, and the idioms that it accepts.

use anabranch_ptx::{Fault, FaultKind, RESIDENT_BLOCKS};

use crate::common::Setup;

const MEMORY: &str = ".shared .align 16 .u32 _ZZ6kernelPfE5cells[64]; .global .align 16 .u32 total[4], lock, count, states[1024];";
/// `%d7` points to the shared array, `%p0` is true in a block's first thread, and `%r7` is the block's number.
const START: &str =
    "cvta.shared.u64 %d7, _ZZ6kernelPfE5cells; setp.eq.u32 %p0, %t, 0; mov.u32 %r7, %ctaid.x;";

/// The words of `y`, if the kernel has no mistake. The verdict must be the same in any order.
#[track_caller]
fn run(blocks: u32, threads: u32, body: &str) -> Result<Vec<u32>, Box<Fault>> {
    let run = |shuffle| {
        Setup { shuffle, ..Setup::new(blocks, threads) }.run(MEMORY, &format!("{START} {body}"))
    };
    let outcome = run(None).map(|outcome| outcome.y);
    for seed in 0..4 {
        assert_eq!(
            run(Some(seed)).err().map(|fault| fault.kind),
            outcome.as_ref().err().map(|fault| fault.kind),
            "{body}"
        );
    }
    outcome
}

#[track_caller]
fn race(blocks: u32, threads: u32, body: &str, text: &str) {
    let fault = run(blocks, threads, body).unwrap_err();
    assert!(fault.kind == FaultKind::Race && fault.to_string().contains(text), "{body}: {fault}");
}

#[test]
fn a_report_names_both_accesses_the_variable_and_what_is_missing() {
    let body = "setp.eq.u32 %p1, %t, 40; @%p0 st.u32 [%d7+8], 1;\n@%p1 ld.u32 %r0, [%d7+8];";
    assert_eq!(
        run(1, 64, body).unwrap_err().to_string(),
        "a read of 4 bytes at offset 8 of the shared variable cells, in thread [40, 0, 0] of block [0, 0, 0], at PTX line 8, races \
         with a write by thread [0, 0, 0] of block [0, 0, 0], at PTX line 7. A __syncthreads() between them is probably missing"
    );
    race(1, 64, &body.replace("40", "9"), "A __syncwarp()");
    race(1, 256, "ld.u32 %r0, [%y]; add.u32 %r0, %r0, 1; st.u32 [%y], %r0;", "need an atomic");
    race(2, 1, "st.u32 [%y], %r7;", "Nothing orders blocks");
    race(2, 1, "red.cta.add.u32 [%y], 1;", "The scope of an atomic");
    let copy = "mad.wide.u32 %d0, %t, 4, _ZZ6kernelPfE5cells; cp.async.ca.shared.global [%d0], [%xi], 4; cp.async.commit_group; \
        cp.async.wait_group 1; bar.sync 0; ld.shared.u32 %r0, [%d0];";
    race(1, 64, copy, "races with an asynchronous copy");
    run(1, 64, &copy.replace("group 1", "group 0")).unwrap();
}

#[test]
fn writes_of_one_value_do_not_race_but_must_follow_what_came_before() {
    run(9, 70, "st.u32 [%y], 5; st.u8 [%y+1], 0; st.u32 [%d7], 5; st.u32 [%d7], 5;").unwrap();
    run(3, 64, "mad.wide.u32 %d0, %laneid, 4, %y; st.u32 [%d0], %laneid; st.u32 [%d0], %laneid;")
        .unwrap();
    run(1, 64, "@%p0 st.u32 [%y], 1; bar.sync 0; st.u32 [%y], 2;").unwrap();
    race(1, 64, "@%p0 st.u32 [%y], 1; st.u32 [%y], 2;", "a write");
    race(2, 1, "setp.eq.u32 %p1, %r7, 0; @%p1 ld.u32 %r0, [%y]; st.u32 [%y], 2;", "a read");
}

#[test]
fn threads_that_have_ended_release_a_barrier() {
    let body = "mad.wide.u32 %d0, %t, 4, %d7; st.u32 [%d0], %t; setp.ge.u32 %p1, %t, 40; @%p1 ret; bar.red.popc.u32 %r1, 0, !%p1; \
        ld.u32 %r0, [%d0+96]; add.u32 %r0, %r0, %r1; st.u32 [%yi], %r0;";
    assert_eq!(run(1, 64, body).unwrap()[38..41], [102, 103, 0]);
}

#[test]
fn the_last_block_may_read_what_the_others_have_fenced() {
    let body = "st.u32 [%yi], %i; membar.gl; bar.sync 0; @%p0 atom.inc.u32 %r0, [count], 99; @%p0 st.u32 [%d7], %r0; bar.sync 0; \
        ld.u32 %r0, [%d7]; setp.ne.u32 %p1, %r0, 19; @%p1 ret; mov.u32 %r1, 0; mad.wide.u32 %d0, %t, 4, %y; mov.u32 %r2, 20; \
        next: ld.u32 %r3, [%d0]; add.u32 %r1, %r1, %r3; add.u64 %d0, %d0, 256; sub.u32 %r2, %r2, 1; setp.ne.u32 %p1, %r2, 0; @%p1 bra next; \
        st.u32 [%d0+-5120], %r1; @%p0 st.u32 [count], 0;";
    assert_eq!(run(20, 64, body).unwrap()[1], 190 * 64 + 20);
    race(20, 64, &body.replace("membar.gl;", ""), "of parameter 1");
    race(20, 64, &body.replace("membar.gl", "membar.cta"), "__threadfence()");
}

#[test]
fn a_lock_orders_its_holders() {
    let body = "take: atom.cas.b32 %r0, [lock], 0, 1; setp.ne.u32 %p1, %r0, 0; @%p1 bra take; \
        ld.u32 %r1, [%y]; add.u32 %r1, %r1, 1; st.u32 [%y], %r1; membar.gl; atom.exch.b32 %r0, [lock], 0;";
    assert_eq!(run(5, 40, body).unwrap()[0], 200);
    race(5, 40, &body.replace("membar.gl;", ""), "of parameter 1");
}

#[test]
fn a_block_may_look_back_or_ahead_at_flags() {
    // Each block adds its number to the sum of those on one side of it.
    let body = |first: u32, step: i32| {
        format!(
            "mov.u32 %r1, 0; mad.wide.u32 %d0, %r7, 4, states; setp.eq.u32 %p1, %r7, {first}; @%p1 bra add; \
            poll: ld.volatile.u32 %r0, [%d0+{step}]; setp.eq.u32 %p1, %r0, 0; @%p1 bra poll; membar.gl; ld.u32 %r1, [%yi+{step}]; \
            add: add.u32 %r1, %r1, %r7; st.u32 [%yi], %r1; fence.sc.gpu; st.volatile.u32 [%d0], 1;"
        )
    };
    assert_eq!(run(1000, 1, &body(0, -4)).unwrap()[999], 499_500);
    assert_eq!(run(100, 1, &body(99, 4)).unwrap()[0], 4950);
    race(9, 1, &body(0, -4).replace("membar.gl;", ""), "__threadfence()");
}

#[test]
fn a_plain_load_may_prepare_an_atomic() {
    let body = "ld.u32 %r0, [%y]; again: mov.u32 %r1, %r0; add.u32 %r2, %r1, 2; atom.cas.b32 %r0, [%y], %r1, %r2; \
        setp.ne.u32 %p1, %r0, %r1; @%p1 bra again;";
    assert_eq!(run(3, 50, body).unwrap()[0], 300);
    race(1, 64, "red.add.u32 [%y], 1; ld.u32 %r0, [%y];", "an atomic or volatile write");
}

#[test]
fn an_mbarrier_orders_its_phases() {
    let body = ".shared .b64 gate; @%p0 mbarrier.init.shared.b64 [gate], 64; bar.sync 0; mad.wide.u32 %d0, %t, 4, %d7; st.u32 [%d0], %t; \
        mbarrier.arrive.shared.b64 %d1, [gate]; wait: mbarrier.test_wait.shared.b64 %p1, [gate], %d1; @!%p1 bra wait; \
        xor.b32 %r0, %t, 63; mad.wide.u32 %d0, %r0, 4, %d7; ld.u32 %r0, [%d0]; st.u32 [%yi], %r0;";
    assert_eq!(run(2, 64, body).unwrap()[64..66], [63, 62]);
    race(
        2,
        64,
        &body.replace("mbarrier.test_wait.shared.b64 %p1, [gate], %d1; @!%p1 bra wait;", ""),
        "cells",
    );
}

#[test]
fn a_cooperative_grid_has_a_barrier_and_a_bound() {
    let body = "st.u32 [%yi], %i; mov.u32 %r1, %envreg1; mov.u32 %r2, %envreg2; mov.b64 %d0, {%r2, %r1}; bar.sync 0; @!%p0 bra done; \
        atom.add.release.gpu.u32 %r0, [%d0+4], 1; poll: ld.acquire.gpu.u32 %r0, [%d0+4]; setp.ne.u32 %p1, %r0, %nctaid.x; @%p1 bra poll; \
        done: bar.sync 0; ld.u32 %r0, [%y+1000]; red.add.u32 [total], %r0;";
    let run = |blocks| {
        Setup { is_cooperative: true, ..Setup::new(blocks, 40) }
            .run(MEMORY, &format!("{START} {body}"))
    };
    run(RESIDENT_BLOCKS as u32).unwrap();
    assert!(run(RESIDENT_BLOCKS as u32 + 1).unwrap_err().message.contains("at most 256 blocks"));
}

#[test]
fn a_launch_that_goes_on_reports_each_place_once_and_has_a_footprint() {
    let setup = Setup { goes_on: true, ..Setup::new(8, 64) };
    let outcome = setup
        .run(
            "",
            "st.u32 [%y], %i;\nst.u32 [%y+8], %i;\nsetp.lt.u32 %p0, %t, 2; @%p0 ld.u16 %r0, [%xi];",
        )
        .unwrap();
    let mut places: Vec<_> = outcome.reports.iter().map(|fault| &fault.place[..]).collect();
    places.sort();
    assert_eq!(places, ["PTX line 7", "PTX line 8"]);
    let reads = (0..8).flat_map(|block| [0, 4].map(|at| 256 * block + at..256 * block + at + 2));
    assert_eq!(
        outcome.touched,
        [(true, 2048..2052), (true, 2056..2060)]
            .into_iter()
            .chain(reads.map(|one| (false, one)))
            .collect::<Vec<_>>()
    );
}
