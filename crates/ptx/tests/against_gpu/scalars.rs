//! Instructions that each thread does by itself, and those that copy to shared memory.

use crate::Case;
use crate::inputs::Fill;

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    let mut add =
        |name: &str, body: String, fill: Fill| cases.push(Case::of_warp(name, &body, 4, |_| fill));
    // Each line serves eight sets of inputs.
    let eightfold = |line: &str| {
        let one = |n: usize| {
            [("D", 'o', 0), ("A", 'a', 0), ("B", 'a', 1), ("C", 'a', 2)].iter().fold(
                line.to_owned(),
                |line, (name, file, at)| {
                    line.replace(&format!("${name}"), &format!("%{file}{}", 4 * n + at))
                },
            )
        };
        (0..8).map(one).collect::<String>()
    };
    let singles = [
        (
            "add.rn.f32 sub.rn.f32 mul.rn.f32 div.rn.f32 min.f32 max.f32 max.NaN.f32 add.rz.f32 mul.rp.ftz.f32 add.rn.sat.f32",
            "$A, $B",
        ),
        ("fma.rn.f32 fma.rm.f32 fma.rp.f32 fma.rz.f32 fma.rn.ftz.f32", "$A, $B, $C"),
        (
            "sqrt.rn.f32 rcp.rn.f32 cvt.rni.f32.f32 cvt.rzi.f32.f32 cvt.rmi.f32.f32 cvt.rpi.f32.f32 cvt.rni.s32.f32 cvt.rzi.s32.f32",
            "$A",
        ),
        ("cvt.rn.f32.s32 cvt.rn.f32.u32 cvt.sat.f32.f32 popc.b32", "$A"),
        (
            "cvt.rn.f16x2.f32 cvt.rn.bf16x2.f32 cvt.pack.sat.s16.s32 cvt.pack.sat.u16.s32 mul.hi.s32 mul.hi.u32",
            "$A, $B",
        ),
    ];
    let halves = [
        ("add.rn.f16x2 mul.rn.f16x2 max.f16x2 min.bf16x2", "$A, $B"),
        ("fma.rn.f16x2 fma.rn.bf16x2 fma.rn.sat.f16x2 fma.rn.relu.bf16x2", "$A, $B, $C"),
    ];
    for (lines, bits) in [(&singles[..], 32), (&halves, 16)] {
        for (name, inputs) in lines
            .iter()
            .flat_map(|(names, inputs)| names.split(' ').map(move |name| (name, inputs)))
        {
            add(name, eightfold(&format!("{name} $D, {inputs};")), Fill::Edges(bits));
        }
    }
    add("cvt.f32.f16", eightfold("cvt.u16.u32 %h0, $A; cvt.f32.f16 $D, %h0;"), Fill::Edges(16));
    for to in ["u8", "s8", "u4", "s4", "u2", "s2"] {
        let name = format!("cvt.pack.sat.{to}.s32.b32");
        add(
            &name,
            eightfold(&format!("shr.s32 $A, $A, %t; shr.s32 $B, $B, 29; {name} $D, $A, $B, $C;")),
            Fill::Bits,
        );
    }
    let invalid = "mov.b64 %d0, {%a0, %a1}; and.b64 %d0, %d0, 0xfff0000000000000; sqrt.rn.f64 %d1, %d0; mov.b64 {%o0, %o1}, %d1;
        sub.rn.f64 %d1, %d0, %d0; mov.b64 {%o2, %o3}, %d1;";
    add("invalid operations in f64", invalid.into(), Fill::Edges(32));
    for (vector, of, fill) in [
        ("v2", "f32", "f32"),
        ("v4", "f32", "f32"),
        ("v2", "noftz.f16x2", "f16"),
        ("v4", "noftz.bf16x2", "bf16"),
    ] {
        let list = |file: &str, first: usize| {
            (first..first + vector[1..].parse::<usize>().unwrap())
                .map(|n| format!("%{file}{n}"))
                .collect::<Vec<_>>()
                .join(", ")
        };
        for operation in if of == "f32" { &["add"][..] } else { &["add", "min", "max"] } {
            let name = format!(
                "global.{operation}.{}",
                of.replace("noftz.", &format!("noftz.{vector}."))
                    .replace("f32", &format!("{vector}.f32"))
            );
            let body = format!(
                "red.{name} [%yt+112], {{{}}}; atom.{name} {{{}}}, [%yt+112], {{{}}};",
                list("a", 0),
                list("o", 0),
                list("a", 4)
            );
            add(&format!("atom.{name}"), body, Fill::Real(fill));
        }
    }

    let policies = "createpolicy.fractional.L2::evict_last.b64 %d0, 1.0; ld.global.L1::evict_first.L2::cache_hint.v2.b32 {%o0, %o1}, [%xt+8], %d0;
        st.global.L2::cache_hint.b32 [%yt+64], %a3, %d0; atom.global.add.L2::cache_hint.u32 %o2, [%yt+64], %a4, %d0; prefetch.global.L2::evict_last [%xt];
        ld.global.nc.L1::no_allocate.L2::128B.b32 %o3, [%xt+20];";
    add("cache policies", policies.into(), Fill::Bits);
    let (own, neighbours) = (
        "mov.u32 %r9, tile; mad.lo.u32 %r0, %t, 64, %r9;",
        "xor.b32 %r1, %t, 5; mad.lo.u32 %r1, %r1, 64, %r9;",
    );
    let read = "ld.shared.v4.b32 {%o0, %o1, %o2, %o3}, [%r1]; ld.shared.v4.b32 {%o4, %o5, %o6, %o7}, [%r1+16];";
    let copies = "rem.u32 %r2, %a0, 17; cp.async.cg.shared.global [%r0], [%xt+16], 16, %r2; cp.async.commit_group;
        setp.lt.s32 %p0, %a1, 0; cp.async.ca.shared.global.L2::64B [%r0+16], [%xt+40], 8, %p0; rem.u32 %r2, %a2, 5;
        cp.async.ca.shared.global [%r0+24], [%xt+52], 4, %r2; cp.async.ca.shared.global [%r0+28], [%xt+4], 4;";
    add(
        "cp.async",
        format!(
            "{own} {copies} cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 1; bar.warp.sync -1; {neighbours} {read}"
        ),
        Fill::Bits,
    );
    let start = ".shared .b64 gate; setp.eq.u32 %p1, %t, 0; @%p1 mbarrier.init.shared.b64 [gate], 64; bar.sync 0;";
    let phases = "cp.async.mbarrier.arrive.noinc.shared.b64 [gate]; mbarrier.arrive.shared.b64 %d0, [gate];
        first: mbarrier.test_wait.shared.b64 %p2, [gate], %d0; @!%p2 bra first; bar.sync 0;
        @%p1 mbarrier.arrive.noComplete.shared.b64 %d1, [gate], 9; @%p1 mbarrier.pending_count.b64 %o8, %d1; bar.sync 0;
        @%p1 mbarrier.arrive_drop.noComplete.shared.b64 %d1, [gate], 23; @%p1 mbarrier.pending_count.b64 %o9, %d1;
        mbarrier.test_wait.parity.shared.b64 %p2, [gate], 1; selp.u32 %o10, 1, 2, %p2; bar.sync 0;
        cp.async.mbarrier.arrive.shared.b64 [gate]; mbarrier.arrive.shared.b64 _, [gate];
        second: mbarrier.try_wait.parity.shared.b64 %p2, [gate], 1; @!%p2 bra second; bar.sync 0;
        @%p1 mbarrier.arrive.noComplete.shared.b64 %d1, [gate], 1; @%p1 mbarrier.pending_count.b64 %o11, %d1; @%p1 mbarrier.inval.shared.b64 [gate];";
    add("mbarrier", format!("{start} {own} {copies} {phases} {neighbours} {read}"), Fill::Bits);
    cases
}
