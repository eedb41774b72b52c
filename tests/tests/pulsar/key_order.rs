//! Key order through a change of owner.

use callboard::Mount;
use callboard_tests::{Job, Step::*, assert_mentions, cause};
use futures_util::future::join_all;
use test_brokers::Proxy;

use crate::*;

const HOUR: u64 = 3_600_000;

/// Ids 10 to 19 share a key, and so on.
fn keyed(mount: &mut Mount) {
    mount.by_key_of(|job: &Job| job.id / 10).workers(4);
}

#[tokio::test]
async fn a_standby_takes_over_a_waiting_key_from_an_owner_that_is_killed_or_stopped() {
    join_all(["KILL", "TERM"].map(async |signal| {
        let (topic, handler) = (Topic::fresh("owner"), Scripted::default());
        let url = topic.broker.url();
        let variables = [
            ("SOURCE", "pulsar"),
            ("URL", &url),
            ("TOPIC", &topic.name),
            ("IDS_PER_KEY", "10"),
        ];
        let first = Process::service(env!("CARGO_BIN_EXE_service"), &variables).await;
        topic.send(10, &[RetryAfter(HOUR)]).await;
        topic.send(11, &[]).await;
        first.line(&["call 10"]).await;
        let notes = topic.with_suffix("-workers-callboard-notes");
        until("no note", || {
            notes.stats()["msgInCounter"].as_u64() >= Some(2)
        })
        .await;
        assert_eq!(
            topic.stats()["subscriptions"]["workers"]["type"],
            "Failover"
        );
        let second = topic.run(&handler, topic.source(), keyed).await;
        first.signal(signal);
        health(&second, |it| it.parked == 1).await;
        topic.send(20, &[]).await;
        acked(&second, 1).await;
        assert_eq!(handler.ids(), [20]);
    }))
    .await;
}

#[tokio::test]
async fn an_owner_that_is_cut_off_or_paused_starts_nothing_that_the_next_one_has() {
    let kinds = [SubscriptionType::Failover, SubscriptionType::Exclusive];
    let cases = kinds
        .into_iter()
        .flat_map(|kind| [(kind, true), (kind, false)]);
    join_all(cases.map(async |(kind, is_cut)| {
        let (topic, first, second) = (
            Topic::fresh("owner"),
            Scripted::default(),
            Scripted::default(),
        );
        let (source, proxy) = (
            topic.source().subscription_type(kind),
            Proxy::start(topic.broker.port()),
        );
        let broker = PulsarBroker::new(format!("pulsar://127.0.0.1:{}", proxy.port()));
        let owner = Engine::new(AppInfo::new("test", "1"))
            .with_broker(broker, |b| keyed(b.include(first.on(source.clone()))));
        let owner = owner.start().await.unwrap();
        topic.send(10, &[RetryAfter(6000), Ack]).await;
        topic.send(11, &[]).await;
        health(&owner, |it| it.parked == 1 && it.counts.retried == 1).await;
        let notes = topic.with_suffix("-workers-callboard-notes");
        until("no note", || {
            notes.stats()["msgInCounter"].as_u64() >= Some(2)
        })
        .await;
        let tuner = owner.subscription("jobs").unwrap();
        if is_cut {
            proxy.swallow();
            proxy.cut();
        } else {
            tuner.pause();
        }
        let next = topic.run(&second, source, keyed).await;
        acked(&next, 2).await;
        assert_eq!(
            (first.calls(), second.calls()),
            (vec![(10, 1)], vec![(10, 2), (11, 1)])
        );
        assert!(second.seen()[0].at - first.seen()[0].at >= callboard_tests::ms(6000));

        // The first no longer waits for what the second has finished.
        next.shutdown().await.unwrap();
        proxy.restore();
        proxy.cut();
        tuner.resume();
        topic.send(12, &[]).await;
        acked(&owner, 1).await;
        assert_eq!(first.ids(), [10, 12]);
    }))
    .await;
}

#[tokio::test]
async fn unloads_keep_order() {
    let (topic, handler) = (Topic::fresh("unloaded"), Scripted::default());
    topic.send_all(0..1500, &[Sleep(2)], 10).await;
    let by_rest = |it: &mut Mount| _ = it.by_key_of(|job: &Job| job.id % 7).workers(4);
    let _app = topic.run(&handler, topic.source(), by_rest).await;
    for calls in [300, 800] {
        handler.wait_for(calls).await;
        topic.admin("PUT", "/unload", "");
    }
    topic.backlog_is(0).await;
    let mut next = Vec::from_iter(0..7);
    for id in handler.ids() {
        let next = &mut next[id as usize % 7];
        assert!(id <= *next, "{id} ran before {next}");
        *next = id + 7;
    }
    assert!(next.iter().all(|it| *it >= 1500));
}

#[tokio::test]
async fn a_keyed_mount_is_ready_while_it_waits_for_shared_consumers_to_leave() {
    let (topic, old, new) = (
        Topic::fresh("upgraded"),
        Scripted::default(),
        Scripted::default(),
    );
    let shared = topic.source().subscription_type(SubscriptionType::Shared);
    let broker = PulsarBroker::new(topic.broker.url());
    let checked = Engine::new(AppInfo::new("test", "1"))
        .with_broker(broker, |b| keyed(b.include(old.on(shared.clone()))));
    assert_mentions(
        format!("{:?}", checked.check().await),
        &["Shared", "only while there is one"],
    );

    let first = topic.run(&old, shared, keyed).await;
    let second = topic.run(&new, topic.source(), keyed).await;
    cause(&second, "consumers of another type").await;
    assert!(second.health().subscriptions[0].is_ready);
    first.shutdown().await.unwrap();
    topic.send(10, &[]).await;
    acked(&second, 1).await;
    healthy(&second).await;
}
