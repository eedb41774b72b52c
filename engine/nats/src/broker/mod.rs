//! The broker and its connection, as the engine sees them.

mod access;
mod review;

use std::rc::Rc;

use async_nats::{Client, ConnectOptions, ServerAddr};
use callboard_core::{
    BrokerError,
    broker::{
        AppInstance, BrokerFuture, BrokerSource, CheckReport, Connect, Connection, DeadLetterStore,
        Depth, Feed, LogStore, Plan, Seekable, Source,
    },
    publish::{Address, Destination, Outgoing, Producer},
};
use futures_util::future::LocalBoxFuture;
use tokio::sync::OnceCell;

use self::access::Access;
use crate::{
    JetStreamSubject, Retention, StreamSettings,
    connection::{
        api::Api,
        link,
        link::{Dialer, Link},
    },
    core::CoreFeed,
    dead_letters::{
        cursor,
        store::{AppLetters, MountLetters},
        stream::LetterStream,
    },
    jetstream,
    jetstream::{DelayingProducer, StreamFeed, seek, seek::SeekableStream},
    logs::NatsLogs,
    publish,
    publish::NatsProducer,
    source::{Core, PROTOCOL, Route},
    subject,
};

const NOT_SEEKABLE: &str = "partitions and entities read their messages again after a crash, and Core keeps none; use a `JetStreamSubject`";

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
        access: Box<Access>,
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
            access: Box::default(),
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

fn parse(urls: &str) -> Result<Vec<ServerAddr>, BrokerError> {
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
            return Err(BrokerError::invalid(
                "its URL has one of / ? # , in the credentials; percent-encode it",
            ));
        }
        url.trim()
            .parse::<ServerAddr>()
            .map_err(BrokerError::invalid)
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

impl Connect for NatsBroker {
    fn protocol(&self) -> &'static str {
        PROTOCOL
    }

    fn source(&self, name: &str, _: &Plan, _: &str) -> Source {
        Core::bare(name.to_owned()).into()
    }

    fn check_outgoing(&self, outgoing: &Outgoing) -> Result<(), BrokerError> {
        publish::check(&outgoing.message, outgoing.delay)
    }

    fn address(&self) -> String {
        match &self.servers {
            Servers::Own { urls, .. } => {
                parse(urls).map_or("NATS".to_owned(), |it| address(it.into_iter()))
            }
            Servers::Borrowed(_) => "the host's NATS connection".to_owned(),
        }
    }

    fn settings(&mut self) -> Vec<(&'static str, &mut String)> {
        match &mut self.servers {
            Servers::Own { urls, access, .. } => {
                [("url", urls)].into_iter().chain(access.keys()).collect()
            }
            Servers::Borrowed(_) => Vec::new(),
        }
    }

    fn connect(&self, instance: Rc<AppInstance>) -> BrokerFuture<'_, Box<dyn Connection>> {
        Box::pin(async move {
            if let Some(mistake) = self.mistake() {
                return Err(BrokerError::invalid(mistake));
            }
            let label = self.address();
            let (link, dialer) = match &self.servers {
                Servers::Own {
                    urls,
                    options,
                    access,
                } => {
                    let servers = parse(urls)?;
                    let options = access.apply(ConnectOptions::clone(options), &servers).await;
                    let dialer = Dialer::new(
                        servers,
                        options.map_err(BrokerError::invalid)?,
                        label.clone(),
                    );
                    (dial(&dialer, &label, &instance).await?, Some(dialer))
                }
                Servers::Borrowed(client) => (borrow(client.clone(), &instance).await?, None),
            };
            // A client that retries its first connection is returned before it has one.
            while !link.is_up() {
                if !instance.wait.pause(link.down()).await {
                    return Err(BrokerError::unavailable("it is down"));
                }
            }
            let domain = self.domain.clone().or(link.client.server_info().domain);
            let api = Api::new(link, instance.clone(), self.domain.as_deref());
            let letters =
                LetterStream::new(api.clone(), domain.as_deref(), self.letter_stream.clone());
            let letters = Rc::new(AppLetters::new(letters));
            let producer = Rc::new(NatsProducer::new(api.clone()));
            Ok(Box::new(NatsConnection {
                logs: Rc::new(NatsLogs::new(&letters.stream)),
                sources: self
                    .api_prefix
                    .as_ref()
                    .map_or(api.clone(), |it| api.imported(it)),
                dialer,
                stream_link: OnceCell::new(),
                delaying: Rc::new(DelayingProducer::new(
                    producer.clone(),
                    letters.stream.clone(),
                )),
                producer,
                letters,
                api,
                instance,
            }) as _)
        })
    }
}

async fn dial(
    dialer: &Dialer,
    label: &str,
    instance: &AppInstance,
) -> Result<Rc<Link>, BrokerError> {
    loop {
        match dialer.connect().await {
            Err(error)
                if link::is_passing(&error)
                    && instance.wait.pause(format!("{label}: {error}")).await => {}
            Err(error) if link::is_passing(&error) => return Err(BrokerError::unavailable(error)),
            result => return result.map_err(BrokerError::denied),
        }
    }
}

async fn borrow(client: Client, instance: &AppInstance) -> Result<Rc<Link>, BrokerError> {
    let pool = loop {
        match tokio::time::timeout(link::PATIENCE, client.server_pool()).await {
            Err(_)
                if instance
                    .wait
                    .pause("the host's NATS connection is down")
                    .await => {}
            pool => break pool.map_err(|_| BrokerError::unavailable("it is down"))?,
        }
    };
    let pool = pool.map_err(BrokerError::unavailable)?.into_iter();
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
    producer: Rc<NatsProducer>,
    delaying: Rc<DelayingProducer>,
    letters: Rc<AppLetters>,
    logs: Rc<NatsLogs>,
    instance: Rc<AppInstance>,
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

/// Whether the app makes a stream for `subject` if that is missing, which it does after the checks.
fn will_be_streamed(subject: &str, plans: &[Plan]) -> bool {
    let sources = plans
        .iter()
        .filter_map(|it| it.source.get::<JetStreamSubject>());
    let is_made = |stream: &str| {
        sources
            .clone()
            .any(|it| it.creates.is_some() && it.stream == stream)
    };
    sources
        .clone()
        .any(|it| it.reads(subject) && is_made(&it.stream))
}

impl Connection for NatsConnection {
    fn dead_letters(&self, plan: &Plan) -> Rc<dyn DeadLetterStore> {
        Rc::new(MountLetters {
            app: self.letters.clone(),
            plan: plan.clone(),
        })
    }

    fn stray_letters<'a>(
        &'a self,
        subscriptions: &'a [&str],
    ) -> LocalBoxFuture<'a, Option<String>> {
        Box::pin(cursor::strays(&self.letters, subscriptions))
    }

    fn producer(&self) -> Rc<dyn Producer> {
        self.delaying.clone()
    }

    fn serve(&self, tasks: &callboard_core::Tasks) {
        self.delaying.start_relay(tasks);
    }

    fn check_reply_to<'a>(
        &'a self,
        destination: &'a Destination,
        plans: &'a [Plan],
    ) -> BrokerFuture<'a, bool> {
        Box::pin(async {
            let (name, shared) = (destination.name(), &self.producer.shared);
            publish::check_subject(name)?;
            let is_streamed = match shared.is_streamed(name).await {
                // Without JetStream, a subscriber of `>` turns "no responders" into silence.
                Err(_) if !self.api.is_expected() => Some(false),
                answer => answer.map_err(|error| {
                    BrokerError::from(error).context("cannot tell whether a stream stores it")
                })?,
            };
            match if will_be_streamed(name, plans) {
                Some(true)
            } else {
                is_streamed
            } {
                Some(false) if destination.needs_stream() => Err(BrokerError::invalid(
                    "no stream stores that subject; create one",
                )),
                _ if !destination.is_bare() => Ok(destination.needs_stream()),
                // The safer kind of confirmation is used wherever it can be had.
                Some(true) => Ok(true),
                _ => {
                    shared.unseen.add(name, is_streamed.is_none());
                    Ok(false)
                }
            }
        })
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

    fn check<'a>(&'a self, plan: &'a Plan) -> LocalBoxFuture<'a, Vec<BrokerError>> {
        Box::pin(async {
            match plan.source.get() {
                Some(source) if plan.has_log => {
                    Vec::from_iter(seek::check(&self.sources, source).await.err())
                }
                Some(source) => Vec::from_iter(jetstream::check(&self.sources, source).await.err()),
                None => Vec::new(),
            }
        })
    }

    fn subscribe<'a>(
        &'a self,
        plan: &'a Plan,
        siblings: &'a [Plan],
    ) -> BrokerFuture<'a, Box<dyn Feed>> {
        Box::pin(async {
            let letters = &self.letters;
            if let Some(source) = plan.source.get() {
                let (api, link) = (&self.sources, self.stream_link().await);
                let feed = StreamFeed::open(api, link, &letters.notes, plan, source, siblings);
                return Ok(Box::new(feed.await?) as Box<dyn Feed>);
            }
            let route = Route::of(plan, siblings, &self.instance.id);
            let route = route
                .ok_or_else(|| BrokerError::invalid(format!("NATS cannot read {}", plan.source)))?;
            // A letter in the state folder names the servers, so they must be known before the first.
            let (link, broker) = (self.api.link.clone(), letters.servers.broker().clone());
            Ok(Box::new(CoreFeed::open(link, broker, &route, &self.instance).await?) as _)
        })
    }

    fn seekable<'a>(
        &'a self,
        plan: &'a Plan,
        siblings: &'a [Plan],
    ) -> BrokerFuture<'a, Rc<dyn Seekable>> {
        Box::pin(async {
            let source = plan
                .source
                .get()
                .ok_or_else(|| BrokerError::invalid(NOT_SEEKABLE))?;
            let link = self.stream_link().await;
            Ok(Rc::new(SeekableStream::open(&self.sources, link, source, siblings).await?) as _)
        })
    }

    fn peek<'a>(&'a self, plan: &'a Plan) -> BrokerFuture<'a, Option<(String, Option<u32>)>> {
        Box::pin(async { Ok(plan.source.get().map(|it| (seek::name(it), None))) })
    }

    fn logs(&self) -> Option<Rc<dyn LogStore>> {
        Some(self.logs.clone())
    }

    fn close(&self) -> LocalBoxFuture<'_, ()> {
        Box::pin(async {
            self.delaying.close().await;
            for link in self.stream_link.get().into_iter().chain([&self.api.link]) {
                link.close().await;
            }
        })
    }
}
