//! Draws at a temperature.

use serde_json::json;

use super::super::LlamaConfig;
use super::super::sampler::{Filter, Sampler, penalised};
use super::{GenerateOptions, Llama, Model, device, replies};

#[test]
fn draws_follow_the_filtered_probabilities() {
    const DRAWS: usize = 20_000;
    let logits = [0.1f32, 0.4, 0.2, 0.3].map(|probability| probability.ln() + 50.0);
    let all = Filter { top_k: 0, top_p: 1.0, min_p: 0.0 };
    for (temperature, filter, weights) in [
        (1.0, all, [1, 4, 2, 3]),
        (0.5, all, [1, 16, 4, 9]),
        (0.0, all, [0, 1, 0, 0]),
        (1e-45, all, [0, 1, 0, 0]),
        (1e38, all, [1, 1, 1, 1]),
        (1.0, Filter { top_k: 2, ..all }, [0, 4, 0, 3]),
        (1.0, Filter { top_k: 50, ..all }, [1, 4, 2, 3]),
        (1.0, Filter { top_p: 0.75, ..all }, [0, 4, 2, 3]),
        (1.0, Filter { top_p: 0.0, ..all }, [0, 1, 0, 0]),
        (1.0, Filter { top_k: 3, top_p: 0.75, ..all }, [0, 4, 0, 3]),
        (1.0, Filter { min_p: 0.4, ..all }, [0, 4, 2, 3]),
    ] {
        // A new sampler for each, so that neighbouring seeds are tested too.
        let draw = |seed| Sampler::new(seed, &[1], 0).draw(&logits, temperature, filter);
        let mut counts = [0; 4];
        (0..DRAWS as u64).for_each(|seed| counts[draw(seed) as usize] += 1);
        for (count, weight) in counts.into_iter().zip(weights) {
            let share = f64::from(weight) / f64::from(weights.iter().sum::<u32>());
            let (mean, deviation) =
                (share * DRAWS as f64, (share * (1.0 - share) * DRAWS as f64).sqrt());
            assert!(
                (f64::from(count) - mean).abs() <= 4.0 * deviation,
                "{counts:?} for {filter:?}"
            );
        }
    }
}

#[test]
fn a_seed_decides_a_prompts_reply_whatever_the_batch() {
    let mut model = Model::new(json!({}));
    let llama = Llama::<f32>::load(&device(), model.save().path()).unwrap();
    let (a, b) = (vec![1, 2], vec![3]);
    let options = GenerateOptions::new().max_tokens(8).temperature(1.0).seed(7);
    let alone = replies(&llama, std::slice::from_ref(&a), &options).remove(0);
    let batch = [b, a.clone(), a];
    let batched = replies(&llama, &batch, &options.clone().eager(true));
    assert_eq!(batched[1], alone);
    assert_ne!(batched[2], alone);
    assert_ne!(replies(&llama, &batch, &options.clone().seed(8))[1], alone);

    let greedy = replies(&llama, &batch, &options.clone().temperature(0.0));
    assert_ne!(greedy, batched);
    model.generation = Some(json!({ "top_k": 1 }));
    let llama = Llama::<f32>::load(&device(), model.save().path()).unwrap();
    assert_eq!(replies(&llama, &batch, &options), greedy);
}

#[test]
fn top_k_is_50_unless_it_is_set() {
    for (settings, top_k) in
        [(json!({}), 50), (json!({ "top_k": null }), 50), (json!({ "top_k": 0 }), 0)]
    {
        assert_eq!(
            LlamaConfig::read(Model::new(settings).save().path()).unwrap().filter.top_k,
            top_k
        );
    }
}

#[test]
fn a_penalty_lowers_each_seen_token_once() {
    assert_eq!(penalised(&[4.0f32, -3.0, 1.0], &[0, 1, 0], 2.0), [2.0, -6.0, 1.0]);
}

#[test]
fn a_penalty_changes_greedy_replies_as_it_does_the_reference() {
    let model = Model::new(json!({ "repetition_penalty": 3.0 }));
    let prompts = model.prompts(&[1, 9]);
    let expected = prompts.iter().map(|prompt| {
        let mut tokens = prompt.clone();
        for _ in 0..12 {
            let logits = super::reference::logits(&model, &tokens).pop().unwrap();
            let score = |token: &u32| match logits[*token as usize] {
                logit if tokens.contains(token) => (logit * 3.0).min(logit / 3.0),
                logit => logit,
            };
            let best = (0..logits.len() as u32).max_by(|a, b| score(a).total_cmp(&score(b)));
            tokens.extend(best);
        }
        tokens.split_off(prompt.len())
    });
    let expected = Vec::from_iter(expected);
    assert_ne!(expected[1], super::reference::reply(&model, &prompts[1], 12, &[]));
    let llama = Llama::<f32>::load(&device(), model.save().path()).unwrap();
    assert_eq!(replies(&llama, &prompts, &GenerateOptions::new().max_tokens(12)), expected);
}
