//! Replies and published messages on NATS.

pub(crate) mod receipts;
pub(crate) mod resends;
pub(crate) mod unseen;

use std::{rc::Rc, sync::Arc, time::Duration};

use async_nats::{StatusCode, client::traits::Publisher, message::OutboundMessage};
use callboard_core::{
    BrokerError, Message, Position,
    publish::{InFlight, Outgoing, Precheck, Producer},
};
use futures_util::{FutureExt, future::LocalBoxFuture};
use tokio::{
    task::unconstrained,
    time::{timeout, timeout_at},
};

use self::{
    receipts::Batch,
    resends::Resends,
    unseen::{Need, Unseen},
};
use crate::{
    connection::{
        api::{Api, ApiError},
        link::PATIENCE,
        round_trips::RoundTrips,
        wire,
        wire::{Reader, Writer},
    },
    subject,
};

/// A round trip behind a reply holds up the requester's next request, so few replies get one.
const GATHER: Duration = Duration::from_millis(25);

pub(crate) struct NatsProducer {
    pub(crate) shared: Rc<Shared>,
    prompt_round_trips: RoundTrips,
    lazy_round_trips: RoundTrips,
}

/// What a sender's batches have in common.
pub(crate) struct Shared {
    pub(crate) api: Api,
    pub(crate) unseen: Unseen,
    pub(crate) resends: Rc<Resends>,
}

impl Shared {
    /// Whether a stream stores `subject`. `None` if one may, out of sight.
    pub(crate) async fn is_streamed(&self, subject: &str) -> Result<Option<bool>, ApiError> {
        match self.api.stream_of(subject).await {
            Ok(Some(_)) => Ok(Some(true)),
            Ok(None) => Ok(Some(false).filter(|_| !self.api.is_one_of_several())),
            Err(error) if error.is_denied() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Whether that is plain at once.
    pub(crate) async fn lacks_stream(&self, subject: &str) -> bool {
        let answer = timeout(Duration::from_millis(500), self.is_streamed(subject)).await;
        matches!(answer, Ok(Ok(Some(false))))
    }
}

impl NatsProducer {
    pub(crate) fn new(api: Api) -> Self {
        Self {
            prompt_round_trips: RoundTrips::new(api.link.clone(), Duration::ZERO),
            lazy_round_trips: RoundTrips::new(api.link.clone(), GATHER),
            shared: Rc::new(Shared {
                api,
                unseen: Unseen::default(),
                resends: Rc::default(),
            }),
        }
    }

    async fn enqueue(&self, messages: Vec<Outgoing>, batch: &mut Batch) {
        let link = &self.shared.api.link;
        let (mut writer, is_up, mut plain) = (Writer::default(), link.is_up(), Need::Server);
        for outgoing in messages {
            if writer.subject() != Some(&outgoing.message.subject) {
                plain = self.shared.unseen.need(&outgoing.message.subject);
            }
            let need = if outgoing.needs_stream {
                Need::Stream
            } else {
                plain
            };
            let sent = match checked(&mut writer, outgoing.message, outgoing.delay) {
                Ok(message) if is_up => batch.send(message, need).await,
                Ok(_) => Err(link.down()),
                Err(cause) => Err(cause),
            };
            sent.unwrap_or_else(|cause| batch.fail(cause));
        }
    }
}

/// Refuses what the client would splice into the protocol, or silently alter.
fn checked(
    writer: &mut Writer,
    message: Message,
    delay: Option<Duration>,
) -> Result<OutboundMessage, BrokerError> {
    if writer.subject() != Some(&message.subject) {
        check_subject(&message.subject)?;
    }
    check(&message, delay)?;
    writer.write(message)
}

pub(crate) fn check_subject(subject: &str) -> Result<(), BrokerError> {
    subject::check_literal(subject)
        .map_err(|fault| BrokerError::invalid(format!("the subject {fault}")))
}

/// Refuses what NATS has no way to carry.
pub(crate) fn check(message: &Message, delay: Option<Duration>) -> Result<(), BrokerError> {
    let expects = |(name, _): (&str, &str)| name.starts_with("Nats-Expected-");
    if delay.is_some() && message.headers.iter().any(expects) {
        return Err(BrokerError::invalid(
            "a delayed message cannot have an expectation, as nobody would hear that it failed",
        ));
    }
    if let Some((name, _)) = message
        .headers
        .iter()
        .find(|(_, value)| value.contains('\r') || value.contains('\n'))
    {
        return Err(BrokerError::invalid(format!(
            "the value of header {name:?} contains a line break"
        )));
    }
    if message
        .details
        .as_ref()
        .is_some_and(|it| it.key.is_some() || it.ordering_key.is_some() || it.event_time.is_some())
    {
        return Err(BrokerError::invalid(
            "NATS messages have no key and no event time; use the subject or a header",
        ));
    }
    Ok(())
}

impl Producer for NatsProducer {
    fn send(&self, messages: Vec<Outgoing>) -> LocalBoxFuture<'_, InFlight> {
        Box::pin(async move {
            let (count, is_awaited) = (messages.len(), messages.iter().any(|it| it.is_awaited));
            let mut batch = Batch::new(self.shared.clone(), count);
            let deadline = batch.start + PATIENCE;
            let _ = timeout_at(deadline, unconstrained(self.enqueue(messages, &mut batch))).await;
            (batch.len()..count).for_each(|_| batch.fail(self.shared.api.link.down()));
            let round_trips = if is_awaited {
                &self.prompt_round_trips
            } else {
                &self.lazy_round_trips
            };
            let trip = batch.needs_round_trip().then(|| round_trips.next());
            InFlight(batch.receipts(trip).boxed_local())
        })
    }

    fn precheck(&self) -> Option<Precheck> {
        let max = self.shared.api.link.client.max_payload();
        Some(Arc::new(move |it| {
            checked(&mut Writer::default(), it.message.clone(), it.delay)?;
            match wire::size(&it.message) {
                size if size > max => Err(BrokerError::invalid(format!(
                    "its {size} bytes are more than the server's max_payload of {max}"
                ))),
                _ => Ok(()),
            }
        }))
    }

    fn confirms_together(&self) -> bool {
        true
    }

    fn is_stored(&self, name: Arc<str>) -> LocalBoxFuture<'static, Result<bool, BrokerError>> {
        let shared = self.shared.clone();
        Box::pin(async move {
            match shared.is_streamed(&name).await {
                Err(_) if !shared.api.is_expected() => Ok(false),
                answer => Ok(answer? == Some(true)),
            }
        })
    }

    fn request(&self, request: Message) -> LocalBoxFuture<'static, Result<Message, BrokerError>> {
        let link = self.shared.api.link.clone();
        Box::pin(async move {
            let mut request = checked(&mut Writer::default(), request, None)?;
            if !link.is_up() {
                return Err(link.down());
            }
            let (mut refusals, subject) = (link.refusals(), request.subject.clone());
            let mut inbox = link.answers.inbox().await?;
            request.reply = Some(inbox.reply_subject(0));
            let sent = link.client.publish_message(request).await;
            sent.map_err(BrokerError::unavailable)?;
            let needed = [&*subject, &inbox.pattern];
            tokio::select! {
                Some((_, mut answer)) = inbox.arrivals.recv() => match answer.status {
                    Some(StatusCode::NO_RESPONDERS) => Err(BrokerError::unavailable("nothing is subscribed to it")),
                    _ => Ok(Arc::unwrap_or_clone(Reader::default().read(&mut answer, Position::Nowhere))),
                },
                cause = refusals.of_any(&needed) => Err(cause),
            }
        })
    }
}
