//! A message's failures are counted across restarts and replicas.

use callboard::{Source, prelude::*};
use callboard_tests::{Scripted, Server, Step::*, eventually, health, ms};

/// Each failure is followed by a wait, in which the instance is replaced.
async fn failures_outlast_instances(server: &Server, source: impl Fn() -> Source) {
    let handler = Scripted::default();
    let mount = |b: &mut Mounts| {
        let mount = b.include(handler.on(source()));
        mount.max_failures(3).backoff(ms(10));
    };
    let mut app = server.run(mount).await;
    server.await_interest().await;
    let wait = RetryAfter(1500);
    server
        .send("jobs", 1, &[Fail, wait, Panic, wait, Fail])
        .await;
    for calls in [2, 4] {
        handler.wait_for(calls).await;
        let next = server.run(mount).await;
        app.shutdown().await.unwrap();
        app = next;
    }
    let letter = server.letters(Server::DEFAULT_STORE, 1).await.remove(0);
    assert_eq!(letter.fact("cause"), "max-failures");
    assert_eq!(handler.count(), 5);
}

#[tokio::test]
async fn max_failures_holds_across_deploys_on_a_cluster_and_leaves_no_note() {
    let server = Server::cluster().await;
    failures_outlast_instances(&server, || Server::jobs().into()).await;
    eventually(async || {
        let notes = server.stream("CALLBOARD_NOTES_test").await;
        let state = &notes.cached_info().state;
        (state.messages == 0)
            .then_some(())
            .ok_or(format!("{state:?}"))
    })
    .await;
}

#[tokio::test]
async fn max_failures_holds_across_deploys_on_core() {
    let source = || CoreSubject::new("jobs").queue_group("workers").into();
    failures_outlast_instances(&Server::start().await, source).await;
}

#[tokio::test]
async fn without_max_failures_a_failure_writes_no_note() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let mount = |b: &mut Mounts| _ = b.include(handler.on(Server::jobs())).backoff(ms(10));
    let app = server.run(mount).await;
    server.send("jobs", 1, &[Fail, Fail, Ack]).await;
    health(&app, |it| it.counts.acked == 1).await;
    app.shutdown().await.unwrap();
    let notes = server.jetstream.get_stream("CALLBOARD_NOTES_test").await;
    assert!(notes.is_err());
}
