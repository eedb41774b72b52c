//! What a bare string means on the memory broker.

use std::fmt;

use callboard_core::broker::{BrokerSource, Plan, mistake};
use callboard_nats::subject;

pub(super) const PROTOCOL: &str = "memory";

/// A subject or a pattern, whose messages are kept until they are settled.
#[derive(Debug)]
pub(super) struct Subject(pub(super) String);

impl BrokerSource for Subject {
    fn protocol(&self) -> &'static str {
        PROTOCOL
    }

    fn addresses(&self) -> Vec<&str> {
        vec![&self.0]
    }

    fn reads(&self, destination: &str) -> bool {
        subject::covers(&self.0, destination)
    }

    fn has_requesters(&self) -> bool {
        true
    }

    fn mistakes(&self) -> Vec<String> {
        Vec::from_iter(mistake("subject", &self.0, subject::check_pattern))
    }

    fn plan_mistakes(&self, plan: &Plan, _: &[Plan]) -> Vec<String> {
        Vec::from_iter(plan.dead_letter_mistake(subject::check_literal))
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
