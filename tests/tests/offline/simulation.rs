//! Every mount setting mixed with faults, poison, pauses and tuning, on virtual time.
//!
//! `CALLBOARD_SEEDS=40..5000` runs other seeds.

use std::{collections::HashSet, sync::Arc, time::Duration};

use callboard::{
    Backoff, Broker, Mount, Source, Status, SubscriptionHealth, Supervision,
    prelude::*,
    testing::{Fault, TestApp},
};
use callboard_tests::{Server, ms};
use fastrand::Rng;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

/// Longer than health may take to notice: ten rounds of retries, and then a minute.
const LONG: Duration = Duration::from_secs(140);
const FAULTS: [Fault; 4] = [
    Fault::LostAck,
    Fault::LostLease,
    Fault::Duplicate,
    Fault::RefusedPublish,
];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Kind {
    /// Succeeds whenever the dependency is up.
    Good,
    Slow,
    /// The others never succeed.
    Fails,
    Panics,
    Hangs,
    Polls,
    Rejected,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Work {
    id: u64,
    key: u64,
    kind: Kind,
}

impl Work {
    fn is_good(&self) -> bool {
        matches!(self.kind, Kind::Good | Kind::Slow)
    }
}

#[derive(Clone, Copy, Default)]
enum Dependency {
    #[default]
    Up,
    Down,
    Hung,
    Busy,
    /// Even poison succeeds.
    Mended,
}

/// What the handler shares with the test, across restarts.
#[derive(Clone, Default)]
struct Handler {
    dependency: Arc<Mutex<Dependency>>,
    handled: Arc<Mutex<HashSet<u64>>>,
}

impl Handler {
    async fn run(&self, work: &Work) -> HandlerOutcome {
        let dependency = *self.dependency.lock();
        match (work.kind, dependency) {
            (_, Dependency::Mended) => {}
            (Kind::Fails, _) | (_, Dependency::Down) => return HandlerOutcome::fail("no"),
            (Kind::Hangs, _) | (_, Dependency::Hung) => std::future::pending().await,
            (Kind::Polls, _) | (_, Dependency::Busy) => {
                return HandlerOutcome::retry_after(ms(4000));
            }
            // Without the panic hook's output.
            (Kind::Panics, _) => std::panic::resume_unwind(Box::new("poison")),
            (Kind::Rejected, _) => return HandlerOutcome::reject("no"),
            (Kind::Slow, _) => sleep(ms(400)).await,
            (Kind::Good, _) => {}
        }
        self.handled.lock().insert(work.id);
        HandlerOutcome::ack()
    }
}

impl Handle<Work> for Handler {
    async fn handle(&self, work: &Work, _: &(), _: &mut Context<'_>) -> Result<(), HandlerOutcome> {
        Err(self.run(work).await)
    }
}

impl Handle<[Work]> for Handler {
    async fn handle(
        &self,
        all: &[Work],
        _: &(),
        _: &mut Context<'_>,
    ) -> Result<(), HandlerOutcome> {
        let each = futures_util::future::join_all(all.iter().map(|it| self.run(it)));
        Err(HandlerOutcome::each(each.await))
    }
}

/// The same app for the same seed.
fn app(seed: u64, handler: &Handler) -> Engine {
    let mut random = Rng::with_seed(seed);
    let pulsar = PulsarSubscription::new("jobs", "workers");
    let pulsar_broker = PulsarBroker::new("pulsar://127.0.0.1:1");
    let (broker, source): (Broker, Source) = match seed % 4 {
        0 => (crate::nats().into(), "jobs".into()),
        1 => (crate::nats().into(), Server::jobs().into()),
        2 => (pulsar_broker.into(), pulsar.into()),
        _ => (pulsar_broker.into(), pulsar.ack_timeout(ms(30_000)).into()),
    };
    crate::engine().with_broker(broker, |b| {
        let mount = if random.u8(..4) == 0 {
            let batches = subscriber::<_, [Work]>(source, handler.clone());
            let mount = b.include(batches.build()).batch(random.usize(1..8));
            mount.batch_wait(ms(random.u64(1..3000)))
        } else {
            b.include(subscriber::<_, Work>(source, handler.clone()).build())
        };
        configure(mount.name("jobs"), seed, &mut random);
    })
}

fn configure(mount: &mut Mount, seed: u64, random: &mut Rng) {
    // With no end to a hung call, or to retries that outrun the workers, nothing else could finish.
    mount.timeout(ms(random.u64(500..2000)));
    mount.backoff(match random.bool() {
        true => ms(random.u64(10_000..20_000)).into(),
        false => Backoff::exponential(ms(100), ms(60_000)),
    });
    let settings: [fn(&mut Mount, &mut Rng); 16] = [
        |it, random| _ = it.workers(random.usize(1..9)),
        |it, random| _ = it.workers_auto(1..=random.usize(1..9)),
        |it, random| _ = it.threads(random.usize(1..4)),
        |it, random| _ = it.mailbox(random.usize(1..20)),
        |it, random| _ = it.mailbox_bytes(random.usize(1..5000)),
        |it, random| _ = it.retry_bytes(random.usize(1..5000)),
        |it, random| _ = it.rate_limit(random.u32(4..50), ms(1000)),
        |it, random| _ = it.max_attempts(random.u32(1..9)),
        |it, random| _ = it.max_failures(random.u32(1..9)),
        |it, random| _ = it.give_up_after(ms(random.u64(1000..300_000))),
        |it, random| _ = it.dedupe(Dedupe::by_header("id", ms(random.u64(1..600_000)))),
        |it, _| _ = it.dead_letter("dead"),
        |it, _| _ = it.by_key_of(|work: &Work| work.key),
        |it, _| _ = it.by_header("key"),
        |it, random| {
            let cool_down = ms(random.u64(100..5000));
            it.circuit_breaker(CircuitBreaker::new(random.usize(1..6), cool_down));
        },
        |it, random| _ = it.supervision(Supervision::pause_after(random.usize(..6), ms(60_000))),
    ];
    for set in settings {
        if random.u8(..3) == 0 {
            set(mount, random);
        }
    }
    if seed.is_multiple_of(4) && random.bool() {
        mount.out_retry("jobs-again");
    }
}

struct Simulation {
    seed: u64,
    random: Rng,
    app: TestApp,
    handler: Handler,
    sent: Vec<Work>,
    /// Messages that Core lost as it may: at a full mailbox, or in an outage.
    lost: HashSet<u64>,
    outage_ends: Instant,
    /// When a message last finished, or none had to, or health last said why not.
    accounted_at: Instant,
    finished: u64,
}

impl Simulation {
    fn state(&self) -> SubscriptionHealth {
        self.app.health().subscriptions.remove(0)
    }

    /// The messages that are neither handled, nor dead letters, nor known to be lost.
    fn open(&self) -> Vec<Work> {
        let letters = self.app.dead_letters();
        let work = |payload: &[u8]| serde_json::from_slice::<Work>(payload).unwrap().id;
        let dead: HashSet<_> = letters.iter().map(|it| work(&it.message.payload)).collect();
        let handled = self.handler.handled.lock();
        let is_open = |id| !(handled.contains(id) || dead.contains(id) || self.lost.contains(id));
        self.sent
            .iter()
            .filter(|it| is_open(&it.id))
            .copied()
            .collect()
    }

    async fn publish(&mut self, kind: Kind) {
        let id = self.sent.len() as u64;
        // What is behind poison on its key is meant to wait, so good messages have other keys.
        let mut work = Work {
            id,
            key: id + 100,
            kind,
        };
        if work.is_good() {
            work.key = self.random.u64(..4);
        }
        let headers = [("id", id.to_string()), ("key", work.key.to_string())];
        let message = callboard::Message::new("jobs", serde_json::to_vec(&work).unwrap());
        let dropped = self.state().counts.dropped;
        let message = message.with_headers(headers.into_iter().collect());
        self.app.publish_message(message).await;
        let is_cut_off = self.seed.is_multiple_of(4) && Instant::now() < self.outage_ends;
        if is_cut_off || self.state().counts.dropped > dropped {
            self.lost.insert(id);
        }
        self.sent.push(work);
    }

    async fn step(&mut self) {
        let tuner = self.app.running().subscription("jobs").unwrap();
        let random = &mut self.random;
        match random.u8(..20) {
            0..6 => {
                for _ in 0..random.usize(1..8) {
                    let kind = [Kind::Good, Kind::Good, Kind::Slow][self.random.usize(..3)];
                    self.publish(kind).await;
                }
            }
            6 if self.sent.iter().filter(|it| !it.is_good()).count() < 4 => {
                use Kind::*;
                let kind = [Fails, Panics, Hangs, Polls, Rejected][random.usize(..5)];
                self.publish(kind).await;
            }
            7 => self.app.inject(FAULTS[random.usize(..4)], ">"),
            8 => {
                let time = ms(random.u64(1..40_000));
                self.outage_ends = self.outage_ends.max(Instant::now() + time);
                self.app.disconnect(time).await;
            }
            9 => {
                use Dependency::*;
                *self.handler.dependency.lock() = [Up, Down, Hung, Busy][random.usize(..4)];
            }
            10 => tuner.pause(),
            11 | 12 => tuner.resume(),
            13 => tuner.set_workers(random.usize(1..9)).unwrap(),
            14 => tuner.set_mailbox(random.usize(1..20)).unwrap(),
            15 => (tuner.set_rate_limit(1, ms(random.u64(10..200_000)))).unwrap(),
            16 => {
                self.app
                    .restart(app(self.seed, &self.handler))
                    .await
                    .unwrap();
                self.accounted_at = Instant::now();
            }
            17 => self.pass(ms(170_000)).await,
            _ => {
                let time = ms(random.u64(..5000));
                self.pass(time).await;
            }
        }
        self.pass(ms(1)).await;
    }

    async fn pass(&mut self, time: Duration) {
        let end = Instant::now() + time;
        while Instant::now() < end {
            self.app.advance(ms(5000).min(end - Instant::now())).await;
            self.check();
        }
    }

    fn check(&mut self) {
        let state = self.state();
        let counts = state.counts;
        let finished = counts.acked + counts.dead_lettered + counts.discarded;
        let settled = finished + counts.retried + counts.handed_back + counts.dropped;
        assert_eq!(
            counts.received,
            settled + state.unsettled as u64,
            "{state:#?}"
        );

        let has_moved = std::mem::replace(&mut self.finished, finished) != finished;
        let is_told = !state.causes.is_empty() || state.status == Status::Paused;
        let waits = state.queued + state.parked + state.backlog.unwrap_or(0) as usize > 0;
        if has_moved || is_told || !waits {
            self.accounted_at = Instant::now();
        }
        assert!(self.accounted_at.elapsed() < LONG, "silent: {state:#?}");
    }

    /// Lets time pass with no new faults, until each message that `must_finish` has.
    async fn recover(&mut self, must_finish: fn(&Work) -> bool) {
        let tuner = self.app.running().subscription("jobs").unwrap();
        tuner.remove_rate_limit();
        for _ in 0..400 {
            // Poison spends a crash budget again and again.
            tuner.resume();
            self.pass(ms(5000)).await;
            if !self.open().iter().any(must_finish) {
                return;
            }
        }
        panic!("never finished: {:?}\n{:#?}", self.open(), self.state());
    }

    /// Poison that is no dead letter must still be there, for a handler that can take it.
    async fn close_books(&mut self) {
        *self.handler.dependency.lock() = Dependency::Mended;
        self.recover(|_| true).await;
    }
}

#[tokio::test]
async fn books_balance_good_messages_finish_and_no_stall_is_silent() {
    for seed in crate::seeds(40) {
        eprintln!("seed {seed}");
        // The engine's jitter.
        fastrand::seed(seed);
        let handler = Handler::default();
        let app = TestApp::start_with_ack_timeouts(app(seed, &handler)).await;
        let mut simulation = Simulation {
            seed,
            random: Rng::with_seed(!seed),
            app: app.unwrap(),
            handler,
            sent: Vec::new(),
            lost: HashSet::new(),
            outage_ends: Instant::now(),
            accounted_at: Instant::now(),
            finished: 0,
        };
        for _ in 0..40 {
            simulation.step().await;
        }
        *simulation.handler.dependency.lock() = Dependency::Up;
        simulation.recover(Work::is_good).await;
        simulation.close_books().await;
    }
}
