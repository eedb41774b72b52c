//! Reading, replaying and purging dead letters, whichever store has them.
//!
//! Each broker offers a subscription's letters as a
//! [`DeadLetterStore`](callboard_core::broker::DeadLetterStore). The work is done on the engine's
//! thread, and [`DeadLetters`] is the handle that sends it there.

mod cursor;
mod letter;
mod replay;
mod visit;

use std::{collections::BTreeMap, future::ready, pin::Pin, task, time::SystemTime};

use futures_util::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use serde::Serialize;
use tokio::sync::mpsc;

pub use self::{
    letter::StoredLetter,
    replay::{Replay, ReplayOptions, ReplayReport},
};
use crate::{BrokerError, Cause, ErrorKind, mount::remote::Remote};

/// How many letters a listing reads ahead.
const READ_AHEAD: usize = 16;

/// An app's dead letters, in every store that its mounts use.
#[derive(Clone)]
pub struct DeadLetters(pub(crate) Remote);

/// Which letters are meant. The default is all of them.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// Those of this subscription.
    pub subscription: Option<String>,
    /// Those with this cause.
    pub cause: Option<Cause>,
    /// Those with this error, or with this [pattern](StoredLetter::error_pattern) of errors.
    pub error: Option<String>,
    /// Those given up on at this time or later.
    pub since: Option<SystemTime>,
    /// Those given up on before this time.
    pub until: Option<SystemTime>,
    /// The one with this [`id`](StoredLetter::id).
    pub id: Option<String>,
    /// Those that come after the one with this id, which need not exist any more.
    pub after: Option<String>,
    /// No more than this many.
    pub limit: Option<u64>,
}

/// Why dead letters could not be read or changed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LetterError {
    /// The request names something that the app does not have, or cannot work.
    #[error("{0}")]
    Request(String),
    /// Another replay or purge is working on the same letters.
    #[error("{0}")]
    Busy(String),
    /// A store failed, or the app has stopped.
    #[error("{0}")]
    Store(String),
}

impl From<BrokerError> for LetterError {
    fn from(error: BrokerError) -> Self {
        match error.kind() {
            ErrorKind::Busy => Self::Busy(error.to_string()),
            _ => Self::Store(error.to_string()),
        }
    }
}

fn stopped() -> LetterError {
    LetterError::Store("the app has stopped".into())
}

/// How many letters one subscription has with one cause.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LetterCount {
    /// The subscription's name.
    pub subscription: String,
    /// The cause, as letters spell it.
    pub cause: String,
    /// How many.
    pub count: u64,
}

/// Selected letters, read as they are asked for. It ends after an error, and dropping it ends the
/// reading.
pub struct Letters(BoxStream<'static, Result<StoredLetter, LetterError>>);

impl Letters {
    /// The next letter.
    pub async fn recv(&mut self) -> Result<Option<StoredLetter>, LetterError> {
        self.0.try_next().await
    }
}

impl Stream for Letters {
    type Item = Result<StoredLetter, LetterError>;

    fn poll_next(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
    ) -> task::Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}

impl DeadLetters {
    /// The selected letters: by subscription, then by store, then oldest first. It changes nothing,
    /// and its memory does not grow with their number.
    pub fn list(&self, selection: Selection) -> Letters {
        let (sender, mut letters) = mpsc::channel(READ_AHEAD);
        let listed = self.0.ask(async move |registry| {
            let each = async |_: &_, letter| Ok(sender.send(Ok(letter)).await.is_ok());
            visit::visit(&registry, &selection, each).await
        });
        // A listing that is cut short must not look complete.
        let error = stream::once(listed)
            .filter_map(|it| ready(it.unwrap_or(Err(stopped())).err().map(Err)));
        let letters = stream::poll_fn(move |cx| letters.poll_recv(cx));
        Letters(letters.chain(error).boxed())
    }

    /// The letter with this [`id`](StoredLetter::id), if it is still there.
    pub async fn get(&self, id: &str) -> Result<Option<StoredLetter>, LetterError> {
        let selection = Selection {
            id: Some(id.to_owned()),
            ..Selection::default()
        };
        Ok(self.list(selection).try_collect::<Vec<_>>().await?.pop())
    }

    /// Counts the selected letters by subscription and cause. It reads them all.
    pub async fn count(&self, selection: Selection) -> Result<Vec<LetterCount>, LetterError> {
        let (mut letters, mut counts) = (self.list(selection), BTreeMap::new());
        while let Some(letter) = letters.recv().await? {
            *counts
                .entry((letter.subscription, letter.cause))
                .or_insert(0) += 1;
        }
        let counts = counts
            .into_iter()
            .map(|((subscription, cause), count)| LetterCount {
                subscription,
                cause,
                count,
            });
        Ok(counts.collect())
    }

    /// Deletes the selected letters for good, and says how many there were.
    pub async fn purge(&self, selection: Selection) -> Result<u64, LetterError> {
        let purged = (self.0).ask(async move |it| visit::purge(&it, &selection).await);
        purged.await.ok_or_else(stopped)?
    }

    /// Starts to give each selected letter to the handler that gave up on it, in this process. A
    /// letter is removed once its handler has acknowledged it, and otherwise stays as it is.
    pub fn replay(&self, selection: Selection, options: ReplayOptions) -> Replay {
        Replay::start(&self.0, selection, options)
    }
}
