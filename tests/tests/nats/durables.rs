//! Durables that are new, that differ, and that vanish.

use std::time::Duration;

use async_nats::jetstream::{
    consumer::{AckPolicy, Config},
    stream::{self, ConsumerLimits, RetentionPolicy},
};
use callboard::prelude::*;
use callboard_tests::{Logs, Scripted, Server, Step::*, assert_mentions, cause, health, ms};
use test_brokers::Proxy;

async fn existing(server: &Server, config: Config) {
    let config = Config {
        durable_name: Some("workers".into()),
        filter_subject: "jobs".into(),
        ..config
    };
    server
        .jetstream
        .create_consumer_on_stream(config, "JOBS")
        .await
        .unwrap();
}

async fn with_stream(config: stream::Config) -> Server {
    let server = Server::start().await;
    let config = stream::Config {
        name: "JOBS".into(),
        subjects: vec!["jobs".into()],
        ..config
    };
    server.jetstream.create_stream(config).await.unwrap();
    server
}

#[tokio::test]
async fn a_new_durable_gets_the_highest_limit_that_is_allowed() {
    let limits = ConsumerLimits {
        max_ack_pending: 1234,
        inactive_threshold: Duration::ZERO,
    };
    for (consumer_limits, expected) in [(None, i32::MAX.into()), (Some(limits), 1234)] {
        let server = with_stream(stream::Config {
            consumer_limits,
            ..Default::default()
        })
        .await;
        let _app = server
            .run(|b| _ = b.include(Scripted::default().on(Server::jobs())))
            .await;
        let config = server.workers(|_| true).await.config;
        assert_eq!(
            (
                config.ack_policy,
                config.max_deliver,
                config.max_ack_pending
            ),
            (AckPolicy::Explicit, -1, expected)
        );
    }
}

#[tokio::test]
async fn declared_settings_are_updated_and_the_others_left_alone() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let theirs = Config {
        description: Some("by hand".into()),
        max_ack_pending: 77,
        max_batch: 3,
        ack_wait: ms(9000),
        ..Default::default()
    };
    existing(&server, theirs).await;
    server.send_all("jobs", 0..100, &[]).await;
    let _app = server
        .run(|b| _ = b.include(handler.on(Server::jobs().ack_wait(ms(5000)))))
        .await;
    let config = server.settled(100).await.config;
    assert_eq!(
        (config.ack_wait, config.max_ack_pending, config.max_batch),
        (ms(5000), 77, 3)
    );
    assert_eq!(config.description.as_deref(), Some("by hand"));
}

#[tokio::test]
async fn a_durable_that_cannot_fit_is_refused_field_by_field_and_kept() {
    let server = Server::with_jobs().await;
    existing(
        &server,
        Config {
            ack_policy: AckPolicy::All,
            headers_only: true,
            ..Default::default()
        },
    )
    .await;
    let error = server
        .app(|b| _ = b.include(Scripted::default().on(Server::jobs())))
        .start()
        .await
        .unwrap_err();
    assert_mentions(
        error,
        &[
            "ack_policy is \"all\" and must be \"explicit\"",
            "headers_only is true and must be false",
        ],
    );
    assert_eq!(
        server.workers(|_| true).await.config.ack_policy,
        AckPolicy::All
    );
}

#[tokio::test]
async fn a_finite_max_deliver_acts_as_the_cap() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    existing(
        &server,
        Config {
            max_deliver: 2,
            ..Default::default()
        },
    )
    .await;
    let _app = server
        .run(|b| _ = b.include(handler.on(Server::jobs())))
        .await;
    server.send("jobs", 1, &[RetryAfter(10)]).await;
    assert_eq!(
        server.letters(Server::DEFAULT_STORE, 1).await[0].fact("attempts"),
        "2"
    );
}

#[tokio::test]
async fn a_last_delivery_is_run_and_not_handed_back_at_shutdown() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    existing(
        &server,
        Config {
            max_deliver: 1,
            ..Default::default()
        },
    )
    .await;
    server.send_all("jobs", 0..2, &[AwaitStop]).await;
    let app = server
        .run(|b| _ = b.include(handler.on(Server::jobs())))
        .await;
    health(&app, |it| it.running + it.queued == 2).await;
    app.shutdown().await.unwrap();
    assert_eq!(handler.ids(), [0, 1]);
}

#[tokio::test]
async fn a_deleted_durable_is_made_again_and_waiting_retries_return() {
    let logs = Logs::capture();
    for (retention, start) in [
        (RetentionPolicy::Limits, 11),
        (RetentionPolicy::WorkQueue, 1),
    ] {
        let (server, handler) = (
            with_stream(stream::Config {
                retention,
                ..Default::default()
            })
            .await,
            Scripted::default(),
        );
        let app = server
            .run(|b| _ = b.include(handler.on(Server::jobs())))
            .await;
        server.send_all("jobs", 0..10, &[]).await;
        server.send("jobs", 10, &[RetryAfter(3_600_000)]).await;
        health(&app, |it| it.counts.retried == 1).await;
        server.await_inquiries(3).await;

        server
            .jetstream
            .delete_consumer_from_stream("workers", "JOBS")
            .await
            .unwrap();
        server.send("jobs", 11, &[]).await;
        handler.wait_for(13).await;
        assert_eq!(handler.ids()[10..], [10, 10, 11]);
        logs.line(&[&format!("made again from sequence {start} "), "ERROR"])
            .await;
        health(&app, |it| it.causes.is_empty()).await;
    }
}

#[tokio::test]
async fn health_says_that_an_interest_stream_has_dropped_a_deleted_durables_messages() {
    let retention = RetentionPolicy::Interest;
    let server = with_stream(stream::Config {
        retention,
        ..Default::default()
    })
    .await;
    let app = server
        .run(|b| _ = b.include(Scripted::default().on(Server::jobs())))
        .await;
    server
        .api("CONSUMER.DELETE.JOBS.workers", serde_json::Value::Null)
        .await;
    cause(&app, "has dropped what only it wanted").await;
}

#[tokio::test]
async fn a_max_deliver_that_is_set_later_ends_in_a_letter() {
    let server = Server::with_jobs().await;
    let _app = server
        .run(|b| _ = b.include(Scripted::default().on(Server::jobs())))
        .await;
    server.change_workers(|it| it.max_deliver = 2).await;
    server.await_inquiries(2).await;
    server.store("jobs", 0, &[RetryAfter(10)]).await;
    server.letters(Server::DEFAULT_STORE, 1).await;
}

#[tokio::test]
async fn a_call_that_outlasts_its_stream_settles_no_message_of_the_next() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let app = server
        .run(|b| _ = b.include(handler.on(Server::jobs())).workers(2))
        .await;
    server.store("jobs", 1, &[Gate]).await;
    handler.wait_for(1).await;
    server.jetstream.delete_stream("JOBS").await.unwrap();
    let server = server.and_jobs().await;
    server.store("jobs", 2, &[RetryAfter(2000), Ack]).await;
    health(&app, |it| it.counts.retried == 1).await;
    handler.open_gate();
    handler.wait_for(3).await;
    assert_eq!(handler.ids(), [1, 2, 2]);
}

#[tokio::test]
async fn a_durable_deleted_during_an_outage_is_made_again() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let proxy = Proxy::start(server.port());
    let broker = NatsBroker::new(format!("127.0.0.1:{}", proxy.port()));
    let _app = server
        .engine()
        .with_broker(broker, |b| _ = b.include(handler.on(Server::jobs())))
        .start()
        .await
        .unwrap();
    proxy.swallow();
    server
        .jetstream
        .delete_consumer_from_stream("workers", "JOBS")
        .await
        .unwrap();
    server.send("jobs", 1, &[]).await;
    proxy.restore();
    proxy.cut();
    server.settled(1).await;
    assert_eq!(handler.ids(), [1]);
}

#[tokio::test]
async fn a_deleted_stream_is_reported_and_its_successor_read_from_the_start() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let app = server
        .run(|b| _ = b.include(handler.on(Server::jobs())))
        .await;
    server.send_all("jobs", 0..5, &[]).await;
    server.settled(5).await;
    server.jetstream.delete_stream("JOBS").await.unwrap();
    cause(&app, "stream \"JOBS\" has been deleted").await;
    assert!(!app.health().is_ready());

    server.add_stream("JOBS", "jobs").await;
    server.send("jobs", 5, &[]).await;
    health(&app, |it| it.counts.acked == 6 && it.is_ready).await;
}
