//! Which services run, on which operator, and what each waits for.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::relations;
use crate::config::keys::{Kind, SERVICE};
use crate::config::limits::Reports;
use crate::config::load::Merged;
use crate::config::merge::merge;
use crate::config::template::{Context, Scope, Slot, Wiring};
use crate::config::tree::{Node, Style};
use crate::config::typed::Reader;
use crate::config::{Loaded, Scale, brief};
use crate::model::{Condition, Dependency, Map, Requirement};
use crate::operator::Placement;
use crate::text::suggest;

/// What is settled about a service before the rest of its keys are read.
#[derive(Default)]
pub(super) struct Draft {
    pub depends_on: Map<Dependency>,
    /// Those with `required: false` whose services don't run.
    pub unmet: Map<Dependency>,
    pub requires: Map<Requirement>,
}

pub(super) struct Selection {
    pub active: BTreeMap<usize, Draft>,
    pub inactive: Vec<String>,
}

/// A service's own keys, and those for each operator.
fn variants(service: &Node) -> impl Iterator<Item = &Node> {
    std::iter::once(service).chain(service.entries_at(&["octocompose", "operators"]).map(|(_, node)| node))
}

pub(in crate::config) fn has_image(merged: &Merged, name: &str, service: &Node) -> bool {
    let repo = merged.tree.find(&["repos", "services", name, "docker"]);
    variants(service).chain(repo).any(|node| ["image", "build", "provider"].iter().any(|key| node.get(key).is_some()))
}

/// Whether any operator would find something to run.
pub(in crate::config) fn may_run(merged: &Merged, name: &str, service: &Node) -> bool {
    let paths: [&[&str]; 4] =
        [&["command"], &["entrypoint"], &["octocompose", "external"], &["octocompose", "systemd"]];
    has_image(merged, name, service)
        || merged.tree.find(&["repos", "services", name]).is_some()
        || variants(service).any(|node| paths.iter().any(|path| node.find(path).is_some()))
}

pub(in crate::config) fn is_switched_off(context: &Context<'_>, index: usize, reports: &mut Reports) -> bool {
    let mut reader = Reader::new(context, Scope::of(index), reports);
    let mut flag = |key| reader.field(&context.services[index].node, &SERVICE, key).and_then(|flag| flag.as_bool());
    flag("disabled") == Some(true) || flag("enabled") == Some(false)
}

/// Each service with its operator's overrides and its count from `scale`, and the files' count where that differs.
pub(super) fn place_services<'a>(
    loaded: &'a Loaded,
    placements: &'a Map<Placement>,
    scale: &Map<Scale>,
    reports: &mut Reports,
) -> (Vec<Slot<'a>>, HashMap<usize, u32>) {
    let merged = &loaded.merged;
    let mut early = Context::early(merged, &loaded.name);
    early.operator = Some(&loaded.settings.operator);
    let (mut slots, mut file_replicas) = (vec![], HashMap::new());
    for (index, (name, service)) in merged.tree.entries_at(&["services"]).enumerate() {
        let mut reader = Reader::new(&early, Scope::of(index), reports);
        let target: String = reader.typed_at(service, &SERVICE, &["octocompose", "target"]);
        let placement = placements.get(&target);
        if placement.is_none() {
            let error = merged.error(
                &["services", name, "octocompose", "target"],
                format!("there is no target `{}`", brief(&target)),
            );
            reader.reports.error(error.with_hint(suggest(&target, loaded.settings.targets.keys().map(String::as_str))));
        }
        let mut node = service.clone();
        let is_ours =
            |operator: &str| placement.is_some_and(|placement| placement.names.iter().any(|name| name == operator));
        for (_, over) in service.entries_at(&["octocompose", "operators"]).filter(|(operator, _)| is_ours(operator)) {
            let fixed: [&[&str]; 3] = [&["extends"], &["octocompose", "target"], &["octocompose", "operators"]];
            if let Some(key) = fixed.iter().find_map(|path| over.find(path)) {
                reader.reports.error(merged.files.error(key.at, "this key can't differ by operator"));
            }
            merge(&mut node, over.clone(), &Kind::Service);
        }
        if let Some(wanted) = scale.get(name) {
            let own: Option<u32> = reader.typed_at(&node, &SERVICE, &["scale"]);
            let written = own.or_else(|| reader.typed_at(&node, &SERVICE, &["deploy", "replicas"])).unwrap_or(1);
            if wanted.over.is_none_or(|over| over == written) {
                let count = Node::scalar(&wanted.count.to_string(), Style::Plain, service.at);
                merge(&mut node, Node::map([("scale", count)], service.at), &Kind::Service);
                file_replicas.insert(index, written);
            }
        }
        node.at = service.at;
        slots.push(Slot::new(name, node, target, placement));
    }
    (slots, file_replicas)
}

/// Also gives the context its [`Wiring`].
pub(super) fn select(context: &Context<'_>, reports: &mut Reports) -> Selection {
    let (merged, mut wiring) = (context.merged, Wiring::default());
    let listed = merged.variables.environment.get("COMPOSE_PROFILES").unwrap_or_default().split(',').map(str::trim);
    let profiles: HashSet<&str> = match merged.source.profiles.as_slice() {
        [] => listed.collect(),
        given => given.iter().map(String::as_str).collect(),
    };
    let mut active = BTreeMap::new();
    for (index, Slot { name, node, .. }) in context.services.iter().enumerate() {
        let written = merged.tree.find(&["services", name]).unwrap_or(node);
        if is_switched_off(context, index, reports) {
            wiring.absent.insert(index);
        } else if !merged.mentioned.contains(*name) && !may_run(merged, name, written) {
            let warning =
                merged.files.error(node.at, format!("the service `{name}` has nothing to run, and is left out"));
            reports.warn(warning.with_hint("include the file that defines it, or set `disabled: true` on it"));
            wiring.absent.insert(index);
        } else {
            let own: Vec<String> =
                Reader::new(context, Scope::of(index), reports).typed_at(node, &SERVICE, &["profiles"]);
            if own.is_empty() || profiles.contains("*") || own.iter().any(|profile| profiles.contains(profile.as_str()))
            {
                active.insert(index, Draft { depends_on: dependencies(context, index, reports), ..Draft::default() });
            }
        }
    }
    let (mut wanted, mut seen) = (merged.source.services.clone(), wiring.absent.clone());
    while let Some(name) = wanted.pop() {
        let Some(index) = context.index_of(&name).filter(|index| seen.insert(*index)) else { continue };
        let draft = || Draft { depends_on: dependencies(context, index, reports), ..Draft::default() };
        wanted.extend(active.entry(index).or_insert_with(draft).depends_on.keys().cloned());
    }
    let running: HashSet<usize> = active.keys().copied().collect();
    for (index, draft) in &mut active {
        let slot = &context.services[*index];
        draft.depends_on.retain(|name, dependency| {
            let found = context.index_of(name);
            if let Some(found) = found.filter(|found| running.contains(found)) {
                wiring.jobs.extend((dependency.condition == Some(Condition::Completed)).then_some(found));
                return true;
            }
            let at = slot.node.get("depends_on").and_then(|all| all.entry(name)).unwrap_or(&slot.node).at;
            let fault =
                |why| merged.files.error(at, format!("`{}` depends on `{}`, which {why}", slot.name, brief(name)));
            if !dependency.is_required() {
                if found.is_none() {
                    reports.warn(fault("doesn't exist").with_hint("it isn't required, so nothing waits for it"));
                }
                draft.unmet.insert(name.clone(), dependency.clone());
                return false;
            }
            let (why, hint) = match found {
                None if reports.is_full() => return false,
                None => ("doesn't exist", suggest(name, context.services.iter().map(|slot| slot.name))),
                Some(found) if wiring.absent.contains(&found) => {
                    ("is left out", "enable it, or set `required: false`".into())
                }
                Some(_) => {
                    ("is in no active profile", "give its profile with --profile, or set `required: false`".into())
                }
            };
            reports.error(fault(why).with_hint(hint));
            false
        });
        wiring.jobs.extend(slot.node.find(&["octocompose", "job"]).map(|_| *index));
    }
    wiring.bindings = relations::bind(context, &mut active, reports);
    let is_inactive = |index: &usize| !running.contains(index) && !wiring.absent.contains(index);
    let inactive = (0..context.services.len()).filter(is_inactive).map(|index| context.services[index].name.to_owned());
    let mut inactive: Vec<String> = inactive.collect();
    inactive.sort();
    context.wiring.get_or_init(|| wiring);
    Selection { active, inactive }
}

/// `depends_on`, with what other keys imply.
fn dependencies(context: &Context<'_>, index: usize, reports: &mut Reports) -> Map<Dependency> {
    let node = &context.services[index].node;
    let mut reader = Reader::new(context, Scope::of(index), reports);
    let mut all: Map<Dependency> = reader.typed_at(node, &SERVICE, &["depends_on"]);
    let mut imply = |name: &str, restart| {
        let dependency = Dependency { condition: Some(Condition::Started), required: Some(true), restart };
        all.entry(name.split(':').next().unwrap_or(name).to_owned()).or_insert(dependency);
    };
    reader.typed_at::<Vec<String>>(node, &SERVICE, &["links"]).iter().for_each(|link| imply(link, true));
    for key in ["network_mode", "ipc", "pid", "uts"] {
        if let Some(owner) = reader.typed_at::<String>(node, &SERVICE, &[key]).strip_prefix("service:") {
            imply(owner, true);
        }
    }
    let lenders: Vec<String> = reader.typed_at(node, &SERVICE, &["volumes_from"]);
    lenders.iter().filter(|name| !name.starts_with("container:")).for_each(|name| imply(name, false));
    all
}
