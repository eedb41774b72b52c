use crate::{DeadLetter, Headers, one_line};

/// The facts that tell one mount's letters from the others in a store.
#[derive(Clone, Default)]
pub struct Signature(Vec<(String, String)>);

impl Signature {
    /// Adds a fact such as `handler`, as its header has it.
    pub fn with(mut self, fact: &str, value: &str) -> Self {
        let value = one_line(value, DeadLetter::MAX_FACT_BYTES);
        self.0.push((format!("x-callboard-{fact}"), value));
        self
    }

    /// Whether a letter with these headers has them all.
    pub fn is_on(&self, headers: &Headers) -> bool {
        // NATS trims a header's value.
        self.0
            .iter()
            .all(|(name, value)| headers.get_str(name).map(str::trim) == Some(value.trim()))
    }
}
