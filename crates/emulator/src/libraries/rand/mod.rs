//! cuRAND's host API, for its pseudo-random generators XORWOW, MRG32k3a and Philox.

mod engine;

use std::sync::Arc;

use parking_lot::Mutex;

use self::engine::{Algorithm, Engine, Source, poisson_mode};
use super::boundary::{Handles, Pointer, Status, require};
use super::dense::Dense;
use super::matrix::{Matrix, Type};
use super::operands::routine;
use crate::core::library;
use crate::core::streams::Wait;
use crate::report;

const NOT_INITIALIZED: u32 = 101;
const TYPE_ERROR: u32 = 103;
const OUT_OF_RANGE: u32 = 104;
const LENGTH_NOT_MULTIPLE: u32 = 105;
const LAUNCH_FAILURE: u32 = 201;
const INITIALIZATION_FAILED: u32 = 203;
pub const INTERNAL_ERROR: u32 = 999;

#[derive(Clone)]
struct Generator {
    algorithm: Algorithm,
    is_on_host: bool,
    stream: usize,
    seed: u64,
    /// The position of the next call's first item. It moves when a call is made, and the engine when that runs.
    position: u64,
    /// A new seed or offset brings a new engine, so work that is under way keeps its own.
    engine: Arc<Mutex<Engine>>,
}

static GENERATORS: Handles<Generator> = Handles::new();

fn with<R>(handle: usize, work: impl FnOnce(&mut Generator) -> R) -> Status<R> {
    GENERATORS.with(handle, work).ok_or(NOT_INITIALIZED)
}

fn restart(handle: usize, change: impl FnOnce(&mut Generator)) -> Status {
    with(handle, |generator| {
        change(generator);
        generator.engine = Arc::new(Mutex::new(Engine::new(generator.algorithm, generator.seed)));
    })
}

fn create(handle: Pointer, kind: u32, is_on_host: bool) -> Status {
    let algorithm = match kind {
        100 | 101 => Algorithm::Xorwow,
        121 => Algorithm::Mrg,
        161 => Algorithm::Philox,
        141 | 142 | 200..=204 => {
            report::say(
                "cuRAND's Mersenne Twisters and Sobol sequences are not supported by the emulator",
            );
            return Err(TYPE_ERROR);
        }
        _ => return Err(TYPE_ERROR),
    };
    require(is_on_host || library::current_device().is_ok(), INITIALIZATION_FAILED)?;
    let engine = Arc::new(Mutex::new(Engine::new(algorithm, 0)));
    let generator = Generator { algorithm, is_on_host, stream: 0, seed: 0, position: 0, engine };
    GENERATORS.create(handle, generator).ok_or(NOT_INITIALIZED)
}

/// Writes `count` numbers. `draw` makes an item of `N` numbers from `words` words.
fn generate<const N: usize>(
    handle: usize,
    (output, kind, count): (Pointer, Type, usize),
    words: u64,
    draw: impl Fn(&mut Source) -> [f64; N] + Send + Sync + 'static,
) -> Status {
    let is_philox = with(handle, |generator| generator.algorithm == Algorithm::Philox)?;
    require(is_philox || count.is_multiple_of(N), LENGTH_NOT_MULTIPLE)?;
    let (items, step) = (count.div_ceil(N) as u64, if is_philox { words } else { 1 });
    let Generator { is_on_host, stream, position, engine, .. } = with(handle, |generator| {
        let before = generator.clone();
        generator.position = before.position.wrapping_add(items.wrapping_mul(step));
        before
    })?;
    let numbers = move || {
        let mut engine = engine.lock();
        let item = |i: u64| draw(engine.source(position.wrapping_add(i * step), words));
        (0..items).flat_map(item).take(count).collect::<Vec<_>>()
    };
    if count == 0 {
        return Ok(());
    } else if is_on_host {
        return output.set_numbers(kind, &numbers()).ok_or(LAUNCH_FAILURE);
    }
    let output = Matrix::vector(output.address(), kind, count, 1);
    let work = routine(Some(&[output.address]), move |memory| {
        memory.apply([], [output], |[]| [Dense::new([count, 1], numbers())])
    });
    work.submit(stream, Wait::No).or(Err(LAUNCH_FAILURE))
}

/// Normal numbers, each passed through `finish`.
fn normal(
    handle: usize,
    output: (Pointer, Type, usize),
    [mean, deviation]: [f64; 2],
    finish: fn(f64) -> f64,
) -> Status {
    let precise = output.1 == Type::F64;
    let draw =
        move |source: &mut Source| source.normal(precise).map(|x| finish(mean + deviation * x));
    generate(handle, output, if precise { 4 } else { 2 }, draw)
}

exports! { INTERNAL_ERROR;
    "curandCreateGenerator" (handle: Pointer, kind: u32) { create(handle, kind, false) }
    "curandCreateGeneratorHost" (handle: Pointer, kind: u32) { create(handle, kind, true) }
    "curandDestroyGenerator" (handle: usize) { GENERATORS.destroy(handle).ok_or(NOT_INITIALIZED) }
    "curandSetStream" (handle: usize, stream: usize) { with(handle, |generator| generator.stream = stream) }
    "curandSetPseudoRandomGeneratorSeed" (handle: usize, seed: u64) { restart(handle, |all| all.seed = seed) }
    "curandSetGeneratorOffset" (handle: usize, offset: u64) { restart(handle, |all| all.position = offset) }
    // Every ordering gives the numbers of the default one.
    "curandSetGeneratorOrdering" (handle: usize, order: u32) {
        let algorithm = with(handle, |generator| generator.algorithm)?;
        require(matches!(order, 100 | 101 | 103 | 104) || (order, algorithm) == (102, Algorithm::Xorwow), OUT_OF_RANGE)?;
        restart(handle, |_| ())
    }
    // The first call that generates numbers does this work.
    "curandGenerateSeeds" (handle: usize) { restart(handle, |_| ()) }
    // These two are for quasi-random generators.
    "curandSetQuasiRandomGeneratorDimensions" (handle: usize, _count: u32) { with(handle, |_| Err(TYPE_ERROR))? }
    "curandGenerateLongLong" (handle: usize, _output: usize, _count: usize) { with(handle, |_| Err(TYPE_ERROR))? }
    "curandGenerate" (handle: usize, output: Pointer, count: usize) {
        generate(handle, (output, Type::I32, count), 1, |source| [source.bits().into()])
    }
    "curandGenerateUniform" (handle: usize, output: Pointer, count: usize) {
        generate(handle, (output, Type::F32, count), 1, |source| [source.uniform(false)])
    }
    "curandGenerateUniformDouble" (handle: usize, output: Pointer, count: usize) {
        let precise = with(handle, |generator| generator.algorithm == Algorithm::Xorwow)?;
        generate(handle, (output, Type::F64, count), 1 + u64::from(precise), move |source| [source.uniform(precise)])
    }
    "curandGenerateNormal" (handle: usize, output: Pointer, count: usize, mean: f32, deviation: f32) {
        normal(handle, (output, Type::F32, count), [mean.into(), deviation.into()], |x| x)
    }
    "curandGenerateNormalDouble" (handle: usize, output: Pointer, count: usize, mean: f64, deviation: f64) {
        normal(handle, (output, Type::F64, count), [mean, deviation], |x| x)
    }
    "curandGenerateLogNormal" (handle: usize, output: Pointer, count: usize, mean: f32, deviation: f32) {
        normal(handle, (output, Type::F32, count), [mean.into(), deviation.into()], f64::exp)
    }
    "curandGenerateLogNormalDouble" (handle: usize, output: Pointer, count: usize, mean: f64, deviation: f64) {
        normal(handle, (output, Type::F64, count), [mean, deviation], f64::exp)
    }
    "curandGeneratePoisson" (handle: usize, output: Pointer, count: usize, rate: f64) {
        with(handle, |_| require(rate > 0.0 && rate <= 400_000.0, OUT_OF_RANGE))??;
        let at_mode = poisson_mode(rate);
        generate(handle, (output, Type::I32, count), 1, move |source| [source.poisson(rate, at_mode)])
    }
}
