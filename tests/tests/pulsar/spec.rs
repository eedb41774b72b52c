//! The two ways to write the archiver that must keep compiling as they are, and the examples.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use callboard::{Outcome, prelude::*, testing::TestApp};
use callboard_tests::{Process, Topic};
use serde::{Deserialize, Serialize};
use test_brokers::Pulsar;

#[derive(Serialize, Deserialize)]
struct Export {
    id: u64,
}

/// Refuses its first upload.
#[derive(Clone, Default)]
struct Archive(Arc<AtomicBool>);

impl Archive {
    async fn upload(&self, _: &Export) -> Result<(), &'static str> {
        self.0.swap(true, Relaxed).then_some(()).ok_or("busy")
    }
}

#[derive(Clone, FromRef)]
struct AppState {
    archive: Archive,
}

#[rustfmt::skip]
mod with_macros {
    use super::*;

    const BACKOFF: Duration = Duration::from_secs(30);

    #[subscriber(
        PulsarSubscription::new("exports", "archiver").ack_timeout(Duration::from_secs(60))
    )]
    async fn upload(export: &Export, State(archive): State<Archive>) -> HandlerOutcome {
        match archive.upload(export).await {
            Ok(()) => HandlerOutcome::ack(),
            Err(err) => {
                tracing::warn!(export.id, %err, "upload failed, trying again later");
                HandlerOutcome::retry_after(BACKOFF)
            }
        }
    }

    #[tokio::test]
    async fn a_refused_export_is_uploaded_again() {
        let archive = Archive::default();
        let app = Engine::new(AppInfo::new("archiver", "0.1.0"))
            .on_startup(async move |()| Ok::<_, Infallible>(AppState { archive }))
            .with_broker(PulsarBroker::new("pulsar://127.0.0.1:1"), |b| _ = b.include(upload));
        retries_once(app, BACKOFF).await;
    }
}

#[rustfmt::skip]
mod by_hand {
    use super::*;

    const BACKOFF: Duration = Duration::from_secs(30);

    struct Upload;

    impl Handle<Export, (), (), (), AppState> for Upload {
        async fn handle(
            &self,
            export: &Export,
            _outs: &(),
            ctx: &mut Context<'_, (), AppState>,
        ) -> Result<(), HandlerOutcome> {
            ctx.state().archive.upload(export).await.map_err(|err| {
                tracing::warn!(export.id, %err, "upload failed, trying again later");
                HandlerOutcome::retry_after(BACKOFF)
            })
        }
    }

    fn app() -> impl App<State = AppState> {
        Engine::new(AppInfo::new("archiver", "0.1.0"))
            .on_startup(async move |()| {
                Ok::<_, Infallible>(AppState {
                    archive: Archive::default(),
                })
            })
            .with_broker(PulsarBroker::new("pulsar://localhost:6650"), |b| {
                b.include(
                    subscriber(
                        PulsarSubscription::new("exports", "archiver")
                            .ack_timeout(Duration::from_secs(60)),
                        Upload,
                    )
                    .build(),
                );
            })
    }

    #[tokio::test]
    async fn a_refused_export_is_uploaded_again() {
        retries_once(app(), BACKOFF).await;
    }
}

async fn retries_once(app: impl App, backoff: Duration) {
    let app = TestApp::start(app).await.unwrap();
    let name = app.health().subscriptions.remove(0).name;
    app.publish("exports", &Export { id: 1 }).await;
    app.advance(backoff).await;
    app.subscription(&name)
        .assert_outcomes(&[Outcome::RetryAfter(backoff), Outcome::Ack]);
}

#[tokio::test]
async fn both_examples_archive_a_refused_and_a_hung_export() {
    let topic = Topic::on(Pulsar::shared(), "exports");
    for program in [
        env!("CARGO_BIN_EXE_example-pulsar"),
        env!("CARGO_BIN_EXE_example-manual-pulsar"),
    ] {
        let mut example = Process::service(program, &[("PULSAR_URL", &topic.broker.url())]).await;
        for (id, first_try, attempt) in [(1, "fine", 1), (2, "refused", 2), (3, "hangs", 2)] {
            let export = format!(r#"{{"id": {id}, "first_try": "{first_try}"}}"#);
            topic.send_with(&[], export).await;
            let line = format!("archived export.id={id} attempt={attempt}");
            example.line(&[&line]).await;
        }
        example.terminate().await;
        assert_eq!(topic.broker.backlog("exports", "archiver"), 0);
    }
}
