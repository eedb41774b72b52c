//! Calls that are made again in place while a dependency is away.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use callboard::{Mount, prelude::*, testing::TestApp};
use callboard_tests::{Server, eventually, health, ms};
use parking_lot::Mutex;

use crate::{engine, nats};

/// Fails while it `is_away`, and notes the number and the attempt of each success.
#[derive(Clone, Default)]
struct Client {
    is_away: Arc<AtomicBool>,
    done: Arc<Mutex<Vec<(u32, u32)>>>,
}

impl Client {
    fn away() -> Self {
        Self {
            is_away: Arc::new(true.into()),
            ..Self::default()
        }
    }

    fn call(&self, number: u32, attempt: u32) -> HandlerOutcome {
        if self.is_away.load(SeqCst) {
            return HandlerOutcome::unavailable("it is away");
        }
        self.done.lock().push((number, attempt));
        HandlerOutcome::ack()
    }

    fn app(&self) -> Engine<Self> {
        let this = self.clone();
        engine().on_startup(async |()| Ok::<_, String>(this))
    }
}

#[subscriber(Server::jobs())]
async fn one(number: &u32, client: State<Client>, ctx: &mut Context<'_>) -> HandlerOutcome {
    client.call(*number, ctx.attempt())
}

#[tokio::test]
async fn a_replica_that_is_no_longer_the_owner_stops_calling() {
    let keyed: fn(&mut Mount) = |it| _ = it.by_key();
    let partitioned: fn(&mut Mount) = |it| _ = it.by_key().partitions(1);
    for (tune, is_paused) in [
        (keyed, false),
        (keyed, true),
        (partitioned, false),
        (partitioned, true),
    ] {
        let (first, second) = (Client::away(), Client::default());
        let app = |client: &Client| client.app().with_broker(nats(), |b| tune(b.include(one)));
        let test = TestApp::start(app(&first)).await.unwrap();
        test.add_replica(app(&second)).await.unwrap();
        test.publish("jobs", &1).await;
        test.publish("jobs", &2).await;
        match is_paused {
            true => test
                .replica(0)
                .running()
                .subscription("one")
                .unwrap()
                .pause(),
            false => test.replica(0).disconnect(ms(30_000)).await,
        }
        test.advance(ms(60_000)).await;
        first.is_away.store(false, SeqCst);
        test.advance(ms(60_000)).await;
        let numbers = Vec::from_iter(second.done.lock().iter().map(|it| it.0));
        assert_eq!((numbers, first.done.lock().len()), (vec![1, 2], 0));
    }
}

#[tokio::test]
async fn a_batch_that_is_unavailable_for_each_message_keeps_its_attempt() {
    #[subscriber(Server::jobs())]
    async fn each(
        numbers: &[u32],
        client: State<Client>,
        ctx: &mut Context<'_>,
    ) -> Vec<HandlerOutcome> {
        numbers
            .iter()
            .map(|it| client.call(*it, ctx.attempt()))
            .collect()
    }
    let client = Client::away();
    let app = client
        .app()
        .with_broker(nats(), |b| _ = b.include(each).batch(2));
    let test = TestApp::start(app).await.unwrap();
    test.publish("jobs", &1).await;
    test.publish("jobs", &2).await;
    test.advance(ms(5000)).await;
    client.is_away.store(false, SeqCst);
    test.advance(ms(1000)).await;
    assert_eq!(*client.done.lock(), [(1, 1), (2, 1)]);
}

#[tokio::test]
async fn calls_that_block_do_not_add_up_to_a_timeout() {
    #[subscriber("jobs")]
    async fn blocking(number: &u32, client: State<Client>) -> HandlerOutcome {
        std::thread::sleep(ms(400));
        client.call(*number, 1)
    }
    let (client, broker) = (Client::away(), MemoryBroker::new());
    let app = client.app().with_broker(broker.clone(), |b| {
        b.include(blocking)
            .threads(1)
            .timeout(ms(12_000))
            .max_attempts(1);
    });
    let app = app.start().await.unwrap();
    broker.publish("jobs", "1").unwrap();
    health(&app, |it| {
        it.oldest_running > Some(ms(15_000)) || it.counts.timeouts > 0
    })
    .await;
    client.is_away.store(false, SeqCst);
    eventually(async || client.done.lock().pop().ok_or("no success".into())).await;
    assert_eq!(
        health(&app, |it| it.unsettled == 0).await.counts.timeouts,
        0
    );
}
