//! The mistakes that the CPU catches when it runs a kernel's code for the GPU.

use anabranch::{
    BlockSet, CpuChecks, CpuKernels, Device, DeviceSelector, Error, ErrorKind, Grid, In, InPaged,
    InTable, KernelMistake, Out, OutPaged, Result,
};

use crate::common::{cpu, cpu_with_ptx, device_with, fails, read};

/// Copies one word from `x[from]` to `y[to]`.
const MOVE: &str = "
.version 7.0
.target sm_52
.address_size 64
.visible .entry move(.param .u64 x, .param .s32 from, .param .u64 y, .param .s32 to) {
    .reg .b32 %i, %word; .reg .b64 %p;
    ld.param.u64 %p, [x]; ld.param.s32 %i, [from]; mad.wide.s32 %p, %i, 4, %p; ld.u32 %word, [%p];
    ld.param.u64 %p, [y]; ld.param.s32 %i, [to]; mad.wide.s32 %p, %i, 4, %p; st.u32 [%p], %word;
}";

/// Stores to the address at the start of `table`, so only a launch shows what it writes.
const INDIRECT: &str = "
.version 7.0
.target sm_52
.address_size 64
.visible .entry indirect(.param .u64 table) {
    .reg .b64 %p;
    ld.param.u64 %p, [table]; ld.u64 %p, [%p]; st.u32 [%p + 8], 1;
}";

#[track_caller]
fn caught(error: &Error) -> (KernelMistake, Option<usize>, Option<i64>) {
    let ErrorKind::KernelFault { mistake, parameter, offset, .. } = error.kind() else {
        panic!("{error}")
    };
    (*mistake, *parameter, *offset)
}

#[test]
fn an_overrun_of_a_view_is_an_error_eagerly_and_in_a_graph() -> Result<()> {
    for in_graph in [false, true] {
        let device = cpu();
        let (kernel, s) = (
            device.kernel::<(In<i32>, i32, Out<i32>, i32)>("move").ptx(MOVE).load()?,
            device.streams().compute(),
        );
        let (x, mut y) = (s.full(1, 7)?, s.zeros(2048)?);
        let mut launch = |s: &anabranch::Stream, to| {
            // SAFETY: this device checks each access.
            unsafe { s.launch(&kernel, Grid::linear(1, 1), (&x, 0, &mut y.slice_mut(..1024)?, to)) }
        };
        launch(&s, 1023)?;
        s.synchronize()?;
        assert_eq!(device.counters().thread_instructions, 8);
        match in_graph {
            true => s.replay(&device.capture(|s| launch(s, 1024))?)?,
            false => launch(&s, 1024)?,
        }
        let error = fails(
            s.synchronize(),
            "kernel move failed: a write of 4 bytes at offset 4096 of parameter 2, which has 4096 bytes, \
             in thread [0, 0, 0] of block [0, 0, 0], at PTX line 8",
        );
        assert_eq!(caught(&error), (KernelMistake::OutOfBounds, Some(2), Some(4096)));
        fails(s.zeros::<i32>(1), "kernel move failed");
    }
    Ok(())
}

#[test]
fn a_paged_operand_is_checked_against_the_blocks_of_each_replay() -> Result<()> {
    let cases = [
        (
            0,
            9,
            KernelMistake::OutOfBounds,
            "offset 0 of parameter 0, which was not given its block 0",
        ),
        (
            5,
            99,
            KernelMistake::OutOfBounds,
            "offset 396 of parameter 2, which was not given its block 24",
        ),
        (
            5,
            7,
            KernelMistake::ReadOnly,
            "offset 28 of parameter 2, which may only be read in its block 1",
        ),
    ];
    for (from, to, mistake, text) in cases {
        let device = cpu();
        let kernel =
            device.kernel::<(InPaged<i32>, i32, OutPaged<i32>, i32)>("move").ptx(MOVE).load()?;
        let s = device.streams().compute();
        let (x, mut y, mut set) = (s.full(100, 7)?, s.zeros(100)?, BlockSet::new());
        let graph = device.capture(|s| {
            let arguments = (&set.of(&x, 4)?, from, &mut set.of_mut(&mut y, 4)?, to);
            // SAFETY: this device checks each access.
            unsafe { s.launch(&kernel, Grid::linear(1, 1), arguments) }
        })?;
        set.assign([from as u32 / 4], [to as u32 / 4])?;
        s.replay(&graph)?;
        assert_eq!(read(&s, &y)[to as usize], 7);
        set.assign([1], [2])?;
        s.replay(&graph)?;
        assert_eq!(caught(&fails(s.synchronize(), text)).0, mistake);
    }
    Ok(())
}

#[test]
fn the_setting_finds_a_write_through_a_read_that_the_rust_body_hides() -> Result<()> {
    let run = |device: Device| {
        let kernel = device.kernel::<(InTable<i32>,)>("indirect").ptx(INDIRECT).cpu(|_| {});
        let (kernel, s) = (kernel.load()?, device.streams().compute());
        let mut y = s.zeros(4)?;
        let table = s.pointer_table([y.slice_mut(1..)?])?;
        // SAFETY: this device runs a Rust body, or checks each access.
        unsafe { s.launch(&kernel, Grid::linear(1, 1), (&table,))? };
        s.synchronize()
    };
    run(device_with(|config| {
        (config.device, config.cpu_kernels) = (DeviceSelector::Cpu, CpuKernels::Rust)
    }))?;
    assert_eq!(
        caught(&fails(run(cpu_with_ptx()), "may only be read")),
        (KernelMistake::ReadOnly, Some(0), Some(8))
    );
    Ok(())
}

/// Runs `body`, on line 4 of a kernel, in two blocks of 64 threads. `x` and `y` have 128 elements, and
/// `rows` has two targets of 8.
fn run(device: &Device, body: &str) -> Result<Vec<i32>> {
    let source = format!(
        "#include <assert.h>\nextern \"C\" __global__ void planted(int* x, int* y, int** rows) {{
            __shared__ int cells[64]; int t = threadIdx.x, i = blockIdx.x * 64 + t;
            {body}
        }}"
    );
    let kernel =
        device.kernel::<(In<i32>, Out<i32>, InTable<i32>)>("planted").cuda(&source).load()?;
    let s = device.streams().compute();
    let (x, mut y, mut first, mut second) =
        (s.full(128, 1)?, s.zeros(128)?, s.zeros(8)?, s.zeros(8)?);
    let rows = s.pointer_table([first.view_mut(), second.view_mut()])?;
    // SAFETY: this device checks each access.
    unsafe { s.launch(&kernel, Grid::linear(128, 64), (&x, &mut y, &rows))? };
    s.to_vec(&y)?.wait()
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_each_kind_of_mistake_is_blamed_on_its_line() {
    use KernelMistake::{Assertion, Misaligned, OutOfBounds, Race, ReadOnly, Unset};
    for (body, mistake, text) in [
        (
            "y[i + 1] = x[i];",
            OutOfBounds,
            "offset 512 of parameter 1, which has 512 bytes, in thread [63, 0, 0] of block [1, 0, 0]",
        ),
        ("y[i] = x[i - 1];", OutOfBounds, "a read of 4 bytes at offset -4 of parameter 0"),
        ("y[i] = rows[1][8];", OutOfBounds, "offset 32 of item 1 of parameter 2"),
        ("y[i] = rows[2][0];", OutOfBounds, "offset 16 of parameter 2"),
        (
            "cells[t + 1] = t; __syncthreads(); y[i] = cells[1];",
            OutOfBounds,
            "offset 256 of the shared variable",
        ),
        ("(x[0] ? x : y)[i] = 2;", ReadOnly, "of parameter 0, which may only be read"),
        ("atomicAdd(rows[0], 1);", ReadOnly, "of item 0 of parameter 2"),
        ("*(int4*)(y + 1) = *(int4*)x;", Misaligned, "16 bytes at offset 4 of parameter 1"),
        ("if (t < 16) y[i] = __shfl_sync(0xffff, t, 20) + 1;", Unset, "shuffle"),
        ("y[0] += t;", Race, "parameter 1"),
        ("cells[t] = t; y[i] = cells[63 - t];", Race, "cells"),
        ("if (t < 32) cells[t] = t; __syncthreads(); if (cells[t]) y[i] = 1;", Unset, "cells"),
        ("assert(x[i] == 2);", Assertion, "the assertion `x[i] == 2`"),
    ] {
        let error = fails(run(&cpu(), body), text);
        assert_eq!(caught(&error).0, mistake, "{error}");
        assert!(error.to_string().contains("at <source>:4"), "{error}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_the_hostile_schedule_shows_a_missing_barrier() -> Result<()> {
    let is_right = |seed, barrier| -> Result<bool> {
        let device = device_with(|config| {
            (config.device, config.hostile_schedule) = (DeviceSelector::Cpu, seed);
            config.cpu_checks = CpuChecks::BOUNDS;
        });
        Ok(run(&device, &format!("cells[t] = 5; {barrier} y[i] = cells[t % 32];"))? == [5; 128])
    };
    assert!(is_right(None, "")?);
    let mut shown = 0;
    for seed in 0..6 {
        assert!(is_right(Some(seed), "__syncthreads();")?);
        shown += usize::from(!is_right(Some(seed), "")?);
    }
    assert!(shown > 0);
    Ok(())
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_textures_are_refused_at_load_by_name_and_line() {
    let error =
        fails(run(&cpu(), "y[i] = tex1Dfetch<int>(x[0], i);"), "cannot be loaded: <source>:4");
    assert!(
        matches!(error.kind(), ErrorKind::Unsupported { reason, .. } if reason.contains("tex"))
    );
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_kernels_share_the_heap_of_their_device() -> Result<()> {
    let source = r#"
        extern "C" __global__ void make(int** p) { *p = (int*)malloc(4), **p = 7; }
        extern "C" __global__ void take(int** p) { int* old = *p; *p = (int*)(size_t)*old, free(old); }"#;
    let s = cpu().streams().compute();
    let mut p = s.alloc::<usize>(1)?;
    for name in ["make", "take"] {
        let kernel = s.device().kernel::<(Out<usize>,)>(name).cuda(source).load()?;
        // SAFETY: this device checks each access.
        unsafe { s.launch(&kernel, Grid::linear(1, 1), (&mut p,))? };
    }
    assert_eq!(read(&s, &p), [7]);
    Ok(())
}

/// Runs PTX with this body in one block, on `x` and `y`, which are neighbours with a zero for each thread.
/// `%x` and `%y` have their addresses, `%own` the thread's element of `y`, and `%t` its number. The body is on line 6.
fn run_ptx(device: &Device, threads: usize, body: &str) -> Result<Vec<u32>> {
    let ptx = format!(
        ".version 8.1\n.target sm_90\n.address_size 64
        .visible .entry _Z7plantedPjS_(.param .u64 x, .param .u64 y) {{ .reg .pred %p; .reg .b32 %t, %a, %b; .reg .b64 %x, %y, %own;
        ld.param.u64 %x, [x]; ld.param.u64 %y, [y]; mov.u32 %t, %tid.x; mad.wide.u32 %own, %t, 4, %y;
        {body}\n}}"
    );
    let kernel = device.kernel::<(Out<u32>, Out<u32>)>("_Z7plantedPjS_").ptx(&ptx).load()?;
    let s = device.streams().compute();
    let mut x = anabranch::OwnedViewMut::from(s.zeros::<u32>(2 * threads)?);
    let mut y = x.split_off(threads)?;
    // SAFETY: the CPU checks each access, and a GPU is given only sound kernels.
    unsafe { s.launch(&kernel, Grid::linear(threads, threads), (&mut x, &mut y))? };
    s.to_vec(&y)?.wait()
}

#[test]
fn a_lost_update_is_a_race_unless_that_check_is_off() -> Result<()> {
    let body = "ld.global.u32 %a, [%y]; add.u32 %a, %a, 1;\nst.global.u32 [%y], %a;";
    let with = |races| {
        device_with(|config| {
            (config.device, config.cpu_checks.races) = (DeviceSelector::Cpu, races)
        })
    };
    let error = fails(run_ptx(&with(true), 256, body), "kernel planted failed");
    assert_eq!(caught(&error), (KernelMistake::Race, Some(1), Some(0)));
    assert!(["PTX line 6", "PTX line 7"].iter().all(|line| error.to_string().contains(line)));
    assert!((1..=256).contains(&run_ptx(&with(false), 256, body)?[0]));
    Ok(())
}

#[test]
fn an_overrun_into_a_neighbour_is_caught_however_the_address_was_made() {
    for body in [
        "st.global.u32 [%own], 1; mov.b64 %own, %x; st.global.u32 [%own + 4], 1;",
        "mov.b64 {%a, %b}, %x; add.cc.u32 %a, %a, 4; addc.u32 %b, %b, 0; mov.b64 %own, {%a, %b}; st.global.u32 [%own], 1;",
    ] {
        let error = fails(run_ptx(&cpu(), 1, body), "PTX line 6");
        assert_eq!(caught(&error), (KernelMistake::OutOfBounds, Some(0), Some(4)), "{body}");
    }
}

#[test]
fn a_shuffle_from_outside_its_mask_is_a_mistake_only_if_the_value_is_used() -> Result<()> {
    let shuffle = "setp.ge.u32 %p, %t, 16; @%p ret; shfl.sync.down.b32 %a, %t, 8, 31, 0xffff;";
    let store = "add.u32 %a, %a, 1; st.global.u32 [%own], %a;";
    let unused = format!("{shuffle} setp.ge.u32 %p, %t, 8; @%p ret; {store}");
    assert_eq!(run_ptx(&cpu(), 32, &unused)?[..9], [9, 10, 11, 12, 13, 14, 15, 16, 0]);
    let error = fails(run_ptx(&cpu(), 32, &format!("{shuffle} {store}")), "PTX line 6");
    assert_eq!(caught(&error).0, KernelMistake::Unset);
    Ok(())
}

/// On a GPU this needs compute capability 9.0.
#[test]
fn legal_code_gives_the_same_bits_on_either_device() -> Result<()> {
    let device = crate::common::device();
    let early_exit = ".shared .align 4 .b32 cell; setp.ge.u32 %p, %t, 40; @%p ret; setp.eq.u32 %p, %t, 39;
        @%p st.shared.u32 [cell], 5; bar.sync 0; ld.shared.u32 %a, [cell]; st.global.u32 [%own], %a;";
    assert_eq!(run_ptx(&device, 64, early_exit)?, [&[5; 40][..], &[0; 24]].concat());
    // `%a` starts as a zero that no compiler can know.
    for (body, bits) in [
        ("add.f32 %a, %a, 0f7F800000; sub.f32 %a, %a, %a;", 0x7fff_ffff),
        ("mul.f32 %a, %a, 0f7F800000;", 0x7fff_ffff),
        ("add.f32 %a, %a, 0fBF800000; sqrt.rn.f32 %a, %a;", 0x7fff_ffff),
        (
            "add.s32 %b, %a, 70000; add.s32 %a, %a, -5; cvt.pack.sat.s16.s32 %a, %b, %a;",
            0x7fff_fffb,
        ),
        (
            "createpolicy.fractional.L2::evict_last.b64 %y, 1.0;
            ld.global.L1::evict_last.L2::cache_hint.u32 %a, [%x], %y; add.u32 %a, %a, 3;",
            3,
        ),
    ] {
        let body = format!("ld.global.u32 %a, [%x]; {body} st.global.u32 [%own], %a;");
        assert_eq!(run_ptx(&device, 1, &body)?, [bits], "{body}");
    }
    let pairs = "mov.b32 %a, 0f3F800000; mov.b32 %b, 0f40000000; atom.global.add.v2.f32 {%a, %b}, [%y], {%a, %b};";
    assert_eq!(run_ptx(&device, 2, pairs)?, [2f32, 4.0].map(f32::to_bits));
    Ok(())
}
