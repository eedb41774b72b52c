//! The scripted handler as a service, for tests that signal or kill one. The environment sets it up.

use std::{env, str::FromStr, time::Duration};

use callboard::{Broker, Source, prelude::*};
use callboard_tests::{Job, Scripted, Server, Topic, ms};

struct Printing;

impl Handle<Job> for Printing {
    async fn handle(&self, job: &Job, _: &(), ctx: &mut Context<'_>) -> Result<(), HandlerOutcome> {
        println!("call {} attempt {}", job.id, ctx.attempt());
        Scripted::default().handle(job, &(), ctx).await?;
        println!("done {}", job.id);
        Ok(())
    }
}

fn setting<T: FromStr>(name: &str) -> Option<T> {
    env::var(name).ok()?.parse().ok()
}

#[callboard::app]
fn app() -> impl App {
    let url: String = setting("URL").unwrap();
    let (broker, source): (Broker, Source) = match &*env::var("SOURCE").unwrap() {
        "core" => (NatsBroker::new(url).into(), "jobs".into()),
        "jetstream" => (
            NatsBroker::new(url).into(),
            Server::jobs()
                .ack_wait(ms(setting("ACK_WAIT").unwrap_or(30_000)))
                .into(),
        ),
        "pulsar" => (
            PulsarBroker::new(url).into(),
            PulsarSubscription::new(env::var("TOPIC").unwrap(), Topic::WORKERS).into(),
        ),
        other => panic!("no source {other}"),
    };
    let engine = Engine::new(AppInfo::new("test", "1")).after_start(async |_, _| {
        if env::var("SLOW_HOOK").is_ok() {
            println!("the hook has started");
            std::future::pending::<()>().await;
        }
        Ok::<_, String>(())
    });
    engine.with_broker(broker, |b| {
        if env::var("OTHERS").is_ok() {
            let source = JetStreamSubject::new("others", "OTHERS").durable("workers");
            let others = subscriber(source.ack_wait(ms(1000)), Printing).build();
            b.include(others).name("others").max_attempts(1);
        }
        let mount = b.include(subscriber(source, Printing).build());
        mount
            .name("jobs")
            .workers(setting("WORKERS").unwrap_or(1))
            .backoff(ms(50));
        if let Some(attempts) = setting("MAX_ATTEMPTS") {
            mount.max_attempts(attempts);
        }
        if let Some(size) = setting::<u64>("IDS_PER_KEY") {
            mount.by_key_of(move |job: &Job| job.id / size);
        }
        if let Some(partitions) = setting("PARTITIONS") {
            mount.partitions(partitions);
        }
        if let Some(bytes) = setting("MAILBOX_BYTES") {
            mount.mailbox_bytes(bytes);
        }
        if let Some(timeout) = setting("TIMEOUT") {
            mount.timeout(ms(timeout));
        }
        if let Some(crashes) = setting("STOP_AFTER") {
            mount.supervision(Supervision::stop_after(crashes, Duration::from_secs(600)));
        }
    })
}
