//! The JSON Schema of a stack file, made from the table of keys.

use serde_json::{Value as Json, json};

use super::keys::{Kind, ROOT, SERVICE, Shape};

/// The JSON Schema of a stack file, for editors.
pub fn schema() -> Json {
    let mut schema = of(&ROOT);
    schema["$schema"] = "https://json-schema.org/draft/2020-12/schema".into();
    schema["title"] = "OctoCompose stack".into();
    schema["$defs"] = json!({
        "service": of(&SERVICE),
        "text": {"type": ["string", "number", "boolean", "null"]},
        "computed": {"type": "string", "pattern": "\\$|\\{\\{"},
    });
    schema
}

fn of(kind: &Kind) -> Json {
    let text = || json!({"$ref": "#/$defs/text"});
    let texts = || json!({"type": "array", "items": text()});
    let either = |first: Json, second: Json| json!({"anyOf": [first, second]});
    let mapping = |values: Json| json!({"type": ["object", "null"], "additionalProperties": values});
    match kind {
        Kind::Text | Kind::Span | Kind::Size | Kind::Path | Kind::Url => text(),
        Kind::Bool => json!({"type": ["boolean", "string", "null"]}),
        Kind::Int(least, most) => json!({"type": ["integer", "string", "null"], "minimum": least, "maximum": most}),
        Kind::Float => json!({"type": ["number", "string", "null"]}),
        Kind::Word(words) => either(json!({"enum": words}), json!({"$ref": "#/$defs/computed"})),
        Kind::Any | Kind::Raw => json!({}),
        Kind::Args | Kind::Command => either(text(), texts()),
        Kind::Pairs => either(mapping(text()), texts()),
        Kind::Hosts => either(mapping(of(&Kind::Args)), texts()),
        Kind::List(item) => either(json!({"type": "array", "items": of(item)}), text()),
        Kind::Named(item) | Kind::Table(item) => mapping(of(item)),
        Kind::Record(fields) => {
            let mut record = mapping(false.into());
            record["properties"] = fields.iter().map(|(key, kind)| (*key, of(kind))).collect();
            for (key, kind) in fields.iter().filter(|(key, _)| ["octoctl", "octocompose"].contains(key)) {
                record["properties"][format!("x-{key}")] = of(kind);
            }
            record["patternProperties"] = json!({"^x-": {}});
            record
        }
        Kind::Service => json!({"$ref": "#/$defs/service"}),
        Kind::Sensitive(inner) | Kind::Later(inner) => of(inner),
        Kind::Lift(_, inner)
        | Kind::Shaped(
            Shape::Port | Shape::Mount | Shape::Device | Shape::Ulimit | Shape::Gpus | Shape::Generate,
            inner,
        ) => either(of(inner), text()),
        Kind::Shaped(Shape::Names | Shape::Dependencies, inner) => either(of(inner), texts()),
        Kind::Shaped(shape, inner) => {
            let mut record = of(inner);
            match shape {
                Shape::Open | Shape::Repos => record["additionalProperties"] = true.into(),
                Shape::Resource | Shape::Secret => {
                    record["properties"]["external"] = json!({"type": ["boolean", "string", "object"]})
                }
                _ => {}
            }
            record
        }
    }
}
