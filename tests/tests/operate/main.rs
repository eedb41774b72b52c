//! Operating a service: subcommands, dead letters, settings, the admin endpoint and the console.

mod admin;
mod alerts;
mod asyncapi;
mod commands;
mod console;
mod credentials;
mod entities;
mod fleet;
#[cfg(target_os = "linux")]
mod limits;
mod logs;
mod replay;
mod settings;
mod shop;
mod stores;
mod traces;
mod web;
