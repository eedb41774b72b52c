//! What goes wrong with a broker.

use std::time::Duration;

use callboard_core::{Backoff, BrokerError, broker::Concern, one_line};
use pulsar::proto::ServerError;
use tokio::time::{Instant, sleep};

/// The waits between attempts at something that the broker did not do.
const PACE: Backoff = Backoff::exponential(Duration::from_millis(100), Duration::from_secs(2));
/// How long start-up waits for a broker that says it is not ready.
const PATIENCE: Duration = Duration::from_secs(10);

/// A sentence for health, and the part of health that it belongs to.
#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub(crate) concern: Concern,
    pub(crate) code: Option<ServerError>,
    pub(crate) text: String,
    /// Whether the broker could not be reached.
    pub(crate) is_away: bool,
}

impl Fault {
    pub(crate) fn new(concern: Concern, text: impl Into<String>) -> Self {
        Self {
            concern,
            code: None,
            text: text.into(),
            is_away: concern == Concern::Connection,
        }
    }

    pub(crate) fn connection(text: impl Into<String>) -> Self {
        Self::new(Concern::Connection, text)
    }

    /// An error that the broker sent.
    pub(crate) fn refusal(code: i32, message: &str) -> Self {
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
    pub(crate) fn during(mut self, action: impl std::fmt::Display) -> Self {
        self.text = format!("cannot {action}: {}", self.text);
        self
    }

    /// Whether the broker means "not now", as while a topic moves.
    pub(crate) fn is_passing(&self) -> bool {
        use ServerError::{ServiceNotReady, TooManyRequests};
        matches!(self.code, Some(ServiceNotReady | TooManyRequests))
    }
}

impl From<Fault> for BrokerError {
    fn from(fault: Fault) -> Self {
        match fault.concern {
            Concern::Permission => Self::denied(fault.text),
            // A damaged log.
            Concern::Log => Self::invalid(fault.text),
            _ if fault.is_away || fault.is_passing() => Self::unavailable(fault.text),
            _ => Self::refused(fault.text),
        }
    }
}

/// The wait after this many failures in a row.
pub(crate) fn pause(failures: u32) -> Duration {
    PACE.delay(failures, fastrand::f64())
}

/// Tries again for a while if the fault is a passing one.
pub(crate) async fn patiently<T, F>(attempt: impl Fn() -> F) -> Result<T, Fault>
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
