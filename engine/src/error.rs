use std::fmt::{self, Write};

/// Why an app did not start, or did not end well.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Everything found wrong with the app's configuration and its brokers.
    #[error("the app cannot start:{}", list(.0))]
    Startup(Vec<Problem>),
    /// The hook of this name failed: `on_startup` or `after_start`.
    #[error("{0} failed: {1}")]
    Hook(
        &'static str,
        #[source] Box<dyn std::error::Error + Send + Sync>,
    ),
    /// The app stopped itself, could not save something as it stopped, or its `on_shutdown` failed.
    #[error("the app stopped with a failure: {0}")]
    Stopped(String),
}

/// The same as `Display`, since that is what a `main` that returns this error prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// One thing that keeps an app from starting, or that a check has found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Problem {
    /// The subscription's name, unless it concerns a broker or the whole app.
    pub subscription: Option<String>,
    /// What is wrong, and how to fix it.
    pub text: String,
}

impl Problem {
    pub(crate) fn of(subscription: &str, text: impl Into<String>) -> Self {
        Self {
            subscription: Some(subscription.to_owned()),
            text: text.into(),
        }
    }

    pub(crate) fn general(text: impl Into<String>) -> Self {
        Self {
            subscription: None,
            text: text.into(),
        }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self::Startup(vec![problem])
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(subscription) = &self.subscription {
            write!(f, "`{}`: ", subscription.escape_debug())?;
        }
        f.write_str(&self.text)
    }
}

pub(crate) fn list(problems: &[Problem]) -> String {
    problems.iter().fold(String::new(), |mut list, problem| {
        let _ = write!(list, "\n  - {problem}");
        list
    })
}
