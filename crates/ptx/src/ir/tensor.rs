//! The products of tensor cores, and how a warp's registers hold their matrices.

use crate::types::Type;

/// D = A·B + C, where A is `m`×`k` and B is `k`×`n`.
#[derive(Clone, Copy, Debug)]
pub struct Mma {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// Of the elements of A, B, C and D.
    pub types: [Type; 4],
    /// For `m8n8k4` in `f16`, whether A and B are in rows. Each quarter of the warp then has its own product.
    pub quarters: Option<[bool; 2]>,
    /// Whether an integer result stays in the range of `s32`.
    pub saturates: bool,
    /// Whether single bits are combined by exclusive or, instead of being multiplied.
    pub is_xor: bool,
    /// If A has only half of its columns, which lanes of each four have the metadata that names them.
    pub sparse_selector: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Matrix {
    A,
    B,
    C,
    D,
}

/// One matrix of a product, as the lanes hold it.
#[derive(Clone, Copy, Debug)]
pub struct Fragments {
    pub matrix: Matrix,
    pub rows: usize,
    pub columns: usize,
    pub of: Type,
    /// For the form in quarters, whether this matrix is in rows.
    pub quarters: Option<bool>,
}

impl Mma {
    pub fn fragments(&self, matrix: Matrix) -> Fragments {
        let (rows, columns) = match matrix {
            Matrix::A => (self.m, self.k >> u8::from(self.sparse_selector.is_some())),
            Matrix::B => (self.k, self.n),
            _ => (self.m, self.n),
        };
        let quarters = self.quarters.map(|in_rows| in_rows[matrix as usize % 2]);
        Fragments { matrix, rows, columns, of: self.types[matrix as usize], quarters }
    }
}

impl Fragments {
    /// How many products the warp does at once.
    pub fn products(&self) -> usize {
        if self.quarters.is_some() { 4 } else { 1 }
    }

    /// How many elements one register holds.
    pub fn packed(&self) -> usize {
        (32 / self.of.bits() as usize).max(1)
    }

    /// How many registers each lane has for it.
    pub fn registers(&self) -> usize {
        self.products() * self.rows * self.columns / 32 / self.packed()
    }

    /// The product, row and column of a lane's element, counted through its registers from their low bits.
    pub fn place(&self, lane: usize, element: usize) -> [usize; 3] {
        let (group, member, packed) = (lane / 4, lane % 4, self.packed());
        if let Some(in_rows) = self.quarters {
            let half = lane / 16 * 4;
            let (row, column) = match (self.matrix, in_rows) {
                (Matrix::A, true) => (half + member, element),
                (Matrix::A, false) => (half + element, member),
                (Matrix::B, true) => (member, half + element),
                (Matrix::B, false) => (element, half + member),
                _ if packed == 2 => (half + member, element),
                _ => (half + (lane & 1) + (element & 2), (element & 5) + (lane & 2)),
            };
            return [group % 4, row, column];
        }
        // The matrix is cut into tiles that take one register each, or two elements for C and D. A tile has
        // a line for each group of four lanes, and each of those has a run of that line.
        let run = if matches!(self.matrix, Matrix::A | Matrix::B) { packed } else { 2 };
        let (tile, along) = (element / run, member * run + element % run);
        let tile_rows = self.rows / if self.matrix == Matrix::B { 4 * run } else { 8 };
        let (down, across) = (tile % tile_rows, tile / tile_rows);
        match self.matrix {
            Matrix::B => [0, 4 * run * down + along, 8 * across + group],
            _ => [0, 8 * down + group, 4 * run * across + along],
        }
    }
}
