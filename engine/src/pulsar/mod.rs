//! Apache Pulsar.
//!
//! The `pulsar` crate supplies the protocol's types. The conversation is ours, since that crate's
//! consumer acknowledges a whole batch with its first member and hides redelivery counts, and its
//! connections cannot refresh credentials.
//!
//! | Layer | Modules |
//! |---|---|
//! | Bytes, without I/O | `frame`, `entry`, `expand`, `chunks`, `outgoing` |
//! | What a consumer owes its broker, without I/O | `session` |
//! | Connections | `dial`, `auth`, `oauth2`, `socket`, `link`, `pool`, `lookup` |
//! | A subscription | `feed`, `reader`, `subscriber`, `discovery`, `notes`, `letters`, `shelf` |
//! | Publishing | `producer`, `sender` |

mod auth;
mod chunks;
mod dial;
mod discovery;
mod entry;
mod expand;
mod fault;
mod feed;
mod frame;
mod letters;
mod link;
mod lookup;
mod notes;
#[cfg(feature = "pulsar-oauth2")]
mod oauth2;
mod outgoing;
mod pool;
mod producer;
mod reader;
mod sender;
mod session;
mod shelf;
mod socket;
mod subscriber;
#[cfg(test)]
mod tests;

use std::{path::PathBuf, rc::Rc, sync::Arc};

use callboard_core::{
    publish::{Address, Sender},
    transport::Feed,
};
use futures_util::future::LocalBoxFuture;

#[cfg(feature = "pulsar-oauth2")]
pub use self::oauth2::OAuth2;
use self::{
    auth::Credentials,
    dial::{Dialer, Service},
    feed::PulsarFeed,
    lookup::Lookup,
    producer::Producer,
};
use crate::{
    broker::{Broker, Connection, Family, Identity, Transport},
    check::{CheckReport, Depth},
    dead::Shelf,
    mount::Plan,
    source::{Kind, topic},
};

/// A Pulsar cluster, or a proxy in front of one.
pub struct PulsarBroker {
    url: String,
    credentials: Credentials,
    roots: Option<Vec<u8>>,
}

impl PulsarBroker {
    /// Connects at start-up to `pulsar://host:6650`, or with TLS to `pulsar+ssl://host:6651`.
    /// Several hosts may be named, separated by commas.
    pub fn new(url: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            credentials: Credentials::None,
            roots: None,
        }
    }

    /// Authenticates with a token.
    #[must_use]
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.credentials = Credentials::Token(token.into());
        self
    }

    /// Authenticates with the token in a file, which is read again for each connection and each
    /// time that the broker asks for a fresh one.
    #[must_use]
    pub fn token_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.credentials = Credentials::TokenFile(path.into());
        self
    }

    /// Authenticates with tokens from an OAuth2 issuer.
    #[cfg(feature = "pulsar-oauth2")]
    #[must_use]
    pub fn oauth2(mut self, client: OAuth2) -> Self {
        self.credentials = Credentials::OAuth2(Box::new(client));
        self
    }

    /// Trusts the certificate authorities in `pem`, as well as the system's.
    #[must_use]
    pub fn root_certificates(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.roots = Some(pem.into());
        self
    }
}

impl From<PulsarBroker> for Broker {
    fn from(broker: PulsarBroker) -> Self {
        Self(Box::new(broker))
    }
}

impl Transport for PulsarBroker {
    fn family(&self) -> Family {
        Family::Pulsar
    }

    fn address(&self) -> String {
        Service::parse(&self.url).map_or("Pulsar".to_owned(), |service| service.to_string())
    }

    #[cfg(feature = "settings")]
    fn url_mut(&mut self) -> Option<&mut String> {
        Some(&mut self.url)
    }

    fn connect(
        self: Box<Self>,
        identity: Rc<Identity>,
    ) -> LocalBoxFuture<'static, Result<Box<dyn Connection>, String>> {
        Box::pin(async move {
            let service = Service::parse(&self.url)?;
            let dialer = Dialer::new(service, self.credentials, self.roots.as_deref())?;
            let lookup = Arc::new(Lookup::new(Arc::new(dialer)));
            while let Err(fault) = lookup.service().await {
                let is_away = fault.is_away || fault.is_passing();
                if !is_away || !identity.wait.pause(&fault.text).await {
                    return Err(fault.into());
                }
            }
            Ok(Box::new(PulsarConnection {
                producer: Producer::new(lookup.clone()),
                lookup,
                consumer_name: format!("{}-{}", identity.app, identity.instance),
            }) as _)
        })
    }
}

struct PulsarConnection {
    lookup: Arc<Lookup>,
    producer: Producer,
    consumer_name: String,
}

impl Connection for PulsarConnection {
    fn shelves<'a>(
        &'a self,
        plan: &'a Plan,
    ) -> LocalBoxFuture<'a, Result<Vec<Box<dyn Shelf>>, String>> {
        Box::pin(async {
            match &plan.source {
                Kind::Pulsar(source) => Ok(shelf::shelves(self, plan, source).await?),
                _ => Ok(Vec::new()),
            }
        })
    }

    fn sender(&self) -> Rc<dyn Sender> {
        Rc::new(self.producer.clone())
    }

    fn is_streamed<'a>(
        &'a self,
        destination: &'a str,
    ) -> LocalBoxFuture<'a, Result<Option<bool>, String>> {
        Box::pin(async {
            topic::check(destination)
                .map(|()| None)
                .map_err(|fault| format!("the topic {fault}"))
        })
    }

    fn check<'a>(&'a self, plan: &'a Plan) -> LocalBoxFuture<'a, Vec<String>> {
        Box::pin(async {
            match &plan.source {
                Kind::Pulsar(source) => {
                    discovery::check(&self.lookup, source, plan.dead_letter.as_deref()).await
                }
                _ => Vec::new(),
            }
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

    fn open<'a>(
        &'a self,
        plan: &'a Plan,
        _: &'a [Plan],
    ) -> LocalBoxFuture<'a, Result<Box<dyn Feed>, String>> {
        Box::pin(async {
            let Kind::Pulsar(source) = &plan.source else {
                return Err(format!("Pulsar cannot read {}", plan.source));
            };
            Ok(Box::new(PulsarFeed::open(self, plan, source).await?) as _)
        })
    }
}
