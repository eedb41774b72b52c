//! A link that is as slow as one to another zone.

use std::time::Duration;

use anyhow::Result;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    net::{TcpListener, TcpStream},
    time::sleep,
};

/// Forwards a new loopback port to `upstream`, and holds each request back for at least `delay`.
pub async fn start(upstream: u16, delay: Duration) -> Result<u16> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let port = listener.local_addr()?.port();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(forward(client, upstream, delay));
        }
    });
    Ok(port)
}

async fn forward(mut client: TcpStream, upstream: u16, delay: Duration) -> Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", upstream)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((mut requests, mut to_client), (mut answers, mut to_server)) =
        (client.split(), server.split());
    let up = async {
        let mut buffer = vec![0; 1 << 16];
        while let count @ 1.. = requests.read(&mut buffer).await? {
            sleep(delay).await;
            to_server.write_all(&buffer[..count]).await?;
        }
        Ok(())
    };
    tokio::select! {
        ended = up => ended,
        ended = copy(&mut answers, &mut to_client) => Ok(ended.map(drop)?),
    }
}
