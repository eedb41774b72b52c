//! Entities whose logs are in JetStream, through faults, compaction and restricted roles.

use std::{collections::BTreeSet, ops::Range};

use callboard::{Entity, prelude::*};
use callboard_tests::{Job, Server, assert_mentions, cause, eventually, health};
use serde::{Deserialize, Serialize};
use test_brokers::{Nats, Proxy};

use crate::{logs::LOGS, partitions::owns};

const KEYS: u64 = 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Account {
    ids: Vec<u64>,
}

#[subscriber(Server::jobs())]
async fn book(job: &Job, mut account: Entity<Account>) -> Reply<u64> {
    account.ids.push(job.id);
    Reply(job.id)
}

fn ledger(b: &mut Mounts) {
    let mount = b.include(book).by_key_of(|job: &Job| job.id % KEYS);
    mount.partitions(4).workers(8).reply_to("booked");
}

async fn prepare(nodes: Vec<Nats>) -> Server {
    let server = Server::on_all(nodes).await.and_jobs().await;
    server.add_stream("BOOKED", "booked").await;
    server
}

async fn start(server: &Server, broker: NatsBroker) -> RunningApp {
    server
        .engine()
        .with_broker(broker, ledger)
        .start()
        .await
        .unwrap()
}

/// Stores each once, whatever happens to the stream's leader.
async fn store(server: &Server, ids: Range<u64>) {
    for id in ids {
        eventually(async || {
            let mut headers = async_nats::HeaderMap::new();
            headers.insert("Nats-Msg-Id", id.to_string());
            let sent = server
                .jetstream
                .publish_with_headers("jobs", headers, Job::bytes(id, &[]));
            sent.await
                .map_err(|it| it.to_string())?
                .await
                .map_err(|it| it.to_string())
        })
        .await;
    }
}

/// Asserts that each of `count` jobs changed its account once, in order, and has one output.
async fn assert_booked(server: &Server, app: &RunningApp, count: u64) {
    server.filled("BOOKED", count).await;
    for key in 0..KEYS {
        let read = async || {
            app.entity::<Account>("book", key)
                .await
                .map_err(|it| it.to_string())
        };
        let ids = Vec::from_iter((key..count).step_by(KEYS as usize));
        assert_eq!(eventually(read).await, Some(Account { ids }));
    }
    let outputs = server.stored("BOOKED").await;
    let distinct = BTreeSet::from_iter(outputs.iter().map(|it| &it.payload));
    assert_eq!(
        (outputs.len(), distinct.len()),
        (count as usize, count as usize)
    );
}

#[tokio::test]
async fn an_owner_that_is_cut_off_commits_nothing_and_takes_its_share_again() {
    let server = prepare(vec![Nats::start()]).await;
    let proxy = Proxy::start(server.port());
    let cut = start(
        &server,
        NatsBroker::new(format!("127.0.0.1:{}", proxy.port())),
    )
    .await;
    let other = start(&server, NatsBroker::new(server.url())).await;
    owns(&cut, 2).await;
    owns(&other, 2).await;
    server.send_all("jobs", 0..500, &[]).await;
    server.filled("BOOKED", 20).await;
    proxy.swallow();
    server.send_all("jobs", 500..700, &[]).await;
    assert_booked(&server, &other, 700).await;
    proxy.cut();
    proxy.restore();
    owns(&other, 2).await;
    server.send_all("jobs", 700..900, &[]).await;
    assert_booked(&server, &cut, 900).await;
}

async fn outlast_an_election(nodes: Vec<Nats>) {
    let server = prepare(nodes).await;
    let broker = || NatsBroker::new(server.url());
    let apps = [
        start(&server, broker()).await,
        start(&server, broker()).await,
    ];
    owns(&apps[1], 2).await;
    let leader = server.leader_of(LOGS).await;
    store(&server, 0..200).await;
    leader.kill();
    store(&server, 200..400).await;
    assert_booked(&server, &apps[0], 400).await;
}

#[tokio::test]
async fn each_input_counts_once_through_the_death_of_the_logs_leader() {
    outlast_an_election(Nats::cluster(3)).await;
}

#[tokio::test]
async fn each_input_counts_once_through_an_election_on_the_oldest_release() {
    outlast_an_election(Nats::oldest_cluster(3)).await;
}

#[subscriber(Server::jobs())]
async fn fill(job: &Job, mut text: Entity<String>) -> Reply<u64> {
    *text = format!("{:05}", job.id).repeat(8000);
    Reply(job.id)
}

const ROLE: [&str; 11] = [
    "$JS.API.STREAM.INFO.JOBS",
    "$JS.API.STREAM.MSG.GET.JOBS",
    "$JS.API.CONSUMER.INFO.JOBS.workers",
    "$JS.API.CONSUMER.CREATE.JOBS.>",
    "$JS.API.CONSUMER.MSG.NEXT.JOBS.*",
    "_CALLBOARD.dead.>",
    "$JS.API.STREAM.*.OWN",
    "$JS.API.STREAM.MSG.GET.OWN",
    "$JS.API.CONSUMER.CREATE.OWN.>",
    "$JS.API.CONSUMER.MSG.NEXT.OWN.*",
    "$JS.API.CONSUMER.DELETE.*.*",
];

/// The permissions that the manual lists, less one, and those of the test's own outputs.
fn role(without: &str) -> String {
    let streams = [LOGS, "CALLBOARD_CHANNELS_test", Server::DEFAULT_STORE];
    let granted = ROLE.iter().filter(|it| **it != without);
    let granted = granted.flat_map(|it| streams.map(|stream| it.replace("OWN", stream)));
    let outputs = ["jobs", "booked", "$JS.API.STREAM.NAMES"].map(str::to_owned);
    let publish = Vec::from_iter(BTreeSet::from_iter(granted.chain(outputs)));
    format!("{{ publish: {publish:?}, subscribe: [\"_INBOX.>\"] }}")
}

#[tokio::test]
async fn the_documented_role_is_enough_to_commit_compact_and_restore() {
    let (server, broker) = Server::restricted(&role("")).await;
    let mount = |b: &mut Mounts| {
        _ = b
            .include(fill)
            .by_key_of(|job: &Job| job.id % 4)
            .partitions(1)
    };
    let app = server
        .engine()
        .with_broker(broker, mount)
        .start()
        .await
        .unwrap();
    // One at a time, so that each is a commit: 16 MB in all, for 160 kB of state.
    for id in 0..400 {
        let job = app.publisher().publish(
            "jobs",
            &Job {
                id,
                steps: Vec::new(),
            },
        );
        assert_eq!(
            app.ask::<u64>("fill", job, callboard_tests::PATIENCE)
                .await
                .unwrap(),
            id
        );
    }
    health(&app, |it| it.causes.is_empty()).await;
    app.shutdown().await.unwrap();
    let kept = server.stream(LOGS).await.cached_info().state.bytes;
    assert!(kept < 4 << 20, "{kept}");
    let app = server
        .engine()
        .with_broker(server.broker_as("app"), mount)
        .start()
        .await
        .unwrap();
    let text = app.entity::<String>("fill", 3).await.unwrap();
    assert!(text == Some("00399".repeat(8000)));
}

#[tokio::test]
async fn a_missing_permission_is_named_by_check_and_by_start_up_or_health() {
    let each = ROLE[..10].iter().map(async |missing| {
        let (server, broker) = Server::restricted(&role(missing)).await;
        let start = missing.replace("OWN", "*");
        let named = start.split(['*', '>']).next().unwrap();
        let report = server.engine().with_broker(broker, ledger).check().await;
        assert_mentions(format!("{report:?}"), &["Permissions Violation", named]);
        let app = server.engine().with_broker(server.broker_as("app"), ledger);
        match app.start().await {
            Err(refusal) => assert_mentions(refusal, &[named]),
            Ok(app) => _ = cause(&app, named).await,
        }
    });
    futures_util::future::join_all(each).await;
}

#[tokio::test]
async fn check_leaves_every_stream_of_an_app_that_has_run_as_it_was() {
    for node in [Nats::start(), Nats::oldest()] {
        let server = prepare(vec![node]).await;
        let app = || {
            server
                .engine()
                .fleet()
                .with_broker(NatsBroker::new(server.url()), ledger)
        };
        let running = app().start().await.unwrap();
        store(&server, 0..KEYS).await;
        server
            .jetstream
            .publish("jobs", "junk".into())
            .await
            .unwrap();
        assert_booked(&server, &running, KEYS).await;
        server.filled(Server::DEFAULT_STORE, 1).await;
        running.shutdown().await.unwrap();

        let contents = async || {
            let mut all = Vec::new();
            for name in [LOGS, Server::DEFAULT_STORE, "JOBS", "BOOKED"] {
                let state = server.stream(name).await.cached_info().state.clone();
                all.push((name, state.messages, state.last_sequence));
            }
            all
        };
        let before = contents().await;
        assert_eq!(app().check().await.problems, []);
        assert_eq!(contents().await, before);
    }
}
