//! Requests to the admin API.

use std::{error::Error, sync::Arc, time::Duration};

use callboard_core::{BrokerError, broker::Concern, one_line};
use reqwest::{Client, Method, Response, StatusCode, header, redirect::Policy};
use serde_json::Value;
use url::{Url, form_urlencoded::byte_serialize};

use crate::{
    auth::{Access, Credentials, tls::Tls},
    protocol::fault::Fault,
    source::topic,
};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 5;
const MAX_ANSWER_BYTES: usize = 16 << 20;

pub(crate) struct Admin {
    url: Url,
    tls: Tls,
    credentials: Arc<Credentials>,
}

/// The path of a topic, and that of its namespace.
pub(crate) fn paths(name: &str) -> (String, String) {
    let full = topic::full(name);
    let parts = full.split('/').skip(2);
    let parts = Vec::from_iter(parts.map(|it| String::from_iter(byte_serialize(it.as_bytes()))));
    let namespace = parts[..parts.len().min(2)].join("/");
    (
        format!("persistent/{}", parts.join("/")),
        format!("namespaces/{namespace}"),
    )
}

impl Admin {
    /// An error never quotes the URL, which may have a password in it.
    pub(crate) fn new(url: &str, access: &Access) -> Result<Self, BrokerError> {
        let is_usable = |it: &Url| {
            matches!(it.scheme(), "http" | "https")
                && it.username().is_empty()
                && it.password().is_none()
        };
        let url = Url::parse(&format!("{}/admin/v2/", url.trim().trim_end_matches('/')));
        let url = url.ok().filter(is_usable).ok_or_else(|| {
            BrokerError::invalid(
                "admin_url(..) takes http://host:port or https://host:port, without credentials",
            )
        })?;
        Ok(Self {
            url,
            tls: access.tls()?,
            credentials: access.credentials.clone(),
        })
    }

    /// A new one each time, since requests are rare and a certificate may have been renewed.
    async fn client(&self) -> Result<Client, Fault> {
        let client = Client::builder()
            .use_preconfigured_tls(self.tls.current().await?)
            .https_only(self.url.scheme() == "https")
            .no_proxy()
            // The client's own redirects would leave the token out.
            .redirect(Policy::none())
            .timeout(TIMEOUT);
        client.build().map_err(describe)
    }

    /// Null if the broker has no such thing, or no value for it.
    pub(crate) async fn get(&self, path: &str) -> Result<Value, Fault> {
        self.request(Method::GET, path, &Value::Null).await
    }

    pub(crate) async fn post(&self, path: &str, body: &Value) -> Result<(), Fault> {
        self.request(Method::POST, path, body).await.map(drop)
    }

    async fn request(&self, method: Method, path: &str, body: &Value) -> Result<Value, Fault> {
        let (client, token) = (
            self.client().await?,
            self.credentials.current().await?.auth_data,
        );
        let mut url = self
            .url
            .join(path)
            .map_err(|it| Fault::connection(it.to_string()))?;
        for _ in 0..MAX_REDIRECTS {
            let mut request = client.request(method.clone(), url.clone());
            if let Some(token) = &token {
                request = request.bearer_auth(String::from_utf8_lossy(token));
            }
            if method == Method::POST {
                let body = if body.is_null() {
                    String::new()
                } else {
                    body.to_string()
                };
                request = request
                    .header(header::CONTENT_TYPE, "application/json")
                    .body(body);
            }
            let response = request.send().await.map_err(describe)?;
            // As a lookup does, the cluster names the broker that has the topic.
            let owner = response.headers().get(header::LOCATION);
            match (
                response.status(),
                owner.and_then(|it| url.join(it.to_str().ok()?).ok()),
            ) {
                (StatusCode::TEMPORARY_REDIRECT, Some(owner)) => url = owner,
                // The second is what a broker without topic policies says of them.
                (StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED, _)
                    if method == Method::GET =>
                {
                    return Ok(Value::Null);
                }
                _ => return read(response).await,
            }
        }
        Err(Fault::connection("admin_url redirects in a circle"))
    }
}

async fn read(mut response: Response) -> Result<Value, Fault> {
    let (status, mut body) = (response.status(), Vec::new());
    while body.len() < MAX_ANSWER_BYTES
        && let Some(chunk) = response.chunk().await.map_err(describe)?
    {
        body.extend_from_slice(&chunk);
    }
    let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
    match status {
        _ if status.is_success() => Ok(answer),
        // Not the broker's words, which may quote the credentials.
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(Fault::new(
            Concern::Permission,
            format!("admin_url answered {status}; the app's role must be an admin of the tenant"),
        )),
        _ => {
            let reason = one_line(answer["reason"].as_str().unwrap_or("no reason given"), 200);
            Err(Fault::new(
                Concern::Subscription,
                format!("admin_url answered {status} ({reason})"),
            ))
        }
    }
}

/// The innermost cause, which says the most and has no URL.
fn describe(error: reqwest::Error) -> Fault {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    let cause = causes.last().map(ToString::to_string).unwrap_or_default();
    Fault::new(
        Concern::Subscription,
        format!("admin_url cannot be reached: {cause}"),
    )
}
