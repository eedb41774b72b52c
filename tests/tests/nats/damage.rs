//! A damaged file in the state folder delivers nothing altered, hides no loss, and is kept.

use std::{
    fs,
    path::{Path, PathBuf},
};

use callboard::{Selection, Status};
use callboard_tests::{Job, Scripted, Server, Step::*, assert_mentions, cause, eventually, health};
use test_brokers::Nats;

use crate::formats::format_1_copies;

fn files(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    entries.map(|entry| entry.unwrap().path()).collect()
}

/// Changes the last byte of `text` wherever the file has it, or only in the first place.
fn flip(path: &Path, text: &[u8], is_everywhere: bool) {
    let mut bytes = fs::read(path).unwrap();
    let places = (text.len()..=bytes.len()).filter(|end| bytes[..*end].ends_with(text));
    let places = Vec::from_iter(places.take(if is_everywhere { usize::MAX } else { 1 }));
    assert!(!places.is_empty());
    places.iter().for_each(|end| bytes[end - 1] ^= 1);
    fs::write(path, bytes).unwrap();
}

#[tokio::test]
async fn the_undamaged_retries_of_a_file_run_once_and_every_instance_reports_it() {
    for (text, lost) in [
        (&b"\"id\":4"[..], Some(4)),
        (b"\"subscription\":\"jobs", None),
    ] {
        let (server, [old, new]) = (Server::start().await, [(); 2].map(|()| Scripted::default()));
        let first = server.run(|b| _ = b.include(old.on("jobs"))).await;
        server.send_all("jobs", 0..10, &[Gate]).await;
        first.shutdown_now().await.unwrap();
        let file = files(server.state.path().join("test")).remove(0);
        flip(&file, text, false);

        new.open_gate();
        let whole = Vec::from_iter((0..10).filter(|id| Some(*id) != lost));
        for _ in 0..2 {
            let app = server.run(|b| _ = b.include(new.on("jobs"))).await;
            assert_mentions(cause(&app, "is damaged").await, &[file.to_str().unwrap()]);
            new.wait_for(whole.len()).await;
            health(&app, |it| {
                it.status == Status::Degraded && it.pending_retries == 0
            })
            .await;
            app.shutdown().await.unwrap();
            assert_eq!(new.ids(), whole);
            assert_eq!(files(server.state.path().join("test")), [file.as_path()]);
        }
    }
}

#[tokio::test]
async fn a_flipped_byte_in_a_format_1_file_is_reported_and_not_delivered() {
    for text in [&b"\"id\":42"[..], b"\njobs"] {
        let (server, handler) = (Server::start().await, Scripted::default());
        let file = format_1_copies(server.state.path(), &server.url());
        flip(&file, text, true);
        for _ in 0..2 {
            let app = server.run(|b| _ = b.include(handler.on("jobs"))).await;
            assert_mentions(
                cause(&app, "cannot be read").await,
                &[file.to_str().unwrap()],
            );
            app.shutdown().await.unwrap();
            assert_eq!((handler.count(), file.exists()), (0, true));
        }
    }
}

#[tokio::test]
async fn a_damaged_letter_is_reported_and_the_others_are_listed() {
    let server = Server::on(Nats::without_jetstream()).await;
    let app = (server.run(|b| _ = b.include(Scripted::default().on("jobs")))).await;
    server.send("jobs", 1, &[Reject]).await;
    health(&app, |it| it.counts.dead_lettered == 1).await;
    let file = files(server.state.path().join("test/dead")).remove(0);
    flip(&file, b"\"id\":1", false);
    server.send("jobs", 2, &[Reject]).await;
    health(&app, |it| it.counts.dead_lettered == 2).await;

    assert_mentions(cause(&app, "is damaged").await, &[file.to_str().unwrap()]);
    let mut letters = app.dead_letters().list(Selection::default());
    let letter = letters.recv().await.unwrap().unwrap();
    assert_eq!(letter.message.payload, Job::bytes(2, &[Reject]));
    assert!(letters.recv().await.unwrap().is_none());
    fs::remove_file(file).unwrap();
    health(&app, |it| it.causes.is_empty()).await;
}

#[tokio::test]
async fn a_file_that_is_deleted_under_its_owner_is_written_again() {
    let server = Server::start().await;
    let start = || server.run(|b| _ = b.include(Scripted::default().on("jobs")));
    let (app, folder) = (start().await, server.state.path().join("test"));
    let written = async || {
        let file = files(&folder)
            .into_iter()
            .find(|it| it.extension().unwrap() == "copies");
        file.ok_or("there is no file".into())
    };
    server.send_all("jobs", 0..10, &[RetryNever]).await;
    fs::remove_file(eventually(&written).await).unwrap();
    fs::remove_file(eventually(&written).await).unwrap();
    app.shutdown().await.unwrap();
    health(&start().await, |it| it.pending_retries == 10).await;
}
