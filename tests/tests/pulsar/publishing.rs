//! Replies and published messages that go to Pulsar.

use callboard::prelude::*;
use callboard_tests::{Job, Scripted, Server, Step::*, Topic, ms};

#[subscriber(Server::jobs())]
async fn export(job: &Job) -> Reply<Job> {
    Reply(job.clone())
}

#[tokio::test]
async fn a_reply_goes_from_nats_to_pulsar_in_order() {
    let (server, topic, reader) = (
        Server::with_jobs().await,
        Topic::fresh("exports"),
        Scripted::default(),
    );
    server.send_all("jobs", 0..500, &[]).await;
    let app = server.app(|b| _ = b.include(export).reply_to(Destination::topic(&*topic.name)));
    let app = app.with_broker(PulsarBroker::new(topic.broker.url()), |b| {
        _ = b.include(reader.on(topic.source()))
    });
    let _app = app.start().await.unwrap();
    server.settled(500).await;
    reader.wait_for(500).await;
    assert_eq!(reader.ids(), Vec::from_iter(0..500));
}

#[tokio::test]
async fn a_published_message_has_its_key_id_properties_and_delay() {
    let (topic, reader) = (Topic::fresh("published"), Scripted::default());
    let app = topic.run(&reader, topic.source(), |_| {}).await;
    let send = |id| {
        app.publisher()
            .publish(&*topic.name, &Job { id, steps: vec![] })
    };
    send(1).delay(ms(4000)).await.unwrap();
    send(2)
        .key("k")
        .id("7")
        .header("Tenant", "acme")
        .await
        .unwrap();
    let seen = reader.wait_for(2).await;
    let message = &seen[0].message;
    assert_eq!(reader.ids(), [2, 1]);
    assert_eq!(
        (
            message.key(),
            message.id(),
            message.headers.get_str("tenant")
        ),
        (Some(&b"k"[..]), Some("7"), Some("acme"))
    );
}

#[tokio::test]
async fn pulsar_s_own_key_is_kept_in_order() {
    let (topic, handler) = (Topic::fresh("keyed"), Scripted::default());
    let source = topic
        .source()
        .subscription_type(SubscriptionType::KeyShared);
    let app = topic
        .run(&handler, source, |mount| _ = mount.by_key().workers(4))
        .await;
    for (key, id, steps) in [
        ("a", 1, vec![RetryAfter(3000), Ack]),
        ("a", 2, vec![]),
        ("b", 3, vec![]),
    ] {
        app.publisher()
            .publish(&*topic.name, &Job { id, steps })
            .key(key)
            .await
            .unwrap();
    }
    handler.wait_for(4).await;
    assert_eq!(handler.ids(), [1, 3, 1, 2]);
}
