//! Short runs of the soak command.

use callboard_tests::assert_mentions;

fn soak(arguments: &str) -> (bool, String) {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_soak"));
    let output = command.args(arguments.split_whitespace()).output().unwrap();
    let text = [output.stdout, output.stderr].concat();
    (output.status.success(), String::from_utf8(text).unwrap())
}

/// Runs with each fault that every broker has, and with `more` arguments. Returns the report.
fn balances(mode: &str, more: &str) -> String {
    let faults = "--kills 4 --restarts 1 --cuts 1 --silences 1";
    let (passed, report) = soak(&format!("{mode} --messages 30000 {faults} {more}"));
    assert!(passed, "{report}");
    assert_mentions(
        &report,
        &[
            " 0 lost",
            "service kill: 4",
            "broker restart: 1",
            "cut link: 1",
            "silent link: 1",
        ],
    );
    // Faults that are slow on a loaded machine outlast the messages, and more are sent.
    assert!(count_before(&report, " sent:") >= 30_000, "{report}");
    assert!(count_before(&report, " were sent during") > 0, "{report}");
    assert!(count_before(&report, " dead-lettered") > 0, "{report}");
    report
}

fn count_before(report: &str, words: &str) -> u64 {
    let (before, _) = report.split_once(words).expect(report);
    let count = before.split_whitespace().next_back().expect(report);
    count.parse().expect(report)
}

#[test]
fn jetstream_loses_nothing() {
    balances("jetstream", "");
}

#[test]
fn a_cluster_loses_nothing() {
    let faults = "--step-downs 1 --leader-kills 1 --lame-ducks 1 --freezes 1";
    assert_mentions(
        balances("cluster", faults),
        &[
            "stream step-down: 1",
            "consumer step-down: 1",
            "meta step-down: 1",
            "leader kill: 1",
            "lame duck: 1",
            "follower freeze: 1",
        ],
    );
}

#[test]
fn pulsar_loses_nothing() {
    let report = balances("pulsar", "--deploys 2 --unloads 2");
    assert_mentions(report, &["deploy: 2", "unload: 2"]);
}

#[test]
fn keys_stay_in_order_when_their_owner_is_struck() {
    let common = "--keyed --messages 10000 --kills 1 --cuts 2 --silences 0";
    for mode in [
        "jetstream --restarts 4",
        "jetstream --restarts 1 --partitions 6",
        "pulsar --restarts 0 --deploys 2 --unloads 2",
    ] {
        let (passed, report) = soak(&format!("{mode} {common}"));
        assert!(
            passed && count_before(&report, " were handled in") > 9900,
            "{report}"
        );
    }
}

fn conserves_money(mode: &str, faults: &str) {
    let mut arguments = format!("{mode} --bank --messages 5000");
    let all = "kills restarts cuts silences stops deploys unloads step-downs leader-kills lame-ducks freezes";
    for fault in all.split(' ') {
        let count = faults.split(' ').filter(|it| *it == fault).count();
        arguments += &format!(" --{fault} {count}");
    }
    let (passed, report) = soak(&arguments);
    assert!(passed, "{report}");
    assert!(
        count_before(&report, " transfers each applied once") >= 5000,
        "{report}"
    );
}

#[test]
fn the_bank_conserves_money_on_jetstream() {
    conserves_money("jetstream", "kills stops restarts");
}

#[test]
fn the_bank_conserves_money_on_a_cluster() {
    conserves_money("cluster", "deploys leader-kills freezes");
}

#[test]
fn the_bank_conserves_money_on_pulsar() {
    conserves_money("pulsar", "kills cuts restarts");
}

#[test]
fn each_input_gives_one_row_and_one_event() {
    let faults = "--kills 4 --restarts 2 --cuts 3 --silences 1";
    let (passed, report) = soak(&format!("postgres --messages 4000 {faults}"));
    assert!(passed, "{report}");
    assert_mentions(
        &report,
        &[
            "database restart: 2",
            " 0 second rows",
            " 0 without an event",
        ],
    );
    assert!(count_before(&report, " sent:") >= 4000, "{report}");
}

#[test]
fn a_run_that_is_out_of_time_fails() {
    let (passed, report) = soak("jetstream --seconds 1");
    assert!(!passed, "{report}");
    assert_mentions(report, &["not finished after 1s"]);
}
