//! Streams that drop messages before they are handled.

use callboard::{Cause, prelude::*};
use callboard_tests::{Job, Scripted, Server, Step::*, assert_mentions, cause, eventually, health};
use serde_json::{Value, json};

const HOUR: u64 = 3_600_000;

async fn stream_with(server: Server, mut config: Value) -> Server {
    config["subjects"] = json!(["jobs", "other"]);
    server.create_stream("JOBS", config).await;
    server
}

async fn cluster_with(config: Value) -> Server {
    stream_with(Server::on_all(test_brokers::Nats::cluster(3)).await, config).await
}

async fn assert_expired(server: &Server, app: &RunningApp, payload: &[u8]) {
    let letter = server.letters(Server::DEFAULT_STORE, 1).await.remove(0);
    assert_eq!(
        (letter.fact("cause"), &*letter.payload),
        ("expired", payload)
    );
    health(app, |it| it.dead_letters.get(&Cause::Expired) == Some(&1)).await;
}

#[tokio::test]
async fn a_retry_due_after_max_age_is_a_letter_and_an_earlier_one_runs() {
    let server = cluster_with(json!({ "max_age": 600_000_000_000_u64 })).await;
    let handler = Scripted::default();
    let app = server
        .run(|b| _ = b.include(handler.on(Server::jobs())))
        .await;
    server.store("jobs", 1, &[RetryAfter(HOUR)]).await;
    server.store("jobs", 2, &[RetryAfter(100), Ack]).await;
    assert_expired(&server, &app, &Job::bytes(1, &[RetryAfter(HOUR)])).await;
    health(&app, |it| it.counts.acked == 1).await;
}

#[tokio::test]
async fn so_is_one_due_after_the_message_s_own_ttl() {
    let server = stream_with(Server::start().await, json!({ "allow_msg_ttl": true })).await;
    let app = server
        .run(|b| _ = b.include(Scripted::default().on(Server::jobs())))
        .await;
    let job = |id| Job::bytes(id, &[RetryAfter(HOUR)]);
    for (id, ttl) in [(1, "never"), (2, "7200"), (3, "1h30m"), (4, "59m")] {
        server
            .send_with("jobs", &[("Nats-TTL", ttl)], job(id))
            .await;
    }
    assert_expired(&server, &app, &job(4)).await;
    assert_eq!(app.health().subscriptions[0].counts.retried, 3);
}

#[tokio::test]
async fn a_waiting_retry_that_newer_messages_push_out_is_a_letter() {
    let limits = [
        (json!({ "max_msgs": 5 }), HOUR),
        (json!({ "max_bytes": 1000 }), HOUR),
        (json!({ "max_msgs": 5, "retention": "workqueue" }), HOUR),
        (json!({ "max_msgs_per_subject": 5 }), 8000),
    ];
    for (limit, delay) in limits {
        let server = stream_with(Server::start().await, limit.clone()).await;
        let source = Server::jobs().and_subject("other");
        let app = server
            .run(|b| _ = b.include(Scripted::default().on(source)))
            .await;
        // With a limit for each subject, an older message stays, so the stream's start does not move.
        let stays = limit["max_msgs_per_subject"].is_u64();
        if stays {
            server.store("other", 0, &[RetryAfter(HOUR)]).await;
        }
        server.store("jobs", 1, &[RetryAfter(delay)]).await;
        health(&app, |it| it.counts.retried == 1 + u64::from(stays)).await;
        app.subscription("jobs").unwrap().pause();
        server.send_all("jobs", 2..40, &[]).await;
        assert_expired(&server, &app, &Job::bytes(1, &[RetryAfter(delay)])).await;
    }
}

#[tokio::test]
async fn so_is_one_that_they_push_out_after_it_fell_due() {
    let server = stream_with(Server::start().await, json!({ "max_msgs_per_subject": 5 })).await;
    let source = Server::jobs().and_subject("other");
    let app = server
        .run(|b| _ = b.include(Scripted::default().on(source)).mailbox(1))
        .await;
    server.store("other", 0, &[RetryAfter(HOUR)]).await;
    server.store("jobs", 1, &[RetryAfter(15_000)]).await;
    health(&app, |it| it.counts.retried >= 2).await;
    app.subscription("jobs").unwrap().pause();
    server.await_inquiries(17).await;
    server.send_all("jobs", 2..40, &[]).await;
    assert_expired(&server, &app, &Job::bytes(1, &[RetryAfter(15_000)])).await;
}

#[tokio::test]
async fn health_names_one_that_is_pushed_out_after_a_deploy() {
    let server = Server::start().await;
    server
        .create_stream("JOBS", json!({ "subjects": ["jobs"], "max_msgs": 5 }))
        .await;
    let start = || server.run(|b| _ = b.include(Scripted::default().on(Server::jobs())));
    let app = start().await;
    server.store("jobs", 1, &[RetryAfter(HOUR)]).await;
    health(&app, |it| it.counts.retried == 1).await;
    app.shutdown().await.unwrap();
    let app = start().await;
    server.await_inquiries(3).await;
    for id in 1..=5 {
        server.store("jobs", 1 + id, &[]).await;
        health(&app, |it| it.counts.acked == id).await;
    }
    callboard_tests::cause(&app, "has dropped message 1,").await;
}

#[tokio::test]
async fn a_retry_that_is_due_and_not_pulled_in_time_is_a_letter() {
    let server = stream_with(
        Server::start().await,
        json!({ "max_age": 6_000_000_000_u64 }),
    )
    .await;
    let app = server
        .run(|b| _ = b.include(Scripted::default().on(Server::jobs())).mailbox(1))
        .await;
    server.store("jobs", 1, &[RetryAfter(3000)]).await;
    server.send_all("jobs", 2..9, &[Gate]).await;
    assert_expired(&server, &app, &Job::bytes(1, &[RetryAfter(3000)])).await;
}

#[tokio::test]
async fn a_replicated_work_queue_that_drains_is_not_reported() {
    let server = cluster_with(json!({ "retention": "workqueue" })).await;
    server.send_all("jobs", 0..20_000, &[Sleep(10)]).await;
    server.filled("JOBS", 20_000).await;
    let app = server
        .run(|b| {
            _ = b
                .include(Scripted::default().on(Server::jobs()))
                .workers(64)
        })
        .await;
    health(&app, |it| {
        assert!(!it.causes.concat().contains("drop"), "{:?}", it.causes);
        it.counts.acked == 20_000
    })
    .await;
}

#[tokio::test]
async fn a_retry_that_another_replica_handles_is_no_letter() {
    let server = stream_with(
        Server::start().await,
        json!({ "max_msgs": 500, "retention": "workqueue" }),
    )
    .await;
    let handler = Scripted::default();
    let start = async || {
        server
            .run(|b| _ = b.include(handler.on(Server::jobs())))
            .await
    };
    let apps = [start().await, start().await];
    server
        .send_all("jobs", 0..100, &[RetryAfter(300), RetryAfter(1500), Ack])
        .await;
    handler.wait_for(300).await;
    // Each replica looks at the stream more than once while this one waits.
    server.store("jobs", 100, &[RetryAfter(3000), Ack]).await;
    handler.wait_for(302).await;
    for app in apps {
        assert_eq!(app.health().subscriptions[0].counts.dead_lettered, 0);
        assert!(app.health().is_healthy(), "{}", app.health());
    }
}

#[tokio::test]
async fn a_message_that_expires_in_the_mailbox_is_run_at_shutdown_and_not_handed_back() {
    let server = stream_with(
        Server::start().await,
        json!({ "max_age": 2_000_000_000_u64 }),
    )
    .await;
    let handler = Scripted::default();
    let app = server
        .run(|b| _ = b.include(handler.on(Server::jobs())))
        .await;
    server.store("jobs", 1, &[AwaitStop]).await;
    server.store("jobs", 2, &[]).await;
    health(&app, |it| it.queued == 1).await;
    emptied(&server).await;
    app.shutdown().await.unwrap();
    assert_eq!(handler.ids(), [1, 2]);
}

async fn emptied(server: &Server) {
    eventually(
        async || match server.stream("JOBS").await.cached_info().state.messages {
            0 => Ok(()),
            count => Err(format!("{count} messages")),
        },
    )
    .await;
}

#[tokio::test]
async fn a_consumer_that_retention_overtakes_says_so() {
    for source in [Server::jobs(), Server::jobs().and_subject("other")] {
        let server = cluster_with(json!({ "max_age": 4_000_000_000_u64 })).await;
        let app = server
            .run(|b| _ = b.include(Scripted::default().on(source)))
            .await;
        server.send_all("jobs", 0..50, &[Sleep(1000)]).await;
        assert_mentions(
            cause(&app, "has dropped").await,
            &["\"JOBS\"", "\"workers\""],
        );
        assert!(app.health().is_ready());
    }
}

#[tokio::test]
async fn what_expired_while_the_service_was_down_is_reported() {
    let server = Server::start().await;
    server
        .create_stream("JOBS", json!({ "subjects": ["jobs"], "max_msgs": 3 }))
        .await;
    let engine = || server.app(|b| _ = b.include(Scripted::default().on(Server::jobs())));
    let app = engine().start().await.unwrap();
    server.store("jobs", 1, &[]).await;
    server.settled(1).await;
    app.shutdown().await.unwrap();
    server.send_all("jobs", 2..11, &[]).await;
    server.filled("JOBS", 10).await;

    assert_mentions(
        &engine().check().await.problems[0],
        &["dropped messages 2 to 7"],
    );
    cause(&engine().start().await.unwrap(), "dropped messages 2 to 7").await;
}

#[tokio::test]
async fn a_consumer_that_keeps_up_is_not_reported() {
    let server = stream_with(Server::start().await, json!({ "max_msgs": 200 })).await;
    server.send_all("jobs", 0..300, &[]).await;
    server.filled("JOBS", 300).await;
    let handler = Scripted::default();
    let app = server
        .run(|b| _ = b.include(handler.on(Server::jobs())))
        .await;
    handler.wait_for(200).await;
    for round in 1..=25 {
        server.send_all("other", 0..300, &[]).await;
        server.store("jobs", round, &[Sleep(100)]).await;
        health(&app, |it| it.counts.acked == 200 + round).await;
        assert!(app.health().is_healthy(), "{}", app.health());
    }
}

#[tokio::test]
async fn an_interest_stream_needs_a_durable() {
    let server = cluster_with(json!({ "retention": "interest" })).await;
    let interest = StreamSettings::new().retention(callboard::Retention::Interest);
    let sources = [
        JetStreamSubject::new("jobs", "JOBS"),
        JetStreamSubject::new("new", "NEW").create_stream_with(interest),
    ];
    for source in sources {
        let app = server.app(|b| _ = b.include(Scripted::default().on(source)));
        assert_mentions(
            app.start().await.unwrap_err(),
            &["interest", ".durable(..)"],
        );
    }
    assert_eq!(
        server
            .stream("JOBS")
            .await
            .cached_info()
            .state
            .consumer_count,
        0
    );
}
