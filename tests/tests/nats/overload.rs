//! More messages, or more retries, than the handler can take.

use callboard::Status;
use callboard_tests::{Logs, Scripted, Server, Step::*, assert_mentions, cause, health};

#[tokio::test]
async fn five_thousand_waiting_retries_do_not_stop_fresh_messages() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    server
        .send_all("jobs", 0..5000, &[RetryAfter(3_600_000)])
        .await;
    server.send("jobs", 5000, &[]).await;
    let app = server
        .run(|b| _ = b.include(handler.on(Server::jobs())))
        .await;
    let health = health(&app, |it| it.counts.acked == 1).await;
    assert_eq!((health.counts.retried, health.causes), (5000, vec![]));
}

#[tokio::test]
async fn health_names_a_full_max_ack_pending() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    server
        .send_all("jobs", 0..15, &[RetryAfter(3_600_000)])
        .await;
    let app = server
        .run(|b| _ = b.include(handler.on(Server::jobs().max_ack_pending(10))))
        .await;
    assert_mentions(
        cause(&app, "max_ack_pending(10) is full").await,
        &["5 new ones"],
    );
    assert_eq!(app.health().subscriptions[0].status, Status::Stalled);
}

#[tokio::test]
async fn a_core_burst_behind_a_blocked_handler_is_all_handled() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let app = server.run(|b| _ = b.include(handler.on("jobs"))).await;
    server.send("jobs", 0, &[BlockAtGate]).await;
    server.send_all("jobs", 1..100_001, &[]).await;
    health(&app, |it| it.queued == 100_000).await;
    handler.open_gate();
    health(&app, |it| it.counts.acked == 100_001).await;
    assert!(handler.ids().into_iter().eq(0..100_001));
}

#[tokio::test]
async fn a_full_core_mailbox_drops_counts_and_says_so_once() {
    let logs = Logs::capture();
    let (server, handler) = (Server::start().await, Scripted::default());
    let app = server
        .run(|b| {
            _ = b
                .include(handler.on("jobs"))
                .name("flooded")
                .mailbox_bytes(100_000)
        })
        .await;
    server.send_all("jobs", 0..20_000, &[Gate]).await;
    let full = health(&app, |it| it.counts.received == 20_000).await;
    assert!(full.queued < 500, "{full:?}");
    cause(&app, "mailbox is full").await;
    handler.open_gate();
    let counts = health(&app, |it| it.counts.acked + it.counts.dropped == 20_000)
        .await
        .counts;
    assert_eq!(counts.acked, handler.count() as u64);
    logs.line(&["flooded", "dropped", "messages in 10s"]).await;
    assert!(logs.lines_with("flooded").len() <= 3);
}

#[tokio::test]
async fn a_full_core_mailbox_drops_no_retry() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let app = server
        .run(|b| _ = b.include(handler.on("jobs")).mailbox(3))
        .await;
    for id in 0..20 {
        server.send("jobs", id, &[RetryAfter(2000), Gate]).await;
        handler.wait_for(id as usize + 1).await;
    }
    health(&app, |it| it.counts.handed_back > 0).await;
    handler.open_gate();
    let counts = health(&app, |it| it.counts.acked + it.counts.dropped == 20)
        .await
        .counts;
    assert_eq!(counts.dropped, 0);
    assert!(handler.calls().iter().all(|(_, attempt)| *attempt <= 2));
}
