//! Schedules, whose position is in a log on Pulsar.

use callboard_tests::ticks::a_schedule_ticks_once;

use crate::*;

#[tokio::test]
async fn each_tick_runs_on_one_of_two_replicas() {
    let app = Topic::fresh("ticking");
    a_schedule_ticks_once(&app.name, || PulsarBroker::new(app.broker.url()).into()).await;
}
