//! How partitions are shared, how many move, and how soon.

use std::time::Duration;

use callboard::prelude::*;
use callboard_tests::{Server, ms};

use super::{KEY, NAME, SECOND, Simulation, Upset, Upset::*, app, engine, nats, seeds};

#[subscriber("jobs")]
async fn echo(number: &u32) -> Reply<u32> {
    Reply(*number)
}

/// Upsets replicas that are at rest, and sends to `keys` keys, which must all be handled in time.
async fn assert_recovery(simulation: &mut Simulation, upset: Upset, keys: u32) {
    let before = simulation.owners();
    let replicas = simulation.test.replicas();
    let victim = *simulation.random.choice(&replicas).unwrap();
    let handled = simulation.test.subscription(NAME).len();
    let limit = if matches!(upset, Kill | Freeze) {
        SECOND * 10
    } else {
        SECOND
    };
    let deadline = simulation.test.now() + limit;
    let mut changed = victim.number();
    match upset {
        Join => changed = simulation.join().await.number(),
        Stop => victim.shutdown().await.unwrap(),
        Kill => victim.kill().await,
        _ => victim.freeze().await,
    }
    for key in 0..keys {
        simulation.send(key, &key).await;
    }
    let left = deadline.duration_since(simulation.test.now());
    simulation.pass(left.expect("a clean stop is quick")).await;
    let calls = simulation.test.subscription(NAME).len() - handled;
    assert_eq!(calls, keys as usize, "within {limit:?} of {upset:?}");

    let after = simulation.owners();
    let is_needless =
        |(old, new): &(&usize, &usize)| old != new && ![**old, **new].contains(&changed);
    let needless = before.iter().zip(&after).filter(is_needless).count();
    assert_eq!(
        needless, 0,
        "{upset:?} of {changed}: {before:?} became {after:?}"
    );
    if let Freeze = upset {
        simulation.test.replica(changed).thaw().await;
        simulation.pass(SECOND * 5).await;
        assert_eq!(simulation.test.subscription(NAME).len() - handled, calls);
    }
}

#[tokio::test]
async fn work_resumes_within_a_second_of_a_clean_stop_and_ten_of_a_kill() {
    for seed in seeds(12) {
        let mut simulation = Simulation::start(seed, move || app(seed, |b| b.include(echo))).await;
        for _ in 0..8 {
            let rest = ms(simulation.random.u64(1000..3000));
            simulation.pass(rest).await;
            let upset = match simulation.test.replicas().len() {
                1 => Join,
                _ => [Join, Join, Join, Stop, Kill, Freeze][simulation.random.usize(..6)],
            };
            assert_recovery(&mut simulation, upset, 24).await;
        }
    }
}

#[tokio::test]
#[ignore = "slow in a debug build"]
async fn fifty_replicas_share_1024_partitions() {
    let mut simulation = Simulation::start(0, || {
        engine().with_broker(nats(), |b| {
            let mount = b.include(echo).name(NAME).source(Server::jobs());
            (mount.by_header(KEY).partitions(1024)).reply_to(Destination::stream("done"));
        })
    })
    .await;
    for _ in 1..50 {
        simulation.join().await;
    }
    simulation.pass(SECOND * 3).await;
    for upset in [Join, Stop, Kill] {
        assert_recovery(&mut simulation, upset, 300).await;
    }
}

#[tokio::test]
async fn a_year_with_one_replica_takes_no_heartbeats() {
    let simulation = Simulation::start(3, || app(3, |b| b.include(echo))).await;
    simulation.join().await.kill().await;
    simulation.send(1, &1).await;
    // With a timer each second, this would not end.
    (simulation.test)
        .advance(Duration::from_secs(365 * 86_400))
        .await;
    simulation.send(1, &2).await;
    simulation.test.published("done").assert_payloads(&[1, 2]);
}
