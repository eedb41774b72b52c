//! Reading a stream by offset, through the broker's contract.

use std::{ops::Range, rc::Rc, time::SystemTime};

use callboard::{BrokerError, ErrorKind, prelude::*};
use callboard_core::broker::{Offset, Plan, Reader, Resume, Seekable};
use callboard_tests::{Job, Server, assert_mentions, connect, eventually};
use futures_util::StreamExt;
use serde_json::{Value, json};
use test_brokers::{Nats, Proxy};

use crate::{
    logs::run,
    unparsable::{SPACED, send_raw},
};

async fn open_at(url: String, source: JetStreamSubject) -> Result<Rc<dyn Seekable>, BrokerError> {
    let plans = [Plan::new("test".into(), source.into())];
    connect(NatsBroker::new(url))
        .await
        .seekable(&plans[0], &plans)
        .await
}

async fn open(server: &Server, source: JetStreamSubject) -> Rc<dyn Seekable> {
    open_at(server.url(), source).await.unwrap()
}

async fn resume(source: &dyn Seekable, offset: Option<Offset>) -> Offset {
    match source.resume(0, offset).await.unwrap() {
        Resume::After(offset) => offset,
        anew => panic!("{anew:?}"),
    }
}

async fn from_start(source: &dyn Seekable) -> Box<dyn Reader> {
    source.reader(None, resume(source, None).await, false)
}

/// Reads exactly the jobs `ids`, through outages. Returns the last offset and the losses.
async fn read(reader: &mut dyn Reader, ids: Range<u64>) -> (Offset, Vec<String>) {
    let (mut read, mut losses, mut last) = (Vec::new(), Vec::new(), 0);
    while read.len() < ids.clone().count() {
        let batch = match reader.next(ids.clone().count() - read.len()).await {
            Err(error) if error.kind() == ErrorKind::Unavailable => continue,
            batch => batch.unwrap(),
        };
        for (offset, delivery) in batch.deliveries {
            assert!(last < offset && offset <= batch.reached);
            last = offset;
            read.push(
                serde_json::from_slice::<Job>(&delivery.message.payload)
                    .unwrap()
                    .id,
            );
        }
        losses.extend(batch.loss);
    }
    assert!(read.iter().copied().eq(ids), "{read:?}");
    (last, losses)
}

async fn fill(server: &Server, subject: &str, ids: Range<u64>) {
    let before = server
        .stream("JOBS")
        .await
        .cached_info()
        .state
        .last_sequence;
    server.send_all(subject, ids.clone(), &[]).await;
    server.filled("JOBS", before + ids.end - ids.start).await;
}

#[tokio::test]
async fn a_reader_skips_and_repeats_nothing_across_a_cut_link_and_a_restart() {
    run(async {
        for nats in [Nats::start(), Nats::oldest()] {
            let server = Server::on(nats).await.and_jobs().await;
            let proxy = Proxy::start(server.port());
            let url = format!("127.0.0.1:{}", proxy.port());
            let source = open_at(url, Server::jobs()).await.unwrap();
            let mut reader = from_start(&*source).await;
            assert!(reader.next(10).await.unwrap().deliveries.is_empty());
            fill(&server, "jobs", 0..20_000).await;
            let (offset, _) = read(&mut *reader, 0..10_000).await;
            proxy.swallow();
            fill(&server, "jobs", 20_000..20_010).await;
            proxy.cut();
            proxy.restore();
            read(&mut *reader, 10_000..20_010).await;
            server.stop();
            server.restart();
            server.store("jobs", 20_010, &[]).await;
            assert!(read(&mut *reader, 20_010..20_011).await.1.is_empty());

            assert_eq!(resume(&*source, Some(offset)).await, offset);
            read(&mut *source.reader(None, offset, true), 10_000..10_005).await;
            read(&mut *source.reader(None, offset - 1, true), 9_999..10_005).await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_reader_outlasts_the_server_of_its_consumer() {
    run(async {
        let server = Server::cluster().await;
        let source = open(&server, Server::jobs()).await;
        let mut reader = from_start(&*source).await;
        fill(&server, "jobs", 0..100).await;
        read(&mut *reader, 0..100).await;
        let list = server.api("CONSUMER.LIST.JOBS", Value::Null).await;
        let host = &list["consumers"][0]["cluster"]["leader"];
        server
            .nodes
            .iter()
            .find(|it| host == it.name())
            .unwrap()
            .kill();
        let survivors = Server::on_all(
            server
                .nodes
                .into_iter()
                .filter(|it| host != it.name())
                .collect(),
        )
        .await;
        survivors.store("jobs", 100, &[]).await;
        read(&mut *reader, 100..101).await;
    })
    .await;
}

#[tokio::test]
async fn a_new_log_starts_at_the_durable_or_where_the_source_says() {
    run(async {
        let server = Server::with_jobs().await;
        fill(&server, "jobs", 0..5).await;
        let (time, latest) = (SystemTime::now(), Server::jobs().start_at_latest());
        let latest = open(&server, latest).await;
        fill(&server, "jobs", 5..10).await;
        read(&mut *from_start(&*latest).await, 5..10).await;
        for (source, first) in [
            (Server::jobs(), 0),
            (Server::jobs().start_at_sequence(3), 2),
            (Server::jobs().start_at_time(time), 5),
        ] {
            read(
                &mut *from_start(&*open(&server, source).await).await,
                first..10,
            )
            .await;
        }
        let later = open(&server, Server::jobs().start_at_sequence(13)).await;
        let mut later = from_start(&*later).await;
        assert!(later.next(1).await.unwrap().deliveries.is_empty());

        server.add_workers(json!({ "deliver_policy": "new" })).await;
        fill(&server, "jobs", 10..15).await;
        read(&mut *later, 12..15).await;
        let (source, pull) = (
            open(&server, Server::jobs()).await,
            "$JS.API.CONSUMER.MSG.NEXT.JOBS.workers",
        );
        let mut inbox = server.client.subscribe("inbox").await.unwrap();
        let pulled = server.client.publish_with_reply(pull, "inbox", "".into());
        pulled.await.unwrap();
        let first = inbox.next().await.unwrap();
        read(&mut *from_start(&*source).await, 10..15).await;
        server
            .client
            .request(first.reply.unwrap(), "+ACK".into())
            .await
            .unwrap();
        read(&mut *from_start(&*source).await, 11..15).await;

        drop(later);
        eventually(async || {
            let names = server.api("CONSUMER.NAMES.JOBS", Value::Null).await;
            (names["consumers"] == json!(["workers"]))
                .then_some(())
                .ok_or(names.to_string())
        })
        .await;
    })
    .await;
}

#[tokio::test]
async fn what_was_removed_unread_is_reported_and_other_subjects_are_not() {
    run(async {
        let server = Server::start().await;
        server.add_stream("JOBS", "jobs.*").await;
        let source = JetStreamSubject::new("jobs.a", "JOBS").and_subject("jobs.b");
        let source = open(&server, source.durable("workers")).await;
        let mut reader = from_start(&*source).await;
        fill(&server, "jobs.a", 0..2).await;
        fill(&server, "jobs.b", 2..4).await;
        fill(&server, "jobs.other", 0..6).await;
        let (mut reached, _) = read(&mut *reader, 0..4).await;
        while reached >> 64 < 10 {
            reached = reader.next(1).await.unwrap().reached;
        }
        server.api("STREAM.PURGE.JOBS", Value::Null).await;
        fill(&server, "jobs.a", 4..8).await;
        assert!(
            read(&mut *source.reader(None, reached, false), 4..8)
                .await
                .1
                .is_empty()
        );

        server.api("STREAM.PURGE.JOBS", json!({ "keep": 1 })).await;
        let (_, losses) = read(&mut *source.reader(None, reached, false), 7..8).await;
        assert_mentions(losses.concat(), &["JOBS", "11 to 13"]);
    })
    .await;
}

#[tokio::test]
async fn a_stream_that_was_made_again_is_told_however_long_it_is() {
    run(async {
        let server = Server::with_jobs().await;
        let source = open(&server, Server::jobs()).await;
        for count in [3, 5, 9] {
            server.api("STREAM.DELETE.JOBS", Value::Null).await;
            server.add_stream("JOBS", "jobs").await;
            fill(&server, "jobs", 0..5).await;
            let mut reader = source.reader(None, 0, false);
            let (offset, _) = read(&mut *reader, 0..5).await;
            server.api("STREAM.DELETE.JOBS", Value::Null).await;
            server.add_stream("JOBS", "jobs").await;
            fill(&server, "jobs", 0..count).await;
            assert_eq!(reader.next(1).await.unwrap_err().kind(), ErrorKind::Invalid);
            assert!(matches!(
                source.resume(0, Some(offset)).await,
                Ok(Resume::Anew(_))
            ));
        }
    })
    .await;
}

#[tokio::test]
async fn a_message_that_the_client_cannot_parse_comes_in_its_place_with_a_defect() {
    run(async {
        let server = Server::with_jobs().await;
        fill(&server, "jobs", 0..3).await;
        for id in [3, 4] {
            send_raw(&server, b"jobs", SPACED, id).await;
        }
        server.filled("JOBS", 5).await;
        fill(&server, "jobs", 5..7).await;
        let source = open(&server, Server::jobs()).await;
        let (mut reader, mut defects) = (from_start(&*source).await, Vec::new());
        while defects.len() < 7 {
            let batch = reader.next(10).await.unwrap_or_default();
            defects.extend(batch.deliveries.iter().map(|it| it.1.defect.is_some()));
        }
        assert_eq!(defects, [false, false, false, true, true, false, false]);
    })
    .await;
}

#[tokio::test]
async fn a_source_needs_a_durable_name_and_limits_retention() {
    run(async {
        let server = Server::start().await;
        let config = json!({ "subjects": ["jobs"], "retention": "workqueue" });
        server.create_stream("JOBS", config).await;
        for (source, words) in [
            (JetStreamSubject::new("jobs", "JOBS"), ".durable(..)"),
            (Server::jobs(), "limits retention"),
            (
                JetStreamSubject::new("new", "NEW").durable("d"),
                "does not exist",
            ),
        ] {
            let refusal = open_at(server.url(), source).await.err().unwrap();
            assert_mentions(refusal.to_string(), &[words]);
        }
        let made = JetStreamSubject::new("new", "NEW")
            .durable("d")
            .create_stream();
        assert_eq!(open(&server, made).await.name(), "NEW/d");
    })
    .await;
}

#[tokio::test]
async fn a_stream_that_lost_its_end_is_read_on_from_what_was_stored_since() {
    run(async {
        let server = Server::with_jobs().await;
        let source = open(&server, Server::jobs()).await;
        fill(&server, "jobs", 0..3).await;
        // As if two more had been read at this time, and were then lost.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos();
        let lost = 5 << 64 | now;
        assert_eq!(resume(&*source, Some(lost)).await, lost);
        fill(&server, "jobs", 3..8).await;
        let stale = source.reader(None, lost, false).next(1).await;
        assert_eq!(stale.unwrap_err().kind(), ErrorKind::Invalid);
        let after = resume(&*source, Some(lost)).await;
        read(&mut *source.reader(None, after, false), 3..8).await;
    })
    .await;
}
