//! The engine inside other programs.

use std::{convert::Infallible, thread};

use callboard::{EventKind, prelude::*};
use callboard_tests::{Scripted, Server, health};
use futures_util::StreamExt;

async fn handles_a_message() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let app = server.app(|b| _ = b.include(handler.on("jobs")));
    let app = tokio::spawn(app.start()).await.unwrap().unwrap();
    server.send("jobs", 1, &[]).await;
    handler.wait_for(1).await;
    app.shutdown().await.unwrap();
    assert_eq!(handler.ids(), [1]);
}

#[tokio::test(flavor = "multi_thread")]
async fn it_starts_twice_at_once_and_again_in_a_tokio_runtime() {
    tokio::join!(handles_a_message(), handles_a_message());
    handles_a_message().await;
}

#[test]
fn it_starts_inside_an_actix_system_and_leaves_that_running() {
    actix::System::new().block_on(async {
        let host = actix::System::current();
        handles_a_message().await;
        let (answer, answered) = tokio::sync::oneshot::channel();
        host.arbiter()
            .spawn_fn(|| answer.send(actix::System::current().id()).unwrap());
        assert_eq!(answered.await, Ok(host.id()));
    });
}

#[tokio::test]
async fn on_startup_runs_on_the_caller_s_thread() {
    let (server, caller) = (Server::start().await, thread::current().id());
    let app = server
        .app(|b| _ = b.include(Scripted::default().on("jobs")))
        .on_startup(async move |()| {
            assert_eq!(thread::current().id(), caller);
            Ok::<_, Infallible>(7)
        });
    app.run_until(async {}).await.unwrap();
}

#[tokio::test]
async fn run_until_handles_messages_until_its_future_resolves() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    server.send_all("jobs", 0..5, &[]).await;
    let app = server.app(|b| _ = b.include(handler.on(Server::jobs())));
    let (stop, stopped) = tokio::sync::oneshot::channel();
    let stop_when_done = async { stop.send(handler.wait_for(5).await).unwrap() };
    tokio::join!(app.run_until(stopped), stop_when_done)
        .0
        .unwrap();
    assert_eq!(server.settled(5).await.delivered.consumer_sequence, 5);
}

#[tokio::test]
async fn dropping_the_last_handle_shuts_the_app_down() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let first = server.run(|b| _ = b.include(handler.on("jobs"))).await;
    let (last, events) = (first.clone(), first.events());
    drop(first);
    server.send("jobs", 1, &[]).await;
    health(&last, |it| it.counts.acked == 1).await;
    drop(last);
    let kinds: Vec<_> = events.map(|event| event.kind).collect().await;
    assert_eq!(kinds, [EventKind::Started, EventKind::Stopped]);
}

#[tokio::test]
async fn the_host_s_client_is_used_and_stays_open() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let broker = NatsBroker::from(server.client.clone());
    let app = server.engine().with_broker(broker, |b| {
        b.include(handler.on(Server::jobs()));
        b.include(handler.on("core")).name("core");
    });
    let app = app.start().await.unwrap();
    server.send("jobs", 1, &[]).await;
    server.send("core", 2, &[]).await;
    handler.wait_for(2).await;
    app.shutdown().await.unwrap();
    assert_eq!(server.settled(1).await.num_redelivered, 0);
}
