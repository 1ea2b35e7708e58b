//! How the CPU follows unset values from one operation to the next, and catches their results at the host.

use anabranch::{
    Array, AsView, AsViewMut, Attention, AttentionInputs, BlockSet, Broadcast, Communicator,
    CommunicatorId, Config, Conv2d, CpuChecks, CpuKernels, Device, DeviceSelector, ErrorKind, Grid,
    In, Kernel, KernelMistake, Layout, Matmul, Out, OutPaged, Resize, Result, Stream,
};

use crate::common::{
    MIB, cpu_with_ptx, fails, let_others_run, mapping_device, read, stall, streams,
};

/// Each thread sets its word of `y` to that of `x`, plus 1.
const NEXT: &str = "
.version 7.0
.target sm_52
.address_size 64
.visible .entry next(.param .u64 x, .param .u64 y) {
    .reg .b32 %t, %word; .reg .b64 %x, %y;
    ld.param.u64 %x, [x]; ld.param.u64 %y, [y]; mov.u32 %t, %tid.x;
    mad.wide.u32 %x, %t, 4, %x; ld.global.u32 %word, [%x];
    add.u32 %word, %word, 1; mad.wide.u32 %y, %t, 4, %y; st.global.u32 [%y], %word;
}";

type Next = Kernel<(In<i32>, Out<i32>)>;

/// A CPU device that has not loaded any PTX.
fn plain_cpu(edit: impl FnOnce(&mut Config)) -> Device {
    mapping_device(|config| {
        (config.device, config.cpu_kernels) = (DeviceSelector::Cpu, CpuKernels::Rust);
        config.cpu_checks = CpuChecks::ALL;
        edit(config);
    })
}

fn load(device: &Device) -> Next {
    device.kernel("next").ptx(NEXT).load().unwrap()
}

/// A stream of a new device that has loaded a kernel, and so reports unset values.
fn checking() -> Stream {
    load(&plain_cpu(|_| {})).device().streams().compute()
}

fn next(s: &Stream, x: &impl AsView<i32>, y: &mut impl AsViewMut<i32>) -> Result<()> {
    let len = x.as_view().len();
    // SAFETY: this device checks each access.
    unsafe { s.launch(&load(s.device()), Grid::linear(len, len), (x, y)) }
}

/// Computes from each element, and downloads the results.
fn used(s: &Stream, x: &impl AsView<i32>) -> Result<Vec<i32>> {
    let mut y = s.duplicate(x)?;
    s.add_scalar(&mut y, 0)?;
    s.to_vec(&y)?.wait()
}

/// The offset in an error for an unset value, whose message has this text.
#[track_caller]
fn caught<T>(result: Result<T>, text: &str) -> i64 {
    match fails(result, text).kind() {
        ErrorKind::KernelFault { mistake: KernelMistake::Unset, offset: Some(at), .. } => *at,
        other => panic!("{other}"),
    }
}

/// An array of `len` elements, of which only the first are `set` to `value`.
fn partly<T: anabranch::Pod>(s: &Stream, len: usize, set: usize, value: T) -> Result<Array<T>> {
    let mut array = s.alloc(len)?;
    s.fill(&mut array.slice_mut(..set)?, value).map(|()| array)
}

#[test]
fn a_kernel_s_result_from_a_new_array_is_caught_with_the_line_of_the_read() -> Result<()> {
    let s = plain_cpu(|_| {}).streams().compute();
    // The array is older than the device's first kernel.
    let (x, mut y) = (partly(&s, 8, 5, 1)?, s.alloc(8)?);
    s.synchronize()?;
    next(&s, &x, &mut y)?;
    assert_eq!(read(&s, &x)[..5], [1; 5]);
    assert_eq!(read(&s, &y.slice(..5)?), [2; 5]);
    let error = fails(s.download(&y.slice(2..)?, &mut [0; 6]), "a fill, an upload or a store");
    let ErrorKind::KernelFault { kernel, mistake, offset, line, .. } = error.kind() else {
        panic!("{error}")
    };
    assert_eq!((&**kernel, *mistake, *offset), ("next", KernelMistake::Unset, Some(20)), "{error}");
    assert_eq!(line.as_deref(), Some("PTX line 8"), "{error}");
    Ok(())
}

#[test]
fn nothing_is_reported_without_ptx_or_without_the_check() -> Result<()> {
    let s = plain_cpu(|_| {}).streams().compute();
    assert_eq!(used(&s, &s.alloc(4)?)?.len(), 4);
    let s = plain_cpu(|config| config.cpu_checks.unset = false).streams().compute();
    let mut y = s.alloc(4)?;
    next(&s, &s.alloc(4)?, &mut y)?;
    assert_eq!(used(&s, &y)?.len(), 4);
    let s = plain_cpu(|config| config.cpu_kernels = CpuKernels::Ptx).streams().compute();
    assert_eq!(caught(used(&s, &partly(&s, 4, 3, 0)?), "kernel add_scalar"), 12);
    Ok(())
}

#[test]
fn all_the_ways_of_writing_an_array_set_it() -> Result<()> {
    let s = checking();
    let body = s.device().kernel::<(Out<i32>,)>("sevens").cpu(|(x,)| x.fill(7)).load()?;
    let write_sevens = |x: *mut i32| {
        // SAFETY: each caller has the four elements to itself.
        unsafe { x.cast::<[i32; 4]>().write([7; 4]) }
    };
    let alone =
        Communicator::builder().join(s.device(), 0, 1, &CommunicatorId::new(s.device())?)?;
    type Way<'a> = &'a dyn Fn(&mut Array<i32>) -> Result<()>;
    let ways: [Way; 9] = [
        &|x| s.all_gather(&alone, &s.full(4, 7)?, x),
        &|x| s.fill(x, 7),
        &|x| s.upload(&[7; 4], x),
        &|x| next(&s, &s.full(4, 6)?, x),
        &|x| s.host_function("sevens", x, |x| x.fill(7)),
        // SAFETY: the body is safe code.
        &|x| unsafe { s.launch(&body, Grid::linear(1, 1), (x,)) },
        // SAFETY: the code writes only its operand.
        &|x| unsafe {
            s.foreign("sevens", x, |_, x| {
                write_sevens(x);
                Ok(())
            })
        },
        &|x| s.lend(x).and_then(|loan| s.synchronize().map(|()| write_sevens(loan.as_ptr()))),
        &|x| {
            let mut pinned = s.device().pinned(4)?;
            pinned.write()?.fill(7);
            s.copy(&pinned, x)
        },
    ];
    for way in ways {
        // The array holds what was computed from unset values, too.
        let mut x = s.alloc(4)?;
        s.add_scalar(&mut x.slice_mut(2..)?, 1)?;
        way(&mut x)?;
        assert_eq!(used(&s, &x)?, [7; 4]);
    }
    Ok(())
}

#[test]
fn pinned_and_wrapped_memory_keeps_no_marks() -> Result<()> {
    let s = checking();
    let (mut pinned, mut values) = (s.device().pinned::<i32>(4)?, vec![0; 4]);
    s.copy(&s.alloc(4)?, &mut pinned)?;
    pinned.write()?.fill(3);
    assert_eq!(used(&s, &pinned)?, [3; 4]);
    // SAFETY: the vector's elements stay in place, and nothing else uses them.
    let mut wrapped = unsafe { s.wrap(values.as_mut_ptr(), 4, values)? };
    next(&s, &s.alloc(4)?, &mut wrapped)?;
    assert_eq!(used(&s, &wrapped)?.len(), 4);
    Ok(())
}

#[test]
fn each_kind_of_copy_keeps_the_marks() -> Result<()> {
    type Copy = fn(&Stream, Array<i32>) -> Result<Array<i32>>;
    let copies: [(Copy, i64); 5] = [
        (|s, x| s.duplicate(&x), 12),
        (|s, mut x| s.resize(&mut x, 6, Resize::Kept).map(|()| x), 12),
        (|s, mut x| s.copy_blocks_within(&mut x, 2, &[(1, 0)]).map(|()| x), 4),
        (
            |s, x| {
                let mut y = s.zeros(8)?;
                s.copy_blocks(&x, &mut y, 2, &[(0, 0), (1, 3)]).map(|()| y)
            },
            28,
        ),
        (
            |s, x| {
                // The other device is the one that copies, in both directions.
                let other = plain_cpu(|_| {}).streams().compute();
                let (mut there, mut back) = (other.alloc(4)?, s.zeros(4)?);
                s.copy(&x, &mut there).and_then(|()| s.copy(&there, &mut back)).map(|()| back)
            },
            12,
        ),
    ];
    for (copy, offset) in copies {
        for is_computed in [false, true] {
            let s = checking();
            let mut x = partly(&s, 4, 3, 1)?;
            if is_computed {
                next(&s, &s.duplicate(&x)?, &mut x)?;
            }
            let origin = if is_computed { "kernel next" } else { "kernel add_scalar" };
            assert_eq!(caught(used(&s, &copy(&s, x)?), origin), offset);
        }
    }
    Ok(())
}

#[test]
fn each_way_to_the_host_is_watched() -> Result<()> {
    type Way = fn(&Stream, &Array<i32>) -> Result<()>;
    let ways: [(Way, &str); 6] = [
        (|s, x| s.copy(x, &mut s.device().pinned(4)?), "an array that is copied"),
        (|s, x| s.copy(x, &mut checking().device().pinned(4)?), "an array that is copied"),
        (|s, x| s.copy_blocks(x, &mut s.device().pinned(2)?, 2, &[(1, 0)]), "that is copied"),
        (|s, x| s.host_function("look", x, |_| {}), "operand 0 of host function look"),
        (|s, x| next(s, x, &mut s.device().pinned(4)?), "parameter 1 of kernel next, which is"),
        (|s, x| s.replay(&s.device().capture(|s| s.host_function("f", x, |_| {}))?), "function f"),
    ];
    for (way, text) in ways {
        let s = checking();
        let mut x = partly(&s, 4, 3, 1)?;
        s.add_scalar(&mut x, 1)?;
        assert_eq!(caught(way(&s, &x).and_then(|()| s.synchronize()), text), 12);
    }
    Ok(())
}

#[test]
fn a_download_in_pieces_gives_the_offset_in_the_array() -> Result<()> {
    let (s, len) = (checking(), 2 * MIB);
    let mut x = partly(&s, len, len - 1, 1)?;
    s.add_scalar(&mut x, 1)?;
    assert_eq!(caught(s.download(&x, &mut vec![0; len]), "reached the host"), 4 * len as i64 - 4);
    Ok(())
}

#[test]
fn a_reused_block_is_unset_only_for_its_new_owner() -> Result<()> {
    let device = checking().device().clone();
    let [a, b] = streams(&device);
    let (mut kept, mut first, mut old) = (a.alloc(4)?, b.alloc(4)?, a.alloc::<i32>(4)?);
    let stalled = stall(&a);
    a.fill(&mut old, 1)?;
    a.copy(&old, &mut kept)?;
    drop(old);
    b.copy(&a.alloc::<i32>(4)?, &mut first)?;
    // The other stream is waiting, so the new array has the old one's block.
    let_others_run();
    assert!(!b.is_idle()?);
    drop(stalled);
    assert_eq!(used(&a, &kept)?, [1; 4]);
    assert_eq!(caught(used(&b, &first), "unset"), 0);
    Ok(())
}

#[test]
fn a_loop_that_is_replayed_gets_unset_arrays_in_each_pass() -> Result<()> {
    let s = checking();
    let mut total = s.zeros::<i32>(4)?;
    let mut pass = |set| -> Result<()> {
        for _ in 0..8 {
            let mut x = partly(&s, 4, set, 1)?;
            s.add_scalar(&mut x, 1)?;
            s.copy(&x, &mut total)?;
        }
        s.to_vec(&total)?.wait().map(|total| assert_eq!(total, [2; 4]))
    };
    let is_batching = s.device().config().auto_graphs && !s.device().config().check_kernels;
    for passes in 0.. {
        pass(4)?;
        if !is_batching || s.device().counters().replayed > 100 {
            break;
        }
        assert!(passes < 100_000, "the loop is never replayed");
    }
    assert_eq!(caught(pass(3), "unset"), 12);
    Ok(())
}

#[test]
fn what_an_array_gains_by_growing_is_unset() -> Result<()> {
    let s = checking();
    let mut x = s.alloc_growable::<i32>(3, MIB)?;
    s.fill(&mut x, 1)?;
    s.grow(&mut x, 5)?;
    s.fill(&mut x.slice_mut(3..4)?, 2)?;
    assert_eq!(used(&s, &x.slice(..4)?)?, [1, 1, 1, 2]);
    assert_eq!(caught(used(&s, &x), "unset"), 16);
    Ok(())
}

#[test]
fn a_graph_s_temporary_is_unset_although_an_earlier_one_had_its_place() -> Result<()> {
    let s = checking();
    let mut y = s.zeros::<i32>(4)?;
    let graph = s.device().capture(|s| {
        s.copy(&s.full(4, 1)?, &mut y)?;
        let mut second = s.alloc(4)?;
        s.copy(&y.slice(..1)?, &mut second.slice_mut(..1)?)?;
        s.copy(&y.slice(1..3)?, &mut second.slice_mut(1..3)?)?;
        s.copy(&second, &mut y)
    })?;
    for _ in 0..50 {
        s.replay(&graph)?;
        assert_eq!(used(&s, &y.slice(..3)?)?, [1; 3]);
    }
    assert_eq!(caught(used(&s, &y), "unset"), 12);
    Ok(())
}

#[test]
fn other_code_sets_only_the_blocks_that_each_replay_writes() -> Result<()> {
    let s = checking();
    let body = s.device().kernel::<(OutPaged<i32>,)>("nothing").cpu(|_| {}).load()?;
    let (mut x, mut y, mut set) = (s.alloc::<i32>(6)?, s.alloc::<i32>(6)?, BlockSet::new());
    let graph = s.device().capture(|s| {
        s.host_function("nothing", &mut set.of_mut(&mut x, 2)?, |_| {})?;
        // SAFETY: the body is safe code.
        unsafe { s.launch(&body, Grid::linear(1, 1), (&mut set.of_mut(&mut y, 2)?,)) }
    })?;
    for block in [0, 1] {
        set.assign([2], [block])?;
        s.replay(&graph)?;
    }
    used(&s, &x.slice(..4)?).and(used(&s, &y.slice(..4)?))?;
    s.copy(&y.slice(..5)?, &mut x.slice_mut(..5)?)?;
    assert_eq!(caught(used(&s, &x), "unset"), 16);
    Ok(())
}

/// Checks that the first `set` results of `compute` may be downloaded, and that the next is blamed on `origin`.
#[track_caller]
fn first_spoilt(set: usize, origin: &str, compute: impl Fn(&Stream) -> Result<Array<f32>>) {
    let s = checking();
    let results = compute(&s).unwrap();
    assert!(read(&s, &results.slice(..set).unwrap()).iter().all(|x| x.is_finite()));
    assert_eq!(caught(s.to_vec(&results).and_then(|all| all.wait()), origin), 4 * set as i64);
}

#[test]
fn unset_padding_spoils_only_its_own_results() {
    first_spoilt(2 * 4, "`a` by kernel matmul", |s| {
        let (a, b, mut c) = (partly(s, 3 * 5, 2 * 5, 1.0)?, s.zeros(5 * 4)?, s.alloc(3 * 4)?);
        s.matmul(&Matmul::new(3, 4, 5), &a, &b, &mut c).map(|()| c)
    });
    first_spoilt(3, "`c`", |s| {
        let (a, mut c) = (s.zeros(4)?, partly(s, 4, 3, 1.0)?);
        s.matmul(&Matmul::new(2, 2, 2).scaled(1.0, 1.0), &a, &a, &mut c).map(|()| c)
    });
    first_spoilt(2 * 9, "the input by kernel conv2d", |s| {
        let conv = Conv2d::new([2, 1, 3, 3], [2, 1, 3, 3]).padding([1; 2]);
        let (x, w, mut y) = (partly(s, 18, 9, 1.0)?, s.zeros(18)?, s.alloc(36)?);
        s.conv2d(&conv, &x, &w, &mut y).map(|()| y)
    });
    for (layout, set) in [(Layout::Nchw, 3 * 4 + 2 * 4), (Layout::Nhwc, 2 * 3 * 4 - 1)] {
        first_spoilt(2, "kernel conv2d_backward_bias", |s| {
            let conv = Conv2d::new([2, 1, 2, 2], [3, 1, 1, 1]).layout(layout);
            let (dy, mut db) = (partly(s, 2 * 3 * 4, set, 1.0)?, s.alloc(3)?);
            s.conv2d_backward_bias(&conv, &dy, &mut db).map(|()| db)
        });
    }
    first_spoilt(2 * 4, "`b` by kernel add_broadcast", |s| {
        let (mut a, b) = (s.zeros(3 * 4)?, partly(s, 3, 2, 1.0)?);
        s.add_broadcast_assign(&Broadcast::new(&[3, 4], &[3, 1]), &mut a, &b).map(|()| a)
    });
    first_spoilt(2, "the keys by kernel attention", |s| {
        // Each sequence has two keys of which one is used, and only the very first is set.
        let (q, k, v) = (s.zeros(2 * 2)?, partly(s, 2 * 2 * 2, 2, 1.0)?, s.zeros(2 * 2 * 2)?);
        let (lens, mut out) = (s.full(2, 1)?, s.alloc(2 * 2)?);
        let inputs = AttentionInputs::new(&q, &k, &v).key_lens(&lens);
        s.attention(&Attention::new([2, 1, 1, 2], 2), inputs, &mut out).map(|()| out)
    });
    first_spoilt(1, "the table of pages", |s| {
        let (q, cache, table) = (s.zeros(2)?, s.zeros(1)?, partly(s, 2, 1, 0)?);
        let (inputs, mut out) = (AttentionInputs::new(&q, &cache, &cache), s.alloc(2)?);
        s.attention(&Attention::new([2, 1, 1, 1], 1), inputs.pages(1, &table), &mut out)?;
        Ok(out)
    });
}

#[test]
fn an_integer_that_is_multiplied_by_zero_has_no_effect() -> Result<()> {
    let s = checking();
    let (a, b) = (s.array_from(&[2, 0, 2, 1])?, partly::<i8>(&s, 2, 1, 3)?);
    let mut c = s.alloc(2)?;
    s.matmul_i8(&Matmul::new(2, 1, 2), &a, &b, &mut c)?;
    assert_eq!(read(&s, &c.slice(..1)?), [6]);
    assert_eq!(caught(s.to_vec(&c).and_then(|c| c.wait()), "`b` by kernel matmul"), 4);
    Ok(())
}

#[test]
fn the_least_element_depends_on_all() -> Result<()> {
    let s = checking();
    let x = partly(&s, 4, 3, 5)?;
    assert_eq!(s.min(&x.slice(..3)?)?.wait()?, Some(5));
    assert_eq!(caught(s.min(&x).and_then(|least| least.wait()), "kernel min"), 0);
    Ok(())
}

#[test]
fn watching_kernels_reads_unset_operands_without_a_report() -> Result<()> {
    for kernels in [CpuKernels::Rust, CpuKernels::Ptx] {
        let device = plain_cpu(|one| (one.check_kernels, one.cpu_kernels) = (true, kernels));
        let s = device.streams().compute();
        let mut y = s.alloc(4)?;
        next(&s, &partly(&s, 4, 3, 1)?, &mut y)?;
        assert_eq!(read(&s, &y.slice(..3)?), [2; 3]);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_a_gpu_counts_as_the_host_for_the_unset_values_of_the_cpu() -> Result<()> {
    let (gpu, s) = (crate::common::gpu().streams().compute(), cpu_with_ptx().streams().compute());
    let (mut there, mut x) = (gpu.alloc::<i32>(4)?, s.alloc(4)?);
    s.copy(&x, &mut there)?;
    s.copy(&there.slice(..3)?, &mut x.slice_mut(..3)?)?;
    s.add_scalar(&mut x, 1)?;
    s.copy(&x.slice(..3)?, &mut there.slice_mut(..3)?).and_then(|()| s.synchronize())?;
    let copied = s.copy(&x, &mut there).and_then(|()| s.synchronize());
    fails(copied, "from an unset value has reached the host, at offset 12");
    fails(gpu.synchronize(), "from an unset value");
    Ok(())
}
