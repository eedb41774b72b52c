//! Tokens, OAuth2, permissions and TLS, on a broker that demands them.

use std::{
    fs,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::SystemTime,
};

use base64::{
    Engine as _,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use callboard::OAuth2;
use callboard_tests::{Logs, Step::*, assert_mentions, cause};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use ring::hmac;
use serde_json::json;
use tempfile::{NamedTempFile, TempDir};
use test_brokers::{Pulsar, free_port};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};

use crate::*;

const KEY: &[u8] = b"a key that only these tests use.";
pub(crate) const HOUR: u64 = 3600;

struct Guarded {
    broker: Pulsar,
    tls_port: u16,
    authority: String,
    /// The role `admin`'s certificate and key.
    client: [String; 2],
}

/// The role `admin` may do anything. Its certificate is for 127.0.0.1 alone.
static GUARDED: LazyLock<Guarded> = LazyLock::new(|| {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    (authority.distinguished_name).push(DnType::CommonName, "authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    let certificate = certificate.signed_by(&key, &authority).unwrap();
    let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap().keep();
    fs::write(folder.join("certificate"), certificate.pem()).unwrap();
    fs::write(folder.join("key"), key.serialize_pem()).unwrap();
    fs::write(folder.join("authority"), authority.pem()).unwrap();
    let (mut client, client_key) = (CertificateParams::default(), KeyPair::generate().unwrap());
    client.distinguished_name.push(DnType::CommonName, "admin");
    let client = client.signed_by(&client_key, &authority).unwrap();

    let (folder, key) = (folder.display(), BASE64_STANDARD.encode(KEY));
    let (admin, tls_port) = (token("admin", HOUR), free_port());
    let settings = format!(
        "authenticationEnabled=true
authorizationEnabled=true
superUserRoles=admin
authenticationRefreshCheckSeconds=1
authenticationProviders=org.apache.pulsar.broker.authentication.AuthenticationProviderToken,\
org.apache.pulsar.broker.authentication.AuthenticationProviderTls
tokenSecretKey=data:;base64,{key}
brokerClientAuthenticationPlugin=org.apache.pulsar.client.impl.auth.AuthenticationToken
brokerClientAuthenticationParameters=token:{admin}
brokerServicePortTls={tls_port}
tlsCertificateFilePath={folder}/certificate
tlsTrustCertsFilePath={folder}/authority
tlsKeyFilePath={folder}/key"
    );
    Guarded {
        broker: Pulsar::start_with_token(&[settings], &admin),
        tls_port,
        authority: authority.pem(),
        client: [client.pem(), client_key.serialize_pem()],
    }
});

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

pub(crate) fn token(role: &str, seconds: u64) -> String {
    let parts = [
        json!({"alg": "HS256"}),
        json!({"sub": role, "exp": now() + seconds}),
    ];
    let signed = parts
        .map(|it| BASE64_URL_SAFE_NO_PAD.encode(it.to_string()))
        .join(".");
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, KEY), signed.as_bytes());
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
}

pub(crate) fn guarded(name: &str) -> (Topic<'static>, PulsarBroker) {
    let broker = &GUARDED.broker;
    (Topic::on(broker, name), PulsarBroker::new(broker.url()))
}

async fn start(broker: PulsarBroker, topic: &Topic<'_>) -> RunningApp {
    let app = app(broker, &Scripted::default(), topic.source());
    app.start().await.unwrap()
}

fn connected_since(topic: &Topic) -> Result<String, String> {
    let consumer = &topic.stats()["subscriptions"]["workers"]["consumers"][0];
    let since = consumer["connectedSince"].as_str().ok_or("no consumer")?;
    Ok(since.to_owned())
}

#[tokio::test]
async fn settings_give_the_token_and_the_authority() {
    let (topic, _) = guarded("settings");
    let folder = TempDir::new().unwrap();
    let write = |name: &str, text: &str| {
        fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name)
    };
    let check = async |keys: &[&str]| {
        let file = write(
            "settings.toml",
            &format!("[brokers.pulsar]\n{}", keys.join("\n")),
        );
        let broker = PulsarBroker::new(GUARDED.broker.url()).token("overridden");
        let engine = app(broker, &Scripted::default(), topic.source());
        engine
            .load_settings(Some(&file))
            .unwrap()
            .check()
            .await
            .problems
    };
    let url = format!("url = 'pulsar+ssl://127.0.0.1:{}'", GUARDED.tls_port);
    let authority = format!("tls_ca_file = {:?}", write("ca", &GUARDED.authority));
    let inline = format!("token = {:?}", token("admin", HOUR));
    let in_file = format!("token_file = {:?}", write("token", &token("admin", HOUR)));
    assert_eq!(check(&[&inline]).await, []);
    assert_eq!(check(&[&url, &authority, &in_file]).await, []);
    assert_mentions(&check(&[&inline, &in_file]).await[0], &["keep one"]);
    assert_mentions(&check(&[&inline, &authority]).await[0], &["pulsar+ssl://"]);

    let chain = format!("tls_cert_file = {:?}", write("chain", &GUARDED.client[0]));
    let key = format!("tls_key_file = {:?}", write("key", &GUARDED.client[1]));
    assert_eq!(check(&[&url, &authority, &inline, &chain, &key]).await, []);
    for (keys, reason) in [
        (&[&*chain, &key][..], "pulsar+ssl"),
        (&[&chain], "or neither"),
        (&["admin_url = 'nowhere'"], "takes http://"),
        (&["listener_name = 'unknown'", &inline], "listener"),
    ] {
        assert_mentions(&check(keys).await[0], &[reason]);
    }
}

#[tokio::test]
async fn tls_checks_the_authority_and_the_name() {
    let (topic, _) = guarded("tls");
    let at = |host| {
        let url = format!("pulsar+ssl://{host}:{}", GUARDED.tls_port);
        PulsarBroker::new(url).token(token("admin", HOUR))
    };
    let trusting = |host| at(host).root_certificates(&*GUARDED.authority);
    for (broker, reason) in [
        (at("127.0.0.1"), "UnknownIssuer"),
        (trusting("localhost"), "not valid for name"),
        (at("127.0.0.1").root_certificates("nothing"), "PEM"),
    ] {
        assert_mentions(refusal(broker, topic.source()).await, &[reason]);
    }
    let app = start(trusting("127.0.0.1"), &topic).await;
    topic.send(0, &[Reject]).await;
    topic.send_all(1..5001, &[], 100).await;
    topic.backlog_is(0).await;
    assert_eq!(acked(&app, 5000).await.counts.dead_lettered, 1);
}

#[tokio::test]
async fn a_client_certificate_authenticates_and_its_files_are_read_again() {
    let ((topic, plain), [chain, key]) = (guarded("certificate"), GUARDED.client.clone());
    let url = format!("pulsar+ssl://127.0.0.1:{}", GUARDED.tls_port);
    let broker = || PulsarBroker::new(&url).root_certificates(&*GUARDED.authority);
    let stranger = KeyPair::generate().unwrap().serialize_pem();
    for (broker, reason) in [
        (broker(), "refused the credentials"),
        (plain.client_certificate(&*chain, &*key), "pulsar+ssl"),
        (
            broker().client_certificate(&*chain, stranger),
            "cannot be used",
        ),
        (broker().client_certificate(&*key, &*chain), "PEM"),
        // Beside a token, it is the token's role that counts.
        (
            broker()
                .client_certificate(&*chain, &*key)
                .token(token("nobody", HOUR)),
            "permission denied",
        ),
    ] {
        assert_mentions(refusal(broker, topic.source()).await, &[reason]);
    }

    let files = [&chain, &key].map(|text| {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        file
    });
    let app = start(
        broker().client_certificate_files(files[0].path(), files[1].path()),
        &topic,
    )
    .await;
    // A letter takes a connection of its own.
    fs::write(&files[1], "").unwrap();
    topic.send(1, &[Reject]).await;
    cause(&app, "certificate's key").await;
    fs::write(&files[1], key).unwrap();
    dead_lettered(&app, 1).await;
}

#[tokio::test]
async fn refused_credentials_say_so_and_are_not_shown() {
    let (topic, anonymous) = guarded("credentials");
    let forged = token("admin", HOUR).replace(".ey", ".ez");
    for broker in [anonymous, guarded("").1.token(&forged)] {
        let error = refusal(broker, topic.source()).await;
        assert!(
            error.contains("refused the credentials") && !error.contains(&forged),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_denied_topic_is_named_at_start_up_and_later() {
    let (topic, broker) = guarded("denied");
    let clerk = token("clerk", HOUR);
    topic.send(1, &[Reject]).await;
    let error = refusal(broker.token(&clerk), topic.source()).await;
    assert_mentions(error, &["\"denied\"", "permission denied"]);

    topic.admin("POST", "/permissions/clerk", r#"["consume"]"#);
    let app = start(guarded("").1.token(&clerk), &topic).await;
    assert_mentions(
        cause(&app, "denied-workers-DLQ").await,
        &["permission denied"],
    );
    topic.backlog_is(1).await;
    topic.dead().admin("PUT", "", "");
    (topic.dead()).admin("POST", "/permissions/clerk", r#"["produce", "consume"]"#);
    topic.backlog_is(0).await;

    topic.admin("DELETE", "/permissions/clerk", "");
    topic.admin("PUT", "/unload", "");
    cause(&app, "\"denied\": permission denied").await;
    assert!(!app.health().is_ready());
    topic.admin("POST", "/permissions/clerk", r#"["consume"]"#);
    healthy(&app).await;
}

#[tokio::test]
async fn a_token_file_is_read_again_when_the_token_expires() {
    let (logs, (topic, _)) = (Logs::capture(), guarded("refresh"));
    let file = NamedTempFile::new().unwrap();
    // On a busy machine the token can expire before start-up is over.
    let (app, first) = eventually(async || {
        let first = token("admin", 4);
        fs::write(&file, format!("{first}\n")).unwrap();
        let broker = guarded("").1.token_file(file.path());
        let started = app(broker, &Scripted::default(), topic.source()).start();
        Ok((started.await.map_err(|error| error.to_string())?, first))
    })
    .await;
    cause(&app, "refused the credentials").await;
    fs::write(&file, token("admin", HOUR)).unwrap();
    topic.send(1, &[]).await;
    acked(&app, 1).await;
    healthy(&app).await;
    assert!(logs.lines_with(&first).is_empty());
}

/// Serves short-lived tokens to the client with the secret `right`. Returns its URL and a count.
/// It is out of order for the `failing` ones of its requests, counted from 0.
async fn issuer(failing: std::ops::Range<usize>, seconds: u64) -> (String, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let issued = Arc::<AtomicUsize>::default();
    let (endpoint, count) = (format!("{url}/token"), issued.clone());
    tokio::spawn(async move {
        for request in 0.. {
            let (socket, _) = listener.accept().await.unwrap();
            let (mut socket, mut head) = (BufReader::new(socket), String::new());
            while socket.read_line(&mut head).await.unwrap() > 2 {}
            let length = head
                .lines()
                .find_map(|it| it.strip_prefix("content-length: "));
            let mut form = vec![0; length.map_or(0, |it| it.parse().unwrap())];
            socket.read_exact(&mut form).await.unwrap();
            let wanted =
                "grant_type=client_credentials&client_id=me&client_secret=right&audience=pulsar";
            let (status, body) = if failing.contains(&request) {
                (503, json!({}))
            } else if head.starts_with("GET /.well-known/openid-configuration ") {
                (200, json!({"token_endpoint": endpoint}))
            } else if head.starts_with("POST /token ") && form == wanted.as_bytes() {
                count.fetch_add(1, Relaxed);
                (
                    200,
                    json!({"access_token": token("admin", seconds as _), "expires_in": seconds}),
                )
            } else {
                (401, json!({"error": "invalid_client"}))
            };
            let answer = format!("HTTP/1.0 {status} \r\n\r\n{body}");
            socket.write_all(answer.as_bytes()).await.unwrap();
        }
    });
    (url, issued)
}

#[tokio::test]
async fn oauth2_tokens_are_renewed_on_the_same_connection() {
    let (topic, _) = guarded("oauth2");
    let (url, issued) = issuer(0..0, 6).await;
    let client = |secret| {
        guarded("")
            .1
            .oauth2(OAuth2::new(&url, "me", secret).audience("pulsar"))
    };
    let error = refusal(client("hunter2"), topic.source()).await;
    assert!(
        error.contains("invalid_client") && !error.contains("hunter2"),
        "{error}"
    );

    let app = start(client("right"), &topic).await;
    // This broker drops a connection whose renewal takes a second, as it may on a busy machine.
    eventually(async || {
        let (since, before) = (connected_since(&topic)?, issued.load(Relaxed));
        until("two renewals", || issued.load(Relaxed) >= before + 2).await;
        let is_the_same = connected_since(&topic)? == since;
        is_the_same.then_some(()).ok_or("it reconnected".into())
    })
    .await;
    topic.send(1, &[]).await;
    acked(&app, 1).await;
}

#[tokio::test]
async fn start_up_waits_for_an_issuer_that_is_out_of_order() {
    let ((topic, broker), (url, _)) = (guarded("issuer-away"), issuer(0..3, 3600).await);
    let app = start(
        broker.oauth2(OAuth2::new(&url, "me", "right").audience("pulsar")),
        &topic,
    )
    .await;
    topic.send(1, &[]).await;
    acked(&app, 1).await;
}

#[tokio::test]
async fn a_denied_default_topic_does_not_hide_the_letters_in_the_mounts_own() {
    let (topic, broker) = guarded("own-letters");
    let graves = topic.with_suffix("-graves");
    for topic in [&topic, &graves] {
        topic.admin("PUT", "", "");
        topic.admin("POST", "/permissions/digger", r#"["produce", "consume"]"#);
    }
    let broker = broker.token(token("digger", HOUR));
    let app = Engine::new(AppInfo::new("test", "1")).with_broker(broker, |b| {
        b.include(Scripted::default().on(topic.source()))
            .dead_letter(&graves.name);
    });
    let app = app.start().await.unwrap();
    topic.send(1, &[Reject]).await;
    dead_lettered(&app, 1).await;
    assert_eq!(letter_stores::list(&app).await.len(), 1);
}

#[tokio::test]
async fn a_role_that_may_not_keep_notes_counts_in_the_process_and_says_so() {
    let (topic, _) = guarded("noted");
    let notes = topic.with_suffix("-workers-callboard-notes");
    let allow = |topic: &Topic, actions| topic.admin("POST", "/permissions/scribe", actions);
    for topic in [&topic, &topic.dead()] {
        topic.admin("PUT", "", "");
        allow(topic, r#"["produce", "consume"]"#);
    }
    let handler = Scripted::default();
    let run = async |max_failures| {
        let broker = guarded("").1.token(token("scribe", HOUR));
        let app = Engine::new(AppInfo::new("test", "1")).with_broker(broker, |b| {
            (b.include(handler.on(topic.source())))
                .max_failures(max_failures)
                .backoff(callboard_tests::ms(1));
        });
        app.start().await.unwrap()
    };
    let app = run(3).await;
    assert_mentions(cause(&app, &notes.name).await, &["this process alone"]);
    topic.send(1, &[Fail]).await;
    assert!(dead_lettered(&app, 1).await.is_ready);
    assert_eq!(handler.count(), 3);

    topic.send(2, &[Fail, Hang]).await;
    handler.wait_for(5).await;
    notes.admin("PUT", "", "");
    allow(&notes, r#"["consume"]"#);
    assert_mentions(cause(&app, "cannot publish").await, &["permission denied"]);
    allow(&notes, r#"["produce", "consume"]"#);
    healthy(&app).await;
    // Beside two writes that tried the permission and the removal for the letter.
    until("the note", || {
        notes.stats()["msgInCounter"].as_u64() >= Some(4)
    })
    .await;
    app.shutdown_now().await.unwrap();
    dead_lettered(&run(2).await, 1).await;
}

#[tokio::test]
async fn a_role_that_may_not_use_the_retry_topic_waits_in_the_process_and_says_so() {
    let (topic, handler) = (guarded("waits").0, Scripted::default());
    let broker = || guarded("").1.token(token("waiter", HOUR));
    let allow = |topic: &Topic, actions| {
        topic.admin("PUT", "", "");
        topic.admin("POST", "/permissions/waiter", actions);
    };
    allow(&topic, r#"["consume"]"#);
    allow(&topic.dead(), r#"["consume"]"#);
    let (problems, _) = check::check(broker(), topic.source()).await;
    let names = [
        &*topic.dead().name,
        &topic.retries().name,
        "permission denied",
    ];
    assert_mentions(problems, &names);

    let app = app(broker(), &handler, topic.source())
        .start()
        .await
        .unwrap();
    topic.send(0, &[RetryAfter(100), Ack]).await;
    topic.send(1, &[RetryAfter(3_600_000)]).await;
    let cause = cause(&app, &topic.retries().name).await;
    assert_mentions(cause, &["permission denied", "produce", "consume"]);
    assert!(acked(&app, 1).await.is_ready);
    topic.backlog_is(1).await;
    allow(&topic.retries(), r#"["produce", "consume"]"#);
    topic.backlog_is(0).await;
    healthy(&app).await;
}

#[tokio::test]
async fn under_prefix_authorisation_letters_are_stored_and_earlier_ones_are_found() {
    let grant = [("permissions/team", r#"["produce", "consume"]"#)];
    let topic = Topic::in_namespace(&GUARDED.broker, "prefixed", &grant);
    let run = async |role| {
        let broker = guarded("").1.token(token(role, HOUR));
        let source = PulsarSubscription::new(&topic.name, "team-workers");
        let app = Engine::new(AppInfo::new("test", "1")).with_broker(broker, |b| {
            b.include(Scripted::default().on(source)).max_attempts(5);
        });
        app.start().await.unwrap()
    };
    let app = run("team").await;
    topic.send(0, &[Reject]).await;
    dead_lettered(&app, 1).await;
    app.shutdown().await.unwrap();
    let path = "/admin/v2/namespaces/public/prefixed/subscriptionAuthMode";
    assert!(topic.broker.admin("POST", path, r#""Prefix""#).0 < 300);

    let app = run("team").await;
    assert_eq!(letter_stores::list(&app).await.len(), 1);
    topic.send(1, &[Reject]).await;
    topic.send(2, &[RetryAfter(3_600_000)]).await;
    dead_lettered(&app, 1).await;
    retried(&app, 1).await;
    until("the move", || {
        topic.broker.backlog(&topic.name, "team-workers") == 0
    })
    .await;
    healthy(&app).await;
    // A superuser may use any name, and must see the same letters.
    let operator = run("admin").await;
    let purged = operator.dead_letters().purge(Default::default()).await;
    assert_eq!(purged.unwrap(), 2);
    assert_eq!(letter_stores::list(&app).await.len(), 0);
}
