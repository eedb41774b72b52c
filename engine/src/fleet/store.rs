//! The overrides' log. Each record is JSON and has them all, and the last that can be read counts.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use callboard_core::broker::LogStore;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{Change, Overrides};
use crate::{BrokerError, ErrorKind};

const LOG: &str = "fleet-overrides";
const FORMAT: u32 = 1;
const MAX_BYTES: usize = 512 << 10;
/// The records at which a writer has the earlier ones removed.
const TRIM_AT: usize = 32;

#[derive(Deserialize, Serialize)]
struct Record {
    format: u32,
    #[serde(flatten)]
    overrides: Overrides,
}

#[derive(Default)]
pub(super) struct Stored {
    pub(super) overrides: Overrides,
    /// How many records after that one could not be read.
    pub(super) unreadable: usize,
    records: usize,
}

fn decode(bytes: &[u8]) -> Option<Overrides> {
    let bytes = (bytes.len() <= MAX_BYTES).then_some(bytes)?;
    let Record { format, overrides } = serde_json::from_slice(bytes).ok()?;
    let is_valid = overrides.overrides.iter().all(|it| it.value.is_valid());
    (format == FORMAT && is_valid).then_some(overrides)
}

fn encode(overrides: Overrides) -> Bytes {
    let format = FORMAT;
    let record = serde_json::to_vec(&Record { format, overrides });
    record.expect("it is plain data").into()
}

async fn read(logs: &dyn LogStore) -> Result<Stored, BrokerError> {
    let (mut cursor, mut stored) = (logs.read(LOG).await?, Stored::default());
    loop {
        let records = cursor.next().await?;
        if records.is_empty() {
            return Ok(stored);
        }
        stored.records += records.len();
        for record in records {
            match decode(&record) {
                Some(overrides) => (stored.overrides, stored.unreadable) = (overrides, 0),
                None => stored.unreadable += 1,
            }
        }
    }
}

/// A reading that a trim overtakes can end on an old record or on none, which would lift a pause.
/// So one that is not `known` to be later is repeated.
pub(super) async fn load(logs: &dyn LogStore, known: &Overrides) -> Result<Stored, BrokerError> {
    let first = read(logs).await?;
    match known.revision > 0 && first.overrides.revision >= known.revision {
        true => Ok(first),
        false => read(logs).await,
    }
}

/// Whether the overrides can be read.
pub(crate) async fn check(logs: Option<&dyn LogStore>) -> Result<(), BrokerError> {
    read(logs.ok_or_else(no_logs)?).await.map(drop)
}

pub(super) fn no_logs() -> BrokerError {
    BrokerError::invalid("its broker keeps no logs")
}

/// Stores `changes` on top of whatever others store. Nothing is sent after `deadline`, and the error
/// says whether something was.
pub(super) async fn update(
    logs: &dyn LogStore,
    subscription: &str,
    changes: &[Change],
    deadline: Instant,
) -> Result<Overrides, BrokerError> {
    let mut was_sent = false;
    loop {
        let attempt = async {
            let mut writer = logs.claim(LOG).await?;
            let mut stored = read(logs).await?;
            (stored.overrides).change(subscription, changes, SystemTime::now());
            let record = encode(stored.overrides.clone());
            if record.len() > MAX_BYTES.min(logs.max_record()) {
                return Err(BrokerError::invalid(
                    "there are too many overrides; lift some",
                ));
            }
            if Instant::now() > deadline {
                return Err(BrokerError::unavailable("the broker was too slow"));
            }
            was_sent = true;
            let offset = writer.append(record).await?;
            if stored.records >= TRIM_AT {
                let _ = writer.trim(offset).await;
            }
            Ok(stored.overrides)
        };
        let error = match attempt.await {
            Ok(overrides) => return Ok(overrides),
            Err(error) => error,
        };
        if !matches!(error.kind(), ErrorKind::Busy | ErrorKind::Unavailable)
            || Instant::now() > deadline
        {
            return Err(error.context(match was_sent {
                true => "the change may not be stored; see the status, and try again",
                false => "nothing was changed",
            }));
        }
        // At random, so that two writers do not keep fencing each other.
        sleep(Duration::from_millis(fastrand::u64(20..500))).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::{Setting, Value};

    const FIXTURE: &str = include_str!("fixtures/format-1.json");

    #[test]
    fn format_1_is_read_and_written() {
        let (mut overrides, now) = (Overrides::default(), SystemTime::UNIX_EPOCH);
        let rate = Value::Rate(Some((100, Duration::from_millis(1500))));
        let billing = [Value::Paused(true), Value::Workers(8), rate].map(Change::Set);
        let audit = [Value::Mailbox(500), Value::Rate(None)].map(Change::Set);
        overrides.change("billing", &billing, now);
        overrides.change("audit", &audit, now);
        overrides.change("billing", &[Change::Lift(Setting::Workers)], now);
        assert_eq!(decode(FIXTURE.as_bytes()).unwrap(), overrides);
        assert_eq!(encode(overrides), FIXTURE.trim());
    }

    #[test]
    fn a_record_of_another_format_or_past_a_limit_is_not_read() {
        for (good, bad) in [
            (r#""format":1"#, r#""format":2"#),
            (r#""mailbox":500"#, r#""mailbox":0"#),
            (r#""workers":8"#, r#""workers":1000001"#),
            ("[100,", "[0,"),
            ("]}\n", ""),
            ("]}\n", &format!("]}}{}", " ".repeat(MAX_BYTES))),
        ] {
            assert_eq!(
                decode(FIXTURE.replace(good, bad).as_bytes()),
                None,
                "{good}"
            );
        }
    }

    #[test]
    fn a_repeat_keeps_its_time_and_a_lifted_override_goes_after_a_day() {
        let (mut overrides, start) = (Overrides::default(), SystemTime::UNIX_EPOCH);
        let later = start + Duration::from_hours(25);
        let pause = [Change::Set(Value::Paused(true))];
        overrides.change("billing", &pause, start);
        overrides.change("audit", &[Change::Unpause], start);
        let first = overrides.of("billing");
        overrides.change("billing", &pause, later);
        assert_eq!(overrides.overrides.len(), 1);
        assert_eq!(overrides.overrides[0].since, first[0].since);
        assert_ne!(overrides.overrides, first);
    }
}
