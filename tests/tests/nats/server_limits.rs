//! What an operator does at the server, to a service that is running or about to.

use callboard::{Status, prelude::*};
use callboard_tests::{Scripted, Server, Step::*, assert_mentions, cause, health, healthy};
use serde_json::json;
use test_brokers::Nats;

#[tokio::test]
async fn a_consumer_that_is_paused_at_the_server_is_stalled_and_says_why() {
    let (server, handler) = (Server::cluster().await, Scripted::default());
    let app = server
        .run(|b| _ = b.include(handler.on(Server::jobs())))
        .await;
    let until = json!({ "pause_until": "2200-01-01T00:00:00Z" });
    server.api("CONSUMER.PAUSE.JOBS.workers", until).await;
    assert_mentions(
        cause(&app, "paused at the server").await,
        &["2200", "nats consumer resume JOBS workers"],
    );
    assert_eq!(app.health().subscriptions[0].status, Status::Stalled);

    server.store("jobs", 1, &[]).await;
    server.api("CONSUMER.PAUSE.JOBS.workers", json!({})).await;
    handler.wait_for(1).await;
    healthy(&app).await;
}

#[tokio::test]
async fn a_permission_that_is_taken_away_is_named_and_nothing_repeats() {
    for denied in ["$JS.ACK.>", "$JS.API.CONSUMER.MSG.NEXT.>"] {
        let (server, broker) = Server::restricted(r#"{ publish: { deny: "nothing" } }"#).await;
        let handler = Scripted::default();
        let app = server
            .engine()
            .with_broker(broker, |b| _ = b.include(handler.on(Server::jobs())));
        let app = app.start().await.unwrap();
        server.store("jobs", 1, &[Gate]).await;
        handler.wait_for(1).await;

        server.reload("nothing", denied);
        handler.open_gate();
        server.store("jobs", 2, &[]).await;
        assert_mentions(
            cause(&app, "Permissions Violation").await,
            &[denied.trim_end_matches('>')],
        );
        assert!(!app.health().is_ready());

        server.reload(denied, "nothing");
        server.store("jobs", 3, &[]).await;
        server.settled(3).await;
        healthy(&app).await;
        assert_eq!(handler.ids(), [1, 2, 3]);
    }
}

#[tokio::test]
async fn a_replica_that_max_waiting_shuts_out_says_so() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    server
        .add_workers(json!({ "filter_subject": "jobs", "max_waiting": 1 }))
        .await;
    let inbox = server.client.new_inbox();
    let other = server.client.subscribe(inbox.clone()).await.unwrap();
    let pull = server.client.publish_with_reply(
        "$JS.API.CONSUMER.MSG.NEXT.JOBS.workers",
        inbox,
        "1".into(),
    );
    pull.await.unwrap();
    server.workers(|it| it.num_waiting == 1).await;

    let app = server
        .run(|b| _ = b.include(handler.on(Server::jobs())))
        .await;
    cause(&app, "max_waiting(1)").await;
    drop(other);
    healthy(&app).await;
}

fn account(limits: &str) -> Nats {
    Nats::with_config(&format!(
        "accounts {{ APP {{ jetstream: enabled, limits: {{ {limits} }}, users: [{{ user: app, password: x }}] }} }}\nno_auth_user: app"
    ))
}

async fn five_on_core(server: &Server) -> Result<RunningApp, callboard::Error> {
    let app = server.app(|b| {
        for subject in ["a", "b", "c", "d", "e"] {
            b.include(Scripted::default().on(subject)).name(subject);
        }
    });
    app.start().await
}

#[tokio::test]
async fn too_many_subscriptions_fail_start_up_or_readiness() {
    let server = Server::on(Nats::with_config("max_subscriptions: 3")).await;
    let error = five_on_core(&server).await.unwrap_err();
    assert_mentions(
        error,
        &["maximum subscriptions exceeded", "max_subscriptions"],
    );

    let server = Server::on(account("max_subscriptions: 30")).await;
    let app = five_on_core(&server).await.unwrap();
    server.reload("max_subscriptions: 30", "max_subscriptions: 3");
    cause(&app, "maximum subscriptions exceeded").await;
    assert!(!app.health().is_ready());
}

#[tokio::test]
async fn a_storm_of_letters_needs_no_more_subscriptions() {
    let server = Server::on(Nats::with_config("max_subscriptions: 3"))
        .await
        .and_jobs()
        .await;
    server.send_all("jobs", 0..200, &[Reject]).await;
    let app = server
        .run(|b| {
            _ = b
                .include(Scripted::default().on(Server::jobs()))
                .workers(64)
        })
        .await;
    health(&app, |it| it.counts.dead_lettered == 200).await;
    assert!(app.health().is_healthy(), "{}", app.health());
}

#[tokio::test]
async fn an_account_that_allows_one_connection_works() {
    // The test has one too.
    let server = Server::on(account("max_connections: 2"))
        .await
        .and_jobs()
        .await;
    let app = server
        .run(|b| _ = b.include(Scripted::default().on(Server::jobs())))
        .await;
    server.store("jobs", 1, &[]).await;
    health(&app, |it| it.counts.acked == 1).await;
}
