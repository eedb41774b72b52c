//! Looks for damaged letters, which nothing else reads until someone asks for them.

use std::{
    fs::{self, ReadDir},
    path::PathBuf,
    time::{Duration, Instant},
};

use crate::state::{StateFolder, letter};

/// How long a step may keep copies from being saved.
const STEP: Duration = Duration::from_millis(5);
/// Between the end of one pass and the start of the next.
const REST: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Scrub {
    pass: Option<ReadDir>,
    ended: Option<Instant>,
}

impl Scrub {
    /// Reads a few more letters, and says of each whether it is whole.
    pub(super) fn step(&mut self, folder: &StateFolder) -> Vec<(PathBuf, bool)> {
        if self.pass.is_none() && self.ended.is_none_or(|it| it.elapsed() >= REST) {
            self.pass = (folder
                .path()
                .and_then(|it| it.join(letter::FOLDER).read_dir()))
            .ok();
        }
        let (start, mut read) = (Instant::now(), Vec::new());
        while let Some(pass) = &mut self.pass {
            let Some(Ok(entry)) = pass.next() else {
                (self.pass, self.ended) = (None, Some(Instant::now()));
                break;
            };
            let path = entry.path();
            if path.extension().is_some_and(|it| it == letter::EXTENSION)
                && let Ok(bytes) = fs::read(&path)
            {
                read.push((path, letter::decode(&bytes).is_some()));
            }
            if start.elapsed() >= STEP {
                break;
            }
        }
        read
    }
}
