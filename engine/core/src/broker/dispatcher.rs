use std::{num::NonZeroU64, sync::Arc, time::Duration};

use futures_util::future::LocalBoxFuture;
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

use super::{Concern, Deliveries, Delivery, Instruction, prefetch::Prefetch};
use crate::{Message, Packed, Position};

/// How much longer the broker can deliver a message, if its age is limited.
pub type TimeLeft = Arc<dyn Fn(&Message) -> Option<Duration> + Send + Sync>;

/// While it lives, no other subscription of the app starts a call.
pub trait Isolation {
    /// Whether no call runs in the whole app, and none waits in the subscription that has this.
    fn is_quiet(&self) -> bool;
}

/// What waits at the broker.
#[derive(Clone, Copy, Debug)]
pub struct Backlog {
    /// As the broker counts it.
    pub total: u64,
    /// The messages that this replica would get if it had room.
    pub available: u64,
}

/// Reads the backlog when health wants it.
pub type BacklogGauge = Arc<dyn Fn() -> Backlog + Send + Sync>;

/// Who works on one partition of a subscription.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct PartitionHealth {
    /// Its number, from 0.
    pub partition: u32,
    /// The replica that holds it, if one does.
    pub owner: Option<String>,
    /// Whether that is this one.
    pub is_here: bool,
    /// About how many of its messages are not done with, as its owner last said.
    pub lag: u64,
}

/// The receiving side of a subscription.
pub trait Intake: Send + Sync {
    /// Puts deliveries into the mailbox.
    fn deliver(&self, deliveries: Deliveries);

    /// What the subscription can take at present.
    fn demand(&self) -> Demand;

    /// How many overdue retries have been missed since the last call. They are fetched although
    /// the mailbox is full, since what fills it may be waiting for them.
    fn take_overdue(&self) -> usize {
        0
    }

    /// Tells health how many messages wait at the broker.
    fn set_backlog(&self, messages: u64) {
        self.set_backlog_gauge(Arc::new(move || Backlog {
            total: messages,
            available: messages,
        }));
    }

    /// Tells health where to read the backlog from now on.
    fn set_backlog_gauge(&self, _gauge: BacklogGauge) {}

    /// Whether it stands by or waits to be resumed, so that its messages are better off with other
    /// replicas.
    fn is_paused(&self) -> bool {
        false
    }

    /// While it is paused, hands back what is queued. The feed must have stopped the broker's
    /// deliveries first, or they would come straight back. Unless the feed `keeps_order` among
    /// them, messages stay that share a key with another one here.
    fn hand_back_queue(&self, _keeps_order: bool) {}

    /// Says that another replica now owns a partition, whose deliveries `is_lost` picks out. Those
    /// that have not started are handed back at once. Running calls finish.
    fn revoke(&self, _is_lost: &dyn Fn(&Delivery) -> bool) {}

    /// Hands back what is parked of these keys, and leaves their order to the feed. If they
    /// `are_retried`, the feed has had a retry's settlement for each, and the wait for that ends.
    fn take_keys(&self, _keys: &[NonZeroU64], _are_retried: bool) {}

    /// Lets keys go on whose retries will not come here. `is_gone` gets the position and the receipt
    /// of the delivery that asked for each. Nothing else ends such a wait, so a feed that drops a
    /// retry must say so.
    fn forget_retries(&self, _is_gone: &dyn Fn(Position, u64) -> bool) {}

    /// How often this replica has become the owner, where a feed
    /// [needs one](crate::settle::Capabilities::needs_owner). Each time, the feed must deliver what is
    /// unfinished before anything new, in order, and with the retries that are not yet due.
    fn takeovers(&self) -> u64 {
        0
    }

    /// Says that a paused feed holds nothing and the broker has its settlements, so that the next
    /// owner may begin.
    fn let_go(&self) {}

    /// Whether a keyed call that has timed out still blocks its thread, among those whose receipts
    /// `is_meant` picks out. Until it returns, no other replica should get its key.
    fn is_blocked(&self, _is_meant: &dyn Fn(u64) -> bool) -> bool {
        false
    }

    /// Tells health whether the broker gives every message to another replica.
    fn set_standing_by(&self, _stands_by: bool) {}

    /// Lets no call start from `until` on.
    fn set_lease(&self, _until: Option<Instant>) {}

    /// Tells health who works on each partition.
    fn set_partitions(&self, _partitions: Vec<PartitionHealth>) {}

    /// Replaces [`Capabilities::max_deliveries`](crate::settle::Capabilities::max_deliveries).
    fn set_max_deliveries(&self, _most: Option<u32>) {}

    /// Says how long the broker keeps messages, so that none is left to it for longer.
    fn set_time_left(&self, _time_left: TimeLeft) {}

    /// Holds back the app's other subscriptions, once no other is doing that.
    fn isolate(&self) -> LocalBoxFuture<'static, Option<Box<dyn Isolation>>> {
        Box::pin(async { None })
    }

    /// Counts a lost connection under a word for its cause.
    fn count_disconnect(&self, _cause: &'static str) {}

    /// Counts messages that came by another way than the rest of their key.
    fn count_order_breaks(&self, _messages: usize) {}

    /// Tells health what is wrong, or with `None` that it no longer is. Only the start and the
    /// end of a trouble are logged.
    fn report(&self, concern: Concern, cause: Option<String>);

    /// Takes over the pending copies of a replica that is stopping, all or none.
    fn adopt(&self, copies: Vec<(Duration, Packed)>) -> bool;

    /// Answers once every pending copy is on disk, and closes with no answer if they cannot be.
    fn flush(&self) -> oneshot::Receiver<()> {
        oneshot::channel().1
    }
}

/// What a subscription can take.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    /// Whether it wants nothing for now.
    pub paused: bool,
    /// Messages that can be in calls at once.
    pub workers: usize,
    /// How many messages may wait for a worker.
    pub max_queued: usize,
    /// How much memory unsettled messages may take.
    pub max_bytes: usize,
    /// Unsettled messages that need no worker, and so must not hold up others.
    pub set_aside: usize,
    /// Messages that wait for a worker, and calls that run.
    pub in_hand: usize,
}

/// A feed's end of its subscription. It keeps the count of what is out, and so knows how much more
/// to fetch.
pub struct Dispatcher {
    intake: Arc<dyn Intake>,
    instructions: mpsc::UnboundedReceiver<Instruction>,
    prefetch: Prefetch,
    unsettled: usize,
    typical_weight: usize,
    /// See [`stream_bytes`].
    unsettled_bytes: usize,
    overdue: usize,
    is_paused: bool,
    takeovers: u64,
    stopped: bool,
}

impl Dispatcher {
    /// Joins a feed to its subscription.
    pub fn new(
        intake: Arc<dyn Intake>,
        instructions: mpsc::UnboundedReceiver<Instruction>,
    ) -> Self {
        let prefetch = Prefetch::new(Instant::now());
        Self {
            intake,
            instructions,
            prefetch,
            unsettled: 0,
            typical_weight: 1,
            unsettled_bytes: 0,
            overdue: 0,
            is_paused: false,
            takeovers: 0,
            stopped: false,
        }
    }

    /// The subscription, for reports.
    pub fn intake(&self) -> &Arc<dyn Intake> {
        &self.intake
    }

    /// Puts deliveries into the mailbox.
    pub fn deliver(&mut self, deliveries: impl Into<Deliveries>) {
        let deliveries = deliveries.into();
        let Some(heaviest) = deliveries.typical_weight() else {
            return;
        };
        // It rises at once and falls slowly, since guessing low is what costs memory.
        self.typical_weight = heaviest.max(self.typical_weight - self.typical_weight / 4);
        self.unsettled += deliveries.len();
        self.unsettled_bytes += stream_bytes(deliveries.whole());
        self.overdue = self.overdue.saturating_sub(deliveries.len());
        self.intake.deliver(deliveries);
    }

    /// The next instruction. Safe to cancel.
    pub async fn next_instruction(&mut self) -> Instruction {
        let instruction = self.instructions.recv().await.unwrap_or(Instruction::Close);
        match &instruction {
            Instruction::Settle(settlements) => {
                self.unsettled = self.unsettled.saturating_sub(settlements.len());
                let bytes = stream_bytes(settlements.iter().map(|it| &it.delivery));
                self.unsettled_bytes = match self.unsettled {
                    0 => 0,
                    _ => self.unsettled_bytes.saturating_sub(bytes),
                };
                let handled = settlements
                    .iter()
                    .filter(|s| s.verdict != super::Verdict::HandBack);
                self.prefetch.settled(handled.count(), Instant::now());
            }
            Instruction::StopIntake(_) | Instruction::Close => self.stopped = true,
            Instruction::Recheck => {
                (self.is_paused, self.takeovers) =
                    (self.intake.is_paused(), self.intake.takeovers());
            }
        }
        instruction
    }

    /// Whether [`next_instruction`](Self::next_instruction) has one ready.
    pub fn has_instructions(&self) -> bool {
        !self.instructions.is_empty()
    }

    /// How many more messages to ask the broker for; the feed subtracts what it has already asked
    /// for. It stays at zero until there is room for a worthwhile batch, and rises only after an
    /// instruction.
    pub fn room(&mut self) -> usize {
        let (demand, now) = (self.intake.demand(), Instant::now());
        if demand.paused || self.is_paused || self.stopped {
            return 0;
        }
        let ahead = self.prefetch.ahead(now).min(demand.max_queued);
        let wanted = demand
            .workers
            .saturating_add(ahead)
            .saturating_add(demand.set_aside);
        let affordable = match self.unsettled_bytes < demand.max_bytes {
            true => (demand.max_bytes / self.typical_weight).max(1),
            false => 0,
        };
        let room = wanted.min(affordable).saturating_sub(self.unsettled);
        let spare = ahead.min(affordable.saturating_sub(demand.workers));
        self.overdue = self.overdue.max(self.intake.take_overdue());
        self.overdue.max(if room * 2 >= spare { room } else { 0 })
    }

    /// See [`Intake::is_paused`]. It changes only with an instruction.
    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// See [`Intake::takeovers`]. It changes only with an instruction.
    pub fn takeovers(&self) -> u64 {
        self.takeovers
    }

    /// Deliveries that have not been settled.
    pub fn unsettled(&self) -> usize {
        self.unsettled
    }

    /// Forgets the measured rate, so that fetching starts small again.
    pub fn slow_start(&mut self) {
        self.prefetch = Prefetch::new(Instant::now());
    }
}

/// What a stream's messages weigh. The typical weight is a sample that fades, and so misses a few
/// heavy ones among many. The other brokers' feeds and mailboxes count for themselves.
fn stream_bytes<'a>(deliveries: impl Iterator<Item = &'a Delivery>) -> usize {
    let messages = deliveries.map(|it| &it.message);
    let messages = messages.take_while(|it| matches!(it.position, Position::Stream { .. }));
    messages.map(|it| it.weight()).sum()
}
