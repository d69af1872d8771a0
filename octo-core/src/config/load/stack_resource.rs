//! A `Stack` resource of the Kubernetes controller, read as a stack file.

use crate::config::tree::{Node, Style};

/// The stack file that a document stands for. Where there is a Stack, other objects beside it are left out.
pub(super) fn unwrapped(documents: Vec<Node>) -> Vec<Node> {
    if !documents.iter().any(is_stack) {
        return documents;
    }
    documents.iter().filter(|document| is_stack(document)).map(spec_of).collect()
}

fn is_stack(document: &Node) -> bool {
    let text = |key| document.get(key).and_then(Node::text).unwrap_or_default();
    text("kind") == "Stack" && text("apiVersion").starts_with("octocompose.dev/")
}

fn spec_of(stack: &Node) -> Node {
    let mut spec = stack.get("spec").cloned().unwrap_or_else(|| Node::map([], stack.at));
    let mut settings = spec.get("octoctl").cloned().unwrap_or_else(|| Node::map([], stack.at));
    if !spec.is_map() || !settings.is_map() {
        return spec;
    }
    if let Some(name) = stack.find(&["metadata", "name"]) {
        spec.insert("name", name.clone());
    }
    if let Some(namespace) = stack.find(&["metadata", "namespace"]) {
        settings.insert("namespace", namespace.clone());
    }
    settings.insert("operator", Node::scalar("kubernetes", Style::Text, stack.at));
    spec.insert("octoctl", settings);
    spec
}
