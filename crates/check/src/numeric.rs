//! Compares each library's results with plain loops in `f64`.

use anabranch::{
    Conv2d, Device, Epilogue, Error, ErrorKind, Float, Grid, In, Layout, Matmul, Number, Out,
    Result, Stream, bf16, f16,
};

/// How one numeric check went.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The results are right.
    Passed,
    /// A library that it needs is not installed, for this reason. That is not a failure.
    Unavailable(String),
    /// A result is wrong or a call failed, in this way.
    Failed(String),
}

type Check = fn(&Stream) -> Result<()>;

/// Each check's name and verdict, as they are reached.
pub fn check(device: &Device) -> impl Iterator<Item = (&'static str, Verdict)> {
    let checks: [(_, Check); 6] = [
        ("transfers", transfers),
        ("built-in kernels", built_in),
        ("random numbers", random),
        ("compiled kernels", compiled),
        ("matrix products", |s| product(s, F32).and(product(s, F16)).and(product(s, BF16))),
        ("convolutions", |s| {
            convolution(s, F32, Layout::Nchw).and(convolution(s, F16, Layout::Nhwc))
        }),
    ];
    checks.into_iter().map(|(name, check)| {
        let verdict = match check(&device.streams().compute()).as_ref().map_err(Error::kind) {
            Ok(()) => Verdict::Passed,
            Err(kind @ ErrorKind::LibraryUnavailable { .. }) => {
                Verdict::Unavailable(kind.to_string())
            }
            Err(kind) => Verdict::Failed(kind.to_string()),
        };
        (name, verdict)
    })
}

/// How to round to an element type, and the error allowed as a share of the largest result.
struct Format<T>(fn(f64) -> T, f64);

const F32: Format<f32> = Format(|value| value as f32, 1e-4);
const F16: Format<f16> = Format(f16::from_f64, 5e-3);
const BF16: Format<bf16> = Format(bf16::from_f64, 3e-2);

impl<T: Float + Into<f64>> Format<T> {
    /// Random values on the host and the device, which are exactly equal.
    fn sample(&self, stream: &Stream, len: usize) -> Result<(Vec<f64>, anabranch::Array<T>)> {
        let mut rng = fastrand::Rng::with_seed(len as u64);
        let values: Vec<T> = (0..len).map(|_| self.0(2.0 * rng.f64() - 1.0)).collect();
        Ok((values.iter().map(|&value| value.into()).collect(), stream.array_from(&values)?))
    }

    fn expect(
        &self,
        stream: &Stream,
        what: &str,
        actual: &anabranch::Array<T>,
        expected: &[f64],
    ) -> Result<()> {
        let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
        let what = format!("{what} in {}", std::any::type_name::<T>());
        near(&what, &stream.to_vec(actual)?.wait()?, expected.iter().copied(), self.1 * largest)
    }
}

fn near<T: Number + Into<f64>>(
    what: &str,
    actual: &[T],
    expected: impl IntoIterator<Item = f64>,
    tolerance: f64,
) -> Result<()> {
    for (index, (&actual, expected)) in actual.iter().zip(expected).enumerate() {
        let actual: f64 = actual.into();
        if actual.is_nan() || (actual - expected).abs() > tolerance {
            return Err(Error::other(format!(
                "element {index} of {what} is {actual}, but should be {expected}"
            )));
        }
    }
    Ok(())
}

/// Large enough to be staged in pieces by several threads.
fn transfers(stream: &Stream) -> Result<()> {
    let values: Vec<u32> = (0..2_500_001u32).map(|index| index.wrapping_mul(0x9e37_79b1)).collect();
    let group = stream.device().streams();
    let copy = stream.duplicate(&group.upload().array_from(&values)?)?;
    let mut back = vec![0; values.len()];
    group.download().download(&copy, &mut back)?;
    near("a round trip", &back, values.into_iter().map(f64::from), 0.0)
}

fn built_in(stream: &Stream) -> Result<()> {
    let mut array = stream.full(100_003, 7)?;
    stream.sequence(&mut array.slice_mut(3..)?, -50_000)?;
    stream.add_scalar(&mut array, 2)?;
    let expected = [9; 3].into_iter().chain(-49_998..).map(f64::from);
    near("a sequence", &stream.to_vec(&array)?.wait()?, expected, 0.0)?;
    let extremes = [stream.min(&array)?.wait()?, stream.max(&array)?.wait()?];
    near("the extremes", &extremes.map(Option::unwrap_or_default), [-49_998.0, 50_001.0], 0.0)
}

fn random(stream: &Stream) -> Result<()> {
    let (mut rng, mut array) = (stream.rng(0)?, stream.alloc(1 << 16)?);
    stream.uniform(&mut rng, &mut array)?;
    // Philox4x32-10's published first block for a key and a counter of zero.
    let block = [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8u32];
    let expected = block.map(|bits| f64::from(bits) / 2f64.powi(32));
    near("uniform numbers", &stream.to_vec(&array)?.wait()?, expected, 2f64.powi(-23))?;
    stream.normal(&mut rng, &mut array, 0.0, 1.0)?;
    let values = stream.to_vec(&array)?.wait()?;
    let moment =
        |power| values.iter().map(|value| value.powi(power)).sum::<f32>() / values.len() as f32;
    near("the moments of normal numbers", &[moment(1), moment(2)], [0.0, 1.0], 0.03)
}

fn compiled(stream: &Stream) -> Result<()> {
    let source = r#"extern "C" __global__ void square(const float* x, float* y) {
        y[threadIdx.x] = x[threadIdx.x] * x[threadIdx.x];
    }"#;
    let kernel = stream.device().kernel::<(In<f32>, Out<f32>)>("square").cuda(source);
    let kernel = kernel.cpu(|(x, y)| y.iter_mut().zip(x).for_each(|(y, x)| *y = x * x)).load()?;
    let ((values, x), mut y) = (F32.sample(stream, 100)?, stream.zeros(100)?);
    // SAFETY: each of the 100 threads touches its own element of both arrays.
    unsafe { stream.launch(&kernel, Grid::linear(100, 100), (&x, &mut y))? };
    F32.expect(stream, "squares", &y, &values.iter().map(|x| x * x).collect::<Vec<_>>())
}

fn product<T: Float + Into<f64>>(stream: &Stream, format: Format<T>) -> Result<()> {
    let (m, n, k) = (37, 56, 72);
    let (a, a_array) = format.sample(stream, m * k)?;
    let (b, b_array) = format.sample(stream, n * k)?;
    let (bias, bias_array) = format.sample(stream, n)?;
    let mut c = stream.zeros(m * n)?;
    let sum = |at: usize| (0..k).map(|i| a[at / n * k + i] * b[at % n * k + i]).sum::<f64>();
    let shape = Matmul::new(m, n, k).transpose_b(true);
    stream.matmul(&shape, &a_array, &b_array, &mut c)?;
    format.expect(stream, "a product", &c, &(0..m * n).map(sum).collect::<Vec<_>>())?;
    stream.matmul_fused(
        &shape,
        &a_array,
        &b_array,
        Epilogue::new().bias(&bias_array).relu(),
        &mut c,
    )?;
    let fused: Vec<_> = (0..m * n).map(|at| (sum(at) + bias[at % n]).max(0.0)).collect();
    format.expect(stream, "a product with bias and ReLU", &c, &fused)
}

/// A 3×3 filter with stride 2 and padding 1, and its three gradients.
fn convolution<T: Float + Into<f64>>(
    stream: &Stream,
    format: Format<T>,
    layout: Layout,
) -> Result<()> {
    let (input, filter, output) = ([2, 8, 9, 11], [16, 8, 3, 3], [2, 16, 5, 6]);
    let len = |shape: [usize; 4]| shape.iter().product::<usize>();
    let indices = |[n, c, h, w]: [usize; 4]| {
        (0..n * c * h * w).map(move |at| [at / (c * h * w), at / (h * w) % c, at / w % h, at % w])
    };
    let at = |[_, channels, rows, columns]: [usize; 4], [n, c, h, w]: [usize; 4]| match layout {
        Layout::Nhwc => ((n * rows + h) * columns + w) * channels + c,
        _ => ((n * channels + c) * rows + h) * columns + w,
    };
    let (x, x_array) = format.sample(stream, len(input))?;
    let (w, w_array) = format.sample(stream, len(filter))?;
    let (dy, dy_array) = format.sample(stream, len(output))?;
    let [mut y, mut dx, mut dw, mut db] =
        [dy.len(), x.len(), w.len(), filter[0]].map(|len| vec![0.0; len]);
    for place @ [n, k, row, column] in indices(output) {
        let out = at(output, place);
        db[k] += dy[out];
        for [_, c, i, j] in indices([1, filter[1], 3, 3]) {
            let (row, column) = ((2 * row + i).wrapping_sub(1), (2 * column + j).wrapping_sub(1));
            if row < input[2] && column < input[3] {
                let (pixel, weight) = (at(input, [n, c, row, column]), at(filter, [k, c, i, j]));
                y[out] += x[pixel] * w[weight];
                dx[pixel] += dy[out] * w[weight];
                dw[weight] += dy[out] * x[pixel];
            }
        }
    }
    let conv = Conv2d::new(input, filter).stride([2; 2]).padding([1; 2]).layout(layout);
    let mut result = stream.zeros(y.len())?;
    stream.conv2d(&conv, &x_array, &w_array, &mut result)?;
    format.expect(stream, "a convolution", &result, &y)?;
    result = stream.zeros(dx.len())?;
    stream.conv2d_backward_data(&conv, &dy_array, &w_array, &mut result)?;
    format.expect(stream, "the input's gradient", &result, &dx)?;
    result = stream.zeros(dw.len())?;
    stream.conv2d_backward_filter(&conv, &dy_array, &x_array, &mut result)?;
    format.expect(stream, "the filter's gradient", &result, &dw)?;
    result = stream.zeros(db.len())?;
    stream.conv2d_backward_bias(&conv, &dy_array, &mut result)?;
    format.expect(stream, "the bias's gradient", &result, &db)
}
