//! One Core subscription, and the publishing of its retry copies.

pub(crate) mod bursts;
pub(crate) mod handover;

use std::{
    future::pending,
    iter::{empty, repeat_n},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use async_nats::{Subscriber, client::traits::Publisher};
use bytes::Bytes;
use callboard_core::{
    BrokerError, Packed, Position,
    broker::{
        AppInstance, BrokerFuture, CopyPublisher, Deliveries, Dispatcher, Feed, Instruction,
        KnownBroker, Taken,
    },
    settle::Capabilities,
    spares,
};
use futures_util::{StreamExt, future::LocalBoxFuture};
use tokio::{sync::Mutex, task::unconstrained};

use self::{bursts::Bursts, handover::Handover};
use crate::{
    connection::{
        link::Link,
        round_trips::RoundTrips,
        wire,
        wire::{LARGE_HEADERS, Reader, Writer},
    },
    source::copies::Route,
};

/// The consumer can start on the first of a burst while the rest is converted.
const CHUNK: usize = 512;

pub(crate) struct CoreFeed {
    publisher: Rc<CorePublisher>,
    messages: Subscriber,
    /// Its group's copies, where they go to a subject that it does not read anyway.
    copies: Option<Subscriber>,
    offers: Option<Subscriber>,
    reader: Reader,
    bursts: Bursts,
}

struct CorePublisher {
    link: Rc<Link>,
    round_trips: RoundTrips,
    route: Route,
    broker: Arc<dyn KnownBroker>,
    handover: Option<Handover>,
    /// Held while the client has copies with large headers, so that it has one batch of them.
    large_headers: Mutex<()>,
}

impl CoreFeed {
    pub(crate) async fn open(
        link: Rc<Link>,
        broker: Arc<dyn KnownBroker>,
        route: &Route,
        instance: &AppInstance,
    ) -> Result<Self, BrokerError> {
        let subscribe = async |subject: &str| {
            let subscriber = match &route.source.group {
                Some(group) => {
                    link.client
                        .queue_subscribe(subject.to_owned(), group.clone())
                        .await
                }
                None => link.client.subscribe(subject.to_owned()).await,
            };
            subscriber.map_err(|error| {
                BrokerError::unavailable(format!("cannot subscribe to {subject:?}: {error}"))
            })
        };
        let handover = Handover::of(&link, route, instance);
        let subscribe_to_all = async {
            let mut optional = [None, None];
            let subjects = [
                route.extra_subject(),
                handover.as_ref().map(Handover::subject),
            ];
            for (subscriber, subject) in optional.iter_mut().zip(subjects) {
                if let Some(subject) = subject {
                    *subscriber = Some(subscribe(subject).await?);
                }
            }
            Ok((subscribe(&route.source.subject).await?, optional))
        };
        // Handing over is a bonus, so a user who may not is not stopped.
        let (messages, [copies, offers]) = link
            .confirmed(&needed(route), None, subscribe_to_all)
            .await?;
        let publisher = CorePublisher {
            // A copy runs when it is confirmed, so that must not wait.
            round_trips: RoundTrips::new(link.clone(), Duration::ZERO),
            link,
            route: route.clone(),
            broker,
            handover,
            large_headers: Mutex::default(),
        };
        Ok(Self {
            bursts: Bursts::new(&publisher.link.client),
            publisher: Rc::new(publisher),
            messages,
            copies,
            offers,
            reader: Reader::default(),
        })
    }

    async fn feed(mut self, mut dispatcher: Dispatcher) {
        let publisher = self.publisher.clone();
        let subjects = needed(&publisher.route).into_iter().map(str::to_owned);
        publisher
            .link
            .keep_informed(dispatcher.intake(), subjects.collect(), false);
        let mut batch = Deliveries::default();
        loop {
            tokio::select! {
                biased;
                instruction = dispatcher.next_instruction() => match instruction {
                    Instruction::Settle(done) => done.into_iter().for_each(|it| spares::keep(it.delivery.message)),
                    Instruction::Recheck => {}
                    Instruction::StopIntake(_done) => break self.stop(&mut dispatcher, &mut batch).await,
                    Instruction::Close => return,
                },
                Some(offer) = next(&mut self.offers) => Handover::answer(&publisher.link, offer, dispatcher.intake()),
                Some(first) = self.bursts.first(self.copies.as_mut()) => self.receive(Some(first), true, &mut dispatcher, &mut batch),
                Some(first) = self.bursts.first(Some(&mut self.messages)) => self.receive(Some(first), false, &mut dispatcher, &mut batch),
            }
        }
        drop(self);
        while !matches!(dispatcher.next_instruction().await, Instruction::Close) {}
    }

    /// Takes all that has arrived, since the client's queue has no bound in bytes.
    fn receive(
        &mut self,
        first: Option<async_nats::Message>,
        are_copies: bool,
        dispatcher: &mut Dispatcher,
        batch: &mut Deliveries,
    ) {
        let subscriber = self
            .copies
            .as_mut()
            .filter(|_| are_copies)
            .unwrap_or(&mut self.messages);
        wire::for_each_arrived(first, subscriber, |arrived| {
            let route = &self.publisher.route;
            let has_large_headers = arrived.headers.is_some() && {
                self.bursts.note(arrived);
                wire::has_large_headers(arrived)
            };
            let parts = (&*arrived.subject, &*arrived.payload);
            let is_done = match (&arrived.reply, &arrived.headers) {
                (Some(_), _) => false,
                // Apart, since even a walk over no headers adds a few percent to a small message.
                (None, None) => route.accept_small(parts, empty(), are_copies, batch),
                (None, Some(_)) => {
                    route.accept_small(parts, wire::headers(arrived), are_copies, batch)
                }
            };
            if !is_done {
                let message = self.reader.read(arrived, Position::Nowhere);
                (route.accept(message, are_copies).into_iter()).for_each(|it| batch.push(it));
            }
            if batch.len() == CHUNK || has_large_headers {
                dispatcher.deliver(batch.take());
            }
        });
        dispatcher.deliver(batch.take());
        self.reader.end_burst(&self.publisher.link.client);
        self.bursts.end();
    }

    async fn stop(&mut self, dispatcher: &mut Dispatcher, batch: &mut Deliveries) {
        let subscribers = [
            Some(&mut self.messages),
            self.copies.as_mut(),
            self.offers.as_mut(),
        ];
        self.publisher
            .link
            .quiesce(subscribers.into_iter().flatten())
            .await;
        self.receive(None, false, dispatcher, batch);
        if self.copies.is_some() {
            self.receive(None, true, dispatcher, batch);
        }
        // Once refused, the member that made them can try another.
        if let Some(offers) = &mut self.offers {
            wire::for_each_arrived(None, offers, |offer| {
                Handover::answer(&self.publisher.link, offer.clone(), dispatcher.intake());
            });
        }
    }
}

fn needed(route: &Route) -> Vec<&str> {
    [Some(&*route.source.subject), route.extra_subject()]
        .into_iter()
        .flatten()
        .collect()
}

async fn next(subscriber: &mut Option<Subscriber>) -> Option<async_nats::Message> {
    match subscriber {
        Some(subscriber) => subscriber.next().await,
        None => pending().await,
    }
}

impl Feed for CoreFeed {
    fn capabilities(&self) -> Capabilities {
        Capabilities::FORGETS
    }

    fn copies(&self) -> Option<Rc<dyn CopyPublisher>> {
        Some(self.publisher.clone())
    }

    fn run(self: Box<Self>, dispatcher: Dispatcher) -> LocalBoxFuture<'static, ()> {
        Box::pin(self.feed(dispatcher))
    }
}

impl CorePublisher {
    /// Leaves out the copies that the server would refuse.
    async fn send(&self, copies: &[&Packed]) -> Result<(), BrokerError> {
        let (client, route) = (&self.link.client, &self.route);
        let mut writer = Writer::default();
        let mut copies: Vec<_> = copies.iter().map(|it| (*it, it.split())).collect();
        // Making a copy's headers costs several times as much as cloning its neighbour's.
        for alike in copies.chunk_by_mut(|(_, (one, _)), (_, (other, _))| one == other) {
            let mut model = route.stamp(alike[0].0);
            model.payload = Bytes::new();
            let room = wire::room_for_payload(&model, client.max_payload());
            let messages = repeat_n(writer.write(model)?, alike.len());
            for ((_, (_, payload)), mut message) in alike.iter_mut().zip(messages) {
                if room.is_none_or(|room| payload.len() > room) {
                    continue;
                }
                message.payload = std::mem::take(payload);
                let sent = client.publish_message(message).await;
                sent.map_err(BrokerError::unavailable)?;
            }
        }
        Ok(())
    }
}

impl CopyPublisher for CorePublisher {
    fn retry_handler(&self) -> Option<Arc<str>> {
        self.route.retry_handler.clone()
    }

    fn broker(&self) -> Option<Arc<dyn KnownBroker>> {
        Some(self.broker.clone())
    }

    fn publish<'a>(&'a self, copies: &'a [&Packed]) -> BrokerFuture<'a, ()> {
        Box::pin(async {
            let has_large_headers = |copy: &&Packed| {
                copy.as_bytes().len() > LARGE_HEADERS && copy.split().0.len() > LARGE_HEADERS
            };
            let _alone = match copies.iter().any(has_large_headers) {
                true => Some(self.large_headers.lock().await),
                false => None,
            };
            let (subjects, send) = ([&*self.route.destination], unconstrained(self.send(copies)));
            self.link
                .confirmed(&subjects, Some(&self.round_trips), send)
                .await
        })
    }

    fn offer<'a>(&'a self, copies: &'a [(Duration, Packed)]) -> LocalBoxFuture<'a, Vec<Taken>> {
        Box::pin(async {
            match &self.handover {
                Some(handover) => handover.offer(copies).await,
                None => Vec::new(),
            }
        })
    }
}
