//! Keys that replicas share in partitions, and what can happen to their stream and their logs.

use callboard::prelude::*;
use callboard_tests::{
    Job, Process, Scripted, Server, Step::*, assert_mentions, cause, eventually, health,
};
use serde_json::{Value, json};
use test_brokers::Nats;

use crate::{
    logs::LOGS,
    order::assert_once_in_order,
    unparsable::{SPACED, send_raw},
};

const KEYS: u64 = 24;

fn shared(handler: &Scripted, partitions: u32) -> impl FnOnce(&mut Mounts) {
    move |b| {
        let mount = b.include(handler.on(Server::jobs()));
        mount
            .by_key_of(|job: &Job| job.id % KEYS)
            .partitions(partitions)
            .workers(8);
    }
}

pub(crate) async fn owns(app: &RunningApp, count: usize) {
    health(app, |it| {
        it.partitions.iter().filter(|it| it.is_here).count() == count
    })
    .await;
}

/// Runs an app until it has handled `ids`, and nothing else.
async fn handle(server: &Server, ids: std::ops::Range<u64>) {
    let handler = Scripted::default();
    let app = server.run(shared(&handler, 4)).await;
    handler.wait_for(ids.clone().count()).await;
    app.shutdown().await.unwrap();
    let mut seen = Vec::from_iter(handler.seen().iter().map(|it| it.id));
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(ids));
}

async fn share_and_hand_over(nodes: Vec<Nats>) {
    let (server, handler) = (
        Server::on_all(nodes).await.and_jobs().await,
        Scripted::default(),
    );
    let start = || server.run(shared(&handler, 6));
    let first = start().await;
    server.send_all("jobs", 0..2000, &[Sleep(2)]).await;
    handler.wait_for(100).await;
    let others = [start().await, start().await];
    for app in others.iter().chain([&first]) {
        owns(app, 2).await;
    }
    let before = handler.count();
    server.send_all("jobs", 2000..4000, &[Sleep(2)]).await;
    handler.wait_for(before + 200).await;
    first.shutdown().await.unwrap();
    handler.wait_for(4000).await;
    for app in &others {
        owns(app, 3).await;
        health(app, |it| {
            it.counts.acked > 0 && it.partitions.iter().all(|it| it.lag == 0)
        })
        .await;
    }
    assert_once_in_order(&handler.seen(), 4000, KEYS);
}

#[tokio::test]
async fn replicas_share_the_keys_and_a_deploy_repeats_nothing() {
    share_and_hand_over(vec![Nats::start()]).await;
}

#[tokio::test]
async fn the_same_holds_on_a_cluster_of_the_oldest_release() {
    share_and_hand_over(Nats::oldest_cluster(3)).await;
}

#[tokio::test]
async fn a_key_with_a_long_backlog_goes_on_when_its_retry_has_expired() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let start = || server.run(|b| _ = b.include(handler.on(Server::jobs())).by_key().partitions(1));
    let app = start().await;
    server.send("jobs", 0, &[RetryAfter(3000); 100]).await;
    server.send_all("jobs", 1..3001, &[]).await;
    health(&app, |it| {
        it.counts.retried > 0 && it.partitions[0].lag > 3000
    })
    .await;
    app.shutdown().await.unwrap();
    server
        .api("STREAM.PURGE.JOBS", json!({ "keep": 3000 }))
        .await;

    let (before, app) = (handler.count(), start().await);
    handler.wait_for(before + 3000).await;
    assert_eq!(handler.ids()[before..], Vec::from_iter(1..3001));
    cause(&app, "that waited for a retry").await;
}

#[tokio::test]
async fn a_waiting_retry_outlives_a_killed_owner_and_still_holds_its_key() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let url = server.url();
    let variables = [
        ("SOURCE", "jetstream"),
        ("URL", &url),
        ("IDS_PER_KEY", "10"),
        ("PARTITIONS", "1"),
    ];
    let service = Process::service(env!("CARGO_BIN_EXE_service"), &variables).await;
    server.send("jobs", 10, &[RetryAfter(5000), Ack]).await;
    server.send("jobs", 11, &[]).await;
    server.send("jobs", 20, &[]).await;
    service.line(&["done 20"]).await;
    // Two commits later, since one may have been on its way.
    for id in [30, 40] {
        let before = server.stream(LOGS).await.cached_info().state.last_sequence;
        server.send("jobs", id, &[]).await;
        service.line(&[&format!("done {id}")]).await;
        server.filled(LOGS, before + 1).await;
    }
    service.signal("KILL");
    let _app = server
        .run(|b| {
            _ = b
                .include(handler.on(Server::jobs()))
                .by_key_of(|job: &Job| job.id / 10)
                .partitions(1)
        })
        .await;
    let calls = eventually(async || {
        let calls = handler.seen().into_iter().filter(|it| it.id < 20);
        let calls = Vec::from_iter(calls.map(|it| (it.id, it.attempt)));
        (calls.len() >= 2)
            .then_some(calls)
            .ok_or("too few calls".to_owned())
    });
    assert_eq!(calls.await, [(10, 2), (11, 1)]);
}

#[tokio::test]
async fn it_starts_where_the_durable_stood_and_refuses_another_count() {
    let (server, before) = (Server::with_jobs().await, Scripted::default());
    let app = server
        .run(|b| _ = b.include(before.on(Server::jobs())))
        .await;
    server.send_all("jobs", 0..50, &[]).await;
    server.settled(50).await;
    app.shutdown().await.unwrap();
    server.send_all("jobs", 50..100, &[]).await;
    handle(&server, 50..100).await;
    server.send_all("jobs", 100..150, &[]).await;
    assert_eq!(server.app(shared(&before, 4)).check().await.problems, []);
    let report = server.app(shared(&before, 8)).check().await;
    assert_mentions(&report.problems[0], &["its logs have 4 partitions"]);
    let refusal = server.app(shared(&before, 8)).start().await.err().unwrap();
    assert_mentions(refusal, &["4 partitions", "durable"]);
    handle(&server, 100..150).await;
    assert_eq!(server.workers(|_| true).await.ack_floor.stream_sequence, 50);
}

#[tokio::test]
async fn input_that_expired_unread_and_a_new_stream_are_reported() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    server.send_all("jobs", 0..50, &[]).await;
    handle(&server, 0..50).await;
    server.send_all("jobs", 50..100, &[]).await;
    server.filled("JOBS", 100).await;
    server.api("STREAM.PURGE.JOBS", json!({ "keep": 10 })).await;
    let app = server.run(shared(&handler, 4)).await;
    assert_mentions(
        cause(&app, "before they were read").await,
        &["JOBS", "51 to 90"],
    );
    handler.wait_for(10).await;

    server.api("STREAM.DELETE.JOBS", Value::Null).await;
    server.add_stream("JOBS", "jobs").await;
    server.send_all("jobs", 100..300, &[]).await;
    cause(&app, "was made again").await;
    handler.wait_for(210).await;
    app.shutdown().await.unwrap();
    server.send_all("jobs", 300..310, &[]).await;
    handle(&server, 300..310).await;
    assert_eq!(handler.count(), 210);
}

#[tokio::test]
async fn a_purged_log_is_reported_and_nothing_runs_again() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let app = server.run(shared(&handler, 1)).await;
    server.send_all("jobs", 0..10, &[]).await;
    handler.wait_for(10).await;
    eventually(async || {
        let is_marked = server.stored(LOGS).await.iter().any(|it| it.payload == "1");
        is_marked
            .then_some(())
            .ok_or("the logs have not begun".to_owned())
    })
    .await;
    let log = json!({ "filter": "_CALLBOARD.dead.test~logs.JOBS/workers%200" });
    server.api(&format!("STREAM.PURGE.{LOGS}"), log).await;
    server.send("jobs", 10, &[]).await;
    assert_mentions(cause(&app, "damaged").await, &["partition 0"]);
    assert_eq!(handler.seen().iter().filter(|it| it.id < 10).count(), 10);
}

#[tokio::test]
async fn a_message_that_the_client_cannot_parse_becomes_one_letter() {
    let server = Server::with_jobs().await;
    server.send_all("jobs", 0..5, &[]).await;
    send_raw(&server, b"jobs", SPACED, 99).await;
    server.send_all("jobs", 5..10, &[]).await;
    let handler = Scripted::default();
    let app = server.run(shared(&handler, 4)).await;
    handler.wait_for(10).await;
    server.letters(Server::DEFAULT_STORE, 1).await;
    app.shutdown().await.unwrap();
    server.send_all("jobs", 10..20, &[]).await;
    handle(&server, 10..20).await;
    let letters = server.letters(Server::DEFAULT_STORE, 1).await;
    assert_eq!(
        Vec::from_iter(letters.iter().map(|it| it.fact("cause"))),
        ["undecodable"]
    );
}

#[tokio::test]
async fn check_refuses_a_work_queue_and_core() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let config = json!({ "subjects": ["jobs"], "retention": "workqueue" });
    server.create_stream("JOBS", config).await;
    let report = server.app(shared(&handler, 4)).check().await;
    assert_mentions(
        format!("{report:?}"),
        &["limits retention", "without `partitions`"],
    );
    let on_core = server.app(|b| _ = b.include(handler.on("jobs")).by_key().partitions(4));
    let problems = on_core.check().await.problems;
    assert_eq!(problems.len(), 1, "{problems:?}");
    assert_mentions(&problems[0], &["JetStream"]);
}

#[tokio::test]
async fn a_partition_stays_until_a_call_that_blocked_past_its_timeout_returns() {
    let (server, first, second) = (
        Server::with_jobs().await,
        Scripted::default(),
        Scripted::default(),
    );
    let old = server
        .run(|b| {
            let mount = b
                .include(first.on(Server::jobs()))
                .by_key_of(|job: &Job| job.id);
            mount
                .partitions(2)
                .workers(2)
                .threads(2)
                .timeout(callboard_tests::ms(50));
        })
        .await;
    server.send_all("jobs", 0..1, &[BlockAtGate, Ack]).await;
    cause(&old, "its key waits until the call returns").await;
    let new = server.run(shared(&second, 2)).await;
    owns(&new, 1).await;
    // The other partition goes, and that of the call stays.
    old.subscription("jobs").unwrap().pause();
    server.send_all("jobs", 1..KEYS, &[]).await;
    health(&new, |it| it.counts.acked > 0).await;
    owns(&old, 1).await;
    assert!(!second.ids().contains(&0));
    first.open_gate();
    owns(&new, 2).await;
    second.wait_for(KEYS as usize).await;
    assert!(second.calls().contains(&(0, 2)));
}

#[tokio::test]
async fn an_app_whose_name_gives_the_same_stream_does_not_get_another_s_logs() {
    for node in [Nats::start(), Nats::oldest()] {
        let (server, handler) = (Server::on(node).await.and_jobs().await, Scripted::default());
        let app = |name| {
            let broker = NatsBroker::new(server.url());
            Engine::new(AppInfo::new(name, "1")).with_broker(broker, shared(&handler, 2))
        };
        let first = app("orders.eu").start().await.unwrap();
        owns(&first, 2).await;
        let refusal = app("orders_eu").start().await.err().unwrap();
        assert_mentions(refusal.to_string(), &["the logs of the app \"orders.eu\""]);
    }
}
