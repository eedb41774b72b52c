//! What waits in a partition, and what replicas leave to each other, on virtual time.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use callboard::{Mount, prelude::*, testing::TestApp};
use serde::{Deserialize, Serialize};

use crate::{engine, nats};

const HOUR: Duration = Duration::from_secs(3600);

type Handled = Arc<Mutex<Vec<(u32, u32)>>>;

#[derive(Serialize, Deserialize)]
struct Job {
    key: u32,
    number: u32,
    #[serde(default)]
    waits: bool,
    #[serde(default)]
    hangs: bool,
}

fn job(key: u32, number: u32) -> Job {
    Job {
        key,
        number,
        waits: false,
        hangs: false,
    }
}

#[subscriber(JetStreamSubject::new("jobs", "JOBS").durable("workers"))]
async fn work(job: &Job, State(handled): State<Handled>, ctx: &mut Context<'_>) -> HandlerOutcome {
    if job.waits && ctx.attempt() == 1 {
        return HandlerOutcome::retry_after(HOUR);
    }
    if job.hangs {
        tokio::time::sleep(Duration::from_secs(300)).await;
    }
    handled.lock().unwrap().push((job.key, job.number));
    HandlerOutcome::ack()
}

fn app(handled: &Handled, configure: fn(&mut Mount)) -> impl App + use<> {
    let handled = handled.clone();
    let engine = engine().on_startup(async |()| Ok::<_, String>(handled));
    engine.with_broker(nats(), |b| {
        configure(
            b.include(work)
                .by_key_of(|it: &Job| it.key)
                .partitions(4)
                .workers(4),
        );
    })
}

fn numbers(handled: &Handled, key: u32) -> Vec<u32> {
    let handled = handled.lock().unwrap();
    handled
        .iter()
        .filter(|it| it.0 == key)
        .map(|it| it.1)
        .collect()
}

async fn publish_all(test: &TestApp, jobs: impl Iterator<Item = Job>) {
    let publisher = test.running().publisher();
    let sent = test
        .run(callboard::Publish::all(
            jobs.map(|it| publisher.publish("jobs", &it)),
        ))
        .await;
    assert!(sent.iter().all(Result::is_ok));
}

#[tokio::test]
async fn what_waits_behind_a_key_stays_in_the_stream_and_stops_no_other() {
    // The first is held in part, and of the second nothing is, not even the retry itself.
    for configure in [(|_| {}) as fn(&mut Mount), |it| _ = it.mailbox_bytes(1)] {
        let handled = Handled::default();
        let test = TestApp::start(app(&handled, configure)).await.unwrap();
        test.publish(
            "jobs",
            &Job {
                waits: true,
                ..job(0, 0)
            },
        )
        .await;
        publish_all(
            &test,
            (1..5000).flat_map(|it| [job(0, it), job(1 + it % 3, it)]),
        )
        .await;
        test.advance(HOUR / 2).await;
        assert_eq!(
            (numbers(&handled, 0).len(), handled.lock().unwrap().len()),
            (0, 4999)
        );
        let health = &test.health().subscriptions[0];
        let lag: u64 = health.partitions.iter().map(|it| it.lag).sum();
        assert_eq!((health.unsettled, lag), (0, 5000));
        let metrics = test.running().metrics();
        let is_lag = |it: &&str| it.starts_with("callboard_partition_lag{");
        assert!(
            metrics
                .lines()
                .filter(is_lag)
                .any(|it| it.ends_with("} 5000"))
        );

        test.advance(HOUR / 2).await;
        assert_eq!(numbers(&handled, 0), Vec::from_iter(0..5000));
        assert_eq!(handled.lock().unwrap().len(), 9999);
    }
}

#[tokio::test]
async fn a_slow_call_with_a_crowd_behind_it_stops_no_other_key() {
    let handled = Handled::default();
    let test = TestApp::start(app(&handled, |it| _ = it.mailbox(500)))
        .await
        .unwrap();
    test.publish(
        "jobs",
        &Job {
            hangs: true,
            ..job(0, 0)
        },
    )
    .await;
    publish_all(&test, (1..4000).map(|it| job(0, it)).chain([job(1, 0)])).await;
    test.advance(Duration::from_secs(60)).await;
    assert_eq!(*handled.lock().unwrap(), [(1, 0)]);
    test.advance(HOUR).await;
    assert_eq!(numbers(&handled, 0), Vec::from_iter(0..4000));
}

#[tokio::test]
async fn a_message_whose_key_only_a_newer_replica_can_read_is_never_lost() {
    #[derive(Deserialize)]
    struct Old {
        key: u32,
        #[serde(rename = "retired")]
        _field: u32,
    }
    let handled = Handled::default();
    let test = TestApp::start(app(&handled, |_| {})).await.unwrap();
    let old = app(&handled, |it| _ = it.by_key_of(|it: &Old| it.key));
    test.add_replica(old).await.unwrap();
    for key in 0..40 {
        test.publish("jobs", &job(key, 0)).await;
    }
    assert!((1..40).contains(&handled.lock().unwrap().len()));
    assert_eq!(test.dead_letters().len(), 40);
}
