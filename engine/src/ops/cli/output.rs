//! Standard output. Whatever came from a message cannot steer the terminal.

use std::io::{self, BufWriter, Write, stdout};

use serde::Serialize;
use serde_json::Value;

/// Rows of a table, unless `--limit` says otherwise.
pub(super) const PAGE: usize = 50;

#[derive(Clone, Copy)]
pub(super) struct Output {
    pub(super) is_json: bool,
}

/// Control characters, and those that reverse the direction of text.
fn is_hidden(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn replace_hidden(text: &str, spell: impl Fn(char) -> String) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match is_hidden(character) {
            true => shown += &spell(character),
            false => shown.push(character),
        }
    }
    shown
}

pub(super) fn escape(text: &str) -> String {
    replace_hidden(text, |it| it.escape_default().to_string())
}

/// A JSON value as a table shows it.
pub(super) fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.len().to_string(),
        value => value.to_string(),
    }
}

pub(super) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], |it| it)
}

impl Output {
    pub(super) fn line(self, text: &str) -> io::Result<()> {
        writeln!(stdout(), "{}", escape(text).trim_end())
    }

    pub(super) fn json(self, value: &impl Serialize) -> io::Result<()> {
        self.json_lines([value])
    }

    /// One value a line, in few writes.
    pub(super) fn json_lines(self, values: impl IntoIterator<Item: Serialize>) -> io::Result<()> {
        let mut output = BufWriter::new(stdout());
        for value in values {
            // JSON itself escapes only the first 32.
            let text = replace_hidden(&serde_json::to_string(&value)?, |it| {
                format!("\\u{:04x}", it as u32)
            });
            writeln!(output, "{text}")?;
        }
        output.flush()
    }

    #[cfg(feature = "asyncapi")]
    pub(super) fn document(self, value: &Value) -> io::Result<()> {
        match self.is_json {
            true => self.json(value),
            false => writeln!(stdout(), "{value:#}"),
        }
    }

    /// A table of `rows`. Each column has its head, and a pointer to its value in a row.
    pub(super) fn columns<'a, const N: usize>(
        self,
        columns: [(&str, &str); N],
        rows: impl IntoIterator<Item = &'a Value>,
    ) -> io::Result<()> {
        let row = |it: &Value| columns.map(|(_, at)| cell(it.pointer(at).unwrap_or(&Value::Null)));
        let heads = columns.map(|(head, _)| head.to_owned());
        self.table([heads].into_iter().chain(rows.into_iter().map(row)))
    }

    /// Columns as wide as their widest cell.
    pub(super) fn table<const N: usize>(
        self,
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> io::Result<()> {
        let rows: Vec<_> = rows
            .into_iter()
            .map(|row| row.map(|it| escape(&it)))
            .collect();
        let widths: [_; N] = std::array::from_fn(|column| {
            rows.iter()
                .map(|row| row[column].chars().count())
                .max()
                .unwrap_or(0)
        });
        rows.iter().try_for_each(|row| {
            let cells = row.iter().zip(widths).map(|(cell, width)| {
                format!("{cell}{}  ", " ".repeat(width - cell.chars().count()))
            });
            self.line(&cells.collect::<String>())
        })
    }
}
