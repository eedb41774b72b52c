//! Three nodes with replicated streams, through elections and followers that fall behind.

use std::{collections::HashSet, time::Duration};

use callboard::{EventKind, prelude::*};
use callboard_tests::{Job, Scripted, Server, Step::*, cause, eventually, health, healthy, ms};
use futures_util::{FutureExt, future::try_join_all};
use serde_json::{Value, json};
use test_brokers::{Nats, Proxy};
use tokio::time::sleep;

async fn all_handled(handler: &Scripted, ids: impl Iterator<Item = u64> + Clone) {
    eventually(async || {
        let seen: HashSet<_> = handler.ids().into_iter().collect();
        let missing: Vec<_> = ids
            .clone()
            .filter(|id| !seen.contains(id))
            .take(20)
            .collect();
        missing
            .is_empty()
            .then_some(())
            .ok_or(format!("{missing:?} are missing"))
    })
    .await;
}

async fn run_on(node: &Nats, server: &Server, mount: impl FnOnce(&mut Mounts)) -> RunningApp {
    let app = server
        .engine()
        .with_broker(NatsBroker::new(node.url()), mount);
    app.start().await.unwrap()
}

fn others<'a>(server: &'a Server, node: &Nats) -> Vec<&'a Nats> {
    server
        .nodes
        .iter()
        .filter(|it| it.name() != node.name())
        .collect()
}

#[tokio::test]
async fn a_cluster_that_changes_leader_loses_nothing() {
    let (server, handler) = (Server::cluster().await, Scripted::default());
    let source = Server::jobs().ack_wait(ms(2000));
    let app = server.run(|b| _ = b.include(handler.on(source))).await;
    server.store("jobs", 0, &[Reject]).await;
    for id in 1..200 {
        server.store("jobs", id, &[Sleep(10)]).await;
    }
    health(&app, |it| {
        it.counts.dead_lettered == 1 && it.counts.acked >= 20
    })
    .await;

    server.leader().await.kill();
    server.store("jobs", 200, &[]).await;
    all_handled(&handler, 0..=200).await;
    healthy(&app).await;
}

#[tokio::test]
async fn frozen_followers_do_not_overfill_the_mailbox() {
    let (server, handler) = (Server::cluster().await, Scripted::default());
    server
        .add_workers(json!({ "filter_subject": "jobs", "max_ack_pending": -1 }))
        .await;
    server.send_all("jobs", 0..3000, &[Sleep(1)]).await;
    server.filled("JOBS", 3000).await;
    let leader = server.leader().await;
    let app = run_on(leader, &server, |b| {
        _ = b.include(handler.on(Server::jobs())).mailbox(8)
    })
    .await;

    // The last outlasts the time after which a silent pull is given up.
    for length in [400, 400, 400, 4500] {
        handler.wait_for(handler.count() + 20).await;
        let followers = others(&server, leader);
        followers.iter().for_each(|it| it.freeze());
        sleep(ms(length)).await;
        followers.iter().for_each(|it| it.thaw());
        let until = handler.count() + 50;
        health(&app, |it| {
            // The mailbox, a worker, and one pull that was given up too soon.
            assert!(it.unsettled <= 18, "it holds {}", it.unsettled);
            handler.count() >= until
        })
        .await;
    }
}

#[tokio::test]
async fn large_messages_drain_with_no_trouble() {
    let (server, handler) = (Server::cluster().await, Scripted::default());
    for id in 0..400 {
        let payload = [&Job::bytes(id, &[])[..], &[b' '; 100_000]].concat();
        let sent = server.jetstream.publish("jobs", payload.into()).await;
        sent.unwrap().await.unwrap();
    }
    let app = server
        .run(|b| _ = b.include(handler.on(Server::jobs())).workers(64))
        .await;
    health(&app, |it| it.counts.acked == 400).await;
    assert_eq!(handler.count(), 400);
    let mut events = app.events();
    let events = std::iter::from_fn(|| events.recv().now_or_never()?);
    let kinds: Vec<_> = events.map(|it| it.kind).collect();
    assert_eq!(kinds, [EventKind::Started]);
}

#[tokio::test]
async fn a_consumer_whose_limit_is_below_a_message_s_size_says_so() {
    let server = Server::cluster().await;
    server
        .add_workers(json!({ "filter_subject": "jobs", "max_bytes": 1000 }))
        .await;
    server.send_with("jobs", &[], vec![b' '; 2000]).await;
    let app = server
        .run(|b| _ = b.include(Scripted::default().on(Server::jobs())))
        .await;
    cause(&app, "Message Size Exceeds MaxBytes").await;
}

/// Ends its call when the gate opens: with an hour's retry for job 1, and otherwise for good.
struct Late(Scripted);

impl Handle<Job> for Late {
    async fn handle(&self, job: &Job, _: &(), ctx: &mut Context<'_>) -> Result<(), HandlerOutcome> {
        self.0.handle(job, &(), ctx).await?;
        match job.id {
            1 => Err(HandlerOutcome::retry_after(Duration::from_secs(3600))),
            _ => Ok(()),
        }
    }
}

const ACK_WAIT: u64 = 15_000;

/// Two calls end during `fault`, so that an ack and a long NAK are sent into it.
async fn settlements_survive(server: &Server, url: String, fault: impl AsyncFnOnce(&Scripted)) {
    let handler = Scripted::default();
    let source = Server::jobs().ack_wait(ms(ACK_WAIT));
    let app = server.engine().with_broker(NatsBroker::new(url), |b| {
        b.include(subscriber(source, Late(handler.clone())).build())
            .workers(4);
    });
    let _app = app.start().await.unwrap();
    server.store("jobs", 1, &[Gate]).await;
    server.store("jobs", 2, &[Gate]).await;
    handler.wait_for(2).await;
    fault(&handler).await;

    server.workers(|it| it.num_ack_pending == 1).await;
    // Had the NAK been lost, job 1 would be back before this is.
    server.store("jobs", 3, &[RetryAfter(ACK_WAIT), Ack]).await;
    eventually(async || {
        let calls = handler.calls();
        (calls.iter().any(|it| it.0 == 3 && it.1 > 1))
            .then_some(())
            .ok_or(format!("{calls:?}"))
    })
    .await;
    assert_eq!(handler.ids().iter().filter(|id| **id == 1).count(), 1);
}

#[tokio::test]
async fn settlements_sent_during_an_election_are_sent_again() {
    let server = Server::cluster().await;
    server
        .add_workers(json!({ "filter_subject": "jobs" }))
        .await;
    let leader = server.leader().await;
    let url = others(&server, leader)[0].url();
    settlements_survive(&server, url, async |handler| {
        leader.kill();
        handler.open_gate();
    })
    .await;
}

#[tokio::test]
async fn settlements_sent_into_a_dying_link_are_sent_again() {
    let server = Server::cluster().await;
    let proxy = Proxy::start(server.port());
    let url = format!("127.0.0.1:{}", proxy.port());
    settlements_survive(&server, url, async |handler| {
        proxy.swallow();
        handler.open_gate();
        sleep(ms(500)).await;
        proxy.restore();
        proxy.cut();
    })
    .await;
}

async fn stream_leader<'a>(server: &'a Server, stream: &str) -> &'a Nats {
    let info = server
        .api(&format!("STREAM.INFO.{stream}"), Value::Null)
        .await;
    let mut nodes = server.nodes.iter();
    nodes
        .find(|it| info["cluster"]["leader"] == it.name())
        .unwrap()
}

#[tokio::test]
async fn publishes_wait_for_an_election_and_keep_their_order() {
    let server = Server::cluster().await;
    let leader = stream_leader(&server, "JOBS").await;
    let node = others(&server, leader)[0];
    let (app, onlooker) = (
        run_on(node, &server, |_| {}).await,
        async_nats::connect(node.url()).await.unwrap(),
    );
    let (publisher, to) = (app.publisher(), Destination::stream("jobs"));

    leader.kill();
    eventually(async || {
        let mut headers = async_nats::HeaderMap::new();
        headers.insert("Nats-Expected-Stream", "none");
        let request = async_nats::Request::new()
            .headers(headers)
            .timeout(Some(ms(100)));
        match onlooker.send_request("jobs", request).await {
            Err(error) if error.kind() == async_nats::RequestErrorKind::TimedOut => {
                Err(error.to_string())
            }
            _ => Ok(()),
        }
    })
    .await;
    let sends = (0..50).map(async |number: u64| {
        sleep(ms(number * 20)).await;
        publisher.publish(&to, &number).await
    });
    let receipts = try_join_all(sends).await.unwrap();
    let sequences: Vec<_> = receipts.iter().map(|it| it.sequence.unwrap()).collect();
    assert_eq!(sequences, Vec::from_iter(1..=50));

    let nowhere = publisher.publish(Destination::stream("nowhere"), &0).await;
    callboard_tests::assert_mentions(nowhere.unwrap_err(), &["no stream stores"]);
}

#[subscriber(JetStreamSubject::new("jobs", "JOBS").durable("workers").ack_wait(ms(3000)))]
async fn echo(job: &Job) -> Reply<u64> {
    sleep(ms(2)).await;
    Reply(job.id)
}

#[tokio::test]
async fn an_election_costs_a_reply_no_attempt() {
    let server = Server::cluster().await;
    server.add_stream("OUT", "out").await;
    server.send_all("jobs", 0..1000, &[]).await;
    server.filled("JOBS", 1000).await;
    let app = server.run(|b| _ = b.include(echo).reply_to("out")).await;
    for acked in [100, 300, 500] {
        health(&app, |it| it.counts.acked >= acked).await;
        server.api("STREAM.LEADER.STEPDOWN.OUT", Value::Null).await;
    }
    server.settled(1000).await;
    assert_eq!(app.health().subscriptions[0].counts.failures, 0);
    assert_eq!(
        server.stream("OUT").await.cached_info().state.messages,
        1000
    );
}

#[tokio::test]
async fn an_unnamed_consumer_outlives_its_node() {
    let (server, handler) = (Server::cluster().await, Scripted::default());
    let source = JetStreamSubject::new("jobs", "JOBS");
    let _app = server.run(|b| _ = b.include(handler.on(source))).await;
    let list = server.api("CONSUMER.LIST.JOBS", Value::Null).await;
    let leader = &list["consumers"][0]["cluster"]["leader"];
    server
        .nodes
        .iter()
        .find(|it| leader == it.name())
        .unwrap()
        .kill();
    server.store("jobs", 1, &[]).await;
    all_handled(&handler, 1..2).await;
}

#[tokio::test]
async fn a_consumer_without_a_quorum_is_reported_and_recovers() {
    let (server, handler) = (Server::cluster().await, Scripted::default());
    server
        .add_workers(json!({ "filter_subject": "jobs" }))
        .await;
    let leader = server.leader().await;
    let app = run_on(leader, &server, |b| {
        _ = b.include(handler.on(Server::jobs()))
    })
    .await;
    others(&server, leader).iter().for_each(|it| it.freeze());
    cause(&app, "is not being served").await;
    assert!(!app.health().is_ready());
    others(&server, leader).iter().for_each(|it| it.thaw());
    server.store("jobs", 1, &[]).await;
    all_handled(&handler, 1..2).await;
    healthy(&app).await;
}

/// The flow ends only when retries have come, so a starved timer fails the test by its patience.
async fn retries_come_while_more_are_asked_for(server: Server, replicas: usize) {
    let handler = Scripted::default();
    let mut apps = Vec::new();
    for _ in 0..replicas {
        apps.push(
            server
                .run(|b| _ = b.include(handler.on(Server::jobs())))
                .await,
        );
    }
    let flow = async {
        let mut ticks = tokio::time::interval(ms(1));
        for id in 0.. {
            ticks.tick().await;
            let job = Job::bytes(id, &[RetryAfter(1000), Ack]);
            server.client.publish("jobs", job).await.unwrap();
        }
    };
    let acked = || {
        apps.iter()
            .map(|it| it.health().subscriptions[0].counts.acked)
            .sum::<u64>()
    };
    let retried = eventually(async || {
        (acked() >= 2000)
            .then_some(())
            .ok_or(format!("{} retries", acked()))
    });
    tokio::select! {
        () = flow => {}
        () = retried => {}
    }
    let (seen, mut first) = (handler.seen(), std::collections::HashMap::new());
    for call in seen {
        let asked = *first.entry(call.id).or_insert(call.at);
        assert!(
            call.attempt == 1 || call.at - asked >= ms(1000),
            "{} came early",
            call.id
        );
    }
}

#[tokio::test]
async fn a_flow_of_retries_does_not_hold_up_those_that_are_due() {
    retries_come_while_more_are_asked_for(Server::with_jobs().await, 1).await;
}

#[tokio::test]
async fn nor_does_one_from_three_replicas_on_a_cluster() {
    retries_come_while_more_are_asked_for(Server::cluster().await, 3).await;
}
