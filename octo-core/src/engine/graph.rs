//! Draws what depends on what.

use std::collections::{BTreeSet, VecDeque};

use super::{GraphFormat, Project};
use crate::model::{Condition, Map, Service};

/// A tree goes on from the left margin below this depth, so that a long chain isn't mostly indentation.
const MAX_DEPTH: usize = 24;

/// For each service, its dependencies with their labels.
type Edges<'a> = std::collections::BTreeMap<&'a str, Vec<(&'a str, String)>>;

pub(crate) fn graph(project: &Project, format: GraphFormat) -> String {
    draw(&project.stack().name, &project.stack().services, format)
}

fn draw(project: &str, services: &Map<Service>, format: GraphFormat) -> String {
    let edges = services.iter().map(|(name, service)| {
        let known = service.depends_on.keys().filter(|other| services.contains_key(*other));
        (name.as_str(), known.map(|other| (other.as_str(), label(service, other))).collect())
    });
    let edges: Edges = edges.collect();
    let lines = match format {
        GraphFormat::Tree => tree(&edges),
        GraphFormat::Mermaid => mermaid(&edges),
        GraphFormat::Dot => dot(project, &edges),
    };
    lines.iter().map(|line| crate::text::printable(line) + "\n").collect()
}

fn label(service: &Service, other: &str) -> String {
    let dependency = &service.depends_on[other];
    let condition = match dependency.condition.unwrap_or_default() {
        Condition::Started => "started",
        Condition::Healthy => "healthy",
        Condition::Completed => "completed",
    };
    let mut words = vec![condition.to_owned()];
    words.extend((!dependency.is_required()).then(|| "optional".to_owned()));
    let bound = service.octocompose.requires.iter().filter(|(_, needed)| needed.from.as_deref() == Some(other));
    words.extend(bound.map(|(name, needed)| format!("relation {name}: {}", needed.interface)));
    words.join(", ")
}

/// Each service's dependencies are listed once, under the first line that names it.
fn tree(edges: &Edges) -> Vec<String> {
    let needed: BTreeSet<&str> = edges.values().flatten().map(|(name, _)| *name).collect();
    let mut roots: VecDeque<&str> = edges.keys().copied().filter(|name| !needed.contains(name)).collect();
    let mut lines = vec![];
    let mut listed = BTreeSet::new();
    while let Some(root) = roots.pop_front() {
        lines.push(root.to_owned());
        let mut path = vec![(edges[root].iter(), String::new())];
        while let Some((rest, indent)) = path.last_mut() {
            let Some((name, label)) = rest.next() else {
                path.pop();
                continue;
            };
            let (branch, trunk) = if rest.len() == 0 { ("└── ", "    ") } else { ("├── ", "│   ") };
            let line = format!("{indent}{branch}{name} ({label})");
            let indent = format!("{indent}{trunk}");
            if edges[name].is_empty() {
                lines.push(line);
            } else if !listed.insert(*name) {
                lines.push(line + " …");
            } else if path.len() == MAX_DEPTH {
                lines.push(line + " …");
                roots.push_front(name);
            } else {
                lines.push(line);
                path.push((edges[name].iter(), indent));
            }
        }
    }
    lines
}

/// Nodes are numbered, since a name such as `end` is a keyword there.
fn mermaid(edges: &Edges) -> Vec<String> {
    let quote = |text: &str| format!("\"{}\"", text.replace('#', "#35;").replace('"', "#quot;").replace('<', "#lt;"));
    let names: Vec<&str> = edges.keys().copied().collect();
    let mut lines = vec!["flowchart TD".to_owned()];
    lines.extend(names.iter().enumerate().map(|(index, name)| format!("    s{index}[{}]", quote(name))));
    for (from, dependencies) in edges.values().enumerate() {
        for (name, label) in dependencies {
            lines.push(format!("    s{from} -->|{}| s{}", quote(label), names.partition_point(|other| other < name)));
        }
    }
    lines
}

fn dot(project: &str, edges: &Edges) -> Vec<String> {
    let quote = |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""));
    let mut lines = vec![format!("digraph {} {{", quote(project))];
    lines.extend(edges.keys().map(|name| format!("    {};", quote(name))));
    for (from, dependencies) in edges {
        for (name, label) in dependencies {
            lines.push(format!("    {} -> {} [label={}];", quote(from), quote(name), quote(label)));
        }
    }
    lines.push("}".to_owned());
    lines
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn shows_conditions_and_relations() {
        let services = serde_json::from_value(json!({
            "db": {},
            "migrate": {"depends_on": {"db": {}}},
            "web": {
                "depends_on": {"db": {"condition": "service_healthy"}, "migrate": {"condition": "service_completed_successfully"}},
                "octocompose": {"requires": {"sql": {"interface": "postgres", "from": "db"}}},
            },
        }))
        .unwrap();
        let tree = "web\n├── db (healthy, relation sql: postgres)\n└── migrate (completed)\n    └── db (started)\n";
        assert_eq!(draw("shop", &services, GraphFormat::Tree), tree);
        assert!(draw("shop", &services, GraphFormat::Mermaid).contains("s2 -->|\"completed\"| s1\n"));
        assert!(draw("shop", &services, GraphFormat::Dot).contains("\"migrate\" -> \"db\" [label=\"started\"];\n"));
    }

    #[test]
    fn a_deep_ladder_has_one_line_for_each_edge() {
        let service = |n: usize| json!({"depends_on": {format!("s{}", n + 1): {}, format!("s{}", n + 2): {}}});
        let services = (0..5000).map(|n| (format!("s{n}"), serde_json::from_value(service(n)).unwrap())).collect();
        let tree = draw("deep", &services, GraphFormat::Tree);
        assert_eq!(tree.matches("(started)").count(), 2 * 5000 - 3);
        assert!(tree.lines().all(|line| line.chars().count() < 130));
    }
}
