//! The broker goes away, in each way that it can.

use std::time::{Duration, Instant};

use callboard::{EventKind, prelude::*};
use callboard_tests::{
    Logs, Scripted, Server, Step::*, assert_mentions, cause, eventually, health, healthy, ms,
};
use test_brokers::{Nats, Proxy};

/// An app with a JetStream and a Core subscription, named after the test for the logs' sake.
async fn both(server: &Server, url: String, handler: &Scripted, name: &str) -> RunningApp {
    let app = server.engine().with_broker(NatsBroker::new(url), |b| {
        b.include(handler.on(Server::jobs()))
            .name(format!("{name}-stream"));
        b.include(handler.on("core")).name(format!("{name}-core"));
    });
    app.start().await.unwrap()
}

async fn recovers(server: &Server, app: &RunningApp, handler: &Scripted, within: Duration) {
    let (back, calls) = (Instant::now(), handler.count());
    healthy(app).await;
    server.round_trip().await;
    server.send("jobs", 100, &[]).await;
    server.send("core", 101, &[]).await;
    eventually(async || {
        let ids = handler.ids();
        (ids[calls..].contains(&100) && ids.contains(&101))
            .then_some(())
            .ok_or(format!("{ids:?}"))
    })
    .await;
    assert!(back.elapsed() < within, "took {:?}", back.elapsed());
}

#[tokio::test]
async fn a_restart_or_a_kill_is_reported_and_survived() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let app = both(&server, server.url(), &handler, "restarted").await;
    for stop in [Nats::stop, Nats::kill] {
        stop(&server);
        cause(&app, "disconnected from nats://127.0.0.1").await;
        assert!(!app.health().is_ready());
        server.restart();
        recovers(&server, &app, &handler, Duration::from_secs(10)).await;
    }
    let mut events = app.events();
    while !matches!(
        events.recv().await.unwrap().kind,
        EventKind::Disconnected { .. }
    ) {}
}

#[tokio::test]
async fn a_minute_s_outage_is_quiet_and_due_copies_wait_for_its_end() {
    let logs = Logs::capture();
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let app = both(&server, server.url(), &handler, "minute").await;
    server.send("core", 1, &[RetryAfter(2000), Ack]).await;
    health(&app, |it| it.pending_retries == 1).await;
    server.kill();
    cause(&app, "retries are due and waiting").await;
    // The outage's length is what is being tested.
    tokio::time::sleep(Duration::from_secs(60)).await;
    assert!(
        logs.lines_with("minute-").len() <= 3,
        "{:#?}",
        logs.lines_with("minute-")
    );

    server.restart();
    recovers(&server, &app, &handler, Duration::from_secs(10)).await;
    assert_eq!(
        handler
            .calls()
            .iter()
            .filter(|call| **call == (1, 2))
            .count(),
        1
    );
}

#[tokio::test]
async fn a_link_that_swallows_traffic_is_noticed_and_replaced() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let proxy = Proxy::start(server.port());
    let app = both(
        &server,
        format!("127.0.0.1:{}", proxy.port()),
        &handler,
        "silent",
    )
    .await;
    server.send("core", 1, &[RetryAfter(1000), Ack]).await;
    health(&app, |it| it.pending_retries == 1).await;
    proxy.swallow();
    cause(&app, "disconnected").await;
    proxy.restore();
    recovers(&server, &app, &handler, Duration::from_secs(30)).await;
    assert!(
        handler.calls().contains(&(1, 2)),
        "a copy that the link swallowed is published again"
    );
}

#[tokio::test]
async fn a_message_redelivered_while_it_still_runs_is_not_run_again() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let source = Server::jobs().ack_wait(ms(1000));
    let app = server
        .run(|b| _ = b.include(handler.on(source)).workers(4))
        .await;
    server.send("jobs", 1, &[Gate]).await;
    handler.wait_for(1).await;
    let nak = server
        .client
        .request("$JS.ACK.JOBS.workers.1.1.1.0.0", "-NAK".into());
    nak.await.unwrap();
    server
        .workers(|info| info.delivered.consumer_sequence == 2)
        .await;
    server.send("jobs", 2, &[]).await;
    health(&app, |it| it.counts.acked == 1).await;
    handler.open_gate();
    server.settled(2).await;
    assert_eq!(handler.ids(), [1, 2]);
}

#[tokio::test]
async fn each_lost_connection_is_logged_and_counted_with_its_cause() {
    let logs = Logs::capture();
    let (server, handler) = (Server::on_all(Nats::cluster(3)).await, Scripted::default());
    let proxy = Proxy::start(server.port());
    let address = format!("nats://127.0.0.1:{}", proxy.port());
    let app = server.engine().with_broker(NatsBroker::new(&address), |b| {
        _ = b.include(handler.on("core"))
    });
    let app = app.start().await.unwrap();
    let lost = async |cause, text| {
        health(&app, |it| it.disconnects.get(cause) == Some(&1)).await;
        logs.line(&[&format!("lost a connection to {address}"), text])
            .await;
    };

    proxy.cut();
    lost("closed", "no reason given").await;
    cause(&app, "what it was carrying is lost").await;
    proxy.swallow();
    proxy.restore();
    lost("silent", "stopped answering").await;
    healthy(&app).await;
    server.lame_duck();
    lost("lame-duck", "lame duck").await;
    assert_mentions(
        app.metrics(),
        &[r#"callboard_disconnects_total{subscription="jobs",cause="silent"} 1"#],
    );
}
