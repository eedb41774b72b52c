//! Comparing a durable's filter with the subjects that the code names.
//!
//! The server changes a filter without moving the consumer. So it never delivers what is stored on
//! a subject that is taken out, nor what it has passed on one that is put in.

use callboard_core::BrokerError;
use serde_json::Value;

use super::config::stored_subjects;
use crate::{
    JetStreamSubject,
    connection::api::{Api, ApiError, texts},
    source::Start,
    subject,
};

/// Past this many subjects to look into, a change counts as unsafe.
const MAX_LOOKUPS: usize = 1000;

pub(in crate::jetstream) fn of(config: &Value) -> Vec<&str> {
    let mut filters = texts(&config["filter_subjects"]);
    filters.extend(
        config["filter_subject"]
            .as_str()
            .filter(|it| !it.is_empty()),
    );
    if filters.is_empty() {
        vec![">"]
    } else {
        filters
    }
}

/// Permissions are commonly granted on the form that ends in the filter.
pub(in crate::jetstream) fn create_operation(stream: &str, name: &str, config: &Value) -> String {
    let filter = config["filter_subject"].as_str();
    let filter = filter.map(|it| format!(".{it}")).unwrap_or_default();
    format!("CONSUMER.CREATE.{stream}.{name}{filter}")
}

pub(in crate::jetstream) fn set(config: &mut Value, subjects: &[String]) {
    if let Some(fields) = config.as_object_mut() {
        fields.retain(|field, _| !field.starts_with("filter_subject"));
    }
    match subjects {
        [one] => config["filter_subject"] = one.as_str().into(),
        several => config["filter_subjects"] = several.into(),
    }
}

/// The patterns of a stream's `stored` that `these` let through, and `those` not wholly.
pub(in crate::jetstream) fn beyond(these: &[&str], those: &[&str], stored: &[&str]) -> Vec<String> {
    let pairs = these
        .iter()
        .flat_map(|one| stored.iter().map(move |other| (one, other)));
    let read = pairs.filter_map(|(one, other)| subject::intersection(one, other));
    read.filter(|it| !those.iter().any(|other| subject::covers(other, it)))
        .collect()
}

/// Whether the durable's filter has to change. An error says that it has to and must not.
pub(super) async fn may_change(
    api: &Api,
    stream: &Value,
    durable: &Value,
    source: &JetStreamSubject,
) -> Result<bool, BrokerError> {
    let (old, stored) = (of(&durable["config"]), stored_subjects(stream));
    let new: Vec<_> = source.subjects.iter().map(String::as_str).collect();
    let (removed, added) = (beyond(&old, &new, &stored), beyond(&new, &old, &stored));
    // To a user who cannot see the stream, no filter may well mean the same as the code's.
    if (removed.is_empty() && added.is_empty()) || (stream.is_null() && old == [">"]) {
        return Ok(false);
    }
    let number = |pointer| {
        durable
            .pointer(pointer)
            .and_then(Value::as_u64)
            .unwrap_or(0)
    };
    let unfinished = match number("/num_pending") + number("/num_ack_pending") {
        0 => 0..0,
        _ => number("/ack_floor/stream_seq") + 1..u64::MAX,
    };
    let search = Search {
        api,
        stream: &source.stream,
    };
    let finding = async {
        if let Some(subject) = search.find(&removed, &new, unfinished).await? {
            return Ok(Some(format!(
                "drop unhandled messages on {subject:?}; read those too with `.and_subject(..)`, or"
            )));
        }
        let first = match source.start {
            Start::Latest => return Ok(None),
            Start::Sequence(start) => start,
            Start::Earliest | Start::Time(_) => 1,
        };
        // An idle consumer passes over others' messages, which its description does not show.
        let (delivered, mut next) = (number("/delivered/stream_seq"), u64::MAX);
        for filter in old.iter().filter(|_| !added.is_empty()) {
            next = next.min(search.next(filter, delivered + 1).await?.unwrap_or(next));
        }
        let passed = first..next;
        let skipped = search.find(&added, &old, passed).await?;
        Ok(skipped.map(|subject| format!("skip stored messages on {subject:?};")))
    };
    let harm = finding.await.unwrap_or_else(|error: ApiError| {
        Some(format!(
            "perhaps lose messages, which cannot be checked ({error});"
        ))
    });
    match harm {
        None => Ok(true),
        Some(harm) => Err(BrokerError::invalid(format!(
            "durable {} filters {old:?}, and changing that to {new:?} would {harm} use another \
             durable name, or change the durable yourself",
            durable["name"]
        ))),
    }
}

struct Search<'a> {
    api: &'a Api,
    stream: &'a str,
}

impl Search<'_> {
    async fn next(&self, subject: &str, from: u64) -> Result<Option<u64>, ApiError> {
        let found = self.api.message(self.stream, subject, from).await?;
        Ok(found.and_then(|it| it["message"]["seq"].as_u64()))
    }

    /// A subject that has a message among `sequences`, and matches `patterns` but not `except`.
    async fn find(
        &self,
        patterns: &[String],
        except: &[&str],
        sequences: std::ops::Range<u64>,
    ) -> Result<Option<String>, ApiError> {
        for pattern in patterns.iter().filter(|_| !sequences.is_empty()) {
            let mut subjects = vec![pattern.clone()];
            if except.iter().any(|it| subject::overlap(it, pattern)) {
                let counts = self.api.counts(self.stream, pattern).await?;
                subjects = counts.into_iter().map(|(subject, _)| subject).collect();
                // The server lists 100,000 at most.
                let is_whole = subjects.len() < 100_000;
                subjects.retain(|it| !except.iter().any(|other| subject::covers(other, it)));
                if subjects.len() > MAX_LOOKUPS || !is_whole {
                    return Err(ApiError::Failed(format!(
                        "{pattern:?} has too many subjects"
                    )));
                }
            }
            for subject in subjects {
                let sequence = self.next(&subject, sequences.start).await?;
                if sequence.is_some_and(|it| sequences.contains(&it)) {
                    return Ok(Some(subject));
                }
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filters_differ_only_in_what_the_stream_can_hold() {
        assert!(beyond(&[">"], &["eu", "us"], &["eu", "us"]).is_empty());
        assert!(beyond(&["a.*"], &["a.>"], &["a.>"]).is_empty());
        assert_eq!(beyond(&["a.>"], &["a.*"], &["*.>"]), ["a.>"]);
        assert_eq!(beyond(&[">"], &["eu"], &["eu", "us"]), ["us"]);
    }
}
