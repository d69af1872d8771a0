//! What commands do to the files of processes on a server. A script stands in for `ssh`.

use std::path::PathBuf;

use octo_tests::{Backend, Sandbox, run};

use super::User;

/// Has `ssh` lead to a login of this host with a home of its own and these variables. Gives the stack's folder there.
pub(super) fn fake_server(sandbox: &mut Sandbox, variables: &[String]) -> PathBuf {
    let home = sandbox.home().join("server");
    std::fs::create_dir(&home).unwrap();
    let login = format!("env -i PATH=/usr/bin:/bin HOME={} {}", home.display(), variables.join(" "));
    sandbox.script("../bin/ssh", &format!(r#"until [ "$1" = -- ]; do shift; done; shift 2; exec {login} sh -c "$*""#));
    sandbox.set_env("PATH", format!("{}:{}", sandbox.path("../bin").display(), std::env::var("PATH").unwrap()));
    home.join(".local/state/octocompose/mirrors").join(sandbox.project()).join("files/_/_/_/stack")
}

#[test]
fn data_stays_and_a_command_that_is_refused_or_undone_leaves_the_files_as_they_were() {
    let mut sandbox = Sandbox::new(Backend::BareMetal);
    let there = fake_server(&mut sandbox, &[]);
    let read = |path: &str| std::fs::read_to_string(there.join(path)).unwrap_or_default();
    sandbox.stack(
        r#"
        octoctl: {host: "ssh://far"}
        services:
          web:
            command: [sh, serve.sh]
            env_file: [{path: optional.env, required: false}]
            volumes: ["./app:/app:ro", "./app/data:/data"]
        "#,
    );
    sandbox.write("other.yaml", "octoctl: {host: 'ssh://far'}\nservices: {orphan: {command: [sh, serve.sh]}}");
    for (path, text) in [
        ("serve.sh", "exec sleep 600"),
        ("optional.env", "A=1"),
        ("app/page", "one"),
        ("app/data/rows", "mine"),
        (".gitignore", "data"),
    ] {
        sandbox.write(path, text);
    }
    super::commit(&sandbox, ".gitignore");
    sandbox.run_bare("start").ok();
    assert_eq!([read("app/page"), read("app/data/rows")], ["one", ""]);

    // Another folder of the same name.
    let stranger = User::of(&sandbox, "stranger");
    let folder = stranger.dir().join(sandbox.project());
    run(sandbox.program("cp").arg("-R").arg(sandbox.dir()).arg(&folder)).ok();
    std::fs::write(folder.join("app/page"), "theirs").unwrap();
    for line in ["restart", "run web true", "start --no-rollback"] {
        run(stranger.command(line).current_dir(&folder)).exits(2).stderr_has("another folder");
        assert_eq!(read("app/page"), "one", "{line}");
    }

    std::fs::write(there.join("app/page"), "the service's").unwrap();
    sandbox.write("app/page", "two");
    sandbox.write("serve.sh", "exit 1");
    sandbox.run_bare("start").exits(1).stderr_has("had been changed on the server");
    assert_eq!([read("app/page"), read("serve.sh")], ["the service's", "exec sleep 600"]);

    sandbox.write("serve.sh", "exec sleep 600");
    std::fs::remove_file(sandbox.path("optional.env")).unwrap();
    sandbox.run_bare("start").ok();
    sandbox.run_bare("exec -T web env").ok().lacks("A=1");
    let full =
        run(sandbox.program("sh").args(["-c", "\"$0\" exec -T web echo row >/dev/full"]).arg(octo_tests::octoctl()));
    full.exits(1).stderr_has("can't write the output");

    sandbox.run_bare("-c other.yaml start").ok();
    sandbox.run_bare("down --volumes").ok().stdout_has("left orphan");
    assert_eq!(read("serve.sh"), "exec sleep 600");
    sandbox.run_bare("down --volumes --remove-orphans").ok();
    assert_eq!(read("serve.sh"), "");
}
