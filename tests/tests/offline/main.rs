//! What needs no server: handler forms, supervision, the memory broker and `TestApp`.

mod actors;
mod answers;
mod codecs;
mod composition;
mod concurrency;
mod delays;
mod entities;
mod examples;
mod faults;
mod handlers;
mod kinds;
mod memory;
mod order;
mod ownership;
mod pacing;
mod panics;
mod partitions;
mod progress;
mod replicas;
mod schedules;
mod simulation;
mod sources;
mod supervision;
mod tasks;
mod test_app;
mod threads;
mod transactions;
mod unavailable;

use callboard::{Mounts, prelude::*, testing::TestApp};

fn engine() -> Engine {
    Engine::new(AppInfo::new("test", "1"))
}

/// Nothing listens there, so a test that passes has used no server.
fn nats() -> NatsBroker {
    NatsBroker::new("nats://127.0.0.1:1")
}

async fn test_app(mount: impl FnOnce(&mut Mounts<()>)) -> TestApp {
    TestApp::start(engine().with_broker(nats(), mount))
        .await
        .unwrap()
}

/// The first `count`, unless `CALLBOARD_SEEDS` names others.
fn seeds(count: u64) -> std::ops::Range<u64> {
    let Ok(seeds) = std::env::var("CALLBOARD_SEEDS") else {
        return 0..count;
    };
    let (first, end) = seeds.split_once("..").expect("a range, as in 0..100");
    first.parse().unwrap()..end.parse().unwrap()
}
