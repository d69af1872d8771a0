//! `.consumers`: what a provider knows of the services that are bound to it.

use std::rc::Rc;

use super::value::{Object, Value};
use super::{Context, Outcome, Scope};
use crate::config::brief;
use crate::config::tree::Node;
use crate::{Error, Result};

/// One requirement, as its provider sees it.
pub(super) struct Bound {
    provider: usize,
    consumer: usize,
    data: Node,
}

impl Bound {
    /// The data is the consumer's text, and the provider gets it.
    fn scope(&self) -> Scope {
        Scope { service: Some(self.consumer), ..Scope::of(self.provider) }
    }
}

impl Context<'_> {
    pub(super) fn provisions(&self, provider: usize) -> Option<&Node> {
        self.services[provider].node.find(&["octocompose", "provides"])
    }

    /// The requirements that are bound to the provision `key`, by their service's name and then by their own.
    pub(super) fn consumers(&self, provider: usize, key: &str) -> Result<Option<Value>> {
        let early = || Error::config("`.consumers` can't be used here: this key decides how services are related");
        let wiring = self.wiring.get().ok_or_else(early)?;
        if self.provisions(provider).and_then(|all| all.entry(key)).is_none() {
            return Ok(None);
        }
        let mut found = vec![];
        for (consumer, bindings) in &wiring.bindings {
            self.budget.spend(bindings.len(), 0)?;
            let own = bindings.values().filter(|binding| binding.provider == provider && binding.key == key);
            found.extend(own.map(|binding| Bound { provider, consumer: *consumer, data: binding.data.clone() }));
        }
        found.sort_by_key(|bound| self.services[bound.consumer].name);
        let items = found.into_iter().map(|bound| Object::Bound(Rc::new(bound)).into());
        Ok(Some(Value::List(Rc::new(items.collect()))))
    }

    pub(super) fn of_bound(&self, bound: &Bound, key: &str) -> Outcome<Option<Value>> {
        Ok(match key {
            "name" => Some(Value::string(self.services[bound.consumer].name)),
            "address" if self.has_address(bound)? => self.endpoint(bound.consumer, None, key, bound.scope())?,
            "data" => Some(Value::Tree(bound.data.clone(), bound.scope())),
            _ => None,
        })
    }

    pub(super) fn has_address(&self, bound: &Bound) -> Result<bool> {
        let shape = self.shape(bound.consumer)?;
        Ok(!shape.octocompose.external && !shape.container_ports().is_empty())
    }

    /// The error for using the address of a consumer that has none.
    pub(super) fn no_address(&self, bound: &Bound) -> Error {
        let (provider, consumer) = (self.services[bound.provider].name, self.services[bound.consumer].name);
        let message = format!("`{provider}` needs the address of `{consumer}`, which has no port");
        self.merged.error(&["services", consumer], message).with_hint("give it `ports` or `expose`")
    }

    /// The error for using `key` of `parent`, if that is a consumer's data. It is the consumer that has to mend it.
    pub(super) fn lacking_data(&self, parent: &Value, key: &str) -> Option<Error> {
        let Value::Tree(data, scope) = parent else { return None };
        let (consumer, provider) = scope.service.zip(scope.viewer)?;
        let bindings = self.wiring.get()?.bindings.get(&consumer)?;
        let (requirement, _) =
            bindings.iter().find(|(_, binding)| binding.provider == provider && binding.data.at == data.at)?;
        let (provider, consumer) = (self.services[provider].name, self.services[consumer].name);
        let message = format!("`{provider}` needs `{}` in the data of `{consumer}`", brief(key));
        let hint = format!("add it under `requires.{requirement}.data`");
        Some(self.merged.files.error(data.at, message).with_hint(hint))
    }
}
