//! The shape of graphs, the memory that they own, and their replays.

use anabranch::{
    Array, CaptureOptions, Conv2d, Graph, Matmul, MemoryLimit, Result, Stream, Tuning,
};

use crate::common::{
    Kernels, MIB, device, device_with, fails, let_others_run, read, stall, streams,
};

fn edges<R>(graph: &Graph<R>) -> Vec<(usize, usize)> {
    let mut edges = Vec::from_iter(graph.edges());
    edges.sort();
    edges
}

#[test]
fn nodes_depend_only_on_what_they_read_and_write() -> Result<()> {
    let device = device();
    let (kernels, s) = (Kernels::load(&device), device.streams().compute());
    let (mut x, mut halves, mut sum) = (s.zeros(2)?, s.zeros(4)?, s.zeros(1)?);
    let mut diamond = |s: &Stream| {
        s.fill(&mut x, 1)?;
        kernels.plus(s, &x, &mut halves.slice_mut(..2)?, 10)?;
        kernels.plus(s, &x, &mut halves.slice_mut(2..)?, 100)?;
        kernels.total(s, &halves, &mut sum)?;
        s.fill(&mut x, 2)
    };
    let parallel = device.capture(&mut diamond)?;
    let in_order = device.capture_with(CaptureOptions::new().in_order(true), diamond)?;
    assert!(parallel.nodes().eq(["fill", "plus", "plus", "total", "fill"]));
    assert_eq!(edges(&parallel), [(0, 1), (0, 2), (1, 3), (1, 4), (2, 3), (2, 4)]);
    assert_eq!(edges(&in_order), [(0, 1), (1, 2), (2, 3), (3, 4)]);
    s.replay(&parallel)?;
    s.replay(&in_order)?;
    assert_eq!((read(&s, &sum), read(&s, &x)), (vec![2 * 224], vec![2; 2]));
    Ok(())
}

#[test]
fn chains_of_temporaries_written_on_one_stream_stay_independent() -> Result<()> {
    let device = device();
    let (kernels, s) = (Kernels::load(&device), device.streams().compute());
    let chain = |s: &Stream, start| {
        (1..50).try_fold(s.full(1000, start)?, |x, _| {
            let mut y = s.alloc(1000)?;
            kernels.plus(s, &x, &mut y, 1).map(|()| y)
        })
    };
    let graph =
        device.capture(|s| (0..8).map(|start| chain(s, start)).collect::<Result<Vec<_>>>())?;
    let within_chains = (1..400).filter(|node| node % 50 != 0).map(|node| (node - 1, node));
    assert_eq!(edges(&graph), Vec::from_iter(within_chains));
    assert!(graph.temporary_bytes() <= 8 * 2 * 4096);
    s.replay(&graph)?;
    assert!((49..).zip(graph.output()).all(|(end, x)| read(&s, x) == [end; 1000]));
    Ok(())
}

#[test]
fn a_graph_exports_dot_in_which_names_stay_text() -> Result<()> {
    let device = device();
    let mut x = device.pinned::<i32>(1)?;
    let graph = device.capture(|s| {
        s.fill(&mut x, 1)?;
        s.host_function("say \"hi\"];\n\\", &x, |_| ())
    })?;
    let dot = graph.to_dot();
    let lines = Vec::from_iter(dot.lines().map(|line| line.split(", tooltip").next().unwrap()));
    let second = r#"  n1 [label="say \"hi\"]; \\""#;
    assert_eq!(lines, ["digraph {", "  n0 [label=\"fill\"", second, "  n0 -> n1;", "}"]);
    assert!(dot.contains(file!()));
    Ok(())
}

#[test]
fn a_replay_is_ordered_against_other_streams_and_the_host() -> Result<()> {
    let device = device();
    let (kernels, [a, b, c]) = (Kernels::load(&device), streams(&device));
    let (mut x, mut host) = (a.zeros(3)?, device.pinned(3)?);
    let graph = device.capture(|s| {
        let mut y = s.alloc(3)?;
        kernels.plus(s, &x, &mut y, 1)?;
        s.copy(&y, &mut host).map(|()| y)
    })?;
    b.replay(&graph)?;
    for (value, slow) in [(10, &a), (20, &b)] {
        let stalled = stall(slow);
        a.upload(&[value; 3], &mut x)?;
        b.replay(&graph)?;
        c.fill(&mut x, -1)?;
        let returned = c.to_vec(graph.output())?;
        stalled.open_soon();
        assert_eq!(*host.read()?, [value + 1; 3]);
        assert_eq!(returned.wait()?, [value + 1; 3]);
    }
    Ok(())
}

#[test]
fn a_graph_owns_what_it_touches_and_may_be_dropped_while_it_runs() -> Result<()> {
    let device = device();
    let [a, b] = streams(&device);
    let graph = {
        let (kernels, x) = (Kernels::load(&device), b.full(100, 1)?);
        device.capture(|s| {
            let mut y = s.alloc(100)?;
            kernels.plus(s, &x, &mut y, 1)?;
            s.duplicate(&y)
        })?
    };
    let churn = || [(); 4].map(|()| b.full(100, -1).unwrap());
    let (graph, result) = graph.into_parts();
    drop(churn());
    a.replay(&graph)?;
    b.fill(&mut b.duplicate(&result)?, 0)?;
    let stalled = stall(&a);
    a.replay(&graph)?;
    drop(graph);
    drop(churn());
    let_others_run();
    stalled.open();
    assert_eq!(read(&b, &result), [2; 100]);
    drop(result);
    assert_eq!(device.memory().live, 0);
    Ok(())
}

/// The last element of a temporary of `len` that counts from `base`.
fn last_of(s: &Stream, len: usize, base: i32) -> Result<Array<i32>> {
    let mut temporary = s.alloc(len)?;
    s.sequence(&mut temporary, base)?;
    s.duplicate(&temporary.slice(len - 1..)?)
}

#[test]
fn graphs_share_a_pool_that_grows_to_the_largest() -> Result<()> {
    let device = device();
    let (pool, [a, b]) = (device.graph_pool(), streams(&device));
    let capture = |len, base| {
        device.capture_with(CaptureOptions::new().pool(&pool), |s| last_of(s, len, base))
    };
    let mut small = capture(MIB / 4, 1)?;
    a.replay(&small)?;
    let (large, medium) = (capture(MIB, 2)?, capture(MIB / 2, 3)?);
    assert_eq!([small.temporary_bytes(), pool.bytes()], [MIB, 4 * MIB]);
    assert_eq!(device.memory().live, 4 * MIB + 3 * 256);

    b.zero(small.output_mut())?;
    b.replay(&small)?;
    let stalled = stall(&a);
    a.replay(&large)?;
    b.replay(&medium)?;
    let_others_run();
    assert!(!b.is_idle()?, "replays from one pool take turns");
    stalled.open();
    let results = [small, large, medium].map(|graph| read(&b, graph.output())[0] as usize);
    assert_eq!(results, [MIB / 4, MIB + 1, MIB / 2 + 2]);
    let options = CaptureOptions::new().pool(&pool);
    fails(crate::common::device().capture_with(options, |_| Ok(())), "the graph pool belongs to");
    Ok(())
}

#[test]
fn temporaries_share_memory_when_it_is_short() -> Result<()> {
    let device = device_with(|config| config.memory_limit = MemoryLimit::Bytes(12 * MIB));
    let s = device.streams().compute();
    let graph =
        device.capture(|s| (1..9).map(|i| last_of(s, 2 * MIB, i)).collect::<Result<Vec<_>>>())?;
    s.replay(&graph)?;
    assert!((2 << 20..).zip(graph.output()).all(|(last, x)| read(&s, x) == [last]));
    let live = device.memory().live;
    fails(device.capture(|s| last_of(s, 2 * MIB, 0)), "out of device memory");
    assert_eq!(device.memory().live, live);
    Ok(())
}

#[test]
fn a_replay_in_a_capture_joins_the_new_graph() -> Result<()> {
    let device = device();
    let s = device.streams().compute();
    let mut x = s.zeros::<i32>(2)?;
    let inner = device.capture(|s| {
        let mut next = s.duplicate(&x)?;
        s.add_scalar(&mut next, 1)?;
        s.copy(&next, &mut x)
    })?;
    let outer = device.capture(|s| (0..3).try_for_each(|_| s.replay(&inner)))?;
    drop(inner);
    (0..2).try_for_each(|_| s.replay(&outer))?;
    assert_eq!((outer.nodes().len(), read(&s, &x)), (9, vec![6; 2]));
    Ok(())
}

#[test]
fn replays_draw_the_numbers_that_eager_calls_would() -> Result<()> {
    let device = device();
    let s = device.streams().compute();
    let draw = |s: &Stream, rng: &mut anabranch::Rng| {
        let mut x = s.alloc(12)?;
        s.uniform(rng, &mut x.slice_mut(..5)?)?;
        s.normal(rng, &mut x.slice_mut(5..)?, 0.0, 1.0).map(|()| x)
    };
    let (mut eager, mut captured, mut last) = (s.rng(9)?, s.rng(9)?, Vec::new());
    let graph = device.capture(|s| draw(s, &mut captured))?;
    for _ in 0..3 {
        s.replay(&graph)?;
        let found = read(&s, graph.output());
        assert!(found == read(&s, &draw(&s, &mut eager)?) && found != last);
        assert_eq!(read(&s, &draw(&s, &mut captured)?), read(&s, &draw(&s, &mut eager)?));
        last = found;
    }
    Ok(())
}

#[test]
fn products_and_convolutions_are_captured_on_first_use() -> Result<()> {
    let device = device_with(|config| config.tuning = Tuning::Quick);
    let s = device.streams().compute();
    let conv = Conv2d::new([2, 8, 6, 6], [8, 8, 3, 3]);
    let (mut x, w) = (s.zeros::<f32>(576)?, s.full(576, 0.5)?);
    let graph = device.capture(|s| {
        let (mut y, mut dw, mut z) = (s.alloc(256)?, s.alloc(576)?, s.alloc(256)?);
        s.conv2d(&conv, &x, &w, &mut y)?;
        s.with_aux(|aux| aux.conv2d_backward_filter(&conv, &y, &x, &mut dw))?;
        s.matmul(&Matmul::new(16, 16, 16), &y, &y, &mut z)?;
        Ok([dw, z])
    })?;
    for value in [1.0, 2.0] {
        s.fill(&mut x, value)?;
        s.replay(&graph)?;
        let y = 36.0 * value;
        for (found, wanted) in graph.output().iter().zip([32.0 * y * value, 16.0 * y * y]) {
            assert!(read(&s, found).iter().all(|found| (found / wanted - 1.0).abs() < 1e-4));
        }
    }
    Ok(())
}
