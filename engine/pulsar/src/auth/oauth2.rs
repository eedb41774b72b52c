//! OAuth2's client-credentials flow.

use std::{error::Error, sync::OnceLock, time::Duration};

use callboard_core::{BrokerError, after, one_line};
use reqwest::{Client, RequestBuilder, redirect::Policy};
use serde_json::Value;
use tokio::{sync::Mutex, time::Instant};
use tokio_rustls::rustls::ClientConfig;

const MAX_ANSWER_BYTES: usize = 1 << 20;
/// Shorter than a connection's own limit, so that the issuer gets the blame for its silence.
const PATIENCE: Duration = Duration::from_secs(4);

/// A client that gets its Pulsar tokens from an OAuth2 issuer, with the client-credentials flow.
pub struct OAuth2 {
    issuer: String,
    form: Vec<(&'static str, String)>,
    http: OnceLock<Client>,
    token: Mutex<Option<Token>>,
}

struct Token {
    text: String,
    renew_at: Instant,
    expires_at: Instant,
}

impl OAuth2 {
    /// `issuer` is the URL under which `.well-known/openid-configuration` is found.
    pub fn new(
        issuer: impl Into<String>,
        client_id: impl Into<String>,
        client_secret: impl Into<String>,
    ) -> Self {
        Self {
            issuer: issuer.into(),
            form: vec![
                ("grant_type", "client_credentials".to_owned()),
                ("client_id", client_id.into()),
                ("client_secret", client_secret.into()),
            ],
            http: OnceLock::new(),
            token: Mutex::default(),
        }
    }

    /// Asks for tokens for this audience.
    #[must_use]
    pub fn audience(mut self, audience: impl Into<String>) -> Self {
        self.form.push(("audience", audience.into()));
        self
    }

    /// Asks for tokens with these scopes, separated by spaces.
    #[must_use]
    pub fn scope(mut self, scope: impl Into<String>) -> Self {
        self.form.push(("scope", scope.into()));
        self
    }

    pub(crate) fn prepare(&self, tls: ClientConfig) -> Result<(), BrokerError> {
        let client = Client::builder()
            .use_preconfigured_tls(tls)
            .https_only(self.issuer.starts_with("https:"))
            // A redirect would carry the secret to a host that nobody named.
            .redirect(Policy::none())
            .timeout(PATIENCE);
        let _ = self.http.set(client.build().map_err(describe)?);
        Ok(())
    }

    pub(crate) async fn token(&self) -> Result<String, BrokerError> {
        let mut last = self.token.lock().await;
        if last.as_ref().is_none_or(|it| it.renew_at <= Instant::now()) {
            match (self.fetch().await, &mut *last) {
                (Ok(fresh), _) => *last = Some(fresh),
                (Err(_), Some(old)) if Instant::now() < old.expires_at => {
                    // Those that wait for the lock need not each try.
                    old.renew_at = old.expires_at.min(Instant::now() + PATIENCE);
                }
                (Err(cause), _) => return Err(cause.context("the OAuth2 issuer gave no token")),
            }
        }
        Ok(last.as_ref().map(|it| it.text.clone()).unwrap_or_default())
    }

    async fn fetch(&self) -> Result<Token, BrokerError> {
        let (http, asked_at) = (
            self.http
                .get()
                .ok_or_else(|| BrokerError::refused("not connected"))?,
            Instant::now(),
        );
        let issuer = self.issuer.trim_end_matches('/');
        let settings = ask(http.get(format!("{issuer}/.well-known/openid-configuration"))).await?;
        let endpoint = settings["token_endpoint"].as_str();
        let endpoint =
            endpoint.ok_or_else(|| BrokerError::refused("it names no token endpoint"))?;
        let answer = ask(http.post(endpoint).form(&self.form)).await?;
        let token = answer["access_token"].as_str();
        let token = token.ok_or_else(|| BrokerError::refused("its answer has no access token"))?;
        let lifetime = Duration::from_secs(answer["expires_in"].as_u64().unwrap_or_default());
        Ok(Token {
            text: token.to_owned(),
            renew_at: after(asked_at, lifetime / 2),
            expires_at: after(asked_at, lifetime),
        })
    }
}

async fn ask(request: RequestBuilder) -> Result<Value, BrokerError> {
    let mut response = request.send().await.map_err(describe)?;
    let mut body = Vec::new();
    while body.len() < MAX_ANSWER_BYTES
        && let Some(chunk) = response.chunk().await.map_err(describe)?
    {
        body.extend_from_slice(&chunk);
    }
    let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
    if response.status().is_success() {
        return Ok(answer);
    }
    // Only the code: the rest may quote the request.
    let code = one_line(answer["error"].as_str().unwrap_or("no reason given"), 40);
    let (status, text) = (
        response.status(),
        format!("it answered {} ({code})", response.status()),
    );
    Err(match status.is_server_error() || status == 429 {
        true => BrokerError::unavailable(text),
        false => BrokerError::denied(text),
    })
}

/// The innermost cause, which says the most and has no URL.
fn describe(error: reqwest::Error) -> BrokerError {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    BrokerError::unavailable(causes.last().unwrap_or(&error))
}
