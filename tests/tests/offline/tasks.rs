//! Background tasks, and handlers whose dependency is away.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use callboard::{Metric, Task, TaskHealth, prelude::*, testing::TestApp};
use callboard_tests::{Server, assert_mentions, eventually, ms};
use futures_util::future::LocalBoxFuture;
use tokio::sync::watch;

/// It panics on its first run, returns from its second, and counts 100 as it stops.
struct Flaky(Arc<AtomicU32>);

impl Task for Flaky {
    fn name(&self) -> &str {
        "flaky"
    }

    fn run(&self, mut stopping: watch::Receiver<bool>) -> LocalBoxFuture<'_, ()> {
        Box::pin(async move {
            match self.0.fetch_add(1, SeqCst) {
                0 => panic!("scripted panic"),
                1 => {}
                _ => {
                    stopping.wait_for(|it| *it).await.unwrap();
                    self.0.fetch_add(100, SeqCst);
                }
            }
        })
    }

    fn report(&self, health: &mut TaskHealth) {
        let value = self.0.load(SeqCst).into();
        health.metrics.push(Metric {
            name: "runs_total",
            help: "Runs.",
            value,
        });
    }
}

#[tokio::test]
async fn a_task_is_run_again_until_the_app_stops() {
    let runs = Arc::new(AtomicU32::new(0));
    let app = Engine::new(AppInfo::new("test", "1"))
        .with_task(Flaky(runs.clone()))
        .with_broker(MemoryBroker::new(), |_| {});
    let app = app.start().await.unwrap();
    eventually(async || {
        (runs.load(SeqCst) == 3)
            .then_some(())
            .ok_or_else(String::new)
    })
    .await;
    assert_mentions(app.health(), &["flaky: ", "started again"]);
    let lines = [
        "callboard_task_restarts_total{task=\"flaky\"} 2",
        "# TYPE callboard_runs_total counter",
    ];
    assert_mentions(app.metrics(), &lines);
    app.shutdown().await.unwrap();
    assert_eq!(runs.load(SeqCst), 103);
}

#[subscriber(Server::jobs())]
async fn parse(text: &String, away: State<Arc<AtomicU32>>) -> Result<(), HandlerOutcome> {
    if away
        .fetch_update(SeqCst, SeqCst, |it| it.checked_sub(1))
        .is_ok()
    {
        return Err(HandlerOutcome::unavailable("the bank is away"));
    }
    text.parse::<u32>()?;
    Ok(())
}

#[tokio::test]
async fn an_outage_spends_no_attempt_and_an_error_behind_a_question_mark_does() {
    let app = Engine::new(AppInfo::new("test", "1"))
        .on_startup(async |()| Ok::<_, String>(Arc::new(AtomicU32::new(100))))
        .with_broker(NatsBroker::new("nats://127.0.0.1:1"), |b| {
            b.include(parse).max_attempts(1).timeout(ms(1000));
        });
    let app = TestApp::start(app).await.unwrap();
    app.publish("jobs", &"7").await;
    app.publish("jobs", &"seven").await;
    app.advance(ms(60_000)).await;
    let counts = app.health().subscriptions[0].counts;
    assert_eq!((counts.received, counts.acked), (2, 1));
    assert_eq!((counts.failures, counts.dead_lettered), (1, 1));
}
