//! Avro's schema resolution: from the bytes that one schema wrote to those of another.

use serde_json::Value;

use super::types::{Field, Kind, Type, Types};

const MAX_DEPTH: usize = 64;
/// A null takes no bytes, so a few bytes could claim an endless array. A datum may have this many
/// values, and a few more for each of its bytes.
const FREE_VALUES: usize = 1 << 16;
const VALUES_PER_BYTE: usize = 16;

pub(super) fn rewrite(body: &[u8], writer: &Types, reader: &Types) -> Result<Vec<u8>, String> {
    let mut datum = Datum {
        writer,
        input: body,
        output: Vec::with_capacity(body.len() + 16),
        values_left: FREE_VALUES + body.len() * VALUES_PER_BYTE,
    };
    match datum.value(0, reader, 0, 0) {
        Ok(()) if datum.input.is_empty() => Ok(datum.output),
        Ok(()) => Err("invalid Avro: the body is longer than its schema says".to_owned()),
        Err(Error { path, text }) if path.is_empty() => Err(format!("invalid Avro: {text}")),
        Err(Error { path, text }) => Err(format!(
            "invalid Avro in field `{}`: {text}",
            crate::one_line(&path.join("."), 256)
        )),
    }
}

struct Error {
    path: Vec<String>,
    text: String,
}

impl<T: Into<String>> From<T> for Error {
    fn from(text: T) -> Self {
        let (path, text) = (Vec::new(), text.into());
        Self { path, text }
    }
}

impl Error {
    fn within(mut self, field: &Field) -> Self {
        self.path.insert(0, field.name.clone());
        self
    }
}

struct Datum<'a> {
    writer: &'a Types,
    input: &'a [u8],
    output: Vec<u8>,
    values_left: usize,
}

impl<'a> Datum<'a> {
    /// Rewrites one value from the writer's type at `from` to the reader's at `to`.
    fn value(&mut self, from: usize, reader: &Types, to: usize, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH || self.values_left == 0 {
            return Err("it is nested too deeply, or claims too many values".into());
        }
        self.values_left -= 1;
        let (written, wanted, depth) = (&self.writer.0[from], &reader.0[to], depth + 1);
        if let (Some(one), Some(other)) = (&written.logical, &wanted.logical)
            && one != other
        {
            return Err(format!("a {one} was written, and a {other} is expected").into());
        }
        match (&written.kind, &wanted.kind) {
            (Kind::Union(branches), _) => {
                let branch = *self.choice(branches)?;
                self.value(branch, reader, to, depth)?;
            }
            (_, Kind::Union(branches)) => {
                let at = branch_for(written, reader, branches);
                let at = at.ok_or_else(|| mismatch(written, wanted))?;
                put_long(&mut self.output, at as i64);
                self.value(from, reader, branches[at], depth)?;
            }
            (Kind::Null, Kind::Null) => {}
            (Kind::Boolean, Kind::Boolean) => self.copy(1)?,
            (Kind::Float, Kind::Float) => self.copy(4)?,
            (Kind::Double, Kind::Double) => self.copy(8)?,
            (Kind::Fixed(size), Kind::Fixed(other)) if size == other => self.copy(*size)?,
            (Kind::Int, Kind::Int) | (Kind::Int | Kind::Long, Kind::Long) => {
                let number = self.long()?;
                put_long(&mut self.output, number);
            }
            (Kind::Int | Kind::Long, Kind::Float) => {
                let number = self.long()? as f32;
                self.output.extend(number.to_le_bytes());
            }
            (Kind::Int | Kind::Long, Kind::Double) => {
                let number = self.long()? as f64;
                self.output.extend(number.to_le_bytes());
            }
            (Kind::Float, Kind::Double) => {
                let number = f32::from_le_bytes(self.take(4)?.try_into().unwrap_or_default());
                self.output.extend(f64::from(number).to_le_bytes());
            }
            (Kind::Bytes | Kind::String, Kind::Bytes | Kind::String) => self.text()?,
            (
                Kind::Enum {
                    symbols: theirs, ..
                },
                Kind::Enum { symbols, default },
            ) => {
                let symbol = self.choice(theirs)?;
                let place = |symbol| symbols.iter().position(|it| it == symbol);
                let at = place(symbol).or_else(|| place(default.as_ref()?));
                let at = at.ok_or_else(|| format!("the symbol {symbol:?} is unknown"))?;
                put_long(&mut self.output, at as i64);
            }
            (Kind::Array(from), Kind::Array(to)) => {
                self.blocks(|it| it.value(*from, reader, *to, depth))?;
            }
            (Kind::Map(from), Kind::Map(to)) => {
                self.blocks(|it| it.text().and_then(|()| it.value(*from, reader, *to, depth)))?;
            }
            (Kind::Record(from), Kind::Record(to)) => self.record(from, reader, to, depth)?,
            _ => return Err(mismatch(written, wanted)),
        }
        Ok(())
    }

    fn record(
        &mut self,
        written: &[Field],
        reader: &Types,
        wanted: &[Field],
        depth: usize,
    ) -> Result<(), Error> {
        let (start, mut places) = (self.output.len(), vec![None; wanted.len()]);
        for (at, field) in written.iter().enumerate() {
            let is_named = |it: &Field| it.name == field.name;
            let place = (wanted.get(at).is_some_and(is_named).then_some(at))
                .or_else(|| wanted.iter().position(is_named))
                .or_else(|| {
                    let by_alias = |it: &Field| it.aliases.contains(&field.name);
                    wanted
                        .iter()
                        .position(by_alias)
                        .filter(|at| places[*at].is_none())
                });
            // A field that is not wanted is rewritten as itself, and then left out.
            let (types, to) = match place {
                Some(place) => (reader, wanted[place].index),
                None => (self.writer, field.index),
            };
            let from = self.output.len() - start;
            (self.value(field.index, types, to, depth)).map_err(|it| it.within(field))?;
            if let Some(place) = place {
                places[place] = Some(from..self.output.len() - start);
            }
        }
        let values = self.output.split_off(start);
        for (field, place) in wanted.iter().zip(places) {
            let missing = |text: &str| Error::from(text).within(field);
            match (place, &field.default) {
                (Some(place), _) => self.output.extend_from_slice(&values[place]),
                (_, Some(json)) => put_default(&mut self.output, reader, field.index, json, depth)
                    .ok_or_else(|| missing("its default does not have its type"))?,
                _ => {
                    return Err(missing(
                        "the writer's schema lacks it, and it has no default",
                    ));
                }
            }
        }
        Ok(())
    }

    /// The items of an array or a map.
    fn blocks(&mut self, item: impl Fn(&mut Self) -> Result<(), Error>) -> Result<(), Error> {
        loop {
            let count = self.long()?;
            if count < 0 {
                // The block's size in bytes.
                self.long()?;
            }
            put_long(&mut self.output, count.saturating_abs());
            if count == 0 {
                return Ok(());
            }
            (0..count.unsigned_abs()).try_for_each(|_| item(self))?;
        }
    }

    fn choice<'b, T>(&mut self, choices: &'b [T]) -> Result<&'b T, Error> {
        let choice = usize::try_from(self.long()?)
            .ok()
            .and_then(|at| choices.get(at));
        choice.ok_or_else(|| "it names a branch or a symbol that its schema lacks".into())
    }

    fn text(&mut self) -> Result<(), Error> {
        let size = self.long()?;
        put_long(&mut self.output, size);
        self.copy(usize::try_from(size).map_err(|_| "a length is negative")?)
    }

    fn copy(&mut self, size: usize) -> Result<(), Error> {
        let bytes = self.take(size)?;
        self.output.extend_from_slice(bytes);
        Ok(())
    }

    fn take(&mut self, size: usize) -> Result<&'a [u8], Error> {
        let taken = self.input.split_off(..size);
        taken.ok_or_else(|| "the body is shorter than its schema says".into())
    }

    fn long(&mut self) -> Result<i64, Error> {
        let mut zigzag = 0_u64;
        for shift in (0..64).step_by(7) {
            let byte = self.take(1)?[0];
            zigzag |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
            }
        }
        Err("a number is too long".into())
    }
}

fn mismatch(written: &Type, wanted: &Type) -> Error {
    let (written, wanted) = (written.kind.name(), wanted.kind.name());
    format!("the writer's {written} cannot be read as this {wanted}").into()
}

/// The branch of the reader's union that fits best.
fn branch_for(written: &Type, reader: &Types, branches: &[usize]) -> Option<usize> {
    fn short(name: &str) -> &str {
        name.rsplit('.').next().unwrap_or(name)
    }
    let is_optional = || {
        let others = branches.iter().map(|it| &reader.0[*it].kind);
        others.filter(|it| !matches!(it, Kind::Null)).count() == 1
    };
    let name = written.names.first().map(|it| short(it));
    let distance = |wanted: &Type| match (&written.kind, &wanted.kind) {
        (one, other) if one.name() == other.name() => match () {
            () if written.names.first() == wanted.names.first() => Some(0),
            () if wanted.names.iter().any(|it| Some(short(it)) == name) => Some(1),
            // As outside a union, a name need not match where there is no choice.
            () => is_optional().then_some(2),
        },
        (Kind::Int, Kind::Long)
        | (Kind::Int | Kind::Long, Kind::Float)
        | (Kind::Int | Kind::Long | Kind::Float, Kind::Double)
        | (Kind::Bytes | Kind::String, Kind::Bytes | Kind::String) => Some(2),
        _ => None,
    };
    let fits = branches.iter().enumerate();
    let fits = fits.filter_map(|(at, it)| Some((distance(&reader.0[*it])?, at)));
    fits.min().map(|(_, at)| at)
}

fn put_long(out: &mut Vec<u8>, number: i64) {
    let mut zigzag = ((number << 1) ^ (number >> 63)) as u64;
    while zigzag >= 0x80 {
        out.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    out.push(zigzag as u8);
}

fn put_text(out: &mut Vec<u8>, bytes: &[u8]) {
    put_long(out, bytes.len() as i64);
    out.extend_from_slice(bytes);
}

/// Writes a field's default, if it has the type at `index`.
fn put_default(
    out: &mut Vec<u8>,
    types: &Types,
    index: usize,
    json: &Value,
    depth: usize,
) -> Option<()> {
    let depth = (depth < MAX_DEPTH).then_some(depth + 1)?;
    // Each character stands for one byte.
    let bytes = || -> Option<Vec<u8>> {
        json.as_str()?
            .chars()
            .map(|it| it.try_into().ok())
            .collect()
    };
    match &types.0[index].kind {
        Kind::Null => json.as_null()?,
        Kind::Boolean => out.push(json.as_bool()?.into()),
        Kind::Int | Kind::Long => put_long(out, json.as_i64()?),
        Kind::Float => out.extend((json.as_f64()? as f32).to_le_bytes()),
        Kind::Double => out.extend(json.as_f64()?.to_le_bytes()),
        Kind::String => put_text(out, json.as_str()?.as_bytes()),
        Kind::Bytes => put_text(out, &bytes()?),
        Kind::Fixed(size) => out.extend(bytes().filter(|it| it.len() == *size)?),
        Kind::Enum { symbols, .. } => {
            put_long(out, symbols.iter().position(|it| json == it)? as i64)
        }
        Kind::Array(index) => {
            for item in json.as_array()? {
                put_long(out, 1);
                put_default(out, types, *index, item, depth)?;
            }
            put_long(out, 0);
        }
        Kind::Map(index) => {
            for (key, item) in json.as_object()? {
                put_long(out, 1);
                put_text(out, key.as_bytes());
                put_default(out, types, *index, item, depth)?;
            }
            put_long(out, 0);
        }
        Kind::Union(branches) => {
            let start = out.len();
            branches.iter().zip(0..).find_map(|(index, at)| {
                out.truncate(start);
                put_long(out, at);
                put_default(out, types, *index, json, depth)
            })?;
        }
        Kind::Record(fields) => {
            for field in fields {
                let json = json
                    .as_object()?
                    .get(&field.name)
                    .or(field.default.as_ref())?;
                put_default(out, types, field.index, json, depth)?;
            }
        }
    }
    Some(())
}
