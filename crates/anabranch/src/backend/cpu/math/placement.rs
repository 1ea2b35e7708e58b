//! Where the elements of a batch of matrices lie in a slice.

/// `len` positions, `stride` elements apart.
#[derive(Clone, Copy)]
pub struct Dim {
    pub len: usize,
    pub stride: isize,
}

impl Dim {
    pub const UNIT: Self = Self { len: 1, stride: 0 };

    pub fn new(len: usize, stride: usize) -> Self {
        // A stride that is never taken may be anything, even too large to multiply.
        let stride = if len > 1 { stride } else { 0 };
        Self { len, stride: stride.try_into().expect("a stride fits in `isize`") }
    }
}

/// One index of a matrix, which counts through up to three nested dimensions, slowest first.
#[derive(Clone, Copy)]
pub struct Axis([Dim; 3]);

impl Axis {
    /// Joins dimensions where it can, so that runs are as long as possible.
    pub fn nested(dims: [Dim; 3]) -> Self {
        let mut joined = [Dim::UNIT; 3];
        let mut first = joined.len();
        for dim in dims.into_iter().rev().filter(|dim| dim.len != 1) {
            match joined.get_mut(first) {
                Some(inner) if inner.stride.checked_mul(inner.len as isize) == Some(dim.stride) => {
                    inner.len *= dim.len;
                }
                _ => {
                    first -= 1;
                    joined[first] = dim;
                }
            }
        }
        Self(joined)
    }

    pub fn new(len: usize, stride: usize) -> Self {
        Dim::new(len, stride).into()
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|dim| dim.len).product()
    }

    /// The distance between most neighbours.
    pub fn step(&self) -> usize {
        self.0[2].stride.unsigned_abs()
    }

    /// The distance between neighbours, if it is always the same.
    pub fn even_step(&self) -> Option<isize> {
        (self.0[2].len == self.len()).then_some(self.0[2].stride)
    }

    pub fn is_contiguous(&self) -> bool {
        self.even_step() == Some(1)
    }

    /// Fills `offsets` with `base` plus the offsets of the indices from `first` on.
    pub fn fill(&self, base: isize, first: usize, mut offsets: &mut [isize]) {
        if offsets.is_empty() {
            return;
        }
        let [outer, middle, inner] = self.0;
        let (line, mut k) = (first / inner.len, first % inner.len);
        let (mut i, mut j) = (line / middle.len, line % middle.len);
        while !offsets.is_empty() {
            let (run, rest) = offsets.split_at_mut(offsets.len().min(inner.len - k));
            let mut next = base
                + i as isize * outer.stride
                + j as isize * middle.stride
                + k as isize * inner.stride;
            for offset in run {
                *offset = next;
                next += inner.stride;
            }
            (i, j) = if j + 1 == middle.len { (i + 1, 0) } else { (i, j + 1) };
            (k, offsets) = (0, rest);
        }
    }
}

impl From<Dim> for Axis {
    fn from(dim: Dim) -> Self {
        Self([Dim::UNIT, Dim::UNIT, dim])
    }
}

/// Whether `offsets` go up in steps of one.
#[inline(always)]
pub fn is_run(offsets: &[isize]) -> bool {
    offsets.windows(2).fold(true, |run, pair| run & (pair[0] + 1 == pair[1]))
}

/// An element lies at `start` plus the offsets of its matrix, its row and its column.
#[derive(Clone, Copy)]
pub struct Placement {
    pub start: usize,
    pub batch: Dim,
    pub rows: Axis,
    pub columns: Axis,
}

impl Placement {
    pub fn new(batch: Dim, rows: Axis, columns: Axis) -> Self {
        Self { start: 0, batch, rows, columns }
    }

    pub fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, ..self }
    }

    /// The offset of the first element of a matrix.
    pub fn origin(&self, matrix: usize) -> isize {
        self.start as isize + matrix as isize * self.batch.stride
    }

    fn dims(&self) -> [Dim; 7] {
        let (Axis([a, b, c]), Axis([d, e, f])) = (self.rows, self.columns);
        [self.batch, a, b, c, d, e, f]
    }

    /// Whether every element lies in a slice of length `len`.
    pub fn fits(&self, len: usize) -> bool {
        let (mut low, mut high) = (self.start as i128, self.start as i128);
        for dim in self.dims() {
            let Some(last) = dim.len.checked_sub(1) else { return true };
            let reach = last as i128 * dim.stride as i128;
            low = low.saturating_add(reach.min(0));
            high = high.saturating_add(reach.max(0));
        }
        low >= 0 && high < len as i128
    }

    /// Whether each stride clears all smaller ones, which proves that no two elements share a place.
    pub fn is_nested(&self) -> bool {
        let mut dims = self.dims();
        dims.sort_unstable_by_key(|dim| dim.stride.unsigned_abs());
        let mut reach = 0usize;
        dims.iter().filter(|dim| dim.len > 1).all(|dim| {
            let stride = dim.stride.unsigned_abs();
            let clears = stride > reach;
            reach = reach.saturating_add(stride.saturating_mul(dim.len - 1));
            clears
        })
    }
}
