//! The random programs notice each kind of ordering when it is missing.

use anabranch::sabotage::{self, Rule};

use super::device_under_test;
use crate::generate::generate;
use crate::program::{Program, Step, count};
use crate::rig::Rigs;
use crate::shrink::shrink;

/// Far more than it takes, so that a slow machine changes only how soon the test ends.
const MOST_PROGRAMS: u64 = 10_000;

/// Finds a program that gives a wrong result only without `rule`, and hands it to `examine`.
fn catch(rule: Rule, examine: impl FnOnce(&mut Rigs, (Program, String))) {
    struct Restores;

    impl Drop for Restores {
        fn drop(&mut self) {
            sabotage::restore();
        }
    }

    let (config, _turn) = device_under_test();
    let mut rigs = Rigs::new(config, 0);
    let restores = Restores;
    // SAFETY: the races are on plain integers in tight pools, whose one page is never unmapped.
    unsafe { sabotage::remove(rule) };
    let programs = (0..MOST_PROGRAMS).map(generate).filter(|program| program.setup.tight);
    let caught = (1..).zip(programs).find_map(|(tried, program)| {
        let problem = rigs.test(&program).err()?;
        println!("{rule:?} was caught by program {tried}: {problem}");
        Some((program, problem))
    });
    let (program, problem) = caught.unwrap_or_else(|| panic!("{rule:?} was not missed"));
    assert!(problem.contains("should be"), "{problem}");
    examine(&mut rigs, (program.clone(), problem));
    drop(restores);
    assert_eq!(rigs.test(&program), Ok(()));
}

macro_rules! caught {
    ($($test:ident: $rule:ident,)*) => {$(
        #[test]
        fn $test() {
            catch(Rule::$rule, |_, _| {});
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
}

#[test]
fn a_race_shrinks_to_a_shorter_one() {
    catch(Rule::ReadAfterWrite, |rigs, failure| {
        let before = count(&failure.0.steps);
        let (program, problem) = shrink(failure, |program| rigs.test(program));
        println!("{problem}\n{program}");
        assert!(count(&program.steps) < before && problem.contains("should be"));
    });
}

#[test]
fn shrinking_keeps_only_the_steps_that_matter() {
    let fails =
        |program: &Program| program.steps.iter().any(|step| matches!(step, Step::Replay { .. }));
    for program in (0..40).map(generate).filter(fails) {
        let test = |program: &Program| if fails(program) { Err(String::new()) } else { Ok(()) };
        let (smallest, _) = shrink((program, String::new()), test);
        // The replay, and the capture without which there is none.
        assert_eq!(count(&smallest.steps), 2, "{smallest}");
    }
}
