//! Producer batches, which the broker stores and counts as one entry.

use callboard_tests::{Job, Step::*, ms};

use crate::{java::Java, *};

#[tokio::test]
async fn a_crash_in_the_second_of_ten_loses_none() {
    let (topic, mut java) = (Topic::fresh("crash"), Java::default());
    java.producer(&topic, "batch=10");
    (0..10).for_each(|id| _ = java.job(id, &[if id == 1 { Gate } else { Ack }], ""));
    java.run();

    let mut victim = service(&topic).await;
    victim.line(&["call 1"]).await;
    let unacked = || topic.stats()["subscriptions"]["workers"]["unackedMessages"].clone();
    until("the first member's ack", || unacked() == 9).await;
    victim.signal("KILL");
    victim.exit().await;
    topic.backlog_is(1).await;

    let handler = Scripted::default();
    handler.open_gate();
    let app = topic.run(&handler, topic.source(), |_| {}).await;
    topic.backlog_is(0).await;
    // The broker's `ack_set` leaves out the member that had finished.
    assert_eq!(handler.calls(), Vec::from_iter((1..10).map(|id| (id, 1))));
    topic.send_all(10..20, &[], 1).await;
    acked(&app, 19).await;
}

#[tokio::test]
async fn a_retry_or_a_timeout_reruns_that_member_alone() {
    let (topic, handler) = (Topic::fresh("members"), Scripted::default());
    let steps: [&[_]; 6] = [
        &[],
        &[RetryAfter(100), Ack],
        &[Reject],
        &[],
        &[RetryAfter(1), Hang, Ack],
        &[],
    ];
    let jobs = (0..).zip(steps).map(|(id, steps)| Job::bytes(id, steps));
    topic.send_payloads(jobs, 3).await;
    let source = topic.source().ack_timeout(ms(500));
    let _app = topic.run(&handler, source, |_| {}).await;
    topic.backlog_is(0).await;
    let firsts = (0..6).map(|id| (id, 1));
    let expected = sorted(firsts.chain([(1, 2), (4, 2), (4, 3)]).collect());
    assert_eq!(sorted(handler.calls()), expected);
    let [letter] = &topic.dead().letters().await[..] else {
        panic!("not one letter")
    };
    assert_eq!(letter.payload, Job::bytes(2, &[Reject]));
}

#[tokio::test]
async fn a_timeout_keeps_the_order_of_a_key_within_a_batch() {
    let (topic, handler) = (Topic::fresh("ordered"), Scripted::default());
    Java::default()
        .producer(&topic, "batch=3")
        .job(0, &[Hang, RetryAfter(3_600_000), Ack], "key=k")
        .job(1, &[], "key=k")
        .job(2, &[], "key=k")
        .run();
    let source = topic.source().ack_timeout(ms(300));
    let _app = topic
        .run(&handler, source, |it| _ = it.workers(4).by_key())
        .await;
    topic.backlog_is(0).await;
    assert_eq!(handler.calls(), [(0, 1), (0, 2), (0, 3), (1, 1), (2, 1)]);
}

#[tokio::test]
async fn replicas_share_a_backlog_and_handle_nothing_twice() {
    let topic = Topic::fresh("sharing");
    let handlers = [(); 4].map(|()| Scripted::default());
    let mut apps = Vec::new();
    for handler in &handlers {
        apps.push(topic.run(handler, topic.source(), |_| {}).await);
    }
    topic.send_all(0..2000, &[Sleep(2)], 10).await;
    topic.backlog_is(0).await;
    let ids = handlers.iter().flat_map(Scripted::ids).collect();
    assert_eq!(sorted(ids), Vec::from_iter(0..2000));
    assert!(handlers.iter().all(|it| it.count() >= 100));
}
