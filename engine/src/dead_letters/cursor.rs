//! Finding the letters that a selection means.

use std::{
    cell::Cell,
    collections::VecDeque,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use callboard_core::broker::{DeadLetterStore, Found, LetterCursor, Lock};

use super::{LetterError, Selection, StoredLetter, stopped};
use crate::mount::registry::{Entry, Registry};

/// Goes through one subscription's selected letters, one stream, topic or folder after another.
pub(super) struct Cursor<'a> {
    pub(super) entry: Arc<Entry>,
    name: Arc<str>,
    store: Rc<dyn DeadLetterStore>,
    pub(super) selection: &'a Selection,
    /// The id to start at.
    start: Option<&'a str>,
    /// How many more letters the selection allows, over all subscriptions.
    left: Rc<Cell<u64>>,
    places: Option<VecDeque<Box<dyn LetterCursor>>>,
    is_claimed: bool,
    lock: Option<Lock>,
}

/// A cursor for each subscription that `selection` can have letters of.
pub(super) fn cursors<'a>(
    registry: &Registry,
    selection: &'a Selection,
) -> Result<Vec<Cursor<'a>>, LetterError> {
    let left = Rc::new(Cell::new(selection.limit.unwrap_or(u64::MAX)));
    let entries = registry.entries.lock().clone();
    let cursors = entries.into_iter().map(|entry| Cursor {
        store: (registry.brokers.connection(entry.placed.broker))
            .dead_letters(&entry.placed.mount.for_broker()),
        name: entry.placed.mount.name.clone(),
        entry,
        selection,
        start: None,
        left: left.clone(),
        places: None,
        is_claimed: false,
        lock: None,
    });
    let mut cursors: Vec<_> = cursors.collect();
    cursors.sort_by_key(|it| it.name.clone());
    let names: Vec<_> = cursors.iter().map(|it| &*it.name).collect();
    if let Some(name) = selection
        .subscription
        .as_deref()
        .filter(|it| !names.contains(it))
    {
        let text = format!("the app has no subscription {name:?}; it has {names:?}");
        return Err(LetterError::Request(text));
    }
    if let Some(id) = selection.id.as_ref().or(selection.after.as_ref()) {
        // The last, so that of the names `a` and `a/b` the longer is found.
        let first = names.iter().rposition(|name| within(id, name).is_some());
        cursors.drain(..first.ok_or_else(|| no_such_id(id))?);
        cursors[0].start = Some(id);
    }
    cursors.retain(|it| {
        (selection.id.is_none() || it.start.is_some())
            && (selection.subscription.as_deref()).is_none_or(|name| *name == *it.name)
    });
    Ok(cursors)
}

/// The rest of an id that begins with `part`.
fn within<'a>(id: &'a str, part: &str) -> Option<&'a str> {
    id.strip_prefix(part)?.strip_prefix('/')
}

fn no_such_id(id: &str) -> LetterError {
    LetterError::Request(format!("{id:?} is not the id of a letter of this app"))
}

impl Cursor<'_> {
    /// Keeps every other replay and purge away from these letters while the cursor lives.
    pub(super) async fn claim(&mut self) -> Result<(), LetterError> {
        self.is_claimed = !self.entry.letters_are_busy.swap(true, Relaxed);
        if self.is_claimed {
            self.lock = self.store.lock().await?;
        }
        self.lock.as_ref().map(drop).ok_or_else(|| {
            LetterError::Busy(format!(
                "another replay or purge is working on the letters of `{}`; try again when it has ended",
                self.name
            ))
        })
    }

    pub(super) async fn has_place(&mut self) -> Result<bool, LetterError> {
        if self.left.get() == 0 {
            return Ok(false);
        }
        if self.places.is_none() {
            let mut places = VecDeque::from(self.store.read().await?);
            if let Some(id) = self.start {
                let rest = within(id, &self.name).unwrap_or_default();
                let first = places.iter_mut().position(|place| {
                    within(rest, place.name())
                        .and_then(|key| place.seek(key))
                        .is_some()
                });
                places.drain(..first.ok_or_else(|| no_such_id(id))?);
            }
            self.places = Some(places);
        }
        Ok(self.place().is_some())
    }

    fn place(&mut self) -> Option<&mut Box<dyn LetterCursor>> {
        self.places.as_mut()?.front_mut()
    }

    /// The next selected letter in the current place, and its key.
    pub(super) async fn next(&mut self) -> Result<Option<(String, StoredLetter)>, LetterError> {
        let (name, selection) = (&self.name.clone(), self.selection);
        while self.left.get() > 0
            && let Some(place) = self.place()
            && let Some(Found { key, message }) = place.next().await?
        {
            // Skipped letters may come from memory, and the feeds share this thread.
            tokio::task::consume_budget().await;
            let letter =
                StoredLetter::read(format!("{name}/{}/{key}", place.name()), name, message);
            let is_selected = selection.admits(&letter);
            if selection.id.is_some() {
                self.left.set(0);
            }
            if is_selected {
                self.left.set(self.left.get().saturating_sub(1));
                return Ok(Some((key, letter)));
            }
        }
        Ok(None)
    }

    pub(super) async fn remove(&mut self, key: &str) -> Result<(), LetterError> {
        Ok(self.place().ok_or_else(stopped)?.remove(key).await?)
    }

    pub(super) async fn leave_place(&mut self) -> Result<(), LetterError> {
        match self.places.as_mut().and_then(VecDeque::pop_front) {
            Some(mut place) => Ok(place.close().await?),
            None => Ok(()),
        }
    }
}

impl Drop for Cursor<'_> {
    fn drop(&mut self) {
        if self.is_claimed {
            self.entry.letters_are_busy.store(false, Relaxed);
        }
    }
}

impl Selection {
    fn admits(&self, letter: &StoredLetter) -> bool {
        self.cause
            .is_none_or(|cause| cause.to_string() == letter.cause)
            && (self.error.as_ref())
                .is_none_or(|it| *it == letter.error || *it == letter.error_pattern())
            && self.since.is_none_or(|since| letter.time >= since)
            && self.until.is_none_or(|until| letter.time < until)
            && self.id.as_ref().is_none_or(|id| *id == letter.id)
            && self.after.as_ref() != Some(&letter.id)
    }
}
