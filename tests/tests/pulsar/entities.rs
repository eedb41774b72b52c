//! Partitions and entities. The soak's bank kills their replicas and their broker.

use std::time::UNIX_EPOCH;

use bytes::Bytes;
use callboard::{KeyHash, ReplayOptions, Selection, prelude::*};
use callboard_tests::{assert_mentions, batched, cause, healthy, ms};
use futures_util::future::join_all;
use pulsar::{Payload, proto::MessageMetadata};
use serde::{Deserialize, Serialize};
use test_brokers::{Proxy, Pulsar};

use crate::{
    access::{HOUR, guarded, token},
    java::Java,
    logs::topics_in,
    *,
};

#[derive(Clone, Default, Serialize, Deserialize)]
struct Account {
    cents: i64,
}

#[derive(Serialize, Deserialize)]
enum Change {
    Add(i64),
    Send(u32, i64),
    Later(u64, i64),
    /// Fails on its first attempt.
    Stumble(i64),
    /// Is a letter if it runs before this many milliseconds since the Unix epoch.
    NotBefore(u64),
    /// Publishes this many bytes to a topic.
    Publish(String, usize),
}

#[subscriber("ledger")]
async fn book(
    change: &Change,
    mut account: Entity<Account>,
    ctx: &mut Context<'_>,
) -> Result<Reply<i64>, HandlerOutcome> {
    match *change {
        Change::Add(cents) => account.cents += cents,
        Change::Send(to, cents) => {
            account.cents -= cents;
            account
                .publish(ctx.subject().to_owned(), &Change::Add(cents))
                .key(to.to_string());
        }
        Change::Later(millis, cents) => account.remind("later", ms(millis), &Change::Add(cents)),
        Change::Stumble(_) if ctx.attempt() == 1 => {
            return Err(HandlerOutcome::retry_after(ms(1500)));
        }
        Change::NotBefore(due) if ctx.now() < UNIX_EPOCH + ms(due) || ctx.attempt() > 1 => {
            return Err(HandlerOutcome::reject(
                "it is early, or has spent an attempt",
            ));
        }
        Change::Publish(ref to, size) => {
            account.cents += 1;
            account.publish(to.clone(), &Raw(vec![0; size].into()));
        }
        Change::NotBefore(_) => account.cents *= 10,
        Change::Stumble(cents) => account.cents = account.cents * 10 + cents,
    }
    Ok(Reply(account.cents))
}

fn bank(broker: PulsarBroker, source: PulsarSubscription) -> Engine {
    Engine::new(AppInfo::new("test", "1")).with_broker(broker, |b| {
        b.include(book).source(source).by_key().workers(8);
    })
}

async fn start(topic: &Topic<'_>) -> RunningApp {
    let broker = PulsarBroker::new(topic.broker.url());
    bank(broker, topic.source()).start().await.unwrap()
}

fn ledger(namespace: &str, partitions: u32, policies: &[(&str, &str)]) -> Topic<'static> {
    let topic = Topic::in_namespace(Pulsar::shared(), namespace, policies);
    topic.admin("PUT", "/partitions", &partitions.to_string());
    topic
}

async fn send(app: &RunningApp, topic: &Topic<'_>, account: u32, change: Change) {
    let sent = app.publisher().publish(topic.name.clone(), &change);
    sent.key(account.to_string()).await.unwrap();
}

async fn holds(app: &RunningApp, account: u32, cents: i64) {
    eventually(
        async || match app.entity::<Account>("book", &account).await {
            Ok(Some(found)) if found.cents == cents => Ok(()),
            found => Err(format!(
                "account {account}: {:?}; {}",
                found.map(|it| it.map(|it| it.cents)),
                app.health()
            )),
        },
    )
    .await;
}

/// How many letters succeeded, and how many failed.
async fn replay(app: &RunningApp) -> (u64, u64) {
    let replay = (app.dead_letters()).replay(Selection::default(), ReplayOptions::default());
    let report = replay.finished().await;
    (report.succeeded, report.failed)
}

async fn owns(app: &RunningApp, count: usize) {
    health(app, |it| {
        it.partitions.iter().filter(|it| it.is_here).count() == count
    })
    .await;
}

#[tokio::test]
async fn an_output_that_could_never_be_sent_fails_its_call() {
    let (topic, out) = (Topic::fresh("unsendable"), Topic::fresh("outputs"));
    let app = Engine::new(AppInfo::new("test", "1")).with_broker(
        PulsarBroker::new(topic.broker.url()),
        |b| {
            b.include(book)
                .source(topic.source())
                .by_key()
                .max_failures(1);
        },
    );
    let app = app.start().await.unwrap();
    for (to, size) in [("a/b", 1), (&*out.name, 6 << 20), (&*out.name, 4 << 20)] {
        send(&app, &topic, 1, Change::Publish(to.to_owned(), size)).await;
    }
    health(&app, |it| {
        (it.counts.dead_lettered, it.counts.acked) == (2, 1)
    })
    .await;
    holds(&app, 1, 1).await;
}

#[tokio::test]
async fn health_names_retries_from_before_the_mount_had_partitions() {
    let topic = Topic::fresh("left");
    let old = topic
        .run(&Scripted::default(), topic.source(), |_| {})
        .await;
    topic
        .send(1, &[callboard_tests::Step::RetryAfter(3_600_000)])
        .await;
    topic.backlog_is(0).await;
    old.shutdown().await.unwrap();
    cause(&start(&topic).await, "1 retries wait in").await;
}

#[tokio::test]
async fn health_names_the_quota_that_outputs_and_answers_wait_for() {
    #[subscriber]
    async fn answer(to: &String) -> Response<u8> {
        Response::new(1).to(to.clone())
    }
    let quota = r#"{"limitSize": 1000, "policy": "producer_request_hold"}"#;
    let full = Topic::in_namespace(Pulsar::shared(), "full-outputs", &[("backlogQuota", quota)]);
    full.admin("PUT", "/subscription/workers", "");
    full.send_all(0..100, &[], 100).await;
    let (topic, questions) = (Topic::fresh("quota"), Topic::fresh("questions"));
    let plain = Engine::new(AppInfo::new("test", "1")).with_broker(
        PulsarBroker::new(topic.broker.url()),
        |b| {
            b.include(answer).source(questions.source());
        },
    );
    let apps = [start(&topic).await, plain.start().await.unwrap()];
    send(&apps[0], &topic, 1, Change::Publish(full.name.clone(), 1)).await;
    apps[1]
        .publisher()
        .publish(&*questions.name, &full.name)
        .await
        .unwrap();
    for app in &apps {
        assert_mentions(cause(app, "backlog quota").await, &[&full.name]);
    }
    full.admin("POST", "/subscription/workers/skip_all", "");
    let _reader = full.run(&Scripted::default(), full.source(), |_| {}).await;
    for app in &apps {
        healthy(app).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn transfers_apply_once_through_moves_a_silent_owner_and_a_deploy() {
    let (topic, proxy) = (
        ledger("transfers", 4, &[]),
        Proxy::start(Pulsar::shared().port()),
    );
    let behind = PulsarBroker::new(format!("pulsar://127.0.0.1:{}", proxy.port()));
    let (one, other) = (
        start(&topic).await,
        bank(behind, topic.source()).start().await.unwrap(),
    );
    owns(&other, 2).await;
    let round = async || {
        for account in 1..=8 {
            send(&one, &topic, account, Change::Send(0, 1)).await;
        }
    };
    round().await;
    for topic in topics_in(topic.broker, "transfers", "") {
        topic.admin("PUT", "/unload", "");
    }
    round().await;
    holds(&one, 0, 16).await;
    proxy.swallow();
    round().await;
    holds(&one, 0, 24).await;
    proxy.restore();
    proxy.cut();
    owns(&other, 2).await;
    round().await;
    one.shutdown().await.unwrap();
    holds(&other, 0, 32).await;
    for account in 1..=8 {
        holds(&other, account, -4).await;
    }
    topic.backlog_is(0).await;
    holds(&other, 0, 32).await;
}

#[tokio::test]
async fn reminders_and_retries_outlast_a_deploy_and_keep_their_input() {
    let topic = Topic::fresh("reminders");
    let first = start(&topic).await;
    send(&first, &topic, 1, Change::Later(2000, 7)).await;
    send(&first, &topic, 2, Change::Stumble(1)).await;
    send(&first, &topic, 2, Change::Add(2)).await;
    health(&first, |it| it.counts.retried == 1 && it.counts.acked >= 1).await;
    first.shutdown().await.unwrap();
    let second = start(&topic).await;
    holds(&second, 1, 7).await;
    holds(&second, 2, 3).await;
    topic.backlog_is(0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_java_producer_and_outputs_find_their_entities_with_each_hash() {
    let hashes = [
        (KeyHash::Java, "JavaStringHash"),
        (KeyHash::Murmur3, "Murmur3_32Hash"),
    ];
    let (mut java, mut apps) = (Java::default(), Vec::new());
    for (hash, name) in hashes {
        let topic = ledger(name, 3, &[]);
        let broker = PulsarBroker::new(topic.broker.url());
        apps.push(
            bank(broker, topic.source().key_hash(hash))
                .start()
                .await
                .unwrap(),
        );
        java.producer(&topic, &format!("hash={name} batch=5 compression=LZ4"));
        for account in 0..20 {
            let change = serde_json::to_string(&Change::Send(account + 100, 3)).unwrap();
            java.send(Some(&change), &format!("key={account}"));
        }
    }
    tokio::task::spawn_blocking(move || java.run())
        .await
        .unwrap();
    for app in apps {
        acked(&app, 40).await;
        let due = (0..20).flat_map(|it| [(it, -3), (it + 100, 3)]);
        join_all(due.map(|(account, cents)| holds(&app, account, cents))).await;
    }
}

#[tokio::test]
async fn a_message_on_the_wrong_partition_or_without_a_key_is_a_letter() {
    let topic = ledger("misrouted", 2, &[]);
    let app = start(&topic).await;
    let entry = |key: Option<&str>| Payload {
        metadata: MessageMetadata {
            partition_key: key.map(Into::into),
            ..Default::default()
        },
        data: Bytes::from(r#"{"Add":5}"#).into(),
    };
    // Java's hash of "1" is 49.
    topic
        .partition(0)
        .send_entries([entry(Some("1")), entry(None)])
        .await;
    topic.partition(1).send_entries([entry(Some("1"))]).await;
    dead_lettered(&app, 2).await;
    holds(&app, 1, 5).await;
    let letters = format!("{:?}", topic.dead().letters().await);
    assert_mentions(letters, &["its key belongs on 1", "it has no key"]);
    topic.backlog_is(0).await;
    assert_eq!(replay(&app).await, (1, 1));
    holds(&app, 1, 10).await;
}

#[tokio::test]
async fn each_message_of_a_batch_that_was_too_large_is_replayed() {
    let topic = ledger("large-batch", 1, &[]);
    let broker = PulsarBroker::new(topic.broker.url());
    let strict = bank(broker, topic.source().max_message_bytes(1024));
    let strict = strict.start().await.unwrap();
    let payload = format!(r#"{{"Add":5}}{:1000}"#, "");
    let batch = Payload {
        metadata: MessageMetadata {
            num_messages_in_batch: Some(3),
            ..Default::default()
        },
        data: batched(payload.as_bytes(), Some("1")).repeat(3),
    };
    topic.partition(0).send_entries([batch]).await;
    dead_lettered(&strict, 1).await;
    strict.shutdown().await.unwrap();
    let app = start(&topic).await;
    assert_eq!(replay(&app).await, (3, 0));
    holds(&app, 1, 15).await;
}

#[tokio::test]
async fn a_subscription_that_was_deleted_is_made_again_with_no_message_skipped() {
    let kept = r#"{"retentionTimeInMinutes":60,"retentionSizeInMB":100}"#;
    let topic = ledger("unsubscribed", 1, &[("retention", kept)]);
    let broker = || PulsarBroker::new(topic.broker.url());
    let engine = || bank(broker(), topic.source().start_at_latest());
    let app = engine().start().await.unwrap();
    send(&app, &topic, 1, Change::Add(5)).await;
    holds(&app, 1, 5).await;
    app.subscription("book").unwrap().pause();
    owns(&app, 0).await;
    send(&app, &topic, 1, Change::Add(2)).await;
    app.shutdown().await.unwrap();
    topic.admin("DELETE", "/subscription/workers?force=true", "");
    let app = engine().start().await.unwrap();
    holds(&app, 1, 7).await;
    cause(&app, "was deleted and made again").await;
}

#[tokio::test]
async fn a_delayed_message_waits_in_its_keys_order() {
    let topic = Topic::fresh("delayed");
    let app = start(&topic).await;
    owns(&app, 1).await;
    let due = UNIX_EPOCH.elapsed().unwrap().as_millis() as u64 + 3000;
    let entry = |change: Change, deliver_at_time| Payload {
        metadata: MessageMetadata {
            partition_key: Some("1".into()),
            deliver_at_time,
            ..Default::default()
        },
        data: serde_json::to_vec(&change).unwrap(),
    };
    let delayed = entry(Change::NotBefore(due), Some(due as i64));
    topic
        .send_entries([
            entry(Change::Add(1), None),
            delayed,
            entry(Change::Add(2), None),
        ])
        .await;
    holds(&app, 1, 12).await;
}

#[tokio::test]
async fn a_source_that_is_not_one_whole_topic_is_refused() {
    for (source, cause) in [
        (PulsarSubscription::pattern("a.*", "s"), "is a pattern"),
        (
            PulsarSubscription::topics(["a", "b"], "s"),
            "is several topics",
        ),
        (
            PulsarSubscription::new("a-partition-1", "s"),
            "is a single partition",
        ),
    ] {
        let started = bank(PulsarBroker::new(Pulsar::shared().url()), source)
            .start()
            .await;
        assert_mentions(started.expect_err("it started"), &[cause]);
    }
}

#[tokio::test]
async fn more_partitions_stop_the_work_and_the_next_start() {
    let topic = ledger("repartitioned", 2, &[]);
    let app = start(&topic).await;
    send(&app, &topic, 2, Change::Add(1)).await;
    holds(&app, 2, 1).await;
    let check = || bank(PulsarBroker::new(topic.broker.url()), topic.source()).check();
    assert_eq!(check().await.problems, []);
    topic.admin("POST", "/partitions", "3");
    cause(&app, "from 2 to 3").await;
    app.shutdown().await.unwrap();
    assert_mentions(&check().await.problems[0], &["its logs have 2 partitions"]);
    let started = bank(PulsarBroker::new(topic.broker.url()), topic.source())
        .start()
        .await;
    assert_mentions(
        started.expect_err("it started"),
        &["its logs have 2 partitions"],
    );
}

#[tokio::test]
async fn logs_are_exempt_from_policies_and_one_that_lost_records_is_not_restored() {
    let topic = ledger("entity-ttl", 1, &[("messageTTL", "3600")]);
    let broker = || PulsarBroker::new(topic.broker.url()).admin_url(topic.broker.http_url());
    let app = bank(broker(), topic.source()).start().await.unwrap();
    send(&app, &topic, 1, Change::Add(1)).await;
    holds(&app, 1, 1).await;
    let mut logs = topics_in(topic.broker, "entity-ttl", "-log");
    logs.retain(|it| it.name.contains("workers-0-"));
    until("the TTL is overridden", || logs[0].get("/messageTTL") == 0).await;
    app.shutdown().await.unwrap();

    logs[0].admin("POST", "/subscription/workers-callboard/skip_all", "");
    let app = bank(broker(), topic.source()).start().await.unwrap();
    cause(&app, "removed records").await;
    assert!(app.entity::<Account>("book", &1).await.is_err());
    // The ledger is still there, so the advice works.
    let earliest = r#"{"ledgerId":-1,"entryId":-1}"#;
    logs[0].admin(
        "POST",
        "/subscription/workers-callboard/resetcursor",
        earliest,
    );
    holds(&app, 1, 1).await;
}

#[tokio::test]
async fn a_role_needs_the_namespace_for_its_logs_and_may_be_held_to_a_prefix() {
    let (any, _) = guarded("");
    let topic = Topic::in_namespace(any.broker, "entity-roles", &[]);
    topic.admin("PUT", "/partitions", "2");
    let rights = r#"["produce", "consume"]"#;
    topic.admin("POST", "/permissions/team", rights);
    let broker = || guarded("").1.token(token("team", HOUR));
    let start = || {
        bank(
            broker(),
            PulsarSubscription::new(&topic.name, "team-workers"),
        )
        .start()
    };
    let refusal = start().await.expect_err("it started");
    assert_mentions(refusal, &["-callboard-log", "permission denied"]);

    for (policy, value) in [
        ("permissions/team", rights),
        ("subscriptionAuthMode", r#""Prefix""#),
    ] {
        let path = format!("/admin/v2/namespaces/public/entity-roles/{policy}");
        assert!(topic.broker.admin("POST", &path, value).0 < 300);
    }
    let app = eventually(async || start().await.map_err(|it| it.to_string())).await;
    send(&app, &topic, 1, Change::Send(2, 5)).await;
    holds(&app, 2, 5).await;
    app.shutdown().await.unwrap();
    let app = start().await.unwrap();
    send(&app, &topic, 2, Change::Add(1)).await;
    holds(&app, 2, 6).await;
    healthy(&app).await;
}
