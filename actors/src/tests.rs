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
    Context, DeadLetter, Handle, HandlerOutcome, Message, Packed, Publisher, Raw,
    settle::Abilities,
    transport::{Delivery, Feed, Order, Outlet, Port},
};
use futures_util::{StreamExt, future::LocalBoxFuture};
use parking_lot::Mutex;
use tokio::{task::LocalSet, time::sleep};

use crate::{
    Config, Control, EventKind, Instance, Job, Mounted, ReplyRoute, Settings, Spec, Threads,
    crew::Crew, job, mailbox::Call, supervise,
};

/// Delivers the payloads 0 to 4 as Core would.
struct FiveMessages(Rc<FlakyOutlet>);

/// Panics on its first batch of copies.
#[derive(Default)]
struct FlakyOutlet {
    has_panicked: Cell<bool>,
    published: RefCell<Vec<u8>>,
}

impl Feed for FiveMessages {
    fn abilities(&self) -> Abilities {
        Abilities::FORGETS
    }

    fn outlet(&self) -> Rc<dyn Outlet> {
        self.0.clone()
    }

    fn run(self: Box<Self>, mut port: Port) -> LocalBoxFuture<'static, ()> {
        Box::pin(async move {
            port.deliver(
                (0..5)
                    .map(|id| Delivery::new(Message::new("jobs", vec![id]), 0, 1))
                    .collect::<Vec<_>>(),
            );
            while !matches!(port.next_order().await, Order::Close) {}
        })
    }
}

impl Outlet for FlakyOutlet {
    fn store_letter<'a>(&'a self, _: &'a DeadLetter) -> LocalBoxFuture<'a, Result<(), String>> {
        Box::pin(pending())
    }

    fn publish_copies<'a>(
        &'a self,
        copies: &'a [&Packed],
    ) -> LocalBoxFuture<'a, Result<(), String>> {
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
struct Fatal(AtomicBool, Arc<dyn Job>);

impl Job for Fatal {
    fn worker(self: Arc<Self>, crew: Rc<Crew>, call: Call) -> LocalBoxFuture<'static, ()> {
        assert!(self.0.swap(true, Relaxed), "planted");
        self.1.clone().worker(crew, call)
    }
}

/// Runs the job for a minute of virtual time, and returns the actors that were replaced.
async fn replaced(job: Arc<dyn Job>, outlet: Rc<FlakyOutlet>) -> Vec<&'static str> {
    let run = async {
        let cleanup = Box::pin(async { Ok(()) });
        let config = Config {
            threads: Threads::local(),
            shutdown_timeout: Duration::ZERO,
            observer: None,
            cleanup,
        };
        let feed = Box::new(FiveMessages(outlet));
        let spec = Spec {
            app: "test".into(),
            name: "jobs".into(),
            source: "jobs".into(),
            stream: None,
            settings: Settings::default(),
            job,
            store: None,
            retry_handler: None,
            publisher: Publisher::new(Arc::default(), 0, None, None),
            replies: ReplyRoute {
                address: None,
                broker: 0,
                id_prefix: String::new(),
            },
        };
        let control: Control = supervise(config, vec![Mounted { spec, feed }]);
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
    let job = job(
        Instance::kept(Noting(seen.clone(), HandlerOutcome::ack())),
        Arc::new(()),
    );
    assert_eq!(
        replaced(Arc::new(Fatal(AtomicBool::new(false), job)), Rc::default()).await,
        ["consumer"]
    );
    assert_eq!(*seen.lock(), [0, 1, 2, 3, 4]);
}

#[tokio::test(start_paused = true)]
async fn a_dead_timer_is_replaced_and_loses_no_copy() {
    let outlet = Rc::<FlakyOutlet>::default();
    // Only one retry of each falls due within the minute.
    let seen = Arc::<Mutex<_>>::default();
    let handler = Noting(
        seen.clone(),
        HandlerOutcome::retry_after(Duration::from_secs(40)),
    );
    assert_eq!(
        replaced(job(Instance::kept(handler), Arc::new(())), outlet.clone()).await,
        ["timer"]
    );
    assert_eq!(*outlet.published.borrow(), [0, 1, 2, 3, 4]);
    assert_eq!(*seen.lock(), [0, 1, 2, 3, 4].repeat(2));
}
