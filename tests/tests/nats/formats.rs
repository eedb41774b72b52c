//! What earlier releases left in the state folder stays readable.
//!
//! `format-1.copies.gz` must never be made again. It is the file of an app `test`, on
//! `nats://127.0.0.1:4222`, whose subscription `jobs` had asked to retry jobs 0 to 100. Job 100 is
//! due in the year 9999, and the rest are overdue.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use callboard_tests::{Job, Scripted, Server, Step::*, health};
use flate2::read::GzDecoder;
use redb::{Database, TableDefinition};

fn table(name: &str) -> TableDefinition<'_, u64, &'static [u8]> {
    TableDefinition::new(name)
}

/// Puts the fixture into a state folder, as if its broker had been at `address`.
pub fn format_1_copies(state: &Path, address: &str) -> PathBuf {
    let path = state.join("test/earlier.copies");
    fs::create_dir_all(state.join("test")).unwrap();
    let mut fixture = GzDecoder::new(&include_bytes!("format-1.copies.gz")[..]);
    io::copy(&mut fixture, &mut fs::File::create(&path).unwrap()).unwrap();

    let database = Database::open(&path).unwrap();
    let write = database.begin_write().unwrap();
    let here = format!("test\n{address}\njobs");
    write
        .rename_table(table("test\nnats://127.0.0.1:4222\njobs"), table(&here))
        .unwrap();
    write.commit().unwrap();
    path
}

/// Puts a letter of the subscription `jobs` there, in format 1.
pub fn format_1_letter(state: &Path, address: &str) {
    let text = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
    let headers = ["x-callboard-handler", "jobs", "x-callboard-broker", address];
    let headers = headers.map(text).concat();
    let letter = [b"\x01\0\x04jobs\0\x02", &headers[..], &text("payload")].concat();
    fs::create_dir_all(state.join("test/dead")).unwrap();
    fs::write(state.join("test/dead/1-a.letter"), letter).unwrap();
}

#[tokio::test]
async fn a_format_1_file_is_adopted_whole() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let path = format_1_copies(server.state.path(), &server.url());
    let app = server.run(|b| _ = b.include(handler.on("jobs"))).await;
    let state = health(&app, |it| {
        it.counts.acked == 100 && it.pending_retries == 1 && !path.exists()
    })
    .await;
    assert_eq!(state.causes, [""; 0]);
    let mut copies = handler.seen();
    copies.sort_by_key(|copy| copy.id);
    assert_eq!(copies.len(), 100);
    for (copy, id) in copies.iter().zip(0..) {
        let message = &copy.message;
        assert_eq!(message.payload, Job::bytes(id, &[RetryAfter(5000), Ack]));
        assert_eq!((&*message.subject, copy.attempt), ("jobs", 2));
        assert_eq!(message.reply(), Some("answers"));
        let tags = message.headers.iter().filter(|(name, _)| *name == "Tag");
        assert_eq!(Vec::from_iter(tags.map(|(_, tag)| tag)), ["a", "é"]);
        assert_eq!(message.headers.get_str("Nats-Rollup"), Some("sub"));
    }
}

#[tokio::test]
async fn a_format_1_file_is_left_to_its_owner_and_adopted_after_a_kill() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let live = format_1_copies(server.state.path(), &server.url());
    let owner = Database::open(&live).unwrap();
    owner.begin_write().unwrap().commit().unwrap();
    // A copy of a database that is open is what a kill leaves.
    let killed = live.with_file_name("killed.copies");
    fs::copy(&live, &killed).unwrap();

    let app = server.run(|b| _ = b.include(handler.on("jobs"))).await;
    let state = health(&app, |it| it.counts.acked >= 100 && !killed.exists()).await;
    app.shutdown().await.unwrap();
    assert_eq!((state.pending_retries, state.causes), (1, vec![]));
    assert_eq!((handler.count(), live.exists()), (100, true));
}
