//! Runs the checks beside other CUDA code, which must neither disturb them nor be disturbed.

mod noise;
mod sys;
#[cfg(all(test, target_os = "linux"))]
mod tests_without_a_gpu;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anabranch::{Config, Device, Probe};
use fastrand::Rng;

use crate::{Failure, HUNG};
use noise::{Libraries, Noise, pause};
use sys::{Cublas, CublasLt, Driver, Outcome};

/// What runs in one turn. Each of the three opens and drops devices of its own.
const PROGRAMS: u64 = 100;
const PASSES: usize = 300;
const SHAPES: u64 = 12;
/// Longer than [`HUNG`], so that a program that hangs is reported with its listing.
const PATIENCE: Duration = HUNG.saturating_mul(2);

/// A thread that uses the bare driver and cuBLAS on a GPU's primary context. In random order it waits for
/// the whole device, captures its own stream in global mode, and creates and destroys handles.
pub struct Neighbour {
    /// Why it uses only the driver, if it does.
    pub lacks_cublas: Option<String>,
    tally: Arc<Mutex<Tally>>,
    /// The thread stops when this is dropped.
    running: Sender<()>,
    /// Disconnects when the thread has ended.
    ended: Receiver<Outcome>,
}

/// What a [`Neighbour`] has done.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Tally {
    /// Its waits for the whole device.
    pub waits: u64,
    /// Its captures.
    pub captures: u64,
    /// Those of them that failed, or gave a wrong result when they were replayed.
    pub spoilt: u64,
    /// The handles of cuBLAS and cuBLASLt that it has created and destroyed.
    pub handles: u64,
    /// Each error that it met, and how often.
    pub errors: BTreeMap<String, u64>,
}

/// What [`Neighbour::check_beside`] found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct NeighbourReport {
    /// The neighbour's side.
    pub theirs: Tally,
    /// The random programs that ran meanwhile.
    pub programs: u64,
    /// The random loops.
    pub loops: u64,
    /// The random shapes.
    pub shapes: u64,
    /// What failed on our side, each with its kind: `"Program"`, `"Loop"` or `"Shape"`.
    pub failures: Vec<(&'static str, Failure)>,
    /// A hang, or an error on our side that belongs to no seed.
    pub error: Option<String>,
}

impl Neighbour {
    /// Starts one on the GPU of `device`, with the libraries that the runtime has found.
    pub fn start(device: &Device, seed: u64) -> Result<Self, String> {
        let context = device.raw_context().ok_or("a neighbour needs a GPU")?;
        let Probe { driver, cublas_lt, .. } = Probe::new(device.config());
        let cublas_lt = cublas_lt.map(|library| library.file);
        // SAFETY: the runtime has loaded these files as such, and `device` retains the context.
        unsafe {
            Self::spawn(&driver?.file, cublas_lt.as_deref(), context.expose_provenance(), seed)
        }
    }

    /// Returns once the thread has made its objects and has run its work once.
    ///
    /// # Safety
    /// The files are these libraries, and `context` is a primary context that is retained meanwhile.
    unsafe fn spawn(
        driver: &Path,
        cublas_lt: Result<&Path, &String>,
        context: usize,
        seed: u64,
    ) -> Outcome<Self> {
        // SAFETY: the caller's promise. cuBLAS is installed beside its cuBLASLt, under such a name.
        let (driver, cublas) = unsafe {
            let cublas = cublas_lt.map_err(String::clone).and_then(|file| {
                let name = file.file_name().unwrap_or_default().to_string_lossy();
                let lt = CublasLt::load(file)?;
                Ok((Cublas::load(&file.with_file_name(name.replace("cublasLt", "cublas")))?, lt))
            });
            (Driver::load(driver)?, cublas)
        };
        let libraries = Libraries { driver, cublas: cublas.clone().ok() };
        let ((running, stop), (started, ended)) = (mpsc::channel(), mpsc::channel());
        let tally = Arc::<Mutex<Tally>>::default();
        let shared = tally.clone();
        std::thread::spawn(move || {
            // SAFETY: the caller's promise, since `spawn` waits for the outcome.
            match unsafe { Noise::new(libraries, std::ptr::with_exposed_provenance_mut(context)) } {
                Err(error) => _ = started.send(Err(error)),
                Ok(noise) => {
                    _ = started.send(Ok(()));
                    disturb(&noise, &mut Rng::with_seed(seed), &stop, &shared);
                    _ = started.send(noise.close());
                }
            }
        });
        ended.recv().unwrap_or_else(|_| Err("it panicked".into()))?;
        Ok(Self { lacks_cublas: cublas.err(), tally, running, ended })
    }

    /// Runs random programs, loops and shapes in turns, with seeds from `seed`, and then stops the neighbour.
    ///
    /// It ends with the turn in which `time` runs out, or at the first failure on our side. `progress` is
    /// called now and then. After a hang, threads and devices are left behind.
    pub fn check_beside(
        self,
        config: &Config,
        seed: u64,
        time: Duration,
        mut progress: impl FnMut(),
    ) -> NeighbourReport {
        let ((sender, reports), config) = (mpsc::channel(), config.clone());
        let worker = std::thread::spawn(move || take_turns(&config, seed, time, &sender));
        let mut report = NeighbourReport::default();
        loop {
            match reports.recv_timeout(PATIENCE) {
                Ok(latest) => report = latest,
                Err(RecvTimeoutError::Timeout) => {
                    report.error = Some(format!("the checks made no progress for {PATIENCE:?}"));
                    break;
                }
                Err(RecvTimeoutError::Disconnected) => {
                    report.error = worker.join().unwrap_or(Err("the checks panicked".into())).err();
                    break;
                }
            }
            progress();
        }
        NeighbourReport { theirs: self.stop(), ..report }
    }

    fn stop(self) -> Tally {
        drop(self.running);
        let closed =
            self.ended.recv_timeout(HUNG).unwrap_or_else(|_| Err("it did not stop".into()));
        let mut tally = self.tally.lock().unwrap().clone();
        tally.note(closed);
        tally
    }
}

impl Tally {
    fn note(&mut self, outcome: Outcome) {
        if let Err(error) = outcome {
            *self.errors.entry(error).or_default() += 1;
        }
    }
}

/// The neighbour's side. The tally is never locked during a call of the driver, which may hang.
fn disturb(noise: &Noise, rng: &mut Rng, stop: &Receiver<()>, tally: &Mutex<Tally>) {
    let count = |outcome, counter: fn(&mut Tally) -> &mut u64| {
        let mut tally = tally.lock().unwrap();
        *counter(&mut tally) += 1;
        tally.note(outcome);
    };
    while stop.try_recv() == Err(TryRecvError::Empty) {
        match rng.u8(..8) {
            0..4 => count(noise.synchronize(), |tally| &mut tally.waits),
            4..7 => {
                let outcome = noise.capture(rng);
                tally.lock().unwrap().spoilt += u64::from(outcome.is_err());
                count(outcome, |tally| &mut tally.captures);
            }
            _ => {
                if let Some(outcome) = noise.cycle_a_handle(rng) {
                    count(outcome, |tally| &mut tally.handles);
                }
            }
        }
        pause(rng, 2000);
    }
}

/// Our side. It sends the report so far after each part of a turn.
fn take_turns(
    config: &Config,
    seed: u64,
    time: Duration,
    sender: &Sender<NeighbourReport>,
) -> Outcome {
    let (start, mut report) = (Instant::now(), NeighbourReport::default());
    let mut turn = 0;
    loop {
        let seeds = |count| (turn * count..(turn + 1) * count).map(move |at| seed.wrapping_add(at));
        for kind in ["Program", "Loop", "Shape"] {
            let alive = || _ = sender.send(report.clone());
            let failures = match kind {
                "Program" => {
                    let found = crate::programs(config, seeds(PROGRAMS), |_| alive());
                    report.programs += found.programs;
                    found.failures
                }
                "Loop" => {
                    let found = crate::loops(config, seeds(1), PASSES, alive);
                    report.loops += found.loops;
                    found.failures
                }
                _ => {
                    let found = crate::shapes(config, seeds(SHAPES), |_, _| alive());
                    let found = found.map_err(|error| error.to_string())?;
                    report.shapes += found.shapes;
                    found.failures
                }
            };
            report.failures.extend(failures.into_iter().map(|failure| (kind, failure)));
            if sender.send(report.clone()).is_err() || !report.failures.is_empty() {
                return Ok(());
            }
        }
        if start.elapsed() >= time {
            return Ok(());
        }
        turn += 1;
    }
}
