//! Ports that stay free while a broker is down.

use std::{
    fs,
    net::{Ipv4Addr, TcpListener},
    ops::Range,
    process,
    sync::{Mutex, PoisonError},
};

use tokio::net::TcpSocket;

const LOWEST: u16 = 10_000;
const BLOCK: u16 = 32;

/// A process owns a block of ports by listening on its first, so the claim ends with the process.
struct Claims {
    listeners: Vec<TcpListener>,
    unused: Range<u16>,
}

static CLAIMS: Mutex<Claims> = Mutex::new(Claims {
    listeners: Vec::new(),
    unused: 0..0,
});

/// A loopback port that no other caller gets, in this process or another, while this one lives.
///
/// It lies outside the range that the kernel gives to outgoing connections, so a server can leave
/// it and come back.
pub fn free_port() -> u16 {
    let mut claims = CLAIMS.lock().unwrap_or_else(PoisonError::into_inner);
    loop {
        if let Some(port) = claims.unused.find(|&port| can_bind(port)) {
            return port;
        }
        let (first, listener) = claim_block();
        claims.listeners.push(listener);
        claims.unused = first + 1..first + BLOCK;
    }
}

fn claim_block() -> (u16, TcpListener) {
    let ephemeral = ephemeral_range();
    let mut blocks: Vec<u16> = (LOWEST..u16::MAX - BLOCK)
        .step_by(BLOCK.into())
        .filter(|first| first + BLOCK <= ephemeral.start || *first > ephemeral.end)
        .collect();
    // Successive processes start at different blocks, clear of brokers that are still going down.
    let offset = process::id() as usize % blocks.len().max(1);
    blocks.rotate_left(offset);
    blocks
        .into_iter()
        .find_map(|first| Some((first, TcpListener::bind((Ipv4Addr::LOCALHOST, first)).ok()?)))
        .unwrap_or_else(|| panic!("no free port from {LOWEST} up, outside {ephemeral:?}"))
}

fn ephemeral_range() -> Range<u16> {
    let configured = || {
        let text = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
        let (low, high) = text.trim().split_once(char::is_whitespace)?;
        Some(low.parse().ok()?..high.parse().ok()?)
    };
    configured().unwrap_or(32_768..u16::MAX)
}

/// Binds without listening: a child that another thread is spawning briefly inherits the socket,
/// and a listener there would keep the broker off its port.
fn can_bind(port: u16) -> bool {
    let socket = TcpSocket::new_v4().expect("a socket can be opened");
    socket.set_reuseaddr(true).is_ok() && socket.bind((Ipv4Addr::LOCALHOST, port).into()).is_ok()
}
