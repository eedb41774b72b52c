//! Durable actors: one state for each key, which commits together with the input's position.

mod call;
mod moving;
mod reading;
mod stored;

use std::{
    any::{TypeId, type_name},
    ops::{Deref, DerefMut},
    sync::Arc,
    time::Duration,
};

use callboard_core::{Needs, Transactions, publish::Publish};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};

use self::call::{Call, Draft, ReminderChange};
#[cfg(feature = "macros")]
pub(crate) use self::moving::Import;
pub use self::stored::{Entities, StoredEntity, StoredReminder};
use crate::{
    Context, Destination, Encode, Extract, HandlerOutcome, Message, Publisher,
    partitions::{entries, store::Store},
};

/// The most bytes in a stored state.
const MAX_STATE_BYTES: usize = 1 << 20;
/// The most in the outputs and reminders of one call together.
const MAX_CALL_BYTES: usize = 8 << 20;
const MAX_NAME_BYTES: usize = 256;

/// A handler's argument: the durable state of its message's key.
///
/// When the call is acknowledged, the state, the handler's reply, what it gave to
/// [`publish`](Self::publish), its reminders and the input's position commit together. Any other
/// outcome leaves none of them. A key that has no state yet gets `T::default()`.
///
/// ```
/// use callboard::prelude::*;
///
/// #[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
/// struct Account {
///     cents: i64,
/// }
///
/// #[subscriber(JetStreamSubject::new("ledger.*", "LEDGER").durable("accounts"))]
/// async fn book(cents: &i64, mut account: Entity<Account>) -> Reply<i64> {
///     account.cents += cents;
///     Reply(account.cents)
/// }
///
/// # fn mount(b: &mut Mounts) {
/// b.include(book).by_token(1).partitions(16).workers(64).reply_to("balances");
/// # }
/// ```
pub struct Entity<T> {
    /// Until it is dropped, which hands this to the commit.
    draft: Option<Draft<T>>,
    slot: Arc<Mutex<Option<Draft<T>>>>,
    store: Arc<Store>,
    publisher: Publisher,
    subject: Arc<str>,
}

/// A message that an [`Entity`] sends once its call has committed.
pub struct Output<'a>(&'a mut Vec<Publish>);

impl<T> Entity<T> {
    #[inline]
    fn draft(&mut self) -> &mut Draft<T> {
        self.draft.as_mut().expect("it is there until the drop")
    }

    /// Sends `value` after the commit, at least once, with an id that stays the same, and after
    /// this entity's earlier outputs. Another entity applies it once.
    pub fn publish(
        &mut self,
        to: impl Into<Destination>,
        value: &(impl Encode + ?Sized),
    ) -> Output<'_> {
        let publish = self.publisher.publish(to, value);
        let outputs = &mut self.draft().outputs;
        outputs.push(publish);
        Output(outputs)
    }

    /// Gives `message` to this entity's handler once, no sooner than `after`. It replaces a
    /// reminder of the same name. The call fails if the mount does not handle an `M`.
    pub fn remind<M: Encode + 'static>(
        &mut self,
        name: impl Into<String>,
        after: Duration,
        message: &M,
    ) {
        let change = match self.reminder(message) {
            Ok(message) => ReminderChange::Set(entries::in_future(after), Box::new(message)),
            Err(cause) => ReminderChange::Invalid(cause),
        };
        self.draft().reminders.push((name.into(), change));
    }

    fn reminder<M: Encode + 'static>(&self, value: &M) -> Result<Message, String> {
        let rules = &self.store.rules;
        let Some(handled) = rules.handled.iter().find(|it| it.id == TypeId::of::<M>()) else {
            let names = Vec::from_iter(rules.handled.iter().map(|it| it.name)).join("`, `");
            return Err(format!(
                "it is a `{}`, and the mount handles `{names}`",
                type_name::<M>()
            ));
        };
        let message = Message::new(self.subject.clone(), value.encode(&rules.codec)?);
        let mut message = message.with_headers(handled.headers.clone());
        if let Some(schema) = value.writer_schema() {
            message.details_mut().schema = Some(schema);
        }
        Ok(message)
    }

    /// Removes the reminder of this name, if there is one.
    pub fn cancel(&mut self, name: impl Into<String>) {
        (self.draft().reminders).push((name.into(), ReminderChange::Cancel));
    }

    /// Removes the state and every reminder. The key's next message starts from the default.
    pub fn delete(&mut self)
    where
        T: Default,
    {
        let draft = self.draft();
        (draft.state, draft.is_changed, draft.is_deleted) = (T::default(), false, true);
        draft.reminders.clear();
    }
}

impl Output<'_> {
    /// Adds a header (on Pulsar, a property).
    pub fn header(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.edit(|it| it.header(name, value))
    }

    /// Sets Pulsar's key, which names the entity that gets it there.
    pub fn key(self, key: impl Into<String>) -> Self {
        self.edit(|it| it.key(key))
    }

    fn edit(self, edit: impl FnOnce(Publish) -> Publish) -> Self {
        let last = self.0.pop().map(edit);
        self.0.extend(last);
        self
    }
}

impl<T> Deref for Entity<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self
            .draft
            .as_ref()
            .expect("it is there until the drop")
            .state
    }
}

impl<T> DerefMut for Entity<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        let draft = self.draft();
        draft.is_changed = true;
        &mut draft.state
    }
}

impl<T> Drop for Entity<T> {
    #[inline]
    fn drop(&mut self) {
        *self.slot.lock() = self.draft.take();
    }
}

impl<S, T: Default + Serialize + DeserializeOwned + Send + 'static> Extract<S> for Entity<T> {
    async fn begin(
        ctx: &Context<'_, (), S>,
        transactions: &mut Transactions,
    ) -> Result<(), HandlerOutcome> {
        Call::<T>::begin(&ctx.batch()[0]).map(|call| transactions.push(call))
    }

    #[inline]
    fn extract(ctx: &Context<'_, (), S>) -> Result<Self, HandlerOutcome> {
        let call = ctx
            .transaction::<Call<T>>()
            .zip(call::target(&ctx.batch()[0]).ok());
        let taken = call.and_then(|(call, target)| Some((call, target, call.slot.lock().take()?)));
        let (call, target, draft) = taken.ok_or_else(|| {
            HandlerOutcome::fail("its `Entity` was not begun, or is taken already")
        })?;
        Ok(Self {
            draft: Some(draft),
            slot: call.slot.clone(),
            store: target.store.clone(),
            publisher: ctx.publisher(),
            subject: ctx.message().subject.clone(),
        })
    }

    fn declare(needs: &mut Needs) {
        (needs.entities).push((type_name::<T>(), |bytes| read_state::<T>(bytes).map(drop)));
    }
}

/// MessagePack with field names: unlike JSON it keeps every float and every kind of map key.
#[inline]
fn write_state(state: &impl Serialize, bytes: &mut Vec<u8>) -> Result<(), String> {
    let mut writer = rmp_serde::Serializer::new(bytes)
        .with_struct_map()
        .with_human_readable();
    state.serialize(&mut writer).map_err(|it| it.to_string())
}

#[inline]
fn read_state<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let mut reader = rmp_serde::Deserializer::from_read_ref(bytes).with_human_readable();
    T::deserialize(&mut reader).map_err(|it| format!("it is no `{}`: {it}", type_name::<T>()))
}
