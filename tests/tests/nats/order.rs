//! Key order on a durable without partitions: replicas, deploys, kills and lost deliveries.

use callboard::prelude::*;
use callboard_tests::{
    Job, Process, Scripted, Seen, Server, Step::*, assert_mentions, cause, health, healthy, ms,
};
use serde_json::json;
use test_brokers::Proxy;

/// Far longer than a test's patience, so that nothing comes back because a lease ran out.
const HOUR: u64 = 3_600_000;

fn keyed(handler: &Scripted, key: fn(&Job) -> u64) -> impl FnOnce(&mut Mounts) {
    move |b| {
        let mount = b.include(handler.on(Server::jobs().ack_wait(ms(HOUR))));
        mount.by_key_of(key).workers(8);
    }
}

fn tens(job: &Job) -> u64 {
    job.id / 10
}

async fn owner(app: &RunningApp) {
    health(app, |it| it.partitions.iter().any(|it| it.is_here)).await;
}

async fn standing_by(app: &RunningApp) {
    let says_so = |news: &String| news.contains("standing by");
    health(app, |it| it.is_ready && it.news.iter().any(says_so)).await;
}

/// Asserts that each of `count` ids ran once, in order among those with the same rest by `keys`.
#[track_caller]
pub(crate) fn assert_once_in_order(seen: &[Seen], count: u64, keys: u64) {
    for key in 0..keys {
        let ids = seen.iter().map(|it| it.id).filter(|id| id % keys == key);
        assert_eq!(
            Vec::from_iter(ids),
            Vec::from_iter((key..count).step_by(keys as usize))
        );
    }
}

#[tokio::test]
async fn three_replicas_keep_order_through_deploys_and_pauses_on_each_retention() {
    let each = ["limits", "interest", "workqueue"].map(async |retention| {
        let (server, handler) = (Server::start().await, Scripted::default());
        let config = json!({ "subjects": ["jobs"], "retention": retention });
        server.create_stream("JOBS", config).await;
        let start = || server.run(keyed(&handler, |job| job.id % 24));
        let first = start().await;
        owner(&first).await;
        let others = [start().await, start().await];
        standing_by(&others[0]).await;
        standing_by(&others[1]).await;
        server.send_all("jobs", 0..3000, &[Sleep(2)]).await;
        handler.wait_for(500).await;
        first.shutdown().await.unwrap();
        handler.wait_for(handler.count().min(2500) + 500).await;
        let works = |app: &&RunningApp| app.health().subscriptions[0].partitions[0].is_here;
        let second = others.iter().find(works).unwrap();
        second.subscription("jobs").unwrap().pause();
        standing_by(second).await;
        server.settled(3000).await;
        assert_once_in_order(&handler.seen(), 3000, 24);
    });
    futures_util::future::join_all(each).await;
}

#[tokio::test]
async fn a_waiting_retry_holds_up_its_key_alone_through_deploys_and_keeps_its_attempts() {
    for durable in [json!({}), json!({ "max_deliver": 2 })] {
        let (server, handler) = (Server::with_jobs().await, Scripted::default());
        server.add_workers(durable.clone()).await;
        let app = server.run(keyed(&handler, tens)).await;
        server.send("jobs", 10, &[RetryAfter(4000), Ack]).await;
        health(&app, |it| it.counts.retried == 1).await;
        app.shutdown().await.unwrap();
        server.send("jobs", 11, &[]).await;
        server.send("jobs", 20, &[]).await;
        let _app = server.run(keyed(&handler, tens)).await;
        server.settled(3).await;
        let mut seen = handler.seen();
        seen.retain(|it| it.id < 20);
        let calls = Vec::from_iter(seen.iter().map(|it| (it.id, it.attempt)));
        assert_eq!(calls, [(10, 1), (10, 2), (11, 1)], "{durable}");
        assert!(seen[1].at - seen[0].at >= ms(3980));
        // Only the mark on the durable is left.
        callboard_tests::eventually(async || {
            match server.stored("CALLBOARD_NOTES_test").await.len() {
                1 => Ok(()),
                count => Err(format!("{count} notes")),
            }
        })
        .await;
    }
}

async fn service(server: &Server) -> Process {
    let (url, hour) = (server.url(), HOUR.to_string());
    let variables = [
        ("SOURCE", "jetstream"),
        ("URL", &url),
        ("ACK_WAIT", &hour),
        ("IDS_PER_KEY", "10"),
        ("WORKERS", "4"),
    ];
    Process::service(env!("CARGO_BIN_EXE_service"), &variables).await
}

#[tokio::test]
async fn a_standby_takes_over_from_an_owner_that_is_killed_or_frozen() {
    let each = ["KILL", "STOP"].map(async |signal| {
        let (server, handler) = (Server::with_jobs().await, Scripted::default());
        let first = service(&server).await;
        server.send("jobs", 10, &[RetryAfter(HOUR)]).await;
        server.send("jobs", 11, &[]).await;
        server.send("jobs", 20, &[Hang, Ack]).await;
        server.send("jobs", 21, &[]).await;
        first.line(&["call 20"]).await;
        server.filled("CALLBOARD_NOTES_test", 2).await;
        let second = server.run(keyed(&handler, tens)).await;
        standing_by(&second).await;
        first.signal(signal);
        server.send("jobs", 22, &[]).await;
        let state = health(&second, |it| it.counts.acked == 3 && it.parked == 1).await;
        assert_eq!(
            (handler.ids(), state.counts.order_breaks),
            (vec![20, 21, 22], 0)
        );
        if signal == "STOP" {
            first.signal("CONT");
            first.line(&["standing by"]).await;
            server.send("jobs", 23, &[]).await;
            health(&second, |it| it.counts.acked == 4).await;
            assert_eq!(
                first
                    .lines()
                    .iter()
                    .filter(|it| it.starts_with("call"))
                    .count(),
                2
            );
            assert_eq!(handler.ids(), [20, 21, 22, 23]);
        }
    });
    futures_util::future::join_all(each).await;
}

#[tokio::test]
async fn deliveries_that_a_cut_link_loses_keep_their_places() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let proxy = Proxy::start(server.port());
    let broker = NatsBroker::new(format!("nats://127.0.0.1:{}", proxy.port()));
    let app = server
        .engine()
        .with_broker(broker, keyed(&handler, |job| job.id % 24));
    let app = app.start().await.unwrap();
    for round in 0..3 {
        let start = round * 2000;
        server.send_all("jobs", start..start + 1000, &[]).await;
        server.settled(start + 1000).await;
        let before = server
            .workers(|it| it.num_waiting == 1)
            .await
            .delivered
            .consumer_sequence;
        proxy.swallow();
        server
            .send_all("jobs", start + 1000..start + 2000, &[])
            .await;
        server
            .workers(|it| it.delivered.consumer_sequence > before)
            .await;
        proxy.restore();
        proxy.cut();
        // Acknowledgements are lost too.
        handler.wait_for(start as usize + 1200).await;
        proxy.cut();
    }
    server.settled(6000).await;
    assert_once_in_order(&handler.seen(), 6000, 24);
    assert_eq!(app.health().subscriptions[0].counts.order_breaks, 0);
}

#[tokio::test]
async fn elections_reorder_nothing() {
    let (server, handler) = (Server::cluster().await, Scripted::default());
    let _app = server.run(keyed(&handler, |job| job.id % 24)).await;
    server.send_all("jobs", 0..3000, &[Sleep(2)]).await;
    for calls in [500, 1500] {
        handler.wait_for(calls).await;
        server
            .api("CONSUMER.LEADER.STEPDOWN.JOBS.workers", json!(null))
            .await;
    }
    server.settled(3000).await;
    assert_once_in_order(&handler.seen(), 3000, 24);
}

#[tokio::test]
async fn a_replica_without_leases_has_nothing_taken_from_it_and_shows_in_health() {
    let (server, old, new) = (
        Server::with_jobs().await,
        Scripted::default(),
        Scripted::default(),
    );
    let source = Server::jobs().ack_wait(ms(HOUR));
    let first = server
        .run(|b| _ = b.include(old.on(source)).workers(2))
        .await;
    server.send("jobs", 10, &[Gate]).await;
    old.wait_for(1).await;
    let second = server.run(keyed(&new, tens)).await;
    cause(&second, "another reader").await;
    old.open_gate();
    first.shutdown().await.unwrap();
    healthy(&second).await;
    server.send("jobs", 11, &[]).await;
    server.settled(2).await;
    assert_eq!((old.ids(), new.ids()), (vec![10], vec![11]));
}

#[tokio::test]
async fn ten_thousand_behind_one_key_stop_no_other() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    server.send("jobs", 0, &[RetryAfter(HOUR)]).await;
    server.send_all("jobs", 1..10_001, &[]).await;
    for _ in 0..2 {
        let app = server.run(keyed(&handler, |job| job.id / 10_000)).await;
        health(&app, |it| it.parked == 9999 && handler.count() == 2).await;
        app.shutdown().await.unwrap();
    }
    assert_eq!(handler.ids(), [0, 10_000]);
}

#[tokio::test]
async fn a_role_that_may_keep_no_notes_or_leases_does_not_start() {
    for (denied, words) in [
        ("$JS.API.STREAM.PURGE.>", "due times of its retries"),
        ("_CALLBOARD.dead.test~channels.>", "needs a lease"),
    ] {
        let (server, broker) =
            Server::restricted(&format!("{{ publish: {{ deny: [{denied:?}] }} }}")).await;
        let handler = Scripted::default();
        let app = server.engine().with_broker(broker, keyed(&handler, tens));
        assert_mentions(app.start().await.unwrap_err(), &["`jobs`", words]);
    }
}

#[tokio::test]
async fn the_check_says_that_a_queue_group_keeps_no_order() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let source = CoreSubject::new("jobs").queue_group("workers");
    let app = server.app(|b| _ = b.include(handler.on(source)).by_key());
    assert_mentions(
        format!("{:?}", app.check().await),
        &["queue group", "only while there is one"],
    );
}
