//! Deciding when, and how many, calls may start. Each takes the time as an argument.

mod auto;
mod breaker;
mod rate;

pub use self::{
    auto::AutoWorkers,
    breaker::{Breaker, CircuitBreaker},
    rate::{Rate, RateLimiter},
};
