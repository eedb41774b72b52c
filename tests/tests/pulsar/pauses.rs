//! What a paused replica leaves to the others.

use callboard_tests::{Step::*, ms};

use crate::*;

/// Waits until this many consumers hold messages or may be sent some.
async fn consumers_are(topic: &Topic<'_>, count: usize) {
    let is_met = || {
        let stats = topic.stats();
        let all = stats["subscriptions"][Topic::WORKERS]["consumers"].as_array();
        let all = all.into_iter().flatten();
        all.filter(|it| it["availablePermits"] != 0 || it["unackedMessages"] != 0)
            .count()
            == count
    };
    until("that many consumers", is_met).await;
}

#[tokio::test]
async fn open_permits_bring_a_paused_replica_nothing() {
    let (topic, [paused, other]) = (Topic::fresh("idle"), [(); 2].map(|()| Scripted::default()));
    let app = topic
        .run(&paused, topic.source(), |it| _ = it.workers(8))
        .await;
    consumers_are(&topic, 1).await;
    app.subscription("jobs").unwrap().pause();
    consumers_are(&topic, 0).await;
    let second = topic.run(&other, topic.source(), |_| {}).await;
    topic.send_all(0..20, &[], 1).await;
    acked(&second, 20).await;
    let state = health(&app, |_| true).await;
    assert!(state.is_ready && state.counts.received == 0, "{state:?}");

    second.shutdown().await.unwrap();
    app.subscription("jobs").unwrap().resume();
    topic.send(20, &[]).await;
    assert_eq!(paused.wait_for(1).await[0].id, 20);
}

#[tokio::test]
async fn the_queue_goes_to_another_replica_while_a_call_still_runs() {
    let (topic, [paused, other]) = (Topic::fresh("busy"), [(); 2].map(|()| Scripted::default()));
    let app = topic.run(&paused, topic.source(), |_| {}).await;
    topic.send(0, &[Gate]).await;
    topic.send(1, &[]).await;
    health(&app, |it| it.running == 1 && it.queued == 1).await;
    app.subscription("jobs").unwrap().pause();
    let second = topic.run(&other, topic.source(), |_| {}).await;
    acked(&second, 1).await;
    paused.open_gate();
    topic.backlog_is(0).await;
    assert_eq!((paused.ids(), other.ids()), (vec![0], vec![1]));
}

#[tokio::test]
async fn pauses_cost_no_attempt_no_delay_and_no_finished_part_of_a_batch() {
    let (topic, handler) = (Topic::fresh("again"), Scripted::default());
    let app = topic
        .run(&handler, topic.source(), |it| _ = it.max_attempts(2))
        .await;
    let jobs = [&[][..], &[RetryAfter(3000), Ack], &[Gate], &[]];
    let jobs = (0..)
        .zip(jobs)
        .map(|(id, steps)| callboard_tests::Job::bytes(id, steps));
    topic.send_payloads(jobs, 4).await;
    handler.wait_for(3).await;
    let tuner = app.subscription("jobs").unwrap();
    for _ in 0..2 {
        tuner.pause();
        handler.open_gate();
        consumers_are(&topic, 0).await;
        tuner.resume();
        consumers_are(&topic, 1).await;
    }
    acked(&app, 4).await;
    topic.backlog_is(0).await;
    let calls = sorted(handler.calls());
    assert_eq!(calls, [(0, 1), (1, 1), (1, 2), (2, 1), (3, 1)]);
    let times = Vec::from_iter(
        handler
            .seen()
            .iter()
            .filter(|it| it.id == 1)
            .map(|it| it.at),
    );
    assert!(times[1] - times[0] >= ms(3000));
}
