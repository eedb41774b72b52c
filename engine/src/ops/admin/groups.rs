//! Letters grouped by their error.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use axum::{Json, extract::Query};
use serde_json::{Value, json};

use super::{Answer, App};
use crate::{
    LetterError, Letters, Selection, StoredLetter, ops::requests::Filter, words::timestamp,
};

/// A subscription's errors that are told apart, which bounds the memory.
const MAX_GROUPS: usize = 1000;
/// The largest of those, which are answered.
const GROUPS_SHOWN: usize = 20;

struct Group {
    /// The error of all its letters, or their pattern if they differ.
    error: String,
    count: u64,
    newest: SystemTime,
}

/// One subscription's letters.
#[derive(Default)]
struct Tally {
    total: u64,
    newest: Option<SystemTime>,
    /// By cause and pattern.
    groups: BTreeMap<(String, String), Group>,
}

impl Tally {
    async fn of(mut letters: Letters) -> Result<Self, LetterError> {
        let mut tally = Self::default();
        while let Some(letter) = letters.recv().await? {
            tally.add(letter);
        }
        Ok(tally)
    }

    fn add(&mut self, letter: StoredLetter) {
        self.total += 1;
        self.newest = self.newest.max(Some(letter.time));
        let key = (letter.cause.clone(), letter.error_pattern());
        if let Some(group) = self.groups.get_mut(&key) {
            group.count += 1;
            group.newest = group.newest.max(letter.time);
            if group.error != letter.error {
                group.error = key.1;
            }
        } else if self.groups.len() < MAX_GROUPS {
            let (error, count, newest) = (letter.error, 1, letter.time);
            self.groups.insert(
                key,
                Group {
                    error,
                    count,
                    newest,
                },
            );
        }
    }

    /// Not in the order of their size, which would have them change places as letters come.
    fn largest(self, subscription: &str) -> impl Iterator<Item = Value> {
        let mut groups = Vec::from_iter(self.groups);
        groups.sort_by_key(|(_, group)| Reverse(group.count));
        groups.truncate(GROUPS_SHOWN);
        groups.sort_by(|a, b| a.0.cmp(&b.0));
        groups.into_iter().map(move |((cause, _), group)| {
            json!({
                "subscription": subscription,
                "cause": cause,
                "error": group.error,
                "count": group.count,
                "newest": timestamp(group.newest),
            })
        })
    }
}

/// Each subscription is read by itself, so that a store that is away or busy hides no other.
pub(super) async fn count(admin: App, Query(filter): Query<Filter>) -> Answer {
    let selection = Selection::try_from(filter)?;
    let names = match &selection.subscription {
        Some(name) => vec![name.clone()],
        None => Vec::from_iter(
            admin
                .app
                .control
                .health()
                .subscriptions
                .into_iter()
                .map(|it| it.name),
        ),
    };
    let (mut total, mut newest, mut groups, mut unread) = (0, None, Vec::new(), Vec::new());
    for name in names {
        let part = Selection {
            subscription: Some(name.clone()),
            limit: selection.limit.map(|limit| limit - total),
            ..selection.clone()
        };
        match Tally::of(admin.app.letters.list(part)).await {
            Ok(tally) => {
                total += tally.total;
                newest = newest.max(tally.newest);
                groups.extend(tally.largest(&name));
            }
            Err(error @ LetterError::Request(_)) => return Err(error.into()),
            Err(error) => unread.push(json!({ "subscription": name, "error": error.to_string() })),
        }
    }
    // A replay or a purge of this takes no letter that came after the count.
    let until = newest
        .map(|it| it + Duration::from_nanos(1))
        .or(selection.until);
    let counted = Filter::from(Selection { until, ..selection });
    Ok(Json(
        json!({ "select": counted, "total": total, "groups": groups, "unread": unread }),
    ))
}
