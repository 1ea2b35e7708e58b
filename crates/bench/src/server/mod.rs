//! What a language-model server does. Most of these rows need gigabytes, so they run only if they are named.

mod attending;
mod decode;
mod files;
mod products;
mod rows;
mod serve;
mod swap;

use std::time::Instant;

use anabranch::{Config, Device};
use anyhow::{Result, ensure};
use decode::Way;
use files::{LLAMA_1B, SMOL_135M};
pub use serve::{Pass, Served, serve};
pub use swap::swapping;

use crate::{Row, Sampler};

/// The rows of a server, in the order in which they are reported.
pub const SERVER_ROWS: &[Row] = &[
    Row { name: "decode_1b", prepare: |config| decode::tokens(config, LLAMA_1B, Way::Graph) },
    Row { name: "decode_135m", prepare: |config| decode::tokens(config, SMOL_135M, Way::Graph) },
    Row {
        name: "decode_135m_eager",
        prepare: |config| decode::tokens(config, SMOL_135M, Way::Eager),
    },
    Row { name: "decode_await", prepare: |config| decode::tokens(config, SMOL_135M, Way::Awaited) },
    Row { name: "decode_swap", prepare: |config| swapping(config, true) },
    Row { name: "load_weights", prepare: decode::load_weights },
    Row { name: "alloc_60gib", prepare: alloc_60gib },
    Row { name: "held_start", prepare: crate::eager::held_start },
    Row { name: "matmul_fp8", prepare: products::matmul_fp8 },
    Row { name: "attention", prepare: products::attention },
    Row { name: "decode_attention_1", prepare: |config| attending::decoding(config, 1, 32_768) },
    Row { name: "decode_attention_8", prepare: |config| attending::decoding(config, 8, 4096) },
    Row { name: "decode_attention_256", prepare: |config| attending::decoding(config, 256, 1024) },
    Row { name: "ragged_attention", prepare: attending::ragged },
    Row { name: "short_products", prepare: products::short_products },
    Row { name: "new_rows", prepare: rows::new_rows },
];

/// A cache that takes most of a card, from an empty pool.
fn alloc_60gib(config: &Config) -> Result<Sampler> {
    const BYTES: usize = 60 << 30;
    let device = Device::open(config.clone())?;
    Ok(Box::new(move || {
        let (stream, start) = (device.streams().compute(), Instant::now());
        let mut cache = stream.alloc::<u8>(BYTES)?;
        let time = start.elapsed().as_secs_f64() * 1e6;
        stream.fill(&mut cache.slice_mut(BYTES - 1..)?, 7)?;
        ensure!(
            stream.to_vec(&cache.slice(BYTES - 1..)?)?.wait()? == [7],
            "its last byte is wrong"
        );
        drop(cache);
        ensure!(device.trim()? >= BYTES, "the pool kept the memory");
        Ok(time)
    }))
}
