//! The free-form entries of `configs`.

use serde_json::{Value as Json, json};

use super::Resolver;
use crate::config::keys::Kind;
use crate::config::template::Scope;
use crate::config::tree::Node;
use crate::config::{brief, output};
use crate::text::suggest;

const VALUES: Kind = Kind::Sensitive(&Kind::Any);

impl Resolver<'_, '_> {
    pub(super) fn add_values(&mut self) {
        let (context, merged) = (self.context, self.context.merged);
        for (name, node) in context.configs.entries() {
            let options = self.stack.services.get(name).and_then(|service| service.octocompose.config.clone());
            if let Some(globals) = options.as_ref().and_then(|options| options.globals.as_deref())
                && merged.tree.get("globals").and_then(|all| all.entry(globals)).is_none()
            {
                let path = ["services", name, "octocompose", "config", "globals"];
                let hint = suggest(globals, merged.tree.entries_at(&["globals"]).map(|(name, _)| name));
                self.reports
                    .error(merged.error(&path, format!("there are no globals `{}`", brief(globals))).with_hint(hint));
            }
            if self.stack.configs.contains_key(name) {
                continue;
            }
            let owner = context.index_of(name).filter(|_| self.stack.services.contains_key(name));
            let values = self
                .reader(owner.map_or(Scope::only_shown(), Scope::of))
                .read(node, &VALUES, name)
                .unwrap_or(Json::Null);
            if let (Some(options), Some(rendered)) = (options, self.stack.rendered.get_mut(name)) {
                let compiled = if options.with_service_name { json!({name: values}) } else { values.clone() };
                rendered.values = Some(output::to_json(&compiled));
            }
            self.stack.values.insert(name.to_owned(), values);
        }
        // A service that is not active may be the one that reads a value.
        for (name, node) in merged.tree.entries_at(&["configs"]).filter(|_| self.stack.inactive.is_empty()) {
            let is_given_whole = self.stack.rendered.get(name).is_some_and(|rendered| rendered.values.is_some());
            if merged.chart_values.contains(name) && !is_given_whole && !self.stack.configs.contains_key(name) {
                for (path, unread) in unread(node, format!("configs.{name}"), self) {
                    let warning = merged
                        .files
                        .error(unread.at, format!("nothing reads `{}`, so setting it has no effect", brief(&path)));
                    self.reports.warn(warning.with_hint("check its name against the chart's own `configs`"));
                }
            }
        }
    }
}

/// The values under `node` that the user's own files set, and that no template has read.
fn unread<'n>(node: &'n Node, path: String, resolver: &Resolver<'_, '_>) -> Vec<(String, &'n Node)> {
    if node.is_map() {
        let children =
            node.entries().flat_map(|(key, child)| unread(child, format!("{}.{}", brief(&path), brief(key)), resolver));
        return children.take(crate::config::limits::REPORTS).collect();
    }
    let context = resolver.context;
    let is_idle = !context.merged.files.of(node.at).included && !context.read.borrow().contains(&node.at);
    Vec::from_iter(is_idle.then_some((path, node)))
}
