//! Reading what `entity export` wrote, perhaps after someone has edited it.

use std::collections::{HashMap, HashSet};

use base64::prelude::*;
use jiff::Timestamp;

use super::{FORMAT, Line, Reminder, readable, tree::Tree};
use crate::{
    Message, StoredEntity, StoredReminder,
    entity::Import,
    partitions::{entries, entries::Stored, positions::SourcePosition},
};

/// All of it, or the first mistake.
pub(crate) fn read_export(bytes: &[u8]) -> Result<Import, String> {
    let text = str::from_utf8(bytes).ok().filter(|it| !it.contains('\0'));
    let text = text.ok_or("it is not UTF-8 text; unpack it, or save it as UTF-8")?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    if text.trim_start().starts_with('[') {
        return Err("it is an array; give one entity a line, as `jq -c '.[]'` does".into());
    }
    let mut lines = serde_json::Deserializer::from_str(text).into_iter::<Line>();
    let number = |end: usize| text[..end].lines().count();
    let (mut import, mut ends) = (Import::default(), HashMap::new());
    while let Some(line) = lines.next() {
        let (line, end) = (line.map_err(|it| it.to_string())?, lines.byte_offset());
        let explain = |it| format!("line {}: {it}", number(end));
        if let Some(position) = position(&line).map_err(explain)? {
            import.positions.push(position);
            continue;
        }
        let entity = entity(line).map_err(explain)?;
        if let Some(first) = ends.insert(entity.key.clone(), end) {
            return Err(format!(
                "lines {} and {} have the same key",
                number(first),
                number(end)
            ));
        }
        import.entities.push(entity);
    }
    Ok(import)
}

fn decode(field: &str, text: &str) -> Result<Vec<u8>, String> {
    (BASE64_STANDARD.decode(text)).map_err(|it| format!("`{field}_base64` is not base64: {it}"))
}

fn either(field: &str, text: Option<String>, base64: Option<String>) -> Result<Vec<u8>, String> {
    match (text, base64) {
        (Some(text), None) => Ok(text.into()),
        (None, Some(base64)) => decode(field, &base64),
        _ => Err(format!("give one of `{field}` and `{field}_base64`")),
    }
}

/// `None` for the line of an entity.
fn position(line: &Line) -> Result<Option<SourcePosition>, String> {
    if let Some(format) = line.format.filter(|it| *it != FORMAT) {
        return Err(format!(
            "it has format {format}, and this release reads format {FORMAT}"
        ));
    }
    let Some(text) = &line.position else {
        return Ok(None);
    };
    if line.key.is_some() || line.key_base64.is_some() {
        return Err("a `position` has a line of its own".into());
    }
    let bytes = BASE64_STANDARD.decode(text).ok();
    let position = bytes.and_then(|it| entries::decode(&it).ok());
    Ok(Some(position.ok_or("its `position` is damaged")?))
}

fn entity(line: Line) -> Result<StoredEntity, String> {
    let key = line.key.map(|key| match key {
        Tree::Text(key) => Ok(key),
        Tree::Unsigned(_) | Tree::Signed(_) => Ok(key.to_json()),
        _ => Err(format!(
            "the key {} is neither text nor a whole number",
            key.to_json()
        )),
    });
    let key = either("key", key.transpose()?, line.key_base64)?;
    let exact = line
        .state_base64
        .map(|it| decode("state", &it))
        .transpose()?;
    if let (Some(state), Some(exact)) = (&line.state, &exact) {
        // As values, since a tool may have sorted the fields.
        let value = |tree: &Tree| serde_json::to_value(tree).ok();
        if readable(exact).and_then(|it| value(&it.1)) != value(state) {
            return Err(
                "`state` and `state_base64` differ; remove the one that is not meant".into(),
            );
        }
    }
    let state = exact.or(line.state.map(|it| it.to_state()));
    if state.is_none() && line.reminders.is_empty() {
        return Err("it has neither a `state` nor `reminders`".into());
    }
    let (mut reminders, mut names) = (Vec::new(), HashSet::new());
    for it in line.reminders {
        let name = it.name.clone();
        if !names.insert(name.clone()) {
            return Err(format!("it has the reminder {name:?} twice"));
        }
        reminders.push(reminder(it).map_err(|it| format!("the reminder {name:?}: {it}"))?);
    }
    Ok(StoredEntity {
        key,
        state,
        reminders,
    })
}

fn reminder(it: Reminder) -> Result<StoredReminder, String> {
    let due = it
        .due
        .trim()
        .parse::<Timestamp>()
        .ok()
        .and_then(|it| it.try_into().ok());
    let due =
        due.ok_or_else(|| format!("{:?} is no time like \"2027-01-31T09:00:00Z\"", it.due))?;
    let mut message = Message::new(
        it.subject,
        either("payload", it.payload, it.payload_base64)?,
    );
    for (name, value) in it.headers {
        message.headers.append(name, value);
    }
    if let Some(details) = it.details_base64 {
        let details = decode("details", &details)?;
        let bare =
            entries::decode::<Stored>(&details).map_err(|_| "`details_base64` is damaged")?;
        message.details = Message::from(bare).details;
    }
    let name = it.name;
    Ok(StoredReminder { name, due, message })
}

#[cfg(test)]
mod tests {
    use std::{
        collections::BTreeMap,
        time::{Duration, UNIX_EPOCH},
    };

    use serde::Serialize;

    use super::*;

    const FIXTURE: &str = include_str!("fixtures/format-1.jsonl");

    fn stored(key: &[u8], state: impl Serialize) -> StoredEntity {
        StoredEntity {
            key: key.into(),
            state: Some(rmp_serde::to_vec_named(&state).unwrap()),
            reminders: Vec::new(),
        }
    }

    fn export(entities: &[StoredEntity]) -> String {
        let line = |it| serde_json::to_string(&Line::from(it)).unwrap() + "\n";
        entities.iter().map(line).collect()
    }

    #[test]
    fn format_1_is_read_and_written() {
        #[derive(Serialize)]
        struct Account {
            owner: &'static str,
            cents: i64,
        }
        let mut message = Message::new("ledger.42", &b"\xff"[..]);
        message.headers.append("ce-type", "dormant");
        message.details_mut().key = Some("42".into());
        let reminder = StoredReminder {
            name: "dormant".into(),
            due: UNIX_EPOCH + Duration::new(1_800_000_000, 500),
            message,
        };
        let entities = [
            stored(
                b"42",
                Account {
                    owner: "Zoë",
                    cents: i64::MIN,
                },
            ),
            stored(b"\xff", BTreeMap::from([(7, 0.1_f32)])),
            stored(b"", ()),
            StoredEntity {
                key: b"new".into(),
                state: None,
                reminders: vec![reminder],
            },
        ];
        let line = |it: &SourcePosition| serde_json::to_string(&Line::from(it)).unwrap() + "\n";
        let position = line(&SourcePosition::sample().0);
        assert_eq!(export(&entities) + &position, FIXTURE);
        let read = read_export(FIXTURE.as_bytes()).unwrap();
        assert_eq!(read.entities, entities);
        assert_eq!(Vec::from_iter(read.positions.iter().map(line)), [position]);
        let from_windows = format!("\u{feff}{}", FIXTURE.replace('\n', "\r\n\r\n"));
        assert_eq!(
            read_export(from_windows.as_bytes()).unwrap().entities,
            entities
        );
    }

    #[test]
    fn what_json_cannot_hold_comes_back_the_same() {
        let deep = (0..200).fold(Tree::Null, |inner, _| Tree::List(vec![inner]));
        let entities = [
            stored(
                b"floats",
                [f64::NAN, f64::INFINITY, -0.0, 0.1 + 0.2, 5e-324],
            ),
            stored(b"wide", (u64::MAX, i128::MIN, bytes::Bytes::from("\0"))),
            stored(b"keys", BTreeMap::from([((1, 2), true)])),
            stored(b"deep", deep),
            StoredEntity {
                state: Some(vec![0xc1]),
                ..stored(b"damaged", ())
            },
        ];
        assert_eq!(
            read_export(export(&entities).as_bytes()).unwrap().entities,
            entities
        );
    }

    #[test]
    fn bytes_outlast_an_edit() {
        let bytes = bytes::Bytes::from_static(&[1, 2, 3]);
        let state = |cents: u8| (cents, bytes.clone(), BTreeMap::from([(bytes.clone(), ())]));
        let edited = export(&[stored(b"k", state(7))]).replace("[7,", "[8,");
        let read = read_export(edited.as_bytes()).unwrap().entities;
        assert_eq!(read, [stored(b"k", state(8))]);
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (good, bad, mistake) in [
            (
                r#""7":0.1"#,
                r#""7":0.2"#,
                "line 2: `state` and `state_base64` differ",
            ),
            (
                r#""key":"new""#,
                r#""key":42"#,
                "lines 1 and 4 have the same key",
            ),
            (
                r#""key":"new""#,
                r#""key":4.2"#,
                "line 4: the key 4.2 is neither",
            ),
            (
                r#""state":null"#,
                r#""State":null"#,
                "unknown field `State`",
            ),
            (r#","state":null"#, "", "line 3: it has neither"),
            (r#""format":1"#, r#""format":2"#, "line 1: it has format 2"),
            ("Z\",\"subject", "\",\"subject", "is no time"),
            ("}]}\n", "", "at line 4"),
            (
                r#""position":""#,
                r#""position":"AAAA"#,
                "line 5: its `position` is damaged",
            ),
        ] {
            let error = read_export(FIXTURE.replace(good, bad).as_bytes()).unwrap_err();
            assert!(error.contains(mistake), "{error}");
        }
    }
}
