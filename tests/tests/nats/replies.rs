//! A message is acknowledged only once its reply is safe.

use async_nats::jetstream::stream::{self, DiscardPolicy};
use callboard::prelude::*;
use callboard_tests::{Job, Scripted, Server, assert_mentions, cause, health, ms};
use futures_util::StreamExt;

struct Echo;

impl Handle<Job, Reply<u64>> for Echo {
    async fn handle(
        &self,
        job: &Job,
        _: &(),
        _: &mut Context<'_>,
    ) -> Result<Reply<u64>, HandlerOutcome> {
        Ok(Reply(job.id))
    }
}

async fn stored(server: &Server) -> Vec<u64> {
    let replies = server.stored("OUT").await;
    replies
        .iter()
        .map(|reply| serde_json::from_slice(&reply.payload).unwrap())
        .collect()
}

#[tokio::test]
async fn a_requester_gets_its_answer_and_a_plain_publish_needs_none() {
    let server = Server::start().await;
    let app = server
        .run(|b| _ = b.include(subscriber("echo", Echo).build()))
        .await;
    server.send("echo", 1, &[]).await;
    assert_eq!(
        server
            .client
            .request("echo", Job::bytes(2, &[]))
            .await
            .unwrap()
            .payload,
        "2"
    );
    health(&app, |it| it.counts.acked == 2).await;
}

#[subscriber("unused")]
async fn route(job: &Job, Path(tenant): Path<String>) -> Response<u64> {
    let response = Response::new(job.id).header("Tenant", &tenant);
    response.to(Destination::stream("out").token(&tenant))
}

#[tokio::test]
async fn responses_go_where_the_subject_says_and_one_without_a_stream_holds_up_no_other() {
    let server = Server::cluster().await;
    server.add_stream("IN", "in.*").await;
    server.add_stream("OUT", "out.acme").await;
    for id in 0..20 {
        (server.store(["in.lost", "in.acme"][id as usize % 2], id, &[])).await;
    }
    let source = JetStreamSubject::new("in.{tenant}", "IN").durable("workers");
    let app = (server.run(|b| _ = b.include(route).source(source).max_attempts(1))).await;
    health(&app, |it| {
        (it.counts.acked, it.counts.dead_lettered) == (10, 10)
    })
    .await;
    assert_eq!(stored(&server).await, Vec::from_iter((1..20).step_by(2)));
    let first = &server.stored("OUT").await[0];
    assert_eq!(first.headers.get_str("Tenant"), Some("acme"));
}

#[tokio::test]
async fn replies_keep_their_order_on_core_and_in_a_stream() {
    let server = Server::with_jobs().await;
    server.add_stream("OUT", "out").await;
    let listener = server.client.subscribe("heard").await.unwrap();
    server.send_all("jobs", 0..3000, &[]).await;
    let app = server.run(|b| {
        b.include(subscriber(Server::jobs(), Echo).build())
            .reply_to("out");
        b.include(subscriber(Server::jobs().durable("other"), Echo).build())
            .name("core")
            .reply_to("heard");
    });
    let _app = app.await;
    server.settled(3000).await;
    assert_eq!(stored(&server).await, Vec::from_iter(0..3000));
    let heard = listener
        .take(3000)
        .map(|reply| serde_json::from_slice::<u64>(&reply.payload).unwrap());
    assert_eq!(heard.collect::<Vec<_>>().await, Vec::from_iter(0..3000));
}

#[tokio::test]
async fn a_redelivered_input_stores_no_second_reply() {
    let server = Server::with_jobs().await;
    server.add_stream("OUT", "out").await;
    server.send_all("jobs", 0..10, &[]).await;
    for _ in 0..2 {
        let source = JetStreamSubject::new("jobs", "JOBS");
        let app = server
            .run(|b| {
                _ = b
                    .include(subscriber(source, Echo).build())
                    .reply_to(Destination::stream("out"))
            })
            .await;
        health(&app, |it| it.counts.acked == 10).await;
    }
    assert_eq!(stored(&server).await, Vec::from_iter(0..10));
}

#[tokio::test]
async fn a_refused_reply_retries_its_input_even_past_dedupe() {
    let server = Server::with_jobs().await;
    let out = |max_messages| stream::Config {
        name: "OUT".into(),
        subjects: vec!["out".into()],
        max_messages,
        discard: DiscardPolicy::New,
        ..Default::default()
    };
    server.jetstream.create_stream(out(2)).await.unwrap();
    server.send_all("jobs", 0..3, &[]).await;
    let dedupe = Dedupe::by_message_id(ms(60_000));
    let app = server
        .run(|b| {
            _ = b
                .include(subscriber(Server::jobs(), Echo).build())
                .reply_to("out")
                .backoff(ms(100))
                .dedupe(dedupe)
        })
        .await;
    assert_mentions(
        cause(&app, "its reply was not published").await,
        &["maximum messages"],
    );
    server
        .workers(|info| info.ack_floor.stream_sequence == 2 && info.num_ack_pending == 1)
        .await;

    server.jetstream.delete_stream("OUT").await.unwrap();
    cause(&app, "no stream stores that subject").await;
    server.jetstream.create_stream(out(-1)).await.unwrap();
    server.settled(3).await;
    assert_eq!(stored(&server).await, [2]);
}

#[tokio::test]
async fn a_reply_to_a_stream_that_is_missing_fails_start_up() {
    let server = Server::with_jobs().await;
    let app = server.app(|b| {
        _ = b
            .include(subscriber(Server::jobs(), Echo).build())
            .reply_to(Destination::stream("out"))
    });
    assert_mentions(
        app.start().await.unwrap_err(),
        &["`Echo`", "reply_to(\"out\")", "no stream stores"],
    );
}

#[tokio::test]
async fn a_reply_can_go_to_another_broker_by_name() {
    let (here, there) = (Server::with_jobs().await, Server::start().await);
    there.add_stream("OUT", "out").await;
    let app = here.app(|b| {
        _ = b
            .include(subscriber(Server::jobs(), Echo).build())
            .reply_to(Destination::stream("out").on("there"))
    });
    let _app = app
        .with_broker(NatsBroker::new(there.url()), |b| _ = b.name_broker("there"))
        .start()
        .await
        .unwrap();
    there.kill();
    here.send("jobs", 1, &[]).await;
    here.workers(|info| info.num_redelivered == 1).await;
    there.restart();
    here.settled(1).await;
    there.round_trip().await;
    assert_eq!(stored(&there).await, [1]);
}

#[tokio::test]
async fn replies_can_go_to_a_stream_that_the_app_creates() {
    let server = Server::with_jobs().await;
    let app = server.run(|b| {
        b.include(subscriber(Server::jobs(), Echo).build())
            .reply_to(Destination::stream("out"));
        let replies = JetStreamSubject::new("out", "OUT").create_stream();
        b.include(Scripted::default().on(replies));
    });
    let _app = app.await;
    server.send("jobs", 7, &[]).await;
    server.settled(1).await;
    assert_eq!(stored(&server).await, [7]);
}
