//! A retry as it is stored in a retry topic. It does no I/O.
//!
//! The copy is the message with more properties. Reading takes them off again, so a handler sees the
//! same message, at the same position, on each attempt.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use callboard_core::{History, Message, Position, broker::Delivery, since_epoch};
use serde::{Deserialize, Serialize};

use crate::source::topic;

const HEADER: &str = "x-callboard-retry";
const FORMAT: u32 = 1;
/// The Java client's names.
const COUNT: &str = "RECONSUMETIMES";
const DELAY: &str = "DELAY_TIME";

/// A copy is delivered and stored again after this long, so that it keeps no ledger for longer.
const MAX_STAY: Duration = Duration::from_secs(3600);
/// A message TTL counts from the publish time, and must not begin before a copy is delivered. The
/// broker finds what has expired by bisection, so all are postdated alike.
pub(crate) const POSTDATE: Duration = MAX_STAY;
/// A broker that holds 50,000 delayed messages, all in the order of their times, reads no further
/// until one is due. So one copy in this many is asked for early, by more than the broker's tick.
const OUT_OF_ORDER: (u32, Duration) = (1000, Duration::from_secs(5));

/// The value of [`HEADER`]. Times are in milliseconds since the Unix epoch.
#[derive(Serialize, Deserialize)]
struct Retry {
    format: u32,
    due: u64,
    attempt: u32,
    /// The message's ledger, entry, partition, batch index and publish time.
    position: (u64, u64, i32, i32, u64),
    #[serde(default, skip_serializing_if = "Option::is_none")]
    history: Option<Box<History>>,
    /// The message's own values of the properties that the copy sets.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    replaced: BTreeMap<String, String>,
}

/// Where a retry or a letter came from, under the Java client's names.
pub(crate) fn origin_properties(
    message: &Message,
    subscription: &str,
) -> [(&'static str, String); 3] {
    [
        ("REAL_TOPIC", topic::full(topic::split(&message.subject).0)),
        ("REAL_SUBSCRIPTION", subscription.to_owned()),
        ("ORIGIN_MESSAGE_ID", message.position.to_string()),
    ]
}

/// The copy of a delivery that is to run after `wait`, and how long the broker is to hold it.
pub(super) fn write(
    delivery: &Delivery,
    wait: Duration,
    subscription: &str,
) -> (Message, Duration) {
    let mut message = Message::clone(&delivery.message);
    let mut retry = Retry {
        format: FORMAT,
        due: (since_epoch() + wait).as_millis() as u64 + 1,
        attempt: delivery.attempt,
        position: match message.position {
            Position::Entry {
                ledger,
                entry,
                partition,
                index,
                published_at,
            } => (ledger, entry, partition, index, published_at),
            _ => Default::default(),
        },
        history: delivery.history.clone(),
        replaced: BTreeMap::new(),
    };
    let counts = [
        (COUNT, delivery.attempt.saturating_sub(1).to_string()),
        (DELAY, wait.as_millis().to_string()),
    ];
    let added = Vec::from_iter(
        origin_properties(&message, subscription)
            .into_iter()
            .chain(counts),
    );
    let names = Vec::from_iter(added.iter().map(|(name, _)| *name).chain([HEADER]));
    let own = message.headers.iter();
    let own = own.filter(|(own, _)| names.iter().any(|it| it.eq_ignore_ascii_case(own)));
    retry
        .replaced
        .extend(own.map(|(name, value)| (name.to_owned(), value.to_owned())));
    for (name, value) in added {
        message.headers.insert(name, value);
    }
    let json = serde_json::to_string(&retry).expect("numbers and text always have a JSON form");
    message.headers.insert(HEADER, json);

    let (one_in, by) = OUT_OF_ORDER;
    let early = if fastrand::u32(..one_in) == 0 {
        by
    } else {
        Duration::ZERO
    };
    (message, wait.min(MAX_STAY).saturating_sub(early))
}

/// Two sources can spell the same retry topic, as `a` read by `b-c` and `a-b` read by `c` do.
/// Any other name is one that the message had before, which the Java client leaves in place.
pub(super) fn is_for(copy: &Message, subscription: &str) -> bool {
    let ends_in =
        |one: &str, other: &str| one.strip_suffix(other).is_some_and(|it| it.ends_with('-'));
    let named = copy.headers.get_str("REAL_SUBSCRIPTION");
    !named.is_some_and(|it| ends_in(it, subscription) || ends_in(subscription, it))
}

/// Turns the first delivery of a copy into that of its retry, and returns when that is due. A copy
/// of the Java client's keeps its properties, and has only a count.
pub(super) fn read(delivery: &mut Delivery) -> Option<u64> {
    let headers = &delivery.message.headers;
    let retry = headers
        .get_str(HEADER)
        .and_then(|it| serde_json::from_str::<Retry>(it).ok());
    let Some(retry) = retry.filter(|it| it.format == FORMAT) else {
        let count = headers.get_str(COUNT).and_then(|it| it.parse().ok());
        delivery.attempt = delivery.attempt.saturating_add(count.unwrap_or(0));
        return None;
    };
    let message = Arc::make_mut(&mut delivery.message);
    let names = origin_properties(message, "").map(|(name, _)| name);
    for name in names.into_iter().chain([COUNT, DELAY, HEADER]) {
        message.headers.remove(name);
    }
    for (name, value) in retry.replaced {
        message.headers.append(name, value);
    }
    let (ledger, entry, partition, index, published_at) = retry.position;
    message.position = Position::Entry {
        ledger,
        entry,
        partition,
        index,
        published_at,
    };
    (delivery.attempt, delivery.history) = (retry.attempt.max(1), retry.history);
    Some(retry.due)
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &str = r#"{"format":1,"due":1800000000000,"attempt":3,"position":[7,8,-1,2,1799999999000],"history":{"failures":1,"last_error":"no"},"replaced":{"Real_Topic":"theirs"}}"#;

    #[test]
    fn format_1_is_read_and_a_copy_of_it_gives_the_same_message() {
        let mut stored = Message::new("jobs", "payload");
        for (name, value) in [
            ("Tenant", "acme"),
            ("REAL_TOPIC", "jobs"),
            (COUNT, "2"),
            (HEADER, STORED),
        ] {
            stored.headers.append(name, value);
        }
        let mut first = Delivery::new(stored, 0, 1);
        assert_eq!(read(&mut first), Some(1_800_000_000_000));
        assert_eq!((first.attempt, first.failures()), (3, 1));
        assert_eq!(first.message.position.to_string(), "7:8:-1:2");
        assert!(
            first
                .message
                .headers
                .iter()
                .eq([("Tenant", "acme"), ("Real_Topic", "theirs")])
        );

        let (mut copy, stay) = write(&first, MAX_STAY * 5, "workers");
        assert!(stay <= MAX_STAY);
        assert_eq!(copy.headers.get_str(COUNT), Some("2"));
        assert_eq!(
            copy.headers.get_str("REAL_TOPIC"),
            Some("persistent://public/default/jobs")
        );
        copy.position = Position::Nowhere;
        let mut second = Delivery::new(copy, 0, 1);
        assert!(read(&mut second) > Some((since_epoch() + MAX_STAY * 4).as_millis() as u64));
        assert_eq!(
            (second.message, second.attempt, second.history),
            (first.message, 3, first.history)
        );
    }
}
