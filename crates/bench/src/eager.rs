//! Loops of tiny kernels that are written with no capture.

use std::fmt::Write;

use std::time::Instant;

use anabranch::{Array, Config, Device, Grid, In, Kernel, Out, Stream};
use anyhow::{Result, ensure};

use crate::tiny::{Operands, Tiny};
use crate::{LAUNCHES, Sampler, TINY_LEN, sampler};

/// The launches between two waits.
pub const PASS: usize = 300;
/// The number of kernels in [`eager_source`].
pub const KERNELS: usize = 16;
/// The length of the array of which each launch reads a part.
pub const TABLE_LEN: usize = 1 << 16;
/// Enough passes for a result to have come from graphs, where there are any.
pub const CHECKED_PASSES: usize = 6;

/// How one pass differs from the last.
#[derive(Clone, Copy, Debug)]
pub enum Passes {
    /// It does not.
    Equal,
    /// Every launch has another scalar and another address.
    Changing,
    /// The kernels come in another order.
    Random,
}

/// One launch: `y[i] = x[i] + table[offset + i] + scalar + kernel`.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    /// The number in the kernel's name.
    pub kernel: usize,
    /// Where the second input starts in the table.
    pub offset: usize,
    /// The kernel's last argument.
    pub scalar: u32,
}

impl Passes {
    /// The launch with this number, counted through all the passes.
    pub fn turn(self, number: usize) -> Turn {
        let same = Turn { kernel: 0, offset: 0, scalar: 1 };
        match self {
            Self::Equal => same,
            Self::Changing => {
                let offset = number / PASS % (TABLE_LEN - TINY_LEN);
                Turn { offset, scalar: number as u32, ..same }
            }
            Self::Random => {
                let word = (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
                let word = (word ^ word >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
                Turn { kernel: (word >> 40) as usize % KERNELS, ..same }
            }
        }
    }

    /// Checks the result of [`CHECKED_PASSES`] passes, from zeros and a table that holds 0, 1, 2 and so on.
    pub fn check(self, result: &[u32]) -> Result<()> {
        let turns = (0..CHECKED_PASSES * PASS).map(|number| self.turn(number));
        let first: u32 = turns.map(|turn| (turn.offset + turn.kernel) as u32 + turn.scalar).sum();
        let expected = (0..TINY_LEN).map(|at| first + (at * CHECKED_PASSES * PASS) as u32);
        ensure!(expected.eq(result.iter().copied()), "the loop's result is wrong");
        Ok(())
    }
}

/// The kernels `turn0`, `turn1` and so on, for peers too.
pub fn eager_source() -> String {
    (0..KERNELS).fold(String::new(), |mut source, kernel| {
        let _ = write!(
            source,
            r#"extern "C" __global__ void turn{kernel}(const unsigned* x, const unsigned* b, unsigned* y, unsigned k) {{
                y[threadIdx.x] = x[threadIdx.x] + b[threadIdx.x] + k + {kernel};
            }}"#
        );
        source
    })
}

type Parameters = (In<u32>, In<u32>, Out<u32>, u32);

struct Looper {
    stream: Stream,
    kernels: Vec<Kernel<Parameters>>,
    passes: Passes,
    issued: usize,
    table: Array<u32>,
    x: Array<u32>,
}

impl Looper {
    fn pass(&mut self) -> Result<()> {
        for number in self.issued..self.issued + PASS {
            let Turn { kernel, offset, scalar } = self.passes.turn(number);
            let (b, mut y) =
                (self.table.slice(offset..offset + TINY_LEN)?, self.stream.alloc(TINY_LEN)?);
            let arguments = (&self.x, &b, &mut y, scalar);
            // SAFETY: each array has an element for each thread.
            unsafe {
                self.stream.launch(&self.kernels[kernel], Grid::for_len(TINY_LEN), arguments)?
            };
            self.x = y;
        }
        self.issued += PASS;
        Ok(self.stream.synchronize()?)
    }
}

/// The time for each launch, when each writes a new array and the last one's is dropped.
pub(crate) fn passes(config: &Config, passes: Passes) -> Result<Sampler> {
    let (device, source) = (Device::open(config.clone())?, eager_source());
    let load = |kernel: usize| {
        let name = format!("turn{kernel}");
        let builder = device.kernel::<Parameters>(&name).cuda(&source);
        let add = move |x: u32, b: u32, k: u32| x.wrapping_add(b + kernel as u32).wrapping_add(k);
        builder
            .cpu(move |(x, b, y, k)| {
                y.iter_mut().zip(x.iter().zip(b)).for_each(|(y, (&x, &b))| *y = add(x, b, k));
            })
            .load()
    };
    let (kernels, stream) =
        ((0..KERNELS).map(load).collect::<Result<_, _>>()?, device.streams().compute());
    let (mut table, x) = (stream.alloc(TABLE_LEN)?, stream.zeros(TINY_LEN)?);
    stream.sequence(&mut table, 0)?;
    let mut looper = Looper { stream, kernels, passes, issued: 0, table, x };
    (0..CHECKED_PASSES).try_for_each(|_| looper.pass())?;
    passes.check(&looper.stream.to_vec(&looper.x)?.wait()?)?;
    let mut whole = sampler(looper, 5, Looper::pass, |_| Ok(()));
    Ok(Box::new(move || Ok(whole()? / PASS as f64)))
}

pub(crate) fn launch_wait(config: &Config) -> Result<Sampler> {
    let (device, tiny) = Tiny::open(config)?;
    let stream = device.streams().compute();
    stream.set_auto_graphs(config.auto_graphs);
    let (reader, mut x) = (stream.clone(), Operands::new(&stream)?);
    let step = move |x: &mut Operands| {
        tiny.launch(&stream, &x.a, &x.b, &mut x.c)?;
        Ok(stream.synchronize()?)
    };
    step(&mut x)?;
    x.check(&reader, &x.c, 1)?;
    Ok(sampler(x, LAUNCHES, step, |_| Ok(())))
}

/// How long the start of a known run is held back, if the program then makes no further call.
pub(crate) fn held_start(config: &Config) -> Result<Sampler> {
    let device = Device::open(config.clone())?;
    let stream = device.streams().compute();
    let mut x = stream.zeros::<u32>(1)?;
    let is_held = move || {
        let counters = device.counters();
        counters.operations > counters.eager + counters.replayed
    };
    Ok(Box::new(move || {
        for _ in 0..1000 {
            (0..12).try_for_each(|_| stream.add_scalar(&mut x, 1))?;
            stream.synchronize()?;
            let start = Instant::now();
            stream.add_scalar(&mut x, 1)?;
            let was_held = is_held();
            while is_held() {
                std::hint::spin_loop();
            }
            let time = start.elapsed().as_secs_f64() * 1e6;
            stream.synchronize()?;
            if was_held {
                return Ok(time);
            }
        }
        anyhow::bail!("no operation was held back; this row needs automatic graphs")
    }))
}
