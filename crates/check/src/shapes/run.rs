//! Makes a case's call on a device.

use anabranch::{
    Array, Config, Conv2d, Device, Epilogue, Error, ErrorKind, F8E4M3, F8E5M2, Fp8, Matmul,
    MemoryLimit, Result, Stream, Tuning, View, ViewMut, bf16, f16,
};

use super::case::{
    Activation, Case, Convolution, Element, Inputs, Memory, Pass, Product, SCALES, Work,
};
use super::data::{Data, Real};
use super::stored::{Stored, download, upload};
use crate::ballast::Ballast;

/// The limit of the pool that cases with little memory fill.
const SMALL_POOL: usize = 32 << 20;

/// Two openings of the device under test.
pub struct Bench {
    pub roomy: Device,
    small: Device,
}

impl Bench {
    pub fn open(config: &Config) -> Result<Self> {
        let mut small = config.clone();
        small.memory_limit = MemoryLimit::Bytes(SMALL_POOL);
        Ok(Self { roomy: Device::open(config.clone())?, small: Device::open(small)? })
    }

    /// Whether the device still works after a case that failed.
    pub fn works(&self) -> bool {
        let works =
            |device: &Device| device.streams().compute().zeros::<u8>(1).and(device.synchronize());
        works(&self.roomy).and(works(&self.small)).is_ok()
    }

    pub fn test(&self, case: &Case) -> Result<()> {
        match case.element {
            Element::F32 => self.test_as::<f32>(case),
            Element::F16 => self.test_as::<f16>(case),
            Element::Bf16 => self.test_as::<bf16>(case),
        }
    }

    fn test_as<T: Real + Stored>(&self, case: &Case) -> Result<()> {
        let product = &match &case.work {
            Work::Product(shape) => matmul(shape).tf32(case.tf32).tuning(case.tuning),
            Work::Convolution(pass, shape) => {
                let conv = &conv2d(shape).tf32(case.tf32).tuning(case.tuning);
                return self.run::<T, T, T, T>(case, &|s, Call { a, b, epilogue, out, .. }| {
                    match pass {
                        Pass::Forward => s.conv2d_fused(conv, a, b, epilogue, out),
                        Pass::InputGradient => s.conv2d_backward_data(conv, a, b, out),
                        Pass::FilterGradient => s.conv2d_backward_filter(conv, a, b, out),
                        Pass::BiasGradient => s.conv2d_backward_bias(conv, a, out),
                    }
                });
            }
        };
        match case.inputs {
            Inputs::Same => self
                .run::<T, T, T, T>(case, &|s, Call { a, b, epilogue, out, .. }| {
                    s.matmul_fused(product, a, b, epilogue, out)
                }),
            Inputs::F16 => self.to_f32::<f16>(case, product),
            Inputs::Bf16 => self.to_f32::<bf16>(case, product),
            Inputs::Fp8([false, false]) => self.fp8::<F8E4M3, F8E4M3, T>(case, product),
            Inputs::Fp8([false, true]) => self.fp8::<F8E4M3, F8E5M2, T>(case, product),
            Inputs::Fp8([true, false]) => self.fp8::<F8E5M2, F8E4M3, T>(case, product),
            Inputs::Fp8([true, true]) => self.fp8::<F8E5M2, F8E5M2, T>(case, product),
            Inputs::I8 => self.run::<f32, i8, i8, i32>(case, &|s, Call { a, b, out, .. }| {
                s.matmul_i8(product, a, b, out)
            }),
        }
    }

    fn to_f32<I: Real + Stored>(&self, case: &Case, product: &Matmul) -> Result<()> {
        self.run::<f32, I, I, f32>(case, &|s, Call { a, b, epilogue, out, .. }| {
            s.matmul_to_f32(product, a, b, epilogue, out)
        })
    }

    fn fp8<A: Fp8 + Stored, B: Fp8 + Stored, T: Real + Stored>(
        &self,
        case: &Case,
        product: &Matmul,
    ) -> Result<()> {
        self.run::<T, A, B, T>(case, &|s, Call { a, b, scales, epilogue, out }| {
            s.matmul_fp8(product, (a, &scales.slice(..1)?), (b, &scales.slice(1..)?), epilogue, out)
        })
    }

    /// The host holds all operands as `T`s, and the device the inputs as `A`s and `B`s and the rest as `C`s.
    fn run<T: Real, A: Stored, B: Stored, C: Stored>(
        &self,
        case: &Case,
        make: &Make<A, B, C>,
    ) -> Result<()> {
        let (device, room) = match case.memory {
            Memory::Plenty => (&self.roomy, None),
            Memory::Short(room) | Memory::ShortLater(room) => (&self.small, Some(room)),
        };
        let (stream, data) = (&device.streams().compute(), Data::<T>::new(case));
        let [a, b, out, bias, residual] = &data.arrays;
        let upload_all = || -> Result<_> {
            let others = [upload(stream, out)?, upload(stream, bias)?, upload(stream, residual)?];
            Ok(Arrays {
                a: upload(stream, a)?,
                b: upload(stream, b)?,
                scales: stream.array_from(&SCALES)?,
                others,
            })
        };
        if let Memory::ShortLater(_) = case.memory {
            upload_all()?.call(stream, case, &data, make)?;
        }
        let mut arrays = upload_all()?;
        let _ballast = Ballast::new(device, false, room)?;
        let called = match case.captured {
            true => device
                .capture(|s| arrays.call(s, case, &data, make))
                .and_then(|graph| stream.replay(&graph)),
            false => arrays.call(stream, case, &data, make),
        };
        match called {
            Err(error)
                if matches!(error.kind(), ErrorKind::OutOfMemory { .. }) && may_lack_room(case) =>
            {
                return Ok(());
            }
            called => called?,
        }
        let [out, bias, residual] = arrays.others.each_ref().map(|array| download(stream, array));
        let found =
            [download(stream, &arrays.a)?, download(stream, &arrays.b)?, out?, bias?, residual?];
        data.judge(case, found).map_err(Error::other)
    }
}

/// Whether the call needs a workspace in a full pool, since doing without it would change its bits.
fn may_lack_room(case: &Case) -> bool {
    let is_bias = matches!(case.work, Work::Convolution(Pass::BiasGradient, _));
    match case.memory {
        Memory::Plenty => false,
        Memory::Short(_) => is_bias,
        Memory::ShortLater(_) => is_bias || case.tuning != Tuning::Adaptive,
    }
}

struct Arrays<A, B, C> {
    a: Array<A>,
    b: Array<B>,
    scales: Array<f32>,
    /// The result, the bias and the residual.
    others: [Array<C>; 3],
}

/// The arguments of a case's call.
struct Call<'a, 'v, A, B, C> {
    a: &'a View<'v, A>,
    b: &'a View<'v, B>,
    scales: &'a Array<f32>,
    epilogue: Epilogue<'a, C>,
    out: &'a mut ViewMut<'v, C>,
}

type Make<'a, A, B, C> = dyn Fn(&Stream, Call<A, B, C>) -> Result<()> + 'a;

impl<A: Stored, B: Stored, C: Stored> Arrays<A, B, C> {
    fn call<T>(
        &mut self,
        stream: &Stream,
        case: &Case,
        data: &Data<T>,
        make: &Make<A, B, C>,
    ) -> Result<()> {
        let Self { a, b, scales, others: [out, bias, residual] } = self;
        let [a_range, b_range, out_range, bias_range, residual_range] = data.ranges.clone();
        let (a, b, out) = (&a.slice(a_range)?, &b.slice(b_range)?, &mut out.slice_mut(out_range)?);
        let (bias, residual) = (bias.slice(bias_range)?, residual.slice(residual_range)?);
        let mut epilogue = match case.epilogue.activation {
            None => Epilogue::new(),
            Some(Activation::Relu) => Epilogue::new().relu(),
            Some(Activation::Gelu) => Epilogue::new().gelu(),
        };
        if case.epilogue.bias {
            epilogue = epilogue.bias(&bias);
        }
        if case.epilogue.residual {
            epilogue = epilogue.residual(&residual);
        }
        make(stream, Call { a, b, scales, epilogue, out })
    }
}

fn matmul(shape: &Product) -> Matmul {
    let [a, b, c] = shape.stored();
    Matmul::new(shape.m, shape.n, shape.k)
        .batch(shape.batch)
        .transpose_a(shape.transposed[0])
        .transpose_b(shape.transposed[1])
        .leading(a.leading, b.leading, c.leading)
        .strides(a.stride, b.stride, c.stride)
        .scaled(shape.alpha, shape.beta)
}

fn conv2d(shape: &Convolution) -> Conv2d {
    let [input, filter, _] = shape.tensors();
    Conv2d::new(input, filter)
        .layout(shape.layout)
        .groups(shape.groups)
        .stride(shape.axes.map(|axis| axis.stride))
        .padding(shape.axes.map(|axis| axis.padding))
        .dilation(shape.axes.map(|axis| axis.dilation))
}
