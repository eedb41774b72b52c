//! The admin endpoint's own port, from before the app has started until it has stopped.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    sync::Arc,
    thread,
};

use axum::{
    Router,
    http::StatusCode,
    middleware::{from_fn_with_state, map_response},
    routing::{any, get},
};
use callboard_actors::Control;
use tokio::{
    net::TcpSocket,
    sync::{oneshot, watch},
};

use super::{
    Refusal, access,
    access::Token,
    connections::{Routes, accept},
    router,
};
use crate::app::{endpoint::AdminPort, running::View};

/// Dropping it before [`serve`](Self::serve) closes the port.
pub(crate) struct Server {
    pub(crate) port: AdminPort,
    token: Option<Token>,
    routes: Routes,
    started: Option<oneshot::Sender<Control>>,
    thread: Option<thread::JoinHandle<()>>,
}

impl Server {
    /// It runs on a thread that neither the host nor a handler can block.
    pub(super) fn open(
        addresses: &[SocketAddr],
        token: Option<Token>,
        cause: watch::Receiver<String>,
    ) -> io::Result<Self> {
        let mut listener = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in addresses {
            listener = listener.or_else(|_| listen(*address));
        }
        let listener = listener?;
        let (address, (started, app)) = (listener.local_addr()?, oneshot::channel::<Control>());
        let routes: Routes = Arc::new(starting(token.clone(), cause).into());
        let (served, (while_open, is_open)) = (routes.clone(), watch::channel(()));
        let serve = async move {
            let stopped = async { app.await.ok()?.stopped().await.ok() };
            tokio::select! {
                never = accept(tokio::net::TcpListener::from_std(listener)?, served) => match never {},
                _ = stopped => Ok(()),
            }
        };
        let run = move || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build();
            if let Err(error) = runtime.and_then(|it| it.block_on(serve)) {
                tracing::error!("the admin endpoint failed: {error}");
            }
            drop(while_open);
        };
        let thread = thread::Builder::new()
            .name("callboard-admin".into())
            .spawn(run)?;
        Ok(Self {
            port: AdminPort { address, is_open },
            token,
            routes,
            started: Some(started),
            thread: Some(thread),
        })
    }

    pub(crate) fn serve(mut self, app: View) {
        *self.routes.lock() = router(app.clone(), self.token.take());
        tracing::info!("the console is at http://{}/console", self.port.address);
        self.thread = None;
        drop(self.started.take().map(|started| started.send(app.control)));
    }
}

/// Not `TcpListener::bind`, whose queue of 128 overflows in a burst, and then a probe waits seconds.
fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    // On Windows it would let two processes share the port.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    socket.listen(4096)?.into_std()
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
        .merge(super::page::routes())
        .route_layer(guard(true))
        .fallback_service(any(refuse).layer(guard(false)))
        .layer(map_response(access::harden))
}
