//! The controller's namespace, account, permissions and Deployment.

use std::collections::BTreeSet;

use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec};
use k8s_openapi::api::core::v1::{
    Affinity, Capabilities, Container, EmptyDirVolumeSource, EnvVar, Namespace, PodAffinityTerm, PodAntiAffinity,
    PodSecurityContext, PodSpec, PodTemplateSpec, ResourceRequirements, SecurityContext, ServiceAccount, Volume,
    VolumeMount, WeightedPodAffinityTerm,
};
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, PolicyRule, Role, RoleBinding, RoleRef, Subject};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::api::ObjectMeta;
use octo_core::model::Map;
use serde_json::{Value, json};

use super::Controller;
use super::definitions::GROUP;
use crate::fields::{required, strings};
use crate::manifest::network::selecting;
use crate::manifest::security::usual_pod;

const NAME: &str = "octocompose-controller";
const NOBODY: i64 = 65534;

pub(super) fn installation(controller: &Controller, image: &str) -> Vec<Value> {
    let home = controller.namespace.as_str();
    let mut objects = vec![
        json!(Namespace { metadata: meta(None, home), ..Namespace::default() }),
        json!(ServiceAccount { metadata: meta(Some(home), NAME), ..ServiceAccount::default() }),
    ];
    let election = vec![rule("coordination.k8s.io", &["leases"], &["get", "create", "patch"])];
    objects.extend(grant(home, Some(home), NAME, election));
    // Several installations may serve one cluster, or one namespace.
    let name = format!("{NAME}:{home}");
    if controller.watched.is_empty() {
        objects.extend(grant(home, None, &name, rules_for_stacks()));
    }
    for namespace in controller.watched.iter().collect::<BTreeSet<_>>() {
        objects.extend(grant(home, Some(namespace), &name, rules_for_stacks()));
    }
    objects.push(json!(deployment(controller, image)));
    objects
}

fn rules_for_stacks() -> Vec<PolicyRule> {
    let manage = ["get", "list", "watch", "create", "patch", "delete"];
    vec![
        rule(GROUP, &["stacks"], &["get", "list", "watch", "patch"]),
        rule(GROUP, &["stackactions"], &["get", "list", "watch"]),
        rule(GROUP, &["stacks/status", "stackactions/status"], &["patch"]),
        rule("apps", &["deployments", "statefulsets", "daemonsets"], &manage),
        rule("batch", &["jobs", "cronjobs"], &manage),
        rule("", &["services", "configmaps", "secrets"], &manage),
        rule("networking.k8s.io", &["ingresses", "networkpolicies"], &manage),
        rule("autoscaling", &["horizontalpodautoscalers"], &manage),
        // Only a claim that never got a volume is ever deleted, to be replaced.
        rule("", &["persistentvolumeclaims"], &["get", "list", "create", "patch", "delete"]),
        rule("coordination.k8s.io", &["leases"], &["get", "list", "create", "patch"]),
        rule("", &["pods"], &["get", "list", "watch", "delete"]),
        rule("", &["pods/log"], &["get"]),
        rule("", &["pods/exec", "pods/attach"], &["get", "create"]),
        rule("", &["events"], &["list", "create"]),
        // For its Pod Security level.
        rule("", &["namespaces"], &["get"]),
        // To tell why a pod isn't created.
        rule("", &["resourcequotas", "limitranges"], &["list"]),
        rule("apps", &["replicasets"], &["list"]),
    ]
}

fn rule(group: &str, resources: &[&str], verbs: &[&str]) -> PolicyRule {
    PolicyRule {
        api_groups: Some(strings([group])),
        resources: Some(strings(resources.iter().copied())),
        verbs: strings(verbs.iter().copied()),
        ..PolicyRule::default()
    }
}

/// A role with `rules` in `namespace` or in the whole cluster, and its binding to the account in `home`.
fn grant(home: &str, namespace: Option<&str>, name: &str, rules: Vec<PolicyRule>) -> [Value; 2] {
    let metadata = meta(namespace, name);
    let rules = Some(rules);
    let kind = if namespace.is_some() { "Role" } else { "ClusterRole" }.to_owned();
    let role_ref = RoleRef { api_group: required("rbac.authorization.k8s.io".to_owned()), kind, name: name.to_owned() };
    let account =
        Subject { kind: "ServiceAccount".into(), namespace: Some(home.into()), name: NAME.into(), api_group: None };
    let subjects = Some(vec![account]);
    match namespace {
        Some(_) => {
            [json!(Role { metadata: metadata.clone(), rules }), json!(RoleBinding { metadata, role_ref, subjects })]
        }
        None => [
            json!(ClusterRole { metadata: metadata.clone(), rules, aggregation_rule: None }),
            json!(ClusterRoleBinding { metadata, role_ref, subjects }),
        ],
    }
}

fn container(controller: &Controller, image: &str) -> Container {
    let mut args = vec!["controller".to_owned(), "run".to_owned(), format!("--namespace={}", controller.namespace)];
    args.extend(controller.watched.iter().map(|namespace| format!("--watch={namespace}")));
    args.extend((!controller.selector.is_empty()).then(|| format!("--selector={}", controller.selector)));
    args.extend(controller.service_accounts.iter().map(|account| format!("--allow-service-account={account}")));
    let requests =
        [("cpu", "50m"), ("memory", "128Mi")].map(|(name, amount)| (name.to_owned(), Quantity(amount.into())));
    Container {
        name: "controller".to_owned(),
        image: Some(image.to_owned()),
        command: Some(strings(["octoctl"])),
        args: Some(args),
        env: Some(vec![EnvVar { name: "OCTO_STATE_DIR".into(), value: Some("/state".into()), value_from: None }]),
        volume_mounts: Some(vec![VolumeMount {
            name: "state".into(),
            mount_path: "/state".into(),
            ..Default::default()
        }]),
        resources: Some(ResourceRequirements { requests: Some(requests.into()), ..Default::default() }),
        security_context: Some(SecurityContext {
            allow_privilege_escalation: Some(false),
            read_only_root_filesystem: Some(true),
            capabilities: Some(Capabilities { drop: Some(strings(["ALL"])), add: None }),
            ..SecurityContext::default()
        }),
        ..Container::default()
    }
}

fn deployment(controller: &Controller, image: &str) -> Deployment {
    let topology_key = "kubernetes.io/hostname".to_owned();
    let pod_affinity_term =
        PodAffinityTerm { label_selector: Some(selecting(labels())), topology_key, ..Default::default() };
    let apart = PodAntiAffinity {
        preferred_during_scheduling_ignored_during_execution: Some(vec![WeightedPodAffinityTerm {
            weight: 100,
            pod_affinity_term,
        }]),
        ..PodAntiAffinity::default()
    };
    let pod = PodSpec {
        service_account_name: Some(NAME.to_owned()),
        enable_service_links: Some(false),
        security_context: Some(PodSecurityContext {
            run_as_non_root: Some(true),
            run_as_user: Some(NOBODY),
            run_as_group: Some(NOBODY),
            ..usual_pod()
        }),
        affinity: Some(Affinity { pod_anti_affinity: Some(apart), ..Affinity::default() }),
        containers: vec![container(controller, image)],
        volumes: Some(vec![Volume {
            name: "state".into(),
            empty_dir: Some(EmptyDirVolumeSource::default()),
            ..Default::default()
        }]),
        ..PodSpec::default()
    };
    let marks = ObjectMeta { labels: Some(labels()), ..ObjectMeta::default() };
    let template = PodTemplateSpec { metadata: Some(marks), spec: Some(pod) };
    let spec =
        DeploymentSpec { replicas: Some(2), selector: selecting(labels()), template, ..DeploymentSpec::default() };
    Deployment { metadata: meta(Some(&controller.namespace), NAME), spec: required(spec), status: None }
}

fn meta(namespace: Option<&str>, name: &str) -> ObjectMeta {
    let namespace = namespace.map(str::to_owned);
    ObjectMeta { name: Some(name.to_owned()), namespace, labels: Some(labels()), ..ObjectMeta::default() }
}

fn labels() -> Map<String> {
    [("app.kubernetes.io/name".to_owned(), NAME.to_owned())].into()
}
