//! Who gets a Core retry copy, and what it carries.

use async_nats::HeaderMap;
use callboard::prelude::*;
use callboard_tests::{Job, Scripted, Server, Step::*, eventually, health};
use futures_util::StreamExt;

#[tokio::test]
async fn a_retry_runs_no_other_handler_and_no_other_replica() {
    let server = Server::start().await;
    let [asker, neighbour, replica] = [(); 3].map(|()| Scripted::default());
    let app = server
        .run(|b| {
            b.include(asker.on("jobs"));
            b.include(neighbour.on("jobs"))
                .name("neighbour")
                .max_attempts(1);
        })
        .await;
    let other = server
        .run(|b| _ = b.include(replica.on("jobs")).max_attempts(1))
        .await;
    server
        .send("jobs", 1, &[RetryAfter(10), RetryAfter(10), Ack])
        .await;

    asker.wait_for(3).await;
    app.shutdown().await.unwrap();
    other.shutdown().await.unwrap();
    assert_eq!(
        [asker.count(), neighbour.count(), replica.count()],
        [3, 1, 1]
    );
}

#[tokio::test]
async fn a_queue_group_shares_messages_and_each_copy_runs_once() {
    let server = Server::start().await;
    let [one, two, outsider] = [(); 3].map(|()| Scripted::default());
    let member = |group| CoreSubject::new("jobs").queue_group(group);
    let apps = [
        server.run(|b| _ = b.include(one.on(member("a")))).await,
        server.run(|b| _ = b.include(two.on(member("a")))).await,
        server
            .run(|b| _ = b.include(outsider.on(member("b"))))
            .await,
    ];
    server
        .send_all("jobs", 0..200, &[RetryAfter(10), Ack])
        .await;

    outsider.wait_for(400).await;
    eventually(async || {
        (one.count() + two.count() >= 400)
            .then_some(())
            .ok_or("too few".into())
    })
    .await;
    for app in apps {
        app.shutdown().await.unwrap();
    }
    let mut calls = [one.calls(), two.calls()].concat();
    calls.sort();
    assert_eq!(
        calls,
        Vec::from_iter((0..200).flat_map(|id| [(id, 1), (id, 2)]))
    );
    assert!(one.count() > 0 && two.count() > 0 && outsider.count() == 400);
}

#[tokio::test]
async fn a_mount_on_out_retry_handles_the_copies_instead() {
    let server = Server::start().await;
    let [first, second] = [(); 2].map(|()| Scripted::default());
    let app = server
        .run(|b| {
            b.include(first.on(CoreWildcard::new("jobs.*")))
                .out_retry("jobs.retry");
            b.include(second.on("jobs.retry")).name("retries");
        })
        .await;
    server
        .send("jobs.eu", 1, &[RetryAfter(10), RetryAfter(10), Ack])
        .await;

    let seen = second.wait_for(2).await;
    app.shutdown().await.unwrap();
    assert_eq!(
        (first.calls(), second.calls()),
        (vec![(1, 1)], vec![(1, 2), (1, 3)])
    );
    assert!(seen.iter().all(|seen| &*seen.message.subject == "jobs.eu"));
}

#[tokio::test]
async fn out_retry_is_not_a_second_source() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let app = server
        .run(|b| _ = b.include(handler.on("jobs")).out_retry("retries"))
        .await;
    server.send("retries", 1, &[]).await;
    server.send("jobs", 2, &[RetryAfter(10), Ack]).await;
    health(&app, |it| it.counts.acked == 1).await;
    assert_eq!(handler.ids(), [2, 2]);
}

#[tokio::test]
async fn control_headers_travel_escaped_and_the_reply_subject_stays() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let mut wire = server.client.subscribe("jobs").await.unwrap();
    let _app = server.run(|b| _ = b.include(handler.on("jobs"))).await;
    let mut headers = HeaderMap::new();
    headers.insert("Nats-Rollup", "all");
    headers.insert("Nats-Msg-Id", "7");
    let payload = Job::bytes(1, &[RetryAfter(10), Ack]);
    server
        .client
        .publish_with_reply_and_headers("jobs", "answers", headers, payload)
        .await
        .unwrap();

    let copy = wire.by_ref().skip(1).next().await.unwrap();
    let on_wire = copy.headers.unwrap();
    assert!(on_wire.get("Nats-Rollup").is_none() && on_wire.get("Nats-Msg-Id").is_some());
    let message = handler.wait_for(2).await.remove(1).message;
    assert_eq!(
        (message.headers.get_str("Nats-Rollup"), message.reply()),
        (Some("all"), Some("answers"))
    );
}

#[tokio::test]
async fn a_message_too_large_for_one_more_header_is_still_retried() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let app = server.run(|b| _ = b.include(handler.on("jobs"))).await;
    let mut payload = Job::bytes(1, &[RetryAfter(10), RetryAfter(10), Ack]).to_vec();
    payload.resize(server.client.max_payload() - 10, b' ');
    server.send_with("jobs", &[], payload).await;
    health(&app, |it| it.counts.acked == 1).await;
    assert_eq!(handler.calls(), [(1, 1), (1, 2), (1, 3)]);
}

#[tokio::test]
async fn a_forged_retry_count_causes_no_panic_and_no_loop() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let app = server.run(|b| _ = b.include(handler.on("jobs"))).await;
    for (id, count) in [(1, "-1"), (2, "abc"), (3, "18446744073709551615")] {
        server
            .send_with(
                "jobs",
                &[(RETRY_COUNT_HEADER, count)],
                Job::bytes(id, &[Ack, Retry]),
            )
            .await;
    }
    server.send("jobs", 4, &[RetryAfter(300), Ack]).await;
    health(&app, |it| it.counts.acked == 3 && it.pending_retries == 1).await;
    assert_eq!(
        handler.calls(),
        [(1, 1), (2, 1), (3, u32::MAX), (4, 1), (4, 2)]
    );
}

#[tokio::test]
async fn past_their_memory_limit_new_retries_are_dead_letters() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let app = server
        .run(|b| _ = b.include(handler.on("jobs")).retry_bytes(2000))
        .await;
    server
        .send_all("jobs", 0..100, &[RetryAfter(3_600_000)])
        .await;
    let health = health(&app, |it| {
        it.pending_retries as u64 + it.counts.dead_lettered == 100
    })
    .await;
    assert!((1..60).contains(&health.pending_retries), "{health:?}");
    assert_eq!(
        server.letters(Server::DEFAULT_STORE, 1).await[0].fact("cause"),
        "retries-full"
    );
}

#[tokio::test]
async fn a_catch_all_wildcard_does_not_feed_on_the_engine_s_own_traffic() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let app = server
        .run(|b| {
            _ = b
                .include(handler.on(CoreWildcard::new(">")))
                .out_retry("retries")
        })
        .await;
    server
        .client
        .publish("jobs", Job::bytes(1, &[RetryAfter(10), Reject]))
        .await
        .unwrap();
    health(&app, |it| it.counts.dead_lettered == 1).await;
    app.shutdown().await.unwrap();
    assert_eq!(app.health().subscriptions[0].counts.received, 2);
}

#[tokio::test]
async fn a_reply_subject_that_the_server_would_refuse_does_not_stop_the_retry() {
    let config = r#"
        accounts {
            A { users: [{ user: app, password: x }], exports: [{ service: jobs }] }
            B { users: [{ user: other, password: x }], imports: [{ service: { account: A, subject: jobs } }] }
        }
        no_auth_user: app"#;
    let (server, handler) = (
        Server::on(test_brokers::Nats::with_config(config)).await,
        Scripted::default(),
    );
    let app = server.run(|b| _ = b.include(handler.on("jobs"))).await;
    let other = async_nats::ConnectOptions::with_user_and_password("other".into(), "x".into());
    let other = other.connect(server.url()).await.unwrap();
    let job = |id| Job::bytes(id, &[RetryAfter(10), Ack]);
    other
        .publish_with_reply("jobs", "answers", job(1))
        .await
        .unwrap();
    server
        .client
        .publish_with_reply("jobs", "r".repeat(4086), job(2))
        .await
        .unwrap();

    health(&app, |it| it.counts.acked == 2 && it.pending_retries == 0).await;
    assert_eq!(handler.count(), 4);
    assert!(
        handler
            .seen()
            .iter()
            .any(|it| it.attempt == 2 && it.message.reply().unwrap().starts_with("_R_."))
    );
}

#[tokio::test]
async fn two_handlers_of_one_queue_group_cannot_share_a_retry_subject() {
    let server = Server::start().await;
    let app = |retries: [&'static str; 2]| {
        server.app(|b| {
            for (pattern, retry) in ["a.*", "b.*"].into_iter().zip(retries) {
                b.include(Scripted::default().on(CoreWildcard::new(pattern).queue_group("g")))
                    .name(pattern)
                    .out_retry(retry);
            }
        })
    };
    callboard_tests::assert_mentions(
        app(["r", "r"]).start().await.unwrap_err(),
        &["[\"a.*\", \"b.*\"]", "own group"],
    );
    assert!(app(["r", "s"]).start().await.is_ok());
}
