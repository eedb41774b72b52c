//! Keys, batches, limits and actors work the same on every broker.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use callboard::{Status, actor, prelude::*};
use parking_lot::Mutex;

use crate::{Job, Scripted, Step, Step::*, World, ms};

async fn send_keyed(world: &impl World, key: &str, id: u64, steps: &[Step]) {
    world.publish(&[("Key", key)], Job::bytes(id, steps)).await;
}

pub async fn a_key_waits_for_its_retry_and_other_keys_do_not<W: World>() {
    let handler = Scripted::default();
    let world = W::start(&handler, |mount| {
        _ = mount.by_header("key").workers(4).max_attempts(2)
    })
    .await;
    send_keyed(&world, "a", 1, &[RetryAfter(1500), Ack]).await;
    send_keyed(&world, "a", 2, &[]).await;
    send_keyed(&world, "b", 3, &[]).await;
    world.until(|it| it.counts.acked == 3).await;
    // One reading takes the mailbox before the counts, so it can be older than they are.
    let health = world.until(|_| true).await;
    assert_eq!(handler.calls(), [(1, 1), (3, 1), (1, 2), (2, 1)]);
    assert_eq!((health.counts.order_breaks, health.parked), (0, 0));
}

pub async fn keys_stay_in_order_through_failures_at_full_concurrency<W: World>() {
    let handler = Scripted::default();
    let configure = |mount: &mut callboard::Mount| {
        _ = mount
            .by_key_of(|job: &Job| job.id % 7)
            .workers(5)
            .backoff(ms(5))
            .max_attempts(3)
    };
    let world = W::start(&handler, configure).await;
    let scripts: [&[Step]; 6] = [
        &[],
        &[Sleep(3)],
        &[Fail, Ack],
        &[PanicLater, RetryAfter(9), Ack],
        &[Fail],
        &[Reject],
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for id in 0..150 {
        world.send(id, scripts[random.usize(..6)]).await;
    }
    let health = world
        .until(|it| it.counts.acked + it.counts.dead_lettered == 150)
        .await;
    for key in 0..7 {
        let calls: Vec<_> = handler
            .calls()
            .into_iter()
            .filter(|(id, _)| id % 7 == key)
            .collect();
        assert!(calls.is_sorted(), "{calls:?}");
    }
    assert_eq!(health.counts.order_breaks, 0);
}

pub async fn a_full_park_does_not_block_the_retry_that_it_waits_for<W: World>() {
    let handler = Scripted::default();
    let world = W::start(&handler, |mount| {
        _ = mount.by_header("key").mailbox_bytes(4000)
    })
    .await;
    send_keyed(&world, "a", 0, &[RetryAfter(2000), RetryAfter(100), Ack]).await;
    world.until(|it| it.counts.retried == 1).await;
    for id in 1..40 {
        send_keyed(&world, "a", id, &[]).await;
    }
    let health = world
        .until(|it| it.counts.acked + it.counts.dropped == 40)
        .await;
    assert_eq!(handler.calls()[..4], [(0, 1), (0, 2), (0, 3), (1, 1)]);
    assert!(handler.ids().is_sorted() && health.counts.order_breaks == 0);
}

pub async fn a_waiting_key_leaves_the_mailbox_s_length_to_other_keys<W: World>() {
    let handler = Scripted::default();
    let world = W::start(&handler, |mount| _ = mount.by_header("key").mailbox(5)).await;
    send_keyed(&world, "a", 0, &[RetryAfter(3_600_000)]).await;
    world.until(|it| it.counts.retried == 1).await;
    for id in 1..=30 {
        send_keyed(&world, "a", id, &[]).await;
        world.until(|it| it.parked as u64 == id).await;
    }
    send_keyed(&world, "b", 31, &[]).await;
    world.until(|it| it.counts.acked == 1).await;
    assert_eq!(handler.ids(), [0, 31]);
}

pub async fn health_names_the_message_that_a_full_mailbox_waits_for<W: World>() {
    let handler = Scripted::default();
    let world = W::start(&handler, |it| _ = it.by_header("key").mailbox_bytes(4000)).await;
    send_keyed(&world, "a", 0, &[RetryAfter(3_600_000)]).await;
    for id in 1..60 {
        send_keyed(&world, "a", id, &[]).await;
    }
    let names =
        |cause: &String| cause.contains("has been retried") && cause.contains("every other key");
    let health = world.until(|it| it.causes.iter().any(names)).await;
    assert!(health.parked < 59 && handler.ids() == [0], "{health:?}");
}

/// Notes the ids of each batch, and gives each element the outcome of its script.
#[derive(Clone, Default)]
struct Batches(Arc<Mutex<Vec<Vec<u64>>>>);

impl Handle<[Job]> for Batches {
    async fn handle(
        &self,
        jobs: &[Job],
        _: &(),
        ctx: &mut Context<'_>,
    ) -> Result<(), HandlerOutcome> {
        self.0.lock().push(jobs.iter().map(|job| job.id).collect());
        Err(HandlerOutcome::each(jobs.iter().zip(ctx.batch()).map(
            |(job, received)| {
                assert_eq!(received.message.payload, Job::bytes(job.id, &job.steps));
                match job.steps.get(received.attempt as usize - 1) {
                    Some(Panic) => panic!("scripted panic"),
                    Some(Reject) => HandlerOutcome::reject("no"),
                    Some(Retry) => HandlerOutcome::retry(),
                    _ => HandlerOutcome::ack(),
                }
            },
        )))
    }
}

async fn batching<W: World>(size: usize, wait: u64) -> (W, Batches) {
    let batches = Batches::default();
    let mount = |b: &mut Mounts, source| {
        _ = b
            .include(subscriber(source, batches.clone()).build())
            .batch(size)
            .batch_wait(ms(wait))
            .backoff(ms(10))
    };
    (W::with(mount).await, batches)
}

pub async fn a_batch_larger_than_the_prefetch_fills<W: World>() {
    let (world, batches) = batching::<W>(100, 3_600_000).await;
    for id in 0..200 {
        world.send(id, &[]).await;
    }
    world.until(|it| it.counts.acked == 200).await;
    assert_eq!(
        *batches.0.lock(),
        [Vec::from_iter(0..100), Vec::from_iter(100..200)]
    );
}

pub async fn a_batch_that_does_not_fill_runs_after_its_wait<W: World>() {
    let (world, batches) = batching::<W>(100, 300).await;
    let start = tokio::time::Instant::now();
    world.send(1, &[]).await;
    world.until(|it| it.counts.acked == 1).await;
    assert!(start.elapsed() >= ms(300) && *batches.0.lock() == [[1]]);
}

pub async fn a_bad_element_is_isolated_and_the_rest_succeed<W: World>() {
    let (world, batches) = batching::<W>(4, 3_600_000).await;
    world.send(1, &[]).await;
    world.publish(&[], "not json".into()).await;
    world.send(2, &[Reject]).await;
    world.send(3, &[Retry]).await;
    world
        .until(|it| it.counts.received == 5 && it.counts.dead_lettered == 2)
        .await;
    for (id, step) in [(4, Panic), (5, Ack), (6, Ack)] {
        world.send(id, &[step]).await;
    }
    let counts = world
        .until(|it| it.counts.acked == 4 && it.counts.retried == 2)
        .await
        .counts;
    assert_eq!(
        *batches.0.lock(),
        [&[1, 2, 3][..], &[3, 4, 5, 6], &[3], &[4], &[5], &[6]]
    );
    assert_eq!(counts.crashes, 1, "only the culprit spends an attempt");
}

pub async fn a_rate_limit_spaces_the_calls<W: World>() {
    let handler = Scripted::default();
    let world = W::start(&handler, |mount| {
        _ = mount.workers(8).rate_limit(20, ms(1000))
    })
    .await;
    let start = tokio::time::Instant::now();
    for id in 0..21 {
        world.send(id, &[]).await;
    }
    world.until(|it| it.counts.acked == 21).await;
    assert!(handler.seen()[20].at - start >= ms(990));
    assert_eq!(handler.calls(), Vec::from_iter((0..21).map(|id| (id, 1))));
}

#[derive(Clone, Default)]
struct Dependency {
    is_up: Arc<AtomicBool>,
}

impl Handle<Job> for Dependency {
    async fn handle(&self, _: &Job, _: &(), _: &mut Context<'_>) -> Result<(), HandlerOutcome> {
        if self.is_up.load(Relaxed) {
            Ok(())
        } else {
            Err(HandlerOutcome::fail("down"))
        }
    }
}

pub async fn a_breaker_holds_messages_back_until_a_probe_succeeds<W: World>() {
    let (dependency, breaker) = (Dependency::default(), CircuitBreaker::new(3, ms(300)));
    let mount = |b: &mut Mounts, source| {
        _ = b
            .include(subscriber(source, dependency.clone()).build())
            .circuit_breaker(breaker)
            .backoff(ms(10))
    };
    let world = W::with(mount).await;
    let start = tokio::time::Instant::now();
    for id in 0..30 {
        world.send(id, &[]).await;
    }
    let health = world.until(|it| it.counts.failures >= 5).await;
    assert!(
        u128::from(health.counts.failures - 3) <= start.elapsed().as_millis() / 300,
        "one probe for each cool-down"
    );
    assert!(
        health.status == Status::Paused
            && health
                .causes
                .iter()
                .any(|it| it.contains("circuit breaker"))
    );
    dependency.is_up.store(true, Relaxed);
    world
        .until(|it| it.counts.acked == 30 && it.status != Status::Paused)
        .await;
}

pub async fn poison_does_not_keep_a_breaker_open<W: World>() {
    let handler = Scripted::default();
    let breaker = CircuitBreaker::new(3, ms(30));
    let world = W::start(&handler, |it| {
        _ = it.circuit_breaker(breaker).backoff(ms(1))
    })
    .await;
    for id in 0..8 {
        world.send(id, &[Fail]).await;
    }
    world.until(|it| it.counts.failures >= 12).await;
    for id in 8..28 {
        world.send(id, &[]).await;
    }
    world.until(|it| it.counts.acked == 20).await;
}

pub async fn a_pause_keeps_keys_in_order_and_retries_on_time<W: World>() {
    let handler = Scripted::default();
    let world = W::start(&handler, |it| _ = it.by_header("key").workers(2)).await;
    send_keyed(&world, "a", 0, &[RetryAfter(1000), Ack]).await;
    send_keyed(&world, "b", 1, &[Gate]).await;
    for id in 2..8 {
        send_keyed(&world, ["a", "b"][id as usize % 2], id, &[]).await;
    }
    // The call at the gate must have begun, or the pause would hold it back.
    world.until(|it| it.parked >= 3).await;
    world.until(|_| handler.ids().contains(&1)).await;
    let tuner = world.app().subscription("jobs").unwrap();
    tuner.pause();
    handler.open_gate();
    world
        .until(|it| it.counts.acked >= 1 && it.running == 0)
        .await;
    tuner.resume();
    let health = world.until(|it| it.counts.acked == 8).await;
    let of_key = |key| {
        handler
            .seen()
            .into_iter()
            .filter(move |it| it.id % 2 == key)
    };
    assert_eq!(Vec::from_iter(of_key(0).map(|it| it.id)), [0, 0, 2, 4, 6]);
    assert_eq!(Vec::from_iter(of_key(1).map(|it| it.id)), [1, 3, 5, 7]);
    let times = Vec::from_iter(of_key(0).map(|it| it.at));
    assert!(times[1] - times[0] >= ms(990) && health.counts.order_breaks == 0);
}

pub async fn an_overload_shows_as_falling_behind<W: World>() {
    let world = W::start(&Scripted::default(), |it| _ = it.rate_limit(2, ms(1000))).await;
    for id in 0.. {
        world.send(id, &[]).await;
        let next = tokio::time::Instant::now() + ms(50);
        let health = world.until(|_| tokio::time::Instant::now() >= next).await;
        if let Some(cause) = health
            .causes
            .iter()
            .find(|it| it.contains("falling behind"))
        {
            assert!(cause.contains("the rate limit (2/1s)"), "{cause}");
            assert!(health.is_ready && health.status == Status::Degraded);
            return;
        }
        assert!(id < 1500, "{health:#?}");
    }
}

pub async fn live_changes_lose_repeat_and_reorder_nothing<W: World>() {
    let handler = Scripted::default();
    let world = W::start(&handler, |_| {}).await;
    let tuner = world.app().subscription("jobs").unwrap();
    for id in 0..40 {
        world.send(id, &[Gate]).await;
    }
    for workers in [1, 3, 9] {
        tuner.set_workers(workers).unwrap();
        world
            .until(|it| it.running == workers && handler.count() == workers)
            .await;
    }
    tuner.set_workers(2).unwrap();
    tuner.set_mailbox(3).unwrap();
    tuner.set_rate_limit(1, ms(3_600_000)).unwrap();
    handler.open_gate();
    world.until(|it| it.counts.acked == 10).await;
    tuner.remove_rate_limit();
    let health = world.until(|it| it.counts.acked == 40).await;
    assert_eq!(handler.calls(), Vec::from_iter((0..40).map(|id| (id, 1))));
    assert_eq!(
        (health.workers, health.mailbox, health.rate_limit),
        (2, Some(3), None)
    );
}

/// Notes, with each id, how many messages this actor has had.
struct Tally(u32, Arc<Mutex<Vec<(u64, u32)>>>);

impl actix::Actor for Tally {
    type Context = actix::Context<Self>;
}

impl actix::Handler<Incoming<Job>> for Tally {
    type Result = Result<(), HandlerOutcome>;

    fn handle(&mut self, job: Incoming<Job>, _: &mut Self::Context) -> Self::Result {
        self.0 += 1;
        self.1.lock().push((job.payload.id, self.0));
        assert!(
            job.payload.steps.is_empty() || job.attempt > 1,
            "scripted panic"
        );
        Ok(())
    }
}

pub async fn an_actor_is_replaced_after_a_panic<W: World>() {
    let notes = Arc::<Mutex<_>>::default();
    let shared = notes.clone();
    let factory = move |(): &()| Tally(0, Arc::clone(&shared));
    let world =
        W::with(|b, source| _ = b.include(actor(source, factory).build()).backoff(ms(10))).await;
    world.send(1, &[]).await;
    world.send(2, &[]).await;
    world.send(3, &[Panic]).await;
    let health = world.until(|it| it.counts.acked == 3).await;
    assert_eq!(*notes.lock(), [(1, 1), (2, 2), (3, 3), (3, 1)]);
    assert_eq!((&*health.name, health.counts.crashes), ("Tally", 1));
}

pub async fn dedupe_skips_repeats_and_not_retries<W: World>() {
    let handler = Scripted::default();
    let world = W::start(&handler, |mount| {
        _ = mount.dedupe(Dedupe::by_header("key", ms(60_000)))
    })
    .await;
    send_keyed(&world, "a", 1, &[RetryAfter(10), Ack]).await;
    world.until(|it| it.counts.acked == 1).await;
    send_keyed(&world, "a", 2, &[]).await;
    send_keyed(&world, "b", 3, &[]).await;
    world.send(4, &[]).await;
    let counts = world.until(|it| it.counts.acked == 4).await.counts;
    assert_eq!((handler.ids(), counts.duplicates), (vec![1, 1, 3, 4], 1));
}
