//! Addresses, and making a socket to one.

use std::{fmt, io, sync::Arc};

use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::{
    TlsConnector,
    rustls::{
        ClientConfig, RootCertStore,
        crypto::ring,
        pki_types::{CertificateDer, ServerName, pem::PemObject},
    },
};
use url::Url;

use crate::auth::Credentials;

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
    pub(crate) credentials: Arc<Credentials>,
    tls: Option<TlsConnector>,
}

impl Service {
    /// An error never quotes the URL, which may have a password in it.
    pub(crate) fn parse(url: &str) -> Result<Self, &'static str> {
        let (has_tls, default_port, hosts) = match url.trim().split_once("://") {
            Some(("pulsar", hosts)) => (false, 6650, hosts),
            Some(("pulsar+ssl", hosts)) => (true, 6651, hosts),
            _ => return Err("the URL must begin with pulsar:// or pulsar+ssl://"),
        };
        if hosts.contains('@') {
            return Err("the URL cannot carry credentials; use `.token(..)`");
        }
        let hosts = hosts.split(',').map(|host| {
            let url = Url::parse(&format!("pulsar://{}", host.trim())).ok()?;
            Some(Host {
                name: url.host_str().filter(|_| url.path().len() <= 1)?.to_owned(),
                port: url.port().unwrap_or(default_port),
            })
        });
        let hosts = hosts.collect::<Option<_>>();
        let hosts = hosts.ok_or("the URL must name host:port, or several separated by commas")?;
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
    pub(crate) fn new(
        service: Service,
        credentials: Arc<Credentials>,
        roots: Option<&[u8]>,
    ) -> Result<Self, String> {
        #[cfg(feature = "oauth2")]
        if let Credentials::OAuth2(client) = &*credentials {
            client.prepare(tls_config(roots)?)?;
        }
        let tls = service.has_tls.then(|| tls_config(roots)).transpose()?;
        Ok(Self {
            service,
            credentials,
            tls: tls.map(|config| Arc::new(config).into()),
        })
    }

    pub(crate) async fn dial(&self, host: &Host) -> io::Result<Box<dyn Socket>> {
        let name = host.name.trim_matches(['[', ']']);
        let socket = TcpStream::connect((name, host.port)).await?;
        socket.set_nodelay(true)?;
        let Some(tls) = &self.tls else {
            return Ok(Box::new(socket));
        };
        let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
        Ok(Box::new(tls.connect(name, socket).await?))
    }
}

fn tls_config(pem: Option<&[u8]>) -> Result<ClientConfig, String> {
    let mut roots = RootCertStore::empty();
    if let Some(pem) = pem {
        let given = CertificateDer::pem_slice_iter(pem).map_while(Result::ok);
        if roots.add_parsable_certificates(given).0 == 0 {
            return Err("root_certificates(..) was given no certificate in PEM form".to_owned());
        }
    }
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    // Named here, since the process's default is ambiguous once the host links another provider.
    #[allow(deprecated, reason = "the NATS client uses ring too")]
    let config = ClientConfig::builder_with_provider(Arc::new(ring::default_provider()))
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?;
    Ok(config.with_root_certificates(roots).with_no_client_auth())
}
