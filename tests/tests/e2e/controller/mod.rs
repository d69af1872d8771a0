//! The controller of Stack resources.

mod kubernetes;

use octo_tests::{Backend, Sandbox, run};
use serde::Deserialize;
use serde_json::{Value, json};

fn manifests(flags: &str) -> Vec<Value> {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let printed =
        run(sandbox.bare_command().env_clear().args(["controller", "manifests"]).args(flags.split_whitespace()));
    serde_yaml::Deserializer::from_str(&printed.ok().stdout).map(|one| Value::deserialize(one).unwrap()).collect()
}

#[test]
fn watching_named_namespaces_takes_no_permission_beyond_them() {
    let roles = |objects: &[Value]| -> Vec<Value> {
        let roles = objects.iter().filter(|object| object.get("rules").is_some());
        roles.map(|role| json!([role["kind"], role["metadata"]["namespace"]])).collect()
    };
    assert_eq!(roles(&manifests("")), [json!(["Role", "octocompose-system"]), json!(["ClusterRole", null])]);

    let objects = manifests("--namespace ops --watch a --watch b --allow-service-account a/web --image mine:1");
    assert_eq!(roles(&objects), [json!(["Role", "ops"]), json!(["Role", "a"]), json!(["Role", "b"])]);
    let container = &objects.last().unwrap()["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(container["image"], "mine:1");
    let args = ["controller", "run", "--namespace=ops", "--watch=a", "--watch=b", "--allow-service-account=a/web"];
    assert_eq!(container["args"], json!(args));
}

#[test]
fn wrong_flags_and_a_missing_cluster_are_told() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.run_bare("controller manifests --watch Shop").exits(2).stderr_has("`Shop` can't be a namespace");
    sandbox.run_bare("controller manifests --namespace a --watch a").exits(2).stderr_has("its own namespace");
    sandbox.run_bare("controller run --allow-service-account web").exits(2).stderr_has("NAMESPACE/NAME");
    sandbox.run_bare("controller run").exits(1).stderr_has("there is no kubeconfig");
}
