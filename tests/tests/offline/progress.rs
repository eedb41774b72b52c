//! Health follows progress, on virtual time.

use callboard::{Mount, Source, Status, SubscriptionHealth, prelude::*, testing::TestApp};
use callboard_tests::{Job, Logs, Scripted, Server, Step, Step::*, assert_mentions, ms};

use crate::{engine, test_app};

async fn start(source: impl Into<Source>, configure: impl FnOnce(&mut Mount)) -> TestApp {
    test_app(|b| configure(b.include(Scripted::default().on(source)))).await
}

fn state(app: &TestApp) -> SubscriptionHealth {
    app.health().subscriptions.remove(0)
}

async fn send(app: &TestApp, ids: impl IntoIterator<Item = u64>, steps: &[Step]) {
    for id in ids {
        app.publish_raw("jobs", Job::bytes(id, steps)).await;
    }
}

/// Sends a message every `gap` milliseconds, and says whether health ever had a cause.
async fn traffic(app: &TestApp, count: u64, gap: u64, steps: &[Step]) -> bool {
    let mut had_cause = false;
    for id in 0..count {
        send(app, [id], steps).await;
        app.advance(ms(gap)).await;
        had_cause |= !app.health().is_healthy();
    }
    had_cause
}

#[tokio::test]
async fn an_overload_is_falling_behind_then_catching_up_and_both_are_logged() {
    let logs = Logs::capture();
    for source in [Source::from("jobs"), Server::jobs().into()] {
        let app = start(source, |it| _ = it.name("overloaded")).await;
        app.advance(ms(3_600_000)).await;
        traffic(&app, 500, 20, &[Sleep(100)]).await;
        let behind = state(&app);
        assert_mentions(&behind.causes[0], &["falling behind", "workers (1)"]);
        assert!((35.0..45.0).contains(&behind.falling_behind.unwrap()));
        assert!(behind.status == Status::Degraded && behind.is_ready);
        assert_mentions(app.running().metrics(), &["falling_behind_per_second{"]);

        app.advance(ms(10_000)).await;
        let better = state(&app);
        assert!(better.status == Status::Running && app.health().is_healthy());
        assert!((28..=33).contains(&better.catches_up_in.unwrap().as_secs()));
        assert_mentions(app.health(), &["catching up"]);
        assert_mentions(app.running().metrics(), &["catch_up_seconds{"]);
        app.advance(ms(35_000)).await;
        assert_eq!((state(&app).status, state(&app).news), (Status::Idle, None));
    }
    let lines = logs.lines_with("overloaded");
    let starts = [
        ": falling behind",
        "over: falling",
        ": catching up:",
        "over: catching",
    ];
    assert_eq!(lines.len(), 8, "{lines:#?}");
    (lines.iter().zip(starts)).for_each(|(line, part)| assert_mentions(line, &[part]));
}

#[tokio::test]
async fn falling_behind_names_its_limit() {
    type Case = (fn(&mut Mount), &'static str);
    let cases: [Case; 4] = [
        (
            |it| _ = it.rate_limit(10, ms(1000)),
            "the rate limit (10/1s)",
        ),
        (|it| _ = it.mailbox_bytes(1), "the mailbox is"),
        (|it| _ = it.by_key().mailbox(5), "the mailbox is"),
        (|it| _ = it.by_key(), "key order"),
    ];
    for (configure, limit) in cases {
        let app = start(Server::jobs(), |it| configure(it.workers(64))).await;
        traffic(&app, 500, 20, &[Sleep(100)]).await;
        assert_mentions(app.health(), &["falling behind", limit]);
    }
}

#[tokio::test]
async fn the_memory_broker_reports_its_backlog() {
    let broker = MemoryBroker::new();
    let mount = |b: &mut Mounts| _ = b.include(Scripted::default().on("jobs"));
    let app = TestApp::start(engine().with_broker(broker, mount)).await;
    let app = app.unwrap();
    send(&app, 0..50, &[Hang]).await;
    let state = state(&app);
    assert_eq!((state.unsettled, state.backlog), (2, Some(48)));
}

#[tokio::test]
async fn most_calls_hung_while_a_few_finish() {
    let app = start(Server::jobs(), |it| _ = it.workers(8).timeout(ms(90_000))).await;
    send(&app, 0..7, &[Hang, Ack]).await;
    traffic(&app, 35, 1000, &[]).await;
    assert_mentions(
        app.health(),
        &["Degraded", "7 of 8 workers", "message 1 on"],
    );
    app.advance(ms(70_000)).await;
    assert!(app.health().is_healthy());
}

#[tokio::test]
async fn one_call_that_nothing_will_end_is_named_in_the_end() {
    let pulsar = PulsarBroker::new("pulsar://127.0.0.1:1");
    let source = PulsarSubscription::new("jobs", "workers");
    let mount = |b: &mut Mounts| _ = b.include(Scripted::default().on(source)).workers(8);
    let app = TestApp::start(engine().with_broker(pulsar, mount)).await;
    let app = app.unwrap();
    send(&app, [0], &[Hang]).await;
    app.advance(ms(700_000)).await;
    assert_mentions(app.health(), &["1 of 8 workers"]);
}

#[tokio::test]
async fn a_retry_that_holds_up_its_key_is_named_while_other_keys_flow() {
    let by_id = |it: &mut Mount| _ = it.by_key_of(|job: &Job| job.id).give_up_after(ms(600_000));
    let app = start(Server::jobs(), by_id).await;
    send(&app, [1000], &[RetryAfter(1000)]).await;
    send(&app, [1000; 3], &[]).await;
    traffic(&app, 35, 1000, &[]).await;
    assert_mentions(
        app.health(),
        &["message 1 on `jobs` has been retried", "3 of its key"],
    );
    app.advance(ms(600_000)).await;
    assert!(app.health().is_healthy() && state(&app).counts.acked == 38);
}

#[tokio::test]
async fn a_standstill_with_no_known_cause_says_what_was_seen() {
    let app = start("jobs", |_| {}).await;
    send(&app, 0..3, &[RetryAfter(1000)]).await;
    app.advance(ms(75_000)).await;
    assert_mentions(
        app.health(),
        &["Stalled", "nothing has finished", "in a retry"],
    );
    assert!(app.health().is_ready());

    let app = start(Server::jobs(), |it| _ = it.rate_limit(1, ms(3_600_000))).await;
    send(&app, 0..2, &[]).await;
    app.advance(ms(65_000)).await;
    assert_mentions(app.health(), &["nothing has finished", "the rate limit"]);
    app.advance(ms(3_600_000)).await;
    assert!(app.health().is_healthy());
}

#[tokio::test]
async fn a_batch_may_wait_to_fill_but_not_for_ever_to_start() {
    #[subscriber("jobs")]
    async fn store(_: &[Job]) {}

    let app = test_app(|b| {
        let mount = b.include(store).batch_wait(ms(100_000));
        mount.rate_limit(1, ms(3_600_000));
    })
    .await;
    send(&app, [0], &[]).await;
    app.advance(ms(99_000)).await;
    assert!(app.health().is_healthy());
    app.advance(ms(10_000)).await;
    send(&app, [1], &[]).await;
    app.advance(ms(200_000)).await;
    assert_mentions(app.health(), &["nothing has finished"]);
}

#[tokio::test]
async fn bursts_slow_calls_long_delays_and_pauses_raise_no_alarm() {
    let app = start(Server::jobs(), |it| _ = it.workers(4)).await;
    assert!(!traffic(&app, 600, 5, &[Sleep(100)]).await, "a burst");
    app.advance(ms(20_000)).await;
    assert!(!traffic(&app, 20, 60_000, &[RetryAfter(7_200_000), Ack]).await);

    let app = start(Server::jobs(), |it| _ = it.workers(4)).await;
    send(&app, 0..12, &[Sleep(45_000)]).await;
    assert!(!traffic(&app, 100, 15_000, &[Sleep(45_000)]).await);

    let app = start(Server::jobs(), |it| _ = it.workers(4)).await;
    assert!(!traffic(&app, 30, 100_000, &[Sleep(300_000)]).await);
    app.running().subscription("jobs").unwrap().pause();
    assert!(!traffic(&app, 100, 1000, &[]).await, "a pause");
}

#[tokio::test]
async fn years_of_virtual_time_pass_with_work_waiting() {
    let app = start(Server::jobs(), |it| _ = it.by_key()).await;
    send(&app, [0], &[RetryNever]).await;
    send(&app, [1], &[]).await;
    app.advance(ms(5 * 365 * 86_400_000)).await;
    assert_mentions(app.health(), &["1 of its key"]);
}

#[tokio::test]
async fn a_breaker_finds_good_messages_behind_poison_that_fills_the_mailbox() {
    let breaker = CircuitBreaker::new(5, ms(1000));
    let small = |it: &mut Mount| _ = it.circuit_breaker(breaker).backoff(ms(10)).mailbox(1);
    let app = start(Server::jobs(), small).await;
    send(&app, 0..20, &[Fail]).await;
    send(&app, 20..220, &[]).await;
    app.advance(ms(20_000)).await;
    assert_eq!(state(&app).counts.acked, 200);
}

#[tokio::test]
async fn good_messages_leave_the_batch_of_one_that_always_hangs() {
    #[subscriber("jobs")]
    async fn store(jobs: &[Job]) {
        if jobs.iter().any(|it| it.id == 5) {
            std::future::pending().await
        }
    }

    let app = test_app(|b| {
        let mount = b.include(store).batch(16);
        mount.timeout(ms(100)).backoff(ms(1000));
    })
    .await;
    send(&app, 0..16, &[]).await;
    app.advance(ms(10_000)).await;
    assert_eq!(state(&app).counts.acked, 15);
}

#[tokio::test]
async fn a_pause_hands_back_what_has_no_order_and_core_keeps_its_own() {
    // A durable's owner keeps all, while no other replica wants it.
    let unnamed = JetStreamSubject::new("jobs", "JOBS");
    for (source, kept) in [
        (Source::from("jobs"), 4),
        (unnamed.into(), 3),
        (Server::jobs().into(), 4),
    ] {
        let keyed = |it: &mut Mount| _ = it.by_key_of(|job: &Job| job.id).workers(8);
        let app = start(source, |it| keyed(it.rate_limit(1, ms(10_000)))).await;
        send(&app, [1, 1, 2, 2, 3], &[Gate]).await;
        app.running().subscription("jobs").unwrap().pause();
        app.advance(ms(60_000)).await;
        let state = state(&app);
        assert_eq!(state.queued + state.parked, kept);
        assert_eq!(state.counts.handed_back, 4 - kept as u64);
    }
}
