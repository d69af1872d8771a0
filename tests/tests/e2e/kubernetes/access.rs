//! Accounts, proxies, and neighbours in a namespace.

use octo_tests::{Running, Sandbox, eventually, free_port, http, lab};

use super::{await_answer, certify, create_namespace, inside, ours, sandbox, write};

/// nginx, passing `/k8s/clusters/local` on to the API server. Its certificate is `proxy.crt`.
fn reverse_proxy(sandbox: &Sandbox, port: u16) -> Running {
    certify(sandbox, "proxy");
    let scratch =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path @DIR@/nginx;"));
    let configuration = format!(
        "daemon off; master_process off; pid @DIR@/nginx.pid; user root; events {{}}
        http {{
          access_log @DIR@/requests; {}
          map $http_upgrade $wish {{ default upgrade; '' ''; }}
          server {{
            listen 127.0.0.1:{port} ssl; ssl_certificate @DIR@/proxy.crt; ssl_certificate_key @DIR@/proxy.key;
            location / {{ return 404; }}
            location /k8s/clusters/local/ {{
              proxy_pass https://{}:6443/; proxy_http_version 1.1; proxy_buffering off;
              proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection $wish;
            }}
          }}
        }}",
        scratch.concat(),
        lab::node(),
    );
    let path = sandbox.write("nginx.conf", &configuration);
    let proxy = octo_tests::spawn(sandbox.program("/usr/sbin/nginx").args(["-e", "stderr", "-c"]).arg(path));
    eventually("the proxy listens", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
    proxy
}

#[test]
fn the_manuals_role_is_enough_through_a_proxy_with_a_path() {
    let port = free_port();
    let mut sandbox = sandbox(&format!(
        r#"
        octoctl:
          name: instance1
          api: https://127.0.0.1:{port}/k8s/clusters/local
          token: ${{TOKEN}}
          ca: proxy.crt
        secrets: {{token: {{environment: TOKEN}}}}
        services:
          web:
            <<: *web
            ports: ["{}:80"]
            environment: {{WORD: hello}}
            volumes: ["data:/data"]
            octocompose: {{actions: {{count: {{command: [expr, length, "{{{{.secrets.token}}}}"]}}}}}}
        volumes: {{data: }}
        "#,
        free_port(),
    ));
    let _proxy = reverse_proxy(&sandbox, port);
    create_namespace(&sandbox);
    let manual = std::fs::read_to_string(octo_tests::repository().join("docs/kubernetes.md")).unwrap();
    let role =
        manual.split("```yaml\n").find(|block| block.contains("kind: Role")).unwrap().split("```").next().unwrap();
    sandbox.kubectl(&["apply", "-f", sandbox.write_bytes("role.yaml", role.as_bytes()).to_str().unwrap()]).ok();
    sandbox.kubectl(&["create", "serviceaccount", "deployer"]).ok();
    let token = sandbox.kubectl(&["create", "token", "deployer"]).ok().lines().concat();
    sandbox.set_env("KUBECONFIG", sandbox.path("none"));
    sandbox.set_env("TOKEN", &token);
    sandbox.run("start").exits(1).stderr_has("a permission is missing").stderr_has("deployer\" cannot").lacks(&token);

    let account = format!("{}:deployer", sandbox.project());
    sandbox.kubectl(&["create", "rolebinding", "deployer", "--role=octocompose", "--serviceaccount", &account]).ok();
    let as_deployer = format!("--as=system:serviceaccount:{account}");
    eventually("the role is granted", || {
        sandbox.kubectl(&["auth", "can-i", "list", "pods", &as_deployer]).lines() == ["yes"]
    });
    sandbox.run("start").ok().lacks(&token);
    assert_eq!(inside(&sandbox, "web", "echo $WORD"), ["hello"]);
    sandbox.run("exec -T -e PIN=private-pin web env").ok().stdout_has("private-pin");
    sandbox.run("action web count").ok().stdout_has(&token.len().to_string());
    let requests = sandbox.read("requests");
    assert!(
        requests.contains("/exec?") && !requests.contains("private-pin") && !requests.contains(&token),
        "{requests}"
    );
    let (log, status) = (sandbox.spawn("logs --follow web"), sandbox.spawn("status --watch"));
    status.await_output("running");
    inside(&sandbox, "web", "echo later >/proc/1/fd/1");
    log.await_output("later");
    let forward = sandbox.spawn("forward");
    forward.await_output("127.0.0.1:");
    let said = forward.stdout() + &forward.stderr();
    let local = said.split("127.0.0.1:").skip(1).map(|rest| rest.split(|c: char| !c.is_ascii_digit()).next().unwrap());
    http::await_body(&format!("127.0.0.1:{}", local.last().unwrap()), "/", "hello");
    sandbox.run("stop").ok();
    status.await_output("stopped");

    sandbox
        .run("--set octoctl.api=https://127.0.0.1:1/ --set octoctl.name=other plan")
        .exits(1)
        .stderr_has("can't reach");
    sandbox.run("down --volumes").ok();
    assert_eq!(ours(&sandbox, "deployments,services,pvc"), [""; 0]);
}

#[test]
fn two_instances_share_a_namespace_and_each_reaches_its_own() {
    let stack = r#"
        octoctl: {name: NAME}
        services:
          db: {<<: *web, environment: {WORD: NAME-db}, octocompose: {kubernetes: {kind: StatefulSet}}}
          quiet: {<<: *web, expose: [], environment: {WORD: NAME-quiet}}
          app: *idle
        "#;
    let sandbox = sandbox("services: {app: *idle}");
    for name in ["one", "two"] {
        write(&sandbox, &format!("{name}.yaml"), &stack.replace("NAME", name));
    }
    ["-c one.yaml start", "-c two.yaml start"]
        .map(|line| sandbox.spawn(line))
        .into_iter()
        .for_each(|start| drop(start.wait().ok()));
    for (name, host) in [("one", "db"), ("two", "db"), ("one", "quiet"), ("two", "quiet")] {
        await_answer(&sandbox, &["-c", &format!("{name}.yaml")], "app", host, &format!("{name}-{host}"));
    }
    sandbox.kubectl(&["delete", "service/two--hosts"]).ok();
    sandbox.run("-c two.yaml plan").ok().says("Service/two--hosts was deleted");
    sandbox.run("-c two.yaml start").ok();
    await_answer(&sandbox, &["-c", "two.yaml"], "app", "quiet", "two-quiet");
    assert_eq!(super::object(&sandbox, "deployment/two-app")["metadata"]["generation"], 1);

    sandbox.run("-c one.yaml down --volumes").ok();
    sandbox.run("-c two.yaml plan --exit-code").ok();
    assert_eq!(
        ours(&sandbox, "deployments,statefulsets"),
        ["deployment.apps/two-app", "deployment.apps/two-quiet", "statefulset.apps/two-db"]
    );

    // What someone else made is neither taken over nor removed.
    sandbox.kubectl(&["create", "service", "clusterip", "app", "--tcp=99"]).ok();
    sandbox.run("start").exits(1).stderr_has("Service/app exists").stderr_has("octoctl.name");
    sandbox.run("down").ok();
    sandbox.kubectl(&["get", "service/app"]).ok().stdout_has("99/TCP");
}
