//! What we make is what Docker Compose makes, and each can take over from the other.

use std::collections::BTreeMap;

use octo_tests::{Backend, Sandbox, free_port, lab};
use serde_json::{Value, json};

use super::{compose, containers, inspect, shell, volume_exists, volumes_of};

/// Every leaf of `value` that says something, by path. The order of a list matters only in a command line.
fn flatten(path: &str, value: &Value, leaves: &mut BTreeMap<String, String>) {
    match value {
        Value::Object(entries) => {
            for (key, value) in entries {
                let value = if path.ends_with("ExposedPorts") { &json!(true) } else { value };
                flatten(&format!("{path}/{key}"), value, leaves);
            }
        }
        Value::Array(items) => {
            let mut items: Vec<_> = items.iter().collect();
            if !["Cmd", "Entrypoint", "Test"].iter().any(|ordered| path.ends_with(ordered)) {
                items.sort_by_key(|item| [&item["Destination"], &item["Target"], item].map(Value::to_string));
            }
            for (index, item) in items.iter().enumerate() {
                flatten(&format!("{path}/{index}"), item, leaves);
            }
        }
        Value::String(list) if path.ends_with("depends_on") => {
            flatten(path, &list.split(',').filter(|item| !item.is_empty()).map(|item| json!([item])).collect(), leaves);
        }
        _ if [json!(null), json!(""), json!(0), json!(false)].contains(value) => {}
        _ => drop(leaves.insert(path.to_owned(), value.to_string())),
    }
}

/// How the project's containers, networks and volumes are set up, without what differs from run to run.
fn snapshot(sandbox: &Sandbox) -> BTreeMap<String, String> {
    let all: Vec<_> = containers(sandbox).into_iter().map(|name| (inspect(sandbox, &name), name)).collect();
    let mut ids = vec![];
    for (container, name) in &all {
        let id = container["Id"].as_str().unwrap();
        ids.extend([id, &id[..12]].map(|id| (id.to_owned(), format!("id of {name}"))));
        ids.extend(
            volumes_of(container).into_iter().filter(|name| name.len() == 64).map(|id| (id, "anonymous".into())),
        );
    }
    let mut things = json!({});
    for (container, name) in &all {
        things[name] =
            ["Config", "HostConfig", "Mounts"].map(|part| (part, container[part].clone())).into_iter().collect();
        for (network, on) in container["NetworkSettings"]["Networks"].as_object().unwrap() {
            let parts = ["Aliases", "Links", "IPAMConfig", "DriverOpts"];
            things[name][network] = parts.map(|part| (part, on[part].clone())).into_iter().collect();
        }
    }
    for (kind, key) in [("network", "back"), ("network", "default"), ("volume", "data"), ("volume", "memory")] {
        let found = lab::docker(&[kind, "inspect", &format!("{}_{key}", sandbox.project())]).ok().json();
        let parts = ["Driver", "Options", "Labels", "Internal", "Attachable", "EnableIPv6"];
        let parts = parts.into_iter().chain((key == "back").then_some("IPAM"));
        things[key] = parts.map(|part| (part, found[0][part].clone())).collect();
    }
    let text = ids.iter().fold(things.to_string(), |text, (id, name)| text.replace(id, name));
    let mut leaves = BTreeMap::new();
    flatten("", &serde_json::from_str(&text).unwrap(), &mut leaves);
    // The range keeps fixed addresses free.
    let own = ["dev.octocompose.", "compose.config-hash", "compose.version", "IPRange"];
    leaves.retain(|path, value| {
        !(own.iter().any(|label| path.contains(label)) || path.ends_with("Policy/Name") && value == "\"no\"")
    });
    leaves
}

#[test]
fn inspect_agrees_with_compose_on_every_service_key() {
    let (sandbox, port) = (Sandbox::new(Backend::Docker), free_port());
    // The port is this test's alone, so the subnet is too.
    let subnet = format!("10.{}.{}", port / 256, port % 256);
    let file = include_str!("files/keys.yaml").replace("@PORT@", &port.to_string()).replace("@SUBNET@", &subnet);
    sandbox.write("compose.yaml", &file);
    sandbox.write("extra.env", "FROM_FILE=1\n");
    sandbox.write("seccomp.json", r#"{"defaultAction": "SCMP_ACT_ALLOW"}"#);

    compose(&sandbox, "up -d").ok();
    let theirs = snapshot(&sandbox);
    compose(&sandbox, "down --volumes").ok();
    sandbox.run("start").ok();
    let mut ours = snapshot(&sandbox);

    // Before API 1.44 an address for one network must be set on the container, which Compose doesn't do.
    let address = "/connected-1/Config/MacAddress";
    assert!(inspect(&sandbox, "connected-1")["NetworkSettings"].to_string().contains("02:42:ac:11:65:43"));
    ours.retain(|path, _| path != address || theirs.contains_key(address));
    // `.endpoints.S.instances` finds a replica by this name, whatever its `container_name`.
    let alias = sandbox.expand(r#""@PROJECT@-process-1""#);
    assert_eq!(ours.extract_if(.., |path, value| path.contains("/Aliases/") && *value == alias).count(), 1);

    let paths: std::collections::BTreeSet<_> = theirs.keys().chain(ours.keys()).collect();
    let differing = paths.into_iter().filter(|path| theirs.get(*path) != ours.get(*path));
    let differing: Vec<_> =
        differing.map(|path| format!("{path}: {:?}, ours {:?}", theirs.get(path), ours.get(path))).collect();
    assert!(differing.is_empty(), "{}", differing.join("\n"));
    assert!(ours.len() > 300, "only {} settings were compared", ours.len());

    let mut listed = compose(&sandbox, "ps --format {{.Service}}").ok().lines();
    listed.sort();
    assert_eq!(listed, ["confined", "connected", "deployed", "deployed", "limited", "process", "sharing", "stored"]);
    compose(&sandbox, "down --volumes").ok();
    assert_eq!(containers(&sandbox), [""; 0]);
}

#[test]
fn a_project_begun_under_compose_keeps_its_data_and_survives_a_failed_takeover() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.write(
        "compose.yaml",
        r#"
        services:
          db:
            image: "@BUSYBOX@"
            command: [sleep, "600"]
            stop_grace_period: 0s
            healthcheck: {test: [CMD, "true"], interval: 200ms, timeout: 60s, retries: 1}
            volumes: [data:/named, /anonymous]
        volumes: {data: {}}
        "#,
    );
    compose(&sandbox, "up -d").ok();
    shell(&sandbox, "db-1", "echo one >/named/x; echo two >/anonymous/x").ok();
    let theirs = inspect(&sandbox, "db-1");
    sandbox.run("status").ok().stdout_has("no recorded revision");

    sandbox.edit("compose.yaml", r#""true""#, r#""false""#);
    sandbox.run("plan").ok().stdout_has("db").stdout_has("replace");
    sandbox.run("start").exits(1);
    let back = inspect(&sandbox, "db-1");
    assert_eq!((&back["Id"], &back["State"]["Running"]), (&theirs["Id"], &json!(true)));
    assert_eq!(containers(&sandbox), ["db-1"]);

    sandbox.edit("compose.yaml", r#""false""#, r#""echo""#);
    sandbox.run("start").ok();
    assert_ne!(inspect(&sandbox, "db-1")["Id"], theirs["Id"]);
    assert_eq!(containers(&sandbox), ["db-1"]);
    assert_eq!(shell(&sandbox, "db-1", "cat /named/x /anonymous/x").ok().lines(), ["one", "two"]);

    let volumes = volumes_of(&theirs);
    sandbox.run("down").ok();
    assert!(volumes.len() == 2 && volumes.iter().all(|name| volume_exists(name)));
    sandbox.run("down --volumes").ok();
    assert!(!volumes.iter().any(|name| volume_exists(name)));
}
