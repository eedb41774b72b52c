//! Finding a message that kills the process, although the broker counts no such delivery.

use callboard_tests::{Job, Step::*, ms, outlast, outlast_killer};

use crate::*;

fn capped(topic: &Topic<'_>, more: &[(&str, &str)]) -> Process {
    let url = topic.broker.url();
    let variables = [
        ("SOURCE", "pulsar"),
        ("URL", &url),
        ("TOPIC", &topic.name),
        ("MAX_ATTEMPTS", "1"),
    ];
    Process::spawn(
        env!("CARGO_BIN_EXE_service"),
        &[],
        &[&variables, more].concat(),
    )
}

#[tokio::test]
async fn a_message_that_kills_the_process_ends_as_a_dead_letter_and_the_others_are_handled() {
    for (per_entry, workers) in [(1, "1"), (10, "10")] {
        let topic = Topic::fresh("killer");
        topic.admin("PUT", "/subscription/workers", "");
        let jobs = (0..10).map(|id| Job::bytes(id, &[if id == 4 { Abort } else { Sleep(50) }]));
        topic.send_payloads(jobs, per_entry).await;
        let (deaths, lines) = outlast(
            || capped(&topic, &[("WORKERS", workers)]),
            topic.backlog_is(0),
        )
        .await;
        assert!((3..8).contains(&deaths), "{deaths} deaths");
        let is_right = |id| lines.contains(&format!("done {id}")) == (id != 4);
        assert!((0..10).all(is_right), "{lines:#?}");
        let [letter] = &topic.dead().letters().await[..] else {
            panic!("not one letter")
        };
        assert_eq!(letter.fact("cause"), "killed-process");
        assert_eq!(letter.payload, Job::bytes(4, &[Abort]));
    }
}

#[tokio::test]
async fn with_partitions_a_killer_ends_as_a_dead_letter_and_its_key_goes_on() {
    let topic = Topic::fresh("partition-killer");
    topic.admin("PUT", "/subscription/workers", "");
    let jobs = (0..10).map(|id| Job::bytes(id, &[if id == 4 { Abort } else { Sleep(50) }]));
    topic.send_payloads(jobs, 10).await;
    let settings = [("WORKERS", "10"), ("IDS_PER_KEY", "3"), ("PARTITIONS", "1")];
    outlast_killer(|| capped(&topic, &settings), 10, 4).await;
    let [letter] = &topic.dead().letters().await[..] else {
        panic!("not one letter")
    };
    assert_eq!(letter.fact("cause"), "killed-process");
    assert_eq!(letter.payload, Job::bytes(4, &[Abort]));
}

#[tokio::test]
async fn without_a_death_no_run_is_noted() {
    let (topic, handler) = (Topic::fresh("unwatched"), Scripted::default());
    let run = || {
        let configure = |it: &mut callboard::Mount| _ = it.max_attempts(2).backoff(ms(1));
        topic.run(&handler, topic.source(), configure)
    };
    run().await.shutdown().await.unwrap();
    let _replica = run().await;
    topic.send_all(0..200, &[Sleep(5)], 1).await;
    let _another = run().await;
    topic.backlog_is(0).await;
    let notes = topic.with_suffix("-workers-callboard-notes").stats();
    assert!(notes["msgInCounter"].as_u64() < Some(10), "{notes}");
}

#[tokio::test]
async fn suspects_behind_a_waiting_key_stay_there_through_a_move_and_stop_no_other_key() {
    let (topic, handler) = (Topic::fresh("parked-suspects"), Scripted::default());
    topic.admin("PUT", "/subscription/workers", "");
    topic.send(0, &[RetryAfter(3_600_000)]).await;
    topic.send_all(1..200, &[], 1).await;
    let url = topic.broker.url();
    let variables = [
        ("SOURCE", "pulsar"),
        ("URL", &url),
        ("TOPIC", &topic.name),
        ("MAX_ATTEMPTS", "5"),
        ("IDS_PER_KEY", "1000"),
    ];
    // The second process notes each message that it takes, so its death makes them all suspects.
    for id in [1000, 1001] {
        let process = Process::service(env!("CARGO_BIN_EXE_service"), &variables).await;
        topic.send(id, &[]).await;
        process.line(&[&format!("done {id}")]).await;
        topic.backlog_is(200).await;
    }
    let keyed =
        |it: &mut callboard::Mount| _ = it.by_key_of(|job: &Job| job.id / 1000).max_attempts(5);
    let app = topic.run(&handler, topic.source(), keyed).await;
    health(&app, |it| it.parked > 2).await;
    topic.admin("PUT", "/unload", "");
    topic.send(1002, &[]).await;
    acked(&app, 1).await;
    assert_eq!(handler.ids(), [1002]);
}
