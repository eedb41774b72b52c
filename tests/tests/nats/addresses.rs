//! Saved retries and folder letters belong to their broker, however its address is spelt.

use std::{fs, path::Path};

use callboard::{Selection, prelude::*};
use callboard_tests::{Job, Logs, Scripted, Step::*, eventually, health, ms};
use futures_util::StreamExt;
use tempfile::TempDir;
use test_brokers::{Nats, Proxy, free_port};

use crate::formats::{format_1_copies, format_1_letter};

async fn start(url: &str, state: &Path) -> RunningApp {
    let app = Engine::new(AppInfo::new("test", "1")).state_dir(state);
    let mount = |b: &mut callboard::Mounts<()>| _ = b.include(Scripted::default().on("jobs"));
    let app = app.with_broker(NatsBroker::new(url), mount);
    app.start().await.unwrap()
}

/// Servers with no JetStream, so that letters go to the folder. Every cluster has the same names.
async fn cluster(config: &str, no_advertise: bool) -> Vec<Nats> {
    let ports = [(); 3].map(|()| free_port());
    let routes = ports.map(|port| format!("nats://127.0.0.1:{port}"));
    let nodes = (0..).zip(ports).map(|(index, port)| {
        Nats::custom(&format!(
            "server_name: n{index}\n{config}\n\
             cluster {{ name: nats, no_advertise: {no_advertise}, listen: \"127.0.0.1:{port}\", routes: {routes:?} }}"
        ))
    });
    let nodes: Vec<_> = nodes.collect();
    formed(&nodes).await;
    nodes
}

async fn formed(nodes: &[Nats]) {
    for (from, to) in nodes
        .iter()
        .flat_map(|from| nodes.iter().map(move |to| (from, to)))
    {
        let from = async_nats::connect(from.url()).await.unwrap();
        let to = async_nats::connect(to.url()).await.unwrap();
        let inbox = to.new_inbox();
        let mut marks = to.subscribe(inbox.clone()).await.unwrap();
        eventually(async || {
            from.publish(inbox.clone(), "".into()).await.unwrap();
            let mark = tokio::time::timeout(ms(20), marks.next()).await;
            mark.map_err(|_| "there is no route".to_owned())
        })
        .await;
    }
}

/// A state folder with one retry and one letter of an app on `url`, once that knows of `servers`.
async fn saved_on(url: &str, servers: &[Nats]) -> TempDir {
    let state = TempDir::new().unwrap();
    let app = start(url, state.path()).await;
    let client = async_nats::connect(url).await.unwrap();
    let send = |step| client.publish("jobs", Job::bytes(1, &[step]));
    send(RetryNever).await.unwrap();
    for server in servers {
        let id = async_nats::connect(server.url())
            .await
            .unwrap()
            .server_info()
            .server_id;
        eventually(async || {
            let files = state
                .path()
                .join("test")
                .read_dir()
                .into_iter()
                .flatten()
                .flatten();
            let mut contents = files.filter_map(|file| fs::read(file.path()).ok());
            let is_named = contents.any(|it| it.windows(id.len()).any(|it| it == id.as_bytes()));
            is_named.then_some(()).ok_or(format!("{id} is not known"))
        })
        .await;
    }
    send(Reject).await.unwrap();
    health(&app, |it| it.counts.dead_lettered == 1).await;
    app.shutdown().await.unwrap();
    state
}

/// The same as the first release leaves it, which has one retry that is not overdue.
fn saved_by_the_first_release(address: &str) -> TempDir {
    let state = TempDir::new().unwrap();
    format_1_copies(state.path(), address);
    format_1_letter(state.path(), address);
    state
}

async fn letters(app: &RunningApp) -> u64 {
    let counts = app.dead_letters().count(Selection::default()).await;
    counts.unwrap().iter().map(|it| it.count).sum()
}

async fn finds(url: &str, state: &TempDir) {
    let app = start(url, state.path()).await;
    eventually(async || {
        (letters(&app).await == 1)
            .then_some(())
            .ok_or(format!("no letter on {url}"))
    })
    .await;
    health(&app, |it| it.pending_retries == 1).await;
    app.shutdown().await.unwrap();
}

async fn leaves(url: &str, state: &TempDir) {
    let logs = Logs::capture();
    let app = start(url, state.path()).await;
    (logs.line(&[state.path().to_str().unwrap(), "left there", "WARN"])).await;
    let health = app.health().subscriptions.remove(0);
    assert_eq!(
        (
            health.pending_retries,
            health.counts.received,
            letters(&app).await
        ),
        (0, 0, 0)
    );
    app.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_restarted_server_is_known_under_each_spelling() {
    let nats = Nats::without_jetstream();
    let (alias, absent) = (Proxy::start(nats.port()), Nats::without_jetstream());
    absent.stop();
    for url in [
        format!("localhost:{}", nats.port()),
        format!("{},{}", absent.url(), nats.url()),
        format!("127.0.0.1:{}", alias.port()),
    ] {
        let states = [
            saved_on(&nats.url(), &[]).await,
            saved_by_the_first_release(&nats.url()),
        ];
        nats.restart();
        for state in &states {
            finds(&url, state).await;
        }
    }
}

#[tokio::test]
async fn a_running_server_is_known_when_its_old_address_is_gone() {
    let nats = Nats::without_jetstream();
    let alias = Proxy::start(nats.port());
    let state = saved_on(&format!("127.0.0.1:{}", alias.port()), &[]).await;
    drop(alias);
    finds(&nats.url(), &state).await;
}

#[tokio::test]
async fn a_cluster_is_known_through_another_node_and_its_twin_is_not() {
    let (nodes, twin) = (cluster("", true).await, cluster("", true).await);
    let url = nodes[0].url();
    let states = [saved_on(&url, &[]).await, saved_by_the_first_release(&url)];
    nodes.iter().for_each(Nats::restart);
    formed(&nodes).await;
    for state in &states {
        leaves(&twin[0].url(), state).await;
        finds(&nodes[1].url(), state).await;
    }
}

#[tokio::test]
async fn a_cluster_is_known_after_the_node_that_was_used_has_gone() {
    let nodes = cluster("", true).await;
    let state = saved_on(&nodes[0].url(), &nodes).await;
    nodes[0].kill();
    finds(&nodes[2].url(), &state).await;
}

#[tokio::test]
async fn a_user_who_may_not_ask_for_the_servers_finds_those_that_the_cluster_advertises() {
    let config = r#"
        authorization { users: [{ user: app, password: x, permissions: { publish: { deny: "$SYS.>" } } }] }
        no_auth_user: app"#;
    let nodes = cluster(config, false).await;
    finds(&nodes[1].url(), &saved_on(&nodes[0].url(), &[]).await).await;
}

#[tokio::test]
async fn a_server_of_the_same_name_is_another_broker() {
    let [one, other] = [(); 2].map(|()| Nats::custom("server_name: nats"));
    let state = saved_on(&one.url(), &[]).await;
    one.stop();
    leaves(&other.url(), &state).await;
    one.restart();
    finds(&one.url(), &state).await;
}
