//! The loop that turns prompts into replies.

use std::fmt;

use anabranch::{Array, Graph, Pending, Stream};

use super::cache::Cache;
use super::kernels::{Candidate, PARTS, Row};
use super::sampler::Sampler;
use super::{Llama, LlamaConfig, LlamaError, LlamaFloat, Result};

/// The most prompts in a batch.
const MAX_PROMPTS: usize = 1024;
/// Prompts go through the network this many tokens at a time, which bounds the temporaries.
const PREFILL_ROWS: usize = 512;

/// Settings for [`Llama::generate`].
#[derive(Clone, Debug)]
#[must_use]
pub struct GenerateOptions {
    max_tokens: usize,
    temperature: f32,
    seed: u64,
    eager: bool,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self { max_tokens: 256, temperature: 0.0, seed: 0, eager: false }
    }
}

impl GenerateOptions {
    /// Up to 256 tokens, each the likeliest, from a graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most tokens in a reply. A reply also stops when it fills the model's context.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// 0 takes the likeliest token. More draws one, within the model's `top_k`, `top_p` and `min_p`.
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Decides the draws. A prompt's draws do not depend on the other prompts, except that each
    /// repeat of a prompt gets new ones.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Whether to issue each step's operations anew, instead of replaying a captured graph.
    pub fn eager(self, eager: bool) -> Self {
        Self { eager, ..self }
    }

    /// Refuses the prompts and settings that [`Llama::generate`] would, without the model's weights.
    pub fn check(&self, config: &LlamaConfig, prompts: &[impl AsRef<[u32]>]) -> Result<()> {
        let prompts: Vec<&[u32]> = prompts.iter().map(AsRef::as_ref).collect();
        check(config, &prompts, self).map_err(|reason| LlamaError::Request { reason })
    }
}

/// A token of a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NewToken {
    /// The index of the prompt that it answers.
    pub prompt: usize,
    /// The token.
    pub id: u32,
    /// Whether the reply ends with it, because it is an end token or there is no room for another.
    pub is_last: bool,
}

/// A batch of replies in the making. Each item is a step, with a token for each unfinished reply.
pub struct Generation<'a, T: LlamaFloat> {
    llama: &'a Llama<T>,
    options: GenerateOptions,
    cache: Cache<T>,
    batch: Vec<Sequence>,
    /// The step for a batch of this size. All that changes between steps is in device arrays.
    graph: Option<(Array<Row>, Graph<Scores<T>>)>,
}

struct Sequence {
    prompt: usize,
    /// The newest token, which the next step reads.
    row: Row,
    /// How many more tokens the reply may have.
    left: usize,
    sampler: Sampler,
}

/// What a step leaves on the device for each row.
struct Scores<T> {
    logits: Array<T>,
    likeliest: Array<Candidate>,
}

/// A step's likeliest tokens on their way to the host, and its logits if tokens are drawn.
type Downloads<T> = (Pending<Vec<Candidate>>, Option<Pending<Vec<T>>>);

impl<T: LlamaFloat> Llama<T> {
    /// Starts replies to up to 1024 prompts, as one batch on the device's compute stream.
    pub fn generate(
        &self,
        prompts: &[impl AsRef<[u32]>],
        options: &GenerateOptions,
    ) -> Result<Generation<'_, T>> {
        let (config, stream) = (self.config(), &self.device().streams().compute());
        options.check(config, prompts)?;
        let prompts: Vec<&[u32]> = prompts.iter().map(AsRef::as_ref).collect();
        let room = |prompt: &[u32]| options.max_tokens.min(config.context - prompt.len());
        let lengths: Vec<_> = prompts.iter().map(|prompt| prompt.len() + room(prompt)).collect();
        let mut cache = Cache::new(stream, config, &lengths)?;

        let (mut rows, mut batch) = (Vec::new(), Vec::new());
        for (index, prompt) in prompts.iter().enumerate() {
            let blocks = cache.grow(stream, index, prompt.len())?;
            rows.extend((0..).zip(*prompt).map(|(position, &token)| Row {
                token,
                position,
                blocks,
            }));
            // The last token waits for the first step, which needs its logits.
            let row = rows.pop().expect("no prompt is empty");
            let repeats = prompts[..index].iter().filter(|earlier| *earlier == prompt).count();
            let sampler = Sampler::new(options.seed, prompt, repeats);
            batch.push(Sequence { prompt: index, row, left: room(prompt), sampler });
        }
        for rows in rows.chunks(PREFILL_ROWS) {
            // SAFETY: the tokens were checked, and each has its own position in the grown cache.
            unsafe { self.forward(stream, &stream.array_from(rows)?, &mut cache)? };
        }
        Ok(Generation { llama: self, options: options.clone(), cache, batch, graph: None })
    }
}

impl<T: LlamaFloat> Generation<'_, T> {
    /// Like [`next`](Iterator::next), but awaits the device instead of blocking. If the future is dropped,
    /// the next call repeats its step.
    pub async fn next_step(&mut self) -> Option<Result<Vec<NewToken>>> {
        let issued = self.is_unfinished().then(|| self.issue())?;
        let step = async {
            let (likeliest, logits) = issued?;
            let logits = if let Some(logits) = logits { logits.await? } else { Vec::new() };
            self.choose(&likeliest.await?, &logits)
        };
        Some(step.await.inspect_err(|_| self.batch.clear()))
    }

    fn is_unfinished(&self) -> bool {
        self.batch.iter().any(|sequence| sequence.left > 0)
    }

    fn step(&mut self) -> Result<Vec<NewToken>> {
        let (likeliest, logits) = self.issue()?;
        self.choose(&likeliest.wait()?, &logits.map_or(Ok(Vec::new()), Pending::wait)?)
    }

    fn issue(&mut self) -> Result<Downloads<T>> {
        let Self { llama, options, cache, batch, graph } = self;
        let stream = &llama.device().streams().compute();
        // A new batch size costs a capture, so finished sequences idle until they are half of all.
        if 2 * batch.iter().filter(|sequence| sequence.left > 0).count() <= batch.len() {
            batch.retain(|sequence| sequence.left > 0);
            *graph = None;
        }
        for sequence in batch.iter() {
            cache.grow(stream, sequence.prompt, sequence.row.position as usize + 1)?;
        }

        let rows: Vec<Row> = batch.iter().map(|sequence| sequence.row).collect();
        let mut score = |stream: &Stream, rows: &Array<Row>| {
            // SAFETY: when this runs, `rows` has one row for each sequence, for which the cache has
            // grown. Its token was checked, or is the index of a logit.
            let hidden = unsafe { llama.forward(stream, rows, cache)? };
            let logits = llama.logits(stream, &hidden)?;
            Ok(Scores { likeliest: llama.kernels.argmax(stream, &logits)?, logits })
        };
        if graph.is_none() && !options.eager {
            let input = stream.alloc(rows.len())?;
            let step = llama.device().capture(|stream| score(stream, &input))?;
            *graph = Some((input, step));
        }
        let scores = match graph {
            Some((input, step)) => {
                stream.upload(&rows, input)?;
                stream.replay(step)?;
                step.output()
            }
            None => &score(stream, &stream.array_from(&rows)?)?,
        };
        let logits = (options.temperature > 0.0).then(|| stream.to_vec(&scores.logits));
        Ok((stream.to_vec(&scores.likeliest)?, logits.transpose()?))
    }

    fn choose(&mut self, likeliest: &[Candidate], logits: &[T]) -> Result<Vec<NewToken>> {
        let Self { llama, options, batch, .. } = self;
        let config = llama.config();
        let mut tokens = Vec::new();
        for (index, sequence) in batch.iter_mut().enumerate().filter(|(_, it)| it.left > 0) {
            let mut id = Candidate::best(&likeliest[index * PARTS..][..PARTS])?;
            if options.temperature > 0.0 {
                let logits = &logits[index * config.vocabulary..][..config.vocabulary];
                id = sequence.sampler.draw(logits, options.temperature, config.filter);
            }
            sequence.left = if config.end_tokens.contains(&id) { 0 } else { sequence.left - 1 };
            sequence.row = Row { token: id, position: sequence.row.position + 1, ..sequence.row };
            tokens.push(NewToken { prompt: sequence.prompt, id, is_last: sequence.left == 0 });
        }
        Ok(tokens)
    }
}

impl<T: LlamaFloat> Iterator for Generation<'_, T> {
    type Item = Result<Vec<NewToken>>;

    /// Ends once every reply has, or after an error.
    fn next(&mut self) -> Option<Self::Item> {
        self.is_unfinished().then(|| self.step().inspect_err(|_| self.batch.clear()))
    }
}

impl<T: LlamaFloat> fmt::Debug for Generation<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Generation({} sequences of {:?})", self.batch.len(), self.llama)
    }
}

fn check(
    config: &LlamaConfig,
    prompts: &[&[u32]],
    options: &GenerateOptions,
) -> Result<(), String> {
    let (&LlamaConfig { context, vocabulary, .. }, temperature) = (config, options.temperature);
    if !(temperature >= 0.0 && temperature.is_finite()) {
        return Err(format!("the temperature is {temperature}, but must be finite and at least 0"));
    }
    if prompts.len() > MAX_PROMPTS {
        return Err(format!(
            "there are {} prompts, but a batch holds {MAX_PROMPTS}",
            prompts.len()
        ));
    }
    for (number, prompt) in (1..).zip(prompts) {
        if prompt.is_empty() {
            return Err(format!("prompt {number} has no tokens"));
        }
        if prompt.len() >= context {
            return Err(format!(
                "prompt {number} has {} tokens, but it must fit with its reply in the model's \
                 context of {context}",
                prompt.len()
            ));
        }
        if let Some(token) = prompt.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(format!(
                "prompt {number} has token {token}, but the model has only {vocabulary}"
            ));
        }
    }
    Ok(())
}
