//! The limits on the admin port's connections, and on settings.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use callboard::prelude::*;
use callboard_tests::{Job, PATIENCE, Scripted, Step, assert_mentions, eventually, health, ms};
use serde_json::Value;
use test_brokers::free_port;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::oneshot,
    time::{sleep, timeout},
};

use crate::{replay::engine, shop::Shop};

const PROBE: &str = "GET /health/live HTTP/1.1\r\nHost: localhost\r\n";
const TUNE: &str = "POST /subscriptions/jobs/tune HTTP/1.1\r\nHost: localhost\r\n\
    Content-Type: application/json\r\n";
const HUGE: &str = "10000000000000000000";

fn app(engine: Engine, broker: &MemoryBroker) -> Engine {
    engine.with_broker(broker.clone(), |b| {
        b.include(Scripted::default().on("jobs"));
    })
}

async fn start(broker: &MemoryBroker) -> (RunningApp, SocketAddr) {
    let app = app(engine(), broker).admin("127.0.0.1:0").start().await;
    let app = app.unwrap();
    let address = app.admin_address().unwrap();
    (app, address)
}

async fn send(address: SocketAddr, text: &str) -> TcpStream {
    let mut socket = TcpStream::connect(address).await.unwrap();
    socket.write_all(text.as_bytes()).await.unwrap();
    socket
}

/// What comes until the server closes the connection.
async fn rest(socket: &mut TcpStream) -> String {
    let mut bytes = Vec::new();
    let closed = timeout(PATIENCE, socket.read_to_end(&mut bytes)).await;
    drop(closed.expect("it is still open"));
    String::from_utf8(bytes).unwrap()
}

async fn ask(address: SocketAddr, head: &str, body: &str) -> String {
    let length = body.len();
    let request = format!("{head}Connection: close\r\nContent-Length: {length}\r\n\r\n{body}");
    rest(&mut send(address, &request).await).await
}

/// Nothing, half a head, half a body, and a whole request with nothing after it.
fn stalls() -> [String; 4] {
    [
        String::new(),
        PROBE.to_owned(),
        format!("{TUNE}Content-Length: 1000\r\n\r\n{{"),
        format!("{PROBE}\r\n"),
    ]
}

async fn probe_through_a_crowd(address: SocketAddr) {
    for stall in stalls() {
        let mut crowd = Vec::new();
        for _ in 0..200 {
            crowd.push(send(address, &stall).await);
        }
        assert_mentions(ask(address, PROBE, "").await, &["200 OK"]);
        // All were accepted before the probe, so the bound has been applied to them.
        let open = sockets_at(address);
        assert!(open <= 1 + 64, "{open} are open after {stall:?}");
    }
}

#[tokio::test]
async fn connections_are_bounded_and_probes_get_through_from_the_start() {
    let address = SocketAddr::from(([127, 0, 0, 1], free_port()));
    let ((began, has_begun), (go, may_go)) = (oneshot::channel(), oneshot::channel());
    let engine = engine().on_startup(async |()| {
        began.send(()).unwrap();
        may_go.await
    });
    let app = app(engine, &MemoryBroker::new()).admin(address.to_string());
    let starting = tokio::spawn(app.start());
    has_begun.await.unwrap();
    probe_through_a_crowd(address).await;
    go.send(()).unwrap();
    let _app = starting.await.unwrap().unwrap();
    probe_through_a_crowd(address).await;
}

#[tokio::test]
async fn idle_and_slow_connections_are_closed() {
    let (_app, address) = start(&MemoryBroker::new()).await;
    let idle = stalls().map(async |stall| drop(rest(&mut send(address, &stall).await).await));
    let keep_sending = async |start: String, more: &str, pause| {
        let mut socket = send(address, &start).await;
        let sending = async {
            while socket.write_all(more.as_bytes()).await.is_ok() {
                sleep(pause).await;
            }
        };
        timeout(PATIENCE, sending).await.expect("it is still open");
    };
    let unread = "GET /console HTTP/1.1\r\nHost: localhost\r\n\r\n".repeat(1000);
    tokio::join!(
        futures_util::future::join_all(idle),
        keep_sending(format!("{PROBE}Slow: "), "x", ms(500)),
        keep_sending(stalls()[2].clone(), " ", ms(500)),
        keep_sending(String::new(), &unread, ms(0)),
    );
}

#[tokio::test]
async fn the_port_is_closed_when_shutdown_returns() {
    let address = SocketAddr::from(([127, 0, 0, 1], free_port()));
    for _ in 0..100 {
        let app = app(engine(), &MemoryBroker::new()).admin(address.to_string());
        // A process that another test is forking holds every descriptor for a moment.
        eventually(async || std::net::TcpListener::bind(address).map_err(|it| it.to_string()))
            .await;
        let app = app.start().await.unwrap();
        let mut socket = send(address, &format!("{PROBE}\r\n")).await;
        socket.read_u8().await.unwrap();
        app.shutdown().await.unwrap();
        assert_eq!(sockets_at(address), 0);
    }
}

/// How many sockets this process has on a port. A client cannot tell, since a process that another
/// test is forking keeps closed ones open for a moment.
fn sockets_at(address: SocketAddr) -> usize {
    let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
    let port = format!(":{:04X}", address.port());
    let rows = table
        .lines()
        .map(|it| Vec::from_iter(it.split_whitespace()));
    let rows = rows.filter(|row| row[1].ends_with(&port));
    let sockets = Vec::from_iter(rows.map(|row| PathBuf::from(format!("socket:[{}]", row[9]))));
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let targets = descriptors.flat_map(|it| std::fs::read_link(it.path()));
    targets.filter(|it| sockets.contains(it)).count()
}

#[tokio::test]
async fn a_tune_request_past_a_limit_changes_nothing() {
    let (app, address) = start(&MemoryBroker::new()).await;
    for (field, value, text) in [
        ("workers", HUGE, "too many; use 1000000 at most"),
        ("workers", "1000001", "too many; use 1000000 at most"),
        ("workers", "1e30", "a whole number from 1 to 1000000"),
        ("workers", "-1", "a whole number from 1 to 1000000"),
        ("workers", "0", "use 1 or more"),
        ("mailbox", HUGE, "use 100000000 at most"),
        ("rate", r#""5000000000/s""#, "use 4294967295 at most"),
        ("rate", r#""1/400d""#, "366 days at most"),
    ] {
        let mut body = serde_json::json!({ "workers": 2, "mailbox": 2, "rate": "2/s" });
        body[field] = serde_json::from_str::<Value>(value).unwrap();
        let answer = ask(address, TUNE, &body.to_string()).await;
        assert_mentions(answer, &["400 Bad Request", text]);
    }
    let it = app.subscription("jobs").unwrap().snapshot();
    assert_eq!((it.workers, it.mailbox, it.rate_limit), (1, None, None));
}

#[tokio::test]
async fn live_settings_work_at_their_limits_and_are_refused_past_them() {
    let broker = MemoryBroker::new();
    let (app, _) = start(&broker).await;
    let jobs = app.subscription("jobs").unwrap();
    for (result, text) in [
        (jobs.set_workers(usize::MAX), "1000000 at most"),
        (jobs.set_workers_auto(1..=1_000_001), "1000000 at most"),
        (jobs.set_mailbox(100_000_001), "100000000 at most"),
        (jobs.set_rate_limit(1, Duration::MAX), "366 days at most"),
        (jobs.set_rate_limit(1, Duration::ZERO), "above zero"),
    ] {
        assert_mentions(result.unwrap_err(), &[text]);
    }
    jobs.set_workers(1_000_000).unwrap();
    jobs.set_mailbox(100_000_000).unwrap();
    jobs.set_rate_limit(u32::MAX, ms(1000)).unwrap();
    (0..100).for_each(|id| {
        broker
            .publish("jobs", Job::bytes(id, &[Step::Sleep(1)]))
            .unwrap()
    });
    health(&app, |it| it.counts.acked == 100).await;
}

#[tokio::test]
async fn start_up_has_the_same_limits() {
    let app = engine().with_broker(MemoryBroker::new(), |b| {
        (b.include(Scripted::default().on("jobs")))
            .workers(1_000_001)
            .mailbox(usize::MAX)
            .rate_limit(1, Duration::MAX)
            .circuit_breaker(CircuitBreaker::new(usize::MAX, ms(1)));
    });
    let settings = ["workers(", "mailbox(", "rate_limit(", "circuit_breaker("];
    assert_mentions(app.start().await.unwrap_err(), &settings);
}

#[tokio::test]
async fn so_have_a_file_the_environment_and_the_command_line() {
    let (folder, shop) = (tempfile::tempdir().unwrap(), Shop::default());
    let path = folder.path().join("settings.toml");
    let with_file = shop.with("CALLBOARD_SETTINGS", path.to_str().unwrap());
    for value in [HUGE, &HUGE.repeat(3)] {
        let text = format!("workers({value}) is too many; use 1000000 at most");
        std::fs::write(&path, format!("subscriptions.billing.workers = {value}")).unwrap();
        let error = with_file.run("check").await.exits(1).err;
        assert_mentions(error, &["settings.toml", &text]);
        let variable = "CALLBOARD__SUBSCRIPTIONS__BILLING__WORKERS";
        let error = shop.with(variable, value).run("check").await.exits(1).err;
        assert_mentions(error, &[variable, &text]);
        let command = format!("tune billing --workers {value}");
        assert_mentions(shop.run(&command).await.exits(2).err, &[&text]);
    }
}
