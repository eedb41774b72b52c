//! Short runs of the soak command.

use callboard_tests::assert_mentions;

fn soak(arguments: &str) -> (bool, String) {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_soak"));
    let output = command.args(arguments.split(' ')).output().unwrap();
    let text = [output.stdout, output.stderr].concat();
    (output.status.success(), String::from_utf8(text).unwrap())
}

fn balances(broker: &str) {
    let (passed, report) = soak(&format!("{broker} --messages 30000 --kills 4 --restarts 1"));
    assert!(passed, "{report}");
    assert_mentions(&report, &["30000 sent", " 0 lost"]);
    assert!(!report.contains(" 0 dead-lettered"), "{report}");
}

#[test]
fn jetstream_loses_nothing() {
    balances("jetstream");
}

#[test]
fn pulsar_loses_nothing() {
    balances("pulsar");
}

#[test]
fn a_run_that_is_out_of_time_fails() {
    let (passed, report) = soak("jetstream --seconds 1");
    assert!(!passed, "{report}");
    assert_mentions(report, &["not finished after 1s"]);
}
