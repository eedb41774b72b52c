//! One replay, from its first letter to its last.

use std::{cell::Cell, num::NonZero, rc::Rc, time::Duration};

use callboard_actors::{ChildId, Mounted, Workers};
use callboard_core::broker::Dispatcher;
use futures_util::future::join;
use tokio::{
    sync::{oneshot, watch},
    task::spawn_blocking,
};

use super::{
    ReplayOptions, ReplayReport,
    feed::{Errors, Feeder, ReplayFeed},
};
use crate::{
    LetterError, Rate, Selection, StoredLetter, Supervision,
    dead_letters::{
        cursor::{Cursor, cursors},
        stopped,
        visit::visit,
    },
    mount::{
        MountPlan,
        registry::{Entry, Registry},
    },
};

pub(super) struct Run<'a> {
    pub(super) registry: &'a Registry,
    pub(super) options: ReplayOptions,
    pub(super) report: watch::Sender<ReplayReport>,
    pub(super) stop: watch::Sender<bool>,
    /// The id of the letter that failed last.
    pub(super) last_failure: Cell<Option<String>>,
}

impl Run<'_> {
    pub(super) async fn finish(self, selection: &Selection) {
        let decode = async |plan: &_, letter| self.decode(plan, letter).await;
        let result = match self.count(selection).await {
            Ok(()) if self.options.dry_run => visit(self.registry, selection, decode).await,
            Ok(()) => self.all(selection).await,
            refusal => refusal,
        };
        let is_at_limit = result.is_err() && self.has_failed_enough();
        self.report.send_modify(|report| {
            report.continue_after = self.last_failure.take().filter(|_| is_at_limit);
            report.end(result);
        });
    }

    async fn count(&self, selection: &Selection) -> Result<(), LetterError> {
        let mut total = 0;
        let add = async |_: &_, _| {
            total += 1;
            Ok(self.may_go_on().is_ok())
        };
        let counted = visit(self.registry, selection, add).await;
        self.may_go_on()?;
        self.report.send_modify(|report| match &counted {
            Ok(()) => report.total = Some(total),
            Err(error) => report.refusal = Some(error.clone()),
        });
        counted
    }

    fn has_failed_enough(&self) -> bool {
        !self.options.dry_run && self.report.borrow().failed >= self.options.max_failures.get()
    }

    pub(super) fn note(&self, id: String, result: Result<(), String>) {
        if result.is_err() {
            self.last_failure.set(Some(id.clone()));
        }
        self.report.send_modify(|report| report.note(id, result));
    }

    /// An error if no more letters may start.
    pub(super) fn may_go_on(&self) -> Result<(), LetterError> {
        let failed = self.report.borrow().failed;
        if *self.registry.closing.borrow() {
            Err(stopped())
        } else if *self.stop.borrow() {
            Err(LetterError::Store("it was told to stop".to_owned()))
        } else if self.has_failed_enough() {
            Err(LetterError::Store(format!(
                "it has reached its limit of letters that fail again ({failed})"
            )))
        } else {
            Ok(())
        }
    }

    async fn decode(&self, plan: &MountPlan, letter: StoredLetter) -> Result<bool, LetterError> {
        self.may_go_on()?;
        if let Some(defect) = letter.defect() {
            self.note(letter.id, Err(defect));
            return Ok(true);
        }
        let (codec, plan) = (plan.codec(), plan.clone());
        // A decoder is users' code, which never runs on the engine's thread.
        let message = letter.message;
        let decoding = spawn_blocking(move || plan.try_decode(&message, &codec));
        let result = decoding
            .await
            .unwrap_or_else(|_| Err("the decoder panicked".into()));
        self.note(letter.id, result);
        Ok(true)
    }

    async fn all(&self, selection: &Selection) -> Result<(), LetterError> {
        for mut cursor in cursors(self.registry, selection)? {
            cursor.claim().await?;
            while cursor.has_place().await? {
                let replayed = self.place(&mut cursor).await;
                replayed.and(cursor.leave_place().await)?;
            }
        }
        Ok(())
    }

    async fn place(&self, cursor: &mut Cursor<'_>) -> Result<(), LetterError> {
        if cursor.entry.placed.mount.has_entities() {
            return self.through_owners(cursor).await;
        }
        let Some(first) = cursor.next().await? else {
            return Ok(());
        };
        let errors = Rc::<Errors>::default();
        let (id, dispatcher) = self.subscribe(&cursor.entry, errors.clone()).await?;
        let mut feeder = Feeder::new(self, cursor, dispatcher, errors, first);
        let fed = feeder.feed().await;
        let (removed, drained) = join(self.registry.children.remove(id), feeder.drain()).await;
        fed.and(drained)
            .and(removed.map_err(|error| LetterError::Store(error.0)))
    }

    async fn subscribe(
        &self,
        entry: &Entry,
        errors: Rc<Errors>,
    ) -> Result<(ChildId, Dispatcher), LetterError> {
        let no_state = || LetterError::Store("the app was started without its state".into());
        let mut spec = entry.spec.clone().ok_or_else(no_state)?;
        let (settings, options) = (&mut spec.settings, &self.options);
        if let Ok(tuner) = self.registry.children.control.tuner(&spec.name) {
            // An operator may have slowed it down, to spare what it calls.
            let tuned = tuner.snapshot();
            (settings.workers, settings.rate) =
                (Some(Workers::Fixed(tuned.workers)), tuned.rate_limit);
        }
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
        settings.starts_paused = false;
        settings.supervision = Supervision::default();
        let (dispatcher, given) = oneshot::channel();
        let feed = Box::new(ReplayFeed {
            dispatcher,
            default_timeout: entry.placed.mount.source.capabilities().default_timeout,
        });
        let mounted = Mounted {
            spec,
            feed,
            letters: errors,
            membership: None,
            is_listed: false,
        };
        let ids = self
            .registry
            .children
            .add(vec![mounted])
            .await
            .ok_or_else(stopped)?;
        Ok((ids[0], given.await.map_err(|_| stopped())?))
    }
}
