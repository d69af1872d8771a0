//! The functions of templates.

use std::cmp::Ordering;
use std::rc::Rc;

use regex_lite::RegexBuilder;
use serde_json::Value as Json;

use super::value::Value;
use super::{Context, Outcome, Scope};
use crate::config::limits::REGEX_BYTES;
use crate::config::tree::plain_value;
use crate::config::variables::refuse_reserved;
use crate::config::{brief, output};
use crate::text::suggest;
use crate::{Error, Result, deferred};

#[rustfmt::skip]
const NAMES: [&str; 32] = [
    "and", "or", "not", "eq", "ne", "lt", "le", "gt", "ge", "len", "index", "slice", "print", "println", "printf",
    "html", "js", "urlquery", "default", "required", "upper", "lower", "trim", "replace", "join", "quote", "b64enc",
    "sha256sum", "toJson", "toYaml", "regexMatch", "fail",
];

pub(super) fn call(context: &Context<'_>, scope: Scope, name: &str, arguments: &[Value]) -> Outcome<Value> {
    let text = |value| context.printed(value, scope);
    let known = |value| Value::require_known(value).and_then(|()| text(value));
    // A secret counts as given, since what it holds can't be looked at.
    let is_given = |value: &Value| match value.text().map(deferred::values) {
        Some(late) if late.iter().any(|late| *late != deferred::Value::Replica) => Ok(true),
        _ => context.is_true(value, scope),
    };
    Ok(match (name, arguments) {
        ("not", [value]) => Value::plain(!context.is_true(value, scope)?),
        ("eq", [first, others @ ..]) if !others.is_empty() => {
            let equal = others.iter().map(|other| is_equal(first, other)).collect::<Outcome<Vec<_>>>()?;
            Value::plain(equal.contains(&true))
        }
        ("ne", [first, second]) => Value::plain(!is_equal(first, second)?),
        ("lt" | "le" | "gt" | "ge", [first, second]) => {
            let by_text = known(first)?.cmp(known(second)?);
            let both_text = matches!((first, second), (Value::Text(_), Value::Text(_)));
            let numbers = first.number().zip(second.number()).filter(|_| !both_text);
            let order = numbers.map_or(by_text, |(first, second)| first.total_cmp(&second));
            Value::plain(match order {
                Ordering::Equal => name.ends_with('e'),
                Ordering::Less => name.starts_with('l'),
                Ordering::Greater => name.starts_with('g'),
            })
        }
        ("len", [Value::List(items)]) => Value::plain(items.len()),
        ("len", [value @ (Value::Tree(..) | Value::Object(_))]) => Value::plain(context.keys(value, scope)?.len()),
        ("len", [value]) => Value::plain(known(value)?.len()),
        ("index", [value, keys @ ..]) => {
            keys.iter().try_fold(value.clone(), |value, key| context.field(&value, known(key)?, scope))?
        }
        ("slice", [value, bounds @ ..]) if bounds.len() <= 2 => {
            let bounds = bounds.iter().map(known).collect::<Outcome<Vec<_>>>()?;
            let range = |length| {
                let bound = |index: usize, default| bounds.get(index).map_or(Some(default), |text| text.parse().ok());
                Some(bound(0, 0)?..bound(1, length)?)
            };
            let part = match value {
                Value::List(items) => {
                    context.budget.spend(items.len(), 0)?;
                    range(items.len())
                        .and_then(|range| items.get(range))
                        .map(|part| Value::List(Rc::new(part.to_vec())))
                }
                _ => known(value).map(|text| range(text.len()).and_then(|range| text.get(range)).map(Value::string))?,
            };
            part.ok_or_else(|| Error::config("the bounds of `slice` are outside its value"))?
        }
        ("print" | "println", _) => {
            let mut out = String::new();
            for (index, value) in arguments.iter().enumerate() {
                let plain = |index: usize| matches!(arguments[index], Value::Plain(_));
                out += if index > 0 && (name == "println" || (plain(index) && plain(index - 1))) { " " } else { "" };
                out += text(value)?;
            }
            Value::string(if name == "println" { out + "\n" } else { out })
        }
        ("printf", [format, values @ ..]) => Value::string(printf(context, scope, known(format)?, values)?),
        ("html", [value]) => Value::string(gotmpl::html_escape(known(value)?)),
        ("js", [value]) => Value::string(gotmpl::js_escape(known(value)?)),
        ("default", [fallback, value]) => if is_given(value)? { value } else { fallback }.clone(),
        ("required", [message, value]) if value.is_absent() || value.text() == Some("") => {
            return Err(Error::config(deferred::masked(text(message)?)).into());
        }
        ("required", [_, value]) => value.clone(),
        ("fail", [message]) => return Err(Error::config(deferred::masked(text(message)?)).into()),
        ("fail", [message, hint, culprit @ ..]) if culprit.len() <= 1 => {
            let error = Error::config(deferred::masked(text(message)?)).with_hint(deferred::masked(text(hint)?));
            return Err(match culprit {
                [Value::Tree(node, _)] => context.merged.files.locate(node.at, error).into(),
                _ => error.into(),
            });
        }
        ("regexMatch", [pattern, subject]) => Value::plain(matches(context, known(pattern)?, known(subject)?)?),
        ("join", [separator, Value::List(items)]) => {
            let (separator, items) = (text(separator)?, items.iter().map(text).collect::<Outcome<Vec<_>>>()?);
            context.budget.spend(items.len(), items.iter().map(|item| item.len() + separator.len()).sum())?;
            Value::string(items.join(separator))
        }
        ("join", [_, value]) => Value::string(text(value)?),
        ("toJson", [value]) => Value::string(output::to_json(&json(context, scope, value)?)),
        ("toYaml", [value]) => Value::string(output::to_yaml(&json(context, scope, value)?).trim_end()),
        _ => {
            let texts = match NAMES.contains(&name) {
                true => arguments.iter().map(text).collect::<Outcome<Vec<_>>>()?,
                false => {
                    let error = Error::config(format!("there is no function `{}`", brief(name)));
                    return Err(error.with_hint(suggest(name, NAMES)).into());
                }
            };
            Value::string(text_function(context, name, &texts)?)
        }
    })
}

fn text_function(context: &Context<'_>, name: &str, texts: &[&str]) -> Result<String> {
    let depth = texts.iter().map(|text| nesting(text)).max().unwrap_or(0);
    if let ("replace", [old, new, subject]) = (name, texts) {
        // With a late value among them, any character may turn out to be a match.
        let matches = if depth > 0 { subject.len() + 1 } else { subject.matches(old).count() };
        context.budget.spend(0, matches.saturating_mul(new.len()))?;
    }
    if depth > 4 || (name == "replace" && depth > 1 && texts.get(1).is_some_and(|new| new.len() > 8)) {
        return Err(Error::config(
            "too many functions are applied to a secret, or to another value that is known late",
        ));
    }
    let wrong = || Error::config(format!("`{name}` can't take {} arguments", texts.len()));
    deferred::call(name, texts).ok_or_else(wrong)
}

fn matches(context: &Context<'_>, pattern: &str, subject: &str) -> Result<bool> {
    // Matching takes time for each pair of a character and a state, so the states are bounded too.
    context.budget.spend(200 + pattern.len() + subject.len() * 8, 0)?;
    let regex = RegexBuilder::new(pattern).size_limit(REGEX_BYTES).build();
    let wrong = |cause| Error::config(format!("`regexMatch` can't use the pattern `{}`: {cause}", brief(pattern)));
    Ok(regex.map_err(wrong)?.is_match(subject))
}

fn is_equal(first: &Value, second: &Value) -> Outcome<bool> {
    first.require_known().and(second.require_known())?;
    Ok(match (first, second) {
        (Value::Plain(a), Value::Plain(b)) if a.contains('.') || b.contains('.') => {
            a == b || (first.number().is_some() && first.number() == second.number())
        }
        (Value::Plain(a) | Value::Text(a), Value::Plain(b) | Value::Text(b)) => a == b,
        _ if first.is_absent() || second.is_absent() => first.is_absent() && second.is_absent(),
        _ => return Err(Error::config("lists and mappings can't be compared").into()),
    })
}

fn json(context: &Context<'_>, scope: Scope, value: &Value) -> Outcome<Json> {
    // Indentation makes a value cost more the deeper it is.
    context.budget.spend(3, value.text().map_or(0, str::len) + 2 * context.depth.get())?;
    context.nested(|| match value {
        Value::Nil => Ok(Json::Null),
        Value::Missing(_) => Err(context.absent(value, scope).into()),
        Value::Text(text) => Ok(Json::from(&**text)),
        Value::Plain(text) => Ok(plain_value(text)),
        Value::List(items) => items.iter().map(|item| json(context, scope, item)).collect(),
        Value::Tree(..) | Value::Object(_) => {
            let entry = |key: String| Ok((key.clone(), json(context, scope, &context.field(value, &key, scope)?)?));
            context.keys(value, scope)?.into_iter().map(entry).collect::<Outcome<_>>().map(Json::Object)
        }
    })
}

/// One verb at a time, so that `%s` and `%v` keep a value's text and can take late values.
fn printf(context: &Context<'_>, scope: Scope, mut format: &str, values: &[Value]) -> Outcome<String> {
    let (mut out, mut values) = (String::new(), values.iter());
    while let Some((before, rest)) = format.split_once('%') {
        let end = rest.find(|c: char| !matches!(c, '0'..='9' | '.' | '+' | '-' | '#' | ' ')).unwrap_or(rest.len());
        let verb = rest[end..].chars().next().filter(|verb| verb.is_ascii_alphabetic() || *verb == '%');
        let verb = verb.ok_or_else(|| Error::config("`printf` has a `%` with no verb after it"))?;
        (out, format) = (out + before, &rest[end + 1..]);
        if verb == '%' {
            out.push('%');
            continue;
        }
        let value = values.next().ok_or_else(|| Error::config("`printf` has more verbs than values"))?;
        let text = context.printed(value, scope)?;
        let piece = match &rest[..=end] {
            "s" | "v" | "d" => text.to_owned(),
            "q" => text_function(context, "quote", &[text])?,
            spec => {
                value.require_known()?;
                let argument = match (text.parse(), value.number(), verb) {
                    (_, _, 's' | 'q' | 'v') => gotmpl::Value::String(text.into()),
                    (_, Some(number), 'e' | 'E' | 'f' | 'F' | 'g' | 'G') => gotmpl::Value::Float(number),
                    (Ok(number), ..) => gotmpl::Value::Int(number),
                    (.., 't') => gotmpl::Value::Bool(context.is_true(value, scope)?),
                    _ => gotmpl::Value::String(text.into()),
                };
                context.budget.spend(40, 0)?;
                let piece =
                    gotmpl::execute(&format!("{{{{printf \"%{spec}\" .}}}}"), &argument).map_err(Error::config)?;
                refuse_reserved(&piece).map(|()| piece)?
            }
        };
        context.budget.spend(1, piece.len())?;
        out += &piece;
    }
    match values.next() {
        Some(_) => Err(Error::config("`printf` has more values than verbs").into()),
        None => Ok(out + format),
    }
}

/// How deep the placeholders in `text` lie inside each other.
fn nesting(text: &str) -> usize {
    let depths = text.matches(['\u{FDD0}', '\u{FDD1}']).scan(0_usize, |depth, mark| {
        *depth = if mark == "\u{FDD0}" { *depth + 1 } else { depth.saturating_sub(1) };
        Some(*depth)
    });
    depths.max().unwrap_or(0)
}
