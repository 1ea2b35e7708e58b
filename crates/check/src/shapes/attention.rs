//! Attention at random shapes, lengths and pages, against its definition in `f64`.

use anabranch::{Attention, AttentionInputs, Device, Error, F8E4M3, Result, Stream, bf16, f16};
use fastrand::Rng;

use super::case::Element;
use super::data::Real;
use super::stored;

/// The elements on each side of the result.
const GUARD: usize = 128;

#[derive(Clone, Debug)]
pub struct Case {
    element: Element,
    batch: usize,
    queries: usize,
    keys: usize,
    key_heads: usize,
    /// The heads of queries for each of those.
    group: usize,
    dim: usize,
    causal: bool,
    window: Option<usize>,
    /// How many queries are left over, if they are packed.
    packed: Option<usize>,
    scale: Option<f32>,
    /// The scales of the keys and the values, if those are in fp8.
    fp8: Option<[f32; 2]>,
    query_lens: Option<Vec<u32>>,
    key_lens: Option<Vec<u32>>,
    page_len: Option<usize>,
    /// How many elements the queries and the result start after a multiple of 256 bytes.
    offsets: [usize; 2],
    captured: bool,
    data: u64,
}

pub fn generate(seed: u64) -> Case {
    let rng = &mut Rng::with_seed(seed);
    let pick = |rng: &mut Rng, choices: &[usize]| choices[rng.usize(..choices.len())];
    let is_large = rng.u8(..5) == 0;
    let (batch, most) = match rng.u8(..10) {
        _ if is_large => (rng.usize(1..4), 100..700),
        0 => (rng.usize(120..300), 0..3),
        _ => (rng.usize(..4), 0..40),
    };
    let keys = rng.usize(most.clone());
    let queries = [1, keys, rng.usize(most)][rng.usize(..3)].min(if keys > 300 { 20 } else { 150 });
    let mut lens =
        |most: usize| rng.bool().then(|| (0..batch).map(|_| rng.u32(..=most as u32)).collect());
    let (query_lens, key_lens): (Option<Vec<u32>>, _) = (lens(queries), lens(keys));
    let (causal, element) =
        (rng.bool(), [Element::F32, Element::F16, Element::Bf16][rng.usize(..3)]);
    let dims: &[usize] = match is_large || batch > 4 {
        true => &[40, 64, 128, 256],
        false => &[1, 3, 8, 16, 33, 64, 96, 200, 512],
    };
    Case {
        element,
        batch,
        queries,
        keys,
        key_heads: rng.usize(1..3),
        group: pick(rng, if is_large && queries == 1 { &[4, 32] } else { &[1, 1, 2, 3] }),
        dim: pick(rng, dims),
        causal,
        window: (causal && rng.bool()).then(|| rng.usize(1..keys + 2)),
        packed: (query_lens.is_some() && rng.bool()).then(|| pick(rng, &[0, 0, 1, 70])),
        scale: rng.bool().then(|| 0.1 + rng.f32()),
        fp8: (rng.u8(..4) == 0).then(|| [(); 2].map(|()| [1.0, 0.5, -0.75][rng.usize(..3)])),
        query_lens,
        key_lens,
        page_len: rng.bool().then(|| pick(rng, &[1, 3, 16, 16, 48, 64])),
        offsets: [(); 2].map(|()| pick(rng, &[0, 0, 0, 0, 0, 0, 8, 1])),
        captured: rng.u8(..8) == 0,
        data: seed,
    }
}

/// The operands on the host.
struct Data<T> {
    q: Vec<T>,
    k: Vec<T>,
    v: Vec<T>,
    table: Vec<u32>,
}

impl Case {
    pub fn test(&self, device: &Device) -> Result<()> {
        match self.element {
            Element::F32 => self.test_as::<f32>(device),
            Element::F16 => self.test_as::<f16>(device),
            Element::Bf16 => self.test_as::<bf16>(device),
        }
    }

    /// The sequence and the position of each query. One that is left over has none.
    fn places(&self) -> Vec<Option<(usize, usize)>> {
        let room = |sequence| self.packed.map_or(self.queries, |_| self.lens(sequence)[0]);
        let places = |sequence| (0..room(sequence)).map(move |position| Some((sequence, position)));
        (0..self.batch).flat_map(places).chain(vec![None; self.packed.unwrap_or(0)]).collect()
    }

    fn len(&self) -> usize {
        self.places().len() * self.key_heads * self.group * self.dim
    }

    fn lens(&self, sequence: usize) -> [usize; 2] {
        [(&self.query_lens, self.queries), (&self.key_lens, self.keys)]
            .map(|(lens, all)| lens.as_ref().map_or(all, |lens| lens[sequence] as usize))
    }

    fn data<T: Real>(&self) -> Data<T> {
        let rng = &mut Rng::with_seed(self.data);
        let (mut table, mut tokens) = (Vec::new(), self.batch * self.keys);
        if let Some(page_len) = self.page_len {
            let (each, pages) = (self.keys.div_ceil(page_len), rng.u32(1..30));
            let is_used = |entry: usize| entry % each * page_len < self.lens(entry / each)[1];
            table.extend(
                (0..self.batch * each)
                    .map(|entry| rng.u32(..if is_used(entry) { pages } else { u32::MAX })),
            );
            tokens = pages as usize * page_len;
        }
        let mut value = || match self.fp8 {
            // Up to 1, with the subnormal numbers.
            Some(_) => F8E4M3::from_bits(rng.u8(..=0x38) | rng.u8(..2) << 7).to_f32(),
            None => rng.i32(-64..=64) as f32 / 64.0,
        };
        let mut values = |len| Vec::from_iter((0..len).map(|_| T::exactly(value())));
        let stored = tokens * self.key_heads * self.dim;
        let mut data = Data { q: values(self.len()), k: values(stored), v: values(stored), table };
        let mut is_used = vec![false; tokens];
        for sequence in 0..self.batch {
            for key in 0..self.lens(sequence)[1] {
                is_used[self.token(&data.table, sequence, key)] = true;
            }
        }
        for cache in [&mut data.k, &mut data.v] {
            let tokens = cache.chunks_mut(self.key_heads * self.dim).zip(&is_used);
            tokens
                .filter(|(_, is_used)| !**is_used)
                .for_each(|(token, _)| token.fill(T::UNTOUCHED));
        }
        data
    }

    fn token(&self, table: &[u32], sequence: usize, key: usize) -> usize {
        self.page_len.map_or(sequence * self.keys + key, |len| {
            table[sequence * self.keys.div_ceil(len) + key / len] as usize * len + key % len
        })
    }

    fn expected<T: Real>(&self, Data { q, k, v, table }: &Data<T>) -> Vec<f64> {
        let Self { dim, key_heads, group, .. } = *self;
        let [key_scale, value_scale] = self.fp8.unwrap_or([1.0; 2]).map(f64::from);
        let scale = key_scale * self.scale.map_or((dim as f64).powf(-0.5), f64::from);
        let (mut results, places) = (Vec::new(), self.places());
        for (row, query) in q.chunks(dim).enumerate() {
            let (token, head) = (row / (key_heads * group), row % (key_heads * group) / group);
            let Some((sequence, position)) = places[token] else {
                results.extend(vec![0.0; dim]);
                continue;
            };
            let [queries, keys] = self.lens(sequence);
            let start = |key| (self.token(table, sequence, key) * key_heads + head) * dim;
            let is_seen = |key: &usize| {
                let distance = (keys + position).checked_sub(queries + key);
                let is_near = |distance| distance < self.window.unwrap_or(usize::MAX);
                position < queries && (!self.causal || distance.is_some_and(is_near))
            };
            let weigh = |key| {
                let terms = query.iter().zip(&k[start(key)..]).map(|(&a, &b)| a.into() * b.into());
                (start(key), (scale * terms.sum::<f64>()).exp())
            };
            let weights = Vec::from_iter((0..keys).filter(is_seen).map(weigh));
            let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
            results.extend((0..dim).map(|i| {
                weights
                    .iter()
                    .map(|&(at, weight)| value_scale * weight / total * v[at + i].into())
                    .sum::<f64>()
            }));
        }
        results
    }

    fn test_as<T: Real>(&self, device: &Device) -> Result<()> {
        let (stream, data, [skipped, offset]) =
            (device.streams().compute(), self.data::<T>(), self.offsets);
        let place = GUARD + offset..GUARD + offset + self.len();
        let q = stream.array_from(&[vec![T::UNTOUCHED; skipped], data.q.clone()].concat())?;
        let (k, v, table) = (
            stream.array_from(&data.k)?,
            stream.array_from(&data.v)?,
            stream.array_from(&data.table)?,
        );
        let narrow = |values| stored::upload::<F8E4M3, T>(&stream, values);
        let (narrow_k, narrow_v) = (narrow(&data.k)?, narrow(&data.v)?);
        let scales = stream.array_from(&self.fp8.unwrap_or_default())?;
        let upload =
            |lens: &Option<Vec<u32>>| lens.as_ref().map(|lens| stream.array_from(lens)).transpose();
        let (query_lens, key_lens) = (upload(&self.query_lens)?, upload(&self.key_lens)?);
        let mut out = stream.full(place.end + GUARD, T::UNTOUCHED)?;

        let queries = self.packed.map_or(self.queries, |_| self.places().len());
        let sizes = [self.batch, queries, self.key_heads * self.group, self.dim];
        let shape = Attention::new(sizes, self.keys).key_heads(self.key_heads).causal(self.causal);
        let shape = self.scale.into_iter().fold(shape, Attention::scale);
        let shape =
            self.window.into_iter().fold(shape, Attention::window).packed(self.packed.is_some());
        let mut call = |s: &Stream| {
            let q = q.slice(skipped..)?;
            let (key_scale, value_scale) = (scales.slice(..1)?, scales.slice(1..)?);
            let inputs = match self.fp8 {
                Some(_) => {
                    AttentionInputs::fp8(&q, (&narrow_k, &key_scale), (&narrow_v, &value_scale))
                }
                None => AttentionInputs::new(&q, &k, &v),
            };
            let inputs = query_lens.iter().fold(inputs, AttentionInputs::query_lens);
            let inputs = key_lens.iter().fold(inputs, AttentionInputs::key_lens);
            let inputs =
                self.page_len.into_iter().fold(inputs, |inputs, len| inputs.pages(len, &table));
            s.attention(&shape, inputs, &mut out.slice_mut(place.clone())?)
        };
        if self.captured {
            stream.replay(&device.capture(call)?)?
        } else {
            call(&stream)?
        }

        let (found, expected) = (stream.to_vec(&out)?.wait()?, self.expected(&data));
        for (at, &value) in found.iter().enumerate() {
            let (index, actual) = (at as isize - place.start as isize, value.into());
            let problem = match expected.get(index as usize) {
                None if value.bits() == T::UNTOUCHED.bits() => continue,
                None => "was written, but is no part of it".into(),
                // The weights may be rounded to `T` too, and no value is over 1.
                Some(right)
                    if (actual - right).abs() <= T::ROUNDING * (right.abs() + 1.0) + 2e-5 =>
                {
                    continue;
                }
                Some(right) => format!("is {actual}, but should be {right}"),
            };
            return Err(Error::other(format!("element {index} of the result {problem}")));
        }
        Ok(())
    }
}
