//! The memory broker's dead letters.

use std::{collections::HashMap, sync::Arc};

use callboard_core::{
    DeadLetter, Message,
    broker::{BrokerFuture, DeadLetterStore, Found, LetterCursor, Plan, SortedKeys},
};
use callboard_nats::copies;
use parking_lot::Mutex;

use super::bus::Bus;

pub(super) struct MemoryLetters {
    pub(super) bus: Arc<Mutex<Bus>>,
    pub(super) plan: Plan,
}

impl DeadLetterStore for MemoryLetters {
    fn store<'a>(&'a self, letter: &'a DeadLetter) -> BrokerFuture<'a, ()> {
        Box::pin(async {
            let mut bus = self.bus.lock();
            if let Some(destination) = &self.plan.dead_letter {
                let subject = destination.as_str().into();
                bus.publish(
                    Message {
                        subject,
                        ..copies::letter_message(letter)
                    },
                    None,
                )?;
            }
            bus.letters_stored += 1;
            let number = bus.letters_stored;
            bus.letters.insert(number, letter.clone());
            Ok(())
        })
    }

    fn read(&self) -> BrokerFuture<'_, Vec<Box<dyn LetterCursor>>> {
        Box::pin(async {
            Ok(vec![
                Box::new(MemoryCursor::new(&self.bus, &self.plan.name)) as _,
            ])
        })
    }
}

struct MemoryCursor {
    bus: Arc<Mutex<Bus>>,
    keys: SortedKeys,
    /// The letters as they were when the pass began. They share their messages with the broker's.
    letters: HashMap<String, DeadLetter>,
}

impl MemoryCursor {
    fn new(bus: &Arc<Mutex<Bus>>, subscription: &str) -> Self {
        let letters = bus.lock().letters.clone().into_iter();
        let letters = letters
            .filter(|(_, it)| *it.handler == *subscription)
            .map(|(number, letter)| (format!("{number:020}"), letter));
        Self {
            bus: bus.clone(),
            keys: SortedKeys::default(),
            letters: letters.collect(),
        }
    }
}

impl LetterCursor for MemoryCursor {
    fn name(&self) -> &str {
        "memory"
    }

    fn seek(&mut self, key: &str) -> Option<()> {
        self.keys.from = key.to_owned();
        Some(())
    }

    fn next(&mut self) -> BrokerFuture<'_, Option<Found>> {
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

    fn remove<'a>(&'a mut self, key: &'a str) -> BrokerFuture<'a, ()> {
        if let Ok(number) = key.parse() {
            self.bus.lock().letters.remove(&number);
        }
        Box::pin(async { Ok(()) })
    }
}
