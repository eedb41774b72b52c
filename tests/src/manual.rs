//! The manual, so that its snippets are compiled.

#[doc = include_str!("../../README.md")]
struct Readme;

#[doc = include_str!("../../docs/handlers.md")]
struct Handlers;

#[doc = include_str!("../../docs/publishing.md")]
struct Publishing;

#[doc = include_str!("../../docs/postgres.md")]
struct Postgres;

#[doc = include_str!("../../docs/entities.md")]
struct Entities;

#[doc = include_str!("../../docs/time.md")]
struct Time;

#[doc = include_str!("../../docs/nats.md")]
struct Nats;

#[doc = include_str!("../../docs/pulsar.md")]
struct Pulsar;

#[doc = include_str!("../../docs/pulsar-schemas.md")]
struct PulsarSchemas;

#[doc = include_str!("../../docs/tuning.md")]
struct Tuning;

#[doc = include_str!("../../docs/operations.md")]
struct Operations;

#[doc = include_str!("../../docs/dead-letters.md")]
struct DeadLetters;

#[doc = include_str!("../../docs/testing.md")]
struct Testing;
