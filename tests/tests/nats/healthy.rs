//! A healthy service handles nothing twice, however slow it is.

use callboard::Status;
use callboard_tests::{
    Job, Scripted, Server, Step::*, assert_mentions, cause, eventually, health, ms,
};

#[tokio::test]
async fn a_backlog_that_outlasts_ack_wait_is_handled_once() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    server.send_all("jobs", 0..300, &[Sleep(250)]).await;
    let app = server
        .run(|b| _ = b.include(handler.on(Server::jobs())))
        .await;
    handler.wait_for(150).await;
    assert!(
        app.health().subscriptions[0].queued <= 4,
        "a slow handler hoards nothing"
    );
    assert_eq!(server.settled(300).await.delivered.consumer_sequence, 300);
    assert_eq!(handler.calls(), Vec::from_iter((0..300).map(|id| (id, 1))));
}

#[tokio::test]
async fn a_handler_that_runs_three_times_ack_wait_is_called_once() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    server.send_all("jobs", 0..3, &[Sleep(4500)]).await;
    let _app = server
        .run(|b| _ = b.include(handler.on(Server::jobs().ack_wait(ms(1500)))))
        .await;
    server.settled(3).await;
    assert_eq!(handler.ids(), [0, 1, 2]);
}

#[tokio::test]
async fn a_handler_that_blocks_its_thread_keeps_its_lease() {
    let server = Server::with_jobs().await;
    let [blocker, replica] = [(); 2].map(|()| Scripted::default());
    let source = Server::jobs().ack_wait(ms(1500));
    let app = server
        .run(|b| _ = b.include(blocker.on(source.clone())))
        .await;
    server.send("jobs", 1, &[Block(4500)]).await;
    blocker.wait_for(1).await;
    let _other = server.run(|b| _ = b.include(replica.on(source))).await;

    assert_mentions(cause(&app, "blocked").await, &["message 1 on `jobs`"]);
    assert_eq!(app.health().subscriptions[0].status, Status::Stalled);
    assert_eq!(server.settled(1).await.delivered.consumer_sequence, 1);
    assert_eq!((blocker.count(), replica.count()), (1, 0));
    health(&app, |it| it.status == Status::Idle).await;
}

#[tokio::test]
async fn a_blocked_call_times_out_and_its_late_outcome_is_ignored() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    let app = server
        .run(|b| {
            _ = b
                .include(handler.on(Server::jobs()))
                .timeout(ms(300))
                .backoff(ms(10))
        })
        .await;
    server.send("jobs", 1, &[BlockAtGate, Ack]).await;

    server.settled(1).await;
    assert_eq!(handler.calls(), [(1, 1), (1, 2)]);
    handler.open_gate();
    let health = health(&app, |it| it.status == Status::Idle).await;
    assert_eq!((health.counts.crashes, health.counts.acked), (1, 1));
}

#[tokio::test]
async fn with_no_worker_free_for_one_ack_wait_the_queue_goes_to_another_replica() {
    let server = Server::with_jobs().await;
    let [stuck, replica] = [(); 2].map(|()| Scripted::default());
    let source = Server::jobs().ack_wait(ms(1500));
    server.send("jobs", 0, &[Gate]).await;
    server.send_all("jobs", 1..10, &[]).await;
    let app = server
        .run(|b| _ = b.include(stuck.on(source.clone())))
        .await;
    health(&app, |it| it.queued > 0).await;
    let _other = server.run(|b| _ = b.include(replica.on(source))).await;

    replica.wait_for(9).await;
    stuck.open_gate();
    server.settled(10).await;
    assert_eq!((stuck.ids(), replica.count()), (vec![0], 9));
}

#[tokio::test]
async fn replicas_share_a_backlog_with_no_repeats() {
    let server = Server::with_jobs().await;
    server.send_all("jobs", 0..600, &[Sleep(10)]).await;
    let handlers = [(); 4].map(|()| Scripted::default());
    let starting = handlers
        .iter()
        .map(|handler| server.run(|b| _ = b.include(handler.on(Server::jobs()))));
    let _apps = futures_util::future::join_all(starting).await;
    server.settled(600).await;
    let mut ids: Vec<_> = handlers.iter().flat_map(Scripted::ids).collect();
    ids.sort();
    assert_eq!(ids, Vec::from_iter(0..600));
    assert!(handlers.iter().all(|handler| handler.count() > 60));
}

#[tokio::test]
async fn mailbox_bounds_what_is_taken_from_the_stream() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    server.send_all("jobs", 0..500, &[]).await;
    server.send_all("jobs", 500..1000, &[Gate]).await;
    let app = server
        .run(|b| _ = b.include(handler.on(Server::jobs())).workers(2).mailbox(5))
        .await;
    handler.wait_for(502).await;
    server
        .workers(|info| info.ack_floor.stream_sequence == 500 && info.num_waiting == 0)
        .await;
    assert!(
        server.workers(|_| true).await.num_ack_pending <= 7
            && app.health().subscriptions[0].queued <= 5
    );
    handler.open_gate();
    server.settled(1000).await;
}

#[tokio::test]
async fn large_messages_do_not_flood_the_connection() {
    let (server, handler) = (Server::with_jobs().await, Scripted::default());
    server.send_all("jobs", 0..3000, &[]).await;
    for id in 3000..3100 {
        let mut payload = callboard_tests::Job::bytes(id, &[]).to_vec();
        payload.resize(1_000_000, b' ');
        server.send_with("jobs", &[], payload).await;
    }
    let app = server
        .run(|b| _ = b.include(handler.on(Server::jobs())))
        .await;
    eventually(async || {
        (app.health().subscriptions[0].counts.acked == 3100)
            .then_some(())
            .ok_or("not all".into())
    })
    .await;
    assert_eq!(server.settled(3100).await.delivered.consumer_sequence, 3100);
}

/// Small messages reach the handler's thread in another way than large ones do.
#[tokio::test]
async fn core_messages_of_mixed_sizes_and_their_copies_come_whole_in_order_and_once() {
    let (server, handler) = (Server::start().await, Scripted::default());
    let app = server.run(|b| _ = b.include(handler.on("jobs"))).await;
    let payload = |id: u64| {
        let padding = vec![b' '; id as usize * 37 % 900];
        [&Job::bytes(id, &[RetryAfter(50), Ack])[..], &padding].concat()
    };
    let tags = |id: u64| Vec::from_iter((0..id % 3).map(|it| format!("é{id}-{it}")));
    for id in 0..600 {
        let mut headers = async_nats::HeaderMap::new();
        (tags(id).into_iter()).for_each(|tag| headers.append("Tag", tag));
        let sent = (server.client).publish_with_headers("jobs", headers, payload(id).into());
        sent.await.unwrap();
    }
    let seen = handler.wait_for(1200).await;
    app.shutdown().await.unwrap();

    assert_eq!(handler.count(), 1200);
    for attempt in [1, 2] {
        for (call, id) in seen.iter().filter(|it| it.attempt == attempt).zip(0..) {
            let headers = &call.message.headers;
            assert_eq!(call.message.payload, payload(id));
            assert_eq!(Vec::from_iter(headers.get_all("tag")), tags(id));
            let count = (attempt == 2).then_some("1");
            assert_eq!(headers.get_str(callboard::RETRY_COUNT_HEADER), count);
            assert_eq!(headers.iter().count(), tags(id).len() + count.iter().len());
        }
    }
}
