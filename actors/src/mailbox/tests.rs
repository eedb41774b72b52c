//! Workers and the supervisor at one mailbox, in seeded orders that threads would seldom hit.

use callboard_core::{HandlerOutcome, Outcome};

use super::*;
use crate::{Settings, Workers, activity::Place};

const MESSAGES: u64 = 3_000;

/// What the calls did, by the receipts of their messages.
#[derive(Default)]
struct Books {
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
    let mut mailbox = Mailbox::new(Gate::new(&settings), 1, None, false);
    let deliveries = (0..MESSAGES).map(|receipt| {
        let mut delivery = Delivery::new(Message::new("jobs", ""), receipt, 1);
        delivery.weight = 10;
        delivery
    });
    mailbox.push(Vec::from_iter(deliveries).into(), 10 * MESSAGES as usize);
    mailbox
}

fn play(mailbox: &mut Mailbox, workers: usize, seed: u64) -> Books {
    let (mut random, mut books) = (fastrand::Rng::with_seed(seed), Books::default());
    let mut calls: Vec<Option<Call>> = (0..workers).map(|_| None).collect();
    while books.succeeded.len() + books.failed.len() < MESSAGES as usize {
        if random.u32(..100) == 0 {
            mailbox.cut_runs();
            let waiting = MESSAGES as usize - books.started.len();
            assert_eq!(mailbox.queued(), waiting, "seed {seed}");
            assert_eq!(mailbox.queued_bytes(), 10 * waiting, "seed {seed}");
            assert_eq!(mailbox.outcomes.acked.len(), books.succeeded.len());
        }
        let worker = &mut calls[random.usize(..workers)];
        if let Some(mut call) = worker.take() {
            let receipt = call.deliveries()[0].receipt;
            let (outcome, book) = match random.u32(..200) {
                0 => (HandlerOutcome::retry(), &mut books.failed),
                _ => (HandlerOutcome::ack(), &mut books.succeeded),
            };
            book.push(receipt);
            if outcome.is_ack() && call.advance() {
                books.calls_within_runs += 1;
                *worker = Some(call);
            } else {
                mailbox.finish(call.end(), &mut Ending::new(outcome, None));
            }
        } else {
            *worker = mailbox.start(0);
        }
        (books.started).extend(worker.iter().map(|call| call.deliveries()[0].receipt));
    }
    books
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
        let books = play(&mut mailbox, workers, seed);
        assert!(books.calls_within_runs > 1_000, "seed {seed}");
        assert!(workers > 1 || books.started.is_sorted(), "seed {seed}");
        assert_eq!(sorted(books.started), Vec::from_iter(0..MESSAGES));

        let Outcomes { acked, others, .. } = mailbox.take_outcomes();
        let acked = sorted(acked.iter().map(|it| it.delivery.receipt));
        assert_eq!(acked, sorted(books.succeeded), "seed {seed}");
        assert!(others.iter().all(|it| it.outcome == Outcome::Retry));
        let failed = sorted(others.iter().map(|it| it.delivery.receipt));
        assert_eq!(failed, sorted(books.failed), "seed {seed}");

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
        mailbox.finish(call.end(), &mut Ending::new(HandlerOutcome::ack(), None));
    }
}

#[tokio::test(start_paused = true)]
async fn time_behind_a_block_is_granted_once_and_not_to_the_culprit() {
    let mut mailbox = mailbox(2);
    let [culprit, other] = [(); 2].map(|()| mailbox.start(0).unwrap().ticket());
    let time = Duration::from_secs(3);
    mailbox.note_block(0, Some(Place::Call(culprit.serial)), time);
    let granted = [culprit, other, other].map(|it| mailbox.grant_time(it));
    assert_eq!(granted, [Duration::ZERO, time, Duration::ZERO]);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_blocks_amid_a_run_is_the_only_one_to_time_out() {
    let mut mailbox = mailbox(1);
    let (mut call, before) = amid_a_run(&mut mailbox);
    let limit = Duration::from_secs(1);
    mailbox.note_block(0, Some(Place::Call(call.ticket().serial)), limit);
    for _ in 0..2 {
        mailbox.age_calls(Instant::now(), Some(limit), Duration::ZERO);
        tokio::time::advance(limit * 2).await;
    }
    let Outcomes { acked, others, .. } = mailbox.take_outcomes();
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
    mailbox.finish(call.end(), &mut Ending::new(HandlerOutcome::ack(), None));
    assert!(mailbox.take_outcomes().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_dead_consumers_run_starts_again_at_its_unfinished_call() {
    let mut mailbox = mailbox(1);
    let (_, before) = amid_a_run(&mut mailbox);
    mailbox.requeue_running(0);
    assert_eq!(mailbox.take_outcomes().acked.len() as u64, before);
    let left = mailbox.take_queued(|_| true);
    assert!(left.iter().map(|it| it.receipt).eq(before..MESSAGES));
}
