//! A bare NATS connection. A client library would take more of the CPU that the consumer needs.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use common::Orders;
use serde_json::Value;
use test_brokers::Nats;

pub struct Connection {
    socket: BufReader<TcpStream>,
    frames: Vec<u8>,
}

impl Connection {
    pub fn open(server: &Nats) -> Result<Self> {
        let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, server.port()))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(Duration::from_secs(60)))?;
        socket.write_all(b"CONNECT {\"verbose\":false}\r\nSUB answer 1\r\n")?;
        Ok(Self {
            socket: BufReader::new(socket),
            frames: Vec::new(),
        })
    }

    /// Publishes the orders with these numbers, in one write.
    pub fn publish(
        &mut self,
        subject: &str,
        orders: &mut Orders,
        numbers: Range<usize>,
    ) -> Result<()> {
        let head = format!("PUB {subject} {}\r\n", orders.size());
        self.frames.clear();
        for number in numbers {
            self.frames.extend_from_slice(head.as_bytes());
            self.frames.extend_from_slice(orders.payload(number));
            self.frames.extend_from_slice(b"\r\n");
        }
        Ok(self.socket.get_mut().write_all(&self.frames)?)
    }

    /// Sends a request to JetStream, which answers with one line of JSON.
    pub fn request(&mut self, subject: &str, body: &[u8]) -> Result<Value> {
        let head = format!("PUB {subject} answer {}\r\n", body.len());
        let frame = [head.as_bytes(), body, b"\r\n"].concat();
        self.socket.get_mut().write_all(&frame)?;
        while !self.line()?.starts_with("MSG") {}
        let answer: Value = serde_json::from_str(&self.line()?)?;
        ensure!(answer["error"].is_null(), "{subject}: {}", answer["error"]);
        Ok(answer)
    }

    fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.socket.read_line(&mut line)? > 0, "the server hung up");
        if line.starts_with("PING") {
            self.socket.get_mut().write_all(b"PONG\r\n")?;
        }
        Ok(line)
    }
}
