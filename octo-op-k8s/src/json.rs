//! What is done to an object as JSON: a user's `patch`, and the server's record of who set which field.

use serde_json::Value;

/// The array's items, or none.
pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The string, or an empty one.
pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Lays `patch` over `base`. Null removes a key, and lists of named things merge by name, as in `kubectl patch`.
pub(crate) fn merge(base: &mut Value, patch: &Value) {
    let keyed_by = |key: &&str| !items(patch).is_empty() && items(patch).iter().all(|item| !item[*key].is_null());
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
        (Value::Array(known), Value::Array(changes), Some(key)) => {
            for change in changes {
                match known.iter_mut().find(|item| item[key] == change[key]) {
                    Some(item) => merge(item, change),
                    None => known.push(change.clone()),
                }
            }
        }
        _ => *base = patch.clone(),
    }
}
