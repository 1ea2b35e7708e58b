//! Branches, calls, barriers, what a warp does together, and the state spaces.

use crate::common::{Setup, each, results};

pub const PRINTF: &str = ".extern .func (.param .b32 n) vprintf(.param .b64 f, .param .b64 a);";

pub const COLLATZ: &str = "
    add.u32 %r1, %t, 1; mov.u32 %r0, 0;
    top: setp.eq.u32 %p0, %r1, 1; @%p0 bra done;
    add.u32 %r0, %r0, 1; and.b32 %r2, %r1, 1; setp.eq.u32 %p1, %r2, 0; @%p1 bra even;
    mad.lo.u32 %r1, %r1, 3, 1; bra top;
    even: shr.u32 %r1, %r1, 1; bra.uni top;
    done:";

pub const FUNCTIONS: &str = "
    .func (.param .b32 r) fibonacci(.param .b32 n) { .reg .b32 a, b, c; .reg .pred p;
        ld.param.b32 a, [n]; setp.lt.u32 p, a, 2; @p st.param.b32 [r], a; @p ret;
        { .param .b32 i; .param .b32 o; sub.u32 b, a, 1; st.param.b32 [i], b; call (o), fibonacci, (i); ld.param.b32 b, [o]; }
        sub.u32 a, a, 2; call.uni (c), fibonacci, (a);
        add.u32 b, b, c; st.param.b32 [r+0], b; ret; }
    .func (.reg .b32 r) twice(.reg .b32 n) { add.u32 r, n, n; }
    .global .u64 table[2] = {fibonacci, twice};";

pub const INDIRECT: &str = "
    and.b32 %r1, %t, 1; mov.u64 %d0, table; mad.wide.u32 %d0, %r1, 8, %d0; ld.global.u64 %d1, [%d0];
    rem.u32 %r2, %t, 13; any: .callprototype (.param .b32 _) _ (.param .b32 _); call (%r0), %d1, (%r2), any;";

/// Each thread gets the number of the one at the other end of the block.
pub const REVERSE: &str = "
    .shared .align 4 .b8 cells[4096]; mov.u32 %r1, cells; mad.lo.u32 %r2, %t, 4, %r1; st.shared.u32 [%r2], %t;
    bar.sync 0;
    not.b32 %r3, %t; add.u32 %r3, %r3, %ntid.x; mad.lo.u32 %r2, %r3, 4, %r1; ld.shared.u32 %r0, [%r2];";

#[test]
fn each_lane_takes_its_own_way_through_loops_and_branches() {
    let steps = |t| {
        std::iter::successors(Some(t + 1), |&n| {
            (n > 1).then(|| if n % 2 == 0 { n / 2 } else { 3 * n + 1 })
        })
        .count()
    };
    assert_eq!(results(100, "", COLLATZ), each(100, |t| steps(t) as u32 - 1));
    let switch = "list: .branchtargets a, b, a; rem.u32 %r1, %t, 3; mov.u32 %r0, 5; brx.idx %r1, list; a: add.u32 %r0, %r0, 1; b:";
    assert_eq!(results(40, "", switch), each(40, |t| if t % 3 == 1 { 5 } else { 6 }));
    let scoped = "mov.u32 %r0, 0; { bra out; add.u32 %r0, %r0, 1; out: } { .reg .b32 %r0; bra out; out: mov.u32 %r0, 9; }";
    assert_eq!(results(1, "", scoped), [0]);
}

#[test]
fn a_value_that_is_kept_around_a_loop_keeps_its_row() {
    let body = "mov.u32 %r1, 0; mov.u32 %r0, 0; top: add.u32 %r3, %r1, 100; setp.eq.u32 %p0, %r3, 100; @%p0 mov.u32 %r2, 7;
        add.u32 %r0, %r0, %r2; add.u32 %r4, %r1, 1; mov.u32 %r1, %r4; setp.lt.u32 %p1, %r1, 3; @%p1 bra top;";
    assert_eq!(results(1, "", body), [21]);
}

#[test]
fn calls_may_be_recursive_indirect_and_different_in_each_lane() {
    let fibonacci = |n| (0..n).fold((0, 1), |(a, b), _| (b, a + b)).0;
    assert_eq!(
        results(70, FUNCTIONS, INDIRECT),
        each(70, |t| if t % 2 == 0 { fibonacci(t % 13) } else { 2 * (t % 13) })
    );
}

#[test]
fn a_barrier_orders_the_warps_and_can_reduce() {
    assert_eq!(results(1000, "", REVERSE), each(1000, |t| 999 - t));
    let vote = |code| results(70, "", &format!("setp.lt.u32 %p0, %t, 41; {code}"));
    assert_eq!(vote("bar.red.popc.u32 %r0, 1, !%p0;"), [29; 70]);
    assert_eq!(vote("barrier.red.and.pred %p1, 0, %p0; selp.u32 %r0, 1, 0, %p1;"), [0; 70]);
    assert_eq!(vote("bar.red.or.pred %p1, 0, %p0; selp.u32 %r0, 1, 0, %p1;"), [1; 70]);
    // The last warp produces a value for the first, and the one in the middle takes no part.
    let named = ".shared .u32 cell; mov.u32 %r0, 0; setp.ge.u32 %p0, %t, 64; setp.lt.u32 %p1, %t, 32;
        @%p0 st.shared.u32 [cell], 7; @%p0 bar.arrive 3, 64; @%p1 bar.sync 3, 64; @%p1 ld.shared.u32 %r0, [cell];";
    assert_eq!(results(96, "", named), each(96, |t| if t < 32 { 7 } else { 0 }));
}

#[test]
fn shuffling_shows_a_missing_barrier_and_changes_the_order_of_blocks() {
    // In order, the first warp happens to write before the others read.
    let racy = ".shared .u32 cell; setp.eq.u32 %p0, %t, 0; @%p0 st.shared.u32 [cell], 7; ld.shared.u32 %r0, [cell]; st.u32 [%yi], %r0;";
    let run =
        |shuffle| Setup { checks: false, shuffle, ..Setup::new(4, 128) }.run("", racy).unwrap().y;
    assert_eq!(run(None), [7; 512]);
    assert!((0..10).all(|seed| run(Some(seed)).contains(&u32::MAX)));

    let tickets = "atom.global.add.u32 %r0, [next], 1; st.u32 [%yi], %r0;";
    let one_thread = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let order = |shuffle| {
        one_thread.install(|| {
            Setup { shuffle, ..Setup::new(60, 1) }.run(".global .u32 next;", tickets).unwrap().y
        })
    };
    let mut shuffled = order(Some(5));
    assert_ne!(shuffled, order(None));
    shuffled.sort();
    assert_eq!(shuffled, order(None));
}

#[test]
fn lanes_shuffle_vote_match_and_reduce() {
    let warp = |code: &str| {
        results(32, "", &format!("rem.u32 %r1, %t, 3; setp.eq.u32 %p0, %r1, 0; {code}"))
    };
    let thirds = |rest| (0..32).filter(|t| t % 3 == rest).fold(0, |mask, t| mask | 1 << t);
    assert_eq!(warp("shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;"), each(32, |t| t ^ 5));
    // The segments have eight lanes.
    assert_eq!(
        warp("shfl.sync.down.b32 %r0, %t, 3, 0x181f, -1;"),
        each(32, |t| if t % 8 < 5 { t + 3 } else { t })
    );
    assert_eq!(warp("shfl.sync.idx.b32 %r0, %t, 10, 0x181f, -1;"), each(32, |t| t / 8 * 8 + 2));
    assert_eq!(
        warp("shfl.sync.up.b32 %r0|%p1, %t, 2, 0x1800, -1; @!%p1 mov.u32 %r0, 99;"),
        each(32, |t| if t % 8 < 2 { 99 } else { t - 2 })
    );
    assert_eq!(warp("vote.sync.ballot.b32 %r0, %p0, -1;"), [thirds(0); 32]);
    assert_eq!(
        warp("vote.sync.uni.pred %p1, %p0, %lanemask_eq; selp.u32 %r0, 1, 0, %p1;"),
        [1; 32]
    );
    assert_eq!(warp("match.any.sync.b32 %r0, %r1, -1;"), each(32, |t| thirds(t % 3)));
    assert_eq!(
        warp("match.any.sync.b32 %r2, %r1, -1; redux.sync.add.u32 %r0, %t, %r2;"),
        each(32, |t| (t % 3..32).step_by(3).sum())
    );
    assert_eq!(warp("sub.u32 %r1, %t, 4; redux.sync.min.s32 %r0, %r1, -1;"), [-4i32 as u32; 32]);
    assert_eq!(
        warp("mov.u32 %r0, 0; @%p0 activemask.b32 %r0;"),
        each(32, |t| if t % 3 == 0 { thirds(0) } else { 0 })
    );
    // Lanes that have parted meet at two instructions of one kind.
    let apart = "@%p0 bra other; shfl.sync.bfly.b32 %r0, %t, 1, 31, -1; bra end; other: add.u32 %r2, %t, 100; shfl.sync.bfly.b32 %r0, %r2, 1, 31, -1; end:";
    assert_eq!(warp(apart), each(32, |t| (t ^ 1) + if (t ^ 1) % 3 == 0 { 100 } else { 0 }));
    // Those that have ended are not waited for.
    assert_eq!(
        warp("@%p0 bra late; vote.sync.ballot.b32 %r0, 1, -1; st.u32 [%yi], %r0; late: exit;")[1],
        !thirds(0)
    );
}

#[test]
fn threads_of_one_warp_or_of_several_can_wait_for_each_other() {
    let lock = "spin: atom.global.cas.b32 %r1, [%y], 0, 1; setp.ne.u32 %p0, %r1, 0; @%p0 bra spin;
        ld.volatile.u32 %r0, [%y+4]; add.u32 %r0, %r0, 1; st.volatile.u32 [%y+4], %r0; membar.gl; atom.exch.b32 _, [%y], 0;";
    assert_eq!(Setup::new(2, 40).run("", lock).unwrap().y[..2], [0, 80]);
    let flag = "setp.eq.u32 %p0, %t, 63; @%p0 bra raise; wait: ld.acquire.gpu.u32 %r0, [%y]; setp.eq.u32 %p1, %r0, 0; @%p1 bra wait; ret;
        raise: st.release.gpu.u32 [%y], 5;";
    assert_eq!(Setup::new(1, 64).run("", flag).unwrap().y[0], 5);
}

#[test]
fn atomics_lose_no_update_among_blocks() {
    let body = "red.add.f32 [%y], 0.5; red.max.s32 [%y+4], %i; red.global.inc.u32 [%y+8], 99; red.xor.b32 [%y+12], %i;
        red.add.u64 [%y+16], 0x80000000; mov.b32 %r1, 0x3c000000; red.add.noftz.f16x2 [%y+24], %r1;";
    let y = Setup::new(201, 50).run("", body).unwrap().y;
    // A sum of ones in f16 stops at 2,048.
    assert_eq!(
        y[..7],
        [5025f32.to_bits(), 10_049, 50, (0..10_050).fold(0, |a, b| a ^ b), 0, 5025, 0x6800_0000]
    );
}

#[test]
fn every_state_space_can_be_reached_directly_and_by_a_generic_address() {
    let declarations = ".const .s16 table[2][3] = {{1, -2}, {3}}; .global .u32 cell = 40; .global .u64 pointer = generic(table) + 6;
        .extern .shared .align 16 .b8 dynamic[];";
    let value = |code: &str| {
        let setup = Setup { shared_bytes: 16, ..Setup::new(1, 1) };
        setup.run(declarations, &format!("{code} st.u32 [%y], %r0;")).unwrap().y[0]
    };
    assert_eq!(value("ld.const.s16 %r0, [table+2];"), -2i32 as u32);
    assert_eq!(value("ld.global.u64 %d0, [pointer]; ld.u16 %r0, [%d0];"), 3);
    assert_eq!(
        value(
            "cvta.global.u64 %d0, cell; atom.add.u32 %r1, [%d0], 2; ld.global.nc.u32 %r0, [cell];"
        ),
        42
    );
    assert_eq!(
        value(
            "st.shared.v4.u32 [dynamic], {1, 2, 3, 4}; cvta.shared.u64 %d0, dynamic; ld.v2.u32 {_, %r0}, [%d0+8];"
        ),
        4
    );
    assert_eq!(
        value(
            ".local .align 8 .b8 depot[16]; cvta.local.u64 %d0, depot; st.u8 [%d0+9], 200; cvta.to.local.u64 %d1, %d0; ld.local.u8 %r0, [%d1+9];"
        ),
        200
    );
    assert_eq!(value("mov.u64 %d0, y; ld.param.u64 %d1, [%d0]; set.eq.u32.u64 %r0, %d1, %y;"), !0);
    assert_eq!(
        value(
            "cvta.shared.u64 %d0, dynamic; isspacep.shared %p0, %d0; isspacep.global %p1, %d0; @!%p1 selp.u32 %r0, 1, 0, %p0;"
        ),
        1
    );
}

/// Declares a C string.
pub fn string(name: &str, text: &str) -> String {
    format!(
        ".global .b8 {name}[{}] = {{{}}};",
        text.len() + 1,
        format!("{:?}", text.as_bytes()).trim_matches(['[', ']'])
    )
}

pub const PRINT: &str = "
    .local .align 8 .b8 list[48]; st.local.u32 [list], %t; st.local.f64 [list+8], -1234.5678; mov.u64 %d0, word; st.local.u64 [list+16], %d0;
    st.local.u64 [list+24], -1; st.local.v4.u32 [list+32], {65, 4, 0xfffe, 0}; mov.u64 %d0, format; cvta.local.u64 %d1, list;
    call (%r0), vprintf, (%d0, %d1); st.u32 [%yi], %r0;";

#[test]
fn printf_formats_as_c_does() {
    let print = |format| {
        Setup::new(1, 2)
            .run(&[PRINTF, &string("word", "river"), &string("format", format)].concat(), PRINT)
            .unwrap()
    };
    let outcome = print("%03d|%-12.2e|%5.3s|%llx|%c|%*hd|100%%|%y\n");
    let line = |thread| format!("00{thread}|-1.23e+03   |  riv|ffffffffffffffff|A|  -2|100%|%y\n");
    assert_eq!((outcome.printed, outcome.y), (line(0) + &line(1), vec![6, 6]));
    assert_eq!(print("%999999999d %").printed, "%999999999d %".repeat(2));
}

#[test]
fn thread_instructions_are_counted_as_they_were_written() {
    let count = |body| Setup::new(3, 40).run("", body).unwrap().executed;
    assert_eq!(count("mad.wide.u16 %r0, %h0, %h0, %tid.x; ret;") - count("ret;"), 120);
}
