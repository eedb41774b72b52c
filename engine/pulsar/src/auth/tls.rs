//! Whom a connection trusts, and the certificate that it presents.

use std::{path::PathBuf, sync::Arc};

use callboard_core::{BrokerError, broker::Concern};
use tokio_rustls::rustls::{
    ClientConfig, ConfigBuilder, RootCertStore,
    client::WantsClientCert,
    crypto::ring,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use crate::protocol::fault::Fault;

/// A client's certificate chain and its private key, in PEM form.
#[derive(Clone)]
pub(crate) enum Certificate {
    Given([Vec<u8>; 2]),
    Files([PathBuf; 2]),
}

pub(crate) struct Tls {
    trust: ConfigBuilder<ClientConfig, WantsClientCert>,
    certificate: Option<Certificate>,
}

impl Tls {
    /// It trusts the authorities in `pem`, as well as the system's.
    pub(crate) fn new(
        pem: Option<&[u8]>,
        certificate: Option<Certificate>,
    ) -> Result<Self, BrokerError> {
        let mut roots = RootCertStore::empty();
        if let Some(pem) = pem {
            let given = CertificateDer::pem_slice_iter(pem).map_while(Result::ok);
            if roots.add_parsable_certificates(given).0 == 0 {
                let text = "root_certificates(..) was given no certificate in PEM form";
                return Err(BrokerError::invalid(text));
            }
        }
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        // Named here, since the process's default is ambiguous once the host links another provider.
        #[allow(deprecated, reason = "the NATS client uses ring too")]
        let trust = ClientConfig::builder_with_provider(Arc::new(ring::default_provider()))
            .with_safe_default_protocol_versions()
            .map_err(BrokerError::invalid)?
            .with_root_certificates(roots);
        Ok(Self { trust, certificate })
    }

    pub(crate) fn has_certificate(&self) -> bool {
        self.certificate.is_some()
    }

    /// For a server that is not the broker.
    pub(crate) fn anonymous(&self) -> ClientConfig {
        self.trust.clone().with_no_client_auth()
    }

    /// With the certificate as it is now.
    pub(crate) async fn current(&self) -> Result<ClientConfig, Fault> {
        let fault = |text: String| Fault::new(Concern::Permission, text);
        let read = async |path: &PathBuf| {
            let explain = |error| fault(format!("{path:?} cannot be read: {error}"));
            tokio::fs::read(path).await.map_err(explain)
        };
        let [chain, key] = match &self.certificate {
            None => return Ok(self.anonymous()),
            Some(Certificate::Given(both)) => both.clone(),
            Some(Certificate::Files([chain, key])) => [read(chain).await?, read(key).await?],
        };
        // Not the parser's words, which may quote the key.
        let no_pem = |what| {
            fault(format!(
                "the client {what} is not in PEM form, or is encrypted"
            ))
        };
        let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&chain).collect();
        let chain = chain.ok().filter(|it| !it.is_empty());
        let chain = chain.ok_or_else(|| no_pem("certificate"))?;
        let key = PrivateKeyDer::from_pem_slice(&key).map_err(|_| no_pem("certificate's key"))?;
        (self.trust.clone().with_client_auth_cert(chain, key))
            .map_err(|error| fault(format!("the client certificate cannot be used: {error}")))
    }
}
