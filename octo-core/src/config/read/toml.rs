//! Builds the tree from TOML.

use std::sync::Arc;

use toml::de::{DeTable, DeValue};

use crate::Result;
use crate::config::files::Files;
use crate::config::limits::{Budget, NESTING};
use crate::config::tree::{At, Data, Entries, Node, Style};
use crate::config::variables::refuse_reserved;

struct Builder<'a> {
    file: u32,
    files: &'a Files,
    budget: &'a Budget,
    line_starts: Vec<usize>,
}

pub(super) fn parse(text: &str, file: u32, files: &Files, budget: &Budget) -> Result<Node> {
    // The parser builds all of its own tree first, so it is paid for beforehand.
    let marks = text.bytes().filter(|byte| b"=,[{.\n".contains(byte)).count();
    budget.spend(marks * 3, 0).map_err(|error| files.locate(At { file, ..At::default() }, error))?;
    let line_starts = std::iter::once(0).chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
    let builder = Builder { file, files, budget, line_starts };
    let table = DeTable::parse(text).map_err(|cause| {
        let at = builder.at(cause.span().map_or(0, |span| span.start));
        match cause.message() {
            deep if deep.contains("recursion") => files.error(at, "values are nested too deeply for a TOML file"),
            other => files.error(at, format!("the file's syntax is wrong: {other}")),
        }
    })?;
    builder.node(&DeValue::Table(table.into_inner()), builder.at(0), 0)
}

impl Builder<'_> {
    fn at(&self, offset: usize) -> At {
        let line = self.line_starts.partition_point(|start| *start <= offset);
        At { file: self.file, line: line as u32, column: (offset - self.line_starts[line - 1]) as u32 + 1 }
    }

    fn text(&self, text: &str, at: At) -> Result<Arc<str>> {
        let checked = refuse_reserved(text).and_then(|()| self.budget.spend(0, text.len()));
        checked.map(|()| text.into()).map_err(|error| self.files.locate(at, error))
    }

    fn node(&self, value: &DeValue<'_>, at: At, depth: usize) -> Result<Node> {
        if depth > NESTING {
            return Err(self.files.locate(at, super::too_deep()));
        }
        let plain = |text: String| Data::Scalar(text.into(), Style::Plain);
        let data = match value {
            DeValue::String(text) => Data::Scalar(self.text(text, at)?, Style::Text),
            DeValue::Integer(number) => plain(number.to_string()),
            DeValue::Float(number) => plain(number.to_string()),
            DeValue::Boolean(flag) => plain(flag.to_string()),
            DeValue::Datetime(time) => plain(time.to_string()),
            DeValue::Array(items) => {
                let items = items.iter().map(|item| self.node(item.get_ref(), self.at(item.span().start), depth + 1));
                Data::List(Arc::new(items.collect::<Result<_>>()?))
            }
            DeValue::Table(table) => {
                let entries = table.iter().map(|(key, value)| {
                    let at = self.at(key.span().start);
                    Ok((self.text(key.get_ref(), at)?, self.node(value.get_ref(), at, depth + 1)?))
                });
                Data::Map(Arc::new(entries.collect::<Result<Entries>>()?))
            }
        };
        Ok(Node::new(data, at))
    }
}
