//! How a connection gets in: its token, its certificate and its listener.

#[cfg(feature = "oauth2")]
pub(crate) mod oauth2;
pub(crate) mod tls;

use std::{path::PathBuf, sync::Arc};

use callboard_core::{BrokerError, ErrorKind, broker::Concern};
use pulsar::proto::AuthData;

use self::tls::{Certificate, Tls};
use crate::protocol::fault::Fault;

#[derive(Clone, Default)]
pub(crate) struct Access {
    pub(crate) credentials: Arc<Credentials>,
    /// More authorities to trust, in PEM form.
    pub(crate) roots: Option<Vec<u8>>,
    pub(crate) certificate: Option<Certificate>,
    /// Empty if there is none.
    pub(crate) listener_name: String,
}

impl Access {
    pub(crate) fn tls(&self) -> Result<Tls, BrokerError> {
        Tls::new(self.roots.as_deref(), self.certificate.clone())
    }
}

#[derive(Default)]
pub(crate) enum Credentials {
    #[default]
    None,
    Token(String),
    TokenFile(PathBuf),
    #[cfg(feature = "oauth2")]
    OAuth2(Box<oauth2::OAuth2>),
}

impl Credentials {
    /// The credentials as they are now.
    pub(crate) async fn current(&self) -> Result<AuthData, Fault> {
        let token = match self {
            Self::None => return Ok(AuthData::default()),
            Self::Token(token) => Ok(token.clone()),
            Self::TokenFile(path) => tokio::fs::read_to_string(path).await.map_err(|error| {
                BrokerError::denied(format!("the token file cannot be read: {error}"))
            }),
            #[cfg(feature = "oauth2")]
            Self::OAuth2(client) => client.token().await,
        };
        let token = token.map_err(|it| match it.kind() {
            ErrorKind::Unavailable => Fault::connection(it.to_string()),
            _ => Fault::new(Concern::Permission, it.to_string()),
        })?;
        Ok(AuthData {
            auth_method_name: Some("token".to_owned()),
            auth_data: Some(token.trim_start_matches('\u{feff}').trim().into()),
        })
    }
}
