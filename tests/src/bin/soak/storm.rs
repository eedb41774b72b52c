//! Works off a backlog while the service and the broker are killed.

use std::time::{Duration, Instant};

use callboard_tests::{PATIENCE, Process, ms};
use fastrand::Rng;
use tempfile::TempDir;
use tokio::time::sleep;

use crate::{
    Options, Result,
    books::{Books, Fate},
    broker::Broker,
    journal::Journal,
    service::Orders,
};

#[derive(Clone, Copy)]
enum Victim {
    Service,
    Broker,
}

/// Each strike with the number of messages handled before it, so that a seed means the same on a
/// machine of any speed.
fn plan(options: &Options, dice: &mut Rng) -> Vec<(u64, Victim)> {
    let mut victims = vec![Victim::Service; options.kills];
    victims.extend(vec![Victim::Broker; options.restarts]);
    let places = std::iter::repeat_with(|| dice.u64(..=options.messages / 10 * 9));
    let mut strikes: Vec<_> = places.zip(victims).collect();
    strikes.sort_by_key(|(place, _)| *place);
    strikes
}

struct Watch {
    journal: Journal,
    books: Books,
    last_progress: Instant,
}

impl Watch {
    /// Waits a little and enters what was handled. It is an error if the service has ended or
    /// stalled.
    async fn follow(&mut self, service: &mut Process, wait: Duration) -> Result<()> {
        sleep(wait).await;
        for (number, _) in self.journal.news()? {
            self.books.enter(number, Fate::Handled)?;
            self.last_progress = Instant::now();
        }
        let trouble = match service.ended() {
            Some(status) => format!("the service ended by itself ({status})"),
            None if self.last_progress.elapsed() > PATIENCE => {
                format!("the service has handled nothing for {PATIENCE:?}")
            }
            None => return Ok(()),
        };
        let lines = service.lines();
        let tail = lines[lines.len().saturating_sub(30)..].join("\n");
        let handled = self.books.accounted;
        Err(format!("{trouble}, after {handled} messages. Its log ends:\n{tail}").into())
    }
}

pub async fn run(broker: Broker, options: &Options) -> Result<()> {
    let (folder, mut dice) = (TempDir::new()?, Rng::with_seed(options.seed));
    let (mode, url) = broker.address();
    let orders = Orders {
        mode,
        url,
        folder: folder.path().into(),
        seed: options.seed,
    };
    broker.fill(options.messages, &mut dice).await?;

    let start = Instant::now();
    let mut watch = Watch {
        journal: Journal::open(folder.path(), Journal::HANDLED)?,
        books: Books::new(options.messages),
        last_progress: start,
    };
    let mut service = orders.start().await?;
    let mut floor = 0;
    for (place, victim) in plan(options, &mut dice) {
        // The service must recover from one strike by itself, before a kill can do it the favour.
        while watch.books.accounted < place.max(floor).min(options.messages / 20 * 19) {
            watch.follow(&mut service, ms(2)).await?;
        }
        match victim {
            Victim::Service => {
                drop(service);
                service = orders.start().await?;
            }
            Victim::Broker => broker.restart(),
        }
        watch.last_progress = Instant::now();
        watch.follow(&mut service, Duration::ZERO).await?;
        floor = watch.books.accounted + 1;
    }
    while broker.backlog().await != Some(0) {
        watch.follow(&mut service, ms(200)).await?;
    }
    watch.follow(&mut service, Duration::ZERO).await?;

    let mut books = watch.books;
    for letter in broker.letters().await {
        books.enter(serde_json::from_slice(&letter.payload)?, Fate::DeadLettered)?;
    }
    let Options {
        kills, restarts, ..
    } = options;
    let time = start.elapsed();
    println!("{books}; {kills} kills, {restarts} broker restarts, {time:.0?}");
    Ok(books.balance()?)
}
