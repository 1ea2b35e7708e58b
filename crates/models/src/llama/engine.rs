//! Continuous batching: requests come and go, and each step runs whichever are there as one batch.

use std::collections::VecDeque;
use std::fmt;

use anabranch::{Array, Graph, LibraryCall, Matmul, Pending, Stream, Tuning};

use super::cache::{Batch, Cache, PAGE, ragged_attention};
use super::kernels::NO_TOKEN;
use super::sampler::{Sampler, penalised};
use super::scheduler::{Plan, Scheduler};
use super::{GenerateOptions, Llama, LlamaError, LlamaFloat, NewToken, Result};

/// These limits keep rows and their places in the cache within 32 bits.
const MAX_CACHE_TOKENS: usize = 1 << 31;
const MAX_STEP_TOKENS: usize = 1 << 16;

/// The sizes of an [`Engine`].
#[derive(Clone, Debug)]
#[must_use]
pub struct EngineOptions {
    cache_tokens: Option<usize>,
    step_tokens: usize,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self { cache_tokens: None, step_tokens: 2048 }
    }
}

impl EngineOptions {
    /// A cache as long as the model's context, and steps of up to 2,048 tokens.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many tokens the cache holds, over all sequences. It is rounded up to pages of 16.
    pub fn cache_tokens(self, tokens: usize) -> Self {
        Self { cache_tokens: Some(tokens), ..self }
    }

    /// The most tokens that a step reads. More read prompts faster, and fewer keep each step short.
    pub fn step_tokens(self, step_tokens: usize) -> Self {
        Self { step_tokens, ..self }
    }
}

/// Answers requests that may arrive at any time, on the device's compute stream.
///
/// ```no_run
/// use anabranch::{Device, bf16};
/// use anabranch_models::{Engine, EngineOptions, GenerateOptions, Llama};
///
/// let llama = Llama::<bf16>::load(Device::global()?, "SmolLM2-135M-Instruct")?;
/// let mut engine = Engine::new(&llama, &EngineOptions::new().cache_tokens(100_000))?;
/// engine.add(&[1, 9690, 198], &GenerateOptions::new().max_tokens(20))?;
/// while engine.unfinished() > 0 {
///     for token in engine.step()? {
///         println!("request {} goes on with {}", token.prompt, token.id);
///     }
/// }
/// # Ok::<(), anabranch_models::LlamaError>(())
/// ```
pub struct Engine<'a, T: LlamaFloat> {
    llama: &'a Llama<T>,
    stream: Stream,
    pub(super) scheduler: Scheduler<'a>,
    pages: usize,
    caches: Vec<Cache<T>>,
    /// The likeliest tokens of the last step, which the next one reads on the device.
    likeliest: Array<u32>,
    /// At most two steps, oldest first.
    issued: VecDeque<Step<T>>,
    alone: Option<Alone<T>>,
}

/// The results of a step, on their way to the host.
struct Step<T> {
    requests: Vec<usize>,
    /// Only if the host chooses a token. They arrive before `likeliest`.
    logits: Option<Pending<Vec<T>>>,
    likeliest: Pending<Vec<u32>>,
}

/// The step of a request that decodes alone. It is too short to hide the time of issuing it, so it is a graph.
struct Alone<T> {
    request: usize,
    batch: Batch,
    logits: Graph<Array<T>>,
}

impl<'a, T: LlamaFloat> Engine<'a, T> {
    /// Allocates the cache, and loads the code that steps need, so that no request waits for that.
    pub fn new(llama: &'a Llama<T>, options: &EngineOptions) -> Result<Self> {
        let (engine, config) = (Self::unprepared(llama, options)?, llama.config());
        // A few rows and many take different code. This mode loads it, and tunes nothing.
        let tuning = Tuning::Deterministic;
        for rows in [2, options.step_tokens] {
            let product = Matmul::new(rows, config.heads.qkv_len(), config.hidden);
            let product = product.transpose_b(true).tuning(tuning);
            llama.device().prepare(&LibraryCall::matmul::<T>(&product))?;
        }
        let attention = ragged_attention(config.heads, 1, 2, 1).tuning(tuning);
        let call = LibraryCall::attention::<T>(&attention).query_lens().key_lens();
        llama.device().prepare(&call.pages(PAGE, engine.caches[0].keys.len()))?;
        Ok(engine)
    }

    /// An engine that loads code only when a step needs it.
    pub(super) fn unprepared(llama: &'a Llama<T>, options: &EngineOptions) -> Result<Self> {
        let (config, stream) = (llama.config(), llama.device().streams().compute());
        let cache_tokens = options.cache_tokens.unwrap_or(config.context);
        for (name, tokens, most) in [
            ("the cache", cache_tokens, MAX_CACHE_TOKENS),
            ("a step", options.step_tokens, MAX_STEP_TOKENS),
        ] {
            if !(1..=most).contains(&tokens) {
                let reason = format!("{name} must hold from 1 to {most} tokens, not {tokens}");
                return Err(LlamaError::Request { reason });
            }
        }
        let pages = cache_tokens.div_ceil(PAGE);
        Ok(Self {
            llama,
            pages,
            caches: Cache::for_layers(&stream, config, pages)?,
            likeliest: stream.zeros(options.step_tokens)?,
            scheduler: Scheduler::new(config, pages, options.step_tokens),
            issued: VecDeque::new(),
            alone: None,
            stream,
        })
    }

    /// Adds a request, and returns the number that its tokens have as [`NewToken::prompt`]. Requests start in
    /// this order, each once the cache has room for its prompt and its longest reply.
    pub fn add(&mut self, prompt: &[u32], options: &GenerateOptions) -> Result<usize> {
        let (config, room) = (self.llama.config(), self.pages * PAGE);
        options.check(config, &[prompt])?;
        let reason = match options.longest(config, prompt) {
            longest if longest == prompt.len() => "`max_tokens` must be at least 1, not 0".into(),
            longest if longest > room => format!(
                "the prompt and its reply may have {longest} tokens, but the cache holds {room}"
            ),
            _ => {
                let sampler = Sampler::new(options.seed, prompt, 0);
                return Ok(self.scheduler.add(prompt, options, sampler));
            }
        };
        Err(LlamaError::Request { reason })
    }

    /// How many requests are running or waiting.
    pub fn unfinished(&self) -> usize {
        self.scheduler.unfinished()
    }

    /// Waits for a step, and returns a token for each reply that it extends. There may be none, as when the step
    /// only read a part of a prompt. An error ends all requests, after which new ones can be added.
    pub fn step(&mut self) -> Result<Vec<NewToken>> {
        let tokens = self.issue().and_then(|()| match self.issued.pop_front() {
            Some(step) => self.accept(&step.requests, &step.likeliest.wait()?, step.logits),
            None => Ok(Vec::new()),
        });
        tokens.inspect_err(|_| self.clear())
    }

    /// Like [`step`](Self::step), but awaits the device instead of blocking. If the future is dropped, the next
    /// call gives its tokens.
    pub async fn next_step(&mut self) -> Result<Vec<NewToken>> {
        let tokens = async {
            self.issue()?;
            let Some(step) = self.issued.front_mut() else { return Ok(Vec::new()) };
            let likeliest = (&mut step.likeliest).await?;
            let step = self.issued.pop_front().expect("it was just awaited");
            self.accept(&step.requests, &likeliest, step.logits)
        };
        tokens.await.inspect_err(|_| self.clear())
    }

    /// Stays one step ahead of the one that the host waits for, so that the device is never idle. A step in which
    /// the host chooses a token allows none ahead.
    fn issue(&mut self) -> Result<()> {
        while self.issued.len() < 2 && self.issued.iter().all(|step| step.logits.is_none()) {
            let plan = self.scheduler.plan();
            if plan.chunks.is_empty() {
                break;
            }
            let logits = self.run(&plan)?;
            // A step without tokens downloads one too, so that there is something to wait for.
            let likeliest = self.likeliest.slice(..plan.requests.len().max(1))?;
            let likeliest = self.stream.to_vec(&likeliest)?;
            self.issued.push_back(Step { requests: plan.requests, logits, likeliest });
        }
        Ok(())
    }

    /// Issues the work of a step, and the download of its logits if the host needs them.
    fn run(&mut self, plan: &Plan) -> anabranch::Result<Option<Pending<Vec<T>>>> {
        let Self { llama, stream, caches, likeliest, alone, .. } = self;
        let mut score = |stream: &Stream, batch: &Batch| {
            // SAFETY: the scheduler's tokens were checked, or are places in `likeliest`. It gives each sequence
            // pages of its own in these caches.
            let hidden = unsafe { llama.forward(stream, batch, likeliest, caches)? };
            let hidden = match plan.last_rows.len() {
                0 => return stream.alloc(0),
                all if all == batch.rows.len() => hidden,
                _ => llama.kernels.gather(stream, &plan.last_rows, &hidden)?,
            };
            let logits = llama.logits(stream, &hidden)?;
            llama.kernels.argmax(stream, &logits, likeliest)?;
            Ok(logits)
        };
        let logits = match (&plan.requests[..], &plan.chunks[..]) {
            (&[request], [chunk]) if chunk.tokens.len() == 1 && !plan.is_eager => {
                let step = match alone.take().filter(|step| step.request == request) {
                    Some(mut step) => {
                        stream.upload(&Vec::from_iter(chunk.rows()), &mut step.batch.rows)?;
                        step
                    }
                    None => {
                        let batch = Batch::upload(stream, &plan.chunks)?;
                        let logits = llama.device().capture(|stream| score(stream, &batch))?;
                        Alone { request, batch, logits }
                    }
                };
                stream.replay(&step.logits)?;
                alone.insert(step).logits.output()
            }
            _ => &score(stream, &Batch::upload(stream, &plan.chunks)?)?,
        };
        plan.needs_logits.then(|| stream.to_vec(logits)).transpose()
    }

    /// Gives each request of a finished step its token.
    fn accept(
        &mut self,
        requests: &[usize],
        likeliest: &[u32],
        logits: Option<Pending<Vec<T>>>,
    ) -> Result<Vec<NewToken>> {
        let (config, logits) = (self.llama.config(), logits.map_or(Ok(Vec::new()), Pending::wait)?);
        let mut tokens = Vec::new();
        for (row, &request) in requests.iter().enumerate() {
            let added = self.scheduler.extend(request, |sequence| {
                match (likeliest[row], sequence.options.temperature) {
                    (NO_TOKEN, _) => Err(LlamaError::NonFinite),
                    (token, 0.0) if config.repetition_penalty == 1.0 => Ok(token),
                    (_, temperature) => {
                        let logits = &logits[row * config.vocabulary..][..config.vocabulary];
                        let logits = penalised(logits, &sequence.tokens, config.repetition_penalty);
                        Ok(sequence.sampler.draw(&logits, temperature, config.filter))
                    }
                }
            })?;
            tokens.extend(added.map(|(id, is_last)| NewToken { prompt: request, id, is_last }));
        }
        Ok(tokens)
    }

    fn clear(&mut self) {
        self.scheduler.clear();
        self.issued.clear();
    }
}

impl<T: LlamaFloat> fmt::Debug for Engine<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Engine({} requests for {:?})", self.unfinished(), self.llama)
    }
}
