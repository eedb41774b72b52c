//! What earlier releases left in the state folder stays readable.
//!
//! `format-1.copies.gz` must never be made again. It is the file of an app `test`, on
//! `nats://127.0.0.1:4222`, whose subscription `jobs` had asked to retry jobs 0 to 100. Job 100 is
//! due in the year 9999, and the rest are overdue.

use std::{fs, io};

use callboard_tests::{Job, Scripted, Server, Step::*, health};
use flate2::read::GzDecoder;
use redb::{Database, TableDefinition};

fn table(name: &str) -> TableDefinition<'_, u64, &'static [u8]> {
    TableDefinition::new(name)
}

#[tokio::test]
async fn a_format_1_file_is_adopted_whole() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let folder = server.state.path().join("test");
    let path = folder.join("earlier.copies");
    fs::create_dir(folder).unwrap();
    let mut fixture = GzDecoder::new(&include_bytes!("format-1.copies.gz")[..]);
    io::copy(&mut fixture, &mut fs::File::create(&path).unwrap()).unwrap();

    // Copies go only to the broker that they came from, and this one has another port.
    let database = Database::open(&path).unwrap();
    let write = database.begin_write().unwrap();
    let here = format!("test\n{}\njobs", server.url());
    write
        .rename_table(table("test\nnats://127.0.0.1:4222\njobs"), table(&here))
        .unwrap();
    write.commit().unwrap();
    drop(database);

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
