//! Programs that would race, and so must not compile.
//!
//! `TRYBUILD=overwrite cargo test --test compile_fail` renews the expected messages.

#[test]
fn programs_that_would_race_do_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/compile_fail/*.rs");
}
