//! One partition that this replica owns: its inputs, their outcomes and its next commit, without I/O.

use std::{
    collections::HashSet,
    mem::take,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use callboard_core::{
    BrokerError, Message, Position,
    broker::{Delivery, Offset, Resume, Settlement, Verdict},
    key_hash,
};
use tokio::time::Instant;

use super::{
    entries::{self, IMPORTED, OPEN, Place, REPEAT, Reminder, STATE},
    letters::{is_replayed, replay_position},
    log::{Commit, Committer, Restored},
    outbox::Outbox,
    positions::Imported,
    progress::{Input, Progress, Suspects},
    replays::{Replayed, UNKNOWN_LETTER},
    requests::{ASK_HEADER, About, Answer, ENTITY_HEADER, Request},
    senders::Senders,
    shared::Shared,
    store::{Cause, Data, Store, Target},
};

/// The least time between commits: where nothing waits for them, and where something does while the
/// source has a backlog. A broker spends as much on one as on dozens of messages.
const LAZY: Duration = Duration::from_millis(50);
const BUSY: Duration = Duration::from_millis(5);

pub(super) struct Partition {
    shared: Rc<Shared>,
    pub(super) progress: Progress,
    pub(super) outbox: Outbox,
    senders: Senders,
    imported: Imported,
    store: Arc<Store>,
    committer: Committer,
    committed_at: Option<Instant>,
    /// Whether the next commit must be made although nothing has changed.
    pub(super) must_commit: bool,
    /// Whether deliveries wait for the next commit.
    pub(super) is_urgent: bool,
    /// What the store had when it was last looked at, which is after each settlement.
    is_awaited: bool,
    compaction_due: Option<Instant>,
    pub(super) next_reminder: Option<u64>,
    pub(super) unreadable: Option<String>,
    pub(super) is_stale: bool,
}

impl Partition {
    pub(super) fn new(
        shared: &Rc<Shared>,
        restored: Restored,
        resume: &Resume,
        first_receipt: u64,
        alive: &[String],
    ) -> Result<Self, BrokerError> {
        let (setup, layout) = (&shared.setup, &shared.setup.layout);
        let (mut committer, mut table) = Committer::new(
            restored,
            entries::random(),
            layout.partitions,
            layout.logs.max_record(),
        );
        let position = match resume {
            Resume::After(offset) => *offset,
            Resume::Anew(_) => {
                let stale = table.of_kind(OPEN).chain(table.of_kind(REPEAT));
                for key in Vec::from_iter(stale.map(|it| it.0.to_vec())) {
                    table.remove(&key);
                }
                table.remove(&[IMPORTED]);
                committer.head.judged = 0;
                0
            }
        };
        let (head, held_bytes) = (
            committer.head,
            setup.held_bytes / layout.partitions as usize,
        );
        let mut this = Self {
            progress: Progress::restore(&table, position, first_receipt, held_bytes)?,
            outbox: Outbox::restore(&table, head.outputs)?,
            senders: Senders::restore(&table, head.judged)?,
            imported: Imported::restore(&table)?,
            store: Arc::new(Store {
                rules: setup.rules.clone(),
                data: Data::restore(table, head.reminders)?.into(),
            }),
            shared: shared.clone(),
            committer,
            committed_at: None,
            must_commit: head.position != Some(position),
            is_urgent: false,
            is_awaited: false,
            compaction_due: None,
            next_reminder: None,
            unreadable: None,
            is_stale: true,
        };
        this.progress.suspects = {
            let (data, floor) = (this.store.data.lock(), this.progress.floor());
            let reminders = std::cell::LazyCell::new(|| data.reminder_ids());
            let exists = |it: Place| match it.is_local() {
                true => reminders.contains(&it.local),
                false => it.offset > floor && matches!(resume, Resume::After(_)),
            };
            let owner = setup.has_cap.then_some(&*setup.replica);
            Suspects::restore(&data.table, owner, alive, position, exists)?
        };
        this.restore_retries();
        Ok(this)
    }

    /// Gives the keys that wait for a retry their inputs, where that takes no reading.
    fn restore_retries(&mut self) {
        let (mut reminders, shared) = (HashSet::new(), self.shared.clone());
        let source = Some(&shared.setup.layout.source).filter(|_| shared.setup.key.is_none());
        for (key, place) in Vec::from_iter(self.progress.held.retried()) {
            if place.is_local() {
                reminders.insert(place.local);
            } else if let Some(message) = source.and_then(|it| it.make(place.offset)) {
                let before = place.offset - 1;
                let input = Input { before, place, key };
                (self.progress.held).keep_reread(input, Delivery::new(message, 0, 1));
            }
        }
        let keys = self.store.data.lock().fire(|id| reminders.contains(&id));
        keys.iter()
            .for_each(|key| self.add_reminder(key, &mut Vec::new()));
    }

    /// Takes a message from the first reading.
    #[inline]
    pub(super) fn add(
        &mut self,
        input: Input,
        key: &[u8],
        mut delivery: Delivery,
        to: &mut Vec<Delivery>,
    ) {
        if self.admits(input, key, &mut delivery) {
            self.progress.add(input, delivery, to);
        }
    }

    /// Takes one that was read again, if its key lacks it.
    #[inline]
    pub(super) fn add_again(
        &mut self,
        input: Input,
        key: &[u8],
        delivery: impl FnOnce() -> Delivery,
    ) {
        let offset = input.place.offset;
        if offset <= self.progress.read && self.progress.held.lacks(input.key, offset) {
            let mut delivery = delivery();
            if self.admits(input, key, &mut delivery) {
                self.progress.held.keep_reread(input, delivery);
            }
        }
    }

    /// Gives a message its entity, unless that holds it already: it is another's output for the
    /// second time, or older than an import.
    #[inline]
    fn admits(&mut self, input: Input, key: &[u8], delivery: &mut Delivery) -> bool {
        if self.imported.has(input.key, input.place.offset) {
            return false;
        }
        if !self.shared.setup.has_entities || delivery.defect.is_some() {
            return true;
        }
        let mut cause = None;
        if !delivery.message.headers.is_empty() {
            if self
                .senders
                .is_repeat(input.place.offset, &delivery.message)
            {
                return false;
            }
            let ask = delivery.message.headers.get_str(ASK_HEADER);
            let token = ask.and_then(|it| it.strip_prefix(&*self.shared.ask_mark));
            if let Some(token) = token.and_then(|it| u128::from_str_radix(it, 16).ok()) {
                // So that a reply is made, although the mount has no `reply_to`.
                Arc::make_mut(&mut delivery.message).details_mut().reply = Some(ASK_HEADER.into());
                cause = Some(Cause::Ask(token));
            }
        }
        delivery.attachment = Some(Arc::new(Target::new(&self.store, key, input.key, cause)));
        true
    }

    /// Passes on the reminders that are due `by` then, until `to` has `room`.
    pub(super) fn remind(&mut self, by: u64, room: usize, to: &mut Vec<Delivery>) {
        while to.len() < room && self.next_reminder.is_some_and(|due| due <= by) {
            let mut data = self.store.data.lock();
            let key = data.fire_next(by);
            self.next_reminder = data.next_reminder();
            drop(data);
            key.into_iter().for_each(|key| self.add_reminder(&key, to));
        }
    }

    fn add_reminder(&mut self, key: &[u8], to: &mut Vec<Delivery>) {
        let data = self.store.data.lock();
        // A call may have cancelled it since.
        let Some(Ok(Reminder { id, message, .. })) = data.table.get(key).map(entries::decode)
        else {
            return;
        };
        let (mut message, mut position) = (Message::from(message), [0; 32]);
        drop(data);
        position[..8].copy_from_slice(&self.committer.head.log.to_be_bytes());
        position[8..16].copy_from_slice(&id.to_be_bytes());
        message.position = Position::Opaque(position);
        let entity = entries::split_reminder_key(key).0;
        (message.headers).insert(ENTITY_HEADER, BASE64_STANDARD.encode(entity));
        self.add_local(id, entity, message, Cause::Reminder(id), to);
    }

    fn add_local(
        &mut self,
        id: u64,
        entity: &[u8],
        message: Message,
        cause: Cause,
        to: &mut Vec<Delivery>,
    ) {
        let (offset, key) = (self.progress.read, key_hash(entity));
        let (before, place) = (offset, Place { offset, local: id });
        let mut delivery = Delivery::new(message, 0, 1);
        delivery.attachment = Some(Arc::new(Target::new(&self.store, entity, key, Some(cause))));
        self.progress
            .add(Input { before, place, key }, delivery, to);
    }

    /// Takes what another replica asks of it.
    pub(super) fn serve(&mut self, Request { token, about }: Request, to: &mut Vec<Delivery>) {
        let mut data = self.store.data.lock();
        let result = match about {
            About::State(key) => {
                let state = data.table.get(&entries::key(STATE, &key));
                Ok(state.map(bytes::Bytes::copy_from_slice))
            }
            About::Purged(_, positions) => {
                positions.iter().for_each(|it| data.forget_letter(it));
                Ok(None)
            }
            About::Replay(key, replay) => {
                let mut message = Message::from(replay.message);
                let letter = Replayed::new(&replay.position, &message);
                let partition = self.shared.setup.layout.partition_of(&key);
                if data.was_replayed(&letter) {
                    Ok(None)
                } else if data.knows_letter(&replay.position, partition) {
                    data.last_id += 1;
                    let id = data.last_id;
                    drop(data);
                    message.position = replay_position(token);
                    return self.add_local(id, &key, message, Cause::Replay { token, letter }, to);
                } else {
                    Err(UNKNOWN_LETTER.to_owned())
                }
            }
        };
        data.answers.push(Answer { token, result });
        self.is_stale = true;
    }

    /// `letter` is the error of a message that became one.
    #[inline]
    pub(super) fn settle(
        &mut self,
        Settlement {
            mut delivery,
            verdict,
        }: Settlement,
        letter: Option<&str>,
    ) {
        self.is_stale = true;
        let target = Target::of(&delivery).filter(|it| Arc::ptr_eq(&it.store, &self.store));
        let mut was_attempt = true;
        let mut is_done = matches!(verdict, Verdict::Ack | Verdict::Terminate);
        if let Some(target) = target.filter(|it| !it.is_done()) {
            let mut data = self.store.data.lock();
            let is_replay = matches!(target.cause.as_deref(), Some(Cause::Replay { .. }));
            let error = delivery.history.as_ref().map(|it| &*it.last_error);
            let answer = match verdict {
                _ if target.is_done() => None,
                Verdict::Ack => Some(Ok(None)),
                Verdict::Terminate => Some(Err(letter.unwrap_or("the handler dropped it"))),
                Verdict::Retry(_) | Verdict::Redeliver(_) if is_replay => Some(Err(error
                    .filter(|it| !it.is_empty())
                    .unwrap_or("the handler asked for a retry"))),
                _ => None,
            };
            answer
                .into_iter()
                .for_each(|it| target.finish(&mut data, it));
            is_done = target.is_done();
            if !is_done {
                was_attempt = !target.was_unreadable.load(Relaxed);
                delivery.attachment = Some(Arc::new(target.successor()));
            }
        } else {
            is_done |= target.is_some();
        }
        match verdict {
            _ if is_done => {
                self.finish(delivery.receipt, letter.map(|_| &*delivery.message));
                delivery.attachment = None;
                callboard_core::spares::keep(delivery.message);
            }
            Verdict::Retry(wait) | Verdict::Redeliver(wait) => {
                delivery.attempt = delivery.attempt.saturating_add(was_attempt.into());
                self.progress.retry(delivery, entries::in_future(wait))
            }
            _ => self.progress.take_back(delivery),
        }
    }

    #[inline]
    pub(super) fn finish(&mut self, receipt: u64, letter: Option<&Message>) {
        if self.progress.finish(receipt).is_some()
            && let Some(letter) =
                letter.filter(|it| self.shared.setup.has_entities && !is_replayed(it))
        {
            (self.store.data.lock()).note_letter(&letter.position.to_string());
        }
    }

    /// Looks at what calls have put into the store.
    pub(super) fn refresh(&mut self) {
        if take(&mut self.is_stale) {
            let mut data = self.store.data.lock();
            self.is_awaited = !data.outputs.is_empty() || !data.answers.is_empty();
            self.must_commit |= self.is_awaited || data.table.has_changes();
            self.compaction_due = self.committer.compaction_due(&data.table);
            self.next_reminder = data.next_reminder();
            self.unreadable = data.unreadable.take().or(self.unreadable.take());
        }
    }

    pub(super) fn has_changes(&self) -> bool {
        let Progress {
            has_changed,
            held,
            suspects,
            ..
        } = &self.progress;
        self.must_commit
            || suspects.has_changed
            || *has_changed
            || held.has_changed()
            || self.outbox.has_changed()
    }

    /// When the next commit should be made, if one should.
    pub(super) fn commit_due(&self, has_backlog: bool, now: Instant) -> Option<Instant> {
        let pause = match () {
            () if self.progress.is_leaving || self.is_urgent || self.shared.setup.is_virtual => {
                Duration::ZERO
            }
            () if !self.is_awaited => LAZY,
            () if has_backlog => BUSY,
            () => Duration::ZERO,
        };
        let changes = self
            .has_changes()
            .then(|| self.committed_at.map_or(now, |it| it + pause));
        let compaction = self.compaction_due.filter(|_| !self.progress.is_leaving);
        changes.into_iter().chain(compaction).min()
    }

    /// All that has happened so far, and the answers that wait for it. Nothing through `floor` is
    /// read again.
    pub(super) fn commit(&mut self, floor: Option<Offset>, now: Instant) -> (Commit, Vec<Answer>) {
        let data = &mut *self.store.data.lock();
        // Their settlements may be on their way still, and the position must match the effects.
        let applied = take(&mut data.applied);
        applied.iter().for_each(|it| _ = self.progress.finish(*it));
        for receipt in self.progress.overtaken(&applied) {
            let input = self.progress.finish(receipt);
            input
                .into_iter()
                .for_each(|it| data.end_reminder(it.place.local));
        }
        let head = &mut self.committer.head;
        head.position = Some(self.progress.commit(&mut data.table));
        head.outputs = self.outbox.commit(take(&mut data.outputs), &mut data.table);
        (head.judged, head.reminders) = (self.senders.judged, data.last_id);
        self.senders.commit(&mut data.table);
        if let Some(floor) = floor {
            self.senders.forget_through(floor, &mut data.table);
            self.imported.forget_through(floor, &mut data.table);
        }
        (self.must_commit, self.is_stale, self.committed_at) = (false, true, Some(now));
        (
            self.committer.commit(&mut data.table, now),
            take(&mut data.answers),
        )
    }

    pub(super) fn log_id(&self) -> u64 {
        self.committer.head.log
    }
}

impl Drop for Partition {
    fn drop(&mut self) {
        // Calls that still run keep the store alive, but must not keep its contents.
        let mut closed = Data::default();
        closed.is_closed = true;
        let contents = std::mem::replace(&mut *self.store.data.lock(), closed);
        drop(contents);
    }
}
