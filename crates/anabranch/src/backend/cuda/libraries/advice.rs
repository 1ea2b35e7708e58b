//! What to tell a user whose driver or libraries are missing or unusable.

use super::Target;
use crate::backend::cuda::sys::driver::*;
use crate::base::error::ErrorKind;
use crate::base::system;

pub(super) fn driver(_: Target) -> Option<String> {
    Some(
        "To use an NVIDIA GPU, install NVIDIA's driver 525 or later. A container also needs to be given \
         the GPU, as by `docker run --gpus all`."
            .into(),
    )
}

pub(super) fn nvrtc(target: Target) -> Option<String> {
    // The packages after the first hold NVIDIA's headers.
    let packages = match target.cuda() {
        12 => {
            "nvidia-cuda-nvrtc-cu12 nvidia-cuda-runtime-cu12 nvidia-cuda-nvcc-cu12 nvidia-cuda-cccl-cu12"
        }
        _ => {
            r#""nvidia-cuda-nvrtc==13.*" "nvidia-cuda-runtime==13.*" "nvidia-cuda-crt==13.*" "nvidia-cuda-cccl==13.*""#
        }
    };
    Some(format!("To compile kernels, install NVRTC {}: `pip install {packages}`.", target.cuda()))
}

pub(super) fn cublas(target: Target) -> Option<String> {
    let package = match target.cuda() {
        12 if target.is_blackwell_or_later() => r#""nvidia-cublas-cu12>=12.8""#,
        12 => "nvidia-cublas-cu12",
        _ => r#""nvidia-cublas==13.*""#,
    };
    Some(format!("For matrix products, install cuBLAS {}: `pip install {package}`.", target.cuda()))
}

pub(super) fn cudnn(target: Target) -> Option<String> {
    let (which, versions) = if target.is_before_turing() {
        ("9.10 or an earlier 9", ">=9,<9.11")
    } else if target.is_blackwell_or_later() {
        ("9.7 or a later 9", ">=9.7,<10")
    } else {
        ("9", ">=9,<10")
    };
    let how = replace("cudnn", versions, target);
    Some(format!("For convolutions, install cuDNN {which} for CUDA {}: {how}.", target.cuda()))
}

pub(super) fn nccl(target: Target) -> Option<String> {
    let (cuda, how) = (target.cuda(), replace("nccl", ">=2.27", target));
    system::HAS_NCCL
        .then(|| format!("For collectives, install NCCL 2.27 or later for CUDA {cuda}: {how}."))
}

/// The wheels for CUDA 12 and 13 share their files, so removing one damages the other.
fn replace(wheel: &str, versions: &str, target: Target) -> String {
    format!(
        "`pip uninstall nvidia-{wheel}-cu12 nvidia-{wheel}-cu13`, then \
         `pip install \"nvidia-{wheel}-cu{}{versions}\"`",
        target.cuda()
    )
}

/// For a driver that loads, but fails with `cause` when it is asked for its GPUs.
pub(crate) fn for_gpus(cause: &ErrorKind) -> Option<&'static str> {
    let ErrorKind::Driver { code, .. } = *cause else { return None };
    Some(match code {
        CUDA_ERROR_NO_DEVICE => {
            "The driver sees no GPU. Check `nvidia-smi`, and unset CUDA_VISIBLE_DEVICES if it is set."
        }
        CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => {
            "The driver's library and its kernel module are of different versions. Restart the machine if \
             the driver has been updated, or else remove the other copy, such as a cuda-compat package."
        }
        CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => {
            "This GPU cannot use a newer driver library than the installed one. Remove the cuda-compat \
             package, or take its folder off the library path."
        }
        CUDA_ERROR_SYSTEM_NOT_READY => {
            "The system is not ready. On a machine with NVSwitch, install and start nvidia-fabricmanager."
        }
        _ => {
            "The driver does not start. Check `nvidia-smi`, and reinstall the driver if that fails too."
        }
    })
}
