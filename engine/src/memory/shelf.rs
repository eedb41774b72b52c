//! The memory broker's dead letters, for listing and replay.

use std::{collections::HashMap, sync::Arc, time::UNIX_EPOCH};

use futures_util::future::LocalBoxFuture;

use super::MemoryBroker;
use crate::{
    DeadLetter, LetterError, Message,
    dead::{Found, Shelf, SortedKeys},
};

pub(super) struct MemoryShelf {
    broker: MemoryBroker,
    keys: SortedKeys,
    /// The letters as they were when the pass began. They share their messages with the broker's.
    letters: HashMap<String, DeadLetter>,
}

impl MemoryShelf {
    pub(super) fn new(broker: &MemoryBroker, subscription: &str) -> Self {
        let letters = broker.dead_letters().into_iter();
        let letters = letters
            .filter(|it| *it.handler == *subscription)
            .map(|letter| {
                let time = letter.time.duration_since(UNIX_EPOCH).unwrap_or_default();
                (format!("{:020}-{:.8}", time.as_nanos(), letter.id), letter)
            });
        Self {
            broker: broker.clone(),
            keys: SortedKeys::default(),
            letters: letters.collect(),
        }
    }
}

impl Shelf for MemoryShelf {
    fn name(&self) -> &str {
        "memory"
    }

    fn seek(&mut self, key: &str) -> Option<()> {
        self.keys.from = key.to_owned();
        Some(())
    }

    fn next(&mut self) -> LocalBoxFuture<'_, Result<Option<Found>, LetterError>> {
        let key = self
            .keys
            .pop()
            .or_else(|| self.keys.refill(self.letters.keys().cloned()));
        let found = key.map(|key| {
            let letter = &self.letters[&key];
            let mut message = Message::clone(&letter.message);
            letter.describe(&mut message.headers);
            if let Some(details) = &mut message.details {
                details.reply = None;
            }
            Found { key, message }
        });
        Box::pin(async { Ok(found) })
    }

    fn remove<'a>(&'a mut self, key: &'a str) -> LocalBoxFuture<'a, Result<(), LetterError>> {
        let (letter, letters) = (&self.letters[key], &mut self.broker.bus.lock().letters);
        letters.retain(|it| !Arc::ptr_eq(&it.message, &letter.message) || it.id != letter.id);
        Box::pin(async { Ok(()) })
    }
}
