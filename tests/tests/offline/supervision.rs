//! Crashes, wherever they happen, and what repeated ones lead to.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use callboard::{Cause, EventKind, Extract, Outcome, Status, prelude::*};
use callboard_tests::{Job, Logs, Scripted, Step::*, assert_mentions, cause, health, ms};
use futures_util::StreamExt;
use serde::{Deserialize, Deserializer};

use crate::{engine, test_app};

const MINUTE: Duration = Duration::from_secs(60);

/// Names the place where handling it panics.
struct Mine(String);

impl<'de> Deserialize<'de> for Mine {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let place = String::deserialize(deserializer)?;
        assert_ne!(place, "decoder");
        Ok(Self(place))
    }
}

impl std::ops::Drop for Mine {
    fn drop(&mut self) {
        assert!(!self.0.ends_with("drop"));
    }
}

struct Tripwire;

impl<S> Extract<S> for Tripwire {
    fn extract(ctx: &Context<'_, (), S>) -> Result<Self, HandlerOutcome> {
        assert_ne!(ctx.message().payload, "\"extractor\"");
        Ok(Self)
    }
}

#[subscriber("mines")]
async fn step_on(mine: &Mine, _: Tripwire) {
    assert_ne!(mine.0, "before");
    tokio::task::yield_now().await;
    assert_ne!(mine.0, "after");
    match &*mine.0 {
        "payload" => std::panic::panic_any(Mine("drop".into())),
        "cancelled drop" => std::future::pending().await,
        _ => {}
    }
}

#[tokio::test]
async fn a_panic_anywhere_costs_one_attempt_and_the_queue_runs_on_in_order() {
    let neighbour = Scripted::default();
    let app = test_app(|b| {
        b.include(step_on).timeout(MINUTE).max_attempts(1);
        b.include(neighbour.on("jobs"));
    })
    .await;
    let places = [
        "cancelled drop",
        "decoder",
        "extractor",
        "before",
        "after",
        "drop",
        "payload",
    ];
    for place in places {
        app.publish("mines", place).await;
        app.publish("mines", "nowhere").await;
        app.publish_raw("jobs", Job::bytes(0, &[])).await;
    }
    app.advance(MINUTE).await;

    let calls = app.subscription("step_on");
    assert_eq!(
        calls.payloads::<String>(),
        places.map(|place| [place, "nowhere"]).concat()
    );
    assert!(
        calls
            .chunks(2)
            .all(|pair| pair[0].outcome.is_crash() && pair[1].outcome == Outcome::Ack),
        "{calls}"
    );
    assert_eq!((app.dead_letters().len(), neighbour.count()), (7, 7));
    assert!(
        app.health()
            .subscriptions
            .iter()
            .all(|it| it.counts.restarts == 0)
    );
}

/// Rejects each message with the number of calls that this value has seen.
#[derive(Default)]
struct Counter(AtomicU32);

impl Handle<Job> for Counter {
    async fn handle(&self, job: &Job, _: &(), ctx: &mut Context<'_>) -> Result<(), HandlerOutcome> {
        let calls = self.0.fetch_add(1, Relaxed) + 1;
        Scripted::default().handle(job, &(), ctx).await?;
        Err(HandlerOutcome::reject(calls))
    }
}

#[tokio::test]
async fn a_factory_s_handler_is_fresh_after_each_crash() {
    let made = Arc::new(AtomicU32::new(0));
    let counted = made.clone();
    let factory = move || {
        assert_ne!(counted.fetch_add(1, Relaxed), 0, "the first build fails");
        Counter::default()
    };
    let app = test_app(|b| {
        b.include(subscriber_from("jobs", factory).build())
            .name("fresh")
            .timeout(MINUTE)
            .max_attempts(1);
        b.include(subscriber("jobs", Counter::default()).build())
            .name("kept")
            .timeout(MINUTE)
            .max_attempts(1);
    })
    .await;
    for step in [Ack, Ack, Ack, Panic, Ack, Fail, Ack, Hang, Ack] {
        app.publish_raw("jobs", Job::bytes(0, &[step])).await;
    }
    app.advance(MINUTE).await;
    let counts = |name| {
        let calls = app.subscription(name);
        let counts = calls
            .iter()
            .filter(|call| matches!(call.outcome, Outcome::Rejected(_)));
        counts
            .filter_map(|call| call.outcome.error())
            .collect::<String>()
    };
    assert_eq!(
        (counts("fresh"), counts("kept"), made.load(Relaxed)),
        ("12131".into(), "123579".into(), 4)
    );
}

#[tokio::test]
async fn a_budget_counts_distinct_messages_and_then_pauses() {
    let handler = Scripted::default();
    let app = test_app(|b| {
        _ = b
            .include(handler.on("jobs"))
            .backoff(ms(1000))
            .supervision(Supervision::pause_after(2, MINUTE))
    })
    .await;
    let status = || app.health().subscriptions[0].status;
    app.publish_raw("jobs", Job::bytes(1, &[Panic])).await;
    app.advance(ms(30_000)).await;
    app.publish_raw("jobs", Job::bytes(2, &[Panic, Ack])).await;
    assert_eq!((handler.count(), status()), (32, Status::Degraded));
    assert_mentions(
        app.health(),
        &["a message on `jobs` keeps failing (31 attempts)"],
    );

    app.publish_raw("jobs", Job::bytes(3, &[Panic, Ack])).await;
    app.publish_raw("jobs", Job::bytes(4, &[])).await;
    assert_eq!((handler.count(), status()), (33, Status::Paused));
    assert_mentions(app.health(), &["crash budget", "scripted panic"]);

    app.running().subscription("jobs").unwrap().resume();
    app.advance(ms(1000)).await;
    assert_eq!(app.health().subscriptions[0].counts.acked, 3);
}

#[tokio::test]
async fn events_tell_the_story() {
    let app = test_app(|b| _ = b.include(Scripted::default().on("jobs")).max_attempts(1)).await;
    app.publish_raw("jobs", Job::bytes(1, &[Panic])).await;
    app.shutdown().await.unwrap();
    let message = || "a message on `jobs`".to_owned();
    let expected = [
        EventKind::Started,
        EventKind::Crashed {
            cause: "the handler panicked: scripted panic".into(),
            message: message(),
        },
        EventKind::DeadLettered {
            cause: Cause::MaxAttempts,
            message: message(),
        },
        EventKind::Stopped,
    ];
    assert_eq!(
        app.running()
            .events()
            .map(|event| event.kind)
            .collect::<Vec<_>>()
            .await,
        expected
    );
}

#[tokio::test]
async fn a_blocked_thread_stops_neither_health_nor_other_subscriptions() {
    let (broker, handler) = (MemoryBroker::new(), Scripted::default());
    let app = engine().with_broker(broker.clone(), |b| {
        b.include(handler.on("jobs"));
        b.include(handler.on("other")).name("other");
    });
    let app = app.start().await.unwrap();
    broker
        .publish("jobs", Job::bytes(1, &[BlockAtGate]))
        .unwrap();
    assert_mentions(cause(&app, "blocked").await, &["a message on `jobs`"]);
    broker.publish("other", Job::bytes(2, &[])).unwrap();
    handler.wait_for(2).await;
    assert_eq!(app.health().subscription("other").unwrap().causes, [""; 0]);
    handler.open_gate();
    health(&app, |it| it.status == Status::Idle).await;
}

#[tokio::test]
async fn a_storm_of_failures_is_a_few_lines_and_no_payload_is_logged() {
    let logs = Logs::capture();
    let (broker, handler) = (MemoryBroker::new(), Scripted::default());
    let app = engine().with_broker(broker.clone(), |b| {
        _ = b.include(handler.on("jobs")).name("stormy").max_attempts(1)
    });
    let app = app.start().await.unwrap();
    broker.publish("jobs", r#"{"id": "top secret"}"#).unwrap();
    health(&app, |it| it.counts.dead_lettered == 1).await;
    (0..1000).for_each(|id| broker.publish("jobs", Job::bytes(id, &[Fail])).unwrap());
    health(&app, |it| it.counts.dead_lettered == 1001).await;
    logs.line(&["stormy", "more failures"]).await;
    assert!(logs.lines_with("stormy").len() < 25 && logs.lines_with("top secret").is_empty());
}
