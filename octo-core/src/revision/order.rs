//! Who comes before whom.

use std::collections::BTreeSet;

use crate::model::{Map, Service};

/// The names of `services`, each after all it depends on, and otherwise by name.
pub(crate) fn start_order<'a>(services: impl IntoIterator<Item = (&'a String, &'a Service)>) -> Vec<&'a str> {
    let services: std::collections::BTreeMap<&str, &Service> =
        services.into_iter().map(|(name, service)| (name.as_str(), service)).collect();
    let mut dependants: std::collections::BTreeMap<&str, Vec<&str>> = Default::default();
    let mut waits = std::collections::BTreeMap::new();
    for (name, service) in &services {
        let present = service.depends_on.keys().filter(|other| services.contains_key(other.as_str()));
        waits.insert(*name, present.inspect(|other| dependants.entry(other).or_default().push(name)).count());
    }
    let mut free: BTreeSet<&str> = waits.iter().filter(|(_, count)| **count == 0).map(|(name, _)| *name).collect();
    let mut order = vec![];
    while let Some(name) = free.pop_first() {
        order.push(name);
        waits.remove(name);
        for dependant in dependants.remove(name).unwrap_or_default() {
            let count = waits.entry(dependant).or_insert(1);
            *count -= 1;
            free.extend((*count == 0).then_some(dependant));
        }
    }
    // Entries of two revisions can form a cycle that neither had.
    order.extend(waits.into_keys());
    order
}

/// For each service, those of `services` that require it.
pub(crate) fn dependants<'a>(services: impl IntoIterator<Item = (&'a String, &'a Service)>) -> Map<Vec<String>> {
    let mut dependants: Map<Vec<String>> = Map::new();
    for (name, service) in services {
        for (other, _) in service.depends_on.iter().filter(|(_, dependency)| dependency.is_required()) {
            dependants.entry(other.clone()).or_default().push(name.clone());
        }
    }
    dependants
}

/// `roots`, and all that `next` leads to from them.
pub(crate) fn closure<I: IntoIterator<Item = String>>(
    roots: impl IntoIterator<Item = String>,
    next: impl Fn(&str) -> I,
) -> BTreeSet<String> {
    let mut reached = BTreeSet::new();
    let mut pending = Vec::from_iter(roots);
    while let Some(name) = pending.pop() {
        if !reached.contains(&name) {
            pending.extend(next(&name));
            reached.insert(name);
        }
    }
    reached
}

/// `roots`, and all they depend on.
pub(crate) fn with_dependencies(services: &Map<Service>, roots: &[String]) -> BTreeSet<String> {
    let dependencies =
        |name: &str| services.get(name).into_iter().flat_map(|service| service.depends_on.keys().cloned());
    closure(roots.to_vec(), dependencies).into_iter().filter(|name| services.contains_key(name)).collect()
}
