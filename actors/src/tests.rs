//! Actors that die. No public call can kill one, so these tests plant the fault themselves.

use std::{
    cell::{Cell, RefCell},
    future::pending,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use callboard_core::{
    Context, DeadLetter, Handle, HandlerOutcome, Message, Packed, Raw,
    broker::{
        BrokerFuture, CopyPublisher, DeadLetterStore, Delivery, Dispatcher, Feed, Instruction,
        KnownBroker, LetterCursor,
    },
    settle::Capabilities,
};
use futures_util::{StreamExt, future::LocalBoxFuture};
use parking_lot::Mutex;
use tokio::{task::LocalSet, time::sleep};

use crate::{
    consumer::{ErasedHandler, Instance, WorkerContext, erase},
    health::EventKind,
    mailbox::Call,
    settings::Settings,
    subscription::ReplyRoute,
    supervisor::{Config, Control, Mounted, Spec, Threads, supervise},
};

/// Delivers the payloads 0 to 4 as Core would.
struct FiveMessages(Rc<FlakyBroker>);

/// Panics on its first batch of copies.
#[derive(Default)]
struct FlakyBroker {
    has_panicked: Cell<bool>,
    published: RefCell<Vec<u8>>,
}

impl Feed for FiveMessages {
    fn capabilities(&self) -> Capabilities {
        Capabilities::FORGETS
    }

    fn copies(&self) -> Option<Rc<dyn CopyPublisher>> {
        Some(self.0.clone())
    }

    fn run(self: Box<Self>, mut dispatcher: Dispatcher) -> LocalBoxFuture<'static, ()> {
        Box::pin(async move {
            dispatcher.deliver(
                (0..5)
                    .map(|id| Delivery::new(Message::new("jobs", vec![id]), 0, 1))
                    .collect::<Vec<_>>(),
            );
            while !matches!(dispatcher.next_instruction().await, Instruction::Close) {}
        })
    }
}

impl DeadLetterStore for FlakyBroker {
    fn store<'a>(&'a self, _: &'a DeadLetter) -> BrokerFuture<'a, ()> {
        Box::pin(pending())
    }

    fn read(&self) -> BrokerFuture<'_, Vec<Box<dyn LetterCursor>>> {
        Box::pin(pending())
    }
}

impl CopyPublisher for FlakyBroker {
    fn broker(&self) -> Option<Arc<dyn KnownBroker>> {
        None
    }

    fn publish<'a>(&'a self, copies: &'a [&Packed]) -> BrokerFuture<'a, ()> {
        assert!(self.has_panicked.replace(true), "planted");
        self.published
            .borrow_mut()
            .extend(copies.iter().map(|copy| copy.unpack().payload[0]));
        Box::pin(async { Ok(()) })
    }
}

struct Noting(Arc<Mutex<Vec<u8>>>, HandlerOutcome);

impl Handle<Raw> for Noting {
    async fn handle(&self, raw: &Raw, _: &(), _: &mut Context<'_>) -> Result<(), HandlerOutcome> {
        self.0.lock().push(raw[0]);
        Err(self.1.clone())
    }
}

/// Its first worker takes a message, and then panics outside any guard.
struct Fatal(AtomicBool, Arc<dyn ErasedHandler>);

impl ErasedHandler for Fatal {
    fn worker(
        self: Arc<Self>,
        worker: Rc<WorkerContext>,
        call: Call,
        switch: Option<Rc<crate::consumer::KindSwitch>>,
    ) -> LocalBoxFuture<'static, ()> {
        assert!(self.0.swap(true, Relaxed), "planted");
        self.1.clone().worker(worker, call, switch)
    }
}

/// Runs the handler for a minute of virtual time, and returns the actors that were replaced.
async fn replaced(handler: Arc<dyn ErasedHandler>, broker: Rc<FlakyBroker>) -> Vec<&'static str> {
    let run = async {
        let cleanup = Box::pin(async { Ok(()) });
        let config = Config {
            tasks: Default::default(),
            threads: Threads::local(),
            shutdown_timeout: Duration::ZERO,
            observer: None,
            cleanup,
        };
        let feed = Box::new(FiveMessages(broker.clone()));
        let spec = Spec {
            tasks: Default::default(),
            app: "test".into(),
            name: "jobs".into(),
            source: "jobs".into(),
            stream: None,
            parameters: Default::default(),
            settings: Settings::default(),
            handler,
            store: None,
            router: Arc::default(),
            replies: ReplyRoute {
                address: None,
                broker: 0,
                has_requesters: true,
                id_prefix: String::new(),
            },
        };
        let children = supervise(config);
        children
            .add(vec![Mounted {
                spec,
                feed,
                letters: broker,
                membership: None,
                is_listed: true,
            }])
            .await;
        let control: Control = children.control;
        sleep(Duration::from_secs(60)).await;
        control.begin_shutdown();
        control.events().collect::<Vec<_>>().await
    };
    let events = LocalSet::new().run_until(run).await.into_iter();
    let actors = events.filter_map(|event| match event.kind {
        EventKind::Restarted { actor } => Some(actor),
        _ => None,
    });
    actors.collect()
}

#[tokio::test(start_paused = true)]
async fn a_dead_consumer_is_replaced_and_loses_no_delivery() {
    let seen = Arc::<Mutex<_>>::default();
    let handler = erase(
        Instance::kept(Noting(seen.clone(), HandlerOutcome::ack())),
        Arc::new(()),
    );
    assert_eq!(
        replaced(
            Arc::new(Fatal(AtomicBool::new(false), handler)),
            Rc::default()
        )
        .await,
        ["consumer"]
    );
    assert_eq!(*seen.lock(), [0, 1, 2, 3, 4]);
}

#[tokio::test(start_paused = true)]
async fn a_dead_timer_is_replaced_and_loses_no_copy() {
    let broker = Rc::<FlakyBroker>::default();
    // Only one retry of each falls due within the minute.
    let seen = Arc::<Mutex<_>>::default();
    let handler = Noting(
        seen.clone(),
        HandlerOutcome::retry_after(Duration::from_secs(40)),
    );
    assert_eq!(
        replaced(erase(Instance::kept(handler), Arc::new(())), broker.clone()).await,
        ["timer"]
    );
    assert_eq!(*broker.published.borrow(), [0, 1, 2, 3, 4]);
    assert_eq!(*seen.lock(), [0, 1, 2, 3, 4].repeat(2));
}
