//! Delayed messages on JetStream.

use std::{collections::HashSet, time::Duration};

use callboard::{Publish, Publisher, prelude::*};
use callboard_tests::{Job, Logs, Process, Scripted, Server, assert_mentions, eventually, ms};
use futures_util::StreamExt;
use serde_json::json;
use test_brokers::Nats;
use tokio::time::Instant;

const DELAYED: &str = "CALLBOARD_DELAYED_test";
const HOUR: Duration = Duration::from_secs(3600);

fn job(publisher: &Publisher, id: u64, delay: Duration) -> Publish {
    let steps = Vec::new();
    publisher.publish("jobs", &Job { id, steps }).delay(delay)
}

async fn replica(server: &Server, handler: &Scripted) -> RunningApp {
    let mount = |b: &mut Mounts| _ = b.include(handler.on(Server::jobs()));
    server.run(mount).await
}

/// Waits until this many messages are left in the delay stream.
async fn waiting(server: &Server, count: u64) {
    eventually(async || {
        let left = server.stream(DELAYED).await.cached_info().state.messages;
        (left == count).then_some(()).ok_or(format!("{left} wait"))
    })
    .await;
}

#[tokio::test]
async fn two_replicas_publish_each_once_and_never_early() {
    for nats in [Nats::start(), Nats::oldest()] {
        let (server, handler) = (Server::on(nats).await.and_jobs().await, Scripted::default());
        let apps = [
            replica(&server, &handler).await,
            replica(&server, &handler).await,
        ];
        assert!(server.jetstream.get_stream(DELAYED).await.is_err());

        // More than a consumer may have pending by default, ahead of those that are due sooner.
        let far = (1000..3000).map(|id| job(&apps[0].publisher(), id, HOUR));
        assert!(Publish::all(far).await.iter().all(Result::is_ok));
        let (start, delay) = (Instant::now(), |id: u64| ms(1000 - id * 10));
        for id in 0..=100 {
            let publisher = apps[id as usize % 2].publisher();
            let publish = || job(&publisher, id, delay(id)).id(format!("job-{id}"));
            let receipt = publish().header("Reason", "later").await.unwrap();
            assert_eq!((receipt.sequence, receipt.is_duplicate), (None, false));
            assert!(publish().await.unwrap().is_duplicate);
        }
        for seen in handler.wait_for(101).await {
            assert!(seen.at >= start + delay(seen.id), "{} is early", seen.id);
            let headers: HashSet<_> = seen.message.headers.iter().collect();
            let id = format!("job-{}", seen.id);
            assert_eq!(headers, [("Reason", "later"), ("Nats-Msg-Id", &*id)].into());
        }
        waiting(&server, 2000).await;
        assert_eq!(server.stored("JOBS").await.len(), 101);
    }
}

#[tokio::test]
async fn a_later_run_publishes_what_waited_through_a_kill_and_a_restart_of_the_server() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let app = server.run(|_| {}).await;
    job(&app.publisher(), 1, ms(2000)).await.unwrap();
    app.shutdown().await.unwrap();
    let variables = [("URL", &*server.url()), ("SOURCE", "core")];
    let mut service = Process::service(env!("CARGO_BIN_EXE_service"), &variables).await;
    service.signal("KILL");
    service.exit().await;
    server.stop();
    server.restart();
    let _app = replica(&server, &handler).await;
    handler.wait_for(1).await;
    waiting(&server, 0).await;
    assert_eq!(server.stored("JOBS").await.len(), 1);
}

/// Format 1, as the manual describes it. A relay has published the first, and died before its ack.
#[tokio::test]
async fn stored_messages_are_read_and_one_that_was_published_is_not_stored_twice() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let prefix = "_CALLBOARD.dead.test~delayed";
    let config = json!({ "subjects": [format!("{prefix}.>")], "retention": "workqueue" });
    server.create_stream(DELAYED, config).await;
    for (format, id) in [(1, 1), (2, 2), (1, 3)] {
        let headers = [
            ("x-callboard-subject", "jobs"),
            ("x-callboard-delay", "20"),
            ("x-callboard-kept-Msg-Id", &format!("job-{id}")),
            ("Nats-Msg-Id", &format!("jobs job-{id}")),
        ];
        let subject = format!("{prefix}.{format}");
        server
            .send_with(&subject, &headers, Job::bytes(id, &[]))
            .await;
    }
    let published = [("Nats-Msg-Id", "job-1")];
    server
        .send_with("jobs", &published, Job::bytes(1, &[]))
        .await;
    let logs = Logs::capture();
    let _app = replica(&server, &handler).await;
    logs.line(&[DELAYED, "message 2 is kept", "format"]).await;
    handler.wait_for(2).await;
    waiting(&server, 1).await;
    assert_eq!(server.stored("JOBS").await.len(), 2);
    assert_eq!(handler.ids(), [1, 3]);
}

#[tokio::test]
async fn a_message_that_its_stream_refuses_shows_in_health_and_is_kept_until_it_is_taken() {
    let (server, logs) = (Server::with_jobs().await, Logs::capture());
    let tight = json!({ "name": "TIGHT", "subjects": ["tight"], "max_msg_size": 1 });
    server.create_stream("TIGHT", tight.clone()).await;
    let app = server.run(|_| {}).await;
    let publisher = app.publisher();
    publisher
        .publish("tight", "text")
        .delay(ms(1))
        .await
        .unwrap();
    logs.line(&[DELAYED, "\"tight\"", "exceeds maximum"]).await;
    assert_mentions(
        app.health(),
        &["delays: ", "message 1 is kept", "\"tight\""],
    );
    assert!(app.health().is_ready() && !app.health().is_healthy());
    job(&publisher, 1, ms(1)).await.unwrap();
    server.filled("JOBS", 1).await;

    // Its consumer is made again, too.
    server
        .api(&format!("CONSUMER.DELETE.{DELAYED}.relay"), json!(null))
        .await;
    let mut wide = tight;
    wide["max_msg_size"] = (-1).into();
    server.api("STREAM.UPDATE.TIGHT", wide).await;
    server.filled("TIGHT", 1).await;
    waiting(&server, 0).await;
    let says = async |is_met: fn(&str) -> bool| {
        let health = app.health().to_string();
        is_met(&health).then_some(()).ok_or(health)
    };
    eventually(async || says(|it| !it.contains("delays")).await).await;

    server
        .api(&format!("STREAM.DELETE.{DELAYED}"), json!(null))
        .await;
    eventually(async || says(|it| it.contains("are lost")).await).await;
}

#[tokio::test]
async fn what_cannot_be_delayed_is_refused_with_the_cause() {
    let account = "accounts { A { jetstream { max_ack_pending: 2 }, users: [{ user: a }] } }";
    let nats = Nats::with_config(&format!("{account}\nno_auth_user: a"));
    let server = Server::on(nats).await.and_jobs().await;
    let app = server.run(|_| {}).await;
    let publisher = app.publisher();
    let refusal = async |publish: Publish| publish.await.unwrap_err();
    let core = publisher.publish("elsewhere", &1).delay(HOUR);
    assert_mentions(refusal(core).await, &["no stream stores"]);
    let expecting = job(&publisher, 1, HOUR).expect_last_sequence(0);
    assert_mentions(refusal(expecting).await, &["expectation"]);
    let request = job(&publisher, 1, HOUR).request::<u32>(HOUR).await;
    assert_mentions(request.unwrap_err(), &["request cannot be delayed"]);

    let plain = publisher.publish("jobs", &0);
    let [first, second, third] = [1, 2, 3].map(|id| job(&publisher, id, HOUR));
    let results = Publish::all([first, second, third, plain]).await;
    assert_eq!(
        Vec::from_iter(results.iter().map(Result::is_ok)),
        [true, true, false, true]
    );
    assert_mentions(
        results[2].clone().unwrap_err(),
        &[DELAYED, "maximum messages"],
    );

    let mut config = server
        .api(&format!("STREAM.INFO.{DELAYED}"), json!(null))
        .await["config"]
        .take();
    config["max_age"] = (HOUR.as_nanos() as u64).into();
    server
        .api(&format!("STREAM.UPDATE.{DELAYED}"), config)
        .await;
    assert_mentions(refusal(job(&publisher, 4, HOUR)).await, &["max_age"]);
}

#[tokio::test]
async fn it_needs_the_documented_permissions_and_only_once_it_is_used() {
    let documented = [
        "_CALLBOARD.dead.test~delayed.1",
        "$JS.API.STREAM.INFO.CALLBOARD_DELAYED_test",
        "$JS.API.STREAM.CREATE.CALLBOARD_DELAYED_test",
        "$JS.API.CONSUMER.INFO.CALLBOARD_DELAYED_test.relay",
        "$JS.API.CONSUMER.CREATE.CALLBOARD_DELAYED_test.relay",
        "$JS.API.CONSUMER.MSG.NEXT.CALLBOARD_DELAYED_test.relay",
        "$JS.ACK.>",
    ];
    for denied in [None].into_iter().chain(documented.map(Some)) {
        let allowed = documented.into_iter().filter(|it| Some(*it) != denied);
        let allowed = Vec::from_iter(allowed.chain(["jobs", "_INBOX.>"]));
        let (server, broker) = Server::restricted(&json!({ "publish": allowed }).to_string()).await;
        let app = server.engine().with_broker(broker, |_| {});
        let app = app.start().await.unwrap();
        let publish = || app.publisher().publish(Destination::stream("jobs"), &1);
        publish().await.unwrap();
        match (publish().delay(ms(1)).await, denied) {
            (Ok(_), None) => server.filled("JOBS", 2).await,
            (Err(error), Some(it)) => {
                assert_mentions(error, &["Permissions Violation", it.trim_end_matches('>')])
            }
            other => panic!("{other:?}"),
        }
    }
}

#[tokio::test]
async fn a_cluster_keeps_them_through_the_loss_of_their_leader() {
    let server = Server::cluster().await;
    let app = server.run(|_| {}).await;
    let start = Instant::now();
    let all = (0..100).map(|id| job(&app.publisher(), id, ms(1500)));
    assert!(Publish::all(all).await.iter().all(Result::is_ok));
    let info = server
        .api(&format!("CONSUMER.INFO.{DELAYED}.relay"), json!(null))
        .await;
    let is_leader = |it: &&Nats| info["cluster"]["leader"] == it.name();
    let other = server.nodes.iter().find(|it| !is_leader(it)).unwrap();
    let client = async_nats::connect(other.url()).await.unwrap();
    let mut published = client.subscribe("jobs").await.unwrap();
    server.nodes.iter().find(is_leader).unwrap().kill();
    published.next().await.unwrap();
    assert!(start.elapsed() >= ms(1500));
    waiting(&server, 0).await;
    assert_eq!(
        server.stream("JOBS").await.cached_info().state.messages,
        100
    );
}

#[tokio::test]
async fn a_delay_waits_for_the_election_of_its_destination_s_leader() {
    let server = Server::cluster().await;
    let leader = server.leader_of("JOBS").await;
    let other = server.nodes.iter().find(|it| it.name() != leader.name());
    let broker = NatsBroker::new(other.unwrap().url());
    let app = server.engine().with_broker(broker, |_| {});
    let app = app.start().await.unwrap();
    leader.kill();
    job(&app.publisher(), 1, ms(1)).await.unwrap();
    server.filled("JOBS", 1).await;
}
