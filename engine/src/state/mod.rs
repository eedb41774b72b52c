//! The state folder: what Core cannot keep at the broker.

mod file;
mod format_1;
mod letter;
mod origin;
mod orphan;
#[cfg(feature = "nats")]
mod probe;
#[cfg(feature = "nats")]
mod shelf;
mod waiting;
mod writer;

use std::{
    env,
    fs::{DirBuilder, File, OpenOptions},
    io,
    path::{Path, PathBuf},
};

use etcetera::BaseStrategy;

#[cfg(feature = "nats")]
pub(crate) use self::shelf::FolderShelf;
pub(crate) use self::{origin::KnownBroker, writer::CopyWriter};
use crate::subject;

/// One app's part of the state folder. Nothing is made until it is needed.
#[derive(Clone)]
pub(crate) struct StateFolder(Option<PathBuf>);

impl StateFolder {
    pub(crate) fn locate(chosen: Option<PathBuf>, app: &str) -> Self {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let root = chosen
            .or_else(|| variable("CALLBOARD_STATE_DIR").map(PathBuf::from))
            // systemd lists every state directory of the unit.
            .or_else(|| env::split_paths(&variable("STATE_DIRECTORY")?).next())
            .or_else(|| {
                let platform = etcetera::choose_base_strategy().ok()?;
                Some(
                    platform
                        .state_dir()
                        .unwrap_or_else(|| platform.data_dir())
                        .join("callboard"),
                )
            });
        Self(root.map(|root| root.join(subject::token(app))))
    }

    fn path(&self) -> io::Result<&Path> {
        self.0
            .as_deref()
            .ok_or_else(|| io::Error::other("there is no home folder; set CALLBOARD_STATE_DIR"))
    }

    fn explain(&self, error: impl std::fmt::Display) -> String {
        match &self.0 {
            Some(path) => format!("state folder {}: {error}", path.display()),
            None => error.to_string(),
        }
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
