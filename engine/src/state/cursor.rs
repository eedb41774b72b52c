//! The state folder's dead letters, for listing and replay.

use std::{
    fs,
    io::{self, ErrorKind},
    path::PathBuf,
    sync::Arc,
    thread,
    time::Duration,
};

use callboard_core::{
    BrokerError, Message,
    broker::{BrokerFuture, Found, KnownBroker, LetterCursor, Origin, SortedKeys},
};
use tokio::task::spawn_blocking;

use super::{StateFolder, letter};

pub(crate) struct FolderCursor {
    folder: StateFolder,
    /// Away while a thread works on it.
    pass: Option<Pass>,
}

struct Pass {
    path: PathBuf,
    keys: SortedKeys,
    subscription: String,
    broker: Arc<dyn KnownBroker>,
    restore: fn(&mut Message),
}

impl FolderCursor {
    pub(crate) fn new(
        folder: &StateFolder,
        subscription: &str,
        broker: Arc<dyn KnownBroker>,
        restore: fn(&mut Message),
    ) -> Self {
        let pass = folder.path().ok().map(|path| Pass {
            path: path.join(letter::FOLDER),
            keys: SortedKeys::default(),
            subscription: subscription.to_owned(),
            broker,
            restore,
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
    ) -> Result<Option<T>, BrokerError> {
        let Some(mut pass) = self.pass.take() else {
            return Ok(None);
        };
        let done = spawn_blocking(move || (work(&mut pass), pass)).await;
        let (result, pass) = done.map_err(|error| self.folder.error(error))?;
        self.pass = Some(pass);
        Ok(unless_missing(result)
            .map_err(|error| self.folder.error(error))?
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

    fn is_own(&self, broker: &Origin) -> bool {
        loop {
            match self.broker.is(broker) {
                Some(is_own) => return is_own,
                None => thread::sleep(Duration::from_millis(10)),
            }
        }
    }

    fn next(&mut self) -> io::Result<Option<Found>> {
        while let Some(key) = self.next_key()? {
            let file = self.file(&key);
            let Some(bytes) = unless_missing(fs::read(&file))? else {
                continue;
            };
            let Some((mut message, broker)) = letter::decode(&bytes) else {
                tracing::warn!("{file:?} {}, and is skipped", letter::UNREADABLE);
                continue;
            };
            if message.headers.get_str("x-callboard-handler") == Some(&self.subscription)
                && broker.is_none_or(|it| self.is_own(&it))
            {
                (self.restore)(&mut message);
                return Ok(Some(Found { key, message }));
            }
        }
        Ok(None)
    }
}

impl LetterCursor for FolderCursor {
    fn name(&self) -> &str {
        "folder"
    }

    fn seek(&mut self, key: &str) -> Option<()> {
        self.pass.as_mut()?.keys.from = key.to_owned();
        Some(())
    }

    fn next(&mut self) -> BrokerFuture<'_, Option<Found>> {
        Box::pin(self.work(Pass::next))
    }

    fn remove<'a>(&'a mut self, key: &'a str) -> BrokerFuture<'a, ()> {
        let key = key.to_owned();
        let remove = move |pass: &mut Pass| fs::remove_file(pass.file(&key)).map(Some);
        Box::pin(async { self.work(remove).await.map(drop) })
    }
}
