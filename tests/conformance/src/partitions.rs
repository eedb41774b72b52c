//! What a mount with partitions promises to its replicas.

use std::{ops::Range, time::Duration};

use callboard::{Cause, Outcome, prelude::*, testing::Fault};
use futures_util::{FutureExt, future::LocalBoxFuture};
use serde::{Deserialize, Serialize};

use crate::{
    Site, ms,
    replicas::{NAME, Replicas},
};

const KEYS: u32 = 8;
const WAIT: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Task {
    /// Its key is this number's remainder.
    Echo(u32),
    Wait(u32),
    Reject,
}

#[subscriber("replaced")]
async fn work(task: &Task, ctx: &mut Context<'_>) -> Result<Reply<u32>, HandlerOutcome> {
    match *task {
        Task::Wait(_) if ctx.attempt() == 1 => Err(HandlerOutcome::retry_after(WAIT)),
        Task::Echo(number) | Task::Wait(number) => Ok(Reply(number)),
        Task::Reject => Err(HandlerOutcome::reject("as asked")),
    }
}

pub(crate) fn all<S: Site>(site: &S) -> Vec<LocalBoxFuture<'_, ()>> {
    vec![
        joins_and_clean_stops_repeat_nothing(site).boxed_local(),
        a_kill_loses_nothing_and_keeps_order(site).boxed_local(),
        a_waiting_retry_moves_with_its_partition_and_holds_only_its_key(site).boxed_local(),
        a_dead_letter_frees_its_key(site).boxed_local(),
    ]
}

async fn start(site: &impl Site, name: &str) -> Replicas {
    Replicas::start(site, name, |b| b.include(work).workers(4)).await
}

async fn send(replicas: &Replicas, numbers: Range<u32>) {
    for number in numbers {
        let key = (number % KEYS).to_string();
        replicas.send(Some(&key), &Task::Echo(number)).await;
    }
}

/// Waits for the replies to `0..count`, and asserts that each key's were first stored in order.
async fn assert_replies(replicas: &Replicas, count: u32) {
    let has_all = |replies: &Vec<u32>| (0..count).all(|it| replies.contains(&it));
    let replies = replicas.until(async || replicas.outputs(), has_all).await;
    let place = |number| replies.iter().position(|it| *it == number);
    assert!(
        (KEYS..count).all(|it| place(it - KEYS) < place(it)),
        "{replies:?}"
    );
}

async fn joins_and_clean_stops_repeat_nothing<S: Site>(site: &S) {
    let replicas = start(site, "clean").await;
    send(&replicas, 0..24).await;
    replicas.join().await;
    send(&replicas, 24..48).await;
    assert_replies(&replicas, 48).await;
    let calls = replicas.test.subscription(NAME);
    assert!(
        (0..2).all(|replica| calls.iter().any(|it| it.replica == replica)),
        "{calls}"
    );

    let stop = replicas.test.replica(0).shutdown();
    tokio::join!(stop, send(&replicas, 48..72)).0.unwrap();
    assert_replies(&replicas, 72).await;
    replicas.test.shutdown().await.unwrap();
    send(&replicas, 72..96).await;
    replicas.join().await;
    assert_replies(&replicas, 96).await;
    // A call is recorded after its reply.
    replicas.test.shutdown().await.unwrap();
    replicas.test.subscription(NAME).assert_called(96);
    replicas.stop().await;
}

async fn a_kill_loses_nothing_and_keeps_order<S: Site>(site: &S) {
    let replicas = start(site, "killed").await;
    let victim = replicas.join().await;
    for fault in [Fault::LostCommit, Fault::LostCommitReceipt].repeat(2) {
        replicas.test.inject(fault, ">");
    }
    send(&replicas, 0..24).await;
    victim.kill().await;
    send(&replicas, 24..48).await;
    assert_replies(&replicas, 48).await;
    replicas.until_shared().await;
    replicas.stop().await;
}

async fn a_waiting_retry_moves_with_its_partition_and_holds_only_its_key<S: Site>(site: &S) {
    let replicas = start(site, "waiting").await;
    replicas.send(Some("0"), &Task::Wait(0)).await;
    send(&replicas, 1..24).await;
    let calls = async || replicas.test.subscription(NAME);
    replicas.until(calls, |it| it.len() >= 22).await;
    replicas.test.shutdown().await.unwrap();
    replicas.join().await;
    assert_replies(&replicas, 24).await;

    replicas.test.shutdown().await.unwrap();
    let calls = calls().await;
    let tasks = calls.assert_called(25).payloads::<Task>();
    let of_it = calls.iter().zip(tasks).filter(|it| it.1 == Task::Wait(0));
    let [(first, _), (second, _)] = Vec::from_iter(of_it)[..] else {
        panic!("{calls}");
    };
    assert_eq!((second.attempt, &second.outcome), (2, &Outcome::Ack));
    // Due times are kept in whole milliseconds.
    assert!(second.at + ms(1) >= first.at + WAIT, "{calls}");
    replicas.stop().await;
}

async fn a_dead_letter_frees_its_key<S: Site>(site: &S) {
    let replicas = start(site, "letters").await;
    replicas.send(Some("0"), &Task::Reject).await;
    replicas.send(Some("0"), &"no task").await;
    send(&replicas, 0..1).await;
    assert_replies(&replicas, 1).await;
    let causes = replicas.test.dead_letters().into_iter().map(|it| it.cause);
    assert_eq!(
        Vec::from_iter(causes),
        [Cause::Rejected, Cause::Undecodable]
    );
    replicas.stop().await;
}
