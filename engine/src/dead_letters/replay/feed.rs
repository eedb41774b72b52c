//! Stored letters as a subscription's source.

use std::{cell::RefCell, collections::HashMap, rc::Rc, sync::Arc, time::Duration};

use callboard_core::{
    Outcome, TimerQueue, after,
    broker::{
        BrokerFuture, DeadLetterStore, Delivery, Dispatcher, Feed, Instruction, LetterCursor,
        Settlement, Verdict,
    },
    settle::Capabilities,
};
use futures_util::future::LocalBoxFuture;
use tokio::{sync::oneshot, time::Instant};

use super::run::Run;
use crate::{
    DeadLetter, LetterError, Message, StoredLetter,
    dead_letters::{cursor::Cursor, stopped},
};

/// Hands its dispatcher to a [`Feeder`], which shutdown then cannot cut off before the last removal.
pub(super) struct ReplayFeed {
    pub(super) dispatcher: oneshot::Sender<Dispatcher>,
    pub(super) default_timeout: Option<Duration>,
}

impl Feed for ReplayFeed {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            default_timeout: self.default_timeout,
            ..Capabilities::KEEPS
        }
    }

    fn run(self: Box<Self>, dispatcher: Dispatcher) -> LocalBoxFuture<'static, ()> {
        drop(self.dispatcher.send(dispatcher));
        Box::pin(async {})
    }
}

/// Why messages failed again. Their letters are still stored, so no new ones are.
#[derive(Default)]
pub(super) struct Errors(RefCell<HashMap<*const Message, String>>);

impl DeadLetterStore for Errors {
    fn read(&self) -> BrokerFuture<'_, Vec<Box<dyn LetterCursor>>> {
        Box::pin(async { Ok(Vec::new()) })
    }

    fn store<'a>(&'a self, letter: &'a DeadLetter) -> BrokerFuture<'a, ()> {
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

pub(super) struct Feeder<'a, 'b> {
    run: &'a Run<'a>,
    cursor: &'a mut Cursor<'b>,
    dispatcher: Dispatcher,
    errors: Rc<Errors>,
    upcoming: Option<(String, StoredLetter)>,
    /// The key and id of each letter that has begun and not ended, by receipt.
    in_hand: HashMap<u64, (String, String)>,
    receipts: u64,
    retries: TimerQueue<Delivery>,
}

impl<'a, 'b> Feeder<'a, 'b> {
    pub(super) fn new(
        run: &'a Run<'a>,
        cursor: &'a mut Cursor<'b>,
        dispatcher: Dispatcher,
        errors: Rc<Errors>,
        first: (String, StoredLetter),
    ) -> Self {
        Self {
            run,
            cursor,
            dispatcher,
            errors,
            upcoming: Some(first),
            in_hand: HashMap::new(),
            receipts: 0,
            retries: TimerQueue::default(),
        }
    }

    /// Returns when every letter of the place has ended, or no more may start.
    pub(super) async fn feed(&mut self) -> Result<(), LetterError> {
        let mut stop = self.run.stop.subscribe();
        while self.upcoming.is_some() || !self.in_hand.is_empty() {
            self.run.may_go_on()?;
            let mut ready =
                Vec::from_iter(std::iter::from_fn(|| self.retries.pop_due(Instant::now())));
            // Nothing is fetched ahead, so few letters run after the failure that stops the replay.
            let workers = self.dispatcher.intake().demand().workers;
            while self.in_hand.len() < workers
                && let Some((key, mut letter)) = self.upcoming.take()
            {
                letter.give_position();
                self.receipts += 1;
                let defect = letter.defect();
                self.in_hand.insert(self.receipts, (key, letter.id));
                let mut delivery = Delivery::new(letter.message, self.receipts, 1);
                delivery.defect = defect.map(|it| Box::new(Outcome::Undecodable(it)));
                ready.push(delivery);
                self.upcoming = self.cursor.next().await?;
            }
            self.dispatcher.deliver(&mut ready);
            tokio::select! {
                instruction = self.dispatcher.next_instruction() => match instruction {
                    Instruction::Settle(settlements) => self.settle(settlements).await?,
                    Instruction::Recheck => {}
                    Instruction::StopIntake(_) | Instruction::Close => return Err(stopped()),
                },
                () = self.retries.until_due() => {}
                _ = stop.changed() => {}
            }
        }
        Ok(())
    }

    /// Removes what is acknowledged while the subscription shuts down.
    pub(super) async fn drain(&mut self) -> Result<(), LetterError> {
        let mut result = Ok(());
        loop {
            match self.dispatcher.next_instruction().await {
                Instruction::Settle(settlements) => {
                    result = result.and(self.settle(settlements).await)
                }
                Instruction::Recheck | Instruction::StopIntake(_) => {}
                Instruction::Close => return result,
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
                let kept = |cause| {
                    LetterError::Store(format!("{id} was handled, but its letter stays: {cause}"))
                };
                self.cursor.remove(&key).await.map_err(kept)?;
            }
            self.run.note(id, result);
        }
        Ok(())
    }
}
