//! The kinds of object that a stack becomes.

use octo_tests::{Running, eventually, eventually_eq, http, lab};
use serde_json::json;

use super::{await_answer, create_namespace, inside, object, ours, sandbox};

#[test]
fn a_stateful_set_numbers_its_replicas_and_recovers_from_a_broken_rollout() {
    let sandbox = sandbox(
        r#"
        configs:
          node: {file: node.conf, template: true}
        services:
          db:
            <<: *web
            replicas: 2
            environment: {WORD: "node-{{.service.replica}}", PEER: "{{(index .endpoints.db.instances 1).host}}"}
            configs: [{source: node, target: /etc/node.conf}]
            volumes: ["data:/data"]
            healthcheck: {test: [CMD, "true"], interval: 1s, retries: 10}
        volumes:
          data: {octocompose: {per_replica: true}}
        "#,
    );
    sandbox.write("node.conf", "{{if eq .service.replica 0}}primary{{else}}copy{{end}}");
    sandbox.run("start").ok();
    let on = |index: &str, script: &str| {
        sandbox.run_args(&["exec", "-T", "--index", index, "db", "sh", "-c", script]).ok().lines()
    };
    let mut seen = ["1", "2"].map(|index| on(index, "echo $WORD $(cat /etc/node.conf) | tee /data/mine").concat());
    seen.sort();
    assert_eq!(seen, ["node-0 primary", "node-1 copy"]);
    await_answer(&sandbox, &[], "db", "$PEER", "node-1");

    sandbox.edit("octo.yaml", "replicas: 2", &format!("replicas: 2\n    image: {}/missing:none", lab::registry()));
    sandbox.run("start").exits(1).stderr_has("missing:none");
    assert_eq!(sandbox.status().service("db").ready, 2);
    assert_eq!(sandbox.kubectl(&["exec", "db-1", "--", "cat", "/data/mine"]).ok().lines(), ["node-1 copy"]);

    sandbox.edit("octo.yaml", &format!("\n    image: {}/missing:none", lab::registry()), "");
    let before = sandbox.status().ids("db");
    sandbox.run("scale db=3").ok();
    let after = sandbox.status().ids("db");
    assert!(after.len() == 3 && before.iter().all(|id| after.contains(id)), "{before:?} became {after:?}");
    sandbox.run("down --volumes").ok();
    assert_eq!(ours(&sandbox, "statefulsets,services,configmaps,pvc"), [""; 0]);
}

const EVERYTHING: &str = r#"
    secrets:
      key: {generate: {}}
    services:
      web:
        <<: *web
        environment: {WORD: hello, KEY: "{{.secrets.key}}"}
        ports: ["8080:80"]
        expose: [9000]
        networks: [front]
        cap_drop: [ALL]
        cap_add: [NET_BIND_SERVICE]
        tmpfs: [/tmp]
        read_only: true
        mem_limit: 64m
        labels: {tier: front, note: "not a label's value"}
        healthcheck: {test: [CMD, test, "!", -e, /tmp/sick], interval: 1s, retries: 2, start_period: 60s}
        octocompose:
          health: [{tool: check-server-url, args: ["http://localhost:80/"], interval: 1s, failureThreshold: 10}]
          actions:
            tidy: {command: ["true"], in: unit, schedule: "0 3 * * *"}
          kubernetes:
            service_type: NodePort
            ingress: {host: shop.example.test, class: nginx, tls_secret: shop}
            patch:
              spec:
                revisionHistoryLimit: 4
                template: {spec: {containers: [{name: web, env: [{name: PATCHED, value: "yes"}]}]}}
      helper: {<<: *idle, network_mode: "service:web"}
      agent: {<<: *idle, deploy: {mode: global}}
    networks: {front: }
    "#;

#[test]
fn rendered_manifests_are_accepted_by_the_server() {
    let mut sandbox = sandbox(&format!("{EVERYTHING}octoctl: {{quota: {{cpu: 2, memory: 1g}}}}"));
    create_namespace(&sandbox);
    sandbox.set_env("KUBECONFIG", sandbox.path("none"));
    let rendered = sandbox.run("render").ok().stderr_has("Secret/web");
    let arguments = ["apply", "--server-side", "--force-conflicts", "--dry-run=server", "-o", "name", "-f", "-"];
    let accepted =
        Running::with_input(lab::kubectl_command().args(arguments), rendered.lines().join("\n").as_bytes()).wait().ok();
    let mut kinds: Vec<String> =
        accepted.lines().iter().map(|name| name.split(['.', '/']).next().unwrap().into()).collect();
    kinds.sort();
    kinds.dedup();
    assert_eq!(
        kinds.join(" "),
        "cronjob daemonset deployment ingress limitrange namespace networkpolicy resourcequota service"
    );
    sandbox.run("status").exits(1).stderr_has("there is no kubeconfig");
}

#[test]
fn sidecars_daemons_routes_patches_and_every_check_take_effect() {
    let sandbox = sandbox(EVERYTHING);
    sandbox.run("start").ok();
    await_answer(&sandbox, &[], "helper", "localhost", "hello");
    assert_eq!(
        inside(&sandbox, "web", "echo $PATCHED $WORD; touch /x 2>/dev/null || echo refused"),
        ["yes hello", "refused"]
    );
    assert_eq!(object(&sandbox, "deployment/web")["spec"]["revisionHistoryLimit"], 4);
    assert_eq!(ours(&sandbox, "daemonsets"), ["daemonset.apps/agent"]);
    let rule = &object(&sandbox, "ingress/web")["spec"]["rules"][0];
    assert_eq!(rule["http"]["paths"][0]["backend"]["service"], json!({"name": "web", "port": {"number": 80}}));
    assert_eq!(object(&sandbox, "service/web-public")["spec"]["ports"].as_array().unwrap().len(), 1);
    http::await_body(&sandbox.run("port web 80").ok().lines()[0], "/", "hello");
    sandbox.run("plan --exit-code").ok();

    let health = || sandbox.status().service("web").health.clone();
    for (spoil, mend) in
        [("touch /tmp/sick", "rm /tmp/sick"), ("mv /tmp/index.html /tmp/x", "mv /tmp/x /tmp/index.html")]
    {
        inside(&sandbox, "web", spoil);
        eventually_eq("a failing check counts", "unhealthy", health);
        inside(&sandbox, "web", mend);
        eventually_eq("it passes again", "healthy", health);
    }

    sandbox.run("stop agent").ok();
    assert_eq!(sandbox.status().ids("agent"), [""; 0]);
    sandbox.edit("octo.yaml", "ingress: {host: shop.example.test, class: nginx, tls_secret: shop}", "");
    sandbox.edit("octo.yaml", "service_type: NodePort", "");
    sandbox.run("start").ok();
    assert_eq!(sandbox.status().service("agent").ready, 1);
    assert_eq!(ours(&sandbox, "ingresses,services"), ["service/agent", "service/helper", "service/web"]);
}

#[test]
fn a_quota_admits_pods_without_limits_and_is_named_when_exceeded() {
    let sandbox = sandbox(
        r#"
        octoctl: {quota: {cpu: 2, memory: 1g}, engine: {timeout: 10m}}
        services:
          small: *idle
          big: {<<: *idle, mem_limit: 2g, profiles: [big]}
        "#,
    );
    sandbox.run("start").ok();
    sandbox
        .run("--profile big start --no-rollback")
        .exits(1)
        .stderr_has("exceeded quota")
        .stderr_has("limits.memory=2Gi");
    // What the cluster said about the last attempt must not fail this one.
    sandbox.edit("octo.yaml", "memory: 1g", "memory: 4g");
    sandbox.run("--profile big start").ok();
    sandbox.edit("octo.yaml", "quota: {cpu: 2, memory: 4g}, ", "");
    sandbox.run("--profile big start").ok();
    eventually("the quota is gone", || ours(&sandbox, "resourcequotas,limitranges").is_empty());
}

#[test]
fn a_one_off_takes_input_and_no_requests() {
    let sandbox = sandbox("services: {web: {<<: *web, environment: {WORD: hello}}}");
    sandbox.run("start").ok();
    let mut command = sandbox.command();
    let outcome = Running::with_input(
        command.args(["run", "-T", "web", "sh", "-c", "echo $WORD; tr a-z A-Z; exit 4"]),
        b"typed\n",
    );
    assert_eq!(outcome.wait().exits(4).lines(), ["hello", "TYPED"]);

    let running = sandbox.spawn("run -T web");
    running.await_output("up");
    let selector = object(&sandbox, "service/web")["spec"]["selector"].as_object().unwrap().clone();
    let selector: Vec<String> =
        selector.iter().map(|(key, value)| format!("{key}={}", value.as_str().unwrap())).collect();
    assert_eq!(sandbox.kubectl(&["get", "pods", "-o", "name", "-l", &selector.join(",")]).ok().lines().len(), 1);
    running.interrupt();
    eventually("no one-off is left", || ours(&sandbox, "jobs").is_empty());
}

#[test]
fn an_update_that_leaves_a_global_service_no_node_is_rolled_back() {
    let sandbox = sandbox("services: {agent: {<<: *idle, deploy: {mode: global}}}");
    sandbox.run("start").ok();
    sandbox.run("scale agent=2").exits(2).stderr_has("runs once on every node");
    let patch = "{spec: {template: {spec: {nodeSelector: {disk: none}}}}}";
    sandbox.edit("octo.yaml", "global}", &format!("global}}, octocompose: {{kubernetes: {{patch: {patch}}}}}"));
    sandbox.run("start").exits(1).stderr_has("no node fits it");
    assert_eq!(super::object(&sandbox, "daemonset/agent")["status"]["numberReady"], 1);
    sandbox.run("stop").ok();
    sandbox.run("status").lacks("no node");
}

#[test]
fn a_hook_that_fails_is_named() {
    let sandbox = sandbox("services: {app: {<<: *idle, post_start: [{command: [sh, -c, 'sleep 1; exit 1']}]}}");
    sandbox.run("start").exits(1).stderr_has("its `post_start` failed");
}
