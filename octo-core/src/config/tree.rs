//! The untyped tree of a stack's files. Every value keeps its text and knows where it was written.

use std::sync::Arc;

use indexmap::IndexMap;

/// A position in one of the [`Files`](super::files::Files). A value in a mapping has that of its key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct At {
    pub file: u32,
    pub line: u32,
    pub column: u32,
}

pub(super) type Entries = IndexMap<Arc<str>, Node>;

/// A value. Cloning is cheap, since its parts are shared.
#[derive(Clone, Debug, Default)]
pub(super) struct Node {
    pub data: Data,
    pub at: At,
    pub tag: Tag,
}

#[derive(Clone, Debug, Default)]
pub(super) enum Data {
    #[default]
    Null,
    Scalar(Arc<str>, Style),
    List(Arc<Vec<Node>>),
    Map(Arc<Entries>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Style {
    /// Unquoted, so it may mean a number or a boolean.
    Plain,
    Text,
    Template,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Tag {
    #[default]
    None,
    /// `!reset`. It stays in the tree, unseen by readers, so that it also holds in later merges.
    Reset,
    Override,
    /// An item of a list that was turned into a mapping, and whose key is known only once it is rendered.
    Unsplit,
}

impl Node {
    pub fn new(data: Data, at: At) -> Self {
        Self { data, at, tag: Tag::None }
    }

    pub fn scalar(text: &str, style: Style, at: At) -> Self {
        Self::new(Data::Scalar(text.into(), style), at)
    }

    pub fn map<'a>(entries: impl IntoIterator<Item = (&'a str, Node)>, at: At) -> Self {
        Self::new(Data::Map(Arc::new(entries.into_iter().map(|(key, node)| (key.into(), node)).collect())), at)
    }

    pub fn list(items: Vec<Node>, at: At) -> Self {
        Self::new(Data::List(Arc::new(items)), at)
    }

    pub fn is_null(&self) -> bool {
        matches!(self.data, Data::Null)
    }

    pub fn is_map(&self) -> bool {
        matches!(self.data, Data::Map(_))
    }

    /// A scalar's text as it was written, templates and all.
    pub fn text(&self) -> Option<&str> {
        match &self.data {
            Data::Scalar(text, _) => Some(text),
            _ => None,
        }
    }

    /// The entry under `key`, even one without a value.
    pub fn entry(&self, key: &str) -> Option<&Node> {
        match &self.data {
            Data::Map(entries) => entries.get(key).filter(|node| node.tag != Tag::Reset),
            _ => None,
        }
    }

    /// The value under `key`.
    pub fn get(&self, key: &str) -> Option<&Node> {
        self.entry(key).filter(|node| !node.is_null())
    }

    pub fn find(&self, path: &[&str]) -> Option<&Node> {
        path.iter().try_fold(self, |node, key| node.get(key))
    }

    pub fn entries(&self) -> impl Iterator<Item = (&str, &Node)> {
        let entries = if let Data::Map(entries) = &self.data { Some(entries.iter()) } else { None };
        entries.into_iter().flatten().filter(|(_, node)| node.tag != Tag::Reset).map(|(key, node)| (&**key, node))
    }

    /// The entries of the mapping at `path`, if there is one.
    pub fn entries_at(&self, path: &[&str]) -> impl Iterator<Item = (&str, &Node)> + use<'_> {
        self.find(path).into_iter().flat_map(Node::entries)
    }

    pub fn items(&self) -> impl Iterator<Item = &Node> {
        let items = if let Data::List(items) = &self.data { items.as_slice() } else { &[] };
        items.iter().filter(|node| node.tag != Tag::Reset)
    }

    /// The entries to change. Anything but a mapping becomes an empty one first.
    pub fn entries_mut(&mut self) -> &mut Entries {
        if !self.is_map() {
            self.data = Data::Map(Arc::default());
        }
        match &mut self.data {
            Data::Map(entries) => Arc::make_mut(entries),
            _ => unreachable!("it was just made a mapping"),
        }
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Node> {
        self.get(key)?;
        self.entries_mut().get_mut(key)
    }

    pub fn insert(&mut self, key: &str, value: Node) {
        self.entries_mut().insert(key.into(), value);
    }

    pub fn remove(&mut self, key: &str) -> Option<Node> {
        if self.is_map() { self.entries_mut().shift_remove(key) } else { None }
    }

    /// Calls `visit` with the text, style and position of every scalar.
    pub fn each_scalar(&mut self, visit: &mut dyn FnMut(&mut Arc<str>, &mut Style, At)) {
        match &mut self.data {
            Data::Null => {}
            Data::Scalar(text, style) => visit(text, style, self.at),
            Data::List(items) => Arc::make_mut(items).iter_mut().for_each(|item| item.each_scalar(visit)),
            Data::Map(entries) => Arc::make_mut(entries).values_mut().for_each(|item| item.each_scalar(visit)),
        }
    }

    /// How many values and bytes of text this holds.
    pub fn size(&self) -> (usize, usize) {
        let children = self.items().chain(self.entries().map(|(_, node)| node)).map(Node::size);
        children.fold((1, self.text().map_or(0, str::len)), |sum, size| (sum.0 + size.0, sum.1 + size.1))
    }

    pub fn describe(&self) -> &'static str {
        match self.data {
            Data::Null => "nothing",
            Data::Scalar(..) => "a single value",
            Data::List(_) => "a list",
            Data::Map(_) => "a mapping",
        }
    }
}

/// What an unquoted scalar means: a boolean, a number that prints back as the same text, or else text.
pub(super) fn plain_value(text: &str) -> serde_json::Value {
    match text {
        "true" | "True" | "TRUE" => true.into(),
        "false" | "False" | "FALSE" => false.into(),
        _ => match text.parse::<serde_json::Number>() {
            Ok(number) if number.to_string() == text => number.into(),
            _ => text.into(),
        },
    }
}
