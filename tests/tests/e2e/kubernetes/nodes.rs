//! What takes a second node: volumes, a drain, and a node that is lost.

use std::process::Command;

use octo_tests::{Sandbox, eventually, eventually_eq, lab, repository, run};

use super::{await_answer, inside, sandbox, write};

/// Only pods that tolerate its taint go there.
struct SecondNode;

impl SecondNode {
    fn tell(command: &str) -> octo_tests::Outcome {
        run(Command::new(repository().join("tests/lab/cluster")).arg(command))
    }
}

impl Drop for SecondNode {
    fn drop(&mut self) {
        Self::tell("second-down");
    }
}

/// The nodes of a service's pods that aren't being deleted.
fn nodes_of(sandbox: &Sandbox, service: &str) -> Vec<String> {
    let template =
        r#"go-template={{range .items}}{{if not .metadata.deletionTimestamp}}{{.spec.nodeName}}{{"\n"}}{{end}}{{end}}"#;
    sandbox.kubectl(&["get", "pods", "-l", &format!("app.kubernetes.io/name={service}"), "-o", template]).ok().lines()
}

const STACK: &str = r#"
    x-tolerant: &tolerant
      tolerations: [{key: lab/second, operator: Exists}]
    x-drawn: &drawn
      kubernetes:
        patch:
          spec:
            template:
              spec:
                <<: *tolerant
                affinity:
                  nodeAffinity:
                    preferredDuringSchedulingIgnoredDuringExecution:
                      - {weight: 100, preference: {matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [second]}]}}
    volumes: {data: {}}
    services:
      client: {<<: *idle}
      db: {<<: *web, environment: {WORD: one}, volumes: ["data:/data"], octocompose: *drawn}
      backup:
        <<: *idle
        volumes: ["data:/data:ro"]
        depends_on: [db]
        octocompose: {kubernetes: {patch: {spec: {template: {spec: *tolerant}}}}}
"#;

#[test]
fn a_volume_and_a_migration_outlast_a_drain_and_a_lost_node_is_told() {
    let _node = SecondNode;
    SecondNode::tell("second-up").ok();
    let sandbox = sandbox(STACK);
    sandbox.run("start").ok();
    assert_eq!([nodes_of(&sandbox, "db"), nodes_of(&sandbox, "backup")], [["second"], ["second"]]);
    await_answer(&sandbox, &[], "client", "db", "one");
    inside(&sandbox, "db", "echo kept >/data/row");

    // Its first attempt waits to be evicted.
    let script = "trap 'exit 1' TERM; [ -e /data/began ] || { touch /data/began; sleep 300 & wait; }";
    let job = format!(
        "      migrate: {{image: '@BUSYBOX@', command: [sh, -c, \"{script}\"], volumes: ['data:/data'], octocompose: {{<<: *drawn, job: changed}}}}\n"
    );
    write(&sandbox, "octo.yaml", &format!("{STACK}{job}"));
    let start = sandbox.spawn("start");
    eventually("the migration has begun", || inside(&sandbox, "db", "ls /data").contains(&"began".to_owned()));
    lab::kubectl(&["drain", "second", "--timeout=60s"]).ok();
    start.wait().ok();
    eventually_eq("both have moved", [["lab"], ["lab"]], || [nodes_of(&sandbox, "db"), nodes_of(&sandbox, "backup")]);
    await_answer(&sandbox, &[], "client", "db", "one");
    assert_eq!(inside(&sandbox, "db", "cat /data/row"), ["kept"]);

    lab::kubectl(&["uncordon", "second"]).ok();
    sandbox.run("down").ok();
    write(&sandbox, "octo.yaml", STACK);
    sandbox.run("start").ok();
    assert_eq!(nodes_of(&sandbox, "db"), ["second"]);
    SecondNode::tell("second-kill").ok();
    sandbox
        .kubectl(&["wait", "--for=condition=Ready=false", "--timeout=100s", "pods", "-l", "app.kubernetes.io/name=db"])
        .ok();
    sandbox.run("status").says("its node doesn't answer");
    assert_eq!(sandbox.status().service("db").ready, 0);

    SecondNode::tell("second-down").ok();
    sandbox.kubectl(&["delete", "pods", "--force", "--field-selector=spec.nodeName=second"]).ok();
    await_answer(&sandbox, &[], "client", "db", "one");
    assert_eq!(inside(&sandbox, "db", "cat /data/row"), ["kept"]);
}
