//! Finding the input that kills its replica, and sparing the others.

use std::cell::{Cell, RefCell};

use callboard::{Cause, prelude::*};
use callboard_tests::ms;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::{NAME, SECOND, Simulation, app};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Input {
    /// Its id, and how many milliseconds it takes.
    Good(u32, u64),
    /// Kills the replica after this many.
    Killer(u64),
    /// Asks for a retry, and kills then.
    LateKiller,
    /// Sets a reminder that kills.
    Remind,
}

thread_local! {
    static IS_DYING: Cell<bool> = const { Cell::new(false) };
    static ATTEMPTS: RefCell<Vec<u32>> = const { RefCell::new(Vec::new()) };
}

#[subscriber("jobs")]
async fn work(
    input: &Input,
    ctx: &mut Context<'_>,
    mut done: Entity<Vec<u32>>,
) -> Result<Option<Reply<()>>, HandlerOutcome> {
    let die = async |after| {
        sleep(ms(after)).await;
        IS_DYING.set(true);
        std::future::pending::<()>().await
    };
    match *input {
        Input::Good(id, takes) => {
            ATTEMPTS.with_borrow_mut(|it| it.push(ctx.attempt()));
            sleep(ms(takes)).await;
            done.push(id);
        }
        Input::Killer(after) => die(after).await,
        Input::LateKiller if ctx.attempt() == 1 => {
            return Err(HandlerOutcome::retry_after(SECOND * 20));
        }
        Input::LateKiller => die(0).await,
        Input::Remind => done.remind("kill", SECOND * 20, &Input::Killer(0)),
    }
    Ok(None)
}

async fn start(seed: u64) -> Simulation {
    Simulation::start(seed, move || {
        app(seed, |b| b.include(work).workers(8).max_attempts(2))
    })
    .await
}

impl Simulation {
    async fn kill_and_start(&self) {
        self.test.replicas()[0].kill().await;
        self.join().await;
    }

    /// Starts a replica after each death, until there is a letter. Returns the number of deaths.
    async fn outlast(&mut self) -> u32 {
        let mut deaths = 0;
        while self.test.dead_letters().is_empty() {
            self.pass(ms(50)).await;
            if IS_DYING.take() {
                deaths += 1;
                assert!(deaths < 12, "it still dies");
                self.kill_and_start().await;
            }
        }
        deaths
    }

    async fn send_good(&self, ids: std::ops::Range<u32>, takes: u64) {
        for id in ids {
            self.send(id % 5, &Input::Good(id, takes)).await;
        }
    }

    async fn assert_done(&mut self, count: u32) {
        self.pass(SECOND * 120).await;
        assert!(!IS_DYING.take());
        for key in 0..5 {
            let done = self.test.entity::<Vec<u32>>(NAME, &key).await.unwrap();
            assert_eq!(done, Some(Vec::from_iter((key..count).step_by(5))));
        }
        assert!(ATTEMPTS.take().iter().all(|it| *it == 1));
    }
}

#[tokio::test]
async fn an_input_or_a_reminder_that_kills_becomes_one_letter() {
    use Input::*;
    for (seed, sent, killer) in [
        (0, Killer(0), Killer(0)),
        (2, Killer(0), Killer(0)),
        (3, Killer(2500), Killer(2500)),
        (1, LateKiller, LateKiller),
        (5, Remind, Killer(0)),
        (6, Remind, Killer(0)),
    ] {
        let mut simulation = start(seed).await;
        simulation.send_good(0..15, 300).await;
        simulation.send(2, &sent).await;
        simulation.send_good(15..40, 300).await;
        let deaths = simulation.outlast().await;
        assert!((4..8).contains(&deaths), "{deaths} deaths");
        simulation.assert_done(40).await;
        let [letter] = &simulation.test.dead_letters()[..] else {
            panic!("not one letter")
        };
        assert_eq!(letter.cause, Cause::KilledProcess);
        assert_eq!(letter.message.payload, serde_json::to_vec(&killer).unwrap());

        let letters = simulation.test.running().dead_letters();
        let replay = letters.replay(Default::default(), Default::default());
        let report = simulation.test.run(replay.finished()).await;
        assert_eq!((report.failed, IS_DYING.take()), (1, false));
    }
}

#[tokio::test]
async fn ordinary_kills_make_no_letter_and_cost_no_attempt() {
    for seed in [0, 2, 3] {
        let mut simulation = start(seed).await;
        simulation.send_good(0..200, 300).await;
        for _ in 0..10 {
            while simulation.test.health().subscriptions[0].running == 0 {
                simulation.pass(ms(50)).await;
            }
            simulation.pass(ms(800)).await;
            simulation.kill_and_start().await;
        }
        simulation.assert_done(200).await;
        assert_eq!(simulation.test.dead_letters().len(), 0);
    }
}

#[tokio::test]
async fn calls_that_deploys_interrupt_are_no_suspects() {
    let mut simulation = start(0).await;
    simulation.send_good(0..5, 9000).await;
    simulation.kill_and_start().await;
    simulation.pass(SECOND * 8).await;
    for _ in 0..5 {
        assert_eq!(simulation.test.health().subscriptions[0].running, 5);
        let replica = simulation.test.replicas()[0];
        replica.restart((simulation.app)()).await.unwrap();
        simulation.pass(ms(100)).await;
    }
    simulation.assert_done(5).await;
}
