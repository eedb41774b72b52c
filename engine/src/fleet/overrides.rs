//! What operators have set for every replica.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use callboard_actors::{Limit, Settings, Workers};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Rate, TuneError, Tuner,
    words::{self, timestamp},
};

/// How long a lifted override stays in the record.
const KEEP_LIFTED: Duration = Duration::from_hours(24);

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Overrides {
    /// How many changes there have been.
    pub(crate) revision: u64,
    pub(crate) overrides: Vec<Override>,
}

/// One setting of one subscription.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Override {
    pub(crate) subscription: String,
    pub(crate) value: Value,
    /// It then only tells the replicas that run to go back to their code and settings.
    pub(crate) lifted: bool,
    pub(crate) since: String,
    /// Of its latest change. A new one also reaches a replica that was changed on its own since.
    revision: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[cfg_attr(feature = "macros", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub(crate) enum Setting {
    #[cfg_attr(feature = "macros", value(alias = "pause"))]
    Paused,
    Workers,
    Mailbox,
    Rate,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Value {
    Paused(bool),
    Workers(usize),
    Mailbox(usize),
    /// Messages, and their period.
    Rate(Option<(u32, Duration)>),
}

#[derive(Clone, Copy)]
pub(crate) enum Change {
    Set(Value),
    Lift(Setting),
    /// Ends every pause of the replicas that run, and leaves nothing in force.
    Unpause,
}

impl Setting {
    pub(crate) const ALL: [Self; 4] = [Self::Paused, Self::Workers, Self::Mailbox, Self::Rate];
}

impl Value {
    pub(crate) fn setting(self) -> Setting {
        match self {
            Self::Paused(_) => Setting::Paused,
            Self::Workers(_) => Setting::Workers,
            Self::Mailbox(_) => Setting::Mailbox,
            Self::Rate(_) => Setting::Rate,
        }
    }

    pub(super) fn is_valid(self) -> bool {
        let mistake = match self {
            Self::Paused(_) | Self::Rate(None) => None,
            Self::Workers(count) => Limit::WORKERS.mistake(count),
            Self::Mailbox(count) => Limit::MAILBOX.mistake(count),
            Self::Rate(Some((messages, per))) => Limit::rate_mistake(Rate { messages, per }),
        };
        mistake.is_none()
    }

    /// Sets it in a subscription that runs.
    pub(crate) fn set(self, tuner: &Tuner) -> Result<(), TuneError> {
        match self {
            Self::Paused(true) => tuner.pause(),
            Self::Paused(false) => tuner.resume(),
            Self::Workers(count) => tuner.set_workers(count)?,
            Self::Mailbox(count) => tuner.set_mailbox(count)?,
            Self::Rate(Some((messages, per))) => tuner.set_rate_limit(messages, per)?,
            Self::Rate(None) => tuner.remove_rate_limit(),
        }
        Ok(())
    }

    /// Sets it in one that has yet to start.
    pub(super) fn put_into(self, settings: &mut Settings) {
        match self {
            Self::Paused(is_paused) => settings.starts_paused = is_paused,
            Self::Workers(count) => settings.workers = Some(Workers::Fixed(count)),
            Self::Mailbox(count) => settings.mailbox = Some(count),
            Self::Rate(rate) => settings.rate = rate.map(|(messages, per)| Rate { messages, per }),
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Paused(true) => write!(f, "paused"),
            Self::Paused(false) => write!(f, "resumed"),
            Self::Workers(count) => write!(f, "workers {count}"),
            Self::Mailbox(count) => write!(f, "mailbox {count}"),
            Self::Rate(None) => write!(f, "no rate limit"),
            Self::Rate(Some((messages, per))) => {
                write!(f, "rate limit {}", words::rate(Rate { messages, per }))
            }
        }
    }
}

impl Overrides {
    /// Those of one subscription, lifted ones too.
    pub(super) fn of(&self, subscription: &str) -> Vec<Override> {
        let all = self.overrides.iter();
        Vec::from_iter(all.filter(|it| it.subscription == subscription).cloned())
    }

    pub(crate) fn in_force(&self) -> impl Iterator<Item = &Override> {
        self.overrides.iter().filter(|it| !it.lifted)
    }

    pub(super) fn change(&mut self, subscription: &str, changes: &[Change], now: SystemTime) {
        let is_old = |it: &Override| {
            let since = it.since.parse::<Timestamp>().unwrap_or_default();
            let age = SystemTime::try_from(since).map(|it| now.duration_since(it));
            matches!(age, Ok(Ok(age)) if age > KEEP_LIFTED)
        };
        self.overrides.retain(|it| !(it.lifted && is_old(it)));
        self.revision = self.revision.wrapping_add(1);
        for change in changes {
            let find = |setting| {
                let is_it = |it: &Override| it.value.setting() == setting;
                (self.overrides.iter()).position(|it| it.subscription == subscription && is_it(it))
            };
            let (value, lifted) = match *change {
                Change::Set(value) => (value, false),
                Change::Unpause => (Value::Paused(false), true),
                Change::Lift(setting) => match find(setting).map(|it| &self.overrides[it]) {
                    Some(it) if !it.lifted => (it.value, true),
                    _ => continue,
                },
            };
            let old = find(value.setting()).map(|place| self.overrides.remove(place));
            let same = old.filter(|it| it.value == value && !it.lifted && !lifted);
            self.overrides.push(Override {
                subscription: subscription.to_owned(),
                value,
                lifted,
                since: same.map_or_else(|| timestamp(now), |it| it.since),
                revision: self.revision,
            });
        }
    }
}
