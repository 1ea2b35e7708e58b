//! Attention over a cache of scattered pages, in `bf16`, with the heads of Llama 3 8B.

use anabranch::{Array, Attention, AttentionInputs, Config, Device, bf16};
use anyhow::{Result, ensure};

use super::products::{in_a_graph, random};
use crate::Sampler;

const HEADS: usize = 32;
const KEY_HEADS: usize = 8;
const DIM: usize = 128;
const PAGE: usize = 16;
/// The keys and the values repeat after so many elements, which are no whole number of tokens.
const PERIOD: usize = 1_000_003;

/// One query for each of `batch` sequences.
pub fn decoding(config: &Config, batch: usize, keys: u32) -> Result<Sampler> {
    attend(config, &vec![(1, keys); batch], false)
}

/// 120 sequences that decode, and three prompts. The peer has the same lengths.
pub fn ragged(config: &Config) -> Result<Sampler> {
    let decoding = (0..120).map(|index| (1, 50 + index * 7919 % 1651));
    attend(config, &Vec::from_iter(decoding.chain([100, 400, 700].map(|len| (len, len)))), true)
}

/// `sequences` has the queries and the keys of each.
fn attend(config: &Config, sequences: &[(u32, u32)], is_packed: bool) -> Result<Sampler> {
    let stream = Device::open(config.clone())?.streams().compute();
    let (query_lens, key_lens): (Vec<u32>, Vec<u32>) = sequences.iter().copied().unzip();
    let queries = query_lens.iter().sum::<u32>() as usize;
    let keys = key_lens.iter().fold(0, |most, &len| most.max(len as usize));
    let pages = sequences.len() * keys.div_ceil(PAGE);
    // The factor is a prime, so this names each page once.
    let table = Vec::from_iter((0..pages).map(|entry| (entry * 104_729 % pages) as u32));

    let values = [(1, queries * HEADS * DIM), (2, PERIOD), (3, PERIOD)]
        .map(|(seed, len)| random(len, seed, |x| bf16::from_f32(3.0 * x)));
    let cache = |values: &[bf16]| -> Result<Array<bf16>> {
        let (once, len) = (stream.array_from(values)?, pages * PAGE * KEY_HEADS * DIM);
        let mut all = stream.alloc(len)?;
        for start in (0..len).step_by(PERIOD) {
            let part = PERIOD.min(len - start);
            stream.copy(&once.slice(..part)?, &mut all.slice_mut(start..start + part)?)?;
        }
        Ok(all)
    };
    let (q, k, v) = (stream.array_from(&values[0])?, cache(&values[1])?, cache(&values[2])?);
    let [lens, key_lens, entries] = [&query_lens, &key_lens, &table].map(|x| stream.array_from(x));
    let (lens, key_lens, entries, mut out) = (lens?, key_lens?, entries?, stream.alloc(q.len())?);
    let sizes = [sequences.len(), if is_packed { queries } else { 1 }, HEADS, DIM];
    let shape = Attention::new(sizes, keys).key_heads(KEY_HEADS).causal(true).packed(is_packed);
    let sampler = in_a_graph(&stream, |s| {
        let inputs = AttentionInputs::new(&q, &k, &v).key_lens(&key_lens).pages(PAGE, &entries);
        s.attention(&shape, if is_packed { inputs.query_lens(&lens) } else { inputs }, &mut out)
    })?;

    // The first element of the first head, for the first sequence.
    let [q, k, v] = &values;
    let (mut sum, mut total) = (0.0, 0.0);
    for key in 0..sequences[0].1 as usize {
        let start = (table[key / PAGE] as usize * PAGE + key % PAGE) * KEY_HEADS * DIM;
        let terms = (0..DIM).map(|at| q[at].to_f64() * k[(start + at) % PERIOD].to_f64());
        let weight = (terms.sum::<f64>() / (DIM as f64).sqrt()).exp();
        (sum, total) = (sum + weight * v[start % PERIOD].to_f64(), total + weight);
    }
    let (found, expected) = (stream.to_vec(&out.slice(..1)?)?.wait()?[0], sum / total);
    ensure!((found.to_f64() - expected).abs() < 0.03, "a result is {found}, not {expected}");
    Ok(sampler)
}
