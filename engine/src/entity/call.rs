//! One call's transaction: it reads the state, and puts all the call's effects into the store at once.

use std::{
    any::type_name,
    cell::Cell,
    future::ready,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use callboard_core::{
    Transaction,
    broker::Delivery,
    one_line,
    publish::{Outgoing, Publish},
};
use futures_util::future::LocalBoxFuture;
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};

use super::{MAX_CALL_BYTES, MAX_NAME_BYTES, MAX_STATE_BYTES, read_state, write_state};
use crate::{
    Context, HandlerOutcome, Message, Outcome, PublishError,
    partitions::{Unsent, entries, requests::ASK_HEADER, store::Target},
};

/// A header that stands for those which an output gets as it is sent, and its length.
const HEADROOM: (&str, usize) = ("x-callboard-headroom", 128);

thread_local! {
    /// A state's bytes, so that users' serde code runs outside the store's lock.
    static BYTES: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// What a call has done so far.
pub(super) struct Draft<T> {
    pub(super) state: T,
    pub(super) is_changed: bool,
    /// It may have been changed again since.
    pub(super) is_deleted: bool,
    pub(super) outputs: Vec<Publish>,
    pub(super) reminders: Vec<(String, ReminderChange)>,
}

pub(super) enum ReminderChange {
    /// When it is due, and its message.
    Set(u64, Box<Message>),
    Cancel,
    Invalid(String),
}

pub(super) struct Call<T> {
    /// Empty while the handler has the draft.
    pub(super) slot: Arc<Mutex<Option<Draft<T>>>>,
}

#[inline]
pub(super) fn target(delivery: &Delivery) -> Result<&Target, HandlerOutcome> {
    Target::of(delivery).ok_or_else(|| HandlerOutcome::fail("the message is for no entity"))
}

impl<T: Default + DeserializeOwned> Call<T> {
    /// An acknowledgement as the error says that this input is to have no effect any more.
    #[inline]
    pub(super) fn begin(delivery: &Delivery) -> Result<Self, HandlerOutcome> {
        let (target, mut bytes) = (target(delivery)?, BYTES.take());
        bytes.clear();
        let data = target.store.data.lock();
        if !target.is_wanted(&data) {
            return Err(HandlerOutcome::ack());
        }
        bytes.extend_from_slice(data.table.get(&target.key).unwrap_or_default());
        drop(data);
        let state = match bytes.is_empty() {
            true => T::default(),
            false => {
                read_state(&bytes).map_err(|cause| unreadable::<T>(target, delivery, &cause))?
            }
        };
        BYTES.set(bytes);
        let draft = Draft {
            state,
            is_changed: false,
            is_deleted: false,
            outputs: Vec::new(),
            reminders: Vec::new(),
        };
        let slot = Arc::new(Mutex::new(Some(draft)));
        Ok(Self { slot })
    }
}

#[cold]
fn unreadable<T>(target: &Target, delivery: &Delivery, cause: &str) -> HandlerOutcome {
    // Not the cause, which can quote the state.
    let text = format!(
        "the state for {} cannot be read as a `{}`, so its key waits",
        delivery.message.label(),
        type_name::<T>()
    );
    target.store.data.lock().unreadable = Some(text);
    target.was_unreadable.store(true, Relaxed);
    Outcome::UnreadableState(cause.to_owned()).into()
}

impl<T: Serialize + Send + 'static> Transaction for Call<T> {
    fn commit<'a>(
        self: Box<Self>,
        ctx: &'a Context<'a>,
        reply: &'a mut Option<Box<Outgoing>>,
    ) -> LocalBoxFuture<'a, Result<(), HandlerOutcome>> {
        Box::pin(ready(self.apply(ctx, reply.take())))
    }
}

impl<T: Serialize> Call<T> {
    #[inline]
    fn apply(
        &self,
        ctx: &Context<'_>,
        mut reply: Option<Box<Outgoing>>,
    ) -> Result<(), HandlerOutcome> {
        let delivery = &ctx.batch()[0];
        let (target, draft) = (target(delivery)?, self.slot.lock().take());
        let draft = draft.ok_or_else(|| {
            HandlerOutcome::fail("its `Entity` has outlived the call; do not move it into a task")
        })?;
        let mut state = BYTES.take();
        state.clear();
        if draft.is_changed {
            let explain =
                |cause| HandlerOutcome::fail(format!("its state cannot be written: {cause}"));
            write_state(&draft.state, &mut state).map_err(explain)?;
            within("its state", state.len(), MAX_STATE_BYTES)?;
        }
        let outputs = outputs(
            ctx,
            target,
            draft.outputs,
            reply.as_deref_mut(),
            &draft.reminders,
        )?;

        let mut data = target.store.data.lock();
        if !target.is_wanted(&data) {
            return Err(HandlerOutcome::ack());
        }
        // First, since the call may set its own reminder again.
        target.finish(&mut data, Ok(reply.as_ref().map(|it| &it.message)));
        data.applied.push(delivery.receipt);
        if draft.is_deleted {
            data.table.remove(&target.key);
            data.cancel_all(target.entity());
        }
        if draft.is_changed {
            data.table.put(&target.key, &state);
        }
        for (name, change) in &draft.reminders {
            let key = entries::reminder_key(target.entity(), name);
            match change {
                ReminderChange::Set(due, message) => data.remind(&key, *due, message),
                _ => data.cancel(&key),
            }
        }
        data.outputs.extend(outputs);
        (data.outputs).extend(
            reply
                .filter(|it| is_output(it))
                .map(|it| unsent(ctx, target, *it)),
        );
        drop(data);
        BYTES.set(state);
        Ok(())
    }
}

/// A reply that has no destination is only for whoever asked.
fn is_output(reply: &Outgoing) -> bool {
    *reply.message.subject != *ASK_HEADER
}

fn unsent(ctx: &Context<'_>, target: &Target, outgoing: Outgoing) -> Unsent {
    let other = Some(outgoing.broker).filter(|it| *it != target.store.rules.broker);
    let name = |place| {
        ctx.publisher()
            .broker_name(place)
            .expect("it was just drafted for that broker")
    };
    Unsent {
        key: target.hash,
        broker: other.map(name).map(entries::Broker::Name),
        needs_stream: outgoing.needs_stream,
        message: outgoing.message,
    }
}

/// Refuses what could never be sent or stored, since after the commit it would hold up all that follows.
#[inline]
fn outputs(
    ctx: &Context<'_>,
    target: &Target,
    published: Vec<Publish>,
    reply: Option<&mut Outgoing>,
    reminders: &[(String, ReminderChange)],
) -> Result<Vec<Unsent>, HandlerOutcome> {
    let mut total = 0;
    let mut check = |outgoing: &mut Outgoing| {
        total += outgoing.message.weight();
        // Headers are added as it is sent, which matters only near its broker's limit.
        let is_large = outgoing.message.weight() > HEADROOM.1 * 4;
        if is_large {
            (outgoing.message.headers).append(HEADROOM.0, "0".repeat(HEADROOM.1));
        }
        let checked = ctx.publisher().precheck(outgoing);
        if is_large {
            outgoing.message.headers.remove(HEADROOM.0);
        }
        checked.map_err(|cause| {
            HandlerOutcome::fail(PublishError::new(&outgoing.message.subject, cause))
        })
    };
    reply
        .filter(|it| is_output(it))
        .map(&mut check)
        .transpose()?;
    let mut outputs = Vec::with_capacity(published.len());
    for publish in published {
        let mut outgoing = publish.prepare()?;
        check(&mut outgoing)?;
        outputs.push(unsent(ctx, target, outgoing));
    }
    for (name, change) in reminders {
        within("a reminder's name", name.len(), MAX_NAME_BYTES)?;
        match change {
            ReminderChange::Set(_, message) => total += message.weight(),
            ReminderChange::Cancel => {}
            ReminderChange::Invalid(cause) => {
                let name = one_line(name, MAX_NAME_BYTES);
                return Err(HandlerOutcome::fail(format!(
                    "the reminder {name:?} cannot be set: {cause}"
                )));
            }
        }
    }
    within("what it sends and reminds of", total, MAX_CALL_BYTES).map(|()| outputs)
}

#[inline]
fn within(what: &str, bytes: usize, limit: usize) -> Result<(), HandlerOutcome> {
    match bytes <= limit {
        true => Ok(()),
        false => Err(HandlerOutcome::fail(format!(
            "{what} has {bytes} bytes, and the limit is {limit}"
        ))),
    }
}
