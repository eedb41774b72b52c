//! The admin port's connections, which must never use up the process's descriptors.
//!
//! At the bound, a new connection replaces the one that has waited longest for its client. Making
//! the new one wait instead would let idle ones keep the probes out.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    Router,
    body::{Body, HttpBody, to_bytes},
    http::{Request, StatusCode},
    response::{IntoResponse, Response},
};
use hyper::{
    body::Incoming,
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Semaphore, watch},
    task::{JoinHandle, yield_now},
    time::{Instant, sleep, timeout_at},
};

use super::{MAX_BODY_BYTES, Refusal, access::harden};

const MAX_CONNECTIONS: usize = 64;
/// Requests that are worked on at once, probes aside. It leaves connections that can be replaced.
const MAX_REQUESTS: usize = MAX_CONNECTIONS / 2;
const MAX_HEAD_BYTES: usize = 64 << 10;
/// How long a client has to read an answer and send all of its next request.
const PATIENCE: Duration = Duration::from_secs(10);
/// It gets a second more for each this many bytes of the answer.
const BYTES_PER_SECOND: u64 = 256 << 10;
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// The routes for the next request, on any connection.
pub(super) type Routes = Arc<Mutex<Router>>;

/// A connection's wait for its client. There is none while a request is worked on.
#[derive(Clone, Copy)]
struct Wait {
    since: Instant,
    until: Instant,
}

impl Wait {
    fn after_answer_of(bytes: u64) -> Option<Self> {
        let since = Instant::now();
        let until = since + PATIENCE + Duration::from_secs(bytes / BYTES_PER_SECOND);
        Some(Self { since, until })
    }
}

struct Connection {
    task: JoinHandle<()>,
    wait: watch::Receiver<Option<Wait>>,
}

/// The connections end with the runtime.
pub(super) async fn accept(listener: TcpListener, routes: Routes) -> Infallible {
    let requests = Arc::new(Semaphore::new(MAX_REQUESTS));
    let mut open = Vec::<Connection>::new();
    loop {
        let accepted = listener.accept().await;
        open.retain(|it| !it.task.is_finished());
        // An error may mean that the process has no descriptor left.
        if accepted.is_err() || open.len() >= MAX_CONNECTIONS {
            close_stalest(&mut open).await;
        }
        let Ok((socket, _)) = accepted else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let (waits, wait) = watch::channel(Wait::after_answer_of(0));
        let task = tokio::spawn(serve(socket, routes.clone(), requests.clone(), waits));
        open.push(Connection { task, wait });
        // A request that is there is answered before a burst of connections can replace it.
        yield_now().await;
    }
}

async fn close_stalest(open: &mut Vec<Connection>) {
    let waits = open.iter().enumerate();
    let waits = waits.filter_map(|(index, it)| Some((it.wait.borrow().as_ref()?.since, index)));
    if let Some((_, index)) = waits.min() {
        let task = open.swap_remove(index).task;
        task.abort();
        let _ = task.await;
    }
}

async fn serve(
    socket: TcpStream,
    routes: Routes,
    requests: Arc<Semaphore>,
    waits: watch::Sender<Option<Wait>>,
) {
    let service = service_fn(|request| async {
        let response = match answer(request, &routes, &requests, &waits).await {
            Ok(response) => response,
            Err(refusal) => harden(refusal.into_response()).await,
        };
        waits.send_replace(Wait::after_answer_of(response.body().size_hint().lower()));
        Ok::<_, Infallible>(response)
    });
    let connection = http1::Builder::new()
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(socket), service);
    tokio::select! {
        biased;
        _ = connection => {}
        () = overdue(waits.subscribe()) => {}
    }
}

async fn answer(
    request: Request<Incoming>,
    routes: &Routes,
    requests: &Semaphore,
    waits: &watch::Sender<Option<Wait>>,
) -> Result<Response, Refusal> {
    // Read here, so that a slow body counts as a wait for the client and not as work.
    let (head, body) = request.into_parts();
    let body = to_bytes(Body::new(body), MAX_BODY_BYTES).await;
    let body = body.map_err(|_| {
        let text = format!("a body must be whole, and {MAX_BODY_BYTES} bytes at most");
        Refusal(StatusCode::PAYLOAD_TOO_LARGE, text)
    })?;
    let is_probe = head.uri.path().starts_with("/health/");
    let permit = (!is_probe).then(|| requests.try_acquire()).transpose();
    let _permit = permit.map_err(|_| {
        let text = format!("{MAX_REQUESTS} requests are being worked on; try again later");
        Refusal(StatusCode::SERVICE_UNAVAILABLE, text)
    })?;
    waits.send_replace(None);
    let router = TowerToHyperService::new(routes.lock().clone());
    let Ok(response) = (router.call(Request::from_parts(head, Body::from(body)))).await;
    Ok(response)
}

async fn overdue(mut waits: watch::Receiver<Option<Wait>>) {
    loop {
        let wait = *waits.borrow_and_update();
        let changed = waits.changed();
        match wait {
            None => drop(changed.await),
            Some(wait) if timeout_at(wait.until, changed).await.is_err() => return,
            Some(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use axum::routing::get;
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        sync::mpsc,
    };

    use super::*;

    async fn ask(address: SocketAddr, path: &str) -> TcpStream {
        let mut socket = TcpStream::connect(address).await.unwrap();
        let request = format!("GET {path} HTTP/1.1\r\nConnection: close\r\n\r\n");
        socket.write_all(request.as_bytes()).await.unwrap();
        socket
    }

    async fn status(mut socket: TcpStream) -> String {
        let mut answer = String::new();
        socket.read_to_string(&mut answer).await.unwrap();
        answer[9..12].to_owned()
    }

    #[tokio::test]
    async fn long_requests_are_not_replaced_and_leave_room_for_probes() {
        let ((began, mut begun), gate) = (mpsc::unbounded_channel(), watch::Sender::new(false));
        let opened = gate.subscribe();
        let long = async move || {
            began.send(()).unwrap();
            opened.clone().wait_for(|it| *it).await.unwrap();
        };
        let router = (Router::new().route("/long", get(long))).route("/health/live", get("live"));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(accept(listener, Arc::new(router.into())));

        let (mut working, mut idle) = (Vec::new(), Vec::new());
        for _ in 0..MAX_REQUESTS {
            working.push(ask(address, "/long").await);
            begun.recv().await;
        }
        for _ in 0..MAX_CONNECTIONS {
            idle.push(TcpStream::connect(address).await.unwrap());
        }
        assert_eq!(status(ask(address, "/long").await).await, "503");
        assert_eq!(status(ask(address, "/health/live").await).await, "200");
        gate.send_replace(true);
        for socket in working {
            assert_eq!(status(socket).await, "200");
        }
    }
}
