//! The contract of [`LogStore`], tested on the trait itself.

use bytes::Bytes;
use callboard_core::{
    BrokerError, ErrorKind,
    broker::{Connection, Heard, LogStore, LogWriter, Offset},
};
use futures_util::{Stream, StreamExt};
use tokio::{join, task::LocalSet, time::timeout};

use crate::{PATIENCE, Place, Site, connection::connect_as, eventually};

/// Runs every test of this module.
pub async fn all<S: Site>() {
    let site = S::open().await;
    let (place, other) = (site.place("logs").await, site.place("others").await);
    let tests = async {
        let replicas = [connect(&place).await, connect(&place).await];
        let stranger = connect(&other).await;
        let [a, b] = (replicas.each_ref()).map(|it| it.logs().expect("it has logs"));
        let (a, b) = (&*a, &*b);
        let stranger = stranger.logs().expect("it has logs");
        join!(
            records_come_back_in_order(a, b),
            a_claim_fences_every_earlier_writer(a, b),
            a_trimmed_log_keeps_what_follows_and_its_writer(a, b),
            any_text_is_a_name_and_apps_share_none(a, &*stranger),
            the_largest_record_fits(a, b),
            all_listeners_hear_one_order(a, b),
            only_a_listener_that_asks_hears_what_came_before(a, b),
        );
    };
    LocalSet::new().run_until(tests).await;
}

async fn records_come_back_in_order(a: &dyn LogStore, b: &dyn LogStore) {
    assert!(read(b, "order").await.is_empty());
    let mut writer = claim(a, "order").await;
    assert!(read(b, "order").await.is_empty(), "a claim is no record");
    let (mut written, mut last) = (Vec::new(), 0);
    for number in 0..150 {
        written.push(Bytes::from(vec![number; 1 + usize::from(number)]));
        let offset = append(&mut *writer, written[usize::from(number)].clone()).await;
        assert!(offset > last, "{offset} follows {last}");
        last = offset;
        if number % 50 == 0 {
            assert_eq!(read(b, "order").await, written);
        }
    }
    assert_eq!(read(b, "order").await, written);
}

async fn a_claim_fences_every_earlier_writer(a: &dyn LogStore, b: &dyn LogStore) {
    let mut writers: Vec<Box<dyn LogWriter>> = Vec::new();
    // The third also fences a writer of its own connection.
    for (logs, record) in [(a, "1"), (b, "2"), (b, "3"), (a, "4")] {
        let mut writer = claim(logs, "fenced").await;
        for old in &mut writers {
            let refused = eventually(async || match old.append("stale".into()).await {
                Err(cause) if cause.kind() != ErrorKind::Busy => Err(cause.to_string()),
                answer => Ok(answer),
            });
            assert!(refused.await.is_err(), "an earlier writer has added to it");
        }
        append(&mut *writer, record.into()).await;
        writers.push(writer);
    }
    assert_eq!(read(b, "fenced").await, ["1", "2", "3", "4"]);
}

async fn a_trimmed_log_keeps_what_follows_and_its_writer(a: &dyn LogStore, b: &dyn LogStore) {
    let (mut writer, mut offsets) = (claim(a, "trimmed").await, Vec::new());
    for record in ["1", "2", "3", "4"] {
        offsets.push(append(&mut *writer, record.into()).await);
    }
    for first in [offsets[2], offsets[2], offsets[0]] {
        eventually(async || writer.trim(first).await.map_err(text)).await;
    }
    append(&mut *writer, "5".into()).await;
    append(&mut *claim(b, "trimmed").await, "6".into()).await;
    // A broker may keep more, but leaves no gap.
    let (records, all) = (read(b, "trimmed").await, ["1", "2", "3", "4", "5", "6"]);
    assert!(records.len() >= 4, "{records:?}");
    assert_eq!(records, all[all.len() - records.len()..]);
}

async fn any_text_is_a_name_and_apps_share_none(a: &dyn LogStore, stranger: &dyn LogStore) {
    let long = "long ".repeat(80);
    let names = ["a.b", "a b", "a_b", "A.b", "a.*", "> \"é\"/\r\n", &long];
    for name in names {
        append(&mut *claim(a, name).await, name.to_owned().into()).await;
    }
    for name in names {
        assert_eq!(read(a, name).await, [name.to_owned()]);
    }
    assert!(read(stranger, "a.b").await.is_empty());

    let mut heard = listen(a, "a.*", false).await;
    send(stranger, "a.*", "another app's".into()).await;
    send(a, "a.b", "another channel's".into()).await;
    send(a, "a.*", "its own".into()).await;
    assert_eq!(next(&mut heard).await.payload, "its own");
}

async fn the_largest_record_fits(a: &dyn LogStore, b: &dyn LogStore) {
    let record = Bytes::from_iter((0..a.max_record()).map(|it| (it % 251) as u8));
    append(&mut *claim(a, "large").await, record.clone()).await;
    assert!(read(b, "large").await == [record.clone()]);
    let mut heard = listen(b, "large", false).await;
    send(a, "large", record.clone()).await;
    assert!(next(&mut heard).await.payload == record);
}

async fn all_listeners_hear_one_order(a: &dyn LogStore, b: &dyn LogStore) {
    let listeners = [listen(a, "one", false).await, listen(b, "one", false).await];
    let send_all = async |logs, sender| {
        for number in 0..30 {
            send(logs, "one", vec![sender, number].into()).await;
        }
    };
    join!(send_all(a, 0), send_all(b, 1));
    send(a, "one", "end".into()).await;
    let mut orders = Vec::new();
    for mut listener in listeners {
        let mut order = Vec::new();
        while let heard = next(&mut listener).await
            && heard.payload != "end"
        {
            order.push((heard.at, heard.payload));
        }
        orders.push(order);
    }
    assert_eq!(orders[0], orders[1]);
    for sender in [0, 1] {
        let own = orders[0].iter().filter(|(_, it)| it[0] == sender);
        let mut numbers = Vec::from_iter(own.map(|(_, it)| it[1]));
        numbers.dedup();
        assert_eq!(numbers, Vec::from_iter(0..30));
    }
}

async fn only_a_listener_that_asks_hears_what_came_before(a: &dyn LogStore, b: &dyn LogStore) {
    send(a, "recent", "before".into()).await;
    let (mut asks, mut does_not) = join!(listen(b, "recent", true), listen(b, "recent", false));
    send(a, "recent", "after".into()).await;
    let (before, after) = (next(&mut asks).await, next(&mut asks).await);
    assert!(before.at <= after.at);
    assert_eq!([before.payload, after.payload], ["before", "after"]);
    assert_eq!(next(&mut does_not).await.payload, "after");
}

// Each call is made again after an error, as the engine makes it.

async fn claim(logs: &dyn LogStore, log: &str) -> Box<dyn LogWriter> {
    eventually(async || logs.claim(log).await.map_err(text)).await
}

async fn append(writer: &mut dyn LogWriter, record: Bytes) -> Offset {
    let appended = eventually(async || match writer.append(record.clone()).await {
        Err(cause) if cause.kind() != ErrorKind::Busy => Err(cause.to_string()),
        answer => Ok(answer),
    });
    appended.await.expect("the last to claim it can write")
}

/// A record that is stored twice in a row is given once.
async fn read(logs: &dyn LogStore, log: &str) -> Vec<Bytes> {
    eventually(async || {
        let (mut cursor, mut records) = (logs.read(log).await.map_err(text)?, Vec::new());
        while let more = cursor.next().await.map_err(text)?
            && !more.is_empty()
        {
            records.extend(more);
        }
        records.dedup();
        Ok(records)
    })
    .await
}

async fn send(logs: &dyn LogStore, channel: &str, payload: Bytes) {
    eventually(async || logs.send(channel, payload.clone()).await.map_err(text)).await;
}

async fn listen(
    logs: &dyn LogStore,
    channel: &str,
    with_recent: bool,
) -> impl Stream<Item = Heard> + Unpin + use<> {
    eventually(async || logs.listen(channel, with_recent).await.map_err(text)).await
}

async fn next(listener: &mut (impl Stream<Item = Heard> + Unpin)) -> Heard {
    let heard = timeout(PATIENCE, listener.next()).await;
    heard.expect("it is heard").expect("the stream never ends")
}

fn text(error: BrokerError) -> String {
    error.to_string()
}

async fn connect(place: &Place) -> Box<dyn Connection> {
    connect_as(&place.app, &*(place.broker)().0, PATIENCE).await
}
