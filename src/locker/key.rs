use std::fmt::{self, Display, Write};

use smol_str::{SmolStr, SmolStrBuilder, format_smolstr};

use super::Error;

/// The metric label of keys made from text, which may hold an id.
const UNNAMED: &str = "unnamed";

/// What is locked: a resource name and an id.
///
/// `Key::new("order", 7)`, `("order", 7)` and `"order:7"` are the same lock, stored as
/// `lock:order:7` under the default prefix. The resource name is the label in metrics, which is
/// why it is static. A key made from text is labelled `unnamed`: see [`Key::from_static`].
///
/// An id may have two or three parts, as the layer's [`and`](crate::key::Extractor::and) joins
/// them: `("seat", event, "B:12")`.
#[derive(Clone, Debug)]
pub struct Key {
    resource: &'static str,
    text: SmolStr,
    form: Form,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    ResourceAndId,
    Text,
    Exact,
}

impl Key {
    /// The longest id, in bytes.
    pub const MAX_ID_LEN: usize = 1024;
    /// The longest resource name, in bytes.
    pub const MAX_RESOURCE_LEN: usize = 128;
    /// The most distinct keys in one set.
    pub const MAX_SET_LEN: usize = 256;

    /// The key of `id` among the things called `resource`, which may not contain `:`.
    pub fn new(resource: &'static str, id: impl Display) -> Self {
        let mut text = SmolStrBuilder::new();
        text.push_str(resource);
        text.push(':');
        Self { resource, text: finish(text, id), form: Form::ResourceAndId }
    }

    /// The same lock as `text` itself, labelled in metrics by its part before any `:`.
    pub fn from_static(text: &'static str) -> Self {
        let resource = text.split_once(':').map_or(text, |(resource, _)| resource);
        Self { resource, text: SmolStr::new_static(text), form: Form::Text }
    }

    /// The key that the store calls exactly `name`, with no prefix: for a lock that other programs
    /// take too. `resource` only labels it.
    pub fn exact(resource: &'static str, name: impl Display) -> Self {
        Self { resource, text: finish(SmolStrBuilder::new(), name), form: Form::Exact }
    }

    /// The key as text, without the locker's prefix.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The resource name that labels this key in metrics and logs.
    pub fn resource(&self) -> &'static str {
        self.resource
    }

    /// Checks the limits that locking this key would check.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidKey`] if the id or the resource name is empty or too long, or if the
    /// resource name contains `:`, which would let two resources share a key.
    pub fn validate(&self) -> Result<(), Error> {
        let (resource, id_len) = match self.form {
            Form::ResourceAndId => (self.resource, self.text.len() - self.resource.len() - 1),
            Form::Text | Form::Exact => (UNNAMED, self.text.len()),
        };
        let problem = if id_len == 0 {
            "the id is empty".to_owned()
        } else if id_len > Self::MAX_ID_LEN {
            format!("the id has {id_len} bytes, and the limit is {}", Self::MAX_ID_LEN)
        } else if resource.is_empty() || resource.len() > Self::MAX_RESOURCE_LEN {
            format!("a resource name has 1 to {} bytes", Self::MAX_RESOURCE_LEN)
        } else if resource.bytes().any(|byte| byte == b':') {
            format!("the resource name `{resource}` contains `:`")
        } else {
            return Ok(());
        };
        Err(Error::InvalidKey(problem))
    }

    /// What the store calls this key.
    pub(super) fn name(&self, prefix: &str) -> SmolStr {
        if self.form == Form::Exact {
            return self.text.clone();
        }
        let mut name = SmolStrBuilder::new();
        name.push_str(prefix);
        name.push_str(&self.text);
        name.finish()
    }

    /// The text, if it could be a full name that was copied from a log or a list.
    pub(super) fn as_full_name(&self) -> Option<&str> {
        let fits = (1..=crate::store::MAX_NAME_LEN).contains(&self.text.len());
        (self.form == Form::Text && fits).then_some(&self.text)
    }

    fn identity(&self) -> (&str, bool) {
        (&self.text, self.form == Form::Exact)
    }
}

fn finish(mut text: SmolStrBuilder, end: impl Display) -> SmolStr {
    write!(text, "{end}").expect("a Display implementation returned an error");
    text.finish()
}

/// One part of a combined id, written so that it cannot run into its neighbour.
pub(crate) struct IdPart<T>(pub T);

impl<T: Display> Display for IdPart<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        format_smolstr!("{}", self.0).chars().try_for_each(|letter| match letter {
            '%' => f.write_str("%25"),
            ':' => f.write_str("%3A"),
            _ => f.write_char(letter),
        })
    }
}

impl From<&str> for Key {
    fn from(text: &str) -> Self {
        Self { resource: UNNAMED, text: text.into(), form: Form::Text }
    }
}

impl From<String> for Key {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<&String> for Key {
    fn from(text: &String) -> Self {
        text.as_str().into()
    }
}

impl From<&Key> for Key {
    fn from(key: &Key) -> Self {
        key.clone()
    }
}

impl<Id: Display> From<(&'static str, Id)> for Key {
    fn from((resource, id): (&'static str, Id)) -> Self {
        Self::new(resource, id)
    }
}

impl<A: Display, B: Display> From<(&'static str, A, B)> for Key {
    fn from((resource, a, b): (&'static str, A, B)) -> Self {
        Self::new(resource, format_args!("{}:{}", IdPart(a), IdPart(b)))
    }
}

impl<A: Display, B: Display, C: Display> From<(&'static str, A, B, C)> for Key {
    fn from((resource, a, b, c): (&'static str, A, B, C)) -> Self {
        Self::new(resource, format_args!("{}:{}:{}", IdPart(a), IdPart(b), IdPart(c)))
    }
}

impl Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Key {}

impl PartialOrd for Key {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Key {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.identity().cmp(&other.identity())
    }
}

impl std::hash::Hash for Key {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}
