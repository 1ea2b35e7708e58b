//! Draws tokens from logits, on the host.

use super::LlamaFloat;

/// Which tokens may be drawn. The three apply in this order, as in transformers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Filter {
    /// Only this many of the likeliest, unless it is 0.
    pub top_k: usize,
    /// Only the fewest that have this share of the probability.
    pub top_p: f64,
    /// Only those that have this share of the likeliest one's probability.
    pub min_p: f64,
}

/// The logits, with those of the tokens that have been `seen` made less likely, once each, by the factor `penalty`.
pub(super) fn penalised<T: LlamaFloat>(logits: &[T], seen: &[u32], penalty: f32) -> Vec<f32> {
    let mut scores = Vec::from_iter(logits.iter().map(|logit| logit.wide()));
    for &token in seen {
        let logit = logits[token as usize].wide();
        let score = if logit < 0.0 { logit * penalty } else { logit / penalty };
        scores[token as usize] = score.clamp(f32::MIN, f32::MAX);
    }
    scores
}

/// The random numbers of one reply.
pub(super) struct Sampler(fastrand::Rng);

impl Sampler {
    /// `repeats` counts the earlier prompts of the batch that equal this one.
    pub fn new(seed: u64, prompt: &[u32], repeats: usize) -> Self {
        let mix = |state: u64, word: u64| fastrand::Rng::with_seed(state).u64(..) ^ word;
        let state = prompt.iter().fold(seed, |state, &token| mix(state, token.into()));
        Self(fastrand::Rng::with_seed(mix(mix(state, repeats as u64), 0)))
    }

    /// The logits must be finite. A temperature of 0 takes the first of the likeliest.
    pub fn draw(&mut self, logits: &[f32], temperature: f32, filter: Filter) -> u32 {
        let most = logits.iter().copied().fold(f32::MIN, f32::max);
        if temperature == 0.0 {
            return logits.iter().position(|&logit| logit == most).unwrap_or_default() as u32;
        }
        let weight = |logit: &f32| f64::from(((logit - most) / temperature).exp());
        let mut tokens: Vec<(u32, f64)> = (0..).zip(logits.iter().map(weight)).collect();
        filter.apply(&mut tokens);
        let mut point = self.0.f64() * total(&tokens);
        let drawn = tokens.iter().find(|(_, weight)| {
            point -= weight;
            point < 0.0
        });
        drawn.unwrap_or(&tokens[0]).0
    }
}

impl Filter {
    /// Keeps at least the likeliest token, whose weight is 1.
    fn apply(self, tokens: &mut Vec<(u32, f64)>) {
        let by_weight = |a: &(u32, f64), b: &(u32, f64)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        if (1..tokens.len()).contains(&self.top_k) {
            tokens.select_nth_unstable_by(self.top_k, by_weight);
            tokens.truncate(self.top_k);
            tokens.sort_unstable_by(by_weight);
        }
        if self.top_p < 1.0 {
            let total = total(tokens);
            // Tokens below this cannot add up to the share that is cut, so they need no sorting.
            let floor = (1.0 - self.top_p) * total / tokens.len() as f64;
            tokens.retain(|token| token.1 >= floor);
            tokens.sort_unstable_by(by_weight);
            let mut sum = 0.0;
            let last = tokens.iter().position(|token| {
                sum += token.1;
                sum >= self.top_p * total
            });
            tokens.truncate(last.map_or(tokens.len(), |last| last + 1));
        }
        tokens.retain(|token| token.1 >= self.min_p && token.1 > 0.0);
    }
}

fn total(tokens: &[(u32, f64)]) -> f64 {
    tokens.iter().map(|token| token.1).sum()
}
