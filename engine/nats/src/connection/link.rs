//! One connection to NATS, and what is known of its condition.

use std::{
    cell::{Cell, RefCell},
    error::Error,
    io,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use async_nats::{
    Client, ConnectError, ConnectErrorKind, ConnectOptions, Event, ServerAddr, ServerError,
    Subscriber, connection::State,
};
use callboard_core::{BrokerError, broker::Intake};
use percent_encoding::percent_decode_str;
use tokio::{
    sync::{broadcast, mpsc, watch},
    task::spawn_local,
    time::timeout,
};

use super::{
    answers::Answers,
    monitor::{LinkMonitor, Listener},
    refusals::{Refusals, TOO_MANY_SUBSCRIPTIONS, explain, is_denial, names},
    round_trips::RoundTrips,
};

/// How long the server gets to answer.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);
/// The same during shutdown, which goes on without an answer soon after this.
pub(crate) const LAST_WORD: Duration = Duration::from_secs(1);
/// The client gives a silent connection up after three of these.
const PING_INTERVAL: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Condition {
    pub(crate) is_up: bool,
    /// Rises with each new connection. What was sent on an earlier one may never have arrived.
    pub(crate) connection: u64,
    /// Whether the connection before this one ended with no reason given. A cut link does that, and so does a message that the client cannot parse.
    pub(crate) follows_unexplained_end: bool,
}

pub(crate) struct Link {
    pub(crate) client: Client,
    pub(crate) address: String,
    pub(crate) answers: Rc<Answers>,
    /// Whether the engine made the connection, and so hears its events.
    pub(crate) is_own: bool,
    /// Whether a stream may be on another server, or between leaders.
    pub(crate) has_peers: Cell<bool>,
    pub(crate) condition: watch::Sender<Condition>,
    /// The server's words for each thing that it refuses.
    pub(crate) denials: broadcast::Sender<String>,
    pub(crate) listeners: RefCell<Vec<Listener>>,
}

/// All that it takes to make a connection.
#[derive(Clone)]
pub(crate) struct Dialer {
    servers: Vec<ServerAddr>,
    options: ConnectOptions,
    address: String,
}

impl Dialer {
    pub(crate) fn new(servers: Vec<ServerAddr>, options: ConnectOptions, address: String) -> Self {
        // The client ignores credentials in a URL.
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let options = match servers
            .iter()
            .find_map(|it| Some((it.username()?, it.password())))
        {
            Some((user, Some(password))) => {
                options.user_and_password(decode(user), decode(password))
            }
            Some((token, None)) => options.token(decode(token)),
            None => options,
        };
        let options = options
            .ping_interval(PING_INTERVAL)
            .max_reconnects(None)
            .reconnect_delay_callback(|attempts| {
                Duration::from_millis(100 * attempts.saturating_sub(1).min(10) as u64)
            })
            // The feeds empty these queues between reads, and do the bounding and counting.
            .subscription_capacity(1 << 24);
        Self {
            servers,
            options,
            address,
        }
    }

    pub(crate) async fn connect(&self) -> Result<Rc<Link>, ConnectError> {
        let (denials, (told, events)) = (broadcast::Sender::new(256), mpsc::unbounded_channel());
        let heard = denials.clone();
        let options = self.options.clone().event_callback(move |event| {
            match event {
                Event::ServerError(ServerError::Other(text)) if is_denial(&text) => {
                    _ = heard.send(text);
                }
                event => _ = told.send(event),
            }
            async {}
        });
        let client = options.connect(self.servers.clone()).await?;
        Ok(Link::start(
            client,
            self.address.clone(),
            denials,
            Some(events),
        ))
    }
}

/// Whether waiting could mend it, as it cannot mend credentials or certificates.
pub(crate) fn is_passing(error: &ConnectError) -> bool {
    use ConnectErrorKind::{Dns, Io, TimedOut};
    // Expired and revoked credentials come as errors of input.
    let text = error.to_string().to_lowercase();
    let is_of_credentials = text.contains("authentication") && !text.contains("timeout");
    let io = error.source().and_then(|it| it.downcast_ref::<io::Error>());
    let is_of_tls = io.is_some_and(|it| it.kind() == io::ErrorKind::InvalidData);
    matches!(error.kind(), Dns | Io | TimedOut) && !is_of_credentials && !is_of_tls
}

impl Link {
    pub(crate) fn borrow(client: Client, address: String) -> Rc<Self> {
        Self::start(client, address, broadcast::Sender::new(1), None)
    }

    fn start(
        client: Client,
        address: String,
        denials: broadcast::Sender<String>,
        events: Option<mpsc::UnboundedReceiver<Event>>,
    ) -> Rc<Self> {
        let condition = watch::Sender::new(Condition {
            is_up: true,
            connection: connection(&client),
            follows_unexplained_end: false,
        });
        let link = Rc::new(Self {
            answers: Answers::new(client.clone()),
            client,
            address,
            is_own: events.is_some(),
            has_peers: Cell::new(false),
            condition,
            denials,
            listeners: RefCell::default(),
        });
        spawn_local(LinkMonitor::new(&link).run(
            Rc::downgrade(&link),
            link.denials.subscribe(),
            events,
        ));
        link
    }

    pub(crate) fn condition(&self) -> watch::Receiver<Condition> {
        self.condition.subscribe()
    }

    /// Tells `intake` of outages, and of permissions to read `subjects` that are taken away.
    /// `keeps` says whether the broker sends again what a lost connection was carrying.
    pub(crate) fn keep_informed(
        &self,
        intake: &Arc<dyn Intake>,
        subjects: Vec<String>,
        keeps: bool,
    ) {
        let mut listeners = self.listeners.borrow_mut();
        listeners.retain(|it| it.intake.strong_count() > 0);
        listeners.push(Listener {
            intake: Arc::downgrade(intake),
            subjects,
            keeps,
        });
    }

    /// Has whoever is [kept informed](Self::keep_informed) about `old` hear about `new` instead.
    pub(crate) fn resubscribed(&self, old: &str, new: String) {
        let mut listeners = self.listeners.borrow_mut();
        let mut subjects = listeners.iter_mut().flat_map(|it| &mut it.subjects);
        if let Some(subject) = subjects.find(|it| *it == old) {
            *subject = new;
        }
    }

    /// Runs `work`, which must end with an answer from the server, unless the server first refuses
    /// one of `subjects`. A refusal is an event and never an answer, so without this it would look
    /// like success or like a timeout.
    pub(crate) async fn unless_denied<T>(
        &self,
        subjects: &[&str],
        work: impl Future<Output = Result<T, BrokerError>>,
    ) -> Result<T, BrokerError> {
        let mut refusals = self.refusals();
        // The refusal travels through a task of the client's, which must run first.
        let work = async {
            let result = timeout(PATIENCE, work).await;
            tokio::task::yield_now().await;
            result.unwrap_or_else(|_| {
                Err(BrokerError::unavailable(format!(
                    "{} did not answer within {PATIENCE:?}",
                    self.address
                )))
            })
        };
        tokio::select! {
            biased;
            cause = refusals.of_any(subjects) => Err(cause),
            result = work => result,
        }
    }

    /// Returns once the server has read all that was sent before. The client's `flush` does not
    /// wait for that.
    pub(crate) async fn round_trip(&self) -> Result<(), BrokerError> {
        let trip = async {
            while !self.ping_own_inbox().await? {}
            Ok(())
        };
        timeout(PATIENCE, trip).await.unwrap_or_else(|_| {
            Err(BrokerError::unavailable(format!(
                "{} is not answering",
                self.address
            )))
        })
    }

    /// Sends a message to this connection's own inbox, and says whether the server has reacted to
    /// anything that was sent from here on.
    async fn ping_own_inbox(&self) -> Result<bool, BrokerError> {
        let mut denials = self.denials.subscribe();
        let mut inbox = self.answers.inbox().await?;
        let subject = inbox.reply_subject(0);
        // A connection that hears no echo of its own gets "no responders" instead.
        let sent = (self.client).publish_with_reply(subject.clone(), subject.clone(), "".into());
        sent.await.map_err(BrokerError::unavailable)?;
        loop {
            let denial = tokio::select! {
                _ = inbox.arrivals.recv() => return Ok(true),
                denial = denials.recv() => denial.unwrap_or_default(),
            };
            self.answers.hear(&denial);
            // Being refused the inbox is an answer too.
            if denial == TOO_MANY_SUBSCRIPTIONS {
                return Err(BrokerError::denied(explain(&denial)));
            } else if names(&denial, &subject) {
                return Ok(true);
            } else if names(&denial, &inbox.pattern) {
                return Ok(inbox.is_first);
            }
        }
    }

    /// Runs `send`, and returns once the server has all that it sent and has refused none of
    /// `subjects`.
    pub(crate) async fn confirmed<T>(
        &self,
        subjects: &[&str],
        round_trips: Option<&RoundTrips>,
        send: impl Future<Output = Result<T, BrokerError>>,
    ) -> Result<T, BrokerError> {
        let before = self.connection();
        let lost = || Err(self.down());
        if !self.is_up() {
            return lost();
        }
        let work = async {
            let sent = send.await?;
            match round_trips {
                Some(round_trips) => round_trips.next().await?,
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

    /// Finds out whether this user may pull from a consumer and acknowledge. A pull with nowhere to
    /// answer, and a renewal of no message, both do nothing unless they are denied.
    pub(crate) async fn rehearse(&self, pull: &str, ack_prefix: &str) -> Result<(), BrokerError> {
        let ack = format!("{ack_prefix}1.0.0.0.0");
        let send = async {
            for (subject, body) in [(pull, ""), (&ack, "+WPI")] {
                let sent = self.client.publish(subject.to_owned(), body.into()).await;
                sent.map_err(BrokerError::unavailable)?;
            }
            Ok(())
        };
        self.confirmed(&[pull, &ack], None, send).await
    }

    /// Starts listening for refusals.
    pub(crate) fn refusals(&self) -> Refusals {
        Refusals::new(self.denials.subscribe())
    }

    /// See [`Condition::connection`].
    pub(crate) fn connection(&self) -> u64 {
        connection(&self.client)
    }

    /// Returns once a later connection is up, which brings no answer to what `connection` carried.
    pub(crate) async fn replaced(&self, connection: u64) {
        let _ = (self.condition().wait_for(|it| it.connection > connection)).await;
    }

    pub(crate) fn down(&self) -> BrokerError {
        BrokerError::unavailable(format!("not connected to {}", self.address))
    }

    pub(crate) fn is_up(&self) -> bool {
        self.condition.borrow().is_up && self.client.connection_state() == State::Connected
    }

    /// Ends subscriptions at the server, and returns once all that it sent for them can be read.
    pub(crate) async fn quiesce(&self, subscribers: impl IntoIterator<Item = &mut Subscriber>) {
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

    pub(crate) async fn close(&self) {
        self.listeners.take();
        self.answers.close();
        if self.is_own && self.is_up() {
            let _ = timeout(LAST_WORD, self.client.flush()).await;
        }
    }
}

fn connection(client: &Client) -> u64 {
    client.statistics().connects.load(Relaxed)
}
