//! Messages that the server passes on and the client cannot parse.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use callboard::{Status, prelude::*};
use callboard_tests::{
    Job, Logs, Scripted, Server, Step::*, assert_mentions, cause, health, healthy, ms,
};
use test_brokers::Proxy;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

pub(crate) const SPACED: &[u8] = b"NATS/1.0\r\nGood: yes\r\nOrder Source: shop\r\n\r\n";

/// Publishes bytes that this client would not.
pub(crate) async fn send_raw(server: &Server, subject: &[u8], headers: &[u8], id: u64) {
    let payload = Job::bytes(id, &[]);
    let sizes = format!(" {} {}\r\n", headers.len(), headers.len() + payload.len());
    let start = b"CONNECT {\"headers\":true,\"verbose\":false}\r\nHPUB ";
    let text = [
        start,
        subject,
        sizes.as_bytes(),
        headers,
        &payload,
        b"\r\nPING\r\n",
    ]
    .concat();
    let mut socket = BufReader::new(
        TcpStream::connect(("127.0.0.1", server.port()))
            .await
            .unwrap(),
    );
    socket.write_all(&text).await.unwrap();
    let mut lines = socket.lines();
    while lines.next_line().await.unwrap().unwrap() != "PONG" {}
}

fn source() -> JetStreamSubject {
    Server::jobs().ack_wait(ms(2000))
}

#[tokio::test]
async fn it_becomes_a_letter_and_costs_core_nothing() {
    let (server, stream, core) = (
        Server::cluster().await,
        Scripted::default(),
        Scripted::default(),
    );
    let app = server.run(|b| {
        b.include(stream.on(source()));
        b.include(core.on("core")).name("plain");
    });
    let app = app.await;
    server.await_interest().await;
    server.send_all("jobs", 0..4, &[]).await;
    server.filled("JOBS", 4).await;
    send_raw(&server, b"jobs", SPACED, 99).await;
    server.send_all("core", 0..2000, &[]).await;
    server.send_all("jobs", 4..20, &[]).await;

    let letter = server.letters(Server::DEFAULT_STORE, 1).await.remove(0);
    assert_eq!(
        (letter.fact("cause"), letter.fact("position")),
        ("undecodable", "5")
    );
    assert_mentions(letter.fact("error"), &["name has a space"]);
    assert_eq!(
        BASE64_STANDARD.decode(letter.fact("raw-headers")).unwrap(),
        SPACED
    );
    assert_eq!(
        (letter.headers.get_str("Good"), letter.payload),
        (Some("yes"), Job::bytes(99, &[]))
    );
    server.settled(21).await;
    assert!((0..20).all(|id| stream.ids().contains(&id)));
    core.wait_for(2000).await;
    healthy(&app).await;
    assert!(
        app.health()
            .subscription("plain")
            .unwrap()
            .disconnects
            .is_empty()
    );

    let replay = app
        .dead_letters()
        .replay(Default::default(), Default::default());
    assert_eq!(
        (replay.finished().await.succeeded, stream.ids().pop()),
        (1, Some(99))
    );
}

/// Since the client does not say what it cannot parse, this holds the engine's copy of its rules
/// to the real thing: a bad sample that is not recognised never settles, and a good one that is
/// lost in flight and wrongly taken for bad is not handled.
#[tokio::test]
async fn exactly_what_the_client_cannot_parse_is_a_letter() {
    let plain = b"NATS/1.0\r\nA: b\r\n\r\n";
    let bad: [(&[u8], &[u8]); 9] = [
        (b"jobs.a", SPACED),
        (b"jobs.a", b"NATS/1.0\r\nno colon\r\n\r\n"),
        (b"jobs.a", b"NATS/1.0\r\nA: caf\xe9\r\n\r\n"),
        (
            b"jobs.a",
            "NATS/1.0\r\nGr\u{f6}\u{df}e: 1\r\n\r\n".as_bytes(),
        ),
        (b"jobs.a", b"NATS/1.0\r\n A: b\r\n\r\n"),
        (b"jobs.a", b"HTTP/1.1\r\nA: b\r\n\r\n"),
        (b"jobs.a", b"NATS/1.0\r\nA : b\r\n\r\n"),
        (b"jobs.\xff", plain),
        ("jobs.a\u{a0}b".as_bytes(), plain),
    ];
    let good: [(&[u8], &[u8]); 5] = [
        (b"jobs.a", b"NATS/1.0\r\nA: one\r\n two words\r\n\r\n"),
        (b"jobs.a", "NATS/1.0\r\nA: caf\u{e9}\r\n\r\n".as_bytes()),
        (b"jobs.a", b"NATS/1.0\nA:\n: b\n\n"),
        (b"jobs.a", b"NATS/1.0\r\n\r\n"),
        ("jobs.\u{fffd}".as_bytes(), plain),
    ];
    let (server, handler) = (Server::start().await, Scripted::default());
    server.add_stream("JOBS", "jobs.*").await;
    for (id, (subject, headers)) in bad.iter().chain(&good).enumerate() {
        send_raw(&server, subject, headers, id as u64).await;
    }
    server.filled("JOBS", 14).await;
    let source = JetStreamSubject::new("jobs.*", "JOBS")
        .durable("workers")
        .ack_wait(ms(1000));
    let app = server
        .run(|b| _ = b.include(handler.on(source)).workers(64))
        .await;
    server.settled(14).await;
    assert_eq!(handler.ids(), Vec::from_iter(9..14));
    assert_eq!(app.health().subscriptions[0].counts.dead_lettered, 9);
}

#[tokio::test]
async fn one_that_an_earlier_run_left_behind_is_found_too() {
    let server = Server::with_jobs().await;
    server
        .add_workers(serde_json::json!({ "filter_subject": "jobs", "ack_wait": 2_000_000_000 }))
        .await;
    send_raw(&server, b"jobs", SPACED, 99).await;
    server.filled("JOBS", 1).await;
    let careless = async_nats::connect(server.url()).await.unwrap();
    let _ = careless
        .send_request(
            "$JS.API.CONSUMER.MSG.NEXT.JOBS.workers",
            async_nats::Request::new().timeout(Some(ms(1))),
        )
        .await;
    server.workers(|it| it.num_ack_pending == 1).await;
    careless.drain().await.unwrap();
    server.send_all("jobs", 0..20, &[]).await;

    let _app = server
        .run(|b| _ = b.include(Scripted::default().on(source())))
        .await;
    assert_eq!(
        server.letters(Server::DEFAULT_STORE, 1).await[0].fact("position"),
        "1"
    );
    server.settled(21).await;
}

#[tokio::test]
async fn cut_links_blame_no_message() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let proxy = Proxy::start(server.port());
    let broker = NatsBroker::new(format!("127.0.0.1:{}", proxy.port()));
    let app = server
        .engine()
        .with_broker(broker, |b| _ = b.include(handler.on(source())));
    let app = app.start().await.unwrap();
    server.store("jobs", 0, &[RetryAfter(3_600_000)]).await;
    for cut in 1..=5 {
        server.store("jobs", cut, &[]).await;
        health(&app, |it| it.counts.acked >= cut && it.causes.is_empty()).await;
        proxy.cut();
        health(&app, |it| it.disconnects.get("closed") >= Some(&cut)).await;
    }
    server.store("jobs", 6, &[RetryAfter(1500), Ack]).await;
    health(&app, |it| it.counts.acked >= 6).await;
    assert!(app.health().is_healthy(), "{}", app.health());
    assert!(server.stored(Server::DEFAULT_STORE).await.is_empty());
}

#[tokio::test]
async fn a_user_who_may_not_look_is_told_what_to_allow_and_others_pass() {
    let (server, broker) =
        Server::restricted(r#"{ publish: { deny: "$JS.API.STREAM.MSG.GET.>" } }"#).await;
    let handler = Scripted::default();
    send_raw(&server, b"jobs", SPACED, 99).await;
    server.send_all("jobs", 0..20, &[]).await;
    let app = server
        .engine()
        .with_broker(broker, |b| _ = b.include(handler.on(source())));
    let app = app.start().await.unwrap();
    let text = cause(&app, "the connection has dropped").await;
    assert_mentions(&text, &["sequence 1,", "STREAM.MSG.GET.JOBS"]);
    assert!(!text.contains("delet"), "{text}");
    handler.wait_for(19).await;
}

#[tokio::test]
async fn on_core_the_lost_connection_is_logged_counted_and_shown() {
    let (logs, server, handler) = (Logs::capture(), Server::start().await, Scripted::default());
    let app = server.run(|b| _ = b.include(handler.on("core"))).await;
    send_raw(&server, b"core", SPACED, 99).await;
    cause(&app, "a header that the client cannot parse").await;
    let health = app.health().subscriptions.remove(0);
    assert_eq!(
        (health.status, health.disconnects["closed"]),
        (Status::Degraded, 1)
    );
    logs.line(&[&format!("lost a connection to {}", server.url()), "closed"])
        .await;
}
