//! Binds what services require to what others provide.

use std::collections::{BTreeMap, HashMap};

use super::select::Draft;
use crate::config::keys::SERVICE;
use crate::config::limits::Reports;
use crate::config::template::{Binding, Context, Scope};
use crate::config::tree::Node;
use crate::config::typed::Reader;
use crate::config::{brief, chain};
use crate::model::{Condition, Dependency, Map, Requirement};
use crate::text::suggest;
use crate::{Error, Result};

struct Offer<'a> {
    provider: usize,
    key: &'a str,
    provision: &'a Node,
}

/// Fills in each draft's `requires`, and the dependencies that follow from them.
pub(super) fn bind(
    context: &Context<'_>,
    active: &mut BTreeMap<usize, Draft>,
    reports: &mut Reports,
) -> HashMap<usize, Map<Binding>> {
    let files = &context.merged.files;
    let mut offers: Map<BTreeMap<usize, Vec<Offer<'_>>>> = Map::new();
    for provider in active.keys().copied() {
        for (key, provision) in context.services[provider].node.entries_at(&["octocompose", "provides"]) {
            let interface = provision
                .get("interface")
                .and_then(|name| Reader::new(context, Scope::of(provider), reports).known(name, "interface"));
            match interface {
                Some(interface) => offers.entry(interface).or_default().entry(provider).or_default().push(Offer {
                    provider,
                    key,
                    provision,
                }),
                None => reports.error(files.error(provision.at, format!("the provision `{key}` needs an `interface`"))),
            }
        }
    }
    let mut bindings: HashMap<usize, Map<Binding>> = HashMap::new();
    for (consumer, draft) in active {
        let node = &context.services[*consumer].node;
        draft.requires =
            Reader::new(context, Scope::of(*consumer), reports).typed_at(node, &SERVICE, &["octocompose", "requires"]);
        for (key, requirement) in &mut draft.requires {
            if reports.is_full() {
                break;
            }
            let written = node.find(&["octocompose", "requires"]).and_then(|all| all.entry(key)).unwrap_or(node);
            let at = written.at;
            let chosen = choose(context, *consumer, key, requirement, &offers).map_err(|error| files.locate(at, error));
            let offer = reports.keep(chosen).flatten();
            requirement.from = offer.map(|offer| context.services[offer.provider].name.to_owned());
            let Some((offer, name)) = offer.zip(requirement.from.clone()) else { continue };
            let condition = Some(ready_condition(context, offer.provider, reports));
            let dependency =
                draft.depends_on.entry(name).or_insert(Dependency { condition, required: Some(true), restart: false });
            dependency.condition = dependency.condition.max(condition);
            let data = written.get("data").cloned().unwrap_or_else(|| Node::map([], at));
            let provision = offer.provision.clone();
            let binding = Binding { provider: offer.provider, key: offer.key.to_owned(), provision, data };
            bindings.entry(*consumer).or_default().insert(key.clone(), binding);
        }
    }
    bindings
}

fn choose<'o>(
    context: &Context<'_>,
    consumer: usize,
    key: &str,
    requirement: &Requirement,
    offers: &'o Map<BTreeMap<usize, Vec<Offer<'o>>>>,
) -> Result<Option<&'o Offer<'o>>> {
    let Requirement { interface, from, optional } = requirement;
    if interface.is_empty() {
        return Err(Error::config(format!("the requirement `{key}` needs an `interface`")));
    }
    let of_interface = offers.get(interface);
    let all =
        || of_interface.into_iter().flat_map(BTreeMap::values).flatten().filter(|offer| offer.provider != consumer);
    let mut candidates: Vec<&Offer<'_>> = match from {
        Some(from) => {
            let own =
                context.index_of(from).filter(|index| *index != consumer).and_then(|index| of_interface?.get(&index));
            own.into_iter().flatten().collect()
        }
        None => all().collect(),
    };
    // One provider may offer an interface under several names.
    if candidates.iter().all(|offer| offer.provider == candidates[0].provider)
        && candidates.iter().any(|offer| offer.key == key)
    {
        candidates.retain(|offer| offer.key == key);
    }
    let label = |offer: &Offer<'_>| format!("{} ({})", context.services[offer.provider].name, offer.key);
    let list = |offers: Vec<String>| chain(&offers).replace(" -> ", ", ");
    let needs = format!("`{}` requires the interface `{}`", context.services[consumer].name, brief(interface));
    match (candidates.as_slice(), from) {
        ([only], _) => Ok(Some(only)),
        ([], _) if *optional && from.as_ref().is_none_or(|from| context.index_of(from).is_some()) => Ok(None),
        ([], Some(from)) if all().next().is_some() => {
            Err(Error::config(format!("{needs}, which `{}` doesn't provide", brief(from)))
                .with_hint(format!("it is provided by: {}", list(all().map(label).collect()))))
        }
        ([], _) => {
            let hint = suggest(interface, offers.keys().map(String::as_str));
            Err(Error::config(format!("{needs}, which no service provides"))
                .with_hint(format!("add a provider, or set `optional: true`; of the interfaces provided, {hint}")))
        }
        (several, _) => Err(Error::config(format!(
            "{needs}, which several provide: {}",
            list(several.iter().copied().map(label).collect())
        ))
        .with_hint(
            "choose a service with `from`; of one service's provisions, the one with the requirement's name is taken",
        )),
    }
}

/// Healthy if the provider has checks under its operator.
fn ready_condition(context: &Context<'_>, provider: usize, reports: &mut Reports) -> Condition {
    let node = &context.services[provider].node;
    let mut reader = Reader::new(context, Scope::of(provider), reports);
    let step_kind = SERVICE.at(&["octocompose", "health"]).item();
    let mut steps = node.find(&["octocompose", "health"]).into_iter().flat_map(Node::items);
    let has_steps = steps.any(|step| reader.step_applies(step, step_kind));
    let is_none = node.find(&["healthcheck", "test"]).and_then(|test| test.items().next()?.text()) == Some("NONE");
    let disable: bool = reader.typed_at(node, &SERVICE, &["healthcheck", "disable"]);
    let has_test = node.find(&["healthcheck", "test"]).is_some() && !is_none && !disable;
    let external: bool = reader.typed_at(node, &SERVICE, &["octocompose", "external"]);
    if (has_steps || has_test) && !external { Condition::Healthy } else { Condition::Started }
}
