//! What a shutdown finishes, hands back and saves.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use callboard::prelude::*;
use callboard_tests::{Job, Scripted, Server, Step::*, eventually, health, ms};

#[tokio::test]
async fn core_messages_already_received_are_handled() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let app = server.run(|b| _ = b.include(handler.on("jobs"))).await;
    server.send_all("jobs", 0..1000, &[AwaitStop]).await;
    app.shutdown().await.unwrap();
    assert_eq!(handler.ids(), Vec::from_iter(0..1000));
}

#[tokio::test]
async fn a_rolling_restart_of_a_queue_group_under_load_loses_nothing() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let member =
        || server.run(|b| _ = b.include(handler.on(CoreSubject::new("jobs").queue_group("g"))));
    let mut current = member().await;
    let is_done = AtomicBool::new(false);
    let deploy = async {
        for _ in 0..10 {
            let old = std::mem::replace(&mut current, member().await);
            // Until then the server may be routing a message by a list that has only the old one.
            health(&current, |it| it.counts.acked > 0).await;
            old.shutdown().await.unwrap();
        }
        is_done.store(true, Relaxed);
    };
    let produce = async {
        let mut sent = 0;
        while !is_done.load(Relaxed) {
            // Core has no backpressure, and a full mailbox would drop.
            if sent > handler.count() as u64 + 10_000 {
                server.round_trip().await;
                continue;
            }
            server.send_all("jobs", sent..sent + 100, &[]).await;
            sent += 100;
        }
        sent
    };
    let ((), sent) = tokio::join!(deploy, produce);
    current.shutdown().await.unwrap();
    assert_eq!(handler.count() as u64, sent);
}

#[tokio::test]
async fn queued_stream_messages_are_handed_back_while_a_call_still_runs() {
    let server = Server::with_jobs().await;
    let [old, new] = [(); 2].map(|()| Scripted::default());
    let source = Server::jobs().ack_wait(ms(3_600_000));
    server.send_all("jobs", 0..100, &[]).await;
    server.send("jobs", 100, &[Gate]).await;
    server.send_all("jobs", 101..200, &[]).await;
    let app = server.run(|b| _ = b.include(old.on(source.clone()))).await;
    health(&app, |it| it.queued > 0 && old.count() == 101).await;

    let _next = server.run(|b| _ = b.include(new.on(source))).await;
    let finish = async {
        new.wait_for(99).await;
        old.open_gate();
    };
    tokio::join!(app.shutdown(), finish).0.unwrap();
    server.settled(200).await;
    assert_eq!((old.count(), new.count()), (101, 99));
}

#[tokio::test]
async fn at_the_timeout_what_is_left_is_handed_back_or_saved() {
    for (source, step) in [
        (Some(Server::jobs().ack_wait(ms(3_600_000))), Gate),
        (None, Gate),
        (None, BlockAtGate),
    ] {
        let server = Server::with_jobs().await;
        let source: callboard::Source = source.map_or("jobs".into(), Into::into);
        let [old, new] = [(); 2].map(|()| Scripted::default());
        let app = server.app(|b| _ = b.include(old.on(source.clone())).max_attempts(1));
        let app = app.shutdown_timeout(ms(100)).start().await.unwrap();
        server.send_all("jobs", 0..5, &[step]).await;
        old.wait_for(1).await;
        app.shutdown().await.unwrap();
        old.open_gate();

        new.open_gate();
        let app = server
            .run(|b| _ = b.include(new.on(source)).max_attempts(1))
            .await;
        let health = health(&app, |it| it.counts.acked == 5).await;
        assert_eq!((old.count(), health.counts.dead_lettered), (1, 0));
    }
}

#[tokio::test]
async fn a_message_that_only_waited_through_many_deploys_still_runs() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    server.send_all("jobs", 0..2, &[Gate]).await;
    let deploy = || server.run(|b| _ = b.include(handler.on(Server::jobs())).max_attempts(3));
    for round in 1..=8 {
        let app = deploy().await;
        handler.wait_for(round).await;
        server
            .workers(|info| info.delivered.consumer_sequence == 2 * round as u64)
            .await;
        app.shutdown_now().await.unwrap();
    }
    handler.open_gate();
    let app = deploy().await;
    let health = health(&app, |it| it.counts.acked == 2).await;
    assert_eq!((handler.calls()[9].1, health.counts.dead_lettered), (9, 0));
    eventually(async || {
        server
            .stored(Server::DEFAULT_STORE)
            .await
            .is_empty()
            .then_some(())
            .ok_or("notes are left".into())
    })
    .await;
}

#[tokio::test]
async fn shutdown_ends_although_the_broker_is_gone() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let app = server
        .run(|b| {
            b.include(handler.on(Server::jobs()));
            b.include(handler.on("core")).name("core");
        })
        .await;
    server
        .send_with("jobs", &[], Job::bytes(1, &[AwaitStop]))
        .await;
    server.send("core", 2, &[RetryAfter(500), Ack]).await;
    handler.wait_for(2).await;
    server.kill();
    app.shutdown().await.unwrap();
    assert_eq!(app.health().subscription("jobs").unwrap().counts.acked, 1);
}
