//! A layer between the app and a broker, real or not, that records what is sent and makes faults.

use std::{collections::HashMap, rc::Rc, sync::Arc, time::Duration};

use callboard_actors::{Change, CopyStore, serve_post};
use callboard_core::{
    Packed, after,
    publish::{InFlight, Outgoing, Parcel, Receipt, Sender},
    transport::{Delivery, Feed, Intake, Outlet, Taken},
};
use futures_util::{FutureExt, future::LocalBoxFuture};
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot},
    task::spawn_local,
    time::Instant,
};

use super::{Fault, faults::Faults, feed::RiggedFeed, record::Record, stand_in::StandIn};
use crate::{
    DeadLetter, Message,
    broker::{Connection, Family, Identity, Transport},
    copies,
    dead::{Lock, Shelf},
    mount::Plan,
    state::KnownBroker,
};

/// What every part of one broker's layer shares.
#[derive(Clone)]
pub(super) struct Rig {
    /// The broker's place in the app.
    pub(super) broker: usize,
    /// Unless the test is live.
    pub(super) stand_in: Option<StandIn>,
    pub(super) has_ack_timeouts: bool,
    pub(super) faults: Arc<Faults>,
    pub(super) record: Record,
    /// By subscription. A Core retry passes no feed, so its duplicate goes here directly.
    pub(super) intakes: Arc<Mutex<Intakes>>,
}

type Intakes = HashMap<Arc<str>, Arc<dyn Intake>>;

/// A transport, or a part of one, behind its rig.
pub(super) struct Rigged<T>(pub(super) T, pub(super) Rig);

/// A broker, and what the test itself sends to it, which passes by the rig.
pub(super) type Unconnected = (Box<dyn Transport>, mpsc::UnboundedReceiver<Parcel>);

impl Transport for Rigged<Unconnected> {
    fn family(&self) -> Family {
        self.0.0.family()
    }

    fn address(&self) -> String {
        self.0.0.address()
    }

    fn connect(
        self: Box<Self>,
        identity: Rc<Identity>,
    ) -> LocalBoxFuture<'static, Result<Box<dyn Connection>, String>> {
        let Self((transport, parcels), rig) = *self;
        Box::pin(async {
            let connection: Box<dyn Connection> = match &rig.stand_in {
                Some(stand_in) => Box::new(stand_in.broker.clone()),
                None => transport.connect(identity).await?,
            };
            let connection = Rigged(connection, rig);
            spawn_local(serve_post(connection.plain_sender(), parcels));
            Ok(Box::new(connection) as _)
        })
    }
}

impl Rigged<Box<dyn Connection>> {
    fn plain_sender(&self) -> Rc<dyn Sender> {
        match &self.1.stand_in {
            Some(stand_in) => Rc::new(stand_in.clone()),
            None => self.0.sender(),
        }
    }
}

impl Connection for Rigged<Box<dyn Connection>> {
    fn known_broker(&self) -> Option<Arc<KnownBroker>> {
        self.0.known_broker()
    }

    fn copy_store(&self) -> Option<Arc<dyn CopyStore>> {
        let stand_in = self.1.stand_in.as_ref()?;
        (stand_in.family == Family::Nats).then(|| Arc::new(SavedAtShutdown) as _)
    }

    fn check<'a>(&'a self, plan: &'a Plan) -> LocalBoxFuture<'a, Vec<String>> {
        self.0.check(plan)
    }

    fn open<'a>(
        &'a self,
        plan: &'a Plan,
        siblings: &'a [Plan],
    ) -> LocalBoxFuture<'a, Result<Box<dyn Feed>, String>> {
        Box::pin(async {
            let feed = self.0.open(plan, siblings).await?;
            Ok(Box::new(RiggedFeed::new(feed, plan.clone(), self.1.clone())) as _)
        })
    }

    fn shelves<'a>(
        &'a self,
        plan: &'a Plan,
    ) -> LocalBoxFuture<'a, Result<Vec<Box<dyn Shelf>>, String>> {
        self.0.shelves(plan)
    }

    fn stray_letters<'a>(&'a self, plans: &'a [&Plan]) -> LocalBoxFuture<'a, Option<String>> {
        self.0.stray_letters(plans)
    }

    fn lock_letters<'a>(
        &'a self,
        plan: &'a Plan,
    ) -> LocalBoxFuture<'a, Result<Option<Lock>, String>> {
        self.0.lock_letters(plan)
    }

    fn sender(&self) -> Rc<dyn Sender> {
        Rc::new(Rigged(self.plain_sender(), self.1.clone()))
    }

    fn is_streamed<'a>(
        &'a self,
        destination: &'a str,
    ) -> LocalBoxFuture<'a, Result<Option<bool>, String>> {
        Box::pin(async {
            let answer = self.0.is_streamed(destination).await?;
            let stand_in = self.1.stand_in.as_ref();
            let has_stream = stand_in.is_some_and(|it| it.is_streamed(destination));
            Ok(answer.or(has_stream.then_some(true)))
        })
    }

    fn listen_for_stream(&self, destination: &str, is_likely: bool) {
        self.0.listen_for_stream(destination, is_likely);
    }

    fn close(&self) -> LocalBoxFuture<'_, ()> {
        self.0.close()
    }
}

/// With a store, a stopping app offers its copies to the outlet, timed by the virtual clock.
struct SavedAtShutdown;

impl CopyStore for SavedAtShutdown {
    fn record(&self, _: Vec<Change>) {}

    fn flush(&self, done: oneshot::Sender<()>) {
        let _ = done.send(());
    }
}

impl Sender for Rigged<Rc<dyn Sender>> {
    fn send(&self, batch: Vec<Outgoing>) -> LocalBoxFuture<'_, InFlight> {
        let rig = self.1.clone();
        let (mut accepted, mut fates) = (Vec::new(), Vec::new());
        for outgoing in batch {
            let fate = rig.faults.check_connection().and_then(|()| {
                if rig.faults.strikes(Fault::RefusedPublish, &outgoing.message) {
                    return Err("the test has refused it".to_owned());
                }
                Ok(outgoing.message.clone())
            });
            accepted.extend(fate.is_ok().then_some(outgoing));
            fates.push(fate);
        }
        Box::pin(async move {
            let InFlight(receipts) = self.0.send(accepted).await;
            let merge = receipts.map(move |receipts| {
                let mut receipts = receipts.into_iter();
                let confirm = |fate: Result<Message, String>| -> Result<Receipt, String> {
                    let message = fate?;
                    let receipt = receipts.next().ok_or("it got no receipt")??;
                    if !receipt.is_duplicate {
                        rig.record.published(rig.broker, message);
                    }
                    Ok(receipt)
                };
                fates.into_iter().map(confirm).collect()
            });
            InFlight(merge.boxed_local())
        })
    }

    fn request(&self, request: Message) -> LocalBoxFuture<'static, Result<Message, String>> {
        if let Err(cause) = self.1.faults.check_connection() {
            return Box::pin(async { Err(cause) });
        }
        self.1.record.published(self.1.broker, request.clone());
        self.0.request(request)
    }
}

impl Outlet for Rigged<(Rc<dyn Outlet>, Plan)> {
    fn store_letter<'a>(
        &'a self,
        letter: &'a DeadLetter,
    ) -> LocalBoxFuture<'a, Result<(), String>> {
        let Self((outlet, plan), rig) = self;
        Box::pin(async {
            rig.faults.check_connection()?;
            outlet.store_letter(letter).await?;
            rig.record.letter(letter);
            if let Some(destination) = &plan.dead_letter {
                let mut message = copies::letter_message(letter);
                message.subject = destination.as_str().into();
                rig.record.published(rig.broker, message);
            }
            Ok(())
        })
    }

    fn publish_copies<'a>(
        &'a self,
        copies: &'a [&Packed],
    ) -> LocalBoxFuture<'a, Result<(), String>> {
        let Self((outlet, plan), rig) = self;
        Box::pin(async move {
            rig.faults.check_connection()?;
            outlet.publish_copies(copies).await?;
            if let Some(route) = &plan.route {
                let name = route.retry_handler.as_ref().unwrap_or(&plan.name);
                for copy in copies {
                    rig.record.published(rig.broker, route.stamp(copy));
                    let twin = Delivery::of_copy(copy, 0);
                    if rig.faults.strikes_twice(&twin, false) {
                        rig.intakes.lock()[name].deliver(vec![twin].into());
                    }
                }
            }
            Ok(())
        })
    }

    fn offer_copies<'a>(
        &'a self,
        copies: &'a [(Duration, Packed)],
    ) -> LocalBoxFuture<'a, Vec<Taken>> {
        let Self((outlet, plan), rig) = self;
        let Some(stand_in) = &rig.stand_in else {
            return outlet.offer_copies(copies);
        };
        let timed = copies
            .iter()
            .map(|(wait, copy)| (after(Instant::now(), *wait), copy.clone()));
        let saved = &mut stand_in.storage.lock().copies;
        saved.entry(plan.name.clone()).or_default().extend(timed);
        Box::pin(async { vec![Taken::Saved; copies.len()] })
    }
}
