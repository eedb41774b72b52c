//! Several handlers on one subscription.

use std::time::Duration;

use callboard::{Cause, Message, Outcome, ReplayOptions, Selection, prelude::*, testing::TestApp};
use callboard_tests::{assert_mentions, ms};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{engine, nats, test_app};

#[derive(Serialize, Deserialize, JsonSchema)]
struct Placed {
    order: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct Paid {
    reference: String,
}

/// Order 1 has to wait.
#[subscriber]
async fn placed(event: &Placed, ctx: &mut Context<'_>) -> Result<Reply<String>, HandlerOutcome> {
    match (event.order, ctx.attempt()) {
        (1, 1) => Err(HandlerOutcome::retry_after(ms(100))),
        (13, _) => panic!("scripted panic"),
        (order, _) => Ok(Reply(format!("placed {order}"))),
    }
}

#[subscriber("not.read")]
async fn paid(event: &Paid) -> Reply<String> {
    Reply(format!("paid {}", event.reference))
}

#[subscriber]
async fn noted(_: &Raw) {}

fn source() -> JetStreamSubject {
    JetStreamSubject::new("orders.>", "ORDERS").durable("saga")
}

fn by_type(kinds: &mut Kinds) {
    (kinds.on_header("ce-type", "placed", placed)).by_key_of(|it: &Placed| it.order);
    (kinds.on_header("ce-type", "paid", paid)).by_key_of(|it: &Paid| it.reference.clone());
}

fn saga(b: &mut Mounts) {
    let mount = b.include_kinds("saga", source(), by_type);
    mount
        .workers(4)
        .max_attempts(2)
        .backoff(ms(1))
        .reply_to("done");
}

async fn send(app: &TestApp, kind: &str, payload: Value) {
    let mut message = Message::new("orders.all", payload.to_string());
    message.headers.insert("Ce-Type", kind);
    app.publish_message(message).await;
}

#[tokio::test]
async fn kinds_share_the_order_of_a_key_and_are_counted_apart() {
    let app = test_app(saga).await;
    for order in [1, 2] {
        send(&app, "placed", json!({ "order": order })).await;
        send(&app, "paid", json!({ "reference": order.to_string() })).await;
    }
    send(&app, "placed", json!({ "order": 13 })).await;
    app.advance(Duration::from_secs(1)).await;
    let done = ["placed 2", "paid 2", "placed 1", "paid 1"];
    app.published("done")
        .assert_payloads(&done.map(String::from));

    let health = app.health().subscriptions.remove(0);
    let counts = health
        .kinds
        .iter()
        .map(|it| (&*it.name, it.acked, it.deferred, it.failed));
    let expected = [("placed", 2, 1, 2), ("paid", 2, 0, 0), ("(other)", 0, 0, 0)];
    assert_eq!(Vec::from_iter(counts), expected);
    assert_mentions(
        app.running().metrics(),
        &[
            r#"callboard_kind_calls_total{subscription="saga",kind="placed",outcome="failed"} 2"#,
            r#"callboard_kind_duration_seconds_count{subscription="saga",kind="paid"} 2"#,
        ],
    );
}

#[tokio::test]
async fn what_matches_no_kind_is_a_dead_letter_unless_it_is_skipped() {
    let app = test_app(saga).await;
    send(&app, "refunded", json!({})).await;
    app.publish("orders.all", &Placed { order: 2 }).await;
    let letters = app.dead_letters();
    assert!(letters.iter().all(|it| it.cause == Cause::Undecodable));
    assert_mentions(
        &letters[0].error,
        &["no handler", "ce-type is \"refunded\""],
    );
    assert_mentions(&letters[1].error, &["no header ce-type"]);

    let app = test_app(|b| {
        let mount = b.include_kinds("saga", source(), |it| by_type(it.skip_others()));
        mount.reply_to("done");
    })
    .await;
    send(&app, "refunded", json!({})).await;
    app.subscription("saga")
        .assert_outcomes(&[Outcome::Dropped]);
    assert!(app.dead_letters().is_empty());
    assert_eq!(app.health().subscriptions[0].kinds[2].discarded, 1);
}

#[tokio::test]
async fn the_first_subject_or_topic_that_matches_chooses() {
    let nats_app = test_app(|b| {
        let mount = b.include_kinds("saga", source(), |kinds| {
            kinds.on_subject("orders.{id}.paid", paid);
            kinds.on_subject("orders.>", noted);
        });
        mount.by_token(1).reply_to("done");
    });
    let pulsar = PulsarBroker::new("pulsar://127.0.0.1:1");
    let pulsar_app = engine().with_broker(pulsar, |b| {
        let source = PulsarSubscription::topics(["payments", "notes"], "saga");
        let mount = b.include_kinds("saga", source, |kinds| {
            kinds.on_subject("persistent://public/default/payments", paid);
            kinds.on_subject("notes", noted);
        });
        mount.reply_to("done");
    });
    for (app, subjects) in [
        (nats_app.await, ["orders.7.paid", "orders.7.packed"]),
        (
            TestApp::start(pulsar_app).await.unwrap(),
            ["payments", "notes"],
        ),
    ] {
        for subject in subjects {
            app.publish(subject, &json!({ "reference": "7" })).await;
        }
        app.subscription("saga")
            .assert_outcomes(&[Outcome::Ack, Outcome::Ack]);
        app.published("done")
            .assert_payloads(&["paid 7".to_owned()]);
    }
}

/// On real threads, where a worker takes runs of messages.
#[tokio::test]
async fn a_backlog_of_mixed_kinds_keeps_its_order_and_a_letter_is_replayed_to_its_kind() {
    let broker = MemoryBroker::new();
    let start = async |kinds: fn(&mut Kinds)| {
        let app = engine().in_memory_only().with_broker(broker.clone(), |b| {
            b.include_kinds("saga", source(), kinds).start_paused();
        });
        app.start().await.unwrap()
    };
    #[subscriber]
    async fn counted(number: &u64, ctx: &mut Context<'_>) {
        static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        assert_eq!(
            *number,
            NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed)
        );
        assert_eq!(ctx.subject().ends_with("third"), number.is_multiple_of(3));
    }
    let app = start(|kinds| {
        kinds.on_subject("orders.third", counted).name("thirds");
        kinds.on_subject("orders.rest", counted).name("rest");
    })
    .await;
    for number in 0..9000 {
        let subject = ["orders.third", "orders.rest"][usize::from(number % 3 != 0)];
        broker.publish(subject, number.to_string()).unwrap();
    }
    broker.publish("orders.new", "").unwrap();
    app.subscription("saga").unwrap().resume();
    let health = callboard_tests::health(&app, |it| it.counts.dead_lettered == 1).await;
    let counts = health
        .kinds
        .iter()
        .map(|it| (it.acked, it.failed, it.rejected));
    assert_eq!(
        Vec::from_iter(counts),
        [(3000, 0, 0), (6000, 0, 0), (0, 0, 1)]
    );
    app.shutdown().await.unwrap();

    let app = start(|kinds| _ = kinds.on_subject("orders.new", noted)).await;
    let (letters, all) = (app.dead_letters(), Selection::default());
    letters
        .replay(all, ReplayOptions::default())
        .finished()
        .await;
    assert!(broker.dead_letters().is_empty());
}

#[tokio::test]
async fn start_up_names_each_mistake_in_the_kinds() {
    #[subscriber]
    async fn pathed(_: &Raw, _: Path<String>) {}

    let app = engine().with_broker(nats(), |b| {
        b.include_kinds("saga", source(), |kinds| {
            by_type(kinds);
            kinds.on_header("CE-TYPE", "paid", noted).name("twice");
            kinds.on_subject("order.paid", noted).name("typo");
            kinds.on_header("", "x", pathed);
        });
        b.include_kinds("empty", "empty", |_| {});
        b.include(noted);
    });
    assert_mentions(
        TestApp::start(app).await.unwrap_err(),
        &[
            "kind `twice`: it would get nothing, since `paid` comes first",
            "kind `typo`: the subject \"order.paid\" is no part of",
            "kind `typo`: it has no key",
            "kind `pathed`: the header name",
            "kind `pathed`: the handler's `Path`",
            "name a destination",
            "`empty`: it has no handler",
            "`noted`: it has no source",
        ],
    );
}

#[test]
fn each_kind_is_a_message_in_asyncapi() {
    let document = engine().with_broker(nats(), saga).asyncapi();
    let messages = &document["channels"]["saga"]["messages"];
    for (kind, schema) in [("placed", "Placed"), ("paid", "Paid")] {
        let message = &messages[kind];
        assert_eq!(message["headers"]["properties"]["ce-type"]["const"], kind);
        assert_eq!(
            message["payload"]["$ref"],
            format!("#/components/schemas/{schema}")
        );
        let reply = &document["channels"]["saga_reply"]["messages"][format!("{kind}_reply")];
        assert_eq!(reply["payload"]["type"], "string");
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Steps(Vec<String>);

#[derive(Serialize, Deserialize)]
struct Deadline;

fn order_saga() -> Engine {
    #[subscriber]
    async fn placed(event: &Placed, mut steps: Entity<Steps>) {
        steps.0.push("placed".into());
        steps.remind("deadline", Duration::from_secs(900), &Deadline);
        let reference = event.order.to_string();
        steps.remind("credit", Duration::from_secs(1800), &Paid { reference });
    }

    #[subscriber]
    async fn paid(_: &Paid, mut steps: Entity<Steps>) -> Reply<String> {
        steps.0.push("paid".into());
        steps.cancel("deadline");
        steps.cancel("credit");
        Reply(steps.0.join(" "))
    }

    #[subscriber]
    async fn overdue(_: &Deadline, mut steps: Entity<Steps>) {
        steps.0.push("overdue".into());
    }

    engine().with_broker(nats(), |b| {
        let mount = b.include_kinds("saga", source(), |kinds| {
            (kinds.on_subject("orders.*.placed", placed)).by_key_of(|it: &Placed| it.order);
            (kinds.on_header("ce-type", "paid", paid)).by_key_of(|it: &Paid| it.reference.clone());
            kinds.on_reminder(overdue);
            kinds.skip_others();
        });
        mount.partitions(4).reply_to("done");
    })
}

#[tokio::test]
async fn kinds_share_an_entity_and_each_reminder_reaches_the_handler_of_its_type() {
    let app = TestApp::start(order_saga()).await.unwrap();
    for order in [1, 2] {
        app.publish("orders.eu.placed", &Placed { order }).await;
    }
    send(&app, "paid", json!({ "reference": "1" })).await;
    let mut imitation = Message::new("orders.all", "null");
    imitation.headers.insert("x-callboard-kind", "overdue");
    app.publish_message(imitation).await;
    app.advance(Duration::from_secs(1)).await;
    assert_eq!(app.health().subscriptions[0].counts.discarded, 1);

    app.restart(order_saga()).await.unwrap();
    app.advance(Duration::from_secs(3600)).await;
    let done = ["placed paid", "placed overdue paid"];
    app.published("done")
        .assert_payloads(&done.map(String::from));
    assert!(app.dead_letters().is_empty());
}
