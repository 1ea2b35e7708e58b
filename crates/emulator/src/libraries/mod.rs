//! The fronts of NVIDIA's libraries: cuBLAS, cuBLASLt, cuRAND, and the handles of cuSPARSE and cuSOLVER.
//!
//! A call checks its arguments, describes each operand as a [`matrix`], and puts a routine on its stream. The
//! routine has [`operands`] copy the inputs out of the device's memory, computes on those [`dense`] copies, and has
//! the results copied back. So operands may overlap as the program likes.
//!
//! The functions that are missing here still link: `anabranch emulate` makes one for each that the headers declare.

/// Exports C functions whose bodies give a [`Status`](boundary::Status). `$failed` is the status after a panic.
macro_rules! exports {
    ($failed:expr; $($name:literal ($($parameter:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        const _: () = {
            #[unsafe(export_name = $name)]
            extern "C" fn export($($parameter: $type),*) -> u32 {
                $crate::libraries::boundary::enter($name, $failed, || $body)
            }
        };
    )*};
}

mod blas;
mod boundary;
mod dense;
mod lt;
mod matrix;
mod operands;
mod rand;
mod sparse;
mod unsupported;
mod versions;
