//! Loads and runs mutations of sound kernels. None may panic, or change memory that is not its own.
//!
//! `PTX_FUZZ_CASES` sets their number.

use crate::common::{Setup, load, module};
use crate::control::{COLLATZ, FUNCTIONS, INDIRECT, PRINT, PRINTF, REVERSE, string};

const ARITHMETIC: &str = "
    ld.global.v2.u16 {%h0, %h1}, [%xi]; cvt.rn.f32.s16 %r1, %h0; cvt.f64.f32 %d1, %r1; fma.rz.f64 %d2, %d1, %d1, 0.1;
    cvt.rni.sat.s32.f64 %r2, %d2; bfe.s32 %r3, %r2, %t, 5; bfi.b64 %d3, %d1, %d2, %t, %r3; mul.hi.s64 %d4, %d3, %d2;
    cvt.rn.f16x2.f32 %r4, %r1, %r1; fma.rn.relu.f16x2 %r5, %r4, %r4, %r4; setp.ltu.f16x2 %p0|%p1, %r5, %r4; sqrt.rp.f32 %r1, %r1;
    add.cc.u32 %r6, %r5, %r5; madc.hi.u32 %r6, %r6, %r2, %r3; vsub4.s32.u32.s32.sat %r6, %r6, %r5, 0; dp4a.s32.u32 %r6, %r6, %r5, %t;
    mov.b64 {%r6, %r7}, %d4; prmt.b32 %r7, %r6, %r7, %r5; shr.s16 %h2, %h1, %r3; div.s32 %r7, %r7, %r3; selp.b64 %d5, %d4, %d3, %p1;
    shfl.sync.up.b32 %r0|%p2, %r7, 1, 0, -1; match.all.sync.b64 %r1|%p2, %d5, -1; bar.red.popc.u32 %r2, 0, %p2; fns.b32 %r2, %r1, %t, %r3;
    atom.global.cas.b32 %r3, [%yi], 0, %r0; red.add.noftz.f16 [%yi], %h2; set.lt.f32.u32 %r3, %r2, %t; st.global.u16 [%yi+2], %r7;";

const TENSORS: &str = "
    .shared .align 16 .b8 tile[1024]; .shared .b64 gate; setp.ge.u32 %p0, %t, 32; @%p0 ret; mad.wide.u32 %d0, %t, 16, tile; createpolicy.fractional.L2::evict_last.b64 %d1;
    cp.async.cg.shared.global.L2::cache_hint [%d0], [%x], 16, %t, %d1; cp.async.commit_group; cp.async.wait_group 0; bar.warp.sync -1;
    ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%r0, %r1, %r2, %r3}, [%d0]; movmatrix.sync.aligned.m8n8.trans.b16 %r4, %r0;
    mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%r4, %r5, %r6, %r7}, {%r0, %r1, %r2, %r3}, {%r0, %r4}, {%r0, %r0, %r0, %r0};
    mma.sp.sync.aligned.m16n8k32.row.col.satfinite.s32.u8.s8.s32 {%r4, %r5, %r6, %r7}, {%r0, %r1}, {%r2, %r3}, {%r4, %r5, %r6, %r7}, %r1, 1;
    wmma.load.c.sync.aligned.col.m16n16k16.shared.f16 {%r0, %r1, %r2, %r3}, [tile], 32; wmma.load.a.sync.aligned.row.m8n8k32.s4 {%r4}, [%x];
    wmma.mma.sync.aligned.row.col.m8n8k32.s32.s4.s4.s32 {%r5, %r6}, {%r4}, {%r4}, {%r0, %r1}; stmatrix.sync.aligned.m8n8.x2.shared.b16 [%d0], {%r5, %r6};";

const WAITING: &str = "
    .shared .b64 gate; .shared .u32 cells[64]; setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [gate], 40; bar.sync 0; mad.wide.u32 %d0, %t, 4, cells;
    st.shared.u32 [%d0], %t; mbarrier.arrive.shared.b64 %d1, [gate]; wait: mbarrier.test_wait.parity.shared.b64 %p1, [gate], 0; @!%p1 bra wait;
    ld.shared.u32 %r0, [%d0+4]; cvt.pack.sat.u8.s32.b32 %r1, %r0, %t, %r0; call (%d2), malloc, (16); red.release.gpu.add.v2.f32 [%d2], {%r1, %r1};
    fence.sc.cta; ld.acquire.cta.v2.u64 {%d3, %d4}, [%d2]; st.u32 [%yi], %d3; call free, (%d2); bar.arrive 1, 64;";

/// Words that the kernels above lack.
const EXTRA: &str = ".u8 .s8 .u16 .s64 .b8 .b128 .pred .bf16 .bf16x2 .tf32 .e4m3x2 .f64 .v4 .wide .ftz .satfinite .rna .rpi .NaN .to
    .const .local .param .shared .reg .align .lo .l .clamp .wrap .bfly .arrive .warp .any .min .inc .shiftamt .f4e .entry .loc .finite
    -1 0x7fffffffffffffff 0x8000000000000000 4294967296 65536 255 64 33 1e308 0f7FC00000 0d0000000000000001 _ ! | < > \" /* é
    %clock64 %laneid %lanemask_le %p3 %h7 %d7 x k exit trap ret cvta isspacep vote redux rem neg abs min rcp ex2 not cnot lop3 shf popc
    clz bfind brev bmsk szext slct testp sad mul24 subc dp2a vset2 vavrg4 copysign brx nanosleep membar activemask
    .m8n8k4 .m16n8k8 .m16n8k64 .m16n8k256 .m32n8k16 .m16n16k8 .m0n0k0 .b1 .u4 .e4m3 .xor .popc .b .d .store .x1 .v8 .nc .volatile .noinc .arrive_drop
    griddepcontrol .wait wgmma tex %envreg1 %reserved_smem_offset_1";

/// Splits before each dot, and around each character that is no part of a word.
fn pieces(text: &str) -> Vec<&str> {
    let is_word = |c: char| c.is_alphanumeric() || "%_$".contains(c);
    let mut cuts = vec![0];
    for ((at, c), before) in text.char_indices().skip(1).zip(text.chars()) {
        if !is_word(c) || !(is_word(before) || before == '.') {
            cuts.push(at);
        }
    }
    cuts.push(text.len());
    cuts.windows(2).map(|cut| &text[cut[0]..cut[1]]).collect()
}

#[test]
fn no_mutation_of_a_kernel_panics_or_escapes() {
    let printing =
        [PRINTF, &string("word", "w"), &string("format", "%3d %.2f %s %llx %c %*hd")].concat();
    let seeds = [
        ("", COLLATZ),
        (FUNCTIONS, INDIRECT),
        ("", REVERSE),
        (&printing, PRINT),
        ("", TENSORS),
        (
            ".extern .func (.param .b64 p) malloc(.param .b64 n); .extern .func free(.param .b64 p);",
            WAITING,
        ),
        ("", ARITHMETIC),
    ];
    let seeds = seeds.map(|(declarations, body)| module(declarations, body));
    let seeds = seeds.each_ref().map(|text| pieces(text));
    let words: Vec<_> =
        seeds.iter().flatten().copied().filter(|piece| !piece.trim().is_empty()).collect();
    let extra: Vec<_> = EXTRA.split_whitespace().collect();
    // A word is most often replaced by one of its own sort, so that many mutations get as far as running.
    let sort = |word: &str| {
        word.chars().next().map(|c| {
            if c.is_ascii_digit() {
                '0'
            } else if c.is_alphabetic() {
                'a'
            } else {
                c
            }
        })
    };

    let cases = std::env::var("PTX_FUZZ_CASES").map_or(30_000, |cases| cases.parse().unwrap());
    let (mut loaded, mut faulted) = (0, 0);
    for case in 0..cases {
        let mut dice = fastrand::Rng::with_seed(case);
        let mut text = seeds[dice.usize(..seeds.len())].clone();
        for _ in 0..dice.usize(1..4) {
            let (at, other) = (dice.usize(..text.len()), dice.usize(..text.len()));
            let from = if dice.bool() { &words } else { &extra };
            let mut picks = std::iter::repeat_with(|| from[dice.usize(..from.len())]).take(100);
            let (any, similar) =
                (picks.next().unwrap(), picks.find(|word| sort(word) == sort(text[at])));
            match dice.u8(..12) {
                0 => drop(text.remove(at)),
                1 => text.insert(at, any),
                2 => text.swap(at, other),
                3 => text[at] = any,
                _ => text[at] = similar.unwrap_or(text[at]),
            }
        }
        let text = text.concat();
        let attempt = std::panic::catch_unwind(|| {
            let (shuffle, goes_on) = ((case % 2 == 0).then_some(case), case % 4 < 3);
            let setup = Setup {
                shuffle,
                goes_on,
                unset: 5..9,
                limit: 100_000,
                ..Setup::new(1 + case as u32 % 3 / 2, 40)
            };
            if let Ok(module) = anabranch_ptx::Module::parse(text.clone()) {
                drop((module.written_parameters("k"), module.with_coherent_loads("k")));
            }
            load(&text).ok().map(|kernel| setup.launch(&kernel).is_err())
        });
        let outcome = attempt.unwrap_or_else(|_| panic!("case {case}:\n{text}"));
        loaded += u64::from(outcome.is_some());
        faulted += u64::from(outcome == Some(true));
    }
    println!("of {cases} mutations {loaded} loaded, and {faulted} of those faulted");
    assert!(loaded > cases / 10 && faulted > cases / 200);
}
