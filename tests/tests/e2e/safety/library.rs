//! What the engine refuses and cleans up for an operator that doesn't, and for a stack that isn't trusted.

use octo_core::config::StackFile;
use octo_core::engine::ApplyOptions;
use octo_core::{Engine, Source};
use octo_op_baremetal::{BareMetal, Launcher};
use octo_tests::{Backend, Sandbox, eventually, run};

use crate::plugin::{example, put_on_path, refused, wait};

#[test]
fn a_confined_stack_runs_nothing_on_the_host() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let launcher = Launcher::helper(octo_tests::fixture().with_file_name("octo-keeper"));
    let engine = Engine::new(sandbox.context().environment).unwrap().with_operator(BareMetal::new(launcher));
    for settings in ["", "octoctl: {operator: baremetal}"] {
        let text = sandbox.expand(&format!("{settings}\nservices: {{app: {{command: [touch, '@DIR@/ran']}}}}"));
        let mut source = Source::in_dir(sandbox.dir()).with_file(StackFile::Text("octo.yaml".into(), text));
        source.confined = true;
        refused(wait(async { engine.load(&source).await?.apply(&ApplyOptions::default()).await }), "confined");
    }
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn a_confined_stack_does_not_reach_the_docker_host() {
    let sandbox = Sandbox::new(Backend::Docker);
    let engine = Engine::new(sandbox.context().environment).unwrap().with_operator(octo_op_docker::Docker::new());
    for keys in [
        "privileged: true",
        "pid: host",
        "network_mode: host",
        "cap_add: [SYS_ADMIN]",
        "volumes: ['/:/host']",
        "pre_start: [{command: ['true'], privileged: true}]",
    ] {
        let text = sandbox.expand(&format!("services: {{app: {{image: '@BUSYBOX@', command: ['true'], {keys}}}}}"));
        let mut source = Source::in_dir(sandbox.dir()).with_file(StackFile::Text("octo.yaml".into(), text));
        source.confined = true;
        refused(wait(async { engine.load(&source).await?.apply(&ApplyOptions::default()).await }), "confined");
    }
    assert_eq!(sandbox.containers(), [""; 0]);
}

/// A sandbox whose operator `mine` has the default capabilities.
fn with_plain_operator() -> Sandbox {
    let mut sandbox = Sandbox::new(Backend::BareMetal);
    put_on_path(&mut sandbox, "octo-operator-mine", &example("operator-protocol.md", "while IFS= read"));
    sandbox
}

#[test]
fn an_operator_without_images_is_refused_what_it_would_ignore() {
    let sandbox = with_plain_operator();
    for keys in
        ["user: nobody", "cap_drop: [ALL]", "read_only: true", "network_mode: none", "security_opt: [label=disable]"]
    {
        sandbox.stack(&format!("services: {{app: {{command: [touch, '@DIR@/ran'], {keys}}}}}"));
        sandbox.run_bare("--operator mine start").exits(2).stderr_has("needs a container").stderr_has(keys);
    }
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn the_engine_deletes_such_an_operators_secret_files_and_volumes() {
    let mut sandbox = with_plain_operator();
    // The manual's operator leaves files out, so this one writes them first.
    let write_files = r#"get '.params.unit.files[] | "\(.path) \(.content)"' | while read -r path content; do
        mkdir -p "${path%/*}"; echo "$content" | base64 -d >"$path"; done"#;
    let script = sandbox.read("bin/octo-operator-mine").replace("apply) ", &format!("apply) {write_files}; "));
    put_on_path(&mut sandbox, "octo-operator-mine", &script);
    sandbox.stack(
        r#"
        secrets: {key: {generate: {}}}
        volumes: {db: }
        services:
          db:
            command: [sh, -c, 'cp "$$0" "$$1" && exec sleep 300', "{{.service.secrets.key}}", "{{.service.volumes.db}}"]
            secrets: [key]
            volumes: ["db:/data"]
        "#,
    );
    sandbox.run_bare("--operator mine start").ok();
    let key = sandbox.run_bare("--operator mine secrets get key").ok().stdout;
    let holders = || run(sandbox.program("grep").args(["-rlF", &key]).arg(sandbox.state_dir()));
    eventually("the service has copied its secret", || holders().stdout.contains("/volumes/"));
    holders().ok().stdout_has("/files/");
    sandbox.run_bare("--operator mine down --volumes").ok().says("Deleted the volume db");
    holders().exits(1);
}
