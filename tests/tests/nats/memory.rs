//! What a service really holds, by the kernel's count, when messages are mostly headers.

use std::fmt::Write;

use callboard_tests::{Job, Process, Server, Step, Step::*, eventually};
use tokio::{io::AsyncWriteExt, net::TcpStream};

const MIB: u64 = 1 << 20;

async fn service(server: &Server, source: &str) -> Process {
    let (url, state) = (server.url(), server.state.path().to_str().unwrap());
    let variables = [
        ("SOURCE", source),
        ("URL", &url),
        ("CALLBOARD_STATE_DIR", state),
        ("CALLBOARD_ADMIN", "127.0.0.1:0"),
        ("MAILBOX_BYTES", "16777216"),
    ];
    Process::service(env!("CARGO_BIN_EXE_service"), &variables).await
}

async fn until_count(service: &Process, name: &str, least: u64) {
    let line = service.line(&["the console is at"]).await;
    let url = line
        .rsplit(' ')
        .next()
        .unwrap()
        .replace("console", "status");
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    eventually(async || {
        let status = client.get(&url).send().await.unwrap().text().await.unwrap();
        let json: serde_json::Value = serde_json::from_str(&status).unwrap();
        let count = json["subscriptions"][0]["counts"][name].as_u64().unwrap();
        (count >= least).then_some(()).ok_or(status)
    })
    .await;
}

/// A message that takes over ten times its size once its headers are parsed.
fn frame(header_count: usize, steps: &[Step]) -> String {
    let mut headers = "NATS/1.0\r\n".to_owned();
    (0..header_count).for_each(|it| write!(headers, "{it:x}:v\r\n").unwrap());
    let job = String::from_utf8(Job::bytes(1, steps).into()).unwrap();
    let (head, all) = (headers.len() + 2, headers.len() + 2 + job.len());
    format!("HPUB jobs {head} {all}\r\n{headers}\r\n{job}\r\n")
}

/// Sends faster than a client could.
async fn flood(server: &Server, frames: String) -> TcpStream {
    let mut socket = TcpStream::connect(("127.0.0.1", server.port()))
        .await
        .unwrap();
    let connect = r#"CONNECT {"verbose":false,"headers":true}"#;
    let bytes = format!("{connect}\r\n{frames}");
    socket.write_all(bytes.as_bytes()).await.unwrap();
    socket
}

#[track_caller]
fn assert_rise(service: &Process, before: u64, most_mib: u64) {
    let rise = (service.peak_memory() - before) / MIB;
    println!("memory rose by {rise} MiB");
    assert!(rise <= most_mib, "memory rose by {rise} MiB");
}

#[tokio::test]
async fn a_core_flood_of_headers_keeps_near_mailbox_bytes() {
    for (headers, count, most_mib) in [(90_000, 30, 150), (1000, 1500, 64), (100, 15_000, 64)] {
        let server = Server::start().await;
        let service = service(&server, "core").await;
        let before = service.peak_memory();
        server.send("jobs", 0, &[Hang]).await;
        until_count(&service, "received", 1).await;
        let frames = frame(1, &[]) + &frame(headers, &[]).repeat(count);
        let _socket = flood(&server, frames).await;
        // Not all: on a busy machine the server may cut off so slow a consumer.
        until_count(&service, "received", count as u64 / 3).await;
        assert_rise(&service, before, most_mib);
    }
}

#[tokio::test]
async fn so_do_core_retries_that_fall_due_together() {
    let server = Server::start().await;
    let service = service(&server, "core").await;
    let before = service.peak_memory();
    let began = std::time::Instant::now();
    for count in 1..=16 {
        let delay = 12_000_u64.saturating_sub(began.elapsed().as_millis() as u64);
        let _socket = flood(&server, frame(90_000, &[RetryAfter(delay), Ack])).await;
        service.lines_with(count as usize, &["attempt 1"]).await;
    }
    until_count(&service, "acked", 16).await;
    assert_rise(&service, before, 150);
}

#[tokio::test]
async fn so_does_a_jetstream_backlog_of_headers() {
    let server = Server::with_jobs().await;
    let service = service(&server, "jetstream").await;
    let before = service.peak_memory();
    // JetStream stores 64 KiB of headers at most.
    let names = Vec::from_iter((0..6000).map(|it| format!("{it:x}")));
    let headers = Vec::from_iter(names.iter().map(|it| (&**it, "v")));
    server.send("jobs", 0, &[Sleep(1000)]).await;
    for id in 1..=300 {
        server
            .send_with("jobs", &headers, Job::bytes(id, &[]))
            .await;
    }
    until_count(&service, "acked", 301).await;
    assert_rise(&service, before, 100);
}

#[tokio::test]
async fn kept_messages_do_not_hold_the_buffers_of_dropped_ones() {
    let server = Server::start().await;
    let service = service(&server, "core").await;
    let before = service.peak_memory();
    let payload = bytes::Bytes::from(format!(r#"{{"id":1,"steps":[{{"Sleep":1}}]{:1000}}}"#, ""));
    for round in 1..=100 {
        for _ in 0..3000 {
            server
                .client
                .publish("jobs", payload.clone())
                .await
                .unwrap();
        }
        until_count(&service, "received", round * 3000).await;
    }
    until_count(&service, "dropped", 1).await;
    assert_rise(&service, before, 64);
}
