//! Moves a routine's operands out of the device's memory and back, and follows their unset values.
//!
//! If any input element is unset, the arithmetic is done a second time with NaN in place of each such element. The
//! results that become NaN are those that depend on one, and only they are marked.

use std::ops::Range;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use anabranch_ptx::Mark;

use super::dense::Dense;
use super::matrix::{Matrix, Type};
use crate::core::Result;
use crate::core::library::{Call, Routine};

/// A factor such as `alpha`.
#[derive(Clone, Copy)]
pub enum Scalar {
    /// It was in the host's memory, and was read when the call was made.
    Known(f64),
    OnDevice(Matrix),
}

/// Where the members of a batch are.
#[derive(Clone, Copy)]
pub enum Batch {
    /// Each is this many elements after the one before.
    Stride(i64),
    /// The matrix's address is that of a table of their addresses, in the device's memory.
    Table,
}

/// The device's memory, as a running routine sees it.
pub struct Memory<'a, 'b> {
    call: &'a mut Call<'b>,
    /// The first unset byte that was read, and the mark for results that depend on it.
    unset: Option<(usize, Mark)>,
    /// A factor was unset, and so are all results.
    has_unset_factor: bool,
}

/// `pointers` are as for [`Routine::new`].
pub fn routine(
    pointers: Option<&[usize]>,
    body: impl Fn(&mut Memory) -> Result + Send + Sync + 'static,
) -> Routine {
    Routine::new(pointers, move |call| {
        body(&mut Memory { call, unset: None, has_unset_factor: false })
    })
}

/// Results, and whether each of their values depends on an unset one, if any may.
type Results<const M: usize> = ([Dense; M], Option<[Dense; M]>);

impl Memory<'_, '_> {
    pub fn scalar(&mut self, scalar: Scalar) -> Result<f64> {
        match scalar {
            Scalar::Known(value) => Ok(value),
            Scalar::OnDevice(matrix) => {
                let (values, unset) = self.load(matrix)?;
                self.has_unset_factor |= !unset.is_empty();
                Ok(values[0])
            }
        }
    }

    /// Member `index` of a batch.
    pub fn member(&mut self, (first, batch): (Matrix, Batch), index: usize) -> Result<Matrix> {
        Ok(match batch {
            Batch::Stride(stride) => first.moved(stride.wrapping_mul(index as i64)),
            Batch::Table if !first.is_used => first,
            Batch::Table => {
                let entry = Matrix::scalar(first.address, Type::I64).moved(index as i64);
                Matrix { address: self.scalar(Scalar::OnDevice(entry))? as usize, ..first }
            }
        })
    }

    /// Checks a 16-bit factor that came from a table, in a product with sums of so many `terms`. cuBLAS cannot see such
    /// a pointer when it chooses a kernel, so it takes it to be as aligned as the sizes are.
    pub fn check_tabled_factor(&self, factor: Matrix, terms: usize) -> Result {
        let is_half = matches!(factor.kind, Type::F16 | Type::BF16);
        let sizes = terms | factor.steps[1] as usize;
        match [8, 2].into_iter().find(|&elements| is_half && sizes.is_multiple_of(elements)) {
            Some(elements) => self.call.check_alignment(factor.address, 2 * elements),
            None => Ok(()),
        }
    }

    /// Reads the inputs, and writes what `compute` makes of them to the outputs.
    pub fn apply<const N: usize, const M: usize>(
        &mut self,
        inputs: [Matrix; N],
        outputs: [Matrix; M],
        compute: impl Fn([Dense; N]) -> [Dense; M],
    ) -> Result {
        let shifts = outputs.iter().map(|&output| self.touch(output, true));
        let shifts = shifts.collect::<Result<Vec<_>>>()?;
        let (results, shadows) = self.compute(inputs, compute)?;
        let mut shadows = shadows.into_iter().flatten();
        for ((output, shift), result) in outputs.into_iter().zip(shifts).zip(results) {
            let stored = |dense: Dense| dense.transposed_if(output.is_transposed).into_values();
            let (values, shadow) = (stored(result), shadows.next().map(stored));
            for (bytes, indices) in output.runs() {
                let start = bytes.start.wrapping_add(shift);
                // SAFETY: `touch` has found these bytes within a writable allocation that the job keeps alive.
                unsafe { output.kind.write(start, &values[indices.clone()]) };
                self.mark(start..start + bytes.len(), shadow.as_ref().map(|all| &all[indices]));
            }
        }
        Ok(())
    }

    /// Reads the inputs, and gives the host the number that `compute` makes of them.
    pub fn reduce<const N: usize>(
        &mut self,
        inputs: [Matrix; N],
        compute: impl Fn([Dense; N]) -> [Dense; 1],
    ) -> Result<f64> {
        let ([result], shadow) = self.compute(inputs, compute)?;
        let is_unset = shadow.is_some_and(|[shadow]| shadow.at(0, 0).is_nan());
        if let Some((address, mark)) = self.unset.filter(|_| is_unset) {
            self.call.report_unset_result(address, mark);
        }
        Ok(result.at(0, 0))
    }

    /// Copies the elements of one vector to another, or exchanges them. Their bits and marks stay as they are.
    pub fn exchange(&mut self, from: Matrix, to: Matrix, both_ways: bool) -> Result {
        let shifts = [self.touch(from, both_ways)?, self.touch(to, true)?];
        let is_solid = [from, to].iter().all(|vector| vector.steps[0] == 1);
        let (count, length) = if is_solid { (from.rows.min(1), from.rows) } else { (from.rows, 1) };
        let (bytes, marks) = (length * from.kind.bytes(), self.call.marks());
        let take = |start: usize| {
            let mut unset = Vec::new();
            marks.inspect(|all| {
                all.for_each_unset(start..start + bytes, |run, mark| unset.push((run, mark)))
            });
            // SAFETY: `touch` has found these bytes within an allocation that the job keeps alive.
            let values =
                unsafe { std::slice::from_raw_parts(with_exposed_provenance::<u8>(start), bytes) };
            (start, values.to_vec(), unset)
        };
        let put = |start: usize, (source, values, unset): (usize, Vec<u8>, Vec<(Range<_>, _)>)| {
            // SAFETY: as above, and the allocation is writable.
            unsafe { with_exposed_provenance_mut::<u8>(start).copy_from(values.as_ptr(), bytes) };
            let Some(marks) = marks else { return };
            marks.mark(start..start + bytes, Mark::SET);
            for (run, mark) in unset {
                marks.mark(run.start - source + start..run.end - source + start, mark);
            }
        };
        for i in 0..count as i64 {
            let place = |vector: Matrix, shift| {
                vector.moved(vector.steps[0] * i).address.wrapping_add(shift)
            };
            let (from, to) = (place(from, shifts[0]), place(to, shifts[1]));
            let back = both_ways.then(|| take(to));
            put(to, take(from));
            back.into_iter().for_each(|back| put(from, back));
        }
        Ok(())
    }

    fn touch(&mut self, matrix: Matrix, is_written: bool) -> Result<usize> {
        self.call.touch(matrix.runs().map(|(bytes, _)| bytes), is_written)
    }

    /// The values as they are stored, and the indices of the unset ones.
    fn load(&mut self, matrix: Matrix) -> Result<(Vec<f64>, Vec<Range<usize>>)> {
        let shift = self.touch(matrix, false)?;
        let (mut values, mut unset) = (vec![0.0; matrix.rows * matrix.columns], Vec::new());
        for (bytes, indices) in matrix.runs() {
            let (start, size) = (bytes.start.wrapping_add(shift), matrix.kind.bytes());
            // SAFETY: `touch` has found these bytes within an allocation that the job keeps alive.
            unsafe { matrix.kind.read(start, &mut values[indices.clone()]) };
            let Some(marks) = self.call.marks() else { continue };
            marks.for_each_unset(start..start + bytes.len(), |run, mark| {
                let first = || (run.start.wrapping_sub(shift), self.call.computed_from(mark));
                self.unset.get_or_insert_with(first);
                let [from, to] = [(run.start - start) / size, (run.end - start).div_ceil(size)];
                unset.push(indices.start + from..indices.start + to);
            });
        }
        Ok((values, unset))
    }

    fn compute<const N: usize, const M: usize>(
        &mut self,
        inputs: [Matrix; N],
        compute: impl Fn([Dense; N]) -> [Dense; M],
    ) -> Result<Results<M>> {
        let mut loaded =
            inputs.iter().map(|&input| self.load(input)).collect::<Result<Vec<_>>>()?;
        let shadow = |i: usize| {
            let (mut values, unset) = loaded[i].clone();
            // The program's own infinities and NaNs must not be taken for unset values.
            values.iter_mut().filter(|value| !value.is_finite()).for_each(|value| *value = 1.0);
            unset.into_iter().for_each(|indices| values[indices].fill(f64::NAN));
            whole(inputs[i], values)
        };
        let has_unset = loaded.iter().any(|(_, unset)| !unset.is_empty());
        let shadows = has_unset.then(|| compute(std::array::from_fn(shadow)));
        let inputs = std::array::from_fn(|i| whole(inputs[i], std::mem::take(&mut loaded[i].0)));
        Ok((compute(inputs), shadows))
    }

    /// Marks elements that have been written. `shadow` has a NaN for each that depends on an unset value.
    fn mark(&self, bytes: Range<usize>, shadow: Option<&[f64]>) {
        let Some(marks) = self.call.marks() else { return };
        let unset = self.unset.map_or(Mark::SET, |(_, mark)| mark);
        let Some(shadow) = shadow.filter(|_| !self.has_unset_factor) else {
            return marks.mark(bytes, if self.has_unset_factor { unset } else { Mark::SET });
        };
        let (mut start, size) = (bytes.start, bytes.len() / shadow.len());
        for run in shadow.chunk_by(|one, next| one.is_nan() == next.is_nan()) {
            let end = start + run.len() * size;
            marks.mark(start..end, if run[0].is_nan() { unset } else { Mark::SET });
            start = end;
        }
    }
}

/// The matrix that the stored values stand for.
fn whole(matrix: Matrix, mut values: Vec<f64>) -> Dense {
    let n = matrix.rows;
    if let Some(triangle) = matrix.triangle.filter(|_| matrix.is_used) {
        for j in 0..n {
            if triangle.has_unit_diagonal {
                values[j * n + j] = 1.0;
            }
            for i in (0..j).filter(|_| triangle.is_symmetric) {
                let [above, below] = [j * n + i, i * n + j];
                let (from, to) = if triangle.is_upper { (above, below) } else { (below, above) };
                values[to] = values[from];
            }
        }
    }
    Dense::new([n, matrix.columns], values).transposed_if(matrix.is_transposed)
}
