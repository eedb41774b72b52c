//! Workers and the supervisor at one mailbox, in seeded orders that threads would seldom hit.

use std::time::Duration;

use callboard_core::{HandlerOutcome, Message, Outcome, broker::Delivery};
use tokio::time::Instant;

use super::{
    Mailbox,
    activity::UserCode,
    consumers::Consumers,
    outcomes::{CallResult, Finished},
    runs::Call,
    shared::SharedMailbox,
};
use crate::settings::{Settings, Workers};

const MESSAGES: u64 = 3_000;

/// What the calls did, by the receipts of their messages.
#[derive(Default)]
struct Calls {
    started: Vec<u64>,
    succeeded: Vec<u64>,
    failed: Vec<u64>,
    calls_within_runs: usize,
}

fn mailbox(workers: usize) -> Mailbox {
    let settings = Settings {
        workers: Some(Workers::Fixed(workers)),
        ..Settings::default()
    };
    let mut mailbox = Mailbox::new(&settings, Consumers::new(1, 1));
    let deliveries = (0..MESSAGES).map(|receipt| {
        let mut delivery = Delivery::new(Message::new("jobs", ""), receipt, 1);
        delivery.weight = 10;
        delivery
    });
    mailbox.push(Vec::from_iter(deliveries).into(), 10 * MESSAGES as usize);
    mailbox
}

fn play(mailbox: &mut Mailbox, workers: usize, seed: u64) -> Calls {
    let (mut random, mut seen) = (fastrand::Rng::with_seed(seed), Calls::default());
    let mut calls: Vec<Option<Call>> = (0..workers).map(|_| None).collect();
    while seen.succeeded.len() + seen.failed.len() < MESSAGES as usize {
        if random.u32(..100) == 0 {
            mailbox.cut_runs();
            let waiting = MESSAGES as usize - seen.started.len();
            assert_eq!(mailbox.queued(), waiting, "seed {seed}");
            assert_eq!(mailbox.queued_bytes, 10 * waiting, "seed {seed}");
            let ended = seen.succeeded.len() + seen.failed.len();
            assert_eq!(mailbox.finished.len(), ended);
        }
        let worker = &mut calls[random.usize(..workers)];
        if let Some(mut call) = worker.take() {
            let receipt = call.deliveries()[0].receipt;
            let (outcome, list) = match random.u32(..200) {
                0 => (HandlerOutcome::retry(), &mut seen.failed),
                _ => (HandlerOutcome::ack(), &mut seen.succeeded),
            };
            list.push(receipt);
            if outcome.is_ack() && call.advance() {
                seen.calls_within_runs += 1;
                *worker = Some(call);
            } else {
                mailbox.finish(call.end(), &mut CallResult::new(outcome, None));
            }
        } else {
            *worker = mailbox.start(0);
        }
        (seen.started).extend(worker.iter().map(|call| call.deliveries()[0].receipt));
    }
    seen
}

fn acked_and_others(mailbox: &mut Mailbox) -> (Vec<Finished>, Vec<Finished>) {
    (mailbox.take_finished().into_iter()).partition(|it| it.outcome == Outcome::Ack)
}

fn sorted(receipts: impl IntoIterator<Item = u64>) -> Vec<u64> {
    let mut receipts: Vec<_> = receipts.into_iter().collect();
    receipts.sort_unstable();
    receipts
}

#[tokio::test(start_paused = true)]
async fn each_message_has_one_call_and_its_own_outcome_wherever_runs_are_cut() {
    for (seed, workers) in (0..24).zip([1, 2, 7].into_iter().cycle()) {
        let mut mailbox = mailbox(workers);
        let seen = play(&mut mailbox, workers, seed);
        assert!(seen.calls_within_runs > 1_000, "seed {seed}");
        assert!(workers > 1 || seen.started.is_sorted(), "seed {seed}");
        assert_eq!(sorted(seen.started), Vec::from_iter(0..MESSAGES));

        let (acked, others) = acked_and_others(&mut mailbox);
        let acked = sorted(acked.iter().map(|it| it.delivery.receipt));
        assert_eq!(acked, sorted(seen.succeeded), "seed {seed}");
        assert!(others.iter().all(|it| it.outcome == Outcome::Retry));
        let failed = sorted(others.iter().map(|it| it.delivery.receipt));
        assert_eq!(failed, sorted(seen.failed), "seed {seed}");

        assert_eq!((mailbox.started(), mailbox.running()), (MESSAGES, 0));
        assert_eq!(mailbox.timings.handler.count(), MESSAGES);
        assert_eq!(mailbox.timings.queue.count(), MESSAGES);
    }
}

/// A call in the middle of a run, and how many ended before it.
fn amid_a_run(mailbox: &mut Mailbox) -> (Call, u64) {
    loop {
        let mut call = mailbox.start(0).unwrap();
        if call.advance() && call.has_more() {
            let before = call.deliveries()[0].receipt;
            return (call, before);
        }
        mailbox.finish(
            call.end(),
            &mut CallResult::new(HandlerOutcome::ack(), None),
        );
    }
}

#[tokio::test(start_paused = true)]
async fn time_behind_a_block_is_granted_once_and_not_to_the_culprit() {
    let mut mailbox = mailbox(2);
    let [culprit, other] = [(); 2].map(|()| mailbox.start(0).unwrap().id());
    let time = Duration::from_secs(3);
    mailbox.note_block(0, Some(UserCode::Call(culprit.serial)), time);
    let granted = [culprit, other, other].map(|it| mailbox.grant_time(it));
    assert_eq!(granted, [Duration::ZERO, time, Duration::ZERO]);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_blocks_amid_a_run_is_the_only_one_to_time_out() {
    let mut mailbox = mailbox(1);
    let (mut call, before) = amid_a_run(&mut mailbox);
    let limit = Duration::from_secs(1);
    mailbox.note_block(0, Some(UserCode::Call(call.id().serial)), limit);
    for _ in 0..2 {
        mailbox.cut_runs();
        mailbox.age_calls(Instant::now(), Some(limit), Duration::ZERO);
        tokio::time::advance(limit * 2).await;
    }
    let (acked, others) = acked_and_others(&mut mailbox);
    assert_eq!(acked.len() as u64, before);
    assert_eq!(others.len(), 1);
    assert_eq!(others[0].delivery.receipt, before);
    assert_eq!(others[0].outcome, Outcome::TimedOut(limit));
    // The time is that call's alone.
    let slow = mailbox.timings.handler.counts[1..].iter().sum::<u64>();
    assert_eq!(slow, 1);

    let next = mailbox.start(0).unwrap();
    assert_eq!(next.deliveries()[0].receipt, before + 1);
    assert_eq!(call.deliveries()[0].receipt, before);
    assert!(!call.advance());
    mailbox.finish(
        call.end(),
        &mut CallResult::new(HandlerOutcome::ack(), None),
    );
    assert!(mailbox.take_finished().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_dead_consumers_run_starts_again_at_its_unfinished_call() {
    let mut mailbox = mailbox(1);
    let (_, before) = amid_a_run(&mut mailbox);
    mailbox.cut_runs();
    mailbox.requeue_running(0);
    assert_eq!(acked_and_others(&mut mailbox).0.len() as u64, before);
    let left = mailbox.take_queued(|_| true);
    assert!(left.iter().map(|it| it.receipt).eq(before..MESSAGES));
}

#[tokio::test(start_paused = true)]
async fn payloads_are_copied_only_until_a_mailbox_that_overflowed_is_empty() {
    let settings = Settings {
        mailbox_bytes: Some(1),
        ..Settings::default()
    };
    let mailbox = SharedMailbox::new(&settings, Consumers::new(1, 1));
    let message = Message::new("jobs", "payload");
    let place = message.payload.as_ptr();
    let admit = || mailbox.admit(vec![Delivery::new(message.clone(), 0, 1)].into(), 0);
    let is_copied = |it: Vec<Delivery>| it[0].message.payload.as_ptr() != place;
    let take_queued = || mailbox.with(|it| it.take_queued(|_| true));

    assert!(admit().is_empty());
    assert!(!is_copied(admit()));
    assert!(is_copied(admit()));
    take_queued();
    assert!(admit().is_empty());
    assert!(!is_copied(take_queued()));
}
