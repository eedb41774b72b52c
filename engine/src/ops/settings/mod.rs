//! Settings from a TOML file and the environment, which override those in the code.

mod sources;

use std::path::Path;

use callboard_actors::Limit;

use self::sources::Entry;
use super::human;
use crate::{Backoff, Engine, Error, Mount, Problem, app::Blueprint};

type Setter = fn(&mut Mount, &str) -> Result<(), String>;

#[rustfmt::skip]
const SETTERS: [(&str, Setter); 9] = [
    ("workers", |mount, text| Limit::WORKERS.parse(text).map(|it| _ = mount.workers(it))),
    ("mailbox", |mount, text| Limit::MAILBOX.parse(text).map(|it| _ = mount.mailbox(it))),
    ("timeout", |mount, text| human::duration(text).map(|it| _ = mount.timeout(it))),
    ("max_failures", |mount, text| Limit::MAX_FAILURES.parse(text).map(|it| _ = mount.max_failures(it as u32))),
    ("give_up_after", |mount, text| human::duration(text).map(|it| _ = mount.give_up_after(it))),
    ("max_attempts", |mount, text| Limit::MAX_ATTEMPTS.parse(text).map(|it| _ = mount.max_attempts(it as u32))),
    ("backoff", |mount, text| backoff(text).map(|it| _ = mount.backoff(it))),
    ("paused", |mount, text| switch(text).map(|it| mount.plan.settings.starts_paused = it)),
    ("rate", |mount, text| human::rate(text).map(|it| mount.plan.settings.rate = it)),
];

/// `10s`, or `1s..5m` for one that doubles.
fn backoff(text: &str) -> Result<Backoff, String> {
    let duration = |part| {
        let help = |_| format!("{text:?} is no backoff; write one like \"10s\" or \"1s..5m\"");
        human::duration(part).map_err(help)
    };
    let Some((first, max)) = text.split_once("..") else {
        return duration(text).map(Backoff::fixed);
    };
    let (first, max) = (duration(first)?, duration(max)?);
    match !first.is_zero() && first <= max {
        true => Ok(Backoff::exponential(first, max)),
        false => Err(format!("the backoff {text:?} must rise, from above zero")),
    }
}

fn switch(text: &str) -> Result<bool, String> {
    let parsed = text.trim().to_lowercase().parse();
    parsed.map_err(|_| format!("{text:?} is not true or false"))
}

impl<S> Engine<S> {
    /// Overrides brokers' and subscriptions' settings from a TOML `file`, if one is given, and
    /// then from the variables that begin with `CALLBOARD__`. Call it after the last
    /// [`with_broker`](Self::with_broker); `#[callboard::app]` does.
    ///
    /// ```toml
    /// [brokers.nats]                 # CALLBOARD__BROKERS__NATS__URL
    /// url = "nats://nats:4222"
    /// token_file = "/secrets/nats"
    ///
    /// [subscriptions.reconcile]      # CALLBOARD__SUBSCRIPTIONS__RECONCILE__WORKERS, ...
    /// workers = 16
    /// mailbox = 1000
    /// timeout = "30s"
    /// max_attempts = 5
    /// rate = "100/s"
    /// ```
    pub fn load_settings(mut self, file: Option<&Path>) -> Result<Self, Error> {
        let mut entries = file
            .map_or(Ok(Vec::new()), sources::file)
            .map_err(Problem::general)?;
        entries.extend(sources::environment().map_err(Problem::general)?);
        let problems = entries.iter().filter_map(|entry| {
            let mistake = apply(&mut self.blueprint, entry).err()?;
            Some(Problem::general(format!("{}: {mistake}", entry.origin)))
        });
        let problems: Vec<_> = problems.collect();
        if problems.is_empty() {
            Ok(self)
        } else {
            Err(Error::Startup(problems))
        }
    }
}

fn apply(app: &mut Blueprint, Entry { path, value, .. }: &Entry) -> Result<(), String> {
    let is_broker = pick("section", &path[0], &["brokers", "subscriptions"])? == 0;
    let [_, name, key] = &path[..] else {
        return Err("a setting is `brokers.NAME.KEY` or `subscriptions.NAME.KEY`".into());
    };
    let value = || {
        value
            .as_deref()
            .ok_or("it must be a whole number, a string, true or false")
    };
    if is_broker {
        let names = app
            .brokers
            .iter()
            .map(|(broker, list)| list.broker_name.as_deref().unwrap_or(broker.0.protocol()));
        let broker = pick("broker", name, &names.collect::<Vec<_>>())?;
        let mut settings = app.brokers[broker].0.0.settings();
        if settings.is_empty() {
            return Err("this broker has no settings, since it does not connect by a URL".into());
        }
        let key = pick("key", key, &Vec::from_iter(settings.iter().map(|it| it.0)))?;
        value()?.clone_into(settings[key].1);
        return Ok(());
    }
    let mut mounts: Vec<_> = app
        .brokers
        .iter_mut()
        .flat_map(|(_, it)| &mut it.mounts)
        .collect();
    let mount = pick(
        "subscription",
        name,
        &mounts.iter().map(|it| &*it.plan.name).collect::<Vec<_>>(),
    )?;
    let (_, set) = SETTERS[pick("key", key, &SETTERS.map(|(key, _)| key))?];
    set(mounts[mount], value()?)
}

/// Which of `known` is meant. Case and punctuation need not match, since a variable's name cannot.
fn pick(what: &str, given: &str, known: &[&str]) -> Result<usize, String> {
    let plain = |name: &str| {
        name.to_lowercase()
            .replace(|c: char| !c.is_alphanumeric(), "_")
    };
    let places = |is_meant: &dyn Fn(&str) -> bool| -> Vec<_> {
        (0..known.len()).filter(|it| is_meant(known[*it])).collect()
    };
    let (exact, alike) = (
        places(&|it| it == given),
        places(&|it| plain(it) == plain(given)),
    );
    match (&exact[..], &alike[..]) {
        ([one], _) | (_, [one]) => Ok(*one),
        (_, []) => {
            let likeness = |name: &str| strsim::jaro(&plain(given), &plain(name));
            let nearest = known
                .iter()
                .max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
            let hint = match nearest.filter(|it| likeness(it) > 0.85) {
                Some(nearest) => format!("did you mean {nearest:?}? There"),
                None => "there".to_owned(),
            };
            let all = if known.is_empty() {
                "none".to_owned()
            } else {
                known.join(", ")
            };
            Err(format!("there is no {what} {given:?}; {hint} are {all}"))
        }
        _ => Err(format!(
            "{given:?} could be more than one {what}; name them apart in the code"
        )),
    }
}
