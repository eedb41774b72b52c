//! Reading settings. No error here quotes a line or a value, which may hold a password.

use std::{env, fs, path::Path};

use toml::de::{DeTable, DeValue};

use crate::environment::is_blank;

const PREFIX: &str = "CALLBOARD__";

/// One value, wherever it was set.
pub(super) struct Entry {
    /// Where, for an error.
    pub(super) origin: String,
    /// Never empty.
    pub(super) path: Vec<String>,
    /// `None` if it is of a type that no setting has.
    pub(super) value: Option<String>,
}

pub(super) fn file(path: &Path) -> Result<Vec<Entry>, String> {
    let name = path.display().to_string();
    let bytes =
        fs::read(path).map_err(|error| format!("cannot read the settings file {name}: {error}"))?;
    let text = str::from_utf8(&bytes)
        .ok()
        .filter(|text| !text.contains('\0'));
    let text =
        text.ok_or_else(|| format!("{name} is not UTF-8, as TOML must be; save it as UTF-8"))?;
    // Not a `Table`, which refuses a huge number before its setting's limit can be named.
    let table = DeTable::parse(text).map_err(|error| {
        let start = error.span().map_or(0, |span| span.start);
        let line = 1 + bytes.iter().take(start).filter(|it| **it == b'\n').count();
        format!("{name}, line {line}: {}", error.message())
    })?;
    let mut entries = Vec::new();
    flatten(&name, &[], table.into_inner(), &mut entries);
    Ok(entries)
}

fn flatten(file: &str, outer: &[String], table: DeTable<'_>, entries: &mut Vec<Entry>) {
    for (key, value) in table {
        let path = [outer, &[key.into_inner().into_owned()]].concat();
        let value = match value.into_inner() {
            DeValue::Table(inner) => {
                flatten(file, &path, inner, entries);
                continue;
            }
            DeValue::String(text) => Some(text.into_owned()),
            DeValue::Integer(number) => Some(
                i128::from_str_radix(number.as_str(), number.radix())
                    .map_or_else(|_| number.to_string(), |it| it.to_string()),
            ),
            DeValue::Boolean(switch) => Some(switch.to_string()),
            _ => None,
        };
        let origin = format!("{file}: {}", path.join(".").escape_debug());
        entries.push(Entry {
            origin,
            path,
            value,
        });
    }
}

pub(super) fn environment() -> Result<Vec<Entry>, String> {
    let set = env::vars_os().filter(|(_, value)| !is_blank(value));
    let mut variables: Vec<_> = set.collect();
    variables.sort();
    let entries = variables.into_iter().filter_map(|(name, value)| {
        let name = name.to_string_lossy();
        let rest = name.to_uppercase().strip_prefix(PREFIX)?.to_lowercase();
        // A subscription's name may have the separator in it.
        let parts = rest
            .split_once("__")
            .and_then(|(section, rest)| Some((section, rest.rsplit_once("__")?)));
        let path = match parts {
            Some((section, (name, key))) => vec![section.into(), name.into(), key.into()],
            None => rest.split("__").map(str::to_owned).collect(),
        };
        let origin = name.escape_debug().to_string();
        Some(match value.into_string() {
            Ok(value) => Ok(Entry {
                origin,
                path,
                value: Some(value),
            }),
            Err(_) => Err(format!("{origin} is not UTF-8")),
        })
    });
    entries.collect()
}
