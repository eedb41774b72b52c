//! Carries out what `decide` says of each outcome. Any thread may do it.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use callboard_core::{
    Cause, DeadLetter, Escalation, Outcome, Packer, after, one_line,
    settle::{Action, decide},
    spares,
    transport::{Concern, Delivery, Order, Settlement, Verdict},
};
use tokio::time::Instant;

use crate::{
    events::EventKind,
    health::Counts,
    letters::Letter,
    mailbox::{Finished, Outcomes},
    standing::letter_error,
    subscription::Subscription,
    supervisor::Shutdown,
};

/// The failure from which health names a message that keeps failing.
const PERSISTENT: u32 = 5;

/// What one round of settling sends on.
#[derive(Default)]
struct Round {
    /// Local deliveries that are done with, and so need no settlement.
    finished: usize,
    settlements: Vec<Settlement>,
    copies: Packer,
    counts: Counts,
}

impl Round {
    #[inline]
    fn settle(&mut self, delivery: Delivery, verdict: Verdict) {
        if delivery.is_local && matches!(verdict, Verdict::Ack | Verdict::Terminate) {
            spares::with_local(|spares| spares.keep(delivery.message));
            self.finished += 1;
        } else {
            self.settlements.push(Settlement { delivery, verdict });
        }
    }

    fn copy(&mut self, delivery: Delivery, retries: u32, delay: Duration) {
        self.copies.add(
            &delivery.message,
            retries,
            delivery.history.as_deref(),
            delay,
        );
        self.settle(delivery, Verdict::Ack);
    }

    /// A copy that stands for the same attempt, since no handler finished with it.
    fn postpone(&mut self, delivery: Delivery, delay: Duration) {
        self.counts.handed_back += 1;
        let retries = delivery.attempt.saturating_sub(1);
        self.copy(delivery, retries, delay);
    }
}

impl Subscription {
    pub(crate) fn settle(self: &Arc<Self>, outcomes: Outcomes) {
        let Outcomes {
            finished,
            acked,
            others,
        } = outcomes;
        let mut round = Round::default();
        round.counts.acked = (finished + acked.len()) as u64;
        (round.finished, round.settlements) = (finished, acked);
        round.settlements.reserve(others.len());
        let (mut inputs, mut replies) = (Vec::new(), Vec::new());
        for mut finished in others {
            match finished.reply.take() {
                Some(reply) => {
                    inputs.push(finished.delivery);
                    replies.push(*reply);
                }
                None => self.settle_one(finished, &mut round),
            }
        }
        if !replies.is_empty() {
            self.send_replies(inputs, replies);
        }
        self.send(round);
        if let Some(breaker) = self.settings.breaker {
            let cause = self.mailbox.lock().gate.breaker_is_open().then(|| {
                let (failures, cool_down) = (breaker.failures, breaker.cool_down);
                format!("the circuit breaker is open after {failures} failures; one message is tried every {cool_down:?}")
            });
            self.set_trouble(Concern::Breaker, cause);
        }
    }

    fn settle_one(&self, mut finished: Finished, round: &mut Round) {
        let Finished {
            delivery, outcome, ..
        } = &mut finished;
        let mut action = decide(
            outcome,
            || self.record_attempt(delivery, outcome),
            &self.settings.policy,
            &self.abilities,
            fastrand::f64,
        );
        if matches!(action, Action::Copy(_)) && !self.has_room_for_copies(round) {
            action = Action::DeadLetter(Cause::RetriesFull);
        }
        if let Some(observer) = &self.observer {
            observer(&self.name, delivery, outcome, action);
        }
        if let Some(handled) = self.handled.as_ref().filter(|_| action != Action::Ack) {
            handled.lock().end(&delivery.message, false);
        }
        self.note(delivery, outcome, action, &mut round.counts);
        self.note_retry(delivery, action);
        // Before the retry is asked for, so that it cannot come back unexpected.
        let behind = delivery.key.map(|key| {
            let retry = action
                .returns_within()
                .map(|wait| (&*delivery, after(Instant::now(), wait)));
            self.with_mailbox(|mailbox| mailbox.end_key(key, retry))
        });
        self.act(finished, action, round);
        self.give_back(behind.unwrap_or_default());
    }

    fn act(
        &self,
        Finished {
            delivery,
            outcome,
            since,
            ..
        }: Finished,
        action: Action,
        round: &mut Round,
    ) {
        let verdict = match action {
            Action::Ack => Verdict::Ack,
            Action::Discard => Verdict::Terminate,
            Action::Delay(delay) => Verdict::Retry(delay),
            Action::Expire => Verdict::Redeliver(Duration::ZERO),
            Action::Refuse { ack_timeout, .. } => {
                let held = since.map_or(Duration::ZERO, |since| since.elapsed());
                Verdict::Redeliver(ack_timeout.saturating_sub(held))
            }
            Action::Copy(delay) => {
                round.counts.retried += 1;
                let retries = delivery.attempt;
                return round.copy(delivery, retries, delay);
            }
            Action::DeadLetter(cause) => {
                return self.give_up(delivery, cause, Some(&outcome));
            }
        };
        match verdict {
            Verdict::Ack => round.counts.acked += 1,
            Verdict::Terminate => round.counts.discarded += 1,
            _ => round.counts.retried += 1,
        }
        round.settle(delivery, verdict);
    }

    /// Lets go of deliveries that no handler finished with, so that they run later or elsewhere.
    pub(crate) fn give_back(&self, deliveries: Vec<Delivery>) {
        let mut round = Round::default();
        for delivery in deliveries {
            if self.time_left(&delivery) == Some(Duration::ZERO) {
                self.give_up(delivery, Cause::Expired, None);
            } else if self.abilities.can_hand_back(delivery.attempt) {
                round.counts.handed_back += 1;
                round.settle(delivery, Verdict::HandBack);
            } else if self.abilities.keeps {
                self.give_up(delivery, Cause::LastDelivery, None);
            } else {
                round.postpone(delivery, Duration::ZERO);
            }
        }
        self.send(round);
    }

    /// Deals with what a full Core mailbox refused.
    pub(crate) fn overflow(&self, refused: Vec<Delivery>) {
        let mut round = Round::default();
        for delivery in refused {
            if !delivery.is_copy {
                round.counts.dropped += 1;
                round.settle(delivery, Verdict::Terminate);
            } else if self.has_room_for_copies(&round) {
                round.postpone(delivery, Duration::from_millis(fastrand::u64(100..1000)));
            } else {
                self.give_up(delivery, Cause::RetriesFull, None);
            }
        }
        self.send(round);
    }

    /// Settles the source of a letter that is now stored.
    pub(crate) fn letter_stored(&self, Letter { delivery, letter }: Letter) {
        let (cause, message) = (letter.cause, letter.message.label());
        if self.may_log() {
            // Not the error: a decoder's can quote the payload.
            tracing::error!(subscription = &*self.name, %cause, "{message} is now a dead letter");
        }
        let mut round = Round::default();
        *self.letter_causes.lock().entry(cause).or_default() += 1;
        round.counts.dead_lettered += 1;
        round.settle(delivery, Verdict::Terminate);
        self.send(round);
        self.announce(EventKind::DeadLettered { cause, message });
    }

    fn has_room_for_copies(&self, round: &Round) -> bool {
        self.pending.lock().bytes() + round.copies.bytes() < self.settings.retry_bytes
    }

    fn send(
        &self,
        Round {
            finished,
            settlements,
            copies,
            counts,
        }: Round,
    ) {
        let settled = finished + settlements.len();
        // A failure that becomes a dead letter is counted here, and settled later.
        if settled == 0 && counts.failures == 0 {
            return;
        }
        self.schedule(copies.finish());
        self.counts.lock().add(&counts);
        if self.abilities.keeps {
            self.finished.fetch_add(finished, Relaxed);
            self.order(Order::Settle(settlements));
        } else if !settlements.is_empty() {
            // After their own retries are scheduled, so that the store never lacks both.
            let copies = settlements.iter().filter(|it| it.delivery.is_copy);
            let mut receipts = copies.map(|it| it.delivery.receipt).peekable();
            if receipts.peek().is_some() {
                self.pending.lock().finish(receipts);
            }
            let mut messages = Vec::with_capacity(settlements.len());
            messages.extend(settlements.into_iter().map(|it| it.delivery.message));
            self.spent.lock().push(messages);
        }
        self.unsettled.fetch_sub(settled, Relaxed);
        self.progress.notify_waiters();
    }

    fn give_up(&self, delivery: Delivery, cause: Cause, outcome: Option<&Outcome>) {
        let id = delivery
            .message
            .position
            .id()
            .unwrap_or_else(|| format!("{:032x}", fastrand::u128(..)));
        let letter = DeadLetter {
            message: delivery.message.clone(),
            cause,
            error: one_line(
                &letter_error(&delivery, outcome),
                DeadLetter::MAX_ERROR_BYTES,
            ),
            app: self.app.clone(),
            handler: self.name.clone(),
            source: self.source.clone(),
            attempts: delivery.attempt,
            time: SystemTime::now(),
            id,
        };
        self.letters_waiting.fetch_add(1, Relaxed);
        self.letter_bytes
            .fetch_add(letter.message.weight(), Relaxed);
        // The receiver outlives everything that settles.
        let _ = self.letters.send(Letter { delivery, letter });
        self.order(Order::Recheck);
    }

    /// Logs, counts and announces an attempt that did not succeed.
    fn note(&self, delivery: &Delivery, outcome: &Outcome, action: Action, counts: &mut Counts) {
        let (subscription, attempt) = (&*self.name, delivery.attempt);
        if let Some(refusal) = action.refusal().filter(|_| self.may_log()) {
            tracing::error!(subscription, "{}: {refusal}", delivery.message.label());
        }
        if !matches!(outcome, Outcome::Failed(_)) && !outcome.is_crash() {
            return;
        }
        let message = delivery.message.label();
        let cause = one_line(&outcome.error().unwrap_or_default(), 512);
        counts.failures += 1;
        // A panic was logged where it was caught, with its place.
        if !matches!(outcome, Outcome::Panicked(_)) && self.may_log() {
            tracing::warn!(subscription, attempt, "{message} failed: {cause}");
        }
        let failures = delivery.failures();
        if failures >= PERSISTENT && !matches!(action, Action::DeadLetter(_)) {
            // Past the next attempt, which renews it if it fails too.
            let wait = self.settings.policy.backoff.delay(failures, 0.0);
            let until = after(Instant::now(), wait.saturating_add(Duration::from_secs(30)));
            self.failures.lock().named_until = Some(until);
            let cause = format!("{message} keeps failing ({failures} attempts): {cause}");
            self.set_trouble(Concern::Failures, Some(cause));
        }
        if outcome.is_crash() {
            counts.crashes += 1;
            counts.timeouts += u64::from(matches!(outcome, Outcome::TimedOut(_)));
            self.announce(EventKind::Crashed {
                cause: cause.clone(),
                message,
            });
            self.spend_budget(delivery, &cause);
        }
    }

    fn spend_budget(&self, delivery: &Delivery, cause: &str) {
        // A handler that needs the broker crashes through no fault of its own while that is down.
        if self.troubles.lock().contains_key(&Concern::Connection) {
            return;
        }
        let Some(escalation) = self.budget.lock().spend(&delivery.message, Instant::now()) else {
            return;
        };
        let cause = format!(
            "`{}` has spent its crash budget; the last crash: {cause}",
            self.name
        );
        self.set_trouble(Concern::Budget, Some(cause.clone()));
        self.set_paused(true);
        if escalation == Escalation::StopApp {
            self.supervisor.do_send(Shutdown {
                failure: Some(cause),
            });
        }
    }
}
