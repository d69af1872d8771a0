//! Builds the tree from YAML events, within the limits.

use std::collections::HashMap;
use std::sync::Arc;

use granit_parser::{ErrorKind, Event, Marker, Options, Parser, ScalarStyle};

use crate::config::files::Files;
use crate::config::limits::{Budget, NESTING};
use crate::config::tree::{At, Data, Entries, Node, Style, Tag};
use crate::config::variables::refuse_reserved;
use crate::{Error, Result};

const QUOTE_HINT: &str = "a value that begins with a template needs quotes: \"{{…}}\"";

/// What a value costs each time an alias repeats it.
#[derive(Clone, Copy, Default)]
struct Weight {
    values: usize,
    bytes: usize,
    depth: usize,
}

/// A list or mapping whose end has not come yet.
struct Open {
    node: Node,
    anchor: usize,
    weight: Weight,
    key: Option<Node>,
    /// The value of `<<`.
    merged: Option<Node>,
}

struct Builder<'a> {
    files: &'a Files,
    budget: &'a Budget,
    open: Vec<Open>,
    anchors: HashMap<usize, (Node, Weight)>,
    documents: Vec<Node>,
}

pub(super) fn parse(text: &str, file: u32, files: &Files, budget: &Budget) -> Result<Vec<Node>> {
    let mut options = Options::default();
    options.emit_comments = false;
    options.block_scalar_eof_without_line_feed = true;
    let at = |mark: &Marker| At { file, line: mark.line() as u32, column: mark.col() as u32 + 1 };
    let mut builder = Builder { files, budget, open: vec![], anchors: HashMap::new(), documents: vec![] };
    for event in Parser::new_from_str_with_options(text, options) {
        let (event, span) = event.map_err(|cause| syntax_error(text, cause.kind(), at(cause.marker()), files))?;
        builder.take(event, at(&span.start)).map_err(|error| files.locate(at(&span.start), error))?;
    }
    Ok(builder.documents)
}

fn syntax_error(text: &str, cause: &ErrorKind, at: At, files: &Files) -> Error {
    let line = text.lines().nth((at.line as usize).saturating_sub(1)).unwrap_or_default();
    if matches!(cause, ErrorKind::RecursionLimitExceeded) {
        return files.locate(at, super::too_deep());
    }
    let error = files.error(at, format!("the file's syntax is wrong: {cause}"));
    if line.contains(": {{") || line.contains("- {{") || line.contains("[{{") || line.contains(", {{") {
        error.with_hint(QUOTE_HINT)
    } else if line[..line.len() - line.trim_start().len()].contains('\t') {
        error.with_hint("YAML is indented with spaces, not tabs")
    } else if line.contains(['\u{A0}', '“', '”']) {
        error.with_hint("the line holds a non-breaking space or a curly quote; retype it")
    } else if matches!(cause, ErrorKind::CommentNotSeparated) {
        error.with_hint("put a space before the `#`")
    } else if matches!(cause, ErrorKind::PlainScalarStartsWithDashFlowIndicator | ErrorKind::UnexpectedCharacter { .. })
    {
        error.with_hint("put the value in quotes")
    } else {
        error.with_hint("check the indentation and the quotes here and on the line before")
    }
}

fn tag_of(tag: Option<&granit_parser::Tag>) -> Result<Tag> {
    match tag.filter(|tag| tag.is_custom()).map(granit_parser::Tag::original).as_deref() {
        None | Some("!") => Ok(Tag::None),
        Some(other) if other.starts_with("!!") => Ok(Tag::None),
        Some("!reset") => Ok(Tag::Reset),
        Some("!override") => Ok(Tag::Override),
        Some(_) => Err(Error::config("the only tags are `!reset` and `!override`")
            .with_hint("a value that begins with `!` needs quotes")),
    }
}

impl Builder<'_> {
    fn take(&mut self, event: Event<'_>, at: At) -> Result<()> {
        match event {
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                refuse_reserved(&value)?;
                let plain = matches!(style, ScalarStyle::Plain { .. })
                    && tag.as_ref().and_then(|tag| tag.core_suffix()) != Some("str");
                let is_key = self.open.last().is_some_and(|open| open.node.is_map() && open.key.is_none());
                let data = match &*value {
                    "" | "~" | "null" | "Null" | "NULL" if plain && !is_key => Data::Null,
                    text => Data::Scalar(text.into(), if plain { Style::Plain } else { Style::Text }),
                };
                // Parsing a scalar takes about as long as all that happens to it later, which is what an alias costs.
                self.budget.spend(2, value.len())?;
                let weight = Weight { values: 1, bytes: value.len(), depth: 0 };
                self.add(Node { data, at, tag: tag_of(tag.as_deref())? }, anchor_id, weight)
            }
            Event::Alias { anchor_id, .. } => {
                let anchored = self.anchors.get(&anchor_id).cloned();
                let (node, weight) = anchored.ok_or_else(|| Error::config("an alias stands inside its own anchor"))?;
                self.budget.spend(weight.values, weight.bytes)?;
                self.add(Node { at, ..node }, 0, weight)
            }
            Event::SequenceStart { anchor_id, tag, .. } => {
                self.begin(Node { data: Data::List(Arc::default()), at, tag: tag_of(tag.as_deref())? }, anchor_id)
            }
            Event::MappingStart { anchor_id, tag, .. } => {
                self.begin(Node { data: Data::Map(Arc::default()), at, tag: tag_of(tag.as_deref())? }, anchor_id)
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Some(Open { mut node, anchor, weight, merged, .. }) = self.open.pop() else { return Ok(()) };
                if let Some(merged) = merged {
                    self.merge_key(node.entries_mut(), &merged)?;
                }
                self.add(node, anchor, Weight { depth: weight.depth + 1, ..weight })
            }
            _ => Ok(()),
        }
    }

    fn begin(&mut self, node: Node, anchor: usize) -> Result<()> {
        // A collection takes several times the memory of a scalar.
        let weight = Weight { values: 4, ..Weight::default() };
        self.budget.spend(weight.values, 0)?;
        self.open.push(Open { node, anchor, weight, key: None, merged: None });
        if self.open.len() > NESTING { Err(super::too_deep()) } else { Ok(()) }
    }

    fn add(&mut self, node: Node, anchor: usize, weight: Weight) -> Result<()> {
        if self.open.len() + weight.depth > NESTING {
            return Err(super::too_deep());
        }
        if anchor != 0 {
            self.anchors.insert(anchor, (node.clone(), weight));
        }
        let Some(open) = self.open.last_mut() else {
            self.documents.extend((!node.is_null()).then_some(node));
            return Ok(());
        };
        let Weight { values, bytes, depth } = open.weight;
        open.weight =
            Weight { values: values + weight.values, bytes: bytes + weight.bytes, depth: depth.max(weight.depth) };
        if let Data::List(items) = &mut open.node.data {
            Arc::make_mut(items).push(node);
            return Ok(());
        }
        let Some(key) = open.key.take() else {
            open.key = Some(node);
            return Ok(());
        };
        let Data::Scalar(name, style) = key.data else {
            return Err(self.files.error(key.at, "a key must be a single value").with_hint(QUOTE_HINT));
        };
        let node = Node { at: key.at, ..node };
        let earlier = match (&*name, style) {
            ("<<", Style::Plain) => open.merged.replace(node),
            _ => open.node.entries_mut().insert(name.clone(), node),
        };
        earlier.map_or(Ok(()), |earlier| {
            let error = self.files.error(key.at, format!("the key `{name}` is given twice"));
            Err(error.with_hint(format!("the first is on line {}", earlier.at.line)))
        })
    }

    fn merge_key(&self, entries: &mut Entries, merged: &Node) -> Result<()> {
        let sources = if let Data::List(items) = &merged.data { items } else { std::slice::from_ref(merged) };
        for source in sources {
            let Data::Map(inherited) = &source.data else {
                return Err(self.files.error(merged.at, "`<<` takes a mapping, or a list of mappings"));
            };
            for (key, value) in inherited.iter() {
                entries.entry(key.clone()).or_insert_with(|| value.clone());
            }
        }
        Ok(())
    }
}
