//! What a blocked thread costs, in the worlds that have threads.

use crate::{Scripted, Step::*, World, assert_mentions, cause, ms};

/// Seven calls wait, and then an eighth blocks their thread. Returns once they have started again.
async fn block_amid_seven<W: World>(world: &W, handler: &Scripted) {
    for id in 0..7 {
        world.send(id, &[Gate]).await;
    }
    handler.wait_for(7).await;
    world.send(7, &[BlockAtGate]).await;
    let seen = handler.wait_for(15).await;
    assert_mentions(
        cause(world.app(), "was replaced").await,
        &[&seen[7].message.label()],
    );
    assert!(world.app().health().is_live());
}

pub async fn only_the_call_that_blocks_spends_an_attempt<W: World>() {
    let handler = Scripted::default();
    let world = W::start(&handler, |it| {
        _ = it.workers(8).max_attempts(1).timeout(ms(8000))
    })
    .await;
    block_amid_seven(&world, &handler).await;
    world.until(|it| it.counts.dead_lettered == 1).await;
    handler.open_gate();
    let health = world
        .until(|it| it.counts.acked == 7 && it.causes.is_empty())
        .await;
    assert_eq!((health.counts.timeouts, handler.count()), (1, 15));
    assert_eq!(
        world.letters().await[0].payload,
        handler.seen()[7].message.payload
    );
}

pub async fn a_call_that_blocks_for_less_than_its_timeout_still_counts<W: World>() {
    let handler = Scripted::default();
    let world = W::start(&handler, |it| _ = it.workers(8)).await;
    block_amid_seven(&world, &handler).await;
    handler.open_gate();
    let health = world
        .until(|it| it.counts.acked == 8 && it.causes.is_empty())
        .await;
    assert_eq!((health.counts.failures, handler.count()), (0, 15));
    assert!(handler.calls().iter().all(|(_, attempt)| *attempt == 1));
}
