//! Checks the declarations against NVIDIA's headers, by having a C++ compiler assert them.

use std::fmt::Write;
use std::process::Command;

use super::{Handle, blas, cublas, cudnn, driver, nccl, nvrtc};

/// How a value is passed: its class (`i`nteger, `s`truct or `p`ointer) and its size, or for a
/// pointer the size of its target, where 0 means opaque.
pub(crate) type Shape = (char, usize);

pub(crate) trait Abi {
    const SHAPE: Shape;
}

macro_rules! shapes {
    ($($type:ty = $shape:expr;)*) => {$(
        impl Abi for $type {
            const SHAPE: Shape = $shape;
        }
    )*};
}

shapes! {
    i32 = ('i', 4); u32 = ('i', 4); i64 = ('i', 8); u64 = ('i', 8); usize = ('i', 8);
    Handle = ('p', 0); nccl::UniqueId = ('s', size_of::<nccl::UniqueId>());
}

// `c_void` has size 1, and so has `void` in the C++ below.
impl<T> Abi for *const T {
    const SHAPE: Shape = ('p', size_of::<T>());
}

impl<T> Abi for *mut T {
    const SHAPE: Shape = ('p', size_of::<T>());
}

const PRELUDE: &str = r#"
#include <cstddef>
#include <type_traits>
#include <cuda.h>
#include <nvrtc.h>
#include <cublasLt.h>
#include <cudnn.h>
#include <nccl.h>
// Later headers rename this function, but the driver keeps the first version under the plain name.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float*, CUevent, CUevent);

template <char Class, size_t Size> struct Is {
    template <class T> static constexpr bool like() {
        if constexpr (Class == 'i') return (std::is_integral_v<T> || std::is_enum_v<T>) && sizeof(T) == Size;
        else if constexpr (Class == 's') return std::is_class_v<T> && sizeof(T) == Size;
        else if constexpr (std::is_function_v<std::remove_pointer_t<T>>) return Size == 1;
        else if constexpr (Size == 0) return std::is_pointer_v<T>;
        else if constexpr (std::is_void_v<std::remove_pointer_t<T>>) return Size == 1;
        else return std::is_pointer_v<T> && sizeof(std::remove_pointer_t<T>) == Size;
    }
};
template <class Result, class... Ours, class R, class... Theirs>
constexpr bool declared(R (*)(Theirs...)) {
    return Result::template like<R>() && (Ours::template like<Theirs>() && ...);
}
"#;

#[test]
#[ignore = "needs a C++ compiler, and NVIDIA's headers in CPLUS_INCLUDE_PATH"]
fn declarations_match_nvidias_headers() {
    let mut source = PRELUDE.to_owned();
    let functions = [
        driver::FUNCTIONS,
        nvrtc::FUNCTIONS,
        cublas::FUNCTIONS,
        blas::FUNCTIONS,
        cudnn::FUNCTIONS,
        nccl::FUNCTIONS,
    ];
    for (name, shapes) in functions.concat() {
        let shapes: Vec<_> = shapes.iter().map(|(c, size)| format!("Is<'{c}', {size}>")).collect();
        writeln!(source, "static_assert(declared<{}>({name}));", shapes.join(", ")).unwrap();
    }
    let constants = [
        driver::CONSTANTS,
        nvrtc::CONSTANTS,
        cublas::CONSTANTS,
        blas::CONSTANTS,
        cudnn::CONSTANTS,
        nccl::CONSTANTS,
    ];
    for (name, value) in constants.concat() {
        writeln!(source, "static_assert({name} == {value});").unwrap();
    }
    let words = std::mem::offset_of!(driver::NodeParameters, words);
    let word = |place: usize| words + 8 * driver::NodeParameters::PLACES[place];
    for (field, offset) in [
        (
            "CUmemAllocationProp, location",
            std::mem::offset_of!(driver::AllocationProperties, location),
        ),
        (
            "CUDA_KERNEL_NODE_PARAMS_v2, sharedMemBytes",
            std::mem::offset_of!(driver::KernelNodeParameters, shared_bytes),
        ),
        (
            "CUDA_KERNEL_NODE_PARAMS_v2, kernelParams",
            std::mem::offset_of!(driver::KernelNodeParameters, parameters),
        ),
        (
            "CUDA_KERNEL_NODE_PARAMS_v2, ctx",
            std::mem::offset_of!(driver::KernelNodeParameters, context),
        ),
        ("CUgraphNodeParams, memset.ctx", word(0)),
        ("CUgraphNodeParams, memcpy.copyCtx", word(1)),
        ("CUgraphNodeParams, memcpy.copyParams", word(2)),
        ("CUgraphEdgeData, type", std::mem::offset_of!(driver::Edge, kind)),
        ("CUlaunchConfig, hStream", std::mem::offset_of!(driver::LaunchSettings, stream)),
        ("CUlaunchConfig, numAttrs", std::mem::offset_of!(driver::LaunchSettings, attribute_count)),
        ("CUlaunchAttribute, value", std::mem::offset_of!(driver::LaunchAttribute, value)),
        ("ncclConfig_t, blocking", std::mem::offset_of!(nccl::Settings, blocking)),
        ("ncclConfig_t, netName", std::mem::offset_of!(nccl::Settings, network)),
        ("CUmemAccessDesc, flags", std::mem::offset_of!(driver::AccessDescription, flags)),
        (
            "cublasLtMatmulHeuristicResult_t, workspaceSize",
            std::mem::offset_of!(cublas::Suggestion, workspace_bytes),
        ),
        (
            "cublasLtMatmulHeuristicResult_t, state",
            std::mem::offset_of!(cublas::Suggestion, status),
        ),
    ] {
        writeln!(source, "static_assert(offsetof({field}) == {offset});").unwrap();
    }
    let bytes = size_of::<driver::LaunchAttribute>();
    writeln!(source, "static_assert(sizeof(CUlaunchAttribute) == {bytes});").unwrap();
    let file = tempfile::Builder::new().suffix(".cc").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let mut compiler = Command::new("c++");
    let output =
        compiler.args(["-std=c++17", "-fsyntax-only", "-w"]).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
