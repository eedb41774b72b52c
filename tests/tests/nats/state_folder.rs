//! Pending Core retries outlive the process.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf};

use callboard::{Status, prelude::*};
use callboard_tests::{
    Logs, Scripted, Server, Step::*, assert_mentions, cause, eventually, health, ms,
};
use tempfile::TempDir;

const HOUR: u64 = 3_600_000;

fn files(server: &Server) -> Vec<PathBuf> {
    let entries = fs::read_dir(server.state.path().join("test"))
        .into_iter()
        .flatten();
    entries.map(|entry| entry.unwrap().path()).collect()
}

#[tokio::test]
async fn copies_survive_a_restart_with_their_due_times() {
    let logs = Logs::capture();
    let (server, handler) = (Server::start().await, Scripted::default());
    let start = || server.run(|b| _ = b.include(handler.on("jobs")).name("survivor"));
    let first = start().await;
    assert_eq!(files(&server).len(), 0, "the folder is made at first need");
    server
        .send_all("jobs", 0..1000, &[RetryAfter(4000), Ack])
        .await;
    let firsts = handler.wait_for(1000).await;
    first.shutdown().await.unwrap();
    for (path, mode) in [
        (&files(&server)[0], 0o600),
        (&server.state.path().join("test"), 0o700),
    ] {
        assert_eq!(
            fs::metadata(path).unwrap().permissions().mode() & 0o777,
            mode
        );
    }

    let second = start().await;
    logs.line(&["\"survivor\"", "adopted 1000"]).await;
    let seen = handler.wait_for(2000).await;
    second.shutdown().await.unwrap();
    assert!(
        seen[1000..]
            .iter()
            .all(|again| again.attempt == 2 && again.at - firsts[again.id as usize].at >= ms(4000))
    );
    assert_eq!((handler.count(), files(&server).len()), (2000, 0));
}

#[tokio::test]
async fn replicas_share_a_folder_and_adopt_only_from_the_dead() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let start = || server.run(|b| _ = b.include(handler.on("jobs")));
    let old = start().await;
    server.send_all("jobs", 0..10, &[RetryAfter(HOUR)]).await;
    eventually(async || {
        (files(&server).len() == 1 && handler.count() == 10)
            .then_some(())
            .ok_or("no file".into())
    })
    .await;
    let new = start().await;
    server.send("jobs", 10, &[RetryAfter(1500), Ack]).await;
    health(&new, |it| it.counts.acked == 1 && it.pending_retries == 0).await;
    health(&old, |it| it.pending_retries == 10).await;

    old.shutdown().await.unwrap();
    health(&new, |it| {
        it.pending_retries == 10 && files(&server).len() == 1
    })
    .await;
}

#[tokio::test]
async fn a_queue_group_member_with_another_disk_takes_the_copies_over() {
    let server = Server::start().await;
    let [old, new] = [(); 2].map(|()| Scripted::default());
    let source = CoreSubject::new("jobs").queue_group("g");
    let first = server.run(|b| _ = b.include(old.on(source.clone()))).await;
    server
        .send_all("jobs", 0..5000, &[RetryAfter(5000), Ack])
        .await;
    let firsts = old.wait_for(5000).await;

    let other_disk = TempDir::new().unwrap();
    let second = server
        .app(|b| _ = b.include(new.on(source)))
        .state_dir(other_disk.path());
    let second = second.start().await.unwrap();
    first.shutdown().await.unwrap();
    assert_eq!(files(&server).len(), 0);
    health(&second, |it| {
        it.counts.acked + old.count() as u64 - 5000 == 5000
    })
    .await;
    assert!(
        new.seen()
            .iter()
            .all(|again| again.at - firsts[again.id as usize].at >= ms(5000))
    );
}

#[tokio::test]
async fn copies_for_another_broker_are_left_alone_and_reported() {
    let logs = Logs::capture();
    let (production, staging, handler) = (
        Server::start().await,
        Server::start().await,
        Scripted::default(),
    );
    let first = production.run(|b| _ = b.include(handler.on("jobs"))).await;
    production.send("jobs", 1, &[RetryAfter(HOUR)]).await;
    handler.wait_for(1).await;
    first.shutdown().await.unwrap();

    let stranger = staging
        .app(|b| _ = b.include(handler.on("jobs")))
        .state_dir(production.state.path());
    let stranger = stranger.start().await.unwrap();
    logs.line(&[
        &format!("1 of \"jobs\" on \"{}\"", production.url()),
        "left there",
        "WARN",
    ])
    .await;
    assert_eq!(stranger.health().subscriptions[0].pending_retries, 0);
    health(
        &production.run(|b| _ = b.include(handler.on("jobs"))).await,
        |it| it.pending_retries == 1,
    )
    .await;
}

#[tokio::test]
async fn an_unwritable_folder_degrades_health_until_it_is_mended() {
    let (server, handler) = (Server::start().await, Scripted::default());
    // A file in the folder's place stops even root.
    let obstacle = server.state.path().join("test");
    fs::write(&obstacle, "").unwrap();
    let start = || server.run(|b| _ = b.include(handler.on("jobs")));
    let app = start().await;
    server.send("jobs", 1, &[RetryAfter(HOUR)]).await;
    assert_mentions(
        cause(&app, "in memory only").await,
        &[obstacle.to_str().unwrap()],
    );
    server.send("jobs", 2, &[RetryAfter(10), Ack]).await;
    health(&app, |it| {
        it.counts.acked == 1 && it.status == Status::Degraded
    })
    .await;

    fs::remove_file(&obstacle).unwrap();
    health(&app, |it| it.causes.is_empty()).await;
    app.shutdown().await.unwrap();
    health(&start().await, |it| it.pending_retries == 1).await;
}

#[tokio::test]
async fn copies_that_could_not_be_saved_make_shutdown_an_error() {
    let (server, handler) = (Server::start().await, Scripted::default());
    fs::write(server.state.path().join("test"), "").unwrap();
    let app = server.run(|b| _ = b.include(handler.on("jobs"))).await;
    server.send("jobs", 1, &[RetryAfter(HOUR)]).await;
    assert_mentions(
        app.shutdown().await.unwrap_err(),
        &["1 pending retries are lost"],
    );
}

#[tokio::test]
async fn a_damaged_file_degrades_health_and_is_left_there() {
    let damages: [fn(&mut Vec<u8>); 3] = [
        |bytes| bytes.fill(0xAB),
        |bytes| bytes.truncate(5000),
        |bytes| bytes[4096..].fill(0xAB),
    ];
    for damage in damages {
        let (server, handler) = (Server::start().await, Scripted::default());
        let start = || server.run(|b| _ = b.include(handler.on("jobs")));
        let first = start().await;
        server.send("jobs", 1, &[RetryAfter(HOUR)]).await;
        first.shutdown().await.unwrap();
        let file = files(&server).remove(0);
        let mut bytes = fs::read(&file).unwrap();
        damage(&mut bytes);
        fs::write(&file, bytes).unwrap();

        let app = start().await;
        assert_mentions(
            cause(&app, "cannot be read").await,
            &[file.to_str().unwrap()],
        );
        server.send("jobs", 2, &[RetryAfter(100), Ack]).await;
        health(&app, |it| it.counts.acked == 1).await;
        fs::remove_file(file).unwrap();
        health(&app, |it| it.causes.is_empty()).await;
    }
}

#[tokio::test]
async fn messages_saved_by_a_shutdown_wait_for_room_in_the_next_mailbox() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let first = server.run(|b| _ = b.include(handler.on("jobs"))).await;
    server.send_all("jobs", 0..12, &[Gate]).await;
    first.shutdown_now().await.unwrap();

    let second = server
        .run(|b| _ = b.include(handler.on("jobs")).mailbox(3))
        .await;
    health(&second, |it| it.counts.received >= 12).await;
    handler.open_gate();
    let counts = health(&second, |it| it.counts.acked + it.counts.dropped == 12)
        .await
        .counts;
    assert_eq!(counts.dropped, 0);
}
