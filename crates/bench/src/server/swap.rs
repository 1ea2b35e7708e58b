//! Decoding over scattered blocks of a cache, while others are swapped out.

use anabranch::{
    Array, Attention, AttentionInputs, BlockSet, Config, Device, Graph, Grid, In, OutPaged,
    PinnedArray, bf16,
};
use anyhow::{Result, ensure};

use crate::{Sampler, sampler};

const PAGE: usize = 16;
const HEADS: usize = 32;
const KEY_HEADS: usize = 8;
const DIM: usize = 64;
/// The elements of a block, which take 16 KiB.
const BLOCK: usize = PAGE * KEY_HEADS * DIM;
const BLOCKS: usize = 16_384;
/// A step reads 8,192 blocks.
const BATCH: usize = 64;
const EACH: usize = 128;
/// As many as Llama 3.2 1B has. They share one pool, which is far larger than a GPU's cache.
const LAYERS: usize = 16;
/// The first 128 blocks in every 1,024 are idle. They take 32 MiB.
const IDLE: usize = 128;
const PERIOD: usize = 1024;

const SOURCE: &str = r#"
extern "C" __global__ void append(unsigned short* pool, const unsigned* table) {
    pool[(size_t)table[blockIdx.x * EACH + EACH - 1] * BLOCK + threadIdx.x] = 0x3f80;
}"#;

struct Server {
    device: Device,
    pool: Array<bf16>,
    table: Array<u32>,
    set: BlockSet,
    step: Graph<Array<bf16>>,
    /// The blocks that are not idle, in a random order. Each step takes another run of them.
    busy: Vec<u32>,
    swapped: Option<PinnedArray<bf16>>,
}

impl Server {
    fn new(config: &Config, swaps: bool) -> Result<Self> {
        let device = Device::open(config.clone())?;
        let append = device.kernel::<(OutPaged<bf16>, In<u32>)>("append").cuda(SOURCE);
        let append =
            append.option(format!("-DEACH={EACH}")).option(format!("-DBLOCK={BLOCK}")).load()?;
        let stream = device.streams().compute();
        let (mut pool, table) =
            (stream.full(BLOCKS * BLOCK, bf16::ONE)?, stream.zeros(BATCH * EACH)?);
        let (set, queries) = (BlockSet::new(), stream.full(BATCH * HEADS * DIM, bf16::ONE)?);
        let shape = Attention::new([BATCH, 1, HEADS, DIM], EACH * PAGE).key_heads(KEY_HEADS);
        let step = device.capture(|s| {
            let mut out = s.alloc(queries.len())?;
            for _ in 0..LAYERS {
                let mut paged = set.of_mut(&mut pool, BLOCK)?;
                // SAFETY: at each replay the set has the table's blocks, with each sequence's last as written.
                unsafe {
                    s.launch(&append, Grid::linear(BATCH * DIM, DIM), (&mut paged, &table))?;
                    let inputs = AttentionInputs::in_blocks(&queries, &paged, &paged);
                    s.attention(&shape, inputs.pages(PAGE, &table), &mut out)?;
                }
            }
            Ok(out)
        })?;
        let mut busy =
            Vec::from_iter((0..BLOCKS as u32).filter(|&block| block as usize % PERIOD >= IDLE));
        fastrand::Rng::with_seed(1).shuffle(&mut busy);
        let swapped = swaps.then(|| device.pinned(BLOCKS / PERIOD * IDLE * BLOCK)).transpose()?;
        Ok(Self { device, pool, table, set, step, busy, swapped })
    }

    fn step(&mut self) -> Result<()> {
        let Self { device, pool, table, set, step, busy, swapped } = self;
        busy.rotate_left(EACH + 1);
        let (streams, used) = (device.streams(), &busy[..BATCH * EACH]);
        streams.compute().upload(used, table)?;
        set.assign(used.iter().copied(), used.chunks(EACH).map(|pages| pages[EACH - 1]))?;
        streams.compute().replay(step)?;
        if let Some(swapped) = swapped {
            for run in 0..BLOCKS / PERIOD {
                let (from, to, len) = (run * PERIOD * BLOCK, run * IDLE * BLOCK, IDLE * BLOCK);
                streams
                    .download()
                    .copy(&pool.slice(from..from + len)?, &mut swapped.slice_mut(to..to + len)?)?;
            }
        }
        Ok(device.synchronize()?)
    }
}

/// The time of one step, with a download of 32 MiB beside it if it `swaps`.
pub fn swapping(config: &Config, swaps: bool) -> Result<Sampler> {
    let mut server = Server::new(config, swaps)?;
    server.step()?;
    let results = server.device.streams().compute().to_vec(server.step.output())?.wait()?;
    let swapped =
        server.swapped.as_ref().map_or(Ok(Vec::new()), |all| all.read().map(|all| all.to_vec()))?;
    ensure!(
        results.iter().chain(&swapped).all(|&x| x == bf16::ONE),
        "the step or the download is wrong"
    );
    let repeats = if server.device.is_gpu() { 20 } else { 1 };
    Ok(sampler(server, repeats, Server::step, |_| Ok(())))
}
