//! Messages in chunks. On `Shared`, the broker sends all of one to the consumer that got the first.

use callboard::prelude::*;
use callboard_tests::{
    Job, Scripted, Step::Gate, Topic, assert_mentions, cause, eventually, health, healthy,
};
use pulsar::{Payload, proto::MessageMetadata};

use crate::{acked, app};

/// The job `id` in two chunks.
fn chunks(id: u64) -> [Payload; 2] {
    let job = Job::bytes(id, &[]);
    let halves = job.split_at(job.len() / 2);
    [(0, halves.0), (1, halves.1)].map(|(index, data)| Payload {
        metadata: MessageMetadata {
            uuid: Some("named-7".to_owned()),
            chunk_id: Some(index),
            num_chunks_from_msg: Some(2),
            total_chunk_msg_size: Some(job.len() as i32),
            ..Default::default()
        },
        data: data.to_vec(),
    })
}

async fn unacknowledged(topic: &Topic<'_>, count: u64) {
    eventually(
        async || match &topic.stats()["subscriptions"]["workers"]["unackedMessages"] {
            found if *found == count => Ok(()),
            found => Err(format!("{found} are unacknowledged")),
        },
    )
    .await;
}

#[tokio::test]
async fn a_reused_uuid_starts_a_new_message() {
    let (topic, handler) = (Topic::fresh("uuid"), Scripted::default());
    let [first, _] = chunks(1);
    topic
        .send_entries([first.clone()].into_iter().chain(chunks(2)))
        .await;
    let _app = topic.run(&handler, topic.source(), |_| {}).await;
    topic.backlog_is(0).await;
    assert_eq!(handler.ids(), [2]);
    let letters = topic.dead().letters().await;
    assert_eq!(
        Vec::from_iter(letters.iter().map(|it| it.payload.to_vec())),
        [first.data]
    );
}

/// A replica whose one worker waits at the gate, and which holds the first chunk of job 7.
async fn half_way(topic: &Topic<'_>, handler: &Scripted) -> (RunningApp, Payload) {
    let [first, last] = chunks(7);
    topic.send_entries([first]).await;
    topic.send(0, &[Gate]).await;
    let app = topic
        .run(handler, topic.source(), |it| _ = it.workers(1).mailbox(1))
        .await;
    health(&app, |it| it.running == 1).await;
    topic.send(1, &[]).await;
    unacknowledged(topic, 3).await;
    (app, last)
}

#[tokio::test]
async fn a_replica_without_room_takes_the_rest_of_its_message_and_holds_up_no_other() {
    let (topic, stuck, free) = (
        Topic::fresh("half"),
        Scripted::default(),
        Scripted::default(),
    );
    let (_first, last) = half_way(&topic, &stuck).await;
    let second = topic.run(&free, topic.source(), |_| {}).await;
    topic.send_entries([last]).await;
    unacknowledged(&topic, 4).await;
    topic.send_all(10..30, &[], 1).await;
    health(&second, |it| it.counts.acked >= 19).await;
    stuck.open_gate();
    topic.backlog_is(0).await;
}

#[tokio::test]
async fn a_deploy_or_a_pause_between_two_chunks_leaves_the_message_to_the_next_replica() {
    for is_pause in [false, true] {
        let (topic, old, new) = (
            Topic::fresh("between"),
            Scripted::default(),
            Scripted::default(),
        );
        let (first, last) = half_way(&topic, &old).await;
        let leave = async {
            match is_pause {
                true => first
                    .subscription(&first.health().subscriptions[0].name)
                    .unwrap()
                    .pause(),
                false => first.shutdown().await.unwrap(),
            }
        };
        let finish = async {
            health(&first, |it| it.counts.handed_back == 1).await;
            topic.send_entries([last]).await;
            old.open_gate();
        };
        tokio::join!(leave, finish);
        let _second = topic.run(&new, topic.source(), |_| {}).await;
        topic.backlog_is(0).await;
        assert!(new.ids().contains(&7), "{:?}", new.ids());
    }
}

#[tokio::test]
async fn health_names_messages_that_the_broker_gives_to_no_consumer() {
    let (topic, handler) = (Topic::fresh("stranded"), Scripted::default());
    let broker = PulsarBroker::new(topic.broker.url()).admin_url(topic.broker.http_url());
    let app = app(broker, &handler, topic.source()).start().await.unwrap();
    let [_, last] = chunks(7);
    topic.send_entries([last]).await;
    assert_mentions(
        cause(&app, "to no consumer").await,
        &[&topic.name, "unload"],
    );
    topic.admin("POST", "/subscription/workers/skip/1", "");
    topic.admin("PUT", "/unload", "");
    topic.send(9, &[]).await;
    acked(&app, 1).await;
    healthy(&app).await;
}
