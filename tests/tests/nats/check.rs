//! What a check finds without writing.

use callboard::{CheckReport, Mount, prelude::*};
use callboard_tests::{Job, Scripted, Server, assert_mentions};
use futures_util::StreamExt;
use serde_json::{Value, json};
use test_brokers::Nats;

#[subscriber(JetStreamSubject::new("jobs", "JOBS").durable("workers"))]
async fn answer(job: &Job) -> Reply<u64> {
    Reply(job.id)
}

/// A stream's subscription that replies, and a Core one.
async fn check(server: &Server, broker: NatsBroker, set: impl FnOnce(&mut Mount)) -> CheckReport {
    let app = server.engine().with_broker(broker, |b| {
        set(b.include(answer).reply_to("out"));
        b.include(Scripted::default().on("core")).name("plain");
    });
    app.check().await
}

#[track_caller]
fn assert_finds(report: &CheckReport, parts: &[&str]) {
    let problems: Vec<_> = report.problems.iter().map(ToString::to_string).collect();
    assert_mentions(problems.join("\n"), parts);
}

#[tokio::test]
async fn a_sound_set_up_passes_and_is_left_untouched() {
    for nodes in [Nats::cluster(3), vec![Nats::oldest()]] {
        let server = Server::on_all(nodes).await.and_jobs().await;
        server.add_stream("OUT", "out").await;
        let mut heard = server.client.subscribe("*").await.unwrap();
        server.await_interest().await;
        let report = check(&server, NatsBroker::new(server.url()), |it| {
            _ = it.dead_letter("dead")
        })
        .await;
        assert_eq!(report.problems, []);
        assert_mentions(
            &report.unchecked[0],
            &["room for stream CALLBOARD_DEAD_test"],
        );

        server.send("mark", 0, &[]).await;
        assert_eq!(&*heard.next().await.unwrap().subject, "mark");
        let account = server.api("INFO", Value::Null).await;
        assert_eq!(
            (&account["streams"], &account["consumers"]),
            (&json!(2), &json!(0))
        );
        assert!(server.stored("OUT").await.is_empty());
        assert_eq!(server.state.path().read_dir().unwrap().count(), 0);
    }
}

#[tokio::test]
async fn each_missing_permission_is_found() {
    let cases = [
        (
            "publish",
            "$JS.API.CONSUMER.CREATE.>",
            "consumer cannot be made",
        ),
        (
            "publish",
            "$JS.API.CONSUMER.MSG.NEXT.>",
            "MSG.NEXT.JOBS.workers",
        ),
        ("publish", "$JS.ACK.>", "$JS.ACK.JOBS.workers"),
        (
            "publish",
            "$JS.API.STREAM.CREATE.>",
            "`answer`: no dead letter can be stored",
        ),
        (
            "publish",
            "_CALLBOARD.>",
            "`answer`: no dead letter can be stored",
        ),
        ("publish", "out", "`answer`: no reply can be published"),
        ("publish", "core", "`plain`: no retry can be published"),
        ("subscribe", "core", "`plain`: the server says"),
    ];
    for (action, subject, text) in cases {
        let (server, broker) =
            Server::restricted(&format!("{{ {action}: {{ deny: {subject:?} }} }}")).await;
        let report = check(&server, broker, |_| {}).await;
        assert_finds(&report, &[text, "Permissions Violation"]);
        assert_eq!(report.problems.len(), 1, "{report:#?}");
    }
}

#[tokio::test]
async fn also_for_a_stream_that_is_yet_to_be_made() {
    let (server, broker) = Server::restricted(r#"{ publish: { deny: "$JS.ACK.>" } }"#).await;
    let source = JetStreamSubject::new("new", "NEW")
        .durable("new")
        .create_stream();
    let app = server
        .engine()
        .with_broker(broker, |b| _ = b.include(Scripted::default().on(source)));
    assert_finds(&app.check().await, &["$JS.ACK.NEW.new"]);
}

#[tokio::test]
async fn what_it_may_not_look_at_is_listed() {
    let (server, broker) = Server::restricted(r#"{ publish: { deny: "$JS.API.STREAM.>" } }"#).await;
    let report = check(&server, broker, |_| {}).await;
    assert_eq!(report.problems, []);
    let unchecked = format!("{:?}", report.unchecked);
    assert_mentions(
        unchecked,
        &[
            "retention and limits of stream",
            "can keep letters",
            "stores the replies",
        ],
    );
}

#[tokio::test]
async fn streams_that_would_not_take_a_letter_or_a_reply_are_found() {
    let letters = "_CALLBOARD.dead.test.>";
    let cases = [
        (
            Server::DEFAULT_STORE,
            letters,
            json!({ "max_msgs_per_subject": 1 }),
            "max_msgs_per_subject",
        ),
        (
            Server::DEFAULT_STORE,
            "elsewhere",
            json!({}),
            "lacks the subjects",
        ),
        ("RIVAL", letters, json!({}), "\"RIVAL\" stores"),
        ("OUT", "out", json!({ "no_ack": true }), "no_ack"),
        (
            "OUT",
            "out",
            json!({ "max_msgs": 1, "discard": "new" }),
            "\"OUT\" is full",
        ),
        (
            "OWN",
            "dead",
            json!({ "max_msgs": 1, "discard": "new" }),
            "\"OWN\" takes no dead letter",
        ),
    ];
    for (name, subject, mut config, text) in cases {
        let server = Server::with_jobs().await;
        config["subjects"] = json!([subject]);
        server.create_stream(name, config).await;
        server.send(&subject.replace('>', "x"), 0, &[]).await;
        server.filled(name, 1).await;
        let report = check(&server, NatsBroker::new(server.url()), |it| {
            _ = it.dead_letter("dead")
        })
        .await;
        assert_finds(&report, &[text]);
    }
}

#[tokio::test]
async fn an_account_with_no_room_for_the_letter_stream_is_found() {
    let config = "accounts { APP { jetstream: { max_streams: 1 }, users: [{ user: app, password: x }] } }\nno_auth_user: app";
    let server = Server::on(Nats::with_config(config)).await.and_jobs().await;
    assert_finds(
        &check(&server, NatsBroker::new(server.url()), |_| {}).await,
        &["all the 1 streams"],
    );
}

#[tokio::test]
async fn a_consumer_that_cannot_be_made_or_will_not_serve_is_found() {
    let rival = json!({ "durable_name": "rival" });
    let cases = [
        (
            json!({ "retention": "workqueue" }),
            rival.clone(),
            "has \"rival\"",
        ),
        (json!({ "max_consumers": 1 }), rival, "all the 1 consumers"),
        (
            json!({}),
            json!({ "durable_name": "workers", "pause_until": "2200-01-01T00:00:00Z" }),
            "paused",
        ),
        (
            json!({ "retention": "interest" }),
            json!({ "durable_name": "workers", "inactive_threshold": 600_000_000_000_u64 }),
            "inactive_threshold",
        ),
    ];
    for (mut stream, mut consumer, text) in cases {
        let server = Server::start().await;
        (stream["subjects"], consumer["ack_policy"]) = (json!(["jobs"]), "explicit".into());
        server.create_stream("JOBS", stream).await;
        let operation = format!(
            "CONSUMER.CREATE.JOBS.{}",
            consumer["durable_name"].as_str().unwrap()
        );
        server
            .api(
                &operation,
                json!({ "stream_name": "JOBS", "config": consumer }),
            )
            .await;
        assert_finds(
            &check(&server, NatsBroker::new(server.url()), |_| {}).await,
            &[text],
        );
    }
}

#[tokio::test]
async fn a_state_folder_that_cannot_be_written_is_found() {
    let server = Server::on(Nats::without_jetstream()).await;
    let engine = || server.app(|b| _ = b.include(Scripted::default().on("core")));
    assert_eq!(engine().check().await.problems, []);
    std::fs::write(server.state.path().join("test"), "a file").unwrap();
    assert_finds(
        &engine().check().await,
        &["no retry can be saved", "no dead letter can be stored"],
    );
}
