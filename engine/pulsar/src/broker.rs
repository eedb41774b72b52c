//! The broker and its connection, as the engine sees them.

use std::{path::PathBuf, rc::Rc, sync::Arc};

use callboard_core::{
    BrokerError,
    broker::{
        AppInstance, BrokerFuture, CheckReport, Connect, Connection, DeadLetterStore, Depth, Feed,
        Plan, Source,
    },
    publish::{self, Address, Destination, Outgoing},
};
use futures_util::future::LocalBoxFuture;

#[cfg(feature = "oauth2")]
use crate::OAuth2;
use crate::{
    PulsarSubscription,
    auth::Credentials,
    client::PulsarConnection,
    connection::{
        dial::{Dialer, Service},
        lookup::Lookup,
    },
    consumer::{discovery, feed::PulsarFeed},
    dead_letters::TopicLetters,
    producer::{Producer, batch},
    source::{PROTOCOL, topic},
};

/// A Pulsar cluster, or a proxy in front of one.
pub struct PulsarBroker {
    url: String,
    credentials: Arc<Credentials>,
    roots: Option<Vec<u8>>,
    overrides: Overrides,
}

/// From the settings. An empty field is not set.
#[derive(Default)]
struct Overrides {
    token: String,
    token_file: String,
    tls_ca_file: String,
}

impl PulsarBroker {
    /// Connects at start-up to `pulsar://host:6650`, or with TLS to `pulsar+ssl://host:6651`.
    /// Several hosts may be named, separated by commas.
    pub fn new(url: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            credentials: Arc::new(Credentials::None),
            roots: None,
            overrides: Overrides::default(),
        }
    }

    /// Authenticates with a token.
    #[must_use]
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.credentials = Arc::new(Credentials::Token(token.into()));
        self
    }

    /// Authenticates with the token in a file, which is read again for each connection and each
    /// time that the broker asks for a fresh one.
    #[must_use]
    pub fn token_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.credentials = Arc::new(Credentials::TokenFile(path.into()));
        self
    }

    /// Authenticates with tokens from an OAuth2 issuer.
    #[cfg(feature = "oauth2")]
    #[must_use]
    pub fn oauth2(mut self, client: OAuth2) -> Self {
        self.credentials = Arc::new(Credentials::OAuth2(Box::new(client)));
        self
    }

    /// Trusts the certificate authorities in `pem`, as well as the system's.
    #[must_use]
    pub fn root_certificates(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.roots = Some(pem.into());
        self
    }

    async fn dialer(&self) -> Result<Dialer, BrokerError> {
        let service = Service::parse(&self.url).map_err(BrokerError::invalid)?;
        let credentials = match (&*self.overrides.token, &*self.overrides.token_file) {
            ("", "") => self.credentials.clone(),
            (token, "") => Arc::new(Credentials::Token(token.into())),
            ("", path) => Arc::new(Credentials::TokenFile(path.into())),
            _ => {
                return Err(BrokerError::invalid(
                    "both `token` and `token_file` give credentials; keep one",
                ));
            }
        };
        let roots = match &*self.overrides.tls_ca_file {
            "" => self.roots.clone(),
            _ if !service.has_tls => {
                return Err(BrokerError::invalid(
                    "`tls_ca_file` needs a pulsar+ssl:// URL",
                ));
            }
            path => Some(tokio::fs::read(path).await.map_err(|error| {
                BrokerError::invalid(format!("`tls_ca_file` cannot be read: {error}"))
            })?),
        };
        Dialer::new(service, credentials, roots.as_deref()).map_err(BrokerError::invalid)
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
        batch::check(outgoing)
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
        ]
    }

    fn connect(&self, instance: Rc<AppInstance>) -> BrokerFuture<'_, Box<dyn Connection>> {
        Box::pin(async move {
            let dialer = self.dialer().await?;
            let lookup = Arc::new(Lookup::new(Arc::new(dialer)));
            while let Err(fault) = lookup.service().await {
                let is_away = fault.is_away || fault.is_passing();
                if !is_away || !instance.wait.pause(&fault.text).await {
                    return Err(fault.into());
                }
            }
            Ok(Box::new(PulsarConnection {
                producer: Producer::new(lookup.clone()),
                lookup,
                consumer_name: format!("{}-{}", instance.app, instance.id),
            }) as _)
        })
    }
}

fn source_of(plan: &Plan) -> &PulsarSubscription {
    (plan.source.get()).expect("start-up refuses the sources of other brokers")
}

impl Connection for PulsarConnection {
    fn dead_letters(&self, plan: &Plan) -> Rc<dyn DeadLetterStore> {
        Rc::new(TopicLetters::new(self, plan, source_of(plan)))
    }

    fn producer(&self) -> Rc<dyn publish::Producer> {
        Rc::new(self.producer.clone())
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
            let faults =
                discovery::check(&self.lookup, source_of(plan), plan.dead_letter.as_deref());
            faults.await.into_iter().map(Into::into).collect()
        })
    }

    fn review<'a>(
        &'a self,
        _: &'a [Plan],
        _: &'a [(&str, &Address)],
        _: Depth,
    ) -> LocalBoxFuture<'a, CheckReport> {
        let mut report = CheckReport::default();
        let text =
            "on Pulsar, the permissions to consume and produce, and the namespace's policies";
        report.general().unchecked(text);
        Box::pin(async { report })
    }

    fn subscribe<'a>(&'a self, plan: &'a Plan, _: &'a [Plan]) -> BrokerFuture<'a, Box<dyn Feed>> {
        Box::pin(async { Ok(Box::new(PulsarFeed::open(self, plan, source_of(plan)).await?) as _) })
    }
}
