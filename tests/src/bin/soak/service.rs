//! The service under test: this program again, as a child process.

use std::{
    env,
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::process::parent_id,
    path::PathBuf,
    time::Duration,
};

use callboard::prelude::*;
use callboard_tests::{Process, Server, Topic, ms};
use fastrand::Rng;
use serde::{Deserialize, Serialize};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::sleep,
};

use crate::{Mode, Result, bank, journal::Journal, order};

pub const SUBJECT: &str = "jobs";
pub const CORE_DELAY: Duration = Duration::from_secs(1);
const VARIABLE: &str = "SOAK_SERVICE";

/// All that the service is told.
#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub mode: Mode,
    pub url: String,
    pub folder: PathBuf,
    pub seed: u64,
    pub is_keyed: bool,
    pub has_bank: bool,
    pub partitions: Option<u32>,
}

impl Orders {
    pub fn received() -> Option<Self> {
        serde_json::from_str(&env::var(VARIABLE).ok()?).ok()
    }

    /// Starts a service, which gets kill -9 when it is dropped.
    pub async fn start(&self) -> Result<Process> {
        let (program, orders) = (env::current_exe()?, serde_json::to_string(self)?);
        let variables = [(VARIABLE, &*orders), ("RUST_BACKTRACE", "0")];
        Ok(Process::service(&program.to_string_lossy(), &variables).await)
    }
}

struct Desk {
    seed: u64,
    has_long_retries: bool,
    handled: Journal,
    order: Option<Journal>,
    deferred: Journal,
}

impl Desk {
    fn dice(&self, number: u64, attempt: u32) -> Rng {
        let mut hasher = DefaultHasher::new();
        (self.seed, number, attempt).hash(&mut hasher);
        Rng::with_seed(hasher.finish())
    }
}

/// Fails in every way that a handler can.
struct Unreliable;

impl Handle<u64, (), (), (), Desk> for Unreliable {
    async fn handle(
        &self,
        &number: &u64,
        _: &(),
        ctx: &mut Context<'_, (), Desk>,
    ) -> std::result::Result<(), HandlerOutcome> {
        let desk = ctx.state();
        match desk.dice(number, 0).u32(..10_000) {
            0 => panic!("{number} is poison"),
            1 => return Err(HandlerOutcome::reject("it is never valid")),
            _ => {}
        }
        let mut dice = desk.dice(number, ctx.attempt());
        // So that every kill finds calls half done.
        sleep(ms(dice.u64(..3))).await;
        match dice.u32(..10_000) {
            0..2 => std::future::pending().await,
            2..12 => panic!("bad luck"),
            12..32 => Err(HandlerOutcome::fail("bad luck")),
            32..52 => Err(HandlerOutcome::retry_after(ms(dice.u64(..1500)))),
            // Long enough to wait in Pulsar's retry topic.
            52 if desk.has_long_retries => Err(HandlerOutcome::retry_after(ms(10_500))),
            _ => {
                if let Some(journal) = &desk.order {
                    journal
                        .note(order::entry(ctx.message(), number))
                        .map_err(HandlerOutcome::fail)?;
                }
                desk.handled.note(number).map_err(HandlerOutcome::fail)
            }
        }
    }
}

#[subscriber(SUBJECT)]
async fn defer_once(
    number: &u64,
    ctx: &mut Context<'_, (), Desk>,
) -> std::io::Result<HandlerOutcome> {
    if ctx.attempt() == 1 {
        ctx.state().deferred.note(*number)?;
        return Ok(HandlerOutcome::retry_after(CORE_DELAY));
    }
    ctx.state().handled.note(*number)?;
    Ok(HandlerOutcome::ack())
}

pub async fn serve(orders: Orders) -> Result<()> {
    tracing_subscriber::fmt().init();
    let desk = Desk {
        seed: orders.seed,
        has_long_retries: matches!(orders.mode, Mode::Pulsar),
        handled: Journal::open(&orders.folder, Journal::HANDLED)?,
        order: orders
            .is_keyed
            .then(|| Journal::open(&orders.folder, Journal::ORDER))
            .transpose()?,
        deferred: Journal::open(&orders.folder, Journal::DEFERRED)?,
    };
    let bank = match orders.has_bank {
        true => Some(
            bank::app(orders.mode, &orders.url, &orders.folder)?
                .start()
                .await?,
        ),
        false => None,
    };
    let engine = Engine::new(AppInfo::new("test", "1"))
        .state_dir(orders.folder)
        .on_startup(async |()| Ok::<_, std::io::Error>(desk));
    let unreliable = |source: callboard::Source| {
        |b: &mut Mounts<Desk>| {
            let mount = b.include(subscriber(source, Unreliable).build());
            if orders.is_keyed {
                mount.by_key_of(|number: &u64| number % order::KEYS);
            }
            if let Some(partitions) = orders.partitions {
                mount.partitions(partitions);
            }
            mount
                .workers(128)
                .timeout(ms(1000))
                .backoff(ms(100))
                .max_attempts(5);
        }
    };
    let app = match orders.mode {
        Mode::Core => {
            engine.with_broker(NatsBroker::new(orders.url), |b| _ = b.include(defer_once))
        }
        Mode::JetStream | Mode::Cluster | Mode::Lateness => {
            let source = Server::jobs().ack_wait(ms(3000));
            engine.with_broker(NatsBroker::new(orders.url), unreliable(source.into()))
        }
        Mode::Postgres => crate::postgres::service(engine, &orders.url),
        Mode::Pulsar => {
            let source = PulsarSubscription::new(SUBJECT, Topic::WORKERS);
            engine.with_broker(PulsarBroker::new(orders.url), unreliable(source.into()))
        }
    };
    let parent = parent_id();
    let orphaned = async {
        while parent_id() == parent {
            sleep(ms(500)).await;
        }
    };
    let mut deploy = signal(SignalKind::terminate())?;
    let end = async {
        tokio::select! {
            () = orphaned => {}
            _ = deploy.recv() => {}
        }
    };
    app.run_until(end).await?;
    if let Some(bank) = bank {
        bank.shutdown().await?;
    }
    Ok(())
}
