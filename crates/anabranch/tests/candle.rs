//! Kernels that others wrote: those of the `candle-kernels` crate, whose `src` folder `CANDLE_KERNELS`
//! names. `scripts/check-kernels` fetches it.

use std::path::PathBuf;
use std::sync::Arc;

use anabranch::{
    Config, Device, DeviceSelector, Dynamic, DynamicArguments, Grid, Result, bf16, f16,
};

/// The files that the crate compiles to PTX. Its others have host code, which NVRTC does not take.
const FILES: [&str; 11] = [
    "affine",
    "binary",
    "cast",
    "conv",
    "fill",
    "indexing",
    "quantized",
    "reduce",
    "sort",
    "ternary",
    "unary",
];

fn cache() -> PathBuf {
    std::env::temp_dir().join("anabranch-candle")
}

fn open(device: Option<DeviceSelector>) -> Device {
    let mut config = Config::from_env().unwrap();
    (config.device, config.cache_dir) = (device.unwrap_or(config.device), Some(cache()));
    Device::open(config).unwrap()
}

fn load(device: &Device, file: &str, name: &str) -> Result<anabranch::Kernel<Dynamic>> {
    let folder =
        PathBuf::from(std::env::var_os("CANDLE_KERNELS").expect("CANDLE_KERNELS is not set"));
    let source = std::fs::read_to_string(folder.join(format!("{file}.cu"))).unwrap();
    // The crate's fp8 kernels exist from compute capability 8.9 on.
    let kernel =
        device.kernel(name).cuda(&source).option("-arch=compute_89").option("-default-device");
    kernel.option(format!("-I{}", folder.display())).load()
}

#[test]
#[ignore = "needs NVRTC and CANDLE_KERNELS"]
fn candle_entry_points_all_load_on_the_cpu() {
    let _ = std::fs::remove_dir_all(cache());
    let device = open(Some(DeviceSelector::Cpu));
    for file in FILES {
        let error = load(&device, file, "none").unwrap_err();
        assert!(error.to_string().contains("function named none"), "{error}");
    }
    // Macros make the names of the kernels, so they are taken from the PTX that has just been cached. The folder
    // `CANDLE_PTX` has what nvcc has made of the files with host code.
    let (mut loaded, mut refused) = (0, Vec::new());
    let folders = [
        cache().join("kernels"),
        std::env::var_os("CANDLE_PTX").expect("CANDLE_PTX is not set").into(),
    ];
    for entry in folders.iter().flat_map(|folder| std::fs::read_dir(folder).unwrap()) {
        let entry =
            String::from_utf8_lossy(&std::fs::read(entry.unwrap().path()).unwrap()).into_owned();
        let ptx = &entry[entry.find(".version").unwrap()..];
        let module = Arc::new(anabranch_ptx::Module::parse(ptx.into()).unwrap());
        for (name, _) in anabranch_ptx::signatures(ptx).unwrap() {
            module
                .kernel(&name)
                .map_or_else(|error| refused.push(format!("{name}: {error}")), |_| loaded += 1);
        }
    }
    println!("{loaded} entry points load, and {} do not", refused.len());
    assert!(loaded > 900 && refused.is_empty(), "{refused:#?}");
}

/// Numbers with the name of their type, which holds each of them exactly.
#[derive(Clone)]
struct Numbers(&'static str, Vec<f64>);

macro_rules! typed {
    ($name:expr, $T:ident, $from:ident => $body:expr) => {
        typed!(@ $name, $T, $from, $body; "u8" u8 |x| x as _, "u32" u32 |x| x as _, "i32" i32 |x| x as _, "i64" i64 |x| x as _,
            "f16" f16 f16::from_f64, "bf16" bf16 bf16::from_f64, "f32" f32 |x| x as _, "f64" f64 |x| x)
    };
    (@ $name:expr, $T:ident, $from:ident, $body:expr; $($text:literal $type:ident $convert:expr),*) => {
        match $name {
            $($text => {
                type $T = $type;
                let $from: fn(f64) -> $T = $convert;
                $body
            })*
            other => panic!("{other} is no type"),
        }
    };
}

impl Numbers {
    fn new(of: &'static str, values: impl IntoIterator<Item = f64>) -> Self {
        Self::from_bytes(of, &Self(of, values.into_iter().collect()).bytes())
    }

    fn bytes(&self) -> Vec<u8> {
        typed!(self.0, T, from => bytemuck::pod_collect_to_vec(&self.1.iter().copied().map(from).collect::<Vec<T>>()))
    }

    fn from_bytes(of: &'static str, bytes: &[u8]) -> Self {
        let parse = |text: String| text.parse::<f64>().unwrap();
        // Printing with enough digits is the one conversion that all these types have.
        Self(
            of,
            typed!(of, T, _from => bytemuck::pod_collect_to_vec::<u8, T>(bytes).iter().map(|x| parse(format!("{x:.60}"))).collect()),
        )
    }

    /// The error that is allowed, relative to the larger of a result and 1.
    fn tolerance(&self) -> f64 {
        [("bf16", 2e-2), ("f16", 2e-3), ("f32", 1e-5), ("f64", 1e-13)]
            .iter()
            .find(|(of, _)| *of == self.0)
            .map_or(0.0, |one| one.1)
    }
}

enum Argument {
    Value(Vec<u8>),
    In(Vec<u8>),
    /// Starts as zeros, and must end as this.
    Out(Numbers),
}

use Argument::{In, Out, Value};

struct Case(&'static str, String, Grid, Vec<Argument>);

fn size(value: usize) -> Argument {
    Value(value.to_ne_bytes().into())
}

fn int(value: usize) -> Argument {
    Value((value as i32).to_ne_bytes().into())
}

fn sizes(values: &[usize]) -> Argument {
    In(bytemuck::pod_collect_to_vec(values))
}

/// Launches on random numbers, with what plain loops make of them.
fn cases(seed: u64) -> Vec<Case> {
    let mut dice = fastrand::Rng::with_seed(seed);
    let (rows, columns) = (dice.usize(2..9), dice.usize(70..400));
    let len = rows * columns;
    let mut random = |of: &'static str, len: usize| {
        let (low, range) = if of.starts_with(['u', 'i']) { (1.0, 15.0) } else { (-4.0, 8.0) };
        Numbers::new(of, (0..len).map(|_| low + range * dice.f64()))
    };
    let (mut cases, flat) = (Vec::new(), Grid::new([2, 1, 1], [96, 1, 1]));
    let out = |of, values: &mut dyn Iterator<Item = f64>| Out(Numbers::new(of, values));
    // The element-wise kernels read their first input transposed.
    let (transposed, layout) =
        (|i: usize| i % columns * rows + i / columns, [rows, columns, 1, rows, columns, 1]);
    let strided = |rest: Vec<Argument>| {
        [size(len), size(2), sizes(&layout)].into_iter().chain(rest).collect()
    };

    type Unary = fn(f64) -> f64;
    let gelu = |x: f64| {
        0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
    };
    let unary: [(&str, Unary); 7] = [
        ("exp", f64::exp),
        ("sin", f64::sin),
        ("tanh", f64::tanh),
        ("gelu", gelu),
        ("silu", |x| x / (1.0 + (-x).exp())),
        ("round", f64::round),
        ("recip", f64::recip),
    ];
    for of in ["f16", "bf16", "f32", "f64"] {
        for (name, function) in unary {
            let x = random(of, len);
            let arguments =
                vec![In(x.bytes()), out(of, &mut (0..len).map(|i| function(x.1[transposed(i)])))];
            cases.push(Case("unary", format!("u{name}_{of}"), flat, strided(arguments)));
        }
        let (x, scale) = (random(of, len), random(of, columns));
        let softmax = |row: &[f64]| {
            row.iter()
                .map(|x| x.exp() / row.iter().map(|x| x.exp()).sum::<f64>())
                .collect::<Vec<_>>()
        };
        let arguments =
            vec![In(x.bytes()), out(of, &mut x.1.chunks(columns).flat_map(softmax)), int(columns)];
        cases.push(Case(
            "reduce",
            format!("softmax_{of}"),
            Grid::new([rows, 1, 1], [1, 32, 1]),
            arguments,
        ));
        // This kernel computes in `f32` whatever its type.
        if of != "f64" {
            let norm = |row: &[f64]| {
                let root = (row.iter().map(|x| x * x).sum::<f64>() / columns as f64 + 0.5).sqrt();
                row.iter().zip(&scale.1).map(|(x, scale)| x / root * scale).collect::<Vec<_>>()
            };
            let (expected, epsilon) = (
                out(of, &mut x.1.chunks(columns).flat_map(norm)),
                Value(0.5f32.to_ne_bytes().into()),
            );
            let arguments =
                vec![In(x.bytes()), expected, In(scale.bytes()), int(columns), int(1024), epsilon];
            cases.push(Case(
                "reduce",
                format!("rmsnorm_{of}"),
                Grid::new([rows, 1, 1], [1024, 1, 1]),
                arguments,
            ));
        }
    }
    for of in ["u8", "u32", "i64", "f16", "bf16", "f32", "f64"] {
        type Binary = fn(f64, f64) -> f64;
        let (x, y) = (random(of, len), random(of, len));
        let binary: [(&str, &str, Binary); 3] = [
            ("bmul", of, |x, y| x * y),
            ("bdiv", of, |x, y| x / y),
            ("le", "u8", |x, y| u8::from(x <= y).into()),
        ];
        for (name, result, function) in binary {
            let arguments = vec![
                In(x.bytes()),
                In(y.bytes()),
                out(result, &mut (0..len).map(|i| function(x.1[transposed(i)], y.1[i]))),
            ];
            cases.push(Case("binary", format!("{name}_{of}"), flat, strided(arguments)));
        }
        let arguments = vec![In(x.bytes()), out("f32", &mut (0..len).map(|i| x.1[transposed(i)]))];
        cases.push(Case("cast", format!("cast_{of}_f32"), flat, strided(arguments)));
        let greatest = out(
            of,
            &mut x.1.chunks(columns).map(|row| row.iter().copied().fold(f64::MIN, f64::max)),
        );
        let arguments = vec![
            size(len),
            size(columns),
            size(2),
            sizes(&[rows, columns, columns, 1]),
            In(x.bytes()),
            greatest,
        ];
        cases.push(Case(
            "reduce",
            format!("fast_max_{of}"),
            Grid::new([rows, 1, 1], [128, 1, 1]),
            arguments,
        ));
        let ids = random("u32", len);
        let gathered =
            out(of, &mut (0..len).map(|i| x.1[i / columns * columns + ids.1[i] as usize]));
        let arguments = vec![
            size(len),
            In(ids.bytes()),
            In(x.bytes()),
            gathered,
            size(rows),
            size(columns),
            size(columns),
            size(1),
        ];
        cases.push(Case("indexing", format!("gather_u32_{of}"), flat, arguments));
    }
    for of in ["u32", "f32", "f64"] {
        let x = random(of, len);
        let sums = out(of, &mut x.1.chunks(columns).map(|row| row.iter().map(|x| x.abs()).sum()));
        let magnitudes = Numbers::new(of, x.1.iter().map(|x| x.abs()));
        let arguments = vec![
            size(len),
            size(2),
            size(1),
            sizes(&[rows, columns, columns, 1, columns, 1]),
            In(magnitudes.bytes()),
            sums,
        ];
        cases.push(Case("reduce", format!("sum_{of}"), flat, arguments));

        let (filter, steps) = (random(of, 2 * rows * 3), columns - 2);
        let term = |i: usize, j: usize| {
            x.1[j / 3 * columns + i % steps + j % 3] * filter.1[i / steps * rows * 3 + j]
        };
        let convolved =
            out(of, &mut (0..2 * steps).map(|i| (0..rows * 3).map(|j| term(i, j)).sum()));
        let shapes = sizes(&[1, rows, columns, len, columns, 1, 2, rows, 3, rows * 3, 3, 1]);
        let arguments = vec![
            size(len),
            size(steps),
            size(1),
            size(0),
            size(1),
            shapes,
            In(x.bytes()),
            In(filter.bytes()),
            convolved,
        ];
        cases.push(Case("conv", format!("conv1d_{of}"), Grid::for_len(2 * steps), arguments));
    }
    let keys = random("f64", columns);
    let mut order: Vec<_> = (0..columns).collect();
    order.sort_by(|&i, &j| keys.1[i].total_cmp(&keys.1[j]));
    let arguments = vec![
        In(keys.bytes()),
        out("u32", &mut order.iter().map(|&i| i as f64)),
        int(columns),
        int(512),
    ];
    cases.push(Case(
        "sort",
        "asort_asc_f64".into(),
        Grid::linear(1, 128).with_shared_bytes(2048),
        arguments,
    ));

    // A quantised block is its scales in `f16`, then 32 bytes.
    let (weights, inputs) = (random("f64", rows * 256), random("f64", 256));
    let blocks = |numbers: &Numbers, scales: &[f64]| {
        let block = |block: &[f64]| {
            [
                Numbers::new("f16", scales.to_vec()).bytes(),
                block.iter().map(|x| (x * 30.0) as i8 as u8).collect(),
            ]
            .concat()
        };
        In(numbers.1.chunks(32).flat_map(block).collect())
    };
    let dot = |row: &[f64]| {
        row.iter()
            .zip(&inputs.1)
            .map(|(w, x)| (w * 30.0).trunc() * (x * 30.0).trunc() / 1024.0)
            .sum()
    };
    let products = out("f32", &mut weights.1.chunks(256).map(dot));
    let arguments = vec![
        blocks(&weights, &[1.0 / 64.0]),
        blocks(&inputs, &[1.0 / 16.0, 0.0]),
        products,
        int(256),
        int(rows),
        int(256),
        int(rows),
    ];
    cases.push(Case(
        "quantized",
        "mul_mat_vec_q8_0_q8_1_cuda1".into(),
        Grid::new([rows, 1, 1], [32, 4, 1]),
        arguments,
    ));
    cases.sort_by_key(|case| case.0);
    cases
}

/// What the case's output holds after a launch on `device`, and what it should.
fn run<'a>(
    device: &Device,
    Case(file, name, grid, given): &'a Case,
) -> Result<(Numbers, &'a Numbers)> {
    let (kernel, s) = (load(device, file, name)?, device.streams().compute());
    let upload = |argument: &Argument| match argument {
        Value(bytes) | In(bytes) => s.array_from(bytes),
        Out(expected) => s.zeros(expected.bytes().len()),
    };
    let mut arrays = given.iter().map(upload).collect::<Result<Vec<_>>>()?;
    let mut arguments = DynamicArguments::new();
    for (argument, array) in given.iter().zip(&mut arrays) {
        match argument {
            Value(bytes) => arguments.bytes(bytes),
            In(_) => arguments.read(array.view()),
            Out(_) => arguments.write(array.view_mut()),
        };
    }
    // SAFETY: each case gives its kernel arrays of the sizes that it is told, which the CPU checks first.
    unsafe { s.launch(&kernel, *grid, arguments)? };
    let output = given.iter().zip(&arrays).find_map(|(one, array)| {
        if let Out(expected) = one { Some((expected, array)) } else { None }
    });
    let (expected, array) = output.unwrap();
    Ok((Numbers::from_bytes(expected.0, &s.to_vec(array)?.wait()?), expected))
}

#[track_caller]
fn compare(name: &str, found: &Numbers, expected: &Numbers) {
    for (i, (x, y)) in found.1.iter().zip(&expected.1).enumerate() {
        assert!(
            x == y || (x - y).abs() <= expected.tolerance() * y.abs().max(1.0),
            "{name}[{i}] is {x}, not {y}"
        );
    }
}

#[test]
#[ignore = "needs NVRTC and CANDLE_KERNELS"]
fn candle_kernels_on_the_cpu_equal_plain_loops() -> Result<()> {
    let (cpu, cases) = (open(Some(DeviceSelector::Cpu)), cases(1));
    for case in &cases {
        let (found, expected) = run(&cpu, case)?;
        compare(&case.1, &found, expected);
    }
    println!("{} kernels match", cases.len());
    Ok(())
}

#[test]
#[ignore = "needs a GPU and CANDLE_KERNELS"]
fn gpu_only_candle_kernels_on_the_cpu_equal_the_gpu() {
    let (cpu, gpu) = (open(Some(DeviceSelector::Cpu)), open(None));
    assert!(gpu.is_gpu(), "this test needs ANABRANCH_DEVICE=cuda");
    // The driver takes a minute or so over the largest file, so each has a thread.
    let (cpu, gpu, cases) = (&cpu, &gpu, cases(2));
    std::thread::scope(|scope| {
        for file in cases.chunk_by(|one, other| one.0 == other.0) {
            scope.spawn(move || {
                for case in file {
                    compare(&case.1, &run(cpu, case).unwrap().0, &run(gpu, case).unwrap().0);
                }
                println!("{} kernels of {}.cu match", file.len(), file[0].0);
            });
        }
    });
}
