//! Rate limits, breakers and self-tuning, on virtual time.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use callboard::{Status, prelude::*};
use callboard_tests::{Job, Scripted, Server, Step::*, ms};
use tokio::{sync::Semaphore, time::sleep};

use crate::test_app;

#[tokio::test]
async fn a_rate_limit_is_exact_withholds_demand_and_saves_up_no_burst() {
    let handler = Scripted::default();
    let app = test_app(|b| {
        _ = b
            .include(handler.on(Server::jobs()))
            .workers(4)
            .rate_limit(10, ms(1000))
    })
    .await;
    app.advance(ms(60_000)).await;
    for id in 0..100 {
        app.publish_raw("jobs", Job::bytes(id, &[])).await;
    }
    app.advance(ms(4999)).await;
    assert_eq!(handler.count(), 50);
    assert!(app.health().subscriptions[0].queued <= 10);
}

#[tokio::test]
async fn a_breaker_trips_promptly_after_many_successes_and_never_on_bad_input() {
    let breaker = CircuitBreaker::new(5, ms(1000));
    let app = test_app(|b| {
        _ = b
            .include(Scripted::default().on("jobs"))
            .circuit_breaker(breaker)
            .backoff(ms(3_600_000))
    })
    .await;
    let publish = async |count, payload: bytes::Bytes| {
        for _ in 0..count {
            app.publish_raw("jobs", payload.clone()).await;
        }
        app.health().subscriptions.remove(0)
    };
    assert_eq!(publish(50, "not json".into()).await.status, Status::Idle);
    publish(10_000, Job::bytes(0, &[])).await;
    let health = publish(20, Job::bytes(0, &[Fail])).await;
    assert_eq!(
        (health.counts.failures, health.queued, health.status),
        (5, 15, Status::Paused)
    );
}

/// Serves `capacity` calls at once in 20 ms each, and makes the others queue.
#[derive(Clone)]
struct Dependency {
    capacity: Arc<Semaphore>,
    served: Arc<AtomicUsize>,
    /// The sum, over served calls, of the calls that were in the dependency.
    crowding: Arc<AtomicUsize>,
    inside: Arc<AtomicUsize>,
}

impl Handle<Raw> for Dependency {
    async fn handle(&self, _: &Raw, _: &(), _: &mut Context<'_>) -> Result<(), HandlerOutcome> {
        self.inside.fetch_add(1, Relaxed);
        let _turn = self.capacity.acquire().await;
        sleep(ms(15 + fastrand::u64(..11))).await;
        self.served.fetch_add(1, Relaxed);
        self.crowding
            .fetch_add(self.inside.fetch_sub(1, Relaxed), Relaxed);
        Ok(())
    }
}

#[tokio::test]
async fn workers_auto_follows_a_capacity_that_changes() {
    fastrand::seed(7);
    let dependency = Dependency {
        capacity: Arc::new(Semaphore::new(0)),
        served: Arc::default(),
        crowding: Arc::default(),
        inside: Arc::default(),
    };
    let broker = MemoryBroker::new();
    let app = crate::engine().with_broker(broker.clone(), |b| {
        _ = b
            .include(subscriber("jobs", dependency.clone()).build())
            .workers_auto(1..=500)
    });
    let app = callboard::testing::TestApp::start(app).await.unwrap();
    (0..400_000).for_each(|_| broker.publish("jobs", "").unwrap());

    let mut current = 0;
    for capacity in [40_usize, 8, 120, 3] {
        dependency
            .capacity
            .add_permits(capacity.saturating_sub(current));
        let (permits, excess) = (
            dependency.capacity.clone(),
            current.saturating_sub(capacity) as u32,
        );
        tokio::spawn(async move { permits.acquire_many(excess).await.unwrap().forget() });
        current = capacity;
        app.advance(ms(10_000)).await;

        dependency.served.store(0, Relaxed);
        dependency.crowding.store(0, Relaxed);
        app.advance(ms(5000)).await;
        let (served, best) = (dependency.served.load(Relaxed), capacity * 5000 / 20);
        let crowd = dependency.crowding.load(Relaxed) as f64 / served as f64;
        println!("capacity {capacity}: {served} of {best}, with {crowd:.1} at once");
        assert!(
            served * 10 >= best * 9,
            "capacity {capacity}: {served} of {best}"
        );
        assert!(
            crowd <= capacity as f64 * 1.5,
            "capacity {capacity}: {crowd} at once"
        );
    }
}

#[tokio::test]
async fn a_busy_key_does_not_starve_a_quiet_one() {
    let handler = Scripted::default();
    let app = test_app(|b| _ = b.include(handler.on("jobs")).by_key_of(|job: &Job| job.id)).await;
    for id in [1, 1, 1, 2].into_iter().chain([1; 100]) {
        app.publish_raw("jobs", Job::bytes(id, &[Sleep(10)])).await;
        app.advance(ms(1)).await;
    }
    assert_eq!(handler.ids()[..5], [1, 1, 1, 2, 1]);
}

#[subscriber("jobs")]
async fn all_at_once(_: &[Job]) {}

#[tokio::test]
async fn a_batch_is_no_larger_than_the_rate_allows() {
    let app = test_app(|b| _ = b.include(all_at_once).rate_limit(10, ms(1000))).await;
    for id in 0..300 {
        app.publish_raw("jobs", Job::bytes(id, &[])).await;
    }
    for handled in [10, 20] {
        app.advance(ms(990)).await;
        assert_eq!(app.health().subscriptions[0].counts.acked, handled);
    }
}

#[tokio::test]
async fn a_batch_with_few_keys_does_not_wait_while_they_have_a_backlog() {
    let app = test_app(|b| {
        _ = b
            .include(all_at_once)
            .by_key()
            .batch(16)
            .batch_wait(ms(100))
    })
    .await;
    for id in 0..500 {
        app.publish_raw("jobs", Job::bytes(id, &[])).await;
        app.advance(ms(20)).await;
    }
    assert!(app.health().subscriptions[0].counts.acked >= 500 - 16);
}
