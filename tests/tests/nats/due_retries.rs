//! A Core retry that has fallen due stays saved until its run is settled.

use std::{fs, path::Path};

use async_nats::ConnectOptions;
use callboard::{Mounts, prelude::*};
use callboard_tests::{Job, Scripted, Server, Step::*, cause, eventually, health};
use futures_util::StreamExt;
use tempfile::TempDir;
use test_brokers::{Nats, Proxy};

const HOUR: u64 = 3_600_000;

fn member() -> CoreSubject {
    CoreSubject::new("jobs").queue_group("g")
}

/// Starts the app with one more subscription, for [`left_by_a_kill`].
async fn start(server: &Server, state: &Path, mount: impl FnOnce(&mut Mounts<()>)) -> RunningApp {
    let app = server.app(|b| {
        mount(b);
        b.include(Scripted::default().on("marks")).name("marks");
    });
    app.state_dir(state).start().await.unwrap()
}

/// A state folder like the one that the app would leave if it were killed now.
async fn left_by_a_kill(server: &Server) -> TempDir {
    let mut bytes = Vec::new();
    // Once the second mark is in the file, the write that had the first is complete.
    for _ in 0..2 {
        let id = fastrand::u64(1 << 40..);
        let mark = Job::bytes(id, &[RetryAfter(HOUR)]);
        server.send_with("marks", &[], mark.clone()).await;
        bytes = eventually(async || {
            let files = server.state.path().join("test").read_dir();
            let files = files.into_iter().flatten().flatten();
            let mut contents = files.filter_map(|it| fs::read(it.path()).ok());
            let marked = contents.find(|it| it.windows(mark.len()).any(|it| it == mark));
            marked.ok_or("the mark is not written".into())
        })
        .await;
    }
    let state = TempDir::new().unwrap();
    fs::create_dir(state.path().join("test")).unwrap();
    fs::write(state.path().join("test/killed.copies"), bytes).unwrap();
    state
}

fn sorted_calls(handler: &Scripted) -> Vec<(u64, u32)> {
    let mut calls = handler.calls();
    calls.sort();
    calls
}

fn each(ids: std::ops::Range<u64>, attempts: &[u32]) -> Vec<(u64, u32)> {
    let calls = ids.flat_map(|id| attempts.iter().map(move |attempt| (id, *attempt)));
    calls.collect()
}

/// Has `app` hold 1,000 retries, each of which will be retried once more.
async fn hold_retries(server: &Server, app: &RunningApp) {
    server.await_interest().await;
    (server.send_all("jobs", 0..1000, &[RetryAfter(3000), RetryAfter(10), Ack])).await;
    health(app, |it| it.counts.retried >= 1000).await;
}

#[tokio::test]
async fn a_silent_member_of_the_group_costs_another_no_retry() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let app = server.run(|b| _ = b.include(handler.on(member()))).await;
    hold_retries(&server, &app).await;
    let proxy = Proxy::start(server.port());
    let silent = NatsBroker::new(format!("127.0.0.1:{}", proxy.port()));
    let silent = (server.engine()).with_broker(silent, |b| _ = b.include(handler.on(member())));
    let _silent = silent.start().await.unwrap();
    proxy.swallow();

    health(&app, |it| it.counts.acked == 1000).await;
    assert_eq!(sorted_calls(&handler), each(0..1000, &[1, 2, 3]));
}

#[tokio::test]
async fn a_member_on_a_frozen_node_costs_another_no_retry() {
    let (server, handler) = (Server::on_all(Nats::cluster(3)).await, Scripted::default());
    let on = async |node: &Nats| {
        let broker = NatsBroker::new(node.url());
        let app = (server.engine()).with_broker(broker, |b| _ = b.include(handler.on(member())));
        app.start().await.unwrap()
    };
    let app = on(&server.nodes[0]).await;
    hold_retries(&server, &app).await;
    let _frozen = on(&server.nodes[1]).await;
    server.await_interest().await;
    server.nodes[1].freeze();

    health(&app, |it| it.counts.acked == 1000).await;
    server.nodes[1].thaw();
    assert_eq!(sorted_calls(&handler), each(0..1000, &[1, 2, 3]));
}

#[tokio::test]
async fn a_link_that_is_cut_while_copies_are_on_it_loses_and_repeats_none() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let proxy = Proxy::start(server.port());
    let broker = NatsBroker::new(format!("127.0.0.1:{}", proxy.port()));
    let app = (server.engine()).with_broker(broker, |b| _ = b.include(handler.on(member())));
    let app = app.start().await.unwrap();
    hold_retries(&server, &app).await;
    for calls in [1001, 1500, 2001] {
        handler.wait_for(calls).await;
        proxy.cut();
    }
    health(&app, |it| it.counts.acked == 1000).await;
    app.shutdown().await.unwrap();
    assert_eq!(sorted_calls(&handler), each(0..1000, &[1, 2, 3]));
}

#[tokio::test]
async fn a_connection_that_hears_no_echo_runs_its_retries() {
    let server = Server::start().await;
    let options = || ConnectOptions::new().no_echo();
    let hosts = options().connect(server.url()).await.unwrap();
    for broker in [
        NatsBroker::with_options(server.url(), options()),
        hosts.into(),
    ] {
        let handler = Scripted::default();
        let mut wire = server.client.subscribe("jobs").await.unwrap();
        let app = (server.engine()).with_broker(broker, |b| _ = b.include(handler.on("jobs")));
        let app = app.start().await.unwrap();
        (server.send("jobs", 1, &[RetryAfter(10), RetryAfter(10), Ack])).await;
        health(&app, |it| it.counts.acked == 1).await;
        app.shutdown().await.unwrap();
        assert_eq!(handler.calls(), each(1..2, &[1, 2, 3]));
        let last = wire.by_ref().skip(2).next().await.unwrap().headers.unwrap();
        assert_eq!(last.get(RETRY_COUNT_HEADER).unwrap().as_str(), "2");
    }
}

#[tokio::test]
async fn copies_that_wait_in_a_paused_or_full_mailbox_survive_a_kill() {
    for size in [1000, 3] {
        let (server, [old, new]) = (Server::start().await, [(); 2].map(|()| Scripted::default()));
        let mount = |b: &mut Mounts<()>| _ = b.include(old.on("jobs")).mailbox(size);
        let app = start(&server, server.state.path(), mount).await;
        for id in 0..20 {
            (server.send("jobs", id, &[RetryAfter(3000), Gate])).await;
            health(&app, |it| it.counts.retried > id).await;
        }
        app.subscription("jobs").unwrap().pause();
        health(&app, |it| it.counts.received >= 40).await;
        let state = left_by_a_kill(&server).await;
        app.shutdown_now().await.unwrap();

        new.open_gate();
        let app = start(&server, state.path(), |b| _ = b.include(new.on("jobs"))).await;
        eventually(async || {
            let mut calls = sorted_calls(&new);
            // The last write may have been seen with a postponed copy's successor and not its removal.
            calls.dedup();
            (calls == each(0..20, &[2]))
                .then_some(())
                .ok_or(format!("{calls:?}"))
        })
        .await;
        app.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn a_retry_of_a_retry_is_saved_in_its_place_and_a_settled_one_is_not() {
    let (server, [old, new]) = (Server::start().await, [(); 2].map(|()| Scripted::default()));
    let app = start(&server, server.state.path(), |b| {
        _ = b.include(old.on("jobs"))
    })
    .await;
    for (id, end) in [Ack, Drop, Reject, RetryAfter(10)].into_iter().enumerate() {
        (server.send("jobs", id as u64, &[RetryAfter(200), end, Gate])).await;
    }
    health(&app, |it| it.counts.dead_lettered == 1 && old.count() == 9).await;
    let state = left_by_a_kill(&server).await;
    app.shutdown_now().await.unwrap();

    new.open_gate();
    let app = start(&server, state.path(), |b| _ = b.include(new.on("jobs"))).await;
    health(&app, |it| it.counts.acked > 0 && it.pending_retries == 0).await;
    app.shutdown().await.unwrap();
    assert_eq!(new.calls(), [(3, 3)]);
}

#[tokio::test]
async fn copies_for_the_mount_on_out_retry_survive_a_kill() {
    let server = Server::start().await;
    let [asker, old, new] = [(); 3].map(|()| Scripted::default());
    let mount = |retries: &Scripted, b: &mut Mounts<()>| {
        b.include(asker.on("jobs")).out_retry("again");
        b.include(retries.on("again")).name("again");
    };
    let app = start(&server, server.state.path(), |b| mount(&old, b)).await;
    (server.send_all("jobs", 0..20, &[RetryAfter(10), Gate])).await;
    health(&app, |it| it.name == "again" && it.counts.received == 20).await;
    let state = left_by_a_kill(&server).await;
    app.shutdown_now().await.unwrap();

    new.open_gate();
    let app = start(&server, state.path(), |b| mount(&new, b)).await;
    health(&app, |it| it.counts.acked == 20).await;
    app.shutdown().await.unwrap();
    // The earliest is a suspect of the kill, and lets the others pass.
    let mut calls = new.calls();
    calls.sort();
    assert_eq!(calls, each(0..20, &[2]));
    assert_eq!(asker.calls(), each(0..20, &[1]));
}

#[tokio::test]
async fn a_retry_whose_letter_cannot_be_stored_survives_a_kill() {
    let server = Server::on(Nats::without_jetstream()).await;
    let [old, new] = [(); 2].map(|()| Scripted::default());
    fs::create_dir(server.state.path().join("test")).unwrap();
    fs::write(server.state.path().join("test/dead"), "").unwrap();
    let app = start(&server, server.state.path(), |b| {
        _ = b.include(old.on("jobs"))
    })
    .await;
    server.send("jobs", 1, &[RetryAfter(10), Reject]).await;
    cause(&app, "dead letters cannot be stored").await;
    let state = left_by_a_kill(&server).await;
    app.shutdown_now().await.unwrap();

    let app = start(&server, state.path(), |b| _ = b.include(new.on("jobs"))).await;
    health(&app, |it| it.counts.dead_lettered == 1).await;
    assert_eq!(new.calls(), [(1, 2)]);
}

#[tokio::test]
async fn a_copy_from_the_first_release_is_taken_and_saved_and_it_would_take_none_of_ours() {
    let (server, [old, new]) = (Server::start().await, [(); 2].map(|()| Scripted::default()));
    let mut wire = server.client.subscribe("jobs").await.unwrap();
    let app = start(&server, server.state.path(), |b| {
        _ = b.include(old.on(member()))
    })
    .await;
    let headers = [("x-callboard-owner", "group g"), (RETRY_COUNT_HEADER, "1")];
    (server.send_with("jobs", &headers, Job::bytes(1, &[Gate]))).await;
    old.wait_for(1).await;
    let state = left_by_a_kill(&server).await;
    app.shutdown_now().await.unwrap();

    let _app = start(&server, state.path(), |b| _ = b.include(new.on(member()))).await;
    new.wait_for(1).await;
    assert_eq!(new.calls(), [(1, 2)]);
    let ours = wire.by_ref().skip(1).next().await.unwrap().headers.unwrap();
    assert_ne!(ours.get("x-callboard-owner").unwrap().as_str(), "group g");
}
