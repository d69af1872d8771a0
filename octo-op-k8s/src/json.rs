//! Helpers for the cluster's objects, which are kept as plain JSON.

use octo_core::Timestamp;
use serde_json::Value;

/// Reads parts of an object, where anything may be missing.
pub(crate) trait Json {
    /// The string, or an empty one.
    fn text(&self) -> &str;
    /// The array's items, or none.
    fn items(&self) -> &[Value];
    /// The integer, or 0.
    fn count(&self) -> i64;
    fn time(&self) -> Option<Timestamp>;
    fn name(&self) -> &str;
    fn uid(&self) -> &str;
    fn label(&self, key: &str) -> &str;
    fn annotation(&self, key: &str) -> &str;
    /// The status condition of this type, or null.
    fn condition(&self, kind: &str) -> &Value;
    fn is_deleted(&self) -> bool;
    fn is_owned_by(&self, uid: &str) -> bool;
}

impl Json for Value {
    fn text(&self) -> &str {
        self.as_str().unwrap_or_default()
    }

    fn items(&self) -> &[Value] {
        self.as_array().map_or(&[], Vec::as_slice)
    }

    fn count(&self) -> i64 {
        self.as_i64().unwrap_or_default()
    }

    fn time(&self) -> Option<Timestamp> {
        self.as_str()?.parse().ok()
    }

    fn name(&self) -> &str {
        self["metadata"]["name"].text()
    }

    fn uid(&self) -> &str {
        self["metadata"]["uid"].text()
    }

    fn label(&self, key: &str) -> &str {
        self["metadata"]["labels"][key].text()
    }

    fn annotation(&self, key: &str) -> &str {
        self["metadata"]["annotations"][key].text()
    }

    fn condition(&self, kind: &str) -> &Value {
        self["status"]["conditions"].items().iter().find(|found| found["type"] == kind).unwrap_or(&Value::Null)
    }

    fn is_deleted(&self) -> bool {
        !self["metadata"]["deletionTimestamp"].is_null()
    }

    fn is_owned_by(&self, uid: &str) -> bool {
        self["metadata"]["ownerReferences"].items().iter().any(|owner| owner["uid"] == uid)
    }
}

/// `value` without nulls, empty lists and empty objects, except where an empty one means something.
pub(crate) fn tidy(mut value: Value) -> Value {
    fn visit(value: &mut Value) -> bool {
        match value {
            Value::Object(fields) => {
                fields.retain(|key, field| visit(field) || (key == "emptyDir" && field.is_object()));
                !fields.is_empty()
            }
            Value::Array(items) => {
                items.retain_mut(visit);
                !items.is_empty()
            }
            other => !other.is_null(),
        }
    }
    visit(&mut value);
    value
}

/// Lays `patch` over `base`. Null removes a key, and lists of named things merge by name, as in `kubectl patch`.
pub(crate) fn merge(base: &mut Value, patch: &Value) {
    let keyed_by = |key: &&str| !patch.items().is_empty() && patch.items().iter().all(|item| !item[*key].is_null());
    match (&mut *base, patch, ["mountPath", "containerPort", "name"].into_iter().find(keyed_by)) {
        (Value::Object(fields), Value::Object(changes), _) => {
            for (key, change) in changes {
                if change.is_null() {
                    fields.remove(key);
                } else {
                    merge(fields.entry(key).or_insert(Value::Null), change);
                }
            }
        }
        (Value::Array(items), Value::Array(changes), Some(key)) => {
            for change in changes {
                match items.iter_mut().find(|item| item[key] == change[key]) {
                    Some(item) => merge(item, change),
                    None => items.push(change.clone()),
                }
            }
        }
        _ => *base = patch.clone(),
    }
}
