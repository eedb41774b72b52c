//! Subscriptions that come and go while the app runs.

use callboard::{Error, Selection, prelude::*, testing::TestApp};
use callboard_tests::{Job, Scripted, Server, Step::*, assert_mentions, health, ms};

fn names(app: &RunningApp) -> Vec<String> {
    app.health()
        .subscriptions
        .into_iter()
        .map(|it| it.name)
        .collect()
}

#[tokio::test]
async fn a_mounted_subscription_has_health_metrics_and_letters_and_its_durable_outlives_it() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let app = server.run(|b| _ = b.defaults().max_attempts(1)).await;
    let mount = |b: &mut Mounts| {
        _ = b
            .include(handler.on(Server::jobs().create_stream()))
            .name("tenant")
    };
    app.mount(mount).await.unwrap();
    server.send_with("jobs", &[], Job::bytes(1, &[Fail])).await;
    health(&app, |it| it.counts.dead_lettered == 1).await;
    assert_mentions(
        app.metrics(),
        &["callboard_received_total{subscription=\"tenant\"} 1"],
    );
    assert_eq!(
        app.dead_letters()
            .count(Selection::default())
            .await
            .unwrap()[0]
            .count,
        1
    );

    app.unmount("tenant").await.unwrap();
    assert!(names(&app).is_empty() && !app.metrics().contains("tenant"));
    server.send_with("jobs", &[], Job::bytes(2, &[Ack])).await;
    app.mount(mount).await.unwrap();
    assert_eq!(
        Vec::from_iter(handler.wait_for(2).await.iter().map(|it| it.id)),
        [1, 2]
    );
    assert_eq!(
        app.dead_letters()
            .count(Selection::default())
            .await
            .unwrap()[0]
            .count,
        1
    );
    app.shutdown().await.unwrap();
    assert_mentions(app.mount(mount).await.unwrap_err(), &["has stopped"]);
}

#[tokio::test]
async fn mounting_makes_the_checks_of_start_up_and_adds_all_or_none() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let app = server
        .run(|b| {
            b.include(handler.on(Server::jobs().create_stream()))
                .name("first");
            b.include(handler.on("a")).name("a").out_retry("b");
            b.include(handler.on("b")).name("b");
        })
        .await;
    let mounted = app.mount(|b: &mut Mounts| {
        b.include(handler.on("fine")).name("fine");
        b.include(handler.on("x")).name("first");
        b.include(handler.on(Server::jobs())).name("same-durable");
        b.include(handler.on(JetStreamSubject::new("y", "MISSING")))
            .name("missing");
        b.include(handler.on(PulsarSubscription::new("t", "s")))
            .name("other")
            .workers(0);
    });
    let error = mounted.await.unwrap_err();
    assert!(
        matches!(&error, Error::Mount(problems) if problems.len() == 5),
        "{error}"
    );
    assert_mentions(
        error,
        &[
            "two subscriptions",
            "reads durable",
            "does not exist",
            "PulsarBroker",
            "workers",
        ],
    );
    assert_mentions(
        app.mount_on("pulsar", |_: &mut Mounts| {})
            .await
            .unwrap_err(),
        &["[\"nats\"]"],
    );
    assert_mentions(app.unmount("fine").await.unwrap_err(), &["no subscription"]);
    assert_mentions(app.unmount("b").await.unwrap_err(), &["retries of `a`"]);
    assert_eq!(names(&app), ["a", "b", "first"]);
}

#[tokio::test]
async fn unmounting_lets_a_call_finish_and_shutdown_waits_for_it() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let app = server
        .run(|b| {
            _ = b
                .include(handler.on(Server::jobs().create_stream()))
                .name("jobs")
        })
        .await;
    server.send_with("jobs", &[], Job::bytes(1, &[Gate])).await;
    handler.wait_for(1).await;
    let finish = async {
        health(&app, |it| it.status == callboard::Status::Stopping).await;
        let (stopped, ()) = tokio::join!(app.shutdown(), async { handler.open_gate() });
        stopped.unwrap();
    };
    tokio::join!(app.unmount("jobs"), finish).0.unwrap();

    let app = server
        .run(|b| _ = b.include(handler.on(Server::jobs())))
        .await;
    server.send_with("jobs", &[], Job::bytes(2, &[Ack])).await;
    assert_eq!(handler.wait_for(2).await[1].id, 2);
    app.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_subscription_that_is_being_unmounted_is_given_no_retries() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let app = server
        .run(|b| _ = b.include(handler.on("b")).name("b"))
        .await;
    server.send("b", 1, &[Gate]).await;
    handler.wait_for(1).await;
    let mount = async {
        health(&app, |it| it.status == callboard::Status::Stopping).await;
        let mount = |b: &mut Mounts| _ = b.include(handler.on("a")).name("a").out_retry("b");
        app.mount(mount).await.unwrap();
        handler.open_gate();
    };
    tokio::join!(app.unmount("b"), mount).0.unwrap();
    server.send("a", 2, &[RetryAfter(100), Ack]).await;
    handler.wait_for(3).await;
    assert_eq!(handler.calls()[1..], [(2, 1), (2, 2)]);
}

#[tokio::test]
async fn retries_that_an_unmount_could_not_move_go_to_no_other_subscription() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let on = |name: &'static str| {
        let handler = handler.clone();
        move |b: &mut Mounts| _ = b.include(handler.on(name)).name(name)
    };
    let app = server
        .run(|b| _ = b.group(on("stays")).group(on("a")))
        .await;
    server.send("a", 1, &[RetryAfter(3_600_000)]).await;
    crate::processes::written(&server, 1).await;
    let [folder, away] = ["test", "away"].map(|it| server.state.path().join(it));
    std::fs::rename(&folder, &away).unwrap();
    std::fs::write(&folder, "").unwrap();
    app.unmount("a").await.unwrap_err();
    std::fs::remove_file(&folder).unwrap();
    std::fs::rename(&away, &folder).unwrap();
    app.mount(on("b")).await.unwrap();
    server.send("b", 2, &[RetryAfter(3_600_000)]).await;
    handler.wait_for(2).await;
    let _ = app.shutdown().await;

    let app = server.run(|b| _ = b.group(on("a")).group(on("b"))).await;
    callboard_tests::eventually(async || {
        match Vec::from_iter(
            app.health()
                .subscriptions
                .iter()
                .map(|it| it.pending_retries),
        )[..]
        {
            [1, 1] => Ok(()),
            ref found => Err(format!("{found:?}")),
        }
    })
    .await;
}

#[tokio::test]
async fn pending_core_retries_wait_for_the_next_mount_or_the_next_run() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let app = server
        .run(|b| _ = b.include(handler.on("other")).name("stays"))
        .await;
    let mount = |b: &mut Mounts| _ = b.include(handler.on("jobs")).name("jobs");
    for round in 0..3 {
        app.mount(mount).await.unwrap();
        handler.wait_for(round * 2).await;
        server
            .send_with(
                "jobs",
                &[],
                Job::bytes(round as u64, &[RetryAfter(1500), Ack]),
            )
            .await;
        health(&app, |it| it.counts.retried == 1).await;
        app.unmount("jobs").await.unwrap();
    }
    app.shutdown().await.unwrap();
    let app = server.run(mount).await;
    let seen = handler.wait_for(6).await;
    app.shutdown().await.unwrap();
    let runs = Vec::from_iter(handler.seen().iter().map(|it| (it.id, it.attempt)));
    assert_eq!(runs, [(0, 1), (0, 2), (1, 1), (1, 2), (2, 1), (2, 2)]);
    assert!(seen[1].at - seen[0].at >= ms(1490));
}

#[tokio::test]
async fn after_start_mounts_and_test_app_follows() {
    let (handler, tenant) = (Scripted::default(), Scripted::default());
    let app = Engine::new(AppInfo::new("test", "1"))
        .with_broker(NatsBroker::new("nats://127.0.0.1:1"), |_| {})
        .after_start_with_app(async move |_, app| {
            app.mount(|b: &mut Mounts| _ = b.include(tenant.on("acme")).name("acme"))
                .await
        });
    let app = TestApp::start(app).await.unwrap();
    app.mount(|b: &mut Mounts| _ = b.include(handler.on(Server::jobs())).name("jobs"))
        .await
        .unwrap();
    for name in ["acme", "jobs"] {
        app.publish_raw(name, Job::bytes(1, &[Ack])).await;
        app.unmount(name).await.unwrap();
        app.publish_raw(name, Job::bytes(2, &[Ack])).await;
        app.subscription(name).assert_called(1);
    }
}
