//! NATS Core and JetStream, on the `async-nats` client.

mod account;
mod answers;
mod api;
mod bursts;
mod core_feed;
mod handover;
mod jetstream;
mod letter_stream;
mod letters;
mod link;
mod lock;
mod monitor;
mod notes;
mod receipts;
mod refusals;
mod resends;
mod review;
mod sender;
mod servers;
mod shelf;
mod stored;
mod streams;
mod trips;
mod unseen;
mod wire;

use std::{rc::Rc, sync::Arc};

use async_nats::{Client, ConnectOptions, ServerAddr};
use callboard_core::{
    publish::{Address, Sender},
    transport::Feed,
};
use futures_util::future::LocalBoxFuture;
use tokio::sync::OnceCell;

use self::{
    api::Api,
    core_feed::CoreFeed,
    jetstream::StreamFeed,
    letter_stream::LetterStream,
    letters::LetterStore,
    link::{Dialer, Link},
    sender::NatsSender,
};
use crate::{
    Retention, StreamSettings,
    broker::{Broker, Connection, Family, Identity, Transport},
    check::{CheckReport, Depth},
    dead::{Lock, Shelf},
    mount::Plan,
    source::Kind,
    state::{FolderShelf, KnownBroker},
    subject,
};

/// A NATS server or cluster, for Core and JetStream sources.
pub struct NatsBroker {
    servers: Servers,
    domain: Option<String>,
    api_prefix: Option<String>,
    letter_stream: StreamSettings,
}

enum Servers {
    Own {
        urls: String,
        options: Box<ConnectOptions>,
    },
    Borrowed(Client),
}

impl NatsBroker {
    /// Connects at start-up to `url`, or to one of several separated by commas. A user and
    /// password, or a token, may be part of the URL.
    pub fn new(url: impl Into<String>) -> Self {
        Self::with_options(url, ConnectOptions::new())
    }

    /// Connects with the client's own options, for passwords, tokens and TLS. Nkeys and credentials
    /// files need the `nats-nkeys` feature.
    ///
    /// The engine needs to notice outages and refusals, so it replaces the event callback, the ping
    /// interval, the reconnection settings and the subscription capacity.
    pub fn with_options(url: impl Into<String>, options: ConnectOptions) -> Self {
        Self::on(Servers::Own {
            urls: url.into(),
            options: Box::new(options),
        })
    }

    fn on(servers: Servers) -> Self {
        Self {
            servers,
            domain: None,
            api_prefix: None,
            letter_stream: StreamSettings::new(),
        }
    }

    /// Uses the JetStream of this domain, as across a leaf node.
    #[must_use]
    pub fn jetstream_domain(mut self, domain: impl Into<String>) -> Self {
        self.domain = Some(domain.into());
        self
    }

    /// Reads the streams of another account, whose `$JS.API` this one imports under `prefix`. Dead
    /// letters and replies stay in this account.
    #[must_use]
    pub fn jetstream_api_prefix(mut self, prefix: impl Into<String>) -> Self {
        self.api_prefix = Some(prefix.into().trim_end_matches('.').to_owned());
        self
    }

    /// How the default stream for dead letters is made, if it is missing.
    #[must_use]
    pub fn dead_letter_stream(mut self, settings: StreamSettings) -> Self {
        self.letter_stream = settings;
        self
    }

    fn mistake(&self) -> Option<String> {
        let named = |what, text: &Option<String>, check: fn(&str) -> Result<(), &'static str>| {
            let text = text.as_ref()?;
            Some(format!(
                "the JetStream {what} {text:?} {}",
                check(text).err()?
            ))
        };
        let is_interest = self.letter_stream.retention == Retention::Interest;
        named("domain", &self.domain, subject::check_name)
            .or_else(|| named("API prefix", &self.api_prefix, subject::check_literal))
            .or_else(|| self.letter_stream.mistakes().next())
            .or(is_interest.then(|| {
                "with interest retention, the dead-letter stream would drop every letter".to_owned()
            }))
    }
}

/// Uses the host's connection, and never closes it.
///
/// The engine cannot hear that client's events, so a denied permission, or an overflow of its
/// subscription capacity, reaches the host's event callback alone. Its runtime must outlive the app.
impl From<Client> for NatsBroker {
    fn from(client: Client) -> Self {
        Self::on(Servers::Borrowed(client))
    }
}

impl From<NatsBroker> for Broker {
    fn from(broker: NatsBroker) -> Self {
        Self(Box::new(broker))
    }
}

fn parse(urls: &str) -> Result<Vec<ServerAddr>, String> {
    let servers = urls.split(',').map(|url| {
        // Such a character would end the authority early, and make part of a secret the host.
        let credentials = url.rsplit_once('@').map_or("", |(before, _)| {
            before.split_once("://").map_or(before, |it| it.1)
        });
        let is_cut_by_comma = !url.contains('@')
            && urls
                .split(',')
                .any(|it| it.contains('@') && !it.contains("://"));
        if credentials.contains(['/', '?', '#']) || is_cut_by_comma {
            return Err(
                "its URL has one of / ? # , in the credentials; percent-encode it".to_owned(),
            );
        }
        url.trim()
            .parse()
            .map_err(|error: std::io::Error| error.to_string())
    });
    servers.collect()
}

fn address(servers: impl Iterator<Item = ServerAddr>) -> String {
    let mut hosts: Vec<_> = servers
        .map(|it| format!("{}:{}", it.host(), it.port()))
        .collect();
    hosts.sort();
    hosts.dedup();
    format!("nats://{}", hosts.join(","))
}

impl Transport for NatsBroker {
    fn family(&self) -> Family {
        Family::Nats
    }

    fn address(&self) -> String {
        match &self.servers {
            Servers::Own { urls, .. } => {
                parse(urls).map_or("NATS".to_owned(), |it| address(it.into_iter()))
            }
            Servers::Borrowed(_) => "the host's NATS connection".to_owned(),
        }
    }

    #[cfg(feature = "settings")]
    fn url_mut(&mut self) -> Option<&mut String> {
        match &mut self.servers {
            Servers::Own { urls, .. } => Some(urls),
            Servers::Borrowed(_) => None,
        }
    }

    fn connect(
        self: Box<Self>,
        identity: Rc<Identity>,
    ) -> LocalBoxFuture<'static, Result<Box<dyn Connection>, String>> {
        Box::pin(async move {
            if let Some(mistake) = self.mistake() {
                return Err(mistake);
            }
            let label = self.address();
            let (link, dialer) = match self.servers {
                Servers::Own { urls, options } => {
                    let dialer = Dialer::new(parse(&urls)?, *options, label.clone());
                    (dial(&dialer, &label, &identity).await?, Some(dialer))
                }
                Servers::Borrowed(client) => (borrow(client, &identity).await?, None),
            };
            // A client that retries its first connection is returned before it has one.
            while !link.is_up() {
                if !identity.wait.pause(link.down()).await {
                    return Err("it is down".to_owned());
                }
            }
            let domain = self.domain.clone().or(link.client.server_info().domain);
            let api = Api::new(link, identity.clone(), self.domain.as_deref());
            let letters = LetterStream::new(api.clone(), domain.as_deref(), self.letter_stream);
            Ok(Box::new(NatsConnection {
                sources: self.api_prefix.map_or(api.clone(), |it| api.imported(&it)),
                dialer,
                stream_link: OnceCell::new(),
                sender: Rc::new(NatsSender::new(api.clone())),
                letters: Rc::new(LetterStore::new(letters)),
                api,
                identity,
            }) as _)
        })
    }
}

async fn dial(dialer: &Dialer, label: &str, identity: &Identity) -> Result<Rc<Link>, String> {
    loop {
        match dialer.connect().await {
            Err(error)
                if link::is_passing(&error)
                    && identity.wait.pause(format!("{label}: {error}")).await => {}
            result => return result.map_err(|error| error.to_string()),
        }
    }
}

async fn borrow(client: Client, identity: &Identity) -> Result<Rc<Link>, String> {
    let pool = loop {
        match tokio::time::timeout(link::PATIENCE, client.server_pool()).await {
            Err(_)
                if identity
                    .wait
                    .pause("the host's NATS connection is down")
                    .await => {}
            pool => break pool.map_err(|_| "it is down")?,
        }
    };
    let pool = pool.map_err(|error| error.to_string())?.into_iter();
    let label = address(pool.filter(|it| !it.is_discovered).map(|it| it.addr));
    Ok(Link::borrow(client, label))
}

struct NatsConnection {
    /// Of the app's own account.
    api: Api,
    /// Of the streams that it reads.
    sources: Api,
    dialer: Option<Dialer>,
    stream_link: OnceCell<Rc<Link>>,
    sender: Rc<NatsSender>,
    letters: Rc<LetterStore>,
    identity: Rc<Identity>,
}

impl NatsConnection {
    /// A connection for streams' messages alone, since one of them can drop it, and a backlog can
    /// fill it. That would cost Core subscriptions messages that nothing sends again.
    async fn stream_link(&self) -> Rc<Link> {
        let connect = async || match &self.dialer {
            Some(dialer) => dialer.connect().await.unwrap_or_else(|error| {
                tracing::warn!(
                    "JetStream shares Core's connection, as a second one failed: {error}"
                );
                self.api.link.clone()
            }),
            None => self.api.link.clone(),
        };
        self.stream_link.get_or_init(connect).await.clone()
    }
}

impl Connection for NatsConnection {
    fn shelves<'a>(
        &'a self,
        plan: &'a Plan,
    ) -> LocalBoxFuture<'a, Result<Vec<Box<dyn Shelf>>, String>> {
        Box::pin(async {
            let shelves = shelf::shelves(&self.letters, plan).await;
            let mut shelves =
                shelves.map_err(|error| format!("cannot look for dead letters: {error}"))?;
            if let Kind::Core(_) = plan.source {
                let (folder, broker) = (&self.identity.state, self.letters.servers.broker());
                shelves.push(Box::new(FolderShelf::new(folder, &plan.name, broker)));
            }
            Ok(shelves)
        })
    }

    fn stray_letters<'a>(&'a self, plans: &'a [&Plan]) -> LocalBoxFuture<'a, Option<String>> {
        Box::pin(shelf::strays(&self.letters, plans))
    }

    fn lock_letters<'a>(
        &'a self,
        plan: &'a Plan,
    ) -> LocalBoxFuture<'a, Result<Option<Lock>, String>> {
        let (app, name) = (
            subject::token(&self.identity.app),
            subject::token(&plan.name),
        );
        Box::pin(async move {
            lock::take(&self.api.link, &format!("_CALLBOARD.replay.{app}.{name}")).await
        })
    }

    fn sender(&self) -> Rc<dyn Sender> {
        self.sender.clone()
    }

    fn is_streamed<'a>(
        &'a self,
        destination: &'a str,
    ) -> LocalBoxFuture<'a, Result<Option<bool>, String>> {
        Box::pin(async {
            subject::check_literal(destination).map_err(|fault| format!("the subject {fault}"))?;
            match self.sender.shared.is_streamed(destination).await {
                // Without JetStream, a subscriber of `>` turns "no responders" into silence.
                Err(_) if !self.api.is_expected() => Ok(Some(false)),
                answer => answer
                    .map_err(|error| format!("cannot tell whether a stream stores it: {error}")),
            }
        })
    }

    fn listen_for_stream(&self, destination: &str, is_likely: bool) {
        self.sender.shared.unseen.add(destination, is_likely);
    }

    fn review<'a>(
        &'a self,
        plans: &'a [Plan],
        replies: &'a [(&str, &Address)],
        depth: Depth,
    ) -> LocalBoxFuture<'a, CheckReport> {
        Box::pin(async move {
            let mut report = self.review_mounts(plans, depth).await;
            for (name, address) in replies {
                review::reply(&self.api, address, depth, &mut report.of(name)).await;
            }
            report
        })
    }

    fn known_broker(&self) -> Option<Arc<KnownBroker>> {
        Some(self.letters.servers.broker().clone())
    }

    fn check<'a>(&'a self, plan: &'a Plan) -> LocalBoxFuture<'a, Vec<String>> {
        Box::pin(async {
            match &plan.source {
                Kind::JetStream(source) => jetstream::check(&self.sources, source)
                    .await
                    .err()
                    .into_iter()
                    .collect(),
                _ => Vec::new(),
            }
        })
    }

    fn open<'a>(
        &'a self,
        plan: &'a Plan,
        siblings: &'a [Plan],
    ) -> LocalBoxFuture<'a, Result<Box<dyn Feed>, String>> {
        Box::pin(async {
            let (api, letters) = (self.api.clone(), self.letters.clone());
            Ok(match (&plan.source, &plan.route) {
                (Kind::JetStream(source), _) => {
                    let (api, link) = (&self.sources, self.stream_link().await);
                    Box::new(StreamFeed::open(api, link, letters, plan, source, siblings).await?)
                        as Box<dyn Feed>
                }
                (_, Some(route)) => {
                    Box::new(CoreFeed::open(api.link, letters, plan, route, &self.identity).await?)
                }
                (source, None) => return Err(format!("NATS cannot read {source}")),
            })
        })
    }

    fn close(&self) -> LocalBoxFuture<'_, ()> {
        Box::pin(async {
            for link in self.stream_link.get().into_iter().chain([&self.api.link]) {
                link.close().await;
            }
        })
    }
}
