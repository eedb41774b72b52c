//! A Failover subscription whose active consumer changes.

use callboard_tests::Step::{self, *};

use crate::*;

/// With two replicas, each is active on one of the partitions.
fn partitioned() -> (Topic<'static>, PulsarSubscription) {
    let topic = Topic::fresh("failover");
    topic.admin("PUT", "/partitions", "2");
    let source = topic.source().subscription_type(SubscriptionType::Failover);
    (topic, source)
}

/// Starts the first replica, and returns once it has run a job of each partition.
async fn run_both(
    topic: &Topic<'_>,
    source: PulsarSubscription,
    handler: &Scripted,
    steps: &[Step],
) -> RunningApp {
    let app = topic.run(handler, source, |_| {}).await;
    for index in 0..2 {
        topic.partition(index).send(index.into(), steps).await;
    }
    handler.wait_for(2).await;
    app
}

#[tokio::test]
async fn a_waiting_retry_keeps_its_delay_and_attempt_when_its_partition_moves() {
    let ((topic, source), handler) = (partitioned(), Scripted::default());
    let _first = run_both(&topic, source.clone(), &handler, &[RetryAfter(5000), Ack]).await;
    topic.backlog_is(0).await;
    let _second = topic.run(&handler, source, |_| {}).await;
    topic.retries().backlog_is(0).await;
    assert_eq!(sorted(handler.calls()), [(0, 1), (0, 2), (1, 1), (1, 2)]);
    assert!(handler.seen()[2].at - handler.seen()[0].at >= callboard_tests::ms(5000));
}

#[tokio::test]
async fn a_retry_that_could_not_move_runs_again_when_its_partition_comes_back() {
    let (topic, source) = partitioned();
    topic.retries().admin("PUT", "", "");
    topic.retries().admin("POST", "/terminate", "");
    let (first, second) = (Scripted::default(), Scripted::default());
    let _first = run_both(&topic, source.clone(), &first, &[RetryNever]).await;
    let replica = topic.run(&second, source, |_| {}).await;
    let moved = second.wait_for(1).await[0].id;
    replica.shutdown().await.unwrap();
    first.wait_for(3).await;
    assert_eq!(first.calls()[2..], [(moved, 1)]);
}
