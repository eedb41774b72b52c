//! The admin endpoint's own port, from before the app has started until it has stopped.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    thread,
};

use axum::{
    Router,
    http::{HeaderValue, StatusCode, header},
    middleware::{from_fn_with_state, map_response},
    response::Response,
    routing::{any, get},
};
use tokio::sync::{oneshot, watch};

use super::{
    Refusal,
    access::{self, Token},
    router,
};
use crate::running::View;

/// Dropping it before [`serve`](Self::serve) closes the port.
pub(crate) struct Server {
    pub(crate) address: SocketAddr,
    started: Option<oneshot::Sender<View>>,
    thread: Option<thread::JoinHandle<()>>,
}

impl Server {
    /// It runs on a thread that neither the host nor a handler can block.
    pub(super) fn open(
        addresses: &[SocketAddr],
        token: Option<Token>,
        cause: watch::Receiver<String>,
    ) -> io::Result<Self> {
        let listener = TcpListener::bind(addresses)?;
        listener.set_nonblocking(true)?;
        let (address, (started, app)) = (listener.local_addr()?, oneshot::channel::<View>());
        let serve = async move {
            let listen = || tokio::net::TcpListener::from_std(listener.try_clone()?);
            let app = tokio::select! {
                result = axum::serve(listen()?, starting(token.clone(), cause)) => return result,
                app = app => app,
            };
            let Ok(app) = app else {
                return Ok(());
            };
            tokio::select! {
                result = axum::serve(listen()?, router(app.clone(), token)) => result,
                _ = app.control.stopped() => Ok(()),
            }
        };
        let run = move || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build();
            if let Err(error) = runtime.and_then(|it| it.block_on(serve)) {
                tracing::error!("the admin endpoint failed: {error}");
            }
        };
        let thread = thread::Builder::new()
            .name("callboard-admin".into())
            .spawn(run)?;
        Ok(Self {
            address,
            started: Some(started),
            thread: Some(thread),
        })
    }

    pub(crate) fn serve(mut self, app: View) {
        tracing::info!("the console is at http://{}/console", self.address);
        self.thread = None;
        drop(self.started.take().map(|started| started.send(app)));
    }
}

/// A caller whose start-up has failed may try again at once, on the same port.
impl Drop for Server {
    fn drop(&mut self) {
        self.started = None;
        drop(self.thread.take().map(thread::JoinHandle::join));
    }
}

/// The routes while the app starts. The cause names brokers, so it is not for the public probes.
fn starting(token: Option<Token>, cause: watch::Receiver<String>) -> Router {
    let guard = |is_public| from_fn_with_state((token.clone(), is_public), access::guard);
    let public = cause.clone();
    let not_ready = async move || {
        let cause = public.borrow();
        let summary = cause.split(':').next().unwrap_or_default();
        (
            StatusCode::SERVICE_UNAVAILABLE,
            format!("not ready: {summary}\n"),
        )
    };
    let refuse = async move || Refusal(StatusCode::SERVICE_UNAVAILABLE, cause.borrow().clone());
    Router::new()
        .route("/health/live", get("live\n"))
        .route("/health/ready", get(not_ready))
        .route_layer(guard(true))
        .fallback_service(any(refuse).layer(guard(false)))
        .layer(map_response(access::harden))
        .layer(map_response(close))
}

/// A connection that was kept open would never reach the running app's routes.
async fn close(mut response: Response) -> Response {
    (response.headers_mut()).insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}
