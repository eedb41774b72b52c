//! The streams that the engine makes, and streams of users' own that it keeps letters in.

use std::time::Duration;

use callboard::{ReplayOptions, Retention, Selection, Storage, prelude::*};
use callboard_tests::{Logs, Scripted, Server, Step::*, assert_mentions, cause, health};
use serde_json::{Value, json};
use test_brokers::Nats;

async fn config(server: &Server, stream: &str) -> Value {
    server
        .api(&format!("STREAM.INFO.{stream}"), Value::Null)
        .await["config"]
        .take()
}

/// Makes the source's stream and, with one letter, the letters' stream. Returns their settings.
async fn both_made(server: &Server, broker: NatsBroker, settings: StreamSettings) -> [Value; 2] {
    let source = Server::jobs().create_stream_with(settings);
    let app = server
        .engine()
        .with_broker(broker, |b| _ = b.include(Scripted::default().on(source)));
    let app = app.start().await.unwrap();
    server.store("jobs", 1, &[Reject]).await;
    health(&app, |it| it.counts.dead_lettered == 1).await;
    [
        config(server, "JOBS").await,
        config(server, Server::DEFAULT_STORE).await,
    ]
}

async fn made_by_default(nodes: Vec<Nats>) -> [Value; 2] {
    let server = Server::on_all(nodes).await;
    both_made(
        &server,
        NatsBroker::new(server.url()),
        StreamSettings::new(),
    )
    .await
}

#[tokio::test]
async fn they_have_three_replicas_where_the_cluster_has_them() {
    for (nodes, replicas) in [
        (Nats::cluster(3), 3),
        (Nats::cluster(2), 2),
        (vec![Nats::start()], 1),
    ] {
        for config in made_by_default(nodes).await {
            assert_eq!(
                (&config["num_replicas"], &config["storage"]),
                (&json!(replicas), &json!("file"))
            );
        }
    }
}

#[tokio::test]
async fn also_when_the_first_letter_is_from_core() {
    let server = Server::on_all(Nats::cluster(3)).await;
    let app = server
        .run(|b| _ = b.include(Scripted::default().on("core")))
        .await;
    server.await_interest().await;
    server.send("core", 1, &[Reject]).await;
    health(&app, |it| it.counts.dead_lettered == 1).await;
    assert_eq!(
        config(&server, Server::DEFAULT_STORE).await["num_replicas"],
        3
    );
}

#[tokio::test]
async fn their_settings_can_be_chosen() {
    let server = Server::on_all(Nats::cluster(3)).await;
    let settings = StreamSettings::new()
        .replicas(2)
        .max_bytes(5 << 20)
        .max_age(Duration::from_secs(60))
        .storage(Storage::Memory)
        .retention(Retention::WorkQueue);
    let broker = NatsBroker::new(server.url()).dead_letter_stream(settings.clone());
    for config in both_made(&server, broker, settings).await {
        let fields = [
            "num_replicas",
            "max_bytes",
            "max_age",
            "storage",
            "retention",
        ];
        assert_eq!(
            Value::from_iter(fields.map(|it| config[it].clone())),
            json!([2, 5 << 20, 60_000_000_000_u64, "memory", "workqueue"])
        );
    }
}

#[tokio::test]
async fn settings_that_cannot_be_had_are_refused() {
    let server = Server::start().await;
    let cases = [
        (StreamSettings::new().replicas(3), "replicas > 1"),
        (StreamSettings::new().replicas(0), "replicas(0)"),
        (StreamSettings::new().max_bytes(0), "max_bytes(0)"),
        (
            StreamSettings::new().max_age(Duration::ZERO),
            "max_age(0ns)",
        ),
    ];
    for (settings, text) in cases {
        let source = Server::jobs().create_stream_with(settings);
        let app = server.app(|b| _ = b.include(Scripted::default().on(source)));
        assert_mentions(app.start().await.unwrap_err(), &[text]);
    }
    let interest = StreamSettings::new().retention(Retention::Interest);
    let broker = NatsBroker::new(server.url()).dead_letter_stream(interest);
    let app = server.engine().with_broker(broker, |_| {});
    assert_mentions(app.start().await.unwrap_err(), &["would drop every letter"]);
}

fn account(jetstream: &str) -> Nats {
    Nats::with_config(&format!(
        "accounts {{ APP {{ jetstream: {{ {jetstream} }}, users: [{{ user: app, password: x }}] }} }}\nno_auth_user: app"
    ))
}

#[tokio::test]
async fn they_fit_an_account_that_requires_a_size() {
    for limits in [
        "max_file: 300MB",
        "max_file: 1GB, disk_max_stream_bytes: 10MB",
        "max_file: 1GB",
    ] {
        let nats = account(&format!("max_bytes_required: true, {limits}"));
        for config in made_by_default(vec![nats]).await {
            assert!(
                config["max_bytes"].as_i64() > Some(0) && config["storage"] == "file",
                "{limits}: {config}"
            );
        }
    }
}

#[tokio::test]
async fn they_fit_a_server_or_an_account_without_a_disk() {
    let server =
        Nats::custom("jetstream { store_dir: data, max_file_store: 0, max_memory_store: 64MB }");
    for nats in [server, account("max_file: 0, max_memory: 64MB")] {
        for config in made_by_default(vec![nats]).await {
            assert_eq!(config["storage"], "memory");
        }
    }
}

#[tokio::test]
async fn a_disk_that_is_full_does_not_put_letters_in_memory() {
    let server = Server::on(account("max_file: 8MB, max_memory: 64MB")).await;
    server
        .create_stream(
            "JOBS",
            json!({ "subjects": ["jobs"], "max_bytes": 7 << 20 }),
        )
        .await;
    let app = server
        .run(|b| _ = b.include(Scripted::default().on(Server::jobs())))
        .await;
    server.store("jobs", 1, &[Reject]).await;
    cause(&app, "insufficient storage").await;
}

#[tokio::test]
async fn a_letter_stream_with_too_few_replicas_is_reported_with_the_command() {
    let (logs, server) = (Logs::capture(), Server::on_all(Nats::cluster(3)).await);
    let config = json!({ "subjects": ["_CALLBOARD.dead.sparse.>"], "num_replicas": 1 });
    server.create_stream("CALLBOARD_DEAD_sparse", config).await;
    let engine = || {
        let engine = Engine::new(AppInfo::new("sparse", "1")).state_dir(server.state.path());
        engine.with_broker(NatsBroker::new(server.url()), |b| {
            _ = b.include(Scripted::default().on("core"))
        })
    };
    let command = "nats stream edit CALLBOARD_DEAD_sparse --replicas 3";
    assert_mentions(&engine().check().await.problems[0], &[command]);
    let _app = engine().start().await.unwrap();
    logs.line(&[command, "WARN"]).await;
}

#[tokio::test]
async fn a_user_s_stream_neither_loses_nor_hides_nor_doubles_letters() {
    let configs = [
        json!({ "max_msgs_per_subject": 1 }),
        json!({ "max_msgs": 2 }),
        json!({ "no_ack": true }),
        json!({ "subject_transform": { "src": "dead.>", "dest": "moved.>" } }),
    ];
    for mut config in configs {
        let server = Server::with_jobs().await;
        config["subjects"] = json!(["dead.>"]);
        server.create_stream("OWN", config.clone()).await;
        let handler = Scripted::default();
        let app = server
            .run(|b| {
                _ = b
                    .include(handler.on(Server::jobs()))
                    .dead_letter("dead.jobs")
            })
            .await;
        server.send_all("jobs", 0..3, &[Reject]).await;
        health(&app, |it| it.counts.dead_lettered == 3).await;
        server.filled("OWN", 3).await;
        let dry_run = ReplayOptions {
            dry_run: true,
            ..ReplayOptions::default()
        };
        let report = app
            .dead_letters()
            .replay(Selection::default(), dry_run)
            .finished()
            .await;
        assert_eq!(report.succeeded, 3, "{config}");
    }
}

#[tokio::test]
async fn a_default_stream_that_would_lose_letters_gets_none() {
    let server = Server::with_jobs().await;
    let mut config = json!({ "subjects": ["_CALLBOARD.dead.test.>"], "max_msgs_per_subject": 1 });
    server
        .create_stream(Server::DEFAULT_STORE, config.clone())
        .await;
    let app = server
        .run(|b| _ = b.include(Scripted::default().on(Server::jobs())))
        .await;
    server.send_all("jobs", 0..3, &[Reject]).await;
    cause(&app, "max_msgs_per_subject").await;

    (config["name"], config["max_msgs_per_subject"]) = (Server::DEFAULT_STORE.into(), json!(-1));
    server
        .api(&format!("STREAM.UPDATE.{}", Server::DEFAULT_STORE), config)
        .await;
    server.letters(Server::DEFAULT_STORE, 3).await;
}
