//! Operating a service: subcommands, dead letters, settings, the admin endpoint and the console.

mod admin;
mod asyncapi;
mod commands;
mod console;
#[cfg(target_os = "linux")]
mod limits;
mod replay;
mod settings;
mod shop;
mod stores;
mod traces;
mod web;
