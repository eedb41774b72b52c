//! The memory broker's routing and durability.

use callboard::{Source, prelude::*};
use callboard_tests::{Job, Scripted, Server, Step::*, assert_mentions, health};

use crate::engine;

async fn run(broker: &MemoryBroker, handler: &Scripted, source: impl Into<Source>) -> RunningApp {
    engine()
        .with_broker(broker.clone(), |b| _ = b.include(handler.on(source)))
        .start()
        .await
        .unwrap()
}

#[tokio::test]
async fn wildcards_choose_the_subscriptions() {
    let broker = MemoryBroker::new();
    let [one, rest] = [(); 2].map(|()| Scripted::default());
    let _apps = [
        run(&broker, &one, "a.*").await,
        run(&broker, &rest, "a.>").await,
    ];
    for (id, subject) in ["a", "a.b.c", "b.b", "a.b"].into_iter().enumerate() {
        broker.publish(subject, Job::bytes(id as u64, &[])).unwrap();
    }
    tokio::join!(one.wait_for(1), rest.wait_for(2));
    assert_eq!((one.ids(), rest.ids()), (vec![3], vec![1, 3]));
    assert_mentions(
        broker.publish("a.*", "").unwrap_err(),
        &["\"a.*\"", "wildcard"],
    );
}

#[tokio::test]
async fn a_queue_group_takes_turns() {
    let broker = MemoryBroker::new();
    let [one, two] = [(); 2].map(|()| Scripted::default());
    let source = CoreSubject::new("jobs").queue_group("g");
    let apps = [
        run(&broker, &one, source.clone()).await,
        run(&broker, &two, source).await,
    ];
    (0..100).for_each(|id| broker.publish("jobs", Job::bytes(id, &[])).unwrap());
    for app in apps {
        app.shutdown().await.unwrap();
    }
    assert_eq!((one.count(), two.count()), (50, 50));
}

#[tokio::test]
async fn a_durable_keeps_unsettled_delayed_and_new_messages_between_runs() {
    let (broker, handler) = (MemoryBroker::new(), Scripted::default());
    let first = run(&broker, &handler, Server::jobs()).await;
    broker
        .publish("jobs", Job::bytes(1, &[RetryAfter(1500), Ack]))
        .unwrap();
    broker.publish("jobs", Job::bytes(2, &[Hang, Ack])).unwrap();
    handler.wait_for(2).await;
    first.shutdown_now().await.unwrap();
    broker.publish("jobs", Job::bytes(3, &[])).unwrap();

    health(&run(&broker, &handler, Server::jobs()).await, |it| {
        it.counts.acked == 3
    })
    .await;
    let mut calls = handler.calls();
    calls.sort();
    assert_eq!(calls, [(1, 1), (1, 2), (2, 1), (2, 2), (3, 1)]);
}

#[tokio::test]
async fn a_backlog_fills_every_worker_before_any_call_ends() {
    let (broker, handler) = (MemoryBroker::new(), Scripted::default());
    let first = run(&broker, &handler, Server::jobs()).await;
    first.shutdown().await.unwrap();
    (0..1500).for_each(|id| broker.publish("jobs", Job::bytes(id, &[Gate])).unwrap());
    let app = engine().with_broker(broker.clone(), |b| {
        b.include(handler.on(Server::jobs())).workers(1000);
    });
    let app = app.start().await.unwrap();
    assert_eq!(handler.wait_for(1000).await.len(), 1000);
    handler.open_gate();
    health(&app, |it| it.counts.acked == 1500 && it.unsettled == 0).await;
}

#[tokio::test]
async fn sixteen_subscriptions_each_have_a_thread_and_more_share() {
    let (broker, handler) = (MemoryBroker::new(), Scripted::default());
    let app = engine().with_broker(broker.clone(), |b| {
        for index in 0..40 {
            b.include(handler.on(format!("s.{index}")))
                .name(format!("s{index}"));
        }
    });
    let _app = app.start().await.unwrap();
    for index in 0..40 {
        broker
            .publish(
                &format!("s.{index}"),
                Job::bytes(index, if index < 16 { &[BlockAtGate] } else { &[] }),
            )
            .unwrap();
        if index == 15 {
            handler.wait_for(16).await;
        }
    }
    handler.open_gate();
    handler.wait_for(40).await;
}

#[tokio::test]
async fn letters_of_one_instant_are_replayed_in_their_order() {
    let handler = Scripted::default();
    let test = crate::test_app(|b| _ = b.include(handler.on("jobs"))).await;
    for id in 0..12 {
        test.publish_raw("jobs", Job::bytes(id, &[Reject])).await;
    }
    let replay = test
        .running()
        .dead_letters()
        .replay(Default::default(), Default::default());
    test.run(replay.finished()).await;
    assert_eq!(handler.ids()[12..], Vec::from_iter(0..12));
}
