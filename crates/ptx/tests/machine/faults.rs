//! Each kind of mistake ends the launch, and says where it was. The harness checks that no memory
//! outside the written operand has changed.

use anabranch_ptx::{Fault, FaultKind};

use crate::common::Setup;

#[track_caller]
fn fault(declarations: &str, body: &str, kind: FaultKind, text: &str) -> Fault {
    let fault =
        *Setup { shared_bytes: 8, ..Setup::new(1, 64) }.run(declarations, body).unwrap_err();
    assert!(
        fault.kind == kind && fault.to_string().contains(text),
        "{body}: {:?}: {fault}",
        fault.kind
    );
    fault
}

#[test]
fn an_overrun_names_the_parameter_the_offset_the_thread_and_the_line() {
    let found = fault("", "st.global.u32 [%yi+4], 1;", FaultKind::OutOfBounds, "");
    assert_eq!(
        found.to_string(),
        "a write of 4 bytes at offset 256 of parameter 1, which has 256 bytes, in thread [63, 0, 0] of block [0, 0, 0], at PTX line 7"
    );
    assert_eq!((found.parameter, found.offset), (Some(1), Some(256)));
    let inlined = ".loc 1 20 3 .loc 2 8 1, function_name f, inlined_at 1 20 3 .loc 2 5 1, function_name g+4, inlined_at 2 8 1 st.u32 [%yi+4], 1;";
    fault(
        r#".file 1 "/a/k.cu" .file 2 "C:\b\f.h", 1, 2"#,
        inlined,
        FaultKind::OutOfBounds,
        "at k.cu:20 (inlined from f.h:5)",
    );
}

#[test]
fn an_overrun_into_a_neighbouring_operand_is_blamed_on_the_one_that_was_meant() {
    fault(
        "",
        "ld.u32 %r0, [%xi+4];",
        FaultKind::OutOfBounds,
        "read of 4 bytes at offset 256 of parameter 0",
    );
    fault("", "ld.u32 %r0, [%yi+-4];", FaultKind::OutOfBounds, "at offset -4 of parameter 1");
    // The index comes from memory, and the address is carried around a loop.
    let gather = "ld.u64 %d2, [%y]; shl.b64 %d0, %d2, 2; add.u64 %d1, %x, %d0; next: ld.u32 %r0, [%d1]; add.u64 %d1, %d1, 4; bra next;";
    fault("", gather, FaultKind::OutOfBounds, "at offset 256 of parameter 0");
    // A register holds one address after another, and an address is taken apart and put together.
    let stray = "ld.u32 %r0, [%d1+4];";
    for body in [
        "mov.u64 %d1, %yi; st.u32 [%d1], 0; mov.u64 %d1, %xi;",
        "mov.b64 {%r1, %r2}, %xi; mov.b64 %d1, {%r1, %r2};",
        "cvt.u32.u64 %r1, %x; shr.u64 %d2, %x, 32; cvt.u32.u64 %r2, %d2; mad.lo.cc.u32 %r1, %t, 4, %r1; addc.u32 %r2, %r2, 0;
         cvt.u64.u32 %d2, %r2; shl.b64 %d2, %d2, 32; cvt.u64.u32 %d3, %r1; or.b64 %d1, %d2, %d3;",
    ] {
        fault("", &format!("{body} {stray}"), FaultKind::OutOfBounds, "at offset 256 of parameter 0");
    }
    // An address that comes from memory in halves may be any.
    let halves = ".shared .u64 cell; st.shared.u64 [cell], %x; bar.sync 0; ld.shared.v2.u32 {%r1, %r2}, [cell];
        mov.b64 %d1, {%r1, %r2}; and.b64 %d2, %y, 3; add.u64 %d1, %d1, %d2; ld.u32 %r0, [%d1+8]; st.u32 [%yi], %r0;";
    assert_eq!(Setup::new(1, 64).run("", halves).unwrap().y[63], 2);
    // An address may be that of either operand.
    let either = "setp.lt.u32 %p0, %t, 9; selp.b64 %d0, %xi, %yi, %p0; ld.u32 %r0, [%d0]; sub.u64 %d1, %y, %x; add.u64 %d1, %xi, %d1; st.u32 [%d1], %r0;";
    assert_eq!(Setup::new(1, 64).run("", either).unwrap().y[7..11], [7, 8, 0, 0]);
}

#[test]
fn memory_that_is_only_read_cannot_be_written() {
    for write in [
        "st.u32 [%xi], 1;",
        "red.add.u32 [%xi], 1;",
        "st.u64 [%y], %x; bar.sync 0; ld.u64 %d0, [%y]; st.u8 [%d0], 1;",
    ] {
        fault("", write, FaultKind::ReadOnly, "at offset 0 of parameter 0, which may only be read");
    }
    fault(".const .u32 c;", "st.u32 [c], 1;", FaultKind::ReadOnly, "of the variable c");
    fault("", "st.param.u32 [x], 1;", FaultKind::ReadOnly, "of the kernel's parameters");
}

#[test]
fn the_other_state_spaces_have_bounds_too() {
    let outside =
        |declarations, body, text| fault(declarations, body, FaultKind::OutOfBounds, text);
    outside(
        "",
        ".shared .u32 a[2], b[2]; st.shared.u32 [a+8], 1;",
        "at offset 8 of the shared variable a, which has 8 bytes",
    );
    outside(
        ".extern .shared .b8 d[];",
        "ld.shared.u8 %r0, [d+8];",
        "at offset 8 of the dynamic shared memory",
    );
    outside("", "ld.shared.u8 %r0, [0];", "in no variable");
    outside(".global .u32 a, b;", "st.global.u32 [a+4], 1;", "at offset 4 of the variable a");
    outside("", ".local .u32 a; st.local.u32 [a+4096], 1;", "of the thread's stack");
    outside("", "st.u32 [0], 1;", "at 0x0, which is in none of the operands");
    outside("", "ld.global.u32 %r0, [-4];", "in none of the operands");
    fault(
        "",
        "ld.v2.u32 {%r0, %r1}, [%xi];",
        FaultKind::Misaligned,
        "8 bytes at offset 4 of parameter 0",
    );
}

#[test]
fn a_barrier_that_not_all_threads_reach_is_an_error() {
    let barrier = |body: &str, text| {
        fault("", &format!("setp.lt.u32 %p0, %t, 40; {body}"), FaultKind::Barrier, text)
    };
    barrier("@%p0 bra a; bar.sync 0; ret;\na: bar.sync 0;", "others wait at PTX line 8");
    barrier("bar.sync 1, 96;", "64 of 96 wait");
    barrier("bar.sync 16;", "no barrier 16");
    barrier("@!%p0 bar.warp.sync -1; barrier.sync 0;", "not all threads reach this barrier");
    barrier(
        "@%p0 bra a; bar.warp.sync -1; ret; a: vote.sync.any.pred %p1, %p0, -1;",
        "not all the lanes",
    );
    barrier("shfl.sync.idx.b32 %r0, %t, 0, 31, 0xffff;", "lane 16 is not in its own mask");
}

#[test]
fn traps_bad_calls_and_endless_recursion_are_errors() {
    fault(
        "",
        "setp.eq.u32 %p0, %t, 37; @%p0 trap;",
        FaultKind::Assertion,
        "a trap, in thread [37, 0, 0]",
    );
    fault(".func f() { call f; }", "call f;", FaultKind::Other, "a stack overflow");
    fault(
        ".func f() { .local .b8 big[100000]; call f; }",
        "call f;",
        FaultKind::Other,
        "a stack overflow",
    );
    fault("", "call %x, ();", FaultKind::Other, "no function's address");
    fault(
        ".func f() { }",
        "mov.u64 %d0, f; call %d0, (%r0);",
        FaultKind::Other,
        "other parameters",
    );
    fault("", "l: .branchtargets a; brx.idx %t, l; a:", FaultKind::Other, "target 1 of 1");
}

#[test]
fn a_fault_stops_the_blocks_that_would_never_end() {
    let body = "setp.eq.u32 %p0, %ctaid.x, 0; @%p0 trap; forever: bra forever;";
    assert_eq!(
        Setup { limit: u64::MAX, ..Setup::new(64, 1) }.run("", body).unwrap_err().kind,
        FaultKind::Assertion
    );
}
