//! A `Stack` resource of the Kubernetes controller, read as a stack file.

use std::path::Path;

use crate::config::export::literal;
use crate::config::tree::{Node, Style};

/// The stack file that a document stands for. The objects beside a Stack in the file `path` are applied with it.
pub(super) fn unwrapped(documents: Vec<Node>, path: Option<&Path>) -> Vec<Node> {
    if !documents.iter().any(is_stack) {
        return documents;
    }
    let beside = path.filter(|_| documents.iter().any(|document| document.is_map() && !is_stack(document)));
    documents.iter().filter(|document| is_stack(document)).map(|stack| spec_of(stack, beside)).collect()
}

fn is_stack(document: &Node) -> bool {
    let text = |key| document.get(key).and_then(Node::text).unwrap_or_default();
    text("kind") == "Stack" && text("apiVersion").starts_with("octocompose.dev/")
}

fn spec_of(stack: &Node, beside: Option<&Path>) -> Node {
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
    if let Some(path) = beside {
        let path = Node::scalar(&literal(&path.to_string_lossy()), Style::Text, stack.at);
        settings.insert("stack_file", path);
    }
    settings.insert("operator", Node::scalar("kubernetes", Style::Text, stack.at));
    spec.insert("octoctl", settings);
    spec
}
