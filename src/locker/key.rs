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
#[derive(Clone)]
pub struct Key {
    resource: &'static str,
    text: SmolStr,
    /// How much of the text is the prefix of a [`NamedKey`], and no part of the key.
    prefix_len: u8,
    form: Form,
}

/// A key with its name in one locker's store. The two share their text.
#[derive(Clone, Debug)]
pub(super) struct NamedKey(Key);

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
        write!(text, "{id}").expect("a Display implementation returned an error");
        Self::of(resource, text.finish(), Form::ResourceAndId)
    }

    /// The same lock as `text` itself, labelled in metrics by its part before any `:`.
    pub fn from_static(text: &'static str) -> Self {
        let resource = text.split_once(':').map_or(text, |(resource, _)| resource);
        Self::of(resource, SmolStr::new_static(text), Form::Text)
    }

    /// The key that the store calls exactly `name`, with no prefix: for a lock that other programs
    /// take too. `resource` only labels it.
    pub fn exact(resource: &'static str, name: impl Display) -> Self {
        Self::of(resource, format_smolstr!("{name}"), Form::Exact)
    }

    #[inline]
    fn of(resource: &'static str, text: SmolStr, form: Form) -> Self {
        Self { resource, text, prefix_len: 0, form }
    }

    /// The key as text, without the locker's prefix.
    #[inline]
    pub fn as_str(&self) -> &str {
        &self.text[self.prefix_len.into()..]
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
        let len = self.as_str().len();
        let (resource, id_len) = match self.form {
            Form::ResourceAndId => (self.resource, len - self.resource.len() - 1),
            Form::Text | Form::Exact => (UNNAMED, len),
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

    /// The text, if it could be a full name that was copied from a log or a list.
    pub(super) fn as_full_name(&self) -> Option<&str> {
        let fits = (1..=crate::store::MAX_NAME_LEN).contains(&self.as_str().len());
        (self.form == Form::Text && fits).then_some(self.as_str())
    }

    fn identity(&self) -> (&str, bool) {
        (self.as_str(), self.form == Form::Exact)
    }
}

impl NamedKey {
    pub fn new(prefix: &str, key: &Key) -> Self {
        match key.form {
            Form::Exact => Self(key.clone()),
            form => Self::join(prefix, key.resource, [key.as_str()], form),
        }
    }

    /// As [`Self::new`] of [`Key::new`], without the key in between.
    #[inline]
    pub fn of_id(prefix: &str, resource: &'static str, id: &str) -> Self {
        Self::join(prefix, resource, [resource, ":", id], Form::ResourceAndId)
    }

    #[inline]
    fn join<const N: usize>(
        prefix: &str,
        resource: &'static str,
        parts: [&str; N],
        form: Form,
    ) -> Self {
        let len = prefix.len() + parts.iter().map(|part| part.len()).sum::<usize>();
        let mut text = SmolStrBuilder::with_capacity(len);
        text.push_str(prefix);
        parts.into_iter().for_each(|part| text.push_str(part));
        let prefix_len = prefix.len().try_into().expect("the settings limit a prefix");
        Self(Key { resource, text: text.finish(), prefix_len, form })
    }

    #[inline]
    pub fn key(&self) -> &Key {
        &self.0
    }

    /// What the store calls the key.
    #[inline]
    pub fn name(&self) -> &SmolStr {
        &self.0.text
    }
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
        Self::of(UNNAMED, text.into(), Form::Text)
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
        f.write_str(self.as_str())
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key")
            .field("resource", &self.resource)
            .field("text", &self.as_str())
            .field("form", &self.form)
            .finish()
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
