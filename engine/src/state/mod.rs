//! The state folder: what Core cannot keep at the broker.

mod cursor;
mod file;
mod format_1;
mod letter;
mod orphan;
mod waiting;
mod writer;

use std::{
    env,
    fs::{DirBuilder, File, OpenOptions},
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use callboard_core::{
    BrokerError, Message,
    broker::{BrokerFuture, KnownBroker, LetterCursor, LocalStore, Origin},
};
use callboard_nats::subject;
use tokio::task::spawn_blocking;

use self::cursor::FolderCursor;
pub(crate) use self::writer::{CopyWriter, SectionNumber};
use crate::environment::variable;

/// One app's part of the state folder. Nothing is made until it is needed.
#[derive(Clone)]
pub(crate) struct StateFolder(Option<PathBuf>);

impl StateFolder {
    pub(crate) fn locate(chosen: Option<PathBuf>, app: &str) -> Self {
        let root = chosen
            .or_else(|| variable("CALLBOARD_STATE_DIR").map(PathBuf::from))
            // systemd lists every state directory of the unit.
            .or_else(|| env::split_paths(&variable("STATE_DIRECTORY")?).next())
            .or_else(|| Some(platform_folder()?.join("callboard")));
        Self(root.map(|root| root.join(subject::token(app))))
    }

    fn path(&self) -> io::Result<&Path> {
        self.0
            .as_deref()
            .ok_or_else(|| io::Error::other("there is no home folder; set CALLBOARD_STATE_DIR"))
    }

    fn error(&self, error: impl std::fmt::Display) -> BrokerError {
        BrokerError::unavailable(self.explain(error))
    }

    fn explain(&self, error: impl std::fmt::Display) -> String {
        match &self.0 {
            Some(path) => format!("state folder {}: {error}", path.display()),
            None => error.to_string(),
        }
    }
}

impl LocalStore for StateFolder {
    /// Permission bits do not tell of read-only mounts, so it makes a file in the nearest folder
    /// that exists, and removes it.
    fn check(&self) -> Result<(), BrokerError> {
        let probe = || {
            let path = std::path::absolute(self.path()?)?;
            let nearest = path.ancestors().find(|it| it.exists());
            let name = format!(".callboard-check-{:016x}", fastrand::u64(..));
            let file = nearest.ok_or(io::ErrorKind::NotFound)?.join(name);
            File::create_new(&file)?;
            std::fs::remove_file(file)
        };
        probe().map_err(|error| self.error(error))
    }

    fn store_letter(
        &self,
        name: String,
        letter: Message,
        broker: Origin,
    ) -> BrokerFuture<'static, ()> {
        let (folder, writing) = (self.clone(), self.clone());
        let written = spawn_blocking(move || writing.write_letter(&name, letter, broker));
        Box::pin(async move {
            let written = written.await.unwrap_or_else(|error| Err(error.into()));
            written.map_err(|error| folder.error(error))
        })
    }

    fn letters(
        &self,
        subscription: &str,
        broker: Arc<dyn KnownBroker>,
        restore: fn(&mut Message),
    ) -> Box<dyn LetterCursor> {
        Box::new(FolderCursor::new(self, subscription, broker, restore))
    }
}

/// Makes a file that only this user can read, since it will hold payloads.
fn create(path: &Path) -> io::Result<File> {
    let (mut folder, mut file) = (DirBuilder::new(), OpenOptions::new());
    #[cfg(unix)]
    {
        use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
        folder.mode(0o700);
        file.mode(0o600);
    }
    folder
        .recursive(true)
        .create(path.parent().unwrap_or(path))?;
    file.read(true).write(true).create(true).truncate(true);
    file.open(path)
}

/// Gives a finished file its real name, for good.
fn publish(draft: &Path, path: &Path) -> io::Result<()> {
    std::fs::rename(draft, path)?;
    sync_folder_of(path)
}

fn sync_folder_of(path: &Path) -> io::Result<()> {
    match path.parent() {
        Some(folder) if cfg!(unix) => File::open(folder)?.sync_all(),
        _ => Ok(()),
    }
}

/// Where programs keep their state: by the XDG rules everywhere but on Windows.
fn platform_folder() -> Option<PathBuf> {
    let (name, usual) = match cfg!(windows) {
        true => ("APPDATA", "AppData/Roaming"),
        false => ("XDG_STATE_HOME", ".local/state"),
    };
    let named = variable(name)
        .map(PathBuf::from)
        .filter(|it| it.is_absolute());
    named.or_else(|| Some(env::home_dir()?.join(usual)))
}
