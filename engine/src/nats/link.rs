//! One connection to NATS, and what is known of its condition.

use std::{
    cell::RefCell,
    convert::Infallible,
    rc::{Rc, Weak},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use async_nats::{
    Client, ConnectOptions, Event, ServerAddr, ServerError, Subscriber, connection::State,
};
use callboard_core::transport::{Concern, Intake};
use futures_util::FutureExt;
use percent_encoding::percent_decode_str;
use tokio::{
    sync::{
        broadcast::{self, error::RecvError},
        watch,
    },
    task::{spawn_local, unconstrained},
    time::{Instant, sleep, timeout},
};

use super::{echo::Echo, trips::Trips};

/// How long the server gets to answer.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);
/// The same during shutdown, which goes on without an answer soon after this.
pub(super) const LAST_WORD: Duration = Duration::from_secs(1);
/// The client gives a silent connection up after three of these.
const PING_INTERVAL: Duration = Duration::from_secs(4);
/// A connection that has carried nothing for this long is asked for a sign of life.
const QUIET: Duration = Duration::from_secs(6);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
const MAX_IDLE_ECHOES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Condition {
    pub(super) is_up: bool,
    /// Rises with each new connection. What was sent on an earlier one may never have arrived.
    pub(super) connection: u64,
}

pub(super) struct Link {
    pub(super) client: Client,
    pub(super) address: String,
    is_own: bool,
    condition: watch::Sender<Condition>,
    /// The server's words for each thing that its permissions refuse.
    denials: broadcast::Sender<String>,
    listeners: RefCell<Vec<Listener>>,
    /// The inboxes of finished round trips. Making one costs the server more than the trip.
    echoes: RefCell<Vec<Echo>>,
}

struct Listener {
    intake: Arc<dyn Intake>,
    /// What it cannot work without subscribing to.
    subjects: Vec<String>,
}

impl Link {
    pub(super) async fn connect(
        servers: Vec<ServerAddr>,
        mut options: ConnectOptions,
        address: String,
    ) -> Result<Rc<Self>, String> {
        // The client ignores credentials in a URL.
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        options = match servers
            .iter()
            .find_map(|it| Some((it.username()?, it.password())))
        {
            Some((user, Some(password))) => {
                options.user_and_password(decode(user), decode(password))
            }
            Some((token, None)) => options.token(decode(token)),
            None => options,
        };
        let denials = broadcast::Sender::new(256);
        let heard = denials.clone();
        let options = options
            .ping_interval(PING_INTERVAL)
            .max_reconnects(None)
            .reconnect_delay_callback(|attempts| {
                Duration::from_millis(100 * attempts.saturating_sub(1).min(10) as u64)
            })
            // The feeds empty these queues between reads, and do the bounding and counting.
            .subscription_capacity(1 << 24)
            .event_callback(move |event| {
                if let Event::ServerError(ServerError::Other(text)) = event
                    && text.starts_with("Permissions Violation")
                {
                    let _ = heard.send(text);
                }
                async {}
            });
        let client = options
            .connect(servers.clone())
            .await
            .map_err(|error| error.to_string())?;
        Ok(Self::start(client, address, true, denials))
    }

    pub(super) fn borrow(client: Client, address: String) -> Rc<Self> {
        Self::start(client, address, false, broadcast::Sender::new(1))
    }

    fn start(
        client: Client,
        address: String,
        is_own: bool,
        denials: broadcast::Sender<String>,
    ) -> Rc<Self> {
        let condition = watch::Sender::new(Condition {
            is_up: true,
            connection: connection(&client),
        });
        let link = Rc::new(Self {
            client,
            address,
            is_own,
            condition,
            denials,
            listeners: RefCell::default(),
            echoes: RefCell::default(),
        });
        spawn_local(monitor(Rc::downgrade(&link), link.denials.subscribe()));
        link
    }

    pub(super) fn condition(&self) -> watch::Receiver<Condition> {
        self.condition.subscribe()
    }

    /// Tells `intake` of outages, and of permissions to read `subjects` that are taken away.
    pub(super) fn keep_informed(&self, intake: Arc<dyn Intake>, subjects: Vec<String>) {
        self.listeners
            .borrow_mut()
            .push(Listener { intake, subjects });
    }

    /// Runs `work`, which must end with an answer from the server, unless the server first refuses
    /// one of `subjects`. A refusal is an event and never an answer, so without this it would look
    /// like success or like a timeout.
    pub(super) async fn unless_denied<T>(
        &self,
        subjects: &[&str],
        work: impl Future<Output = Result<T, String>>,
    ) -> Result<T, String> {
        let mut refusals = self.refusals();
        let denied = async {
            loop {
                refusals.next().await;
                if let Some(cause) = subjects.iter().find_map(|subject| refusals.of(subject)) {
                    return Err(cause);
                }
            }
        };
        // The refusal travels through a task of the client's, which must get its turn first.
        let work = async {
            let result = timeout(PATIENCE, work).await;
            tokio::task::yield_now().await;
            result.unwrap_or_else(|_| {
                Err(format!(
                    "{} did not answer within {PATIENCE:?}",
                    self.address
                ))
            })
        };
        tokio::select! {
            biased;
            denied = denied => denied,
            result = work => result,
        }
    }

    /// Returns once the server has read all that was sent before. The client's `flush` does not
    /// wait for that.
    pub(super) async fn round_trip(&self) -> Result<(), String> {
        let idle = self.echoes.borrow_mut().pop();
        let mut echo = idle.unwrap_or_else(|| Echo::new(&self.client));
        let (subjects, mut denials) = (echo.next_subjects(), self.denials.subscribe());
        let echo = async {
            echo.travel(&self.client).await?;
            let mut idle = self.echoes.borrow_mut();
            if idle.len() < MAX_IDLE_ECHOES {
                idle.push(echo);
            }
            Ok(())
        };
        // Being refused the inbox is an answer too.
        let is_ours = |denial: String| subjects.iter().any(|subject| names(&denial, subject));
        let refused = async { while !denials.recv().await.is_ok_and(is_ours) {} };
        let answered = async {
            tokio::select! {
                result = echo => result,
                () = refused => Ok(()),
            }
        };
        timeout(PATIENCE, answered)
            .await
            .unwrap_or_else(|_| Err(format!("{} is not answering", self.address)))
    }

    /// Runs `send`, and returns once the server has all that it sent and has refused none of
    /// `subjects`.
    pub(super) async fn confirmed<T>(
        &self,
        subjects: &[&str],
        trips: Option<&Trips>,
        send: impl Future<Output = Result<T, String>>,
    ) -> Result<T, String> {
        let before = self.connection();
        let lost = || Err(self.down());
        if !self.is_up() {
            return lost();
        }
        let work = async {
            let sent = send.await?;
            match trips {
                Some(trips) => trips.next().await?,
                None => self.round_trip().await?,
            }
            if self.connection() == before {
                Ok(sent)
            } else {
                lost()
            }
        };
        self.unless_denied(subjects, work).await
    }

    /// Starts listening for refusals.
    pub(super) fn refusals(&self) -> Refusals {
        Refusals {
            denials: self.denials.subscribe(),
            heard: Vec::new(),
            has_missed: false,
        }
    }

    /// See [`Condition::connection`].
    pub(super) fn connection(&self) -> u64 {
        connection(&self.client)
    }

    pub(super) fn down(&self) -> String {
        format!("not connected to {}", self.address)
    }

    pub(super) fn is_up(&self) -> bool {
        self.condition.borrow().is_up && self.client.connection_state() == State::Connected
    }

    /// Ends subscriptions at the server, and returns once all that it sent for them can be read.
    pub(super) async fn quiesce(&self, subscribers: impl IntoIterator<Item = &mut Subscriber>) {
        if !self.is_up() {
            return;
        }
        let quiesce = async {
            for subscriber in subscribers {
                // The client's `unsubscribe` and `drain` both discard what is already on the wire.
                // The server reads a limit this long as none and unsubscribes at once, while the
                // client goes on accepting messages.
                let _ = subscriber.unsubscribe_after(u64::MAX).await;
            }
            self.round_trip().await
        };
        let _ = timeout(LAST_WORD, quiesce).await;
    }

    pub(super) async fn close(&self) {
        self.listeners.take();
        self.echoes.take();
        if self.is_own && self.is_up() {
            let _ = timeout(LAST_WORD, self.client.flush()).await;
        }
    }

    fn set_condition(&self, is_up: bool) {
        let condition = Condition {
            is_up,
            connection: connection(&self.client),
        };
        if !self
            .condition
            .send_if_modified(|known| std::mem::replace(known, condition) != condition)
        {
            return;
        }
        let cause = (!is_up).then(|| format!("disconnected from {}; reconnecting", self.address));
        for listener in self.listeners.borrow().iter() {
            listener.intake.report(Concern::Connection, cause.clone());
        }
    }

    fn report_denial(&self, denial: &str) {
        for listener in self.listeners.borrow().iter() {
            if listener
                .subjects
                .iter()
                .any(|subject| names(denial, subject))
            {
                let cause = format!("{}, and restart the app", explain(denial));
                listener.intake.report(Concern::Permission, Some(cause));
            }
        }
    }
}

/// What the server's permissions have refused since this was made.
pub(super) struct Refusals {
    denials: broadcast::Receiver<String>,
    heard: Vec<String>,
    has_missed: bool,
}

impl Refusals {
    /// Waits for one more.
    pub(super) async fn next(&mut self) {
        match self.denials.recv().await {
            Ok(denial) => self.hear(denial),
            Err(RecvError::Lagged(_)) => self.has_missed = true,
            Err(RecvError::Closed) => std::future::pending().await,
        }
    }

    /// Hears each as it comes, so that none is missed during a long wait.
    pub(super) async fn keep_up(&mut self) -> Infallible {
        loop {
            self.next().await;
        }
    }

    /// Why `subject` was refused, if it was or may have been.
    pub(super) fn of(&mut self, subject: &str) -> Option<String> {
        while !self.denials.is_empty() {
            unconstrained(self.next()).now_or_never()?;
        }
        let denial = self.heard.iter().find(|denial| names(denial, subject));
        let missed = || {
            self.has_missed.then(|| {
                "the server's permissions refused too many messages to tell which".to_owned()
            })
        };
        denial.map(|denial| explain(denial)).or_else(missed)
    }

    fn hear(&mut self, denial: String) {
        if !self.heard.contains(&denial) {
            self.heard.push(denial);
        }
    }
}

fn connection(client: &Client) -> u64 {
    client.statistics().connects.load(Relaxed)
}

fn names(denial: &str, subject: &str) -> bool {
    denial.contains(&format!("to \"{subject}\""))
}

const ALLOW: &str = "allow that for this user";

fn explain(denial: &str) -> String {
    format!("the server says: {denial}; {ALLOW}")
}

/// Whether an error of [`Link::unless_denied`] is the server's refusal.
pub(super) fn is_denial(cause: &str) -> bool {
    cause.ends_with(ALLOW)
}

/// Polls, since a borrowed client offers no other way to hear of its condition.
async fn monitor(link: Weak<Link>, mut denials: broadcast::Receiver<String>) {
    let (mut bytes, mut heard_at, mut answers) = (0, Instant::now(), true);
    loop {
        let denial = tokio::select! {
            () = sleep(CHECK_INTERVAL) => None,
            Ok(denial) = denials.recv() => Some(denial),
        };
        let Some(link) = link.upgrade() else {
            return;
        };
        if let Some(denial) = denial.filter(|denial| denial.contains("for Subscription")) {
            link.report_denial(&denial);
            link.echoes
                .borrow_mut()
                .retain(|echo| !names(&denial, &echo.pattern()));
        }
        let is_connected = link.client.connection_state() == State::Connected;
        let bytes_now = link.client.statistics().in_bytes.load(Relaxed);
        if std::mem::replace(&mut bytes, bytes_now) != bytes_now {
            (heard_at, answers) = (Instant::now(), true);
        } else if is_connected && heard_at.elapsed() >= QUIET {
            heard_at = Instant::now();
            answers = matches!(timeout(QUIET / 3, link.round_trip()).await, Ok(Ok(())));
        }
        link.set_condition(is_connected && answers);
    }
}
