//! Key order where only a real server shows it.

use callboard::prelude::*;
use callboard_tests::{Scripted, Server, Step::*, health, ms};

#[tokio::test]
async fn the_default_key_is_the_concrete_subject() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let app = server
        .run(|b| {
            _ = b
                .include(handler.on(CoreWildcard::new("jobs.*")))
                .out_retry("retries")
                .by_key()
        })
        .await;
    server.send("jobs.a", 1, &[RetryAfter(1500), Ack]).await;
    server.send("jobs.a", 2, &[]).await;
    server.send("jobs.b", 3, &[]).await;
    health(&app, |it| it.counts.acked == 3).await;
    assert_eq!(handler.ids(), [1, 3, 1, 2]);
}

#[tokio::test]
async fn a_key_goes_on_when_someone_else_has_taken_its_retry() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let app = server
        .run(|b| {
            _ = b
                .include(handler.on(Server::jobs().ack_wait(ms(1500))))
                .by_key()
        })
        .await;
    server.send("jobs", 1, &[RetryAfter(3000)]).await;
    server.send("jobs", 2, &[]).await;
    health(&app, |it| it.parked == 1 && it.counts.retried == 1).await;
    server
        .client
        .request("$JS.ACK.JOBS.workers.1.1.1.0.0", "+ACK".into())
        .await
        .unwrap();

    let health = health(&app, |it| it.counts.acked == 1).await;
    assert_eq!(
        (handler.calls(), health.counts.order_breaks),
        (vec![(1, 1), (2, 1)], 1)
    );
}

#[tokio::test]
async fn shutdown_saves_what_is_parked_and_does_not_wait_for_it() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let app = server
        .app(|b| _ = b.include(handler.on("jobs")).by_key())
        .shutdown_timeout(ms(3_600_000));
    let app = app.start().await.unwrap();
    server.send("jobs", 1, &[RetryAfter(3_600_000)]).await;
    server.send("jobs", 2, &[]).await;
    app.shutdown().await.unwrap();
    assert_eq!(handler.ids(), [1]);
    health(
        &server.run(|b| _ = b.include(handler.on("jobs"))).await,
        |it| it.counts.acked == 1 && it.pending_retries == 1,
    )
    .await;
}

#[tokio::test]
async fn blocking_calls_on_threads_keep_their_leases() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    server.send_all("jobs", 0..3, &[Block(4500)]).await;
    let _app = server
        .run(|b| {
            _ = b
                .include(handler.on(Server::jobs().ack_wait(ms(1500))))
                .threads(3)
        })
        .await;
    assert_eq!(
        (
            server.settled(3).await.delivered.consumer_sequence,
            handler.count()
        ),
        (3, 3)
    );
}

#[tokio::test]
async fn a_message_over_its_cap_keeps_its_place_and_stalls_nothing() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let start = || {
        server.run(|b| {
            _ = b
                .include(handler.on(Server::jobs()))
                .by_header("key")
                .max_attempts(2)
        })
    };
    let send =
        |key, id, step| server.send_with("jobs", key, callboard_tests::Job::bytes(id, &[step]));
    send(&[("key", "a")], 1, Gate).await;
    for round in 1..=2 {
        let app = start().await;
        handler.wait_for(round).await;
        app.shutdown_now().await.unwrap();
    }
    send(&[("key", "a")], 2, RetryAfter(3_600_000)).await;
    send(&[("key", "b")], 3, Ack).await;
    handler.open_gate();
    health(&start().await, |it| it.counts.acked == 2).await;
    assert_eq!(handler.ids(), [1, 1, 1, 2, 3]);
}

#[tokio::test]
async fn a_key_keeps_waiting_while_a_stalled_mount_cannot_fetch_its_retry() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let source = Server::jobs().ack_wait(ms(1000));
    let app = server
        .run(|b| {
            _ = b
                .include(handler.on(source))
                .by_key_of(|job: &callboard_tests::Job| job.id / 10)
                .mailbox(2)
        })
        .await;
    server.send("jobs", 1, &[RetryAfter(3000), Ack]).await;
    server.send("jobs", 2, &[]).await;
    health(&app, |it| it.parked == 1 && it.counts.retried == 1).await;
    server.send("jobs", 10, &[Sleep(11_000)]).await;
    server.send_all("jobs", 20..29, &[]).await;
    let health = health(&app, |it| it.counts.acked == 12).await;
    assert_eq!(
        Vec::from_iter(handler.ids().into_iter().filter(|id| *id < 10)),
        [1, 1, 2]
    );
    assert_eq!(health.counts.order_breaks, 0);
}

#[tokio::test]
async fn on_core_saved_messages_keep_their_places_ahead_of_new_ones() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let start = || server.run(|b| _ = b.include(handler.on("jobs")).by_key().mailbox(2));
    let app = start().await;
    server.send("jobs", 0, &[RetryAfter(3000), Ack]).await;
    health(&app, |it| it.counts.retried == 1).await;
    for id in 1..=10 {
        server.send("jobs", id, &[]).await;
        health(&app, |it| it.parked as u64 == id).await;
    }
    app.shutdown().await.unwrap();
    let app = start().await;
    health(&app, |it| it.parked + it.counts.acked as usize >= 10).await;
    server.send("jobs", 11, &[]).await;
    health(&app, |it| it.counts.acked == 12).await;
    assert_eq!(handler.ids()[1..], Vec::from_iter(0..12));
}
