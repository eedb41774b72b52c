//! The token that a connection presents.

#[cfg(feature = "oauth2")]
pub(crate) mod oauth2;

use std::path::PathBuf;

use callboard_core::broker::Concern;
use pulsar::proto::AuthData;

use crate::protocol::fault::Fault;

pub(crate) enum Credentials {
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
            Self::TokenFile(path) => tokio::fs::read_to_string(path)
                .await
                .map_err(|error| format!("the token file cannot be read: {error}")),
            #[cfg(feature = "oauth2")]
            Self::OAuth2(client) => client.token().await,
        };
        let token = token.map_err(|text| Fault::new(Concern::Permission, text))?;
        Ok(AuthData {
            auth_method_name: Some("token".to_owned()),
            auth_data: Some(token.trim().into()),
        })
    }
}
