//! Who may use the endpoint.
//!
//! A browser never adds a bearer token by itself, so with one, other origins can do nothing.
//! Without one the endpoint is on loopback, where the danger is a page in the operator's browser.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, StatusCode, header, uri::Authority},
    middleware::Next,
    response::Response,
};
use subtle::ConstantTimeEq;

use super::Refusal;
use crate::Problem;

const MIN_TOKEN_BYTES: usize = 16;

#[derive(Clone)]
pub(crate) struct Token(Arc<str>);

impl Token {
    pub(super) fn new(token: &str) -> Result<Self, Problem> {
        // A secret that was read from a file often ends in a line break.
        let token = token.trim();
        if token.len() < MIN_TOKEN_BYTES || !token.bytes().all(|it| it.is_ascii_graphic()) {
            return Err(Problem::general(format!(
                "the admin token must be {MIN_TOKEN_BYTES} or more visible ASCII characters; \
                 `openssl rand -hex 16` makes one"
            )));
        }
        Ok(Self(token.into()))
    }

    fn is_in(&self, headers: &HeaderMap) -> bool {
        let given = text(headers, "authorization").and_then(|it| it.split_once(' '));
        given.is_some_and(|(scheme, given)| {
            scheme.eq_ignore_ascii_case("bearer")
                && given.trim().as_bytes().ct_eq(self.0.as_bytes()).into()
        })
    }
}

/// A public route shows nothing of the app but whether it is up.
pub(super) async fn guard(
    State((token, is_public)): State<(Option<Token>, bool)>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let headers = request.headers();
    let (status, text) = match token {
        Some(token) if !is_public && !token.is_in(headers) => (
            StatusCode::UNAUTHORIZED,
            "the admin token is missing or wrong",
        ),
        None if !names_loopback(headers) => (
            StatusCode::FORBIDDEN,
            "without an admin token, only requests to localhost or a loopback address are served",
        ),
        None if !is_public && is_from_elsewhere(headers) => (
            StatusCode::FORBIDDEN,
            "requests from other origins are not served",
        ),
        _ => return Ok(next.run(request).await),
    };
    Err(Refusal(status, text.into()))
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|it| it.to_str().unwrap_or_default())
}

/// A page that has rebound its own name to loopback still sends that name.
fn names_loopback(headers: &HeaderMap) -> bool {
    let authority = text(headers, "host").and_then(|it| it.parse::<Authority>().ok());
    authority.is_some_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost")
            || host.parse::<IpAddr>().is_ok_and(|it| it.is_loopback())
    })
}

fn is_from_elsewhere(headers: &HeaderMap) -> bool {
    let is_own =
        |origin: &str| origin.split_once("://").map(|(_, host)| host) == text(headers, "host");
    text(headers, "origin").is_some_and(|origin| !is_own(origin))
        || text(headers, "sec-fetch-site")
            .is_some_and(|site| !matches!(site, "same-origin" | "none"))
}

pub(super) async fn harden(mut response: Response) -> Response {
    const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
        img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
    let is_unauthorized = response.status() == StatusCode::UNAUTHORIZED;
    let mut set = |name, value| {
        response
            .headers_mut()
            .insert(name, HeaderValue::from_static(value))
    };
    set(header::CONTENT_SECURITY_POLICY, POLICY);
    set(header::X_CONTENT_TYPE_OPTIONS, "nosniff");
    set(header::CACHE_CONTROL, "no-store");
    if is_unauthorized {
        set(header::WWW_AUTHENTICATE, "Bearer");
    }
    response
}
