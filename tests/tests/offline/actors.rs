//! Users' actors as handlers.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use actix::{
    fut::ready,
    prelude::{Actor, ActorContext, ActorFutureExt, AsyncContext, Handler, ResponseFuture},
};
use callboard::{Outcome, actor, actor_pool, prelude::*, recipient};
use callboard_tests::{Job, Step, Step::*, cause, health, ms};

use crate::{engine, test_app};

/// Rejects each message with its own number, so that a test can see who had it.
struct Numbered(u32);

impl Actor for Numbered {
    type Context = actix::Context<Self>;
}

impl Handler<Incoming<Job>> for Numbered {
    type Result = ResponseFuture<Result<(), HandlerOutcome>>;

    fn handle(&mut self, job: Incoming<Job>, ctx: &mut Self::Context) -> Self::Result {
        let (number, step) = (self.0, job.payload.steps[0]);
        match step {
            Panic => panic!("scripted panic"),
            Drop => ctx.stop(),
            _ => {}
        }
        Box::pin(async move {
            tokio::time::sleep(ms(if step == Hang { 3_600_000 } else { 10 })).await;
            Err(HandlerOutcome::reject(number))
        })
    }
}

fn numbering() -> impl Fn(&()) -> Numbered + Send + Sync {
    let made = Arc::new(AtomicU32::new(0));
    move |()| Numbered(made.fetch_add(1, Relaxed))
}

#[tokio::test]
async fn an_actor_that_panics_hangs_or_stops_is_replaced() {
    let app = test_app(|b| {
        _ = b
            .include(actor("jobs", numbering()).build())
            .workers(3)
            .timeout(ms(1000))
            .max_attempts(1)
    })
    .await;
    let steps: [Step; 7] = [Ack, Panic, Ack, Hang, Ack, Drop, Ack];
    for step in steps {
        app.publish_raw("jobs", Job::bytes(0, &[step])).await;
        app.advance(ms(1000)).await;
    }
    let by = |number: u32| Outcome::Rejected(number.to_string());
    let expected = [
        by(0),
        Outcome::Panicked("scripted panic".into()),
        by(1),
        Outcome::TimedOut(ms(1000)),
        by(2),
        by(2),
        by(3),
    ];
    app.subscription("Numbered").assert_outcomes(&expected);
}

#[tokio::test]
async fn the_wait_for_a_busy_actor_is_outside_the_time_limit() {
    let app = test_app(|b| {
        let mount = b.include(actor("jobs", numbering()).build());
        mount.workers(3).timeout(ms(1000)).max_attempts(1);
    })
    .await;
    for step in [Hang, Hang, Ack] {
        app.publish_raw("jobs", Job::bytes(0, &[step])).await;
    }
    app.advance(ms(3000)).await;
    let (late, third) = (Outcome::TimedOut(ms(1000)), Outcome::Rejected("2".into()));
    app.subscription("Numbered")
        .assert_outcomes(&[late.clone(), late, third]);
}

#[tokio::test]
async fn a_pool_works_side_by_side_and_keeps_each_key_on_one_actor() {
    let app = test_app(|b| {
        b.include(actor_pool("jobs", 4, numbering()).build())
            .name("free");
        b.include(actor_pool("jobs", 4, numbering()).build())
            .name("keyed")
            .by_key_of(|job: &Job| job.id);
    })
    .await;
    for index in 0..200 {
        app.publish_raw("jobs", Job::bytes(index % 50, &[Ack]))
            .await;
    }
    app.advance(ms(500)).await;
    app.subscription("free").assert_called(200);
    app.advance(ms(2000)).await;

    let calls = app.subscription("keyed");
    let mut homes: Vec<_> = calls
        .payloads::<Job>()
        .iter()
        .zip(calls.iter())
        .map(|(job, call)| (job.id, call.outcome.error()))
        .collect();
    homes.sort();
    homes.dedup();
    assert_eq!((calls.len(), homes.len()), (200, 50));
    assert!(homes.iter().any(|(_, home)| *home != homes[0].1));
}

/// Answers at once with how many messages it has had.
#[derive(Default)]
struct Counter(u32);

impl Actor for Counter {
    type Context = actix::Context<Self>;
}

impl Handler<Incoming<Job>> for Counter {
    type Result = Result<(), HandlerOutcome>;

    fn handle(&mut self, job: Incoming<Job>, ctx: &mut Self::Context) -> Self::Result {
        self.0 += 1;
        match job.payload.steps[0] {
            Panic => panic!("scripted panic"),
            PanicLater => _ = ctx.spawn(ready(()).map(|(), _, _| panic!("after the answer"))),
            Drop => ctx.stop(),
            _ => {}
        }
        Err(HandlerOutcome::reject(self.0))
    }
}

#[tokio::test]
async fn an_actor_that_answers_at_once_is_replaced_too_whichever_thread_calls_it() {
    // From another thread, the next message could reach an actor that has answered and is ending.
    let alone = ([Ack, Drop, Ack, Panic, Ack, PanicLater], [1, 2, 1, 0, 1, 2]);
    let spread = ([Ack, Ack, Panic, Ack, Panic, Panic], [1, 2, 0, 1, 0, 0]);
    for (threads, (steps, expected)) in [(1, alone), (3, spread)] {
        let broker = MemoryBroker::new();
        let app = engine().with_broker(broker.clone(), |b| {
            let counter = b.include(actor("jobs", |()| Counter::default()).build());
            counter.threads(threads).max_attempts(1);
        });
        let app = app.start().await.unwrap();
        for (step, count) in steps.repeat(3).into_iter().zip(1..) {
            broker.publish("jobs", Job::bytes(0, &[step])).unwrap();
            health(&app, |it| it.counts.dead_lettered == count).await;
        }
        let letters = broker.dead_letters().into_iter();
        let said = letters.map(|it| it.error.parse().unwrap_or(0));
        assert_eq!(
            Vec::from_iter(said),
            expected.repeat(3),
            "{threads} threads"
        );
    }
}

#[test]
fn the_host_s_actor_is_a_target_and_health_names_its_death() {
    actix::System::new().block_on(async {
        let (broker, target) = (MemoryBroker::new(), Numbered(7).start());
        let app = engine().with_broker(broker.clone(), |b| {
            _ = b.include(recipient("jobs", target.recipient()).build())
        });
        let app = app.start().await.unwrap();
        broker.publish("jobs", Job::bytes(0, &[Drop])).unwrap();
        cause(&app, "only the host can start another").await;
        broker.publish("jobs", Job::bytes(1, &[Ack])).unwrap();
        health(&app, |it| {
            it.counts.retried >= 1 && it.counts.dead_lettered == 1
        })
        .await;
        assert_eq!(broker.dead_letters()[0].error, "7");
    });
}
