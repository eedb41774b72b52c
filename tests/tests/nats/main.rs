//! NATS Core and JetStream, each test on a real server of its own.

mod access;
mod addresses;
mod check;
mod cluster;
mod copies;
mod damage;
mod due_retries;
mod durables;
mod examples;
mod failures;
mod filters;
mod formats;
mod handover;
mod healthy;
mod hosting;
mod keys;
mod letters;
#[cfg(target_os = "linux")]
mod memory;
mod other_streams;
mod outages;
mod overload;
mod pauses;
mod processes;
mod publishing;
mod replies;
mod retention;
mod retry_after;
mod server_limits;
mod shutdown;
mod startup;
mod state_folder;
mod streams;
mod suspects;
mod unparsable;
mod waiting;
