//! Schemas, both ways against the Java client.

use std::sync::Arc;

use apache_avro::AvroSchema;
use callboard::{Avro, KeyValue, Payload, Proto, ReplayOptions, Schema, Selection};
use callboard_tests::assert_mentions;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    java::Java,
    producers::{publishing, under},
    *,
};

/// As Java's `V1.Order`.
#[derive(Clone, Debug, PartialEq, AvroSchema, Deserialize, Serialize)]
struct Order {
    cents: i64,
    id: String,
}

/// Java's `V2.Order` has put `bonus` before `cents`.
#[derive(Clone, Debug, PartialEq, AvroSchema, Deserialize, Serialize)]
#[serde(rename = "Order")]
struct NewOrder {
    #[avro(default = "5")]
    bonus: i64,
    cents: i64,
    id: String,
}

const OLD: &str = r#"{"cents":1999,"id":"a"}"#;
const NEW: &str = r#"{"bonus":250,"cents":1999,"id":"a"}"#;
const ENFORCED: [(&str, &str); 1] = [("schemaValidationEnforced", "true")];

fn order() -> Order {
    Order {
        cents: 1999,
        id: "a".to_owned(),
    }
}

type Versioned<T> = Vec<(T, Option<u64>)>;

/// Notes each value with its schema version, and ends as it is told to.
struct Collect<T>(Arc<Mutex<Versioned<T>>>, fn(usize) -> HandlerOutcome);

impl<T: Payload + Clone + Send + Sync + 'static> Handle<T> for Collect<T> {
    async fn handle(&self, value: &T, _: &(), ctx: &mut Context<'_>) -> Result<(), HandlerOutcome> {
        let version = ctx
            .message()
            .details
            .as_ref()
            .and_then(|it| it.schema_version);
        let mut seen = self.0.lock();
        seen.push((value.clone(), version));
        Err(self.1(seen.len()))
    }
}

impl<T: Payload + Clone + Send + Sync + 'static> Collect<T> {
    async fn start(
        source: PulsarSubscription,
        outcome: fn(usize) -> HandlerOutcome,
        letters: Option<&Topic<'_>>,
    ) -> (Self, RunningApp) {
        let (seen, broker) = (
            Arc::default(),
            PulsarBroker::new(test_brokers::Pulsar::shared().url()),
        );
        let app = Engine::new(AppInfo::new("test", "1")).with_broker(broker, |b| {
            let mount = b.include(subscriber(source, Self(Arc::clone(&seen), outcome)).build());
            letters.inspect(|it| _ = mount.dead_letter(&it.name));
        });
        (Self(seen, outcome), app.start().await.unwrap())
    }

    async fn first(&self, count: usize) -> Versioned<T> {
        until("that many values", || self.0.lock().len() >= count).await;
        self.0.lock().clone()
    }

    async fn read(topic: &Topic<'_>, count: usize) -> Versioned<T> {
        let source = PulsarSubscription::new(&topic.name, format!("r{}", fastrand::u64(..)));
        let (seen, _app) = Self::start(source, |_| HandlerOutcome::ack(), None).await;
        seen.first(count).await
    }
}

fn values(java: &Java) -> Vec<String> {
    java.run().into_iter().map(|(_, value)| value).collect()
}

#[tokio::test]
async fn what_java_wrote_is_read_with_its_writers_schema() {
    let [topic, inline, separated] = ["avro", "inline", "separated"].map(Topic::fresh);
    Java::default()
        .producer(&topic, "schema=v1")
        .send(Some(OLD), "")
        .producer(&topic, "schema=v2 batch=2 compression=LZ4")
        .send(Some(NEW), "")
        .send(Some(NEW), "")
        .producer(&topic, "schema=v2 chunk=200")
        .send(
            Some(&NEW.replace("\"a\"", &format!("{:?}", "a".repeat(500)))),
            "",
        )
        .producer(&inline, "schema=inline")
        .send(Some(&format!("123 {NEW}")), "")
        .producer(&separated, "schema=separated")
        .send(Some(&format!("7 {NEW}")), "")
        .send(Some("8"), "")
        .run();
    let old = Collect::<Avro<Order>>::read(&topic, 4).await;
    let old = Vec::from_iter(
        old.iter()
            .map(|(it, version)| (it.cents, it.id.len(), version.unwrap())),
    );
    assert_eq!(
        old,
        [(1999, 1, 0), (1999, 1, 1), (1999, 1, 1), (1999, 500, 1)]
    );
    let new = Collect::<Avro<NewOrder>>::read(&topic, 4).await;
    assert_eq!(
        Vec::from_iter(new.iter().map(|(it, _)| it.bonus)),
        [5, 250, 250, 250]
    );

    let pair = Collect::<KeyValue<String, Avro<Order>>>::read(&inline, 1)
        .await
        .remove(0)
        .0;
    assert_eq!((&*pair.key, pair.value), ("123", Some(Avro(order()))));
    let pairs = Collect::<KeyValue<i64, Avro<Order>>>::read(&separated, 2).await;
    let pairs = Vec::from_iter(pairs.into_iter().map(|(it, _)| (it.key, it.value)));
    assert_eq!(pairs, [(7, Some(Avro(order()))), (8, None)]);

    // A version that the broker no longer has is never guessed at.
    let path = format!(
        "/admin/v2/schemas/public/default/{}/schema?force=true",
        topic.name
    );
    assert_eq!(topic.broker.admin("DELETE", &path, "").0, 200);
    let (_, app) =
        Collect::<Avro<Order>>::start(topic.source(), |_| HandlerOutcome::ack(), None).await;
    dead_lettered(&app, 4).await;
    assert_mentions(
        topic.dead().letters().await[1].fact("error"),
        &["version 1"],
    );
}

#[derive(Clone, PartialEq, prost14::Message)]
#[prost(prost_path = "prost14")]
struct Price {
    #[prost(int64, tag = "1")]
    cents: i64,
}

/// What `protoc` makes of a `shop.proto` with `message Price { int64 cents = 1; }`.
const DESCRIPTORS: &[u8] = b"\n\x32\n\nshop.proto\x12\x04shop\x22\x16\n\x05Price\x12\x0d\n\x05cents\x18\x01\x20\x01\x28\x03\x62\x06proto3";

#[subscriber("unused")]
async fn upgrade(order: &Avro<Order>) -> Reply<Avro<NewOrder>> {
    let Order { cents, id } = order.0.clone();
    Reply(Avro(NewOrder {
        bonus: 250,
        cents,
        id,
    }))
}

#[tokio::test]
async fn java_reads_what_we_declare_where_schemas_are_enforced() {
    let avro = under("declared", &ENFORCED);
    let [json, protobuf] = ["-json", "-protobuf"].map(|it| avro.with_suffix(it));
    let broker = || PulsarBroker::new(avro.broker.url());
    let app = publishing(broker()).await;
    let (publisher, to) = (app.publisher(), |topic: &Topic| {
        Destination::topic(&*topic.name)
    });
    publisher.publish(to(&avro), &Avro(order())).await.unwrap();
    let as_json = to(&json).schema(Schema::json_of::<Order>());
    publisher.publish(&as_json, &order()).await.unwrap();
    let as_protobuf =
        to(&protobuf).schema(Schema::protobuf(DESCRIPTORS, "shop.proto", "shop.Price"));
    publisher
        .publish(&as_protobuf, &Proto(Price { cents: 1999 }))
        .await
        .unwrap();

    for (refused, cause) in [
        (publisher.publish(to(&avro), &order()), "without a schema"),
        (publisher.publish(to(&avro), &Avro(7)), "IncompatibleSchema"),
        (
            publisher.publish(to(&json).schema(Schema::json("{}")), &1),
            "Invalid schema",
        ),
        (publisher.publish(&as_protobuf, &order()), "ProtobufNative"),
        (
            publisher.publish(&as_json, &Proto(Price { cents: 1 })),
            "Json",
        ),
    ] {
        assert_mentions(refused.await.expect_err(cause), &[cause]);
    }

    let relay = Engine::new(AppInfo::new("relay", "1")).with_broker(broker(), |b| {
        b.include(upgrade).reply_to(&*avro.name);
    });
    let relay = relay.start().await.unwrap();
    publisher.publish("unused", &Avro(order())).await.unwrap();
    acked(&relay, 1).await;
    let mut java = Java::default();
    java.print(&avro, "v1", 2)
        .print(&avro, "auto", 2)
        .print(&json, "json", 1)
        .print(&protobuf, "auto", 1);
    let expected = [
        (0, OLD),
        (1, OLD),
        (0, OLD),
        (1, NEW),
        (0, OLD),
        (0, r#"{"cents":1999}"#),
    ];
    assert_eq!(
        values(&java),
        expected.map(|(version, value)| format!("{version} {value}"))
    );
}

#[tokio::test]
async fn letters_carry_their_sources_schema_and_version() {
    let topic = under("carried", &ENFORCED);
    let (taken, app) = (
        topic.with_suffix("-taken"),
        publishing(PulsarBroker::new(topic.broker.url())).await,
    );
    app.publisher()
        .publish(&*taken.name, &Avro(7))
        .await
        .unwrap();
    // Before the topic has a schema, it takes anything.
    topic.send_with(&[], "no Avro").await;
    Java::default()
        .producer(&topic, "schema=v1")
        .send(Some(OLD), "")
        .producer(&topic, "schema=v2")
        .send(Some(NEW), "")
        .run();
    let [old, new] = [0, 1].map(|version| (Avro(order()), Some(version)));

    // The newer one is the first letter with a schema. One topic has a schema that refuses both.
    for (name, letters) in [("workers", None), ("others", Some(&taken))] {
        let outcome = |call| match call {
            2 => HandlerOutcome::reject("not yet"),
            _ => HandlerOutcome::ack(),
        };
        let source = PulsarSubscription::new(&topic.name, name);
        let (seen, app) = Collect::<Avro<Order>>::start(source, outcome, letters).await;
        dead_lettered(&app, 2).await;
        if letters.is_none() {
            let kept = topic.dead().kept().await;
            assert_eq!(
                Vec::from_iter(kept.iter().map(|it| it.metadata.schema_version())),
                [&[][..], &1_u64.to_be_bytes()]
            );
            assert_eq!(
                values(Java::default().print(&topic.dead(), "v2 skip=1", 1)),
                [format!("1 {NEW}")]
            );
        }
        let replay = (app.dead_letters()).replay(Selection::default(), ReplayOptions::default());
        assert_eq!(replay.finished().await.succeeded, 1);
        assert_eq!(seen.first(3).await, [old.clone(), new.clone(), new.clone()]);
    }
}

#[tokio::test]
async fn a_retry_copy_carries_its_sources_schema_and_version() {
    let topic = under("copied", &ENFORCED);
    let app = publishing(PulsarBroker::new(topic.broker.url())).await;
    let (cents, id) = (1999, "a".to_owned());
    let new = Avro(NewOrder {
        bonus: 250,
        cents,
        id,
    });
    app.publisher()
        .publish(&*topic.name, &Avro(order()))
        .await
        .unwrap();
    app.publisher().publish(&*topic.name, &new).await.unwrap();
    let outcome = |call| match call {
        2 => HandlerOutcome::retry_after(callboard_tests::ms(3000)),
        _ => HandlerOutcome::ack(),
    };
    let (_, app) = Collect::<Avro<Order>>::start(topic.source(), outcome, None).await;
    health(&app, |it| it.counts.retried == 1).await;
    app.shutdown().await.unwrap();
    topic.backlog_is(0).await;
    let (seen, _app) = Collect::<Avro<Order>>::start(topic.source(), outcome, None).await;
    assert_eq!(seen.first(1).await, [(Avro(order()), Some(1))]);
}
