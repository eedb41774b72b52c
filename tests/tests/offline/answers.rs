//! Answers that are more or less than a `Reply`.

use std::time::Duration;

use callboard::{prelude::*, testing::TestApp};
use callboard_tests::assert_mentions;

use crate::{engine, nats, test_app};

#[subscriber("in")]
async fn even(number: &u8) -> Option<Reply<u8>> {
    number.is_multiple_of(2).then_some(Reply(*number))
}

#[subscriber(JetStreamSubject::new("in", "IN").durable("router"))]
async fn route(to: &String) -> Response<u8> {
    let response = Response::new(1).header("Route", to);
    match to.as_str() {
        "own id" => response.header("Nats-Msg-Id", "mine").to("near"),
        "near" => response.to("near"),
        "far" => response.to(Destination::subject("far").on("other")),
        _ => response,
    }
}

#[tokio::test]
async fn none_is_acknowledged_and_sends_nothing() {
    let app = test_app(|b| _ = b.include(even).reply_to("out")).await;
    app.publish("in", &1).await;
    app.publish("in", &2).await;
    app.published("out").assert_payloads(&[2u8]);
    assert_eq!(app.health().subscriptions[0].counts.acked, 2);
}

#[tokio::test]
async fn a_response_reaches_any_broker_with_its_headers_and_one_id() {
    let app = engine()
        .with_broker(nats(), |b| _ = b.include(route).reply_to("usual"))
        .with_broker(NatsBroker::new("nats://127.0.0.1:2"), |b| {
            b.name_broker("other").defaults().codec(Codec::MessagePack);
        });
    let app = TestApp::start(app).await.unwrap();
    for to in ["near", "far", "usual", "own id"] {
        app.publish("in", to).await;
    }
    let sent = app.published(">");
    assert_eq!(
        Vec::from_iter(sent.iter().map(|it| &*it.subject)),
        ["near", "far", "usual", "near"]
    );
    assert_eq!(
        [&sent[0].payload[..], &sent[1].payload[..]],
        [b"1", b"\x01"]
    );
    assert_eq!(sent[2].headers.get_str("Route"), Some("usual"));
    assert!(sent.iter().all(|it| it.headers.iter().count() == 2));
    assert_eq!(sent[3].headers.get_str("Nats-Msg-Id"), Some("mine"));
}

#[tokio::test]
async fn a_response_with_no_destination_goes_to_the_requester_or_fails() {
    let app = test_app(|b| {
        b.include(route).max_attempts(1);
        b.include(route).name("asked").source("ask");
    })
    .await;
    let answer = app.request::<u8>("ask", "back", Duration::from_secs(1));
    assert_eq!(answer.await, Ok(1));
    app.publish("in", "nowhere").await;
    assert_mentions(&app.dead_letters()[0].error, &["no destination"]);
}
