//! Checks the arguments of a routine, and puts its work on the handle's stream.

use std::sync::mpsc::channel;

use super::handle::{self, Settings};
use super::{EXECUTION_FAILED, INVALID_VALUE, NOT_SUPPORTED};
use crate::core::streams::Wait;
use crate::core::{Error, Result};
use crate::libraries::boundary::{Pointer, Status, require};
use crate::libraries::dense::Dense;
use crate::libraries::matrix::{Matrix, Triangle, Type};
use crate::libraries::operands::{Batch, Memory, Scalar, routine};
use crate::report;

pub fn valid(condition: bool) -> Status {
    require(condition, INVALID_VALUE)
}

/// The status for work that the core does not accept.
pub fn refused(_: Error) -> u32 {
    EXECUTION_FAILED
}

pub fn count(number: i64) -> Status<usize> {
    number.try_into().or(Err(INVALID_VALUE))
}

/// Reads a `cudaDataType`.
pub fn element(number: u32) -> Status<Type> {
    Type::named(number).ok_or_else(|| {
        report::say(&format!("cuBLAS's element type {number} is not supported by the emulator"));
        NOT_SUPPORTED
    })
}

/// Reads a `cublasOperation_t`.
pub fn is_transposed(operation: u32) -> Status<bool> {
    valid(operation <= 2).map(|()| operation != 0)
}

/// Reads a side, a fill mode or a kind of diagonal: whether it is the right, the upper or the unit one.
pub fn flag(number: u32) -> Status<bool> {
    valid(number <= 1).map(|()| number == 1)
}

/// One call of a routine.
pub struct Call {
    settings: Settings,
    /// The type of its sizes and indices.
    pub index_type: Type,
    /// The addresses of its operands so far, unless some are in a table.
    pointers: Option<Vec<usize>>,
}

impl Call {
    pub fn new(handle: usize, index_bytes: usize) -> Status<Self> {
        let index_type = if index_bytes == 4 { Type::I32 } else { Type::I64 };
        Ok(Self { settings: handle::settings(handle)?, index_type, pointers: Some(Vec::new()) })
    }

    pub fn has_factors_on_device(&self) -> bool {
        self.settings.pointer_mode == 1
    }

    fn noted(&mut self, matrix: Matrix) -> Matrix {
        self.pointers.iter_mut().for_each(|all| all.push(matrix.address));
        matrix
    }

    pub fn scalar(&mut self, pointer: Pointer, kind: Type) -> Status<Scalar> {
        valid(pointer.address() != 0)?;
        match self.has_factors_on_device() {
            true => Ok(Scalar::OnDevice(self.noted(Matrix::scalar(pointer.address(), kind)))),
            false => pointer.number(kind, 0).map(Scalar::Known).ok_or(INVALID_VALUE),
        }
    }

    /// A vector of a level 1 routine, which may have any step, and is empty if its length is negative.
    pub fn sequence(&mut self, address: usize, kind: Type, length: i64, step: i64) -> Matrix {
        self.noted(Matrix::vector(address, kind, length.max(0) as usize, step))
    }

    pub fn vector(&mut self, address: usize, kind: Type, length: i64, step: i64) -> Status<Matrix> {
        valid(length >= 0 && step != 0).map(|()| self.sequence(address, kind, length, step))
    }

    /// A matrix that has `shape` after the `cublasOperation_t`.
    pub fn matrix(
        &mut self,
        address: usize,
        kind: Type,
        operation: u32,
        [m, n]: [i64; 2],
        leading: i64,
    ) -> Status<Matrix> {
        let is_transposed = is_transposed(operation)?;
        let [rows, columns] = if is_transposed { [n, m] } else { [m, n] };
        valid(leading >= rows.max(1))?;
        let stored = Matrix::new(address, kind, [count(rows)?, count(columns)?], leading);
        Ok(self.noted(stored.transposed_if(is_transposed)))
    }

    /// A symmetric matrix of which one triangle is stored. Without a leading dimension it is packed.
    pub fn symmetric(
        &mut self,
        address: usize,
        kind: Type,
        fill: u32,
        n: i64,
        leading: Option<i64>,
    ) -> Status<Matrix> {
        let (is_upper, is_packed) = (flag(fill)?, leading.is_none());
        let triangle =
            Triangle { is_upper, is_symmetric: true, has_unit_diagonal: false, is_packed };
        let whole = self.matrix(address, kind, 0, [n, n], leading.unwrap_or(n.max(1)))?;
        Ok(Matrix { triangle: Some(triangle), ..whole })
    }

    /// Says that the operands' addresses are those of tables.
    pub fn tables(&mut self) -> Batch {
        self.pointers = None;
        Batch::Table
    }

    pub fn enqueue(&self, body: impl Fn(&mut Memory) -> Result + Send + Sync + 'static) -> Status {
        routine(self.pointers.as_deref(), body)
            .submit(self.settings.stream, Wait::No)
            .map_err(refused)
    }

    /// Computes one number of type `kind`. If that goes to the host, the call waits for it.
    pub fn reduce<const N: usize>(
        &mut self,
        inputs: [Matrix; N],
        (result, kind): (Pointer, Type),
        compute: impl Fn([Vec<f64>; N]) -> f64 + Send + Sync + 'static,
    ) -> Status {
        valid(result.address() != 0)?;
        let compute =
            move |inputs: [Dense; N]| [Dense::scalar(compute(inputs.map(Dense::into_values)))];
        if self.has_factors_on_device() {
            let output = self.noted(Matrix::scalar(result.address(), kind));
            return self.enqueue(move |memory| memory.apply(inputs, [output], &compute));
        }
        if inputs[0].rows == 0 {
            return result.set_numbers(kind, &[0.0]).ok_or(INVALID_VALUE);
        }
        let (sender, receiver) = channel();
        let body = move |memory: &mut Memory| {
            memory.reduce(inputs, &compute).map(|value| _ = sender.send(value))
        };
        routine(Some(&[]), body).submit(self.settings.stream, Wait::Done).map_err(refused)?;
        let value = receiver.try_recv().or(Err(EXECUTION_FAILED))?;
        result.set_numbers(kind, &[value]).ok_or(INVALID_VALUE)
    }
}
