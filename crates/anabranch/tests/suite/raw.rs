//! Direct calls to NVIDIA's libraries, which the device under test has loaded.

/// Calls a function with these arguments' types, and gives its status. It is the driver's, unless
/// a library's file name comes first.
macro_rules! status {
    (@infer $argument:expr) => { _ };
    ($name:ident($($argument:expr),*)) => { crate::raw::status!("libcuda.so.1", $name($($argument),*)) };
    ($library:expr, $name:ident($($argument:expr),*)) => {{
        let library = libloading::Library::new($library).unwrap();
        let function = library.get::<unsafe extern "C" fn($(crate::raw::status!(@infer $argument)),*) -> i32>(
            stringify!($name).as_bytes(),
        );
        function.unwrap()($($argument),*)
    }};
}
pub(crate) use status;

/// Like `status`, for a call that must succeed.
macro_rules! cu {
    ($($call:tt)*) => { assert_eq!(crate::raw::status!($($call)*), 0, stringify!($($call)*)) };
}
pub(crate) use cu;
