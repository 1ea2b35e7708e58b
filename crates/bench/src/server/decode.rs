//! Decoding one sequence with a Llama model, and loading one.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::Instant;

use anabranch::{Config, Device, bf16};
use anabranch_models::{GenerateOptions, Llama, LlamaFloat};
use anyhow::{Context as _, Result, ensure};

use super::files::{LLAMA_1B, Shape};
use crate::Sampler;

/// The timed tokens lie evenly around this position.
const CONTEXT: usize = 256;
/// The steps before them, which capture the graph or let the stream learn it.
const WARM_UP: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Graph,
    Eager,
    /// From the graph, and each token is awaited.
    Awaited,
}

/// The time of one token, which the host reads back. It is in `bf16` on a GPU, and in `f32` on the CPU.
pub fn tokens(config: &Config, shape: Shape, way: Way) -> Result<Sampler> {
    let (device, folder) = (Device::open(config.clone())?, shape.save()?);
    match device.is_gpu() {
        true => sample(Llama::<bf16>::load(&device, folder.path())?, way, 64),
        false => sample(Llama::<f32>::load(&device, folder.path())?, way, 16),
    }
}

fn sample<T: LlamaFloat>(llama: Llama<T>, way: Way, count: usize) -> Result<Sampler> {
    let (expected, _) = reply(&llama, Way::Graph, count)?;
    Ok(Box::new(move || {
        let (tokens, time) = reply(&llama, way, count)?;
        ensure!(tokens == expected, "the reply is {tokens:?}, but was {expected:?}");
        Ok(time)
    }))
}

/// So many tokens, and the microseconds of each.
fn reply<T: LlamaFloat>(llama: &Llama<T>, way: Way, count: usize) -> Result<(Vec<u32>, f64)> {
    let prompt = Vec::from_iter(0..(CONTEXT - count / 2 - WARM_UP) as u32);
    let options = GenerateOptions::new().max_tokens(WARM_UP + count).eager(way == Way::Eager);
    let mut generation = llama.generate(&[prompt], &options)?;
    let mut next = |_| {
        let step =
            if way == Way::Awaited { block_on(generation.next_step()) } else { generation.next() };
        anyhow::Ok(step.context("the reply ended early")??[0].id)
    };
    (0..WARM_UP).map(&mut next).collect::<Result<Vec<_>>>()?;
    let start = Instant::now();
    let tokens = (0..count).map(next).collect::<Result<_>>()?;
    Ok((tokens, start.elapsed().as_secs_f64() * 1e6 / count as f64))
}

/// An executor that sleeps until it is woken, as a server's does.
fn block_on<F: Future>(future: F) -> F::Output {
    struct Sleeper(Thread);

    impl Wake for Sleeper {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let (waker, mut future) =
        (Waker::from(Arc::new(Sleeper(std::thread::current()))), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => std::thread::park(),
        }
    }
}

/// From the page cache to the device, whose pool is empty each time.
pub fn load_weights(config: &Config) -> Result<Sampler> {
    let (device, folder) = (Device::open(config.clone())?, LLAMA_1B.save()?);
    let mut first = None;
    Ok(Box::new(move || {
        device.synchronize().and_then(|()| device.trim())?;
        let start = Instant::now();
        let llama = Llama::<bf16>::load(&device, folder.path())?;
        device.synchronize()?;
        let time = start.elapsed().as_secs_f64() * 1e6;
        let options = GenerateOptions::new().max_tokens(1).eager(true);
        let token =
            llama.generate(&[[1, 2]], &options)?.next().context("there is no reply")??[0].id;
        ensure!(*first.get_or_insert(token) == token, "two loads gave different replies");
        Ok(time)
    }))
}
