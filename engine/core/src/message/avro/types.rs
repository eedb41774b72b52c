//! An Avro schema, reduced to what resolution needs.
//!
//! Names and defaults are not checked. Pulsar's registry does not check them either, and schemas
//! that Java derives from classes break the rules for both.

use std::collections::HashMap;

use serde_json::Value;

/// The types of one schema, which refer to each other by index. The first is the root.
pub(super) struct Types(pub(super) Vec<Type>);

#[derive(Default)]
pub(super) struct Type {
    pub(super) kind: Kind,
    /// Its full name and then its aliases, if it is a named type.
    pub(super) names: Vec<String>,
    /// What its numbers or bytes stand for, such as `timestamp-millis`.
    pub(super) logical: Option<String>,
}

#[derive(Default)]
pub(super) enum Kind {
    #[default]
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    Bytes,
    String,
    Fixed(usize),
    Enum {
        symbols: Vec<String>,
        default: Option<String>,
    },
    Array(usize),
    Map(usize),
    Union(Vec<usize>),
    Record(Vec<Field>),
}

pub(super) struct Field {
    pub(super) name: String,
    pub(super) aliases: Vec<String>,
    pub(super) index: usize,
    pub(super) default: Option<Value>,
}

impl Kind {
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Boolean => "boolean",
            Self::Int => "int",
            Self::Long => "long",
            Self::Float => "float",
            Self::Double => "double",
            Self::Bytes => "bytes",
            Self::String => "string",
            Self::Fixed(_) => "fixed",
            Self::Enum { .. } => "enum",
            Self::Array(_) => "array",
            Self::Map(_) => "map",
            Self::Union(_) => "union",
            Self::Record(_) => "record",
        }
    }

    fn primitive(name: &str) -> Option<Self> {
        use Kind::{Boolean, Bytes, Double, Float, Int, Long, Null, String};
        let all = [Null, Boolean, Int, Long, Float, Double, Bytes, String];
        all.into_iter().find(|it| it.name() == name)
    }
}

impl Types {
    pub(super) fn parse(definition: &[u8]) -> Result<Self, String> {
        let json = serde_json::from_slice(definition).map_err(|error| error.to_string())?;
        let mut parser = Parser::default();
        parser.add(&json, "")?;
        Ok(Self(parser.types))
    }
}

#[derive(Default)]
struct Parser {
    types: Vec<Type>,
    by_name: HashMap<String, usize>,
}

impl Parser {
    fn add(&mut self, json: &Value, namespace: &str) -> Result<usize, String> {
        let index = self.types.len();
        let name = match (json, &json["type"]) {
            (Value::Array(_), _) => "union",
            (Value::String(name), _) | (_, Value::String(name)) => name,
            (_, Value::Null) => return Err("a type is missing".to_owned()),
            (_, inner) => return self.add(inner, namespace),
        };
        let is_complex = matches!(
            name,
            "record" | "error" | "enum" | "fixed" | "array" | "map"
        );
        let primitive = Kind::primitive(name);
        if primitive.is_none() && !json.is_array() && !(is_complex && json.is_object()) {
            let known = self.by_name.get(&full_name(name, namespace));
            let known = known.or(self.by_name.get(name)).copied();
            return known.ok_or_else(|| format!("the type {name:?} is not defined"));
        }

        let mut names = Vec::new();
        if let Some(own) = json["name"].as_str().filter(|_| is_complex) {
            let own = full_name(own, json["namespace"].as_str().unwrap_or(namespace));
            self.by_name.insert(own.clone(), index);
            names.push(own);
            names.extend(texts(&json["aliases"]));
        }
        let own = names
            .first()
            .map(|it| it.rsplit_once('.').unwrap_or_default().0);
        let namespace = own.unwrap_or(namespace);
        // Its place is taken first, since its parts may refer to it.
        self.types.push(Type::default());
        let kind = match primitive {
            Some(kind) => kind,
            None => self.complex(name, json, namespace)?,
        };
        let logical = json["logicalType"].as_str().map(|name| match name {
            "decimal" => format!("decimal of scale {}", json["scale"].as_u64().unwrap_or(0)),
            _ => name.to_owned(),
        });
        self.types[index] = Type {
            kind,
            names,
            logical,
        };
        Ok(index)
    }

    fn complex(&mut self, name: &str, json: &Value, namespace: &str) -> Result<Kind, String> {
        Ok(match name {
            "array" => Kind::Array(self.add(&json["items"], namespace)?),
            "map" => Kind::Map(self.add(&json["values"], namespace)?),
            "fixed" => Kind::Fixed(json["size"].as_u64().ok_or("a fixed has no size")? as usize),
            "enum" => Kind::Enum {
                symbols: texts(&json["symbols"]),
                default: json["default"].as_str().map(str::to_owned),
            },
            "union" => {
                let branches = items(json).iter().map(|it| self.add(it, namespace));
                Kind::Union(branches.collect::<Result<_, _>>()?)
            }
            _ => {
                let fields = items(&json["fields"]).iter().map(|it| {
                    Ok(Field {
                        name: it["name"].as_str().ok_or("a field has no name")?.to_owned(),
                        aliases: texts(&it["aliases"]),
                        index: self.add(&it["type"], namespace)?,
                        default: it.get("default").cloned(),
                    })
                });
                Kind::Record(fields.collect::<Result<_, String>>()?)
            }
        })
    }
}

fn full_name(name: &str, namespace: &str) -> String {
    match name.contains('.') || namespace.is_empty() {
        true => name.to_owned(),
        false => format!("{namespace}.{name}"),
    }
}

fn items(json: &Value) -> &[Value] {
    json.as_array().map_or(&[], Vec::as_slice)
}

fn texts(json: &Value) -> Vec<String> {
    let texts = items(json).iter().filter_map(Value::as_str);
    texts.map(str::to_owned).collect()
}
