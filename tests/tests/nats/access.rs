//! Credentials, TLS and permissions.

use async_nats::ConnectOptions;
use callboard::{Error, Source, prelude::*};
use callboard_tests::{Job, Scripted, Server, Step::*, assert_mentions, cause, health};
use tempfile::TempDir;
use test_brokers::Nats;

async fn start(
    broker: NatsBroker,
    handler: &Scripted,
    source: impl Into<Source>,
) -> Result<RunningApp, Error> {
    let engine = Engine::new(AppInfo::new("test", "1")).in_memory_only();
    // Nothing here passes with time, so nothing may be waited for.
    let engine = engine.broker_wait(std::time::Duration::MAX);
    engine
        .with_broker(broker, |b| _ = b.include(handler.on(source)))
        .start()
        .await
}

/// Asserts that the server demands what `options` have, and that they get a message through.
async fn needs(nats: &Nats, url: &str, options: ConnectOptions) {
    let handler = Scripted::default();
    assert_mentions(
        start(NatsBroker::new(nats.url()), &handler, "jobs")
            .await
            .unwrap_err(),
        &["cannot connect"],
    );
    let app = start(
        NatsBroker::with_options(url, options.clone()),
        &handler,
        "jobs",
    )
    .await
    .unwrap();
    let client = options.connect(url).await.unwrap();
    client
        .publish("jobs", Job::bytes(1, &[RetryAfter(10), Ack]))
        .await
        .unwrap();
    health(&app, |it| it.counts.acked == 1).await;
}

#[tokio::test]
async fn a_password_is_taken_from_the_options_or_the_url() {
    let nats = Nats::with_config(r#"authorization { user: app, password: "p@ss" }"#);
    needs(
        &nats,
        &nats.url(),
        ConnectOptions::with_user_and_password("app".into(), "p@ss".into()),
    )
    .await;
    let with =
        |password| NatsBroker::new(format!("nats://app:{password}@127.0.0.1:{}", nats.port()));
    assert!(
        start(with("p%40ss"), &Scripted::default(), "jobs")
            .await
            .is_ok()
    );
    assert_mentions(
        start(with("wrong"), &Scripted::default(), "jobs")
            .await
            .unwrap_err(),
        &["authorization violation"],
    );
}

#[tokio::test]
async fn an_nkey_signs_in() {
    let key = nkeys::KeyPair::new_user();
    let nats = Nats::with_config(&format!(
        "authorization {{ users: [{{ nkey: {} }}] }}",
        key.public_key()
    ));
    needs(
        &nats,
        &nats.url(),
        ConnectOptions::with_nkey(key.seed().unwrap()),
    )
    .await;
}

#[tokio::test]
async fn tls_verifies_the_server() {
    let folder = TempDir::new().unwrap();
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let (certificate, key) = (
        folder.path().join("cert.pem"),
        folder.path().join("key.pem"),
    );
    std::fs::write(&certificate, made.cert.pem()).unwrap();
    std::fs::write(&key, made.signing_key.serialize_pem()).unwrap();
    let nats = Nats::with_config(&format!(
        "tls {{ cert_file: {certificate:?}, key_file: {key:?} }}"
    ));
    let url = format!("tls://127.0.0.1:{}", nats.port());
    needs(
        &nats,
        &url,
        ConnectOptions::new().add_root_certificates(certificate),
    )
    .await;
}

#[tokio::test]
async fn what_the_server_denies_fails_start_up_and_is_named() {
    let cases: [(&str, Source, &str); 5] = [
        (
            r#"{ subscribe: { deny: "work" } }"#,
            "work".into(),
            "Subscription to \"work\"",
        ),
        (
            r#"{ publish: { deny: "$JS.API.STREAM.>" } }"#,
            JetStreamSubject::new("jobs", "JOBS").into(),
            "$JS.API.STREAM.INFO.JOBS",
        ),
        (
            r#"{ publish: { deny: "$JS.API.CONSUMER.MSG.>" } }"#,
            Server::jobs().into(),
            "$JS.API.CONSUMER.MSG.NEXT.JOBS.workers",
        ),
        (
            r#"{ publish: { deny: "$JS.ACK.>" } }"#,
            Server::jobs().into(),
            "$JS.ACK.JOBS.workers",
        ),
        (
            r#"{ subscribe: { deny: "_INBOX.>" } }"#,
            Server::jobs().into(),
            "_INBOX.",
        ),
    ];
    for (permissions, source, named) in cases {
        let (_server, broker) = Server::restricted(permissions).await;
        let error = start(broker, &Scripted::default(), source)
            .await
            .unwrap_err();
        assert_mentions(error, &["`jobs`", "Permissions Violation", named]);
    }
}

#[tokio::test]
async fn a_user_who_may_touch_only_its_subject_can_retry() {
    let (server, broker) = Server::restricted(r#"{ subscribe: "work", publish: "work" }"#).await;
    let app = start(broker, &Scripted::default(), "work").await.unwrap();
    server.send("work", 1, &[RetryAfter(10), Ack]).await;
    health(&app, |it| it.counts.acked == 1 && it.pending_retries == 0).await;
    assert!(app.health().is_healthy());
}

#[tokio::test]
async fn a_denied_copy_is_kept_and_fails_readiness() {
    let (server, broker) = Server::restricted(r#"{ publish: { deny: "work" } }"#).await;
    let app = start(broker, &Scripted::default(), "work").await.unwrap();
    server.send("work", 1, &[RetryAfter(10), Ack]).await;
    assert_mentions(
        cause(&app, "retries are due").await,
        &["Publish to \"work\""],
    );
    assert!(!app.health().is_ready());
    assert_eq!(app.health().subscriptions[0].pending_retries, 1);
}
