use anabranch::{Layout, Tuning, f16};

use super::case::{
    Activation, Axis, Batching, Case, Convolution, Element, Epilogue, Inputs, Memory, Pass,
    Product, RESULT, Work,
};
use super::data::{Data, Real};
use super::reference::before_activation;
use super::{generate, shapes, shrink::shrink};
use crate::tests::device_under_test;

#[test]
fn random_shapes_give_what_plain_loops_do() {
    let (config, _turn) = device_under_test();
    let report = shapes(&config, 0..1000, |_, _| ()).unwrap();
    assert!(report.failures.is_empty(), "{:#?}", report.failures);
    assert_eq!((report.shapes, report.unavailable), (1000, None));
}

/// On an H200, a library's routine got each of these wrong and still passed a probe of other values.
#[test]
fn routines_that_round_too_coarsely_are_not_taken() {
    let axis =
        |input, filter, stride, padding| Axis { input, filter, stride, padding, dilation: 1 };
    let convolution = |pass, layout, channels, axes| {
        Work::Convolution(pass, Convolution { layout, batch: 1, groups: 1, channels, axes })
    };
    let gradient = |channels, axes| convolution(Pass::InputGradient, Layout::Nchw, channels, axes);
    let forward =
        convolution(Pass::Forward, Layout::Nhwc, [31, 1], [axis(1, 1, 3, 1), axis(1, 2, 2, 1)]);
    let product = Work::Product(Product {
        m: 9,
        n: 57,
        k: 1024,
        batch: 1,
        transposed: [true, false],
        row_gaps: [1, 0, 0],
        batching: [Batching::Apart(0); 3],
        wild_distances: false,
        alpha: 1.0,
        beta: 1.0,
    });
    let (config, _turn) = device_under_test();
    let bench = super::Bench::open(&config).unwrap();
    for (work, element, residual, activation, data) in [
        (gradient([126, 9], [axis(2, 5, 1, 2); 2]), Element::Bf16, false, None, 81_045),
        (
            gradient([4, 5], [axis(1, 3, 1, 1), axis(259, 5, 1, 0)]),
            Element::F16,
            false,
            None,
            131_559,
        ),
        (forward, Element::F32, true, Some(Activation::Relu), 36_541),
        (product, Element::Bf16, false, Some(Activation::Gelu), 7755),
    ] {
        let case = Case {
            work,
            element,
            inputs: Inputs::Same,
            tf32: element == Element::F32,
            tuning: Tuning::Off,
            epilogue: Epilogue { bias: false, residual, activation },
            offsets: [0; 5],
            captured: false,
            memory: Memory::Plenty,
            data,
        };
        bench.test(&case).unwrap_or_else(|error| panic!("{case:?}: {error}"));
    }
}

#[test]
fn the_cases_reach_every_setting_and_the_limits() {
    let cases: Vec<Case> = (0..20_000).map(generate).collect();
    let some =
        |what: &str, test: &dyn Fn(&Case) -> bool| assert!(cases.iter().any(test), "no {what}");
    let product = |what, test: &dyn Fn(Product) -> bool| {
        some(what, &|case| matches!(case.work, Work::Product(shape) if test(shape)));
    };
    product("empty sum", &|shape| shape.k == 0 && shape.m * shape.n * shape.batch > 0);
    product("zero factors", &|shape| shape.alpha == 0.0 && shape.beta == 0.0);
    product("large batch", &|shape| shape.batch > 65_535);
    product("large matrices", &|shape| shape.m.min(shape.n).min(shape.k) >= 100);
    product("large leading dimension", &|shape| shape.m > 1 && shape.row_gaps[2] > 65_536);
    for pass in [Pass::Forward, Pass::InputGradient, Pass::FilterGradient, Pass::BiasGradient] {
        for layout in [Layout::Nchw, Layout::Nhwc] {
            let convolution = |what, test: &dyn Fn(Convolution) -> bool| {
                some(what, &|case| {
                    matches!(case.work, Work::Convolution(its, shape)
                        if (its, shape.layout) == (pass, layout) && test(shape))
                });
            };
            convolution("groups", &|shape| shape.groups > 100);
            convolution("huge stride", &|shape| shape.axes.iter().any(|axis| axis.stride > 65_535));
            convolution("huge dilation", &|shape| {
                shape.axes.iter().any(|axis| axis.dilation > 65_535)
            });
        }
    }
    for tuning in [
        Tuning::Off,
        Tuning::Stored,
        Tuning::Deterministic,
        Tuning::Adaptive,
        Tuning::Quick,
        Tuning::Thorough,
    ] {
        some("tuned convolution", &|case| {
            case.tuning == tuning && matches!(case.work, Work::Convolution(..))
        });
    }
    for inputs in
        [Inputs::F16, Inputs::Bf16, Inputs::Fp8([false; 2]), Inputs::Fp8([true; 2]), Inputs::I8]
    {
        some("mixed product on tensor cores", &|case| {
            matches!(case.work, Work::Product(shape) if shape.k >= 64 && shape.k % 16 == 0 && shape.transposed == [false, true])
                && case.inputs == inputs
        });
    }
    some("lone odd bias", &|case| case.epilogue.bias && case.offsets == [0, 0, 0, 2, 0]);
    some("capture in a full pool", &|case| case.captured && case.memory == Memory::Short(0));
}

const PRODUCT: Product = Product {
    m: 20,
    n: 30,
    k: 500,
    batch: 1,
    transposed: [false; 2],
    row_gaps: [0, 0, 1],
    batching: [Batching::Apart(0); 3],
    wild_distances: false,
    alpha: 1.0,
    beta: 0.0,
};

const CASE: Case = Case {
    work: Work::Product(PRODUCT),
    element: Element::F16,
    inputs: Inputs::Same,
    tf32: false,
    tuning: Tuning::Quick,
    epilogue: Epilogue { bias: true, residual: false, activation: None },
    offsets: [1, 2, 3, 4, 5],
    captured: true,
    memory: Memory::Plenty,
    data: 0,
};

#[test]
fn early_rounding_a_missed_element_and_a_stray_write_are_all_noticed() {
    let data = Data::<f16>::new(&CASE);
    let values = std::array::from_fn(|which| {
        data.arrays[which][data.ranges[which].clone()].iter().map(|value| value.to_f64()).collect()
    });
    let (sums, start) = (before_activation(&CASE, &values), data.ranges[RESULT].start);
    let result = |round: &dyn Fn(f64, f64) -> f16| {
        let mut arrays = data.arrays.clone();
        for (index, at) in CASE.work.operands()[RESULT].places().enumerate() {
            let bias = values[3][index % PRODUCT.n];
            arrays[RESULT][start + at] = round(sums[at] - bias, bias);
        }
        arrays
    };
    let right = result(&|sum, bias| f16::from_f64(sum + bias));
    assert_eq!(data.judge(&CASE, right.clone()), Ok(()));
    let early = result(&|sum, bias| f16::from_f64(sum) + f16::from_f64(bias));
    assert!(data.judge(&CASE, early).unwrap_err().contains("but should be"));

    for (which, at, value, text) in [
        (RESULT, start + 5, f16::UNTOUCHED, "element 5 of the result is NaN"),
        (RESULT, start + 30, f16::ONE, "element 30 of the result was written"),
        (RESULT, start - 1, f16::NAN, "element -1 of the result was written"),
        (0, data.ranges[0].start, f16::MAX, "element 0 of the first input was written"),
    ] {
        let mut wrong = right.clone();
        wrong[which][at] = value;
        let problem = data.judge(&CASE, wrong).unwrap_err();
        assert!(problem.contains(text), "{problem}");
    }
}

#[test]
fn shrinking_keeps_only_what_the_failure_needs() {
    let epilogue = Epilogue { activation: Some(Activation::Relu), ..CASE.epilogue };
    let test = |case: &Case| match case.work {
        Work::Product(shape)
            if shape.k >= 37 && shape.n > 0 && case.epilogue.bias && case.offsets[3] > 0 =>
        {
            Err(format!("k is {}", shape.k))
        }
        _ => Ok(()),
    };
    let (case, problem) = shrink((Case { epilogue, ..CASE }, String::new()), test);
    let work = Work::Product(Product { m: 0, n: 1, k: 37, batch: 0, row_gaps: [0; 3], ..PRODUCT });
    let offsets = [0, 0, 0, 1, 0];
    assert_eq!(case, Case { work, offsets, tuning: Tuning::Off, captured: false, ..CASE });
    assert_eq!(problem, "k is 37");
}
