//! Tests of the queue, which needs no broker.

use std::time::Duration;

use callboard_core::{BrokerError, Message, Schema};
use futures_util::FutureExt;
use tokio::time::Instant;

use super::{
    pending::{Caller, Failures, Kind, Pending},
    queue::Queue,
    settings::Batching,
};

/// Each word is a message. Its letter is its key, `-` is none, `~` is a delay and `$` a schema.
fn queue(batching: Batching, words: &str) -> (Queue, impl Future<Output = Failures> + use<>) {
    let (caller, failures) = Caller::new(Kind::Publish, words.split(' ').count());
    let messages = words.split(' ').enumerate().map(|(place, word)| {
        let mut message = Message::new("t", place.to_string());
        message.details_mut().key = word.strip_suffix(char::is_alphabetic).map(|_| word.into());
        message.details_mut().schema = (word == "$").then(|| Schema::json("{}"));
        Pending::new(
            &caller,
            place,
            message,
            (word == "~").then_some(Duration::ZERO),
        )
    });
    let mut queue = Queue::new(batching);
    queue.add(messages.collect());
    (queue, failures)
}

/// The sequence id and the payloads of each entry that is sent.
fn send_all(queue: &mut Queue) -> Vec<(u64, String)> {
    let mut sent = Vec::new();
    while let Some(entry) = queue.next(Instant::now() + Duration::from_secs(1)) {
        let payloads = entry
            .messages
            .iter()
            .flat_map(|it| it.message.payload.to_vec());
        sent.push((entry.sequence_id, payloads.map(char::from).collect()));
        queue.mark_sent(1);
    }
    sent
}

fn batches(queue: &mut Queue) -> String {
    Vec::from_iter(send_all(queue).into_iter().map(|it| it.1)).join(" ")
}

#[test]
fn a_batch_keeps_the_order_and_mixes_no_delays_schemas_or_by_default_keys() {
    for (batching, expected) in [
        (Batching::Off, "0 1 2 3 4 5 6 7 8 9"),
        (Batching::SameKey, "01 2 3 45 6 7 89"),
        (Batching::AcrossKeys, "012345 6 7 89"),
    ] {
        assert_eq!(
            batches(&mut queue(batching, "a a b a - - ~ - $ $").0),
            expected
        );
    }
}

#[test]
fn what_is_unconfirmed_is_sent_again_with_its_sequence_id() {
    let (mut queue, failures) = queue(Batching::SameKey, "a b b c d");
    let sent = send_all(&mut queue);
    queue.confirm(0);
    queue.refuse(2, &BrokerError::refused("no"), true);
    queue.rewind();
    assert_eq!(send_all(&mut queue), [sent[1].clone(), sent[3].clone()]);
    queue.confirm(1);
    queue.confirm(3);
    assert_eq!(
        failures.now_or_never(),
        Some(vec![(3, BrokerError::refused("no"))])
    );
}

#[test]
fn batches_that_are_too_large_are_split_in_their_order() {
    let (mut queue, _failures) = queue(Batching::SameKey, "a a b b");
    for (sequence_id, _) in send_all(&mut queue) {
        queue.refuse(sequence_id, &BrokerError::refused("too large"), true);
    }
    assert_eq!(batches(&mut queue), "0 1 2 3");
}
