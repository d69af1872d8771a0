//! The controller's namespace, account, permissions and Deployment.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::Controller;
use super::resources::GROUP;

const NAME: &str = "octocompose-controller";
const RBAC: &str = "rbac.authorization.k8s.io";

pub(super) fn installation(controller: &Controller, image: &str) -> Vec<Value> {
    let home = controller.namespace.as_str();
    let mut objects = vec![object("v1", "Namespace", None, home), object("v1", "ServiceAccount", Some(home), NAME)];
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
    objects.push(deployment(controller, image));
    objects
}

fn rules_for_stacks() -> Vec<Value> {
    let manage = ["get", "list", "watch", "create", "patch", "delete"];
    vec![
        rule(GROUP, &["stacks"], &["get", "list", "watch", "patch"]),
        rule(GROUP, &["stackactions"], &["get", "list", "watch"]),
        rule(GROUP, &["stacks/status", "stackactions/status"], &["patch"]),
        rule("apps", &["deployments", "statefulsets", "daemonsets"], &manage),
        rule("batch", &["jobs", "cronjobs"], &manage),
        rule("", &["services", "configmaps", "secrets"], &manage),
        rule("networking.k8s.io", &["ingresses", "networkpolicies"], &manage),
        // Only a claim that never got a volume is ever deleted, to be replaced.
        rule("", &["persistentvolumeclaims"], &["get", "list", "create", "patch", "delete"]),
        rule("coordination.k8s.io", &["leases"], &["get", "list", "create", "patch"]),
        rule("", &["pods"], &["get", "list", "watch", "delete"]),
        rule("", &["pods/log"], &["get"]),
        rule("", &["pods/exec", "pods/attach"], &["get", "create"]),
        rule("", &["events"], &["list", "create"]),
        // To tell why a pod isn't created.
        rule("", &["resourcequotas", "limitranges"], &["list"]),
        rule("apps", &["replicasets"], &["list"]),
    ]
}

fn rule(group: &str, resources: &[&str], verbs: &[&str]) -> Value {
    json!({"apiGroups": [group], "resources": resources, "verbs": verbs})
}

/// A role with `rules` in `namespace` or in the whole cluster, and its binding to the account in `home`.
fn grant(home: &str, namespace: Option<&str>, name: &str, rules: Vec<Value>) -> [Value; 2] {
    let (version, kind) = (format!("{RBAC}/v1"), if namespace.is_some() { "Role" } else { "ClusterRole" });
    let mut role = object(&version, kind, namespace, name);
    role["rules"] = rules.into();
    let mut binding = object(&version, &format!("{kind}Binding"), namespace, name);
    binding["roleRef"] = json!({"apiGroup": RBAC, "kind": kind, "name": name});
    binding["subjects"] = json!([{"kind": "ServiceAccount", "namespace": home, "name": NAME}]);
    [role, binding]
}

fn deployment(controller: &Controller, image: &str) -> Value {
    let mut args = vec!["controller".to_owned(), "run".to_owned(), format!("--namespace={}", controller.namespace)];
    args.extend(controller.watched.iter().map(|namespace| format!("--watch={namespace}")));
    args.extend((!controller.selector.is_empty()).then(|| format!("--selector={}", controller.selector)));
    args.extend(controller.service_accounts.iter().map(|account| format!("--allow-service-account={account}")));
    let container = json!({
        "name": "controller",
        "image": image,
        "command": ["octoctl"],
        "args": args,
        "env": [{"name": "OCTO_STATE_DIR", "value": "/state"}],
        "volumeMounts": [{"name": "state", "mountPath": "/state"}],
        "resources": {"requests": {"cpu": "50m", "memory": "128Mi"}},
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
        },
    });
    let apart = json!({"labelSelector": {"matchLabels": labels()}, "topologyKey": "kubernetes.io/hostname"});
    let pod = json!({
        "serviceAccountName": NAME,
        "enableServiceLinks": false,
        "securityContext": {
            "runAsNonRoot": true,
            "runAsUser": 65534,
            "runAsGroup": 65534,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "affinity": {"podAntiAffinity": {
            "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": apart}],
        }},
        "containers": [container],
        "volumes": [{"name": "state", "emptyDir": {}}],
    });
    let mut deployment = object("apps/v1", "Deployment", Some(&controller.namespace), NAME);
    deployment["spec"] = json!({
        "replicas": 2,
        "selector": {"matchLabels": labels()},
        "template": {"metadata": {"labels": labels()}, "spec": pod},
    });
    deployment
}

fn object(version: &str, kind: &str, namespace: Option<&str>, name: &str) -> Value {
    let metadata = json!({"name": name, "namespace": namespace, "labels": labels()});
    crate::json::tidy(json!({"apiVersion": version, "kind": kind, "metadata": metadata}))
}

fn labels() -> Value {
    json!({"app.kubernetes.io/name": NAME})
}
