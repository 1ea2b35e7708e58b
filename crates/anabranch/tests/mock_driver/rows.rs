//! What a product costs whose number of rows is new.
//!
//! The stand-in for cuBLASLt suggests two algorithms, whose tiles change after 768 rows.

use anabranch::{Device, Epilogue, Matmul, Result, Stream, Tuning, bf16};

use crate::common::device_with;
use crate::mock::{calls, with_driver};

const HEURISTICS: &str = "cublasLtMatmulAlgoGetHeuristic";
/// Only a probe reads its verdict in this way.
const VERDICT: &str = "cuMemcpyDtoHAsync_v2";
const FIRST: &str = "cublasLtMatmul algorithm0";
const SECOND: &str = "cublasLtMatmul algorithm1";

fn open() -> Device {
    device_with(|config| {
        (config.tuning, config.auto_graphs, config.cache_dir) = (Tuning::default(), false, None);
    })
}

fn with_stream(flags: &[&str], body: impl FnOnce(&Stream) -> Result<()>) {
    with_driver(13000, &[&["-DALGORITHMS"], flags].concat(), || body(&open().streams().compute()));
}

fn product(rows: usize) -> Matmul {
    // With strides, the arrays may be longer than the product needs.
    Matmul::new(rows, 64, 64).transpose_b(true).strides(0, 0, rows * 64)
}

/// What the product asks of the driver and the library.
fn multiply(s: &Stream, product: Matmul, has_residual: bool) -> Result<String> {
    let (a, mut c) = (s.alloc::<bf16>(4096 * 64)?, s.alloc(4096 * 64)?);
    let epilogue = if has_residual { Epilogue::new().residual(&a) } else { Epilogue::new() };
    calls();
    s.matmul_fused(&product, &a, &a, epilogue, &mut c).map(|()| calls())
}

/// How often a product of each row count asks the heuristics, and how many probes it runs.
fn costs<const N: usize>(s: &Stream, counts: [usize; N], has_residual: bool) -> [[usize; 2]; N] {
    counts.map(|rows| {
        let made = multiply(s, product(rows), has_residual).unwrap();
        [HEURISTICS, VERDICT].map(|call| made.matches(call).count())
    })
}

#[test]
fn a_new_row_count_in_a_known_bucket_asks_nothing_of_the_driver() {
    with_stream(&[], |s| {
        for has_residual in [false, true] {
            assert_eq!(costs(s, [257], has_residual), [[1, 1]]);
            for rows in 258..=272 {
                let made = multiply(s, product(rows), has_residual)?;
                let is_of_the_library = |call: &str| call.starts_with("cublasLtMat");
                let before = made.strip_suffix(FIRST).unwrap();
                assert!(before.split_whitespace().all(is_of_the_library), "{made}");
                assert!(made.contains("AlgoCheck") && !made.contains(HEURISTICS), "{made}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_pass_holds_only_for_the_same_algorithm_on_the_same_kind_of_problem() {
    with_stream(&[], |s| {
        // Another bucket, another power of two, and another tile.
        assert_eq!(
            costs(s, [257, 500, 513, 700, 769], false),
            [[1, 1], [1, 0], [1, 1], [1, 0], [1, 1]]
        );
        // Whole tiles prove nothing about a partly filled one.
        assert_eq!(
            costs(s, [128, 120, 121, 122, 112], false),
            [[1, 1], [0, 1], [0, 1], [0, 0], [1, 0]]
        );
        // A routine with a workspace may round before the residual only where it splits sums.
        assert_eq!(costs(s, [257, 258, 500], true), [[1, 1], [0, 0], [1, 1]]);
        for rows in [259, 261] {
            let deterministic = product(rows).tuning(Tuning::Deterministic);
            for other in [deterministic, product(rows).transpose_a(true), product(rows).batch(2)] {
                let made = multiply(s, other, false)?;
                assert!(made.contains(HEURISTICS) && made.contains(VERDICT), "{made}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_routine_that_is_wrong_in_its_last_tile_is_caught_and_not_tried_again() {
    with_stream(&["-DIS_WRONG(algorithm,rows)=(algorithm==0&&rows%8)"], |s| {
        assert!(multiply(s, product(272), false)?.ends_with(FIRST));
        let made = multiply(s, product(271), false)?;
        assert!(made.contains(FIRST) && made.ends_with(SECOND), "{made}");
        for rows in [270, 264, 500] {
            let made = multiply(s, product(rows), false)?;
            assert!(!made.contains(FIRST) && !made.contains(VERDICT), "{made}");
            assert!(made.ends_with(SECOND), "{made}");
        }
        // Each count keeps its algorithm, also once its plan has been evicted.
        let (a, mut c) = (s.alloc::<f32>(128)?, s.alloc(64)?);
        for (n, k) in (1..=64).flat_map(|n| (1..=128).map(move |k| (n, k))) {
            let small = Matmul::new(1, n, k);
            let (a, b) = (a.slice(..k)?, s.alloc(n * k)?);
            s.matmul(&small, &a, &b, &mut c.slice_mut(..n)?)?;
        }
        for (rows, routine) in [(272, FIRST), (270, SECOND)] {
            let made = multiply(s, product(rows), false)?;
            assert!(made.contains("AlgoCheck") && made.ends_with(routine), "{made}");
        }
        Ok(())
    });
}

/// The stand-in aborts if an algorithm runs on a row count that it does not suit.
#[test]
fn a_row_count_that_its_buckets_algorithm_does_not_suit_gets_its_own() {
    with_stream(&["-DWHOLE_TILES"], |s| {
        assert_eq!(costs(s, [258, 260, 259], false), [[1, 1], [0, 0], [1, 1]]);
        assert_eq!(multiply(s, product(259), false)?, FIRST);
        Ok(())
    });
}

#[test]
fn only_a_new_shape_adds_to_the_time_spent_planning() {
    with_stream(&[], |s| {
        let mut before = std::time::Duration::ZERO;
        for (rows, is_new) in [(257, true), (257, false), (258, true), (257, false)] {
            multiply(s, product(rows), false)?;
            let counters = s.device().counters();
            assert_eq!(counters.planning_time > before, is_new);
            assert!(counters.graph_building_time.is_zero());
            before = counters.planning_time;
        }
        Ok(())
    });
}

#[test]
fn only_a_new_graph_adds_to_the_time_spent_building() {
    with_driver(13000, &[], || {
        let device = device_with(|config| config.auto_graphs = true);
        let (s, spent) = (device.streams().compute(), || device.counters().graph_building_time);
        let mut x = s.alloc::<f32>(16)?;
        let graph = device.capture(|s| s.fill(&mut x, 1.0))?;
        let captured = spent();
        s.replay(&graph)?;
        assert!(!captured.is_zero() && spent() == captured);

        let mut y = s.alloc::<f32>(16)?;
        for _ in 0..10_000 {
            (0..32).try_for_each(|_| s.fill(&mut y, 2.0))?;
            s.synchronize()?;
            if device.counters().graphs_built > 0 {
                break;
            }
        }
        assert!(spent() > captured, "{:?}", device.counters());
        Ok(())
    });
}
