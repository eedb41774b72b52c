//! The admin endpoint: health, metrics, controls, dead letters and the console, over HTTP.

mod access;
mod api;
mod connections;
mod entities;
mod fleet;
mod groups;
mod letters;
mod page;
mod pages;
mod replay;
mod replica;
mod report;
mod server;

use std::{
    any::Any,
    net::{SocketAddr, ToSocketAddrs},
    sync::Arc,
};

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    http::StatusCode,
    middleware::{from_fn_with_state, map_response},
    response::{IntoResponse, Response},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;

#[cfg(feature = "macros")]
pub(crate) use self::replica::DEADLINE_HEADER;
use self::{access::Token, server::Server};
use crate::{
    Engine, Error, Problem, RunningApp,
    app::{
        endpoint::{Endpoint, Listening},
        running::View,
    },
};

const MAX_BODY_BYTES: usize = 16 << 10;

/// What the app's builder has asked for.
#[derive(Default)]
pub(crate) struct Wanted {
    pub(crate) address: Option<String>,
    pub(crate) token: Option<String>,
}

impl<S> Engine<S> {
    pub(super) fn wanted(&mut self) -> &mut Wanted {
        let endpoint = (self.blueprint.admin).get_or_insert_with(|| Box::new(Wanted::default()));
        (&mut **endpoint as &mut dyn Any)
            .downcast_mut()
            .expect("there is one kind of endpoint")
    }

    /// Serves the admin endpoint and the console at this address, as in `127.0.0.1:9090`. Away from
    /// loopback, start-up fails without an [`admin_token`](Self::admin_token).
    pub fn admin(mut self, address: impl Into<String>) -> Self {
        self.wanted().address = Some(address.into());
        self
    }

    /// What requests to the admin endpoint must carry, as `Authorization: Bearer <token>`. It is 16
    /// or more visible ASCII characters. The health probes need none.
    pub fn admin_token(mut self, token: impl Into<String>) -> Self {
        self.wanted().token = Some(token.into());
        self
    }
}

impl RunningApp {
    /// The admin endpoint, to nest in the host's axum app. It does not keep this app running.
    ///
    /// It always takes a [token](Engine::admin_token), since it cannot know who can reach the host.
    pub fn admin_router(&self, token: &str) -> Result<Router, Error> {
        Ok(router(self.view().clone(), Some(Token::new(token)?)))
    }

    /// Where the [admin endpoint](Engine::admin) listens, if the app has one.
    pub fn admin_address(&self) -> Option<SocketAddr> {
        self.view().admin.as_ref().map(|port| port.address)
    }
}

type Checked = (Vec<SocketAddr>, Option<Token>);

impl Wanted {
    /// Checks the address and the token, and opens nothing.
    pub(crate) fn check(&self) -> Result<Option<Checked>, Problem> {
        let Some(address) = &self.address else {
            return Ok(None);
        };
        let token = self.token.as_deref().map(Token::new).transpose()?;
        let bare = address
            .trim()
            .trim_start_matches("http://")
            .trim_end_matches('/');
        let addresses: Vec<_> = bare
            .to_socket_addrs()
            .map(Iterator::collect)
            .map_err(|error| {
                Problem::general(format!(
                    "the admin address is not like \"127.0.0.1:9090\": {error}"
                ))
            })?;
        if token.is_none() && !addresses.iter().all(|it| it.ip().is_loopback()) {
            return Err(Problem::general(format!(
                "the admin address {address:?} is not loopback, so it needs a token; \
                 set CALLBOARD_ADMIN_TOKEN, or call `admin_token`"
            )));
        }
        Ok(Some((addresses, token)))
    }
}

impl Endpoint for Wanted {
    fn problem(&self) -> Option<Problem> {
        self.check().err()
    }

    fn listen(&self, cause: watch::Receiver<String>) -> Result<Option<Listening>, Problem> {
        let Some((addresses, token)) = self.check()? else {
            return Ok(None);
        };
        let server = Server::open(&addresses, token, cause).map_err(|error| {
            Problem::general(format!(
                "the admin endpoint cannot listen on {addresses:?}: {error}"
            ))
        })?;
        Ok(Some((
            server.port.clone(),
            Box::new(|app| server.serve(app)),
        )))
    }
}

/// What the routes share.
struct Admin {
    app: View,
    replay: Mutex<Option<replay::Latest>>,
}

type App = State<Arc<Admin>>;
type Answer = Result<Json<Value>, Refusal>;

fn router(app: View, token: Option<Token>) -> Router {
    let admin = Arc::new(Admin {
        app,
        replay: Mutex::default(),
    });
    let guard = |is_public| from_fn_with_state((token.clone(), is_public), access::guard);
    let private = api::routes()
        .merge(entities::routes())
        .merge(fleet::routes())
        .merge(letters::routes())
        .route_layer(from_fn_with_state(admin.clone(), replica::guard))
        .route_layer(guard(false));
    let public = api::probes().merge(page::routes()).route_layer(guard(true));
    (private.merge(public))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(map_response(access::harden))
        .with_state(admin)
}

/// A request that was not carried out, and why.
struct Refusal(StatusCode, String);

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(json!({ "error": self.1 }))).into_response()
    }
}
