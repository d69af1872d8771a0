//! The custom resources.

use std::borrow::Cow;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{CustomResource, CustomResourceExt};
use octo_core::model::Map;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

pub(super) const GROUP: &str = "octocompose.dev";

/// It stays text, so one that is nested too deeply for the parser can still be refused, and deleted.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize)]
#[kube(group = "octocompose.dev", version = "v1alpha1", kind = "Stack", namespaced, status = "StackStatus")]
#[kube(doc = "A stack that the OctoCompose controller keeps running.")]
#[kube(
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#
)]
#[kube(
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#
)]
#[kube(printcolumn = r#"{"name":"Services","type":"string","jsonPath":".status.ready"}"#)]
#[kube(printcolumn = r#"{"name":"Revision","type":"integer","jsonPath":".status.revision"}"#)]
#[kube(
    printcolumn = r#"{"name":"Message","type":"string","priority":1,"jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
#[serde(transparent)]
pub(crate) struct StackSpec {
    pub raw: Box<RawValue>,
}

impl JsonSchema for StackSpec {
    fn schema_name() -> Cow<'static, str> {
        "StackSpec".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let instance = |of: &str| format!("(has({of}.octoctl) && has({of}.octoctl.name) ? {of}.octoctl.name : '')");
        json_schema!({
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
        })
    }
}

/// Where a Stack stands.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct StackStatus {
    /// The generation that this status is about.
    pub observed_generation: Option<i64>,
    /// The last value of the annotation octocompose.dev/retry that was acted on.
    pub observed_retry: Option<String>,
    /// The revision that should run, or 0.
    pub revision: Option<i64>,
    /// How many services are ready, out of how many.
    pub ready: Option<String>,
    /// The first 200 services.
    pub services: Option<Vec<ServiceSummary>>,
    /// What is ignored or doubtful.
    pub warnings: Option<Vec<String>>,
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Option<Vec<Condition>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct ServiceSummary {
    /// The service's name.
    pub name: String,
    /// The state of its pods, taken together.
    pub state: String,
    /// The health of its running pods, taken together.
    pub health: String,
    /// How many pods are wanted.
    pub desired: i64,
    /// How many are ready.
    pub ready: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: Truth,
    pub reason: String,
    pub message: String,
    pub observed_generation: i64,
    #[schemars(extend("format" = "date-time"))]
    pub last_transition_time: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum Truth {
    True,
    False,
}

/// What is to run.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "octocompose.dev", version = "v1alpha1", kind = "StackAction", namespaced, status = "ActionStatus")]
#[kube(doc = "A request to run one action of a Stack, once.")]
#[kube(printcolumn = r#"{"name":"Stack","type":"string","jsonPath":".spec.stack"}"#)]
#[kube(printcolumn = r#"{"name":"Service","type":"string","jsonPath":".spec.service"}"#)]
#[kube(printcolumn = r#"{"name":"Action","type":"string","jsonPath":".spec.action"}"#)]
#[kube(printcolumn = r#"{"name":"Phase","type":"string","jsonPath":".status.phase"}"#)]
#[kube(printcolumn = r#"{"name":"Exit","type":"integer","jsonPath":".status.exitCode"}"#)]
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "it runs once; create another StackAction"}]))]
pub(crate) struct ActionSpec {
    /// A Stack of this namespace.
    #[schemars(length(min = 1, max = 253))]
    pub stack: String,
    /// One of its services.
    #[schemars(length(min = 1, max = 253))]
    pub service: String,
    /// One of that service's actions.
    #[schemars(length(min = 1, max = 253))]
    pub action: String,
    /// The action's parameters, each as a string.
    #[schemars(extend("maxProperties" = 100, "additionalProperties" = {"type": "string", "maxLength": 65536}))]
    pub params: Option<Map<String>>,
}

/// How far an action is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ActionStatus {
    pub phase: Option<Phase>,
    /// What it waits for, or how it ended.
    pub message: Option<String>,
    /// The command's exit status.
    pub exit_code: Option<i64>,
    /// The last lines of its output, with secrets masked.
    pub output: Option<String>,
    #[schemars(extend("format" = "date-time"))]
    pub start_time: Option<String>,
    #[schemars(extend("format" = "date-time"))]
    pub completion_time: Option<String>,
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Option<Vec<Condition>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum Phase {
    Pending,
    Running,
    Succeeded,
    Failed,
}

pub(super) fn all() -> Vec<Value> {
    let mut stack = json!(Stack::crd());
    // The name is the project's, and goes into labels. The derived schema leaves the metadata out.
    let name = json!({"type": "string", "maxLength": 63, "pattern": "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"});
    let properties = &mut stack["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"];
    properties["metadata"] = json!({"type": "object", "properties": {"name": name}});
    let action: CustomResourceDefinition = StackAction::crd();
    vec![stack, json!(action)]
}
