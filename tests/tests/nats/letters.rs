//! Dead letters cannot vanish.

use async_nats::jetstream::stream::{self, DiscardPolicy, RetentionPolicy};
use callboard::{Source, prelude::*};
use callboard_tests::{Job, Scripted, Server, Step::*, assert_mentions, cause, health};
use futures_util::StreamExt;
use test_brokers::Nats;

fn dead_stream() -> stream::Config {
    stream::Config {
        name: "DEAD".into(),
        subjects: vec!["dead".into()],
        ..Default::default()
    }
}

async fn refuse_letters(server: &Server) {
    let full = stream::Config {
        max_bytes: 1,
        discard: DiscardPolicy::New,
        ..dead_stream()
    };
    server.jetstream.create_stream(full).await.unwrap();
}

/// Runs a scripted handler whose letters go to the subject `dead`.
async fn run_with_dead(server: &Server, source: impl Into<Source>) -> RunningApp {
    let jobs = Scripted::default().on(source);
    server
        .run(|b| _ = b.include(jobs).dead_letter("dead"))
        .await
}

fn sources() -> [Source; 2] {
    [Server::jobs().into(), "jobs".into()]
}

#[tokio::test]
async fn a_named_stream_gets_the_letter_and_the_default_store_is_never_made() {
    for source in sources() {
        let server = Server::with_jobs().await;
        server.jetstream.create_stream(dead_stream()).await.unwrap();
        let app = run_with_dead(&server, source).await;
        server.send("jobs", 1, &[Reject]).await;
        health(&app, |it| it.counts.dead_lettered == 1).await;
        assert_eq!(
            server.stored("DEAD").await[0].payload,
            Job::bytes(1, &[Reject])
        );
        assert!(
            server
                .jetstream
                .get_stream(Server::DEFAULT_STORE)
                .await
                .is_err()
        );
    }
}

#[tokio::test]
async fn a_subject_that_nothing_retains_is_published_to_and_backed_by_the_default_store() {
    for retention in [None, Some(RetentionPolicy::Interest)] {
        let server = Server::with_jobs().await;
        if let Some(retention) = retention {
            server
                .jetstream
                .create_stream(stream::Config {
                    retention,
                    ..dead_stream()
                })
                .await
                .unwrap();
        }
        let mut listener = server.client.subscribe("dead").await.unwrap();
        let _app = run_with_dead(&server, Server::jobs()).await;
        server.send("jobs", 1, &[Reject]).await;
        assert_eq!(
            listener.next().await.unwrap().payload,
            Job::bytes(1, &[Reject])
        );
        assert_eq!(
            server.stored(Server::DEFAULT_STORE).await[0].fact("position"),
            "1"
        );
        let store = server.stream(Server::DEFAULT_STORE).await;
        let config = &store.cached_info().config;
        assert!(config.discard == DiscardPolicy::New && config.max_bytes > 0);
    }
}

#[tokio::test]
async fn while_the_destination_is_full_the_source_is_kept_and_others_move() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let full = stream::Config {
        max_messages: 1,
        discard: DiscardPolicy::New,
        ..dead_stream()
    };
    server.jetstream.create_stream(full).await.unwrap();
    server.send("dead", 0, &[]).await;
    let mut attempts = server.client.subscribe("dead").await.unwrap();
    let source = Server::jobs().ack_wait(callboard_tests::ms(1500));
    let app = server
        .run(|b| _ = b.include(handler.on(source)).dead_letter("dead"))
        .await;
    server.send_all("jobs", 0..10, &[Reject]).await;
    server.send_all("jobs", 10..20, &[]).await;

    assert_mentions(
        cause(&app, "dead letters cannot be stored").await,
        &["\"dead\"", "maximum messages"],
    );
    health(&app, |it| it.counts.acked == 10 && it.pending_letters == 10).await;
    let start = std::time::Instant::now();
    attempts.by_ref().take(70).count().await;
    assert!(
        start.elapsed() > callboard_tests::ms(1500),
        "attempts are paced"
    );
    assert_eq!(server.workers(|_| true).await.num_ack_pending, 10);

    server.jetstream.update_stream(dead_stream()).await.unwrap();
    server.settled(20).await;
    assert_eq!(
        (server.letters("DEAD", 10).await.len(), handler.count()),
        (10, 20)
    );
    health(&app, |it| it.causes.is_empty()).await;
}

/// It answers a repeat of what it has refused with a receipt that has no sequence.
#[tokio::test]
async fn a_full_stream_of_the_oldest_cluster_confirms_no_repeat() {
    let server = Server::on_all(test_brokers::Nats::oldest_cluster(3))
        .await
        .and_jobs()
        .await;
    let full = serde_json::json!({ "subjects": ["dead"], "max_msgs": 1, "discard": "new" });
    server.create_stream("DEAD", full).await;
    server.store("dead", 0, &[]).await;
    let mut attempts = server.client.subscribe("dead").await.unwrap();
    let mount = |b: &mut Mounts| {
        _ = b
            .include(Scripted::default().on(Server::jobs()))
            .dead_letter("dead")
    };
    let app = server.run(mount).await;
    server.store("jobs", 1, &[Reject]).await;
    health(&app, |it| {
        it.pending_letters + it.counts.dead_lettered as usize == 1
    })
    .await;
    for _ in 0..3 {
        let publish = app.publisher().publish(Destination::stream("dead"), &1);
        publish.id("same").await.unwrap_err();
    }
    attempts.by_ref().take(6).count().await;
    assert_eq!(app.health().subscriptions[0].counts.dead_lettered, 0);
}

#[tokio::test]
async fn a_tick_whose_letter_cannot_be_stored_holds_up_no_other() {
    #[subscriber(Schedule::every(callboard_tests::ms(1000)))]
    async fn job(_: &Tick) -> HandlerOutcome {
        HandlerOutcome::reject("no")
    }
    let server = Server::start().await;
    let full = serde_json::json!({ "subjects": ["dead"], "max_msgs": 1, "discard": "new" });
    server.create_stream("DEAD", full).await;
    server.store("dead", 0, &[]).await;
    let app = server.run(|b| _ = b.include(job).dead_letter("dead")).await;
    health(&app, |it| it.pending_letters >= 3).await;
}

#[tokio::test]
async fn a_store_that_is_deleted_mid_run_is_replaced() {
    let server = Server::with_jobs().await;
    server.jetstream.create_stream(dead_stream()).await.unwrap();
    let _app = run_with_dead(&server, Server::jobs()).await;
    for (id, store) in [
        (1, "DEAD"),
        (2, Server::DEFAULT_STORE),
        (3, Server::DEFAULT_STORE),
    ] {
        server.send("jobs", id, &[Reject]).await;
        server.settled(id).await;
        assert_eq!(
            server.stored(store).await[0].payload,
            Job::bytes(id, &[Reject])
        );
        server.jetstream.delete_stream(store).await.unwrap();
    }
}

#[tokio::test]
async fn the_source_s_control_headers_do_not_act_on_its_letter() {
    let server = Server::start().await;
    let jobs = stream::Config {
        name: "JOBS".into(),
        subjects: vec!["jobs".into()],
        allow_rollup: true,
        ..Default::default()
    };
    server.jetstream.create_stream(jobs).await.unwrap();
    server
        .jetstream
        .create_stream(stream::Config {
            allow_rollup: true,
            ..dead_stream()
        })
        .await
        .unwrap();
    server
        .send_with("dead", &[("Nats-Msg-Id", "7")], "earlier")
        .await;
    let _app = run_with_dead(&server, Server::jobs()).await;
    let headers = [
        ("Nats-Msg-Id", "7"),
        ("Nats-Expected-Stream", "JOBS"),
        ("Nats-Rollup", "all"),
    ];
    server
        .send_with("jobs", &headers, Job::bytes(1, &[Reject]))
        .await;

    server.settled(1).await;
    let stored = server.stored("DEAD").await;
    assert_eq!(stored.len(), 2);
    assert_eq!(
        (stored[1].fact("kept-Msg-Id"), stored[1].fact("kept-Rollup")),
        ("7", "all")
    );
}

#[tokio::test]
async fn one_message_that_fails_in_two_subscriptions_makes_two_letters() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let app = server.run(|b| {
        b.include(handler.on(Server::jobs())).name("one");
        b.include(handler.on(Server::jobs().durable("others")))
            .name("two");
    });
    let _app = app.await;
    server
        .send_with("jobs", &[("Nats-Msg-Id", "7")], Job::bytes(1, &[Reject]))
        .await;
    let letters = server.letters(Server::DEFAULT_STORE, 2).await;
    assert_ne!(letters[0].fact("handler"), letters[1].fact("handler"));
}

#[subscriber(Server::jobs())]
async fn explode(_: &Raw) {
    panic!("{}", "boom\r\nNats-Rollup: all\r\n".repeat(4500));
}

#[tokio::test]
async fn a_payload_at_the_size_limit_survives_with_a_huge_panic() {
    let server = Server::with_jobs().await;
    let _app = server.run(|b| _ = b.include(explode).max_attempts(1)).await;
    let payload: Vec<u8> = (0..server.client.max_payload() - 10)
        .map(|index| index as u8)
        .collect();
    server.send_with("jobs", &[], payload.clone()).await;

    server.settled(1).await;
    let stored = server.stored(Server::DEFAULT_STORE).await;
    let letter = stored.last().unwrap();
    assert!(
        letter
            .fact("error")
            .starts_with("the handler panicked: boom  Nats-Rollup")
            && letter.fact("error").len() <= 2048
    );
    assert_eq!(letter.headers.get_str("Nats-Rollup"), None);
    let at: usize = letter.fact("payload-at").parse().unwrap();
    assert!(stored[at - 1].payload == payload);
}

#[tokio::test]
async fn without_jetstream_a_core_letter_goes_to_the_state_folder() {
    let server = Server::on(Nats::without_jetstream()).await;
    let app = server
        .run(|b| _ = b.include(Scripted::default().on("jobs")))
        .await;
    server.send("jobs", 1, &[Reject]).await;
    health(&app, |it| it.counts.dead_lettered == 1).await;
    let file = std::fs::read_dir(server.state.path().join("test/dead"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    let letter = std::fs::read(file.path()).unwrap();
    let (letter, _checksum) = letter.split_last_chunk::<4>().unwrap();
    assert!(letter.starts_with(&[2]) && letter.ends_with(&Job::bytes(1, &[Reject])));
    assert_mentions(String::from_utf8_lossy(letter), &["scripted rejection"]);
}

#[tokio::test]
async fn a_letter_that_cannot_be_stored_by_shutdown_leaves_its_source_unsettled() {
    let server = Server::with_jobs().await;
    refuse_letters(&server).await;
    let app = run_with_dead(&server, Server::jobs()).await;
    server.send("jobs", 1, &[Reject]).await;
    cause(&app, "dead letters cannot be stored").await;
    app.shutdown_now().await.unwrap();

    let _app = server
        .run(|b| _ = b.include(Scripted::default().on(Server::jobs())))
        .await;
    assert_eq!(
        server.letters(Server::DEFAULT_STORE, 1).await[0].fact("attempts"),
        "2"
    );
}

#[tokio::test]
async fn a_large_letter_that_is_refused_stores_its_parts_once() {
    let server = Server::with_jobs().await;
    refuse_letters(&server).await;
    let attempts = server.client.subscribe("dead").await.unwrap();
    let _app = run_with_dead(&server, Server::jobs()).await;
    server
        .send_with("jobs", &[], vec![b'x'; server.client.max_payload()])
        .await;
    attempts.take(4).count().await;
    assert_eq!(server.stored(Server::DEFAULT_STORE).await.len(), 2);
}

#[tokio::test]
async fn a_large_letter_whose_parts_are_gone_does_not_get_those_of_a_later_one() {
    let server = Server::with_jobs().await;
    server.jetstream.create_stream(dead_stream()).await.unwrap();
    let app = run_with_dead(&server, Server::jobs()).await;
    let large = |byte| vec![byte; server.client.max_payload()];
    server.send_with("jobs", &[], large(b'a')).await;
    server.settled(1).await;
    let deleted = server.jetstream.delete_stream(Server::DEFAULT_STORE).await;
    deleted.unwrap();
    // More than two servers' clocks are taken to differ.
    tokio::time::sleep(callboard_tests::ms(5100)).await;
    server.send_with("jobs", &[], large(b'b')).await;
    server.settled(2).await;
    let mut letters = app.dead_letters().list(callboard::Selection::default());
    let only = letters.recv().await.unwrap().unwrap();
    assert!(only.message.payload == large(b'b'));
    assert!(letters.recv().await.unwrap().is_none());
}

#[tokio::test]
async fn core_letters_that_cannot_be_stored_are_bounded() {
    let server = Server::start().await;
    refuse_letters(&server).await;
    let app = server
        .run(|b| {
            _ = b
                .include(Scripted::default().on("jobs"))
                .mailbox(5)
                .dead_letter("dead")
        })
        .await;
    for sent in 1..=300 {
        server.send_with("jobs", &[], vec![b'x'; 1 << 20]).await;
        health(&app, |it| {
            it.pending_letters as u64 + it.counts.dropped == sent
        })
        .await;
    }
    assert_eq!(app.health().subscriptions[0].pending_letters, 256);
}
