//! The handshake on a new socket, and reading and writing it.

use bytes::BytesMut;
use pulsar::proto::{self, BaseCommand};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::dial::{Dialer, Route, Socket};
use crate::protocol::{
    fault::Fault,
    frame,
    frame::{Frame, command},
};

const CLIENT: &str = concat!("callboard-", env!("CARGO_PKG_VERSION"));
const PROTOCOL: i32 = proto::ProtocolVersion::V19 as i32;
pub(crate) const BUFFER: usize = 256 << 10;

pub(crate) async fn greet(
    dialer: &Dialer,
    route: &Route,
    input: &mut BytesMut,
) -> Result<(Box<dyn Socket>, proto::CommandConnected), Fault> {
    let credentials = dialer.auth_data().await?;
    let mut socket = dialer.dial(&route.host).await?;
    let connect = command!(Connect, connect: proto::CommandConnect {
        client_version: CLIENT.to_owned(),
        protocol_version: Some(PROTOCOL),
        auth_method_name: credentials.auth_method_name,
        auth_data: credentials.auth_data,
        proxy_to_broker_url: route.behind.as_ref().map(ToString::to_string),
        feature_flags: Some(proto::FeatureFlags {
            supports_auth_refresh: Some(true),
            ..Default::default()
        }),
        ..Default::default()
    });
    let mut output = Vec::new();
    frame::put(&mut output, &connect);
    write(&mut socket, &output).await?;
    loop {
        match frame::take(input)? {
            Some(Frame::Command(command)) => match (command.connected, command.error) {
                (Some(connected), _) => return Ok((socket, connected)),
                (_, Some(error)) => return Err(Fault::refusal(error.error, &error.message)),
                _ => {}
            },
            Some(_) => {}
            None => read(&mut socket, input).await?,
        }
    }
}

/// The answer to a broker that finds the connection's credentials expired.
pub(crate) async fn fresh_credentials(dialer: &Dialer) -> Result<BaseCommand, Fault> {
    Ok(
        command!(AuthResponse, auth_response: proto::CommandAuthResponse {
            client_version: Some(CLIENT.to_owned()),
            response: Some(dialer.auth_data().await?),
            protocol_version: Some(PROTOCOL),
        }),
    )
}

pub(crate) async fn read(
    socket: &mut (impl AsyncRead + Unpin),
    input: &mut BytesMut,
) -> Result<(), Fault> {
    if input.is_empty() && input.try_reclaim(BUFFER * 4) {
        // One huge entry must not set the buffer's size for good.
        *input = BytesMut::new();
    }
    input.reserve(BUFFER);
    match socket.read_buf(input).await.map_err(broken)? {
        0 => Err(Fault::connection("the other end closed it")),
        _ => Ok(()),
    }
}

pub(crate) async fn write(
    socket: &mut (impl AsyncWrite + Unpin),
    output: &[u8],
) -> Result<(), Fault> {
    socket.write_all(output).await.map_err(broken)?;
    socket.flush().await.map_err(broken)
}

pub(super) fn broken(error: std::io::Error) -> Fault {
    Fault {
        // TLS reports a bad certificate so.
        is_away: error.kind() != std::io::ErrorKind::InvalidData,
        ..Fault::connection(error.to_string())
    }
}
