//! A Stack's spec as a stack file, and errors in that file as errors in the spec.

use octo_core::model::Map;
use octo_core::{Error, ErrorKind, Result, Source, StackFile};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::status::shorten;

const FILE: &str = "octo.json";
/// The keys of `octoctl` that go to the operator. The engine refuses all others of a confined stack, but `engine`.
const OPERATOR_KEYS: [&str; 3] = ["name", "namespace", "storage_class"];
const SHOWN_ERRORS: usize = 10;

/// A spec, written with each value on a line of its own.
#[derive(Default)]
pub(super) struct Spec {
    pub operator_keys: Map<Value>,
    text: String,
    /// For each line, the line of the value around it, and its key or index there.
    lines: Vec<(usize, String)>,
}

impl Spec {
    pub fn read(raw: &RawValue) -> Result<Self> {
        let mut tree: Value = serde_json::from_str(raw.get())
            .map_err(|_| Error::config("the spec is nested too deeply, or holds a number that is too large"))?;
        let mut spec = Self::default();
        if let Some(settings) = tree.get_mut("octoctl").and_then(Value::as_object_mut) {
            settings.retain(|key, value| !(key == "operator" && value == "kubernetes"));
            spec.operator_keys = OPERATOR_KEYS.iter().filter_map(|key| settings.remove_entry(*key)).collect();
        }
        spec.write(&tree, 0, "spec".to_owned());
        Ok(spec)
    }

    /// A spec that leads to the same deployment as `raw`, however wrong that is. Loading needs some service.
    pub fn bare(raw: &RawValue) -> Self {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Outline {
            octoctl: Settings,
        }
        #[derive(Default, Deserialize)]
        struct Settings {
            name: Option<String>,
            storage_class: Option<Value>,
        }
        let Settings { name, storage_class } = serde_json::from_str::<Outline>(raw.get()).unwrap_or_default().octoctl;
        let keys = [("name", name.map(Value::from)), ("storage_class", storage_class.filter(Value::is_string))];
        let operator_keys = keys.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect();
        Self { operator_keys, text: r#"{"services": {"unread": {}}}"#.to_owned(), lines: vec![] }
    }

    fn write(&mut self, value: &Value, around: usize, step: String) {
        let line = self.lines.len();
        self.lines.push((around, step));
        let (brackets, children): (_, Vec<_>) = match value {
            Value::Object(fields) => (['{', '}'], fields.iter().map(|(key, field)| (Some(key), field)).collect()),
            Value::Array(items) => (['[', ']'], items.iter().map(|item| (None, item)).collect()),
            scalar => return self.text.push_str(&scalar_text(scalar)),
        };
        self.text.push(brackets[0]);
        for (index, (key, child)) in children.into_iter().enumerate() {
            self.text.push_str(if index == 0 { "\n " } else { ",\n " });
            self.text.extend(key.map(|key| format!("{}: ", scalar_text(&key.as_str().into()))));
            self.write(child, line, key.map_or_else(|| format!("[{index}]"), |key| format!(".{key}")));
        }
        self.text.push(brackets[1]);
    }

    pub fn source(&self, project: &str) -> Source {
        let mut source = Source::in_dir("/").with_file(StackFile::Text(FILE.into(), self.text.clone()));
        (source.project, source.operator) = (Some(project.to_owned()), Some("kubernetes".to_owned()));
        source.confined = true;
        source
    }

    /// The error for the Stack's author, who knows keys and not lines.
    pub fn describe(&self, error: &Error) -> String {
        let one = |error: &Error| {
            let place = error.place().and_then(|place| self.path(place.line.checked_sub(1)?));
            let mut text = format!("{}{}", place.map(|path| path + ": ").unwrap_or_default(), error.message());
            // The other hints tell which command to run next.
            let is_authors = matches!(error.kind(), ErrorKind::Config | ErrorKind::Usage | ErrorKind::Unsupported);
            text.extend(error.hint().filter(|_| is_authors).map(|hint| format!(" ({hint})")));
            text.extend(error.details().iter().map(|line| format!("\n  {line}")));
            text
        };
        let all = [error].into_iter().chain(error.others()).take(SHOWN_ERRORS);
        all.map(one).collect::<Vec<_>>().join("\n")
    }

    fn path(&self, mut line: usize) -> Option<String> {
        let mut path = String::new();
        loop {
            let (around, step) = self.lines.get(line)?;
            path.insert_str(0, &shorten(step, 100));
            if line == 0 {
                return Some(path);
            }
            line = *around;
        }
    }
}

/// JSON that is also YAML, which refuses or folds some characters unless they are escaped.
fn scalar_text(scalar: &Value) -> String {
    crate::api::as_yaml_too(scalar).get().to_owned()
}

#[cfg(test)]
mod tests {
    use octo_core::Place;
    use serde_json::json;

    use super::*;

    fn raw(text: impl ToString) -> Box<RawValue> {
        RawValue::from_string(text.to_string()).unwrap()
    }

    #[test]
    fn the_text_holds_the_spec_and_each_line_leads_back_to_its_key() {
        let services = json!({"web": {"command": ["a\nb\u{2028}", 7], "labels": {}, "user": null}});
        let settings = json!({"operator": "kubernetes", "name": "one", "token": "t"});
        let spec = Spec::read(&raw(json!({"octoctl": settings, "services": services}))).unwrap();
        let written: Value = serde_json::from_str(&spec.text).unwrap();
        assert_eq!(written, json!({"octoctl": {"token": "t"}, "services": services}));
        assert_eq!(json!(spec.operator_keys), json!({"name": "one"}));

        let line = spec.text.lines().position(|line| line.starts_with(" 7")).unwrap() + 1;
        let error = Error::config("wrong").at(Place::new(FILE, line, 1)).with_hint("mend it");
        assert_eq!(spec.describe(&error), "spec.services.web.command[1]: wrong (mend it)");
    }

    #[test]
    fn a_spec_that_is_too_deep_to_read_still_names_its_instance() {
        let deep =
            raw(format!(r#"{{"x-deep": {}{}, "octoctl": {{"name": "one"}}}}"#, "[".repeat(900), "]".repeat(900)));
        assert!(Spec::read(&deep).is_err());
        assert_eq!(Spec::bare(&deep).operator_keys["name"], "one");
    }
}
