//! Devices that are set up to run programs.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Duration;

use anabranch::{
    Array, Config, Device, DeviceSelector, Error, ErrorKind, In, Kernel, MemoryLimit, Out,
    OutPaged, PinnedArray, Result, StreamMerge,
};

use crate::model;
use crate::program::{CPU, DEVICES, MAIN, POOL_THREADS, Program, Setup, Step};
use crate::run;

/// The least that a pool takes from the driver.
const PAGE: usize = 2 << 20;
const PTX: &str = include_str!("kernels.ptx");

type MixParameters = (In<u32>, In<u32>, Out<u32>, u32, u32);
/// The pool, the numbers of three blocks, their length and the time to idle.
type BlockParameters = (OutPaged<u32>, u32, u32, u32, u32, u32);

pub struct Rig {
    pub device: Device,
    pub mix: Kernel<MixParameters>,
    pub mix_blocks: Kernel<BlockParameters>,
    pub idle: Kernel<(u32,)>,
    /// These keep each pool's first page, so that small arrays always fit.
    _anchors: (Array<u8>, PinnedArray<u8>),
}

impl Rig {
    fn open(mut config: Config, device: DeviceSelector, setup: Setup, seed: u64) -> Result<Self> {
        config.device = device;
        config.memory_limit = MemoryLimit::Bytes(if setup.tight { PAGE } else { 5 * PAGE });
        config.pinned_limit = setup.tight.then_some(PAGE);
        (config.memory_growth, config.pinned_growth, config.debug_sync) = (true, true, false);
        config.merge = if setup.merged { StreamMerge::ALL } else { StreamMerge::default() };
        config.worker_streams = if setup.merged { 1 } else { 2 };
        config.hostile_schedule = setup.hostile.then_some(seed);
        config.threads = POOL_THREADS;
        let device = Device::open(config)?;
        let idle = |micros: u32| std::thread::sleep(Duration::from_micros(micros.into()));
        let mix =
            device.kernel::<MixParameters>("mix").ptx(PTX).cpu(move |(a, b, to, _, micros)| {
                idle(micros);
                for (to, (&a, &b)) in to.iter_mut().zip(a.iter().zip(b)) {
                    *to = model::mix(*to, a, b);
                }
            });
        let mix_blocks = device.kernel::<BlockParameters>("mix_blocks").ptx(PTX).cpu(
            move |(mut pool, a, b, to, _, micros)| {
                idle(micros);
                let [a, b] = [a, b].map(|number| pool.get(number).unwrap().to_vec());
                for (to, (a, b)) in pool.get_mut(to).unwrap().iter_mut().zip(a.into_iter().zip(b)) {
                    *to = model::mix(*to, a, b);
                }
            },
        );
        Ok(Self {
            mix: mix.load()?,
            mix_blocks: mix_blocks.load()?,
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

/// Keeps the devices of each setup open, since opening one takes longer than running a program.
pub struct Rigs {
    config: Config,
    /// The second device of the programs. It is the first again unless it is set.
    pub peer: DeviceSelector,
    seed: u64,
    open: HashMap<(Setup, usize), Rig>,
}

impl Rigs {
    pub fn new(config: Config, seed: u64) -> Self {
        Self { peer: config.device, config, seed, open: HashMap::new() }
    }

    /// Runs `program` once, and says how it differed from the model.
    pub fn test(&mut self, program: &Program) -> Result<(), String> {
        let mut program = program.clone();
        let expected = model::evaluate(&mut program.steps, program.setup);
        let outcome = self.run(&program);
        // A device without virtual memory refuses an array that grows, and runs the other steps.
        let grows = |step: &Step| matches!(step, Step::Growable { .. });
        let is_refusal = |error: &Error| {
            error.operation() == "alloc_growable"
                && matches!(error.kind(), ErrorKind::Unsupported { .. })
                && error.to_string().contains("has no virtual memory management")
        };
        if outcome.as_ref().is_err_and(is_refusal) && program.steps.iter().any(grows) {
            program.steps.retain(|step| !grows(step));
            return self.test(&program);
        }
        let actual = outcome.map_err(|error| {
            self.open.retain(|&(setup, _), _| setup != program.setup);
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
        let (setup, mut fresh) = (program.setup, None);
        let used: [bool; DEVICES] = std::array::from_fn(|device| program.uses(device));
        for device in (0..DEVICES).filter(|&device| used[device]) {
            self.seed = self.seed.wrapping_add(1);
            let selector = match device {
                MAIN => self.config.device,
                CPU => DeviceSelector::Cpu,
                _ => self.peer,
            };
            let open = || Rig::open(self.config.clone(), selector, setup, self.seed);
            match self.open.entry((setup, device)) {
                _ if program.fresh && device == MAIN => fresh = Some(open()?),
                Entry::Vacant(place) => _ = place.insert(open()?),
                Entry::Occupied(_) => {}
            }
        }
        let rig = |device| match &fresh {
            Some(rig) if device == MAIN => Some(rig),
            _ => self.open.get(&(setup, device)).filter(|_| used[device]),
        };
        run::run(std::array::from_fn(rig), program)
    }
}
