//! `${VAR}`, as Compose reads it.

use std::collections::BTreeSet;

use super::limits::Budget;
use crate::model::Map;
use crate::{Environment, Error, Result, deferred};

/// Stands for a `{` that was substituted into a template, so that it can't open an action.
pub(super) const BRACE: char = '\u{FDD3}';

/// Whether input must not hold `c`.
pub(super) fn is_reserved(c: char) -> bool {
    matches!(c, '\0' | '\u{FDD0}'..=BRACE)
}

pub(super) fn refuse_reserved(text: &str) -> Result<()> {
    match text.contains(is_reserved) {
        true => Err(Error::config("this text holds a NUL or a Unicode noncharacter").with_hint("remove it")),
        false => Ok(()),
    }
}

/// A template's literal text, with substituted braces put back.
pub(super) fn unescape(text: &str) -> String {
    text.replace(BRACE, "{")
}

/// The variables that a file sees.
#[derive(Clone, Debug, Default)]
pub(super) struct Variables {
    pub environment: Environment,
    /// Those that are asked for, and stand as placeholders.
    pub prompted: BTreeSet<String>,
}

impl Variables {
    pub fn get(&self, name: &str) -> Result<Option<String>> {
        if self.prompted.contains(name) {
            return Ok(Some(deferred::Value::Prompt(name.to_owned()).placeholder()));
        }
        let Some(value) = self.environment.get(name) else { return Ok(None) };
        refuse_reserved(value).map_err(|error| error.context(format!("variable {name}")))?;
        Ok(Some(value.to_owned()))
    }
}

/// Substitutes variables into one text.
pub(super) struct Interpolation<'a> {
    pub lookup: &'a dyn Fn(&str) -> Result<Option<String>>,
    pub budget: &'a Budget,
    /// Leave `{{…}}` as it is, and keep substituted text from being read as a template.
    pub templates: bool,
    /// The variables that were not set and had no default.
    pub unset: Vec<String>,
}

impl Interpolation<'_> {
    pub fn run(&mut self, text: &str) -> Result<String> {
        let mut out = String::with_capacity(text.len());
        self.write(text, &mut out, 0)?;
        Ok(out)
    }

    fn write(&mut self, mut rest: &str, out: &mut String, depth: usize) -> Result<()> {
        if depth > 32 {
            return Err(Error::config("variables are nested more than 32 deep"));
        }
        while let Some(at) = rest.find(['$', '{']) {
            out.push_str(&rest[..at]);
            rest = &rest[at..];
            let taken = match rest.as_bytes() {
                [b'{', b'{', ..] if self.templates => copy(out, &rest[..action_length(rest)]),
                [b'$', b'{', b'{', ..] if self.templates => copy(out, "$"),
                [b'$', b'$', ..] => copy(out, "$") + 1,
                [b'$', b'{', ..] => {
                    let end = closing_brace(rest).ok_or_else(|| malformed("a `${` is never closed"))?;
                    self.braced(&rest[2..end], out, depth)?;
                    end + 1
                }
                [b'$', ..] if name_length(&rest[1..]) > 0 => {
                    let end = 1 + name_length(&rest[1..]);
                    self.braced(&rest[1..end], out, depth)?;
                    end
                }
                _ => copy(out, &rest[..1]),
            };
            rest = &rest[taken..];
        }
        out.push_str(rest);
        Ok(())
    }

    fn braced(&mut self, body: &str, out: &mut String, depth: usize) -> Result<()> {
        let (name, rule) = body.split_at(name_length(body));
        if name.is_empty() {
            return Err(malformed("`${` is not followed by a variable's name"));
        }
        let value = (self.lookup)(name)?;
        self.budget.spend(1, value.as_ref().map_or(0, String::len))?;
        let (value, operation) = match rule.strip_prefix(':') {
            Some(operation) if !operation.is_empty() => (value.filter(|value| !value.is_empty()), operation),
            _ => (value, rule),
        };
        match (operation.split_at_checked(1), value) {
            (Some(("-", other)), None) | (Some(("+", other)), Some(_)) => self.write(other, out, depth + 1)?,
            (Some(("+", _)), None) => {}
            (Some(("?", reason)), None) => {
                let mut why = String::new();
                self.write(reason, &mut why, depth + 1)?;
                let why = if why.is_empty() { why } else { format!(": {}", deferred::masked(&unescape(&why))) };
                return Err(Error::config(format!("the variable {name} is required but has no value{why}"))
                    .with_hint("set it in the environment or in .env"));
            }
            (Some(("-" | "?", _)), Some(value)) => self.substitute(&value, out),
            (_, Some(value)) if operation.is_empty() => self.substitute(&value, out),
            (_, None) if operation.is_empty() => self.unset.push(name.to_owned()),
            _ => {
                return Err(malformed("a variable's name is followed by something other than `}`, `:-`, `:+` or `:?`"));
            }
        }
        Ok(())
    }

    fn substitute(&self, value: &str, out: &mut String) {
        out.extend(value.chars().map(|c| if c == '{' && self.templates { BRACE } else { c }));
    }
}

/// A variable that a stack's files mention.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Variable {
    /// What follows `:-` or `-`.
    pub default: String,
    /// What follows `:+` or `+`.
    pub alternative: String,
    /// It has `:?` or `?`.
    pub is_required: bool,
}

/// Adds the variables that `text` mentions, those in defaults too.
pub(super) fn note_variables(mut text: &str, found: &mut Map<Variable>) {
    while let Some((_, rest)) = text.split_once('$') {
        let braced = rest.strip_prefix('{').and_then(|_| rest.get(1..closing_brace(rest)?));
        let body = braced.unwrap_or(&rest[..name_length(rest)]);
        let (name, rule) = body.split_at(name_length(body));
        if !name.is_empty() {
            let variable = found.entry(name.to_owned()).or_default();
            match rule.trim_start_matches(':').split_at_checked(1) {
                Some(("-", default)) => variable.default = default.to_owned(),
                Some(("+", alternative)) => variable.alternative = alternative.to_owned(),
                Some(("?", _)) => variable.is_required = true,
                _ => {}
            }
        }
        text = rest.strip_prefix('$').unwrap_or(rest);
    }
}

fn copy(out: &mut String, text: &str) -> usize {
    out.push_str(text);
    text.len()
}

fn malformed(message: &str) -> Error {
    Error::config(message).with_hint("write `$$` for a literal dollar sign")
}

fn name_length(text: &str) -> usize {
    let length = text.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || *byte == b'_').count();
    if text.starts_with(|c: char| c.is_ascii_digit()) { 0 } else { length }
}

fn closing_brace(text: &str) -> Option<usize> {
    let mut depth = 0_usize;
    let matching = text.bytes().position(|byte| {
        depth = (depth + usize::from(byte == b'{')).saturating_sub(usize::from(byte == b'}'));
        byte == b'}' && depth == 0
    });
    // A default may hold a `{` of its own.
    matching.or_else(|| text.rfind('}'))
}

/// The length of the `{{…}}` that `text` begins with, or of all of it if that never ends.
pub(super) fn action_length(text: &str) -> usize {
    let (bytes, mut quote, mut at) = (text.as_bytes(), None, 2);
    while at < bytes.len() {
        match (quote, &bytes[at..]) {
            (None, [b'}', b'}', ..]) => return at + 2,
            (None, [b'/', b'*', ..]) => at = text[at..].find("*/").map_or(bytes.len(), |end| at + end),
            (None, [mark @ (b'"' | b'`'), ..]) => quote = Some(*mark),
            (Some(b'"'), [b'\\', ..]) => at += 1,
            (Some(open), [mark, ..]) if open == *mark => quote = None,
            _ => {}
        }
        at += 1;
    }
    text.len()
}
