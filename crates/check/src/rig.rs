//! Devices that are set up to run programs.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Duration;

use anabranch::{
    Array, Config, Device, In, Kernel, MemoryLimit, Out, PinnedArray, Result, StreamMerge,
};

use crate::model;
use crate::program::{Program, Setup};
use crate::run;

/// The least that a pool takes from the driver.
const PAGE: usize = 2 << 20;
const PTX: &str = include_str!("kernels.ptx");

type MixParameters = (In<u32>, In<u32>, Out<u32>, u32, u32);

pub struct Rig {
    pub device: Device,
    pub mix: Kernel<MixParameters>,
    pub idle: Kernel<(u32,)>,
    /// These keep each pool's first page, so that small arrays always fit.
    _anchors: (Array<u8>, PinnedArray<u8>),
}

impl Rig {
    fn open(mut config: Config, setup: Setup, seed: u64) -> Result<Self> {
        config.memory_limit = MemoryLimit::Bytes(if setup.tight { PAGE } else { 4 * PAGE });
        config.pinned_limit = setup.tight.then_some(PAGE);
        (config.memory_growth, config.pinned_growth, config.debug_sync) = (true, true, false);
        config.merge = if setup.merged { StreamMerge::ALL } else { StreamMerge::default() };
        config.worker_streams = if setup.merged { 1 } else { 2 };
        config.hostile_schedule = setup.hostile.then_some(seed);
        // Enough that a few idling kernels hold up no others.
        config.threads = 4;
        let device = Device::open(config)?;
        let idle = |micros: u32| std::thread::sleep(Duration::from_micros(micros.into()));
        let mix =
            device.kernel::<MixParameters>("mix").ptx(PTX).cpu(move |(a, b, to, _, micros)| {
                idle(micros);
                for (to, (&a, &b)) in to.iter_mut().zip(a.iter().zip(b)) {
                    *to = model::mix(*to, a, b);
                }
            });
        Ok(Self {
            mix: mix.load()?,
            idle: device
                .kernel::<(u32,)>("idle")
                .ptx(PTX)
                .cpu(move |(micros,)| idle(micros))
                .load()?,
            _anchors: (device.streams().compute().alloc(1)?, device.pinned(1)?),
            device,
        })
    }
}

/// One device for each setup, since opening one takes longer than running a program.
pub struct Rigs {
    config: Config,
    seed: u64,
    open: HashMap<Setup, Rig>,
}

impl Rigs {
    pub fn new(config: Config, seed: u64) -> Self {
        Self { config, seed, open: HashMap::new() }
    }

    /// Runs `program` once, and says how it differed from the model.
    pub fn test(&mut self, program: &Program) -> Result<(), String> {
        let mut program = program.clone();
        let expected = model::evaluate(&mut program.steps);
        let actual = self.run(&program).map_err(|error| {
            self.open.remove(&program.setup);
            error.to_string()
        })?;
        for (result, expected) in expected {
            let actual = actual.get(&result).filter(|actual| actual.len() == expected.len());
            let actual =
                actual.ok_or_else(|| format!("r{result} is not {} elements", expected.len()))?;
            for (index, (&actual, expected)) in actual.iter().zip(expected).enumerate() {
                if let Some(expected) = expected.filter(|&expected| expected != actual) {
                    return Err(format!(
                        "r{result}[{index}] is {actual}, but should be {expected}"
                    ));
                }
            }
        }
        Ok(())
    }

    fn run(&mut self, program: &Program) -> Result<run::Results> {
        self.seed = self.seed.wrapping_add(1);
        let open = || Rig::open(self.config.clone(), program.setup, self.seed);
        match self.open.entry(program.setup) {
            _ if program.fresh => run::run(&open()?, program),
            Entry::Occupied(rig) => run::run(rig.get(), program),
            Entry::Vacant(place) => run::run(place.insert(open()?), program),
        }
    }
}
