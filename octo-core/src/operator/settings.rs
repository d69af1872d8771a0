//! Reads an operator's keys, whose scalars are all text, into the operator's own type.

use std::cell::Cell;

use serde::de::value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, Error as _, IntoDeserializer, Visitor};
use serde_json::Value as Json;

use crate::model::Map;
use crate::{Error, Result};

/// An operator's keys as its own type.
pub(crate) fn settings_from<T: DeserializeOwned>(keys: &Map<Json>) -> Result<T> {
    let current = Cell::new(None);
    let entries = keys.iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.as_str(), Lenient(value)));
    let mut entries = entries.fuse();
    let entries = std::iter::from_fn(|| {
        let entry = entries.next();
        current.set(entry.as_ref().map(|(key, _)| *key));
        entry
    });
    T::deserialize(MapDeserializer::new(entries)).map_err(|Fault(error)| match current.get() {
        Some(key) => error.context(format!("`octoctl.{key}`")).about_key(key),
        None => error,
    })
}

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Fault(Error);

impl serde::de::Error for Fault {
    fn custom<T: std::fmt::Display>(message: T) -> Self {
        Self(Error::config(crate::deferred::masked(&message.to_string())))
    }

    /// The value is not quoted, since it may be a token.
    fn invalid_type(_: serde::de::Unexpected<'_>, expected: &dyn serde::de::Expected) -> Self {
        Self::custom(format!("it must be {expected}"))
    }

    fn unknown_field(field: &str, expected: &'static [&'static str]) -> Self {
        let hint = crate::text::suggest(field, expected.iter().copied());
        Self(Error::config(format!("the operator has no key `{field}`")).with_hint(hint))
    }
}

/// A value that reads as a number or a boolean where one is asked for.
struct Lenient<'a>(&'a Json);

impl<'de> IntoDeserializer<'de, Fault> for Lenient<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

fn entries(
    fields: &serde_json::Map<String, Json>,
) -> MapDeserializer<'_, impl Iterator<Item = (&str, Lenient<'_>)>, Fault> {
    MapDeserializer::new(fields.iter().map(|(key, value)| (key.as_str(), Lenient(value))))
}

macro_rules! from_text {
    ($($method:ident)* => $visit:ident, $parse:expr) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
            match self.0.as_str().and_then($parse) {
                Some(value) => visitor.$visit(value),
                None => self.deserialize_any(visitor),
            }
        }
    )*};
}

impl<'de> Deserializer<'de> for Lenient<'de> {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self.0 {
            Json::String(text) => visitor.visit_borrowed_str(text),
            Json::Array(items) => visitor.visit_seq(SeqDeserializer::new(items.iter().map(Lenient))),
            Json::Object(fields) => visitor.visit_map(entries(fields)),
            other => other.deserialize_any(visitor).map_err(Fault::custom),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Fault> {
        match self.0 {
            Json::String(word) => visitor.visit_enum(word.as_str().into_deserializer()),
            Json::Object(fields) => visitor.visit_enum(MapAccessDeserializer::new(entries(fields))),
            _ => self.deserialize_any(visitor),
        }
    }

    from_text!(deserialize_bool => visit_bool, crate::text::boolean);
    from_text!(deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 => visit_i64, |text| text.parse().ok());
    from_text!(deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 => visit_u64, |text| text.parse().ok());
    from_text!(deserialize_f32 deserialize_f64 => visit_f64, |text| text.parse().ok());

    serde::forward_to_deserialize_any! {
        char str string bytes byte_buf unit unit_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}
