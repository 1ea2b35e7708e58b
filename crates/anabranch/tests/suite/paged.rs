//! Operations on some blocks of an array.

use anabranch::{
    Array, AsView, AsViewMut, BlockSet, Device, Dynamic, DynamicArguments, Grid, HostArgument, In,
    InPaged, Kernel, Out, OutPaged, Result, Stream,
};

use crate::common::{
    device, device_with, fails, let_others_run, mapping_device, read, stall, streams,
};

const SOURCE: &str = r#"
extern "C" __global__ void gather(const int* pool, const unsigned* table, int* to) {
    to[blockIdx.x * blockDim.x + threadIdx.x] = pool[table[blockIdx.x] * blockDim.x + threadIdx.x];
}
extern "C" __global__ void step(int* pool, const unsigned* table, int amount) {
    unsigned from = table[2 * blockIdx.x], to = table[2 * blockIdx.x + 1];
    pool[to * blockDim.x + threadIdx.x] = pool[from * blockDim.x + threadIdx.x] + amount;
}"#;

/// The elements in a block.
const LEN: usize = 2;

type Gather = (InPaged<i32>, In<u32>, Out<i32>);
type Step = (OutPaged<i32>, In<u32>, i32);

struct Kernels {
    gather: Kernel<Gather>,
    step: Kernel<Step>,
}

impl Kernels {
    fn load(device: &Device) -> Result<Self> {
        let gather = device.kernel::<Gather>("gather").cuda(SOURCE).cpu(|(pool, table, to)| {
            for (to, &number) in to.chunks_mut(pool.block_len()).zip(table) {
                to.copy_from_slice(pool.get(number).unwrap());
            }
        });
        let step = device.kernel::<Step>("step").cuda(SOURCE).cpu(|(mut pool, table, amount)| {
            for pair in table.chunks(2) {
                let values = Vec::from_iter(pool.get(pair[0]).unwrap().iter().map(|x| x + amount));
                pool.get_mut(pair[1]).unwrap().copy_from_slice(&values);
            }
        });
        Ok(Self { gather: gather.load()?, step: step.load()? })
    }

    /// The blocks that `table` names, which must be in the set.
    fn gather(
        &self,
        s: &Stream,
        pool: &impl AsView<i32>,
        set: &BlockSet,
        table: &Array<u32>,
    ) -> Result<Array<i32>> {
        let (mut to, grid) = (s.alloc(table.len() * LEN)?, Grid::linear(table.len() * LEN, LEN));
        // SAFETY: each test keeps the set in step with the table.
        unsafe { s.launch(&self.gather, grid, (&set.of(pool, LEN)?, table, &mut to))? };
        Ok(to)
    }

    /// For each pair in `table`, makes the second block the first plus 100.
    fn step(
        &self,
        s: &Stream,
        pool: &mut impl AsViewMut<i32>,
        set: &BlockSet,
        table: &Array<u32>,
    ) -> Result<()> {
        let grid = Grid::linear(table.len() / 2 * LEN, LEN);
        // SAFETY: as above, and no pair reads what another writes.
        unsafe { s.launch(&self.step, grid, (&mut set.of_mut(pool, LEN)?, table, 100)) }
    }
}

fn set_of(read: &[u32], written: &[u32]) -> BlockSet {
    let mut set = BlockSet::new();
    set.assign(read.iter().copied(), written.iter().copied()).unwrap();
    set
}

/// A pool in which each block holds its own number.
fn numbered(stream: &Stream, blocks: i32) -> Result<Array<i32>> {
    stream.array_from(&Vec::from_iter((0..blocks).flat_map(|number| [number; LEN])))
}

fn block(number: usize) -> std::ops::Range<usize> {
    number * LEN..(number + 1) * LEN
}

#[test]
fn a_step_holds_up_only_the_copies_that_conflict_with_it() -> Result<()> {
    for replayed in [false, true] {
        let device = device();
        let (kernels, [decode, swap, late]) = (Kernels::load(&device)?, streams(&device));
        let (mut pool, table) = (numbered(&swap, 200)?, swap.array_from(&[3, 130, 64, 63])?);
        let set = set_of(&[3, 64], &[130, 63]);
        let graph = device.capture(|s| kernels.step(s, &mut pool, &set, &table))?;
        let stalled = stall(&decode);
        if replayed {
            decode.replay(&graph)
        } else {
            kernels.step(&decode, &mut pool, &set, &table)
        }?;

        swap.fill(&mut pool.slice_mut(block(4).start..block(63).start)?, -1)?;
        assert_eq!(read(&swap, &pool.slice(block(62))?), [-1; LEN]);
        assert_eq!(read(&swap, &pool.slice(block(64))?), [64; LEN]);
        let others =
            kernels.gather(&swap, &pool, &set_of(&[3, 131], &[]), &swap.array_from(&[131, 3])?)?;
        assert_eq!(read(&swap, &others), [131, 131, 3, 3]);

        let written = late.to_vec(&pool.slice(block(130).end - 1..block(131).end)?)?;
        swap.fill(&mut pool.slice_mut(block(64))?, -2)?;
        let_others_run();
        stalled.open();
        assert_eq!(written.wait()?, [103, 131, 131]);
        assert_eq!(read(&late, &pool.slice(block(63).start..block(64).end)?), [164, 164, -2, -2]);
    }
    Ok(())
}

#[test]
fn a_step_waits_only_for_the_copies_that_conflict_with_it() -> Result<()> {
    let device = device();
    let (kernels, [decode, download, upload]) = (Kernels::load(&device)?, streams(&device));
    let (mut pool, mut table) = (numbered(&decode, 200)?, decode.zeros(2)?);
    let mut set = BlockSet::new();
    let graph = device.capture(|s| kernels.step(s, &mut pool, &set, &table))?;
    let mut step = |from, to| {
        decode.upload(&[from, to], &mut table)?;
        set.assign([from], [to]).and_then(|()| decode.replay(&graph))
    };
    let stalls = [stall(&download), stall(&upload)];
    let swapped_out = download.to_vec(&pool.slice(block(70))?)?;
    upload.fill(&mut pool.slice_mut(block(72))?, 5)?;
    step(70, 71)?;
    assert_eq!(read(&decode, &pool.slice(block(71))?), [170; LEN]);

    for (stalled, (from, to)) in stalls.into_iter().zip([(1, 70), (72, 73)]) {
        step(from, to)?;
        let_others_run();
        stalled.open();
    }
    assert_eq!(swapped_out.wait()?, [70; LEN]);
    let after = read(&decode, &pool.slice(block(70).start..block(73).end)?);
    assert_eq!(after, [101, 101, 170, 170, 5, 5, 105, 105]);
    Ok(())
}

#[test]
fn a_block_that_has_left_the_set_waits_only_for_the_last_step_that_used_it() -> Result<()> {
    let device = device();
    let (kernels, [decode, swap]) = (Kernels::load(&device)?, streams(&device));
    let mut pool = numbered(&swap, 64)?;
    let tables = Vec::from_iter((0..6).map(|t| swap.array_from(&[0, 10 + t]).unwrap()));
    kernels.step(&decode, &mut pool, &set_of(&[0], &[10]), &tables[0])?;
    let stalled = stall(&decode);
    for t in 1..6 {
        kernels.step(&decode, &mut pool, &set_of(&[0], &[10 + t]), &tables[t as usize])?;
    }
    assert_eq!(read(&swap, &pool.slice(block(10))?), [100; LEN]);
    stalled.open();
    Ok(())
}

#[test]
fn random_steps_and_copies_give_the_results_of_their_order_of_issue() -> Result<()> {
    const BLOCKS: usize = 150;
    for seed in 0..6 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let device = device_with(|config| config.hostile_schedule = Some(seed));
        let (kernels, streams) = (Kernels::load(&device)?, streams::<3>(&device));
        let mut pool = numbered(&streams[0], BLOCKS as i32)?;
        let (mut set, mut table) = (BlockSet::new(), streams[0].zeros(6)?);
        let inner = device.capture(|s| kernels.step(s, &mut pool, &set, &table))?;
        let outer = device.capture(|s| s.replay(&inner))?;
        let (mut model, mut results) = (Vec::from_iter(0..BLOCKS as i32), Vec::new());
        for _ in 0..300 {
            let s = &streams[rng.usize(..3)];
            let mut numbers = rng.choose_multiple(0..BLOCKS as u32, 6);
            rng.shuffle(&mut numbers);
            let (first, kind) = (numbers[0] as usize, rng.u8(..6));
            set.assign(numbers.iter().copied(), numbers.iter().copied().skip(1).step_by(2))?;
            match kind {
                0 => kernels.step(s, &mut pool, &set, &s.array_from(&numbers)?)?,
                1 | 2 => {
                    s.upload(&numbers, &mut table)?;
                    s.replay(if kind == 1 { &inner } else { &outer })?;
                }
                3 => {
                    let gathered = kernels.gather(s, &pool, &set, &s.array_from(&numbers)?)?;
                    let expected = numbers.iter().flat_map(|&n| [model[n as usize]; LEN]);
                    results.push((s.to_vec(&gathered)?, Vec::from_iter(expected)));
                }
                4 => results.push((s.to_vec(&pool.slice(block(first))?)?, vec![model[first]; LEN])),
                _ => {
                    model[first] = rng.i32(0..1000);
                    s.fill(&mut pool.slice_mut(block(first))?, model[first])?;
                }
            }
            for pair in numbers.chunks(2).filter(|_| kind < 3) {
                model[pair[1] as usize] = model[pair[0] as usize] + 100;
            }
        }
        results.push((streams[0].to_vec(&pool)?, model.iter().flat_map(|&x| [x; LEN]).collect()));
        for (pending, expected) in results {
            assert_eq!(pending.wait()?, expected, "seed {seed}");
        }
    }
    Ok(())
}

#[test]
fn a_graph_reaches_the_blocks_that_its_pool_gains() -> Result<()> {
    let device = mapping_device(|_| {});
    let (kernels, stream) = (Kernels::load(&device)?, device.streams().compute());
    let mut pool = stream.alloc_growable(2 * LEN, 1 << 24)?;
    stream.fill(&mut pool, 7)?;
    let (table, mut set) = (stream.array_from(&[0, 1 << 20])?, BlockSet::new());
    let whole = device.capture(|s| kernels.step(s, &mut pool, &set, &table))?;
    let part = device.capture(|s| kernels.step(s, &mut pool.slice_mut(..LEN)?, &set, &table))?;
    set.assign([0], [1 << 20])?;
    fails(stream.replay(&whole), "names block 1048576, but the array has 2 blocks of 8 bytes");
    stream.grow(&mut pool, block(1 << 20).end)?;
    fails(stream.replay(&part), "but the array has 1 blocks of 8 bytes");
    stream.replay(&whole)?;
    assert_eq!(read(&stream, &pool.slice(block(1 << 20))?), [107; LEN]);
    Ok(())
}

#[test]
fn a_dropped_pool_is_reused_only_after_its_steps() -> Result<()> {
    let device = device();
    let (kernels, [a, b]) = (Kernels::load(&device)?, streams(&device));
    let (pool, table) = (numbered(&b, 512)?, b.array_from(&[9])?);
    let stalled = stall(&a);
    let gathered = kernels.gather(&a, &pool, &set_of(&[9], &[]), &table)?;
    drop(pool);
    let _reused = b.full(512 * LEN, -1)?;
    let_others_run();
    stalled.open();
    assert_eq!(read(&a, &gathered), [9; LEN]);
    Ok(())
}

#[test]
fn the_host_and_foreign_code_are_ordered_with_blocks() -> Result<()> {
    let device = device();
    let (kernels, [a, b]) = (Kernels::load(&device)?, streams(&device));
    let (mut pool, table) = (device.pinned_from(&[1; 3 * LEN])?, b.array_from(&[0, 2])?);
    let (set, stalled) = (set_of(&[0], &[2]), stall(&a));
    kernels.step(&a, &mut pool, &set, &table)?;
    b.host_function("add", &mut set.of_mut(&mut pool, LEN)?, |pool| {
        // SAFETY: the element is in block 2, which the set writes.
        unsafe { *pool.add(2 * LEN) += 1000 }
    })?;
    stalled.open_soon();
    let guard = pool.read()?;
    assert_eq!(*guard, [1, 1, 1, 1, 1101, 101]);
    Ok(())
}

#[test]
fn a_cpu_body_gets_no_block_but_those_of_its_own_turn() -> Result<()> {
    let device = crate::common::cpu();
    type Parameters = (OutPaged<u32>, u32, InPaged<u32>, Out<u32>);
    let kernel = device.kernel::<Parameters>("look").cpu(|(mut pool, value, other, seen)| {
        for (number, seen) in (0..).zip(seen) {
            let found = [
                pool.get(number).is_some(),
                pool.get_mut(number).is_some(),
                other.get(number).is_some(),
            ];
            *seen = 10 * *seen + found.into_iter().rfold(0, |bits, one| 2 * bits + u32::from(one));
        }
        assert!(pool.get(u32::MAX).is_none());
        pool.iter_mut().for_each(|(number, block)| block[0] += value + number);
    });
    let (kernel, stream) = (kernel.load()?, device.streams().compute());
    let (mut pool, other, mut seen) = (stream.zeros(200)?, stream.zeros(200)?, stream.zeros(200)?);
    let (mut first, mut second) = (set_of(&[150], &[]), BlockSet::new());
    let graph = device.capture(|s| {
        let arguments = (&mut first.of_mut(&mut pool, 1)?, 1000, &second.of(&other, 1)?, &mut seen);
        // SAFETY: a CPU body needs no promise.
        unsafe { s.launch(&kernel, Grid::for_len(1), arguments) }
    })?;
    let stalled = stall(&stream);
    first.assign([0], [1, 199]).and_then(|()| second.assign([], [2]))?;
    stream.replay(&graph)?;
    first.assign([1], [0])?;
    stream.replay(&graph)?;
    drop((first, second));
    stalled.open();
    let nonzero = |array| {
        Vec::from_iter(read(&stream, array).into_iter().enumerate().filter(|one| one.1 > 0))
    };
    assert_eq!(nonzero(&seen), [(0, 13), (1, 31), (2, 44), (199, 30)]);
    assert_eq!(nonzero(&pool), [(0, 1000), (1, 1001), (199, 1199)]);
    Ok(())
}

#[test]
fn wrong_blocks_are_refused() -> Result<()> {
    let device = device();
    let (kernels, stream) = (Kernels::load(&device)?, device.streams().compute());
    let (mut pool, table) = (numbered(&stream, 4)?, stream.array_from(&[3, 0])?);
    let mut set = set_of(&[3], &[0]);
    fails(set.assign([1], [u32::MAX]), "4294967295 is not less than 16777216");
    fails(set.assign([1 << 24], []), "block number");
    fails(set.of(&pool, 0), "0 elements of 4 bytes are empty");
    fails(set.of(&pool, usize::MAX), "overflows");
    fails(set.of(&pool.slice(1..)?, LEN), "names block 3, but the array has 3 blocks of 8 bytes");
    kernels.step(&stream, &mut pool, &set, &table)?;
    assert_eq!(read(&stream, &pool)[..LEN], [103; LEN]);

    let of_temporary = device.capture(|s| kernels.step(s, &mut s.zeros(4 * LEN)?, &set, &table))?;
    let changing = device.capture(|s| {
        kernels.step(s, &mut pool, &set, &table)?;
        set.assign([3], [1])?;
        kernels.step(s, &mut pool, &set, &table)
    });
    fails(changing, "assigned since this capture first used it");
    set.assign([4], [])?;
    fails(stream.replay(&of_temporary), "names block 4");
    Ok(())
}

#[test]
fn a_signature_that_is_known_only_at_run_time_takes_blocks() -> Result<()> {
    let device = device();
    let gather = device.kernel::<Dynamic>("gather").cuda(SOURCE).cpu(|mut arguments| {
        let [HostArgument::InPaged(pool), HostArgument::In(table), HostArgument::OutPaged(to)] =
            &mut arguments[..]
        else {
            panic!("{arguments:?}")
        };
        assert!(pool.get(0).is_none() && to.get_mut(1).is_none());
        let number = u32::from_ne_bytes((*table).try_into().unwrap());
        to.get_mut(0).unwrap().copy_from_slice(pool.get(number).unwrap());
    });
    let (gather, s) = (gather.load()?, device.streams().compute());
    let (pool, table) = (s.array_from(&[1, 2, 3, 4])?, s.array_from(&[1u32])?);
    let (mut to, mut from_set, mut to_set) = (s.zeros::<i32>(4)?, BlockSet::new(), BlockSet::new());
    from_set.assign([1], [])?;
    to_set.assign([], [0])?;
    let (from, mut into) = (from_set.of(&pool, LEN)?, to_set.of_mut(&mut to, LEN)?);
    let mut arguments = DynamicArguments::new();
    arguments.read_blocks(&from).read(table.view()).write_blocks(&mut into);
    // SAFETY: the kernel reads block 1 of the pool, and writes block 0 of the result.
    unsafe { s.launch(&gather, Grid::linear(LEN, LEN), arguments)? };
    assert_eq!(read(&s, &to), [3, 4, 0, 0]);
    Ok(())
}

#[test]
fn a_replay_that_a_capture_refuses_leaves_none_of_its_steps_there() -> Result<()> {
    let device = device();
    let (kernels, s) = (Kernels::load(&device)?, device.streams().compute());
    let (pool, table, mut mark) = (s.zeros(2 * LEN)?, s.array_from(&[0])?, s.zeros(1)?);
    let mut set = BlockSet::new();
    let inner = device.capture(|s| {
        s.fill(&mut mark, 1)?;
        kernels.gather(s, &pool, &set, &table)
    })?;
    let outer = device.capture(|s| {
        kernels.gather(s, &pool, &set, &table)?;
        set.assign([0], [])?;
        fails(s.replay(&inner), "use a second set");
        Ok(())
    })?;
    assert_eq!(Vec::from_iter(outer.nodes()), ["gather"]);
    Ok(())
}
