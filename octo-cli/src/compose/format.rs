//! Tables, templates and amounts, as the docker CLI prints them.

use std::sync::Arc;

use gotmpl::{MissingKey, Template, TemplateError, Value};
use octo_core::model::Map;
use octo_core::{Error, Result, Timestamp};
use regex_lite::{Captures, Regex};
use serde_json::Value as Json;

/// One line of a listing: its fields by the names that templates use, and what `.Label` reads.
pub struct Row {
    pub fields: Json,
    pub labels: Map<String>,
}

/// What `--format` chooses among.
pub struct Listing {
    /// The template of `table`.
    pub columns: &'static str,
    /// Each field's heading, where that isn't its name in capitals.
    pub headings: &'static [(&'static str, &'static str)],
}

impl Listing {
    /// `blank` has all fields, for the headings.
    pub fn render(&self, format: &str, blank: &Row, rows: &[Row]) -> Result<String> {
        if format == "json" {
            return Ok(rows.iter().map(|row| format!("{}\n", row.fields)).collect());
        }
        let table = format.strip_prefix("table").map(str::trim_start).or((format == "pretty").then_some(""));
        let text = table.map_or(format, |own| if own.is_empty() { self.columns } else { own });
        let text = with_label_function(&text.replace(r"\t", "\t").replace(r"\n", "\n"));
        let lines: String =
            rows.iter().map(|row| execute(&text, &row.fields, Some(&row.labels))).collect::<Result<_>>()?;
        if table.is_none() {
            return Ok(lines);
        }
        let heading = |name: &String| {
            let own = self.headings.iter().find(|(field, _)| field == name);
            (name.clone(), Json::from(own.map_or_else(|| name.to_uppercase(), |(_, heading)| (*heading).to_owned())))
        };
        let headings = blank.fields.as_object().into_iter().flat_map(|fields| fields.keys()).map(heading).collect();
        Ok(align(&(execute(&text, &headings, None)? + &lines), 10, 3))
    }
}

/// The templates' values have no methods, so a call of `.Label` becomes one of a function.
fn with_label_function(template: &str) -> String {
    let pattern = |text| Regex::new(text).expect("the pattern is valid");
    let call = pattern(r#"("(?:[^"\\]|\\.)*"|`[^`]*`)|\$?\.Label\b"#);
    let rewrite = |action: &Captures| {
        let unless_quoted = |found: &Captures| found.get(1).map_or("label", |quoted| quoted.as_str()).to_owned();
        call.replace_all(&action[0], unless_quoted).into_owned()
    };
    pattern(r"(?s)\{\{.*?\}\}").replace_all(template, rewrite).into_owned()
}

/// One line. Without `labels` it is the headings, which no function changes.
fn execute(text: &str, fields: &Json, labels: Option<&Map<String>>) -> Result<String> {
    let is_heading = labels.is_none();
    let labels = labels.cloned().unwrap_or_default();
    let label = move |args: &[Value]| {
        let name = string(args, 0)?;
        let heading = || name.rsplit('.').next().unwrap_or_default().replace(['-', '_'], " ");
        Ok(Value::String(if is_heading { heading() } else { labels.get(name).cloned().unwrap_or_default() }.into()))
    };
    let mut template = Template::new("format").missing_key(MissingKey::Error).func("label", label);
    for (name, function) in FUNCTIONS {
        let unchanged = |args: &[Value]| Ok(args.first().cloned().unwrap_or(Value::Nil));
        template =
            template.func(name, move |args| if is_heading && name != "pad" { unchanged(args) } else { function(args) });
    }
    let line = template.parse(text).and_then(|template| template.execute_to_string(&to_value(fields)));
    Ok(line.map_err(|cause| Error::usage(format!("`--format`: {cause}")))? + "\n")
}

type Function = fn(&[Value]) -> gotmpl::Result<Value>;

const FUNCTIONS: [(&str, Function); 8] = [
    ("json", |args| Ok(text(args.first().map(to_json).unwrap_or_default()))),
    ("lower", |args| Ok(text(string(args, 0)?.to_lowercase()))),
    ("upper", |args| Ok(text(string(args, 0)?.to_uppercase()))),
    ("title", |args| {
        let capital = |word: &str| {
            word.chars().take(1).flat_map(char::to_uppercase).chain(word.chars().skip(1)).collect::<String>()
        };
        Ok(text(
            string(args, 0)?
                .split_inclusive(|it: char| !it.is_alphanumeric() && it != '_')
                .map(capital)
                .collect::<String>(),
        ))
    }),
    ("split", |args| Ok(Value::List(string(args, 0)?.split(string(args, 1)?).map(text).collect()))),
    ("join", |args| match args.first() {
        Some(Value::List(items)) => Ok(text(Vec::from_iter(items.iter().map(Value::to_string)).join(string(args, 1)?))),
        _ => Err(TemplateError::Exec("`join` takes a list".into())),
    }),
    ("pad", |args| {
        Ok(text(format!("{}{}{}", " ".repeat(count(args, 1)?), string(args, 0)?, " ".repeat(count(args, 2)?))))
    }),
    ("truncate", |args| Ok(text(string(args, 0)?.chars().take(count(args, 1)?).collect::<String>()))),
];

fn text(text: impl ToString) -> Value {
    Value::String(text.to_string().into())
}

fn string(args: &[Value], at: usize) -> gotmpl::Result<&str> {
    match args.get(at) {
        Some(Value::String(text)) => Ok(text),
        _ => Err(TemplateError::Exec(format!("argument {} must be text", at + 1))),
    }
}

fn count(args: &[Value], at: usize) -> gotmpl::Result<usize> {
    match args.get(at) {
        Some(Value::Int(count @ 0..=10_000)) => Ok(*count as usize),
        _ => Err(TemplateError::Exec(format!("argument {} must be a count", at + 1))),
    }
}

fn to_value(json: &Json) -> Value {
    match json {
        Json::Null => Value::Nil,
        Json::Bool(truth) => Value::Bool(*truth),
        Json::Number(number) => Value::Int(number.as_i64().unwrap_or_default()),
        Json::String(own) => text(own),
        Json::Array(items) => Value::List(items.iter().map(to_value).collect()),
        Json::Object(fields) => {
            Value::Map(Arc::new(fields.iter().map(|(key, it)| (key.as_str().into(), to_value(it))).collect()))
        }
    }
}

fn to_json(value: &Value) -> Json {
    match value {
        Value::Bool(truth) => (*truth).into(),
        Value::Int(number) => (*number).into(),
        Value::Nil => Json::Null,
        Value::List(items) => items.iter().map(to_json).collect(),
        Value::Map(fields) => fields.iter().map(|(key, it)| (key.to_string(), to_json(it))).collect(),
        other => other.to_string().into(),
    }
}

/// Pads the cells that end in a tab: each column is `gap` wider than its text, and at least `least` wide.
pub fn align(text: &str, least: usize, gap: usize) -> String {
    let rows = Vec::from_iter(text.lines().map(|line| Vec::from_iter(line.split('\t'))));
    let width = |column: usize| {
        let cells = rows.iter().filter(|row| column + 1 < row.len()).map(|row| row[column].chars().count() + gap);
        cells.max().unwrap_or(0).max(least)
    };
    let widths = Vec::from_iter((0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width));
    let mut aligned = String::new();
    for (last, cells) in rows.iter().filter_map(|row| row.split_last()) {
        aligned.extend(
            cells
                .iter()
                .zip(&widths)
                .map(|(cell, width)| (*cell).to_owned() + &" ".repeat(width - cell.chars().count())),
        );
        aligned.extend([last, "\n"]);
    }
    aligned
}

/// At most `most` characters.
pub fn shortened(text: &str, most: usize) -> String {
    if text.chars().count() <= most { text.to_owned() } else { text.chars().take(most - 1).chain(['…']).collect() }
}

pub fn short_id(id: &str) -> &str {
    let id = id.strip_prefix("sha256:").unwrap_or(id);
    // A pod's name is no prefix of anything.
    if id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit()) { &id[..12] } else { id }
}

pub fn joined_labels(labels: &Map<String>) -> String {
    Vec::from_iter(labels.iter().map(|(name, value)| format!("{name}={value}"))).join(",")
}

pub fn ago(time: Timestamp) -> String {
    let seconds = Timestamp::now().duration_since(time).as_secs();
    let hours = (seconds + 1800) / 3600;
    let length = match seconds {
        ..1 => "Less than a second".to_owned(),
        1 => "1 second".to_owned(),
        2..60 => format!("{seconds} seconds"),
        60..120 => "About a minute".to_owned(),
        120..3600 => format!("{} minutes", seconds / 60),
        _ if hours == 1 => "About an hour".to_owned(),
        _ if hours < 48 => format!("{hours} hours"),
        _ if hours < 24 * 14 => format!("{} days", hours / 24),
        _ if hours < 24 * 60 => format!("{} weeks", hours / 24 / 7),
        _ if hours < 24 * 730 => format!("{} months", hours / 24 / 30),
        _ => format!("{} years", hours / 24 / 365),
    };
    length + " ago"
}

/// Such as `1.99MB`.
pub fn decimal_size(bytes: u64) -> String {
    size(bytes, 1000.0, ["B", "kB", "MB", "GB", "TB", "PB"], 3)
}

/// Such as `1.898MiB`.
pub fn binary_size(bytes: u64) -> String {
    size(bytes, 1024.0, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"], 4)
}

fn size(bytes: u64, base: f64, units: [&str; 6], digits: usize) -> String {
    let power = (0..units.len()).rfind(|power| bytes as f64 >= base.powi(*power as i32)).unwrap_or(0);
    let amount = bytes as f64 / base.powi(power as i32);
    let decimals = digits.saturating_sub((amount as u64).to_string().len());
    let rounded: f64 = format!("{amount:.decimals$}").parse().unwrap_or(amount);
    format!("{rounded}{}", units[power])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn sizes() {
        assert_eq!([0, 626, 1040, 1_985_553].map(decimal_size), ["0B", "626B", "1.04kB", "1.99MB"]);
        assert_eq!([622_592, 2_121_728].map(binary_size), ["608KiB", "2.023MiB"]);
    }

    #[test]
    fn templates_have_functions_labels_and_headings() {
        let listing = Listing { columns: "", headings: &[("ID", "CONTAINER ID")] };
        let row = || Row { fields: json!({"ID": "abc", "Name": "web"}), labels: [("a.b".into(), "c".into())].into() };
        let render = |format| listing.render(format, &row(), &[row()]);
        assert_eq!(render(r"table {{.ID}}\t{{upper .Name}}").unwrap(), "CONTAINER ID   NAME\nabc            WEB\n");
        assert_eq!(render(r#"{{.Label "a.b"}} {{json .}}"#).unwrap(), "c {\"ID\":\"abc\",\"Name\":\"web\"}\n");
        assert!(render("{{.Nope}}").is_err());
        assert_eq!(render(r#"x.Label {{$.Label "a.b"}} {{".Label "}}"#).unwrap(), "x.Label c .Label \n");
        assert_eq!(align(&format!("{}\tb", "a".repeat(70_000)), 0, 1).len(), 70_003);
    }
}
