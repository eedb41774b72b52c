//! Reading by offset, through the broker's contract.

use std::rc::Rc;

use bytes::Bytes;
use callboard::prelude::*;
use callboard_core::broker::{Offset, Plan, Reader, Resume, Seekable};
use callboard_tests::{PATIENCE, Topic, assert_mentions, connect};
use pulsar::{Payload, proto::MessageMetadata};
use tokio::{task::LocalSet, time::timeout};

async fn open(topic: &Topic<'_>) -> Rc<dyn Seekable> {
    let connection = connect(PulsarBroker::new(topic.broker.url())).await;
    let plan = Plan::new("test".into(), topic.source().into());
    let source = connection.seekable(&plan, &[]).await.unwrap();
    source.subscribe(true).await.unwrap();
    source
}

async fn start(source: &dyn Seekable, offset: Option<Offset>) -> Offset {
    match source.resume(0, offset).await.unwrap() {
        Resume::After(offset) => offset,
        anew => panic!("{anew:?}"),
    }
}

/// Reads `count` messages through any errors. Returns them, and the losses that it was told.
async fn read(reader: &mut dyn Reader, count: usize) -> (Vec<(Offset, Bytes)>, Vec<String>) {
    let (mut messages, mut losses) = (Vec::new(), Vec::new());
    while messages.len() < count {
        let Ok(batch) = reader.next(100).await else {
            tokio::time::sleep(callboard_tests::ms(50)).await;
            continue;
        };
        let deliveries = batch.deliveries.into_iter();
        messages.extend(deliveries.map(|(offset, it)| (offset, it.message.payload.clone())));
        losses.extend(batch.loss);
    }
    assert!(messages.is_sorted_by(|one, next| one.0 < next.0));
    (messages, losses)
}

async fn run(test: impl Future<Output = ()>) {
    timeout(PATIENCE, LocalSet::new().run_until(test))
        .await
        .unwrap();
}

fn texts(texts: &'static str) -> impl Iterator<Item = Bytes> {
    texts.split(' ').map(Bytes::from)
}

fn chunk(uuid: &str, index: i32, text: &str) -> Payload {
    let metadata = MessageMetadata {
        uuid: Some(uuid.into()),
        chunk_id: Some(index),
        num_chunks_from_msg: Some(2),
        total_chunk_msg_size: Some(4),
        ..Default::default()
    };
    Payload {
        metadata,
        data: text.into(),
    }
}

#[tokio::test]
async fn a_reader_resumes_after_any_message_of_batches_and_interleaved_chunks() {
    run(async {
        let topic = Topic::fresh("offsets");
        let source = open(&topic).await;
        topic.send_payloads(texts("a b c d e"), 3).await;
        topic
            .send_entries([chunk("x", 0, "x0"), chunk("y", 0, "y0")])
            .await;
        topic.send_payloads(texts("f"), 1).await;
        topic
            .send_entries([chunk("y", 1, "y1"), chunk("x", 1, "x1")])
            .await;
        topic.admin("PUT", "/unload", "");
        topic.send_payloads(texts("g"), 1).await;
        let first = start(&*source, None).await;
        let (all, losses) = read(&mut *source.reader(Some(0), first, false), 9).await;
        assert!(
            all.iter()
                .map(|it| it.1.clone())
                .eq(texts("a b c d e x0x1 y0y1 f g")),
            "{all:?}"
        );
        assert_eq!(losses, [""; 0]);
        for (index, (offset, _)) in all.iter().enumerate() {
            let rest = &all[index + 1..];
            let again = read(&mut *source.reader(Some(0), *offset, true), rest.len()).await;
            assert_eq!(again, (rest.to_vec(), Vec::new()));
        }

        // The second batch is still needed.
        source.release(0, all[4].0).await.unwrap();
        topic.backlog_is(7).await;
        let later = start(&*open(&topic).await, None).await;
        assert_eq!(
            read(&mut *source.reader(Some(0), later, false), 6).await.0,
            all[3..]
        );
        source.release(0, all[8].0 + 1).await.unwrap();
        topic.backlog_is(0).await;
    })
    .await;
}

#[tokio::test]
async fn messages_that_were_removed_unread_are_reported() {
    run(async {
        let topic = Topic::fresh("evicted");
        let source = open(&topic).await;
        topic.send_payloads(texts("a b"), 1).await;
        let read_through = read(&mut *source.reader(Some(0), 0, false), 2).await.0[0].0;
        topic.admin("PUT", "/unload", "");
        topic.send_payloads(texts("c d"), 1).await;
        topic.admin("POST", "/subscription/workers/skip/3", "");
        topic.admin("POST", "/trim", "");
        let (messages, losses) = read(&mut *source.reader(Some(0), read_through, false), 2).await;
        assert_eq!(messages[0].1, "c");
        assert_mentions(losses.concat(), &["removed unread", &topic.name]);
    })
    .await;
}

#[tokio::test]
async fn a_topic_that_was_made_again_is_reported_and_read() {
    run(async {
        let topic = Topic::fresh("again");
        let source = open(&topic).await;
        let mut reader = source.reader(Some(0), start(&*source, None).await, false);
        topic.send_payloads(texts("a"), 1).await;
        let offset = read(&mut *reader, 1).await.0[0].0;
        topic.admin("DELETE", "?force=true", "");
        topic.send_payloads(texts("b"), 1).await;
        let (messages, losses) = read(&mut *reader, 1).await;
        assert_eq!(messages[0].1, "b");
        assert_mentions(losses.concat(), &["made again"]);
        // As from another cluster.
        let resumed = source.resume(0, Some(offset + (1 << 100))).await.unwrap();
        assert!(matches!(resumed, Resume::Anew(_)), "{resumed:?}");
    })
    .await;
}

#[tokio::test]
async fn reading_stops_when_the_count_of_partitions_changes() {
    run(async {
        let topic = Topic::fresh("grown");
        topic.admin("PUT", "/partitions", "2");
        let source = open(&topic).await;
        assert_eq!(source.partitions(), Some(2));
        let mut reader = source.reader(Some(0), start(&*source, None).await, false);
        assert!(reader.next(1).await.unwrap().deliveries.is_empty());
        topic.admin("POST", "/partitions", "3");
        let error = loop {
            if let Err(error) = reader.next(1).await {
                break error;
            }
        };
        assert_mentions(error.to_string(), &["from 2 to 3"]);
    })
    .await;
}
