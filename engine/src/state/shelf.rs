//! The state folder's dead letters, for listing and replay.

use std::{
    fs,
    io::{self, ErrorKind},
    path::PathBuf,
};

use callboard_core::Packed;
use futures_util::future::LocalBoxFuture;
use tokio::task::spawn_blocking;

use super::StateFolder;
use crate::{
    LetterError, copies,
    dead::{Found, Shelf, SortedKeys},
};

/// On a letter in the folder: the broker that it came from, since apps of one name share the folder.
pub(crate) const BROKER_HEADER: &str = "x-callboard-broker";

pub(crate) struct FolderShelf {
    folder: StateFolder,
    /// Away while a thread works on it.
    pass: Option<Pass>,
}

struct Pass {
    path: PathBuf,
    keys: SortedKeys,
    subscription: String,
    broker: String,
}

impl FolderShelf {
    pub(crate) fn new(folder: &StateFolder, subscription: &str, broker: &str) -> Self {
        let pass = folder.path().ok().map(|path| Pass {
            path: path.join("dead"),
            keys: SortedKeys::default(),
            subscription: subscription.to_owned(),
            broker: broker.to_owned(),
        });
        Self {
            folder: folder.clone(),
            pass,
        }
    }

    /// Keeps the disk off the engine's thread. What does not exist gives `None`.
    async fn work<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Pass) -> io::Result<Option<T>> + Send + 'static,
    ) -> Result<Option<T>, LetterError> {
        let Some(mut pass) = self.pass.take() else {
            return Ok(None);
        };
        let done = spawn_blocking(move || (work(&mut pass), pass)).await;
        let (result, pass) = done.map_err(|error| self.folder.explain(error))?;
        self.pass = Some(pass);
        Ok(unless_missing(result)
            .map_err(|error| self.folder.explain(error))?
            .flatten())
    }
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

impl Pass {
    fn file(&self, key: &str) -> PathBuf {
        self.path.join(format!("{key}.letter"))
    }

    fn next_key(&mut self) -> io::Result<Option<String>> {
        if let Some(key) = self.keys.pop() {
            return Ok(Some(key));
        }
        let mut listed = Ok(());
        let files =
            fs::read_dir(&self.path)?.map_while(|it| it.map_err(|error| listed = Err(error)).ok());
        let keys = files
            .filter_map(|it| Some(it.file_name().to_str()?.strip_suffix(".letter")?.to_owned()));
        let key = self.keys.refill(keys);
        listed.map(|()| key)
    }

    fn next(&mut self) -> io::Result<Option<Found>> {
        while let Some(key) = self.next_key()? {
            let file = self.file(&key);
            let Some(bytes) = unless_missing(fs::read(&file))? else {
                continue;
            };
            let Some(packed) = bytes.strip_prefix(&[1]).and_then(Packed::from_bytes) else {
                tracing::warn!("{file:?} is damaged, or from a later release, and is skipped");
                continue;
            };
            let mut message = packed.unpack();
            let broker = message.headers.remove(BROKER_HEADER);
            if broker.is_none_or(|it| it == self.broker)
                && message.headers.get_str("x-callboard-handler") == Some(&self.subscription)
            {
                copies::unstamp(&mut message);
                return Ok(Some(Found { key, message }));
            }
        }
        Ok(None)
    }
}

impl Shelf for FolderShelf {
    fn name(&self) -> &str {
        "folder"
    }

    fn seek(&mut self, key: &str) -> Option<()> {
        self.pass.as_mut()?.keys.from = key.to_owned();
        Some(())
    }

    fn next(&mut self) -> LocalBoxFuture<'_, Result<Option<Found>, LetterError>> {
        Box::pin(self.work(Pass::next))
    }

    fn remove<'a>(&'a mut self, key: &'a str) -> LocalBoxFuture<'a, Result<(), LetterError>> {
        let key = key.to_owned();
        let remove = move |pass: &mut Pass| fs::remove_file(pass.file(&key)).map(Some);
        Box::pin(async { self.work(remove).await.map(drop) })
    }
}
