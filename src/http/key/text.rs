//! Ids that come as text: parsed by the rules of axum's `Path`, `Query` and `Form`, whose own
//! deserializers for a single value are private.

use std::fmt::Display;

use serde::{
    Deserializer,
    de::{self, DeserializeOwned, IntoDeserializer, Visitor, value::Error},
    forward_to_deserialize_any,
};

use super::{Ids, extractor::Found};
use crate::{Cause, Refusal};

/// Where an id is looked for, in the words of a refusal.
pub(super) struct Place(String);

impl Place {
    pub fn new(kind: &str, name: impl Display) -> Self {
        Self(format!("{kind} `{name}`"))
    }

    pub fn only<T>(&self, mut values: impl Iterator<Item = T>) -> Result<T, Refusal> {
        match (values.next(), values.next()) {
            (Some(value), None) => Ok(value),
            (None, _) => Err(self.missing()),
            _ => Err(self.repeated()),
        }
    }

    pub fn parse<T: DeserializeOwned + Display>(&self, text: &str) -> Found {
        let unparsable = |error| if text.is_empty() { self.missing() } else { self.invalid(error) };
        T::deserialize(Text(text)).map(Ids::one).map_err(unparsable)
    }

    /// Finds and parses the field called `name` in a query or a form.
    pub fn parse_field<T: DeserializeOwned + Display>(&self, encoded: &[u8], name: &str) -> Found {
        let fields = form_urlencoded::parse(encoded).filter(|(field, _)| field == name);
        self.parse::<T>(&self.only(fields)?.1)
    }

    pub fn missing(&self) -> Refusal {
        Refusal::new(Cause::KeyMissing, format!("the {} is missing", self.0))
    }

    pub fn repeated(&self) -> Refusal {
        Refusal::new(Cause::KeyRepeated, format!("the {} is given more than once", self.0))
    }

    pub fn invalid(&self, why: impl Display) -> Refusal {
        Refusal::new(Cause::KeyInvalid, format!("the {} is not valid: {why}", self.0))
    }
}

struct Text<'de>(&'de str);

macro_rules! parse_from_str {
    ($($deserialize:ident => $visit:ident,)*) => {$(
        fn $deserialize<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            visitor.$visit(self.0.parse().map_err(de::Error::custom)?)
        }
    )*};
}

impl<'de> Deserializer<'de> for Text<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_borrowed_str(self.0)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _name: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &str,
        _variants: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_enum(self.0.into_deserializer())
    }

    parse_from_str! {
        deserialize_bool => visit_bool,
        deserialize_i8 => visit_i8,
        deserialize_i16 => visit_i16,
        deserialize_i32 => visit_i32,
        deserialize_i64 => visit_i64,
        deserialize_i128 => visit_i128,
        deserialize_u8 => visit_u8,
        deserialize_u16 => visit_u16,
        deserialize_u32 => visit_u32,
        deserialize_u64 => visit_u64,
        deserialize_u128 => visit_u128,
        deserialize_f32 => visit_f32,
        deserialize_f64 => visit_f64,
    }

    forward_to_deserialize_any! {
        char str string bytes byte_buf unit unit_struct seq tuple tuple_struct map struct
        identifier ignored_any
    }
}
