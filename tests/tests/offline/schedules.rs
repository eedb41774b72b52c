//! Schedules, on virtual time and on the memory broker.

use std::time::{Duration, SystemTime};

use callboard::{Missed, Outcome, prelude::*, testing::TestApp};
use callboard_tests::{assert_mentions, ms, ticks::a_schedule_ticks_once};
use jiff::Timestamp;

use crate::{engine, nats};

const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);

#[subscriber]
async fn job(tick: &Tick, ctx: &mut Context<'_>) {
    assert!(ctx.now() >= tick.due);
}

fn app(schedule: &Schedule) -> Engine {
    engine().with_broker(nats(), |b| _ = b.include(job).source(schedule.clone()))
}

fn time(text: &str) -> SystemTime {
    format!("{text}Z")
        .parse::<Timestamp>()
        .unwrap()
        .try_into()
        .unwrap()
}

/// The due time of each call, as `day hour:minute` in UTC.
fn ticks(test: &TestApp) -> Vec<String> {
    let calls = test.subscription("job");
    assert!(calls.iter().all(|it| !it.outcome.is_crash()), "{calls}");
    let format = |it: &Tick| {
        Timestamp::try_from(it.due)
            .unwrap()
            .strftime("%d %H:%M")
            .to_string()
    };
    calls.payloads().iter().map(format).collect()
}

async fn berlin(expression: &str, from: &str, hours: u32) -> Vec<String> {
    let schedule = Schedule::cron(expression).time_zone("Europe/Berlin");
    let test = TestApp::start_at(time(from), app(&schedule)).await.unwrap();
    test.advance(HOUR * hours).await;
    ticks(&test)
}

/// On 2027-03-28, 02:00 CET (01:00 UTC) becomes 03:00 CEST.
#[tokio::test]
async fn a_skipped_time_of_day_runs_after_the_gap() {
    let nightly = berlin("30 2 * * *", "2027-03-27T00:00", 72).await;
    assert_eq!(nightly, ["27 01:30", "28 01:00", "29 00:30"]);
    let hourly = berlin("30 * * * *", "2027-03-28T00:00", 3).await;
    assert_eq!(hourly, ["28 00:30", "28 01:30", "28 02:30"]);
}

/// On 2027-10-31, 03:00 CEST (01:00 UTC) becomes 02:00 CET.
#[tokio::test]
async fn a_repeated_time_of_day_runs_once_also_with_a_restart_between() {
    let twice_daily = berlin("30 2,14 * * *", "2027-10-30T23:00", 27).await;
    assert_eq!(twice_daily, ["31 00:30", "31 13:30", "01 01:30"]);
    let hourly = berlin("30 * * * *", "2027-10-31T00:00", 3).await;
    assert_eq!(hourly, ["31 00:30", "31 01:30", "31 02:30"]);

    let schedule = Schedule::cron("30 2 * * *").time_zone("Europe/Berlin");
    let test = TestApp::start_at(time("2027-10-31T00:10"), app(&schedule))
        .await
        .unwrap();
    for _ in 0..3 {
        test.advance(HOUR).await;
        test.restart(app(&schedule)).await.unwrap();
    }
    assert_eq!(ticks(&test), ["31 00:30"]);
}

#[tokio::test]
async fn a_setting_chooses_which_missed_ticks_run() {
    for (missed, expected) in [
        (Missed::Latest, &["01 03:00", "01 04:00"][..]),
        (
            Missed::All,
            &["01 01:00", "01 02:00", "01 03:00", "01 04:00"],
        ),
        (Missed::None, &["01 04:00"]),
    ] {
        for schedule in [Schedule::every(HOUR), Schedule::cron("@hourly")] {
            let schedule = schedule.run_missed(missed);
            let test = TestApp::start_at(time("2027-01-01T00:10"), app(&schedule));
            let test = test.await.unwrap();
            // Before its first tick, so it is only known to have been up.
            test.advance(MINUTE).await;
            test.replica(0).kill().await;
            test.advance(HOUR * 3).await;
            test.replica(0).restart(app(&schedule)).await.unwrap();
            test.advance(HOUR).await;
            assert_eq!(ticks(&test), expected, "{schedule:?}");
        }
    }
}

#[tokio::test]
async fn ticks_are_missed_in_a_long_pause_too() {
    let schedule = Schedule::every(HOUR);
    let test = TestApp::start_at(time("2027-01-01T00:10"), app(&schedule))
        .await
        .unwrap();
    test.running().subscription("job").unwrap().pause();
    test.advance(HOUR * 5).await;
    test.running().subscription("job").unwrap().resume();
    test.advance(MINUTE).await;
    assert_eq!(ticks(&test), ["01 05:00"]);
}

#[tokio::test]
async fn each_tick_runs_once_while_replicas_are_killed_and_frozen() {
    let schedule = Schedule::every(Duration::from_secs(1)).run_missed(Missed::None);
    let start = time("2027-01-01T00:00");
    let test = TestApp::start_at(start, app(&schedule)).await.unwrap();
    test.add_replica(app(&schedule)).await.unwrap();
    test.advance(ms(500)).await;
    for replica in [0, 1].map(|it| test.replica(it)) {
        test.advance(MINUTE).await;
        replica.freeze().await;
        test.advance(MINUTE).await;
        replica.thaw().await;
        test.advance(MINUTE).await;
        replica.kill().await;
        test.advance(MINUTE).await;
        replica.restart(app(&schedule)).await.unwrap();
    }
    test.advance(MINUTE).await;
    let expected = (1..=9 * 60).map(|it| Tick {
        due: start + Duration::from_secs(it),
    });
    assert_eq!(
        test.subscription("job").payloads::<Tick>(),
        Vec::from_iter(expected)
    );
}

#[tokio::test]
async fn a_waiting_retry_outlasts_a_restart_and_holds_up_no_other_tick() {
    #[subscriber(Schedule::every(HOUR).run_missed(Missed::None))]
    async fn job(tick: &Tick) -> HandlerOutcome {
        match tick.due == time("2027-01-01T01:00") {
            true => HandlerOutcome::retry_after(MINUTE * 150),
            false => HandlerOutcome::ack(),
        }
    }
    let app = || engine().with_broker(nats(), |b| _ = b.include(job).max_attempts(2));
    let test = TestApp::start_at(time("2027-01-01T00:10"), app())
        .await
        .unwrap();
    test.advance(HOUR * 2).await;
    test.replica(0).kill().await;
    test.advance(HOUR).await;
    test.replica(0).restart(app()).await.unwrap();
    test.advance(HOUR).await;
    assert_eq!(
        ticks(&test),
        ["01 01:00", "01 02:00", "01 01:00", "01 04:00"]
    );
    let letters = test.dead_letters();
    assert_eq!(letters.len(), 1);
    assert_eq!(
        letters[0].message.payload,
        r#"{"due":"2027-01-01T01:00:00Z"}"#
    );
}

#[tokio::test]
async fn a_waiting_retry_outlasts_a_change_of_expression() {
    #[subscriber]
    async fn job(tick: &Tick, ctx: &mut Context<'_>) -> HandlerOutcome {
        match tick.due == time("2027-01-01T01:00") && ctx.attempt() == 1 {
            true => HandlerOutcome::retry_after(HOUR),
            false => HandlerOutcome::ack(),
        }
    }
    let app =
        |cron| engine().with_broker(nats(), |b| _ = b.include(job).source(Schedule::cron(cron)));
    let test = TestApp::start_at(time("2027-01-01T00:10"), app("0 * * * *"))
        .await
        .unwrap();
    test.advance(HOUR).await;
    test.restart(app("30 * * * *")).await.unwrap();
    test.advance(MINUTE * 90).await;
    assert_eq!(
        ticks(&test),
        ["01 01:00", "01 01:30", "01 01:00", "01 02:30"]
    );
    assert!(!test.health().to_string().contains("dropped"));
}

#[tokio::test]
async fn ticks_that_fall_due_during_a_slow_call_are_missed() {
    #[subscriber]
    async fn job(tick: &Tick) {
        if tick.due == time("2027-01-01T00:10") {
            tokio::time::sleep(MINUTE * 55).await;
        }
    }
    for (missed, wanted) in [
        (Missed::None, &["01 00:10", "01 01:10"][..]),
        (Missed::Latest, &["01 00:10", "01 01:00", "01 01:10"]),
    ] {
        let schedule = Schedule::every(MINUTE * 10).run_missed(missed);
        let app = engine().with_broker(nats(), |b| {
            _ = b.include(job).source(schedule).timeout(HOUR)
        });
        let test = TestApp::start_at(time("2027-01-01T00:05"), app)
            .await
            .unwrap();
        test.advance(MINUTE * 70).await;
        assert_eq!(ticks(&test), wanted);
    }
}

#[tokio::test]
async fn a_tick_that_a_kill_cut_short_runs_again() {
    #[subscriber(Schedule::cron("0 2 * * *"))]
    async fn job(_: &Tick) -> Reply<u32> {
        tokio::time::sleep(MINUTE * 5).await;
        Reply(1)
    }
    let app = || engine().with_broker(nats(), |b| _ = b.include(job).reply_to("done"));
    let test = TestApp::start_at(time("2027-01-01T01:00"), app())
        .await
        .unwrap();
    test.advance(MINUTE * 63).await;
    test.replica(0).kill().await;
    test.replica(0).restart(app()).await.unwrap();
    test.advance(HOUR).await;
    test.subscription("job").assert_outcomes(&[Outcome::Ack]);
    test.published("done").assert_count(1);
}

#[tokio::test]
async fn start_up_names_the_mistake_in_a_schedule() {
    for (schedule, cause) in [
        (
            Schedule::cron("0 25 * * *"),
            "\"0 25 * * *\" cannot be read",
        ),
        (Schedule::cron("0 2 * *"), "minute, hour, day"),
        (Schedule::cron(""), "cannot be read"),
        (Schedule::cron("*/0 * * * *"), "cannot be read"),
        (Schedule::cron("0 0 30 2 *"), "matches no date"),
        (
            Schedule::cron("@daily").time_zone("Berlin"),
            "zone \"Berlin\" is unknown",
        ),
        (Schedule::every(HOUR).time_zone("UTC"), "use `cron`"),
        (
            Schedule::every(Duration::ZERO),
            "whole number of milliseconds",
        ),
        (Schedule::every(Duration::from_micros(1500)), "whole number"),
        (Schedule::every(Duration::MAX), "ten years"),
    ] {
        let error = TestApp::start(app(&schedule)).await.unwrap_err();
        assert_mentions(error, &["`job`", cause]);
    }
    let app = engine().with_broker(nats(), |b| {
        b.include(job)
            .source(Schedule::every(HOUR))
            .dead_letter("a b");
    });
    assert_mentions(TestApp::start(app).await.unwrap_err(), &["white space"]);
    let app = engine().with_broker(nats(), |b| _ = b.include(no_tick));
    assert_mentions(TestApp::start(app).await.unwrap_err(), &["`u8`", "`&Tick`"]);
}

#[subscriber(Schedule::every(HOUR))]
async fn no_tick(_: &u8) {}

#[tokio::test]
async fn each_tick_runs_on_one_of_two_replicas_in_memory() {
    let broker = MemoryBroker::new();
    a_schedule_ticks_once("test", || broker.clone().into()).await;
}
