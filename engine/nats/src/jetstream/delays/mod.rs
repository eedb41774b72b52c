//! Delayed messages. They wait in a work-queue stream of the app's, and every replica's relay
//! publishes those that fall due.

mod held;
mod relay;
mod stream;
mod task;
mod troubles;

use std::{cell::Cell, rc::Rc, sync::Arc, time::Duration};

use callboard_core::{
    BrokerError, Message, Tasks,
    broker::BrokerFuture,
    publish::{InFlight, Outgoing, Precheck, Producer, Receipt, Receipts},
};
use futures_util::{
    FutureExt,
    future::{LocalBoxFuture, join},
};
use tokio::{sync::Mutex, time::Instant};

use self::{stream::DelayStream, task::RelayTask};
use crate::{
    connection::api::{ApiError, texts},
    dead_letters::stream::LetterStream,
    publish::{self, NatsProducer},
    subject,
};

/// How long it is remembered which subjects a stream stores.
const REMEMBER: Duration = Duration::from_secs(2);

/// Sends delayed messages to the delay stream, and all others on their way.
pub(crate) struct DelayingProducer {
    direct: Rc<NatsProducer>,
    delays: Rc<Delays>,
}

struct Delays {
    producer: Rc<NatsProducer>,
    stream: Rc<DelayStream>,
    relay: RelayTask,
    /// Patterns of subjects, when each was looked up, and whether a stream stores it.
    streamed: Mutex<Vec<(String, Instant, Option<bool>)>>,
    /// How many ids this run has made.
    ids: Cell<u64>,
}

impl DelayingProducer {
    pub(crate) fn new(direct: Rc<NatsProducer>, letters: Rc<LetterStream>) -> Self {
        let stream = Rc::new(DelayStream::new(letters));
        let delays = Delays {
            producer: direct.clone(),
            relay: RelayTask::new(stream.clone(), direct.clone()),
            stream,
            streamed: Mutex::default(),
            ids: Cell::new(0),
        };
        Self {
            direct,
            delays: Rc::new(delays),
        }
    }

    /// Publishes what other runs and replicas have delayed, from now on.
    pub(crate) fn start_relay(&self, tasks: &Tasks) {
        let troubles = self.delays.relay.troubles.clone();
        tasks.watch("delays", Arc::new(move || troubles.current()));
        self.delays.relay.start();
    }

    pub(crate) async fn close(&self) {
        self.delays.relay.stop().await;
    }
}

impl Producer for DelayingProducer {
    fn send(&self, messages: Vec<Outgoing>) -> LocalBoxFuture<'_, InFlight> {
        if messages.iter().all(|it| it.delay.is_none()) {
            return self.direct.send(messages);
        }
        let are_delayed: Vec<_> = messages.iter().map(|it| it.delay.is_some()).collect();
        let (delayed, direct) = messages.into_iter().partition(|it| it.delay.is_some());
        // Making the stream may take a while, which later messages need not wait for.
        let held = self.delays.clone().hold(delayed);
        Box::pin(async move {
            let InFlight(direct) = self.direct.send(direct).await;
            let merged = join(direct, held).map(|(direct, held)| {
                let mut both = [direct.into_iter(), held.into_iter()];
                let next = |is_delayed: bool| both[usize::from(is_delayed)].next();
                are_delayed.into_iter().filter_map(next).collect()
            });
            InFlight(merged.boxed_local())
        })
    }

    fn confirms_together(&self) -> bool {
        self.direct.confirms_together()
    }

    fn precheck(&self) -> Option<Precheck> {
        self.direct.precheck()
    }

    fn is_stored(&self, name: Arc<str>) -> BrokerFuture<'static, bool> {
        self.direct.is_stored(name)
    }

    fn request(&self, request: Message) -> BrokerFuture<'static, Message> {
        self.direct.request(request)
    }
}

impl Delays {
    async fn hold(self: Rc<Self>, messages: Vec<Outgoing>) -> Receipts {
        let (mut verdicts, mut held) = (Vec::new(), Vec::new());
        // Neighbours for one subject share the answer, so that an outage is waited for once.
        let mut last: Option<(_, Result<(), BrokerError>)> = None;
        for mut outgoing in messages {
            let to = (outgoing.message.subject.clone(), outgoing.needs_stream);
            last.take_if(|(known, _)| *known != to);
            if last.is_none() {
                last = Some((to, self.prepare(&outgoing).await));
            }
            let delay = outgoing.delay.unwrap_or_default();
            let verdict = publish::check(&outgoing.message, outgoing.delay)
                .and_then(|()| last.as_ref().map_or(Ok(()), |it| it.1.clone()))
                .and_then(|()| self.stream.check_delay(delay));
            if verdict.is_ok() {
                let new_id = || {
                    let number = self.ids.replace(self.ids.get() + 1);
                    format!("{}-delayed-{number}", self.stream.api.instance.id)
                };
                held::wrap(&mut outgoing.message, &self.stream.subject, delay, new_id);
                (outgoing.delay, outgoing.needs_stream) = (None, true);
                held.push(outgoing);
            }
            verdicts.push(verdict);
        }
        let mut receipts = self.producer.send(held).await.0.await.into_iter();
        let confirm = |verdict: Result<(), BrokerError>| {
            verdict?;
            let stored = receipts.next().expect("each message has a receipt");
            let stored = stored.map_err(|error| self.stream.doubt(error))?;
            // The sequence is the delay stream's, and says nothing of the destination.
            let mut receipt = Receipt::default();
            receipt.is_duplicate = stored.is_duplicate;
            Ok(receipt)
        };
        verdicts.into_iter().map(confirm).collect()
    }

    /// Makes sure that the message could wait, and then be stored.
    async fn prepare(&self, outgoing: &Outgoing) -> Result<(), BrokerError> {
        let subject = &outgoing.message.subject;
        publish::check_subject(subject)?;
        match self.is_streamed(subject).await? {
            Some(true) => {}
            None if outgoing.needs_stream => {}
            None => return Err(BrokerError::invalid(crate::DELAY_NEEDS_STREAM)),
            Some(false) => {
                let cause = "NATS cannot delay a message whose subject no stream stores";
                return Err(BrokerError::invalid(cause));
            }
        }
        if self.stream.provide().await? {
            self.relay.wake();
        }
        Ok(())
    }

    /// `None` if a stream may store it, out of sight.
    async fn is_streamed(&self, subject: &str) -> Result<Option<bool>, ApiError> {
        let mut known = self.streamed.lock().await;
        known.retain(|(_, since, _)| since.elapsed() < REMEMBER);
        if let Some((.., answer)) = known.iter().find(|it| subject::covers(&it.0, subject)) {
            return Ok(*answer);
        }
        let api = &self.stream.api;
        let (patterns, answer) = match api.stream_for(subject).await {
            Ok(Some((_, info))) => (texts(&info["config"]["subjects"]).join(" "), Some(true)),
            Ok(None) if !api.is_one_of_several() => return Ok(Some(false)),
            Err(error) if !error.is_denied() => return Err(error),
            _ => (subject.to_owned(), None),
        };
        let new = patterns
            .split(' ')
            .map(|it| (it.to_owned(), Instant::now(), answer));
        known.extend(new);
        Ok(answer)
    }
}
