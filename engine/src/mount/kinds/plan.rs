//! One mount's plan from those of its kinds, and the mistakes in them.

use std::sync::Arc;

use callboard_actors::KeyOf;
use callboard_core::{Codec, Key, Message, Position, broker::Source, one_line};

use super::Selector;
use crate::{
    mount::{MountPlan, mistakes::name_mistake},
    partitions::store::HandledType,
};

/// On a reminder, the [mark](KindPlan::mark) of its kind. A reminder keeps the subject of the message
/// that set it, with its key and parameters, so that cannot choose.
pub(crate) const KIND_HEADER: &str = "x-callboard-kind";

/// All that is known of a kind but its handler.
pub(crate) struct KindPlan {
    pub(crate) selector: Selector,
    /// As if it were mounted alone.
    pub(crate) alone: MountPlan,
}

impl KindPlan {
    /// Names it in stored reminders, so it changes as seldom as can be.
    fn mark(&self) -> String {
        match &self.selector {
            Selector::Header(name, value) => format!("{}: {value}", name.to_lowercase()),
            Selector::Subject(pattern, _) => pattern.clone(),
            Selector::Reminder => self.alone.name.to_string(),
        }
    }

    fn is_for_reminders(&self) -> bool {
        matches!(self.selector, Selector::Reminder)
    }
}

/// What reminders may be, and how each reaches its kind. The first of a type is taken.
fn handled(kinds: &[KindPlan]) -> Vec<HandledType> {
    let mut kinds = Vec::from_iter(kinds);
    kinds.sort_by_key(|it| !it.is_for_reminders());
    let of_kind = |kind: &KindPlan| {
        let mut handled = kind.alone.handled[0].clone();
        handled.headers.insert(KIND_HEADER, kind.mark());
        if let Selector::Header(name, value) = &kind.selector {
            handled.headers.insert(name.clone(), value);
        }
        handled
    };
    kinds.into_iter().map(of_kind).collect()
}

/// The mark on a reminder. A publisher's header of that name must not get around a subject's permissions.
#[inline]
fn mark_of(message: &Message) -> Option<&str> {
    match message.position {
        Position::Opaque(_) => message.headers.get_str(KIND_HEADER),
        _ => None,
    }
}

pub(super) fn of_kinds(
    name: String,
    source: Source,
    kinds: &Arc<[KindPlan]>,
    defaults: &MountPlan,
) -> MountPlan {
    let each = || kinds.iter().map(|it| &it.alone);
    let mut plan = MountPlan {
        name: name.into(),
        source,
        replies: each().any(|it| it.replies),
        has_envelope: each().all(|it| it.has_envelope || !it.replies),
        kinds: Some(kinds.clone()),
        handled: handled(kinds),
        ..defaults.clone()
    };
    plan.settings.spreads &= each().all(|it| it.settings.spreads);
    // Handlers that take one type of entity share it, but one handler may not take it twice.
    plan.needs
        .tasks
        .extend(each().flat_map(|it| &it.needs.tasks));
    // One kind may have an inbox and another an entity.
    plan.needs.has_inbox = each().any(|it| it.needs.has_inbox && !it.needs.entities.is_empty());
    for its in each().map(|it| &it.needs.entities) {
        let is_new = |new: &&(&str, _)| plan.needs.entities.iter().all(|it| it.0 != new.0);
        let new = Vec::from_iter(its.iter().filter(is_new).cloned());
        plan.needs.entities.extend(new);
    }
    plan
}

#[inline]
pub(super) fn place_of(kinds: &[KindPlan], message: &Message) -> Option<usize> {
    match mark_of(message) {
        Some(mark) => kinds.iter().position(|it| it.mark() == mark),
        None => kinds.iter().position(|it| it.selector.matches(message)),
    }
}

/// Why a message has no handler.
pub(super) fn no_match(kinds: &[KindPlan], message: &Message) -> String {
    if let Some(mark) = mark_of(message) {
        return format!(
            "no handler takes reminders of the kind {:?}",
            one_line(mark, 200)
        );
    }
    let mut facts = Vec::new();
    for kind in kinds {
        let fact = match &kind.selector {
            Selector::Header(name, _) => match message.headers.get_str(name) {
                Some(value) => format!("its header {name} is {:?}", one_line(value, 200)),
                None => format!("it has no header {name}"),
            },
            Selector::Reminder => continue,
            Selector::Subject(..) => {
                format!("its subject is {:?}", one_line(&message.subject, 200))
            }
        };
        if !facts.contains(&fact) {
            facts.push(fact);
        }
    }
    format!(
        "no handler takes this kind of message: {}",
        facts.join(", and ")
    )
}

impl MountPlan {
    /// Reads a message as its handler would.
    pub(crate) fn try_decode(&self, message: &Message, codec: &Codec) -> Result<(), String> {
        let Some(kinds) = &self.kinds else {
            return self.decode.map_or(Ok(()), |decode| decode(message, codec));
        };
        let place = place_of(kinds, message).ok_or_else(|| no_match(kinds, message))?;
        kinds[place].alone.try_decode(message, codec)
    }
}

/// Has each message's key found in its kind's way. Where a kind has no way, the mount is left
/// without a key, for [`mistakes`] to report.
pub(crate) fn resolve(mount: &mut MountPlan) {
    let Some(kinds) = mount.kinds.clone() else {
        return;
    };
    let key_of = |it: &KindPlan| (it.alone.settings.key.clone()).or(mount.settings.key.clone());
    // A reminder comes with its entity's key.
    let of_source = || kinds.iter().filter(|it| !it.is_for_reminders());
    if of_source().count() == 0 || of_source().any(|it| key_of(it).is_none()) {
        return;
    }
    let keys = Vec::from_iter(kinds.iter().map(key_of));
    mount.settings.key = Some(KeyOf {
        is_users: keys.iter().flatten().any(|it| it.is_users),
        write: Arc::new(move |message, codec, bytes| {
            match place_of(&kinds, message).and_then(|it| keys[it].as_ref()) {
                Some(key) => (key.write)(message, codec, bytes),
                // It must get as far as being skipped, also where a message needs a key.
                None => Ok((message.key().unwrap_or(message.subject.as_bytes())).write_key(bytes)),
            }
        }),
    });
}

pub(crate) fn mistakes(mount: &MountPlan) -> Vec<String> {
    let Some(kinds) = &mount.kinds else {
        return Vec::new();
    };
    if kinds.iter().all(KindPlan::is_for_reminders) {
        return vec!["it has no handler; add one with `on_header` or `on_subject`".into()];
    }
    let lacks_key =
        mount.settings.key.is_none() && kinds.iter().any(|it| it.alone.settings.key.is_some());
    let mut mistakes = Vec::new();
    for (place, KindPlan { selector, alone }) in kinds.iter().enumerate() {
        let earlier = kinds[..place]
            .iter()
            .find(|it| it.selector.covers(selector));
        let its = [
            name_mistake(&alone.name),
            selector.mistake(&mount.source),
            (matches!(selector, Selector::Reminder) && !mount.has_entities())
                .then(|| "only an `Entity` has reminders, and no handler takes one".into()),
            (alone.check_source)(&mount.source).err(),
            earlier.map(|it| {
                format!(
                    "it would get nothing, since `{}` comes first and takes {}",
                    it.alone.name, it.selector
                )
            }),
            (lacks_key && alone.settings.key.is_none() && !kinds[place].is_for_reminders()).then(
                || {
                    "it has no key, and other kinds have; give it `by_key_of`, or the mount a key"
                        .into()
                },
            ),
        ];
        let name = alone.name.escape_debug();
        mistakes.extend(
            its.into_iter()
                .flatten()
                .map(|text| format!("its kind `{name}`: {text}")),
        );
    }
    mistakes
}
