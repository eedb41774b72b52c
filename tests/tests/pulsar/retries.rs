//! Delays and attempts that outlive the process.

use std::time::SystemTime;

use callboard::{Mount, SubscriptionType::*};
use callboard_tests::{Job, Seen, Step::*, cause, ms};
use futures_util::future::join_all;
use pulsar::{Payload, proto::MessageMetadata};

use crate::{java::Java, *};

const HOUR: u64 = 3_600_000;
const TYPES: [SubscriptionType; 4] = [Shared, KeyShared, Failover, Exclusive];

fn calls_of(handler: &Scripted, id: u64) -> Vec<Seen> {
    handler
        .seen()
        .into_iter()
        .filter(|it| it.id == id)
        .collect()
}

#[track_caller]
fn assert_waited(calls: &[Seen], delay: u64) {
    for (pair, attempt) in calls.windows(2).zip(2..) {
        assert_eq!(pair[1].attempt, attempt);
        assert!(pair[1].at - pair[0].at >= ms(delay), "{calls:#?}");
        let [before, after] = [&pair[0], &pair[1]].map(|it| {
            // Properties have no order.
            let headers = it.message.headers.iter();
            let headers = sorted(headers.map(|(k, v)| (k.to_owned(), v.to_owned())).collect());
            it.message
                .clone()
                .with_headers(headers.into_iter().collect())
        });
        assert_eq!(after, before);
    }
}

#[tokio::test]
async fn a_deploy_cuts_no_delay_short_on_any_type_and_runs_only_that_member_again() {
    let (cases, mut java) = (
        TYPES.map(|it| (it, Topic::fresh("deploy"))),
        Java::default(),
    );
    for (_, topic) in &cases {
        let options = "key=k orderingKey=o eventTime=1234 Tenant=acme REAL_TOPIC=elsewhere";
        java.producer(topic, "batch=3")
            .job(0, &[RetryAfter(12_000), Ack], options)
            .job(1, &[], "key=k")
            .job(2, &[RetryAfter(9000), Ack], "key=k");
    }
    java.run();
    join_all(cases.map(async |(kind, topic)| {
        let (handler, source) = (Scripted::default(), topic.source().subscription_type(kind));
        let app = topic.run(&handler, source.clone(), |_| {}).await;
        retried(&app, 2).await;
        app.shutdown().await.unwrap();
        assert_eq!(topic.broker.backlog(&topic.name, Topic::WORKERS), 0);

        let app = topic.run(&handler, source, |_| {}).await;
        acked(&app, 2).await;
        assert_eq!(handler.count(), 5, "{kind:?}");
        assert_waited(&calls_of(&handler, 0), 12_000);
        assert_waited(&calls_of(&handler, 2), 9000);
        topic.retries().backlog_is(0).await;
    }))
    .await;
}

#[tokio::test]
async fn max_attempts_holds_over_a_deploy_after_each_call() {
    let cases = TYPES.into_iter().flat_map(|it| [(it, false), (it, true)]);
    join_all(cases.map(async |(kind, is_keyed)| {
        let (topic, handler) = (Topic::fresh("capped"), Scripted::default());
        let configure = |mount: &mut Mount| {
            mount.max_attempts(4);
            if is_keyed {
                mount.by_header("customer");
            }
        };
        let job = Job::bytes(0, &[Fail, RetryAfter(500)]);
        topic.send_with(&[("customer", "7")], job).await;
        while handler.count() < 4 {
            let source = topic.source().subscription_type(kind);
            let calls = handler.count();
            let app = topic.run(&handler, source, configure).await;
            handler.wait_for(calls + 1).await;
            app.shutdown().await.unwrap();
        }
        let source = topic.source().subscription_type(kind);
        let _app = topic.run(&handler, source, configure).await;
        topic.backlog_is(0).await;
        if !is_keyed {
            topic.retries().backlog_is(0).await;
        }
        assert_eq!(
            handler.calls(),
            [(0, 1), (0, 2), (0, 3), (0, 4)],
            "{kind:?}"
        );
        let [letter] = &topic.dead().letters().await[..] else {
            panic!("not one letter")
        };
        let position = handler.seen()[0].message.position.to_string();
        assert_eq!(letter.fact("position"), position);
        assert!(letter.fact("error").contains("scripted failure"));
        assert_eq!(letter.headers.get_str("RECONSUMETIMES"), None);
    }))
    .await;
}

#[tokio::test]
async fn a_key_waits_through_a_deploy_for_its_retry() {
    join_all(TYPES.map(async |kind| {
        let (topic, handler) = (Topic::fresh("keyed"), Scripted::default());
        let run = || {
            let source = topic.source().subscription_type(kind);
            topic.run(&handler, source, |it| _ = it.by_header("customer"))
        };
        let send = async |id, customer, steps: &[_]| {
            (topic.send_with(&[("customer", customer)], Job::bytes(id, steps))).await;
        };
        send(0, "a", &[RetryAfter(8000), Ack]).await;
        send(1, "a", &[]).await;
        let app = run().await;
        retried(&app, 1).await;
        app.shutdown().await.unwrap();
        send(2, "b", &[]).await;
        acked(&run().await, 3).await;
        let of_a = handler.calls().into_iter().filter(|it| it.0 != 2);
        assert_eq!(Vec::from_iter(of_a), [(0, 1), (0, 2), (1, 1)], "{kind:?}");
        assert_waited(&calls_of(&handler, 0), 8000);
        assert!(topic.retries().stats().is_null());
    }))
    .await;
}

/// The broker stops reading a topic at 50,000 delayed messages that are all in order.
#[tokio::test]
async fn sixty_thousand_waiting_retries_hold_up_neither_fresh_messages_nor_an_earlier_retry() {
    let (topic, handler) = (Topic::fresh("crowd"), Scripted::default());
    topic.send_all(0..60_000, &[RetryAfter(HOUR)], 100).await;
    let app = topic.run(&handler, topic.source(), |_| {}).await;
    topic.backlog_is(0).await;
    topic.send(60_000, &[RetryAfter(2000), Ack]).await;
    retried(&app, 60_001).await;
    app.shutdown().await.unwrap();
    topic.retries().admin("PUT", "/unload", "");

    let app = topic.run(&handler, topic.source(), |_| {}).await;
    topic.send(60_001, &[]).await;
    until("the last calls", || handler.count() == 60_003).await;
    topic.retries().backlog_is(60_000).await;
    healthy(&app).await;
}

#[tokio::test]
async fn a_long_retry_outlives_a_kill_and_java_reads_its_copy() {
    let topic = Topic::fresh("copy");
    topic.retries().admin("PUT", "", "");
    topic.retries().admin("PUT", "/subscription/java", "");
    let mut victim = service(&topic).await;
    topic
        .send(0, &[RetryAfter(1), RetryAfter(11_000), Ack])
        .await;
    topic.backlog_is(0).await;
    victim.signal("KILL");
    victim.exit().await;

    let handler = Scripted::default();
    let app = topic.run(&handler, topic.source(), |_| {}).await;
    let copy = topic
        .retries()
        .get("/examinemessage?initialPosition=latest");
    assert_eq!(copy["id"], 0);
    acked(&app, 1).await;
    assert_eq!(handler.calls(), [(0, 3)]);
    let read = Java::default().read(&topic.retries(), "java").run();
    assert!(read[0].1.contains("11000"));
}

#[tokio::test]
async fn a_retry_that_the_java_client_left_goes_on_with_its_count() {
    let (topic, handler) = (Topic::fresh("java-retry"), Scripted::default());
    Java::default()
        .producer(&topic.retries(), "")
        .job(0, &[], "RECONSUMETIMES=2")
        .run();
    // Java keeps the name that a forwarded message has. The second is of a source with the same retry topic.
    for (id, name) in [(1, "other"), (2, "other-workers")] {
        let headers = [("RECONSUMETIMES", "1"), ("REAL_SUBSCRIPTION", name)];
        topic
            .retries()
            .send_with(&headers, Job::bytes(id, &[]))
            .await;
    }
    let _app = topic.run(&handler, topic.source(), |_| {}).await;
    handler.wait_for(2).await;
    topic.retries().backlog_is(0).await;
    assert_eq!(handler.calls(), [(0, 3), (1, 2)]);
    assert_eq!(*handler.seen()[0].message.subject, topic.name);
}

#[tokio::test]
async fn a_replica_that_stands_by_runs_no_retry() {
    join_all([Failover, Exclusive].map(async |kind| {
        let (topic, handlers) = (
            Topic::fresh("standby"),
            [(); 2].map(|()| Scripted::default()),
        );
        topic.retries().admin("PUT", "", "");
        let mut apps = Vec::new();
        for handler in &handlers {
            let source = topic.source().subscription_type(kind);
            apps.push(topic.run(handler, source, |_| {}).await);
        }
        topic.send_all(0..10, &[RetryAfter(11_000), Ack], 1).await;
        let counts = || sorted(handlers.iter().map(Scripted::count).collect());
        until("all calls", || counts().iter().sum::<usize>() == 20).await;
        assert_eq!(counts(), [0, 20], "{kind:?}");
    }))
    .await;
}

#[tokio::test]
async fn a_pattern_and_single_partitions_get_their_own_retries_back() {
    let (topic, handler) = (Topic::fresh("own"), Scripted::default());
    topic.admin("PUT", "/partitions", "2");
    let sources = [
        PulsarSubscription::pattern(format!("{}.*", topic.name), "all"),
        topic.partition(0).source(),
        topic.partition(1).source(),
    ];
    for index in 0..2 {
        let steps = [RetryAfter(5000), Ack];
        topic.partition(index).send(index.into(), &steps).await;
    }
    for (source, count) in sources.iter().zip([2, 1, 1]) {
        let app = topic.run(&handler, source.clone(), |_| {}).await;
        retried(&app, count).await;
        app.shutdown().await.unwrap();
    }
    for (source, ids) in sources.into_iter().zip([&[0, 1][..], &[0], &[1]]) {
        let handler = Scripted::default();
        let app = topic.run(&handler, source, |_| {}).await;
        acked(&app, ids.len() as u64).await;
        app.shutdown().await.unwrap();
        let expected = Vec::from_iter(ids.iter().map(|id| (*id, 2)));
        assert_eq!(sorted(handler.calls()), expected);
    }
}

#[tokio::test]
async fn a_retry_topic_that_refuses_leaves_retries_here_until_it_is_mended() {
    let (topic, handler) = (Topic::fresh("refusing"), Scripted::default());
    topic.retries().admin("PUT", "", "");
    topic.retries().admin("POST", "/terminate", "");
    let app = topic.run(&handler, topic.source(), |_| {}).await;
    topic.send(0, &[RetryAfter(HOUR)]).await;
    topic.send(1, &[]).await;
    cause(&app, &topic.retries().name).await;
    topic.backlog_is(1).await;
    topic.retries().admin("DELETE", "?force=true", "");
    topic.backlog_is(0).await;
    topic.retries().backlog_is(1).await;
    healthy(&app).await;
    assert_eq!(handler.calls(), [(0, 1), (1, 1)]);
}

#[tokio::test]
async fn a_published_delay_is_honoured_on_every_type_and_costs_no_attempt() {
    join_all(TYPES.map(async |kind| {
        let (topic, handler) = (Topic::fresh("delayed"), Scripted::default());
        let source = topic.source().subscription_type(kind);
        let app = topic.run(&handler, source, |_| {}).await;
        let (start, now) = (
            tokio::time::Instant::now(),
            SystemTime::UNIX_EPOCH.elapsed(),
        );
        let now = now.unwrap().as_millis() as u64 + 1;
        let entries = [(0, HOUR), (1, 2000)].map(|(id, delay)| Payload {
            metadata: MessageMetadata {
                deliver_at_time: Some((now + delay) as i64),
                ..Default::default()
            },
            data: Job::bytes(id, &[]).into(),
        });
        topic.send_entries(entries).await;
        acked(&app, 1).await;
        assert_eq!(handler.calls(), [(1, 1)], "{kind:?}");
        assert!(handler.seen()[0].at - start >= ms(2000), "{kind:?}");
        // Only there does the broker hold it back itself.
        topic
            .backlog_is(matches!(kind, Shared | KeyShared).into())
            .await;
    }))
    .await;
}
