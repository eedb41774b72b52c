//! The checks that need no connection.

use callboard_core::broker::{Connect, Plan, Source};

use super::{MountPlan, kinds};
use crate::schedule::{self, Schedule};

/// Gives a bare source its meaning on this broker, and the mount the defaults that depend on it.
pub(crate) fn resolve(mount: &mut MountPlan, broker: &dyn Connect, app: &str) {
    kinds::resolve(mount);
    if mount.source.as_bare().is_some() || !mount.source.capabilities().keeps {
        mount.out_retry = mount.out_retry.take().or(mount.default_out_retry.take());
    }
    if let Some(name) = mount.source.as_bare() {
        mount.source = broker.source(name, &mount.for_broker(), app);
    }
}

/// Whether the source may be shown to the broker.
pub(super) fn is_sound(source: &Source, broker: &dyn Connect) -> bool {
    source.mistakes().is_empty() && wrong_broker(source, broker).is_none()
}

/// What is wrong with the mount whose plan is at `index` among all those on its broker.
pub(super) fn of(
    mount: &MountPlan,
    plans: &[Plan],
    index: usize,
    broker: &dyn Connect,
) -> Vec<String> {
    let (source, name) = (&mount.source, &*mount.name);
    let mut mistakes = source.mistakes();
    if source.addresses() == [""] {
        mistakes
            .push("it has no source; name one in `#[subscriber(..)]` or with `.source(..)`".into());
    }
    mistakes.extend(wrong_broker(source, broker));
    mistakes.extend(source.parameters().into_iter().flat_map(|it| it.mistakes()));
    mistakes.extend((mount.check_source)(source).err());
    mistakes.extend(name_mistake(name));
    mistakes.extend(kinds::mistakes(mount));
    mistakes.extend(mount.settings.mistakes());
    mistakes.extend(super::partitioned::mistake(mount));
    mistakes.extend(shape_mistake(mount).map(str::to_owned));
    if let Some(subject) = mount
        .out_retry
        .as_ref()
        .filter(|_| source.capabilities().keeps)
    {
        mistakes.push(format!(
            "out_retry({subject:?}) is for Core subjects, and this broker holds retries itself; remove it"
        ));
    }
    mistakes.extend(source.plan_mistakes(&plans[index], plans));
    if source.get::<Schedule>().is_some() {
        // Only the broker's own sources know which destinations it takes.
        let own = broker.source(schedule::SUBJECT, &plans[index], "app");
        let mut plan = Plan::new(mount.name.clone(), own.clone());
        plan.dead_letter.clone_from(&mount.dead_letter);
        mistakes.extend(own.plan_mistakes(&plan, &[]));
    }
    if let Some(destination) = mount.dead_letter.as_ref().filter(|it| source.reads(it)) {
        mistakes.push(format!(
            "dead_letter({destination:?}) would be read again by this subscription, on {:?}; \
             choose a destination outside that",
            source.to_string()
        ));
    }
    if let Some(durable) = plans[..index]
        .iter()
        .find_map(|it| source.shared_durable(&it.source))
    {
        mistakes.push(format!(
            "another handler of this app reads {durable}, so each would get a part of the \
             messages; give this one its own"
        ));
    }
    mistakes
}

pub(super) fn name_mistake(name: &str) -> Option<String> {
    let is_wrong = name.trim() != name || name.is_empty() || name.contains(char::is_control);
    is_wrong.then(|| "a name must be visible text on one line; set another with `.name(..)`".into())
}

fn wrong_broker(source: &Source, broker: &dyn Connect) -> Option<String> {
    let fits_any = broker.serves_any_protocol() || source.get::<Schedule>().is_some();
    if fits_any || source.protocol() == broker.protocol() {
        return None;
    }
    let [its, needed] = [broker.protocol(), source.protocol()].map(|protocol| {
        let (first, rest) = protocol.split_at_checked(1).unwrap_or_default();
        format!("{}{rest}Broker", first.to_uppercase())
    });
    Some(format!(
        "a {its} cannot read {:?}; mount it on a {needed}",
        source.to_string()
    ))
}

/// A setting that does not fit the handler's signature.
fn shape_mistake(plan: &MountPlan) -> Option<&'static str> {
    if plan.is_batch && plan.replies {
        Some("a batch handler cannot return a `Reply`; send its results with a `Publisher`")
    } else if !plan.is_batch && plan.settings.batch.is_some() {
        Some("batch(..) is set, and the handler takes one message; take a slice, as in `&[Order]`")
    } else if !plan.replies && plan.reply_to.is_some() {
        Some("reply_to(..) is set, and the handler returns no `Reply`; return one, or remove it")
    } else if plan.replies
        && !plan.has_envelope
        && !plan.has_entities()
        && plan.reply_to.is_none()
        && !plan.source.has_requesters()
    {
        Some(
            "the handler returns a `Reply`, and a stored message has no requester; name a destination with `.reply_to(..)`",
        )
    } else {
        None
    }
}
