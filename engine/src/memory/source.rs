//! What a bare string means on the memory broker.

use std::fmt;

use callboard_core::broker::{BrokerSource, Parameters, Plan, mistake};
use callboard_nats::subject;

pub(super) const PROTOCOL: &str = "memory";

/// A subject or a pattern, whose messages are kept until they are settled.
#[derive(Debug)]
pub(super) struct Subject {
    pub(super) pattern: String,
    parameters: Parameters,
}

impl Subject {
    pub(super) fn new(subject: &str) -> Self {
        let mut parameters = Parameters::default();
        let pattern = parameters.add(subject.to_owned());
        Self {
            pattern,
            parameters,
        }
    }
}

impl BrokerSource for Subject {
    fn protocol(&self) -> &'static str {
        PROTOCOL
    }

    fn addresses(&self) -> Vec<&str> {
        vec![&self.pattern]
    }

    fn reads(&self, destination: &str) -> bool {
        subject::covers(&self.pattern, destination)
    }

    fn has_requesters(&self) -> bool {
        true
    }

    fn mistakes(&self) -> Vec<String> {
        Vec::from_iter(mistake("subject", &self.pattern, subject::check_pattern))
    }

    fn parameters(&self) -> Option<&Parameters> {
        Some(&self.parameters)
    }

    fn plan_mistakes(&self, plan: &Plan, _: &[Plan]) -> Vec<String> {
        Vec::from_iter(plan.dead_letter_mistake(subject::check_literal))
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.pattern)
    }
}
