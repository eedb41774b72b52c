//! A bare NATS connection. A client library would take more of the CPU that the consumer needs.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use common::{Job, Order, Orders};
use serde_json::Value;
use test_brokers::Nats;

pub struct Connection {
    socket: BufReader<TcpStream>,
    inbox: String,
    frames: Vec<u8>,
    line: String,
    body: Vec<u8>,
}

impl Connection {
    pub fn open(server: &Nats) -> Result<Self> {
        let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, server.port()))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(Duration::from_secs(60)))?;
        // Several connections can be open at once, and each must hear only its own answers.
        let inbox = format!("answer{}", socket.local_addr()?.port());
        let options = r#"{"verbose":false,"headers":true}"#;
        socket.write_all(format!("CONNECT {options}\r\nSUB {inbox} 1\r\n").as_bytes())?;
        Ok(Self {
            socket: BufReader::new(socket),
            inbox,
            frames: Vec::new(),
            line: String::new(),
            body: Vec::new(),
        })
    }

    /// How long to wait for an answer.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        Ok(self.socket.get_ref().set_read_timeout(Some(timeout))?)
    }

    /// Publishes the orders with these numbers, in one write.
    pub fn publish(
        &mut self,
        job: &Job,
        subject: &str,
        orders: &mut Orders,
        numbers: Range<usize>,
    ) -> Result<()> {
        let head = format!("PUB {subject} {}\r\n", orders.size());
        self.frames.clear();
        for number in numbers {
            match job.key(number) {
                None => self.frames.extend_from_slice(head.as_bytes()),
                Some(key) if job.has_key_in_subject() => {
                    write!(self.frames, "PUB {subject}.{key} {}\r\n", orders.size())?;
                }
                Some(key) => {
                    let headers = format!("NATS/1.0\r\n{}: {key}\r\n\r\n", job.key_header());
                    let (size, total) = (headers.len(), headers.len() + orders.size());
                    write!(self.frames, "HPUB {subject} {size} {total}\r\n{headers}")?;
                }
            }
            self.frames.extend_from_slice(orders.payload(number));
            self.frames.extend_from_slice(b"\r\n");
        }
        Ok(self.socket.get_mut().write_all(&self.frames)?)
    }

    /// Returns once the server has the subscription.
    pub fn subscribe(&mut self, subject: &str) -> Result<()> {
        let frame = format!("SUB {subject} 2\r\n");
        self.socket.get_mut().write_all(frame.as_bytes())?;
        self.request("$JS.API.INFO", b"").map(drop)
    }

    /// Sends a request without waiting for what it brings.
    pub fn ask(&mut self, subject: &str, body: &[u8]) -> Result<()> {
        let head = format!("PUB {subject} {} {}\r\n", self.inbox, body.len());
        let frame = [head.as_bytes(), body, b"\r\n"].concat();
        Ok(self.socket.get_mut().write_all(&frame)?)
    }

    /// Sends a request to JetStream, which answers with JSON.
    pub fn request(&mut self, subject: &str, body: &[u8]) -> Result<Value> {
        self.ask(subject, body)?;
        let answer: Value = serde_json::from_slice(self.next_payload()?)?;
        ensure!(answer["error"].is_null(), "{subject}: {}", answer["error"]);
        Ok(answer)
    }

    /// The number of the next order that arrives.
    pub fn next_number(&mut self) -> Result<usize> {
        Ok(serde_json::from_slice::<Order>(self.next_payload()?)?.number())
    }

    fn next_payload(&mut self) -> Result<&[u8]> {
        loop {
            self.line.clear();
            ensure!(
                self.socket.read_line(&mut self.line)? > 0,
                "the server hung up"
            );
            let mut words = self.line.split_ascii_whitespace();
            let verb = words.next();
            let mut last_size =
                || anyhow::Ok(words.next_back().context("no size")?.parse::<usize>()?);
            let (size, headers) = match verb {
                Some("MSG") => (last_size()?, 0),
                Some("HMSG") => (last_size()?, last_size()?),
                Some("PING") => {
                    self.socket.get_mut().write_all(b"PONG\r\n")?;
                    continue;
                }
                _ => continue,
            };
            self.body.resize(size + b"\r\n".len(), 0);
            self.socket.read_exact(&mut self.body)?;
            return Ok(&self.body[headers..size]);
        }
    }
}
