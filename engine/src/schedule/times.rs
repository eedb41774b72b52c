//! When a schedule ticks, in milliseconds since the Unix epoch.

use std::time::Duration;

use callboard_core::{MAX_DELAY, one_line};
use croner::{
    Cron,
    parser::{CronParser, FixedTimeRule, Year},
};
use jiff::{Timestamp, ZonedDateTime, tz::TimeZone};

use super::{Rule, Schedule};

pub(super) enum Times {
    Cron(Box<Cron>, TimeZone),
    Every(u64),
}

impl Times {
    /// Fails with the mistake in `schedule`.
    pub(super) fn of(schedule: &Schedule) -> Result<Self, String> {
        match (&schedule.rule, &schedule.time_zone) {
            (Rule::Cron(text), zone) => Self::cron(text, zone.as_deref()),
            (Rule::Every(period), None) => Self::every(*period),
            (Rule::Every(_), Some(_)) => {
                Err("`every` knows no time zone; for a local time of day use `cron`".into())
            }
        }
    }

    fn every(period: Duration) -> Result<Self, String> {
        let millis = period.as_millis() as u64;
        if period.is_zero() || period > MAX_DELAY || Duration::from_millis(millis) != period {
            return Err(format!(
                "every({period:?}) must be a whole number of milliseconds, from 1 ms to ten years"
            ));
        }
        Ok(Self::Every(millis))
    }

    fn cron(text: &str, zone: Option<&str>) -> Result<Self, String> {
        let zone = zone.map_or(Ok(TimeZone::UTC), |name| {
            let zone = TimeZone::get(name).ok().filter(|it| !it.is_unknown());
            zone.ok_or_else(|| {
                let name = one_line(name, 120);
                format!(
                    "the time zone {name:?} is unknown; use an IANA name such as \"Europe/Berlin\""
                )
            })
        })?;
        let explain =
            |fault: &str| format!("the cron expression {:?} {fault}", one_line(text, 120));
        // As in Vixie cron, "0 2,14 * * *" names fixed times too.
        let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard);
        let cron = parser.year(Year::Disallowed).build().parse(text);
        let cron = cron.map_err(|error| {
            let cause = one_line(&error.to_string(), 300);
            explain(&format!(
                "cannot be read: {}. The fields are minute, hour, day, month and weekday, as in \
                 \"30 2 * * MON-FRI\". Seconds may come first, and a zone goes into `time_zone`",
                cause.trim_end_matches('.')
            ))
        })?;
        let times = Self::Cron(Box::new(cron), zone);
        let first = times.after(super::ticks::now());
        first
            .map(|_| times)
            .ok_or_else(|| explain("matches no date"))
    }

    /// The first tick that is later than `time`.
    pub(super) fn after(&self, time: u64) -> Option<u64> {
        match self {
            Self::Every(period) => (time / period + 1).checked_mul(*period),
            Self::Cron(cron, zone) => millis(
                cron.find_next_occurrence(&second(time, zone)?, false)
                    .ok()?,
            ),
        }
    }

    /// The last tick from `first`, which is one, through `time`.
    pub(super) fn last(&self, first: u64, time: u64) -> u64 {
        // Searching forwards only, a repeated hour cannot give a tick that `after` would not.
        let (mut found, mut bound) = (first, time);
        while found < bound {
            let middle = found + (bound - found) / 2;
            match self.after(middle).filter(|it| *it <= time) {
                Some(later) => found = later,
                None => bound = middle,
            }
        }
        found
    }
}

/// The whole second that `time` is in.
fn second(time: u64, zone: &TimeZone) -> Option<ZonedDateTime> {
    let time = Timestamp::from_second((time / 1000) as i64).ok()?;
    Some(time.to_zoned_datetime(zone.clone()))
}

fn millis(time: ZonedDateTime) -> Option<u64> {
    time.timestamp().as_millisecond().try_into().ok()
}
