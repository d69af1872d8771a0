//! Lays one tree over another by Compose's rules. Lists only grow here: their repeats go once they are rendered.

use std::collections::HashMap;
use std::sync::Arc;

use super::keys::{Kind, Shape};
use super::tree::{Data, Node, Tag};

const SECRET_SOURCES: [&str; 7] = ["file", "environment", "generate", "prompt", "tool", "kubernetes", "external"];

pub(super) fn merge(base: &mut Node, over: Node, kind: &Kind) {
    if over.tag != Tag::None {
        return *base = over;
    }
    if base.tag == Tag::Reset {
        return *base = Node { tag: Tag::Override, ..over };
    }
    make_way(base, &over, kind);
    match (&mut base.data, over.data, kind.core()) {
        (Data::Map(entries), Data::Map(later), core) => {
            let entries = Arc::make_mut(entries);
            for (key, value) in Arc::unwrap_or_clone(later) {
                match (entries.get_mut(&key), core) {
                    (Some(earlier), Kind::Hosts) => merge(earlier, value, &Kind::List(&Kind::Text)),
                    (Some(earlier), _) if !matches!(core, Kind::Pairs) => {
                        merge(earlier, value, kind.field(&key).unwrap_or(&Kind::Any));
                    }
                    _ => drop(entries.insert(key, value)),
                }
            }
        }
        (Data::List(pools), Data::List(later), Kind::List(item)) if kind.shape() == Some(Shape::Pools) => {
            let subnet = |pool: &Node| pool.get("subnet").and_then(Node::text).map(str::to_owned);
            let mut earlier: HashMap<_, _> = pools.iter().map(|pool| (subnet(pool), pool.clone())).collect();
            let merged = later.iter().map(|pool| {
                let mut merged = earlier.remove(&subnet(pool)).unwrap_or_default();
                merge(&mut merged, pool.clone(), item);
                merged
            });
            *pools = Arc::new(merged.collect());
        }
        (Data::List(items), Data::List(later), Kind::List(_)) => {
            Arc::make_mut(items).extend(Arc::unwrap_or_clone(later));
        }
        (_, Data::Null, core) if !matches!(core, Kind::Command) => {}
        (_, data, _) => (base.data, base.at) = (data, over.at),
    }
}

/// Removes from `base` what `over` replaces under another key.
fn make_way(base: &mut Node, over: &Node, kind: &Kind) {
    match (kind, kind.shape()) {
        (_, Some(Shape::Secret)) => {
            let names = |key: &&str| over.get(key).is_some_and(|value| value.text() != Some("false"));
            if let Some(source) = SECRET_SOURCES.into_iter().find(names) {
                let stale = SECRET_SOURCES.into_iter().filter(|key| *key != source).chain(["args"]);
                stale.for_each(|key| drop(base.remove(key)));
            }
        }
        (_, Some(Shape::Logging)) => {
            let driver = |node: &Node| node.get("driver").and_then(Node::text).map(str::to_owned);
            if driver(base).zip(driver(over)).is_some_and(|(earlier, later)| earlier != later) {
                base.remove("options");
            }
        }
        (Kind::Service, _) => {
            for (key, rival) in [("enabled", "disabled"), ("disabled", "enabled")] {
                if over.get(key).is_some() {
                    base.remove(rival);
                }
            }
            match (over.get("scale"), over.find(&["deploy", "replicas"])) {
                (Some(_), None) => drop(base.get_mut("deploy").and_then(|deploy| deploy.remove("replicas"))),
                (None, Some(_)) => drop(base.remove("scale")),
                _ => {}
            }
        }
        _ => {}
    }
}
