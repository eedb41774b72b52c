//! The final readings on JetStream. During an election a request fails, or is answered by a node
//! that does not know, so each is repeated until its answer can be trusted.

use async_nats::jetstream::stream::RawMessageErrorKind;
use bytes::Bytes;
use callboard_tests::{Server, eventually};
use serde_json::Value;

use crate::Result;

/// How many of the `sent` messages are not yet acknowledged.
pub async fn backlog(server: &Server, sent: u64) -> u64 {
    let info = server.workers(|_| true).await;
    // A consumer without a leader reports zeros, which must not pass for an empty backlog.
    let undelivered = sent.saturating_sub(info.delivered.stream_sequence);
    undelivered.max(info.num_pending) + info.num_ack_pending as u64
}

/// The payload of each dead letter.
pub async fn letters(server: &Server) -> Vec<Bytes> {
    // Only the meta leader answers this, so a stream that it omits does not exist.
    let names = server.api("STREAM.NAMES", Value::Null).await;
    let mut names = names["streams"].as_array().expect("a stream").iter();
    if !names.any(|name| name == Server::DEFAULT_STORE) {
        return Vec::new();
    }
    eventually(async || read(server).await.map_err(|error| error.to_string())).await
}

/// Fails unless it has read as many messages as the stream's leader counts.
async fn read(server: &Server) -> Result<Vec<Bytes>> {
    let stream = server.jetstream.get_stream(Server::DEFAULT_STORE).await?;
    let info = stream.cached_info();
    if info.cluster.as_ref().is_some_and(|it| it.leader.is_none()) {
        return Err("the dead-letter stream has no leader".into());
    }
    let mut messages = Vec::new();
    for sequence in info.state.first_sequence.max(1)..=info.state.last_sequence {
        match stream.get_raw_message(sequence).await {
            Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => {}
            message => messages.push(message?),
        }
    }
    let (found, stored) = (messages.len() as u64, info.state.messages);
    if found != stored {
        return Err(format!("read {found} of the dead-letter stream's {stored} messages").into());
    }
    // The stream also holds the engine's notes, which have no cause.
    messages.retain(|message| message.headers.get("x-callboard-cause").is_some());
    Ok(messages.into_iter().map(|it| it.payload).collect())
}

#[tokio::test]
async fn the_readings_outlast_an_election() {
    let server = Server::cluster().await;
    assert!(letters(&server).await.is_empty());
    let store = server.add_stream(Server::DEFAULT_STORE, "dead").await;
    let config = serde_json::json!({ "durable_name": "workers", "ack_policy": "explicit" });
    let request = serde_json::json!({ "stream_name": "JOBS", "config": config });
    server.api("CONSUMER.CREATE.JOBS.workers", request).await;
    for (subject, header, payload) in [
        ("jobs", "any", "0"),
        ("dead", "x-callboard-cause", "1"),
        ("dead", "x-callboard-cause", "deleted"),
        ("dead", "any", "a note"),
        ("dead", "x-callboard-cause", "2"),
    ] {
        let mut headers = async_nats::HeaderMap::new();
        headers.insert(header, "rejected");
        headers.insert("Nats-Msg-Id", payload);
        eventually(async || {
            let jetstream = &server.jetstream;
            let sent = jetstream.publish_with_headers(subject, headers.clone(), payload.into());
            let receipt = sent.await.map_err(|error| error.to_string())?;
            receipt.await.map_err(|error| error.to_string())
        })
        .await;
    }
    store.delete_message(2).await.unwrap();

    // Every group loses its leader.
    server.nodes.iter().for_each(|node| node.stop());
    server.nodes.iter().for_each(|node| node.restart());
    let (letters, backlog) = tokio::join!(letters(&server), backlog(&server, 1));
    assert_eq!(letters, ["1", "2"]);
    assert_eq!(backlog, 1);
}
