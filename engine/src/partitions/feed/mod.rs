//! The loop that works on the partitions that this replica holds.

mod clock;
mod health;
mod owning;
mod reading;
mod tasks;
mod trials;
mod writing;

use std::{num::NonZeroU64, pin::pin, rc::Rc, time::Duration};

use callboard_core::{
    BrokerError, MAX_DELAY,
    broker::{
        Concern, DeadLetterStore, Dispatcher, Feed, Heard, Instruction, Membership, Offset,
        Settlement, Trial, Verdict,
    },
    settle::Capabilities,
};
use foldhash::HashMap;
use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture, stream, stream::LocalBoxStream};
use tokio::{
    task::{coop::consume_budget, unconstrained},
    time::{Instant, sleep},
};

use self::{
    health::Findings,
    reading::Lane,
    tasks::{Alarm, Task, Tasks, lend},
    trials::Trials,
};
use super::{
    Setup,
    letters::Letters,
    log::Writer,
    partition::Partition,
    progress::{MAX_PARTITIONS, partition_of},
    requests::{Answer, requests_channel},
    scan::{Chunk, Scan},
    shared::Shared,
};

/// How often it looks at health, and at what no event tells it of.
const TICK: Duration = Duration::from_secs(1);

pub(crate) struct PartitionFeed {
    setup: Setup,
    membership: Membership,
    requests: LocalBoxStream<'static, Heard>,
    letters: Rc<Letters>,
}

impl PartitionFeed {
    /// Also returns where its dead letters must go.
    pub(crate) async fn open(setup: Setup) -> Result<(Self, Rc<dyn DeadLetterStore>), BrokerError> {
        let layout = &setup.layout;
        let membership = Membership::join(
            layout.logs.clone(),
            &layout.name,
            &setup.replica,
            layout.partitions,
        );
        let membership = membership.await?;
        let requests = match setup.has_entities {
            true => {
                layout
                    .logs
                    .listen(&requests_channel(&layout.name), false)
                    .await?
            }
            false => stream::pending().boxed_local(),
        };
        let letters = Rc::new(Letters::new(setup.letters.clone()));
        let this = Self {
            setup,
            membership,
            requests,
            letters: letters.clone(),
        };
        Ok((this, letters))
    }
}

impl Feed for PartitionFeed {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            closing_time: Some(Duration::from_secs(3)),
            ..self.setup.capabilities
        }
    }

    fn run(self: Box<Self>, dispatcher: Dispatcher) -> LocalBoxFuture<'static, ()> {
        let shared = Rc::new(Shared::new(self.setup, dispatcher.intake().clone()));
        let (letters, intake) = (shared.setup.letters.clone(), shared.intake.clone());
        let partitions = 0..shared.setup.layout.partitions;
        let running = Running {
            slots: partitions.clone().map(|_| Slot::Free).collect(),
            // No receipt is 0, which a new delivery has.
            receipts: partitions
                .map(|it| u64::from(it + MAX_PARTITIONS))
                .collect(),
            lanes: Lane::all(&shared),
            shared,
            dispatcher,
            membership: self.membership,
            letters: self.letters,
            tasks: Tasks::default(),
            witnesses: HashMap::default(),
            retried: Vec::new(),
            trials: Trials::default(),
            findings: Findings::default(),
            marking: Marking::Due,
            turn: 0,
            is_stopping: false,
            is_closing: false,
        };
        let requests = self.requests;
        Box::pin(async move {
            let report = |cause| intake.report(Concern::LetterRetention, cause);
            tokio::select! {
                biased;
                () = running.run(requests) => {}
                never = letters.watch(&report) => match never {},
            }
        })
    }
}

struct Running {
    shared: Rc<Shared>,
    dispatcher: Dispatcher,
    membership: Membership,
    letters: Rc<Letters>,
    /// By partition.
    slots: Vec<Slot>,
    /// By partition, the first receipt of its next tenure.
    receipts: Vec<u64>,
    lanes: Vec<Lane>,
    tasks: Tasks,
    /// For a message whose partition is unknown, its receipts in the others that wait for its letter.
    witnesses: HashMap<u64, Vec<u64>>,
    /// The keys that the mailbox holds for a retry, which is for their partitions to do.
    retried: Vec<NonZeroU64>,
    trials: Trials,
    findings: Findings,
    marking: Marking,
    /// Which partition or lane gets the mailbox's room first.
    turn: usize,
    is_stopping: bool,
    is_closing: bool,
}

enum Slot {
    Free,
    /// Being claimed and restored, since then.
    Opening(Instant, #[allow(dead_code)] Task),
    Owned(Box<Owned>),
}

struct Owned {
    partition: Partition,
    /// `Err` while a task has it.
    writer: Result<Writer, Task>,
    writing_since: Instant,
    /// Whether deliveries wait for the commit which is being written.
    is_writing_notes: bool,
    /// Those that wait for the commit which is being written.
    answers: Vec<Answer>,
    sending: Option<Task>,
    /// In a row, the rounds of outputs of which none was confirmed.
    failed_rounds: u32,
    /// Whether its lane has been moved back far enough for it.
    is_reading: bool,
    /// Since when another replica may have had it, until a commit from after that has succeeded.
    doubted_since: Option<Instant>,
    /// While it leaves and its calls have ended, until when it sends its outputs.
    flush_until: Option<Instant>,
    /// The source has been told that it needs nothing through here.
    released: Offset,
    release_at: Instant,
    /// What to tell it after the next commit.
    floor: Option<Offset>,
}

impl Slot {
    #[inline]
    fn owned(&mut self) -> Option<&mut Owned> {
        match self {
            Self::Owned(owned) => Some(owned),
            _ => None,
        }
    }
}

/// See [`Layout::mark_begun`](super::Layout::mark_begun).
enum Marking {
    Due,
    Running(#[allow(dead_code)] Task),
    Done,
}

/// What a task ends with. The numbers are a partition's or a lane's.
enum Event {
    Opened(u32, Box<Owned>, Option<String>),
    /// `None` if another has claimed the log.
    Written(u32, Option<Writer>, Option<Offset>),
    Trimmed(u32, Writer),
    /// The outputs that were confirmed, and the failed rounds.
    Sent(u32, Vec<u64>, u32),
    Read(usize, Scan, Result<Chunk, BrokerError>),
    ReadAgain(usize, Scan, Result<Chunk, BrokerError>),
    Ended(usize, clock::End),
    Marked(bool),
    /// The suspect may run.
    Isolated(Box<Trial>),
    Nothing,
}

impl Running {
    async fn run(mut self, mut requests: LocalBoxStream<'static, Heard>) {
        let (mut timer, mut tick) = (pin!(sleep(TICK)), None);
        // A replica that is alone in its process rests, so that a test can skip a year.
        let rests = self.shared.setup.layout.logs.is_local();
        let mut has_news = true;
        loop {
            let (now, next) = (Instant::now(), None);
            let mut alarm = Alarm { now, next };
            self.follow_instructions();
            if tick.take_if(|it| *it <= now).is_some()
                || alarm.has_come(self.findings.next_change())
            {
                self.tick(now);
            }
            let mut owned = self.slots.iter_mut().filter_map(Slot::owned);
            if has_news || !rests || owned.any(|it| it.partition.progress.may_have_crowds()) {
                tick.get_or_insert(now + TICK);
            }
            alarm.has_come(tick);
            alarm.has_come(self.findings.next_change());
            self.follow_instructions();
            self.follow_leases(now);
            self.read(&mut alarm);
            self.follow_instructions();
            self.write(&mut alarm);
            if self.is_closing && self.slots.iter().all(|it| matches!(it, Slot::Free)) {
                return self.close().await;
            }
            timer.as_mut().reset(alarm.next.unwrap_or(now + MAX_DELAY));
            has_news = true;
            tokio::select! {
                biased;
                () = self.membership.changed() => self.findings.owners_may_differ = true,
                Some(event) = self.tasks.0.next() => event.into_iter().for_each(|it| self.take(it)),
                instruction = self.dispatcher.next_instruction(), if !self.is_closing => self.follow(instruction),
                Some(request) = requests.next() => self.serve(&request.payload),
                () = &mut timer => has_news = tick.is_none_or(|it| it > Instant::now()),
            }
            // All that is ready, so that the steps above are shared among them.
            while let Some(Some(event)) = self.tasks.0.next().now_or_never() {
                event.into_iter().for_each(|it| self.take(it));
            }
            for _ in 0..256 {
                match requests.next().now_or_never() {
                    Some(Some(request)) => self.serve(&request.payload),
                    _ => break,
                }
            }
            consume_budget().await;
        }
    }

    /// Lets the last answers leave, and says goodbye.
    async fn close(mut self) {
        self.lanes.clear();
        self.marking = Marking::Done;
        let answers = async { while self.tasks.0.next().await.is_some() {} };
        let answers = tokio::time::timeout(TICK, answers);
        let _ = tokio::join!(answers, self.membership.leave());
    }

    fn take(&mut self, event: Event) {
        match event {
            Event::Opened(number, owned, loss) => self.opened(number, owned, loss),
            Event::Written(number, writer, floor) => self.written(number, writer, floor),
            Event::Trimmed(number, writer) => {
                if let Some(owned) = self.slots[number as usize].owned() {
                    owned.writer = Ok(writer);
                }
            }
            Event::Sent(number, confirmed, failures) => self.sent(number, confirmed, failures),
            Event::Read(lane, scan, Ok(chunk)) => self.has_read(lane, scan, chunk),
            Event::ReadAgain(lane, scan, Ok(chunk)) => self.has_read_again(lane, scan, chunk),
            Event::Read(lane, _, Err(cause)) | Event::ReadAgain(lane, _, Err(cause)) => {
                self.lose_lane(lane, &cause)
            }
            Event::Ended(lane, end) => self.lanes[lane].clock.answered(end),
            Event::Marked(true) => self.marking = Marking::Done,
            Event::Marked(false) => self.marking = Marking::Due,
            Event::Isolated(trial) => self.isolated(trial),
            Event::Nothing => {}
        }
    }

    /// Takes every instruction that has come. What it asks the mailbox to hand back is back when
    /// this returns, so that a key's inputs are all in one place before any goes out again.
    fn follow_instructions(&mut self) {
        loop {
            while !self.is_closing && self.dispatcher.has_instructions() {
                let instruction = unconstrained(self.dispatcher.next_instruction()).now_or_never();
                instruction.into_iter().for_each(|it| self.follow(it));
            }
            if self.retried.is_empty() {
                self.take_back_followers();
                return;
            }
            self.shared.intake.take_keys(&self.retried, true);
            self.retried.clear();
        }
    }

    fn follow(&mut self, instruction: Instruction) {
        match instruction {
            Instruction::Settle(settlements) => {
                settlements.into_iter().for_each(|it| self.settle(it))
            }
            Instruction::Recheck => {}
            Instruction::StopIntake(_done) => self.is_stopping = true,
            Instruction::Close => (self.is_stopping, self.is_closing) = (true, true),
        }
        let is_willing = !self.is_stopping && !self.dispatcher.is_paused();
        self.findings.owners_may_differ |= self
            .membership
            .leases
            .set_willing(is_willing, Instant::now());
    }

    #[inline]
    fn settle(&mut self, settlement: Settlement) {
        let (delivery, mut letter) = (&settlement.delivery, None);
        if !matches!(settlement.verdict, Verdict::Ack | Verdict::Terminate) {
            self.trials.has_returned(delivery);
        }
        match settlement.verdict {
            Verdict::Retry(_) | Verdict::Redeliver(_) => self.retried.extend(delivery.key),
            Verdict::Terminate => {
                letter = self.letters.take_error(&delivery.message);
                for receipt in self.witnesses.remove(&delivery.receipt).unwrap_or_default() {
                    if let Some(owned) = self.slots[partition_of(receipt) as usize].owned() {
                        owned.partition.finish(receipt, Some(&delivery.message));
                    }
                }
            }
            Verdict::Ack | Verdict::HandBack => {}
        }
        if let Some(owned) = self.slots[partition_of(delivery.receipt) as usize].owned() {
            owned.partition.settle(settlement, letter.as_deref());
        }
    }
}
