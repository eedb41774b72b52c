//! From the links to the mailbox, as fast as there is room.

use callboard_core::{broker::Dispatcher, since_epoch};
use tokio::time::Instant;

use super::{Done, PulsarFeed};
use crate::{
    client::stats,
    connection::link::Incoming,
    consumer::{
        notes::SubscriptionNotes,
        progress::{Progress, Rewind},
    },
    protocol::frame::Arrival,
};

/// How much is unpacked before the feed yields its thread.
const BYTES_PER_STEP: usize = 4 << 20;
/// While more retries than this wait for a retry topic that works, no new messages are asked for.
const MAX_LEAVING: usize = 10_000;

impl PulsarFeed {
    /// Says whether more is ready.
    pub(super) fn deliver(&mut self, dispatcher: &mut Dispatcher, now: Instant) -> bool {
        if !dispatcher.is_paused() {
            // At each step, since what a pause has handed back can arrive after its end.
            for (_, reader) in &mut self.readers {
                reader.session.resume(&mut self.ready);
            }
            if self.paused_at.take().is_some() {
                self.review(dispatcher);
            }
        }
        for (_, reader) in &mut self.readers {
            reader.session.wake(now, &mut self.ready);
        }
        let has_room_for_retries = self.waiting_bytes() < self.max_waiting_bytes;
        let is_behind = self
            .notes
            .as_ref()
            .is_some_and(SubscriptionNotes::is_behind);
        let has_more =
            has_room_for_retries && !self.inbox.is_empty() && !is_behind && self.unpack(dispatcher);
        if let Some(notes) = &mut self.notes {
            notes.admit(&mut self.ready, dispatcher.intake());
        }
        let mut ready = std::mem::take(&mut self.ready);
        self.drop_lost(&mut ready, &**dispatcher.intake());
        dispatcher.deliver(&mut ready);
        self.ready = ready;
        let is_admitting = self.notes.as_ref().is_some_and(SubscriptionNotes::is_busy);
        if has_room_for_retries
            && self.inbox.is_empty()
            && !is_admitting
            && !self.moves_lag(dispatcher, now)
        {
            self.grant(dispatcher.room(), dispatcher.intake().demand().max_bytes);
        }
        if self.inbox.is_empty() {
            self.ask_for_chunks();
        }
        has_more
    }

    /// Whether retries are asked for faster than a retry topic takes them.
    fn moves_lag(&self, dispatcher: &Dispatcher, now: Instant) -> bool {
        let (count, bytes) = self.moving(now).fold((0, 0), |(count, bytes), it| {
            let (leaving, session) = (it.session.leaving(), &it.session);
            (
                count + leaving,
                bytes + session.waiting_bytes / session.waiting() * leaving,
            )
        });
        count > MAX_LEAVING || (count > 0 && bytes > dispatcher.intake().demand().max_bytes)
    }

    /// Says whether it stopped only in order to yield.
    fn unpack(&mut self, dispatcher: &Dispatcher) -> bool {
        let max_bytes = dispatcher.intake().demand().max_bytes;
        let (before, mut added) = (self.sum(|reader| reader.session.out_bytes), 0);
        // A notice takes no memory, and may free much.
        while before + added < max_bytes || matches!(self.inbox.front(), Some(Incoming::Active(..)))
        {
            if added >= BYTES_PER_STEP {
                return true;
            }
            match self.inbox.pop_front() {
                Some(Incoming::Entry(arrival)) => {
                    // What came for a consumer that has ended will come again.
                    if let Some(&number) = self.by_consumer.get(&arrival.command.consumer_id) {
                        match self.receive(number, arrival) {
                            Ok(bytes) => added += bytes,
                            Err(rewind) => self.rewound(number, rewind, &**dispatcher.intake()),
                        }
                    }
                }
                Some(Incoming::Active(consumer, is_active)) => {
                    self.set_active(consumer, is_active, dispatcher);
                    self.review(dispatcher);
                }
                None => break,
            }
        }
        false
    }

    /// Returns the memory that the entry takes.
    pub(super) fn receive(&mut self, number: usize, arrival: Arrival) -> Result<usize, Rewind> {
        let reader = &mut self.readers[number];
        if !reader.may_read() {
            return Err(Rewind::Repeat);
        }
        if reader.owner.is_some() && reader.session.progress.is_none() {
            let note = self
                .notes
                .as_ref()
                .and_then(|it| it.progress(&reader.topic));
            reader.session.progress = Some(Progress::new(note, since_epoch().as_micros() as u64));
        }
        (reader.is_busy, reader.is_blocked) = (true, false);
        let held = reader.session.out_bytes;
        reader.session.receive(arrival, &mut self.ready)?;
        Ok(reader.session.out_bytes - held)
    }

    /// Shares `room` among the topics that have messages. Permits cannot be taken back, so a quiet
    /// topic gets one.
    fn grant(&mut self, room: usize, max_bytes: usize) {
        let only = self.first_to_join(max_bytes);
        let share = room.div_ceil(self.sum(|reader| reader.is_busy.into()).max(1));
        let has_one_source = self.sum(|reader| (!reader.reads_copies()).into()) == 1;
        let readers = self.readers.iter_mut();
        for (_, reader) in readers.filter(|it| only.is_none_or(|only| only == it.0)) {
            let reads_copies = reader.reads_copies();
            if reader.consumer.is_some() && reader.may_read() && !(reads_copies && reader.stands_by)
            {
                if share > 0 {
                    reader.session.beyond_room = 0;
                }
                let is_quiet = !reader.is_busy && (reads_copies || !has_one_source);
                reader
                    .session
                    .grant(if is_quiet { share.min(1) } else { share });
            }
        }
    }

    pub(super) fn tick(&mut self, dispatcher: &Dispatcher) {
        self.check_locks(&**dispatcher.intake());
        self.look_for_stranded();
        let is_listening = self.inbox.is_empty() && !self.is_stopping;
        for (_, reader) in &mut self.readers {
            let was_busy = std::mem::take(&mut reader.is_busy);
            let Some(consumer) = &reader.consumer else {
                continue;
            };
            reader.failures = 0;
            if is_listening && reader.session.has_permits() {
                if !reader.is_blocked {
                    reader.session.age_chunks(&mut self.ready);
                }
                // The broker never says so unasked.
                if !was_busy && (reader.is_blocked || !reader.session.is_empty()) {
                    let (answer, consumer) = (stats(consumer), consumer.id);
                    self.tasks.push(Box::pin(async move {
                        let is_blocked = answer
                            .await
                            .is_some_and(|it| it.blocked_consumer_on_unacked_msgs());
                        Done::AskedIfBlocked {
                            consumer,
                            is_blocked,
                        }
                    }));
                }
            }
        }
        self.review(dispatcher);
    }
}
