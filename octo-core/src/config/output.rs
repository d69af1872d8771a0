//! Writes a stack, or any JSON value, as text.

use serde_json::{Value as Json, json};

use super::folders::is_part;
use crate::deferred;
use crate::model::{Service, Stack};

/// What `config show` prints. `text` turns each string with placeholders into what is shown; `$` is doubled after it.
pub(crate) fn show(stack: &Stack, text: &dyn Fn(&str) -> String) -> Json {
    let services: serde_json::Map<_, _> = stack
        .services
        .iter()
        .map(|(name, service)| (name.clone(), show_service(service, stack.shown.get(name))))
        .collect();
    let values = stack.values.iter().map(|(name, values)| (name.clone(), values.clone()));
    let configs = stack.configs.iter().filter(|(name, _)| !is_part(name));
    let configs = configs.map(|(name, config)| (name.clone(), json!(config))).chain(values);
    let secrets = stack.secrets.iter().filter(|(name, _)| !is_part(name));
    let sections = [
        ("name", json!(stack.name)),
        ("services", services.into()),
        ("networks", json!(stack.networks)),
        ("volumes", json!(stack.volumes)),
        ("secrets", secrets.map(|(name, secret)| (name.clone(), json!(secret))).collect()),
        ("configs", configs.collect()),
        ("repos", json!(stack.repos)),
        ("octoctl", json!(stack.octoctl)),
    ];
    let is_shown = |(key, section): &(&str, Json)| *key == "services" || *section != json!({});
    let mut shown = sections.into_iter().filter(is_shown).collect();
    finish(&mut shown, text);
    shown
}

pub(super) fn show_service(service: &Service, used_up: Option<&Json>) -> Json {
    let mut shown = json!(service);
    if let Some(used_up) = used_up {
        lay_over(&mut shown, used_up);
    }
    if let Some((count, deploy)) = service.scale.zip(shown.get_mut("deploy")) {
        deploy["replicas"] = count.into();
    }
    // The first `init` steps were made from these hooks.
    if let Some(hooks) = shown["pre_start"].as_array().map(Vec::len).filter(|hooks| *hooks > 0) {
        shown["octocompose"]["init"] = json!(service.octocompose.init.get(hooks..));
    }
    // The globals are already laid under the service's values.
    shown.pointer_mut("/octocompose/config").and_then(Json::as_object_mut).map(|options| options.remove("globals"));
    shown
}

pub(super) fn lay_over(base: &mut Json, over: &Json) {
    match over {
        Json::Object(fields) if !fields.is_empty() => {
            fields.iter().for_each(|(key, value)| lay_over(&mut base[key], value))
        }
        other => base.clone_from(other),
    }
}

pub(super) fn finish(json: &mut Json, shown: &dyn Fn(&str) -> String) {
    match json {
        Json::String(text) if deferred::is_deferred(text) => *text = shown(text).replace('$', "$$"),
        Json::String(text) if text.contains('$') => *text = text.replace('$', "$$"),
        Json::Array(items) => items.iter_mut().for_each(|item| finish(item, shown)),
        Json::Object(fields) => fields.values_mut().for_each(|item| finish(item, shown)),
        _ => {}
    }
}

/// `text` in JSON's quotes, which YAML reads too. A late value in it is escaped once it is known.
fn quoted(text: &str) -> String {
    if deferred::is_deferred(text) {
        return format!("\"{}\"", deferred::call("jsonBody", &[text]).unwrap_or_default());
    }
    crate::text::json_as_yaml(Json::from(text).to_string())
}

/// Compact JSON that stays valid whatever its late values turn out to be.
pub(super) fn to_json(value: &Json) -> String {
    match value {
        Json::String(text) => quoted(text),
        Json::Array(items) => format!("[{}]", items.iter().map(to_json).collect::<Vec<_>>().join(",")),
        Json::Object(fields) => {
            let fields: Vec<_> =
                fields.iter().map(|(key, value)| format!("{}:{}", quoted(key), to_json(value))).collect();
            format!("{{{}}}", fields.join(","))
        }
        other => other.to_string(),
    }
}

/// `value` as a YAML document that YAML 1.1 and 1.2 readers read the same.
pub fn to_yaml(value: &Json) -> String {
    let mut out = String::new();
    write_yaml(value, 0, &mut out);
    out
}

/// Writes `value` from where `out` ends, indenting its further lines.
fn write_yaml(value: &Json, indent: usize, out: &mut String) {
    let margin =
        |out: &mut String, index: usize| out.extend(std::iter::repeat_n(' ', if index == 0 { 0 } else { indent }));
    match value {
        Json::Object(fields) if !fields.is_empty() => {
            for (index, (key, value)) in fields.iter().enumerate() {
                margin(out, index);
                // A key that stands on the line of its value may have 1024 characters.
                match scalar(key) {
                    key if key.len() > 1000 => *out += &format!("? {key}\n{:indent$}:", ""),
                    key => *out += &(key + ":"),
                }
                let is_block = value.as_object().is_some_and(|all| !all.is_empty())
                    || value.as_array().is_some_and(|all| !all.is_empty());
                out.push(if is_block { '\n' } else { ' ' });
                out.extend(std::iter::repeat_n(' ', if is_block { indent + 2 } else { 0 }));
                write_yaml(value, indent + 2, out);
            }
        }
        Json::Array(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                margin(out, index);
                *out += "- ";
                write_yaml(item, indent + 2, out);
            }
        }
        Json::String(text) if indent > 0 && is_block_text(text) => {
            *out += if text.ends_with('\n') { "|\n" } else { "|-\n" };
            for line in text.lines() {
                *out += &format!("{:width$}{line}\n", "", width = if line.is_empty() { 0 } else { indent });
            }
        }
        Json::String(text) => *out += &(scalar(text) + "\n"),
        // YAML 1.1 takes an exponent for a number only after a fraction, and with a sign.
        Json::Number(number) if number.to_string().contains('e') => {
            let digits = number.as_f64().unwrap_or_default().to_string();
            *out += &format!("{digits}{}\n", if digits.contains('.') { "" } else { ".0" });
        }
        other => *out += &format!("{other}\n"),
    }
}

/// Whether `text` has several lines, and reads back the same as a literal block.
fn is_block_text(text: &str) -> bool {
    text.trim_end().contains('\n')
        && !text.starts_with([' ', '\n'])
        && !text.ends_with("\n\n")
        && text.chars().all(|c| c == '\n' || c == ' ' || c.is_ascii_graphic() || c.is_alphanumeric())
        && text.lines().all(|line| !line.ends_with(' '))
}

/// `text` without quotes, if no reader could take it for anything else.
fn scalar(text: &str) -> String {
    const WORDS: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/' || c == '_')
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b" _-./:@=+,$()".contains(&byte))
        && !text.ends_with([':', ' '])
        && !text.contains(": ")
        && !WORDS.iter().any(|word| word.eq_ignore_ascii_case(text));
    if is_plain { text.to_owned() } else { quoted(text) }
}
