//! Fills a type from a document, by the rules of the Go library that reads its format upstream.

use std::collections::BTreeMap;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, Error as _, IntoDeserializer, Visitor};
use serde_json::{Error, Value};

use super::node::{Content, MOST_NAMED, Node, shortened};

/// In each of them a null is the default: of a field, and of an item in a list or a map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Manifests and the kubelet's files. A number is no text, and the last of a repeated key replaces the others.
    Kubernetes,
    /// `gopkg.in/yaml.v2`, for registries.yaml. A number is text as it is written, and repeated fields merge.
    GoYaml,
    /// `encoding/json`, for images and CNI. A field's name may be in any case, and repeated fields merge.
    GoJson,
    /// `sigs.k8s.io/yaml`, for CDI. A field's name may be in any case, and a number is text in its shortest form.
    YamlAsJson,
}

pub struct Decoded<T> {
    pub value: T,
    /// The fields that `T` does not have, such as `spec.containers[0].colour`.
    pub unknown: Vec<String>,
    pub repeated: Vec<String>,
}

impl<T> Decoded<T> {
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let unknown = self.unknown.iter().map(|field| format!("unknown field {field:?}"));
        unknown.chain(self.repeated.iter().map(|field| format!("field {field:?} is written more than once")))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{field}{}{cause}", if field.is_empty() { "" } else { ": " })]
pub struct FieldError {
    /// Empty for the document as a whole.
    pub field: String,
    pub cause: String,
}

impl Node {
    pub fn decode<T: DeserializeOwned>(self, dialect: Dialect) -> Result<Decoded<T>, FieldError> {
        self.decode_noting(dialect, &mut |_| {})
    }

    /// Like [`Node::decode`], and tells of every unknown field, however many there are.
    pub fn decode_noting<T: DeserializeOwned>(
        self,
        dialect: Dialect,
        note: &mut dyn FnMut(&str),
    ) -> Result<Decoded<T>, FieldError> {
        let repeated = self.repeated_keys();
        let mut unknown = Vec::new();
        let mut ignored = |path: serde_ignored::Path| {
            let field = spelled(&path);
            note(&field);
            if unknown.len() < MOST_NAMED {
                unknown.push(field);
            }
        };
        let decoder = serde_ignored::Deserializer::new(Decoder { node: self, dialect }, &mut ignored);
        let value = serde_path_to_error::deserialize(decoder).map_err(|error| FieldError {
            field: error.path().iter().next().map(|_| error.path().to_string()).unwrap_or_default(),
            cause: error.inner().to_string(),
        })?;
        Ok(Decoded { value, unknown, repeated })
    }
}

fn spelled(path: &serde_ignored::Path) -> String {
    use serde_ignored::Path;
    match path {
        Path::Root => String::new(),
        Path::Seq { parent, index } => format!("{}[{index}]", spelled(parent)),
        Path::Map { parent, key } => {
            format!("{}.{}", spelled(parent), shortened(key)).trim_start_matches('.').to_owned()
        }
        Path::Some { parent } | Path::NewtypeStruct { parent } | Path::NewtypeVariant { parent } => spelled(parent),
    }
}

struct Decoder {
    node: Node,
    dialect: Dialect,
}

impl IntoDeserializer<'_, Error> for Decoder {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl Dialect {
    /// The entries of a map, or of a struct that has `fields`, with each key once.
    fn entries(self, written: Vec<(String, Node)>, fields: &[&str]) -> BTreeMap<String, Node> {
        let any_case = matches!(self, Self::GoJson | Self::YamlAsJson);
        let merges = matches!(self, Self::GoJson | Self::GoYaml);
        let mut entries = BTreeMap::<String, Node>::new();
        for (key, node) in written {
            let loose = || {
                let folded = key.to_uppercase().to_lowercase();
                fields.iter().find(|field| field.eq_ignore_ascii_case(&folded))
            };
            let exact = fields.iter().find(|field| **field == key);
            let Some(field) = exact.or_else(|| any_case.then(loose)?) else {
                entries.insert(key, node);
                continue;
            };
            match (entries.get_mut(*field).map(|earlier| &mut earlier.content), node) {
                (_, node) if node.is_null() && merges => {}
                (_, node) if node.is_null() => drop(entries.remove(*field)),
                (Some(Content::Map(earlier)), Node { content: Content::Map(more), .. }) if merges => {
                    earlier.extend(more)
                }
                (_, node) => drop(entries.insert((*field).to_owned(), node)),
            }
        }
        entries
    }
}

impl Decoder {
    /// A null reads as `zero`.
    fn or<'de, V: Visitor<'de>>(self, zero: impl Into<Value>, visitor: V) -> Result<V::Value, Error> {
        let node = if self.node.is_null() { Node::from(zero.into()) } else { self.node };
        Self { node, ..self }.visit(&[], visitor)
    }

    fn visit<'de, V: Visitor<'de>>(self, fields: &[&str], visitor: V) -> Result<V::Value, Error> {
        let dialect = self.dialect;
        match self.node.content {
            Content::Scalar(Value::Bool(value)) => visitor.visit_bool(value),
            Content::Scalar(Value::Number(number)) => number.deserialize_any(visitor),
            Content::Scalar(Value::String(text)) => visitor.visit_string(text),
            Content::Scalar(_) => visitor.visit_unit(),
            Content::List(items) => {
                SeqDeserializer::new(items.into_iter().map(|node| Self { node, dialect })).deserialize_any(visitor)
            }
            Content::Map(written) => {
                let entries = dialect.entries(written, fields).into_iter();
                MapDeserializer::new(entries.map(|(key, node)| (key, Self { node, dialect }))).deserialize_any(visitor)
            }
        }
    }
}

macro_rules! or_zero {
    ($zero:expr => $($method:ident)*) => {
        $(fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> { self.or($zero, visitor) })*
    };
}

impl<'de> Deserializer<'de> for Decoder {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.visit(&[], visitor)
    }

    or_zero!(false => deserialize_bool);
    or_zero!(0 => deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_f32 deserialize_f64);
    or_zero!(0 => deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);
    or_zero!(Value::Array(Vec::new()) => deserialize_seq);
    or_zero!(serde_json::Map::new() => deserialize_map);

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_string(visitor)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let Content::Scalar(value @ (Value::Number(_) | Value::Bool(_))) = &self.node.content else {
            return self.or("", visitor);
        };
        let written = self.node.spelling.as_deref().map_or_else(|| value.to_string(), str::to_owned);
        match self.dialect {
            Dialect::GoYaml => visitor.visit_string(written),
            Dialect::YamlAsJson => visitor.visit_string(value.to_string()),
            _ => Err(Error::custom(format!("expected text, found {written}; put it in quotes"))),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.node.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.node.content {
            Content::Scalar(Value::Null) => self.deserialize_map(visitor),
            // serde would take a list for the fields in their order.
            Content::List(_) => Err(Error::custom("expected a map, found a list")),
            _ => self.visit(fields, visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.node.into_value().deserialize_enum(name, variants, visitor)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any!(char bytes byte_buf unit unit_struct tuple tuple_struct identifier);
}
