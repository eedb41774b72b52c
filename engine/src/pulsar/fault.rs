//! What goes wrong with a broker.

use std::time::Duration;

use callboard_core::{Backoff, one_line, transport::Concern};
use pulsar::proto::ServerError;
use tokio::time::{Instant, sleep};

/// The waits between attempts at something that the broker did not do.
const PACE: Backoff = Backoff::exponential(Duration::from_millis(100), Duration::from_secs(2));
/// How long start-up waits for a broker that says it is not ready.
const PATIENCE: Duration = Duration::from_secs(10);

/// A sentence for health, and the part of health that it belongs to.
#[derive(Clone, Debug)]
pub(super) struct Fault {
    pub(super) concern: Concern,
    pub(super) code: Option<ServerError>,
    pub(super) text: String,
    /// Whether the broker could not be reached.
    pub(super) is_away: bool,
}

impl Fault {
    pub(super) fn new(concern: Concern, text: impl Into<String>) -> Self {
        Self {
            concern,
            code: None,
            text: text.into(),
            is_away: concern == Concern::Connection,
        }
    }

    pub(super) fn connection(text: impl Into<String>) -> Self {
        Self::new(Concern::Connection, text)
    }

    /// An error that the broker sent.
    pub(super) fn refusal(code: i32, message: &str) -> Self {
        let code = ServerError::try_from(code).unwrap_or(ServerError::UnknownError);
        let message = one_line(message, 400);
        let (concern, text) = match code {
            // Not the broker's words, which may quote the credentials.
            ServerError::AuthenticationError => (
                Concern::Permission,
                "the broker refused the credentials".to_owned(),
            ),
            ServerError::AuthorizationError => {
                (Concern::Permission, format!("permission denied: {message}"))
            }
            _ => (Concern::Subscription, format!("{message} ({code:?})")),
        };
        Self {
            code: Some(code),
            ..Self::new(concern, text)
        }
    }

    /// Says first what was being done.
    pub(super) fn during(mut self, action: impl std::fmt::Display) -> Self {
        self.text = format!("cannot {action}: {}", self.text);
        self
    }

    /// Whether the broker means "not now", as while a topic moves.
    pub(super) fn is_passing(&self) -> bool {
        use ServerError::{ServiceNotReady, TooManyRequests};
        matches!(self.code, Some(ServiceNotReady | TooManyRequests))
    }
}

impl From<Fault> for String {
    fn from(fault: Fault) -> Self {
        fault.text
    }
}

/// The wait after this many failures in a row.
pub(super) fn pause(failures: u32) -> Duration {
    PACE.delay(failures, fastrand::f64())
}

/// Tries again for a while if the fault is a passing one.
pub(super) async fn patiently<T, F>(attempt: impl Fn() -> F) -> Result<T, Fault>
where
    F: Future<Output = Result<T, Fault>>,
{
    let (start, mut failures) = (Instant::now(), 0);
    loop {
        match attempt().await {
            Err(fault) if fault.is_passing() && start.elapsed() < PATIENCE => failures += 1,
            result => return result,
        }
        sleep(pause(failures)).await;
    }
}
