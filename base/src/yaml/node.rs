//! A document as it is written, before any type is asked of it.

use std::collections::BTreeSet;
use std::fmt;
use std::marker::PhantomData;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::Spanned;

#[derive(Clone, Debug)]
pub struct Node {
    pub(super) content: Content<Node>,
    /// Zero if the node is not from YAML.
    line: u64,
    /// How YAML spelt a number or a boolean, such as `0644` or `yes`.
    pub(super) spelling: Option<Box<str>>,
}

#[derive(Clone, Debug)]
pub(super) enum Content<T> {
    /// Never an array or an object.
    Scalar(Value),
    List(Vec<T>),
    /// In the order of the file, with repeated keys.
    Map(Vec<(String, T)>),
}

impl<T> Content<T> {
    fn map(self, convert: impl Fn(T) -> Node) -> Content<Node> {
        match self {
            Self::Scalar(value) => Content::Scalar(value),
            Self::List(items) => Content::List(items.into_iter().map(convert).collect()),
            Self::Map(entries) => Content::Map(entries.into_iter().map(|(key, value)| (key, convert(value))).collect()),
        }
    }
}

impl Node {
    fn plain(content: Content<Self>) -> Self {
        Self { content, line: 0, spelling: None }
    }

    pub(super) fn of_yaml(Spanned { value, referenced, defined, .. }: Spanned<FromYaml>, text: &str) -> Self {
        let mut content = value.0.map(|child| Self::of_yaml(child, text));
        let mut spelling = None;
        if let Content::Scalar(value @ (Value::Number(_) | Value::Bool(_))) = &mut content {
            let span = defined.span().byte_offset().zip(defined.span().byte_len());
            spelling = span.and_then(|(start, length)| text.get(start as usize..(start + length) as usize));
            // On its way through Go's JSON, 1.0 becomes 1.
            if let Some(whole) = value.as_f64().filter(|n| value.is_f64() && n.fract() == 0.0 && n.abs() < 1e18) {
                *value = (whole as i64).into();
            }
        }
        Self { content, line: referenced.line(), spelling: spelling.map(Into::into) }
    }

    pub fn is_null(&self) -> bool {
        matches!(self.content, Content::Scalar(Value::Null))
    }

    /// Of a repeated key the last counts.
    pub fn into_value(self) -> Value {
        match self.content {
            Content::Scalar(value) => value,
            Content::List(items) => items.into_iter().map(Self::into_value).collect(),
            Content::Map(entries) => entries.into_iter().map(|(key, value)| (key, value.into_value())).collect(),
        }
    }

    /// The line of a field such as `spec.containers[0].name`, or of as much of it as is there.
    pub fn line_of(&self, field: &str) -> u64 {
        let mut node = self;
        for part in field.split(['.', '[', ']']).filter(|part| !part.is_empty()) {
            let child = match &node.content {
                Content::Scalar(_) => None,
                Content::List(items) => part.parse().ok().and_then(|at: usize| items.get(at)),
                Content::Map(entries) => entries.iter().rfind(|(key, _)| key == part).map(|(_, value)| value),
            };
            let Some(child) = child else { break };
            node = child;
        }
        node.line
    }

    /// The fields that are written more than once in one map.
    pub fn repeated_keys(&self) -> Vec<String> {
        let mut found = BTreeSet::new();
        self.find_repeated(&mut String::new(), &mut found);
        found.into_iter().collect()
    }

    fn find_repeated(&self, path: &mut String, found: &mut BTreeSet<String>) {
        let length = path.len();
        match &self.content {
            Content::Scalar(_) => {}
            Content::List(items) => {
                for (at, item) in items.iter().enumerate() {
                    *path += &format!("[{at}]");
                    item.find_repeated(path, found);
                    path.truncate(length);
                }
            }
            Content::Map(entries) => {
                let mut keys = BTreeSet::new();
                for (key, value) in entries {
                    path.extend([if length == 0 { "" } else { "." }, shortened(key)]);
                    if !keys.insert(key) && found.len() < MOST_NAMED {
                        found.insert(path.clone());
                    }
                    value.find_repeated(path, found);
                    path.truncate(length);
                }
            }
        }
    }
}

/// No more fields than this are named in warnings, so that a file of nonsense fills neither memory nor the log.
pub(super) const MOST_NAMED: usize = 100;

pub(super) fn shortened(key: &str) -> &str {
    &key[..key.floor_char_boundary(317)]
}

impl From<Value> for Node {
    fn from(value: Value) -> Self {
        let content = match value {
            Value::Array(items) => Content::List(items),
            Value::Object(entries) => Content::Map(entries.into_iter().collect()),
            scalar => Content::Scalar(scalar),
        };
        Self::plain(content.map(Self::from))
    }
}

pub(super) struct FromYaml(Content<Spanned<FromYaml>>);

impl<'de> Deserialize<'de> for FromYaml {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyContent(PhantomData)).map(Self)
    }
}

pub(super) struct FromJson(pub Node);

impl<'de> Deserialize<'de> for FromJson {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let content = deserializer.deserialize_any(AnyContent::<Self>(PhantomData))?;
        Ok(Self(Node::plain(content.map(|child| child.0))))
    }
}

struct AnyContent<T>(PhantomData<T>);

macro_rules! scalars {
    ($($visit:ident($kind:ty))*) => {
        $(fn $visit<E>(self, value: $kind) -> Result<Content<T>, E> { Ok(Content::Scalar(value.into())) })*
    };
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for AnyContent<T> {
    type Value = Content<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any value")
    }

    scalars!(visit_bool(bool) visit_i64(i64) visit_u64(u64) visit_f64(f64) visit_str(&str));

    fn visit_unit<E>(self) -> Result<Content<T>, E> {
        Ok(Content::Scalar(Value::Null))
    }

    fn visit_none<E>(self) -> Result<Content<T>, E> {
        Ok(Content::Scalar(Value::Null))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Content<T>, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Content::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Content<T>, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>().map(Content::Map)
    }
}
