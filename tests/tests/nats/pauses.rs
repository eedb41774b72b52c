//! What a paused replica leaves to the others.

use callboard::{Supervision, prelude::*};
use callboard_tests::{Scripted, Server, Step::*, health, ms};

/// Far longer than a test's patience, so that nothing moves because a lease ran out.
fn jobs() -> JetStreamSubject {
    Server::jobs().ack_wait(ms(3_600_000))
}

#[tokio::test]
async fn an_open_pull_brings_a_paused_replica_nothing() {
    for server in [Server::with_jobs().await, Server::cluster().await] {
        let [paused, other] = [(); 2].map(|()| Scripted::default());
        let source = jobs().max_ack_pending(1).create_stream();
        let app = (server.run(|b| _ = b.include(paused.on(source.clone())))).await;
        server.workers(|it| it.num_waiting == 1).await;
        app.subscription("jobs").unwrap().pause();
        server.workers(|it| it.num_waiting == 0).await;
        let second = server.run(|b| _ = b.include(other.on(source))).await;
        server.send_all("jobs", 0..20, &[]).await;
        server.settled(20).await;
        assert_eq!(other.calls(), Vec::from_iter((0..20).map(|id| (id, 1))));
        assert_eq!(app.health().subscriptions[0].counts.received, 0);

        second.shutdown().await.unwrap();
        app.subscription("jobs").unwrap().resume();
        server.send("jobs", 20, &[]).await;
        assert_eq!(paused.wait_for(1).await[0].id, 20);
    }
}

#[tokio::test]
async fn what_a_short_pause_hands_back_runs_before_later_messages() {
    for server in [Server::with_jobs().await, Server::cluster().await] {
        let handler = Scripted::default();
        let app = (server.run(|b| _ = b.include(handler.on(jobs())).mailbox(4))).await;
        let tuner = app.subscription("jobs").unwrap();
        server.store("jobs", 0, &[Gate]).await;
        for id in 1..200 {
            server.store("jobs", id, &[]).await;
        }
        for _ in 0..30 {
            let full = health(&app, |it| it.running == 1 && it.queued > 0).await;
            tuner.pause();
            while app.health().subscriptions[0].counts.handed_back == full.counts.handed_back {
                tokio::task::yield_now().await;
            }
            tuner.resume();
        }
        handler.open_gate();
        health(&app, |it| it.counts.acked == 200).await;
        assert_eq!(handler.ids(), Vec::from_iter(0..200));
    }
}

#[tokio::test]
async fn the_queue_goes_back_once_and_a_running_call_stays() {
    let server = Server::with_jobs().await;
    let [paused, other] = [(); 2].map(|()| Scripted::default());
    let app = server.run(|b| _ = b.include(paused.on(jobs()))).await;
    server.send("jobs", 0, &[Gate]).await;
    server.send("jobs", 1, &[]).await;
    health(&app, |it| it.running == 1 && it.queued == 1).await;
    app.subscription("jobs").unwrap().pause();
    health(&app, |it| it.counts.handed_back == 1).await;
    let _other = server.run(|b| _ = b.include(other.on(jobs()))).await;
    other.wait_for(1).await;
    paused.open_gate();
    server.settled(2).await;
    assert_eq!((paused.ids(), other.calls()), (vec![0], vec![(1, 2)]));
}

#[tokio::test]
async fn a_spent_crash_budget_leaves_the_rest_to_another_replica() {
    let server = Server::with_jobs().await;
    let [crashed, other] = [(); 2].map(|()| Scripted::default());
    let budget = Supervision::pause_after(0, ms(60_000));
    let app = (server.run(|b| _ = b.include(crashed.on(jobs())).supervision(budget))).await;
    server.send("jobs", 0, &[PanicLater, Ack]).await;
    server.send_all("jobs", 1..10, &[]).await;
    health(&app, |it| it.is_paused && it.unsettled == 0).await;
    let _other = server.run(|b| _ = b.include(other.on(jobs()))).await;
    server.settled(10).await;
    assert_eq!(crashed.count() + other.count(), 11);
}

#[tokio::test]
async fn many_pauses_make_no_dead_letter() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let app = server
        .run(|b| _ = b.include(handler.on(jobs())).max_failures(2))
        .await;
    server.send("jobs", 0, &[Gate]).await;
    server
        .send("jobs", 1, &[Ack, Ack, Ack, Ack, Fail, Ack])
        .await;
    let tuner = app.subscription("jobs").unwrap();
    for pauses in 1..=4 {
        health(&app, |it| it.running == 1 && it.queued == 1).await;
        tuner.pause();
        health(&app, |it| it.counts.handed_back == pauses).await;
        tuner.resume();
    }
    handler.open_gate();
    health(&app, |it| it.counts.acked == 2).await;
    assert_eq!(handler.calls(), [(0, 1), (1, 5), (1, 6)]);
}
