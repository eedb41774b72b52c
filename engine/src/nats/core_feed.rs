//! One Core subscription, and the publishing of its retry copies.

use std::{
    future::pending,
    iter::{empty, repeat_n},
    rc::Rc,
    time::Duration,
};

use async_nats::{Subscriber, client::traits::Publisher};
use bytes::Bytes;
use callboard_core::{
    DeadLetter, Packed, Position,
    settle::Abilities,
    transport::{Feed, Lot, Order, Outlet, Port, Taken},
};
use futures_util::{StreamExt, future::LocalBoxFuture};
use tokio::{sync::Mutex, task::unconstrained};

use super::{
    bursts::Bursts,
    handover::Handover,
    letters::LetterStore,
    link::Link,
    trips::Trips,
    wire::{self, LARGE_HEADERS, Reader, Writer},
};
use crate::{broker::Identity, copies::Route, mount::Plan};

/// The consumer can start on the first of a burst while the rest is converted.
const CHUNK: usize = 512;

pub(super) struct CoreFeed {
    outlet: Rc<CoreOutlet>,
    messages: Subscriber,
    /// Its group's copies, where they go to a subject that it does not read anyway.
    copies: Option<Subscriber>,
    offers: Option<Subscriber>,
    reader: Reader,
    bursts: Bursts,
}

struct CoreOutlet {
    link: Rc<Link>,
    trips: Trips,
    route: Route,
    letters: Rc<LetterStore>,
    dead_letter: Option<String>,
    handover: Option<Handover>,
    /// Held while the client has copies with large headers, so that it has one batch of them.
    large_headers: Mutex<()>,
}

impl CoreFeed {
    pub(super) async fn open(
        link: Rc<Link>,
        letters: Rc<LetterStore>,
        plan: &Plan,
        route: &Route,
        identity: &Identity,
    ) -> Result<Self, String> {
        let subscribe = async |subject: &str| {
            let subscriber = match &route.source.group {
                Some(group) => {
                    link.client
                        .queue_subscribe(subject.to_owned(), group.clone())
                        .await
                }
                None => link.client.subscribe(subject.to_owned()).await,
            };
            subscriber.map_err(|error| format!("cannot subscribe to {subject:?}: {error}"))
        };
        // A letter in the state folder names the servers, so they must be known before the first.
        letters.servers.broker();
        let handover = Handover::of(&link, route, identity);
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
        let outlet = CoreOutlet {
            // A copy runs when it is confirmed, so that must not wait.
            trips: Trips::new(link.clone(), Duration::ZERO),
            link,
            route: route.clone(),
            letters,
            dead_letter: plan.dead_letter.clone(),
            handover,
            large_headers: Mutex::default(),
        };
        Ok(Self {
            bursts: Bursts::new(&outlet.link.client),
            outlet: Rc::new(outlet),
            messages,
            copies,
            offers,
            reader: Reader::default(),
        })
    }

    async fn feed(mut self, mut port: Port) {
        let outlet = self.outlet.clone();
        let subjects = needed(&outlet.route).into_iter().map(str::to_owned);
        outlet
            .link
            .keep_informed(port.intake().clone(), subjects.collect(), false);
        let mut batch = Lot::default();
        loop {
            tokio::select! {
                biased;
                order = port.next_order() => match order {
                    Order::Settle(_) | Order::Recheck => {}
                    Order::StopIntake(_done) => break self.stop(&mut port, &mut batch).await,
                    Order::Close => return,
                },
                Some(offer) = next(&mut self.offers) => Handover::answer(&outlet.link, offer, port.intake()),
                Some(first) = self.bursts.first(self.copies.as_mut()) => self.receive(Some(first), true, &mut port, &mut batch),
                Some(first) = self.bursts.first(Some(&mut self.messages)) => self.receive(Some(first), false, &mut port, &mut batch),
            }
        }
        drop(self);
        while !matches!(port.next_order().await, Order::Close) {}
    }

    /// Takes all that has arrived, since the client's queue has no bound in bytes.
    fn receive(
        &mut self,
        first: Option<async_nats::Message>,
        are_copies: bool,
        port: &mut Port,
        batch: &mut Lot,
    ) {
        let subscriber = self
            .copies
            .as_mut()
            .filter(|_| are_copies)
            .unwrap_or(&mut self.messages);
        wire::for_each_arrived(first, subscriber, |arrived| {
            let route = &self.outlet.route;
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
                port.deliver(batch.take());
            }
        });
        port.deliver(batch.take());
        self.reader.end_burst(&self.outlet.link.client);
        self.bursts.end();
    }

    async fn stop(&mut self, port: &mut Port, batch: &mut Lot) {
        let subscribers = [
            Some(&mut self.messages),
            self.copies.as_mut(),
            self.offers.as_mut(),
        ];
        self.outlet
            .link
            .quiesce(subscribers.into_iter().flatten())
            .await;
        self.receive(None, false, port, batch);
        if self.copies.is_some() {
            self.receive(None, true, port, batch);
        }
        // Once refused, the member that made them can try another.
        if let Some(offers) = &mut self.offers {
            wire::for_each_arrived(None, offers, |offer| {
                Handover::answer(&self.outlet.link, offer.clone(), port.intake());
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
    fn abilities(&self) -> Abilities {
        Abilities::FORGETS
    }

    fn outlet(&self) -> Rc<dyn Outlet> {
        self.outlet.clone()
    }

    fn run(self: Box<Self>, port: Port) -> LocalBoxFuture<'static, ()> {
        Box::pin(self.feed(port))
    }
}

impl CoreOutlet {
    /// Leaves out the copies that the server would refuse.
    async fn send(&self, copies: &[&Packed]) -> Result<(), String> {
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
                sent.map_err(|error| error.to_string())?;
            }
        }
        Ok(())
    }
}

impl Outlet for CoreOutlet {
    fn store_letter<'a>(
        &'a self,
        letter: &'a DeadLetter,
    ) -> LocalBoxFuture<'a, Result<(), String>> {
        Box::pin(
            self.letters
                .store_anywhere(letter, self.dead_letter.as_deref()),
        )
    }

    fn publish_copies<'a>(
        &'a self,
        copies: &'a [&Packed],
    ) -> LocalBoxFuture<'a, Result<(), String>> {
        Box::pin(async {
            let has_large_headers = |copy: &&Packed| {
                copy.as_bytes().len() > LARGE_HEADERS && copy.split().0.len() > LARGE_HEADERS
            };
            let _turn = match copies.iter().any(has_large_headers) {
                true => Some(self.large_headers.lock().await),
                false => None,
            };
            let (subjects, send) = ([&*self.route.destination], unconstrained(self.send(copies)));
            self.link
                .confirmed(&subjects, Some(&self.trips), send)
                .await
        })
    }

    fn offer_copies<'a>(
        &'a self,
        copies: &'a [(Duration, Packed)],
    ) -> LocalBoxFuture<'a, Vec<Taken>> {
        Box::pin(async {
            match &self.handover {
                Some(handover) => handover.offer(copies).await,
                None => Vec::new(),
            }
        })
    }
}
