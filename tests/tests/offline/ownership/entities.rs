//! A bank of entities: each input counts once, money is conserved, and reminders come once.

use std::{cell::Cell, time::SystemTime};

use callboard::{
    prelude::*,
    testing::{Replica, TestApp},
};
use callboard_tests::ms;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::{ALL, KEY, NAME, Simulation, app, perhaps_capped, seeds};

const ACCOUNTS: usize = 8;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Command {
    /// Its id is also its amount.
    Transfer {
        id: i64,
        from: usize,
        to: usize,
        snag: Snag,
    },
    Credit {
        id: i64,
        from: usize,
    },
    Remind {
        id: i64,
        after: u64,
    },
    Reminded {
        id: i64,
        due: SystemTime,
    },
    /// A reminder that is replaced, and then cancelled.
    Never,
}

/// What a call does after it has changed its state and published.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Snag {
    None,
    Slow,
    Waits,
    Fails,
    Rejected,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Account {
    cents: i64,
    debits: Vec<i64>,
    /// By sender.
    credits: [Vec<i64>; ACCOUNTS],
    /// Sorted.
    reminded: Vec<i64>,
    wrongs: Vec<String>,
    /// Makes the log grow, so that it is compacted.
    ballast: String,
}

#[subscriber("jobs")]
async fn book(
    command: &Command,
    ctx: &mut Context<'_>,
    mut account: Entity<Account>,
) -> Result<Option<Reply<(usize, i64)>>, HandlerOutcome> {
    account.ballast = "x".repeat(6000 + account.debits.len());
    match *command {
        Command::Transfer { id, from, to, snag } => {
            account.cents -= id;
            account.debits.push(id);
            let (credit, to) = (Command::Credit { id, from }, to.to_string());
            match ctx.stream() {
                Some(_) => account.publish("jobs", &credit).header(KEY, to),
                None => account.publish("jobs", &credit).key(to),
            };
            match (snag, ctx.attempt()) {
                (Snag::Slow, _) => sleep(ms(200)).await,
                (Snag::Waits, 1) => return Err(HandlerOutcome::retry_after(ms(4000))),
                (Snag::Fails, 1) => return Err(HandlerOutcome::fail("as asked")),
                (Snag::Rejected, _) => return Err(HandlerOutcome::reject("as asked")),
                _ => {}
            }
            return Ok(Some(Reply((from, id))));
        }
        Command::Credit { id, from } => {
            account.cents += id;
            account.credits[from].push(id);
        }
        Command::Remind { id, after } => {
            let due = ctx.now() + ms(after);
            account.remind(id.to_string(), ms(after), &Command::Never);
            account.remind(id.to_string(), ms(after), &Command::Reminded { id, due });
            account.remind(format!("{id}!"), ms(after + 1), &Command::Never);
        }
        Command::Reminded { id, due } => {
            account.cancel(format!("{id}!"));
            account.reminded.push(id);
            account.reminded.sort();
            account
                .wrongs
                .extend((ctx.now() < due).then(|| format!("{id} came early")));
            if id % 4 == 0 && ctx.attempt() == 1 {
                return Err(HandlerOutcome::retry_after(ms(2000)));
            }
        }
        Command::Never => account.wrongs.push("a cancelled reminder came".into()),
    }
    Ok(None)
}

fn bank(seed: u64) -> Engine {
    app(seed, |b| {
        (perhaps_capped(seed, b.include(book)).workers([1, 4, 32][seed as usize / 3 % 3]))
            .mailbox([2, 1000][seed as usize / 9 % 2])
            .mailbox_bytes([64 << 20, 2000][seed as usize % 5 / 4])
            .backoff(ms(300))
    })
}

/// What the accounts must come to.
#[derive(Default)]
struct Model {
    accounts: [Account; ACCOUNTS],
    sent: i64,
}

impl Model {
    async fn send_some(&mut self, simulation: &mut Simulation) {
        for _ in 0..simulation.random.u32(..14) {
            self.sent += 1;
            let (id, random) = (self.sent, &mut simulation.random);
            let (from, to) = (random.usize(..ACCOUNTS), random.usize(..ACCOUNTS));
            let snags = [
                Snag::Slow,
                Snag::Slow,
                Snag::Waits,
                Snag::Fails,
                Snag::Rejected,
            ];
            let snag = snags.get(random.usize(..16)).copied().unwrap_or(Snag::None);
            let mut command = Command::Transfer { id, from, to, snag };
            if random.u32(..5) == 0 {
                let after = simulation.time().as_millis() as u64;
                command = Command::Remind { id, after };
                self.accounts[from].reminded.push(id);
            } else if snag != Snag::Rejected {
                self.accounts[from].cents -= id;
                self.accounts[from].debits.push(id);
                self.accounts[to].cents += id;
                self.accounts[to].credits[from].push(id);
            }
            simulation.send(from, &command).await;
        }
    }

    async fn assert_reached(&self, simulation: &mut Simulation) {
        // No outage or wait is as long as this.
        let seen = Cell::new((0, 0));
        let is_at_rest = |test: &TestApp| {
            let ((before, seconds), calls) = (seen.get(), test.subscription(NAME).len());
            // Many injected faults in a row can keep a log from opening for longer.
            let has_trouble = |it: &Replica| !it.health().subscriptions[0].causes.is_empty();
            let is_quiet = calls == before && !test.replicas().iter().any(has_trouble);
            seen.set((calls, if is_quiet { seconds + 1 } else { 0 }));
            seconds > 75
        };
        simulation.recover(is_at_rest).await;
        let (test, mut total) = (&simulation.test, 0);
        let replies: Vec<(usize, i64)> = test.published("done").payloads();
        for (key, expected) in self.accounts.iter().enumerate() {
            let replica = *simulation.random.choice(&test.replicas()).unwrap();
            let mut account = Err(());
            // In seeded mode a question may be lost.
            for _ in 0..5 {
                if account.is_err() {
                    account = replica
                        .entity::<Account>(NAME, &key)
                        .await
                        .map_err(|it| eprintln!("{it}"));
                }
            }
            let mut account = account.unwrap().unwrap_or_default();
            account.ballast.clear();
            assert_eq!(&account, expected, "account {key}");
            total += account.cents;

            let mut stored = Vec::new();
            for (_, id) in replies.iter().filter(|it| it.0 == key) {
                stored.extend((!stored.contains(id)).then_some(*id));
            }
            assert_eq!(stored, expected.debits, "the replies of account {key}");
        }
        assert_eq!(total, 0);
    }
}

#[tokio::test]
async fn each_input_counts_once_through_every_fault() {
    for seed in seeds(18) {
        let mut simulation = Simulation::start(seed, move || bank(seed)).await;
        let mut model = Model::default();
        for _ in 0..14 {
            model.send_some(&mut simulation).await;
            simulation.upset(ALL).await;
            model.send_some(&mut simulation).await;
            let time = simulation.time();
            simulation.pass(time).await;
        }
        model.assert_reached(&mut simulation).await;
        simulation.owners();
    }
}

#[tokio::test]
async fn each_input_counts_once_in_seeded_mode() {
    for seed in seeds(9) {
        eprintln!("seed {seed}");
        let test = TestApp::start_seeded(seed, move || bank(seed))
            .await
            .unwrap();
        let mut simulation = Simulation::of(test, seed, move || bank(seed));
        for _ in 0..seed / 3 % 3 {
            simulation.join().await;
        }
        let mut model = Model::default();
        for _ in 0..20 {
            model.send_some(&mut simulation).await;
            let time = simulation.time();
            simulation.pass(time).await;
        }
        model.assert_reached(&mut simulation).await;
    }
}
