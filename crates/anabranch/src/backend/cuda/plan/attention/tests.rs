//! Asks NVIDIA's cuDNN to compile our graphs for a GPU that is only described to it.

use std::ffi::c_int;

use super::graph::operations;
use crate::backend::cuda::libraries::{self, Target};
use crate::backend::cuda::plan::descriptor::Descriptor;
use crate::backend::cuda::plan::descriptor::Value::{Descriptors, Enumerated, Text};
use crate::backend::cuda::sys::cudnn::*;
use crate::backend::{Problem, Work};
use crate::base::config::Config;
use crate::base::error::Outcome;
use crate::base::shape::{AttentionShape, ElementKind};

const DEVICE_DESCRIPTOR: c_int = 38;
const DEVICE_AS_JSON: c_int = 2702;
const HEURISTICS_DEVICE: c_int = 204;
const PLAN_DEVICE: c_int = 407;

const H100: &str = r#"{"deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "driverVer": 13000,
    "multiProcessorCount": 132, "warpSize": 32, "maxSharedMemoryPerBlock": 49152,
    "maxSharedMemoryPerBlockOptin": 232448, "reservedSharedMemoryPerBlock": 1024, "maxRegistersPerSM": 65536,
    "regsPerBlock": 65536, "maxCtasPerSM": 32, "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048,
    "maxBlockSize": [1024, 1024, 64], "maxGridSize": [2147483647, 65535, 65535], "totalGlobalMem": 85000000000,
    "smClockRateKHz": 1980000, "memClockRateKHz": 2619000, "l2CacheSize": 52428800, "supportCoopLaunch": 1,
    "pciDeviceId": 0, "cudaDeviceId": 0, "isTccDriver": 0}"#;

/// Builds the first engine that cuDNN suggests and that is deterministic, as a search would.
fn compiles(shape: &AttentionShape, kind: ElementKind) -> Outcome<bool> {
    let cudnn = libraries::cudnn(&Config::from_env().unwrap().library_path, Target::ANY)?;
    let device = Descriptor::new(cudnn, DEVICE_DESCRIPTOR, &[(DEVICE_AS_JSON, Text(H100))])?;
    let steps = operations(cudnn, shape, &Problem::new(Work::Attention(*shape), kind))?;
    let steps = [(CUDNN_ATTR_OPERATIONGRAPH_OPS, Descriptors(&Vec::from_iter(&steps)))];
    let graph = Descriptor::new(cudnn, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, &steps)?;
    let question = [
        (CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, Descriptors(&[&graph])),
        (CUDNN_ATTR_ENGINEHEUR_MODE, Enumerated(CUDNN_TYPE_HEUR_MODE, CUDNN_HEUR_MODE_A)),
        (HEURISTICS_DEVICE, Descriptors(&[&device])),
    ];
    let heuristics = Descriptor::new(cudnn, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, &question)?;
    for one in heuristics.children(
        CUDNN_ATTR_ENGINEHEUR_RESULTS,
        CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
        16,
    )? {
        let engine =
            one.children(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)?;
        let parts = [
            (CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, Descriptors(&[&one])),
            (PLAN_DEVICE, Descriptors(&[&device])),
        ];
        if !engine[0].notes()?[0].contains(&CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC)
            && Descriptor::new(cudnn, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &parts).is_ok()
        {
            return Ok(true);
        }
    }
    Ok(false)
}

#[test]
#[ignore = "needs cuDNN, cuBLAS and NVRTC in ANABRANCH_LIBRARY_PATH"]
fn without_a_gpu_cudnn_compiles_each_form() {
    let mut refused = Vec::new();
    // Each has the queries, and whether it is causal.
    let forms = [(500, false), (500, true), (200, true)];
    for ((queries, causal), kind) in
        forms.into_iter().zip([ElementKind::Bf16, ElementKind::F16].into_iter().cycle())
    {
        let (batch, keys, heads, key_heads, dim) = (2, 500, 8, 2, 64);
        let shape = AttentionShape {
            batch,
            queries,
            keys,
            heads,
            key_heads,
            dim,
            causal,
            has_query_lens: false,
            has_key_lens: false,
            window: 0,
            is_packed: false,
            page_len: 0,
            pages: 0,
        };
        match compiles(&shape, kind) {
            Ok(true) => {}
            other => refused.push((shape, other)),
        }
    }
    assert!(refused.is_empty(), "{refused:#?}");
}
