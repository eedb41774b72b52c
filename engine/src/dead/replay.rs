//! Replay: a second subscription with the mount's handler and settings, fed from a shelf.

use std::{
    cell::RefCell, collections::HashMap, future::pending, num::NonZero, rc::Rc, sync::Arc,
    time::Duration,
};

use callboard_actors::{Config, Control, Mounted, Threads, supervise};
use callboard_core::{
    Outcome, TimerQueue, after,
    settle::Abilities,
    transport::{Delivery, Feed, Order, Outlet, Port, Settlement, Verdict},
};
use futures_util::future::LocalBoxFuture;
use serde::Serialize;
use tokio::{
    sync::{oneshot, watch},
    task::spawn_blocking,
    time::{Instant, sleep_until},
};

use super::{
    LetterError, Office, Selection, StoredLetter,
    office::{Cursor, stopped},
};
use crate::{DeadLetter, Message, Rate, Supervision, mount::Plan, source::Kind};

/// How long a replay that is told to stop waits for its running calls.
const STOP_TIMEOUT: Duration = Duration::from_secs(25);
/// How many failures a report spells out.
const MAX_FAILURES_LISTED: usize = 100;

/// How a replay goes.
#[derive(Clone, Debug)]
pub struct ReplayOptions {
    /// Only decodes each letter as today's handler would. It calls none, and removes nothing.
    pub dry_run: bool,
    /// Letters a second, instead of the mount's rate limit.
    pub rate: Option<NonZero<u32>>,
    /// Runs of each letter, with the mount's backoff between them. The default is the mount's
    /// `max_attempts`, or one if it has none.
    pub attempts: Option<NonZero<u32>>,
    /// The replay stops once this many letters have failed again. The default is 3.
    pub max_failures: NonZero<u64>,
}

impl Default for ReplayOptions {
    fn default() -> Self {
        Self {
            dry_run: false,
            rate: None,
            attempts: None,
            max_failures: const { NonZero::new(3).unwrap() },
        }
    }
}

/// What a replay has done so far.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ReplayReport {
    /// Letters that were acknowledged and removed. In a dry run, those that decode.
    pub succeeded: u64,
    /// Letters that failed again, and stay in their store.
    pub failed: u64,
    /// The id and the new error of the first hundred of those.
    pub failures: Vec<(String, String)>,
    /// Why it ended before its last letter, if it did.
    pub stopped: Option<String>,
    /// Whether it has ended.
    pub is_done: bool,
}

/// A handle on a replay, which goes on if this is dropped.
#[derive(Clone)]
pub struct Replay {
    pub(super) report: watch::Receiver<ReplayReport>,
    pub(super) stop: watch::Sender<bool>,
}

impl Replay {
    /// How far it has come.
    pub fn report(&self) -> ReplayReport {
        let is_abandoned = self.report.has_changed().is_err();
        let mut report = self.report.borrow().clone();
        if is_abandoned && !report.is_done {
            report.end(Err(stopped()));
        }
        report
    }

    /// Starts no more letters. Running calls finish.
    pub fn stop(&self) {
        self.stop.send_replace(true);
    }

    /// Waits until it has ended.
    pub async fn finished(&self) -> ReplayReport {
        let _ = self.report.clone().wait_for(|it| it.is_done).await;
        self.report()
    }
}

impl ReplayReport {
    fn note(&mut self, id: String, result: Result<(), String>) {
        match result {
            Ok(()) => self.succeeded += 1,
            Err(error) => {
                self.failed += 1;
                if self.failures.len() < MAX_FAILURES_LISTED {
                    self.failures.push((id, error));
                }
            }
        }
    }

    fn end(&mut self, result: Result<(), LetterError>) {
        self.stopped = result.err().map(|error| error.to_string());
        self.is_done = true;
    }
}

pub(super) async fn run(
    office: &Office,
    selection: &Selection,
    options: &ReplayOptions,
    report: &watch::Sender<ReplayReport>,
    stop: &watch::Sender<bool>,
) {
    let run = Run {
        office,
        options,
        report,
        stop,
    };
    let result = match options.dry_run {
        true => {
            office
                .visit(selection, async |plan, letter| {
                    run.decode(plan, letter).await
                })
                .await
        }
        false => run.all(selection).await,
    };
    report.send_modify(|report| report.end(result));
}

struct Run<'a> {
    office: &'a Office,
    options: &'a ReplayOptions,
    report: &'a watch::Sender<ReplayReport>,
    stop: &'a watch::Sender<bool>,
}

impl Run<'_> {
    /// An error if no more letters may start.
    fn may_go_on(&self) -> Result<(), LetterError> {
        let failed = self.report.borrow().failed;
        if *self.office.closing.borrow() {
            Err(stopped())
        } else if *self.stop.borrow() {
            Err("it was told to stop".to_owned().into())
        } else if !self.options.dry_run && failed >= self.options.max_failures.get() {
            Err(format!("it has reached its limit of letters that fail again ({failed})").into())
        } else {
            Ok(())
        }
    }

    async fn decode(&self, plan: &Plan, letter: StoredLetter) -> Result<bool, LetterError> {
        self.may_go_on()?;
        if let Some(defect) = letter.defect() {
            self.report
                .send_modify(|report| report.note(letter.id, Err(defect)));
            return Ok(true);
        }
        let (decode, codec) = (plan.decode, plan.settings.codec.clone().unwrap_or_default());
        // A decoder is users' code, which never runs on the engine's thread.
        let message = letter.message;
        let decoding = spawn_blocking(move || decode.map_or(Ok(()), |it| it(&message, &codec)));
        let result = decoding
            .await
            .unwrap_or_else(|_| Err("the decoder panicked".into()));
        self.report
            .send_modify(|report| report.note(letter.id, result));
        Ok(true)
    }

    async fn all(&self, selection: &Selection) -> Result<(), LetterError> {
        for mut cursor in self.office.cursors(selection)? {
            cursor.claim().await?;
            while cursor.has_shelf().await? {
                let replayed = self.shelf(&mut cursor).await;
                replayed.and(cursor.leave_shelf().await)?;
            }
        }
        Ok(())
    }

    async fn shelf(&self, cursor: &mut Cursor<'_>) -> Result<(), LetterError> {
        let Some(first) = cursor.next().await? else {
            return Ok(());
        };
        let errors = Rc::<Errors>::default();
        let (control, port) = self.subscribe(cursor.plan, errors.clone()).await?;
        let mut feeder = Feeder {
            run: self,
            cursor,
            port,
            errors,
            upcoming: Some(first),
            in_hand: HashMap::new(),
            receipts: 0,
            retries: TimerQueue::default(),
        };
        let fed = feeder.feed().await;
        control.begin_shutdown();
        let drained = feeder.drain(&control).await;
        fed.and(drained)
            .and(control.stopped().await.map_err(Into::into))
    }

    async fn subscribe(&self, plan: &Plan, errors: Rc<Errors>) -> Result<(Control, Port), String> {
        let spec = self.office.specs.iter().find(|spec| spec.name == plan.name);
        let mut spec = spec.ok_or("the app was started without its state")?.clone();
        let (settings, options) = (&mut spec.settings, self.options);
        let attempts = options
            .attempts
            .map(NonZero::get)
            .or(settings.policy.max_attempts);
        settings.policy.max_attempts = Some(attempts.unwrap_or(1));
        if let Some(rate) = options.rate {
            settings.rate = Some(Rate {
                messages: rate.get(),
                per: Duration::from_secs(1),
            });
        }
        // `max_failures` stands in for what would pause it, and a skipped repeat is no ack.
        (settings.breaker, settings.dedupe) = (None, None);
        settings.supervision = Supervision::default();
        let default_timeout = match &plan.source {
            Kind::Pulsar(source) => source.abilities().default_timeout,
            _ => Abilities::KEEPS.default_timeout,
        };
        let threads = match self.office.has_threads {
            true => Threads::for_consumers(1),
            false => Ok(Threads::local()),
        };
        let config = Config {
            threads: threads.map_err(|error| format!("cannot start a thread: {error}"))?,
            shutdown_timeout: STOP_TIMEOUT,
            observer: None,
            cleanup: Box::pin(async { Ok(()) }),
        };
        let (port, given) = oneshot::channel();
        let feed = Box::new(ShelfFeed {
            port,
            errors,
            default_timeout,
        });
        let control = supervise(config, vec![Mounted { spec, feed }]);
        Ok((control, given.await.map_err(|error| error.to_string())?))
    }
}

/// Hands its port to a [`Feeder`], which shutdown then cannot cut off before the last removal.
struct ShelfFeed {
    port: oneshot::Sender<Port>,
    errors: Rc<Errors>,
    default_timeout: Option<Duration>,
}

impl Feed for ShelfFeed {
    fn abilities(&self) -> Abilities {
        Abilities {
            default_timeout: self.default_timeout,
            ..Abilities::KEEPS
        }
    }

    fn outlet(&self) -> Rc<dyn Outlet> {
        self.errors.clone()
    }

    fn run(self: Box<Self>, port: Port) -> LocalBoxFuture<'static, ()> {
        drop(self.port.send(port));
        Box::pin(async {})
    }
}

/// Why messages failed again. Their letters are still stored, so no new ones are.
#[derive(Default)]
struct Errors(RefCell<HashMap<*const Message, String>>);

impl Outlet for Errors {
    fn store_letter<'a>(
        &'a self,
        letter: &'a DeadLetter,
    ) -> LocalBoxFuture<'a, Result<(), String>> {
        let error = match &*letter.error {
            "" => letter.cause.to_string(),
            error => error.to_owned(),
        };
        self.0
            .borrow_mut()
            .insert(Arc::as_ptr(&letter.message), error);
        Box::pin(async { Ok(()) })
    }
}

struct Feeder<'a, 'b> {
    run: &'a Run<'a>,
    cursor: &'a mut Cursor<'b>,
    port: Port,
    errors: Rc<Errors>,
    upcoming: Option<(String, StoredLetter)>,
    /// The key and id of each letter that has begun and not ended, by receipt.
    in_hand: HashMap<u64, (String, String)>,
    receipts: u64,
    retries: TimerQueue<Delivery>,
}

impl Feeder<'_, '_> {
    /// Returns when every letter of the shelf has ended, or no more may start.
    async fn feed(&mut self) -> Result<(), LetterError> {
        let (mut stop, mut closing) = (
            self.run.stop.subscribe(),
            self.run.office.closing.subscribe(),
        );
        while self.upcoming.is_some() || !self.in_hand.is_empty() {
            self.run.may_go_on()?;
            let mut ready =
                Vec::from_iter(std::iter::from_fn(|| self.retries.pop_due(Instant::now())));
            // Nothing is fetched ahead, so few letters run after the failure that stops the replay.
            let workers = self.port.intake().demand().workers;
            while self.in_hand.len() < workers
                && let Some((key, letter)) = self.upcoming.take()
            {
                self.receipts += 1;
                let defect = letter.defect();
                self.in_hand.insert(self.receipts, (key, letter.id));
                let mut delivery = Delivery::new(letter.message, self.receipts, 1);
                delivery.defect = defect.map(|it| Box::new(Outcome::Undecodable(it)));
                ready.push(delivery);
                self.upcoming = self.cursor.next().await?;
            }
            self.port.deliver(&mut ready);
            let due = self.retries.next_due();
            let retry_is_due = async {
                match due {
                    Some(due) => sleep_until(due).await,
                    None => pending().await,
                }
            };
            tokio::select! {
                order = self.port.next_order() => match order {
                    Order::Settle(settlements) => self.settle(settlements).await?,
                    Order::Recheck => {}
                    Order::StopIntake(_) | Order::Close => return Err(stopped()),
                },
                () = retry_is_due => {}
                _ = stop.changed() => {}
                _ = closing.changed() => {}
            }
        }
        Ok(())
    }

    /// Removes what is acknowledged while the subscription shuts down.
    async fn drain(&mut self, control: &Control) -> Result<(), LetterError> {
        let (mut closing, mut result) = (self.run.office.closing.subscribe(), Ok(()));
        loop {
            if *closing.borrow_and_update() {
                control.hurry_shutdown();
            }
            tokio::select! {
                order = self.port.next_order() => match order {
                    Order::Settle(settlements) => result = result.and(self.settle(settlements).await),
                    Order::Recheck | Order::StopIntake(_) => {}
                    Order::Close => return result,
                },
                _ = closing.changed() => {}
                _ = control.stopped(), if self.port.unsettled() == 0 => return result,
            }
        }
    }

    async fn settle(&mut self, settlements: Vec<Settlement>) -> Result<(), LetterError> {
        for Settlement {
            mut delivery,
            verdict,
        } in settlements
        {
            let result = match verdict {
                Verdict::Ack => Ok(()),
                Verdict::Terminate => {
                    let error = self
                        .errors
                        .0
                        .borrow_mut()
                        .remove(&Arc::as_ptr(&delivery.message));
                    Err(error.unwrap_or_else(|| "the handler dropped it".into()))
                }
                Verdict::Retry(delay) | Verdict::Redeliver(delay) => {
                    delivery.attempt = delivery.attempt.saturating_add(1);
                    self.retries.push(after(Instant::now(), delay), delivery);
                    continue;
                }
                Verdict::HandBack => {
                    self.retries.push(Instant::now(), delivery);
                    continue;
                }
            };
            let Some((key, id)) = self.in_hand.remove(&delivery.receipt) else {
                continue;
            };
            if result.is_ok() {
                let kept = |cause| format!("{id} was handled, but its letter stays: {cause}");
                self.cursor.remove(&key).await.map_err(kept)?;
            }
            self.run
                .report
                .send_modify(|report| report.note(id, result));
        }
        Ok(())
    }
}
