//! A bank of entities, which makes one transfer for each number that is sent.
//!
//! A teller reads the number and tells one account to pay, and that account tells another to take
//! the money. A transfer follows from its number, so the audit knows what each account must hold.

mod audit;

use std::{io, path::Path};

use callboard::prelude::*;
use callboard_tests::ms;
use fastrand::Rng;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

pub use self::audit::{Progress, audit, prepare};
use crate::{Mode, journal::Journal, service::SUBJECT};

/// The subject or topic, and the subscription, of the accounts.
const ACCOUNTS: &str = "accounts";
const TELLERS: &str = "tellers";
const STREAM: &str = "BANK";
const ACCOUNT_COUNT: u64 = 32;
const TELLER_COUNT: u64 = 8;
const PARTITIONS: u32 = 4;

struct Transfer {
    from: u64,
    to: u64,
    cents: i64,
}

impl Transfer {
    fn of(number: u64) -> Self {
        let mut dice = Rng::with_seed(number);
        Self {
            from: dice.u64(..ACCOUNT_COUNT),
            to: number % ACCOUNT_COUNT,
            cents: dice.i64(1..10_000),
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Change {
    Debit(u64),
    Credit(u64),
    /// A credit that has waited as a reminder.
    Cleared(u64),
}

impl Change {
    fn account(&self) -> u64 {
        match *self {
            Self::Debit(number) => Transfer::of(number).from,
            Self::Credit(number) | Self::Cleared(number) => Transfer::of(number).to,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Account {
    cents: i64,
    changes: u64,
    /// So that a repeat cannot make up for a loss.
    checksum: u64,
}

impl Account {
    fn enter(&mut self, number: u64, cents: i64) {
        self.cents += cents;
        self.changes += 1;
        let mark = Rng::with_seed(!number)
            .u64(..)
            .wrapping_mul(cents as u64 | 1);
        self.checksum = self.checksum.wrapping_add(mark);
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Teller {
    next: u64,
}

pub struct Branch {
    is_pulsar: bool,
    credited: Journal,
}

/// Fails now and then, after the call has changed its entity and published.
async fn stumble() -> HandlerOutcome {
    match fastrand::u32(..10_000) {
        0 => std::future::pending().await,
        1..4 => panic!("bad luck"),
        4..10 => HandlerOutcome::fail("bad luck"),
        10..14 => HandlerOutcome::retry_after(ms(fastrand::u64(..500))),
        14..500 => {
            sleep(ms(1)).await;
            HandlerOutcome::ack()
        }
        _ => HandlerOutcome::ack(),
    }
}

#[subscriber(SUBJECT)]
async fn tellers(
    number: &u64,
    ctx: &mut Context<'_, (), Branch>,
    mut teller: Entity<Teller>,
) -> HandlerOutcome {
    // There the publisher may store numbers twice, but never a new one out of order.
    if !ctx.state().is_pulsar || *number >= teller.next {
        teller.next = number + 1;
        ctx.state().tell(&mut teller, Change::Debit(*number));
    }
    stumble().await
}

#[subscriber(ACCOUNTS)]
async fn accounts(
    change: &Change,
    ctx: &mut Context<'_, (), Branch>,
    mut account: Entity<Account>,
) -> io::Result<HandlerOutcome> {
    match *change {
        Change::Debit(number) => {
            account.enter(number, -Transfer::of(number).cents);
            ctx.state().tell(&mut account, Change::Credit(number));
        }
        Change::Credit(number) if number % 101 == 0 => {
            account.remind(
                number.to_string(),
                ms(number % 2000),
                &Change::Cleared(number),
            );
        }
        Change::Credit(number) | Change::Cleared(number) => {
            account.enter(number, Transfer::of(number).cents);
            ctx.state().credited.note(number)?;
        }
    }
    Ok(stumble().await)
}

impl Branch {
    fn tell<T>(&self, sender: &mut Entity<T>, change: Change) {
        let output = sender.publish(ACCOUNTS, &change);
        if self.is_pulsar {
            output.key(change.account().to_string());
        }
    }
}

/// One replica of the bank. It is an app of its own beside the service, in the same process.
pub fn app(mode: Mode, url: &str, folder: &Path) -> io::Result<impl App + use<>> {
    let is_pulsar = matches!(mode, Mode::Pulsar);
    let branch = Branch {
        is_pulsar,
        credited: Journal::open(folder, Journal::CREDITED)?,
    };
    let (broker, numbers, changes): (callboard::Broker, callboard::Source, callboard::Source) =
        match is_pulsar {
            true => (
                PulsarBroker::new(url).into(),
                PulsarSubscription::new(SUBJECT, TELLERS).into(),
                PulsarSubscription::new(ACCOUNTS, ACCOUNTS).into(),
            ),
            false => (
                NatsBroker::new(url).into(),
                JetStreamSubject::new(SUBJECT, "JOBS")
                    .durable(TELLERS)
                    .into(),
                JetStreamSubject::new(ACCOUNTS, STREAM)
                    .durable(ACCOUNTS)
                    .into(),
            ),
        };
    let engine = Engine::new(AppInfo::new("bank", "1"))
        .state_dir(folder.join("bank"))
        .on_startup(async |()| Ok::<_, io::Error>(branch));
    Ok(engine.with_broker(broker, |b| {
        let tune = |mount: &mut callboard::Mount, partitions| {
            mount
                .partitions(partitions)
                .workers(32)
                .timeout(ms(1000))
                .backoff(ms(50));
        };
        let teller = |number: &u64| number % TELLER_COUNT;
        tune(
            b.include(tellers).source(numbers).by_key_of(teller),
            if is_pulsar { 1 } else { PARTITIONS },
        );
        tune(
            b.include(accounts)
                .source(changes)
                .by_key_of(Change::account),
            PARTITIONS,
        );
    }))
}
