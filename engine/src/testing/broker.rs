//! A proxy between the app and a broker, real or not, that records what is sent and makes faults.

use std::{
    rc::Rc,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use callboard_actors::run_producer;
use callboard_core::{
    BrokerError, DeadLetter, Message, Packed,
    broker::{
        AppInstance, BrokerFuture, Connect, Connection, CopyPublisher, DeadLetterStore, Delivery,
        Feed, Intake, KnownBroker, LetterCursor, Lock, LogStore, Plan, Seekable, Source, Taken,
    },
    publish::{Destination, Hindrances, InFlight, Outgoing, Precheck, ProduceRequest, Producer},
};
use callboard_nats::{Route, copies};
use futures_util::{FutureExt, future::LocalBoxFuture};
use parking_lot::Mutex;
use tokio::{sync::mpsc, task::spawn_local};

use super::{Fault, faults::Faults, feed::ProxyFeed, link::Link, record::Record};
use crate::MemoryBroker;

/// What every part of one broker's proxy shares.
pub(super) struct Shared {
    /// The broker that the app names.
    pub(super) declared: Box<dyn Connect>,
    /// Its place in the app.
    pub(super) place: usize,
    /// What serves instead, unless the test is live.
    pub(super) substitute: Option<MemoryBroker>,
    pub(super) has_ack_timeouts: bool,
    pub(super) faults: Arc<Faults>,
    pub(super) link: Link,
    /// Start-up meets no faults.
    pub(super) has_started: AtomicBool,
    pub(super) record: Record,
    /// Each with the name that its logs have in theirs.
    pub(super) seekables: Mutex<Vec<(String, Source)>>,
    /// By subscription. A Core retry passes no feed, so its duplicate goes here directly.
    pub(super) intakes: Mutex<foldhash::HashMap<Arc<str>, Arc<dyn Intake>>>,
    /// What a live test itself sends, which meets no faults.
    pub(super) own_requests: Mutex<Option<mpsc::UnboundedReceiver<ProduceRequest>>>,
}

impl Shared {
    /// Refuses a delay that NATS would, and its substitute would not.
    fn check_delay(&self, outgoing: &Outgoing) -> Result<(), BrokerError> {
        let lacks_stream = |it: &MemoryBroker| !it.has_stream(&outgoing.message.subject);
        let is_refused = outgoing.delay.is_some()
            && !outgoing.needs_stream
            && self.declared.protocol() == "nats"
            && self.substitute.as_ref().is_some_and(lacks_stream);
        match is_refused {
            true => Err(BrokerError::invalid(callboard_nats::DELAY_NEEDS_STREAM)),
            false => Ok(()),
        }
    }
}

/// A part of a broker, behind the proxy.
pub(super) struct Proxy<T>(pub(super) T, pub(super) Arc<Shared>);

impl Connect for Proxy<()> {
    fn protocol(&self) -> &'static str {
        self.1.declared.protocol()
    }

    fn serves_any_protocol(&self) -> bool {
        self.1.declared.serves_any_protocol()
    }

    fn address(&self) -> String {
        self.1.declared.address()
    }

    fn source(&self, name: &str, plan: &Plan, app: &str) -> Source {
        self.1.declared.source(name, plan, app)
    }

    fn connect(&self, instance: Rc<AppInstance>) -> BrokerFuture<'_, Box<dyn Connection>> {
        Box::pin(async {
            let connection = match &self.1.substitute {
                Some(memory) => memory.connect(instance).await?,
                None => self.1.declared.connect(instance).await?,
            };
            if let Some(requests) = self.1.own_requests.lock().take() {
                spawn_local(run_producer(connection.producer(), requests));
            }
            Ok(Box::new(Proxy(connection, self.1.clone())) as _)
        })
    }
}

impl Connection for Proxy<Box<dyn Connection>> {
    fn check<'a>(&'a self, plan: &'a Plan) -> LocalBoxFuture<'a, Vec<BrokerError>> {
        self.0.check(plan)
    }

    fn check_reply_to<'a>(
        &'a self,
        destination: &'a Destination,
        plans: &'a [Plan],
    ) -> BrokerFuture<'a, bool> {
        self.0.check_reply_to(destination, plans)
    }

    fn subscribe<'a>(
        &'a self,
        plan: &'a Plan,
        siblings: &'a [Plan],
    ) -> BrokerFuture<'a, Box<dyn Feed>> {
        Box::pin(async {
            let feed = self.0.subscribe(plan, siblings).await?;
            let copies = feed.copies().map(|publisher| {
                let route = Route::of(plan, siblings, "test");
                Rc::new(Proxy((publisher, route, plan.name.clone()), self.1.clone())) as _
            });
            Ok(Box::new(ProxyFeed {
                feed,
                copies,
                plan: plan.clone(),
                shared: self.1.clone(),
            }) as _)
        })
    }

    fn seekable<'a>(
        &'a self,
        plan: &'a Plan,
        siblings: &'a [Plan],
    ) -> BrokerFuture<'a, Rc<dyn Seekable>> {
        Box::pin(async {
            let seekable = self.0.seekable(plan, siblings).await?;
            (self.1.seekables.lock()).push((seekable.name(), plan.source.clone()));
            Ok(Rc::new(Proxy(seekable, self.1.clone())) as _)
        })
    }

    fn logs(&self) -> Option<Rc<dyn LogStore>> {
        Some(Rc::new(Proxy(self.0.logs()?, self.1.clone())))
    }

    fn producer(&self) -> Rc<dyn Producer> {
        Rc::new(Proxy(self.0.producer(), self.1.clone()))
    }

    fn dead_letters(&self, plan: &Plan) -> Rc<dyn DeadLetterStore> {
        Rc::new(Proxy(
            (self.0.dead_letters(plan), plan.dead_letter.clone()),
            self.1.clone(),
        ))
    }

    fn stray_letters<'a>(
        &'a self,
        subscriptions: &'a [&str],
    ) -> LocalBoxFuture<'a, Option<String>> {
        self.0.stray_letters(subscriptions)
    }

    fn serve(&self, tasks: &callboard_core::Tasks) {
        self.0.serve(tasks);
    }

    fn close(&self) -> LocalBoxFuture<'_, ()> {
        self.0.close()
    }
}

impl Producer for Proxy<Rc<dyn Producer>> {
    fn is_stored(&self, name: Arc<str>) -> BrokerFuture<'static, bool> {
        self.0.is_stored(name)
    }

    fn hindrances(&self) -> Option<Hindrances> {
        self.0.hindrances()
    }

    fn precheck(&self) -> Option<Precheck> {
        let (own, shared) = (self.0.precheck(), self.1.clone());
        Some(Arc::new(move |outgoing| {
            shared.declared.check_outgoing(outgoing)?;
            own.as_ref().map_or(Ok(()), |check| check(outgoing))
        }))
    }

    fn send(&self, batch: Vec<Outgoing>) -> LocalBoxFuture<'_, InFlight> {
        let shared = self.1.clone();
        let admit = |outgoing: &Outgoing| {
            shared.link.check()?;
            shared.declared.check_outgoing(outgoing)?;
            shared.check_delay(outgoing)?;
            match shared
                .faults
                .strikes(Fault::RefusedPublish, &outgoing.message)
            {
                true => Err(BrokerError::refused("the test has refused it")),
                false => {
                    let is_stored = outgoing.needs_stream || shared.declared.protocol() == "pulsar";
                    Ok((outgoing.message.clone(), is_stored))
                }
            }
        };
        let admitted: Vec<_> = batch.iter().map(admit).collect();
        let batch = batch.into_iter().zip(&admitted);
        let batch = batch
            .filter_map(|(outgoing, it)| it.is_ok().then_some(outgoing))
            .collect();
        Box::pin(async move {
            let InFlight(receipts) = self.0.send(batch).await;
            let merge = receipts.map(move |receipts| {
                let mut receipts = receipts.into_iter();
                let confirm = |admitted: Result<(Message, bool), BrokerError>| {
                    let (message, is_stored) = admitted?;
                    let none = || BrokerError::unavailable("it got no receipt");
                    let receipt = receipts.next().ok_or_else(none)??;
                    let is_lost = is_stored && shared.faults.strikes(Fault::LostReceipt, &message);
                    if !receipt.is_duplicate {
                        shared.record.published(shared.place, message);
                    }
                    if is_lost {
                        return Err(none());
                    }
                    Ok(receipt)
                };
                admitted.into_iter().map(confirm).collect()
            });
            InFlight(merge.boxed_local())
        })
    }

    fn request(&self, request: Message) -> BrokerFuture<'static, Message> {
        if let Err(cause) = self.1.link.check() {
            return Box::pin(async { Err(cause) });
        }
        self.1.record.published(self.1.place, request.clone());
        self.0.request(request)
    }
}

/// A store, and the mount's `dead_letter` destination.
impl DeadLetterStore for Proxy<(Rc<dyn DeadLetterStore>, Option<String>)> {
    fn store<'a>(&'a self, letter: &'a DeadLetter) -> BrokerFuture<'a, ()> {
        let Self((store, destination), shared) = self;
        Box::pin(async move {
            shared.link.check()?;
            store.store(letter).await?;
            shared.record.letter(letter);
            if let Some(destination) = destination {
                let mut message = copies::letter_message(letter);
                message.subject = destination.as_str().into();
                shared.record.published(shared.place, message);
            }
            Ok(())
        })
    }

    fn read(&self) -> BrokerFuture<'_, Vec<Box<dyn LetterCursor>>> {
        self.0.0.read()
    }

    fn lock(&self) -> BrokerFuture<'_, Option<Lock>> {
        self.0.0.lock()
    }
}

/// A publisher, and its subscription's route and name.
impl CopyPublisher for Proxy<(Rc<dyn CopyPublisher>, Option<Route>, Arc<str>)> {
    fn publish<'a>(&'a self, copies: &'a [&Packed]) -> BrokerFuture<'a, ()> {
        let Self((publisher, route, name), shared) = self;
        Box::pin(async move {
            shared.link.check()?;
            publisher.publish(copies).await?;
            let name = publisher.retry_handler().unwrap_or(name.clone());
            for copy in copies {
                let message = route
                    .as_ref()
                    .map_or_else(|| copy.unpack(), |it| it.stamp(copy));
                shared.record.published(shared.place, message);
                let twin = Delivery::of_copy(copy, 0);
                if shared.faults.strikes_twice(&twin, false) {
                    shared.intakes.lock()[&name].deliver(vec![twin].into());
                }
            }
            Ok(())
        })
    }

    fn offer<'a>(&'a self, copies: &'a [(Duration, Packed)]) -> LocalBoxFuture<'a, Vec<Taken>> {
        self.0.0.offer(copies)
    }

    fn retry_handler(&self) -> Option<Arc<str>> {
        self.0.0.retry_handler()
    }

    fn broker(&self) -> Option<Arc<dyn KnownBroker>> {
        self.0.0.broker()
    }
}
