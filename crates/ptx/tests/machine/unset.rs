//! What the check for unset values reports, and what it lets pass.

use anabranch_ptx::{Fault, FaultKind, Mark};

use crate::common::{Outcome, Setup};

const FUNCTIONS: &str = ".extern .func (.param .b64 p) malloc(.param .b64 n); .extern .func free(.param .b64 p); \
    .func (.param .b32 out) same(.param .b32 in) { .reg .b32 v; ld.param.b32 v, [in]; st.param.b32 [out], v; }";

/// `%r0` comes from `x`, of which the words from 8 to 15 were never set.
#[track_caller]
fn run(body: &str) -> Result<Outcome, Box<Fault>> {
    Setup { unset: 8..16, ..Setup::new(1, 32) }
        .run(FUNCTIONS, &format!("ld.u32 %r0, [%xi];\n{body}"))
}

/// For each thread: `.` if its `%r1` is set, `u` if that is a copy of something unset, and `c` if it is computed from that.
#[track_caller]
fn marks(body: &str) -> String {
    let letter = |mark: &Mark| {
        if mark.is_computed() {
            'c'
        } else if *mark == Mark::UNSET {
            'u'
        } else {
            '.'
        }
    };
    run(&format!("{body} st.u32 [%yi], %r1;")).unwrap().marks.iter().map(letter).collect()
}

#[track_caller]
fn reported(body: &str, text: &str) {
    let fault = run(body).unwrap_err();
    assert!(fault.kind == FaultKind::Unset && fault.to_string().contains(text), "{body}: {fault}");
}

fn in_lanes(letter: &str, lanes: std::ops::Range<usize>) -> String {
    ".".repeat(lanes.start) + &letter.repeat(lanes.len()) + &".".repeat(32 - lanes.end)
}

#[test]
fn a_branch_or_an_address_is_reported_with_the_read() {
    assert_eq!(
        run("add.u32 %r1, %r0, 1; setp.gt.u32 %p0, %r1, 9; @%p0 ret;").unwrap_err().to_string(),
        "a branch depends on a value that was never set, in thread [8, 0, 0] of block [0, 0, 0], at PTX line 8. It comes from a read at \
         offset 32 of parameter 0, in thread [8, 0, 0] of block [0, 0, 0] of kernel k, at PTX line 7. A write of that memory, or a \
         test of bounds, is probably missing"
    );
    let index = "and.b32 %r1, %r1, 7; mad.wide.u32 %d0, %r1, 4, %x; ld.u32 %r1, [%d0];";
    reported(&format!("mov.u32 %r1, %r0; {index}"), "an address depends");
    reported(
        &format!(".shared .u32 cell; ld.shared.u32 %r1, [cell]; {index}"),
        "of the shared variable cell",
    );
    reported(
        &format!(".local .u32 own[20]; st.local.u32 [own], 0; ld.local.u32 %r1, [own+40]; {index}"),
        "offset 40 of the thread's stack",
    );
    reported(
        &format!("call (%d1), malloc, (8); ld.u32 %r1, [%d1]; {index}"),
        "of a block from malloc",
    );
    reported(&format!("call (%r1), same, (%r0); {index}"), "an address");
}

#[test]
fn a_copy_stays_unset_and_a_result_names_its_read() {
    for copy in [
        "mov.u32 %r1, %r0;",
        "mov.b32 {%h0, %h1}, %r0; mov.b32 %r1, {%h1, %h0};",
        ".shared .u32 cells[32]; mad.wide.u32 %d0, %t, 4, cells; st.shared.u32 [%d0], %r0; ld.shared.u32 %r1, [%d0];",
        ".shared .u32 cells[32]; mad.wide.u32 %d0, %t, 4, cells; cp.async.ca.shared.global [%d0], [%xi], 4; cp.async.wait_all; ld.shared.u32 %r1, [%d0];",
        "call (%r1), same, (%r0);",
    ] {
        assert_eq!(marks(copy), in_lanes("u", 8..16), "{copy}");
    }
    assert_eq!(marks("shfl.sync.bfly.b32 %r1, %r0, 16, 31, -1;"), in_lanes("u", 24..32));
    for result in [
        "mul.f32 %r1, %r0, 0f00000000;",
        "setp.gt.u32 %p0, %r0, 3; selp.u32 %r1, 1, 0, %p0;",
        "mov.u32 %r1, 0; red.add.u32 [%yi], %r0; ld.u32 %r1, [%yi];",
    ] {
        assert_eq!(marks(result), in_lanes("c", 8..16), "{result}");
    }
    assert_eq!(marks("redux.sync.add.u32 %r1, %r0, -1;"), in_lanes("c", 0..32));
    let origin = run("add.u32 %r1, %r0, 1; st.u32 [%yi], %r1;").unwrap().origin.unwrap();
    assert_eq!(
        origin,
        "a read at offset 32 of parameter 0, in thread [8, 0, 0] of block [0, 0, 0] of kernel k, at PTX line 7"
    );
}

#[test]
fn what_is_masked_away_does_no_harm() {
    for mask in [
        "setp.lt.u32 %p0, %t, 8; add.f32 %r0, %r0, %r0; selp.u32 %r1, %r0, 0, %p0;",
        "setp.lt.u32 %p0, %t, 8; setp.gt.and.u32 %p1, %r0, 3, %p0; mov.u32 %r1, 0; @%p1 mov.u32 %r1, 1;",
        "and.b32 %r1, %r0, 0;",
        "mul.lo.u32 %r1, %r0, 0;",
        "shl.b32 %r1, %r0, 8; add.u32 %r1, %r1, 5; and.b32 %r1, %r1, 255;",
        "or.b32 %r1, %r0, 1; setp.ne.u32 %p0, %r1, 0; selp.u32 %r1, 3, 4, %p0;",
        "prmt.b32 %r1, %t, %r0, 0x7610; add.f16x2 %r1, %r1, %r1; cvt.u16.u32 %h0, %r1; cvt.f32.f16 %r1, %h0;",
        "mov.u32 %r0, %t; mov.u32 %r1, %r0;",
    ] {
        assert_eq!(
            marks(&format!("{mask} setp.eq.u32 %p3, %r1, 99; @%p3 trap;")),
            in_lanes(".", 0..0),
            "{mask}"
        );
    }
}

#[test]
fn a_tensor_core_spreads_an_unset_element_along_its_row_or_column() {
    let product = |a: &str, b: &str| {
        marks(&format!(
            "mov.u32 %r7, 0; mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {{%r1, %r2, %r3, %r4}}, {{{a}, %r7}}, {{{b}}}, {{%r7, %r7, %r7, %r7}};"
        ))
    };
    assert_eq!(product("%r0", "%r7"), in_lanes("c", 8..16));
    assert_eq!(product("%r7", "%r0"), ".c..".repeat(8));
}

#[test]
fn a_shuffle_from_outside_its_mask_gives_an_unset_value() {
    let shuffle =
        "mov.u32 %r1, 0; setp.lt.u32 %p0, %t, 16; @%p0 shfl.sync.down.b32 %r1, %t, 4, 31, 0xffff;";
    assert_eq!(marks(shuffle), in_lanes("c", 12..16));
    reported(
        &format!("{shuffle} setp.eq.u32 %p0, %r1, 99; @%p0 ret;"),
        "a shuffle from a lane that is outside its mask",
    );
}

#[test]
fn malloc_gives_blocks_with_bounds_until_the_heap_is_full() {
    let fault =
        |body: &str| run(&format!("call (%d0), malloc, (20); {body}")).unwrap_err().to_string();
    assert!(
        fault("st.u32 [%d0+20], 1;")
            .contains("offset 20 of a block from malloc, which has 20 bytes")
    );
    assert!(fault("call free, (%d0); st.u32 [%d0], 1;").contains("freed"));
    assert!(fault("call free, (%d0); call free, (%d0);").contains("already free"));
    let twice = "call (%d0), malloc, (4000); setp.ne.u64 %p0, %d0, 0; @%p0 st.u32 [%d0], %t; selp.u32 %r1, 1, 0, %p0; call free, (%d0); \
        setp.eq.u32 %p1, %t, 31; @%p1 call (%d0), malloc, (65000); @%p1 st.u32 [%d0], 7; st.u32 [%yi], %r1;";
    assert_eq!(run(twice).unwrap().y.iter().sum::<u32>(), 16);
}
