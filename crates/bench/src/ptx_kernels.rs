//! Four kernels on a matrix of 1024² floats, which both the CPU's PTX machine and an OpenCL compiler can run.

use std::time::Instant;

use anabranch::{Config, CpuChecks, Device, DeviceSelector, Grid, In, Out};
use anyhow::{Result, ensure};

use crate::{Sampler, noise};

/// The kernels, each of which takes the input, the result and its [size](Work::size).
pub const SOURCE: &str = include_str!("ptx_kernels.cu");
const SIDE: usize = 1024;
/// The elements of the input, and the threads of a launch.
pub const LEN: usize = SIDE * SIDE;
/// The threads of a block.
pub const THREADS: usize = 256;

/// One of the kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// A product and a sum for each element.
    Scale,
    /// An exponential and a division for each.
    Silu,
    /// The sum of each block's elements.
    Reduce,
    /// The square of the matrix.
    Tiled,
}

/// Multiples of a quarter below 2, so that every sum of the kernels is exact in any order.
pub fn input() -> Vec<f32> {
    noise(LEN, 1).into_iter().map(|byte| f32::from(byte % 8) / 4.0).collect()
}

impl Work {
    /// In the order of reports.
    pub const ALL: [Self; 4] = [Self::Scale, Self::Silu, Self::Reduce, Self::Tiled];

    /// That of its function in the source.
    pub fn name(self) -> &'static str {
        ["scale", "silu", "reduce", "tiled"][self as usize]
    }

    /// The kernel's last argument.
    pub fn size(self) -> i32 {
        (if self == Self::Tiled { SIDE } else { LEN }) as i32
    }

    /// The elements of its result.
    pub fn result_len(self) -> usize {
        if self == Self::Reduce { LEN / THREADS } else { LEN }
    }

    /// Times `launch`, which also waits. After the first, it checks the result that `fetch` gives.
    pub fn sampler<S: 'static>(
        self,
        mut state: S,
        launch: impl Fn(&mut S) -> Result<()> + 'static,
        fetch: impl FnOnce(&S) -> Result<Vec<f32>> + 'static,
    ) -> Sampler {
        let mut fetch = Some(fetch);
        Box::new(move || {
            let start = Instant::now();
            launch(&mut state)?;
            let time = start.elapsed();
            if let Some(fetch) = fetch.take() {
                ensure!(self.is_right(&fetch(&state)?), "the result of {} is wrong", self.name());
            }
            Ok(time.as_secs_f64() * 1e6)
        })
    }

    /// One launch on the PTX machine with these `checks`, whichever device `config` names.
    pub fn ours(self, config: &Config, checks: CpuChecks) -> Result<Sampler> {
        let mut config = config.clone();
        (config.device, config.cpu_checks) = (DeviceSelector::Cpu, checks);
        let device = Device::open(config)?;
        let kernel = device.kernel::<(In<f32>, Out<f32>, i32)>(self.name()).cuda(SOURCE).load()?;
        let stream = device.streams().compute();
        let (x, y) = (stream.array_from(&input())?, stream.alloc(self.result_len())?);
        Ok(self.sampler(
            (stream, y),
            move |(stream, y)| {
                // SAFETY: with a thread for each element of `x`, the kernel writes each of `y` once.
                unsafe {
                    stream.launch(&kernel, Grid::linear(LEN, THREADS), (&x, y, self.size()))?
                };
                Ok(stream.synchronize()?)
            },
            |(stream, y)| Ok(stream.to_vec(y)?.wait()?),
        ))
    }

    fn is_right(self, y: &[f32]) -> bool {
        let x = input();
        let mut pairs = x.iter().zip(y);
        y.len() == self.result_len()
            && match self {
                Self::Scale => pairs.all(|(x, y)| 2.0 * x + 1.0 == *y),
                Self::Silu => pairs.all(|(x, y)| (x / (1.0 + (-x).exp()) - y).abs() < 1e-5),
                Self::Reduce => x.chunks(THREADS).zip(y).all(|(x, y)| x.iter().sum::<f32>() == *y),
                // A wrong element changes the product with a vector that has no zero. This is exact in `f64`.
                Self::Tiled => {
                    let vector = Vec::from_iter((1..=SIDE).map(|index| index as f64));
                    times(y, &vector) == times(&x, &times(&x, &vector))
                }
            }
    }
}

fn times(matrix: &[f32], vector: &[f64]) -> Vec<f64> {
    let dot = |row: &[f32]| row.iter().zip(vector).map(|(&a, b)| f64::from(a) * b).sum();
    matrix.chunks(SIDE).map(dot).collect()
}
