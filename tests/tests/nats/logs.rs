//! Logs and channels, through the broker's contract.

use std::rc::Rc;

use bytes::Bytes;
use callboard::{BrokerError, ErrorKind, prelude::*};
use callboard_core::broker::{Heard, LogStore, LogWriter, Offset};
use callboard_tests::{PATIENCE, Server, assert_mentions, connect, eventually};
use futures_util::{StreamExt, stream::LocalBoxStream};
use serde_json::{Value, json};
use test_brokers::{Nats, Proxy};
use tokio::{task::LocalSet, time::timeout};

pub(crate) const LOGS: &str = "CALLBOARD_LOGS_test";
const CHANNELS: &str = "CALLBOARD_CHANNELS_test";

pub(crate) async fn run(test: impl Future<Output = ()>) {
    let local = LocalSet::new();
    timeout(PATIENCE * 2, local.run_until(test)).await.unwrap();
}

async fn logs_at(url: String) -> Rc<dyn LogStore> {
    connect(NatsBroker::new(url)).await.logs().unwrap()
}

async fn read(logs: &dyn LogStore, log: &str) -> Result<Vec<Bytes>, BrokerError> {
    let (mut cursor, mut all) = (logs.read(log).await?, Vec::new());
    loop {
        match cursor.next().await? {
            more if more.is_empty() => return Ok(all),
            more => all.extend(more),
        }
    }
}

async fn append(writer: &mut dyn LogWriter, record: &Bytes) -> Offset {
    eventually(async || match writer.append(record.clone()).await {
        Err(error) if error.kind() == ErrorKind::Busy => panic!("{error}"),
        result => result.map_err(|it| it.to_string()),
    })
    .await
}

async fn claim(logs: &dyn LogStore, log: &str) -> Box<dyn LogWriter> {
    eventually(async || logs.claim(log).await.map_err(|it| it.to_string())).await
}

async fn send(logs: &dyn LogStore, text: &'static str) {
    eventually(async || {
        logs.send("c", text.into())
            .await
            .map_err(|it| it.to_string())
    })
    .await;
}

/// What is heard through `last`. A send that was tried again may be heard twice.
async fn hear(heard: &mut LocalBoxStream<'static, Heard>, last: &str) -> Vec<Bytes> {
    let mut all = Vec::new();
    while all.last().is_none_or(|it| it != last) {
        all.push(heard.next().await.unwrap().payload);
    }
    all.dedup();
    all
}

async fn fences_trims_and_reads(server: Server) {
    let (one, other) = (logs_at(server.url()).await, logs_at(server.url()).await);
    let name = "a.b *>\r\n\u{e9}/0";
    assert!(read(&*one, name).await.unwrap().is_empty());
    let (mut first, mut beside) = (claim(&*one, name).await, claim(&*one, "a").await);
    let sizes = (0..12).map(|_| one.max_record()).chain(1..1500);
    let records = Vec::from_iter(sizes.map(|size| Bytes::from(vec![size as u8; size])));
    let mut offsets = Vec::new();
    for record in &records {
        offsets.push(append(&mut *first, record).await);
    }
    append(&mut *beside, &"beside".into()).await;
    assert!(read(&*other, name).await.unwrap() == records);

    let mut second = claim(&*other, name).await;
    let late = first.append("late".into()).await.unwrap_err();
    assert_eq!(late.kind(), ErrorKind::Busy, "{late}");
    let last = append(&mut *second, &"last".into()).await;
    second.trim(offsets[records.len() - 1]).await.unwrap();
    let rest = [records[records.len() - 1].clone(), "last".into()];
    let is_trimmed = async || read(&*one, name).await.is_ok_and(|it| it == rest);
    eventually(async || is_trimmed().await.then_some(()).ok_or("untrimmed".into())).await;
    second.trim(last).await.unwrap();
    let late = first.append("last".into()).await.unwrap_err();
    assert_eq!(late.kind(), ErrorKind::Busy, "{late}");
    assert_eq!(read(&*one, "a").await.unwrap(), ["beside"]);
    let config = server.stream(LOGS).await.cached_info().config.clone();
    assert_eq!(config.num_replicas, server.nodes.len());
}

#[tokio::test]
async fn a_claim_fences_the_writer_before_it() {
    run(async {
        fences_trims_and_reads(Server::start().await).await;
        fences_trims_and_reads(Server::on(Nats::oldest()).await).await;
    })
    .await;
}

async fn outlasts_its_leader(nodes: Vec<Nats>) {
    let server = Server::on_all(nodes).await;
    let logs = logs_at(server.url()).await;
    let mut writer = claim(&*logs, "log").await;
    send(&*logs, "before").await;
    let mut heard =
        eventually(async || logs.listen("c", true).await.map_err(|it| it.to_string())).await;
    let records = Vec::from_iter((0..200).map(|it| Bytes::from(it.to_string())));
    for (index, record) in records.iter().enumerate() {
        if index == 100 {
            server.leader_of(LOGS).await.kill();
        }
        append(&mut *writer, record).await;
    }
    send(&*logs, "after").await;
    assert_eq!(hear(&mut heard, "after").await, ["before", "after"]);
    let read = eventually(async || read(&*logs, "log").await.map_err(|it| it.to_string()));
    assert_eq!(read.await, records);
    claim(&*logs, "log").await;
    let fenced = eventually(
        async || match writer.append("late".into()).await.unwrap_err() {
            error if error.kind() == ErrorKind::Busy => Ok(()),
            error => Err(error.to_string()),
        },
    );
    fenced.await;
}

#[tokio::test]
async fn a_writer_and_a_listener_outlast_a_leader() {
    run(outlasts_its_leader(Nats::cluster(3))).await;
}

#[tokio::test]
async fn a_writer_and_a_listener_outlast_a_leader_of_the_oldest_release() {
    run(outlasts_its_leader(Nats::oldest_cluster(3))).await;
}

#[tokio::test]
async fn a_record_whose_receipt_was_lost_is_not_taken_for_a_rival() {
    run(async {
        let server = Server::start().await;
        let logs = logs_at(server.url()).await;
        let mut writer = claim(&*logs, "log").await;
        // What an append leaves behind when only its receipt is lost.
        let expects = [("Nats-Expected-Last-Subject-Sequence", "1")];
        server
            .send_with("_CALLBOARD.dead.test~logs.log", &expects, "one")
            .await;
        server.filled(LOGS, 2).await;
        assert_eq!(writer.append("one".into()).await, Ok(2));
        assert_eq!(writer.append("two".into()).await, Ok(3));
        assert_eq!(read(&*logs, "log").await.unwrap(), ["one", "two"]);
    })
    .await;
}

#[tokio::test]
async fn a_deleted_record_a_purge_and_a_deleted_stream_are_told() {
    run(async {
        let server = Server::start().await;
        let logs = logs_at(server.url()).await;
        let mut writer = claim(&*logs, "log").await;
        for record in ["one", "two", "three"] {
            append(&mut *writer, &record.into()).await;
        }
        server
            .api(&format!("STREAM.MSG.DELETE.{LOGS}"), json!({ "seq": 3 }))
            .await;
        assert_mentions(
            read(&*logs, "log").await.unwrap_err().to_string(),
            &["damaged", "sequence 3"],
        );
        for (operation, word) in [("PURGE", "purged"), ("DELETE", "deleted")] {
            server
                .api(&format!("STREAM.{operation}.{LOGS}"), Value::Null)
                .await;
            let lost = writer.append("four".into()).await.unwrap_err();
            assert_eq!(lost.kind(), ErrorKind::Busy);
            assert_mentions(lost.to_string(), &[word]);
            writer = claim(&*logs, "log").await;
            assert!(read(&*logs, "log").await.unwrap().is_empty());
        }
    })
    .await;
}

#[tokio::test]
async fn a_log_that_ends_before_its_claim_is_not_read() {
    run(async {
        let server = Server::start().await;
        let logs = logs_at(server.url()).await;
        let _writer = claim(&*logs, "log").await;
        // A deposed leader answers in the same way.
        server
            .api(&format!("STREAM.PURGE.{LOGS}"), Value::Null)
            .await;
        let refusal = logs.read("log").await.err().unwrap();
        assert_eq!(refusal.kind(), ErrorKind::Unavailable);
        assert_mentions(refusal.to_string(), &["before the claim"]);
    })
    .await;
}

#[tokio::test]
async fn a_stream_that_would_lose_records_is_refused() {
    run(async {
        let server = Server::start().await;
        let logs = logs_at(server.url()).await;
        for (field, value, words) in [
            ("max_age", json!(3_600_000_000_000_u64), "max_age"),
            ("max_bytes", json!(1 << 20), "drops old messages"),
            ("max_msgs_per_subject", json!(5), "max_msgs_per_subject"),
            ("retention", json!("workqueue"), "limits retention"),
            ("subjects", json!(["other"]), "lacks the subject"),
        ] {
            let mut config = json!({ "subjects": ["_CALLBOARD.dead.test~logs.>"] });
            config[field] = value;
            server.create_stream(LOGS, config).await;
            let refusal = logs.claim("log").await.err().unwrap();
            assert_mentions(refusal.to_string(), &[LOGS, words]);
            server
                .api(&format!("STREAM.DELETE.{LOGS}"), Value::Null)
                .await;
        }
    })
    .await;
}

#[tokio::test]
async fn an_account_that_demands_sizes_gets_logs_and_a_full_one_says_so() {
    run(async {
        let limits = "max_file: 6MB, max_mem: 0, max_bytes_required: true";
        let account =
            format!("A {{ jetstream {{ {limits} }}, users: [{{ user: a, password: x }}] }}");
        let config = format!("accounts {{ {account} }}\nno_auth_user: a\nmax_payload: 65536");
        let server = Server::on(Nats::with_config(&config)).await;
        let logs = logs_at(server.url()).await;
        let (mut writer, record) = (claim(&*logs, "log").await, vec![1; logs.max_record()]);
        send(&*logs, "heard").await;
        let full = loop {
            if let Err(error) = writer.append(record.clone().into()).await {
                break error;
            }
        };
        assert_eq!(full.kind(), ErrorKind::Refused);
        assert_mentions(full.to_string(), &[LOGS, "more room"]);
    })
    .await;
}

#[tokio::test]
async fn a_listener_misses_nothing_across_a_cut_link_and_a_deleted_stream() {
    run(async {
        let server = Server::start().await;
        let proxy = Proxy::start(server.port());
        let sender = logs_at(server.url()).await;
        let listener = logs_at(format!("127.0.0.1:{}", proxy.port())).await;
        send(&*sender, "early").await;
        let mut recent = listener.listen("c", true).await.unwrap();
        let mut heard = listener.listen("c", false).await.unwrap();
        send(&*sender, "one").await;
        assert_eq!(hear(&mut recent, "one").await, ["early", "one"]);
        assert_eq!(hear(&mut heard, "one").await, ["one"]);

        proxy.swallow();
        send(&*sender, "two").await;
        proxy.cut();
        proxy.restore();
        send(&*sender, "three").await;
        assert_eq!(hear(&mut heard, "three").await, ["two", "three"]);

        server
            .api(&format!("STREAM.DELETE.{CHANNELS}"), Value::Null)
            .await;
        let anew = ["a", "b", "c", "d", "e", "f"];
        for text in anew {
            send(&*sender, text).await;
        }
        assert_eq!(hear(&mut heard, "f").await, anew);
    })
    .await;
}
