//! Sending messages: from a handler, from a hook, or from outside the app.

mod deferred;
mod destination;
mod producer;
mod router;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::future::BoxFuture;
use tokio::sync::oneshot;

pub use self::{
    destination::{Address, Destination},
    producer::{
        Hindrances, InFlight, Outgoing, Precheck, ProduceRequest, Producer, ProducerHandle,
        Receipt, Receipts,
    },
    router::{Interceptor, Producers, Router, stopped},
};
use crate::{BrokerError, Encode, ErrorKind, MESSAGE_ID_HEADER, Message, Payload, one_line};

/// Publishes on the app's brokers. It is cheap to clone, and works on any thread and runtime.
///
/// A handler takes one as an argument, or as the `outs` of [`Handle`](crate::Handle). Other code
/// gets one from the engine or the running app.
#[derive(Clone)]
pub struct Publisher {
    router: Arc<Router>,
    cause: Option<Arc<Message>>,
}

/// Why a message was not confirmed. After a timeout or an outage the broker may have it all the same.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot publish to {destination:?}: {cause}")]
#[non_exhaustive]
pub struct PublishError {
    /// The subject or topic.
    pub destination: String,
    /// What went wrong.
    pub cause: String,
    /// Which kind of thing that is.
    pub kind: ErrorKind,
}

impl PublishError {
    /// The error of a publish to `destination`.
    pub fn new(destination: &str, cause: BrokerError) -> Self {
        Self {
            destination: one_line(destination, 256),
            cause: cause.to_string(),
            kind: cause.kind(),
        }
    }
}

impl From<Arc<Router>> for Publisher {
    fn from(router: Arc<Router>) -> Self {
        Self {
            router,
            cause: None,
        }
    }
}

impl Publisher {
    pub(crate) fn because_of(&self, cause: &Arc<Message>) -> Self {
        Self {
            router: self.router.clone(),
            cause: Some(cause.clone()),
        }
    }

    /// Prepares a message. Await it to send it; that returns once the broker has confirmed.
    pub fn publish(&self, to: impl Into<Destination>, value: &(impl Encode + ?Sized)) -> Publish {
        let to = to.into();
        let address = self.router.find(&to);
        Publish {
            publisher: self.clone(),
            name: to.name,
            draft: address.and_then(|it| self.router.draft(&it, value)),
        }
    }
}

/// A message that is ready to send. Await it, or make it a [`request`](Self::request).
#[must_use = "nothing is sent until it is awaited"]
pub struct Publish {
    publisher: Publisher,
    name: Arc<str>,
    draft: Result<Outgoing, BrokerError>,
}

impl Publish {
    /// Adds a header (on Pulsar, a property).
    pub fn header(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.edit(|it| it.message.headers.append(name.into(), value))
    }

    /// Sets the message's id. A JetStream stream stores only the first of an id within its
    /// duplicate window.
    pub fn id(self, id: impl Into<String>) -> Self {
        self.edit(|it| it.message.headers.insert(MESSAGE_ID_HEADER, id))
    }

    /// Sets Pulsar's key. NATS has none, and refuses it.
    pub fn key(self, key: impl Into<String>) -> Self {
        self.edit(|it| it.message.details_mut().key = Some(key.into()))
    }

    /// Sets Pulsar's ordering key, which `KeyShared` readers go by instead of the key. NATS has
    /// none, and refuses it.
    pub fn ordering_key(self, key: impl AsRef<[u8]>) -> Self {
        self.edit(|it| it.message.details_mut().ordering_key = Some(key.as_ref().to_vec().into()))
    }

    /// Sets Pulsar's event time, to the millisecond. It must be after 1970 began. NATS has none,
    /// and refuses it.
    pub fn event_time(mut self, time: SystemTime) -> Self {
        let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).ok();
        let millis = since_epoch.and_then(|it| i64::try_from(it.as_millis()).ok());
        let millis = millis.filter(|it| *it > 0).map(|it| it as u64);
        if millis.is_none() {
            self.draft = Err(BrokerError::invalid(
                "the event time is out of Pulsar's range",
            ));
        }
        self.edit(|it| it.message.details_mut().event_time = millis)
    }

    /// Has the broker hold the message back at least this long. On NATS, a stream must store its
    /// subject.
    pub fn delay(self, delay: Duration) -> Self {
        self.edit(|it| it.delay = Some(delay.min(crate::MAX_DELAY)))
    }

    /// Has JetStream refuse the message unless this is the stream that stores it.
    pub fn expect_stream(self, stream: impl Into<String>) -> Self {
        self.expect("Nats-Expected-Stream", stream.into())
    }

    /// Has JetStream refuse the message unless this is the stream's last sequence.
    pub fn expect_last_sequence(self, sequence: u64) -> Self {
        self.expect("Nats-Expected-Last-Sequence", sequence.to_string())
    }

    /// Has JetStream refuse the message unless this is the last sequence on its subject; 0 for none.
    pub fn expect_last_subject_sequence(self, sequence: u64) -> Self {
        self.expect("Nats-Expected-Last-Subject-Sequence", sequence.to_string())
    }

    /// Sends messages in their order, and gives what came of each once all are confirmed or
    /// refused. That costs much less than awaiting each.
    pub async fn all(
        messages: impl IntoIterator<Item = Self>,
    ) -> Vec<Result<Receipt, PublishError>> {
        let mut results = Vec::new();
        // Neighbours for one broker and destination travel together.
        let mut runs: Vec<(Publisher, usize, Arc<str>, usize, Vec<_>)> = Vec::new();
        for Self {
            publisher,
            name,
            draft,
        } in messages
        {
            let draft = draft.and_then(|mut outgoing| {
                let cause = publisher.cause.as_deref();
                publisher.router.intercept(&mut outgoing.message, cause)?;
                outgoing.is_awaited = true;
                Ok((outgoing.broker, outgoing))
            });
            let place = results.len();
            let (broker, outgoing) = match draft {
                Ok(draft) => draft,
                Err(cause) => {
                    results.push(Err(PublishError::new(&name, cause)));
                    continue;
                }
            };
            results.push(Ok(Receipt::default()));
            match runs.last_mut() {
                Some((by, at, to, start, run))
                    if Arc::ptr_eq(&by.router, &publisher.router)
                        && (*at, &*to, *start + run.len()) == (broker, &name, place) =>
                {
                    run.push(outgoing)
                }
                _ => runs.push((publisher, broker, name, place, vec![outgoing])),
            }
        }
        let sent = runs
            .into_iter()
            .map(|(publisher, broker, name, start, run)| {
                let (places, (confirm, confirmed)) = (start..start + run.len(), oneshot::channel());
                // If the app has stopped, `confirm` is dropped.
                let _ = publisher
                    .router
                    .send(broker, ProduceRequest::PublishAll(run, confirm));
                (name, places, confirmed)
            });
        for (name, places, confirmed) in Vec::from_iter(sent) {
            let mut receipts = confirmed.await.unwrap_or_default().into_iter();
            for result in &mut results[places] {
                let receipt = receipts.next().unwrap_or_else(|| Err(stopped()));
                *result = receipt.map_err(|cause| PublishError::new(&name, cause));
            }
        }
        results
    }

    /// Sends it as a NATS request, and decodes the answer.
    pub async fn request<R: Payload>(self, timeout: Duration) -> Result<R, PublishError> {
        let Self {
            publisher,
            name,
            draft,
        } = self;
        let answer = async {
            let mut request = draft?;
            if request.delay.is_some() {
                return Err(BrokerError::invalid("a request cannot be delayed"));
            }
            let broker = request.broker;
            publisher
                .router
                .intercept(&mut request.message, publisher.cause.as_deref())?;
            let (answer, answered) = oneshot::channel();
            publisher.router.send(
                broker,
                ProduceRequest::Request(request.message, timeout.min(crate::MAX_DELAY), answer),
            )?;
            let answer = answered.await.map_err(|_| stopped())??;
            R::decode(&answer, publisher.router.codec(broker)?)
                .map_err(|error| BrokerError::invalid(error).context("its answer cannot be read"))
        };
        answer
            .await
            .map_err(|cause| PublishError::new(&name, cause))
    }

    fn expect(self, header: &'static str, value: String) -> Self {
        self.edit(|it| {
            it.needs_stream = true;
            it.message.headers.insert(header, value);
        })
    }

    fn edit(mut self, edit: impl FnOnce(&mut Outgoing)) -> Self {
        if let Ok(outgoing) = &mut self.draft {
            edit(outgoing);
        }
        self
    }
}

impl IntoFuture for Publish {
    type Output = Result<Receipt, PublishError>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let (publisher, name) = (self.publisher.clone(), self.name.clone());
            let receipt = publisher.send_prepared(self.prepare()?).await;
            receipt.map_err(|cause| PublishError::new(&name, cause))
        })
    }
}
