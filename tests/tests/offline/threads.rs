//! Threads that block, stop or are no longer needed.

use std::{
    cell::RefCell,
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use callboard::{Mount, actix, actor, prelude::*};
use callboard_tests::{
    Job, Scripted,
    Step::{Block, Gate},
    assert_mentions, cause, eventually, health, ms,
};
use parking_lot::Mutex;
use tokio::{sync::watch, time::sleep};

use crate::engine;

/// Blocks where its payload says, until it is released.
#[derive(Clone, Default)]
struct Blocker {
    is_released: Arc<AtomicBool>,
    gate: watch::Sender<bool>,
    began: Arc<AtomicUsize>,
    ended: Arc<Mutex<Vec<String>>>,
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl Blocker {
    fn block_if(&self, is_wanted: bool) {
        while is_wanted && !self.is_released.load(SeqCst) {
            thread::sleep(ms(2));
        }
    }

    fn release(&self) {
        self.is_released.store(true, SeqCst);
    }
}

impl Handle<String> for Blocker {
    async fn handle(
        &self,
        what: &String,
        _: &(),
        _: &mut Context<'_>,
    ) -> Result<(), HandlerOutcome> {
        self.began.fetch_add(1, SeqCst);
        let _dropped = OnDrop(|| self.block_if(what == "drop"));
        self.block_if(what == "handler");
        let blocker = self.clone();
        match &**what {
            "wait" => drop(self.gate.subscribe().wait_for(|open| *open).await),
            "task" => tokio::spawn(async move { blocker.block_if(true) })
                .await
                .unwrap(),
            "system" => actix::System::current().stop(),
            "arbiter" => _ = actix::Arbiter::current().stop(),
            "always" => {
                actix::Arbiter::current().stop();
                pending().await
            }
            _ => {}
        }
        self.ended.lock().push(what.clone());
        Ok(())
    }
}

impl Middleware for Blocker {
    async fn handle(&self, ctx: &Context<'_>, next: Next<'_>) -> HandlerOutcome {
        self.block_if(ctx.subject() == "jobs.layer");
        next.run().await
    }
}

async fn start(mount: impl FnOnce(&mut Mounts)) -> (MemoryBroker, RunningApp) {
    let broker = MemoryBroker::new();
    let app = engine().with_broker(broker.clone(), mount);
    (broker, app.start().await.unwrap())
}

async fn run(blocker: &Blocker, configure: impl FnOnce(&mut Mount)) -> (MemoryBroker, RunningApp) {
    start(|b| configure(b.include(subscriber::<_, String>("jobs.*", blocker.clone()).build())))
        .await
}

fn send(broker: &MemoryBroker, what: &str) {
    broker
        .publish(&format!("jobs.{what}"), format!("{what:?}"))
        .unwrap();
}

fn letters(broker: &MemoryBroker) -> Vec<String> {
    let letters = broker.dead_letters().into_iter();
    letters.map(|it| it.message.subject.to_string()).collect()
}

async fn reaches(count: &AtomicUsize, wanted: usize) {
    eventually(async || match count.load(SeqCst) {
        now if now >= wanted => Ok(()),
        now => Err(format!("{now} of {wanted}")),
    })
    .await;
}

async fn only_the_culprit_pays(place: &str) {
    let blocker = Blocker::default();
    let (broker, app) = run(&blocker, |mount| {
        let keyed = blocker.clone();
        mount
            .workers(8)
            .max_attempts(1)
            .timeout(ms(8000))
            .layer(blocker.clone());
        mount.by_key_of(move |what: &String| {
            keyed.block_if(what == "key");
            fastrand::u64(..)
        });
    })
    .await;
    (0..3).for_each(|_| send(&broker, "wait"));
    reaches(&blocker.began, 3).await;
    send(&broker, place);
    health(&app, |it| it.counts.restarts > 0).await;
    blocker.gate.send_replace(true);
    health(&app, |it| {
        it.counts.acked == 3 && it.counts.dead_lettered == 1
    })
    .await;
    assert_eq!(letters(&broker), [format!("jobs.{place}")]);
    cause(&app, &format!("`jobs.{place}`")).await;

    blocker.release();
    let health = health(&app, |it| it.causes.is_empty()).await;
    assert_eq!((health.counts.acked, health.counts.failures), (3, 1));
    // The originals were woken too, and would have ended by now.
    assert_eq!(
        blocker
            .ended
            .lock()
            .iter()
            .filter(|it| *it == "wait")
            .count(),
        3
    );
}

#[tokio::test]
async fn wherever_a_message_blocks_it_alone_pays_and_the_originals_are_cancelled() {
    let places = ["handler", "layer", "drop", "key", "task"];
    futures_util::future::join_all(places.map(only_the_culprit_pays)).await;
}

#[tokio::test]
async fn a_short_block_runs_nothing_again() {
    let handler = Scripted::default();
    let (broker, app) = start(|b| _ = b.include(handler.on("jobs")).workers(2)).await;
    broker.publish("jobs", Job::bytes(0, &[Gate])).unwrap();
    broker
        .publish("jobs", Job::bytes(1, &[Block(1500)]))
        .unwrap();
    health(&app, |it| it.counts.acked == 1).await;
    handler.open_gate();
    let health = health(&app, |it| it.counts.acked == 2).await;
    assert_eq!((handler.ids(), health.counts.restarts), (vec![0, 1], 0));
}

#[tokio::test]
async fn another_subscription_leaves_a_blocked_thread() {
    let (blocker, other) = (Blocker::default(), Scripted::default());
    let count = thread::available_parallelism().unwrap().get().max(16);
    let (broker, app) = start(|b| {
        b.include(subscriber::<_, String>("jobs.*", blocker.clone()).build());
        for index in 1..=count {
            b.include(other.on(&*format!("other.{index}")))
                .name(format!("other-{index}"));
        }
    })
    .await;
    send(&broker, "handler");
    reaches(&blocker.began, 1).await;
    broker
        .publish(&format!("other.{count}"), Job::bytes(1, &[]))
        .unwrap();
    other.wait_for(1).await;
    assert_mentions(cause(&app, "was replaced").await, &["`jobs.handler`"]);
    blocker.release();
}

#[tokio::test]
async fn lost_threads_show_and_are_replaced_up_to_a_bound_where_liveness_fails() {
    let blocker = Blocker::default();
    let (broker, app) = run(&blocker, |it| {
        _ = it.threads(4).timeout(ms(200)).max_attempts(1)
    })
    .await;
    (0..3).for_each(|_| send(&broker, "handler"));
    assert_mentions(cause(&app, "3 threads").await, &["`jobs.handler`"]);
    (0..16).for_each(|_| send(&broker, "handler"));
    cause(&app, "19 threads").await;
    assert!(app.health().is_live());
    (0..5).for_each(|_| send(&broker, "handler"));
    cause(&app, "thread has been blocked").await;
    let at_bound = health(&app, |it| it.counts.timeouts == 24).await;
    assert_eq!((at_bound.is_live, at_bound.counts.restarts), (false, 20));

    blocker.release();
    send(&broker, "good");
    health(&app, |it| {
        it.is_live && it.causes.is_empty() && it.counts.acked == 1
    })
    .await;
}

impl Handle<[String]> for Blocker {
    async fn handle(
        &self,
        all: &[String],
        _: &(),
        _: &mut Context<'_>,
    ) -> Result<(), HandlerOutcome> {
        self.block_if(all.iter().any(|it| it == "handler"));
        Ok(())
    }
}

#[tokio::test]
async fn of_a_batch_that_blocks_only_the_culprit_pays() {
    let blocker = Blocker::default();
    let (broker, app) = start(|b| {
        let mount = b.include(subscriber::<_, [String]>("jobs.*", blocker.clone()).build());
        mount
            .batch(3)
            .batch_wait(ms(60_000))
            .timeout(ms(300))
            .max_attempts(1);
    })
    .await;
    ["a", "handler", "b"]
        .iter()
        .for_each(|what| send(&broker, what));
    health(&app, |it| {
        it.counts.acked == 2 && it.counts.dead_lettered == 1
    })
    .await;
    assert_eq!(letters(&broker), ["jobs.handler"]);
    blocker.release();
}

impl actix::Actor for Blocker {
    type Context = actix::Context<Self>;
}

impl actix::Handler<Incoming<String>> for Blocker {
    type Result = Result<(), HandlerOutcome>;

    fn handle(&mut self, what: Incoming<String>, _: &mut Self::Context) -> Self::Result {
        self.block_if(what.payload == "handler");
        Ok(())
    }
}

#[tokio::test]
async fn an_actor_that_blocks_is_replaced() {
    let blocker = Blocker::default();
    let original = blocker.clone();
    let (broker, app) = start(|b| {
        let mount = b.include(actor("jobs.*", move |()| original.clone()).build());
        mount.timeout(ms(1000)).max_attempts(1);
    })
    .await;
    ["handler", "a", "b"]
        .iter()
        .for_each(|what| send(&broker, what));
    health(&app, |it| {
        it.counts.acked == 2 && it.counts.dead_lettered == 1
    })
    .await;
    assert_mentions(cause(&app, "was replaced").await, &["`jobs.handler`"]);
    blocker.release();
}

#[tokio::test]
async fn a_factory_that_blocks_holds_up_no_later_message() {
    let (blocker, made) = (Blocker::default(), AtomicUsize::new(0));
    let original = blocker.clone();
    let factory = move || {
        original.block_if(made.fetch_add(1, SeqCst) == 0);
        original.clone()
    };
    let (broker, app) = start(|b| {
        let mount = b.include(subscriber_from::<_, String>("jobs.*", factory).build());
        mount.timeout(ms(2000)).max_attempts(1);
    })
    .await;
    ["a", "b"].iter().for_each(|what| send(&broker, what));
    health(&app, |it| {
        it.counts.acked == 1 && it.counts.dead_lettered == 1
    })
    .await;
    assert_eq!(letters(&broker), ["jobs.a"]);
    blocker.release();
}

#[tokio::test]
async fn a_stopped_arbiter_is_replaced_and_repeated_deaths_show() {
    let blocker = Blocker::default();
    let (broker, app) = run(&blocker, |_| {}).await;
    for (what, round) in ["system", "arbiter"].into_iter().zip(1..) {
        send(&broker, what);
        health(&app, |it| it.counts.restarts == round).await;
        send(&broker, "good");
        health(&app, |it| it.counts.acked == round * 2).await;
    }
    send(&broker, "always");
    assert_mentions(cause(&app, "times in a row").await, &["consumer"]);
}

/// Is heavy enough to bring in a helper, and spawns one task on its thread.
#[derive(Clone, Default)]
struct Heavy {
    helpers: Arc<AtomicUsize>,
    tasks_done: Arc<AtomicUsize>,
    threads_ended: Arc<AtomicUsize>,
}

type AtExit = OnDrop<Box<dyn FnMut()>>;

thread_local!(static AT_EXIT: RefCell<Option<AtExit>> = const { RefCell::new(None) });

impl Handle<Raw> for Heavy {
    async fn handle(&self, _: &Raw, _: &(), _: &mut Context<'_>) -> Result<(), HandlerOutcome> {
        thread::sleep(ms(1));
        let is_helper = thread::current().name().unwrap().contains('.');
        if is_helper && AT_EXIT.with_borrow(Option::is_none) {
            let (ended, done) = (self.threads_ended.clone(), self.tasks_done.clone());
            AT_EXIT.set(Some(OnDrop(Box::new(move || {
                _ = ended.fetch_add(1, SeqCst)
            }))));
            tokio::spawn(async move {
                // Longer than a helper stays idle.
                sleep(ms(8000)).await;
                done.fetch_add(1, SeqCst);
            });
            self.helpers.fetch_add(1, SeqCst);
        }
        Ok(())
    }
}

#[tokio::test]
async fn a_helper_thread_ends_once_idle_and_after_its_tasks() {
    let heavy = Heavy::default();
    let helpers = usize::from(thread::available_parallelism().unwrap().get() > 1);
    let (broker, app) = start(|b| {
        _ = b
            .include(subscriber("jobs", heavy.clone()).build())
            .workers(2)
    })
    .await;
    (0..1000).for_each(|_| broker.publish("jobs", "").unwrap());
    reaches(&heavy.threads_ended, helpers).await;
    let health = health(&app, |it| it.counts.acked == 1000).await;
    assert_eq!(
        (heavy.helpers.load(SeqCst), heavy.tasks_done.load(SeqCst)),
        (helpers, helpers)
    );
    assert_eq!(health.counts.restarts, 0);
}
