//! Finding a message that kills the process, without cost to the others.

use callboard::prelude::*;
use callboard_tests::{Scripted, Server, Step::*, eventually, health, ms, outlast, outlast_killer};
use futures_util::StreamExt;
use serde_json::json;

use crate::processes::{spawn, start, written};

const NOTES: &str = "CALLBOARD_NOTES_test";

const CAPPED: [(&str, &str); 3] = [
    ("WORKERS", "10"),
    ("MAX_ATTEMPTS", "1"),
    ("ACK_WAIT", "1000"),
];

async fn only_the_killer_is_a_letter(server: &Server, position: &str) {
    let [letter] = &server.stored(Server::DEFAULT_STORE).await[..] else {
        panic!("not one letter")
    };
    let facts = ["cause", "handler", "position"].map(|name| letter.fact(name));
    assert_eq!(facts, ["killed-process", "jobs", position]);
}

#[tokio::test]
async fn a_message_that_kills_the_process_ends_as_a_dead_letter_and_the_others_are_handled() {
    let server = Server::with_jobs().await;
    server.send_all("jobs", 0..4, &[Sleep(200)]).await;
    server.send("jobs", 4, &[Abort]).await;
    server.send_all("jobs", 5..10, &[Sleep(200)]).await;

    let start = || spawn(&server, "jetstream", &CAPPED);
    let (deaths, lines) = outlast(start, server.settled(10)).await;
    assert!((4..10).contains(&deaths), "{deaths} deaths");
    let is_right = |id| lines.contains(&format!("done {id}")) == (id != 4);
    assert!((0..10).all(is_right), "{lines:#?}");
    only_the_killer_is_a_letter(&server, "5").await;
}

#[tokio::test]
async fn with_partitions_a_killer_ends_as_a_dead_letter_and_its_key_goes_on() {
    let server = Server::with_jobs().await;
    server.send_all("jobs", 0..4, &[Sleep(50)]).await;
    server.send("jobs", 4, &[Abort]).await;
    server.send_all("jobs", 5..10, &[Sleep(50)]).await;

    let settings = [&CAPPED[..], &[("IDS_PER_KEY", "3"), ("PARTITIONS", "2")]].concat();
    let lines = outlast_killer(|| spawn(&server, "jetstream", &settings), 10, 4).await;
    assert!(
        !lines.iter().any(|it| it.ends_with("attempt 2")),
        "{lines:#?}"
    );
    only_the_killer_is_a_letter(&server, "5").await;
}

#[tokio::test]
async fn a_killer_makes_no_letter_of_another_subscription_s_message() {
    let server = Server::with_jobs().await;
    server.add_stream("OTHERS", "others").await;
    server.store("others", 7, &[Sleep(600)]).await;
    server.store("jobs", 1, &[Abort]).await;

    let settings = [&CAPPED[..], &[("OTHERS", "")]].concat();
    let start = || spawn(&server, "jetstream", &settings);
    let (_, lines) = outlast(start, async {
        server.settled(1).await;
        eventually(async || {
            let info = server.api("CONSUMER.INFO.OTHERS.workers", json!(null));
            let floor = &info.await["ack_floor"]["stream_seq"];
            (floor == 1).then_some(()).ok_or("unsettled".into())
        })
        .await;
    })
    .await;
    assert!(lines.contains(&"done 7".to_owned()), "{lines:#?}");
    only_the_killer_is_a_letter(&server, "1").await;
}

#[tokio::test]
async fn a_killer_is_found_while_the_letter_stream_is_full() {
    let server = Server::with_jobs().await;
    let full = json!({ "subjects": ["_CALLBOARD.dead.test.>"], "max_msgs": 1, "discard": "new" });
    server.create_stream(Server::DEFAULT_STORE, full).await;
    server.store("_CALLBOARD.dead.test.letter.x", 0, &[]).await;
    server.store("jobs", 1, &[Abort]).await;
    server.store("jobs", 2, &[Sleep(200)]).await;

    let start = || spawn(&server, "jetstream", &CAPPED);
    let offered = server.client.subscribe("_CALLBOARD.dead.test.letter.jobs");
    let mut offered = offered.await.unwrap();
    let (_, lines) = outlast(start, async {
        let headers = offered.next().await.unwrap().headers.unwrap();
        assert_eq!(headers.get("x-callboard-position").unwrap().as_str(), "1");
        server.workers(|it| it.num_ack_pending == 1).await;
    })
    .await;
    assert!(lines.contains(&"done 2".to_owned()), "{lines:#?}");
}

#[tokio::test]
async fn a_core_retry_that_kills_the_process_ends_as_a_dead_letter_and_the_others_run() {
    let server = Server::start().await;
    let settings = [("MAX_ATTEMPTS", "5")];
    let mut first = start(&server, "core", &settings).await;
    server.send("jobs", 1, &[RetryAfter(1500), Abort]).await;
    server.send("jobs", 2, &[RetryAfter(1600), Ack]).await;
    written(&server, 2).await;
    first.exit().await;

    let start = || spawn(&server, "core", &settings);
    let goal = server.letters(Server::DEFAULT_STORE, 1);
    let (_, lines) = outlast(start, goal).await;
    assert!(lines.contains(&"done 2".to_owned()), "{lines:#?}");
    only_the_killer_is_a_letter(&server, "").await;
}

async fn capped(server: &Server, handler: &Scripted) -> RunningApp {
    let mount = |b: &mut Mounts| {
        let mount = b.include(handler.on(Server::jobs()));
        mount.workers(64).max_attempts(1);
    };
    let app = server.app(mount).shutdown_timeout(ms(50));
    app.start().await.unwrap()
}

#[tokio::test]
async fn after_a_clean_restart_all_workers_run_and_nothing_is_noted() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    server.send_all("jobs", 0..200, &[Gate]).await;
    let first = capped(&server, &handler).await;
    health(&first, |it| it.running == 64).await;
    first.shutdown().await.unwrap();

    let second = capped(&server, &handler).await;
    health(&second, |it| it.running == 64).await;
    handler.open_gate();
    server.settled(200).await;
    assert_eq!(second.health().subscriptions[0].counts.dead_lettered, 0);
    assert!(server.jetstream.get_stream(NOTES).await.is_err());
}

#[tokio::test]
async fn a_long_call_that_deploys_interrupted_holds_up_no_other() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    server.send("jobs", 0, &[Gate]).await;
    for deploys in 1..=4 {
        let app = capped(&server, &handler).await;
        handler.wait_for(deploys).await;
        app.shutdown().await.unwrap();
    }
    let app = capped(&server, &handler).await;
    handler.wait_for(5).await;
    server.send_all("jobs", 1..1001, &[]).await;
    health(&app, |it| it.counts.acked == 1000).await;
    handler.open_gate();
    let health = health(&app, |it| it.counts.acked == 1001).await;
    assert_eq!(health.counts.dead_lettered, 0);
}
