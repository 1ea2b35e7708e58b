//! The work that Anabranch's benchmarks time, for `anabranch bench` and for the comparison with peers.
//!
//! Each row opens a device of its own, checks its results once, and gives a [`Sampler`].
//!
//! Its items are public only for the other crates of this project, and may change in any release.

mod awkward;
pub mod eager;
mod elementwise;
pub mod growth;
mod issue;
mod models;
mod new_shapes;
mod ptx;
pub mod ptx_kernels;
mod server;
mod timing;
mod tiny;
mod training;
mod transfer;

use anabranch::{Config, CpuChecks, Tuning};
use anyhow::Result;
pub use awkward::AWKWARD_ROWS;
use eager::Passes;
pub use issue::{
    CHAIN_LENGTH, CHAINS, LAUNCHES, alloc_among, capture_nodes, launch_on_streams,
    launch_on_threads,
};
pub use models::resnet50_memory;
pub use new_shapes::new_shapes;
use ptx_kernels::Work;
pub use server::{Pass, SERVER_ROWS, Served, serve, swapping};
pub use timing::{Sampler, medians, noise, sampler, sampler_on_threads};
pub use tiny::{TINY_LEN, TINY_SOURCE, check_tiny};
pub use transfer::{LARGE_BYTES, round_trip};

/// One line of the table.
#[derive(Clone, Copy, Debug)]
pub struct Row {
    /// Its name in reports.
    pub name: &'static str,
    /// Sets the work up and checks it.
    pub prepare: fn(&Config) -> Result<Sampler>,
}

/// `config` with this mode of `tuning`, unless the user has chosen one with `ANABRANCH_TUNING`.
///
/// The rows are meant to run with `Tuning::Quick`, since their peers tune too.
pub fn with_tuning(mut config: Config, tuning: Tuning) -> Config {
    let chosen = std::env::var("ANABRANCH_TUNING").is_ok_and(|mode| !mode.trim().is_empty());
    if !chosen {
        config.tuning = tuning;
    }
    config
}

/// These rows run on the CPU and need NVRTC, so they run only if they are named.
pub const PTX_ROWS: &[Row] = &[
    Row { name: "ptx_million", prepare: ptx::instructions },
    Row { name: "ptx_scale_bounds", prepare: |config| Work::Scale.ours(config, CpuChecks::BOUNDS) },
    Row { name: "ptx_scale_all", prepare: |config| Work::Scale.ours(config, CpuChecks::ALL) },
    Row { name: "ptx_silu_bounds", prepare: |config| Work::Silu.ours(config, CpuChecks::BOUNDS) },
    Row { name: "ptx_silu_all", prepare: |config| Work::Silu.ours(config, CpuChecks::ALL) },
    Row {
        name: "ptx_reduce_bounds",
        prepare: |config| Work::Reduce.ours(config, CpuChecks::BOUNDS),
    },
    Row { name: "ptx_reduce_all", prepare: |config| Work::Reduce.ours(config, CpuChecks::ALL) },
    Row { name: "ptx_tiled_bounds", prepare: |config| Work::Tiled.ours(config, CpuChecks::BOUNDS) },
    Row { name: "ptx_tiled_all", prepare: |config| Work::Tiled.ours(config, CpuChecks::ALL) },
];

/// The usual rows, in the order in which they are reported.
pub const ROWS: &[Row] = &[
    Row { name: "launch", prepare: |config| issue::launch(config, false) },
    Row { name: "launch_busy", prepare: |config| issue::launch(config, true) },
    Row { name: "ping_pong", prepare: issue::ping_pong },
    Row { name: "alloc", prepare: issue::alloc },
    Row { name: "pinned_alloc", prepare: issue::pinned_alloc },
    Row { name: "upload_vec", prepare: transfer::upload_vec },
    Row { name: "download_vec", prepare: transfer::download_vec },
    Row { name: "upload_pinned", prepare: transfer::upload_pinned },
    Row { name: "round_trip", prepare: round_trip },
    Row { name: "fill", prepare: elementwise::fill },
    Row { name: "add", prepare: elementwise::add },
    Row { name: "min", prepare: elementwise::min },
    Row { name: "uniform", prepare: elementwise::uniform },
    Row { name: "sequence", prepare: elementwise::sequence },
    Row { name: "graph_chains", prepare: issue::graph_chains },
    Row { name: "resnet50_b1", prepare: |config| models::resnet50(config, 1, false) },
    Row { name: "resnet50_b64", prepare: |config| models::resnet50(config, 64, false) },
    Row { name: "resnet50_serve", prepare: models::resnet50_serve },
    Row { name: "train_step", prepare: |config| training::train_step(config, false) },
    Row { name: "eager_loop", prepare: |config| eager::passes(config, Passes::Equal) },
    Row { name: "eager_changing", prepare: |config| eager::passes(config, Passes::Changing) },
    Row { name: "eager_random", prepare: |config| eager::passes(config, Passes::Random) },
    Row { name: "launch_wait", prepare: eager::launch_wait },
    Row { name: "resnet50_b1_eager", prepare: |config| models::resnet50(config, 1, true) },
    Row { name: "train_step_eager", prepare: |config| training::train_step(config, true) },
];
