//! The variables that a Procfile's processes have from their caller. Any may be a token, so they are kept as secrets are.

use crate::deferred::{MASK, Value};
use crate::model::{Map, Rendered, Service};
use crate::revision::entry::Entry;
use crate::state::secrets::{INHERITED, Secrets};

fn each_value(name: &str, service: &mut Service, rendered: &Map<Rendered>, mut change: impl FnMut(&str, &mut String)) {
    for variable in rendered.get(name).into_iter().flat_map(|rendered| &rendered.inherited) {
        if let Some(Some(value)) = service.environment.get_mut(variable) {
            change(variable, value);
        }
    }
}

/// Moves their values from the entry to `secrets`, so that no revision holds them.
pub(super) fn put_away(entry: &mut Entry, rendered: &Map<Rendered>, secrets: &Secrets) {
    each_value(&entry.name, &mut entry.service, rendered, |variable, value| {
        // One that is asked for is never stored.
        if !crate::deferred::is_deferred(value) {
            let key = format!("{variable}{INHERITED}");
            entry.secrets.insert(key.clone(), secrets.add_variable(value));
            *value = Value::Secret(key).placeholder();
        }
    });
}

/// Makes the service `name` fit to be printed.
pub(super) fn mask(name: &str, service: &mut Service, rendered: &Map<Rendered>) {
    each_value(name, service, rendered, |_, value| MASK.clone_into(value));
}
