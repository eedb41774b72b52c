//! A stand-in for the first hop of a cluster, which serves no topic itself.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use callboard_tests::Wire;
use futures_util::SinkExt;
use pulsar::proto::{base_command::Type, command_lookup_topic_response::LookupType};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
};

/// A name that only the proxy can turn into an address.
const HIDDEN: &str = "127.0.0.1:1";

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// Has clients ask again at the next port, as a broker that does not know the owner does.
    Redirect,
    /// Names the next port as the owner. A standalone broker never does: it poses as a proxy.
    Owner,
    /// The same for clients that ask for the listener `outside`. Others get an address that is dead.
    Listener,
    /// Has clients connect through it, as Pulsar's proxy does.
    Proxy,
}

pub struct Front {
    pub port: u16,
    lookups: Arc<AtomicUsize>,
}

impl Front {
    /// It runs on the test's runtime, and ends with it.
    pub async fn start(mode: Mode, next_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let lookups = Arc::<AtomicUsize>::default();
        let counter = lookups.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(serve(Wire::new(socket), mode, next_port, counter.clone()));
            }
        });
        Self { port, lookups }
    }

    pub fn lookups(&self) -> usize {
        self.lookups.load(Relaxed)
    }
}

async fn serve(mut client: Wire, mode: Mode, port: u16, lookups: Arc<AtomicUsize>) -> Option<()> {
    let mut hello = client.next().await?;
    if let Some(target) = hello.command.connect.as_mut()?.proxy_to_broker_url.take() {
        assert_eq!(target, HIDDEN);
        let mut broker = Wire::new(TcpStream::connect(("127.0.0.1", port)).await.ok()?);
        broker.0.send(hello).await.ok()?;
        let _ = copy_bidirectional(client.0.get_mut(), broker.0.get_mut()).await;
        return None;
    }
    client
        .send(Type::Connected, |it| {
            _ = it.connected.insert(Default::default())
        })
        .await;
    loop {
        let command = client.next().await?.command;
        if let Some(request) = command.partition_metadata {
            let answer = client.send(Type::PartitionedMetadataResponse, |it| {
                let answer = it.partition_metadata_response.get_or_insert_default();
                answer.request_id = request.request_id;
            });
            answer.await;
        } else if let Some(request) = command.lookup_topic {
            lookups.fetch_add(1, Relaxed);
            let (kind, address) = match mode {
                Mode::Redirect => (LookupType::Redirect, format!("127.0.0.1:{port}")),
                Mode::Listener if request.advertised_listener_name() != "outside" => (
                    LookupType::Connect,
                    format!("127.0.0.1:{}", test_brokers::free_port()),
                ),
                Mode::Owner | Mode::Listener => (LookupType::Connect, format!("127.0.0.1:{port}")),
                Mode::Proxy => (LookupType::Connect, HIDDEN.to_owned()),
            };
            let answer = client.send(Type::LookupResponse, |it| {
                let answer = it.lookup_topic_response.get_or_insert_default();
                answer.set_response(kind);
                answer.request_id = request.request_id;
                answer.broker_service_url = Some(format!("pulsar://{address}"));
                answer.proxy_through_service_url = Some(mode == Mode::Proxy);
            });
            answer.await;
        }
    }
}
