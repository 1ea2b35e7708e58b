//! Attention at chosen values. `anabranch check` covers its shapes.

use anabranch::{Array, Attention, AttentionInputs, BlockSet, Result, Stream, bf16};

use crate::common::{device, fails, let_others_run, read, stall, streams};

const HEADS: usize = 32;
const DIM: usize = 64;
const PAGE: usize = 16;
const PAGES: usize = 16;
const KEYS: usize = PAGE * PAGES;

/// Zeros for the keys, and for each page values that are its number.
fn pools(s: &Stream) -> Result<[Array<bf16>; 2]> {
    let values = (0..KEYS * DIM).map(|at| bf16::from_f32((at / (PAGE * DIM)) as f32));
    Ok([s.zeros(KEYS * DIM)?, s.array_from(&Vec::from_iter(values))?])
}

fn decoding() -> Attention {
    Attention::new([2, 1, HEADS, DIM], KEYS).key_heads(1).causal(true)
}

/// Each sequence's result, which is the same in all its elements. With keys of zeros it is a mean.
fn means(s: &Stream, out: &Array<bf16>) -> Vec<String> {
    let mut all = Vec::from_iter(read(s, out).iter().map(bf16::to_string));
    all.dedup();
    all
}

#[test]
fn one_graph_serves_every_length_and_table_and_gives_nan_for_a_bad_one() -> Result<()> {
    let device = device();
    let s = device.streams().compute();
    let ([k, v], q, mut out) = (pools(&s)?, s.zeros(2 * HEADS * DIM)?, s.alloc(2 * HEADS * DIM)?);
    let (mut lens, mut table) = (s.zeros(2)?, s.zeros(2 * PAGES)?);
    let graph = device.capture(|s| {
        let inputs = AttentionInputs::new(&q, &k, &v).key_lens(&lens).pages(PAGE, &table);
        s.attention(&decoding(), inputs, &mut out)
    })?;
    for (lengths, first_pages, expected) in [
        ([1, 32], [[7, 99], [2, 5]], ["7", "3.5"]),
        ([0, 16], [[99, 99], [15, u32::MAX]], ["0", "15"]),
        ([17, 16], [[1, 16], [4, 0]], ["NaN", "4"]),
        ([3, KEYS as u32 + 1], [[9, 0], [0, 0]], ["9", "NaN"]),
    ] {
        let rows = first_pages.map(|pages| [&pages[..], &[0; PAGES - 2]].concat());
        s.upload(&lengths, &mut lens)?;
        s.upload(&rows.concat(), &mut table)?;
        s.replay(&graph)?;
        assert_eq!(means(&s, &out), expected);
    }
    Ok(())
}

#[test]
fn with_a_set_of_blocks_it_waits_only_for_those() -> Result<()> {
    let device = device();
    let [s, swap] = streams(&device);
    let ([k, mut v], q, mut out) =
        (pools(&s)?, s.zeros(2 * HEADS * DIM)?, s.alloc(2 * HEADS * DIM)?);
    let (lens, table, mut set) = (s.full(2, 1)?, s.full(2 * PAGES, 3)?, BlockSet::new());
    set.assign([3], [])?;
    let mut attend = |v: &Array<bf16>| {
        let (k, v) = (set.of(&k, PAGE * DIM)?, set.of(v, PAGE * DIM)?);
        // SAFETY: the table names only page 3, which is block 3.
        let inputs = unsafe { AttentionInputs::in_blocks(&q, &k, &v) };
        s.attention(&decoding(), inputs.key_lens(&lens).pages(PAGE, &table), &mut out)
    };
    attend(&v)?;
    s.synchronize()?;
    let page = |number: usize| number * PAGE * DIM..(number + 1) * PAGE * DIM;

    let stalled = stall(&swap);
    swap.fill(&mut v.slice_mut(page(4))?, bf16::ONE)?;
    attend(&v)?;
    s.synchronize()?;
    swap.fill(&mut v.slice_mut(page(3))?, bf16::NEG_ONE)?;
    attend(&v)?;
    let_others_run();
    drop(stalled);
    assert_eq!(means(&s, &out), ["-1"]);
    Ok(())
}

#[test]
fn a_causal_query_goes_with_the_key_as_far_from_the_end() -> Result<()> {
    let s = device().streams().compute();
    let (q, k) = (s.array_from(&[0.0, 0.0, 2f32.ln()])?, s.array_from(&[0.0, 0.0, 0.0, 1.0])?);
    let (v, mut out) = (s.array_from(&[1.0, 3.0, 8.0, 4.0])?, s.alloc(3)?);
    s.attention(
        &Attention::new([1, 3, 1, 1], 4).causal(true).scale(2.0),
        AttentionInputs::new(&q, &k, &v),
        &mut out,
    )?;
    let expected = [2.0, 4.0, (12.0 + 4.0 * 4.0) / 7.0];
    assert!(read(&s, &out).iter().zip(expected).all(|(found, right)| (found - right).abs() < 1e-5));
    Ok(())
}

#[test]
fn keys_whose_scores_are_minus_infinity_have_no_weight() -> Result<()> {
    let s = device().streams().compute();
    for dim in [1, 4] {
        let (q, mut out) = (s.full(dim, 1.1)?, s.alloc(dim)?);
        let (mut k, mut v) = (s.zeros(70 * dim)?, s.alloc(70 * dim)?);
        s.fill(&mut k.slice_mut(..68 * dim)?, f32::NEG_INFINITY)?;
        s.sequence(&mut v, 0.0)?;
        s.attention(
            &Attention::new([1, 1, 1, dim], 70),
            AttentionInputs::new(&q, &k, &v),
            &mut out,
        )?;
        assert_eq!(read(&s, &out)[0], 68.5 * dim as f32);
    }
    Ok(())
}

#[test]
fn a_shape_that_makes_no_sense_is_refused() -> Result<()> {
    let s = device().streams().compute();
    let (x, two, mut out) = (s.zeros::<f32>(24)?, s.zeros(2)?, s.zeros(24)?);
    let (shape, inputs) = (Attention::new([1, 3, 4, 2], 3), || AttentionInputs::new(&x, &x, &x));
    s.attention(&shape, inputs(), &mut out)?;
    for (shape, inputs, text) in [
        (shape.key_heads(3), inputs(), "3 heads of keys cannot serve 4"),
        (shape.key_heads(0), inputs(), "0 heads of keys"),
        (shape.key_heads(2), inputs(), "array of keys"),
        (shape.scale(-1.0), inputs(), "positive and finite, not -1"),
        (shape.scale(f32::NAN), inputs(), "not NaN"),
        (Attention::new([1, 1, 1, 513], 1), inputs(), "from 1 to 512 elements, not 513"),
        (Attention::new([usize::MAX, 1, 1, 1], 1), inputs(), "is over 2147483647"),
        (Attention::new([1 << 30, 1 << 30, 1 << 30, 512], 1 << 30), inputs(), "array of keys"),
        (shape.window(0), inputs(), "at least 1 key"),
        (shape.packed(true), inputs(), "give `query_lens`"),
        (shape, inputs().key_lens(&two), "key lengths"),
        (shape, inputs().query_lens(&two), "query lengths"),
        (shape, inputs().pages(1, &two), "the table of pages"),
        (shape, inputs().pages(2, &two), "pages of 16"),
        (shape, inputs().pages(0, &two), "pages of 0"),
    ] {
        fails(s.attention(&shape, inputs, &mut out), text);
    }
    Ok(())
}

#[test]
fn unused_keys_have_no_effect_whatever_they_hold() -> Result<()> {
    let s = device().streams().compute();
    let (lens, room) = ([37, 100, 256, 511], 512);
    let (mut k, mut v) = (s.full(4 * room * DIM, bf16::NAN)?, s.full(4 * room * DIM, bf16::NAN)?);
    for (index, len) in lens.into_iter().enumerate() {
        let used = index * room * DIM..(index * room + len as usize) * DIM;
        s.fill(&mut k.slice_mut(used.clone())?, bf16::ONE)?;
        s.fill(&mut v.slice_mut(used)?, bf16::from_f32(index as f32))?;
    }
    let (q, lens) = (s.zeros(4 * 4 * HEADS * DIM)?, s.array_from(&lens)?);
    let (shape, mut out) =
        (Attention::new([4, 4, HEADS, DIM], room).key_heads(1), s.alloc(q.len())?);
    s.attention(&shape, AttentionInputs::new(&q, &k, &v).key_lens(&lens), &mut out)?;
    assert_eq!(means(&s, &out), ["0", "1", "2", "3"]);
    Ok(())
}

#[test]
fn packed_sequences_follow_each_other_and_one_past_the_room_is_nan() -> Result<()> {
    let s = device().streams().compute();
    let ([k, v], q, mut out) = (pools(&s)?, s.zeros(6 * HEADS * DIM)?, s.alloc(6 * HEADS * DIM)?);
    let (key_lens, table) = (s.full(3, 8)?, s.array_from(&[3, 5, 7])?);
    let shape = Attention::new([3, 6, HEADS, DIM], PAGE).key_heads(1).packed(true);
    for (lens, expected) in [
        ([1, 3, 2], "3 5 5 5 7 7"),
        ([2, 0, 1], "3 3 7 0 0 0"),
        ([4, u32::MAX, 1], "3 3 3 3 NaN NaN"),
    ] {
        let lens = s.array_from(&lens)?;
        let inputs = AttentionInputs::new(&q, &k, &v).query_lens(&lens).key_lens(&key_lens);
        s.attention(&shape, inputs.pages(PAGE, &table), &mut out)?;
        let firsts =
            Vec::from_iter(read(&s, &out).iter().step_by(HEADS * DIM).map(bf16::to_string));
        assert_eq!(firsts.join(" "), expected);
    }
    Ok(())
}

#[test]
fn a_window_ignores_the_pages_before_it() -> Result<()> {
    let s = device().streams().compute();
    let ([k, v], q, mut out) = (pools(&s)?, s.zeros(2 * HEADS * DIM)?, s.alloc(2 * HEADS * DIM)?);
    let rows = [[99, 2, 6], [99, 2, 6]].map(|pages| [&pages[..], &[0; PAGES - 3]].concat());
    let (lens, table) = (s.array_from(&[40, 31])?, s.array_from(&rows.concat())?);
    let inputs = AttentionInputs::new(&q, &k, &v).key_lens(&lens).pages(PAGE, &table);
    s.attention(&decoding().window(PAGE), inputs, &mut out)?;
    assert_eq!(means(&s, &out), ["4", "NaN"]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_a_long_sequence_reaches_pages_past_two_to_the_32_elements() -> Result<()> {
    let s = crate::common::gpu().streams().compute();
    let (page_len, keys, pages) = (48, 48 * 400, (1 << 32) / (48 * DIM) + 400);
    let mut cache = s.alloc::<bf16>(pages * page_len * DIM)?;
    s.fill(&mut cache.slice_mut((pages - 400) * page_len * DIM..)?, bf16::ONE)?;
    let mut entries = Vec::from_iter((pages - 400..pages).map(|page| page as u32));
    let (q, mut out) = (s.zeros(HEADS * DIM)?, s.alloc(HEADS * DIM)?);
    for expected in ["1", "NaN"] {
        let table = s.array_from(&entries)?;
        let inputs = AttentionInputs::new(&q, &cache, &cache).pages(page_len, &table);
        s.attention(&Attention::new([1, 1, HEADS, DIM], keys).key_heads(1), inputs, &mut out)?;
        assert_eq!(means(&s, &out), [expected]);
        entries[333] = u32::MAX;
    }
    Ok(())
}

#[test]
fn the_cpu_refuses_a_page_outside_the_set_that_a_replay_has() -> Result<()> {
    let device = crate::common::cpu();
    let s = device.streams().compute();
    let ([k, v], q, mut out) = (pools(&s)?, s.zeros(2 * HEADS * DIM)?, s.alloc(2 * HEADS * DIM)?);
    let (lens, table, mut set) = (s.full(2, 1)?, s.full(2 * PAGES, 3)?, BlockSet::new());
    let graph = device.capture(|s| {
        let (k, v) = (set.of(&k, PAGE * DIM / 2)?, set.of(&v, PAGE * DIM / 2)?);
        // SAFETY: the CPU checks the set.
        let inputs = unsafe { AttentionInputs::in_blocks(&q, &k, &v) };
        s.attention(&decoding(), inputs.key_lens(&lens).pages(PAGE, &table), &mut out)
    })?;
    set.assign([6, 7], [])?;
    s.replay(&graph)?;
    assert_eq!(means(&s, &out), ["3"]);
    set.assign([6], [])?;
    fails(s.replay(&graph).and_then(|()| s.synchronize()), "page 3, but the set lacks block 7");
    Ok(())
}

#[test]
fn each_value_of_a_cache_in_fp8_is_exact() -> Result<()> {
    fn check<T: anabranch::Float + Into<f32>>(s: &Stream) -> Result<()> {
        let all = Vec::from_iter((0..=255).map(anabranch::F8E4M3::from_bits));
        let (q, k, v) = (s.zeros::<T>(256)?, s.zeros(256)?, s.array_from(&all)?);
        let (scale, mut out) = (s.full(1, 0.5)?, s.alloc(256)?);
        let inputs = AttentionInputs::fp8(&q, (&k, &scale), (&v, &scale));
        s.attention(&Attention::new([1, 1, 1, 256], 1), inputs, &mut out)?;
        for (found, value) in read(s, &out).into_iter().map(T::into).zip(all) {
            let expected = value.to_f32() / 2.0;
            assert!(
                found == expected || (found.is_nan() && expected.is_nan()),
                "{found}, {expected}"
            );
        }
        Ok(())
    }
    let s = device().streams().compute();
    check::<bf16>(&s).and(check::<anabranch::f16>(&s)).and(check::<f32>(&s))
}
