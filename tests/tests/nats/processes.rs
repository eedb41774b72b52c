//! A real service, signalled and killed.

use callboard_tests::{Process, Server, Step::*, assert_mentions, eventually, ms};

const SERVICE: &str = env!("CARGO_BIN_EXE_service");

pub fn spawn(server: &Server, source: &str, more: &[(&str, &str)]) -> Process {
    let (url, state) = (server.url(), server.state.path().to_str().unwrap());
    Process::spawn(
        SERVICE,
        &[],
        &[
            &[
                ("URL", &*url),
                ("SOURCE", source),
                ("CALLBOARD_STATE_DIR", state),
            ],
            more,
        ]
        .concat(),
    )
}

pub async fn start(server: &Server, source: &str, more: &[(&str, &str)]) -> Process {
    let process = spawn(server, source, more);
    process.line(&["started"]).await;
    process
}

/// Waits until a copy of this job is in the state folder.
pub async fn written(server: &Server, id: u64) {
    let text = format!("\"id\":{id},");
    eventually(async || {
        let files = std::fs::read_dir(server.state.path().join("test"))
            .into_iter()
            .flatten()
            .flatten();
        let is_written = files
            .filter_map(|file| std::fs::read(file.path()).ok())
            .any(|bytes| bytes.windows(text.len()).any(|it| it == text.as_bytes()));
        is_written.then_some(()).ok_or("not written".into())
    })
    .await;
}

#[tokio::test]
async fn sigterm_and_sigint_finish_the_running_call_and_exit_cleanly() {
    let server = Server::with_jobs().await;
    for (id, signal) in [(1, "TERM"), (2, "INT")] {
        let mut service = start(&server, "jetstream", &[]).await;
        server.send("jobs", id, &[AwaitStop]).await;
        service.line(&[&format!("call {id} attempt")]).await;
        service.signal(signal);
        assert!(service.exit().await.success());
        assert_eq!(server.settled(id).await.delivered.consumer_sequence, id);
    }
}

#[tokio::test]
async fn a_second_signal_ends_the_wait_and_saves_the_message() {
    let server = Server::start().await;
    let mut service = start(&server, "core", &[]).await;
    server.send("jobs", 1, &[Hang]).await;
    service.line(&["call 1 attempt 1"]).await;
    service.signal("TERM");
    service.line(&["shutting down"]).await;
    let asked = std::time::Instant::now();
    service.terminate().await;
    assert!(
        asked.elapsed() < ms(20_000),
        "it did not wait for shutdown_timeout"
    );
    start(&server, "core", &[])
        .await
        .line(&["call 1 attempt 1"])
        .await;
}

#[tokio::test]
async fn a_signal_during_after_start_shuts_down_in_order() {
    let server = Server::start().await;
    let mut service = start(&server, "core", &[("SLOW_HOOK", "1")]).await;
    server.send("jobs", 1, &[Hang]).await;
    service.line(&["call 1 attempt 1"]).await;
    service.signal("TERM");
    service.line(&["shutting down"]).await;
    service.terminate().await;
    start(&server, "core", &[])
        .await
        .line(&["call 1 attempt 1"])
        .await;
}

#[tokio::test]
async fn copies_survive_kill_9() {
    let server = Server::start().await;
    let mut service = start(&server, "core", &[]).await;
    server
        .send_all("jobs", 0..100, &[RetryAfter(5000), Ack])
        .await;
    service.lines_with(100, &["attempt 1"]).await;
    // The newest copy is in the file, so all are.
    written(&server, 99).await;
    // One more round trip through the store, so that the write above has been committed.
    server.send("jobs", 100, &[RetryAfter(500), Ack]).await;
    service.line(&["done 100"]).await;
    service.signal("KILL");
    service.exit().await;

    let service = start(&server, "core", &[]).await;
    for id in [0, 50, 99] {
        service.line(&[&format!("call {id} attempt 2")]).await;
    }
    service.lines_with(100, &["done"]).await;
}

#[tokio::test]
async fn retries_that_are_running_survive_kill_9() {
    let server = Server::start().await;
    let mut service = start(&server, "core", &[("WORKERS", "21")]).await;
    (server.send_all("jobs", 0..20, &[RetryAfter(10), Hang])).await;
    service.lines_with(20, &["attempt 2"]).await;
    // Changes are written in order, so this one is the last.
    server.send("jobs", 99, &[RetryNever]).await;
    written(&server, 99).await;
    service.signal("KILL");
    service.exit().await;

    let service = start(&server, "core", &[("WORKERS", "21")]).await;
    for id in 0..20 {
        service.line(&[&format!("call {id} attempt 2")]).await;
    }
}

#[tokio::test]
async fn a_spent_crash_budget_is_a_failing_exit() {
    let server = Server::with_jobs().await;
    server.send_all("jobs", 0..3, &[Panic]).await;
    let mut service = spawn(&server, "jetstream", &[("STOP_AFTER", "2")]);
    assert_eq!(service.exit().await.code(), Some(1));
    assert_mentions(
        service.lines().last().unwrap(),
        &["`jobs` has spent its crash budget", "scripted panic"],
    );
    assert_eq!(server.workers(|_| true).await.ack_floor.stream_sequence, 0);
}

#[tokio::test]
async fn a_mistake_is_a_failing_exit_that_names_it() {
    let mut service = spawn(&Server::start().await, "core", &[("WORKERS", "0")]);
    assert_eq!(service.exit().await.code(), Some(1));
    assert_mentions(
        service.lines().join("\n"),
        &["the app cannot start", "`jobs`: workers(0)"],
    );
}
