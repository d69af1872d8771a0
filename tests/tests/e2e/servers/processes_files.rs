//! What commands do to the files of processes on a server. A script stands in for `ssh`.

use std::path::PathBuf;

use octo_tests::{Backend, Sandbox, run};

use super::User;

/// Has `ssh` lead to a login of this host with a home of its own and these variables. Gives the stack's folder there.
pub fn fake_server(sandbox: &mut Sandbox, variables: &[String]) -> PathBuf {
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
            environment: {DATA: app/data}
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
    for (line, reason) in
        [("restart", "another folder"), ("run web true", "web, which this"), ("start --no-rollback", "another folder")]
    {
        run(stranger.command(line).current_dir(&folder)).exits(2).stderr_has(reason);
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

#[test]
fn a_command_changes_no_file_of_a_running_service_that_it_does_not_update() {
    let mut sandbox = Sandbox::new(Backend::BareMetal);
    let there = fake_server(&mut sandbox, &[]);
    let read = || ["web/page", "worker/page", "shared"].map(|path| std::fs::read_to_string(there.join(path)).unwrap());
    sandbox.stack(
        r#"
        octoctl: {host: "ssh://far"}
        services:
          web: {command: [sleep, "600"], octocompose: {inputs: [web, shared]}}
          worker: {command: [sleep, "600"], octocompose: {inputs: [worker, shared]}}
        "#,
    );
    let write = |paths: &[&str], text: &str| paths.iter().for_each(|path| drop(sandbox.write(path, text)));
    write(&["web/page", "worker/page", "shared"], "0");
    sandbox.run_bare("run web true").ok();
    write(&["web/page", "worker/page", "shared"], "1");
    sandbox.run_bare("run web cat web/page").ok().stdout_has("1");
    sandbox.run_bare("start").ok();

    write(&["web/page", "worker/page"], "2");
    sandbox.run_bare("run web true").exits(2).stderr_has("./web/page has changed, and web");
    sandbox.run_bare("start worker").ok();
    sandbox.run_bare("run worker true").ok();
    assert_eq!(read(), ["1", "2", "1"]);
    write(&["shared"], "2");
    sandbox.run_bare("start worker").exits(2).stderr_has("./shared has changed, and web");
    assert_eq!(read(), ["1", "2", "1"]);
    sandbox.run_bare("start").ok();
    assert_eq!(read(), ["2", "2", "2"]);
    sandbox.run_bare("down --volumes").ok();
}

#[test]
fn a_file_that_a_process_has_open_and_writes_to_only_after_it_is_replaced_is_kept() {
    let mut sandbox = Sandbox::new(Backend::BareMetal);
    let there = fake_server(&mut sandbox, &[]);
    sandbox.stack(
        "octoctl: {host: 'ssh://far'}\nservices: {web: {command: [sh, serve.sh, app], volumes: ['./app:/app']}}",
    );
    let serve = "exec 3>>app/orders 4>>app/old; trap 'echo last >&3; echo last >&4; exit' TERM; sleep 600 & wait";
    for (path, text) in [("serve.sh", serve), ("app/data.db", "seed"), ("app/orders", "one\n"), ("app/old", "old\n")] {
        sandbox.write(path, text);
    }
    super::commit(&sandbox, "app");
    sandbox.run_bare("start").ok();

    sandbox.write("app/orders", "two\n");
    sandbox.write("app/data.db", "other");
    std::fs::remove_file(sandbox.path("app/old")).unwrap();
    super::commit(&sandbox, "app");
    let update = sandbox.run_bare("start").ok();
    assert!(update.stderr.contains("your ./app/data.db is not sent"), "{}", update.stderr);
    assert_eq!(std::fs::read_to_string(there.join("app/data.db")).unwrap(), "seed");
    let kept = |name: &str| {
        let warning = update.stderr.lines().find(|line| line.contains(&format!("has {name} open"))).unwrap();
        PathBuf::from(super::kept_in(warning))
    };
    let files = [kept("orders"), there.join("app/orders"), kept("old")];
    assert_eq!(files.map(|path| std::fs::read_to_string(path).unwrap()), ["one\nlast\n", "two\n", "old\nlast\n"]);
    sandbox.run_bare("down --volumes").ok();
}

#[test]
fn a_failed_update_goes_back_to_the_files_of_a_revision_that_has_succeeded_unseen() {
    let mut sandbox = Sandbox::new(Backend::BareMetal);
    let there = fake_server(&mut sandbox, &[]);
    let start = |page: &str, more: &str| {
        let web = "web: {command: [sh, -c, 'grep -q good app/page && exec sleep 600'], volumes: ['./app:/app']}";
        sandbox.stack(&format!("octoctl: {{host: 'ssh://far'}}\nservices: {{{web}{more}}}"));
        sandbox.write("app/page", page);
        super::commit(&sandbox, "app");
        sandbox.run_bare("start")
    };
    start("good 1", "").ok();
    // As if its command had been cut off just after the change was stored as good.
    let record = there.ancestors().nth(5).unwrap().join("unproven");
    let probe = format!("cp {0} {0}.seen", record.display());
    let check =
        format!("healthcheck: {{test: [CMD, test, -e, '{}.seen'], interval: 100ms, retries: 300}}", record.display());
    start("good 2", &format!(", seer: {{command: [sh, -c, '{probe}; exec sleep 600'], {check}}}")).ok();
    std::fs::rename(record.with_extension("seen"), &record).unwrap();

    start("bad", "").exits(1).stderr_has("rolled back to revision 2");
    assert_eq!(std::fs::read_to_string(there.join("app/page")).unwrap(), "good 2");
    sandbox.run_bare("down --volumes").ok();
}

#[test]
fn what_services_write_is_in_the_plan_and_their_data_stays() {
    let mut sandbox = Sandbox::new(Backend::BareMetal);
    let there = fake_server(&mut sandbox, &[]);
    let read = || ["app.db", "state.json"].map(|path| std::fs::read_to_string(there.join(path)).unwrap());
    sandbox.stack(
        r#"
        name: "@PROJECT@"
        octoctl: {host: "ssh://far"}
        secrets: {token: {file: ./token}}
        services:
          web:
            command: [sleep, "600"]
            secrets: [token]
            environment: {DB: app.db, STATE: state.json}
            volumes: ["./app.db:/app.db", "./state.json:/state.json"]
            octocompose: {inputs: [app]}
        "#,
    );
    let write = |text: &str| ["app.db", "state.json"].map(|path| sandbox.write(path, text));
    write("1");
    sandbox.write("token", "hunter2-hunter2");
    sandbox.write("app/code", "one");
    sandbox.run_bare("plan").ok();
    run(sandbox.program("grep").args(["-rl", "hunter2"]).arg(sandbox.home().join("server/.local/state"))).exits(1);
    sandbox.run_bare("down --volumes").ok();

    sandbox.run_bare("start").ok();
    for path in ["app/code", "app/made/by-service"] {
        sandbox.run_bare("plan --exit-code").ok();
        std::fs::create_dir_all(there.join(path).parent().unwrap()).unwrap();
        std::fs::write(there.join(path), "the service's").unwrap();
        sandbox.run_bare("plan").ok().lacks("No changes");
        sandbox.run_bare("start").ok().lacks("up to date");
    }
    sandbox.run_bare("plan --exit-code").ok();

    for path in ["app.db", "state.json"] {
        std::fs::write(there.join(path), "rows").unwrap();
    }
    write("2");
    sandbox.run_bare("start").ok().stderr_has("your ./state.json is not sent");
    assert_eq!(read(), ["rows", "rows"]);
    let colleague = User::of(&sandbox, "colleague");
    for path in ["app.db", "state.json"].map(|name| colleague.check_out().dir().join(name)) {
        std::fs::remove_file(path).unwrap();
    }
    colleague.run("start").ok();
    assert_eq!(read(), ["rows", "rows"]);
    sandbox.edit("octo.yaml", "/state.json:/state.json", "/state.json:/state.json:ro");
    sandbox.run_bare("start").ok().stderr_has("state.json had been changed on the server");
    assert_eq!(read(), ["rows", "2"]);
    let visitor = User::of(&sandbox, "visitor");
    visitor.run("--set octoctl.host=ssh://far ls").ok().stdout_has(sandbox.project());
    sandbox.run_bare("down --volumes").ok();
}

#[test]
fn a_restart_of_one_service_renews_its_secret_and_leaves_the_data_of_another() {
    let mut sandbox = Sandbox::new(Backend::BareMetal);
    let there = fake_server(&mut sandbox, &[]);
    sandbox.stack(
        r#"
        octoctl: {host: "ssh://far"}
        secrets: {certificate: {file: ./certificate}}
        services:
          reader: {command: [sleep, "600"], secrets: [certificate], volumes: ["./site:/site:ro"]}
          writer: {command: [sleep, "600"], environment: {DB: site/app.db}, volumes: ["./site/app.db:/app.db", "./certificate:/certificate:ro"]}
        "#,
    );
    let write = |text: &str| ["site/app.db", "certificate"].map(|path| sandbox.write(path, text));
    write("first");
    sandbox.run_bare("start").ok();
    std::fs::write(there.join("site/app.db"), "rows").unwrap();
    write("second");
    sandbox.run_bare("restart reader").ok();
    let read = |path: &str| std::fs::read_to_string(there.join(path)).unwrap();
    assert_eq!(["site/app.db", "certificate"].map(read), ["rows", "second"]);
    sandbox.run_bare("down --volumes").ok();
}

#[test]
fn tracked_files_of_a_writable_folder_are_planned_and_a_services_changes_outlast_failures() {
    let mut sandbox = Sandbox::new(Backend::BareMetal);
    let there = fake_server(&mut sandbox, &[]);
    let read = |path: &str| std::fs::read_to_string(there.join(path)).unwrap();
    sandbox.stack(
        r#"
        octoctl: {host: "ssh://far"}
        services:
          web:
            command: [sh, -c, 'grep -q bad site/check && exit 1; own=$$(cat site/page); trap "printf $$own >site/page; exit" TERM; while :; do sleep 0.1; done']
            volumes: ["./site:/site"]
        "#,
    );
    for path in ["site/page", "site/check", "site/notes", "site/deep/file"] {
        sandbox.write(path, "one");
    }
    super::commit(&sandbox, "site");
    sandbox.run_bare("start").ok();
    sandbox.run_bare("plan --exit-code").ok();
    std::fs::write(there.join("site/notes"), "the service's").unwrap();
    std::fs::remove_dir_all(there.join("site/deep")).unwrap();
    std::fs::write(there.join("site/deep"), "in the way").unwrap();

    std::fs::remove_file(sandbox.path("site/notes")).unwrap();
    sandbox.write("site/check", "bad");
    super::commit(&sandbox, "site");
    sandbox.run_bare("start --no-rollback").exits(1);
    sandbox.run_bare("start").exits(1).stderr_has("rolled back to revision 1");
    assert_eq!(["site/page", "site/notes", "site/deep"].map(read), ["one", "the service's", "in the way"]);

    sandbox.write("site/check", "good");
    sandbox.write("site/notes", "one");
    super::commit(&sandbox, "site");
    sandbox.write("site/page", "two");
    sandbox.run_bare("plan --exit-code").exits(3).stdout_has("./site");
    sandbox.run_bare("start").ok().stderr_has("it is yours again");
    assert_eq!(["site/page", "site/deep/file"].map(read), ["two", "one"]);
    sandbox.run_bare("rollback").exits(1).stderr_has("the files of ./site have changed since");

    sandbox.run_bare("down --volumes").ok();
    sandbox.run_bare("start").ok().lacks("had been changed");
    assert_eq!(read("site/notes"), "the service's");
    sandbox.write("deploy/octo.yaml", &sandbox.read("octo.yaml").replace("./site", "../site"));
    sandbox.run("-c deploy/octo.yaml start").exits(2).stderr_has("where its data may be");
    sandbox.run_bare("down --volumes").ok();
}

#[test]
fn a_caller_without_files_renews_none_and_the_variables_of_a_folder_stay_behind() {
    let mut sandbox = Sandbox::new(Backend::BareMetal);
    let there = fake_server(&mut sandbox, &[]);
    sandbox.stack(
        r#"
        octoctl: {host: "ssh://far"}
        secrets: {key: {file: ../key}}
        services:
          web: {command: [sleep, "600"], secrets: [key], octocompose: {inputs: [.]}}
        "#,
    );
    sandbox.write(".env", "TOKEN=mine");
    for key in ["first-key", "second-key"] {
        sandbox.write("../key", key);
        sandbox.run_bare("start").ok();
    }
    assert!(there.join("octo.yaml").exists() && !there.join(".env").exists());
    let colleague = User::of(&sandbox, "colleague");
    let run =
        |line: &str| colleague.run(&format!("--operator baremetal --set octoctl.host=ssh://far -p @PROJECT@ {line}"));
    run("rollback").ok();
    run("restart").ok();
    assert_eq!(run("status --json").ok().json()["revision"], 3);
    sandbox.run_bare("down --volumes").ok();
}
