//! The definitions of the custom resources.

use serde_json::{Value, json};

use super::resources::{ACTIONS, Custom, GROUP, STACKS, VERSION};

const READY: &str = ".status.conditions[?(@.type==\"Ready\")]";

pub(super) fn all() -> Vec<Value> {
    vec![stack(), action()]
}

fn stack() -> Value {
    let instance = |of: &str| format!("(has({of}.octoctl) && has({of}.octoctl.name) ? {of}.octoctl.name : '')");
    let spec = json!({
        "type": "object",
        "description": "The content of a stack file. The controller checks it, and reports in the condition Ready.",
        "x-kubernetes-preserve-unknown-fields": true,
        "properties": {"octoctl": {
            "type": "object",
            "x-kubernetes-preserve-unknown-fields": true,
            "properties": {"name": {
                "type": "string",
                "description": "Stands before the names of its objects, where Stacks share a namespace.",
                "maxLength": 40,
                "pattern": "^[a-z]([-a-z0-9]*[a-z0-9])?$",
            }},
        }},
        "x-kubernetes-validations": [{
            "rule": format!("{} == {}", instance("self"), instance("oldSelf")),
            "message": "octoctl.name can't change, since the stack's volumes and history go by it",
        }],
    });
    let service = object(json!({
        "name": field("string", "The service's name."),
        "state": field("string", "The state of its pods, taken together."),
        "health": field("string", "The health of its running pods, taken together."),
        "desired": field("integer", "How many pods are wanted."),
        "ready": field("integer", "How many are ready."),
    }));
    let status = json!({
        "observedGeneration": field("integer", "The generation that this status is about."),
        "observedRetry": field("string", "The last value of the annotation octocompose.dev/retry that was acted on."),
        "revision": field("integer", "The revision that should run, or 0."),
        "ready": field("string", "How many services are ready, out of how many."),
        "services": {"type": "array", "description": "The first 200 services.", "items": service},
        "warnings": {"type": "array", "description": "What is ignored or doubtful.", "items": {"type": "string"}},
        "conditions": conditions(),
    });
    let mut message = column("Message", "string", &format!("{READY}.message"));
    message["priority"] = 1.into();
    let columns = vec![
        column("Ready", "string", &format!("{READY}.status")),
        column("Reason", "string", &format!("{READY}.reason")),
        column("Services", "string", ".status.ready"),
        column("Revision", "integer", ".status.revision"),
        message,
    ];
    let mut schema = schema("A stack that the OctoCompose controller keeps running.", spec, status);
    // The name is the project's, and goes into labels.
    let name = json!({"type": "string", "maxLength": 63, "pattern": "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"});
    schema["properties"]["metadata"] = object(json!({"name": name}));
    definition(STACKS, schema, columns)
}

fn action() -> Value {
    let name = |what: &str| json!({"type": "string", "description": what, "minLength": 1, "maxLength": 253});
    let spec = json!({
        "type": "object",
        "required": ["stack", "service", "action"],
        "properties": {
            "stack": name("A Stack of this namespace."),
            "service": name("One of its services."),
            "action": name("One of that service's actions."),
            "params": {
                "type": "object",
                "description": "The action's parameters, each as a string.",
                "maxProperties": 100,
                "additionalProperties": {"type": "string", "maxLength": 65536},
            },
        },
        "x-kubernetes-validations": [{"rule": "self == oldSelf", "message": "it runs once; create another StackAction"}],
    });
    let status = json!({
        "phase": field("string", "Pending, Running, Succeeded or Failed."),
        "message": field("string", "What it waits for, or how it ended."),
        "exitCode": field("integer", "The command's exit status."),
        "output": field("string", "The last lines of its output, with secrets masked."),
        "startTime": time(),
        "completionTime": time(),
        "conditions": conditions(),
    });
    let columns = vec![
        column("Stack", "string", ".spec.stack"),
        column("Service", "string", ".spec.service"),
        column("Action", "string", ".spec.action"),
        column("Phase", "string", ".status.phase"),
        column("Exit", "integer", ".status.exitCode"),
    ];
    definition(ACTIONS, schema("A request to run one action of a Stack, once.", spec, status), columns)
}

fn definition(Custom { kind, plural }: Custom, schema: Value, mut columns: Vec<Value>) -> Value {
    columns.push(column("Age", "date", ".metadata.creationTimestamp"));
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{GROUP}")},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural, "singular": kind.to_lowercase()},
            "versions": [{
                "name": VERSION,
                "served": true,
                "storage": true,
                "subresources": {"status": {}},
                "additionalPrinterColumns": columns,
                "schema": {"openAPIV3Schema": schema},
            }],
        },
    })
}

fn schema(description: &str, spec: Value, status: Value) -> Value {
    let properties = json!({"spec": spec, "status": object(status)});
    json!({"type": "object", "description": description, "required": ["spec"], "properties": properties})
}

fn conditions() -> Value {
    let text = json!({"type": "string"});
    let mut condition = object(json!({
        "type": text,
        "status": text,
        "reason": text,
        "message": text,
        "observedGeneration": {"type": "integer"},
        "lastTransitionTime": time(),
    }));
    condition["required"] = json!(["type", "status"]);
    json!({"type": "array", "items": condition, "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]})
}

fn object(properties: Value) -> Value {
    json!({"type": "object", "properties": properties})
}

fn field(kind: &str, description: &str) -> Value {
    json!({"type": kind, "description": description})
}

fn time() -> Value {
    json!({"type": "string", "format": "date-time"})
}

fn column(name: &str, kind: &str, path: &str) -> Value {
    json!({"name": name, "type": kind, "jsonPath": path})
}
