//! Waiting is not failing.

use crate::{Scripted, Step::*, World, assert_mentions, ms};

pub async fn waits_raise_neither_the_backoff_nor_an_alarm<W: World>() {
    let handler = Scripted::default();
    let world = W::start(&handler, |_| {}).await;
    // Counted as failures, these would make the backoff outlast the test.
    let steps = [&[RetryAfter(1); 11][..], &[Fail, Ack]].concat();
    world.send(1, &steps).await;
    let health = world.until(|it| it.counts.acked == 1).await;
    let seen = handler.seen();
    assert!(seen[12].at - seen[11].at < ms(60_000));
    assert!(!health.causes.concat().contains("keeps failing"));
}

pub async fn max_failures_counts_only_failures<W: World>() {
    let handler = Scripted::default();
    let world = W::start(&handler, |mount| _ = mount.max_failures(2).backoff(ms(10))).await;
    let wait = RetryAfter(1);
    world.send(1, &[wait, wait, Panic, wait, Fail]).await;
    world.send(2, &[wait, wait, Fail, wait, Ack]).await;
    let is_done = |it: &callboard::Counts| it.dead_lettered == 1 && it.acked == 1;
    world.until(|it| is_done(&it.counts)).await;
    let letter = world.letters().await.remove(0);
    let facts = ["cause", "error", "attempts"].map(|name| letter.fact(name));
    assert_eq!(facts, ["max-failures", "scripted failure", "5"]);
}

pub async fn give_up_after_ends_the_waiting_and_keeps_the_last_error<W: World>() {
    let handler = Scripted::default();
    let age = ms(3000);
    let world = W::start(&handler, |mount| {
        _ = mount.give_up_after(age).backoff(ms(10))
    })
    .await;
    world.send(1, &[Fail, RetryAfter(200)]).await;
    world.until(|it| it.counts.dead_lettered == 1).await;
    let letter = world.letters().await.remove(0);
    assert_eq!(letter.fact("cause"), "too-old");
    assert_mentions(
        letter.fact("error"),
        &["only asked for a retry", "scripted failure"],
    );
}
