//! A log of format 1, with an entry of each kind, which every release must open.

use std::{borrow::Cow, num::NonZeroU64};

use callboard_core::{Headers, Message, broker::Delivery};
use tokio::time::Instant;

use super::{
    entries::{self, IMPORTED, LETTER, OPEN, OpenKey, Place, Reminder, Retry, STATE},
    log::{Committer, Restored, Table},
    outbox::{Outbox, Unsent},
    positions::{Imported, SourcePosition},
    progress::{Input, Need, Progress, Suspects},
    senders::{SENDER_HEADER, Senders, stamp},
    store::Data,
};

const FIXTURE: &[u8] = include_bytes!("fixtures/format-1.record");
const KEY: NonZeroU64 = NonZeroU64::new(0x0102).unwrap();

fn message() -> Message {
    let headers = Headers::from_iter([(SENDER_HEADER, &*stamp(9, 4, 2))]);
    let mut message = Message::new("ledger.42", "{}").with_headers(headers);
    message.details_mut().key = Some("42".into());
    message
}

/// Has the replica `owner` take the table over, and pass on the message at offset 26.
fn take_over(table: &Table, owner: &str) -> (Progress, u64) {
    pass_on(
        table,
        Suspects::restore(table, Some(owner), &[], 20, |_| true).unwrap(),
    )
}

fn pass_on(table: &Table, suspects: Suspects) -> (Progress, u64) {
    let (mut progress, mut out) = (Progress::restore(table, 20, 1, 0).unwrap(), Vec::new());
    progress.suspects = suspects;
    let (place, key) = (
        Place {
            offset: 26,
            local: 0,
        },
        NonZeroU64::MIN,
    );
    progress.add(
        Input {
            before: 25,
            place,
            key,
        },
        Delivery::new(message(), 0, 1),
        &mut out,
    );
    (progress, out[0].receipt)
}

#[test]
fn format_1_is_still_what_is_written() {
    let (mut committer, table) = Committer::new(Restored::default(), 0xCA11, 16, 1 << 20);
    let (mut data, mut senders) = (Data::restore(table, 0).unwrap(), Senders::default());
    data.table
        .put(&entries::key(STATE, "42"), b"\x81\xa5cents\x07");
    data.remind(
        &entries::reminder_key(b"42", "fee"),
        1_800_000_000_000_000_000,
        &message(),
    );
    data.note_letter("17");
    data.table.put(&[IMPORTED], &SourcePosition::sample().1);
    for owner in ["a", "b"] {
        let (mut progress, receipt) = take_over(&data.table, owner);
        progress.suspects.note(receipt, 3, 1);
        progress.commit(&mut data.table);
    }
    let retry = Retry {
        place: Place {
            offset: 11,
            local: 0,
        },
        attempt: 3,
        due: 1_900_000_000_000_000_000,
        history: Some(r#"{"failures":2}"#.into()),
    };
    let open = OpenKey {
        after: Some(10),
        retry: Some(Cow::Owned(retry)),
    };
    (data.table).put(
        &entries::key(OPEN, KEY.get().to_be_bytes()),
        &entries::encode(&open),
    );
    assert!(!senders.is_repeat(12, &message()) && senders.is_repeat(13, &message()));
    senders.commit(&mut data.table);
    let output = Unsent {
        key: KEY,
        broker: None,
        needs_stream: true,
        message: message(),
    };
    let head = &mut committer.head;
    head.outputs = Outbox::default().commit(vec![output], &mut data.table);
    (head.position, head.judged, head.reminders) = (Some(20), senders.judged, data.last_id());
    let commit = committer.commit(&mut data.table, Instant::now());
    assert_eq!(commit.records, [FIXTURE]);
}

#[test]
fn format_1_opens_whole() {
    let mut restored = Restored::default();
    restored.add(FIXTURE, &|_| true).unwrap();
    let (head, table): (_, &Table) = (restored.head.unwrap(), &restored.table);
    assert_eq!((restored.partitions, head.position), (Some(16), Some(20)));
    assert_eq!(table.get(b"s42").unwrap(), b"\x81\xa5cents\x07");
    assert!(table.get(&entries::key(LETTER, "17")).is_some());

    let reminder: Reminder = entries::decode(table.get(b"r\0\x0242fee").unwrap()).unwrap();
    assert_eq!(
        (reminder.due, reminder.message.into()),
        (1_800_000_000_000_000_000, message())
    );

    let progress = Progress::restore(table, 20, 1, 0).unwrap();
    let (_, retry, _) = progress.held.worst().unwrap();
    assert_eq!(
        (
            progress.floor(),
            retry.attempt,
            retry.history().unwrap().failures
        ),
        (10, 3, 2)
    );

    let (progress, receipt) = take_over(table, "c");
    let need = progress.suspects.need(receipt);
    assert!(matches!(need, Need::Trial(it) if (it.deaths, it.deaths_alone) == (3, 1)));

    let alive = Suspects::restore(table, Some("c"), &["b".into()], 20, |_| true).unwrap();
    let (progress, receipt) = pass_on(table, alive);
    assert!(matches!(progress.suspects.need(receipt), Need::Nothing));

    let imported = Imported::restore(table).unwrap();
    let inputs = [
        (KEY, 22),
        (KEY, 23),
        (NonZeroU64::MIN, 25),
        (NonZeroU64::MIN, 26),
    ];
    assert_eq!(
        inputs.map(|it| imported.has(it.0, it.1)),
        [true, false, true, false]
    );

    let mut senders = Senders::restore(table, head.judged).unwrap();
    assert_eq!(
        [12, 13, 30].map(|it| senders.is_repeat(it, &message())),
        [false, true, true]
    );

    let (_, round) = Outbox::restore(table, head.outputs)
        .unwrap()
        .round(head.log, |_| 0);
    assert_eq!(round[0].message.id(), Some("000000000000ca11-0"));
}
