//! The broker and its connection, as the engine sees them.

use std::{path::PathBuf, rc::Rc, sync::Arc};

use callboard_core::{
    BrokerError,
    broker::{
        AppInstance, BrokerFuture, CheckReport, Concern, Connect, Connection, DeadLetterStore,
        Depth, Dispatcher, Feed, LogStore, Plan, Seekable, Source,
    },
    publish::{self, Address, Destination, Outgoing},
    settle::Capabilities,
};
use futures_util::future::LocalBoxFuture;

#[cfg(feature = "oauth2")]
use crate::OAuth2;
use crate::{
    ProducerSettings, PulsarSubscription,
    auth::{Access, Credentials, tls::Certificate},
    client::{LogSettings, PulsarConnection},
    connection::{
        admin::Admin,
        dial::{Dialer, Service},
        lookup::Lookup,
    },
    consumer::{
        discovery,
        feed::{CLOSING_TIME, PulsarFeed},
    },
    dead_letters::{TopicLetters, watch},
    logs::TopicLogs,
    producer::{Producer, Settings, publishing},
    review,
    seekable::SeekableTopic,
    source::{PROTOCOL, topic},
};

/// A Pulsar cluster, or a proxy in front of one.
pub struct PulsarBroker {
    url: String,
    /// Empty if there is none.
    admin_url: String,
    log_namespace: String,
    access: Access,
    producers: Settings,
    overrides: Overrides,
}

/// From the settings. An empty field is not set.
#[derive(Default)]
struct Overrides {
    token: String,
    token_file: String,
    tls_ca_file: String,
    tls_cert_file: String,
    tls_key_file: String,
}

impl PulsarBroker {
    /// Connects at start-up to `pulsar://host:6650`, or with TLS to `pulsar+ssl://host:6651`.
    /// Several hosts may be named, separated by commas.
    pub fn new(url: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            admin_url: String::new(),
            log_namespace: "public/default".to_owned(),
            access: Access::default(),
            producers: Settings::default(),
            overrides: Overrides::default(),
        }
    }

    /// Names the admin API, as in `http://host:8080`, which is called with the same credentials.
    ///
    /// A message TTL or a backlog quota that evicts removes dead letters and waiting retries. With
    /// this the engine finds such policies, and overrides them on the topics that it has made, and
    /// on no others. The app's role must be an admin of the tenant.
    #[must_use]
    pub fn admin_url(mut self, url: impl Into<String>) -> Self {
        self.admin_url = url.into();
        self
    }

    /// Where the topics of schedules and of the fleet are made, as `tenant/namespace`. The default
    /// is `public/default`. Those of partitions and entities are beside their source.
    #[must_use]
    pub fn log_namespace(mut self, namespace: impl Into<String>) -> Self {
        self.log_namespace = namespace.into();
        self
    }

    /// Authenticates with a token.
    #[must_use]
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.access.credentials = Arc::new(Credentials::Token(token.into()));
        self
    }

    /// Authenticates with the token in a file, which is read again for each connection and each
    /// time that the broker asks for a fresh one.
    #[must_use]
    pub fn token_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.access.credentials = Arc::new(Credentials::TokenFile(path.into()));
        self
    }

    /// Authenticates with tokens from an OAuth2 issuer.
    #[cfg(feature = "oauth2")]
    #[must_use]
    pub fn oauth2(mut self, client: OAuth2) -> Self {
        self.access.credentials = Arc::new(Credentials::OAuth2(Box::new(client)));
        self
    }

    /// Trusts the certificate authorities in `pem`, as well as the system's.
    #[must_use]
    pub fn root_certificates(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.access.roots = Some(pem.into());
        self
    }

    /// Presents a certificate chain with its private key, both in PEM form. Without a token, that
    /// also authenticates the app.
    #[must_use]
    pub fn client_certificate(
        mut self,
        chain: impl Into<Vec<u8>>,
        key: impl Into<Vec<u8>>,
    ) -> Self {
        self.access.certificate = Some(Certificate::Given([chain.into(), key.into()]));
        self
    }

    /// The same from files, which are read again for each connection.
    #[must_use]
    pub fn client_certificate_files(
        mut self,
        chain: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        self.access.certificate = Some(Certificate::Files([chain.into(), key.into()]));
        self
    }

    /// Asks for the brokers' addresses under this name in their `advertisedListeners`.
    #[must_use]
    pub fn listener_name(mut self, name: impl Into<String>) -> Self {
        self.access.listener_name = name.into();
        self
    }

    /// Sets how replies and published messages are routed, batched and compressed.
    #[must_use]
    pub fn producers(mut self, settings: ProducerSettings) -> Self {
        self.producers.insert(None, settings);
        self
    }

    /// The same for one topic, in place of those for all.
    #[must_use]
    pub fn producer(mut self, topic: &str, settings: ProducerSettings) -> Self {
        self.producers
            .insert(Some(topic::short(topic).to_owned()), settings);
        self
    }

    async fn access(&self, service: &Service) -> Result<Access, BrokerError> {
        let credentials = match (&*self.overrides.token, &*self.overrides.token_file) {
            ("", "") => self.access.credentials.clone(),
            (token, "") => Arc::new(Credentials::Token(token.into())),
            ("", path) => Arc::new(Credentials::TokenFile(path.into())),
            _ => {
                return Err(BrokerError::invalid(
                    "both `token` and `token_file` give credentials; keep one",
                ));
            }
        };
        let roots = match &*self.overrides.tls_ca_file {
            "" => self.access.roots.clone(),
            _ if !service.has_tls => {
                return Err(BrokerError::invalid(
                    "`tls_ca_file` needs a pulsar+ssl:// URL",
                ));
            }
            path => Some(tokio::fs::read(path).await.map_err(|error| {
                BrokerError::invalid(format!("`tls_ca_file` cannot be read: {error}"))
            })?),
        };
        let files = [&self.overrides.tls_cert_file, &self.overrides.tls_key_file];
        let certificate = match files.map(String::is_empty) {
            [true, true] => self.access.certificate.clone(),
            [false, false] => Some(Certificate::Files(files.map(PathBuf::from))),
            _ => {
                return Err(BrokerError::invalid(
                    "its settings need both `tls_cert_file` and `tls_key_file`, or neither",
                ));
            }
        };
        Ok(Access {
            credentials,
            roots,
            certificate,
            ..self.access.clone()
        })
    }
}

impl Connect for PulsarBroker {
    fn protocol(&self) -> &'static str {
        PROTOCOL
    }

    fn source(&self, name: &str, _: &Plan, app: &str) -> Source {
        PulsarSubscription::new(name, app).into()
    }

    fn check_outgoing(&self, outgoing: &Outgoing) -> Result<(), BrokerError> {
        publishing::check_whole(outgoing)
    }

    fn address(&self) -> String {
        Service::parse(&self.url).map_or("Pulsar".to_owned(), |service| service.to_string())
    }

    fn settings(&mut self) -> Vec<(&'static str, &mut String)> {
        vec![
            ("url", &mut self.url),
            ("token", &mut self.overrides.token),
            ("token_file", &mut self.overrides.token_file),
            ("tls_ca_file", &mut self.overrides.tls_ca_file),
            ("tls_cert_file", &mut self.overrides.tls_cert_file),
            ("tls_key_file", &mut self.overrides.tls_key_file),
            ("admin_url", &mut self.admin_url),
            ("log_namespace", &mut self.log_namespace),
            ("listener_name", &mut self.access.listener_name),
        ]
    }

    fn connect(&self, instance: Rc<AppInstance>) -> BrokerFuture<'_, Box<dyn Connection>> {
        Box::pin(async move {
            let service = Service::parse(&self.url)?;
            let namespace = self.log_namespace.clone();
            if namespace.contains(':') || topic::check(&format!("{namespace}/log")).is_err() {
                let text = format!("the log_namespace {namespace:?} is not `tenant/namespace`");
                return Err(BrokerError::invalid(text));
            }
            let access = self.access(&service).await?;
            let dialer = Dialer::new(service, &access)?;
            let admin = (!self.admin_url.is_empty())
                .then(|| Admin::new(&self.admin_url, &access))
                .transpose()?;
            let lookup = Arc::new(Lookup::new(Arc::new(dialer)));
            let link = loop {
                let fault = match lookup.service().await {
                    Ok(link) => break link,
                    Err(fault) => fault,
                };
                let is_away = fault.is_away || fault.is_passing();
                if !is_away || !instance.wait.pause(&fault.text).await {
                    return Err(fault.into());
                }
            };
            let name = format!("{}-{}", instance.app, instance.id);
            let producer = Producer::new(lookup.clone(), &name);
            Ok(Box::new(PulsarConnection {
                publisher: producer.for_publishing(self.producers.clone(), link.max_message_bytes),
                producer,
                admin: admin.map(Rc::new),
                lookup,
                consumer_name: name,
                logs: Rc::new(LogSettings {
                    app: instance.app.clone(),
                    namespace,
                    max_message_bytes: link.max_message_bytes,
                }),
            }) as _)
        })
    }
}

fn source_of(plan: &Plan) -> &PulsarSubscription {
    (plan.source.get()).expect("start-up refuses the sources of other brokers")
}

impl PulsarConnection {
    /// The plan's source. A schedule has no topic, so its letters are named after one that is never made.
    fn stand_in(&self, plan: &Plan) -> PulsarSubscription {
        plan.source.get().cloned().unwrap_or_else(|| {
            let LogSettings { app, namespace, .. } = &*self.logs;
            let is_odd = |it: char| !it.is_ascii_alphanumeric() && it != '_';
            let name = format!("{}-schedule", plan.name.replace(is_odd, "-"));
            PulsarSubscription::new(format!("persistent://{namespace}/{name}"), app)
        })
    }
}

impl Connection for PulsarConnection {
    fn dead_letters(&self, plan: &Plan) -> Rc<dyn DeadLetterStore> {
        Rc::new(TopicLetters::new(self, plan, &self.stand_in(plan)))
    }

    fn seekable<'a>(&'a self, plan: &'a Plan, _: &'a [Plan]) -> BrokerFuture<'a, Rc<dyn Seekable>> {
        Box::pin(async {
            Ok(Rc::new(SeekableTopic::open(self, plan, source_of(plan)).await?) as _)
        })
    }

    fn peek<'a>(&'a self, plan: &'a Plan) -> BrokerFuture<'a, Option<(String, Option<u32>)>> {
        Box::pin(SeekableTopic::peek(self, plan, source_of(plan)))
    }

    fn logs(&self) -> Option<Rc<dyn LogStore>> {
        Some(Rc::new(TopicLogs::new(self)))
    }

    fn producer(&self) -> Rc<dyn publish::Producer> {
        Rc::new(self.publisher.clone())
    }

    fn check_reply_to<'a>(
        &'a self,
        destination: &'a Destination,
        _: &'a [Plan],
    ) -> BrokerFuture<'a, bool> {
        let explain = |fault| BrokerError::invalid(format!("the topic {fault}"));
        let checked = topic::check(destination.name()).map_err(explain);
        Box::pin(async { checked.map(|()| false) })
    }

    fn check<'a>(&'a self, plan: &'a Plan) -> LocalBoxFuture<'a, Vec<BrokerError>> {
        Box::pin(async {
            let source = self.stand_in(plan);
            let faults = discovery::check(&self.lookup, &source, plan.dead_letter.as_deref());
            faults.await.into_iter().map(Into::into).collect()
        })
    }

    fn review<'a>(
        &'a self,
        plans: &'a [Plan],
        replies: &'a [(&str, &Address)],
        depth: Depth,
    ) -> LocalBoxFuture<'a, CheckReport> {
        Box::pin(async move {
            let mut report = CheckReport::default();
            for plan in plans {
                report.add(review::mount(self, plan, &self.stand_in(plan), depth).await);
            }
            for (mount, address) in replies {
                report.add(review::replies(self, mount, &address.name, depth).await);
            }
            report
        })
    }

    fn subscribe<'a>(&'a self, plan: &'a Plan, _: &'a [Plan]) -> BrokerFuture<'a, Box<dyn Feed>> {
        Box::pin(async {
            let feed = PulsarFeed::open(self, plan, source_of(plan)).await?;
            Ok(Box::new(Subscription {
                feed,
                connection: self.clone(),
                plan: plan.clone(),
            }) as _)
        })
    }
}

/// A feed, and beside it the watch over its letters.
struct Subscription {
    feed: PulsarFeed,
    connection: PulsarConnection,
    plan: Plan,
}

impl Feed for Subscription {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            closing_time: Some(CLOSING_TIME),
            ..self.plan.source.capabilities()
        }
    }

    fn run(self: Box<Self>, dispatcher: Dispatcher) -> LocalBoxFuture<'static, ()> {
        let (
            Self {
                feed,
                connection,
                plan,
            },
            intake,
        ) = (*self, dispatcher.intake().clone());
        Box::pin(async move {
            let report = |cause| intake.report(Concern::LetterRetention, cause);
            tokio::select! {
                () = feed.run(dispatcher) => {}
                never = watch::run(&connection, &plan, source_of(&plan), report) => match never {},
            }
        })
    }
}
