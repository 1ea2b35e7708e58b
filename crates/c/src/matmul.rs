//! Matrix products.

use anabranch::{Float, Matmul, Stream};

use crate::array::anabranch_view;
use crate::element::{Operands, anabranch_epilogue, anabranch_type, with_float};
use crate::input::{Growing, check_flags, growing};
use crate::status::{Outcome, anabranch_status, run};
use crate::stream::{anabranch_stream, stream_of};

/// `a` is stored as k × m.
pub const ANABRANCH_MATMUL_TRANSPOSE_A: u32 = 1;
/// `b` is stored as n × k, as a dense layer's weights usually are.
pub const ANABRANCH_MATMUL_TRANSPOSE_B: u32 = 2;
/// A GPU may round F32 inputs to TF32, which is much faster.
pub const ANABRANCH_MATMUL_TF32: u32 = 4;
/// `strides` counts. Otherwise a batch's matrices follow one another.
pub const ANABRANCH_MATMUL_STRIDED: u32 = 8;

/// The shape of a product of row-major matrices: `c` is m × n, `a` is m × k and `b` is k × n. Views must have
/// exactly the size that this implies, or at least that with leading dimensions or strides.
#[repr(C)]
pub struct anabranch_matmul_desc {
    pub size: usize,
    /// F32, F16 or BF16.
    pub element: anabranch_type,
    /// ANABRANCH_MATMUL flags.
    pub flags: u32,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// The number of products. 0 means 1.
    pub batch: usize,
    /// The distance in elements between the stored rows of `a`, `b` and `c`. 0 means dense.
    pub leading: [usize; 3],
    /// The distance in elements between the matrices of a batch. 0 shares one `a` or `b`.
    pub strides: [usize; 3],
}
growing!(anabranch_matmul_desc);

impl anabranch_matmul_desc {
    pub(crate) fn product(&self) -> Outcome<Matmul> {
        let Self { flags, m, n, k, leading, strides, .. } = *self;
        check_flags(flags, 2 * ANABRANCH_MATMUL_STRIDED - 1)?;
        let has = |flag: u32| flags & flag != 0;
        let turned = [ANABRANCH_MATMUL_TRANSPOSE_A, ANABRANCH_MATMUL_TRANSPOSE_B].map(has);
        let mut product = Matmul::new(m, n, k)
            .transpose_a(turned[0])
            .transpose_b(turned[1])
            .batch(self.batch.max(1))
            .tf32(has(ANABRANCH_MATMUL_TF32));
        if leading != [0; 3] {
            let dense = [if turned[0] { m } else { k }, if turned[1] { k } else { n }, n];
            let [a, b, c] =
                [0, 1, 2].map(|at| if leading[at] == 0 { dense[at] } else { leading[at] });
            product = product.leading(a, b, c);
        }
        if has(ANABRANCH_MATMUL_STRIDED) {
            product = product.strides(strides[0], strides[1], strides[2]);
        }
        Ok(product)
    }
}

fn multiply<'a, T: Float>(
    stream: &Stream,
    product: &Matmul,
    [a, b, c]: [anabranch_view<'a>; 3],
    epilogue: Option<anabranch_epilogue<'a>>,
) -> Outcome {
    // SAFETY: these are all the operands.
    let Operands { inputs: [a, b], extras, mut output } =
        unsafe { Operands::<T>::new([(a, "a"), (b, "b"), (c, "c")], epilogue)? };
    Ok(stream.matmul_fused(product, &a, &b, extras.epilogue()?, &mut output)?)
}

/// c = alpha · a · b + beta · c, summed in F32. `epilogue` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anabranch_matmul<'a>(
    stream: Option<&anabranch_stream>,
    desc: *const anabranch_matmul_desc,
    alpha: f32,
    a: anabranch_view<'a>,
    b: anabranch_view<'a>,
    beta: f32,
    c: anabranch_view<'a>,
    epilogue: *const anabranch_epilogue<'a>,
) -> anabranch_status {
    run("anabranch_matmul", || {
        // SAFETY: the header's contract.
        let (desc, epilogue) =
            unsafe { (Growing::read(desc)?, anabranch_epilogue::optional(epilogue)?) };
        let (stream, product) = (stream_of(stream)?, desc.product()?.scaled(alpha, beta));
        with_float!(desc.element, multiply(stream, &product, [a, b, c], epilogue))
    })
}
