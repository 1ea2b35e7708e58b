//! Matrix products, against the definition in `f64`.

use anabranch::{Epilogue, ErrorKind, Matmul, Result, Stream, Tuning, bf16, f16};

use crate::common::reals::{Failures, Real, download, noise, upload};
use crate::common::{device, device_with, read};

#[derive(Clone, Copy, Debug)]
enum Ending {
    None,
    Relu,
    Gelu,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    mnk: [usize; 3],
    transposed: [bool; 2],
    /// Unused elements after each row, after each matrix, and before each array's view.
    gaps: [usize; 3],
    batch: usize,
    shared_b: bool,
    factors: [f32; 2],
    bias: bool,
    residual: bool,
    ending: Ending,
    tf32: bool,
}

const ODD: Case = Case {
    mnk: [5, 7, 11],
    transposed: [false; 2],
    gaps: [0; 3],
    batch: 1,
    shared_b: false,
    factors: [1.0, 0.0],
    bias: false,
    residual: false,
    ending: Ending::None,
    tf32: false,
};
/// Sizes that tensor cores take.
const ROUND: Case = Case { mnk: [64, 48, 128], ..ODD };

fn variations(base: Case) -> Vec<Case> {
    let biased = Case { bias: true, ..base };
    vec![
        base,
        Case { transposed: [true, false], ..base },
        Case { transposed: [false, true], ..base },
        Case { transposed: [true, true], gaps: [3, 0, 0], ..base },
        Case { gaps: [8, 0, 0], ..biased },
        Case { gaps: [0, 0, 1], ending: Ending::Relu, ..biased },
        Case { gaps: [0, 0, 8], ..base },
        Case { batch: 3, ..base },
        Case { batch: 3, gaps: [0, 1, 0], ..biased },
        Case { batch: 2, gaps: [8, 16, 0], shared_b: true, transposed: [false, true], ..base },
        Case { factors: [-0.5, 2.0], ..base },
        Case { factors: [0.0, 1.0], ..base },
        Case { ending: Ending::Relu, ..base },
        Case { ending: Ending::Gelu, ..base },
        Case { ending: Ending::Relu, transposed: [false, true], ..biased },
        Case { ending: Ending::Gelu, factors: [0.25, -1.0], ..biased },
        Case { ending: Ending::Relu, residual: true, ..biased },
        Case { residual: true, factors: [2.0, 0.5], batch: 2, gaps: [1, 2, 3], ..base },
    ]
}

fn check_case<T: Real>(s: &Stream, case: Case, failures: &mut Failures) {
    let Case { mnk: [m, n, k], transposed, gaps: [row_gap, gap, offset], batch, .. } = case;
    let turn = |rows, columns, turned| if turned { [columns, rows] } else { [rows, columns] };
    let stored = [turn(m, k, transposed[0]), turn(k, n, transposed[1]), [m, n]];
    let leading = stored.map(|[_, columns]| columns + row_gap);
    let mut strides = [0, 1, 2].map(|i| stored[i][0] * leading[i] + gap);
    let [a, b, mut c] = [0, 1, 2].map(|i| noise::<T>(offset + batch * strides[i], i as u64));
    let (bias, residual) = (noise::<T>(offset + n, 3), noise::<T>(c.len(), 4));
    strides[1] *= usize::from(!case.shared_b);
    let place = |which: usize, item: usize, [row, column]: [usize; 2]| {
        offset + item * strides[which] + row * leading[which] + column
    };

    let [alpha, beta] = case.factors;
    let mut wanted = c.clone();
    for (item, i, j) in (0..batch * m * n).map(|at| (at / (m * n), at / n % m, at % n)) {
        let term = |p| {
            a[place(0, item, turn(i, p, transposed[0]))]
                * b[place(1, item, turn(p, j, transposed[1]))]
        };
        let at = place(2, item, [i, j]);
        let x = f64::from(alpha) * (0..k).map(term).sum::<f64>()
            + f64::from(beta) * c[at]
            + f64::from(case.bias) * bias[offset + j]
            + f64::from(case.residual) * residual[at];
        let inner = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
        wanted[at] = match case.ending {
            Ending::None => x,
            Ending::Relu => x.max(0.0),
            Ending::Gelu => 0.5 * x * (1.0 + inner.tanh()),
        };
        if beta == 0.0 {
            c[at] = f64::NAN;
        }
    }

    let mut product = Matmul::new(m, n, k).batch(batch).scaled(alpha, beta).tf32(case.tf32);
    product = product.transpose_a(transposed[0]).transpose_b(transposed[1]);
    if row_gap + gap > 0 {
        product = product.leading(leading[0], leading[1], leading[2]);
        product = product.strides(strides[0], strides[1], strides[2]);
    }
    let inputs = [a, b, bias, residual].map(|values| upload::<T>(s, &values));
    let [a, b, bias, residual] = &inputs.each_ref().map(|array| array.slice(offset..).unwrap());
    let mut epilogue = Epilogue::new();
    epilogue = if case.bias { epilogue.bias(bias) } else { epilogue };
    epilogue = if case.residual { epilogue.residual(residual) } else { epilogue };
    let (epilogue, tolerance) = match case.ending {
        Ending::None => (epilogue, T::TOLERANCE),
        Ending::Relu => (epilogue.relu(), T::TOLERANCE),
        // A GPU approximates tanh.
        Ending::Gelu => (epilogue.gelu(), T::TOLERANCE.max(2e-4)),
    };
    let mut c = upload::<T>(s, &c);
    let done = s.matmul_fused(&product, a, b, epilogue, &mut c.slice_mut(offset..).unwrap());
    let (found, name) = (done.and_then(|()| download(s, &c)), format!("{} {case:?}", T::NAME));
    failures.compare(&name, found, &wanted, if case.tf32 { 3e-3 } else { tolerance });
}

fn check<T: Real>(tuning: Tuning, cases: &[Case]) {
    let stream = device_with(|config| config.tuning = tuning).streams().compute();
    let mut failures = Failures::default();
    cases.iter().for_each(|&case| check_case::<T>(&stream, case, &mut failures));
    failures.assert_none();
}

fn table() -> Vec<Case> {
    let thin = [[1, 9, 33], [9, 1, 33], [4, 4, 1], [1, 1, 1], [130, 67, 300], [3, 5, 0]];
    let thin = thin.map(|mnk| Case { mnk, bias: true, ending: Ending::Relu, ..ODD });
    [variations(ODD), variations(ROUND), thin.into()].concat()
}

#[test]
fn f32_products_match_the_definition() {
    check::<f32>(Tuning::Off, &table());
}

#[test]
fn f16_products_match_the_definition() {
    check::<f16>(Tuning::Off, &table());
}

#[test]
fn bf16_products_match_the_definition() {
    check::<bf16>(Tuning::Off, &table());
}

#[test]
fn tuning_does_not_disturb_an_accumulating_product() {
    let case = Case { factors: [1.0, 1.0], bias: true, ..ROUND };
    check::<f32>(Tuning::Quick, &[case, case, Case { tf32: true, ..case }]);
    check::<f16>(Tuning::Deterministic, &[case]);
}

#[test]
fn tf32_is_used_only_when_asked_for() -> Result<()> {
    let (s, n) = (device().streams().compute(), 256);
    let fine = 1.0 + 2f32.powi(-14);
    let (a, b, mut c) = (s.full(n * n, fine)?, s.full(n * n, 1.0)?, s.alloc(n * n)?);
    s.matmul(&Matmul::new(n, n, n), &a, &b, &mut c)?;
    assert_eq!(s.min(&c)?.wait()?, Some(256.0 * fine));
    s.matmul(&Matmul::new(n, n, n).tf32(true), &a, &b, &mut c)?;
    let rounds = s.device().info().compute_capability.is_some_and(|(major, _)| major >= 8);
    assert_eq!(s.min(&c)?.wait()?, Some(if rounds { 256.0 } else { 256.0 * fine }));
    Ok(())
}

#[test]
fn the_results_of_a_batch_may_lie_side_by_side() -> Result<()> {
    let s = device().streams().compute();
    let (a, b) = (s.array_from(&[1.0f32, 2.0, 3.0, 4.0])?, s.array_from(&[1.0, 10.0])?);
    let mut c = s.zeros(8)?;
    s.matmul(&Matmul::new(2, 2, 1).batch(2).leading(1, 2, 4).strides(2, 0, 2), &a, &b, &mut c)?;
    assert_eq!(read(&s, &c), [1.0, 10.0, 3.0, 30.0, 2.0, 20.0, 4.0, 40.0]);
    Ok(())
}

#[test]
fn product_shapes_are_checked_against_lengths() -> Result<()> {
    let s = device().streams().compute();
    let (a, mut c, square) = (s.zeros::<f32>(4)?, s.zeros(4)?, Matmul::new(2, 2, 2));
    for short in [
        Matmul::new(2, 2, 3),
        square.batch(2),
        square.leading(3, 2, 2),
        Matmul::new(usize::MAX, 2, 2),
    ] {
        let error = s.matmul(&short, &a, &a, &mut c).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::LengthMismatch { operand: "a", .. }), "{error}");
    }
    for senseless in [square.leading(1, 2, 2), square.batch(2).strides(0, 0, 1)] {
        let error = s.matmul(&senseless, &a, &a, &mut c).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::InvalidArgument { .. }), "{error}");
    }
    Ok(())
}
