//! Where dead letters are kept.

use std::{any::Any, collections::BinaryHeap, convert::Infallible};

use futures_util::future::LocalBoxFuture;

use super::BrokerFuture;
use crate::{DeadLetter, Message};

/// One subscription's dead letters.
pub trait DeadLetterStore {
    /// Returns `Ok` only once something durable has confirmed that it holds the letter. After an
    /// error the engine keeps the message, and tries again.
    fn store<'a>(&'a self, letter: &'a DeadLetter) -> BrokerFuture<'a, ()>;

    /// A cursor for each stream, topic or folder that may have letters, always in the same order.
    fn read(&self) -> BrokerFuture<'_, Vec<Box<dyn LetterCursor>>>;

    /// Keeps other processes from replaying or purging the letters. `None` if one is doing that.
    fn lock(&self) -> BrokerFuture<'_, Option<Lock>> {
        Box::pin(async { Ok(Some(Box::new(()) as _)) })
    }

    /// Runs beside a mount with a log, which has no feed of the broker's. It reports what threatens
    /// the letters or has removed some, and with `None` that this is over.
    fn watch<'a>(&'a self, _report: &'a dyn Fn(Option<String>)) -> LocalBoxFuture<'a, Infallible> {
        Box::pin(std::future::pending())
    }
}

/// It holds until it is dropped.
pub type Lock = Box<dyn Any>;

/// A letter that a cursor has come to.
pub struct Found {
    /// Its place there.
    pub key: String,
    /// The original message, with the headers that describe the letter and none of the store's.
    pub message: Message,
}

/// One pass over one subscription's letters in one place, oldest first.
pub trait LetterCursor {
    /// Names the place within a letter's id.
    fn name(&self) -> &str;

    /// Starts the pass at this key, or at the next if it is gone. `None` if that is no key.
    fn seek(&mut self, key: &str) -> Option<()>;

    /// The pass ends even while new letters keep coming.
    fn next(&mut self) -> BrokerFuture<'_, Option<Found>>;

    /// Removes a letter that `next` has given. One that is gone already is no error.
    fn remove<'a>(&'a mut self, key: &'a str) -> BrokerFuture<'a, ()>;

    /// Returns once the store has every removal.
    fn close(&mut self) -> BrokerFuture<'_, ()> {
        Box::pin(async { Ok(()) })
    }
}

/// Walks in order through keys that a store can only list unsorted, with a page of them in memory.
#[derive(Default)]
pub struct SortedKeys {
    /// Where the next page starts.
    pub from: String,
    /// The highest key when the walk began.
    last: Option<String>,
    /// In falling order.
    page: Vec<String>,
}

impl SortedKeys {
    const PAGE: usize = 8192;

    /// The next key of this page.
    pub fn pop(&mut self) -> Option<String> {
        self.page.pop()
    }

    /// Takes the next page from `all` keys, and returns its first.
    pub fn refill(&mut self, all: impl Iterator<Item = String>) -> Option<String> {
        let (mut page, mut highest) = (BinaryHeap::new(), String::new());
        for key in all {
            if key > highest {
                highest.clone_from(&key);
            }
            if key >= self.from && self.last.as_ref().is_none_or(|last| key <= *last) {
                page.push(key);
            }
            if page.len() > Self::PAGE {
                page.pop();
            }
        }
        self.last.get_or_insert(highest);
        self.from = format!("{}\0", page.peek()?);
        self.page = page.into_sorted_vec();
        self.page.reverse();
        self.pop()
    }
}

#[cfg(test)]
mod tests {
    use super::SortedKeys;

    #[test]
    fn a_walk_gives_each_key_once_and_none_that_came_later() {
        let keys = |count: usize| (0..count).map(|it| format!("{it:06}"));
        let (mut walk, mut seen) = (SortedKeys::default(), Vec::new());
        while let Some(key) = walk
            .pop()
            .or_else(|| walk.refill(keys(20_000 + seen.len()).rev()))
        {
            seen.push(key);
        }
        assert!(seen.into_iter().eq(keys(20_000)));
    }
}
