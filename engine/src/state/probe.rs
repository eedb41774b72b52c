//! Whether the state folder could be written to.

use std::{fs, io};

use super::StateFolder;

impl StateFolder {
    /// Permission bits do not tell of read-only mounts, so it makes a file in the nearest folder
    /// that exists, and removes it.
    pub(crate) fn fault(&self) -> Option<String> {
        let probe = || {
            let path = std::path::absolute(self.path()?)?;
            let nearest = path.ancestors().find(|it| it.exists());
            let name = format!(".callboard-check-{:016x}", fastrand::u64(..));
            let file = nearest.ok_or(io::ErrorKind::NotFound)?.join(name);
            fs::File::create_new(&file)?;
            fs::remove_file(file)
        };
        probe().err().map(|error| self.explain(error))
    }
}
