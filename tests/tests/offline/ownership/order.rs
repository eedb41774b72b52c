//! Key order, and what may run twice.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use callboard::prelude::*;
use callboard_tests::ms;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::{ALL, CLEAN, Simulation, Upset, app, perhaps_capped, seeds};

const KEYS: usize = 12;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Step {
    key: usize,
    /// Its place among its key's, from 0.
    number: usize,
    takes: u64,
    /// How long its first attempt asks to wait.
    waits: Option<u64>,
    is_rejected: bool,
}

/// What the handlers of all replicas have done with one key.
#[derive(Debug, Default)]
struct Book {
    last_started: usize,
    running: usize,
    /// How often each step has run to its end.
    finished: BTreeMap<usize, u32>,
    /// When each step that has asked to wait may run again.
    due: BTreeMap<usize, SystemTime>,
    wrongs: Vec<String>,
}

#[derive(Clone)]
struct Bookkeeper {
    books: Arc<Mutex<[Book; KEYS]>>,
    is_clean: bool,
}

impl Bookkeeper {
    fn start(&self, step: &Step, attempt: u32, now: SystemTime) {
        let (book, number) = (&mut self.books.lock()[step.key], step.number);
        let due = book.due.get(&number);
        let is_next = number == 0 || book.finished.contains_key(&(number - 1));
        for (is_wrong, what) in [
            (!is_next, "before the one before it was done"),
            (number > book.last_started + 1, "out of order"),
            (
                attempt > 1 && due.is_some_and(|it| now < *it) && self.is_clean,
                "early",
            ),
            (self.is_clean && book.running > 0, "beside another"),
            (
                self.is_clean && book.finished.contains_key(&number),
                "again",
            ),
            (
                self.is_clean && attempt != 1 + u32::from(due.is_some()),
                "with the wrong attempt",
            ),
        ] {
            let wrong = || format!("{step:?} started {what}, as attempt {attempt} at {now:?}");
            book.wrongs.extend(is_wrong.then(wrong));
        }
        book.last_started = number;
        book.running += 1;
    }
}

impl Handle<Step, Reply<(usize, usize)>> for Bookkeeper {
    async fn handle(
        &self,
        step: &Step,
        _: &(),
        ctx: &mut Context<'_>,
    ) -> Result<Reply<(usize, usize)>, HandlerOutcome> {
        self.start(step, ctx.attempt(), ctx.now());
        sleep(ms(step.takes)).await;
        let book = &mut self.books.lock()[step.key];
        book.running -= 1;
        if let (Some(wait), 1) = (step.waits, ctx.attempt()) {
            book.due.insert(step.number, ctx.now() + ms(wait));
            return Err(HandlerOutcome::retry_after(ms(wait)));
        }
        *book.finished.entry(step.number).or_default() += 1;
        match step.is_rejected {
            true => Err(HandlerOutcome::reject("as asked")),
            false => Ok(Reply((step.key, step.number))),
        }
    }
}

async fn run(seed: u64, upsets: &[Upset]) {
    let keeper = Bookkeeper {
        books: Arc::default(),
        is_clean: upsets.len() == CLEAN.len(),
    };
    let handler = keeper.clone();
    let mut simulation = Simulation::start(seed, move || {
        app(seed, |b| {
            let mount = b.include(subscriber("jobs", handler.clone()).build());
            // A small mailbox leaves most of what waits in the source.
            (perhaps_capped(seed, mount).workers([1, 4, 32][seed as usize / 3 % 3]))
                .mailbox([2, 1000][seed as usize / 9 % 2])
                .mailbox_bytes([64 << 20, 2000][seed as usize % 5 / 4])
                .backoff(ms(300))
        })
    })
    .await;
    let mut sent: [Vec<Step>; KEYS] = Default::default();
    for _ in 0..14 {
        for _ in 0..simulation.random.u32(..16) {
            let random = &mut simulation.random;
            // Low keys are busier.
            let key = random.usize(..KEYS).min(random.usize(..KEYS));
            let step = Step {
                key,
                number: sent[key].len(),
                takes: [0, 0, 10, 200][random.usize(..4)],
                waits: (random.u32(..12) == 0).then(|| random.u64(1..9000)),
                is_rejected: random.u32(..25) == 0,
            };
            sent[key].push(step);
            simulation.send(key, &step).await;
        }
        simulation.upset(upsets).await;
        let time = simulation.time();
        simulation.pass(time.min(Duration::from_secs(9))).await;
    }
    let finished = || keeper.books.lock().each_ref().map(|it| it.finished.len());
    let counts = sent.each_ref().map(Vec::len);
    simulation.recover(|_| finished() == counts).await;

    let wrongs = keeper.books.lock().each_ref().map(|it| it.wrongs.clone());
    assert_eq!(wrongs.concat(), [""; 0]);
    assert_eq!(finished(), counts, "some were lost");
    simulation.owners();
    let test = &simulation.test;
    let (replies, letters) = (test.published("done").payloads(), test.dead_letters());
    for (key, sent) in sent.iter().enumerate() {
        let mut stored: Vec<usize> = Vec::new();
        for &(_, number) in replies.iter().filter(|it: &&(usize, usize)| it.0 == key) {
            if keeper.is_clean || !stored.contains(&number) {
                stored.push(number);
            }
        }
        let good = sent.iter().filter(|it| !it.is_rejected).map(|it| it.number);
        assert_eq!(stored, Vec::from_iter(good), "the replies of key {key}");
    }
    for step in sent.iter().flatten().filter(|it| it.is_rejected) {
        let payload = serde_json::to_vec(step).unwrap();
        let count = (letters.iter().filter(|it| it.message.payload == payload)).count();
        assert!(
            count == 1 || count > 1 && !keeper.is_clean,
            "{count} letters of {step:?}"
        );
    }
    for replica in test.replicas() {
        let health = replica.health().subscriptions.remove(0);
        assert_eq!((health.unsettled, health.counts.order_breaks), (0, 0));
        assert!(
            health.partitions.iter().all(|it| it.lag == 0),
            "{health:#?}"
        );
    }
}

#[tokio::test]
async fn joins_pauses_and_clean_stops_repeat_nothing_and_move_retries() {
    for seed in seeds(18) {
        run(seed, CLEAN).await;
    }
}

#[tokio::test]
async fn no_fault_loses_a_message_or_breaks_a_key_s_order() {
    for seed in seeds(18) {
        run(seed, ALL).await;
    }
}

#[tokio::test]
async fn a_partition_that_leaves_while_a_key_is_read_again_skips_nothing() {
    run(534, ALL).await;
}

#[tokio::test]
async fn a_replica_that_was_alone_starts_no_call_once_it_is_frozen_and_cut_off() {
    run(202, ALL).await;
}

#[tokio::test]
async fn a_replica_that_starts_during_an_outage_shares_no_partition_with_those_that_return() {
    for seed in [1426, 2422, 2524] {
        run(seed, ALL).await;
    }
}
