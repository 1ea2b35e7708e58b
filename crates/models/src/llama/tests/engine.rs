//! Requests that share steps get the replies that they would get alone.

use serde_json::json;

use super::super::{Engine, EngineOptions, NewToken};
use super::{GenerateOptions, Llama, LlamaError, Model, device, reference, replies};

fn small_model() -> Model {
    Model::new(json!({ "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8 }))
}

/// Adds a request every `gap` steps, and returns the tokens of each step.
fn serve(
    engine: &mut Engine<f32>,
    requests: &[(Vec<u32>, GenerateOptions)],
    gap: usize,
) -> Vec<Vec<NewToken>> {
    let (mut steps, mut added) = (Vec::new(), 0);
    while added < requests.len() || engine.unfinished() > 0 {
        while added < requests.len() && added * gap <= steps.len() {
            assert_eq!(engine.add(&requests[added].0, &requests[added].1).unwrap(), added);
            added += 1;
        }
        steps.push(engine.step().unwrap());
    }
    steps
}

fn reply(steps: &[Vec<NewToken>], request: usize) -> Vec<u32> {
    let tokens = Vec::from_iter(steps.iter().flatten().filter(|token| token.prompt == request));
    assert_eq!(tokens.iter().position(|token| token.is_last), Some(tokens.len() - 1));
    tokens.iter().map(|token| token.id).collect()
}

#[test]
fn replies_match_the_reference_whatever_the_steps_the_pages_and_the_arrivals() {
    let mut model = small_model();
    let (prompts, limits) = (model.prompts(&[20, 1, 37, 16, 3, 15]), [12, 9, 1, 17, 6, 2]);
    // A reply that ends at a token has a step under way, whose pages the next request takes.
    let ends = [reference::reply(&model, &prompts[0], 4, &[])[3]];
    model.generation = Some(json!({ "eos_token_id": ends }));
    let (mut requests, mut expected) = (Vec::new(), Vec::new());
    for (prompt, limit) in prompts.into_iter().zip(limits) {
        expected.push(reference::reply(&model, &prompt, limit, &ends));
        requests.push((prompt, GenerateOptions::new().max_tokens(limit)));
    }
    let llama = Llama::<f32>::load(&device(), model.save().path()).unwrap();
    for (cache, step, gap) in
        [(999, 99, 0), (999, 7, 0), (999, 3, 2), (48, 99, 0), (64, 5, 3), (48, 1, 0), (64, 99, 20)]
    {
        let sizes = EngineOptions::new().cache_tokens(cache).step_tokens(step);
        let steps = serve(&mut Engine::new(&llama, &sizes).unwrap(), &requests, gap);
        let found = Vec::from_iter((0..requests.len()).map(|request| reply(&steps, request)));
        assert_eq!(found, expected, "{sizes:?}, with a request every {gap} steps");
    }
}

#[test]
fn prompts_fill_what_decoding_leaves_of_a_step_and_wait_for_pages() {
    let model = small_model();
    let llama = Llama::<f32>::load(&device(), model.save().path()).unwrap();
    let requests = model.prompts(&[2, 13, 3]).into_iter().zip([5, 2, 1]);
    let requests =
        Vec::from_iter(requests.map(|(it, limit)| (it, GenerateOptions::new().max_tokens(limit))));
    let owners = |cache_tokens| {
        let sizes = EngineOptions::new().cache_tokens(cache_tokens).step_tokens(6);
        let steps = serve(&mut Engine::new(&llama, &sizes).unwrap(), &requests, 0);
        Vec::from_iter(steps.iter().map(|step| Vec::from_iter(step.iter().map(|it| it.prompt))))
    };
    assert_eq!(owners(48), [&[0][..], &[0], &[0, 1], &[0, 1, 2], &[0]]);
    assert_eq!(owners(32), [&[0][..], &[0], &[0, 1], &[0, 1], &[0], &[2]]);
}

#[test]
fn drawn_and_greedy_requests_share_steps() {
    let model = small_model();
    let llama = Llama::<f32>::load(&device(), model.save().path()).unwrap();
    let settings = [(0.0, 14), (1.0, 4), (0.0, 9), (0.7, 3)].map(|(temperature, limit)| {
        GenerateOptions::new().temperature(temperature).max_tokens(limit).seed(5)
    });
    let requests = Vec::from_iter(model.prompts(&[4, 11, 2, 7]).into_iter().zip(settings));
    let sizes = EngineOptions::new().cache_tokens(200).step_tokens(6);
    let steps = serve(&mut Engine::new(&llama, &sizes).unwrap(), &requests, 2);
    for (request, (prompt, options)) in requests.into_iter().enumerate() {
        assert_eq!([reply(&steps, request)], *replies(&llama, &[prompt], &options));
    }
}

#[test]
fn an_error_ends_all_requests_and_frees_their_pages() {
    let mut model = Model::new(json!({ "tie_word_embeddings": false }));
    let expected = reference::reply(&model, &[1, 2], 1, &[]);
    model.tensors.get_mut("model.embed_tokens.weight").unwrap().1[0] = f32::NAN;
    let llama = Llama::<f32>::load(&device(), model.save().path()).unwrap();
    let mut engine = Engine::new(&llama, &EngineOptions::new().cache_tokens(16)).unwrap();
    let options = GenerateOptions::new().max_tokens(5);
    assert_eq!([[0; 9]; 2].map(|prompt| engine.add(&prompt, &options).unwrap()), [0, 1]);
    assert!(matches!(engine.step(), Err(LlamaError::NonFinite)));
    assert_eq!((engine.unfinished(), engine.step().unwrap()), (0, vec![]));

    engine.add(&[1, 2], &options.max_tokens(1)).unwrap();
    assert_eq!(reply(&[engine.step().unwrap()], 2), expected);
}

#[test]
fn sizes_and_requests_that_could_never_run_are_refused() {
    let llama = Llama::<f32>::load(&device(), small_model().save().path()).unwrap();
    let (sizes, options) = (EngineOptions::new, GenerateOptions::new);
    let mut engine = Engine::new(&llama, &sizes().cache_tokens(10)).unwrap();
    for (error, cause) in [
        (Engine::new(&llama, &sizes().step_tokens(0)).unwrap_err(), "65536 tokens, not 0"),
        (Engine::new(&llama, &sizes().cache_tokens(usize::MAX)).unwrap_err(), "the cache must"),
        (engine.add(&[], &options()).unwrap_err(), "no tokens"),
        (engine.add(&[1], &options().max_tokens(0)).unwrap_err(), "at least 1, not 0"),
        (
            engine.add(&[1], &options().max_tokens(16)).unwrap_err(),
            "17 tokens, but the cache holds 16",
        ),
    ] {
        assert!(error.to_string().contains(cause), "{error}");
    }
    assert_eq!(engine.unfinished(), 0);
}
