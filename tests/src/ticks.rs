//! What a schedule promises on a real broker, with two replicas.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use callboard::{Broker, ReplayOptions, Selection, prelude::*};
use parking_lot::Mutex;

use crate::{eventually, health, ms};

const PERIOD: Duration = ms(250);

/// One call: its replica, the tick, the attempt, and when it began.
type Call = (usize, SystemTime, u32, SystemTime);

/// Fails the first tick until it is a dead letter, and has the second wait for a retry.
#[derive(Clone, Default)]
struct Ticking {
    replica: usize,
    calls: Arc<Mutex<Vec<Call>>>,
}

impl Handle<Tick> for Ticking {
    async fn handle(
        &self,
        tick: &Tick,
        _: &(),
        ctx: &mut Context<'_>,
    ) -> Result<(), HandlerOutcome> {
        let mut calls = self.calls.lock();
        calls.push((self.replica, tick.due, ctx.attempt(), ctx.now()));
        let runs = calls.iter().filter(|it| it.1 == tick.due).count();
        match (tick.due == calls[0].1, tick.due == calls[0].1 + PERIOD) {
            (true, _) if runs <= 2 => Err(HandlerOutcome::fail("scripted failure")),
            (_, true) if runs == 1 => Err(HandlerOutcome::retry_after(ms(2500))),
            _ => Ok(()),
        }
    }
}

/// Each tick runs once through a hand-over, with its retries and its dead letter, and of those that
/// no replica was up for, the latest.
pub async fn a_schedule_ticks_once(app: &str, broker: impl Fn() -> Broker) {
    let calls = Ticking::default().calls;
    let start = async |replica| {
        let calls = calls.clone();
        let handler = subscriber(Schedule::every(PERIOD), Ticking { replica, calls });
        let engine = Engine::new(AppInfo::new(app, "1")).in_memory_only();
        let engine = engine.with_broker(broker(), |b| {
            b.include(handler.name("beat").build())
                .max_attempts(2)
                .backoff(ms(10));
        });
        engine.start().await.unwrap()
    };
    let until = async |what: &str, is_met: &dyn Fn(&[Call]) -> bool| {
        let lacks = || format!("no {what} in {:?}", calls.lock());
        eventually(async || {
            let is_met = is_met(&calls.lock());
            is_met.then_some(()).ok_or_else(lacks)
        })
        .await;
    };

    let first = start(0).await;
    health(&first, |it| {
        it.counts.dead_lettered == 1 && it.counts.retried == 2
    })
    .await;
    let second = start(1).await;
    let joined = SystemTime::now();
    until("tick with both up", &|it| {
        it.iter().any(|it| it.1 > joined + PERIOD)
    })
    .await;
    first.shutdown().await.unwrap();
    let left = SystemTime::now();
    until("tick after the hand-over", &|it| {
        it.iter().any(|it| it.1 > left)
    })
    .await;
    until("second retry", &|it| {
        it.iter().filter(|it| it.2 == 2).count() == 2
    })
    .await;
    let replay = (second.dead_letters()).replay(Selection::default(), ReplayOptions::default());
    assert_eq!(replay.finished().await.succeeded, 1);
    second.shutdown().await.unwrap();

    let so_far = calls.lock().clone();
    let (origin, last) = (so_far[0].1, so_far.iter().map(|it| it.1).max().unwrap());
    assert_eq!(
        origin.duration_since(UNIX_EPOCH).unwrap().as_nanos() % PERIOD.as_nanos(),
        0
    );
    assert!(so_far.iter().all(|it| it.3 >= it.1), "early: {so_far:?}");
    assert_eq!(
        HashSet::<usize>::from_iter(so_far.iter().map(|it| it.0)).len(),
        2
    );
    let dues = (0..)
        .map(|it| origin + PERIOD * it)
        .take_while(|it| *it <= last);
    for (number, due) in dues.enumerate() {
        let runs = so_far.iter().filter(|it| it.1 == due).count();
        assert_eq!(
            runs,
            [3, 2, 1][number.min(2)],
            "tick {number} in {so_far:?}"
        );
    }

    // Time passing is what is tested here.
    tokio::time::sleep(PERIOD * 4).await;
    let before = SystemTime::now();
    let third = start(2).await;
    let after = SystemTime::now();
    until("tick after the restart", &|it| {
        it.iter().any(|it| it.1 > after)
    })
    .await;
    third.shutdown().await.unwrap();
    let missed = calls.lock()[so_far.len()].1;
    assert!(
        before < missed + PERIOD && missed <= after,
        "{missed:?} is not the latest"
    );
}
