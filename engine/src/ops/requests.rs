//! What an operator asks for, in the same words on the command line and over HTTP.

use std::{num::NonZero, time::SystemTime};

use callboard_actors::Limit;
use jiff::{Timestamp, civil::Date, tz::TimeZone};
use serde::{Deserialize, Serialize};

use super::human;
use crate::{Cause, LetterError, ReplayOptions, Selection, fleet::Value};

#[derive(Default, Deserialize, Serialize)]
#[cfg_attr(feature = "macros", derive(clap::Args))]
// A misspelt filter must not select everything.
#[serde(deny_unknown_fields)]
pub(crate) struct Filter {
    /// Only the letters of this subscription
    #[cfg_attr(feature = "macros", arg(long, short, value_name = "NAME"))]
    subscription: Option<String>,
    /// Only those with this cause, such as undecodable, rejected or max-attempts
    #[cfg_attr(feature = "macros", arg(long))]
    cause: Option<String>,
    /// Only those with this error. In it, # stands for a number or an id, and "#" for quoted text
    #[cfg_attr(feature = "macros", arg(long, value_name = "TEXT"))]
    error: Option<String>,
    /// Only those from this time on: 2h (ago), 2027-01-31 (UTC) or 2027-01-31T09:00:00Z
    #[cfg_attr(feature = "macros", arg(long, value_name = "TIME"))]
    since: Option<String>,
    /// Only those before this time
    #[cfg_attr(feature = "macros", arg(long, value_name = "TIME"))]
    until: Option<String>,
    /// Only the one with this id
    #[cfg_attr(feature = "macros", arg(long, conflicts_with = "after"))]
    id: Option<String>,
    /// Only those after the one with this id, for the next page
    #[cfg_attr(feature = "macros", arg(long, value_name = "ID"))]
    after: Option<String>,
    /// No more than this many
    #[cfg_attr(feature = "macros", arg(long, value_name = "COUNT"))]
    limit: Option<NonZero<u64>>,
}

impl TryFrom<Filter> for Selection {
    type Error = LetterError;

    fn try_from(filter: Filter) -> Result<Self, LetterError> {
        let time = |text: Option<String>| text.as_deref().map(time).transpose();
        Ok(Self {
            subscription: filter.subscription,
            cause: filter.cause.as_deref().map(cause).transpose()?,
            error: filter.error,
            since: time(filter.since)?,
            until: time(filter.until)?,
            id: filter.id,
            after: filter.after,
            limit: filter.limit.map(NonZero::get),
        })
    }
}

/// Its times are exact, so it means the same later.
impl From<Selection> for Filter {
    fn from(selection: Selection) -> Self {
        let time = |time: Option<SystemTime>| Some(Timestamp::try_from(time?).ok()?.to_string());
        Self {
            subscription: selection.subscription,
            cause: selection.cause.map(|it| it.to_string()),
            error: selection.error,
            since: time(selection.since),
            until: time(selection.until),
            id: selection.id,
            after: selection.after,
            limit: selection.limit.and_then(NonZero::new),
        }
    }
}

fn cause(text: &str) -> Result<Cause, LetterError> {
    let names: Vec<_> = Cause::ALL.iter().map(Cause::to_string).collect();
    let place = names
        .iter()
        .position(|it| it.eq_ignore_ascii_case(&text.replace('_', "-")));
    let help = || format!("there is no cause {text:?}; there are {}", names.join(", "));
    place
        .map(|it| Cause::ALL[it])
        .ok_or_else(|| LetterError::Request(help()))
}

fn time(text: &str) -> Result<SystemTime, LetterError> {
    // A date's parser would also take a time of day, and ignore it.
    let day = || {
        let date = text
            .parse::<Date>()
            .ok()
            .filter(|_| !text.contains([':', 'T', 't', ' ']))?;
        TimeZone::UTC.to_timestamp(date.into()).ok()
    };
    let ago = || {
        Timestamp::now()
            .checked_sub(human::duration(text).ok()?)
            .ok()
    };
    let time = text.parse::<Timestamp>().ok().or_else(day).or_else(ago);
    time.and_then(|it| it.try_into().ok()).ok_or_else(|| {
        LetterError::Request(format!(
            "{text:?} is no time; write one like \"2h\", \"2027-01-31\" or \"2027-01-31T09:00:00Z\""
        ))
    })
}

#[derive(Default, Deserialize)]
#[cfg_attr(feature = "macros", derive(clap::Args))]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Pace {
    /// Only decode each letter as today's handler would; call none and remove nothing
    #[cfg_attr(feature = "macros", arg(long))]
    dry_run: bool,
    /// Letters a second [default: the mount's rate limit]
    #[cfg_attr(feature = "macros", arg(long, value_name = "COUNT"))]
    rate: Option<NonZero<u32>>,
    /// Runs of each letter [default: the mount's max_attempts, or 1]
    #[cfg_attr(feature = "macros", arg(long, value_name = "COUNT"))]
    attempts: Option<NonZero<u32>>,
    /// Stop once this many letters have failed again [default: 25]
    #[cfg_attr(feature = "macros", arg(long, value_name = "COUNT"))]
    max_failures: Option<NonZero<u64>>,
}

impl From<Pace> for ReplayOptions {
    fn from(pace: Pace) -> Self {
        Self {
            dry_run: pace.dry_run,
            rate: pace.rate,
            attempts: pace.attempts,
            max_failures: pace.max_failures.unwrap_or(Self::default().max_failures),
        }
    }
}

// The counts take any value, so that a wrong one is refused with its limit and not by the parser.
#[derive(Deserialize, Serialize)]
#[cfg_attr(
    feature = "macros",
    derive(clap::Args),
    group(required = true, multiple = true)
)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tuning {
    /// Calls at once
    #[cfg_attr(feature = "macros", arg(long, value_name = "COUNT", allow_negative_numbers = true, value_parser = count(Limit::WORKERS)))]
    workers: Option<serde_json::Value>,
    /// Messages that may wait for a worker
    #[cfg_attr(feature = "macros", arg(long, value_name = "COUNT", allow_negative_numbers = true, value_parser = count(Limit::MAILBOX)))]
    mailbox: Option<serde_json::Value>,
    /// A rate limit such as 100/s, or none
    #[cfg_attr(feature = "macros", arg(long))]
    rate: Option<String>,
}

impl Tuning {
    /// Checks all of it, so that a refused request changes nothing.
    pub(crate) fn values(&self) -> Result<Vec<Value>, String> {
        let count = |limit: Limit, value: &Option<serde_json::Value>| {
            let count = value.as_ref();
            (count.map(|it| limit.parse(it.as_str().unwrap_or(&it.to_string())))).transpose()
        };
        let rate = self.rate.as_deref().map(human::rate).transpose()?;
        let values = [
            rate.map(|it| Value::Rate(it.map(|it| (it.messages, it.per)))),
            count(Limit::WORKERS, &self.workers)?.map(Value::Workers),
            count(Limit::MAILBOX, &self.mailbox)?.map(Value::Mailbox),
        ];
        Ok(values.into_iter().flatten().collect())
    }
}

#[cfg(feature = "macros")]
fn count(limit: Limit) -> impl Fn(&str) -> Result<serde_json::Value, String> + Clone {
    move |text| limit.parse(text).map(Into::into)
}
