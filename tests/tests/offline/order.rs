//! Key order without partitions: several replicas in `TestApp`, blocked calls, replies and restarts.

use callboard::{
    Source,
    prelude::*,
    testing::{Fault, TestApp},
};
use callboard_tests::{Job, Scripted, Server, Step, Step::*, cause, health, ms};

use crate::{engine, nats};

const HOUR: u64 = 3_600_000;

/// Ids 10 to 19 share a key, and so on.
fn app(source: impl Into<Source>, handler: &Scripted) -> Engine {
    engine().with_broker(nats(), |b| {
        (b.include(handler.on(source)).workers(4)).by_key_of(|job: &Job| job.id / 10);
    })
}

async fn send(test: &TestApp, id: u64, steps: &[Step]) {
    test.publish_raw("jobs", Job::bytes(id, steps)).await;
}

#[tokio::test]
async fn a_key_waits_for_its_retry_however_its_owner_goes() {
    for how in ["shutdown", "kill", "freeze", "pause", "disconnect"] {
        let [first, second] = [(); 2].map(|()| Scripted::default());
        let test = TestApp::start(app(Server::jobs(), &first)).await.unwrap();
        let standby = test
            .add_replica(app(Server::jobs(), &second))
            .await
            .unwrap();
        send(&test, 10, &[RetryAfter(HOUR), Ack]).await;
        send(&test, 11, &[]).await;
        let waiting = standby.health().subscriptions.remove(0);
        assert!(waiting.is_ready && waiting.news.unwrap().contains("standing by"));

        let owner = test.replica(0);
        match how {
            "shutdown" => owner.shutdown().await.unwrap(),
            "kill" => owner.kill().await,
            "freeze" => owner.freeze().await,
            "pause" => owner.running().subscription("jobs").unwrap().pause(),
            _ => owner.disconnect(ms(20_000)).await,
        }
        test.advance(ms(30_000)).await;
        send(&test, 20, &[]).await;
        assert_eq!(second.ids(), [20], "{how}");
        test.advance(ms(HOUR - 31_000)).await;
        assert_eq!(second.ids(), [20], "{how}");
        test.advance(ms(2000)).await;
        assert_eq!(
            (first.ids(), second.ids()),
            (vec![10], vec![20, 10, 11]),
            "{how}"
        );

        // The first no longer waits for what the second has finished.
        match how {
            "freeze" => owner.thaw().await,
            "pause" => owner.running().subscription("jobs").unwrap().resume(),
            "disconnect" => {}
            _ => continue,
        }
        standby.shutdown().await.unwrap();
        test.advance(ms(10_000)).await;
        send(&test, 12, &[]).await;
        assert_eq!(first.ids(), [10, 12], "{how}");
    }
}

#[tokio::test]
async fn the_next_owner_begins_only_when_a_running_call_has_ended() {
    let [first, second] = [(); 2].map(|()| Scripted::default());
    let test = TestApp::start(app(Server::jobs(), &first)).await.unwrap();
    test.add_replica(app(Server::jobs(), &second))
        .await
        .unwrap();
    send(&test, 10, &[Sleep(20_000)]).await;
    send(&test, 11, &[]).await;
    test.running().subscription("jobs").unwrap().pause();
    test.advance(ms(19_000)).await;
    assert_eq!(second.count(), 0);
    test.advance(ms(2000)).await;
    assert_eq!((first.ids(), second.ids()), (vec![10], vec![11]));
}

#[tokio::test]
async fn on_core_a_key_waits_for_its_retry_through_a_restart() {
    let handler = Scripted::default();
    let test = TestApp::start(app("jobs", &handler)).await.unwrap();
    send(&test, 10, &[RetryAfter(HOUR), Ack]).await;
    send(&test, 11, &[]).await;
    for id in [12, 13] {
        test.restart(app("jobs", &handler)).await.unwrap();
        send(&test, id, &[]).await;
    }
    test.advance(ms(HOUR - 5000)).await;
    assert_eq!(handler.ids(), [10]);
    test.advance(ms(6000)).await;
    assert_eq!(
        handler.calls(),
        [(10, 1), (10, 2), (11, 1), (12, 1), (13, 1)]
    );
}

#[tokio::test]
async fn a_long_call_leaves_the_mailbox_to_other_keys() {
    let handler = Scripted::default();
    let app = engine().with_broker(nats(), |b| {
        let mount = b.include(handler.on(Server::jobs()));
        mount
            .workers(2)
            .mailbox(2)
            .by_key_of(|job: &Job| job.id / 10);
    });
    let test = TestApp::start(app).await.unwrap();
    for id in 10..=20 {
        send(&test, id, if id == 10 { &[Gate] } else { &[] }).await;
    }
    test.advance(ms(5000)).await;
    assert_eq!(handler.ids(), [10, 20]);
}

#[subscriber(Server::jobs())]
async fn echo(id: &u64) -> Reply<u64> {
    Reply(*id)
}

#[tokio::test]
async fn a_refused_reply_is_overtaken_by_other_keys_only() {
    let app = engine().with_broker(nats(), |b| {
        (b.include(echo).reply_to(Destination::stream("out"))).by_key_of(|id: &u64| id / 10);
    });
    let test = TestApp::start(app).await.unwrap();
    let tuner = test.running().subscription("echo").unwrap();
    tuner.pause();
    for id in [10, 11, 12, 20] {
        test.publish("jobs", &id).await;
    }
    test.inject(Fault::RefusedPublish, "out");
    tuner.resume();
    test.advance(ms(60_000)).await;
    assert_eq!(test.published("out").payloads::<u64>(), [20, 10, 11, 12]);
    assert_eq!(tuner.snapshot().counts.order_breaks, 0);
}

#[tokio::test]
async fn a_call_that_blocks_past_its_timeout_holds_its_key_until_it_returns() {
    let (broker, handler) = (MemoryBroker::new(), Scripted::default());
    let app = engine().with_broker(broker.clone(), |b| {
        let mount = b
            .include(handler.on("jobs"))
            .by_key_of(|job: &Job| job.id / 10);
        mount.threads(2).timeout(ms(200)).backoff(ms(1));
    });
    let app = app.start().await.unwrap();
    let send = |id, steps: &[Step]| broker.publish("jobs", Job::bytes(id, steps)).unwrap();
    send(10, &[BlockAtGate, Ack]);
    send(11, &[]);
    cause(&app, "its key waits until the call returns").await;
    send(20, &[]);
    health(&app, |it| it.counts.acked == 1 && it.parked == 2).await;
    assert_eq!(handler.ids(), [10, 20]);
    handler.open_gate();
    health(&app, |it| it.counts.acked == 3).await;
    assert_eq!(handler.calls(), [(10, 1), (20, 1), (10, 2), (11, 1)]);
}
