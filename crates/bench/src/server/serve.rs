//! Many requests of random lengths through the continuous-batching engine, with nothing prepared for them.

use std::time::Instant;

use anabranch::{Config, Device, bf16};
use anabranch_models::{Engine, EngineOptions, GenerateOptions, Llama};
use anyhow::{Result, ensure};

use super::files::LLAMA_1B;

const REQUESTS: usize = 400;
const LONGEST_PROMPT: usize = 1200;
const LONGEST_REPLY: usize = 500;
/// This is 12 GiB, in which all the requests fit at once.
const CACHE_TOKENS: usize = 3 << 17;

/// A prompt, and the length of its reply.
type Request = (Vec<u32>, usize);

/// What [`serve`] measured. Times are in microseconds.
#[derive(Debug)]
pub struct Served {
    /// The time to make the engine, which allocates its cache and loads code.
    pub setup: f64,
    /// The pass that meets each shape for the first time.
    pub cold: Pass,
    /// The same requests again.
    pub warm: Pass,
}

/// One pass over all the requests.
#[derive(Debug)]
pub struct Pass {
    /// The time from each step's tokens to the next one's. The first includes adding the requests.
    pub steps: Vec<f64>,
    /// The tokens of each reply.
    pub replies: Vec<Vec<u32>>,
    /// The least that the pass reads: the weights for each step, and a sequence's cache for each of its new tokens.
    pub bytes: usize,
}

/// Serves the same requests twice on one device, which starts with no stored plans.
pub fn serve(config: &Config) -> Result<Served> {
    let mut config = config.clone();
    config.cache_dir = None;
    let llama = Llama::<bf16>::load(&Device::open(config)?, LLAMA_1B.save()?.path())?;
    let mut rng = fastrand::Rng::with_seed(1);
    let requests = Vec::from_iter((0..REQUESTS).map(|_| {
        let prompt = (0..rng.usize(1..=LONGEST_PROMPT)).map(|_| rng.u32(..100_000)).collect();
        (prompt, rng.usize(1..=LONGEST_REPLY))
    }));

    let start = Instant::now();
    let mut engine = Engine::new(&llama, &EngineOptions::new().cache_tokens(CACHE_TOKENS))?;
    let setup = start.elapsed().as_secs_f64() * 1e6;
    Ok(Served { setup, cold: pass(&mut engine, &requests)?, warm: pass(&mut engine, &requests)? })
}

fn pass(engine: &mut Engine<bf16>, requests: &[Request]) -> Result<Pass> {
    let (mut steps, mut replies) = (Vec::new(), vec![Vec::new(); requests.len()]);
    let mut last = Instant::now();
    for (prompt, len) in requests {
        engine.add(prompt, &GenerateOptions::new().max_tokens(*len))?;
    }
    while engine.unfinished() > 0 {
        for token in engine.step()? {
            // The engine's numbers go on from one pass to the next.
            replies[token.prompt % requests.len()].push(token.id);
        }
        let start = std::mem::replace(&mut last, Instant::now());
        steps.push((last - start).as_secs_f64() * 1e6);
    }

    let mut cached = 0;
    for ((prompt, len), reply) in requests.iter().zip(&replies) {
        ensure!(reply.len() == *len, "a reply has {} tokens, not {len}", reply.len());
        cached += (prompt.len()..prompt.len() + len).sum::<usize>();
    }
    let bytes = steps.len() * LLAMA_1B.weight_bytes() + cached * LLAMA_1B.cache_bytes();
    Ok(Pass { steps, replies, bytes })
}
