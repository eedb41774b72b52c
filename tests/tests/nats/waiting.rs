//! A service that starts before its broker.

use std::time::Duration;

use callboard::prelude::*;
use callboard_tests::{Logs, PATIENCE, Scripted, Server, assert_mentions, eventually, healthy, ms};
use test_brokers::{Nats, free_port};
use tokio::time::timeout;

const HOUR: Duration = Duration::from_secs(3600);

async fn get(port: u16, path: &str) -> Result<(u16, String), String> {
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let response = client
        .get(format!("http://127.0.0.1:{port}{path}"))
        .send()
        .await;
    let response = response.map_err(|error| error.to_string())?;
    Ok((response.status().as_u16(), response.text().await.unwrap()))
}

async fn waits_for(port: u16, cause: &str) {
    eventually(async || match get(port, "/status").await? {
        (503, text) if text.contains("waiting for the broker") && text.contains(cause) => Ok(()),
        other => Err(format!("{other:?}")),
    })
    .await;
    assert_eq!(get(port, "/health/live").await.unwrap().0, 200);
    let ready = get(port, "/health/ready").await.unwrap();
    assert_eq!(
        ready,
        (503, "not ready: waiting for the broker\n".to_owned())
    );
}

#[tokio::test]
async fn it_is_live_and_not_ready_and_says_why_until_the_broker_comes() {
    let (logs, server, port) = (Logs::capture(), Server::with_jobs().await, free_port());
    server.stop();
    let handler = Scripted::default();
    let app = server.app(|b| _ = b.include(handler.on(Server::jobs())));
    let starting = tokio::spawn(app.admin(format!("127.0.0.1:{port}")).start());
    waits_for(port, "Connection refused").await;
    logs.line(&[&format!("waiting for the broker: {}", server.url())])
        .await;

    server.restart();
    let _app = starting.await.unwrap().unwrap();
    server.store("jobs", 1, &[]).await;
    handler.wait_for(1).await;
    assert_eq!(get(port, "/health/ready").await.unwrap().0, 200);
}

#[tokio::test]
async fn it_waits_for_a_cluster_that_has_no_leader_yet() {
    let (server, port) = (Server::cluster().await, free_port());
    server.nodes.iter().for_each(Nats::stop);
    server.nodes[0].restart();
    let app = server.app(|b| _ = b.include(Scripted::default().on(Server::jobs())));
    let starting = tokio::spawn(
        app.admin(format!("127.0.0.1:{port}"))
            .broker_wait(HOUR)
            .start(),
    );
    waits_for(port, "JetStream").await;
    server.nodes[1..].iter().for_each(Nats::restart);
    healthy(&timeout(PATIENCE, starting).await.unwrap().unwrap().unwrap()).await;
}

#[tokio::test]
async fn the_wait_ends_in_an_error_and_frees_the_admin_port() {
    let (closed, port) = (free_port(), free_port());
    let brokers: [callboard::Broker; 2] = [
        NatsBroker::new(format!("127.0.0.1:{closed}")).into(),
        PulsarBroker::new(format!("pulsar://127.0.0.1:{closed}")).into(),
    ];
    for broker in brokers {
        let app = Engine::new(AppInfo::new("test", "1")).with_broker(broker, |_| {});
        let (app, start) = (
            app.admin(format!("127.0.0.1:{port}")),
            std::time::Instant::now(),
        );
        let error = app.broker_wait(ms(600)).start().await.unwrap_err();
        assert_mentions(error, &["cannot connect", "Connection refused"]);
        assert!(start.elapsed() >= ms(600));
    }
}

#[tokio::test]
async fn what_waiting_cannot_mend_fails_at_once() {
    let nats = Nats::with_config("authorization { user: app, password: right }");
    let at =
        |credentials| NatsBroker::new(format!("nats://{credentials}@127.0.0.1:{}", nats.port()));
    let cases = [
        (at("app:wrong"), 1, "uthorization"),
        (at("app:right"), 1, "does not exist"),
        (
            NatsBroker::new(format!("127.0.0.1:{}", free_port())),
            0,
            "workers(0)",
        ),
    ];
    for (broker, workers, text) in cases {
        let app = Engine::new(AppInfo::new("test", "1")).broker_wait(HOUR);
        let app = app.with_broker(broker, |b| {
            _ = b
                .include(Scripted::default().on(Server::jobs()))
                .workers(workers)
        });
        assert_mentions(
            timeout(PATIENCE, app.start()).await.unwrap().unwrap_err(),
            &[text],
        );
    }
}
