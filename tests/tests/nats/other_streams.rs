//! Streams in another account, in another domain, or otherwise out of sight.

use async_nats::ConnectOptions;
use callboard::{Selection, prelude::*};
use callboard_tests::{Job, Scripted, Server, Step::*, cause, eventually, health, ms};
use futures_util::StreamExt;
use serde_json::{Value, json};
use test_brokers::{Nats, free_port};

async fn letters(app: &RunningApp) -> u64 {
    let counts = app
        .dead_letters()
        .count(Selection::default())
        .await
        .unwrap();
    counts.iter().map(|it| it.count).sum()
}

#[tokio::test]
async fn a_stream_is_read_from_another_account_and_the_letters_stay_in_ours() {
    let config = r#"no_auth_user: owner
        accounts {
            OWNER { jetstream: enabled, users: [{ user: owner, password: x }], exports: [
                { service: "$JS.API.CONSUMER.>", response_type: stream }, { service: "$JS.ACK.>" } ] }
            APP { jetstream: enabled, users: [{ user: app, password: x }], imports: [
                { service: { account: OWNER, subject: "$JS.API.CONSUMER.>" }, to: "JS.owner.API.CONSUMER.>" }
                { service: { account: OWNER, subject: "$JS.ACK.>" } } ] }
        }"#;
    let server = Server::on(Nats::with_config(config)).await.and_jobs().await;
    let broker = server.broker_as("app").jetstream_api_prefix("JS.owner.API");
    let app = server.engine().with_broker(broker, |b| {
        _ = b.include(Scripted::default().on(Server::jobs()))
    });
    let app = app.start().await.unwrap();
    server.store("jobs", 0, &[Reject]).await;
    server
        .send_all("jobs", 1..500, &[RetryAfter(20), Ack])
        .await;
    server.settled(500).await;
    assert_eq!(
        (
            app.health().subscriptions[0].counts.acked,
            letters(&app).await
        ),
        (499, 1)
    );
    assert!(server.stored(Server::DEFAULT_STORE).await.is_empty());

    let options = ConnectOptions::with_user_and_password("app".into(), "x".into());
    let ours = async_nats::jetstream::new(options.connect(server.url()).await.unwrap());
    ours.get_stream(Server::DEFAULT_STORE).await.unwrap();
}

/// A hub with the domain `hub`, and a leaf node with `jetstream` as its configuration.
async fn hub_and_leaf(jetstream: &str) -> (Server, Server) {
    let port = free_port();
    let hub = Nats::custom(&format!(
        "jetstream {{ store_dir: data, domain: hub }}\nleafnodes {{ listen: \"127.0.0.1:{port}\" }}"
    ));
    let leaf = Nats::custom(&format!(
        "{jetstream}\nleafnodes {{ remotes: [{{ url: \"nats://127.0.0.1:{port}\" }}] }}"
    ));
    let (hub, leaf) = (Server::on(hub).await, Server::on(leaf).await);
    reaches(&leaf, &hub).await;
    (hub, leaf)
}

/// Waits until `from` knows of all that `to` is subscribed to.
async fn reaches(from: &Server, to: &Server) {
    let inbox = to.client.new_inbox();
    let mut marks = to.client.subscribe(inbox.clone()).await.unwrap();
    eventually(async || {
        from.client.publish(inbox.clone(), "".into()).await.unwrap();
        let mark = tokio::time::timeout(ms(20), marks.next()).await;
        mark.map_err(|_| "the leaf node is not connected".to_owned())
    })
    .await;
}

const LEAF: &str = "jetstream { store_dir: data, domain: leaf }";

#[tokio::test]
async fn two_domains_keep_their_own_letters_also_in_streams_of_the_first_release() {
    let (hub, leaf) = hub_and_leaf(LEAF).await;
    let first_form =
        json!({ "subjects": ["_CALLBOARD.dead.test.>"], "max_bytes": 1 << 30, "discard": "new" });
    hub.create_stream(Server::DEFAULT_STORE, first_form).await;
    let facts = [
        ("x-callboard-app", "test"),
        ("x-callboard-handler", "jobs"),
        ("x-callboard-cause", "rejected"),
    ];
    hub.send_with("_CALLBOARD.dead.test.letter.jobs", &facts, "old")
        .await;

    let mut apps = Vec::new();
    for (server, subject) in [(&hub, "at-hub"), (&leaf, "at-leaf")] {
        apps.push(
            server
                .run(|b| _ = b.include(Scripted::default().on(subject)))
                .await,
        );
    }
    for round in 1..=2 {
        for (app, (server, subject)) in apps.iter().zip([(&hub, "at-hub"), (&leaf, "at-leaf")]) {
            server.send(subject, round, &[Reject]).await;
            health(app, |it| it.counts.dead_lettered == round).await;
            reaches(&hub, &leaf).await;
            reaches(&leaf, &hub).await;
        }
    }
    assert_eq!((letters(&apps[0]).await, letters(&apps[1]).await), (3, 2));
}

#[subscriber("work")]
async fn answer(job: &Job) -> Reply<u64> {
    Reply(job.id)
}

/// The stream `OUT` takes one message, so only its receipt can tell that the second is not stored.
async fn is_confirmed_by_the_stream(owner: &Server, server: &Server, broker: NatsBroker) {
    let mut config = json!({ "subjects": ["out"], "max_msgs": 1, "discard": "new" });
    owner.create_stream("OUT", config.clone()).await;
    reaches(server, owner).await;
    let app = server.engine().with_broker(broker, |b| {
        _ = b.include(answer).reply_to("out").backoff(ms(50))
    });
    let app = app.start().await.unwrap();
    server.send_all("work", 0..2, &[]).await;
    cause(&app, "maximum messages exceeded").await;
    // The refusal of one can show before the other is counted.
    assert_eq!(health(&app, |it| it.counts.acked > 0).await.counts.acked, 1);

    (config["name"], config["max_msgs"]) = ("OUT".into(), json!(-1));
    owner.api("STREAM.UPDATE.OUT", config).await;
    health(&app, |it| it.counts.acked == 2).await;

    owner.api("STREAM.DELETE.OUT", Value::Null).await;
    reaches(server, owner).await;
    server.send("work", 2, &[]).await;
    cause(&app, "its reply was not published").await;
    assert_eq!(app.health().subscriptions[0].counts.acked, 2);
}

#[tokio::test]
async fn a_bare_reply_is_confirmed_by_a_stream_that_may_not_be_listed() {
    let (server, broker) = Server::restricted(r#"{ publish: { deny: "$JS.API.>" } }"#).await;
    is_confirmed_by_the_stream(&server, &server, broker).await;
}

#[tokio::test]
async fn and_by_a_hub_s_stream_from_any_kind_of_leaf_node() {
    for jetstream in [LEAF, "", "jetstream { store_dir: data }"] {
        let (hub, leaf) = hub_and_leaf(jetstream).await;
        is_confirmed_by_the_stream(&hub, &leaf, NatsBroker::new(leaf.url())).await;
    }
}

#[tokio::test]
async fn with_its_hub_away_a_leaf_node_confirms_no_bare_reply() {
    let (hub, leaf) = hub_and_leaf(LEAF).await;
    hub.add_stream("OUT", "out").await;
    hub.stop();
    let app = leaf
        .run(|b| _ = b.include(answer).reply_to("out").backoff(ms(50)))
        .await;
    leaf.send("work", 1, &[]).await;
    cause(&app, "Destination::subject").await;
    hub.restart();
    health(&app, |it| it.counts.acked == 1).await;
    hub.filled("OUT", 1).await;
}

#[tokio::test]
async fn a_bare_reply_to_plain_subscribers_is_confirmed_by_the_server() {
    let (server, broker) = Server::restricted(r#"{ publish: { deny: "$JS.API.>" } }"#).await;
    let mut replies = server.client.subscribe("out").await.unwrap();
    server.round_trip().await;
    let app = server
        .engine()
        .with_broker(broker, |b| _ = b.include(answer).reply_to("out"));
    let app = app.start().await.unwrap();
    for (id, asks_for_receipt) in [(1, true), (2, false)] {
        server.send("work", id, &[]).await;
        assert_eq!(
            replies.next().await.unwrap().reply.is_some(),
            asks_for_receipt
        );
        health(&app, |it| it.counts.acked == id && it.counts.failures == 0).await;
    }
}
