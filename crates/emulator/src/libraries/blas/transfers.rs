//! Copies of vectors and matrices between the host and the device.

use super::{INTERNAL_ERROR, INVALID_VALUE, MAPPING_ERROR, count, valid};
use crate::core::copy::{Side, Transfer};
use crate::core::region::Region;
use crate::libraries::boundary::{Status, enter};

/// Copies `columns` runs of `rows` elements. Each side is an address and the distance between its runs. Without a
/// stream, the copy is synchronous.
fn copy(
    [rows, columns, size]: [i64; 3],
    sides: [(usize, i64); 2],
    to_device: bool,
    stream: Option<usize>,
) -> Status {
    let bytes = |elements| count(elements)?.checked_mul(count(size)?).ok_or(INVALID_VALUE);
    valid(size > 0 && sides.iter().all(|side| side.1 >= rows.max(1)))?;
    let (width, columns) = (bytes(rows)?, count(columns)?);
    if width == 0 || columns == 0 {
        return Ok(());
    }
    let side = |(address, leading), is_on_device| {
        let region = Region::new(address, width).repeated(columns, bytes(leading)?);
        Side::new(region, is_on_device).or(Err(MAPPING_ERROR))
    };
    let (from, to) = (side(sides[0], !to_device)?, side(sides[1], to_device)?);
    // SAFETY: the program vouches for its host memory, as it does to `cudaMemcpy2D`.
    let transfer = unsafe { Transfer::new(to, from, if to_device { 1 } else { 2 }) };
    transfer
        .and_then(|one| one.submit(stream.unwrap_or(0), stream.is_some()))
        .or(Err(MAPPING_ERROR))
}

/// Exports a copy with sizes of 32 and of 64 bits. That of a vector has no parameter for the rows.
macro_rules! copies {
    ($($name:literal $to_device:literal [$($rows:ident)?] [$($stream:ident)?];)*) => {$(
        copies!(@ $name "" i32 $to_device [$($rows)?] [$($stream)?]);
        copies!(@ $name "_64" i64 $to_device [$($rows)?] [$($stream)?]);
    )*};
    (@ $name:literal $suffix:literal $int:ident $to_device:literal [$($rows:ident)?] [$($stream:ident)?]) => {
        const _: () = {
            #[unsafe(export_name = concat!($name, $suffix))]
            extern "C" fn export(
                $($rows: $int,)? columns: $int, size: $int, from: usize, from_step: $int, to: usize, to_step: $int,
                $($stream: usize)?
            ) -> u32 {
                let sizes = [[$($rows,)? 1][0], columns, size].map(i64::from);
                let [from_step, to_step] = [from_step, to_step].map(i64::from);
                let (sides, stream) = ([(from, from_step), (to, to_step)], [$(Some($stream),)? None][0]);
                enter(concat!($name, $suffix), INTERNAL_ERROR, || copy(sizes, sides, $to_device, stream))
            }
        };
    };
}

copies! {
    "cublasSetVector" true [] [];
    "cublasGetVector" false [] [];
    "cublasSetMatrix" true [rows] [];
    "cublasGetMatrix" false [rows] [];
    "cublasSetVectorAsync" true [] [stream];
    "cublasGetVectorAsync" false [] [stream];
    "cublasSetMatrixAsync" true [rows] [stream];
    "cublasGetMatrixAsync" false [rows] [stream];
}
