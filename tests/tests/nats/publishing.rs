//! Publishers, requests, and where a new consumer starts.

use std::time::SystemTime;

use callboard::{Position, prelude::*};
use callboard_tests::{Scripted, Server, assert_mentions, health, ms};
use futures_util::StreamExt;
use test_brokers::Nats;

#[tokio::test]
async fn a_stream_confirms_deduplicates_and_checks_expectations() {
    let server = Server::with_jobs().await;
    let app = server.run(|_| {}).await;
    let (publisher, jobs) = (app.publisher(), Destination::stream("jobs"));
    let first = publisher
        .publish(&jobs, &1)
        .id("a")
        .header("Mixed-Case", "x")
        .await
        .unwrap();
    let again = publisher.publish(&jobs, &1).id("a").await.unwrap();
    assert_eq!(
        (
            first.sequence,
            first.is_duplicate,
            again.sequence,
            again.is_duplicate
        ),
        (Some(1), false, Some(1), true)
    );
    assert_eq!(
        server.stored("JOBS").await[0].headers.get_str("mixed-case"),
        Some("x")
    );

    assert_mentions(
        publisher
            .publish("jobs", &2)
            .expect_last_sequence(7)
            .await
            .unwrap_err(),
        &["wrong last sequence: 1"],
    );
    assert_mentions(
        publisher
            .publish("jobs", &2)
            .expect_stream("OTHER")
            .await
            .unwrap_err(),
        &["expected stream"],
    );
    assert_eq!(
        publisher
            .publish("jobs", &2)
            .expect_last_subject_sequence(1)
            .await
            .unwrap()
            .sequence,
        Some(2)
    );
    assert_mentions(
        publisher
            .publish(Destination::stream("void"), &2)
            .await
            .unwrap_err(),
        &["\"void\"", "no stream"],
    );
}

#[tokio::test]
async fn users_text_is_refused_and_never_spliced() {
    let server = Server::start().await;
    let mut wire = server.client.subscribe("a.>").await.unwrap();
    server.round_trip().await;
    let app = server.run(|_| {}).await;
    let publisher = app.publisher();
    for token in ["b.c", "*", ">", "", "b 0\r\n\r\nPUB a.c"] {
        assert!(
            publisher
                .publish(Destination::subject("a").token(token), &0)
                .await
                .is_err(),
            "{token:?}"
        );
    }
    let send = || publisher.publish("a.b", &0);
    assert_mentions(
        send()
            .header("x", "1\r\nNats-Rollup: all")
            .await
            .unwrap_err(),
        &["line break"],
    );
    assert_mentions(
        send().header("bad name", "1").await.unwrap_err(),
        &["\"bad name\""],
    );
    assert_mentions(send().key("k").await.unwrap_err(), &["no key"]);
    assert_mentions(send().delay(ms(1)).await.unwrap_err(), &["cannot delay"]);
    assert_mentions(
        publisher
            .publish("a.b", &Raw(vec![0; 2 << 20].into()))
            .await
            .unwrap_err(),
        &["max payload"],
    );
    publisher
        .publish(Destination::subject("a").token("ok"), &1)
        .await
        .unwrap();
    assert_eq!(wire.next().await.unwrap().subject.as_str(), "a.ok");
}

#[tokio::test]
async fn a_denied_or_unconnected_publish_is_an_error() {
    let nats = Nats::with_config(
        r#"authorization { users: [{ user: a, password: x, permissions: { publish: { deny: "no" } } }] }"#,
    );
    let broker = NatsBroker::new(format!("nats://a:x@127.0.0.1:{}", nats.port()));
    let app = Engine::new(AppInfo::new("test", "1"))
        .with_broker(broker, |_| {})
        .start()
        .await
        .unwrap();
    let publisher = app.publisher();
    let (denied, stream, allowed) = tokio::join!(
        publisher.publish("no", &0),
        publisher.publish(Destination::stream("no"), &0),
        publisher.publish("yes", &0)
    );
    for error in [
        denied.unwrap_err(),
        stream.unwrap_err(),
        publisher
            .publish("no", &0)
            .request::<u8>(ms(60_000))
            .await
            .unwrap_err(),
    ] {
        assert_mentions(error, &["Permissions Violation"]);
    }
    allowed.unwrap();
    nats.kill();
    assert_mentions(
        publisher.publish("yes", &0).await.unwrap_err(),
        &["not connected"],
    );
}

#[subscriber("double")]
async fn double(number: &u32) -> Reply<u32> {
    Reply(number * 2)
}

#[tokio::test]
async fn a_request_gets_a_typed_answer_or_a_cause() {
    let server = Server::start().await;
    let _silent = server.client.subscribe("silent").await.unwrap();
    server.round_trip().await;
    let app = server.run(|b| _ = b.include(double)).await;
    let ask = |subject| app.publisher().publish(subject, &21);
    assert_eq!(ask("double").request(ms(60_000)).await, Ok(42));
    assert_mentions(
        ask("double")
            .request::<String>(ms(60_000))
            .await
            .unwrap_err(),
        &["answer cannot be read"],
    );
    assert_mentions(
        ask("nobody").request::<u32>(ms(60_000)).await.unwrap_err(),
        &["nothing is subscribed"],
    );
    assert_mentions(
        ask("silent").request::<u32>(ms(50)).await.unwrap_err(),
        &["no answer within 50ms"],
    );
}

#[tokio::test]
async fn a_start_position_applies_to_a_new_consumer_only() {
    let server = Server::with_jobs().await;
    server.send_all("jobs", 1..4, &[]).await;
    callboard_tests::eventually(async || {
        (server.stored("JOBS").await.len() == 3)
            .then_some(())
            .ok_or("not stored".into())
    })
    .await;
    let between = SystemTime::now();
    server
        .jetstream
        .publish("jobs", callboard_tests::Job::bytes(4, &[]))
        .await
        .unwrap()
        .await
        .unwrap();
    let [latest, sequence, time] = [(); 3].map(|()| Scripted::default());
    let start = || {
        server.run(|b| {
            b.include(latest.on(Server::jobs().durable("a").start_at_latest()))
                .name("a");
            b.include(sequence.on(Server::jobs().durable("b").start_at_sequence(3)))
                .name("b");
            b.include(time.on(Server::jobs().durable("c").start_at_time(between)))
                .name("c");
        })
    };
    start().await.shutdown().await.unwrap();
    server.send("jobs", 5, &[]).await;
    let app = start().await;
    health(&app, |it| it.counts.acked == 1).await;
    tokio::join!(sequence.wait_for(3), time.wait_for(2));
    assert_eq!(
        (latest.ids(), sequence.ids(), time.ids()),
        (vec![5], vec![3, 4, 5], vec![4, 5])
    );
}

#[subscriber(Server::jobs())]
async fn describe(_: &Raw, ctx: &mut Context<'_>) -> Reply<(String, u64, u64, u64, u32)> {
    let Position::Stream {
        sequence,
        consumer_sequence,
        pending,
        ..
    } = ctx.message().position
    else {
        panic!("not in a stream")
    };
    Reply((
        ctx.stream().unwrap().into(),
        sequence,
        consumer_sequence,
        pending,
        ctx.attempt(),
    ))
}

#[tokio::test]
async fn a_handler_can_see_where_its_message_is() {
    let server = Server::with_jobs().await;
    let mut seen = server.client.subscribe("seen").await.unwrap();
    for _ in 0..3 {
        server
            .jetstream
            .publish("jobs", "".into())
            .await
            .unwrap()
            .await
            .unwrap();
    }
    let _app = server
        .run(|b| _ = b.include(describe).reply_to("seen"))
        .await;
    assert_eq!(seen.next().await.unwrap().payload, r#"["JOBS",1,1,2,1]"#);
}
