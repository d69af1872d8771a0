//! Env files, as Compose reads them. They hold secrets, so no message quotes any of their text.

use crate::config::limits::{Budget, Reports};
use crate::config::variables::Interpolation;
use crate::model::Map;
use crate::{Error, Place, Result};

/// One env file to read.
pub(in crate::config) struct EnvFile<'a> {
    pub name: &'a str,
    pub text: &'a str,
    /// Values are taken as they are, with no quotes, comments or variables.
    pub raw: bool,
    /// The variables that `${VAR}` finds before those of earlier lines.
    pub lookup: &'a dyn Fn(&str) -> Result<Option<String>>,
    pub budget: &'a Budget,
}

impl EnvFile<'_> {
    /// Adds the file's variables to `values`.
    pub fn read_into(&self, values: &mut Map<String>, reports: &mut Reports) -> Result<()> {
        let text = self.text.replace("\r\n", "\n").replace('\r', "\n");
        let (mut rest, mut line) = (text.as_str(), 1);
        loop {
            let statement = rest.trim_start();
            line += lines_between(rest, statement);
            if statement.is_empty() {
                return Ok(());
            }
            let place = || Place::new(self.name, line, 1);
            let mut unset = vec![];
            rest = self.statement(statement, values, &mut unset).map_err(|error| error.at(place()))?;
            if !unset.is_empty() {
                let warning = Error::config("a `$` on this line names a variable that is not set, and gives nothing");
                reports.warn(warning.at(place()).with_hint("put the value in single quotes to keep it as it is"));
            }
            line += lines_between(statement, rest);
        }
    }

    /// Reads one comment or assignment, and gives the text after it.
    fn statement<'t>(&self, text: &'t str, values: &mut Map<String>, unset: &mut Vec<String>) -> Result<&'t str> {
        let (line, next_line) = text.split_at(text.find('\n').unwrap_or(text.len()));
        if line.starts_with('#') {
            return Ok(next_line);
        }
        self.budget.spend(4, line.len())?;
        let end = line.find(|c| c == '=' || (c == ':' && !self.raw));
        let name = line[..end.unwrap_or(line.len())].trim_end();
        let name = name.strip_prefix("export").filter(|rest| rest.starts_with([' ', '\t'])).unwrap_or(name).trim();
        if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "_.-[]".contains(c)) {
            return Err(Error::config("this line is not NAME=VALUE")
                .with_hint("a name has letters, digits, `_`, `.` and `-`; a value of several lines needs quotes"));
        }
        let Some(end) = end else {
            values.extend((self.lookup)(name)?.map(|value| (name.to_owned(), value)));
            return Ok(next_line);
        };
        let start = text[end + 1..].trim_start_matches([' ', '\t']);
        let (value, literal, rest) = match start.chars().next() {
            _ if self.raw => (line[end + 1..].to_owned(), true, next_line),
            Some(quote @ ('"' | '\'')) => {
                let (value, rest) = quoted(&start[1..], quote)?;
                (value, quote == '\'', rest)
            }
            _ => {
                let value = line[end + 1..].trim_start();
                (value.split(" #").next().unwrap_or(value).trim().to_owned(), false, next_line)
            }
        };
        let value = if literal { value } else { self.expand(&value, values, unset)? };
        values.insert(name.to_owned(), value);
        Ok(rest)
    }

    fn expand(&self, text: &str, values: &Map<String>, unset: &mut Vec<String>) -> Result<String> {
        let lookup = |name: &str| Ok((self.lookup)(name)?.or_else(|| values.get(name).cloned()));
        let mut interpolation = Interpolation { lookup: &lookup, budget: self.budget, templates: false, unset: vec![] };
        let value = interpolation.run(text);
        *unset = interpolation.unset;
        value
    }
}

fn lines_between(text: &str, rest: &str) -> usize {
    text[..text.len() - rest.len()].matches('\n').count()
}

/// The value up to the closing `quote`, and the text after that.
fn quoted(text: &str, quote: char) -> Result<(String, &str)> {
    let (mut value, mut chars) = (String::new(), text.chars());
    while let Some(c) = chars.next() {
        match (c, quote) {
            _ if c == quote => return Ok((value, chars.as_str())),
            ('\\', _) => match (chars.next(), quote) {
                (Some(escaped), _) if escaped == quote => value.push(quote),
                (Some('n'), '"') => value.push('\n'),
                (Some('r'), '"') => value.push('\r'),
                (Some('t'), '"') => value.push('\t'),
                (Some('a'), '"') => value.push('\x07'),
                (Some('b'), '"') => value.push('\x08'),
                (Some('f'), '"') => value.push('\x0c'),
                (Some('v'), '"') => value.push('\x0b'),
                (Some('0'), '"') if let Some(code) = octal(chars.as_str()) => {
                    value.push(code);
                    chars.nth(2);
                }
                (Some('\\'), '"') => value.push('\\'),
                (Some('$'), '"') => value.push_str("$$"),
                (other, _) => value.extend(std::iter::once('\\').chain(other)),
            },
            _ => value.push(c),
        }
    }
    Err(Error::config("the quote that opens on this line is never closed")
        .with_hint(format!("end the value with {quote}")))
}

/// The character that three octal digits at the start of `text` stand for, unless it is NUL.
fn octal(text: &str) -> Option<char> {
    u8::from_str_radix(text.get(..3)?, 8).ok().filter(|code| *code != 0).map(char::from)
}
