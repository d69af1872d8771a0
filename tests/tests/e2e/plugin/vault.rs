//! `vault-client` against a real Vault.

use std::time::Duration;

use octo_core::operator::Route;
use octo_core::plugin::{Plugins, Tool, ToolCall};
use octo_core::{ErrorKind, Result};
use octo_tests::http::Server;
use octo_tests::{Backend, Running, Sandbox, eventually_ok, free_port, lab, spawn};
use serde_json::{Value, json};

use super::publisher::certificates;
use super::{plugins, refused, wait};

/// A development server, whose root token is `root`.
pub struct Vault {
    _server: Running,
    pub address: String,
}

impl Vault {
    pub fn start(sandbox: &Sandbox, flags: &[&str]) -> Self {
        let address = format!("127.0.0.1:{}", free_port());
        let mut command = sandbox.program("vault");
        command.args([
            "server",
            "-dev",
            "-dev-root-token-id=root",
            "-dev-no-store-token",
            "-dev-listen-address",
            &address,
        ]);
        // Its cluster port would be the next one, which may be another test's.
        sandbox.write("vault.hcl", "disable_clustering = true");
        let server = spawn(command.arg("-config=vault.hcl").args(flags));
        server.await_output("Root Token");
        Self { _server: server, address: format!("http://{address}") }
    }

    /// Writes to the API as root.
    pub fn write(&self, path: &str, body: Value) -> Value {
        let url = format!("{}/v1/{path}", self.address);
        let args =
            ["-sS", "--noproxy", "*", "--fail-with-body", "-H", "X-Vault-Token: root", "-d", &body.to_string(), &url];
        // A new KV mount takes a moment to accept writes.
        eventually_ok(path, || {
            let outcome = octo_tests::run(std::process::Command::new("curl").args(args));
            if outcome.code == 0 { Ok(serde_json::from_str(&outcome.stdout).unwrap_or_default()) } else { Err(outcome) }
        })
    }
}

fn call(sandbox: &Sandbox, args: &str, variables: &[(&str, &str)]) -> ToolCall {
    let mut call = ToolCall::new(Tool::Vault, sandbox.dir(), Duration::from_secs(60));
    (call.args, call.env) = (args.split(' ').map(String::from).collect(), variables.iter().copied().collect());
    call
}

fn secrets(sandbox: &Sandbox, call: &ToolCall) -> Result<Value> {
    let output = wait(plugins(sandbox).run_tool(call))?;
    Ok(serde_json::from_str::<Value>(&output.stdout).unwrap()["secrets"].take())
}

#[test]
fn both_kv_versions_are_read_by_token_and_by_approle() {
    let (sandbox, secure) = (Sandbox::new(Backend::BareMetal), free_port());
    certificates(&sandbox);
    let listener = json!({"listener": {"tcp": {"address": format!("127.0.0.1:{secure}"), "tls_cert_file": "cert.pem", "tls_key_file": "key.pem"}}});
    sandbox.write("tls.json", &listener.to_string());
    let vault = Vault::start(&sandbox, &["-config=tls.json"]);
    vault.write("sys/mounts/team/old", json!({"type": "kv"}));
    vault.write("team/old/shop", json!({"data": "one"}));
    vault.write("secret/data/shop", json!({"data": {"key": "two\nlines", "port": 5}}));
    let read = |args: &str, variables: &[(&str, &str)]| {
        secrets(&sandbox, &call(&sandbox, args, &[variables, &[("VAULT_ADDR", &vault.address)]].concat()))
    };
    let (root, shop) = ([("VAULT_TOKEN", "root")], json!({"key": "two\nlines", "port": "5"}));
    assert_eq!(read("--path team/old/shop", &root).unwrap(), json!({"data": "one"}));
    assert_eq!(read("--path secret/shop", &root).unwrap(), shop);
    assert_eq!(read("--path /secret/data/shop", &root).unwrap(), shop);
    refused(read("--path secret/none", &root), "no secret at secret/data/none");
    refused(read("--path secret/shop", &[("VAULT_TOKEN", "wrong")]), "permission denied");
    refused(read("--path secret/shop", &[]), "set VAULT_TOKEN");
    let dead = read(&format!("--path secret/shop --address http://127.0.0.1:{}", free_port()), &root);
    assert_eq!(refused(dead, "can't reach Vault").kind(), ErrorKind::Unavailable);

    vault.write("sys/policies/acl/shop", json!({"policy": r#"path "secret/data/shop" { capabilities = ["read"] }"#}));
    vault.write("sys/auth/robots", json!({"type": "approle"}));
    vault.write("auth/robots/role/shop", json!({"token_policies": "shop", "role_id": "role"}));
    vault.write("auth/robots/role/shop/custom-secret-id", json!({"secret_id": "open-sesame"}));
    sandbox.write("id", "open-sesame\n");
    let (login, role) =
        ("--auth-method approle --auth-mount robots", [("VAULT_ROLE_ID", "role"), ("VAULT_SECRET_ID_FILE", "id")]);
    assert_eq!(read(&format!("{login} --path secret/shop"), &role).unwrap(), shop);
    refused(read(&format!("{login} --path team/old/shop"), &role), "403");

    // As for a Vault in the stack: only the route knows where `vault` is.
    let mut routed = call(&sandbox, "--address https://vault:8200 --path secret/shop", &root);
    routed.route = Some(Route::direct("127.0.0.1", secure));
    refused(secrets(&sandbox, &routed), "VAULT_CACERT");
    routed.env.set("VAULT_CACERT", "ca.pem");
    assert_eq!(secrets(&sandbox, &routed).unwrap(), shop);

    vault.write("secret/delete/shop", json!({"versions": [1]}));
    refused(read("--path secret/shop", &root), "no secret at secret/data/shop");
    vault.write("sys/seal", json!({}));
    assert_eq!(refused(read("--path secret/shop", &root), "Vault is sealed").kind(), ErrorKind::Unavailable);
}

/// Only Vault's paid edition has namespaces.
#[test]
fn a_namespace_is_sent_with_every_request() {
    let (sandbox, server) = (Sandbox::new(Backend::BareMetal), Server::empty());
    server
        .serve("/v1/sys/internal/ui/mounts/kv/shop", r#"{"data": {"path": "team/kv/", "options": {"version": "2"}}}"#);
    server.serve("/v1/kv/data/shop", r#"{"data": {"data": {"a": "b"}, "metadata": {"created_time": ""}}}"#);
    let args = format!("--address {} --namespace team --path kv/shop", server.url(""));
    assert_eq!(secrets(&sandbox, &call(&sandbox, &args, &[("VAULT_TOKEN", "t")])).unwrap(), json!({"a": "b"}));
    assert!(server.requests().iter().all(|request| request.headers["x-vault-namespace"] == "team"));
}

#[test]
fn a_kubernetes_service_account_logs_in() {
    let sandbox = Sandbox::new(Backend::Kubernetes);
    let (vault, namespace) = (Vault::start(&sandbox, &[]), sandbox.project());
    lab::kubectl(&["create", "namespace", namespace]).ok();
    sandbox.kubectl(&["create", "serviceaccount", "shop"]).ok();
    sandbox.write("jwt", &sandbox.kubectl(&["create", "token", "shop"]).ok().stdout);
    let config = |path: &str| {
        lab::kubectl(&["config", "view", "--raw", "--flatten", "-o", &format!("go-template={{{{{path}}}}}")])
            .ok()
            .stdout
    };
    vault.write("sys/auth/kubernetes", json!({"type": "kubernetes"}));
    let cluster = json!({
        "kubernetes_host": config("(index .clusters 0).cluster.server"),
        "kubernetes_ca_cert": config(r#"index (index .clusters 0).cluster "certificate-authority-data" | base64decode"#),
        "token_reviewer_jwt": config("(index .users 0).user.token"),
        "disable_local_ca_jwt": true,
    });
    vault.write("auth/kubernetes/config", cluster);
    vault.write("sys/policies/acl/shop", json!({"policy": r#"path "secret/*" { capabilities = ["read"] }"#}));
    let role = json!({"bound_service_account_names": "shop", "bound_service_account_namespaces": namespace, "token_policies": "shop"});
    vault.write("auth/kubernetes/role/shop", role);
    vault.write("secret/data/shop", json!({"data": {"key": "value"}}));
    let args =
        format!("--address {} --auth-method kubernetes --role shop --jwt-file jwt --path secret/shop", vault.address);
    assert_eq!(secrets(&sandbox, &call(&sandbox, &args, &[])).unwrap(), json!({"key": "value"}));
}

#[test]
fn the_variables_of_vaults_cli_give_a_client_certificate_authorities_and_an_agent() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let port = free_port();
    certificates(&sandbox);
    let tcp = json!({"address": format!("127.0.0.1:{port}"), "tls_cert_file": "cert.pem", "tls_key_file": "key.pem",
        "tls_require_and_verify_client_cert": true, "tls_client_ca_file": "ca.pem"});
    sandbox.write("tls.json", &json!({"listener": {"tcp": tcp}}).to_string());
    sandbox.write("authorities/ours.pem", &sandbox.read("ca.pem"));
    let vault = Vault::start(&sandbox, &["-config=tls.json"]);
    vault.write("secret/data/shop", json!({"data": {"key": "value"}}));
    let address = format!("https://localhost:{port}");
    let variables = [
        ("VAULT_ADDR", "http://127.0.0.1:1"),
        ("VAULT_AGENT_ADDR", &address),
        ("VAULT_TOKEN", "root"),
        ("VAULT_CAPATH", "authorities"),
        ("VAULT_CLIENT_CERT", "cert.pem"),
        ("VAULT_CLIENT_KEY", "key.pem"),
    ];
    let read = |count: usize| secrets(&sandbox, &call(&sandbox, "--path secret/shop", &variables[..count]));
    assert_eq!(read(6).unwrap(), json!({"key": "value"}));
    refused(read(5), "VAULT_CLIENT_KEY");
    refused(read(4), "can't reach Vault");
}
