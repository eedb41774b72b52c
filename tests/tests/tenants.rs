//! What mounting and unmounting leave behind. It counts for the whole process, so it is the only
//! test in its program.

use std::sync::Arc;

use callboard::{Source, prelude::*};
use callboard_tests::{Server, eventually};

const TENANTS: usize = 500;

/// Its count shows whether anything still holds a subscription.
struct Tenant(#[allow(dead_code)] Arc<()>);

impl Handle<Raw> for Tenant {
    async fn handle(&self, _: &Raw, _: &(), _: &mut Context<'_>) -> Result<(), HandlerOutcome> {
        Ok(())
    }
}

fn threads_and_descriptors() -> [usize; 2] {
    ["task", "fd"].map(|it| {
        std::fs::read_dir(format!("/proc/self/{it}"))
            .unwrap()
            .count()
    })
}

fn resident_kib() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status
        .lines()
        .find_map(|it| it.strip_prefix("RssAnon:"))
        .unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

#[tokio::test]
async fn five_hundred_tenants_leave_no_thread_descriptor_or_memory_behind() {
    let (server, held) = (Server::start().await, Arc::new(()));
    let stream = JetStreamSubject::new("stored.>", "STORED")
        .durable("all")
        .create_stream();
    let app = server
        .run(|b| _ = b.include(subscriber(stream, Tenant(Arc::default())).build()))
        .await;
    let (before, mut resident) = (threads_and_descriptors(), Vec::new());
    for round in 1..=4 {
        let subject = |it| format!("{}.{it}", if it % 10 == 0 { "stored" } else { "core" });
        for tenant in 0..TENANTS {
            let source: Source = match tenant % 10 {
                0 => JetStreamSubject::new(subject(tenant), "STORED")
                    .durable(format!("t{tenant}"))
                    .into(),
                _ => subject(tenant).into(),
            };
            let handler = subscriber(source, Tenant(held.clone())).name(format!("t{tenant}"));
            app.mount(|b: &mut Mounts| _ = b.include(handler.build()))
                .await
                .unwrap();
            server.send_with(&subject(tenant), &[], "x").await;
        }
        eventually(async || {
            let all = app.health().subscriptions;
            let done = all.iter().filter(|it| it.counts.acked > 0).count();
            (done == TENANTS + 1)
                .then_some(())
                .ok_or(format!("{done} in round {round}"))
        })
        .await;
        let names = Vec::from_iter((0..TENANTS).map(|it| format!("t{it}")));
        futures_util::future::try_join_all(names.iter().map(|it| app.unmount(it)))
            .await
            .unwrap();
        eventually(async || {
            let (now, holders) = (threads_and_descriptors(), Arc::strong_count(&held) - 1);
            let is_clean = now[0] <= before[0] && now[1] <= before[1] && holders == 0;
            is_clean.then_some(()).ok_or(format!(
                "{before:?} became {now:?}, and {holders} handlers live"
            ))
        })
        .await;
        resident.push(resident_kib());
    }
    // The allocator keeps what the first rounds took, so the last two are compared with those.
    let kib_each = resident[3].saturating_sub(resident[1]) / (2 * TENANTS);
    assert!(kib_each < 4, "{resident:?}");
    app.shutdown().await.unwrap();
}
