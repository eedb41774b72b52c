//! Strikes with one fault after another while the traffic goes on, and balances the books.

use std::{
    collections::BTreeMap,
    ops::Range,
    time::{Duration, Instant},
};

use callboard_tests::{PATIENCE, ms};
use fastrand::Rng;
use tokio::time::sleep;

use crate::{
    Options, Result,
    bank::{self, Progress},
    books::{Books, Fate},
    broker::Broker,
    faults::{self, Fault},
    order::{Findings, Order},
    replica::Replica,
    traffic::Traffic,
};

const REPLICAS: usize = 3;

struct Storm<'a> {
    broker: &'a Broker,
    replicas: Vec<Replica>,
    traffic: Traffic,
    books: Books,
    /// Whether one replica works, and the others stand by.
    has_owner: bool,
    bank: Option<Progress>,
    /// Whether the position is in a log, so that the broker knows of no backlog.
    has_log: bool,
}

impl Storm<'_> {
    /// Waits a little and enters what was handled.
    async fn follow(&mut self, wait: Duration) -> Result<()> {
        sleep(wait).await;
        for replica in &mut self.replicas {
            if let Some(bank) = &mut self.bank {
                replica
                    .credited
                    .news()?
                    .iter()
                    .for_each(|it| bank.enter(it.0));
            }
            let numbers = replica.news()?;
            // A message can be handled before its receipt arrives.
            self.books.expect(self.traffic.offered());
            for number in numbers {
                self.books.enter(number, Fate::Handled)?;
            }
        }
        Ok(())
    }

    /// It is an error if this replica has handled nothing for too long, counted from `since` at most.
    fn check(&self, replica: &Replica, since: Instant) -> Result<()> {
        if replica.last_progress.max(since).elapsed() < PATIENCE {
            return Ok(());
        }
        let (handled, sent) = (self.books.accounted, self.traffic.confirmed());
        let error = self.traffic.error();
        let publisher = error.map(|error| format!(", and publishing fails with {error}"));
        Err(format!(
            "a replica has handled nothing for {PATIENCE:?}, after {handled} of {sent} messages{}. {}",
            publisher.unwrap_or_default(),
            replica.log(),
        )
        .into())
    }

    /// The replicas that should be working: all, or the last that did.
    fn working(&self) -> Range<usize> {
        let all = 0..self.replicas.len();
        let owner = all
            .clone()
            .max_by_key(|it| self.replicas[*it].last_progress);
        owner
            .filter(|_| self.has_owner)
            .map_or(all, |it| it..it + 1)
    }

    /// Follows until `is_done`. Each replica must work, since the others would hide one that is stuck.
    async fn follow_until(&mut self, is_done: impl Fn(&Self) -> bool) -> Result<()> {
        let since = Instant::now();
        while !is_done(self) {
            self.follow(ms(2)).await?;
            (self.replicas[self.working()].iter())
                .try_for_each(|replica| self.check(replica, since))?;
        }
        Ok(())
    }

    /// Strikes in the midst of a burst, and waits until the service has recovered by itself, before
    /// a kill can do it the favour. Returns how many messages were sent meanwhile.
    async fn strike(&mut self, fault: Fault, burst: u64, dice: &mut Rng) -> Result<u64> {
        // A count and not a time, so that a seed means the same on a machine of any speed.
        let place = self.books.accounted + burst * dice.u64(5..50) / 100;
        self.traffic.burst(burst);
        self.follow_until(|it| it.books.accounted >= place).await?;

        let before = self.traffic.confirmed();
        let victims = self.working();
        fault
            .strike(self.broker, &mut self.replicas[victims], dice)
            .await?;
        // An older message proves nothing: it may have been in the mailbox already.
        let fresh = Some(self.traffic.offered());
        self.follow_until(|it| {
            it.replicas[it.working()]
                .iter()
                .all(|replica| replica.newest >= fresh)
        })
        .await?;
        self.follow_bank(fresh).await?;
        Ok(self.traffic.confirmed() - before)
    }

    /// Follows until each account has been credited with `number` or a later one.
    async fn follow_bank(&mut self, number: Option<u64>) -> Result<()> {
        let (mut last, mut since) = (None, Instant::now());
        while let Some(reached) = self
            .bank
            .as_ref()
            .map(Progress::reached)
            .filter(|it| *it < number)
        {
            if std::mem::replace(&mut last, reached) != reached {
                since = Instant::now();
            } else if since.elapsed() > PATIENCE {
                let logs = Vec::from_iter(self.replicas.iter().map(Replica::log)).join("\n");
                return Err(format!(
                    "an account has stood at {reached:?} for {PATIENCE:?}. {logs}"
                )
                .into());
            }
            self.follow(ms(20)).await?;
        }
        Ok(())
    }

    /// The number of each dead letter.
    async fn letters(&self) -> Result<Vec<u64>> {
        let payloads = self.broker.letters().await;
        let numbers = payloads.iter().map(|it| serde_json::from_slice(it));
        Ok(numbers.collect::<serde_json::Result<_>>()?)
    }

    /// Sends the rest, and closes the books once the broker has nothing left to deliver. Also
    /// checks the order of keys.
    async fn finish(mut self, total: u64) -> Result<(Books, Findings)> {
        self.traffic.finish(total);
        self.follow_until(|it| it.traffic.is_finished()).await?;
        let (sent, since) = (self.traffic.confirmed(), Instant::now());
        if sent < total.max(self.traffic.offered()) {
            return Err(format!("the publisher ended after {sent} messages").into());
        }
        loop {
            let backlog = match self.has_log {
                true => Some(self.books.open_but(&self.letters().await?)),
                false => self.broker.backlog(sent).await,
            };
            if backlog == Some(0) {
                break;
            }
            self.follow(ms(200)).await?;
            // The last few messages need not reach every replica.
            if let Some(busiest) = self.replicas.iter().max_by_key(|it| it.last_progress) {
                let check = self.check(busiest, since);
                check.map_err(|error| format!("with a backlog of {backlog:?}, {error}"))?;
            }
        }
        self.follow(Duration::ZERO).await?;
        let mut order = Order::default();
        for replica in &self.replicas {
            order.0.extend(replica.order()?);
        }
        // Nothing may write to the dead letters while they are read.
        self.replicas.clear();
        let letters = self.letters().await?;
        for number in &letters {
            self.books.enter(*number, Fate::DeadLettered)?;
        }
        if self.bank.is_some() {
            println!("{}", bank::audit(self.broker, sent).await?);
        }
        Ok((self.books, order.check(letters.into_iter().collect())?))
    }
}

pub async fn run(broker: Broker, options: &Options) -> Result<()> {
    let (start, mut dice) = (Instant::now(), Rng::with_seed(options.seed));
    if options.bank {
        bank::prepare(&broker).await;
    }
    let mut replicas = Vec::new();
    for _ in 0..REPLICAS {
        replicas.push(Replica::start(&broker, options).await?);
    }
    let mut storm = Storm {
        broker: &broker,
        replicas,
        traffic: Traffic::start(broker.publisher(dice.fork())),
        books: Books::default(),
        bank: options.bank.then(Progress::default),
        has_owner: options.keyed && options.partitions.is_none(),
        has_log: options.partitions.is_some(),
    };

    let plan = faults::plan(&broker, options, &mut dice);
    let (mut struck, mut sent_meanwhile) = (BTreeMap::<Fault, usize>::new(), 0);
    for (index, &fault) in plan.iter().enumerate() {
        // An equal share for each fault to come, and one in reserve for the steady traffic.
        let unsent = options.messages.saturating_sub(storm.traffic.offered());
        let burst = unsent / (plan.len() - index + 1) as u64;
        let (time, place, name) = (start.elapsed(), index + 1, fault.name());
        let (count, duplicates) = (plan.len(), storm.books.duplicates);
        eprintln!("{time:.0?}: {duplicates} duplicates so far; fault {place} of {count}, {name}");
        sent_meanwhile += storm.strike(fault, burst, &mut dice).await?;
        *struck.entry(fault).or_default() += 1;
    }
    let (books, order) = storm.finish(options.messages).await?;

    println!("{books}; {:.0?}", start.elapsed());
    if options.keyed {
        println!("{order}");
    }
    println!("{sent_meanwhile} were sent during the faults and the recovery from them");
    for (fault, count) in struck {
        println!("{}: {count}", fault.name());
    }
    Ok(books.balance()?)
}
