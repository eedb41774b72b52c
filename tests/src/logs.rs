use std::{io, sync::LazyLock};

use parking_lot::Mutex;

use crate::eventually;

static TEXT: LazyLock<Mutex<Vec<u8>>> = LazyLock::new(|| {
    tracing_subscriber::fmt().with_writer(|| Logs).init();
    Mutex::default()
});

/// Everything that this process logs. Tests share it, so each looks for a name of its own.
pub struct Logs;

impl Logs {
    pub fn capture() -> Self {
        LazyLock::force(&TEXT);
        Self
    }

    pub fn lines_with(&self, text: &str) -> Vec<String> {
        let all = String::from_utf8_lossy(&TEXT.lock()).into_owned();
        all.lines()
            .filter(|line| line.contains(text))
            .map(str::to_owned)
            .collect()
    }

    /// Waits for a line that has all of `parts`.
    pub async fn line(&self, parts: &[&str]) -> String {
        eventually(async || {
            let lines = self.lines_with(parts[0]);
            let line = lines
                .iter()
                .find(|line| parts.iter().all(|part| line.contains(part)));
            line.cloned()
                .ok_or_else(|| format!("no line with {parts:?} among {lines:#?}"))
        })
        .await
    }
}

impl io::Write for Logs {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        TEXT.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
