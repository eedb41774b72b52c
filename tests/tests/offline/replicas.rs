//! Several replicas in `TestApp`, on mounts that the broker shares out.

use std::time::Duration;

use callboard::{
    Outcome, Source, SubscriptionType,
    prelude::*,
    testing::{Fault, TestApp},
};
use callboard_tests::{Job, Scripted, Server, Step, ms};
use tokio::time::sleep;

use crate::{engine, nats};

const SECOND: Duration = Duration::from_secs(1);

#[subscriber("jobs")]
async fn work(seconds: &u32) -> Reply<u32> {
    sleep(SECOND * *seconds).await;
    Reply(*seconds)
}

fn app(source: impl Into<Source>) -> Engine {
    engine().with_broker(nats(), |b| {
        (b.include(work).source(source)).reply_to(Destination::stream("done"));
    })
}

/// Replica 0 has a call of ten seconds, and replica 1 none.
async fn one_busy_and_one_idle() -> TestApp {
    let test = TestApp::start(app(Server::jobs())).await.unwrap();
    test.publish("jobs", &10).await;
    test.add_replica(app(Server::jobs())).await.unwrap();
    test
}

/// Each call's replica, attempt and end.
fn calls(test: &TestApp) -> Vec<(usize, u32, u64)> {
    let calls = test.subscription("work");
    Vec::from_iter(
        calls
            .iter()
            .map(|it| (it.replica, it.attempt, it.at.as_secs())),
    )
}

#[tokio::test]
async fn a_killed_replica_s_message_goes_to_another_after_ack_wait() {
    let test = one_busy_and_one_idle().await;
    test.replica(0).kill().await;
    test.advance(SECOND * 100).await;
    assert_eq!(calls(&test), [(1, 2, 40)]);
    test.published("done").assert_count(1);
    assert_eq!(test.replicas().len(), 1);
    assert!(test.health().is_healthy());

    test.replica(0).restart(app(Server::jobs())).await.unwrap();
    assert_eq!(test.replicas().len(), 2);
    test.shutdown().await.unwrap();
    assert!(test.replicas().is_empty());
}

#[tokio::test]
async fn a_short_freeze_only_delays_a_call_and_a_long_one_repeats_it() {
    for (frozen, expected) in [(20, &[(0, 1, 20)][..]), (50, &[(1, 2, 40), (0, 1, 50)])] {
        let test = one_busy_and_one_idle().await;
        test.replica(0).freeze().await;
        test.advance(SECOND * frozen).await;
        test.replica(0).thaw().await;
        test.advance(SECOND * 100).await;
        assert_eq!(calls(&test), expected);
    }
}

#[tokio::test]
async fn a_clean_stop_finishes_its_call_and_a_cut_link_leaves_the_work_to_others() {
    let test = one_busy_and_one_idle().await;
    test.replica(0).shutdown().await.unwrap();
    test.add_replica(app(Server::jobs())).await.unwrap();
    test.replica(1).disconnect(SECOND * 60).await;
    test.publish("jobs", &1).await;
    test.advance(SECOND * 100).await;
    assert_eq!(calls(&test), [(0, 1, 10), (2, 1, 11)]);
}

#[tokio::test]
async fn a_reply_whose_receipt_is_lost_is_stored_once() {
    let test = TestApp::start(app(Server::jobs())).await.unwrap();
    test.inject(Fault::LostReceipt, "done");
    test.publish("jobs", &0).await;
    test.advance(ms(60_000)).await;
    assert_eq!(
        test.subscription("work").last().unwrap().outcome,
        Outcome::Ack
    );
    assert!(test.history().contains("LostReceipt"));
    test.published("done").assert_count(1);
}

#[tokio::test]
async fn a_replica_that_shuts_down_leaves_its_core_retries_to_another() {
    let handler = Scripted::default();
    let source = || CoreSubject::new("jobs").queue_group("all");
    let app = || engine().with_broker(nats(), |b| _ = b.include(handler.on(source())));
    let test = TestApp::start(app()).await.unwrap();
    test.publish_raw(
        "jobs",
        Job::bytes(1, &[Step::RetryAfter(60_000), Step::Ack]),
    )
    .await;
    test.add_replica(app()).await.unwrap();
    test.replica(0).shutdown().await.unwrap();
    test.advance(SECOND * 61).await;
    assert_eq!(handler.calls(), [(1, 1), (1, 2)]);
}

#[tokio::test]
async fn key_shared_keeps_a_key_in_order_over_replicas() {
    let source =
        PulsarSubscription::new("jobs", "workers").subscription_type(SubscriptionType::KeyShared);
    let app = || {
        engine().with_broker(PulsarBroker::new("pulsar://127.0.0.1:1"), |b| {
            let mount = b.include(work).source(source.clone()).reply_to("done");
            mount.by_key_of(|_: &u32| 7).mailbox(1);
        })
    };
    let test = TestApp::start(app()).await.unwrap();
    test.add_replica(app()).await.unwrap();
    for _ in 0..6 {
        test.publish("jobs", &10).await;
    }
    test.advance(SECOND * 100).await;
    let ends = Vec::from_iter(calls(&test).iter().map(|it| it.2));
    assert_eq!(ends, [10, 20, 30, 40, 50, 60]);
}
