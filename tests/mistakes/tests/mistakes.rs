//! The compiler's answer to each common mistake points at the user's line and names the fix.
//!
//! After a change, rewrite the snapshots with `TRYBUILD=overwrite` and read them.

#[test]
fn errors_name_the_fix() {
    trybuild::TestCases::new().compile_fail("tests/mistakes/*.rs");
}
