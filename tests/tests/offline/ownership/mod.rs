//! Replicas of the real engine under seeded schedules of faults, on virtual time.
//!
//! `CALLBOARD_SEEDS=0..2000` runs other seeds.

mod entities;
mod order;
mod shares;
mod suspects;

use std::time::Duration;

use callboard::{
    Broker, Message, Mount, Source,
    prelude::*,
    testing::{Fault, Replica, TestApp},
};
use callboard_tests::{Server, ms};
use fastrand::Rng;
use serde::Serialize;
use tokio::time::Instant;

use crate::{engine, nats, seeds};

const SECOND: Duration = Duration::from_secs(1);
const KEY: &str = "key";
const NAME: &str = "shared";

#[derive(Clone, Copy, Debug)]
enum Upset {
    Join,
    Stop,
    Pause,
    Kill,
    Freeze,
    /// One replica loses its connection.
    Cut,
    /// Nothing is answered for a moment, and some of what was on its way is stored all the same.
    LeaderChange,
    LostReceipts,
    /// A leader change, and then an outage that is longer than a stream's duplicate window.
    LongOutage,
}

use Upset::*;

const CLEAN: &[Upset] = &[Join, Join, Stop, Pause];
const ALL: &[Upset] = &[
    Join,
    Join,
    Join,
    Stop,
    Pause,
    Kill,
    Kill,
    Freeze,
    Cut,
    LeaderChange,
    LostReceipts,
    LongOutage,
];

fn is_topic(seed: u64) -> bool {
    seed % 3 == 2
}

/// An app whose one mount reads `jobs`, which is a stream or a topic.
fn app(seed: u64, include: impl FnOnce(&mut Mounts) -> &mut Mount) -> Engine {
    let is_topic = is_topic(seed);
    let (broker, source): (Broker, Source) = match is_topic {
        true => (
            PulsarBroker::new("pulsar://127.0.0.1:1").into(),
            PulsarSubscription::new("jobs", "workers").into(),
        ),
        false => (nats().into(), Server::jobs().into()),
    };
    engine().with_broker(broker, |b| {
        let mount = include(b).name(NAME).source(source);
        match is_topic {
            true => mount.by_key().reply_to(Destination::topic("done")),
            false => mount.by_header(KEY).reply_to(Destination::stream("done")),
        };
        mount.partitions([1, 2, 7, 16][seed as usize % 4]);
    })
}

struct Simulation {
    test: TestApp,
    seed: u64,
    random: Rng,
    app: Box<dyn Fn() -> Engine>,
    /// The replicas that are frozen or paused, and until when.
    held: Vec<(Instant, usize)>,
    outages_end: Instant,
}

impl Simulation {
    async fn start(seed: u64, app: impl Fn() -> Engine + 'static) -> Self {
        eprintln!("seed {seed}");
        // The engine's jitter, and the replicas' names.
        fastrand::seed(seed);
        let time = std::time::UNIX_EPOCH + SECOND * 2_000_000_000;
        Self::of(TestApp::start_at(time, app()).await.unwrap(), seed, app)
    }

    fn of(test: TestApp, seed: u64, app: impl Fn() -> Engine + 'static) -> Self {
        Self {
            test,
            seed,
            random: Rng::with_seed(!seed),
            app: Box::new(app),
            held: Vec::new(),
            outages_end: Instant::now(),
        }
    }

    async fn send(&self, key: impl ToString, value: &impl Serialize) {
        let mut message = Message::new("jobs", serde_json::to_vec(value).unwrap());
        match is_topic(self.seed) {
            true => message.details_mut().key = Some(key.to_string()),
            false => message.headers.insert(KEY, key.to_string()),
        }
        self.test.publish_message(message).await;
    }

    async fn join(&self) -> Replica<'_> {
        self.test.add_replica((self.app)()).await.unwrap()
    }

    async fn upset(&mut self, upsets: &[Upset]) {
        let (upset, time) = (upsets[self.random.usize(..upsets.len())], self.time());
        let replicas = self.test.replicas();
        let victim = self.random.choice(&replicas).copied();
        let mut outage = Duration::ZERO;
        match (upset, victim) {
            (Join, _) if replicas.len() >= 5 => {}
            (Join, _) | (_, None) => _ = self.join().await,
            (Stop, Some(victim)) => {
                let stopped = victim.shutdown().await;
                // One that is cut off may say that it could not commit.
                assert!(stopped.is_ok() || upsets.len() > CLEAN.len(), "{stopped:?}");
            }
            (Pause, Some(victim)) => {
                victim.running().subscription(NAME).unwrap().pause();
                self.held.push((Instant::now() + time, victim.number()));
            }
            (Kill, Some(victim)) => victim.kill().await,
            (Freeze, Some(victim)) => {
                victim.freeze().await;
                self.held.push((Instant::now() + time, victim.number()));
            }
            (Cut, Some(victim)) => {
                outage = time;
                victim.disconnect(outage).await;
            }
            (LostReceipts | LeaderChange | LongOutage, _) => {
                for _ in 0..self.random.u32(1..6) {
                    let faults = [
                        Fault::LostCommit,
                        Fault::LostCommitReceipt,
                        Fault::LostReceipt,
                        Fault::RefusedPublish,
                    ];
                    self.test.inject(self.random.choice(faults).unwrap(), ">");
                }
                outage = match upset {
                    LeaderChange => ms(self.random.u64(200..4000)),
                    LongOutage => SECOND * 130,
                    _ => return,
                };
                self.test.advance(ms(self.random.u64(..300))).await;
                self.test.disconnect(outage).await;
            }
        }
        self.outages_end = self.outages_end.max(Instant::now() + outage);
        if let LongOutage = upset {
            self.pass(outage.saturating_sub(ms(200))).await;
        }
    }

    /// As often a moment as about a lease's length.
    fn time(&mut self) -> Duration {
        let longest = [20, 300, 3000, 14_000][self.random.usize(..4)];
        ms(self.random.u64(..longest))
    }

    async fn pass(&mut self, time: Duration) {
        let end = Instant::now() + time;
        self.held.sort();
        for (due, number) in self.held.extract_if(.., |(due, _)| *due <= end) {
            self.test.advance(due - Instant::now()).await;
            let replica = self.test.replica(number);
            replica.thaw().await;
            if let Ok(controls) = replica.running().subscription(NAME) {
                controls.resume();
            }
        }
        self.test.advance(end - Instant::now()).await;
    }

    /// Ends every fault, and lets time pass until `is_done`, and some more for what must not follow.
    async fn recover(&mut self, is_done: impl Fn(&TestApp) -> bool) {
        let ends = self.held.iter().map(|(due, _)| *due);
        let end = ends.fold(self.outages_end, Instant::max);
        self.pass(end - Instant::now()).await;
        if self.test.replicas().is_empty() {
            self.join().await;
        }
        for _ in 0..1000 {
            if is_done(&self.test) {
                break;
            }
            self.pass(SECOND).await;
        }
        self.pass(SECOND * 15).await;
    }

    /// Asserts that each partition has one owner and that shares are even, and returns the owners.
    #[track_caller]
    fn owners(&self) -> Vec<usize> {
        let (mut owners, mut shares) = (Vec::new(), Vec::new());
        for replica in self.test.replicas() {
            let partitions = replica.health().subscriptions.remove(0).partitions;
            owners.resize(partitions.len(), Vec::new());
            let own = partitions.iter().filter(|it| it.is_here);
            shares.push(own.clone().count());
            own.for_each(|it| owners[it.partition as usize].push(replica.number()));
        }
        assert!(!owners.is_empty());
        assert!(owners.iter().all(|it| it.len() == 1), "owners: {owners:?}");
        let spread = shares.iter().max().unwrap() - shares.iter().min().unwrap();
        assert!(spread <= 1, "shares: {shares:?}");
        owners.concat()
    }
}

/// Gives some seeds a cap that no message reaches, so that each kill begins a search for its cause.
fn perhaps_capped(seed: u64, mount: &mut Mount) -> &mut Mount {
    match seed % 7 % 2 == 1 {
        true => mount.max_attempts(100),
        false => mount,
    }
}
