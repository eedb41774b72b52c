//! One replay, from shelf to shelf.

use std::{num::NonZero, rc::Rc, time::Duration};

use callboard_actors::{Config, Control, Mounted, Threads, supervise};
use callboard_core::{settle::Abilities, transport::Port};
use tokio::{
    sync::{oneshot, watch},
    task::spawn_blocking,
};

use super::{
    ReplayOptions, ReplayReport,
    feeder::{Errors, Feeder, ShelfFeed},
};
use crate::{
    LetterError, Rate, Selection, StoredLetter, Supervision,
    dead::{Office, cursor::Cursor, office::stopped},
    mount::Plan,
    source::Kind,
};

/// How long a replay that is told to stop waits for its running calls.
const STOP_TIMEOUT: Duration = Duration::from_secs(25);

pub(super) struct Run<'a> {
    pub(super) office: &'a Office,
    pub(super) options: ReplayOptions,
    pub(super) report: watch::Sender<ReplayReport>,
    pub(super) stop: watch::Sender<bool>,
}

impl Run<'_> {
    pub(super) async fn finish(self, selection: &Selection) {
        let decode = async |plan: &_, letter| self.decode(plan, letter).await;
        let result = match self.options.dry_run {
            true => self.office.visit(selection, decode).await,
            false => self.all(selection).await,
        };
        self.report.send_modify(|report| report.end(result));
    }

    pub(super) fn note(&self, id: String, result: Result<(), String>) {
        self.report.send_modify(|report| report.note(id, result));
    }

    /// An error if no more letters may start.
    pub(super) fn may_go_on(&self) -> Result<(), LetterError> {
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
            self.note(letter.id, Err(defect));
            return Ok(true);
        }
        let (decode, codec) = (plan.decode, plan.settings.codec.clone().unwrap_or_default());
        // A decoder is users' code, which never runs on the engine's thread.
        let message = letter.message;
        let decoding = spawn_blocking(move || decode.map_or(Ok(()), |it| it(&message, &codec)));
        let result = decoding
            .await
            .unwrap_or_else(|_| Err("the decoder panicked".into()));
        self.note(letter.id, result);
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
        let mut feeder = Feeder::new(self, cursor, port, errors, first);
        let fed = feeder.feed().await;
        control.begin_shutdown();
        let drained = feeder.drain(&control).await;
        fed.and(drained)
            .and(control.stopped().await.map_err(Into::into))
    }

    async fn subscribe(&self, plan: &Plan, errors: Rc<Errors>) -> Result<(Control, Port), String> {
        let spec = self.office.specs.iter().find(|spec| spec.name == plan.name);
        let mut spec = spec.ok_or("the app was started without its state")?.clone();
        let (settings, options) = (&mut spec.settings, &self.options);
        let attempts = options
            .attempts
            .map(NonZero::get)
            .or(settings.policy.max_attempts);
        (settings.policy.max_failures, settings.policy.give_up_after) = (None, None);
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
