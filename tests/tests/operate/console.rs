//! The console in headless Chromium. The scenarios are in `tests/web/console-*.js`.

use std::sync::atomic::Ordering::Relaxed;

use callboard::prelude::*;
use callboard_tests::{Process, Scripted, Server, Step, eventually, health};
use test_brokers::{Proxy, free_port};

use crate::{
    admin::{TOKEN, nest},
    fleet::on_jetstream,
    replay::Mendable,
    shop::{Shop, console_of, order},
    stores::{jetstream, pulsar},
    web::{node, node_with},
};

#[tokio::test]
async fn the_example_is_watched_and_steered_and_its_payloads_stay_text() {
    let example = Process::service(
        env!("CARGO_BIN_EXE_example-console"),
        &[("CALLBOARD_ADMIN", "127.0.0.1:0")],
    )
    .await;
    node(&["console.js", "example", &console_of(&example).await]).await;
}

#[tokio::test]
async fn nested_in_a_host_its_letters_are_selected_paged_replayed_and_purged() {
    let (server, handler) = (Server::with_jobs().await, Mendable::default());
    let mount = subscriber(Server::jobs(), handler.clone())
        .name("jobs")
        .build();
    let app = server.run(|b| _ = b.include(mount)).await;
    let mut letters = 0;
    // One at a time, since letters that are stored at once have no order.
    let mut bury = async |payload: Vec<u8>| {
        server.send_with("jobs", &[], payload).await;
        letters += 1;
        health(&app, |it| it.counts.dead_lettered == letters).await;
    };
    for id in 0..64 {
        let steps: &[_] = if id < 4 { &[Step::Reject] } else { &[] };
        bury(callboard_tests::Job::bytes(id, steps).into()).await;
    }
    bury(br#"{"id": -1}"#.into()).await;
    bury(br#"{"id": -22}"#.into()).await;
    handler.is_mended.store(true, Relaxed);

    let arguments = ["console.js", "nested", &nest(&app).await, TOKEN];
    node_with(&arguments, async |_| bury(br#"{"id": -333}"#.into()).await).await;
    assert_eq!(
        handler.script.ids(),
        Vec::from_iter([0].into_iter().chain(0..64))
    );
    assert_eq!(server.stored(Server::DEFAULT_STORE).await.len(), 4);
}

#[tokio::test]
async fn a_change_reaches_only_the_replica_that_was_seen_and_only_in_time() {
    let (server, shop) = jetstream().await;
    let shop = shop.fixed().with("CALLBOARD_ADMIN_TOKEN", TOKEN);
    let (first, mut second) = (shop.serve().await, shop.serve().await);
    let urls = [console_of(&first).await, console_of(&second).await];
    let host = async |step: &str| match step {
        "freeze" => first.signal("STOP"),
        "thaw" => first.signal("CONT"),
        "assert that no replica is paused" => {
            for url in &urls {
                let status = shop.run(&format!("status --json --admin {url}")).await;
                assert_eq!(status.json()[0]["subscriptions"][1]["paused"], false);
            }
        }
        "send 30" => {
            second.terminate().await;
            server.send_all("orders", 0..30, &[]).await;
        }
        _ => panic!("{step}"),
    };
    node_with(&["console.js", "replicas", &urls[0], TOKEN, &urls[1]], host).await;
}

/// A mended service that keeps its admin port when it restarts.
struct Replica {
    shop: Shop,
    port: u16,
    process: Process,
}

impl Replica {
    /// It has three letters, and until it restarts, it hangs on the second.
    async fn with_letters(shop: Shop, send: impl AsyncFn(String)) -> Self {
        for id in 1..=3 {
            shop.bury(id as usize, send(order(id))).await;
        }
        let port = free_port();
        let shop = shop
            .fixed()
            .with("CALLBOARD_ADMIN", &format!("127.0.0.1:{port}"));
        let process = shop.with("HANGS_ON", "2").spawn("run");
        console_of(&process).await;
        Self {
            shop,
            port,
            process,
        }
    }

    async fn restart(&mut self) {
        self.process.signal("KILL");
        self.process.exit().await;
        self.process = self.shop.spawn("run");
        let connect = || std::net::TcpStream::connect(("127.0.0.1", self.port));
        eventually(async || connect().map_err(|error| error.to_string())).await;
    }
}

#[tokio::test]
async fn it_says_what_it_does_not_know_and_recovers_from_each_outage() {
    let (server, shop) = jetstream().await;
    let send = async |it| server.send_with("orders", &[], it).await;
    let mut replica = Replica::with_letters(shop, send).await;
    let network = Proxy::start(replica.port);
    let url = format!("http://127.0.0.1:{}/console", network.port());
    let host = async |step: &str| match step {
        "cut the network" => network.swallow(),
        "mend the network" => {
            network.restore();
            network.cut();
        }
        "restart" => replica.restart().await,
        "stop the broker" => server.stop(),
        "start the broker" => server.restart(),
        _ => panic!("{step}"),
    };
    node_with(&["console.js", "outages", &url], host).await;
}

#[tokio::test]
async fn on_pulsar_a_replay_is_followed_and_its_rest_is_purged() {
    let (topic, shop) = pulsar();
    let mut replica = Replica::with_letters(shop, async |it| topic.send_with(&[], it).await).await;
    let url = console_of(&replica.process).await;
    node_with(&["console.js", "pulsar", &url], async |_| {
        replica.restart().await
    })
    .await;
    assert_eq!(replica.shop.export("").await.len(), 0);
}

#[tokio::test]
async fn nested_in_one_replica_it_shows_and_steers_them_all() {
    let (server, shop) = on_jetstream().await;
    let (server, handler) = (server.and_jobs().await, Scripted::default());
    let mount = subscriber(Server::jobs(), handler).name("billing").build();
    let link = Proxy::start(server.port());
    let broker = NatsBroker::new(format!("nats://127.0.0.1:{}", link.port()));
    let app = server
        .engine()
        .with_broker(broker, |b| _ = b.include(mount));
    let app = app.fleet().start().await.unwrap();
    let named = |host| shop.with("HOSTNAME", host).with("VERSION", "<b>2</b>");
    let (frozen, mut stopped) = (named("web-1").serve().await, named("web-2").serve().await);
    let mut later = None;
    let host = async |step: &str| match step {
        "send 30" => server.send_all("orders", 0..30, &[]).await,
        "replace web-2" => {
            stopped.terminate().await;
            later = Some(named("web-3").serve().await);
        }
        "freeze" => frozen.signal("STOP"),
        "thaw" => frozen.signal("CONT"),
        "cut the network" => link.swallow(),
        "mend the network" => {
            link.restore();
            link.cut();
        }
        _ => panic!("{step}"),
    };
    node_with(&["console.js", "fleet", &nest(&app).await, TOKEN], host).await;
}

#[tokio::test]
async fn partitions_are_listed_and_an_entity_is_looked_up_wherever_it_lives() {
    let (server, shop) = on_jetstream().await;
    let shop = shop.with("TALLY", "tally").with("PARTITIONS", "1");
    let mut owner = shop.with("HOSTNAME", "web-1").serve().await;
    server.send_with("orders", &[], order(7)).await;
    eventually(async || {
        let ran = shop.run("entity show tally 7").await;
        (ran.code == 0).then_some(()).ok_or(ran.err)
    })
    .await;
    let spare = shop.with("HOSTNAME", "web-2").serve().await;
    let arguments = ["console.js", "entities", &console_of(&spare).await];
    node_with(&arguments, async |_| owner.terminate().await).await;
}
