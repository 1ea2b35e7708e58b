//! The random programs notice each kind of ordering when it is missing.

use anabranch::sabotage::{self, Rule};

use super::device_under_test;
use crate::generate::generate;
use crate::program::DEVICES;
use crate::rig::Rigs;

/// Far more than it takes, so that a slow machine changes only how soon the test ends.
const MOST_PROGRAMS: u64 = 10_000;

/// The seeds of the programs whose pools have one page, which is never unmapped.
///
/// Programs with several devices are left out. A GPU waits for a CPU device through a flag in pinned
/// memory, and might wait for ever if a race overwrote it.
fn tight_seeds() -> impl Iterator<Item = u64> + Clone {
    (0..MOST_PROGRAMS).filter(|&seed| {
        let program = generate(seed);
        program.setup.tight && !(1..DEVICES).any(|device| program.uses(device))
    })
}

/// `work` runs only the programs of [`tight_seeds`], unless the lack of `rule` causes no race.
pub fn without<R>(rule: Rule, work: impl FnOnce() -> R) -> R {
    struct Restores;

    impl Drop for Restores {
        fn drop(&mut self) {
            sabotage::restore();
        }
    }

    let _restores = Restores;
    // SAFETY: the races are on plain integers, in memory that stays mapped.
    unsafe { sabotage::remove(rule) };
    work()
}

/// What `anabranch emulate` has reported so far, if the tests run under it.
fn reports() -> String {
    let file = std::env::var_os("ANABRANCH_EMULATE_REPORTS");
    file.and_then(|file| std::fs::read_to_string(file).ok()).unwrap_or_default()
}

/// Finds a program that gives a wrong result, or gets a report from the emulator, only without `rule`.
fn catch(rule: Rule) {
    let (config, _turn) = device_under_test();
    let mut rigs = Rigs::new(config.clone(), 0);
    let earlier = reports().len();
    let report = || Some(reports().split_off(earlier)).filter(|new| !new.is_empty());
    let fails = |(tried, program)| {
        rigs.test(&program).err().or_else(report).map(|problem| (tried, program, problem))
    };
    let caught = without(rule, || (1..).zip(tight_seeds().map(generate)).find_map(fails));
    let (tried, program, problem) = caught.unwrap_or_else(|| panic!("{rule:?} was not missed"));
    println!("{rule:?} was caught by program {tried}: {problem}");
    assert!(problem.contains("should be") || report().is_some(), "{problem}");
    // Work that was never flushed is still held by those devices, and would land in the next program.
    drop(rigs);
    assert_eq!(Rigs::new(config, 0).test(&program), Ok(()));
}

macro_rules! caught {
    ($($test:ident: $rule:ident,)*) => {$(
        #[test]
        fn $test() {
            catch(Rule::$rule);
        }
    )*};
}

caught! {
    read_after_write: ReadAfterWrite,
    write_after_read: WriteAfterRead,
    write_after_write: WriteAfterWrite,
    block_reuse: BlockReuse,
    pinned_read: PinnedRead,
    pinned_write: PinnedWrite,
    graph_edges: GraphEdge,
    replay: Replay,
    flush: Flush,
    patch: Patch,
}

#[test]
fn a_report_ends_at_ten_failures_and_shrinks_the_first() {
    let (config, _turn) = device_under_test();
    let report = without(Rule::ReadAfterWrite, || crate::programs(&config, tight_seeds(), |_| {}));
    assert_eq!(report.failures.len(), 10);
    let first = &report.failures[0];
    println!("{}\n{}", first.problem, first.listing);
    assert!(first.problem.contains("should be"));
    assert!(first.listing.lines().count() < generate(first.seed).to_string().lines().count());
}
