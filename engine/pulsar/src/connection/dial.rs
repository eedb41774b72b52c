//! Addresses, and making a socket to one.

use std::{fmt, io, sync::Arc};

use callboard_core::BrokerError;
use pulsar::proto::AuthData;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, rustls::pki_types::ServerName};
use url::Url;

use super::socket::broken;
use crate::{
    auth::{Access, Credentials, tls::Tls},
    protocol::fault::Fault,
};

/// The hosts of a `pulsar://` or `pulsar+ssl://` URL.
pub(crate) struct Service {
    pub(crate) hosts: Vec<Host>,
    pub(crate) has_tls: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Host {
    name: String,
    port: u16,
}

/// The way to a broker.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Route {
    pub(crate) host: Host,
    /// The broker, if `host` is a proxy that is to pass the connection on.
    pub(crate) behind: Option<Host>,
}

pub(crate) trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Socket for S {}

/// What all connections to one cluster have in common.
pub(crate) struct Dialer {
    pub(crate) service: Service,
    /// Which of the brokers' advertised listeners to be sent to.
    pub(crate) listener_name: Option<String>,
    credentials: Arc<Credentials>,
    /// There if the service has TLS.
    tls: Option<Tls>,
}

impl Service {
    /// An error never quotes the URL, which may have a password in it.
    pub(crate) fn parse(url: &str) -> Result<Self, BrokerError> {
        let (has_tls, default_port, hosts) = match url.trim().split_once("://") {
            Some(("pulsar", hosts)) => (false, 6650, hosts),
            Some(("pulsar+ssl", hosts)) => (true, 6651, hosts),
            _ => {
                return Err(BrokerError::invalid(
                    "the URL must begin with pulsar:// or pulsar+ssl://",
                ));
            }
        };
        if hosts.contains('@') {
            return Err(BrokerError::invalid(
                "the URL cannot carry credentials; use `.token(..)`",
            ));
        }
        let hosts = hosts.split(',').map(|host| {
            let url = Url::parse(&format!("pulsar://{}", host.trim())).ok()?;
            Some(Host {
                name: url.host_str().filter(|_| url.path().len() <= 1)?.to_owned(),
                port: url.port().unwrap_or(default_port),
            })
        });
        let hosts = hosts.collect::<Option<_>>();
        let hosts = hosts.ok_or_else(|| {
            BrokerError::invalid("the URL must name host:port, or several separated by commas")
        })?;
        Ok(Self { hosts, has_tls })
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<_> = self.hosts.iter().map(Host::to_string).collect();
        let tls = if self.has_tls { "+ssl" } else { "" };
        write!(f, "pulsar{tls}://{}", hosts.join(","))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.name, self.port)
    }
}

impl Dialer {
    pub(crate) fn new(service: Service, access: &Access) -> Result<Self, BrokerError> {
        if access.certificate.is_some() && !service.has_tls {
            return Err(BrokerError::invalid(
                "a client certificate needs a pulsar+ssl:// URL",
            ));
        }
        #[cfg(feature = "oauth2")]
        if let Credentials::OAuth2(client) = &*access.credentials {
            client.prepare(access.tls()?.anonymous())?;
        }
        Ok(Self {
            tls: service.has_tls.then(|| access.tls()).transpose()?,
            service,
            listener_name: Some(access.listener_name.clone()).filter(|it| !it.is_empty()),
            credentials: access.credentials.clone(),
        })
    }

    /// The credentials as they are now. Beside a token, a certificate only opens the connection.
    pub(crate) async fn auth_data(&self) -> Result<AuthData, Fault> {
        let mut data = self.credentials.current().await?;
        if data.auth_method_name.is_none() && self.tls.as_ref().is_some_and(Tls::has_certificate) {
            (data.auth_method_name, data.auth_data) = (Some("tls".to_owned()), Some(Vec::new()));
        }
        Ok(data)
    }

    pub(crate) async fn dial(&self, host: &Host) -> Result<Box<dyn Socket>, Fault> {
        let name = host.name.trim_matches(['[', ']']);
        let tls = match &self.tls {
            Some(tls) => Some(TlsConnector::from(Arc::new(tls.current().await?))),
            None => None,
        };
        let socket = async {
            let socket = TcpStream::connect((name, host.port)).await?;
            socket.set_nodelay(true)?;
            let Some(tls) = tls else {
                return Ok(Box::new(socket) as Box<dyn Socket>);
            };
            let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
            Ok(Box::new(tls.connect(name, socket).await?) as _)
        };
        socket.await.map_err(broken)
    }
}
