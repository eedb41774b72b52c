//! A regular expression over the Pulsar topics of one namespace.

use callboard_core::broker::mistake;
use regex::Regex;

use super::topic;

#[derive(Clone, Debug)]
pub(crate) struct Pattern {
    pub(crate) text: String,
    /// `tenant/namespace`.
    pub(crate) namespace: String,
    regex: Result<Regex, regex::Error>,
}

impl Pattern {
    pub(super) fn new(text: String) -> Self {
        let full = topic::full(&text);
        let (namespace, expression) = parts(&full);
        Self {
            namespace: namespace.to_owned(),
            // Alone first, so that an error shows what the user wrote.
            regex: Regex::new(expression).and_then(|_| Regex::new(&format!("^(?:{expression})$"))),
            text,
        }
    }

    pub(super) fn matches(&self, name: &str) -> bool {
        let full = topic::full(topic::split(name).0);
        let (namespace, name) = parts(&full);
        // Two patterns that read each other's letters would make topics without end.
        let is_letters = name.ends_with("-DLQ") && !self.text.contains("DLQ");
        let is_retries = name
            .strip_suffix("-RETRY")
            .is_some_and(|it| it.contains('-'))
            && !self.text.contains("RETRY");
        let is_the_brokers_own = name.starts_with("__") || name.contains("__transaction_");
        namespace == self.namespace
            && !is_letters
            && !is_retries
            && ![topic::NOTES, topic::LOG, topic::CHANNEL]
                .iter()
                .any(|it| name.ends_with(it))
            && !is_the_brokers_own
            && self.regex.as_ref().is_ok_and(|regex| regex.is_match(name))
    }

    /// A matching topic's name, spelt as the pattern is.
    pub(crate) fn spell(&self, name: &str) -> String {
        let prefix = self.text.rfind('/').map_or("", |at| &self.text[..=at]);
        format!("{prefix}{}", parts(name).1)
    }

    pub(super) fn mistake(&self) -> Option<String> {
        mistake("pattern", &self.text, topic::check).or_else(|| {
            let error = self.regex.as_ref().err()?.to_string();
            let reason = error.lines().last().unwrap_or_default();
            Some(format!(
                "the pattern {:?} is no regular expression ({reason})",
                self.text
            ))
        })
    }
}

/// The namespace and the last part of a full name.
fn parts(full: &str) -> (&str, &str) {
    let path = full.split_once("://").map_or(full, |(_, path)| path);
    path.rsplit_once('/').unwrap_or(("", path))
}

#[cfg(test)]
mod tests {
    use callboard_core::broker::BrokerSource;

    use crate::PulsarSubscription;

    #[test]
    fn a_pattern_covers_whole_names_in_its_namespace_and_no_letters() {
        let source = PulsarSubscription::pattern("a.*|b", "s");
        for name in ["a1", "persistent://public/default/b-partition-2"] {
            assert!(source.reads(name), "{name}");
        }
        for name in [
            "xa",
            "bb",
            "shop/eu/a1",
            "a1-s-DLQ",
            "a1-other-DLQ",
            "a1-other-RETRY",
        ] {
            assert!(!source.reads(name), "{name}");
        }
        let letters = PulsarSubscription::pattern(".*-DLQ", "s");
        assert!(letters.reads("a-other-DLQ") && !letters.reads("a-other-DLQ-s-DLQ-partition-0"));
        assert!(!PulsarSubscription::pattern(".*", "s").reads("__change_events"));
    }

    #[test]
    fn notes_are_beside_their_source_and_no_pattern_reads_them() {
        let all = PulsarSubscription::pattern("t/n/.*", "a/b");
        for (source, name) in [
            (all.clone(), "a-b"),
            (PulsarSubscription::new("t/n/x-partition-1", "s"), "x-s"),
            (PulsarSubscription::topics(["t/o/x", "t/n/y"], "s"), "s"),
        ] {
            let notes = source.notes_topic();
            assert_eq!(notes, format!("persistent://t/n/{name}-callboard-notes"));
            assert!(!all.reads(&notes) && !all.reads(&format!("{notes}-partition-0")));
        }
    }
}
