//! The commands that talk to a running service's admin endpoint.

use std::{error::Error, time::Duration};

use axum::http::{Method, Request, StatusCode, Uri, header};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use tokio::{net::TcpStream, time::timeout};

use super::{
    Exit, Failure,
    fleet::{show_overrides, show_partitions},
    output::{Output, cell, items},
    steer::Command,
};
use crate::ops::admin::DEADLINE_HEADER;

const PATIENCE: Duration = Duration::from_secs(10);
/// How long a change may be under way, so that none takes effect after it was reported as failed.
const DEADLINE: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: usize = 64 << 20;
/// Each column's head, and where a subscription's status has its value.
const COLUMNS: [(&str, &str); 11] = [
    ("SUBSCRIPTION", "/name"),
    ("STATUS", "/status"),
    ("WORKERS", "/workers"),
    ("MAILBOX", "/mailbox"),
    ("RATE", "/rate"),
    ("RUNNING", "/running"),
    ("QUEUED", "/queued"),
    ("BACKLOG", "/backlog"),
    ("ACKED", "/counts/acked"),
    ("RETRIED", "/counts/retried"),
    ("DEAD", "/counts/dead_lettered"),
];

pub(super) async fn run(
    command: Command,
    url: Option<String>,
    token: Option<String>,
    output: Output,
) -> Result<Exit, Failure> {
    let mut service = Service::at(url, token)?;
    let status = service.ask(Method::GET, "status", None).await?;
    let change = match command {
        Command::Pause(target) => Some((target, "pause", None)),
        Command::Resume(target) => Some((target, "resume", None)),
        Command::Tune { target, tuning } => Some((target, "tune", Some(json!(tuning)))),
        Command::Status(_) | Command::Lift { .. } => None,
    };
    let mut changed = None;
    if let Some((target, action, body)) = change {
        // By the service's clock, which may differ from this machine's.
        let now = status["time"]
            .as_str()
            .and_then(|it| it.parse::<Timestamp>().ok());
        service.deadline = now.and_then(|now| now.checked_add(DEADLINE).ok());
        let name = utf8_percent_encode(&target.subscription, NON_ALPHANUMERIC);
        let path = format!("subscriptions/{name}/{action}");
        changed = Some(service.ask(Method::POST, &path, body).await?);
    }
    let fleet = &status["fleet"];
    match &changed {
        _ if output.is_json => output.json(changed.as_ref().unwrap_or(&status))?,
        None => {
            let [id, version] = [&status["replica"]["id"], &status["version"]].map(cell);
            output.line(&format!("Replica {id}, version {version}"))?;
            show(items(&status["subscriptions"]), fleet, output)?;
            for task in items(&status["tasks"]) {
                for cause in items(&task["causes"]) {
                    output.line(&format!("{}: {}", cell(&task["name"]), cell(cause)))?;
                }
            }
        }
        Some(subscription) => {
            show(std::slice::from_ref(subscription), fleet, output)?;
            if !fleet.is_null() {
                output.line(
                    "This holds in one replica, until it restarts. For every replica, add --all.",
                )?;
            }
        }
    }
    Ok(Exit::fine_if(
        changed.is_some() || status["healthy"] == true,
    ))
}

fn show(subscriptions: &[Value], fleet: &Value, output: Output) -> std::io::Result<()> {
    output.columns(COLUMNS, subscriptions)?;
    for it in subscriptions {
        let name = cell(&it["name"]);
        for (field, lead) in [("causes", ""), ("advice", "to do: ")] {
            for text in items(&it[field]) {
                output.line(&format!("{name}: {lead}{}", cell(text)))?;
            }
        }
        show_partitions(it, output)?;
        if let Some(totals) = items(&fleet["subscriptions"])
            .iter()
            .find(|it| it["name"] == name)
        {
            show_overrides(totals, output)?;
        }
        if it["news"].is_string() {
            output.line(&format!("{name}: {}", cell(&it["news"])))?;
        }
        if let Some(seconds) = it["oldest_call_seconds"].as_f64().filter(|it| *it >= 10.0) {
            let message = cell(&it["oldest_call_message"]);
            output.line(&format!(
                "{name}: a call has run for {seconds:.0} s on {message}"
            ))?;
        }
    }
    Ok(())
}

struct Service {
    /// Its host and port.
    place: String,
    prefix: String,
    token: Option<String>,
    deadline: Option<Timestamp>,
}

impl Service {
    fn at(url: Option<String>, token: Option<String>) -> Result<Self, Failure> {
        let usage =
            |text: &str| Failure::Usage(format!("{text}, as in --admin http://127.0.0.1:9090"));
        let url = url.ok_or_else(|| {
            usage("add --all for every replica, or name one replica's admin endpoint")
        })?;
        let scheme = if url.contains("://") { "" } else { "http://" };
        let uri = format!("{scheme}{}", url.trim()).parse::<Uri>().ok();
        let uri = uri.filter(|it| it.scheme_str() == Some("http") && !url.contains('@'));
        let uri = uri.ok_or_else(|| {
            usage("the admin endpoint must be a plain HTTP address without credentials")
        })?;
        let (host, port) = (uri.host().unwrap_or_default(), uri.port_u16().unwrap_or(80));
        Ok(Self {
            place: format!("{host}:{port}"),
            prefix: uri
                .path()
                .trim_end_matches('/')
                .trim_end_matches("/console")
                .to_owned(),
            token,
            deadline: None,
        })
    }

    async fn ask(&self, method: Method, path: &str, body: Option<Value>) -> Result<Value, Failure> {
        let place = &self.place;
        let answer = timeout(PATIENCE, self.exchange(method, path, body)).await;
        let answer = answer.unwrap_or_else(|_| Err("it did not answer".into()));
        let (status, body) =
            answer.map_err(|error| format!("cannot ask the service at {place}: {error}"))?;
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        Err(match (status, body["error"].as_str()) {
            (StatusCode::OK, _) if body["subscriptions"].is_array() || body["name"].is_string() => {
                return Ok(body);
            }
            (StatusCode::UNAUTHORIZED, Some(error)) => {
                format!("{error}; set CALLBOARD_ADMIN_TOKEN").into()
            }
            (StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND, Some(error)) => {
                Failure::Usage(error.into())
            }
            (_, Some(error)) => error.to_owned().into(),
            (_, None) => {
                format!("{place} answered {status}, and not as an admin endpoint does").into()
            }
        })
    }

    async fn exchange(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
    ) -> Result<(StatusCode, Bytes), Box<dyn Error + Send + Sync>> {
        let mut request = Request::builder()
            .method(method)
            .uri(format!("{}/{path}", self.prefix))
            .header(header::HOST, &self.place)
            .header(header::CONTENT_TYPE, "application/json");
        if let Some(token) = &self.token {
            request = request.header(header::AUTHORIZATION, format!("Bearer {}", token.trim()));
        }
        if let Some(deadline) = self.deadline {
            request = request.header(DEADLINE_HEADER, deadline.to_string());
        }
        let body = Bytes::from(body.map(|it| it.to_string()).unwrap_or_default());
        let socket = TokioIo::new(TcpStream::connect(&self.place).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await?;
        tokio::spawn(connection);
        let (head, body) = sender
            .send_request(request.body(Full::new(body))?)
            .await?
            .into_parts();
        Ok((
            head.status,
            Limited::new(body, MAX_ANSWER_BYTES)
                .collect()
                .await?
                .to_bytes(),
        ))
    }
}
