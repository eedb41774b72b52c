//! Logs and channels, through the broker's contract.

use std::rc::Rc;

use bytes::Bytes;
use callboard::{BrokerError, ErrorKind, prelude::*};
use callboard_core::broker::LogStore;
use callboard_tests::{Topic, connect, eventually};
use futures_util::{StreamExt, future::join_all};
use pulsar::{
    Payload,
    proto::{KeyValue, MessageMetadata},
};
use test_brokers::Pulsar;
use tokio::task::LocalSet;

/// The topics of a namespace whose names end in `suffix`.
pub(crate) fn topics_in<'a>(broker: &'a Pulsar, namespace: &str, suffix: &str) -> Vec<Topic<'a>> {
    let list = broker.admin(
        "GET",
        &format!("/admin/v2/persistent/public/{namespace}"),
        "",
    );
    let names: Vec<String> = serde_json::from_str(&list.1).unwrap();
    let names = names.iter().filter(|it| it.ends_with(suffix));
    Vec::from_iter(names.map(|it| Topic::on(broker, &it["persistent://".len()..])))
}

async fn logs_in(namespace: &str) -> Rc<dyn LogStore> {
    Topic::in_namespace(Pulsar::shared(), namespace, &[]);
    let broker = PulsarBroker::new(Pulsar::shared().url());
    let broker = broker.log_namespace(format!("public/{namespace}"));
    connect(broker).await.logs().unwrap()
}

async fn read(logs: &dyn LogStore, log: &str) -> Result<Vec<Bytes>, BrokerError> {
    let (mut cursor, mut records) = (logs.read(log).await?, Vec::new());
    loop {
        match cursor.next().await? {
            more if more.is_empty() => return Ok(records),
            more => records.extend(more),
        }
    }
}

#[tokio::test]
async fn a_claim_fences_the_writer_before_it_and_a_trim_keeps_the_rest() {
    let (logs, name) = (logs_in("fences").await, "any text/ü-partition-1");
    assert!(read(&*logs, name).await.unwrap().is_empty());
    assert!(topics_in(Pulsar::shared(), "fences", "-log").is_empty());
    let mut old = logs.claim(name).await.unwrap();
    let first = old.append("a".into()).await.unwrap();
    let mut new = logs.claim(name).await.unwrap();
    let refusal = old.append("stale".into()).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Busy);
    let second = new.append("b".into()).await.unwrap();
    assert!(0 < first && first < second);
    let largest = Bytes::from(vec![7; logs.max_record()]);
    new.append(largest.clone()).await.unwrap();
    let too_large = new.append(vec![7; logs.max_record() + 1].into()).await;
    assert_eq!(too_large.unwrap_err().kind(), ErrorKind::Refused);
    assert!(read(&*logs, name).await.unwrap() == ["a".into(), "b".into(), largest.clone()]);
    new.trim(second).await.unwrap();
    assert!(read(&*logs, name).await.unwrap() == ["b".into(), largest]);

    topics_in(Pulsar::shared(), "fences", "-log")[0].admin("PUT", "/unload", "");
    assert_eq!(
        new.append("lost".into()).await.unwrap_err().kind(),
        ErrorKind::Busy
    );
    let mut last = logs.claim(name).await.unwrap();
    let third = last.append("c".into()).await.unwrap();
    assert_eq!(read(&*logs, name).await.unwrap().len(), 3);
    last.trim(third).await.unwrap();
    assert_eq!(read(&*logs, name).await.unwrap(), ["c"]);
}

#[tokio::test]
async fn of_claims_at_the_same_moment_at_most_one_can_write() {
    let logs = logs_in("claims").await;
    let mut stored = vec![Bytes::from("first")];
    let mut first = logs.claim("log").await.unwrap();
    first.append(stored[0].clone()).await.unwrap();
    for round in 0..10 {
        let writers = join_all((0..3).map(|_| logs.claim("log"))).await;
        let before = stored.len();
        for (index, mut writer) in writers.into_iter().flatten().enumerate() {
            let record = Bytes::from(format!("{round}.{index}"));
            stored.extend(writer.append(record.clone()).await.ok().map(|_| record));
        }
        assert!(stored.len() <= before + 1, "{stored:?}");
    }
    let mut read = read(&*logs, "log").await.unwrap();
    // One that was refused may still have been stored.
    read.retain(|it| stored.contains(it));
    assert_eq!(read, stored);
}

#[tokio::test]
async fn records_that_the_broker_removed_are_an_error_and_never_an_empty_log() {
    let logs = logs_in("removed").await;
    let mut writer = logs.claim("log").await.unwrap();
    for record in ["a", "b", "c"] {
        writer.append(record.into()).await.unwrap();
    }
    let topic = &topics_in(Pulsar::shared(), "removed", "-log")[0];
    for action in ["skip/2", "skip_all"] {
        topic.admin(
            "POST",
            &format!("/subscription/test-callboard/{action}"),
            "",
        );
        let error = read(&*logs, "log").await.unwrap_err().to_string();
        assert!(error.contains("removed records"), "{error}");
    }
    topic.admin("PUT", "/unload", "");
    topic.stats();
    topic.admin("POST", "/trim", "");
    let restored = async {
        let _writer = logs.claim("log").await?;
        read(&*logs, "log").await
    };
    let error = restored.await.unwrap_err().to_string();
    assert!(error.contains("removed records"), "{error}");
}

#[tokio::test]
async fn with_the_admin_api_a_log_is_exempt_from_its_namespaces_ttl() {
    let broker = Pulsar::shared();
    Topic::in_namespace(broker, "log-ttl", &[("messageTTL", "60")]);
    let settings = PulsarBroker::new(broker.url()).admin_url(broker.http_url());
    let logs = connect(settings.log_namespace("public/log-ttl"))
        .await
        .logs()
        .unwrap();
    let claim = eventually(async || logs.claim("log").await.map_err(|it| it.to_string()));
    LocalSet::new().run_until(claim).await;
    let topic = &topics_in(broker, "log-ttl", "-log")[0];
    crate::until("the TTL is overridden", || topic.get("/messageTTL") == 0).await;
}

#[tokio::test]
async fn a_reader_makes_no_subscription_and_a_writer_that_finds_the_topic_exempts_it() {
    let broker = Pulsar::shared();
    Topic::in_namespace(broker, "log-race", &[("messageTTL", "60")]);
    let settings = PulsarBroker::new(broker.url()).admin_url(broker.http_url());
    let logs = connect(settings.log_namespace("public/log-race"))
        .await
        .logs()
        .unwrap();
    // As while another replica is making it.
    let topic = Topic::on(
        broker,
        "public/log-race/test-fixture-0e90efc0df965028-callboard-log",
    );
    topic.admin("PUT", "", "");
    let has_durable = || !topic.stats()["subscriptions"]["test-callboard"].is_null();
    let steps = async {
        let readings = join_all((0..3).map(|_| read(&*logs, "fixture"))).await;
        assert!(readings.into_iter().all(|it| it.unwrap().is_empty()));
        crate::until("no subscription is left", || !has_durable()).await;

        let claim = eventually(async || logs.claim("fixture").await.map_err(|it| it.to_string()));
        claim.await.append("a".into()).await.unwrap();
        crate::until("the TTL is overridden", || topic.get("/messageTTL") == 0).await;

        topic.admin("DELETE", "/subscription/test-callboard?force=true", "");
        assert_eq!(read(&*logs, "fixture").await.unwrap(), ["a"]);
        crate::until("no subscription is left", || !has_durable()).await;
    };
    LocalSet::new().run_until(steps).await;
}

#[tokio::test]
async fn listeners_hear_one_order_across_a_move() {
    let logs = logs_in("channels").await;
    logs.send("channel", "before".into()).await.unwrap();
    let recent = logs.listen("channel", true).await.unwrap();
    let live = logs.listen("channel", false).await.unwrap();
    logs.send("channel", "a".into()).await.unwrap();
    topics_in(Pulsar::shared(), "channels", "-channel")[0].admin("PUT", "/unload", "");
    logs.send("channel", "b".into()).await.unwrap();
    let recent: Vec<_> = recent.take(3).map(|it| it.payload).collect().await;
    assert_eq!(recent, ["before", "a", "b"]);
    let live: Vec<_> = live.take(2).map(|it| it.payload).collect().await;
    assert_eq!(live, ["a", "b"]);
}

#[tokio::test]
async fn a_log_in_format_1_is_read_without_what_a_fenced_writer_added() {
    let logs = logs_in("format").await;
    let topic = Topic::on(
        Pulsar::shared(),
        "public/format/test-fixture-0e90efc0df965028-callboard-log",
    );
    topic.admin("PUT", "", "");
    topic.admin("PUT", "/subscription/test-callboard", "");
    let mut ids = vec!["-1:-1".to_owned()];
    let mut write = async |kind: &str, previous: usize, payload: &str| {
        let properties = [
            ("callboard-log", kind),
            ("previous", &ids[previous]),
            ("trimmed", &ids[0]),
        ];
        let properties = properties.map(|(key, value)| KeyValue {
            key: key.into(),
            value: value.into(),
        });
        let metadata = MessageMetadata {
            properties: properties.into(),
            ..Default::default()
        };
        topic
            .send_entries([Payload {
                metadata,
                data: payload.into(),
            }])
            .await;
        let last = topic.get("/lastMessageId");
        ids.push(format!("{}:{}", last["ledgerId"], last["entryId"]));
    };
    write("1 claim", 0, "").await;
    write("1 record", 1, "a").await;
    write("1 claim", 2, "").await;
    write("1 record", 2, "stale").await;
    write("1 trim", 3, "").await;
    write("1 record", 5, "b").await;
    assert_eq!(read(&*logs, "fixture").await.unwrap(), ["a", "b"]);
    write("2 record", 6, "c").await;
    let error = read(&*logs, "fixture").await.unwrap_err().to_string();
    assert!(error.contains("a later release"), "{error}");
}
