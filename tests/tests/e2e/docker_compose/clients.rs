//! Programs that call `docker compose`, unchanged, with ours as the plugin.

use std::path::PathBuf;

use octo_tests::{Sandbox, run};

use super::{IDLE, sandbox_with_plugin};

/// Where `tests/lab/install compose-clients` puts them.
fn venv() -> PathBuf {
    PathBuf::from(std::env::var("OCTO_LAB_TOOLS").unwrap_or("/var/tmp/octo-lab-tools".into())).join("clients")
}

/// That it was ours that ran, and that nothing is left.
fn assert_ours_and_gone(sandbox: &Sandbox) {
    sandbox.run("history").ok().stdout_has("start");
    assert_eq!(sandbox.containers(), [""; 0]);
    assert_eq!(sandbox.docker(&["volume", "ls", "-qf", &format!("name={}", sandbox.project())]).ok().stdout, "");
}

#[test]
fn testcontainers() {
    let sandbox = sandbox_with_plugin();
    sandbox.write("fixture.py", include_str!("clients/fixture.py"));
    sandbox.write("test.env", "WORD=from-env-file\n");
    sandbox.write(
        "compose.yaml",
        &format!(
            r#"
            services:
              web:
                image: "@BUSYBOX@"
                command: [sh, -c, 'echo $$WORD >/www/index.html; echo serving; exec httpd -f -h /www']
                stop_signal: SIGKILL
                environment: {{WORD: "${{WORD}}"}}
                ports: ["127.0.0.1::80"]
                volumes: [www:/www]
                healthcheck: {{test: [CMD, wget, -qO-, "http://127.0.0.1"], interval: 200ms, retries: 100}}
              extra: {{{IDLE}, profiles: [extra]}}
            volumes: {{www: }}
            "#
        ),
    );
    run(sandbox.program(venv().join("bin/python")).arg("fixture.py")).ok();
    assert_ours_and_gone(&sandbox);
}

#[test]
fn ansible() {
    let mut sandbox = sandbox_with_plugin();
    sandbox.write_bytes("playbook.yaml", include_bytes!("clients/playbook.yaml"));
    sandbox.write(
        "compose.yaml",
        &format!(
            r#"
            services:
              db: {{{IDLE}, volumes: [data:/data], healthcheck: {{test: [CMD, "true"], interval: 200ms}}}}
              web: {{{IDLE}, environment: {{WORD: "${{WORD:-first}}"}}, depends_on: {{db: {{condition: service_healthy}}}}}}
            volumes: {{data: }}
            "#
        ),
    );
    sandbox.set_env("ANSIBLE_COLLECTIONS_PATH", venv());
    sandbox.set_env("ANSIBLE_PIPELINING", "true");
    sandbox.set_env("ANSIBLE_REMOTE_TEMP", sandbox.home());
    sandbox.set_env("LC_ALL", "C.UTF-8");
    run(sandbox.program(venv().join("bin/ansible-playbook")).arg("playbook.yaml")).ok().lacks("Cannot parse");
    assert_ours_and_gone(&sandbox);
}
