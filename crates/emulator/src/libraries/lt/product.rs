//! `D = epilogue(alpha · A · B + beta · C)`.

use super::descriptors::{Descriptor, PRODUCT};
use super::{factor, layout, pointers};
use crate::core::Result;
use crate::core::streams::Wait;
use crate::libraries::blas::{NOT_SUPPORTED, element, is_transposed, refused, scale_type, valid};
use crate::libraries::boundary::{Pointer, Status, require};
use crate::libraries::dense::Dense;
use crate::libraries::matrix::{Matrix, Type};
use crate::libraries::operands::{Batch, Memory, Scalar, routine};

// The attributes of a product's descriptor.
const COMPUTE_TYPE: u32 = 0;
const SCALE_TYPE: u32 = 1;
const POINTER_MODE: u32 = 2;
/// What is done to A, B and C.
const OPERATIONS: [u32; 3] = [3, 4, 5];
const FILL_MODE: u32 = 6;
const EPILOGUE: u32 = 7;
/// The address, the stride in a batch and the type of the bias, and those of the auxiliary matrix.
const BIAS_PLACE: [u32; 3] = [8, 10, 26];
const AUX_PLACE: [u32; 3] = [11, 13, 22];
const AUX_LEADING: u32 = 12;
const ALPHA_STRIDE: u32 = 14;
/// The scales and maxima of 8-bit floats, which a GPU of our compute capability does not have.
const FOR_FP8: [u32; 8] = [17, 18, 19, 20, 21, 23, 24, 36];

// The bits of a `cublasLtEpilogue_t`.
const RELU: i64 = 2;
const BIAS: i64 = 4;
const DRELU: i64 = 8;
const BGRAD: i64 = 16;
const GELU: i64 = 32;
const DGELU: i64 = 64;
const AUX: i64 = 128;
const BGRAD_A: i64 = 256;
const BGRAD_B: i64 = 512;
const EPILOGUES: [i64; 16] = [1, 2, 4, 6, 32, 36, 130, 134, 136, 152, 160, 164, 192, 208, 256, 512];

pub fn check_types(compute: u32, scale: Type, [a, b, c, d]: [Type; 4]) -> Status {
    let is_quantised =
        matches!(compute, 72 | 73) && scale == Type::F32 && [a, b, c] == [Type::I8; 3];
    require(c == d && (is_quantised || scale_type(compute, [a, b, c])? == scale), NOT_SUPPORTED)
}

pub struct Product {
    /// A, B, C, D, the bias or its gradient, and the auxiliary matrix. For ReLU that has a bit for each element.
    operands: [(Matrix, Batch); 6],
    members: usize,
    epilogue: i64,
    scale: Type,
    pointer_mode: i64,
    alpha_stride: i64,
}

impl Product {
    /// Checks all but the pointers, which a search for an algorithm does not have.
    pub fn new(description: Pointer, layouts: [Pointer; 4], addresses: [usize; 4]) -> Status<Self> {
        let description = Descriptor::at(description, &PRODUCT)?;
        let get = |attribute| description.get(attribute);
        let (d, members) = layout(layouts[3], addresses[3])?;
        let input = |i: usize| {
            let ((matrix, batch), its_members) = layout(layouts[i], addresses[i])?;
            valid(its_members == members)?;
            Status::Ok((matrix.transposed_if(is_transposed(get(OPERATIONS[i]) as u32)?), batch))
        };
        let [a, b, c] = [input(0)?, input(1)?, input(2)?];
        let ([m, n], k) = (d.0.shape(), a.0.shape()[1]);
        valid([a, b, c].map(|one| one.0.shape()) == [[m, k], [k, n], [m, n]])?;
        let (epilogue, pointer_mode) = (get(EPILOGUE), get(POINTER_MODE));
        valid(
            EPILOGUES.contains(&epilogue)
                && (0..=4).contains(&pointer_mode)
                && FOR_FP8.map(get) == [0; 8],
        )?;
        require(get(OPERATIONS[2]) == 0 && get(FILL_MODE) == 2, NOT_SUPPORTED)?;
        let scale = element(get(SCALE_TYPE) as u32)?;
        check_types(get(COMPUTE_TYPE) as u32, scale, [a, b, c, d].map(|one| one.0.kind))?;

        let usual = if d.0.kind == Type::I8 { scale } else { d.0.kind };
        let kind = |number: i64| if number == -1 { Ok(usual) } else { element(number as u32) };
        let [address, stride, bias_type] = BIAS_PLACE.map(get);
        let bias = Matrix::vector(
            address as usize,
            kind(bias_type)?,
            if epilogue == BGRAD_B { n } else { m },
            1,
        );
        let bias = (
            bias.used_if(epilogue & (BIAS | BGRAD | BGRAD_A | BGRAD_B) != 0),
            Batch::Stride(stride),
        );

        let ([address, stride, aux_type], leading) = (AUX_PLACE.map(get), get(AUX_LEADING));
        let is_mask = epilogue & (RELU | DRELU) != 0;
        let (aux_type, per_element, unit) =
            if is_mask { (Type::U8, 8, 128) } else { (kind(aux_type)?, 1, 8) };
        let has_aux = epilogue & AUX != 0;
        valid(!has_aux || (leading >= m as i64 && leading % unit == 0 && stride % unit == 0))?;
        let shape = if has_aux { [m.div_ceil(per_element as usize), n] } else { [0, 0] };
        let aux =
            Matrix::new(address as usize, aux_type, shape, leading / per_element).used_if(has_aux);
        let operands = [a, b, c, d, bias, (aux, Batch::Stride(stride / per_element))];
        Ok(Self {
            operands,
            members,
            epilogue,
            scale,
            pointer_mode,
            alpha_stride: get(ALPHA_STRIDE),
        })
    }

    pub fn enqueue(self, alpha: Pointer, beta: Pointer, stream: usize) -> Status {
        let [a, b, c, d, bias, aux] = self.operands.map(|one| one.0);
        if d.rows == 0 || d.columns == 0 {
            return Ok(());
        }
        // From pointer mode 2 on, alpha has a value for each row. Beta then has too, is zero, or is on the host.
        let mode = self.pointer_mode;
        let by_rows =
            |pointer: Pointer| Matrix::vector(pointer.address(), self.scale, d.shape()[0], 1);
        let vectors = [by_rows(alpha).used_if(mode >= 2), by_rows(beta).used_if(mode == 2)];
        let alpha = if mode >= 2 { Scalar::Known(1.0) } else { factor(alpha, self.scale, mode)? };
        let beta = match mode {
            2 => Scalar::Known(1.0),
            3 => Scalar::Known(0.0),
            _ => factor(beta, self.scale, mode % 4)?,
        };
        let c = c.used_if(!matches!(beta, Scalar::Known(0.0) | Scalar::OnDevice(_)));
        let all = [a, b, c, d, bias, aux, vectors[0], vectors[1]];
        valid(all.iter().all(|one| one.address != 0 || one.runs().next().is_none()))?;
        let work = routine(pointers(&self.operands).as_deref(), move |memory| {
            let factors = [memory.scalar(alpha)?, memory.scalar(beta)?];
            (0..self.members).try_for_each(|member| self.run(memory, member, factors, vectors))
        });
        work.submit(stream, Wait::No).map_err(refused)
    }

    fn run(
        &self,
        memory: &mut Memory,
        member: usize,
        [alpha, beta]: [f64; 2],
        vectors: [Matrix; 2],
    ) -> Result {
        let has = |bits: i64| self.epilogue & bits != 0;
        let mut operands = self.operands;
        operands[2].0.is_used = beta != 0.0;
        let [a, b, c, d, bias, aux] = operands.map(|operand| memory.member(operand, member));
        let [a, b, c, d, bias, aux] = [a?, b?, c?, d?, bias?, aux?];
        let alphas = memory.member((vectors[0], Batch::Stride(self.alpha_stride)), member)?;
        let is_backward = has(DRELU | DGELU);
        let [a, b] =
            [a.used_if(alpha != 0.0 || has(BGRAD_A)), b.used_if(alpha != 0.0 || has(BGRAD_B))];
        let inputs =
            [a, b, c, bias.used_if(has(BIAS)), aux.used_if(is_backward), alphas, vectors[1]];
        let outputs = [d, bias.used_if(!has(BIAS)), aux.used_if(!is_backward)];
        let in_single = d.kind.is_float() && d.kind != Type::F64;
        memory.apply(inputs, outputs, |[a, b, c, bias, aux, alphas, betas]| {
            let of_input = match self.epilogue {
                BGRAD_A => Some(a.row_sums()),
                BGRAD_B => Some(b.clone().transposed().row_sums()),
                _ => None,
            };
            let product = a.times(b, in_single);
            let sum = Dense::from_fn(product.shape(), |i, j| {
                let alpha = if vectors[0].is_used { alphas.at(i, 0) } else { alpha };
                let beta = if vectors[1].is_used { betas.at(i, 0) } else { beta };
                alpha * product.at(i, j)
                    + beta * c.at(i, j)
                    + if has(BIAS) { bias.at(i, 0) } else { 0.0 }
            });
            let (result, aux) = activate(self.epilogue, sum, aux);
            let gradient =
                of_input.unwrap_or_else(|| if has(BGRAD) { result.row_sums() } else { bias });
            [result, gradient, aux]
        })
    }
}

/// Applies an activation or its gradient, and gives the auxiliary matrix too. A NaN stays one.
fn activate(epilogue: i64, x: Dense, aux: Dense) -> (Dense, Dense) {
    // GELU is `x · (1 + tanh(inner(x))) / 2`.
    let (root, cubic) = (std::f64::consts::FRAC_2_PI.sqrt(), 0.044_715);
    let tanh = |x: f64| (root * (x + cubic * x * x * x)).tanh();
    match epilogue & (RELU | DRELU | GELU | DGELU) {
        RELU => {
            let bit = |i: usize, j| if x.at(i, j) > 0.0 { f64::from(1u8 << (i % 8)) } else { 0.0 };
            let byte = |i: usize, j| (8 * i..x.rows.min(8 * i + 8)).map(|i| bit(i, j)).sum();
            let mask = Dense::from_fn(aux.shape(), byte);
            (x.map(|x| if x < 0.0 { 0.0 } else { x }), mask)
        }
        DRELU => {
            let passed = |i: usize, j| match aux.at(i / 8, j) {
                byte if byte.is_nan() => byte,
                byte if (byte as u8) >> (i % 8) & 1 == 1 => x.at(i, j),
                _ => 0.0,
            };
            (Dense::from_fn(x.shape(), passed), aux)
        }
        GELU => (x.clone().map(|x| x * (1.0 + tanh(x)) / 2.0), x),
        DGELU => {
            let slope = |x: f64, t: f64| {
                (1.0 + t + x * (1.0 - t * t) * root * (1.0 + 3.0 * cubic * x * x)) / 2.0
            };
            (
                Dense::from_fn(x.shape(), |i, j| {
                    x.at(i, j) * slope(aux.at(i, j), tanh(aux.at(i, j)))
                }),
                aux,
            )
        }
        _ => (x, aux),
    }
}
