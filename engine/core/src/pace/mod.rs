//! Deciding when, and how many, calls may start, and whether they keep up. Each takes the time as an argument.

mod auto;
mod breaker;
mod rate;
mod trend;

pub use self::{
    auto::AutoWorkers,
    breaker::{Breaker, CircuitBreaker},
    rate::{Rate, RateLimiter},
    trend::{Trend, Trends},
};
