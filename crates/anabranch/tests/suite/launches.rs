//! Cooperative, clustered and early launches, and tensor maps. A GPU needs compute capability 9.0.

use anabranch::{
    CpuKernels, Device, ErrorKind, Grid, In, InMap, Kernel, KernelBuilder, Out, OutMap, Result,
    Stream, TensorMap,
};

use crate::common::{cpu, device_with, fails, let_others_run, read, stall, streams};

const SOURCE: &str = include_str!("launches.cu");

fn device() -> Device {
    device_with(|config| config.cpu_kernels = CpuKernels::Rust)
}

fn named<'a>(device: &'a Device, name: &'a str) -> KernelBuilder<'a, (Out<i32>,)> {
    device.kernel(name).cuda(SOURCE)
}

/// `[0, 10, 20, 30]` after so many launches with a block for each. A graph must give the same.
fn after(kernel: &Kernel<(Out<i32>,)>, launches: usize) -> Result<Vec<i32>> {
    let s = kernel.device().streams().compute();
    let (mut x, mut y) = (s.array_from(&[0, 10, 20, 30])?, s.array_from(&[0, 10, 20, 30])?);
    // SAFETY: each block writes its own element, and waits for the others before it reads theirs.
    let launch = |s: &Stream, x: &mut _| unsafe { s.launch(kernel, Grid::linear(4, 1), (x,)) };
    (0..launches).try_for_each(|_| launch(&s, &mut x))?;
    s.replay(&kernel.device().capture(|s| (0..launches).try_for_each(|_| launch(s, &mut y)))?)?;
    assert_eq!(read(&s, &x), read(&s, &y));
    Ok(read(&s, &x))
}

#[test]
fn the_blocks_of_a_cooperative_kernel_wait_for_each_other() -> Result<()> {
    let device = device();
    let kernel = named(&device, "rotate").cooperative().cpu(|(x,)| {
        x.iter_mut().for_each(|x| *x += 1);
        x.rotate_left(1);
    });
    let kernel = kernel.load()?;
    assert_eq!(after(&kernel, 101)?, [111, 121, 131, 101]);
    assert!(kernel.resident_blocks(Grid::linear(1, 256))? >= 1);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_a_cooperative_grid_may_have_the_resident_blocks_and_no_more() -> Result<()> {
    let (device, ptx) = (
        crate::common::gpu(),
        ".version 7.0\n.target sm_70\n.address_size 64\n.entry k() { ret; }",
    );
    let (kernel, s) =
        (device.kernel::<()>("k").ptx(ptx).cooperative().load()?, device.streams().compute());
    let most = kernel.resident_blocks(Grid::linear(1, 512))?;
    // SAFETY: the kernel does nothing.
    let launch = |blocks| unsafe { s.launch(&kernel, Grid::linear(512 * blocks, 512), ()) };
    fails(launch(most + 1), "COOPERATIVE_LAUNCH_TOO_LARGE");
    launch(most)?;
    s.synchronize()
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_the_cpu_runs_the_code_of_a_cooperative_kernel() -> Result<()> {
    let (device, source) = (cpu(), SOURCE.split_once("// The two blocks").unwrap().0);
    let kernel = device.kernel::<(Out<i32>,)>("rotate").cuda(source).cooperative().load()?;
    assert_eq!(after(&kernel, 5)?, [15, 25, 35, 5]);

    let (s, most) = (device.streams().compute(), kernel.resident_blocks(Grid::linear(1, 1))?);
    let mut x = s.array_from(&Vec::from_iter(0..=most as i32))?;
    // SAFETY: the array has an element for each block.
    let mut launch = |blocks| unsafe { s.launch(&kernel, Grid::linear(blocks, 1), (&mut x,)) };
    fails(launch(most + 1), "it may have 256 blocks on the CPU, not 257");
    launch(most)?;
    assert_eq!(read(&s, &x)[most - 2..], [256, 1, 256]);
    Ok(())
}

#[test]
fn the_blocks_of_a_cluster_share_their_memory() -> Result<()> {
    let device = device();
    let kernel = named(&device, "exchange").clusters([2, 1, 1]);
    let kernel = kernel.cpu(|(x,)| x.chunks_mut(2).for_each(<[_]>::reverse)).load()?;
    assert_eq!(after(&kernel, 101)?, [10, 0, 30, 20]);

    let s = device.streams().compute();
    // SAFETY: the launch is refused.
    let odd = unsafe { s.launch(&kernel, Grid::linear(3, 1), (&mut s.zeros(4)?,)) };
    fails(odd, "[3, 1, 1] blocks are no multiple of a cluster of [2, 1, 1]");
    for blocks in [[0, 1, 1], [4, 4, 2], [257, 1, 1]] {
        fails(named(&device, "exchange").clusters(blocks).load(), "from 1 to 16 blocks");
    }
    let error = fails(named(&cpu(), "exchange").clusters([2, 1, 1]).load(), "has no Rust body");
    assert!(matches!(error.kind(), ErrorKind::Unsupported { .. }));
    Ok(())
}

#[test]
fn a_kernel_that_starts_early_sees_the_results_of_the_one_before() -> Result<()> {
    let device = device();
    // SAFETY: the kernel waits before it touches its operand.
    let kernel = unsafe { named(&device, "count").start_early() };
    let kernel = kernel.cpu(|(x,)| x.iter_mut().for_each(|x| *x += 1)).load()?;
    assert_eq!(after(&kernel, 100)?, [100, 110, 120, 130]);
    // So many are sure to repeat, and to be replayed as automatic graphs.
    assert_eq!(after(&kernel, 3000)?, [3000, 3010, 3020, 3030]);
    Ok(())
}

#[test]
fn a_kernel_that_starts_early_reads_new_values_through_a_restricted_pointer() -> Result<()> {
    let device = device();
    let look = device.kernel::<(In<i32>, Out<i32>)>("look").cuda(SOURCE);
    // SAFETY: both kernels wait before they touch their operands.
    let (count, look) = unsafe { (named(&device, "count").start_early(), look.start_early()) };
    let count = count.cpu(|(x,)| x[0] += 1).load()?;
    let look = look.cpu(|(x, sum)| sum[0] += x[0]).load()?;
    let s = device.streams().compute();
    let (mut x, mut sum) = (s.zeros(1)?, s.zeros(1)?);
    // SAFETY: one thread touches the one element of each operand.
    let mut passes = |s: &Stream| unsafe {
        (0..100).try_for_each(|_| {
            s.launch(&count, Grid::linear(1, 1), (&mut x,))?;
            s.launch(&look, Grid::linear(1, 1), (&x, &mut sum))
        })
    };
    passes(&s)?;
    s.replay(&device.capture(passes)?)?;
    assert_eq!(read(&s, &sum), [(1..=200).sum::<i32>()]);
    Ok(())
}

#[test]
fn a_tensor_map_orders_its_array_eagerly_and_in_a_graph() -> Result<()> {
    let device = device();
    let kernel = device.kernel::<(InMap<f32>, OutMap<f32>)>("move_tile").cuda(SOURCE);
    let kernel = kernel.cpu(|(from, to)| {
        let rows = from.chunks(32).skip(8).zip(to.chunks_mut(16));
        rows.for_each(|(from, to)| to.copy_from_slice(&from[16..]));
    });
    let (kernel, [a, b]) = (kernel.load()?, streams(&device));
    let [large, small] = [[32, 16], [16, 8]].map(|sizes| TensorMap::new(sizes, [16, 8]));
    let (mut from, mut to) = (a.zeros::<f32>(32 * 16)?, a.zeros::<f32>(16 * 8)?);
    let tile =
        |base| Vec::from_iter((0..128).map(|i| (base + (8 + i / 16) * 32 + 16 + i % 16) as f32));

    let stalled = stall(&a);
    a.sequence(&mut from, 0.0)?;
    // SAFETY: the kernel copies one tile, which lies within both tensors.
    unsafe { b.launch(&kernel, Grid::linear(1, 1), (large.of(&from)?, small.of_mut(&mut to)?))? };
    let_others_run();
    drop(stalled);
    assert_eq!(read(&a, &to), tile(0));

    b.replay(&device.capture(|s| {
        let mut from = s.alloc::<f32>(32 * 16)?;
        s.sequence(&mut from, 1000.0)?;
        // SAFETY: as above.
        unsafe { s.launch(&kernel, Grid::linear(1, 1), (large.of(&from)?, small.of_mut(&mut to)?)) }
    })?)?;
    assert_eq!(read(&a, &to), tile(1000));
    Ok(())
}

#[test]
fn a_map_that_the_hardware_cannot_take_is_refused() -> Result<()> {
    let x = device().streams().compute().zeros::<f32>(64 * 8)?;
    let map = TensorMap::new([64, 8], [16, 8]);
    map.of(&x)?;
    fails(map.of(&x.slice(1..)?), "it spans 512 elements, but the array has 511");
    fails(TensorMap::new([64, 7], [16, 8]).of(&x.slice(1..)?), "start at a multiple of 16 bytes");
    fails(map.strides([1, 63]).of(&x), "multiples of 16 bytes");
    fails(TensorMap::new([5], [8]).of(&x), "the tensor's row must be a multiple of 16 bytes");
    fails(map.strides([2, 64]).of(&x), "the first stride must be 1");
    fails(map.strides([1, usize::MAX]).of(&x), "below 2⁴⁰");
    fails(map.swizzle(32).of(&x), "no shorter than a tile's row");
    fails(map.swizzle(96).of(&x), "32, 64 or 128 bytes");
    fails(TensorMap::new([64, 8], [3, 8]).of(&x), "its row a multiple of 16 bytes");
    fails(TensorMap::new([64, 8], [16, 257]).of(&x), "from 1 to 256");
    fails(TensorMap::new([64, 0], [16, 8]).of(&x), "from 1 to 5 sizes");
    fails(TensorMap::new([], []).of(&x), "from 1 to 5 sizes");
    fails(TensorMap::new([4; 6], [4; 6]).of(&x), "from 1 to 5 sizes");
    Ok(())
}
