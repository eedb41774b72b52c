//! What a check finds without writing.

use callboard::CheckReport;
use callboard_tests::assert_mentions;
use test_brokers::Pulsar;

use crate::*;

pub async fn check(broker: PulsarBroker, source: PulsarSubscription) -> (String, String) {
    let CheckReport {
        problems,
        unchecked,
        ..
    } = app(broker, &Scripted::default(), source).check().await;
    let text = |all: Vec<_>| Vec::from_iter(all.iter().map(ToString::to_string)).join("\n");
    (text(problems), text(unchecked))
}

#[tokio::test]
async fn it_finds_missing_topics_where_the_broker_makes_none() {
    let policy = [("autoTopicCreation", r#"{"allowAutoTopicCreation":false}"#)];
    let topic = Topic::in_namespace(Pulsar::shared(), "fixed", &policy);
    let broker = || PulsarBroker::new(topic.broker.url());
    let quoted = |topic: &Topic| format!("{:?} does not exist", topic.name);
    assert_mentions(check(broker(), topic.source()).await.0, &[&quoted(&topic)]);
    assert_mentions(refusal(broker(), topic.source()).await, &[&topic.name]);

    topic.admin("PUT", "", "");
    let (problems, _) = check(broker(), topic.source()).await;
    assert_mentions(
        problems,
        &[&quoted(&topic.dead()), &quoted(&topic.retries())],
    );
    for topic in [topic.dead(), topic.retries()] {
        topic.admin("PUT", "", "");
    }
    assert_eq!(check(broker(), topic.source()).await.0, "");
    topic.dead().admin("POST", "/terminate", "");
    assert_mentions(check(broker(), topic.source()).await.0, &["erminated"]);
    until("no subscription", || {
        topic.stats()["subscriptions"] == serde_json::json!({})
    })
    .await;
}

#[tokio::test]
async fn it_makes_no_topic_and_lists_what_it_cannot_learn() {
    let policy =
        r#"{"allowAutoTopicCreation":true,"topicType":"partitioned","defaultNumPartitions":2}"#;
    let topic = Topic::in_namespace(Pulsar::shared(), "open", &[("autoTopicCreation", policy)]);
    let (problems, unchecked) = check(PulsarBroker::new(topic.broker.url()), topic.source()).await;
    assert_eq!(problems, "");
    assert_mentions(
        unchecked,
        &["admin_url", "set-message-ttl", &topic.dead().name],
    );
    for list in ["", "/partitioned"] {
        let path = format!("/admin/v2/persistent/public/open{list}");
        assert!(!topic.broker.admin("GET", &path, "").1.contains("jobs"));
    }
}
