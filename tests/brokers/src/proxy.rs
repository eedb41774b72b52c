//! A network that fails on request.

use std::{
    future::pending,
    net::{self, Ipv4Addr},
    sync::mpsc as blocking,
    thread::{self, JoinHandle},
};

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::{mpsc, watch},
    task::JoinSet,
};

use crate::free_port;

/// A loopback TCP proxy, to put between a client and its broker.
///
/// It has its own thread, so it ignores a test's paused clock or blocked runtime. Each fault is in
/// force when its method returns. Dropping the proxy closes its port and its connections.
#[derive(Debug)]
pub struct Proxy {
    port: u16,
    orders: mpsc::UnboundedSender<(Order, blocking::Sender<()>)>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Debug)]
enum Order {
    Swallow,
    Cut,
    Restore,
    Stop,
}

impl Proxy {
    /// Starts forwarding from a free port to `upstream_port`.
    pub fn start(upstream_port: u16) -> Self {
        let port = free_port();
        let listener = net::TcpListener::bind((Ipv4Addr::LOCALHOST, port)).expect("a free port");
        listener.set_nonblocking(true).expect("a usable socket");
        let (orders, inbox) = mpsc::unbounded_channel();
        let thread = thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread()
                .enable_io()
                .build()
                .expect("a runtime for the proxy")
                .block_on(serve(listener, upstream_port, inbox));
        });
        Self {
            port,
            orders,
            thread: Some(thread),
        }
    }

    /// The port for clients.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Keeps every connection open, old and new, but forwards nothing: not even a close.
    pub fn swallow(&self) {
        self.order(Order::Swallow);
    }

    /// Closes the current connections, swallowed ones too. New ones are treated as before.
    pub fn cut(&self) {
        self.order(Order::Cut);
    }

    /// Lets new connections work again. Swallowed ones stay open and dead.
    pub fn restore(&self) {
        self.order(Order::Restore);
    }

    fn order(&self, order: Order) {
        let (done, wait) = blocking::channel();
        if self.orders.send((order, done)).is_ok() {
            let _ = wait.recv();
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.order(Order::Stop);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

async fn serve(
    listener: net::TcpListener,
    upstream_port: u16,
    mut orders: mpsc::UnboundedReceiver<(Order, blocking::Sender<()>)>,
) {
    let queue = listener.try_clone().expect("a usable socket");
    let listener = TcpListener::from_std(listener).expect("a usable socket");
    let mut connections = JoinSet::new();
    let mut swallowing = watch::Sender::new(false);
    loop {
        tokio::select! {
            accepted = listener.accept() => if let Ok((client, _)) = accepted {
                connections.spawn(relay(client, upstream_port, swallowing.subscribe()));
            },
            Some(_) = connections.join_next() => {}
            order = orders.recv() => {
                // The caller resumes when `_done` is dropped.
                let Some((order, _done)) = order else { return };
                // A client that connected before the order counts as before it, even if the
                // runtime has not noticed it yet.
                while let Ok((client, _)) = queue.accept() {
                    client.set_nonblocking(true).expect("a usable socket");
                    let client = TcpStream::from_std(client).expect("a usable socket");
                    connections.spawn(relay(client, upstream_port, swallowing.subscribe()));
                }
                match order {
                    Order::Swallow => _ = swallowing.send_replace(true),
                    Order::Cut => connections.shutdown().await,
                    // Swallowed connections keep the old channel, whose last word was `true`.
                    Order::Restore if *swallowing.borrow() => swallowing = watch::Sender::new(false),
                    Order::Restore => {}
                    Order::Stop => return,
                }
            }
        }
    }
}

async fn relay(mut client: TcpStream, upstream_port: u16, mut swallowing: watch::Receiver<bool>) {
    // Declared out here so that a swallowed connection stays open at the broker's end too.
    let mut upstream = None;
    let forward = async {
        let connected = TcpStream::connect((Ipv4Addr::LOCALHOST, upstream_port)).await?;
        let upstream = upstream.insert(connected);
        upstream.set_nodelay(true)?;
        client.set_nodelay(true)?;
        copy_bidirectional(&mut client, upstream).await
    };
    tokio::select! {
        biased;
        _ = swallowing.wait_for(|&swallowing| swallowing) => {}
        _ = forward => return,
    }
    pending().await
}
