//! What `retry_after` means on JetStream and on Core.

use callboard::prelude::*;
use callboard_tests::{Job, Scripted, Server, Step::*, assert_mentions, health, ms};
use futures_util::StreamExt;

#[tokio::test]
async fn on_jetstream_the_delay_rides_the_nak_and_nothing_is_published() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let mut acks = server.client.subscribe("$JS.ACK.>").await.unwrap();
    let _app = server
        .run(|b| _ = b.include(handler.on(Server::jobs())))
        .await;
    server.send("jobs", 1, &[RetryAfter(400), Ack]).await;

    assert_eq!(server.settled(1).await.delivered.consumer_sequence, 2);
    let nak = loop {
        let ack = acks.next().await.unwrap();
        if ack.payload != "+WPI" {
            break ack.payload;
        }
    };
    assert_eq!(nak, r#"-NAK {"delay":400000000}"#);
    assert_eq!(server.stored("JOBS").await.len(), 1);
    let seen = handler.seen();
    assert_eq!(handler.calls(), [(1, 1), (1, 2)]);
    assert!(seen[1].at - seen[0].at >= ms(400));
    assert_eq!(seen[1].message.position.to_string(), "1");
    assert_eq!(seen[1].message.headers, seen[0].message.headers);
    assert!(matches!(
        seen[1].message.position,
        callboard::Position::Stream {
            consumer_sequence: 2,
            ..
        }
    ));
}

#[tokio::test]
async fn on_a_durable_the_delayed_message_survives_a_restart() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let start = async || {
        server
            .app(|b| _ = b.include(handler.on(Server::jobs())))
            .in_memory_only()
            .start()
            .await
            .unwrap()
    };
    let first = start().await;
    server.send("jobs", 1, &[RetryAfter(2000), Ack]).await;
    handler.wait_for(1).await;
    first.shutdown().await.unwrap();

    let _second = start().await;
    server.settled(1).await;
    let seen = handler.seen();
    assert_eq!(handler.calls(), [(1, 1), (1, 2)]);
    assert!(seen[1].at - seen[0].at >= ms(2000));
}

#[tokio::test]
async fn on_core_each_copy_has_the_payload_the_headers_and_a_higher_count() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let mut wire = server.client.subscribe("jobs").await.unwrap();
    let _app = server.run(|b| _ = b.include(handler.on("jobs"))).await;
    let payload = Job::bytes(1, &[RetryAfter(100), RetryAfter(100), Ack]);
    server
        .send_with(
            "jobs",
            &[("Mixed-Case", "a"), ("Mixed-Case", "b")],
            payload.clone(),
        )
        .await;

    let seen = handler.wait_for(3).await;
    for (seen, count) in seen.iter().zip([None, Some("1"), Some("2")]) {
        let on_wire = wire.next().await.unwrap();
        let headers = on_wire.headers.unwrap();
        assert_eq!(on_wire.payload, payload);
        assert_eq!(headers.get(RETRY_COUNT_HEADER).map(|it| it.as_str()), count);
        assert_eq!(
            Vec::from_iter(headers.get_all("Mixed-Case").map(|it| it.as_str())),
            ["a", "b"]
        );

        let mut for_handler = seen.message.headers.clone();
        assert_eq!(for_handler.remove(RETRY_COUNT_HEADER).as_deref(), count);
        assert_eq!(
            for_handler,
            Headers::from_iter([("Mixed-Case", "a"), ("Mixed-Case", "b")])
        );
    }
    assert!(seen[2].at - seen[0].at >= ms(200));
}

#[tokio::test]
async fn in_memory_only_a_copy_ends_with_the_process() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let start = async || {
        server
            .app(|b| _ = b.include(handler.on("jobs")))
            .in_memory_only()
            .start()
            .await
            .unwrap()
    };
    let first = start().await;
    server.send("jobs", 1, &[RetryAfter(1000), Ack]).await;
    health(&first, |it| it.pending_retries == 1).await;
    first.shutdown().await.unwrap();

    let _second = start().await;
    server.send("jobs", 2, &[RetryAfter(1500), Ack]).await;
    handler.wait_for(3).await;
    assert_eq!(handler.ids(), [1, 2, 2]);
    assert_eq!(std::fs::read_dir(&server.state).unwrap().count(), 0);
}

#[tokio::test]
async fn a_wildcard_without_out_retry_does_not_start() {
    let server = Server::start().await;
    let app = server.app(|b| _ = b.include(Scripted::default().on(CoreWildcard::new("jobs.*"))));
    assert_mentions(
        app.start().await.unwrap_err(),
        &["`jobs`", "\"jobs.*\"", ".out_retry("],
    );
}

#[tokio::test]
async fn a_wildcard_s_copy_goes_to_out_retry_and_keeps_its_subject() {
    for out_retry in ["retries", "jobs.retry"] {
        let (server, handler) = (Server::start().await, Scripted::default());
        let mut wire = server.client.subscribe(out_retry).await.unwrap();
        let app = server
            .run(|b| {
                _ = b
                    .include(handler.on(CoreWildcard::new("jobs.*")))
                    .out_retry(out_retry)
            })
            .await;
        server
            .send("jobs.eu", 1, &[RetryAfter(10), RetryAfter(10), Ack])
            .await;

        assert_eq!(
            wire.next()
                .await
                .unwrap()
                .headers
                .unwrap()
                .get(RETRY_COUNT_HEADER)
                .unwrap()
                .as_str(),
            "1"
        );
        health(&app, |it| it.counts.acked == 1).await;
        app.shutdown().await.unwrap();
        assert_eq!(handler.calls(), [(1, 1), (1, 2), (1, 3)]);
        assert!(
            handler
                .seen()
                .iter()
                .all(|seen| &*seen.message.subject == "jobs.eu")
        );
    }
}

#[tokio::test]
async fn max_attempts_ends_the_retries_on_core() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let app = server
        .run(|b| _ = b.include(handler.on("jobs")).max_attempts(3))
        .await;
    server.send("jobs", 1, &[RetryAfter(10)]).await;
    let health = health(&app, |it| {
        it.counts.dead_lettered == 1 && it.pending_retries == 0
    })
    .await;
    assert_eq!((handler.count(), health.counts.retried), (3, 2));
}
