//! Watches a connection, and tells its subscriptions how it is doing and why it was lost.

use std::{
    future::pending,
    rc::Weak,
    sync::{self, atomic::Ordering::Relaxed},
    time::Duration,
};

use async_nats::{Event, connection::State};
use callboard_core::{
    broker::{Concern, Intake},
    one_line,
};
use tokio::{
    sync::{broadcast, mpsc},
    time::{Instant, sleep, timeout},
};

use super::{
    link::{Condition, Link},
    refusals::{TOO_MANY_SUBSCRIPTIONS, explain, names},
};

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A connection that has carried nothing for this long is asked for a sign of life.
const QUIET: Duration = Duration::from_secs(6);
/// A connection that is back within this time was not lost to an outage.
const AT_ONCE: Duration = Duration::from_secs(1);
/// How long health shows a loss that no outage has shown.
const SHOWN: Duration = Duration::from_secs(10);

pub(crate) struct Listener {
    /// Weak, so that a subscription that has ended is freed.
    pub(crate) intake: sync::Weak<dyn Intake>,
    /// What it cannot work without subscribing to.
    pub(crate) subjects: Vec<String>,
    /// Whether the broker keeps its messages.
    pub(crate) keeps: bool,
}

/// Why a connection ended. The client keeps its own errors to itself.
#[derive(PartialEq)]
enum End {
    ServerError(String),
    LameDuck,
    Silent,
    Closed,
}

impl End {
    fn label(&self) -> &'static str {
        match self {
            Self::ServerError(_) => "server-error",
            Self::LameDuck => "lame-duck",
            Self::Silent => "silent",
            Self::Closed => "closed",
        }
    }

    fn text(&self) -> String {
        match self {
            Self::ServerError(text) => format!("the server says: {}", one_line(text, 200)),
            Self::LameDuck => "the server is in lame duck mode".to_owned(),
            Self::Silent => "the server had stopped answering".to_owned(),
            Self::Closed => "it was closed with no reason given".to_owned(),
        }
    }
}

pub(crate) struct LinkMonitor {
    connection: u64,
    server_id: String,
    /// The cause, should the connection end now.
    outlook: End,
    /// When and why it has ended.
    ended: Option<(Instant, End)>,
    follows_unexplained_end: bool,
    shown_until: Option<Instant>,
    bytes: u64,
    heard_at: Instant,
}

impl LinkMonitor {
    pub(crate) fn new(link: &Link) -> Self {
        Self {
            connection: link.connection(),
            server_id: meet_server(link),
            outlook: End::Closed,
            ended: None,
            follows_unexplained_end: false,
            shown_until: None,
            bytes: 0,
            heard_at: Instant::now(),
        }
    }

    /// It polls too, since a borrowed client has no events.
    pub(crate) async fn run(
        mut self,
        link: Weak<Link>,
        mut denials: broadcast::Receiver<String>,
        mut events: Option<mpsc::UnboundedReceiver<Event>>,
    ) {
        loop {
            let next_event = async {
                match &mut events {
                    Some(events) => events.recv().await,
                    None => pending().await,
                }
            };
            let (event, denial) = tokio::select! {
                biased;
                Some(event) = next_event => (Some(event), None),
                Ok(denial) = denials.recv() => (None, Some(denial)),
                () = sleep(CHECK_INTERVAL) => (None, None),
            };
            let Some(link) = link.upgrade() else {
                return;
            };
            match event {
                Some(Event::ServerError(error)) => {
                    self.outlook = End::ServerError(error.to_string())
                }
                Some(Event::LameDuckMode) => self.outlook = End::LameDuck,
                _ => {}
            }
            let is_connected = link.client.connection_state() == State::Connected;
            self.follow(&link, is_connected);
            if let Some(denial) = denial {
                report_denial(&link, &denial);
            }
            self.publish(&link, is_connected);
            self.listen(&link, is_connected).await;
        }
    }

    /// Notices each end of a connection, and each new one.
    fn follow(&mut self, link: &Link, is_connected: bool) {
        // A client that was told to retry its first connection has lost none.
        if self.connection == 0 {
            (self.connection, self.server_id) = (link.connection().min(1), meet_server(link));
            return;
        }
        while self.connection < link.connection() {
            let (since, end) = self.ended.take().unwrap_or_else(|| self.end(link));
            self.connection += 1;
            self.outlook = End::Closed;
            let server_id = std::mem::replace(&mut self.server_id, meet_server(link));
            let is_cluster = link.client.server_info().cluster.is_some();
            let has_stayed_up = server_id == self.server_id || is_cluster;
            self.follows_unexplained_end = end == End::Closed;
            // Every subscription is made again, and refused again if it still is.
            report(link, Concern::Permission, None, |_| true);
            if end == End::Closed && has_stayed_up && since.elapsed() < AT_ONCE {
                self.shown_until = Some(Instant::now() + SHOWN);
                let cause = format!(
                    "the connection to {} was closed while the broker stayed up, and what it was \
                     carrying is lost; a cut link, a slow consumer and a message with a header \
                     that the client cannot parse each do that",
                    link.address
                );
                report(link, Concern::Interruption, Some(cause), |it| !it.keeps);
            }
        }
        if !is_connected && self.ended.is_none() {
            self.ended = Some(self.end(link));
        }
        if (self.shown_until.take_if(|it| *it <= Instant::now())).is_some() {
            report(link, Concern::Interruption, None, |_| true);
        }
    }

    fn end(&mut self, link: &Link) -> (Instant, End) {
        let end = std::mem::replace(&mut self.outlook, End::Closed);
        let (cause, address) = (end.label(), &link.address);
        tracing::warn!(cause, "lost a connection to {address}: {}", end.text());
        for listener in link.listeners.borrow().iter() {
            (listener.intake.upgrade()).inspect(|it| it.count_disconnect(cause));
        }
        (Instant::now(), end)
    }

    async fn listen(&mut self, link: &Link, is_connected: bool) {
        let bytes = link.client.statistics().in_bytes.load(Relaxed);
        let is_heard = std::mem::replace(&mut self.bytes, bytes) != bytes;
        if !is_heard && (!is_connected || self.heard_at.elapsed() < QUIET) {
            return;
        }
        self.heard_at = Instant::now();
        // Even a refusal is an answer.
        let answers = is_heard || timeout(QUIET / 3, link.round_trip()).await.is_ok();
        match (answers, &self.outlook) {
            (true, End::Silent) => self.outlook = End::Closed,
            (false, _) => self.outlook = End::Silent,
            _ => return,
        }
        self.publish(link, is_connected);
    }

    fn publish(&self, link: &Link, is_connected: bool) {
        let condition = Condition {
            is_up: is_connected && self.outlook != End::Silent,
            connection: self.connection,
            follows_unexplained_end: self.follows_unexplained_end,
        };
        let was = *link.condition.borrow();
        if was != condition {
            link.condition.send_replace(condition);
        }
        if was.is_up != condition.is_up {
            let cause = format!("disconnected from {}; reconnecting", link.address);
            report(
                link,
                Concern::Connection,
                was.is_up.then_some(cause),
                |_| true,
            );
        }
    }
}

/// Notes what kind of server the connection is to, and returns its id.
fn meet_server(link: &Link) -> String {
    let server = link.client.server_info();
    (link.has_peers).set(server.cluster.is_some() || server.domain.is_some() || !server.jetstream);
    server.server_id
}

fn report(link: &Link, concern: Concern, cause: Option<String>, to: impl Fn(&Listener) -> bool) {
    for listener in link.listeners.borrow().iter().filter(|it| to(it)) {
        (listener.intake.upgrade()).inspect(|it| it.report(concern, cause.clone()));
    }
}

fn report_denial(link: &Link, denial: &str) {
    if denial.contains("for Subscription") || denial == TOO_MANY_SUBSCRIPTIONS {
        link.answers.hear(denial);
        let cause = format!("{}, and restart the app", explain(denial));
        let is_hit = |it: &Listener| it.subjects.iter().any(|subject| names(denial, subject));
        report(link, Concern::Permission, Some(cause), is_hit);
    }
}
