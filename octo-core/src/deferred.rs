//! Text whose value is known only when a unit is built: secrets, a replica's number and ports, parameters.
//!
//! Such a part stands in the model's strings as a placeholder between Unicode noncharacters, which the
//! loader refuses in input. So a [`Stack`](crate::model::Stack) can be shown, stored and compared without
//! holding a secret. The engine expands placeholders before an operator sees a unit; only an operator whose
//! units are [workloads](crate::operator::Granularity::Workload) meets any, for [`Value::Replica`] and
//! external secrets, and translates them with [`expand`].

use base64::Engine as _;

use crate::{Error, Result};

const OPEN: char = '\u{FDD0}';
const CLOSE: char = '\u{FDD1}';
const NEXT: char = '\u{FDD2}';

/// What a secret is shown as.
pub const MASK: &str = "<secret>";

/// Something that is known late.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Value {
    /// The secret with this name.
    Secret(String),
    /// The answer to the prompt for this variable. Treated as a secret that is never stored.
    Prompt(String),
    /// The replica's number, from 0.
    Replica,
    /// Where a replica behind a front listens for this container port.
    Port(u16),
    /// The folder of the unit's own files, on an operator with a host layout.
    Files,
    /// The action's parameter with this name.
    Param(String),
}

impl Value {
    /// The text that stands for this value until it is known.
    pub fn placeholder(&self) -> String {
        match self {
            Self::Secret(name) => node("secret", [name.as_str()]),
            Self::Prompt(name) => node("prompt", [name.as_str()]),
            Self::Param(name) => node("param", [name.as_str()]),
            Self::Port(port) => node("port", [port.to_string().as_str()]),
            Self::Replica => node("replica", []),
            Self::Files => node("files", []),
        }
    }

    /// Whether text made from this must be kept from view.
    pub fn is_secret(&self) -> bool {
        matches!(self, Self::Secret(_) | Self::Prompt(_))
    }

    fn parse(tag: &str, argument: Option<&str>) -> Option<Self> {
        Some(match (tag, argument) {
            ("secret", Some(name)) => Self::Secret(name.to_owned()),
            ("prompt", Some(name)) => Self::Prompt(name.to_owned()),
            ("param", Some(name)) => Self::Param(name.to_owned()),
            ("port", Some(port)) => Self::Port(port.parse().ok()?),
            ("replica" | "each", _) => Self::Replica,
            ("files", _) => Self::Files,
            _ => return None,
        })
    }
}

fn node<'a>(tag: &str, arguments: impl IntoIterator<Item = &'a str>) -> String {
    let mut text = format!("{OPEN}{tag}");
    for argument in arguments {
        text.push(NEXT);
        text.push_str(argument);
    }
    text.push(CLOSE);
    text
}

/// Text that is `variants[replica]`, for a template that branches on the replica's number.
pub(crate) fn per_replica(variants: &[String]) -> String {
    // The last one holds for all further replicas. Without its repeats, scaling leaves a workload's hash as it is.
    let repeats = variants.windows(2).rev().take_while(|pair| pair[0] == pair[1]).count();
    node("each", variants[..variants.len() - repeats].iter().map(String::as_str))
}

/// Applies a template function to text: at once if its arguments are known, otherwise when they are.
///
/// The subject is the last argument. `None` if there is no such function for text with that many arguments.
pub(crate) fn call(function: &str, arguments: &[&str]) -> Option<String> {
    let json = |text: &str| serde_json::Value::from(text).to_string();
    let result = match (function, arguments) {
        ("upper", [text]) => text.to_uppercase(),
        ("lower", [text]) => text.to_lowercase(),
        ("trim", [text]) => text.trim().to_owned(),
        ("replace", [old, new, text]) => text.replace(old, new),
        ("quote" | "toJson", [text]) => json(text),
        ("jsonBody", [text]) => json(text).strip_prefix('"')?.strip_suffix('"')?.to_owned(),
        ("b64enc", [text]) => base64::engine::general_purpose::STANDARD.encode(text),
        ("sha256sum", [text]) => crate::text::sha256(text),
        ("urlquery", [text]) => url::form_urlencoded::byte_serialize(text.as_bytes()).collect(),
        _ => return None,
    };
    Some(if arguments.iter().any(|text| is_deferred(text)) {
        node(function, arguments.iter().copied())
    } else {
        result
    })
}

/// Whether `text` holds a placeholder.
pub fn is_deferred(text: &str) -> bool {
    !text.is_ascii() && text.contains(OPEN)
}

/// Whether `text` holds one of the characters that placeholders are made of. Input must not.
pub(crate) fn has_reserved(text: &str) -> bool {
    !text.is_ascii() && text.contains([OPEN, CLOSE, NEXT])
}

/// Every value that `text` waits for.
pub fn values(text: &str) -> Vec<Value> {
    let named = |node: &str| {
        let mut parts = node.split([NEXT, CLOSE]);
        Value::parse(parts.next()?, parts.next())
    };
    if is_deferred(text) { text.split(OPEN).skip(1).filter_map(named).collect() } else { vec![] }
}

/// Whether `text` is made from a secret.
pub fn is_secret(text: &str) -> bool {
    values(text).iter().any(Value::is_secret)
}

/// A stretch of deferred text.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part<'a> {
    /// Known text.
    Text(&'a str),
    /// A value as it is.
    Value(Value),
    /// A function of values, or a choice between them, with its placeholder.
    Computed(&'a str),
}

/// `text`, cut at its placeholders.
pub fn parts(text: &str) -> Vec<Part<'_>> {
    let (mut parts, mut depth, mut start) = (vec![], 0_usize, 0);
    for (at, mark) in text.match_indices([OPEN, CLOSE]) {
        let opens = mark.starts_with(OPEN);
        if opens && depth == 0 {
            parts.extend((at > start).then(|| Part::Text(&text[start..at])));
            start = at;
        } else if !opens && depth == 1 {
            let whole = &text[start..at + mark.len()];
            let (tag, arguments) = split_node(whole);
            let value = Value::parse(tag, arguments.first().copied()).filter(|_| tag != "each");
            parts.push(value.map_or(Part::Computed(whole), Part::Value));
            start = at + mark.len();
        }
        depth = if opens { depth + 1 } else { depth.saturating_sub(1) };
    }
    parts.extend((start < text.len()).then(|| Part::Text(&text[start..])));
    parts
}

/// `text`, with `change` made to all of it that is known, also in the text of each replica.
pub(crate) fn map_known(text: &str, change: &mut dyn FnMut(&str) -> String) -> String {
    let changed = |part| match part {
        Part::Text(text) => change(text),
        Part::Value(value) => value.placeholder(),
        Part::Computed(whole) => match split_node(whole) {
            ("each", variants) => per_replica(&Vec::from_iter(variants.iter().map(|text| map_known(text, change)))),
            _ => whole.to_owned(),
        },
    };
    parts(text).into_iter().map(changed).collect()
}

fn split_node(node: &str) -> (&str, Vec<&str>) {
    let body = &node[OPEN.len_utf8()..node.len() - CLOSE.len_utf8()];
    let mut depth = 0_usize;
    let mut fields = body.split(|c| {
        depth = (depth + usize::from(c == OPEN)).saturating_sub(usize::from(c == CLOSE));
        c == NEXT && depth == 0
    });
    (fields.next().unwrap_or_default(), fields.collect())
}

/// Replaces each placeholder for which `lookup` has text. The others stay, and so do functions of them.
pub fn expand(text: &str, lookup: &dyn Fn(&Value) -> Option<String>) -> Result<String> {
    if !is_deferred(text) {
        return Ok(text.to_owned());
    }
    let expand_part = |part| match part {
        Part::Text(text) => Ok(text.to_owned()),
        Part::Value(value) => Ok(lookup(&value).unwrap_or_else(|| value.placeholder())),
        Part::Computed(whole) => compute(whole, lookup),
    };
    parts(text).into_iter().map(expand_part).collect()
}

fn compute(whole: &str, lookup: &dyn Fn(&Value) -> Option<String>) -> Result<String> {
    let (tag, arguments) = split_node(whole);
    let arguments = arguments.into_iter().map(|text| expand(text, lookup)).collect::<Result<Vec<_>>>()?;
    let computed = match (tag, lookup(&Value::Replica).and_then(|number| number.parse::<usize>().ok())) {
        ("each", Some(replica)) => arguments.get(replica).or(arguments.last()).cloned(),
        ("each", None) => Some(per_replica(&arguments)),
        _ => call(tag, &arguments.iter().map(String::as_str).collect::<Vec<_>>()),
    };
    computed.ok_or_else(|| Error::state(format!("stored text uses `{tag}`, which this version doesn't know")))
}

/// `text` for a person: whatever is made from a secret is [`MASK`], and other late values are named.
pub fn masked(text: &str) -> String {
    let show = |part| match part {
        Part::Text(text) => text.to_owned(),
        Part::Value(Value::Replica) => "<replica>".to_owned(),
        Part::Value(Value::Port(port)) => format!("<port {port}>"),
        Part::Value(Value::Files) => "<files>".to_owned(),
        Part::Value(Value::Param(name)) => format!("<param {name}>"),
        Part::Computed(whole) if !is_secret(whole) => "<computed>".to_owned(),
        Part::Value(_) | Part::Computed(_) => MASK.to_owned(),
    };
    if is_deferred(text) { parts(text).into_iter().map(show).collect() } else { text.to_owned() }
}

/// Passes every string in `json` that holds a placeholder through `change`.
pub(crate) fn map_json(json: &mut serde_json::Value, change: &mut dyn FnMut(&str) -> Result<String>) -> Result<()> {
    match json {
        serde_json::Value::String(text) if is_deferred(text) => *text = change(text)?,
        serde_json::Value::Array(items) => items.iter_mut().try_for_each(|item| map_json(item, change))?,
        serde_json::Value::Object(fields) => fields.values_mut().try_for_each(|item| map_json(item, change))?,
        _ => {}
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_wait_for_their_values_and_secrets_stay_masked() {
        let secret = Value::Secret("pw".into()).placeholder();
        let encoded = call("b64enc", &[&format!("app:{secret}")]).unwrap();
        let text = format!("{}-{encoded}", Value::Replica.placeholder());
        assert_eq!(values(&text), [Value::Replica, Value::Secret("pw".into())]);
        assert_eq!(masked(&text), "<replica>-<secret>");

        let half = expand(&text, &|value| (*value == Value::Replica).then(|| "2".into())).unwrap();
        assert_eq!(masked(&half), "2-<secret>");
        assert_eq!(expand(&half, &|_| Some("x".into())).unwrap(), "2-YXBwOng=");
    }

    #[test]
    fn a_replica_gets_its_own_variant() {
        let text = per_replica(&["primary".into(), format!("copy {}", Value::Replica.placeholder())]);
        assert_eq!(expand(&text, &|_| Some("0".into())).unwrap(), "primary");
        assert_eq!(expand(&text, &|_| Some("1".into())).unwrap(), "copy 1");
    }
}
