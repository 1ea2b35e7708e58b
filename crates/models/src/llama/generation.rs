//! The settings of a request, and replies to a fixed list of prompts.

use super::cache::PAGE;
use super::sampler::Sampler;
use super::{Engine, EngineOptions, Llama, LlamaConfig, LlamaError, LlamaFloat, Result};

/// The most prompts in a batch.
const MAX_PROMPTS: usize = 1024;

/// Settings for [`Llama::generate`] and [`Engine::add`].
#[derive(Clone, Debug)]
#[must_use]
pub struct GenerateOptions {
    max_tokens: usize,
    pub(super) temperature: f32,
    pub(super) seed: u64,
    pub(super) eager: bool,
    pub(super) end_tokens: Vec<u32>,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self { max_tokens: 256, temperature: 0.0, seed: 0, eager: false, end_tokens: Vec::new() }
    }
}

impl GenerateOptions {
    /// Up to 256 tokens, each the likeliest.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most tokens in a reply. A reply also stops when it fills the model's context.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// 0 takes the likeliest token. More draws one, within the model's `top_k`, `top_p` and `min_p`. Its
    /// `repetition_penalty` applies to both.
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Decides the draws. A prompt's draws do not depend on the other prompts, except that each
    /// repeat of a prompt in one call of [`Llama::generate`] gets new ones.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Tokens that end a reply, beside [the model's](LlamaConfig::end_tokens).
    pub fn end_tokens(self, tokens: impl IntoIterator<Item = u32>) -> Self {
        Self { end_tokens: tokens.into_iter().collect(), ..self }
    }

    /// Whether a reply that decodes alone issues each step's operations anew, instead of replaying a captured graph.
    pub fn eager(self, eager: bool) -> Self {
        Self { eager, ..self }
    }

    /// Refuses the prompts and settings that [`Llama::generate`] would, without the model's weights.
    pub fn check(&self, config: &LlamaConfig, prompts: &[impl AsRef<[u32]>]) -> Result<()> {
        let prompts: Vec<&[u32]> = prompts.iter().map(AsRef::as_ref).collect();
        check(config, &prompts, self).map_err(|reason| LlamaError::Request { reason })
    }

    /// The most tokens that a prompt and its reply have together.
    pub(super) fn longest(&self, config: &LlamaConfig, prompt: &[u32]) -> usize {
        prompt.len().saturating_add(self.max_tokens).min(config.context)
    }
}

/// A token of a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NewToken {
    /// The index of the prompt that it answers, or the number that [`Engine::add`] gave its request.
    pub prompt: usize,
    /// The token.
    pub id: u32,
    /// Whether the reply ends with it, because it is an end token or there is no room for another.
    pub is_last: bool,
}

/// Replies in the making. Each item is a step, with a token for each unfinished reply whose prompt has been read.
#[derive(Debug)]
pub struct Generation<'a, T: LlamaFloat>(Engine<'a, T>);

impl<T: LlamaFloat> Llama<T> {
    /// Starts replies to up to 1024 prompts, on an [`Engine`] whose cache has room for all of them.
    pub fn generate(
        &self,
        prompts: &[impl AsRef<[u32]>],
        options: &GenerateOptions,
    ) -> Result<Generation<'_, T>> {
        options.check(self.config(), prompts)?;
        let prompts = prompts.iter().map(AsRef::as_ref).filter(|_| options.max_tokens > 0);
        let prompts: Vec<&[u32]> = prompts.collect();
        let room = |prompt: &&[u32]| options.longest(self.config(), prompt).next_multiple_of(PAGE);
        let sizes =
            EngineOptions::new().cache_tokens(prompts.iter().map(room).sum::<usize>().max(1));
        let mut engine = Engine::unprepared(self, &sizes)?;
        for (index, prompt) in prompts.iter().enumerate() {
            let repeats = prompts[..index].iter().filter(|earlier| *earlier == prompt).count();
            engine.scheduler.add(prompt, options, Sampler::new(options.seed, prompt, repeats));
        }
        Ok(Generation(engine))
    }
}

impl<T: LlamaFloat> Generation<'_, T> {
    /// Like [`next`](Iterator::next), but awaits the device instead of blocking. If the future is dropped,
    /// the next call gives its tokens.
    pub async fn next_step(&mut self) -> Option<Result<Vec<NewToken>>> {
        while self.0.unfinished() > 0 {
            match self.0.next_step().await {
                Ok(tokens) if tokens.is_empty() => {}
                step => return Some(step),
            }
        }
        None
    }
}

impl<T: LlamaFloat> Iterator for Generation<'_, T> {
    type Item = Result<Vec<NewToken>>;

    /// Ends once every reply has, or after an error.
    fn next(&mut self) -> Option<Self::Item> {
        while self.0.unfinished() > 0 {
            match self.0.step() {
                Ok(tokens) if tokens.is_empty() => {}
                step => return Some(step),
            }
        }
        None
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
