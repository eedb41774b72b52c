//! From the source to the mailbox.

use std::{collections::VecDeque, ops::Range, time::Duration};

use callboard_core::{
    BrokerError,
    broker::{Delivery, Offset},
};

use super::{Alarm, Event, Owned, Running, Slot, Task, clock::Clock};
use crate::partitions::{
    entries,
    requests::{About, Request},
    scan::{Chunk, Found, Scan},
    shared::Shared,
};

/// How long a lane waits for partitions that are being restored, so as not to go back for each.
const GATHER: Duration = Duration::from_millis(300);
/// A commit that takes longer stops the intake, since what runs meanwhile may have to run again.
const SLOW_COMMIT: Duration = Duration::from_secs(2);
/// The most inputs in the mailbox at once, unless the workers need more. Each commit looks at them.
const MAX_OUT: usize = 32 * 1024;

/// The partitions that are read together: all of them, or one that the source itself has.
pub(super) struct Lane {
    partitions: Range<usize>,
    own_partition: Option<u32>,
    first: Option<Pass>,
    /// What the first pass has read, and the mailbox has had no room for.
    chunks: VecDeque<Chunk>,
    /// The pass for keys that lag behind.
    again: Option<Pass>,
    backlog: u64,
    pub(super) clock: Clock,
}

struct Pass {
    /// Its partitions have had everything through here.
    position: Offset,
    /// `Err` while it reads.
    scan: Result<Scan, Task>,
}

impl Lane {
    pub(super) fn all(shared: &Shared) -> Vec<Self> {
        let layout = &shared.setup.layout;
        let lane = |partitions: Range<u32>, own_partition| Self {
            partitions: partitions.start as usize..partitions.end as usize,
            own_partition,
            first: None,
            chunks: VecDeque::new(),
            again: None,
            backlog: 0,
            clock: Clock::default(),
        };
        match layout.source.partitions() {
            Some(count) => (0..count).map(|it| lane(it..it + 1, Some(it))).collect(),
            None => vec![lane(0..layout.partitions, None)],
        }
    }

    /// About how many messages each of its partitions has yet to get.
    pub(super) fn share(&self) -> f64 {
        let read: usize = self.chunks.iter().map(|it| it.found.len()).sum();
        (self.backlog + read as u64) as f64 / self.partitions.len() as f64
    }
}

fn reading(slots: &mut [Slot]) -> impl Iterator<Item = &mut Owned> {
    (slots.iter_mut().filter_map(Slot::owned)).filter(|it| it.is_reading)
}

impl Running {
    pub(super) fn lane_of(&self, partition: usize) -> &Lane {
        &self.lanes[partition.min(self.lanes.len() - 1)]
    }

    pub(super) fn read(&mut self, alarm: &mut Alarm) {
        (0..self.lanes.len()).for_each(|lane| self.admit(lane, alarm));
        self.pass_waiting(alarm);
        let most = MAX_OUT.max(2 * self.shared.intake.demand().workers);
        let room = (self.dispatcher.room()).min(most.saturating_sub(self.dispatcher.unsettled()));
        let room = if self.trials.is_busy() { 0 } else { room };
        let mut deliveries = Vec::with_capacity(room.min(64));
        self.turn = self.turn.wrapping_add(usize::from(room > 0));
        // What has waited and what is new take turns to go first, so that neither starves.
        let first_share = if self.turn.is_multiple_of(2) {
            room
        } else {
            room / 2
        };
        self.release_waiting(first_share, &mut deliveries, alarm);
        for lane in 0..self.lanes.len() {
            let lane = (lane + self.turn / 2) % self.lanes.len();
            self.pass_on(lane, room, &mut deliveries, alarm);
            self.read_again(lane);
        }
        self.release_waiting(room, &mut deliveries, alarm);
        for (number, lane) in self.lanes.iter_mut().enumerate() {
            let (names, is_idle) = ((number, lane.own_partition), lane.chunks.is_empty());
            (lane.clock).ask(names, is_idle, &self.shared, &self.tasks, alarm);
        }
        self.deliver(deliveries);
        self.pass_waiting(alarm);
    }

    /// Lets new partitions into a lane, which goes back for them if it must.
    fn admit(&mut self, lane: usize, alarm: &mut Alarm) {
        let lane = &mut self.lanes[lane];
        let slots = &mut self.slots[lane.partitions.clone()];
        let is_new = |it: &&mut Owned| !it.is_reading && it.may_work();
        let new = slots.iter_mut().filter_map(Slot::owned).filter(is_new);
        let Some(start) = new.map(|it| it.partition.progress.read).min() else {
            if lane.first.is_some() && reading(slots).next().is_none() {
                (lane.first, lane.again, lane.backlog) = (None, None, 0);
                lane.chunks.clear();
                let concern = callboard_core::broker::Concern::Subscription;
                self.shared
                    .report(concern, lane.own_partition.unwrap_or(0), None);
            }
            return;
        };
        let opening = slots.iter().filter_map(|slot| match slot {
            Slot::Opening(since, _) => Some(*since + GATHER),
            _ => None,
        });
        if opening
            .max()
            .is_some_and(|until| !alarm.has_come(Some(until)))
        {
            return;
        }
        (slots.iter_mut().filter_map(Slot::owned).filter(is_new))
            .for_each(|it| it.is_reading = true);
        if lane.first.as_ref().is_none_or(|it| start < it.position) {
            let position = reading(slots)
                .map(|it| it.partition.progress.read)
                .fold(start, Offset::min);
            let scan = Ok(Scan::new(&self.shared, lane.own_partition, position, false));
            (lane.first, lane.clock) = (Some(Pass { position, scan }), Clock::default());
            lane.chunks.clear();
        }
    }

    /// Passes on retries, reminders and what waited behind them.
    fn release_waiting(&mut self, room: usize, deliveries: &mut Vec<Delivery>, alarm: &mut Alarm) {
        for place in 0..self.slots.len() {
            let number = (place + self.turn / 2) % self.slots.len();
            let last_lane = self.lanes.len() - 1;
            let clock = &mut self.lanes[number.min(last_lane)].clock;
            let Some(owned) = self.slots[number].owned().filter(|it| it.is_reading) else {
                continue;
            };
            let is_blocked = owned.is_blocked(alarm);
            let partition = &mut owned.partition;
            partition.refresh();
            if alarm.is_due(partition.progress.held.next_due()) {
                partition.progress.held.wake();
                alarm.is_due(partition.progress.held.next_due());
            }
            if alarm.is_due(partition.next_reminder) && !is_blocked {
                partition.remind(clock.time.min(entries::now()), room, deliveries);
                clock.is_awaited = alarm.is_due(partition.next_reminder)
                    && partition.next_reminder > Some(clock.time)
                    || clock.is_awaited;
            }
            if !is_blocked {
                partition.progress.release(room, deliveries);
            }
        }
    }

    /// Passes on what the first pass has read, and has it read on.
    fn pass_on(
        &mut self,
        number: usize,
        room: usize,
        deliveries: &mut Vec<Delivery>,
        alarm: &Alarm,
    ) {
        let lane = &mut self.lanes[number];
        let slots = &mut self.slots[lane.partitions.clone()];
        let Some(pass) = &mut lane.first else { return };
        if !lane.chunks.is_empty() && !reading(slots).any(|it| it.is_blocked(alarm)) {
            deliveries.reserve(room.min(lane.chunks[0].found.len()));
            while let Some(chunk) = lane.chunks.front_mut() {
                while deliveries.len() < room
                    && let Some(found) = chunk.found.next()
                {
                    pass.position = found.input.place.offset;
                    let Some(partition) = found.partition else {
                        self.witnesses.extend(add_to_all(slots, &found, deliveries));
                        continue;
                    };
                    match slots[partition as usize - lane.partitions.start].owned() {
                        Some(owned) if owned.wants(pass.position) => {
                            let key = &chunk.keys[found.key];
                            owned
                                .partition
                                .add(found.input, key, found.delivery, deliveries);
                        }
                        _ => callboard_core::spares::keep(found.delivery.message),
                    }
                }
                if chunk.found.len() > 0 {
                    break;
                }
                pass.position = chunk.reached;
                lane.clock.pass(chunk.published);
                lane.chunks.pop_front();
            }
            for Owned { partition, .. } in reading(slots) {
                partition.progress.read = partition.progress.read.max(pass.position);
            }
        }
        lane.clock.reach(pass.position, alarm.now);
        let may_read = match self.shared.setup.layout.source.is_read_ahead() {
            true => lane.chunks.len() < 2,
            false => {
                let demand = self.shared.intake.demand();
                let has_worker = demand.in_hand + deliveries.len() < demand.workers;
                lane.chunks.is_empty() && has_worker && !demand.paused
            }
        };
        if may_read {
            pass.read(&self.tasks, move |scan, chunk| {
                Event::Read(number, scan, chunk)
            });
        }
    }

    pub(super) fn has_read(&mut self, number: usize, scan: Scan, mut chunk: Chunk) {
        chunk
            .loss
            .take()
            .into_iter()
            .for_each(|it| self.report_loss(it));
        let lane = &mut self.lanes[number];
        if let Some(pass) = &mut lane.first {
            (pass.scan, lane.backlog) = (Ok(scan), chunk.backlog);
            let first = chunk.found.as_slice().first();
            let first = first.and_then(|it| it.delivery.message.position.published_at());
            let first = first.filter(|_| lane.chunks.is_empty());
            lane.clock.pass(first.map(|it| it.as_nanos() as u64));
            lane.chunks.push_back(chunk);
        }
    }

    /// Starts, continues or ends the pass for keys that lag behind.
    fn read_again(&mut self, number: usize) {
        let lane = &mut self.lanes[number];
        let slots = &mut self.slots[lane.partitions.clone()];
        if lane.again.as_ref().is_some_and(|it| it.scan.is_err()) {
            if reading(slots).any(|it| it.partition.progress.held.is_rereading()) {
                return;
            }
            lane.again = None;
        }
        loop {
            let first = || {
                reading(slots)
                    .filter_map(|it| it.partition.progress.held.first_behind())
                    .min()
            };
            let Some(position) = lane.again.as_ref().map(|it| it.position).or_else(first) else {
                return;
            };
            let (mut is_needed, mut is_ahead) = (false, false);
            for Owned { partition, .. } in reading(slots) {
                let progress = &mut partition.progress;
                if progress.held.is_behind() {
                    progress.held.join_rereading(position);
                }
                if position >= progress.read {
                    progress.held.end_rereading(true);
                }
                is_needed |= progress.held.is_rereading();
                is_ahead |= progress.held.is_rereading() && progress.held.has_ready();
            }
            if !is_needed {
                lane.again = None;
                continue;
            }
            let pass = lane.again.get_or_insert_with(|| Pass {
                scan: Ok(Scan::new(&self.shared, lane.own_partition, position, true)),
                position,
            });
            // What it has read must reach the mailbox first, or it would all end up in memory.
            if !is_ahead {
                pass.read(&self.tasks, move |scan, chunk| {
                    Event::ReadAgain(number, scan, chunk)
                });
            }
            return;
        }
    }

    pub(super) fn has_read_again(&mut self, number: usize, scan: Scan, chunk: Chunk) {
        chunk.loss.into_iter().for_each(|it| self.report_loss(it));
        let lane = &mut self.lanes[number];
        let slots = &mut self.slots[lane.partitions.clone()];
        for Found {
            input,
            partition,
            key,
            delivery,
        } in chunk.found
        {
            let key = &chunk.keys[key];
            match partition.map(|it| slots[it as usize - lane.partitions.start].owned()) {
                Some(Some(owned)) => owned.partition.add_again(input, key, || delivery),
                Some(None) => {}
                None => reading(slots)
                    .for_each(|it| it.partition.add_again(input, key, || delivery.clone())),
            }
        }
        // Now, before the first pass goes on and skips more of these keys.
        for Owned { partition, .. } in reading(slots) {
            if chunk.reached >= partition.progress.read {
                partition.progress.held.end_rereading(true);
            }
        }
        let (position, scan) = (chunk.reached, Ok(scan));
        let is_needed = reading(slots).any(|it| it.partition.progress.held.is_rereading());
        lane.again = is_needed.then_some(Pass { position, scan });
    }

    /// After an outage, no reminder may go before what was published meanwhile has been read.
    pub(super) fn restart_reading(&mut self) {
        for lane in &mut self.lanes {
            (lane.first, lane.again) = (None, None);
            lane.chunks.clear();
        }
        for owned in reading(&mut self.slots) {
            owned.is_reading = false;
            owned.partition.progress.held.end_rereading(false);
        }
    }

    /// Has a lane's partitions ask the source where they are.
    pub(super) fn lose_lane(&mut self, number: usize, cause: &BrokerError) {
        let subscription = &*self.shared.setup.subscription;
        tracing::warn!(
            subscription,
            "its partitions start again from their logs: {cause}"
        );
        let lane = &mut self.lanes[number];
        (lane.first, lane.again) = (None, None);
        lane.chunks.clear();
        for partition in lane.partitions.clone() {
            if self.slots[partition].owned().is_some() {
                self.reopen(partition as u32);
            }
        }
    }

    /// Takes a request, if it is for one of this replica's entities.
    pub(super) fn serve(&mut self, request: &[u8]) {
        let Ok(request) = entries::decode::<Request>(request) else {
            return;
        };
        let number = match &request.about {
            About::State(key) | About::Replay(key, _) => self.shared.setup.layout.partition_of(key),
            About::Purged(partition, _) => *partition,
        } as usize;
        let owned = self.slots.get_mut(number).and_then(Slot::owned);
        if let Some(owned) = owned.filter(|it| it.may_work()) {
            let mut deliveries = Vec::new();
            owned.partition.serve(request, &mut deliveries);
            self.deliver(deliveries);
        }
    }
}

/// Has one partition make a message a dead letter, and the others wait for that. Returns the receipts.
fn add_to_all(
    slots: &mut [Slot],
    found: &Found,
    deliveries: &mut Vec<Delivery>,
) -> Option<(u64, Vec<u64>)> {
    let (input, before) = (found.input, deliveries.len());
    let mut others = Vec::new();
    let owned = slots.iter_mut().filter_map(Slot::owned);
    for Owned { partition, .. } in owned.filter(|it| it.wants(input.place.offset)) {
        match deliveries.len() > before {
            true => others.push(partition.progress.begin(input)),
            false => partition.add(input, &[], found.delivery.clone(), deliveries),
        }
    }
    Some((deliveries.get(before)?.receipt, others))
}

impl Pass {
    fn read(
        &mut self,
        tasks: &super::Tasks,
        event: impl FnOnce(Scan, Result<Chunk, BrokerError>) -> Event + 'static,
    ) {
        super::lend(&mut self.scan, |mut scan| {
            tasks.start(async move {
                let chunk = scan.next().await;
                event(scan, chunk)
            })
        });
    }
}

impl Owned {
    #[inline]
    fn wants(&self, offset: Offset) -> bool {
        self.is_reading && offset > self.partition.progress.read
    }

    fn is_blocked(&self, alarm: &Alarm) -> bool {
        let is_slow = self.writer.is_err() && self.writing_since + SLOW_COMMIT <= alarm.now;
        is_slow || self.partition.outbox.is_full()
    }
}
