//! NATS subjects and names. They are spliced into a text protocol, so all are checked first.

/// Well below the server's 4,096-byte protocol line, which also holds a reply subject.
const MAX_BYTES: usize = 1024;

/// Checks a subject that may have wildcards. The error continues a sentence that names it.
pub fn check_pattern(pattern: &str) -> Result<(), &'static str> {
    if pattern.is_empty() {
        Err("is empty")
    } else if pattern.len() > MAX_BYTES {
        Err("is longer than 1,024 bytes")
    } else if pattern.chars().any(|c| c.is_whitespace() || c.is_control()) {
        Err("contains white space or a control character; remove it")
    } else if pattern.split('.').any(str::is_empty) {
        Err("has an empty token; remove the extra dot")
    } else if pattern.rsplit('.').skip(1).any(|token| token == ">") {
        Err("has `>` before its last token; use `*` there")
    } else {
        Ok(())
    }
}

/// Checks a subject that can be published to.
pub fn check_literal(subject: &str) -> Result<(), &'static str> {
    check_pattern(subject)?;
    if has_wildcard(subject) {
        return Err("has a wildcard; name one subject");
    }
    Ok(())
}

/// Checks the name of a stream or a consumer.
pub fn check_name(name: &str) -> Result<(), &'static str> {
    if name.len() > 255 {
        Err("is longer than 255 bytes")
    } else if name.contains(['.', '*', '>', '/', '\\']) {
        Err("contains one of . * > / \\; use `-` or `_` instead")
    } else {
        check_pattern(name)
    }
}

/// Whether a token is `*` or `>`.
pub fn has_wildcard(pattern: &str) -> bool {
    pattern.split('.').any(|token| token == "*" || token == ">")
}

/// Whether every subject that `inner` matches, `outer` matches too.
pub fn covers(outer: &str, inner: &str) -> bool {
    // As bytes, which split several times faster. Choosing a kind does this for every message.
    let [outer, mut inner] = [outer, inner].map(|it| it.as_bytes().split(|byte| *byte == b'.'));
    for outer in outer {
        match inner.next() {
            Some(_) if outer == b">" => return true,
            Some(inner) if inner != b">" && (outer == b"*" || outer.iter().eq(inner)) => {}
            _ => return false,
        }
    }
    inner.next().is_none()
}

/// Adds a pattern to a list in which none covers another.
pub fn include<T: AsRef<str>>(patterns: &mut Vec<T>, new: T) {
    if !patterns.iter().any(|it| covers(it.as_ref(), new.as_ref())) {
        patterns.retain(|it| !covers(new.as_ref(), it.as_ref()));
        patterns.push(new);
    }
}

/// Whether some subject matches both patterns.
pub fn overlap(a: &str, b: &str) -> bool {
    intersection(a, b).is_some()
}

/// The pattern of the subjects that match both, if any do.
pub fn intersection(a: &str, b: &str) -> Option<String> {
    let (mut a, mut b, mut both) = (a.split('.'), b.split('.'), Vec::new());
    loop {
        match (a.next(), b.next()) {
            (None, None) => break,
            (Some(">"), Some(token)) => break both.extend([token].into_iter().chain(b)),
            (Some(token), Some(">")) => break both.extend([token].into_iter().chain(a)),
            (Some("*"), Some(token)) | (Some(token), Some("*")) => both.push(token),
            (Some(one), Some(other)) if one == other => both.push(one),
            _ => return None,
        }
    }
    Some(both.join("."))
}

/// Any text as one token, fit for a subject, a stream's name or a file's.
pub fn token(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-';
    text.chars()
        .take(100)
        .map(|c| if is_plain(c) { c } else { '_' })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_match_whole_tokens() {
        assert!(covers("a.*.c", "a.b.c") && covers("a.>", "a.b.c") && covers("a.>", "a.*"));
        assert!(!covers("a.>", "a") && !covers("a.*", "a.b.c") && !covers("a.*", "a.>"));
        assert!(!covers("a.b*", "a.bc"));
    }

    #[test]
    fn patterns_overlap_when_a_subject_fits_both() {
        assert!(overlap("a.*", "*.b") && overlap("a.b.c", "*.>") && overlap("a.>", "*.*.c"));
        assert!(!overlap("a.*", "b.*") && !overlap("a.*", "a.b.>"));
        assert_eq!(intersection("a.>", "*.*.c").as_deref(), Some("a.*.c"));
        assert_eq!(intersection("*.b.>", "a.>").as_deref(), Some("a.b.>"));
    }

    #[test]
    fn text_that_could_change_the_protocol_is_refused() {
        for bad in ["", "a b", "a\r\nPUB x 0", "a..b", ".a", "a.>.b"] {
            assert!(check_pattern(bad).is_err(), "{bad:?}");
        }
        assert_eq!(token("../a b.*"), "___a_b__");
    }
}
