//! `config`, `render` and `graph`.

use octo_core::config::{schema, to_yaml};
use octo_core::engine::GraphFormat;
use octo_core::{Error, Result};
use serde_json::{Value, json};

use super::Session;
use super::plan::differences;
use crate::args::{Config, Document, Drawing, Format, Shape};
use crate::console::Console;
use crate::console::style::plural;

impl Session {
    pub(super) async fn config(&self, command: Option<Config>) -> Result<()> {
        // As with Compose, where `config --quiet` only checks.
        let show = Config::Show { service: None, document: Document { format: Format::Yaml, reveal: false } };
        match command.unwrap_or(if self.console.is_quiet() { Config::Validate } else { show }) {
            Config::Validate => {
                let project = self.load(&[]).await?;
                project.validate()?;
                let (stack, destination) = (project.stack(), project.deployment().destination());
                self.summary(&format!(
                    "{} is valid: {} on {destination}.",
                    stack.name,
                    plural(stack.services.len(), "service")
                ))
            }
            Config::Show { service, document } => {
                let project = self.load(service.as_slice()).await?;
                let shown = self.interruptible(project.show(service.as_deref(), document.reveal)).await?;
                let printed = print(&shown, document.format, &self.console);
                // The process ends next, and freeing a large stack would be a sixth of its time.
                std::mem::forget((project, shown));
                printed
            }
            Config::Diff { from, to, reveal, json } => {
                let changes = match from.zip(to) {
                    Some((from, to)) => self.attach(&[]).await?.compare(from, to, reveal.on).await?,
                    None => self.load(&[]).await?.compare(from, reveal.on).await?,
                };
                match changes.as_slice() {
                    _ if json.on => self.console.json(&changes),
                    [] => self.summary("No differences."),
                    changes => self.console.write(differences(changes, "", self.console.palette())),
                }
            }
            Config::Schema { format } => print(&schema(), format, &self.console),
        }
    }

    pub(super) async fn render(&self, document: &Document, shape: Option<Shape>) -> Result<()> {
        let project = self.load(&[]).await?;
        let documents = match shape {
            Some(Shape::Stack) => self.interruptible(project.render_stack(document.reveal)).await?,
            None => self.interruptible(project.render(document.reveal)).await?,
        };
        self.console.finish();
        match document.format {
            Format::Yaml => {
                documents.iter().try_for_each(|one| self.console.document(&format!("---\n{}", to_yaml(one))))
            }
            // kubectl takes no bare array.
            Format::Json if !documents.is_empty() && documents.iter().all(|one| one.get("apiVersion").is_some()) => {
                self.console.json(&json!({"apiVersion": "v1", "kind": "List", "items": documents}))
            }
            Format::Json => self.console.json(&documents),
            Format::Toml => print(&json!({"items": documents}), Format::Toml, &self.console),
        }
    }

    pub(super) async fn graph(&self, drawing: Drawing) -> Result<()> {
        let format = match drawing {
            Drawing::Tree => GraphFormat::Tree,
            Drawing::Mermaid => GraphFormat::Mermaid,
            Drawing::Dot => GraphFormat::Dot,
        };
        self.console.document(&self.load(&[]).await?.graph(format))
    }
}

pub(super) fn print(value: &Value, format: Format, console: &Console) -> Result<()> {
    match format {
        Format::Yaml => console.document(&to_yaml(value)),
        Format::Json => console.json(value),
        Format::Toml => console.document(&toml::to_string_pretty(&to_toml(value, "")?).map_err(Error::failed)?),
    }
}

/// TOML has no null. A key with no value is left out, except where it is there to name something.
fn to_toml(value: &Value, key: &str) -> Result<toml::Value> {
    Ok(match value {
        Value::Null => {
            return Err(
                Error::usage(format!("TOML can't hold the null in the list `{key}`")).with_hint("use `--format json`")
            );
        }
        Value::Bool(truth) => toml::Value::Boolean(*truth),
        Value::Number(number) => match (number.as_i64(), number.as_f64().filter(|_| number.is_f64())) {
            (Some(whole), _) => toml::Value::Integer(whole),
            (_, Some(fraction)) => toml::Value::Float(fraction),
            _ => toml::Value::String(number.to_string()),
        },
        Value::String(text) => toml::Value::String(text.clone()),
        Value::Array(items) => toml::Value::Array(items.iter().map(|item| to_toml(item, key)).collect::<Result<_>>()?),
        Value::Object(entries) => {
            let entries = entries.iter().filter_map(|(name, value)| match value {
                Value::Null if matches!(key, "networks" | "volumes") => {
                    Some(Ok((name.clone(), toml::Table::new().into())))
                }
                Value::Null => None,
                value => Some(to_toml(value, name).map(|value| (name.clone(), value))),
            });
            toml::Value::Table(entries.collect::<Result<_>>()?)
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn toml_keeps_names_whose_value_is_null() {
        let value = json!({"command": null, "networks": {"default": null}, "n": [1, 1.5, u64::MAX]});
        let expected: toml::Table = "n = [1, 1.5, '18446744073709551615']\n[networks.default]".parse().unwrap();
        assert_eq!(to_toml(&value, "").unwrap(), expected.into());
        assert!(to_toml(&json!({"list": [null]}), "").unwrap_err().message().contains("`list`"));
    }
}
