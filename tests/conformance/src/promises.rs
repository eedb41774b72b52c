//! What every broker promises.

use callboard::Status;

use crate::{Job, Scripted, Seen, Step::*, World, assert_mentions, ms};

async fn plain<W: World>() -> (W, Scripted) {
    let handler = Scripted::default();
    (W::start(&handler, |_| {}).await, handler)
}

fn of(handler: &Scripted, id: u64) -> Vec<Seen> {
    handler
        .seen()
        .into_iter()
        .filter(|seen| seen.id == id)
        .collect()
}

pub async fn messages_are_handled_once_and_in_order<W: World>() {
    let (world, handler) = plain::<W>().await;
    for id in 0..200 {
        world.send(id, &[]).await;
    }
    world.until(|it| it.counts.acked == 200).await;
    world.shutdown().await;
    assert_eq!(handler.calls(), Vec::from_iter((0..200).map(|id| (id, 1))));
}

pub async fn the_handler_sees_subject_headers_and_payload<W: World>() {
    let (world, handler) = plain::<W>().await;
    let payload = Job::bytes(1, &[RetryAfter(1), Ack]);
    world
        .publish(&[("Tenant-Id", "acme")], payload.clone())
        .await;
    world.until(|it| it.counts.acked == 1).await;
    assert_eq!(handler.calls(), [(1, 1), (1, 2)]);
    for Seen { message, .. } in handler.seen() {
        assert_eq!(
            (&*message.subject, &message.payload),
            (&*world.subject(), &payload)
        );
        assert_eq!(message.headers.get_str("tenant-id"), Some("acme"));
        assert!(message.headers.iter().any(|(name, _)| name == "Tenant-Id"));
    }
}

pub async fn retry_after_brings_a_message_back_no_sooner<W: World>() {
    let (world, handler) = plain::<W>().await;
    world
        .send(1, &[RetryAfter(200), RetryAfter(400), Ack])
        .await;
    let health = world.until(|it| it.counts.acked == 1).await;
    assert_eq!(handler.calls(), [(1, 1), (1, 2), (1, 3)]);
    let seen = handler.seen();
    assert!(seen[1].at - seen[0].at >= ms(200) && seen[2].at - seen[1].at >= ms(400));
    assert_eq!((health.counts.retried, health.counts.failures), (2, 0));
}

pub async fn a_waiting_retry_holds_up_nothing<W: World>() {
    let (world, handler) = plain::<W>().await;
    for id in 0..50 {
        world.send(id, &[RetryAfter(3_600_000)]).await;
    }
    world.send(50, &[]).await;
    world.until(|it| it.counts.acked == 1).await;
    assert_eq!(handler.ids(), Vec::from_iter(0..=50));
}

pub async fn retry_and_failure_wait_for_the_backoff<W: World>() {
    let (world, handler) = plain::<W>().await;
    world.send(1, &[Retry, Fail, Ack]).await;
    let health = world.until(|it| it.counts.acked == 1).await;
    let seen = handler.seen();
    // One second and then two, less jitter.
    assert!(seen[1].at - seen[0].at >= ms(750) && seen[2].at - seen[1].at >= ms(1500));
    assert_eq!((seen.len(), health.counts.failures), (3, 1));
}

pub async fn a_panic_costs_one_attempt_and_nothing_else<W: World>() {
    let (world, handler) = plain::<W>().await;
    world.send(0, &[Gate]).await;
    world.send(1, &[Panic, Ack]).await;
    world.send(2, &[PanicLater, Ack]).await;
    for id in 3..10 {
        world.send(id, &[]).await;
    }
    handler.open_gate();
    let health = world.until(|it| it.counts.acked == 10).await;
    let (firsts, mut seconds): (Vec<_>, Vec<_>) = handler
        .calls()
        .into_iter()
        .partition(|(_, attempt)| *attempt == 1);
    seconds.sort();
    assert_eq!(firsts, Vec::from_iter((0..10).map(|id| (id, 1))));
    assert_eq!(seconds, [(1, 2), (2, 2)]);
    assert_eq!((health.counts.crashes, health.counts.restarts), (2, 0));
}

pub async fn a_hung_call_is_cancelled_and_its_worker_freed<W: World>() {
    let handler = Scripted::default();
    let world = W::start(&handler, |mount| _ = mount.timeout(ms(300)).backoff(ms(10))).await;
    world.send(1, &[Hang, Ack]).await;
    world.send(2, &[]).await;
    world.until(|it| it.counts.acked == 2).await;
    let health = world.until(|_| true).await;
    assert_eq!((of(&handler, 1).len(), of(&handler, 2).len()), (2, 1));
    assert!(handler.seen()[1].at - handler.seen()[0].at >= ms(300));
    assert_eq!((health.counts.crashes, health.running), (1, 0));
}

pub async fn the_cap_ends_in_one_dead_letter<W: World>() {
    let handler = Scripted::default();
    let world = W::start(&handler, |mount| _ = mount.max_attempts(3).backoff(ms(10))).await;
    let payload = Job::bytes(1, &[RetryAfter(10), Panic, Fail]);
    world
        .publish(&[("Tenant-Id", "acme")], payload.clone())
        .await;
    world.until(|it| it.counts.dead_lettered == 1).await;
    world.shutdown().await;
    assert_eq!(handler.calls(), [(1, 1), (1, 2), (1, 3)]);
    let letters = world.letters().await;
    let [letter] = &letters[..] else {
        panic!("{} letters", letters.len())
    };
    assert_eq!(letter.payload, payload);
    assert_eq!(letter.headers.get_str("Tenant-Id"), Some("acme"));
    let facts =
        ["cause", "error", "handler", "attempts", "original-subject"].map(|name| letter.fact(name));
    assert_eq!(
        facts,
        [
            "max-attempts",
            "scripted failure",
            "jobs",
            "3",
            &world.subject()
        ]
    );
    let name = world.subject().rsplit('/').next().unwrap().to_owned();
    assert!(letter.fact("source").contains(&name) && letter.fact("time").ends_with('Z'));
}

pub async fn a_rejected_message_is_a_dead_letter_at_once<W: World>() {
    let (world, handler) = plain::<W>().await;
    world.send(1, &[Reject]).await;
    world.until(|it| it.counts.dead_lettered == 1).await;
    let letter = world.letters().await.remove(0);
    assert_eq!(
        (letter.fact("cause"), letter.fact("error")),
        ("rejected", "scripted rejection")
    );
    assert_eq!(handler.count(), 1);
}

pub async fn bad_input_is_a_dead_letter_that_names_the_cause<W: World>() {
    let (world, handler) = plain::<W>().await;
    let cases: [(Vec<u8>, &str); 7] = [
        (b"".into(), "empty"),
        (b"{\"id\": 1".into(), "EOF"),
        (b"{\"id\": \"one\"}".into(), "field `id`"),
        (
            b"{\"id\": 1, \"steps\": [\"Ack\", 7]}".into(),
            "field `steps[1]`",
        ),
        (b"{}".into(), "missing field `id`"),
        (b"\xff\xfe{\x00}\x00".into(), "not UTF-8"),
        (
            format!("{{\"id\": 1, \"steps\": {}", "[".repeat(100_000)).into(),
            "field `steps[0]`",
        ),
    ];
    for (payload, _) in &cases {
        world.publish(&[], payload.clone().into()).await;
    }
    world.send(9, &[]).await;
    world
        .until(|it| it.counts.dead_lettered == 7 && it.counts.acked == 1)
        .await;
    let letters = world.letters().await;
    assert_eq!((letters.len(), handler.ids()), (7, vec![9]));
    for (payload, reason) in cases {
        let letter = letters
            .iter()
            .find(|letter| letter.payload == payload)
            .unwrap();
        assert_eq!(letter.fact("cause"), "undecodable");
        assert_mentions(letter.fact("error"), &[reason]);
    }
}

pub async fn json_as_editors_save_it_is_read<W: World>() {
    let (world, handler) = plain::<W>().await;
    for text in [
        "\u{feff}{\"id\": 1}",
        "{\r\n\t\"id\": 2\r\n}\r\n",
        "{\"id\": 3, \"new\": [true]}\n",
    ] {
        world.publish(&[], text.into()).await;
    }
    world.until(|it| it.counts.acked == 3).await;
    assert_eq!(handler.ids(), [1, 2, 3]);
}

pub async fn a_dropped_message_is_counted_and_not_kept<W: World>() {
    let (world, handler) = plain::<W>().await;
    world.send(1, &[Drop]).await;
    world.until(|it| it.counts.discarded == 1).await;
    world.shutdown().await;
    assert_eq!((handler.count(), world.letters().await.len()), (1, 0));
}

pub async fn workers_is_the_number_of_calls_at_once<W: World>() {
    let handler = Scripted::default();
    let world = W::start(&handler, |mount| _ = mount.workers(8)).await;
    for id in 0..30 {
        world.send(id, &[Gate]).await;
    }
    world
        .until(|it| it.running >= 8 && it.queued > 0 && handler.count() >= 8)
        .await;
    assert_eq!(handler.count(), 8);
    handler.open_gate();
    world.until(|it| it.counts.acked == 30).await;
    assert_eq!(handler.count(), 30);
}

pub async fn the_longest_delay_just_waits<W: World>() {
    let (world, handler) = plain::<W>().await;
    world.send(1, &[RetryNever]).await;
    world.send(2, &[RetryAfter(300), Ack]).await;
    world.until(|it| it.counts.acked == 1).await;
    world.shutdown().await;
    assert_eq!(handler.ids(), [1, 2, 2]);
}

pub async fn a_paused_subscription_loses_nothing<W: World>() {
    let (world, handler) = plain::<W>().await;
    let tuner = world.app().subscription("jobs").unwrap();
    tuner.pause();
    for id in 0..20 {
        world.send(id, &[]).await;
    }
    world.until(|it| it.status == Status::Paused).await;
    assert_eq!(handler.count(), 0);
    tuner.resume();
    world.until(|it| it.counts.acked == 20).await;
    // What an open pull brought was handed back, and a cluster may deliver that after the rest.
    let mut ids = handler.ids();
    ids.sort_unstable();
    assert_eq!(ids, Vec::from_iter(0..20));
}

pub async fn shutdown_lets_a_running_call_finish<W: World>() {
    let (world, handler) = plain::<W>().await;
    world.send(1, &[AwaitStop]).await;
    world.until(|it| it.running == 1).await;
    world.shutdown().await;
    let health = world.app().health().subscriptions.remove(0);
    assert_eq!(
        (health.counts.acked, health.status, handler.count()),
        (1, Status::Stopping, 1)
    );
}
