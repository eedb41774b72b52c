use std::borrow::Cow;

/// How many times a Core message has been retried. Absent on the original, `1` on its first copy.
pub const RETRY_COUNT_HEADER: &str = "x-callboard-retry-count";

/// The header that holds the id that a publisher gave a message, on every broker.
pub const MESSAGE_ID_HEADER: &str = "Nats-Msg-Id";

/// A message's headers (on Pulsar, its properties).
///
/// Look-ups ignore ASCII case. Names keep the case they came with, and may repeat.
#[derive(Clone, Debug, Default)]
#[allow(
    clippy::box_collection,
    reason = "one word in the many messages that have none"
)]
pub struct Headers(Option<Box<Vec<Header>>>);

type Header = (Cow<'static, str>, String);

impl PartialEq for Headers {
    fn eq(&self, other: &Self) -> bool {
        self.all() == other.all()
    }
}

impl Eq for Headers {}

impl Headers {
    /// No headers.
    pub const fn new() -> Self {
        Self(None)
    }

    /// The first value of a header.
    #[inline]
    pub fn get_str(&self, name: &str) -> Option<&str> {
        self.position(name).map(|at| self.all()[at].1.as_str())
    }

    /// Every value of a header.
    pub fn get_all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.iter()
            .filter(move |(other, _)| other.eq_ignore_ascii_case(name))
            .map(|(_, value)| value)
    }

    /// Adds a value, keeping any others of that name.
    pub fn append(&mut self, name: impl Into<Cow<'static, str>>, value: impl Into<String>) {
        self.0
            .get_or_insert_default()
            .push((name.into(), value.into()));
    }

    /// Makes room for exactly `count` more. A list that grows by itself can hold twice its weight.
    #[inline]
    pub fn reserve(&mut self, count: usize) {
        if count > 0 {
            self.0.get_or_insert_default().reserve_exact(count);
        }
    }

    /// Sets a header's only value.
    pub fn insert(&mut self, name: impl Into<Cow<'static, str>>, value: impl Into<String>) {
        let name = name.into();
        self.remove(&name);
        self.append(name, value);
    }

    /// Removes every value of a header, and returns the first.
    pub fn remove(&mut self, name: &str) -> Option<String> {
        let (at, all) = (self.position(name)?, self.0.as_mut()?);
        let (_, first) = all.remove(at);
        all.retain(|(other, _)| !other.eq_ignore_ascii_case(name));
        Some(first)
    }

    /// Removes them all, and keeps the room for a few.
    #[inline]
    pub(crate) fn clear(&mut self) {
        self.0.take_if(|all| all.capacity() > 4);
        self.0.iter_mut().for_each(|all| all.clear());
    }

    /// Replaces them all, in the allocations of the old ones.
    #[inline]
    pub(crate) fn refill<'a>(&mut self, new: impl ExactSizeIterator<Item = (&'a str, &'a str)>) {
        if new.len() == 0 && self.is_empty() {
            return;
        }
        let all = self.0.get_or_insert_default();
        all.resize_with(new.len(), Header::default);
        for ((name, value), (new_name, new_value)) in all.iter_mut().zip(new) {
            new_name.clone_into(name.to_mut());
            new_value.clone_into(value);
        }
    }

    /// Gives a header the name that `rename` returns for it, if it returns one.
    pub fn rename(&mut self, rename: impl Fn(&str) -> Option<String>) {
        for (name, _) in self.0.iter_mut().flat_map(|all| all.iter_mut()) {
            if let Some(new) = rename(name) {
                *name = new.into();
            }
        }
    }

    /// Every name and value.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> + Clone {
        self.all().iter().map(|(name, value)| (&**name, &**value))
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.all().is_empty()
    }

    #[inline]
    fn all(&self) -> &[Header] {
        self.0.as_deref().map_or(&[], Vec::as_slice)
    }

    #[inline]
    fn position(&self, name: &str) -> Option<usize> {
        self.iter()
            .position(|(other, _)| other.eq_ignore_ascii_case(name))
    }
}

impl IntoIterator for Headers {
    type Item = (Cow<'static, str>, String);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.map(|all| *all).unwrap_or_default().into_iter()
    }
}

impl<N: Into<Cow<'static, str>>, V: Into<String>> FromIterator<(N, V)> for Headers {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        let pairs = pairs.into_iter();
        let all: Vec<_> = pairs.map(|(n, v)| (n.into(), v.into())).collect();
        Self((!all.is_empty()).then(|| Box::new(all)))
    }
}

#[cfg(test)]
mod tests {
    use super::Headers;

    #[test]
    fn look_up_ignores_case_and_keeps_repeats() {
        let mut headers = Headers::from_iter([("Tag", "a"), ("Other", "x"), ("TAG", "b")]);
        assert_eq!(headers.get_all("tag").collect::<Vec<_>>(), ["a", "b"]);
        headers.insert("tag", "c");
        assert_eq!(headers, Headers::from_iter([("Other", "x"), ("tag", "c")]));
    }
}
