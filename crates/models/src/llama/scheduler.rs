//! Decides what each step reads, and which pages each sequence has. Nothing here touches the device.

use std::collections::VecDeque;

use super::cache::{Chunk, PAGE};
use super::sampler::Sampler;
use super::{GenerateOptions, LlamaConfig};

/// A request, and how far it has come.
pub(super) struct Sequence {
    pub options: GenerateOptions,
    pub sampler: Sampler,
    request: usize,
    /// The prompt, and the tokens of the reply that have reached the host.
    pub tokens: Vec<u32>,
    /// The most tokens that the prompt and the reply may have together.
    longest: usize,
    /// How many tokens the steps issued so far have read.
    issued: usize,
    /// The place of its newest token among those of the step that made it.
    place: usize,
    pages: Vec<u32>,
}

/// The work of one step.
#[derive(Default)]
pub(super) struct Plan {
    pub chunks: Vec<Chunk>,
    /// The requests that get a token, which are those whose chunk does not stop within a prompt.
    pub requests: Vec<usize>,
    /// The last row of each of those.
    pub last_rows: Vec<u32>,
    /// Whether the host chooses any of their tokens, by a draw or with a penalty.
    pub needs_logits: bool,
    /// Whether any of them forbids a captured graph.
    pub is_eager: bool,
}

pub(super) struct Scheduler<'a> {
    config: &'a LlamaConfig,
    step_tokens: usize,
    free_pages: Vec<u32>,
    waiting: VecDeque<Sequence>,
    /// The sequences that have pages, oldest first. So all that decode come before any prompt.
    running: Vec<Sequence>,
    added: usize,
}

impl<'a> Scheduler<'a> {
    pub fn new(config: &'a LlamaConfig, pages: usize, step_tokens: usize) -> Self {
        let (waiting, running) = Default::default();
        let free_pages = (0..pages as u32).collect();
        Self { config, step_tokens, free_pages, waiting, running, added: 0 }
    }

    /// The prompt must be valid, and fit in the cache with a reply of at least one token.
    pub fn add(&mut self, prompt: &[u32], options: &GenerateOptions, sampler: Sampler) -> usize {
        let request = self.added;
        self.added += 1;
        self.waiting.push_back(Sequence {
            options: options.clone(),
            sampler,
            request,
            tokens: prompt.to_vec(),
            longest: options.longest(self.config, prompt),
            issued: 0,
            place: 0,
            pages: Vec::new(),
        });
        request
    }

    pub fn unfinished(&self) -> usize {
        self.waiting.len() + self.running.len()
    }

    /// Fills the next step. Of the earlier steps, only the last may still owe its tokens.
    pub fn plan(&mut self) -> Plan {
        let (mut plan, mut rows, mut index) = (Plan::default(), 0, 0);
        while rows < self.step_tokens && (index < self.running.len() || self.admit()) {
            let sequence = &mut self.running[index];
            index += 1;
            // The next token may still be on the device, and the last of a reply is never read.
            let start = sequence.issued;
            let readable = sequence.tokens.len().max(start + 1).min(sequence.longest - 1);
            let end = readable.min(start + self.step_tokens - rows);
            if start == end {
                continue;
            }
            let tokens = match sequence.tokens.get(start..end) {
                Some(tokens) => tokens.to_vec(),
                None => vec![(self.config.vocabulary + sequence.place) as u32],
            };
            plan.chunks.push(Chunk { start, tokens, pages: sequence.pages.clone() });
            (rows, sequence.issued) = (rows + end - start, end);
            if end == readable {
                sequence.place = plan.requests.len();
                plan.requests.push(sequence.request);
                plan.last_rows.push(rows as u32 - 1);
                plan.needs_logits |=
                    sequence.options.temperature > 0.0 || self.config.repetition_penalty != 1.0;
                plan.is_eager |= sequence.options.eager;
            }
        }
        plan
    }

    /// Starts the oldest request that waits, if there are pages for its longest reply. It then never lacks one.
    fn admit(&mut self) -> bool {
        let needed = self.waiting.front().map(|sequence| sequence.longest.div_ceil(PAGE));
        let Some(left) = needed.and_then(|needed| self.free_pages.len().checked_sub(needed)) else {
            return false;
        };
        let pages = self.free_pages.split_off(left);
        self.running
            .extend(self.waiting.pop_front().map(|sequence| Sequence { pages, ..sequence }));
        true
    }

    /// Adds the token that `choose` gives to a reply. Returns it, and whether it is the last. Returns `None` if
    /// the reply had ended, which the step that was issued ahead could not know.
    pub fn extend<E>(
        &mut self,
        request: usize,
        choose: impl FnOnce(&mut Sequence) -> Result<u32, E>,
    ) -> Result<Option<(u32, bool)>, E> {
        let Ok(index) = self.running.binary_search_by_key(&request, |it| it.request) else {
            return Ok(None);
        };
        let sequence = &mut self.running[index];
        let token = choose(sequence)?;
        sequence.tokens.push(token);
        let ends = [&self.config.end_tokens, &sequence.options.end_tokens];
        let is_last = sequence.tokens.len() == sequence.longest
            || ends.iter().any(|ends| ends.contains(&token));
        if is_last {
            // A step may still use these pages, but the stream runs it before any that reuses them.
            self.free_pages.extend(self.running.remove(index).pages);
        }
        Ok(Some((token, is_last)))
    }

    /// Forgets all requests.
    pub fn clear(&mut self) {
        self.waiting.clear();
        self.free_pages.extend(self.running.drain(..).flat_map(|sequence| sequence.pages));
    }
}
