use octo_core::deferred::Value as Late;
use serde_json::json;

use super::*;
use crate::settings::Settings;

fn scope() -> Scope {
    Scope::new("shop", &Settings::default(), None).unwrap()
}

fn unit(mut keys: Value) -> UnitSpec {
    let usual = json!({"identity": {"name": "web", "service": "web"}, "replicas": 2, "service": {"image": "web:1"}});
    crate::json::merge(&mut keys, &usual);
    serde_json::from_value(keys).unwrap()
}

fn made(keys: Value) -> Manifests {
    translate(&scope(), &unit(keys), &Inputs::default()).unwrap()
}

#[test]
fn secret_text_is_only_in_the_secret() {
    let mixed = format!("hush-$(A)-{}", Late::Replica.placeholder());
    let made = made(json!({
        "sensitive": ["hush", mixed],
        "service": {
            "command": ["--key", "hush", "$(HOME)"],
            "environment": {"A": "hush", "B": mixed},
            "healthcheck": {"test": ["CMD-SHELL", "login", "hush"]},
            "pre_stop": [{"command": ["leave", "hush"], "environment": {"KEY": "hush"}}],
        },
    }));
    assert!(!made.workload.json.to_string().contains("hush"), "{}", made.workload.json);
    let container = &made.workload.json["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(container["args"], json!(["--key", "$(OCTO_SECRET_2)", "$$(HOME)"]));
    assert_eq!(crate::json::items(&container["env"]).last().unwrap()["value"], "$(OCTO_SECRET_0)$(OCTO_REPLICA)");
    assert_eq!(made.workload.json["kind"], "StatefulSet");
}

#[test]
fn the_update_follows_its_config_unless_a_volume_has_one_writer() {
    let strategy = |update: Value, volume: Value| {
        let service = json!({"deploy": {"update_config": update}, "volumes": [{"source": "data", "target": "/data"}]});
        let spec =
            &made(json!({"service": service, "volumes": {"data": {"octocompose": volume}}})).workload.json["spec"];
        json!([spec["strategy"]["type"], spec["strategy"]["rollingUpdate"]])
    };
    let shared = || json!({"access_mode": "ReadWriteMany"});
    assert_eq!(strategy(json!({}), shared()), json!(["RollingUpdate", {"maxSurge": 1, "maxUnavailable": 0}]));
    let stop_first = json!({"order": "stop-first"});
    assert_eq!(strategy(stop_first, shared()), json!(["RollingUpdate", {"maxSurge": 0, "maxUnavailable": 1}]));
    assert_eq!(strategy(json!({"order": "start-first"}), json!({})), json!(["Recreate", null]));
}

#[test]
fn a_patch_can_not_move_a_workload_or_take_its_marks() {
    let patch = json!({"kind": "Pod", "metadata": {"name": "x", "namespace": "other", "labels": null}, "spec": {"template": {"metadata": 3}}});
    let workload = made(json!({"service": {"octocompose": {"kubernetes": {"patch": patch}}}})).workload;
    let workload = workload.json;
    let place = json!([workload["kind"], workload["metadata"]["name"], workload["metadata"]["namespace"]]);
    assert_eq!(place, json!(["Deployment", "web", "shop"]));
    assert_eq!(workload["spec"]["template"]["metadata"]["labels"], workload["spec"]["selector"]["matchLabels"]);
}

#[test]
fn an_owned_stack_keeps_its_claims() {
    let mut scope = scope();
    scope.owner = Some(k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference {
        uid: "stack".into(),
        ..Default::default()
    });
    let keys = json!({"service": {"volumes": [{"source": "data", "target": "/data"}]}, "volumes": {"data": {}}});
    let made = translate(&scope, &unit(keys), &Inputs::default()).unwrap();
    assert!(made.parts.iter().chain([&made.workload]).all(|object| object.is_owned_by("stack")));
    assert!(!made.claims[0].is_owned_by("stack"));
}

#[test]
fn a_quota_reads_sizes_as_the_rest_of_the_file_does() {
    let parse = |keys: Value| Quota::parse(&serde_json::from_value(keys).unwrap());
    let objects =
        parse(json!({"cpu": "1.5", "memory": "512m", "requests": {"cpu": "500m"}})).unwrap().objects(&scope());
    assert_eq!(objects[0].json["spec"]["limits"][0]["default"], json!({"cpu": "150m", "memory": "51Mi"}));
    assert_eq!(
        objects[1].json["spec"]["hard"],
        json!({"limits.cpu": "1500m", "limits.memory": "512Mi", "requests.cpu": "500m"})
    );
    assert_eq!(parse(json!({"memroy": "1g"})).err().unwrap().hint(), Some("did you mean `memory`?"));
    assert!(parse(json!({"cpu": "lots"})).is_err());
}

#[test]
fn a_cap_and_a_platform_ask_no_more_of_a_node_than_they_must() {
    let made = made(json!({"service": {"cpus": 4.0, "platform": "linux/x86_64"}}));
    let pod = &made.workload.json["spec"]["template"]["spec"];
    assert_eq!(pod["nodeSelector"], json!({"kubernetes.io/arch": "amd64"}));
    let resources = &pod["containers"][0]["resources"];
    let cores = |section: &str| quantity(resources[section]["cpu"].as_str().unwrap());
    assert_eq!((cores("requests"), cores("limits")), (Some(quota::LEAST_CPU), Some(4.0)));
}

#[test]
fn a_scheduled_run_ends_at_its_timeout() {
    let made = made(json!({"identity": {"role": "schedule"}, "schedule": "0 3 * * *", "timeout": "90s"}));
    assert_eq!(made.workload.json["spec"]["jobTemplate"]["spec"]["activeDeadlineSeconds"], 90);
}
