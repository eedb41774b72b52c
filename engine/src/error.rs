use std::fmt::{self, Write};

use callboard_core::broker::Problem;

/// Why an app did not start, or did not end well.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Everything found wrong with the app's configuration and its brokers.
    #[error("the app cannot start:{}", list(.0))]
    Startup(Vec<Problem>),
    /// Everything found wrong with what a running app was to mount or unmount. Nothing has changed.
    #[error("the app's subscriptions cannot be changed:{}", list(.0))]
    Mount(Vec<Problem>),
    /// The hook of this name failed: `on_startup` or `after_start`.
    #[error("{0} failed: {1}")]
    Hook(
        &'static str,
        #[source] Box<dyn std::error::Error + Send + Sync>,
    ),
    /// The app stopped itself, its `on_shutdown` failed, or it or an unmounted subscription could
    /// not save something as it stopped.
    #[error("the app stopped with a failure: {0}")]
    Stopped(String),
    /// An entity could not be read, asked or imported.
    #[error("{0}")]
    Entity(callboard_core::BrokerError),
}

/// The same as `Display`, since that is what a `main` that returns this error prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self::Startup(vec![problem])
    }
}

pub(crate) fn list(problems: &[Problem]) -> String {
    problems.iter().fold(String::new(), |mut list, problem| {
        let _ = write!(list, "\n  - {problem}");
        list
    })
}
