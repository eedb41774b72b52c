//! Bringing this replica's subscriptions into line with the overrides.

use std::{collections::HashMap, sync::Arc};

use callboard_actors::{Control, Settings, Spec, Workers};

use super::{Override, Overrides, Setting, Value};
use crate::{Status, TuneError, Tuner};

#[derive(Default)]
pub(super) struct Steering(HashMap<Arc<str>, Steered>);

struct Steered {
    /// By the code and the settings.
    configured: Settings,
    applied: Vec<Override>,
}

impl Steering {
    /// Puts the overrides into a subscription that has yet to start.
    pub(super) fn admit(&mut self, spec: &mut Spec, overrides: &Overrides) {
        let (configured, applied) = (spec.settings.clone(), overrides.of(&spec.name));
        let in_force = applied.iter().filter(|it| !it.lifted);
        in_force.for_each(|it| it.value.put_into(&mut spec.settings));
        (self.0).insert(
            spec.name.clone(),
            Steered {
                configured,
                applied,
            },
        );
    }

    pub(super) fn forget(&mut self, name: &str) {
        self.0.remove(name);
    }

    pub(super) fn starts_paused(&self, name: &str) -> bool {
        (self.0.get(name)).is_some_and(|it| it.configured.starts_paused)
    }

    /// Sets only what has changed since the last time, so a change to this replica alone stays.
    pub(super) fn apply(&mut self, overrides: &Overrides, control: &Control) {
        for (name, steered) in &mut self.0 {
            let wanted = overrides.of(name);
            if wanted == steered.applied {
                continue;
            }
            let tuner = control.tuner(name).ok();
            let Some(tuner) = tuner.filter(|it| it.snapshot().status != Status::Stopping) else {
                continue;
            };
            for setting in Setting::ALL {
                let [old, new] = [&steered.applied, &wanted]
                    .map(|all| all.iter().find(|it| it.value.setting() == setting));
                if old == new || (new.is_none() && old.is_some_and(|it| it.lifted)) {
                    continue;
                }
                let (subscription, value) =
                    (&**name, new.filter(|it| !it.lifted).map(|it| it.value));
                let result = match value {
                    Some(value) => value.set(&tuner),
                    None => restore(&tuner, setting, &steered.configured),
                };
                match (result, value) {
                    (Err(error), _) => tracing::warn!(subscription, "{error}"),
                    (_, Some(value)) => tracing::info!(subscription, "overridden: {value}"),
                    (_, None) => tracing::info!(subscription, ?setting, "an override was lifted"),
                }
            }
            steered.applied = wanted;
        }
    }
}

/// Gives a running subscription its setting back.
fn restore(tuner: &Tuner, setting: Setting, to: &Settings) -> Result<(), TuneError> {
    let value = match (setting, to.workers(), to.mailbox) {
        (Setting::Paused, ..) => Value::Paused(to.starts_paused),
        (Setting::Workers, Workers::Fixed(count), _) => Value::Workers(count),
        (Setting::Workers, Workers::Auto(range), _) => return tuner.set_workers_auto(range),
        (Setting::Mailbox, _, Some(count)) => Value::Mailbox(count),
        (Setting::Mailbox, _, None) => {
            tuner.set_mailbox_auto();
            return Ok(());
        }
        (Setting::Rate, ..) => Value::Rate(to.rate.map(|it| (it.messages, it.per))),
    };
    value.set(tuner)
}
