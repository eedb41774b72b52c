//! `TestApp`'s clock and assertions.

use std::time::{Duration, SystemTime};

use callboard::{Outcome, prelude::*, testing::TestApp};
use callboard_tests::{Job, Scripted, Server, Step::*, assert_mentions, ms};

use crate::{engine, nats, test_app};

async fn timers_fire_in_order_and_on_the_millisecond() {
    for source in [callboard::Source::from("jobs"), Server::jobs().into()] {
        let app = test_app(|b| _ = b.include(Scripted::default().on(source))).await;
        app.publish_raw("jobs", Job::bytes(1, &[RetryAfter(30_000)]))
            .await;
        app.publish_raw("jobs", Job::bytes(2, &[RetryAfter(45_000), Ack]))
            .await;
        app.advance(ms(29_999)).await;
        app.subscription("jobs").assert_called(2);
        app.advance(ms(60_001)).await;
        let calls = app.subscription("jobs");
        assert_eq!(
            Vec::from_iter(calls.iter().map(|call| call.at)),
            [0, 0, 30_000, 45_000, 60_000, 90_000].map(ms)
        );
        assert_eq!(
            Vec::from_iter(calls.payloads::<Job>().iter().map(|job| job.id)),
            [1, 2, 1, 2, 1, 1]
        );
    }
}

#[tokio::test]
async fn time_is_exact_in_a_plain_test() {
    timers_fire_in_order_and_on_the_millisecond().await;
}

#[tokio::test(start_paused = true)]
async fn time_is_exact_in_a_paused_test() {
    timers_fire_in_order_and_on_the_millisecond().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_clock_that_cannot_pause_is_an_error() {
    let app = engine().with_broker(nats(), |b| _ = b.include(Scripted::default().on("jobs")));
    assert_mentions(
        TestApp::start(app).await.unwrap_err(),
        &["plain `#[tokio::test]`"],
    );
}

#[tokio::test]
async fn publishing_moves_no_time_and_the_default_timeout_is_ten_minutes() {
    let app = test_app(|b| _ = b.include(Scripted::default().on("jobs"))).await;
    let start = tokio::time::Instant::now();
    app.publish_raw("jobs", Job::bytes(1, &[Hang])).await;
    assert_eq!(
        (start.elapsed(), app.health().subscriptions[0].running),
        (Duration::ZERO, 1)
    );
    app.advance(ms(599_999)).await;
    app.subscription("jobs").assert_called(0);
    app.advance(ms(1)).await;
    app.subscription("jobs")
        .assert_outcomes(&[Outcome::TimedOut(ms(600_000))]);
}

#[tokio::test]
async fn core_publishes_copies_and_jetstream_does_not() {
    for (source, copies) in [
        (callboard::Source::from("jobs"), 2),
        (Server::jobs().into(), 0),
    ] {
        let app = test_app(|b| {
            _ = b
                .include(Scripted::default().on(source))
                .max_attempts(3)
                .dead_letter("dead")
        })
        .await;
        app.publish_raw("jobs", Job::bytes(1, &[Fail])).await;
        app.advance(ms(3000)).await;
        let counts: Vec<_> = app
            .published("jobs")
            .iter()
            .map(|copy| copy.headers.get_str(RETRY_COUNT_HEADER).unwrap().to_owned())
            .collect();
        assert_eq!(counts, ["1", "2"][..copies]);
        assert_eq!(
            (app.published("dead").len(), app.dead_letters()[0].attempts),
            (1, 3)
        );
    }
}

#[tokio::test]
async fn start_up_checks_apply() {
    let app = engine().with_broker(nats(), |b| _ = b.include(Scripted::default().on("jobs.*")));
    assert_mentions(TestApp::start(app).await.unwrap_err(), &["out_retry"]);
}

#[tokio::test]
#[should_panic(expected = r#"no subscription "jbos"; it has ["jobs"]"#)]
async fn a_misspelt_name_is_an_error() {
    test_app(|b| _ = b.include(Scripted::default().on("jobs")))
        .await
        .subscription("jbos")
        .assert_called(0);
}

#[tokio::test]
#[should_panic(
    expected = "expected 2 calls, but `jobs` finished 1 calls\n  at 0ns: a message on `jobs`, attempt 1: Failed"
)]
async fn a_failed_assertion_says_what_happened() {
    let app = test_app(|b| _ = b.include(Scripted::default().on("jobs"))).await;
    app.publish_raw("jobs", Job::bytes(1, &[Fail])).await;
    app.subscription("jobs").assert_called(2);
}

#[subscriber("clock")]
async fn clock(_: &u32, ctx: &mut Context<'_>) -> Reply<SystemTime> {
    Reply(ctx.now())
}

#[test]
fn the_time_of_day_is_virtual_on_the_tests_thread_and_until_it_ends() {
    const DAY: Duration = Duration::from_secs(24 * 3600);
    let (real, start) = (SystemTime::now(), SystemTime::UNIX_EPOCH + DAY);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build().unwrap().block_on(async {
        let app = engine().with_broker(nats(), |b| _ = b.include(clock).reply_to("times"));
        let app = TestApp::start_at(start, app).await.unwrap();
        app.publish("clock", &1).await;
        app.advance(DAY).await;
        app.publish("clock", &2).await;
        app.published("times")
            .assert_payloads(&[start, start + DAY]);
        assert_eq!(app.now(), start + DAY);
        assert!(std::thread::spawn(callboard_core::now).join().unwrap() >= real);
    });
    assert!(callboard_core::now() >= real);
}
