//! Pulsar's topic names.

const SCHEME: &str = "persistent://";
const DEFAULT_NAMESPACE: &str = "public/default/";
const PARTITION: &str = "-partition-";
/// How the name of a topic of notes ends.
#[cfg(feature = "client")]
pub(super) const NOTES: &str = "-callboard-notes";
/// The same for a log, and for a channel.
#[cfg(feature = "client")]
pub(crate) const LOG: &str = "-callboard-log";
#[cfg(feature = "client")]
pub(crate) const CHANNEL: &str = "-callboard-channel";

/// `orders` and `public/default/orders` are both `persistent://public/default/orders`.
#[cfg(any(feature = "client", test))]
pub(crate) fn full(topic: &str) -> String {
    let path = topic.strip_prefix(SCHEME).unwrap_or(topic);
    let namespace = if path.contains('/') {
        ""
    } else {
        DEFAULT_NAMESPACE
    };
    format!("{SCHEME}{namespace}{path}")
}

/// The shortest name of the same topic.
pub(crate) fn short(topic: &str) -> &str {
    let path = topic.strip_prefix(SCHEME).unwrap_or(topic);
    path.strip_prefix(DEFAULT_NAMESPACE).unwrap_or(path)
}

/// The name of one partition.
#[cfg(feature = "client")]
pub(crate) fn partition(topic: &str, index: u32) -> String {
    format!("{topic}{PARTITION}{index}")
}

/// The topic that `name` is a partition of and which one, or `name` itself.
pub(crate) fn split(name: &str) -> (&str, Option<i32>) {
    let stem = name.trim_end_matches(|it: char| it.is_ascii_digit());
    (stem.strip_suffix(PARTITION))
        .and_then(|topic| Some((topic, Some(name[stem.len()..].parse().ok()?))))
        .unwrap_or((name, None))
}

/// Whether two names can stand for the same messages.
pub(crate) fn overlap(one: &str, other: &str) -> bool {
    match (split(short(one)), split(short(other))) {
        (one @ (_, Some(_)), other @ (_, Some(_))) => one == other,
        ((one, _), (other, _)) => one == other,
    }
}

pub(crate) fn check(topic: &str) -> Result<(), &'static str> {
    check_name(topic)?;
    let path = topic.strip_prefix(SCHEME).unwrap_or(topic);
    let parts = path.split('/').count();
    if topic.starts_with("non-persistent://") {
        Err("keeps no messages; use a persistent topic")
    } else if path.split('/').any(str::is_empty) || (parts != 3 && (parts != 1 || path != topic)) {
        Err("is neither `topic` nor `persistent://tenant/namespace/topic`")
    } else {
        Ok(())
    }
}

pub(crate) fn check_name(name: &str) -> Result<(), &'static str> {
    if name.is_empty() {
        Err("is empty")
    } else if name.trim() != name || name.contains(char::is_control) {
        Err("has a control character, or white space at one end")
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_the_same_topic() {
        for name in ["a", "public/default/a", "persistent://public/default/a"] {
            assert_eq!(check(name), Ok(()));
            assert_eq!(full(name), "persistent://public/default/a");
            assert!(overlap(name, "a") && overlap("a-partition-3", name));
            assert!(!overlap(name, "shop/eu/a") && !overlap(name, "a-partition-x"));
        }
        assert!(!overlap("a-partition-1", "a-partition-2"));
    }

    #[test]
    fn malformed_names_are_refused() {
        let names = "|a/b|a//c|a/b/c/d|persistent://a|http://a/b/c|non-persistent://a/b/c| a|a\nb";
        for name in names.split('|') {
            assert!(check(name).is_err(), "{name:?}");
        }
    }
}
