//! Durables that an operator made, whose filters may differ from the code's.

use callboard::{Error, prelude::*, testing::TestApp};
use callboard_tests::{Job, Scripted, Server, Step::*, assert_mentions, cause, health};
use serde_json::{Value, json};
use test_brokers::Nats;

fn reading(subjects: &[&str]) -> JetStreamSubject {
    let source = JetStreamSubject::new(subjects[0], "JOBS").durable("workers");
    subjects[1..]
        .iter()
        .fold(source, |source, it| source.and_subject(*it))
}

async fn with_durable(nodes: Vec<Nats>, retention: &str, durable: Value) -> Server {
    let server = Server::on_all(nodes).await;
    let config = json!({ "subjects": ["jobs.>"], "retention": retention });
    server.create_stream("JOBS", config).await;
    server.add_workers(durable).await;
    server
}

async fn start(
    server: &Server,
    handler: &Scripted,
    subjects: &[&str],
) -> Result<RunningApp, Error> {
    server
        .app(|b| _ = b.include(handler.on(reading(subjects))))
        .start()
        .await
}

async fn filters(server: &Server) -> Vec<String> {
    let config = server.workers(|_| true).await.config;
    let all = config
        .filter_subjects
        .into_iter()
        .chain([config.filter_subject]);
    all.filter(|it| !it.is_empty()).collect()
}

#[tokio::test]
async fn a_narrower_filter_that_would_drop_unhandled_messages_is_refused() {
    let list = json!({ "filter_subjects": ["jobs.eu", "jobs.us"] });
    let cases = [
        (Nats::cluster(3), "interest", list.clone()),
        (vec![Nats::oldest()], "limits", list),
        (
            vec![Nats::start()],
            "interest",
            json!({ "filter_subject": "jobs.*" }),
        ),
        (vec![Nats::start()], "workqueue", json!({})),
    ];
    for (nodes, retention, durable) in cases {
        let (server, handler) = (
            with_durable(nodes, retention, durable).await,
            Scripted::default(),
        );
        let before = filters(&server).await;
        server.store("jobs.eu", 1, &[]).await;
        server.store("jobs.us", 2, &[]).await;
        server.workers(|it| it.num_pending == 2).await;
        let error = start(&server, &handler, &["jobs.eu"]).await.unwrap_err();
        assert_mentions(
            error,
            &["drop unhandled messages on \"jobs.us\"", "and_subject"],
        );
        assert_eq!(filters(&server).await, before);

        // Once they are handled, nothing stands in the way.
        let app = start(&server, &handler, &["jobs.us", "jobs.eu"])
            .await
            .unwrap();
        server.settled(2).await;
        app.shutdown().await.unwrap();
        server.store("jobs.eu", 3, &[]).await;
        let _app = start(&server, &handler, &["jobs.eu"]).await.unwrap();
        handler.wait_for(3).await;
        assert_eq!(
            (handler.ids(), filters(&server).await),
            (vec![1, 2, 3], vec!["jobs.eu".into()])
        );
    }
}

#[tokio::test]
async fn a_wider_filter_that_would_skip_stored_messages_is_refused() {
    let server = with_durable(
        vec![Nats::start()],
        "limits",
        json!({ "filter_subject": "jobs.eu" }),
    )
    .await;
    let handler = Scripted::default();
    server.store("jobs.us", 1, &[]).await;
    server.store("jobs.eu", 2, &[]).await;
    let app = start(&server, &handler, &["jobs.eu"]).await.unwrap();
    server.settled(2).await;
    app.shutdown().await.unwrap();

    for wider in [&["jobs.*"][..], &["jobs.eu", "jobs.us"]] {
        let error = start(&server, &handler, wider).await.unwrap_err();
        assert_mentions(error, &["skip stored messages on \"jobs.us\""]);
    }
    server.store("jobs.africa", 9, &[]).await;
    let error = start(&server, &handler, &["jobs.eu", "jobs.africa"]).await;
    assert_mentions(error.unwrap_err(), &["skip stored messages"]);

    // What lies beyond its next message has not been passed.
    server.store("jobs.eu", 3, &[]).await;
    server.store("jobs.asia", 4, &[]).await;
    let _app = start(&server, &handler, &["jobs.eu", "jobs.asia"])
        .await
        .unwrap();
    assert_eq!(handler.wait_for(3).await[2].id, 4);
}

#[tokio::test]
async fn a_filter_that_means_the_same_is_left_alone() {
    let cases: [(Value, &[&str]); 4] = [
        (json!({}), &["jobs.>"]),
        (json!({ "filter_subject": "jobs.>" }), &[">"]),
        (json!({ "filter_subjects": ["jobs.a"] }), &["jobs.a"]),
        (
            json!({ "filter_subjects": ["jobs.a", "jobs.b.*"] }),
            &["jobs.b.c", "jobs.b.*", "jobs.a"],
        ),
    ];
    for (durable, subjects) in cases {
        let server = with_durable(vec![Nats::start()], "limits", durable).await;
        let before = server.workers(|_| true).await.config;
        let _app = start(&server, &Scripted::default(), subjects)
            .await
            .unwrap();
        assert_eq!(server.workers(|_| true).await.config, before);
    }
}

const BIND_ONLY: &str = r#"{
    publish: ["$JS.API.CONSUMER.INFO.JOBS.workers", "$JS.API.CONSUMER.MSG.NEXT.JOBS.workers", "$JS.ACK.JOBS.workers.>", "_CALLBOARD.dead.test.>"],
    subscribe: "_INBOX.>" }"#;

#[tokio::test]
async fn a_user_who_may_only_bind_to_a_durable_works() {
    for durable in [json!({}), json!({ "filter_subjects": ["jobs"] })] {
        let ((server, broker), handler) =
            (Server::restricted(BIND_ONLY).await, Scripted::default());
        server.add_workers(durable).await;
        server
            .add_stream(Server::DEFAULT_STORE, "_CALLBOARD.dead.test.>")
            .await;
        let app = server
            .engine()
            .with_broker(broker, |b| _ = b.include(handler.on(Server::jobs())));
        let app = app.start().await.unwrap();
        server.store("jobs", 1, &[RetryAfter(50), Ack]).await;
        server.store("jobs", 2, &[Reject]).await;
        server.store("jobs", 3, &[RetryAfter(3_600_000)]).await;
        health(&app, |it| {
            (it.counts.acked, it.counts.dead_lettered, it.counts.retried) == (1, 1, 2)
        })
        .await;
        assert!(app.health().is_healthy(), "{}", app.health());

        // It cannot see the stream's limits, and still notices what they do.
        server
            .api(
                "STREAM.UPDATE.JOBS",
                json!({ "name": "JOBS", "subjects": ["jobs"], "max_age": 1_000_000_000 }),
            )
            .await;
        assert_eq!(
            server.letters(Server::DEFAULT_STORE, 2).await[1].fact("cause"),
            "expired"
        );
        app.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn such_a_user_s_handler_gets_no_subject_that_the_code_does_not_name() {
    let ((server, broker), handler) = (Server::restricted(BIND_ONLY).await, Scripted::default());
    server
        .api(
            "STREAM.UPDATE.JOBS",
            json!({ "name": "JOBS", "subjects": ["jobs", "other"] }),
        )
        .await;
    server.add_workers(json!({})).await;
    server
        .add_stream(Server::DEFAULT_STORE, "_CALLBOARD.dead.test.>")
        .await;
    server.store("other", 1, &[]).await;
    let app = server
        .engine()
        .with_broker(broker, |b| _ = b.include(handler.on(Server::jobs())));
    let _app = app.start().await.unwrap();
    let letter = server.letters(Server::DEFAULT_STORE, 1).await.remove(0);
    assert_mentions(letter.fact("error"), &["does not name this subject"]);
    assert_eq!(handler.count(), 0);
}

#[tokio::test]
async fn several_subjects_are_read_in_the_stream_s_order_also_in_a_test_app() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let engine =
        || server.app(|b| _ = b.include(handler.on(reading(&["a", "b.*"]).create_stream())));
    let app = engine().start().await.unwrap();
    for (id, subject) in [(0, "b.1"), (1, "a"), (2, "b.2")] {
        server.store(subject, id, &[]).await;
    }
    handler.wait_for(3).await;
    app.shutdown().await.unwrap();
    let error = start(&server, &handler, &["a.*", "*.b"]).await.unwrap_err();
    assert_mentions(error, &["\"a.*\" and \"*.b\" overlap"]);

    let test = TestApp::start(engine()).await.unwrap();
    for (id, subject) in [(3, "a"), (4, "b.1")] {
        test.publish_raw(subject, callboard_tests::Job::bytes(id, &[]))
            .await;
    }
    assert_eq!(handler.ids(), [0, 1, 2, 3, 4]);
}

#[tokio::test]
async fn a_replica_says_so_when_another_release_narrows_its_filter() {
    let server = with_durable(vec![Nats::start()], "limits", json!({})).await;
    let handler = Scripted::default();
    let wide = start(&server, &handler, &["jobs.eu", "jobs.us"])
        .await
        .unwrap();
    let _narrow = start(&server, &handler, &["jobs.eu"]).await.unwrap();
    assert_mentions(cause(&wide, "was changed").await, &["misses", "jobs.us"]);
}

#[tokio::test]
async fn a_replica_leaves_a_subject_that_another_release_has_added_to_that_one() {
    let server = with_durable(vec![Nats::start()], "limits", json!({})).await;
    let [old, new] = [(); 2].map(|()| Scripted::default());
    let narrow = start(&server, &old, &["jobs.eu"]).await.unwrap();
    let mount = |b: &mut Mounts| {
        _ = b
            .include(new.on(reading(&["jobs.eu", "jobs.us"])))
            .name("wide")
    };
    server.run(mount).await.shutdown().await.unwrap();
    server.store("jobs.us", 1, &[]).await;
    cause(&narrow, "sends back").await;
    let _wide = server.run(mount).await;
    server.settled(1).await;
    assert_eq!((old.ids(), new.ids()), (vec![], vec![1]));
}

#[tokio::test]
async fn an_unfinished_message_whose_subject_an_operator_has_removed_becomes_a_letter() {
    let server = with_durable(vec![Nats::start()], "limits", json!({})).await;
    let handler = Scripted::default();
    let wide = start(&server, &handler, &["jobs.eu", "jobs.us"])
        .await
        .unwrap();
    server.store("jobs.us", 1, &[RetryAfter(1000)]).await;
    health(&wide, |it| it.counts.retried > 0).await;
    wide.shutdown().await.unwrap();
    server
        .change_workers(|it| {
            (it.filter_subject, it.filter_subjects) = ("jobs.eu".into(), Vec::new())
        })
        .await;
    let _narrow = start(&server, &handler, &["jobs.eu"]).await.unwrap();
    let letters = server.letters(Server::DEFAULT_STORE, 1).await;
    assert_mentions(letters[0].fact("error"), &["was removed from the durable"]);
}

#[tokio::test]
async fn a_message_that_is_left_to_another_release_holds_up_its_key() {
    let server = with_durable(vec![Nats::start()], "limits", json!({})).await;
    let handler = Scripted::default();
    let run = |subjects: &'static [&str]| {
        server.run(|b| {
            _ = b
                .include(handler.on(reading(subjects)))
                .by_key_of(|_: &Job| 7)
        })
    };
    let old = run(&["jobs.eu"]).await;
    server.store("jobs.eu", 0, &[]).await;
    server.settled(1).await;
    let both = &["jobs.eu", "jobs.us"];
    run(both).await.shutdown().await.unwrap();
    server.store("jobs.us", 1, &[]).await;
    server.store("jobs.eu", 2, &[]).await;
    cause(&old, "sends back").await;
    let _new = run(both).await;
    old.shutdown().await.unwrap();
    handler.wait_for(3).await;
    assert_eq!(handler.ids(), [0, 1, 2]);
}
