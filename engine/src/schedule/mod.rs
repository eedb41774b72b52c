//! A source whose messages are times.

mod ticks;
mod times;

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use callboard_core::{
    Codec, Message, Payload, Position,
    broker::{BrokerSource, Plan},
    one_line,
};
use jiff::Timestamp;
use serde_json::{Value, json};

use self::times::Times;

/// The subject of every tick.
pub(crate) const SUBJECT: &str = "tick";

/// A source of [`Tick`]s, on any broker. Each tick runs on one replica, with the retries and dead
/// letters of any message. The broker remembers the last one under the subscription's name.
#[derive(Clone, Debug)]
pub struct Schedule {
    rule: Rule,
    time_zone: Option<String>,
    missed: Missed,
}

#[derive(Clone, Debug)]
enum Rule {
    Cron(String),
    Every(Duration),
}

/// Which of the ticks run that fell due while no replica was up, or that one has waited over a minute
/// to start on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Missed {
    /// The last of them, once.
    #[default]
    Latest,
    /// Each of them, oldest first.
    All,
    /// None of them.
    None,
}

/// The message of a [`Schedule`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tick {
    /// When it was to run. It is the same in every attempt and on every replica.
    pub due: SystemTime,
}

impl Schedule {
    /// Ticks at the times of a cron expression, in UTC unless it has a
    /// [`time_zone`](Self::time_zone). That has five fields, as in `"0 2 * * MON-FRI"`, or six with
    /// the seconds first, or is a word such as `@daily`.
    pub fn cron(expression: impl Into<String>) -> Self {
        Self::new(Rule::Cron(expression.into()))
    }

    /// Ticks at the whole multiples of `period` since the Unix epoch, so an hour ticks on the hour.
    pub fn every(period: Duration) -> Self {
        Self::new(Rule::Every(period))
    }

    /// Reads the cron expression in this IANA zone, such as `"Europe/Berlin"`.
    ///
    /// A fixed time that daylight saving skips runs right after the gap, and one that it repeats runs
    /// once. An expression with `*` or a step in its time of day follows the clock.
    #[must_use]
    pub fn time_zone(mut self, name: impl Into<String>) -> Self {
        self.time_zone = Some(name.into());
        self
    }

    /// Which missed ticks run. The default is the latest.
    #[must_use]
    pub fn run_missed(mut self, missed: Missed) -> Self {
        self.missed = missed;
        self
    }

    fn new(rule: Rule) -> Self {
        Self {
            rule,
            time_zone: None,
            missed: Missed::default(),
        }
    }
}

impl BrokerSource for Schedule {
    fn protocol(&self) -> &'static str {
        ""
    }

    fn addresses(&self) -> Vec<&str> {
        Vec::new()
    }

    fn reads(&self, _: &str) -> bool {
        false
    }

    fn mistakes(&self) -> Vec<String> {
        Vec::from_iter(Times::of(self).err())
    }

    fn plan_mistakes(&self, _: &Plan, _: &[Plan]) -> Vec<String> {
        Vec::new()
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.rule {
            Rule::Every(period) => write!(f, "every {period:?}"),
            Rule::Cron(text) => {
                let zone = one_line(self.time_zone.as_deref().unwrap_or("UTC"), 120);
                write!(f, "cron {} in {zone}", one_line(text, 120))
            }
        }
    }
}

impl Tick {
    /// Its message: JSON whatever the mount's codec is, so that people can read its dead letter.
    fn message(due: Timestamp) -> Message {
        let mut message = Message::new(SUBJECT, json!({ "due": due.to_string() }).to_string());
        message.position = Position::Stream {
            sequence: due.as_millisecond() as u64,
            stored_at: due.as_nanosecond() as u64,
            consumer_sequence: 0,
            pending: 0,
        };
        message
    }
}

impl Payload for Tick {
    fn decode(message: &Message, _: &Codec) -> Result<Self, String> {
        let json: Value = serde_json::from_slice(&message.payload).unwrap_or_default();
        let due = json["due"]
            .as_str()
            .and_then(|it| it.parse::<Timestamp>().ok());
        let due = due.and_then(|it| it.try_into().ok());
        let due = due.ok_or("it is no tick; mount this handler on a `Schedule`")?;
        Ok(Self { due })
    }
}
