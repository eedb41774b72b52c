//! Compression, chunks, null values, and entries that cannot be read.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use callboard_tests::{Letter, Step::*, assert_mentions, ms};
use prost::Message as _;
use pulsar::{Payload, proto::MessageMetadata};

use crate::{
    java::{Java, padded},
    *,
};

fn original_metadata(letter: &Letter) -> MessageMetadata {
    let bytes = BASE64_STANDARD.decode(letter.fact("pulsar-metadata"));
    MessageMetadata::decode(&bytes.unwrap()[..]).unwrap()
}

#[tokio::test]
async fn every_compression_is_read_alone_in_batches_and_in_chunks() {
    let (topic, handler) = (Topic::fresh("compressed"), Scripted::default());
    let (mut java, mut jobs) = (Java::default(), Vec::new());
    for compression in ["NONE", "LZ4", "ZLIB", "ZSTD", "SNAPPY"] {
        for form in ["", "batch=3", "chunk=8000"] {
            java.producer(&topic, &format!("compression={compression} {form}"));
            for _ in 0..3 {
                jobs.push(padded(jobs.len() as u64, &[], 30_000));
                java.send(jobs.last().map(String::as_str), "");
            }
        }
    }
    java.run();
    let stats = topic.stats();
    assert!(stats["bytesInCounter"].as_u64().unwrap() < 40 * 30_000);
    let _app = topic.run(&handler, topic.source(), |_| {}).await;
    topic.backlog_is(0).await;
    let seen = handler.seen();
    assert!(seen.iter().map(|it| &it.message.payload).eq(&jobs));
}

#[tokio::test]
async fn a_chunked_message_that_times_out_comes_back_whole() {
    let (topic, handler) = (Topic::fresh("chunks"), Scripted::default());
    let source = topic.source().ack_timeout(ms(300));
    let app = topic.run(&handler, source, |_| {}).await;
    Java::default()
        .producer(&topic, "chunk=10000")
        .send(Some(&padded(1, &[Hang, RetryAfter(1), Ack], 95_000)), "")
        .run();
    acked(&app, 1).await;
    topic.backlog_is(0).await;
    assert_eq!(handler.calls(), [(1, 1), (1, 2), (1, 3)]);
}

#[tokio::test]
async fn a_null_value_stays_apart_from_an_empty_one() {
    let (topic, handler) = (Topic::fresh("null"), Scripted::default());
    let mut java = Java::default();
    for form in ["", "batch=2"] {
        java.producer(&topic, form)
            .send(None, "")
            .send(Some(""), "");
    }
    java.run();
    let app = topic.run(&handler, topic.source(), |_| {}).await;
    dead_lettered(&app, 4).await;
    let kept = topic.dead().kept().await;
    let are_null = kept.iter().map(|entry| entry.metadata.null_value());
    assert_eq!(Vec::from_iter(are_null), [true, false, true, false]);
}

#[tokio::test]
async fn encrypted_and_oversized_entries_become_letters_as_they_came() {
    let (topic, handler) = (Topic::fresh("unreadable"), Scripted::default());
    let large = padded(1, &[], 100_000);
    Java::default()
        .producer(&topic, "encrypt=secret batch=2")
        .job(1, &[], "")
        .job(2, &[], "")
        .producer(&topic, "compression=ZSTD")
        .send(Some(&large), "")
        .producer(&topic, "chunk=60000")
        .send(Some(&large), "")
        .job(9, &[], "")
        .run();
    let source = topic.source().max_message_bytes(90_000);
    let _app = topic.run(&handler, source, |_| {}).await;
    topic.backlog_is(0).await;
    assert_eq!(handler.ids(), [9]);
    let [encrypted, compressed, chunks @ ..] = &topic.dead().letters().await[..] else {
        panic!("too few letters")
    };
    assert_mentions(encrypted.fact("error"), &["encrypted"]);
    assert_eq!(
        original_metadata(encrypted).encryption_keys[0].key,
        "secret"
    );
    assert_mentions(compressed.fact("error"), &["max_message_bytes(90000)"]);
    assert!(compressed.payload.len() < 90_000);
    assert_eq!(
        original_metadata(compressed).uncompressed_size(),
        large.len() as u32
    );
    let chunks: Vec<_> = chunks.iter().map(|it| &it.payload[..]).collect();
    assert!(chunks.len() > 1 && chunks.concat() == large.as_bytes());
}

#[tokio::test]
async fn corrupt_entries_become_letters_and_the_subscription_goes_on() {
    let (topic, handler) = (Topic::fresh("corrupt"), Scripted::default());
    let compressed = |compression, size| MessageMetadata {
        compression: Some(compression),
        uncompressed_size: Some(size),
        ..Default::default()
    };
    let batch = |count| MessageMetadata {
        num_messages_in_batch: Some(count),
        ..Default::default()
    };
    let cases = [
        (compressed(1, 100), "not LZ4"),
        (compressed(2, 100), "not ZLIB"),
        (compressed(3, 100), "not ZSTD"),
        (compressed(4, 100), "not SNAPPY"),
        (compressed(3, i32::MAX as u32), "max_message_bytes"),
        (batch(3), "message 0 of its batch of 3"),
        (batch(1_000_000), "a batch of 1000000"),
    ];
    let data = b"\xff\xfe this is nothing".to_vec();
    let entries = cases.iter().map(|(metadata, _)| Payload {
        metadata: metadata.clone(),
        data: data.clone(),
    });
    topic.send_entries(entries).await;
    topic.send_all(0..50, &[], 1).await;
    let _app = topic.run(&handler, topic.source(), |_| {}).await;
    topic.backlog_is(0).await;
    assert_eq!(handler.ids(), Vec::from_iter(0..50));
    let letters = topic.dead().letters().await;
    assert_eq!(letters.len(), cases.len());
    for (letter, (_, reason)) in letters.iter().zip(cases) {
        assert_eq!(
            (letter.fact("cause"), &letter.payload[..]),
            ("undecodable", &data[..])
        );
        assert_mentions(letter.fact("error"), &[reason]);
    }
}
