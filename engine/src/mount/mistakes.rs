//! The checks that need no connection.

use std::any::TypeId;

use callboard_core::broker::{Connect, Plan, Source};

use super::{MountPlan, actor::Moved, kinds};
use crate::{
    Message, Raw,
    schedule::{self, Schedule, Tick},
};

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
        mistakes =
            vec!["it has no source; name one in `#[subscriber(..)]` or with `.source(..)`".into()];
    } else {
        mistakes.extend(mount.key_token.and_then(|it| token_mistake(it, source)));
    }
    mistakes.extend(wrong_broker(source, broker));
    mistakes.extend(source.parameters().into_iter().flat_map(|it| it.mistakes()));
    mistakes.extend((mount.check_source)(source).err());
    mistakes.extend(name_mistake(name));
    mistakes.extend(kinds::mistakes(mount));
    mistakes.extend(mount.settings.mistakes());
    mistakes.extend(super::partitioned::mistake(mount));
    mistakes.extend(shape_mistake(mount).map(str::to_owned));
    mistakes.extend(destination_mistakes(mount));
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
        mistakes.extend(tick_mistake(mount));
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

/// A parameter there would be sent as it is written, to a subject that nobody reads.
fn destination_mistakes(mount: &MountPlan) -> impl Iterator<Item = String> {
    let destinations = [
        (
            "reply_to",
            mount.reply_to.as_ref().map(|it| it.name()),
            "return `Response::new(..).to(..)`",
        ),
        (
            "dead_letter",
            mount.dead_letter.as_deref(),
            "name one subject",
        ),
        ("out_retry", mount.out_retry.as_deref(), "name one subject"),
    ];
    destinations
        .into_iter()
        .filter_map(|(setting, name, advice)| {
            let name = name.filter(|it| it.contains('{') && it.contains('}'))?;
            Some(format!(
                "{setting}({name:?}) has a parameter, and only a source can; {advice}"
            ))
        })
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

/// Such a token gives no message a key, or gives all the same one, which would merge their entities.
fn token_mistake(place: usize, source: &Source) -> Option<String> {
    let addresses = source.addresses();
    let subjects = Vec::from_iter(addresses.iter().map(|it| Vec::from_iter(it.split('.'))));
    let first = subjects.first()?;
    // A topic may be a pattern, and any dot in that may stand for more.
    if source.parameters().is_none() {
        return (place > 0 && subjects.iter().all(|it| it.len() == 1)).then(|| {
            format!(
                "by_token({place}) finds no key in a topic's name; for Pulsar's key use `by_key()`"
            )
        });
    }
    let is_open = |it: &Vec<&str>| it.last() == Some(&">") && it.len() <= place + 1;
    let varying = first.iter().position(|it| ["*", ">"].contains(it));
    let fault = match first.get(place) {
        _ if subjects.iter().any(is_open) => return None,
        None if subjects.iter().all(|it| it.len() <= place) => "finds no key".to_owned(),
        Some(token) if *token != "*" && varying.is_some() => {
            if subjects.iter().any(|it| it.get(place) != Some(token)) {
                return None;
            }
            format!("gives every message the key {token:?}")
        }
        _ => return None,
    };
    let hint = varying.map_or(String::new(), |it| {
        format!(", so the first wildcard is by_token({it})")
    });
    Some(format!(
        "by_token({place}) {fault} in {addresses:?}; tokens are counted from 0{hint}"
    ))
}

/// Otherwise it would show only when the first tick became a dead letter.
fn tick_mistake(mount: &MountPlan) -> Option<String> {
    fn ids<T: 'static>() -> [TypeId; 2] {
        [TypeId::of::<T>(), TypeId::of::<Moved<T>>()]
    }
    let fitting = [ids::<Tick>(), ids::<Raw>(), ids::<Message>()].concat();
    let first = mount.handled.first()?.name;
    (!mount.handled.iter().any(|it| fitting.contains(&it.id))).then(|| {
        format!("a schedule's messages are ticks, and the handler takes `{first}`; take `&Tick`")
    })
}

/// A setting that does not fit the handler's signature.
fn shape_mistake(plan: &MountPlan) -> Option<&'static str> {
    if plan.is_batch && plan.replies {
        Some("a batch handler cannot return a `Reply`; send its results with a `Publisher`")
    } else if plan.is_batch && plan.needs.has_path {
        Some(
            "a batch has many subjects, so its handler cannot take a `Path`; take one message, or read them from `ctx.batch()`",
        )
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
