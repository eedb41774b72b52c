//! Schedules, whose position is in a log on JetStream.

use callboard::prelude::*;
use callboard_tests::{Server, assert_mentions, ticks::a_schedule_ticks_once};
use test_brokers::Nats;

#[tokio::test]
async fn each_tick_runs_on_one_of_two_replicas() {
    let on = async |nats: Nats| {
        a_schedule_ticks_once("test", || NatsBroker::new(nats.url()).into()).await;
    };
    tokio::join!(on(Nats::start()), on(Nats::oldest()));
}

#[tokio::test]
async fn a_schedule_needs_jetstream() {
    #[subscriber(Schedule::cron("@daily"))]
    async fn nightly(_: &Tick) {}

    let server = Server::on(Nats::without_jetstream()).await;
    let error = server
        .app(|b| _ = b.include(nightly))
        .start()
        .await
        .unwrap_err();
    assert_mentions(error, &["`nightly`", "JetStream"]);
}
