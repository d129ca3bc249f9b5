//! Fills a type from a document, by the rules of the Go library that reads its format upstream.
//!
//! The decoder is compiled anew for each of the hundreds of types in a pod. So it keeps the path and the unknown fields
//! itself, with as little generic code as it can: serde_path_to_error and serde_ignored would add a megabyte.

use std::collections::BTreeMap;

use serde::de::value::StrDeserializer;
use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, Error as _, Expected, MapAccess, SeqAccess, Unexpected, Visitor,
};
use serde_json::Value;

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
        let mut context = Context { dialect, path: String::new(), unknown: Vec::new(), note };
        match T::deserialize(Decoder { node: self, context: &mut context }) {
            Ok(value) => Ok(Decoded { value, unknown: context.unknown, repeated }),
            Err(Error(cause)) => Err(FieldError { field: context.path, cause: cause.into() }),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Error(Box<str>);

impl serde::de::Error for Error {
    fn custom<T: std::fmt::Display>(cause: T) -> Self {
        Self(cause.to_string().into())
    }
}

struct Context<'n> {
    dialect: Dialect,
    /// The field that is being decoded. An error leaves it as it is.
    path: String,
    unknown: Vec<String>,
    note: &'n mut dyn FnMut(&str),
}

struct Decoder<'a, 'n> {
    node: Node,
    context: &'a mut Context<'n>,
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

/// The entries of a map or the items of a list, each with what it adds to the path.
struct Children<'a, 'n> {
    rest: std::vec::IntoIter<(String, Node)>,
    is_list: bool,
    current: Option<(String, Node)>,
    /// The length of the parent's path.
    parent: usize,
    context: &'a mut Context<'n>,
}

impl<'n> Children<'_, 'n> {
    /// Goes to the next child, and returns its key.
    fn advance(&mut self) -> Option<&str> {
        let path = &mut self.context.path;
        path.truncate(self.parent);
        self.current = self.rest.next();
        let (key, _) = self.current.as_ref()?;
        path.extend([if self.is_list || self.parent == 0 { "" } else { "." }, shortened(key)]);
        Some(key)
    }

    fn decoder(&mut self) -> Decoder<'_, 'n> {
        let node = self.current.take().map_or_else(|| Value::Null.into(), |(_, node)| node);
        Decoder { node, context: self.context }
    }
}

impl<'de> MapAccess<'de> for Children<'_, '_> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, Error> {
        let Some(key) = self.advance() else { return Ok(None) };
        seed.deserialize(StrDeserializer::new(key)).map(Some)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Error> {
        seed.deserialize(self.decoder())
    }
}

impl<'de> SeqAccess<'de> for Children<'_, '_> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>, Error> {
        if self.advance().is_none() {
            return Ok(None);
        }
        seed.deserialize(self.decoder()).map(Some)
    }
}

impl<'a, 'n> Decoder<'a, 'n> {
    fn children(context: &'a mut Context<'n>, all: Vec<(String, Node)>, is_list: bool) -> Children<'a, 'n> {
        Children { rest: all.into_iter(), is_list, current: None, parent: context.path.len(), context }
    }

    fn mismatch(&self, wanted: &dyn Expected) -> Error {
        let found = match &self.node.content {
            Content::Scalar(Value::String(text)) => Unexpected::Str(shortened(text)),
            Content::Scalar(Value::Bool(value)) => Unexpected::Bool(*value),
            Content::Scalar(_) => Unexpected::Other("number"),
            Content::List(_) => Unexpected::Seq,
            Content::Map(_) => Unexpected::Map,
        };
        Error::invalid_type(found, wanted)
    }

    fn into_entries(self, fields: &[&str], wanted: &dyn Expected) -> Result<Children<'a, 'n>, Error> {
        let entries = match self.node.content {
            Content::Scalar(Value::Null) => BTreeMap::new(),
            Content::Map(written) => self.context.dialect.entries(written, fields),
            _ => return Err(self.mismatch(wanted)),
        };
        Ok(Self::children(self.context, entries.into_iter().collect(), false))
    }

    fn into_items(self, wanted: &dyn Expected) -> Result<Children<'a, 'n>, Error> {
        let items = match self.node.content {
            Content::Scalar(Value::Null) => Vec::new(),
            Content::List(items) => items.into_iter().enumerate().map(|(at, item)| (format!("[{at}]"), item)).collect(),
            _ => return Err(self.mismatch(wanted)),
        };
        Ok(Self::children(self.context, items, true))
    }

    fn into_text(self, wanted: &dyn Expected) -> Result<String, Error> {
        match self.node.content {
            Content::Scalar(Value::Null) => Ok(String::new()),
            Content::Scalar(Value::String(text)) => Ok(text),
            Content::Scalar(value) => {
                let written = self.node.spelling.map_or_else(|| value.to_string(), String::from);
                match self.context.dialect {
                    Dialect::GoYaml => Ok(written),
                    Dialect::YamlAsJson => Ok(value.to_string()),
                    _ => Err(Error::custom(format!("expected text, found {written}; put it in quotes"))),
                }
            }
            _ => Err(self.mismatch(wanted)),
        }
    }

    fn note_unknown(self) {
        let Context { path, unknown, note, .. } = self.context;
        note(path);
        if unknown.len() < MOST_NAMED {
            unknown.push(path.clone());
        }
    }
}

macro_rules! zero_if_null {
    ($visit:ident($zero:expr) => $($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            if self.node.is_null() { visitor.$visit($zero) } else { self.deserialize_any(visitor) }
        }
    )*};
}

impl<'de> Deserializer<'de> for Decoder<'_, '_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.node.content {
            Content::Scalar(Value::Bool(value)) => visitor.visit_bool(value),
            Content::Scalar(Value::Number(number)) => match (number.as_u64(), number.as_i64()) {
                (Some(number), _) => visitor.visit_u64(number),
                (_, Some(number)) => visitor.visit_i64(number),
                _ => visitor.visit_f64(number.as_f64().unwrap_or_default()),
            },
            Content::Scalar(Value::String(text)) => visitor.visit_string(text),
            Content::Scalar(_) => visitor.visit_unit(),
            Content::List(_) => self.deserialize_seq(visitor),
            Content::Map(_) => self.deserialize_map(visitor),
        }
    }

    zero_if_null!(visit_bool(false) => deserialize_bool);
    zero_if_null!(visit_u64(0) => deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_f32);
    zero_if_null!(visit_u64(0) => deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_f64);

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_string(visitor)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let text = self.into_text(&visitor)?;
        visitor.visit_string(text)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.node.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let items = self.into_items(&visitor)?;
        visitor.visit_seq(items)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_struct("", &[], visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, fields: &[&str], visitor: V) -> Result<V::Value, Error> {
        let entries = self.into_entries(fields, &visitor)?;
        visitor.visit_map(entries)
    }

    /// Go has no enum but a choice of texts.
    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Error> {
        let name = self.into_text(&visitor)?;
        visitor.visit_enum(StrDeserializer::new(&name))
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.note_unknown();
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any!(char bytes byte_buf unit unit_struct tuple tuple_struct identifier);
}
