//! One call of a loop, with all that decides its result.

use std::fmt;

use anabranch::Layout;

use crate::shapes::case::{Element, Epilogue, Pass, PerOperand, RESULT};

/// The cache of a paged attention has so many pages of so many keys.
pub const PAGES: usize = 8;
pub const PAGE_LEN: usize = 16;
/// No attention has fewer keys, so any length up to this is valid.
pub const FEWEST_KEYS: usize = 32;

/// A call with its arguments. Attention has its values in place of a bias, and its lengths and pages
/// in place of a residual.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    pub form: Form,
    /// The byte at which each operand starts. The result lies in the loop's array of results, and the
    /// others in its array of inputs.
    pub at: PerOperand<usize>,
    /// Whether the first input lies in the array of results instead, where an earlier step writes.
    pub follows: bool,
}

/// A call without its addresses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Form {
    pub call: Call,
    pub element: Element,
    pub epilogue: Epilogue,
    /// α and β. The first is also the scale of attention, and the scalar of a built-in.
    pub factors: [f32; 2],
    /// How many elements each operand starts after a multiple of 256 bytes.
    pub offsets: PerOperand<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Product(Product),
    Convolution(Convolution),
    Attention(Attention),
    /// With its length.
    Builtin(Builtin, usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Product {
    /// `m`, `n` and `k`.
    pub sizes: [usize; 3],
    pub batch: usize,
    pub transposed: [bool; 2],
    pub types: Types,
}

/// Which of a product's operands have the form's element type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Types {
    Same,
    /// The inputs do, and the result is in `f32`.
    ToF32,
    /// The result does, and the inputs are in E4M3.
    Fp8,
}

/// A square filter over a square image, which is padded by half of the filter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Convolution {
    pub pass: Pass,
    pub layout: Layout,
    pub batch: usize,
    /// Those of the input and the output.
    pub channels: [usize; 2],
    pub side: usize,
    pub filter: usize,
    pub stride: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// The batch, queries, heads and elements of a head.
    pub sizes: [usize; 4],
    pub keys: usize,
    pub key_heads: usize,
    pub causal: bool,
    pub has_lens: bool,
    pub is_paged: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Builtin {
    Copy,
    Fill,
    Sequence,
    AddScalar,
    AddBroadcast,
}

impl Convolution {
    /// The sizes of the input, filter and output, in NCHW order.
    pub fn tensors(&self) -> [[usize; 4]; 3] {
        let Self { batch, channels: [inputs, outputs], side, filter, stride, .. } = *self;
        let out = side.div_ceil(stride);
        [[batch, inputs, side, side], [outputs, inputs, filter, filter], [batch, outputs, out, out]]
    }
}

impl Form {
    pub fn is_library_call(&self) -> bool {
        !matches!(self.call, Call::Builtin(..))
    }

    /// The elements of each operand. A call need not have all of them.
    pub fn lens(&self) -> PerOperand<usize> {
        match self.call {
            Call::Product(Product { sizes: [m, n, k], batch, .. }) => {
                [batch * m * k, batch * k * n, batch * m * n, n, batch * m * n]
            }
            Call::Convolution(shape) => {
                let [x, w, y] = shape.tensors().map(|sizes| sizes.iter().product());
                match shape.pass {
                    Pass::InputGradient => [y, w, x, 0, 0],
                    Pass::FilterGradient => [y, x, w, 0, 0],
                    _ => [x, w, y, shape.channels[1], y],
                }
            }
            Call::Attention(Attention { sizes, keys, key_heads, is_paged, .. }) => {
                let tokens = if is_paged { PAGES * PAGE_LEN } else { sizes[0] * keys };
                let (queries, cache) = (sizes.iter().product(), tokens * key_heads * sizes[3]);
                [queries, cache, queries, cache, 0]
            }
            Call::Builtin(_, len) => [len, 1, len, 0, 0],
        }
    }

    /// The type of the result, the bias and the residual.
    pub fn result_element(&self) -> Element {
        match self.call {
            Call::Product(Product { types: Types::ToF32, .. }) => Element::F32,
            _ => self.element,
        }
    }

    /// The bytes of one element of an operand.
    pub fn width(&self, operand: usize) -> usize {
        let element = if operand < RESULT { self.element } else { self.result_element() };
        match (self.call, element) {
            (Call::Product(Product { types: Types::Fp8, .. }), _) if operand < RESULT => 1,
            (_, Element::F32) => 4,
            _ => 2,
        }
    }

    pub fn bytes(&self, operand: usize) -> usize {
        self.lens()[operand] * self.width(operand)
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Form { call, element, epilogue, factors: [alpha, beta], .. } = self.form;
        let [a, b, result, bias, residual] = self.at;
        let word = |is_set, word| if is_set { word } else { "" };
        let a = format!("{}[{a}..]", if self.follows { "results" } else { "inputs" });
        write!(f, "results[{result}..] = {} ", format!("{element:?}").to_lowercase())?;
        match call {
            Call::Product(Product { sizes: [m, n, k], batch, transposed, types }) => {
                let name = match types {
                    Types::Same => "matmul",
                    Types::ToF32 => "matmul_to_f32",
                    Types::Fp8 => "matmul_fp8",
                };
                let [a_is, b_is] = transposed.map(|is_set| word(is_set, " transposed"));
                write!(f, "{name}({batch} of {m}×{n}×{k}, {a}{a_is}, inputs[{b}..]{b_is}")?;
                write!(f, ", α {alpha}, β {beta}")?;
            }
            Call::Convolution(shape @ Convolution { pass, layout, stride, .. }) => {
                let [input, filter, _] = shape.tensors();
                write!(f, "conv2d({pass:?}, {layout:?}, {input:?} by {filter:?}")?;
                write!(f, ", stride {stride}, {a}, inputs[{b}..]")?;
            }
            Call::Attention(Attention { sizes, keys, key_heads, causal, has_lens, is_paged }) => {
                write!(f, "attention({sizes:?}, {keys} keys of {key_heads} heads")?;
                write!(f, ", {a}, inputs[{b}..], inputs[{bias}..], scale {alpha}")?;
                write!(f, "{}", word(causal, ", causal"))?;
                write!(f, "{}{}", word(has_lens, ", lengths"), word(is_paged, ", pages"))?;
            }
            Call::Builtin(Builtin::Copy, len) => write!(f, "copy({len} of {a}")?,
            Call::Builtin(Builtin::Fill, len) => write!(f, "fill({len}, {alpha}")?,
            Call::Builtin(Builtin::Sequence, len) => write!(f, "sequence({len}, {alpha}")?,
            Call::Builtin(Builtin::AddScalar, len) => write!(f, "add_scalar({len}, {alpha}")?,
            Call::Builtin(Builtin::AddBroadcast, len) => {
                write!(f, "add_broadcast({len} of {a}, inputs[{b}], α {alpha}, β {beta}")?;
            }
        }
        if epilogue.bias {
            write!(f, ", bias inputs[{bias}..]")?;
        }
        if epilogue.residual {
            write!(f, ", residual inputs[{residual}..]")?;
        }
        if let Some(activation) = epilogue.activation {
            write!(f, ", {activation:?}")?;
        }
        write!(f, ")")
    }
}
