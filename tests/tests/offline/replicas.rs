//! Several replicas in `TestApp`, on mounts that the broker shares out.

use std::time::Duration;

use callboard::{
    Outcome, Source,
    prelude::*,
    testing::{Fault, TestApp},
};
use callboard_tests::{Server, ms};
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
