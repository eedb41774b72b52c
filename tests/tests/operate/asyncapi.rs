//! The AsyncAPI document, judged by the official parser.

use callboard::prelude::*;
use callboard_tests::{Job, Scripted};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{replay::engine, web::node};

#[derive(Deserialize, Serialize, JsonSchema)]
struct Order {
    id: u64,
    parts: Vec<Order>,
    note: Option<String>,
}

#[derive(Serialize, JsonSchema)]
enum Quote {
    Cents(u64),
}

#[subscriber(CoreSubject::new("quotes").queue_group("quoters"))]
async fn quote(order: &Order) -> Result<Reply<Quote>, &'static str> {
    Ok(Reply(Quote::Cents(order.id)))
}

#[subscriber(JetStreamSubject::new("orders.{eu}.*", "ORDERS").durable("archive"))]
async fn archive(_: &[Order]) {}

/// Neither of its types has a schema.
#[subscriber(PulsarSubscription::topics(["eu", "us"], "echo"))]
async fn echo(job: &Job) -> Reply<Job> {
    Reply(job.clone())
}

#[tokio::test]
async fn the_document_is_valid_and_has_the_schemas_that_exist() {
    let app = engine()
        .with_broker(NatsBroker::new("nats://127.0.0.1:4222"), |b| {
            b.include(quote);
            b.include(archive).codec(Codec::Cbor);
            b.include(Scripted::default().on("jobs"))
                .name("odd jobs/1")
                .schema::<u8>();
        })
        .with_broker(PulsarBroker::new("pulsar://127.0.0.1:6650"), |b| {
            b.include(echo).reply_to(Destination::subject("echoes"));
        });
    let document = app.asyncapi();
    let message = |name: &str| &document["channels"][name]["messages"][name];
    let order = json!({ "$ref": "#/components/schemas/Order" });
    assert_eq!(message("quote")["payload"], order);
    assert_eq!(
        *message("archive"),
        json!({ "payload": order, "contentType": "application/cbor" })
    );
    assert_eq!(
        message("quote_reply")["payload"]["$ref"],
        "#/components/schemas/Quote"
    );
    assert_eq!(message("odd_jobs_1")["payload"]["maximum"], 255);
    assert_eq!(*message("echo"), json!({}));
    assert_eq!(document["channels"]["echo_2"]["address"], "us");
    assert_eq!(
        document["channels"]["echo_reply"]["servers"][0]["$ref"],
        "#/servers/nats"
    );
    assert_eq!(
        document["components"]["schemas"]["Order"]["required"],
        json!(["id", "parts"])
    );
    node(&["asyncapi.js", &document.to_string(), "5"]).await;
}
