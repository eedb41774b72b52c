//! NATS Core and JetStream, each test on a real server of its own.

mod access;
mod copies;
mod durables;
mod examples;
mod formats;
mod healthy;
mod hosting;
mod keys;
mod letters;
mod outages;
mod overload;
mod processes;
mod publishing;
mod replies;
mod retry_after;
mod shutdown;
mod startup;
mod state_folder;
