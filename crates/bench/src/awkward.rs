//! Loops for which automatic graphs could cost more than they save. Each is compared with itself with
//! them off, on a GPU.

use std::time::{Duration, Instant};

use anabranch::{Array, Config, Device, Grid, Kernel, Matmul, Out, Stream, bf16};
use anyhow::{Result, ensure};

use crate::{Row, Sampler, sampler, sampler_on_threads};

/// These rows run only if they are named.
pub const AWKWARD_ROWS: &[Row] = &[
    Row { name: "many_threads", prepare: many_threads },
    Row { name: "early_consumer", prepare: early_consumer },
    Row { name: "slow_host", prepare: |config| slow_host(config, 0, 4) },
    Row { name: "late_wait", prepare: |config| slow_host(config, 8, 1) },
    Row { name: "moving_products", prepare: moving_products },
    Row { name: "passing_loops", prepare: passing_loops },
];

const SOURCE: &str = r#"extern "C" __global__ void busy(unsigned* count, unsigned long long micros) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < 1000 * micros);
    ++*count;
}"#;

/// A stream, and a kernel that counts after it has kept the GPU busy for a while.
struct Busy {
    stream: Stream,
    kernel: Kernel<(Out<u32>, u64)>,
}

impl Busy {
    fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            stream: device.new_stream()?,
            kernel: device.kernel("busy").cuda(SOURCE).load()?,
        })
    }

    fn run(&self, count: &mut Array<u32>, micros: u64) -> Result<()> {
        // SAFETY: one thread adds to the first element.
        unsafe { self.stream.launch(&self.kernel, Grid::linear(1, 1), (count, micros))? };
        Ok(())
    }
}

/// Eight threads add scalars that change.
fn many_threads(config: &Config) -> Result<Sampler> {
    let device = Device::open(config.clone())?;
    let state = |_| {
        let stream = device.new_stream()?;
        Ok((stream.zeros::<u32>(256)?, stream, 0u32))
    };
    let step = |(x, stream, count): &mut (Array<u32>, Stream, u32)| {
        *count += 1;
        Ok(stream.add_scalar(x, *count)?)
    };
    let finish = |(x, stream, count): &mut (Array<u32>, Stream, u32)| {
        let sum = u64::from(*count) * u64::from(*count + 1) / 2;
        ensure!(stream.to_vec(x)?.wait()? == [sum as u32; 256], "the sum is wrong");
        Ok(())
    };
    let states = (0..8).map(state).collect::<Result<_>>()?;
    Ok(sampler_on_threads(states, 2000, |_| Ok(()), step, finish))
}

/// The time until another stream has fetched the result of the 30th of 60 kernels of 200 µs.
fn early_consumer(config: &Config) -> Result<Sampler> {
    let device = Device::open(config.clone())?;
    let (busy, consumer) = (Busy::new(&device)?, device.new_stream()?);
    let (mut early, mut late) = (busy.stream.zeros(1)?, busy.stream.zeros(1)?);
    let mut passes = 0;
    Ok(Box::new(move || {
        let start = Instant::now();
        (0..60).try_for_each(|at| busy.run(if at < 30 { &mut early } else { &mut late }, 200))?;
        let (fetched, time) = (consumer.to_vec(&early)?.wait()?, start.elapsed());
        passes += 1;
        ensure!(fetched == [30 * passes], "the count is wrong");
        device.synchronize()?;
        Ok(time.as_secs_f64() * 1e6)
    }))
}

/// A pass has some `quick` kernels, then for some `turns` a kernel of 70 µs and as much work on the host,
/// and then a wait.
fn slow_host(config: &Config, quick: usize, turns: usize) -> Result<Sampler> {
    let busy = Busy::new(&Device::open(config.clone())?)?;
    let count = busy.stream.zeros(1)?;
    let pass = move |count: &mut Array<u32>| {
        (0..quick).try_for_each(|_| busy.run(count, 0))?;
        for _ in 0..turns {
            busy.run(count, 70)?;
            let start = Instant::now();
            while start.elapsed() < Duration::from_micros(70) {}
        }
        Ok(busy.stream.synchronize()?)
    };
    Ok(sampler(count, 50, pass, |_| Ok(())))
}

/// Small products whose addresses never repeat.
fn moving_products(config: &Config) -> Result<Sampler> {
    let stream = Device::open(config.clone())?.streams().compute();
    let (all, result) = (stream.zeros::<bf16>(1 << 24)?, stream.alloc::<bf16>(8 * 64)?);
    let pass = move |(result, start): &mut (Array<bf16>, usize)| {
        for _ in 0..40 {
            *start = (*start + 128) % (all.len() - 4096);
            let (a, b) = (all.slice(..8 * 64)?, all.slice(*start..*start + 4096)?);
            stream.matmul(&Matmul::new(8, 64, 64), &a, &b, result)?;
        }
        Ok(stream.synchronize()?)
    };
    Ok(sampler((result, 0), 20, pass, |_| Ok(())))
}

/// Each loop comes five times and never again, while another stream runs a kernel of 50 ms.
fn passing_loops(config: &Config) -> Result<Sampler> {
    let device = Device::open(config.clone())?;
    let (busy, stream) = (Busy::new(&device)?, device.new_stream()?);
    let (mut count, mut x, mut y) = (stream.zeros(1)?, stream.zeros::<u32>(1)?, stream.zeros(1)?);
    let mut choices = 1u64;
    Ok(Box::new(move || {
        device.synchronize()?;
        busy.run(&mut count, 50_000)?;
        let start = Instant::now();
        for _ in 0..20 {
            choices = choices.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(17);
            for _ in 0..5 {
                for bit in 0..60 {
                    match choices >> bit & 1 {
                        0 => stream.add_scalar(&mut x, 1)?,
                        _ => stream.fill(&mut y, 1u32)?,
                    }
                }
                stream.synchronize()?;
            }
        }
        Ok(start.elapsed().as_secs_f64() * 1e6 / 100.0)
    }))
}
