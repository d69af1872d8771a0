//! An API server that is killed and started again. It is the test's own, and the test stands in for its node.

use octo_tests::{Outcome, Running, Sandbox, eventually, eventually_eq, free_port, run, spawn};
use serde_json::json;

use super::{certify, sandbox};

/// A cluster on loopback with the controllers that a Deployment needs.
struct ControlPlane<'a> {
    sandbox: &'a Sandbox,
    port: u16,
    etcd: String,
}

impl<'a> ControlPlane<'a> {
    /// Writes its credentials, and the file `kubeconfig`.
    fn new(sandbox: &'a Sandbox) -> Self {
        let (port, token) = (free_port(), octo_core::text::random_id());
        certify(sandbox, "server");
        sandbox.write("tokens.csv", &format!("{token},admin,admin,system:masters\n"));
        let cluster = json!({"server": format!("https://127.0.0.1:{port}"), "certificate-authority": "server.crt"});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "own",
            "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own", "namespace": sandbox.project()}}],
            "clusters": [{"name": "own", "cluster": cluster}],
            "users": [{"name": "own", "user": {"token": token}}],
        });
        sandbox.write("kubeconfig", &config.to_string());
        Self { sandbox, port, etcd: format!("http://127.0.0.1:{}", free_port()) }
    }

    fn daemon(&self, program: &str, arguments: &str) -> Running {
        spawn(self.sandbox.program(program).args(arguments.split_whitespace()))
    }

    fn etcd(&self) -> Running {
        let (url, peers) = (&self.etcd, free_port());
        let arguments = format!(
            "--data-dir etcd --unsafe-no-fsync --listen-client-urls {url} --advertise-client-urls {url} \
             --listen-peer-urls http://127.0.0.1:{peers}"
        );
        self.daemon("etcd", &arguments)
    }

    fn api_server(&self) -> Running {
        let arguments = format!(
            "--etcd-servers={} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={} \
             --endpoint-reconciler-type=none --service-cluster-ip-range=192.0.2.0/24 --token-auth-file=tokens.csv \
             --authorization-mode=RBAC --tls-cert-file=server.crt --tls-private-key-file=server.key \
             --service-account-issuer=test --service-account-key-file=server.crt \
             --service-account-signing-key-file=server.key --feature-gates=SizeBasedListCostEstimate=false",
            self.etcd, self.port,
        );
        let server = self.daemon("kube-apiserver", &arguments);
        octo_tests::eventually_ok("the API server is ready", || {
            match self.kubectl(&["get", "--raw", "/readyz"]).code {
                0 => Ok(()),
                _ => Err(server.stderr()),
            }
        });
        server
    }

    fn controllers(&self) -> Running {
        let arguments = "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0 \
                         --controllers=deployment-controller,replicaset-controller,serviceaccount-controller";
        self.daemon("kube-controller-manager", arguments)
    }

    fn kubectl(&self, arguments: &[&str]) -> Outcome {
        run(self.sandbox.program("kubectl").args(arguments))
    }

    fn names(&self, kind: &str) -> Vec<String> {
        self.kubectl(&["get", kind, "-o", "name"]).ok().lines()
    }

    /// Reports new pods as running until `command` has ended.
    fn run_pods_for(&self, mut command: Running) -> Outcome {
        let now = format!("{:.0}", octo_core::Timestamp::now());
        let container = json!({"name": "app", "ready": true, "state": {"running": {"startedAt": now}}});
        let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": now});
        let patch = json!({"status": {"phase": "Running", "conditions": [ready], "containerStatuses": [container]}});
        eventually("the command has ended", || {
            for pod in self.kubectl(&["get", "pods", "--field-selector=status.phase=Pending", "-o", "name"]).lines() {
                self.kubectl(&["patch", &pod, "--subresource=status", "--type=merge", "-p", &patch.to_string()]);
            }
            command.has_ended()
        });
        command.wait()
    }
}

#[test]
fn a_restart_of_the_api_server_loses_nothing() {
    let mut sandbox = sandbox(
        r#"
        secrets: {key: {generate: {}}}
        services:
          app: {<<: *web, environment: {WORD: one, KEY: "{{.secrets.key}}"}}
        "#,
    );
    sandbox.set_env("KUBECONFIG", sandbox.path("kubeconfig"));
    let cluster = ControlPlane::new(&sandbox);
    let _etcd = cluster.etcd();
    let server = cluster.api_server();
    let _controllers = cluster.controllers();
    cluster.run_pods_for(sandbox.spawn("start")).ok();
    let key = sandbox.run("secrets get key --reveal").ok().stdout;

    // A repair shows that the loop is past applying its own copy of the file.
    let mut reconcile = sandbox.spawn("reconcile");
    let await_repair = || {
        cluster.kubectl(&["delete", "service/app"]).ok();
        eventually_eq("the Service is back", ["service/app"], || cluster.names("services"));
    };
    await_repair();
    let old = cluster.names("pods");
    sandbox.edit("octo.yaml", "WORD: one", "WORD: two");
    let update = sandbox.spawn("start");
    eventually_eq("the update waits for its new pod", 2, || cluster.names("pods").len());
    let new: Vec<String> = cluster.names("pods").into_iter().filter(|pod| !old.contains(pod)).collect();

    server.kill();
    let _server = cluster.api_server();
    let update = cluster.run_pods_for(update);
    // The change is given up if the server was away for longer than the lock lasts.
    if update.code != 0 {
        update.exits(1).stderr_has("again");
        cluster.run_pods_for(sandbox.spawn("start")).ok();
    }
    await_repair();
    assert!(!reconcile.has_ended(), "{}", reconcile.stderr());
    assert_eq!(cluster.names("pods"), new);
    assert_eq!(sandbox.status().revision, Some(2));
    assert_eq!(sandbox.run("secrets get key --reveal").ok().stdout, key);
    sandbox.run("plan --exit-code").ok();
}
