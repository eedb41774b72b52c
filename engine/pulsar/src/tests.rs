//! Tests of the parts that need no broker.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use bytes::BytesMut;
use callboard_core::{
    Outcome,
    broker::{Delivery, Settlement, Verdict},
};
use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::Index,
    test_runner::{Config, RngSeed},
};
use pulsar::proto::{
    CommandCloseConsumer, CommandMessage, MessageIdData, MessageMetadata, SingleMessageMetadata,
};
use tokio::{io::AsyncWriteExt, net::TcpListener, sync::mpsc, time::Instant};

use crate::{
    connection::{
        dial::{Dialer, Route, Service},
        link::{Attachment, Link, Role},
    },
    consumer::{
        reader::Reader,
        session::{PROGRESS_DELAY, Rules, Session},
    },
    protocol::{
        chunks,
        entry::{EntryId, Origin},
        frame,
        frame::{Arrival, Frame, command},
        outgoing,
    },
};

const MAX_BYTES: usize = 4096;
const SECOND: Duration = Duration::from_secs(1);

fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(0x9015A),
        failure_persistence: None,
        ..Config::default()
    }
}

fn session(broker_redelivers: bool) -> Session {
    let rules = Rules {
        max_message_bytes: MAX_BYTES,
        broker_redelivers,
        longest_wait: None,
        routes_by_key: false,
        has_owner: false,
    };
    Session::new(7, Origin::new("t", "t"), rules)
}

fn framed(entry: u64, metadata: &MessageMetadata, payload: &[u8]) -> Vec<u8> {
    let command = command!(Message, message: CommandMessage {
        message_id: EntryId { ledger: 1, entry }.into(),
        ..Default::default()
    });
    let mut bytes = Vec::new();
    frame::put_entry(&mut bytes, &command, metadata, &[], payload);
    bytes
}

fn arrival(entry: u64, metadata: &MessageMetadata, payload: &[u8]) -> Arrival {
    match frame::take(&mut framed(entry, metadata, payload)[..].into()) {
        Ok(Some(Frame::Entry(arrival))) => arrival,
        _ => panic!("no entry"),
    }
}

/// A batch in which empty members are marked as compacted out.
fn batch(members: &[Vec<u8>]) -> (MessageMetadata, Vec<u8>) {
    let mut payload = Vec::new();
    for member in members {
        let metadata = SingleMessageMetadata {
            payload_size: member.len() as i32,
            compacted_out: member.is_empty().then_some(true),
            ..Default::default()
        };
        frame::put_message(&mut payload, &metadata);
        payload.extend(member);
    }
    let metadata = MessageMetadata {
        num_messages_in_batch: Some(members.len() as i32),
        ..Default::default()
    };
    (metadata, payload)
}

fn chunk(entry: u64, index: i32, count: i32) -> Arrival {
    let metadata = MessageMetadata {
        uuid: Some("u".to_owned()),
        chunk_id: Some(index),
        num_chunks_from_msg: Some(count),
        total_chunk_msg_size: Some(count),
        ..Default::default()
    };
    arrival(entry, &metadata, &[index as u8])
}

#[test]
fn a_chunk_that_comes_again_after_its_message_has_finished_is_no_letter() {
    let mut session = session(true);
    receive(&mut session, chunk(0, 0, 2));
    let running = receive(&mut session, chunk(1, 1, 2));
    session.detach();
    assert!(receive(&mut session, chunk(0, 0, 2)).is_empty());
    assert_eq!(ack_all(&mut session, running), (0..2).collect());
    let mut out = receive(&mut session, chunk(1, 1, 2));
    (0..100).for_each(|_| session.age_chunks(&mut out));
    assert!(out.is_empty());
}

fn receive(session: &mut Session, arrival: Arrival) -> Vec<Delivery> {
    let mut out = Vec::new();
    session.receive(arrival, &mut out).unwrap();
    out
}

/// What is acknowledged, what is asked for again, and how many permits are given.
fn commands(session: &mut Session) -> (Vec<MessageIdData>, Vec<MessageIdData>, u32) {
    let (mut acks, mut again, mut permits) = (Vec::new(), Vec::new(), 0);
    session.send_commands(0, |command| {
        let command = command.clone();
        acks.extend(command.ack.into_iter().flat_map(|it| it.message_id));
        if let Some(request) = command.redeliver_unacknowledged_messages {
            assert!(!request.message_ids.is_empty());
            again.extend(request.message_ids);
        }
        permits += command.flow.map_or(0, |it| it.message_permits);
    });
    (acks, again, permits)
}

/// Acknowledges the deliveries, and returns the entries that the broker is told of.
fn ack_all(session: &mut Session, deliveries: Vec<Delivery>) -> BTreeSet<u64> {
    for delivery in deliveries {
        let verdict = Verdict::Ack;
        session.settle(Settlement { delivery, verdict }, Instant::now());
    }
    assert!(session.is_empty() && session.out_bytes == 0);
    commands(session).0.iter().map(|id| id.entry_id).collect()
}

fn members() -> impl Strategy<Value = Vec<Vec<u8>>> {
    vec(vec(any::<u8>(), 0..9), 1..140)
}

fn number() -> impl Strategy<Value = i32> {
    prop_oneof![4 => -1..6, 1 => any::<i32>(), 1 => Just(i32::MAX)]
}

#[derive(Clone, Debug)]
enum Event {
    Settle(Index, Verdict),
    Second,
    Reconnect,
}

fn event() -> impl Strategy<Value = Event> {
    let verdict = prop_oneof![
        Just(Verdict::Ack),
        (0..3_u32).prop_map(|it| Verdict::Retry(SECOND * it)),
        (0..2_u32).prop_map(|it| Verdict::Redeliver(SECOND * it)),
    ];
    prop_oneof![
        8 => (any::<Index>(), verdict).prop_map(|(which, verdict)| Event::Settle(which, verdict)),
        2 => Just(Event::Second),
        1 => Just(Event::Reconnect),
    ]
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn frames_are_read_however_the_stream_is_cut(
        payloads in vec(vec(any::<u8>(), 0..50), 1..6),
        step in 1..90_usize,
    ) {
        let metadata = MessageMetadata::default();
        let stream: Vec<u8> = payloads.iter().flat_map(|it| framed(0, &metadata, it)).collect();
        let (mut buffer, mut read) = (BytesMut::new(), Vec::new());
        for piece in stream.chunks(step) {
            buffer.extend_from_slice(piece);
            while let Some(Frame::Entry(arrival)) = frame::take(&mut buffer).unwrap() {
                read.push(receive(&mut session(true), arrival).remove(0).message.payload.to_vec());
            }
        }
        prop_assert_eq!((read, buffer.len()), (payloads, 0));
    }

    #[test]
    fn a_damaged_frame_never_gives_a_wrong_message(members in members(), at: Index, flip in 1..=u8::MAX) {
        let (metadata, payload) = batch(&members);
        let mut bytes = framed(0, &metadata, &payload);
        *at.get_mut(&mut bytes) ^= flip;
        if let Ok(Some(Frame::Entry(arrival))) = frame::take(&mut bytes[..].into()) {
            let deliveries = receive(&mut session(true), arrival);
            for delivery in deliveries.iter().filter(|it| it.defect.is_none()) {
                prop_assert!(members.contains(&delivery.message.payload.to_vec()));
            }
        }
    }

    #[test]
    fn a_batch_gives_the_members_that_are_neither_acked_nor_compacted(
        members in members(),
        ack_set in vec(any::<i64>(), 0..3),
    ) {
        let (metadata, payload) = batch(&members);
        let mut arrival = arrival(5, &metadata, &payload);
        arrival.command.ack_set.clone_from(&ack_set);
        let is_open = |at: usize| ack_set.is_empty() || ack_set.get(at / 64).is_some_and(|it| it >> (at % 64) & 1 == 1);
        let expected = members.iter().enumerate().filter(|(at, it)| is_open(*at) && !it.is_empty());
        let mut session = session(true);
        let deliveries = receive(&mut session, arrival);
        prop_assert!(deliveries.iter().map(|it| &it.message.payload).eq(expected.map(|(_, it)| it)));
        prop_assert_eq!(ack_all(&mut session, deliveries), [5].into());
    }

    #[test]
    fn a_batch_that_is_cut_or_miscounted_is_one_defect_with_its_bytes(
        members in members(),
        cut in option::of(any::<Index>()),
        count in number(),
    ) {
        let (mut metadata, mut payload) = batch(&members);
        match cut {
            Some(cut) => payload.truncate(cut.index(payload.len())),
            None if count == members.len() as i32 => payload.push(0),
            None => metadata.num_messages_in_batch = Some(count),
        }
        let mut session = session(true);
        let deliveries = receive(&mut session, arrival(5, &metadata, &payload));
        prop_assert_eq!(deliveries.len(), 1);
        prop_assert!(matches!(deliveries[0].defect.as_deref(), Some(Outcome::Undecodable(_))));
        prop_assert_eq!(&deliveries[0].message.payload, &payload);
        prop_assert_eq!(ack_all(&mut session, deliveries), [5].into());
    }

    #[test]
    fn any_claims_end_in_bounded_messages_and_an_ack(
        entries in vec((vec(option::of(number()), 6), vec(0..12_u8, 0..40)), 1..8),
    ) {
        let (mut session, mut out) = (session(true), Vec::new());
        for (entry, (claims, payload)) in entries.iter().enumerate() {
            let metadata = MessageMetadata {
                compression: claims[0],
                uncompressed_size: claims[1].map(|it| it as u32),
                num_messages_in_batch: claims[2],
                num_chunks_from_msg: claims[3],
                chunk_id: claims[4],
                total_chunk_msg_size: claims[5],
                ..Default::default()
            };
            session.receive(arrival(entry as u64, &metadata, payload), &mut out).unwrap();
            session.grant(10);
        }
        (0..chunks::PATIENCE).for_each(|_| session.age_chunks(&mut out));
        prop_assert!(out.iter().all(|it| it.message.payload.len() <= MAX_BYTES));
        prop_assert_eq!(ack_all(&mut session, out), (0..entries.len() as u64).collect());
    }

    #[test]
    fn chunks_are_joined_in_any_order_and_with_repeats(
        order in Just(vec![0, 1, 2, 3]).prop_shuffle(),
        repeated in 1..3_usize,
    ) {
        let (mut session, mut out) = (session(true), Vec::new());
        // The topic has chunk `repeated` twice in a row, and the broker sends in any order.
        let place = |index: i32| index as u64 + u64::from(index > repeated as i32);
        let mut places = Vec::from_iter(order.iter().map(|it| (place(*it), *it)));
        let original = places.iter().position(|it| it.1 == repeated as i32).unwrap();
        places.insert(original + 1, (repeated as u64 + 1, repeated as i32));
        prop_assume!(original < 3);
        for (entry, index) in places {
            prop_assert!(out.is_empty());
            session.receive(chunk(entry, index, 4), &mut out).unwrap();
        }
        prop_assert_eq!((out.len(), &out[0].message.payload[..]), (1, &[0, 1, 2, 3][..]));
        prop_assert_eq!(ack_all(&mut session, out), (0..5).collect());
    }

    /// Against a broker that keeps no acknowledgements of single members.
    #[test]
    fn each_message_runs_until_it_is_done_and_its_entry_is_acked_only_then(
        sizes in vec(1..4_u8, 1..4),
        events in vec(event(), 0..60),
        broker_redelivers: bool,
    ) {
        let mut session = session(broker_redelivers);
        let send = |entry: u64, redeliveries| {
            let members: Vec<_> = (0..sizes[entry as usize]).map(|it| vec![entry as u8, it]).collect();
            let (metadata, payload) = batch(&members);
            let mut arrival = arrival(entry, &metadata, &payload);
            arrival.command.redelivery_count = Some(redeliveries);
            arrival
        };
        let mut unacked: BTreeMap<u64, u32> = (0..sizes.len() as u64).map(|it| (it, 0)).collect();
        let (mut out, mut now) = (Vec::<Delivery>::new(), Instant::now());
        // For each unfinished message: the attempt that comes next, and the earliest time for it.
        let mut next = BTreeMap::new();
        for (entry, size) in sizes.iter().enumerate() {
            next.extend((0..*size).map(|it| (vec![entry as u8, it], (1, now))));
        }
        let wind_down = (0..40).map(|_| None);
        for event in [Some(Event::Reconnect)].into_iter().chain(events.into_iter().map(Some)).chain(wind_down) {
            let mut fresh = Vec::new();
            let settled = match event {
                Some(Event::Settle(which, verdict)) if !out.is_empty() => Some((which.index(out.len()), verdict)),
                None if !out.is_empty() => Some((0, Verdict::Ack)),
                Some(Event::Reconnect) => {
                    session.detach();
                    unacked.values_mut().for_each(|count| *count = 0);
                    unacked.keys().for_each(|entry| session.receive(send(*entry, 0), &mut fresh).unwrap());
                    None
                }
                _ => {
                    now += SECOND;
                    session.save_progress();
                    None
                }
            };
            if let Some((at, verdict)) = settled {
                let delivery = out.remove(at);
                let name = delivery.message.payload.to_vec();
                match verdict {
                    Verdict::Retry(wait) | Verdict::Redeliver(wait) => next.insert(name, (delivery.attempt + 1, now + wait)),
                    _ => next.remove(&name),
                };
                session.settle(Settlement { delivery, verdict }, now);
            }
            session.wake(now, &mut fresh);
            let (acks, again, _) = commands(&mut session);
            for id in acks {
                for name in next.keys().filter(|name| u64::from(name[0]) == id.entry_id) {
                    prop_assert!(id.ack_set.first().is_some_and(|bits| bits >> name[1] & 1 == 1), "acked early");
                }
                if id.ack_set.is_empty() {
                    prop_assert!(unacked.remove(&id.entry_id).is_some());
                }
            }
            prop_assert!(broker_redelivers || again.is_empty());
            for id in again {
                let count = unacked.get_mut(&id.entry_id).unwrap();
                *count += 1;
                session.receive(send(id.entry_id, *count), &mut fresh).unwrap();
            }
            for delivery in fresh {
                let expected = next.get(&delivery.message.payload[..]);
                prop_assert!(expected.is_some_and(|(attempt, due)| delivery.attempt == *attempt && now >= *due));
                prop_assert!(out.iter().all(|it| it.message.payload != delivery.message.payload));
                out.push(delivery);
            }
        }
        prop_assert!(next.is_empty() && unacked.is_empty() && session.is_empty());
        prop_assert_eq!((session.out_bytes, session.waiting_bytes), (0, 0));
    }
}

#[test]
fn a_frame_with_an_impossible_size_is_an_error() {
    for bytes in [&b"HTTP/1.1 400"[..], &[0, 0, 0, 5, 0, 0, 0, 9, 0], &[0; 4]] {
        assert!(frame::take(&mut bytes.into()).is_err());
    }
}

#[test]
fn a_chunk_whose_message_never_ends_is_a_defect_in_time() {
    let mut session = session(true);
    let mut out = receive(&mut session, chunk(0, 0, 2));
    (1..chunks::PATIENCE).for_each(|_| session.age_chunks(&mut out));
    assert!(out.is_empty());
    session.age_chunks(&mut out);
    assert!(out[0].defect.is_some());
}

#[test]
fn unfinished_chunks_do_not_pile_up() {
    let mut session = session(true);
    let given_up = (0..4000).flat_map(|it| receive(&mut session, chunk(it as u64, it, 4096)));
    assert!(given_up.count() > 2900);
}

#[test]
fn permits_that_a_batch_overdrew_are_made_up() {
    let mut session = session(true);
    session.grant(2);
    assert_eq!(commands(&mut session).2, 2);
    let (metadata, payload) = batch(&vec![vec![1]; 100]);
    receive(&mut session, arrival(0, &metadata, &payload));
    session.grant(10);
    assert_eq!(commands(&mut session).2, 108);
}

#[test]
fn a_batch_s_progress_is_due_soon_after_its_first_finished_message() {
    let (mut session, start) = (session(true), Instant::now());
    let (metadata, payload) = batch(&vec![vec![1]; 3]);
    let deliveries = receive(&mut session, arrival(0, &metadata, &payload));
    let verdicts = [Verdict::Ack, Verdict::Retry(SECOND), Verdict::Ack];
    for (index, (delivery, verdict)) in (0..).zip(deliveries.into_iter().zip(verdicts)) {
        let now = start + PROGRESS_DELAY / 4 * index;
        session.settle(Settlement { delivery, verdict }, now);
    }
    assert_eq!(session.progress_due, Some(start + PROGRESS_DELAY));
    session.save_progress();
    assert_eq!(commands(&mut session).0[0].ack_set, [0b010]);
    assert_eq!(session.progress_due, None);
}

#[test]
fn a_batch_that_ends_between_a_reset_and_its_return_acks_only_what_ran_since() {
    let mut session = session(true);
    let (metadata, payload) = batch(&vec![vec![1]; 3]);
    let mut deliveries = receive(&mut session, arrival(0, &metadata, &payload));
    let (delivery, verdict) = (deliveries.remove(0), Verdict::Ack);
    session.settle(Settlement { delivery, verdict }, Instant::now());
    session.save_progress();
    session.doubt_progress();
    for delivery in deliveries {
        session.settle(Settlement { delivery, verdict }, Instant::now());
    }
    let acks = commands(&mut session).0.into_iter().map(|it| it.ack_set);
    assert_eq!(Vec::from_iter(acks), [[0b001]]);
}

#[test]
fn a_message_that_is_sent_again_from_its_first_chunk_is_one_message() {
    let (mut session, mut out) = (session(true), Vec::new());
    for (entry, index) in (0..).zip([0, 1, 0, 1, 2]) {
        session.receive(chunk(entry, index, 3), &mut out).unwrap();
    }
    assert_eq!(out.len(), 1);
    assert_eq!(ack_all(&mut session, out), (0..5).collect());
}

#[test]
fn only_a_letter_may_exceed_the_brokers_limit() {
    const LIMIT: usize = 1 << 20;
    let size = |payload, is_letter| outgoing::chunk_size(100, payload, LIMIT, is_letter);
    assert_eq!(size(LIMIT - 200, false), Ok(None));
    assert!(
        size(LIMIT, false)
            .unwrap_err()
            .to_string()
            .contains("1048576")
    );
    assert_eq!(size(LIMIT, true), Ok(None));
    assert!(size(LIMIT + 1, true).unwrap().unwrap() < LIMIT);
}

#[tokio::test]
async fn acks_wait_for_the_next_consumer_once_theirs_has_ended() {
    let wire = |command| {
        let mut bytes = Vec::new();
        frame::put(&mut bytes, &command);
        bytes
    };
    for is_link_lost in [true, false] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let service = Service::parse(&format!("pulsar://{}", listener.local_addr().unwrap()));
        let dialer = Dialer::new(service.unwrap(), &Default::default()).unwrap();
        let route = Route {
            host: dialer.service.hosts[0].clone(),
            behind: None,
        };
        let (arrivals, mut news) = mpsc::channel(1);
        let (link, mut broker) = tokio::join!(
            Link::connect(Arc::new(dialer), route, Some(arrivals)),
            async {
                let (mut broker, _) = listener.accept().await.unwrap();
                let connected = wire(command!(Connected, connected: Default::default()));
                broker.write_all(&connected).await.unwrap();
                broker
            }
        );
        let consumer = Attachment::new(Arc::new(link.unwrap()), Role::Consumer);
        let close = command!(CloseConsumer, close_consumer: CommandCloseConsumer {
            consumer_id: consumer.id,
            request_id: 0,
        });
        match is_link_lost {
            true => broker.shutdown().await.unwrap(),
            false => broker.write_all(&wire(close)).await.unwrap(),
        }
        news.recv().await;

        let mut reader = Reader::new("t".into(), "t".into(), "r".into(), session(true));
        reader.consumer = Some(consumer);
        let entry = arrival(5, &MessageMetadata::default(), b"");
        let (delivery, verdict) = (receive(&mut reader.session, entry).remove(0), Verdict::Ack);
        (reader.session).settle(Settlement { delivery, verdict }, Instant::now());
        reader.flush();
        assert!(reader.take_ended().is_some());
        assert_eq!(commands(&mut reader.session).0[0].entry_id, 5);
    }
}
