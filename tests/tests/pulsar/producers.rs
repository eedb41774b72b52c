//! Producers through moves and back-pressure, and their entries as Java reads and routes them.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use callboard::{Batching, Compression, KeyHash, Position, ProducerSettings};
use callboard_tests::{Job, assert_mentions, cause, ms};
use futures_util::{future::try_join_all, poll};
use test_brokers::{Proxy, Pulsar};

use crate::{
    java::{Java, padded},
    *,
};

/// Answers each job with itself, and counts its calls.
#[derive(Clone, Default)]
struct Echo(Arc<AtomicUsize>);

impl Handle<Job, Reply<Job>> for Echo {
    async fn handle(
        &self,
        job: &Job,
        _: &(),
        _: &mut Context<'_>,
    ) -> Result<Reply<Job>, HandlerOutcome> {
        self.0.fetch_add(1, Relaxed);
        Ok(Reply(job.clone()))
    }
}

impl Echo {
    /// With one attempt for each message.
    async fn relay(&self, input: &Topic<'_>, to: impl Into<Destination>) -> RunningApp {
        let broker = PulsarBroker::new(input.broker.url());
        let app = Engine::new(AppInfo::new("relay", "1")).with_broker(broker, |b| {
            let echo = subscriber(input.source(), self.clone()).build();
            b.include(echo).reply_to(to).max_attempts(1);
        });
        app.start().await.unwrap()
    }

    fn calls(&self) -> usize {
        self.0.load(Relaxed)
    }
}

/// A topic in a new namespace, with each of these policies posted to that.
pub fn under(namespace: &str, policies: &[(&str, &str)]) -> Topic<'static> {
    let (broker, path) = (
        Pulsar::shared(),
        format!("/admin/v2/namespaces/public/{namespace}"),
    );
    assert_eq!(broker.admin("PUT", &path, "").0, 204);
    for (policy, body) in policies {
        let (status, answer) = broker.admin("POST", &format!("{path}/{policy}"), body);
        assert_eq!(status, 204, "{answer}");
    }
    Topic::on(broker, format!("public/{namespace}/topic"))
}

pub async fn publishing(broker: PulsarBroker) -> RunningApp {
    let app = Engine::new(AppInfo::new("test", "1")).with_broker(broker, |_| {});
    app.start().await.unwrap()
}

fn job(id: u64) -> Job {
    Job { id, steps: vec![] }
}

#[tokio::test]
async fn moves_of_the_reply_topic_repeat_no_call_and_no_reply() {
    let replies = under("moves", &[("deduplication", "true")]);
    let (input, echo, reader) = (Topic::fresh("moves"), Echo::default(), Scripted::default());
    replies.admin("PUT", "/subscription/workers", "");
    let app = echo.relay(&input, &*replies.name).await;
    for round in 0..4 {
        input
            .send_all(round * 5000..(round + 1) * 5000, &[], 100)
            .await;
        replies.admin("PUT", "/unload", "");
    }
    let counts = acked(&app, 20_000).await.counts;
    assert_eq!((echo.calls(), counts.retried), (20_000, 0));
    let _reader = replies.run(&reader, replies.source(), |_| {}).await;
    replies.backlog_is(0).await;
    assert!(reader.ids().into_iter().eq(0..20_000));
}

#[tokio::test]
async fn what_a_lost_link_swallowed_is_sent_again_in_order() {
    let (topic, reader) = (Topic::fresh("swallowed"), Scripted::default());
    let _reader = topic.run(&reader, topic.source(), |_| {}).await;
    let network = Proxy::start(topic.broker.port());
    let app = publishing(PulsarBroker::new(format!(
        "pulsar://127.0.0.1:{}",
        network.port()
    )))
    .await;
    let send = |id| {
        (app.publisher()
            .publish(&*topic.name, &job(id))
            .key(id.to_string()))
        .into_future()
    };
    send(0).await.unwrap();
    network.swallow();
    let mut sends = Vec::from_iter((1..200).map(send));
    for send in &mut sends {
        assert!(poll!(send).is_pending());
    }
    let logs = callboard_tests::Logs::capture();
    until("a warning", || !logs.lines_with(&topic.name).is_empty()).await;
    network.restore();
    network.cut();
    try_join_all(sends).await.unwrap();
    reader.wait_for(200).await;
    assert_eq!(reader.ids(), Vec::from_iter(0..200));
}

#[tokio::test]
async fn a_backlog_quota_holds_replies_and_spends_no_attempt() {
    for policy in ["producer_request_hold", "producer_exception"] {
        let quota = format!(r#"{{"limitSize": 1000, "policy": "{policy}"}}"#);
        let replies = under(policy, &[("backlogQuota", &quota)]);
        replies.admin("PUT", "/subscription/workers", "");
        replies.send_all(0..100, &[], 100).await;
        let (input, echo, reader) = (Topic::fresh("quota"), Echo::default(), Scripted::default());
        input.send_all(100..110, &[], 1).await;
        let app = echo.relay(&input, &*replies.name).await;
        assert_mentions(cause(&app, "backlog quota").await, &[&replies.name]);

        let _reader = replies.run(&reader, replies.source(), |_| {}).await;
        acked(&app, 10).await;
        healthy(&app).await;
        reader.wait_for(110).await;
        assert_eq!((echo.calls(), reader.ids()), (10, Vec::from_iter(0..110)));
    }
}

/// The broker stops reading for longer than a consumer's link may be silent.
#[tokio::test]
async fn a_throttled_link_is_kept_and_holds_up_no_other_topic() {
    let rate = r#"{"publishThrottlingRateInMsg": -1, "publishThrottlingRateInByte": 1000}"#;
    let (replies, other) = (
        under("throttled", &[("publishRate", rate)]),
        Topic::fresh("free"),
    );
    let (input, echo) = (Topic::fresh("throttled"), Echo::default());
    let app = echo.relay(&input, &*replies.name).await;
    let publish = |to: &Topic, size| {
        app.publisher()
            .publish(&*to.name, &Raw(vec![0; size].into()))
    };
    publish(&replies, 19_000).await.unwrap();
    let connection = || {
        replies.stats()["publishers"][0]["address"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let before = connection();
    input.send(1, &[]).await;
    cause(&app, "publish rate").await;
    publish(&other, 1).await.unwrap();
    assert_eq!(app.health().subscriptions[0].counts.acked, 0);
    acked(&app, 1).await;
    assert_eq!((echo.calls(), connection()), (1, before));
    assert_eq!(replies.stats()["msgInCounter"], 2);
}

#[tokio::test]
async fn a_topics_own_size_limit_refuses_only_what_is_over_it_alone() {
    let topic = Topic::fresh("small");
    topic.admin("PUT", "", "");
    topic.admin("POST", "/maxMessageSize", "2000");
    let app = publishing(PulsarBroker::new(topic.broker.url())).await;
    let send = |size| {
        (app.publisher()
            .publish(&*topic.name, &Raw(vec![0; size].into())))
        .into_future()
    };
    let refusal =
        eventually(async || send(3000).await.err().ok_or("no limit yet".to_owned())).await;
    assert_mentions(refusal, &["maximum message size"]);
    try_join_all((0..300).map(|_| send(100))).await.unwrap();
    assert_mentions(send(5 << 20).await.unwrap_err(), &["limit is 5242880"]);
}

#[tokio::test]
async fn keys_go_to_the_partitions_that_java_picks_and_replies_keep_them() {
    let keys = [
        "a",
        "ab",
        "abc",
        "abcd",
        "größe",
        "customer-42",
        "😀",
        "k7",
        "k8",
        "k9",
    ];
    let hashes = [
        (KeyHash::Java, "JavaStringHash"),
        (KeyHash::Murmur3, "Murmur3_32Hash"),
    ];
    let (input, mut java) = (Topic::fresh("keys"), Java::default());
    let topics = hashes.map(|(_, name)| Topic::fresh(name));
    for (topic, (_, name)) in topics.iter().zip(hashes).chain([(&input, hashes[0])]) {
        if topic.name != input.name {
            topic.admin("PUT", "/partitions", "5");
        }
        java.producer(topic, &format!("hash={name}"));
        keys.iter()
            .for_each(|key| _ = java.job(0, &[], &format!("key={key} orderingKey=o{key}")));
    }
    java.run();
    for (topic, (hash, _)) in topics.iter().zip(hashes) {
        let settings = ProducerSettings::new().key_hash(hash);
        let broker = PulsarBroker::new(topic.broker.url()).producer(&topic.name, settings);
        let reader = Scripted::default();
        let app = Engine::new(AppInfo::new("test", "1")).with_broker(broker, |b| {
            let source = PulsarSubscription::new(&input.name, &topic.name);
            (b.include(subscriber(source, Echo::default()).build())).reply_to(&*topic.name);
            b.include(reader.on(topic.source()));
        });
        let _app = app.start().await.unwrap();
        let mut partitions = BTreeMap::<_, Vec<_>>::new();
        for seen in reader.wait_for(keys.len() * 2).await {
            let (details, position) = (seen.message.details.unwrap(), seen.message.position);
            let Position::Entry { partition, .. } = position else {
                panic!()
            };
            partitions
                .entry((details.key, details.ordering_key))
                .or_default()
                .push(partition);
        }
        assert_eq!(partitions.len(), keys.len());
        assert!(
            partitions.values().all(|it| it[0] == it[1]),
            "{partitions:?}"
        );
    }

    let (topic, reader) = (Topic::fresh("unkeyed"), Scripted::default());
    let _relay = Echo::default()
        .relay(&input, Destination::topic(&*topic.name).unkeyed())
        .await;
    let _reader = topic.run(&reader, topic.source(), |_| {}).await;
    assert_eq!(reader.wait_for(1).await[0].message.key(), None);
}

#[subscriber("unused")]
async fn rekey(job: &Job) -> Response<Job> {
    Response::new(job.clone()).key(format!("job-{}", job.id))
}

#[tokio::test]
async fn a_response_has_its_own_key() {
    let (input, output, reader) = (Topic::fresh("in"), Topic::fresh("out"), Scripted::default());
    let broker = PulsarBroker::new(input.broker.url());
    let app = Engine::new(AppInfo::new("test", "1")).with_broker(broker, |b| {
        b.include(rekey)
            .source(input.source())
            .reply_to(&*output.name);
        b.include(reader.on(output.source()));
    });
    let _app = app.start().await.unwrap();
    input.send(7, &[]).await;
    assert_eq!(
        reader.wait_for(1).await[0].message.key(),
        Some(&b"job-7"[..])
    );
}

#[tokio::test]
async fn java_reads_our_batches_in_every_compression() {
    use Compression::{Lz4, Snappy, Zlib, Zstd};
    let (mut java, mut expected) = (Java::default(), Vec::new());
    let event_time = std::time::UNIX_EPOCH + ms(1234);
    for compression in [Compression::None, Lz4, Zlib, Zstd, Snappy] {
        let (topic, reader) = (Topic::fresh("batched"), Scripted::default());
        let settings = ProducerSettings::new().batching(Batching::AcrossKeys);
        let broker =
            PulsarBroker::new(topic.broker.url()).producers(settings.compression(compression));
        let app = app(broker, &reader, topic.source()).start().await.unwrap();
        let sends = (0..20).map(|id| {
            let (key, value) = (format!("k{id}"), padded(id, &[], 10) + &" ".repeat(1000));
            let send = app
                .publisher()
                .publish(&*topic.name, &Raw(value.clone().into()));
            expected.push((key.clone(), format!("{value} {{Tenant=acme}} 1234 o")));
            let send = send.key(key).ordering_key("o").event_time(event_time);
            send.header("Tenant", "acme").into_future()
        });
        try_join_all(sends).await.unwrap();
        let seen = reader.wait_for(20).await;
        assert!(
            seen.iter()
                .any(|it| matches!(it.message.position, Position::Entry { index: 1, .. }))
        );
        let stored = topic.stats()["bytesInCounter"].as_u64().unwrap();
        assert_eq!(stored < 10_000, compression != Compression::None);
        java.print(&topic, "bytes", 20);
    }
    assert_eq!(java.run(), expected);
}

#[tokio::test]
async fn publishing_all_at_once_keeps_the_order_and_tells_each_result() {
    let (topic, other, reader) = (
        Topic::fresh("all"),
        Topic::fresh("all"),
        Scripted::default(),
    );
    let app = topic.run(&reader, topic.source(), |_| {}).await;
    let messages = || {
        (0..3000).map(|id| {
            let to = |name: &str| app.publisher().publish(name, &job(id));
            match id {
                5 => to("a/b"),
                6 => to(&topic.name).event_time(std::time::UNIX_EPOCH),
                7 => to(&topic.name).expect_stream("S"),
                8 => to(&other.name),
                _ => to(&topic.name),
            }
        })
    };
    let results = callboard::Publish::all(messages()).await;
    assert_eq!(
        Vec::from_iter((0..3000).filter(|it| results[*it].is_err())),
        [5, 6, 7]
    );
    reader.wait_for(2996).await;
    assert!(reader.ids().into_iter().eq((0..5).chain(9..3000)));
    app.shutdown().await.unwrap();
    assert!(
        callboard::Publish::all(messages())
            .await
            .iter()
            .all(Result::is_err)
    );
}
