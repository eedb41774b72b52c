//! What a partition shares with the handlers' threads: its table, and what their calls have added
//! since the last commit.

use std::{
    any::TypeId,
    collections::BTreeMap,
    num::NonZeroU64,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use callboard_core::{BrokerError, Codec, Headers, Message, broker::Delivery};
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;

use super::{
    entries::{self, REMINDER, Reminder},
    log::Table,
    outbox::Unsent,
    replays::Replayed,
    requests::Answer,
};

pub(crate) struct Store {
    pub(crate) rules: Arc<Rules>,
    pub(crate) data: Mutex<Data>,
}

/// What is the same for all entities of a mount.
pub(crate) struct Rules {
    pub(crate) codec: Codec,
    pub(crate) handled: Vec<HandledType>,
    /// The place of the mount's broker in the app.
    pub(crate) broker: usize,
}

/// A type of payload that a mount handles, and so that a reminder may have.
#[derive(Clone)]
pub(crate) struct HandledType {
    pub(crate) id: TypeId,
    pub(crate) name: &'static str,
    /// What makes a reminder reach that type's handler.
    pub(crate) headers: Headers,
}

impl HandledType {
    pub(crate) fn of<T: 'static>() -> Self {
        Self {
            id: TypeId::of::<T>(),
            name: std::any::type_name::<T>(),
            headers: Headers::new(),
        }
    }
}

#[derive(Default)]
pub(crate) struct Data {
    pub(crate) table: Table,
    /// The partition has another owner, so nothing here counts any more.
    pub(crate) is_closed: bool,
    /// The receipts of the inputs whose effects are in.
    pub(crate) applied: Vec<u64>,
    pub(crate) outputs: Vec<Unsent>,
    pub(crate) answers: Vec<Answer>,
    /// Why a state could not be read, until health has been told.
    pub(crate) unreadable: Option<String>,
    pub(super) last_id: u64,
    /// By its key in the table, each reminder's due time and id.
    reminders: BTreeMap<Arc<[u8]>, (u64, u64)>,
    /// Those that have not been passed on yet.
    timers: BTreeMap<(u64, u64), Arc<[u8]>>,
    /// By id, those that have.
    fired: HashMap<u64, Arc<[u8]>>,
}

/// A delivery's attachment: the entity that it is for.
pub(crate) struct Target {
    pub(crate) store: Arc<Store>,
    /// Of its state in the table.
    pub(crate) key: Box<[u8]>,
    pub(crate) hash: NonZeroU64,
    pub(crate) cause: Option<Box<Cause>>,
    /// Whether the input has had its effect, or can no longer have one. Changed under the store's lock.
    is_done: AtomicBool,
    /// Its state could not be read, which costs the input no attempt.
    pub(crate) was_unreadable: AtomicBool,
}

/// Why an input is more than a message of the source.
#[derive(Clone)]
pub(crate) enum Cause {
    /// Its sender waits for the answer with this token.
    Ask(u128),
    /// It is the reminder with this id.
    Reminder(u64),
    /// It is a dead letter.
    Replay { token: u128, letter: Replayed },
}

impl Target {
    #[inline]
    pub(super) fn new(
        store: &Arc<Store>,
        key: &[u8],
        hash: NonZeroU64,
        cause: Option<Cause>,
    ) -> Self {
        Self {
            store: store.clone(),
            key: entries::key(entries::STATE, key).into(),
            hash,
            cause: cause.map(Box::new),
            is_done: AtomicBool::new(false),
            was_unreadable: AtomicBool::new(false),
        }
    }

    #[inline]
    pub(crate) fn of(delivery: &Delivery) -> Option<&Self> {
        delivery.attachment.as_ref()?.downcast_ref()
    }

    /// One that takes its place, so that a call which is still running can change nothing.
    pub(super) fn successor(&self) -> Self {
        self.is_done.store(true, Relaxed);
        Self {
            store: self.store.clone(),
            key: self.key.clone(),
            hash: self.hash,
            cause: self.cause.clone(),
            is_done: AtomicBool::new(false),
            was_unreadable: AtomicBool::new(false),
        }
    }

    pub(crate) fn entity(&self) -> &[u8] {
        &self.key[1..]
    }

    #[inline]
    pub(super) fn is_done(&self) -> bool {
        self.is_done.load(Relaxed)
    }

    /// Whether a call may still change anything.
    #[inline]
    pub(crate) fn is_wanted(&self, data: &Data) -> bool {
        let is_current = match self.cause.as_deref() {
            Some(Cause::Reminder(id)) => data.fired.contains_key(id),
            Some(Cause::Replay { letter, .. }) => !data.was_replayed(letter),
            _ => true,
        };
        is_current && !data.is_closed && !self.is_done()
    }

    /// Ends the input with its answer, or with why it has none.
    #[inline]
    pub(crate) fn finish(&self, data: &mut Data, answer: Result<Option<&Message>, &str>) {
        self.is_done.store(true, Relaxed);
        match self.cause.as_deref() {
            None => {}
            Some(Cause::Ask(token)) => data.answers.push(Answer::of(*token, answer)),
            Some(Cause::Reminder(id)) => data.end_reminder(*id),
            Some(Cause::Replay { token, letter }) => {
                if answer.is_ok() {
                    data.note_replay(letter);
                }
                data.answers.push(Answer::of(*token, answer.map(|_| None)));
            }
        }
    }
}

impl Data {
    pub(crate) fn restore(table: Table, last_id: u64) -> Result<Self, BrokerError> {
        let mut this = Self {
            last_id,
            ..Self::default()
        };
        for (key, value) in table.of_kind(REMINDER) {
            let reminder: Reminder = entries::decode(value)?;
            this.index(key.into(), (reminder.due, reminder.id));
        }
        this.table = table;
        this.forget_replays();
        Ok(this)
    }

    pub(crate) fn last_id(&self) -> u64 {
        self.last_id
    }

    fn index(&mut self, key: Arc<[u8]>, time: (u64, u64)) {
        self.reminders.insert(key.clone(), time);
        self.timers.insert(time, key);
    }

    pub(crate) fn remind(&mut self, key: &[u8], due: u64, message: &Message) {
        self.cancel(key);
        self.last_id += 1;
        let (id, message) = (self.last_id, message.into());
        self.table
            .put(key, &entries::encode(&Reminder { id, due, message }));
        self.index(key.into(), (due, id));
    }

    pub(crate) fn cancel(&mut self, key: &[u8]) {
        if let Some(time) = self.reminders.remove(key) {
            self.timers.remove(&time);
            self.fired.remove(&time.1);
            self.table.remove(key);
        }
    }

    fn reminders_of(&self, entity: &[u8]) -> impl Iterator<Item = &Arc<[u8]>> {
        let start: Arc<[u8]> = entries::reminder_key(entity, "").into();
        let keys = self.reminders.range(start.clone()..).map(|it| it.0);
        keys.take_while(move |it| it.starts_with(&start))
    }

    pub(crate) fn has_reminders(&self, entity: &[u8]) -> bool {
        self.reminders_of(entity).next().is_some()
    }

    pub(crate) fn cancel_all(&mut self, entity: &[u8]) {
        for key in Vec::from_iter(self.reminders_of(entity).cloned()) {
            self.cancel(&key);
        }
    }

    pub(super) fn end_reminder(&mut self, id: u64) {
        if let Some(key) = self.fired.remove(&id) {
            self.cancel(&key);
        }
    }

    pub(super) fn reminder_ids(&self) -> HashSet<u64> {
        self.reminders.values().map(|it| it.1).collect()
    }

    pub(super) fn next_reminder(&self) -> Option<u64> {
        self.timers.first_key_value().map(|(time, _)| time.0)
    }

    /// The key in the table of the first reminder, if that is due `by` then.
    pub(super) fn fire_next(&mut self, by: u64) -> Option<Arc<[u8]>> {
        let first = self.timers.first_entry().filter(|it| it.key().0 <= by)?;
        let ((_, id), key) = first.remove_entry();
        self.fired.insert(id, key.clone());
        Some(key)
    }

    /// The same for the reminders with these ids, due or not.
    pub(super) fn fire(&mut self, is_wanted: impl Fn(u64) -> bool) -> Vec<Arc<[u8]>> {
        let wanted = self.timers.extract_if(.., |time, _| is_wanted(time.1));
        let wanted = Vec::from_iter(wanted.map(|(time, key)| (time.1, key)));
        self.fired.extend(wanted.iter().cloned());
        wanted.into_iter().map(|it| it.1).collect()
    }
}
