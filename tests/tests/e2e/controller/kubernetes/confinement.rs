//! Stacks that are wrong, or ask for what isn't their author's. All that they name is made up, or this test's own.

use octo_tests::controller::Installed;

use super::{assert_has, await_inside, await_reason, parts, stack, wait};

/// A service's keys, and a part of the refusal.
const SERVICES: &[(&str, &str)] = &[
    ("ports: [many]", "spec.services.web.ports[0]: "),
    ("depends_on: [web]", "web"),
    ("environment: {A: '{{.missing.key}}'}", "spec.services.web.environment.A: "),
    ("environment: {A: '${OCTO_STATE_DIR}'}", "the variable OCTO_STATE_DIR is not set"),
    ("environment: [OCTO_STATE_DIR]", "take a variable from the host"),
    ("environment: {A: '{{.env.OCTO_STATE_DIR}}'}", "OCTO_STATE_DIR"),
    ("env_file: settings.env", "a confined stack can't"),
    ("extends: {file: base.yaml, service: web}", "a confined stack can't"),
    ("volumes: ['./site:/site:ro']", "a confined stack can't"),
    ("build: .", "a confined stack can't"),
    ("octocompose: {init: [{tool: ./prepare}]}", "name a file or folder of the host"),
    ("octocompose: {init: [{tool: prepare}]}", "run the tool `prepare`"),
    ("octocompose: {validate: [{tool: check-tcp, args: ['80']}]}", "the service's own port"),
    ("octocompose: {health: [{tool: check-server-url, args: ['http://db/']}]}", "the service's own port"),
    ("privileged: true", "a Stack can't set `privileged`"),
    ("network_mode: host", "a Stack can't set `hostNetwork`"),
    ("cap_add: [NET_ADMIN]", "the capability NET_ADMIN"),
    ("octocompose: {kubernetes: {service_account: other}}", "the service account `other`"),
    (
        "octocompose: {kubernetes: {patch: {spec: {template: {spec: {automountServiceAccountToken: true}}}}}}",
        "the service account `default`",
    ),
    (
        "octocompose: {kubernetes: {patch: {spec: {template: {spec: {volumes: [{name: v, hostPath: {path: /@PROJECT@}}]}}}}}}",
        "a `hostPath` volume",
    ),
];

/// Keys beside `services`, and a part of the refusal.
const SECTIONS: &[(&str, &str)] = &[
    ("include: [{url: base.yaml}]", "include a file"),
    ("include: [{url: 'http://127.0.0.1:1/base.yaml'}]", "include a file"),
    ("secrets: {key: {file: key.txt}}", "a confined stack can't"),
    ("secrets: {key: {environment: OCTO_STATE_DIR}}", "read a secret from the host"),
    ("repos: {files: {page: {url: page.html}}}", "`repos.files`"),
    ("octoctl: {notify: [{webhook: 'http://127.0.0.1:1/'}]}", "`octoctl.notify`"),
    ("octoctl: {operator: baremetal}", "`octoctl.operator`"),
    ("octoctl: {namespace: '@PROJECT@-system'}", "`octoctl.namespace`"),
    ("octoctl: {targets: {far: {operator: kubernetes, namespace: '@PROJECT@-system'}}}", "`octoctl.targets`"),
    ("octoctl: {api: 'http://127.0.0.1:1'}", "`octoctl.api`"),
    ("octoctl: {kubeconfig: config}", "`octoctl.kubeconfig`"),
    ("octoctl: {quota: {pods: 1}}", "`octoctl.quota`"),
];

#[test]
fn stacks_that_are_refused_create_nothing_and_harm_no_other() {
    let installed = Installed::new(1, "--allow-service-account=@PROJECT@/allowed");
    let nested = |depth: usize| format!("x-deep: {}1{}", "{a: ".repeat(depth), "}".repeat(depth));
    let web = |keys: &str| format!("services: {{web: {{<<: *idle, {keys}}}}}");
    let mut refused: Vec<_> = SERVICES.iter().map(|(keys, why)| (web(keys), *why)).collect();
    refused.extend(SECTIONS.iter().map(|(keys, why)| (format!("{keys}\n{}", web("")), *why)));
    refused.push((nested(300), "nested too deeply"));
    let mut all: String =
        refused.iter().enumerate().map(|(number, (spec, _))| stack(&format!("bad-{number}"), spec)).collect();

    // A service with no replica has no workload to look at, but its action's is held to the same rules.
    let good = r#"
        services:
          good: {<<: *idle, octocompose: {kubernetes: {service_account: allowed}}}
          plain: {<<: *idle, octocompose: {kubernetes: {patch: {metadata: {namespace: "@PROJECT@-system"}}}}}
          none: {<<: *idle, scale: 0, privileged: true, octocompose: {actions: {go: {command: ["true"], in: unit}}}}
    "#;
    all += &stack("good", &format!("{}{}", octo_tests::dedent(good), nested(120)));
    all += "---\n{apiVersion: v1, kind: ServiceAccount, metadata: {name: allowed}}\n";
    all += "---\n{apiVersion: octocompose.dev/v1alpha1, kind: StackAction, metadata: {name: go},";
    all += " spec: {stack: good, service: none, action: go}}\n";
    installed.apply(&all).ok();

    wait(&installed, "condition=Ready", "stack/good");
    for (number, (_, why)) in refused.iter().enumerate() {
        assert_has(&await_reason(&installed, &format!("bad-{number}"), "Invalid"), why);
    }
    wait(&installed, "condition=Failed", "stackaction/go");
    assert_has(installed.get("stackaction/go")["status"]["message"].as_str().unwrap(), "can't set `privileged`");
    assert_eq!(parts(&installed, "deployments,jobs"), ["deployment.apps/good", "deployment.apps/plain"]);
    let has_token = "ls /var/run/secrets/kubernetes.io/serviceaccount/token >/dev/null 2>&1 && echo yes || echo no";
    await_inside(&installed, "good", has_token, "yes");
    await_inside(&installed, "plain", has_token, "no");

    // A namesake of another Stack's object is not taken over.
    installed.apply(&stack("namesake", "services: {plain: *idle}")).ok();
    assert_has(&await_reason(&installed, "namesake", "Failed"), "is not this stack's");
    assert_eq!(installed.get("deployment/plain")["metadata"]["ownerReferences"][0]["name"], "good");
    let restarts = installed.at_home(&["get", "pods", "-o", "jsonpath={..restartCount}"]).ok();
    assert_eq!(restarts.stdout, "0");
}

#[test]
fn no_stack_runs_beside_the_controller() {
    let installed = Installed::new(0, "");
    let sandbox = &installed.sandbox;
    let flags = sandbox.expand("controller run --namespace=@PROJECT@ --selector=test=@PROJECT@");
    let _controller = octo_tests::spawn(sandbox.bare_command().args(flags.split(' ')));
    installed.apply(&stack("shop", "services: {web: *idle}")).ok();
    assert_has(&await_reason(&installed, "shop", "Invalid"), "the controller's own namespace");
    assert_eq!(parts(&installed, "deployments"), [""; 0]);
}
