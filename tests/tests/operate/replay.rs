//! What a replay promises when it is interrupted, doubled, paced or run in a live service.

use std::{
    num::NonZero,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use callboard::{LetterError, ReplayOptions, Selection, prelude::*};
use callboard_tests::{Job, Scripted, Server, Step, assert_mentions, health, ms};
use test_brokers::Nats;

use crate::{
    shop::{Shop, order},
    stores::{jetstream, pulsar},
};

/// Kills a replay during its second letter, while another is refused.
async fn killed_beside_another(shop: Shop, send: impl AsyncFn(String)) {
    for id in 1..=3 {
        shop.bury(id as usize, send(order(id))).await;
    }
    let mut first = shop.fixed().with("HANGS_ON", "2").spawn("dead replay");
    first.line(&["billing 2 attempt 1"]).await;
    let second = shop.fixed().run("dead replay").await;
    assert_ne!(second.code, 0);
    assert_mentions(format!("{second:?}"), &["another replay"]);
    assert_eq!(second.calls().len(), 0);
    assert_mentions(
        shop.run("dead purge --yes").await.exits(1).err,
        &["another replay"],
    );
    first.signal("KILL");
    first.exit().await;
    assert_eq!(shop.payloads("").await, [order(2), order(3)]);
    assert_eq!(
        shop.fixed().run("dead replay").await.exits(0).calls().len(),
        2
    );
}

#[tokio::test]
async fn a_killed_replay_loses_nothing_in_a_stream() {
    let (server, shop) = jetstream().await;
    killed_beside_another(shop, async |it| server.send_with("orders", &[], it).await).await;
}

#[tokio::test]
async fn a_killed_replay_loses_nothing_in_the_state_folder() {
    let server = Server::on(Nats::without_jetstream()).await;
    killed_beside_another(Shop::on(&server), async |it| {
        server.send_with("orders", &[], it).await
    })
    .await;
}

#[tokio::test]
async fn a_killed_replay_loses_nothing_in_a_topic() {
    let (topic, shop) = pulsar();
    killed_beside_another(shop, async |it| topic.send_with(&[], it).await).await;
}

#[tokio::test]
async fn replays_that_start_together_run_each_letter_once_and_take_no_new_message() {
    let (server, shop) = jetstream().await;
    shop.bury(200, server.send_all("orders", 0..200, &[])).await;
    server.send("orders", 200, &[]).await;
    let fixed = shop.fixed();
    let runs =
        futures_util::future::join_all((0..3).map(|_| fixed.run("dead replay -s billing"))).await;
    let id = |call: &str| call.split(' ').nth(1).unwrap().parse().unwrap();
    let mut ids: Vec<u64> = runs.iter().flat_map(|it| it.calls()).map(id).collect();
    ids.sort();
    assert_eq!(ids, Vec::from_iter(0..200));
    assert_eq!(shop.export("").await.len(), 0);
}

#[tokio::test]
async fn two_signals_end_a_replay_whose_handler_hangs_and_its_letter_stays() {
    let (server, shop) = jetstream().await;
    shop.bury(1, server.send_with("orders", &[], order(1)))
        .await;
    let mut replay = shop.fixed().with("HANGS_ON", "1").spawn("dead replay");
    replay.line(&["billing 1"]).await;
    replay.signal("INT");
    replay.line(&["Waiting for running calls"]).await;
    replay.signal("INT");
    assert_eq!(replay.exit().await.code(), Some(3));
    replay.line(&["Stopped early"]).await;
    assert_eq!(shop.payloads("").await, [order(1)]);
}

/// Rejects everything until it is mended, and then follows the script.
#[derive(Clone, Default)]
pub struct Mendable {
    pub is_mended: Arc<AtomicBool>,
    pub script: Scripted,
}

impl Handle<Job> for Mendable {
    async fn handle(&self, job: &Job, _: &(), ctx: &mut Context<'_>) -> Result<(), HandlerOutcome> {
        match self.is_mended.load(Relaxed) {
            true => self.script.handle(job, &(), ctx).await,
            false => Err(HandlerOutcome::reject("broken")),
        }
    }
}

/// A live app with a mended handler, and a letter for each script.
pub async fn with_letters(
    engine: Engine,
    scripts: &[&[Step]],
) -> (RunningApp, MemoryBroker, Scripted) {
    let (broker, handler) = (MemoryBroker::new(), Mendable::default());
    let app = engine.with_broker(broker.clone(), |b| {
        let mount = b.include(subscriber("jobs", handler.clone()).build());
        mount.name("jobs").max_attempts(3).backoff(ms(1));
    });
    let app = app.start().await.unwrap();
    for (id, steps) in (0..).zip(scripts) {
        broker.publish("jobs", Job::bytes(id, steps)).unwrap();
    }
    health(&app, |it| it.counts.dead_lettered == scripts.len() as u64).await;
    handler.is_mended.store(true, Relaxed);
    (app, broker, handler.script)
}

pub fn engine() -> Engine {
    Engine::new(AppInfo::new("test", "1"))
}

#[tokio::test]
async fn each_letter_gets_its_attempts_afresh_and_only_an_ack_removes_it() {
    let scripts: [&[_]; 4] = [
        &[Step::Fail, Step::Panic, Step::Ack],
        &[Step::Panic],
        &[Step::Drop],
        &[],
    ];
    let (app, broker, handler) = with_letters(engine(), &scripts).await;
    let replay = app
        .dead_letters()
        .replay(Selection::default(), ReplayOptions::default());
    let report = replay.finished().await;
    assert_eq!(
        (report.succeeded, report.failed, &report.stopped),
        (2, 2, &None)
    );
    assert_mentions(
        format!("{:?}", report.failures),
        &["scripted panic", "dropped it"],
    );
    assert_eq!(
        handler.calls(),
        [
            (0, 1),
            (0, 2),
            (0, 3),
            (1, 1),
            (1, 2),
            (1, 3),
            (2, 1),
            (3, 1)
        ]
    );
    let kept: Vec<_> = broker
        .dead_letters()
        .into_iter()
        .map(|it| it.error)
        .collect();
    assert_eq!(kept, ["broken", "broken"]);
}

#[tokio::test]
async fn old_letters_that_still_fail_keep_no_replay_from_those_behind_them() {
    let mut scripts = vec![&[Step::Reject][..]; 29];
    scripts.extend([&[][..]; 60]);
    let (app, broker, _) = with_letters(engine(), &scripts).await;
    let replay = async |after| {
        let selection = Selection {
            after,
            ..Selection::default()
        };
        app.dead_letters()
            .replay(selection, ReplayOptions::default())
            .finished()
            .await
    };
    let first = replay(None).await;
    assert_eq!(
        (first.total, first.succeeded, first.failed),
        (Some(89), 0, 25)
    );
    let rest = replay(first.continue_after).await;
    assert_eq!((rest.total, rest.succeeded, rest.failed), (Some(64), 60, 4));
    assert_eq!((rest.stopped, rest.continue_after), (None, None));
    assert_eq!(broker.dead_letters().len(), 29);
}

#[tokio::test]
async fn a_rate_spaces_the_letters() {
    let (app, _, handler) = with_letters(engine(), &[&[] as &[_]; 5]).await;
    let options = ReplayOptions {
        rate: NonZero::new(10),
        ..ReplayOptions::default()
    };
    let start = tokio::time::Instant::now();
    app.dead_letters()
        .replay(Selection::default(), options)
        .finished()
        .await;
    assert!(handler.seen()[4].at - start >= ms(350));
}

#[tokio::test]
async fn so_does_a_rate_that_an_operator_has_set() {
    let (app, _, handler) = with_letters(engine(), &[&[] as &[_]; 5]).await;
    app.subscription("jobs")
        .unwrap()
        .set_rate_limit(10, ms(1000))
        .unwrap();
    let start = tokio::time::Instant::now();
    let replay = app
        .dead_letters()
        .replay(Selection::default(), ReplayOptions::default());
    replay.finished().await;
    assert!(handler.seen()[4].at - start >= ms(350));
}

#[tokio::test]
async fn a_purge_that_is_refused_deletes_nothing() {
    let (app, broker, handler) = with_letters(engine(), &[&[Step::Gate]]).await;
    let audit = |b: &mut Mounts| _ = b.include(Scripted::default().on("audit")).name("audit");
    app.mount(audit).await.unwrap();
    broker
        .publish("audit", Job::bytes(0, &[Step::Reject]))
        .unwrap();
    health(&app, |it| {
        it.name == "audit" && it.counts.dead_lettered == 1
    })
    .await;
    let (letters, subscription) = (app.dead_letters(), Some("jobs".to_owned()));
    let jobs = Selection {
        subscription,
        ..Selection::default()
    };
    let _replay = letters.replay(jobs, ReplayOptions::default());
    handler.wait_for(1).await;
    let purged = letters.purge(Selection::default()).await;
    assert!(matches!(purged, Err(LetterError::Busy(_))));
    assert_eq!(broker.dead_letters().len(), 2);
}

#[tokio::test]
async fn a_replay_that_is_stopped_finishes_its_running_call_while_the_service_goes_on() {
    let (app, broker, handler) = with_letters(engine(), &[&[Step::Gate], &[]]).await;
    let letters = app.dead_letters();
    let replay = letters.replay(Selection::default(), ReplayOptions::default());
    handler.wait_for(1).await;
    broker.publish("jobs", Job::bytes(9, &[])).unwrap();
    health(&app, |it| it.counts.acked == 1).await;
    assert!(matches!(
        letters.purge(Selection::default()).await,
        Err(LetterError::Busy(_))
    ));
    replay.stop();
    handler.open_gate();
    let report = replay.finished().await;
    assert_eq!(
        (report.succeeded, report.stopped.unwrap()),
        (1, "it was told to stop".into())
    );
    assert_eq!(
        (handler.ids(), broker.dead_letters().len()),
        (vec![0, 9], 1)
    );
}

#[tokio::test]
async fn shutdown_ends_a_replay_and_later_requests_fail() {
    let (app, broker, handler) = with_letters(engine(), &[&[Step::Hang]]).await;
    let letters = app.dead_letters();
    let replay = letters.replay(Selection::default(), ReplayOptions::default());
    handler.wait_for(1).await;
    app.shutdown().await.unwrap();
    assert_eq!(
        replay.finished().await.stopped.unwrap(),
        "the app has stopped"
    );
    assert_eq!(broker.dead_letters().len(), 1);
    assert_mentions(
        letters.count(Selection::default()).await.unwrap_err(),
        &["has stopped"],
    );
}

#[tokio::test]
async fn a_listing_can_begin_on_any_thread() {
    let (app, ..) = with_letters(engine(), &[&[]]).await;
    let letters = app.dead_letters();
    let listing = std::thread::spawn(move || letters.list(Selection::default()));
    let mut listing = listing.join().unwrap();
    assert_eq!(listing.recv().await.unwrap().unwrap().error, "broken");
    for _ in 0..2 {
        assert!(listing.recv().await.unwrap().is_none());
    }
}

#[subscriber(Server::jobs())]
async fn answer(
    job: &Job,
    State(is_mended): State<Arc<AtomicBool>>,
) -> Result<Reply<u64>, HandlerOutcome> {
    is_mended
        .load(Relaxed)
        .then_some(Reply(job.id))
        .ok_or(HandlerOutcome::reject("broken"))
}

#[tokio::test]
async fn a_letter_stays_until_its_reply_is_confirmed() {
    let (server, is_mended) = (Server::with_jobs().await, Arc::<AtomicBool>::default());
    server.add_stream("ANSWERS", "answers").await;
    let state = is_mended.clone();
    let app = server.engine().on_startup(async |()| Ok::<_, &str>(state));
    let app = app.with_broker(NatsBroker::new(server.url()), |b| {
        _ = b.include(answer).reply_to("answers")
    });
    let app = app.start().await.unwrap();
    server.send("jobs", 7, &[]).await;
    server.letters(Server::DEFAULT_STORE, 1).await;
    is_mended.store(true, Relaxed);
    let replay = async || {
        app.dead_letters()
            .replay(Selection::default(), ReplayOptions::default())
            .finished()
            .await
    };

    server.jetstream.delete_stream("ANSWERS").await.unwrap();
    assert_mentions(
        &replay().await.failures[0].1,
        &["its reply was not published"],
    );
    server.add_stream("ANSWERS", "answers").await;
    assert_eq!(replay().await.succeeded, 1);
    assert_eq!(server.stored("ANSWERS").await[0].payload, "7");
    assert_eq!(server.stored(Server::DEFAULT_STORE).await.len(), 0);
}

#[subscriber("jobs")]
async fn evens(jobs: &[Job], State(is_mended): State<Arc<AtomicBool>>) -> Vec<HandlerOutcome> {
    let outcome = |job: &Job| match is_mended.load(Relaxed) && job.id.is_multiple_of(2) {
        true => HandlerOutcome::ack(),
        false => HandlerOutcome::reject("odd"),
    };
    jobs.iter().map(outcome).collect()
}

#[tokio::test]
async fn each_letter_of_a_batch_has_its_own_fate() {
    let (broker, is_mended) = (MemoryBroker::new(), Arc::<AtomicBool>::default());
    let state = is_mended.clone();
    let app = engine().on_startup(async |()| Ok::<_, &str>(state));
    let app = app.with_broker(broker.clone(), |b| _ = b.include(evens).batch(8).workers(3));
    let app = app.start().await.unwrap();
    (0..100).for_each(|id| broker.publish("jobs", Job::bytes(id, &[])).unwrap());
    health(&app, |it| it.counts.dead_lettered == 100).await;
    is_mended.store(true, Relaxed);
    let options = ReplayOptions {
        max_failures: NonZero::<u64>::MAX,
        ..ReplayOptions::default()
    };
    let report = app
        .dead_letters()
        .replay(Selection::default(), options)
        .finished()
        .await;
    assert_eq!((report.succeeded, report.failed), (50, 50));
    let id = |it: &callboard::DeadLetter| {
        serde_json::from_slice::<Job>(&it.message.payload)
            .unwrap()
            .id
    };
    let mut kept: Vec<_> = broker.dead_letters().iter().map(id).collect();
    kept.sort();
    assert_eq!(kept, Vec::from_iter((1..100).step_by(2)));
}
