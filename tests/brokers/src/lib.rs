//! Real brokers for tests and benchmarks, on loopback and free ports.
//!
//! A broker stops when its handle is dropped, and also when the process that started it exits or is
//! killed. One that cannot be fetched or started panics with the end of its log: a test never
//! passes for want of a broker. Every call blocks, and is safe inside an async test.
//!
//! | Broker | Fetched on first use with | To use your own |
//! |---|---|---|
//! | [`Nats`] | Go | `NATS_SERVER_BIN`, `NATS_OLDEST_SERVER_BIN`: `nats-server` executables |
//! | [`Pulsar`] | Maven; it runs on Java 17 or later | `PULSAR_JARS`: a folder of the broker's jars |
//! | [`Kafka`] | The same, for the benchmark only | |
//! | [`Postgres`] | Nothing; it is the system's | `POSTGRES_BIN`: a folder with `postgres` and `initdb` |
//!
//! Downloads are kept in `${XDG_CACHE_HOME:-~/.cache}/callboard`.

#![forbid(unsafe_code)]

mod cache;
mod http;
mod kafka;
mod nats;
mod ports;
mod postgres;
mod proxy;
mod pulsar;
mod server;

pub use kafka::Kafka;
pub use nats::Nats;
pub use ports::free_port;
pub use postgres::Postgres;
pub use proxy::Proxy;
pub use pulsar::Pulsar;
