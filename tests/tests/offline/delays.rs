//! Delayed messages for JetStream, in `TestApp`.

use std::time::Duration;

use callboard::{PublishError, prelude::*, testing::TestApp};
use callboard_tests::{Job, Scripted, Server, assert_mentions, ms};

use crate::{engine, nats};

const DAY: Duration = Duration::from_secs(24 * 3600);

#[subscriber("later")]
async fn later(subject: &String, publisher: Publisher) -> Result<(), PublishError> {
    let (id, steps) = (1, Vec::new());
    publisher
        .publish(&**subject, &Job { id, steps })
        .delay(DAY)
        .await?;
    Ok(())
}

#[tokio::test]
async fn a_delay_outlasts_a_restart_and_needs_a_stream() {
    let app = || {
        engine().with_broker(nats(), |b| {
            b.include(later).max_attempts(1);
            b.include(Scripted::default().on(Server::jobs()));
        })
    };
    let test = TestApp::start(app()).await.unwrap();
    test.publish("later", "jobs").await;
    test.publish("later", "core").await;
    assert_mentions(&test.dead_letters()[0].error, &["Destination::stream"]);
    test.restart(app()).await.unwrap();
    test.advance(DAY - ms(1)).await;
    test.subscription("jobs").assert_called(0);
    test.advance(ms(1)).await;
    test.subscription("jobs").assert_called(1);
}
