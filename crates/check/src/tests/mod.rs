mod coverage;
mod hostile;
mod meaning;
mod shrinking;
pub mod teeth;
mod waits;

use std::sync::{Mutex, MutexGuard, PoisonError};

use anabranch::{Config, Device, DeviceSelector, Tuning};

use crate::Verdict;

/// The settings of the device under test, and the right to use one: a removed ordering is removed
/// from the whole process.
pub fn device_under_test() -> (Config, MutexGuard<'static, ()>) {
    static TURN: Mutex<()> = Mutex::new(());
    let mut config = Config::from_env().unwrap();
    if config.device == DeviceSelector::Auto {
        config.device = DeviceSelector::Cpu;
    }
    (config.tuning, config.cache_dir) = (Tuning::Off, None);
    (config, TURN.lock().unwrap_or_else(PoisonError::into_inner))
}

fn programs_pass(config: &Config, count: u64) {
    let report = crate::programs(config, 0..count, |_| {});
    if let Some(failure) = report.failures.first() {
        panic!("seed {}: {}\n{}", failure.seed, failure.problem, failure.listing);
    }
    assert_eq!(report.programs, count);
}

#[test]
fn random_programs_match_the_model() {
    let (config, _turn) = device_under_test();
    programs_pass(&config, 500);
}

#[test]
fn random_programs_match_the_model_without_virtual_memory() {
    let (mut config, _turn) = device_under_test();
    config.without.virtual_memory = true;
    programs_pass(&config, 50);
}

#[test]
fn every_library_gives_the_right_numbers() {
    let (config, _turn) = device_under_test();
    for (name, verdict) in crate::numerics(&Device::open(config).unwrap()) {
        assert_eq!(verdict, Verdict::Passed, "{name}");
    }
}
