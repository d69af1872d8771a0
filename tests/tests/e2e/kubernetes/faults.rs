//! Hand edits, and a cluster that goes away.

use octo_tests::{Relay, Sandbox, eventually, eventually_eq, lab};

use super::{inside, object, ours, sandbox};

#[test]
fn hand_edits_and_deletions_are_drift_and_are_undone() {
    let sandbox = sandbox(
        r#"
        secrets: {key: {generate: {}}}
        configs: {note: {content: written}}
        services:
          web:
            <<: *web
            environment: {WORD: hello, SPARE: x}
            secrets: [key]
            configs: [note]
            octocompose: {kubernetes: {ingress: {host: shop.example.test}}}
        "#,
    );
    sandbox.run("start").ok();
    let files = ours(&sandbox, "configmaps,secrets");
    let (config, secret) = (files[0].as_str(), files[1].as_str());
    let edits: [(&[&str], &str); 8] = [
        (&["delete", "service/web"], "Service/web was deleted"),
        (&["delete", "ingress/web"], "Ingress/web was deleted"),
        (&["delete", secret], "was deleted"),
        (&["patch", config, "-p", r#"{"data": {"extra": "x"}}"#], "data.extra of ConfigMap/"),
        (&["patch", secret, "-p", r#"{"data": null}"#], "was removed"),
        (&["set", "selector", "service/web", "other=pods"], "spec.selector of Service/web was changed by kubectl"),
        (&["set", "env", "deployment/web", "SPARE-"], "Deployment/web"),
        (&["set", "env", "deployment/web", "WORD=edited", "ADDED=x"], "Deployment/web was changed by kubectl"),
    ];
    for (edit, told) in edits {
        sandbox.kubectl(edit).ok();
        sandbox.run("plan --exit-code").exits(3).says(told);
        sandbox.run("start").ok();
        sandbox.run("plan --exit-code").ok();
    }
    assert_eq!(inside(&sandbox, "web", "echo $WORD $SPARE $ADDED $(cat /note)"), ["hello x written"]);
    assert!(object(&sandbox, config)["data"]["extra"].is_null());

    sandbox.kubectl(&["annotate", "deployment/web", "owner=someone"]).ok();
    sandbox.kubectl(&["rollout", "restart", "deployment/web"]).ok();
    sandbox.kubectl(&["rollout", "status", "deployment/web"]).ok();
    sandbox.run("plan --exit-code").ok();
}

fn connect_through_relay(sandbox: &mut Sandbox) -> Relay {
    let relay = Relay::to(&format!("{}:6443", lab::node()));
    let mut config = lab::kubectl(&["config", "view", "--flatten", "--minify", "-o", "json"]).ok().json();
    config["clusters"][0]["cluster"]["server"] = format!("https://{}", relay.address()).into();
    config["clusters"][0]["cluster"]["tls-server-name"] = lab::node().into();
    sandbox.set_env("KUBECONFIG", sandbox.write_bytes("kubeconfig", config.to_string().as_bytes()));
    relay
}

#[test]
fn a_cut_connection_is_ridden_out_or_named_and_the_next_start_finishes() {
    let mut sandbox = sandbox(
        r#"
        services:
          app:
            <<: *idle
            environment: {VERSION: one}
            healthcheck: {test: "[ $$VERSION = one -o -e /tmp/go ]", start_period: 5m}
        "#,
    );
    let relay = connect_through_relay(&mut sandbox);
    sandbox.run("start").ok();

    // Each update waits for its new pod, which the test lets pass.
    let update_to = |old: &str, new: &str| {
        let before = ours(&sandbox, "pods");
        sandbox.edit("octo.yaml", &format!("VERSION: {old}"), &format!("VERSION: {new}"));
        let start = sandbox.spawn("start");
        eventually("the new pod exists", || ours(&sandbox, "pods").iter().any(|pod| !before.contains(pod)));
        (start, ours(&sandbox, "pods").into_iter().find(|pod| !before.contains(pod)).unwrap())
    };
    let let_pass = |pod: &str| {
        eventually("the new pod runs", || {
            sandbox.kubectl(&["exec", pod, "--", "sh", "-c", "touch /tmp/go; echo ok"]).lines() == ["ok"]
        });
    };
    let (start, pod) = update_to("one", "two");
    relay.cut();
    relay.mend();
    let_pass(&pod);
    start.wait().ok();

    let (start, pod) = update_to("two", "three");
    relay.cut();
    start.wait().exits(1).stderr_has("again");
    sandbox.run("status").exits(1).stderr_has(&format!("can't reach Kubernetes at https://{}", relay.address()));
    relay.mend();
    let_pass(&pod);
    sandbox.run("start").ok();
    eventually_eq("the new pod alone is left", [pod], || ours(&sandbox, "pods"));
    sandbox.run("plan --exit-code").ok();
}

#[test]
fn reconcile_repairs_what_happened_while_it_was_cut_off() {
    let mut sandbox = sandbox("services: {app: *idle, other: *idle}");
    let relay = connect_through_relay(&mut sandbox);
    sandbox.run("start").ok();
    let before = sandbox.status();
    let mut reconcile = sandbox.spawn("reconcile");
    let await_service = || eventually("the Service is back", || ours(&sandbox, "services").len() == 2);
    sandbox.kubectl(&["delete", "service/app"]).ok();
    await_service();

    relay.cut();
    reconcile.await_output("warning");
    sandbox.kubectl(&["delete", "service/app"]).ok();
    relay.mend();
    await_service();
    assert!(!reconcile.has_ended(), "{}", reconcile.stderr());
    let after = sandbox.status();
    assert_eq!((after.replaced_since(&before), after.revision), (vec![], before.revision));
}

#[test]
fn what_the_cluster_lacked_is_named_and_tried_again_once_it_is_there() {
    let sandbox = sandbox(
        r#"
        services:
          app: {<<: *idle, octocompose: {kubernetes: {service_account: app, pull_secrets: [registry]}}}
          seed:
            image: "@BUSYBOX@"
            command: [sh, -c, "echo $$word"]
            octocompose:
              job: changed
              kubernetes: {patch: {spec: {template: {spec: {containers: [{name: seed, envFrom: [{configMapRef: {name: words}}]}]}}}}}
        "#,
    );
    sandbox.run("start app").exits(1).stderr_has("serviceaccount \"app\" not found");
    sandbox.kubectl(&["create", "serviceaccount", "app"]).ok();
    sandbox.run("start").exits(1).stderr_has("configmap \"words\" not found");
    sandbox.kubectl(&["create", "configmap", "words", "--from-literal=word=sown"]).ok();
    sandbox.run("start").ok();
    assert_eq!(sandbox.logs("seed"), ["sown"]);
    assert_eq!(inside(&sandbox, "app", "cat /var/run/secrets/kubernetes.io/*/namespace"), [sandbox.project()]);
    assert_eq!(
        object(&sandbox, "deployment/app")["spec"]["template"]["spec"]["imagePullSecrets"][0]["name"],
        "registry"
    );

    sandbox.edit("octo.yaml", "pull_secrets: [registry]", "patch: {spec: {replica: 2}}");
    sandbox.run("start").exits(1).stderr_has("spec.replica").stderr_has("`octocompose.kubernetes.patch`");
}

#[test]
fn a_step_that_never_got_a_pod_bars_no_way_back() {
    let sandbox = sandbox("services: {db: {<<: *idle}}");
    sandbox.run("start").ok();
    let own = "{kubernetes: {service_account: missing}, init: [{tool: run, args: ['true'], irreversible: true}]}";
    sandbox.edit("octo.yaml", "<<: *idle}", &format!("<<: *idle, octocompose: {own}}}"));
    sandbox.run("start").says("\"missing\" not found").says("rolled back to revision 1").lacks("is not undone");
    sandbox.run("history").ok().lacks("irreversible");
}
