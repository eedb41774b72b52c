//! What a deploy leaves at the broker.

use callboard_tests::{Job, Step::*};

use crate::*;

#[tokio::test]
async fn a_message_that_only_waited_through_three_deploys_keeps_its_attempts() {
    let (topic, handler) = (Topic::fresh("deploys"), Scripted::default());
    // A consumer that stays keeps the broker's counts alive, so a raised one would show.
    let stays = topic
        .run(&Scripted::default(), topic.source(), |_| {})
        .await;
    topic.send_all(100..110, &[Hang], 10).await;
    health(&stays, |it| it.queued == 9).await;
    stays.subscription("jobs").unwrap().pause();

    topic.send_all(0..3, &[AwaitStop], 3).await;
    topic.send_all(3..5, &[], 1).await;
    for deploy in 0..3 {
        let app = topic
            .run(&handler, topic.source(), |it| _ = it.max_attempts(1))
            .await;
        health(&app, |it| it.running == 1 && (it.queued > 0)).await;
        app.shutdown().await.unwrap();
        assert_eq!(handler.count(), deploy + 1);
    }
    let app = topic
        .run(&handler, topic.source(), |it| _ = it.max_attempts(1))
        .await;
    acked(&app, 2).await;
    assert_eq!(handler.calls(), Vec::from_iter((0..5).map(|id| (id, 1))));
}

#[tokio::test]
async fn sigterm_flushes_acks_and_gives_back_the_rest() {
    let topic = Topic::fresh("sigterm");
    let mut service = service(&topic).await;
    topic.send_all(0..500, &[], 1).await;
    let jobs = [RetryAfter(3_600_000), AwaitStop, Ack];
    let jobs = (500..).zip(jobs).map(|(id, step)| Job::bytes(id, &[step]));
    topic.send_payloads(jobs, 3).await;
    service.line(&["call 501"]).await;
    service.terminate().await;
    assert_eq!(topic.broker.backlog(&topic.name, Topic::WORKERS), 1);
    assert_eq!(
        topic.stats()["subscriptions"]["workers"]["consumers"][0],
        serde_json::Value::Null
    );

    let handler = Scripted::default();
    let app = topic.run(&handler, topic.source(), |_| {}).await;
    acked(&app, 1).await;
    assert_eq!(handler.calls(), [(502, 1)]);
    topic.retries().backlog_is(1).await;
}
