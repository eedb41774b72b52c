//! A keyed mount whose topics move between healthy replicas, or between brokers.

use bytes::Bytes;
use callboard::Mount;
use callboard_tests::{Job, Step::*, cause, health};
use futures_util::future::join_all;
use test_brokers::Proxy;

use crate::*;

const HOUR: u64 = 3_600_000;

/// Ids 10 to 19 share a key, and so on.
fn keyed(mount: &mut Mount) {
    mount.by_key_of(|job: &Job| job.id / 10).workers(4);
}

/// Two replicas get one partition each.
fn partitioned() -> Topic<'static> {
    let topic = Topic::fresh("moved");
    topic.admin("PUT", "/partitions", "2");
    topic
}

#[tokio::test]
async fn a_replica_that_joins_waits_for_the_calls_that_run() {
    join_all([Gate, BlockAtGate].map(async |step| {
        let (topic, first, second) = (partitioned(), Scripted::default(), Scripted::default());
        let on_threads =
            |it: &mut Mount| _ = it.by_key_of(|job: &Job| job.id / 10).workers(2).threads(2);
        let _old = topic.run(&first, topic.source(), on_threads).await;
        for (index, id) in [(0, 10), (1, 20)] {
            topic.partition(index).send(id, &[step]).await;
            topic.partition(index).send(id + 1, &[]).await;
            first.wait_for(index as usize + 1).await;
        }
        let new = topic.run(&second, topic.source(), keyed).await;
        cause(&new, "begins once the calls of its last owner have ended").await;
        assert!(new.health().subscriptions[0].is_ready);
        assert_eq!(second.count(), 0);
        first.open_gate();
        acked(&new, 1).await;
        first.wait_for(3).await;
        healthy(&new).await;
        assert_eq!(
            sorted([first.ids(), second.ids()].concat()),
            [10, 11, 20, 21]
        );
    }))
    .await;
}

#[tokio::test]
async fn deploys_under_traffic_run_each_message_once_and_in_order() {
    let (topic, handler) = (partitioned(), Scripted::default());
    let by_rest = |it: &mut Mount| _ = it.by_key_of(|job: &Job| job.id % 14).workers(3);
    let _lasting = topic.run(&handler, topic.source(), by_rest).await;
    let mut sent = 0;
    let mut send_more = async || {
        for index in 0..2 {
            let ids = (sent..sent + 100).filter(|id| id % 2 == index);
            let jobs = ids.map(|id| Job::bytes(id, &[Sleep(1 + id % 14)]));
            topic.partition(index as u32).send_payloads(jobs, 10).await;
        }
        sent += 100;
        handler.wait_for(sent as usize - 80).await;
        sent
    };
    let mut total = 0;
    // One leaves at once, within the broker's delay, and the others once they have worked.
    for wanted in [50, 0, 50] {
        let passing = topic.run(&handler, topic.source(), by_rest).await;
        total = send_more().await;
        while passing.health().subscriptions[0].counts.acked < wanted {
            total = send_more().await;
        }
        passing.shutdown().await.unwrap();
        total = total.max(send_more().await);
    }
    handler.wait_for(total as usize).await;
    for index in 0..2 {
        topic.partition(index).backlog_is(0).await;
    }
    let mut ids = handler.ids();
    ids.sort_by_key(|id| id % 14);
    let mut expected = Vec::from_iter(0..total);
    expected.sort_by_key(|id| id % 14);
    assert_eq!(ids, expected);
}

#[tokio::test]
async fn a_standby_is_ready_and_says_so() {
    let kinds = [SubscriptionType::Failover, SubscriptionType::Exclusive];
    join_all(kinds.map(async |kind| {
        let (topic, handler) = (Topic::fresh("standby"), Scripted::default());
        let mut apps = Vec::new();
        for _ in 0..2 {
            let source = topic.source().subscription_type(kind);
            apps.push(topic.run(&handler, source, keyed).await);
        }
        let stands_by = |app: &RunningApp| {
            let health = &app.health().subscriptions[0];
            let news = health.news.as_ref();
            health.is_ready && news.is_some_and(|it| it.contains("standing by"))
        };
        let is_one = || apps.iter().filter(|it| stands_by(it)).count() == 1;
        topic.send(10, &[]).await;
        topic.backlog_is(0).await;
        until("no one standby", is_one).await;
        apps.sort_by_key(stands_by);
        apps.remove(0).shutdown().await.unwrap();
        topic.send(11, &[]).await;
        acked(&apps[0], 1).await;
        until("still standing by", || !stands_by(&apps[0])).await;
    }))
    .await;
}

#[tokio::test]
async fn an_owner_with_no_room_to_read_starts_nothing_once_the_broker_is_silent() {
    let (topic, first, second) = (
        Topic::fresh("full"),
        Scripted::default(),
        Scripted::default(),
    );
    let proxy = Proxy::start(topic.broker.port());
    let broker = PulsarBroker::new(format!("pulsar://127.0.0.1:{}", proxy.port()));
    let owner = Engine::new(AppInfo::new("test", "1")).with_broker(broker, |b| {
        let mount = b.include(first.on(topic.source()));
        mount
            .by_key_of(|_: &Job| 0)
            .workers(64)
            .mailbox_bytes(300_000);
    });
    let owner = owner.start().await.unwrap();
    topic.send(0, &[Gate]).await;
    let padded = |id| Bytes::from([&Job::bytes(id, &[])[..], &[b' '; 100_000]].concat());
    topic.send_payloads((1..50).map(padded), 1).await;
    health(&owner, |it| it.parked >= 3).await;

    proxy.swallow();
    health(&owner, |it| it.parked == 0).await;
    first.open_gate();
    second.open_gate();
    proxy.cut();
    let next = topic.run(&second, topic.source(), keyed).await;
    acked(&next, 50).await;
    assert_eq!(first.ids(), [0]);
}

/// 10 is finished in a batch that 20 holds up, and 11 is acknowledged behind that.
async fn pass_a_batch(
    topic: &Topic<'_>,
    handler: &Scripted,
    source: PulsarSubscription,
) -> RunningApp {
    let app = topic.run(handler, source, keyed).await;
    let batch = [Job::bytes(10, &[]), Job::bytes(20, &[RetryAfter(HOUR)])];
    topic.send_payloads(batch, 2).await;
    retried(&app, 1).await;
    topic.send(11, &[]).await;
    topic.backlog_is(1).await;
    app
}

#[tokio::test]
async fn what_the_broker_forgets_of_a_batch_does_not_run_behind_later_messages() {
    let kinds = [SubscriptionType::Failover, SubscriptionType::Exclusive];
    let cases = kinds.into_iter().flat_map(|it| [(it, true), (it, false)]);
    join_all(cases.map(async |(kind, is_stopped)| {
        let (topic, handler) = (Topic::fresh("forgotten"), Scripted::default());
        let source = topic.source().subscription_type(kind);
        let app = pass_a_batch(&topic, &handler, source.clone()).await;
        let _app = if is_stopped {
            app.shutdown().await.unwrap();
            topic.admin("PUT", "/unload", "");
            topic.run(&handler, source, keyed).await
        } else {
            topic.admin("PUT", "/unload", "");
            app
        };
        topic.send(12, &[]).await;
        until("12 has not run", || handler.ids().contains(&12)).await;
        assert_eq!(handler.ids(), [10, 20, 11, 12]);
    }))
    .await;
}

#[tokio::test]
async fn a_reset_runs_again_what_a_note_has_as_finished() {
    let (topic, handler) = (Topic::fresh("noted-reset"), Scripted::default());
    let app = pass_a_batch(&topic, &handler, topic.source()).await;
    app.shutdown().await.unwrap();
    topic.admin("POST", "/subscription/workers/resetcursor/0", "");
    let _app = topic.run(&handler, topic.source(), keyed).await;
    handler.wait_for(5).await;
    assert_eq!(handler.ids(), [10, 20, 11, 10, 11]);
}
