//! Calls cuBLAS directly inside a captured graph, between two of Anabranch's own operations.

use std::ffi::{c_int, c_void};

use anabranch::{Array, Error, Stream};
use anabranch_examples::{gpu, with_stall};
use anyhow::{Result, ensure};
use libloading::os::unix::{Library, RTLD_NOW};

const N: usize = 96;

#[rustfmt::skip]
type Sgemm = unsafe extern "C" fn(
    handle: *mut c_void, transpose_a: c_int, transpose_b: c_int, m: c_int, n: c_int, k: c_int,
    alpha: *const f32, a: *const f32, a_leading: c_int, b: *const f32, b_leading: c_int,
    beta: *const f32, c: *mut f32, c_leading: c_int,
) -> c_int;

/// `c = a·b`, for row-major matrices of `N` by `N`.
fn multiply(
    stream: &Stream,
    a: &Array<f32>,
    b: &Array<f32>,
    c: &mut Array<f32>,
) -> anabranch::Result<()> {
    assert_eq!([a.len(), b.len(), c.len()], [N * N; 3]);
    // SAFETY: the product reads `a` and `b` and writes `c`, on the stream that the handle is set to.
    unsafe {
        stream.foreign("cublasSgemm", (a, b, c), |foreign, (a, b, c)| {
            let (handle, n) = (foreign.cublas()?, N as c_int);
            // cuBLAS goes by columns, so it is asked for the transposed product.
            match sgemm()?(handle, 0, 0, n, n, n, &1.0, b, n, a, n, &0.0, c, n) {
                0 => Ok(()),
                status => Err(Error::other(format!("cublasSgemm failed with {status}"))),
            }
        })
    }
}

/// The function from the cuBLAS that made the handle. A program that links cuBLAS just calls it.
fn sgemm() -> anabranch::Result<Sgemm> {
    // SAFETY: the library is loaded already and stays so, and the type is that of its header.
    unsafe {
        let open = |name| Library::open(Some(name), RTLD_NOW | libc::RTLD_NOLOAD);
        let library = open("libcublas.so.13").or_else(|_| open("libcublas.so.12"));
        library.and_then(|library| Ok(*library.get(b"cublasSgemm_v2")?)).map_err(Error::other)
    }
}

fn main() -> Result<()> {
    let device = gpu()?;
    let streams = device.streams();
    let (upload, compute, download) = (streams.upload(), streams.compute(), streams.download());
    let weights = matrix(0);
    let (mut input, b) = (upload.zeros::<f32>(N * N)?, upload.array_from(&weights)?);

    let graph = device.capture(|s| {
        let (mut a, mut c) = (s.duplicate(&input)?, s.alloc(N * N)?);
        s.add_scalar(&mut a, 1.0)?;
        multiply(s, &a, &b, &mut c)?;
        s.add_scalar(&mut c, 0.5)?;
        Ok(c)
    })?;
    let nodes: Vec<_> = graph.nodes().collect();
    ensure!(nodes == ["duplicate", "add_scalar", "cublasSgemm", "add_scalar"], "{nodes:?}");

    // The first round also loads kernels, which may wait for all streams.
    let rounds = [("nothing", None), ("the upload", Some(&upload)), ("the graph", Some(&compute))];
    for (seed, (side, stalled)) in (1..).zip(rounds) {
        let values = matrix(seed);
        let result = with_stall(stalled, &download, || {
            upload.upload(&values, &mut input)?;
            compute.replay(&graph)?;
            upload.fill(&mut input, f32::NAN)?;
            Ok(download.to_vec(graph.output())?)
        })?;
        let element = |at: usize| {
            let term = |k| (values[at / N * N + k] + 1.0) * weights[k * N + at % N];
            (0..N).map(term).sum::<f32>() + 0.5
        };
        let wanted: Vec<_> = (0..N * N).map(element).collect();
        ensure!(result.wait()? == wanted, "the product is wrong with {side} stalled");
        println!("ok with {side} stalled");
    }
    Ok(())
}

/// Small whole numbers, whose sums of products are exact.
fn matrix(seed: usize) -> Vec<f32> {
    (0..N * N).map(|at| ((at * at / 5 + at * (seed + 1)) % 11) as f32 - 5.0).collect()
}
