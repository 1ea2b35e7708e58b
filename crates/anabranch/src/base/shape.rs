//! Checked descriptions of matrix products, convolutions and attention, shared by both back ends.

/// The order of a convolution's dimensions in memory, slowest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// Images are `[batch, channel, row, column]` and filters `[output, input, row, column]`.
    #[default]
    Nchw,
    /// Images are `[batch, row, column, channel]` and filters `[output, row, column, input]`.
    /// This is the faster layout on both back ends.
    Nhwc,
}

impl Layout {
    /// The distance between neighbours along each dimension of a dense tensor. Both lists are in NCHW order.
    pub(crate) fn steps(self, [_, c, h, w]: [usize; 4]) -> [usize; 4] {
        match self {
            Self::Nchw => [c * h * w, h * w, w, 1],
            Self::Nhwc => [h * w * c, 1, w * c, c],
        }
    }
}

/// The element type of a matrix product or convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FloatKind {
    F32,
    F16,
    Bf16,
}

impl FloatKind {
    pub(crate) fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }
}

/// The element type of any operand of a library. The kernels' `Kind` has the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ElementKind {
    F32,
    F16,
    Bf16,
    E4m3,
    E5m2,
    I8,
    I32,
}

impl ElementKind {
    pub(crate) fn size(self) -> usize {
        match self {
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::E4m3 | Self::E5m2 | Self::I8 => 1,
        }
    }

    pub(crate) fn is_fp8(self) -> bool {
        matches!(self, Self::E4m3 | Self::E5m2)
    }
}

impl From<FloatKind> for ElementKind {
    fn from(kind: FloatKind) -> Self {
        match kind {
            FloatKind::F32 => Self::F32,
            FloatKind::F16 => Self::F16,
            FloatKind::Bf16 => Self::Bf16,
        }
    }
}

/// The last step of an epilogue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Activation {
    #[default]
    Identity,
    Relu,
    /// The tanh approximation, which is the one cuBLASLt has.
    Gelu,
}

/// How one row-major matrix of a batch lies in its array, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct MatrixShape {
    /// Rows and columns as stored, before any transpose.
    pub rows: usize,
    pub columns: usize,
    /// The distance between rows: at least `columns`.
    pub leading: usize,
    /// The distance between the matrices of a batch. Zero shares one input matrix.
    pub stride: usize,
}

impl MatrixShape {
    pub fn dense(rows: usize, columns: usize) -> Self {
        Self { rows, columns, leading: columns, stride: rows.saturating_mul(columns) }
    }

    /// The elements from the first of a batch to its last, or `usize::MAX` if that overflows.
    pub fn span(&self, batch: usize) -> usize {
        if batch == 0 || self.rows == 0 || self.columns == 0 {
            return 0;
        }
        let last_matrix = (batch - 1).saturating_mul(self.stride);
        let last_row = (self.rows - 1).saturating_mul(self.leading);
        last_matrix.saturating_add(last_row).saturating_add(self.columns)
    }
}

/// `c = op(a) · op(b)`, where `op(a)` is `m × k` and `op(b)` is `k × n`, for each of `batch` sets.
/// No two elements of `c` share a place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct MatmulShape {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub batch: usize,
    pub transpose_a: bool,
    pub transpose_b: bool,
    pub a: MatrixShape,
    pub b: MatrixShape,
    pub c: MatrixShape,
}

/// A dense 2-D cross-correlation. Pairs are `[vertical, horizontal]`; no size is zero, and `groups`
/// divides both channel counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ConvShape {
    pub layout: Layout,
    pub batch: usize,
    pub in_channels: usize,
    pub out_channels: usize,
    pub groups: usize,
    pub input: [usize; 2],
    pub filter: [usize; 2],
    pub output: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
}

impl ConvShape {
    /// The sizes of the input, the filter and the output, in NCHW order whatever the layout.
    pub fn tensors(&self) -> [[usize; 4]; 3] {
        [
            [self.batch, self.in_channels, self.input[0], self.input[1]],
            [self.out_channels, self.in_channels / self.groups, self.filter[0], self.filter[1]],
            [self.batch, self.out_channels, self.output[0], self.output[1]],
        ]
    }

    pub fn input_len(&self) -> usize {
        self.batch * self.in_channels * self.input[0] * self.input[1]
    }

    pub fn filter_len(&self) -> usize {
        self.out_channels * (self.in_channels / self.groups) * self.filter[0] * self.filter[1]
    }

    pub fn output_len(&self) -> usize {
        self.batch * self.out_channels * self.output[0] * self.output[1]
    }
}

/// Queries and results are `[batch, queries, heads, dim]`. Keys and values are
/// `[batch, keys, key_heads, dim]`, or `[pages, page_len, key_heads, dim]`.
///
/// No size is over `i32::MAX`, `dim` is from 1 to [`MAX_DIM`](Self::MAX_DIM), and `key_heads` divides `heads`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AttentionShape {
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub dim: usize,
    pub causal: bool,
    /// The most keys that a query sees, or 0 for no limit. With a limit the shape is causal.
    pub window: usize,
    /// Whether `queries` counts those of all sequences, which follow each other. It has their lengths then.
    pub is_packed: bool,
    pub has_query_lens: bool,
    pub has_key_lens: bool,
    /// It is 0 unless the keys are in pages.
    pub page_len: usize,
    pub pages: usize,
}

impl AttentionShape {
    pub const MAX_DIM: usize = 512;

    pub fn is_paged(&self) -> bool {
        self.page_len > 0
    }

    /// Whether any length or place comes from an array, and so may be out of range.
    pub fn is_indirect(&self) -> bool {
        self.has_query_lens || self.has_key_lens || self.is_paged()
    }

    /// The entries of one sequence in the table of pages.
    pub fn table_len(&self) -> usize {
        if self.is_paged() { self.keys.div_ceil(self.page_len) } else { 0 }
    }

    /// The elements of the queries, or `usize::MAX` if that overflows.
    pub fn query_len(&self) -> usize {
        let batch = if self.is_packed { 1 } else { self.batch };
        [batch, self.queries, self.heads].into_iter().fold(self.dim, usize::saturating_mul)
    }

    /// Likewise for the keys.
    pub fn key_len(&self) -> usize {
        let tokens =
            if self.is_paged() { [self.pages, self.page_len] } else { [self.batch, self.keys] };
        tokens.into_iter().fold(self.key_heads * self.dim, usize::saturating_mul)
    }
}
