//! Picks ids out of a JSON document in one pass, without building the document.

use std::fmt::{self, Display};

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use smallvec::SmallVec;

use super::{Ids, extractor::Found, text::Place};
use crate::{Cause, Key, Refusal};

/// In place of an object with such a member, `serde_json::Value` reads the document in its string.
const UNWRAPPED_BY_SERDE_JSON: &str = "$serde_json::private::";

/// The way from the top of a document to its ids.
pub(super) struct Path(Vec<Step>);

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Member(&'static str),
    EachElement,
}

impl Path {
    #[track_caller]
    pub fn parse(path: &'static str) -> Self {
        let mut steps = Vec::new();
        for part in path.split('.') {
            let name = part.trim_end_matches("[]");
            let arrays = (part.len() - name.len()) / 2;
            if !(name.is_empty() && arrays > 0 && steps.is_empty()) {
                let is_name = !name.is_empty() && !name.contains(['[', ']']);
                assert!(is_name, "`{path}` is not a path such as `order.id` or `items[].id`");
                steps.push(Step::Member(name));
            }
            steps.extend(std::iter::repeat_n(Step::EachElement, arrays));
        }
        Self(steps)
    }

    pub fn has_array(&self) -> bool {
        self.0.contains(&Step::EachElement)
    }

    pub fn ending_in_array_if_none(mut self) -> Self {
        if !self.has_array() {
            self.0.push(Step::EachElement);
        }
        self
    }

    pub fn find<T: DeserializeOwned + Display>(&self, document: &[u8], place: &Place) -> Found {
        match self.walk::<T>(document, place) {
            Ok(ids) if ids.is_empty() => Err(place.missing()),
            Ok(ids) => Ids::all(ids),
            Err(refusal) if self.has_array() => Err(refusal),
            // A form's empty field is `""` whatever its type.
            Err(refusal) => match self.walk::<String>(document, place) {
                Ok(texts) if texts.iter().all(String::is_empty) => Err(place.missing()),
                Err(other) if other.cause() == Cause::KeyRepeated => Err(other),
                _ => Err(refusal),
            },
        }
    }

    fn walk<T: DeserializeOwned>(
        &self,
        document: &[u8],
        place: &Place,
    ) -> Result<SmallVec<T, 1>, Refusal> {
        let mut finds = Finds::<T> { ids: SmallVec::new(), repeated: false };
        let mut parser = serde_json::Deserializer::from_slice(document);
        let walk = Walk { steps: &self.0, in_array: false, finds: &mut finds };
        match walk.deserialize(&mut parser).and_then(|()| parser.end()) {
            Err(_) if finds.repeated => Err(place.repeated()),
            Err(error) => Err(place.invalid(error)),
            Ok(()) => Ok(finds.ids),
        }
    }
}

struct Finds<T> {
    ids: SmallVec<T, 1>,
    repeated: bool,
}

/// Follows the remaining steps into one value.
struct Walk<'a, T> {
    steps: &'a [Step],
    /// An element with no id is an error, or it would go unlocked beside the others.
    in_array: bool,
    finds: &'a mut Finds<T>,
}

impl<T> Walk<'_, T> {
    fn next_step(&mut self) -> Walk<'_, T> {
        let in_array = self.in_array || self.steps[0] == Step::EachElement;
        Walk { steps: &self.steps[1..], in_array, finds: self.finds }
    }

    fn absent<E: Error>(&self) -> Result<(), E> {
        if self.in_array { Err(E::custom("an element has no id")) } else { Ok(()) }
    }
}

impl<'de, T: Deserialize<'de>> DeserializeSeed<'de> for Walk<'_, T> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, value: D) -> Result<(), D::Error> {
        value.deserialize_option(self)
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for Walk<'_, T> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.steps.first() {
            Some(Step::Member(name)) => write!(f, "an object with `{name}`"),
            Some(Step::EachElement) => f.write_str("an array"),
            None => f.write_str("an id"),
        }
    }

    fn visit_none<E: Error>(self) -> Result<(), E> {
        self.absent()
    }

    fn visit_some<D: Deserializer<'de>>(self, value: D) -> Result<(), D::Error> {
        match self.steps.first() {
            // Not `deserialize_struct`, which would take an array in the object's place.
            Some(Step::Member(_)) => value.deserialize_map(self),
            Some(Step::EachElement) => value.deserialize_seq(self),
            None if self.finds.ids.len() == Key::MAX_SET_LEN => {
                Err(Error::custom(format_args!("more than {} ids", Key::MAX_SET_LEN)))
            }
            None => T::deserialize(value).map(|id| self.finds.ids.push(id)),
        }
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut object: A) -> Result<(), A::Error> {
        let mut seen = false;
        while let Some(wanted) = object.next_key_seed(self.steps[0])? {
            if !wanted {
                object.next_value::<IgnoredAny>()?;
            } else if seen {
                self.finds.repeated = true;
                return Err(Error::custom("repeated member"));
            } else {
                seen = true;
                object.next_value_seed(self.next_step())?;
            }
        }
        if seen { Ok(()) } else { self.absent() }
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut array: A) -> Result<(), A::Error> {
        while array.next_element_seed(self.next_step())?.is_some() {}
        Ok(())
    }
}

/// Reads a member's name, unescaped, and says whether it is this step's.
impl<'de> DeserializeSeed<'de> for Step {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, name: D) -> Result<bool, D::Error> {
        name.deserialize_str(self)
    }
}

impl Visitor<'_> for Step {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a member's name")
    }

    fn visit_str<E: Error>(self, name: &str) -> Result<bool, E> {
        if name.starts_with(UNWRAPPED_BY_SERDE_JSON) {
            return Err(E::custom("a member has a reserved name"));
        }
        Ok(matches!(self, Step::Member(wanted) if wanted == name))
    }
}
