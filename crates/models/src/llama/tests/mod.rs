//! Tiny random models against a plain reference, on the device that `ANABRANCH_DEVICE` names.

mod engine;
mod files;
mod model;
mod reference;
mod sampling;
mod transformers;

use anabranch::{Config, Device, bf16};
use model::Model;
use serde_json::json;

use super::cache::{Batch, Cache, Chunk, PAGE};
use super::kernels::{Fused, NO_TOKEN};
use super::{GenerateOptions, Llama, LlamaError, LlamaFloat};

fn device() -> Device {
    Device::open(Config::from_env().unwrap()).unwrap()
}

/// The logits after each token of each sequence. The sequences take turns to grow by up to `most` tokens,
/// and their pages are mixed in the cache.
fn logits<T: LlamaFloat>(llama: &Llama<T>, sequences: &[Vec<u32>], most: usize) -> Vec<Vec<f64>> {
    let (stream, mut rng) = (&llama.device().streams().compute(), fastrand::Rng::with_seed(1));
    let lengths: Vec<_> = sequences.iter().map(Vec::len).collect();
    let mut free = Vec::from_iter(0..lengths.iter().map(|len| len.div_ceil(PAGE) as u32).sum());
    let mut caches = Cache::for_layers(stream, llama.config(), free.len()).unwrap();
    // Whatever reads a place that no token has written then gives a NaN.
    for array in caches.iter_mut().flat_map(|cache| [&mut cache.keys, &mut cache.values]) {
        stream.fill(array, T::narrow(f32::NAN)).unwrap();
    }
    rng.shuffle(&mut free);
    let pages =
        Vec::from_iter(lengths.iter().map(|len| free.split_off(free.len() - len.div_ceil(PAGE))));
    let (mut done, mut all) = (vec![0; sequences.len()], vec![Vec::new(); sequences.len()]);
    while done != lengths {
        let (mut chunks, mut owners) = (Vec::new(), Vec::new());
        for (index, tokens) in sequences.iter().enumerate() {
            let end = tokens.len().min(done[index] + rng.usize(1..=most));
            let start = std::mem::replace(&mut done[index], end);
            if start < end {
                let (tokens, pages) = (tokens[start..end].to_vec(), pages[index].clone());
                chunks.push(Chunk { start, tokens, pages });
                owners.extend((start..end).map(|_| index));
            }
        }
        let (batch, unused) = (Batch::upload(stream, &chunks).unwrap(), stream.zeros(1).unwrap());
        // SAFETY: the tokens are the model's, and each sequence has its own pages in the caches.
        let hidden = unsafe { llama.forward(stream, &batch, &unused, &mut caches) };
        let logits = llama.logits(stream, &hidden.unwrap()).unwrap();
        let logits = stream.to_vec(&logits).unwrap().wait().unwrap();
        for (owner, row) in owners.into_iter().zip(logits.chunks(llama.config().vocabulary)) {
            all[owner].extend(row.iter().map(|logit| f64::from(logit.wide())));
        }
    }
    all
}

/// Compares the logits at each position with the reference's, in relative L2.
#[track_caller]
fn compare(model: &Model, tokens: &[u32], found: &[f64], tolerance: f64) {
    let expected = reference::logits(model, tokens);
    assert_eq!(found.len(), expected.concat().len());
    for (position, (found, expected)) in found.chunks(expected[0].len()).zip(&expected).enumerate()
    {
        let error: f64 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (error / expected.iter().map(|b| b * b).sum::<f64>()).sqrt();
        assert!(error <= tolerance, "{error} at {position} of {}", model.config);
    }
}

#[track_caller]
fn check_logits<T: LlamaFloat>(model: &Model, lengths: &[usize], tolerance: f64) {
    let llama = Llama::<T>::load(&device(), model.save().path()).unwrap();
    let sequences = model.prompts(lengths);
    for (tokens, found) in sequences.iter().zip(logits(&llama, &sequences, 2 * PAGE)) {
        compare(model, tokens, &found, tolerance);
    }
}

/// The same for steps of one row. The CPU is given the GPU's kernels for those too.
#[track_caller]
fn check_fused<T: LlamaFloat>(model: &Model, length: usize, tolerance: f64) {
    let mut llama = Llama::<T>::load(&device(), model.save().path()).unwrap();
    llama.fused = Some(Fused::load(llama.device(), llama.config()).unwrap());
    let sequences = model.prompts(&[length]);
    compare(model, &sequences[0], &logits(&llama, &sequences, 1)[0], tolerance);
}

fn replies<T: LlamaFloat>(
    llama: &Llama<T>,
    prompts: &[Vec<u32>],
    options: &GenerateOptions,
) -> Vec<Vec<u32>> {
    let (mut replies, mut ended) = (vec![Vec::new(); prompts.len()], vec![false; prompts.len()]);
    for token in llama.generate(prompts, options).unwrap().flat_map(Result::unwrap) {
        assert!(!std::mem::replace(&mut ended[token.prompt], token.is_last));
        replies[token.prompt].push(token.id);
    }
    assert!(ended.iter().all(|&ended| ended));
    replies
}

/// Heads of every width that the CUDA source treats differently, and random other sizes.
fn shapes() -> impl Iterator<Item = Model> {
    [2, 6, 20, 64, 80, 128, 250, 256].into_iter().map(|dim| {
        let mut rng = fastrand::Rng::with_seed(dim);
        let key_heads = rng.usize(1..=2);
        Model::new(json!({
            "head_dim": dim,
            "num_key_value_heads": key_heads,
            "num_attention_heads": key_heads * rng.usize(1..=3),
            "hidden_size": rng.usize(20..70),
            "intermediate_size": rng.usize(20..300),
            "vocab_size": rng.usize(30..200),
            "tie_word_embeddings": rng.bool(),
            "rope_theta": rng.u32(10..100_000),
        }))
    })
}

#[test]
fn logits_match_the_reference_in_f32() {
    shapes().for_each(|model| check_logits::<f32>(&model, &[1, 35, 17], 2e-5));
}

#[test]
fn logits_match_the_reference_in_bf16() {
    shapes().for_each(|model| check_logits::<bf16>(&model, &[1, 35, 17], 4e-2));
}

/// Each is more than a block of threads covers at once.
#[test]
fn long_sequences_and_wide_states_match_the_reference() {
    let one_layer = |mut settings: serde_json::Value| {
        settings["num_hidden_layers"] = json!(1);
        Model::new(settings)
    };
    let long = one_layer(json!({ "num_attention_heads": 2, "num_key_value_heads": 1 }));
    let wide = one_layer(json!({ "hidden_size": 2304, "head_dim": 8 }));
    for (model, length) in [(long, 300), (wide, 3)] {
        check_logits::<f32>(&model, &[length], 2e-5);
        check_logits::<bf16>(&model, &[length], 4e-2);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_fused_steps_of_one_row_match_the_reference() {
    // Teams of one warp and of several, which go round once and more often.
    let wide = [(2304, 21), (24, 4100), (1027, 1200)].map(|(hidden, intermediate)| {
        let sizes = json!({ "hidden_size": hidden, "intermediate_size": intermediate, "head_dim": 8, "num_hidden_layers": 1 });
        (Model::new(sizes), 2)
    });
    for (model, length) in shapes().map(|model| (model, PAGE + 2)).chain(wide) {
        check_fused::<f32>(&model, length, 2e-5);
        check_fused::<bf16>(&model, length, 4e-2);
    }
}

#[test]
fn llama3_scaling_is_read_in_both_spellings() {
    let mut scaling = json!({
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    });
    let mut model =
        Model::new(json!({ "head_dim": 16, "rope_theta": 500, "rope_scaling": scaling }));
    let old = super::LlamaConfig::read(model.save().path()).unwrap().frequencies;
    check_logits::<f32>(&model, &[40], 2e-5);

    scaling["rope_theta"] = json!(500);
    model.set(json!({ "rope_theta": null, "rope_scaling": null, "rope_parameters": scaling }));
    assert_eq!(super::LlamaConfig::read(model.save().path()).unwrap().frequencies, old);
}

#[test]
fn greedy_replies_match_the_reference_alone_and_batched_in_a_graph_and_eagerly() {
    let mut model = Model::new(json!({ "max_position_embeddings": 40 }));
    let prompts = model.prompts(&[1, 15, 33, 16, 5]);
    let endless: Vec<_> = prompts.iter().map(|it| reference::reply(&model, it, 20, &[])).collect();
    let ends = [endless[1][3], endless[4][10]];
    model.generation = Some(json!({ "eos_token_id": ends }));
    let expected: Vec<_> =
        prompts.iter().map(|it| reference::reply(&model, it, 20, &ends)).collect();
    // Replies end at a token, at the context and at the limit, so the batch shrinks on the way.
    let lengths: Vec<_> = expected.iter().map(Vec::len).collect();
    assert!(lengths[1] <= 4 && lengths[2] == 7 && lengths.contains(&20), "{lengths:?}");

    let llama = Llama::<f32>::load(&device(), model.save().path()).unwrap();
    for eager in [false, true] {
        let options = GenerateOptions::new().max_tokens(20).eager(eager);
        assert_eq!(replies(&llama, &prompts, &options), expected);
        for (prompt, expected) in prompts.chunks(1).zip(expected.chunks(1)) {
            assert_eq!(replies(&llama, prompt, &options), expected);
        }
    }
}

#[test]
fn argmax_takes_the_first_of_the_greatest_and_notices_what_is_not_finite() {
    let (device, len) = (device(), 20_001);
    let model = Model::new(json!({ "vocab_size": len, "hidden_size": 4, "head_dim": 2 }));
    let llama = Llama::<f32>::load(&device, model.save().path()).unwrap();
    let cases: [(&[(usize, f32)], _); 6] = [
        (&[], Some(0)),
        (&[(len - 1, -1.0)], Some(len as u32 - 1)),
        (&[(9000, 2.0), (700, 2.0), (701, 2.0), (956, 2.0), (3, 1.0)], Some(700)),
        (&[(5, 1.0), (777, f32::NAN)], None),
        (&[(5, 1.0), (777, f32::INFINITY)], None),
        (&[(5, 1.0), (777, f32::NEG_INFINITY)], None),
    ];
    let mut logits = vec![-5.0; cases.len() * len];
    for (row, (changes, _)) in logits.chunks_mut(len).zip(cases) {
        changes.iter().for_each(|&(token, logit)| row[token] = logit);
    }
    let stream = &device.streams().compute();
    let mut tokens = stream.alloc(cases.len()).unwrap();
    llama.kernels.argmax(stream, &stream.array_from(&logits).unwrap(), &mut tokens).unwrap();
    let found = stream.to_vec(&tokens).unwrap().wait().unwrap();
    assert_eq!(found, cases.map(|case| case.1.unwrap_or(NO_TOKEN)));
}

#[test]
fn a_nan_in_the_weights_is_an_error_and_ends_the_steps() {
    let mut model = Model::new(json!({}));
    model.tensors.get_mut("model.layers.1.mlp.up_proj.weight").unwrap().1[7] = f32::NAN;
    let llama = Llama::<bf16>::load(&device(), model.save().path()).unwrap();
    let steps: Vec<_> = llama.generate(&[[1, 2]], &GenerateOptions::new()).unwrap().collect();
    assert!(matches!(steps[..], [Err(LlamaError::NonFinite)]), "{steps:?}");
}

#[test]
fn a_bad_request_is_refused_with_its_values() {
    let model = Model::new(json!({ "max_position_embeddings": 8, "vocab_size": 50 }));
    let (llama, plain) =
        (Llama::<f32>::load(&device(), model.save().path()).unwrap(), GenerateOptions::new);
    for (prompts, options, cause) in [
        (vec![vec![1], vec![]], plain(), "prompt 2 has no tokens"),
        (
            vec![vec![1; 8]],
            plain(),
            "has 8 tokens, but it must fit with its reply in the model's context of 8",
        ),
        (vec![vec![50]], plain(), "has token 50, but the model has only 50"),
        (vec![vec![1]; 1025], plain(), "1025 prompts"),
        (vec![vec![1]], plain().temperature(f32::NAN), "temperature is NaN"),
        (vec![vec![1]], plain().temperature(-1.0), "temperature is -1"),
    ] {
        let message = llama.generate(&prompts, &options).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert_eq!(replies(&llama, &[vec![1; 7]], &plain().max_tokens(usize::MAX))[0].len(), 1);
    assert_eq!(llama.generate(&[[1]], &plain().max_tokens(0)).unwrap().count(), 0);
    assert_eq!(llama.generate(&[[1]; 0], &plain()).unwrap().count(), 0);
}

#[test]
fn awaited_steps_give_the_same_reply_though_some_are_abandoned() {
    let model = Model::new(json!({}));
    let llama = Llama::<f32>::load(&device(), model.save().path()).unwrap();
    let (prompts, options) =
        (model.prompts(&[9]), GenerateOptions::new().max_tokens(20).temperature(0.8));
    let (mut generation, mut reply) = (llama.generate(&prompts, &options).unwrap(), Vec::new());
    let mut context = std::task::Context::from_waker(std::task::Waker::noop());
    loop {
        // The first two steps meet new shapes, which may wait for all streams.
        if reply.len() == 2 {
            let _stalled = llama.device().streams().compute().stall().unwrap();
            assert!(std::pin::pin!(generation.next_step()).poll(&mut context).is_pending());
        }
        let mut step = std::pin::pin!(generation.next_step());
        match std::iter::repeat_with(|| step.as_mut().poll(&mut context))
            .find(|poll| poll.is_ready())
        {
            Some(std::task::Poll::Ready(Some(tokens))) => reply.push(tokens.unwrap()[0].id),
            _ => break,
        }
    }
    assert_eq!([reply], *replies(&llama, &prompts, &options));
}
