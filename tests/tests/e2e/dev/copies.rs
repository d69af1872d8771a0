//! Copies of a stack.

use std::collections::BTreeSet;
use std::path::Path;

use octo_tests::{Backend, Outcome, Sandbox, eventually_eq, free_port, http, lab, on_every_backend, run, spawn};

use super::{commit_all, git};

fn run_in(sandbox: &Sandbox, dir: &Path, line: &str) -> Outcome {
    run(sandbox.bare_command().current_dir(dir).args(line.split(' ')))
}

/// All that the engine has under the project's name, and all of it in the state folder.
fn traces(sandbox: &Sandbox) -> BTreeSet<String> {
    let lists = [
        ["container", "ls", "--all", "--format={{.Names}} {{.ID}} {{.State}}"],
        ["volume", "ls", "--quiet", "--format={{.Name}}"],
        ["network", "ls", "--no-trunc", "--format={{.Name}}"],
        ["image", "ls", "--all", "--format={{.Repository}}:{{.Tag}} {{.ID}}"],
    ];
    let of_engine = lists.iter().flat_map(|list| sandbox.docker(list).ok().lines());
    let stores = octo_tests::server::stores_of(lab::DOCKER_HOST);
    let mut find = sandbox.program("find");
    let files = run(find.args([sandbox.state_dir(), stores]).args(["-maxdepth", "3", "-printf", "%P\n"])).lines();
    of_engine.chain(files).filter(|line| line.contains(sandbox.project())).collect()
}

#[test]
fn ten_worktrees_run_at_once_on_docker_and_are_pruned_without_a_trace() {
    let sandbox = Sandbox::new(Backend::Docker);
    let port = free_port();
    sandbox.write("Dockerfile", "FROM @BUSYBOX@\nCOPY Dockerfile /\n");
    sandbox.write(
        "compose.yaml",
        &format!(
            r#"
            name: @PROJECT@
            services:
              web:
                build: .
                image: @PROJECT@-app:dev
                container_name: @PROJECT@-fixed
                command: [sh, -c, 'test -e /data/id || echo $$WHO > /data/id; exec httpd -f -p 80 -h /data']
                environment: [WHO]
                stop_grace_period: 0s
                ports: ["{port}:80"]
                volumes: ["data:/data"]
            volumes: {{data: {{name: @PROJECT@-data}}}}
            networks: {{default: {{name: @PROJECT@-net}}}}
            "#
        ),
    );
    commit_all(&sandbox);
    run(sandbox.bare_command().arg("start").env("WHO", "main")).ok();
    let before = traces(&sandbox);

    let trees = Vec::from_iter((0..10).map(|number| sandbox.home().join(format!("tree{number}"))));
    let start = |tree: &std::path::PathBuf| {
        git(&sandbox, &sandbox.dir(), &format!("worktree add -q --detach {}", tree.display()));
        spawn(sandbox.bare_command().arg("dev").current_dir(tree).env("WHO", tree))
    };
    let running = Vec::from_iter(trees.iter().map(start));
    for (tree, dev) in trees.iter().zip(&running) {
        dev.await_output("Watching for edits.");
        assert!(
            !(dev.stdout() + &dev.stderr()).contains("it can be built instead"),
            "it has tried to pull its own tag"
        );
        let address = run_in(&sandbox, tree, "port web 80").ok().lines()[0].replace("0.0.0.0", "127.0.0.1");
        assert_eq!(http::await_body(&address, "/id", "tree"), tree.display().to_string());
    }
    assert_eq!(sandbox.run_bare("copies --json").ok().json().as_array().unwrap().len(), 10);
    sandbox.run_bare("copies prune").ok().stdout_has("No copy has lost its folder");

    running.into_iter().for_each(|dev| drop(dev.kill()));
    for tree in &trees {
        git(&sandbox, &sandbox.dir(), &format!("worktree remove {}", tree.display()));
    }
    sandbox.run_bare("copies").ok().stdout_has("(gone)");
    sandbox.run_bare("copies prune").ok();
    assert_eq!(traces(&sandbox), before);
    assert_eq!(sandbox.run_bare("copies --json").ok().json(), serde_json::json!([]));
    assert_eq!(http::get(&format!("127.0.0.1:{port}"), "/id").unwrap().text(), "main");
}

#[test]
fn a_copy_follows_its_worktree_and_is_pruned_only_when_git_has_lost_that() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.stack("name: @PROJECT@\nservices: {app: {command: [sleep, '1000']}}");
    commit_all(&sandbox);
    sandbox.run_bare("start").ok();
    let before = sandbox.status();
    let [first, moved, away] = ["first", "moved", "away"].map(|name| sandbox.home().join(name));
    let in_git = |line: String| git(&sandbox, &sandbox.dir(), &line);
    in_git(format!("worktree add -q --detach {}", first.display()));
    let dev = spawn(sandbox.bare_command().arg("dev").current_dir(&first));
    dev.await_output("Watching for edits.");
    run_in(&sandbox, &first, "dev").exits(2).says("already applies edits to app");
    dev.kill();

    in_git(format!("worktree move {} {}", first.display(), moved.display()));
    sandbox.run_bare("copies prune").ok().stdout_has("No copy");
    in_git(format!("worktree add -q --detach {}", first.display()));
    let successor = spawn(sandbox.bare_command().arg("dev").current_dir(&first));
    successor.await_output("gets the copy `first-2`");
    successor.await_output("Watching for edits.");
    successor.interrupt().ok();
    run_in(&sandbox, &moved, "down -v").ok().stdout_has("--first is down");
    run_in(&sandbox, &moved, "start").ok().stdout_has("--first is at revision");
    in_git(format!("worktree lock {}", moved.display()));
    std::fs::rename(&moved, &away).unwrap();
    sandbox.run_bare("copies prune").ok().stdout_has("No copy");
    in_git(format!("worktree unlock {}", moved.display()));
    sandbox.run_bare("copies prune").ok().stdout_has("No copy");
    std::fs::rename(&away, sandbox.path("far-away")).unwrap();
    sandbox.run_bare("copies prune").ok().stdout_has("may have been moved").lacks("Removed");
    in_git("worktree prune".to_owned());
    sandbox.run_bare("copies prune").ok().stdout_has("Removed");
    assert_eq!(sandbox.status().ids("app"), before.ids("app"));

    let renamed = sandbox.home().join("renamed");
    std::fs::rename(sandbox.dir(), &renamed).unwrap();
    git(&sandbox, &renamed, "worktree repair");
    run_in(&sandbox, &first, "copies prune").ok();
    run_in(&sandbox, &first, "status").ok().stdout_has("--first-2 on");
    run_in(&sandbox, &renamed, "copies remove first-2").ok().stdout_has("Removed");
}

#[test]
fn prune_keeps_the_data_of_a_copy_whose_folder_or_repository_was_moved() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let at = |path: &str| sandbox.path(path);
    sandbox.write("all/shop/octo.yaml", "name: @PROJECT@\nservices: {app: {command: [sleep, '1000']}}");
    for line in
        ["init -q", "add .", "commit -q -m first", "worktree add -q --detach ../one", "worktree add -q --detach ../two"]
    {
        git(&sandbox, &at("all/shop"), line);
    }
    for name in ["shop", "one", "two"] {
        run_in(&sandbox, &at("all").join(name), &format!("--copy {name} start")).ok();
    }
    run_in(&sandbox, &at("all/shop"), "copies remove two").ok().stdout_has("Removed");

    std::fs::rename(at("all"), at("renamed")).unwrap();
    sandbox.run_bare("copies prune --yes").ok().stdout_has("No copy");
    sandbox.run_bare("copies").ok().stdout_has("renamed/one");
    std::fs::rename(at("renamed"), sandbox.home().join("elsewhere")).unwrap();
    let left = sandbox.run_bare("copies prune").ok().lacks("Removed");
    left.stdout_has(&format!("`octoctl copies remove {}--one`", sandbox.project()));
    assert_eq!(sandbox.run_bare("copies --json").ok().json().as_array().unwrap().len(), 2);
    sandbox.run_bare("copies prune --yes").ok();
    assert_eq!(sandbox.run_bare("copies --json").ok().json(), serde_json::json!([]));
}

#[test]
fn prune_leaves_processes_that_a_colleague_has_started_on_a_server_since() {
    let mut sandbox = Sandbox::new(Backend::BareMetal);
    crate::servers::fake_server(&mut sandbox, &[]);
    for folder in ["mine", "theirs"] {
        let stack = "name: @PROJECT@\noctoctl: {host: 'ssh://far'}\nservices: {app: {command: [sleep, '1000']}}";
        sandbox.write(&format!("{folder}/octo.yaml"), stack);
    }
    let as_colleague = |line: &str| {
        let mut theirs = sandbox.bare_command();
        theirs.current_dir(sandbox.path("theirs")).env("OCTO_STATE_DIR", sandbox.home().join("their-state"));
        run(theirs.args(line.split(' '))).ok()
    };
    run_in(&sandbox, &sandbox.path("mine"), "--copy fix start").ok();
    std::fs::remove_dir_all(sandbox.path("mine")).unwrap();
    as_colleague("--copy fix start");
    sandbox.run_bare("copies prune --yes").ok().stdout_has("has been started from");
    as_colleague("--copy fix status").stdout_has("running");
    std::fs::remove_dir_all(sandbox.path("theirs")).unwrap();
    let mut theirs = sandbox.bare_command();
    theirs.env("OCTO_STATE_DIR", sandbox.home().join("their-state"));
    run(theirs.args(["copies", "prune", "--yes"])).ok().stdout_has("Removed");
}

#[test]
fn a_copy_never_reaches_the_stacks_own_service_on_kubernetes() {
    let sandbox = Sandbox::new(Backend::Kubernetes);
    sandbox.stack(
        r#"
        x-idle: &idle {image: "@BUSYBOX@", command: [sleep, "1000"], stop_grace_period: 0s}
        services:
          db: *idle
          cache: {<<: *idle, expose: [80]}
          web: {<<: *idle, environment: {DB_HOST: db}}
        "#,
    );
    sandbox.run("--copy r start").exits(2).stderr_has("web names `db`").stderr_has("`expose`");
    sandbox.edit("octo.yaml", "DB_HOST: db", "HOST_IS: in-the-code");
    sandbox.run("--copy r start web db").ok();
    sandbox.run("start cache").ok();
    sandbox.run("--copy r plan --exit-code web db").ok();
    let entry = |name: &str| sandbox.run(&format!("--copy r exec -T web grep -w {name} /etc/hosts")).ok();
    entry("db").stdout_has("255.255.255.255");
    entry("cache").stdout_has("255.255.255.255");
    sandbox.run("--copy r start").ok();
    entry("cache").lacks("255.255.255.255");
    sandbox.run("--copy r plan --exit-code").ok();

    lab::kubectl(&["delete", "namespace", sandbox.project()]).ok();
    sandbox.run("copies remove r").ok();
    assert_eq!(lab::kubectl(&["get", "namespace", sandbox.project(), "--ignore-not-found"]).ok().stdout, "");
}

#[test]
fn prune_leaves_a_copy_that_a_colleague_has_started_on_docker_since() {
    let sandbox = Sandbox::new(Backend::Docker);
    for folder in ["mine", "theirs"] {
        let stack = "name: @PROJECT@\nservices: {app: {image: '@BUSYBOX@', command: [sleep, '1000'], init: true}}";
        sandbox.write(&format!("{folder}/compose.yaml"), stack);
    }
    run_in(&sandbox, &sandbox.path("mine"), "--copy fix start").ok();
    run_in(&sandbox, &sandbox.path("mine"), "--copy fix down").ok();
    std::fs::remove_dir_all(sandbox.path("mine")).unwrap();
    let mut theirs = sandbox.bare_command();
    theirs.current_dir(sandbox.path("theirs")).env("OCTO_STATE_DIR", sandbox.home().join("their-state"));
    run(theirs.args(["--copy", "fix", "start"])).ok();

    sandbox.run_bare("copies prune --yes").ok().stdout_has("has been started from");
    assert_eq!(sandbox.containers(), [format!("{}--fix-app-1", sandbox.project())]);
    sandbox.run_bare("copies").ok().lacks("fix");
}

#[test]
fn a_copys_own_namespace_goes_with_it_unless_another_lives_there_on_kubernetes() {
    let sandbox = Sandbox::new(Backend::Kubernetes);
    sandbox.stack("services: {app: {image: '@BUSYBOX@', command: [sleep, '1000'], stop_grace_period: 0s}}");
    let on_cluster =
        |line: &str| sandbox.run_bare(&format!("--operator kubernetes -p {} {line}", sandbox.project())).ok();
    let namespace = |copy: &str| format!("{}--{copy}", sandbox.project());
    let phase =
        |copy: &str| lab::kubectl(&["get", "namespace", &namespace(copy), "-o", "jsonpath={.status.phase}"]).stdout;
    on_cluster("--copy alone start");
    assert_eq!(phase("alone"), "Active");
    on_cluster("copies remove alone");
    assert_ne!(phase("alone"), "Active");

    on_cluster("--copy host start");
    on_cluster(&format!("--copy guest --set octoctl.namespace={} start", namespace("host")));
    on_cluster("copies remove host");
    assert_eq!(phase("host"), "Active");
}

on_every_backend!(a_named_copy_has_its_own_data_secret_and_lasting_port);

fn a_named_copy_has_its_own_data_secret_and_lasting_port(backend: Backend) {
    preview(&Sandbox::new(backend), "{}");
}

#[test]
fn processes_on_a_server_have_previews() {
    let mut sandbox = Sandbox::new(Backend::BareMetal);
    crate::servers::fake_server(&mut sandbox, &[]);
    preview(&sandbox, "{host: 'ssh://far'}");
    sandbox.run("dev").exits(2).says("can't watch this machine's files");
}

fn preview(sandbox: &Sandbox, settings: &str) {
    let port = free_port();
    sandbox.stack(&format!(
        r#"
        octoctl: {settings}
        secrets: {{key: {{generate: {{}}}}, url: {{file: url}}}}
        services:
          app:
            image: "@BUSYBOX@"
            command: [sh, -c, 'echo start >> "$$DATA/starts"; echo "$$(wc -l < "$$DATA/starts") starts"; exec busybox httpd -f -p {{{{.service.port}}}}']
            environment:
              DATA: "{{{{.service.volumes.data}}}}"
              SELF: http://localhost:{port}
              URL: "{{{{.secrets.url}}}}"
              OWN_PORT: {port}
              FAR_PORT: {port}
              FAR_SERVER: far
            stop_grace_period: 0s
            ports: ["{port}:{port}"]
            secrets: [key]
            volumes: ["data:/data"]
        volumes: {{data: {{}}}}
        "#
    ));
    sandbox.write("url", &format!("db://me:pw@127.0.0.1:{port}"));
    sandbox.run("start").ok();
    let before = sandbox.status();
    let started = sandbox.run("--copy pr-42 start").ok();
    let ports = || sandbox.run("--copy pr-42 status --json").ok().json()["services"][0]["ports"].clone();
    let first = ports();
    eventually_eq("it has its own data", "1 starts", || {
        sandbox.run("--copy pr-42 logs --no-prefix").stdout.trim().to_owned()
    });
    assert_ne!(sandbox.run("--copy pr-42 secrets get key").ok().stdout, sandbox.run("secrets get key").ok().stdout);
    if sandbox.backend() != Backend::Kubernetes {
        if sandbox.backend() == Backend::Docker {
            started.says(&format!("names the port {port}"));
        } else {
            let own = first[0]["port"].to_string();
            let seen = sandbox.run("--copy pr-42 exec -T app printenv SELF URL OWN_PORT FAR_PORT").ok().lines();
            assert_eq!(
                seen,
                [format!("http://localhost:{own}"), format!("db://me:pw@127.0.0.1:{own}"), own, port.to_string()]
            );
        }
        assert_ne!(first[0]["port"], port);
        sandbox.run("--copy pr-42 down").ok();
        run(sandbox.command().arg("start").env("OCTO_COPY", "pr-42")).ok();
        assert_eq!(ports(), first);
    }

    sandbox.run("copies").ok().stdout_has("pr-42");
    sandbox.run("copies remove").exits(2).says("is no copy");
    sandbox.run("copies remove pr-42").ok();
    sandbox.run("copies").ok().lacks("pr-42");
    if sandbox.backend() == Backend::Kubernetes {
        let everything = ["get", "all,pvc,secrets,configmaps,leases,serviceaccounts,roles", "-o", "name"];
        eventually_eq("nothing is left", false, || sandbox.kubectl(&everything).ok().stdout.contains("pr-42"));
    } else {
        sandbox.run("--copy pr-42 start").ok();
        eventually_eq("its data is gone", "1 starts", || {
            sandbox.run("--copy pr-42 logs --no-prefix").stdout.trim().to_owned()
        });
        sandbox.run(&format!("copies remove {}--pr-42", sandbox.project())).ok();
    }
    assert_eq!(sandbox.status().ids("app"), before.ids("app"));
    assert_eq!(sandbox.logs("app"), ["1 starts"]);
}

#[test]
fn a_readme_makes_no_folder_source_code_and_a_shared_one_is_told_of_on_docker() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.stack(
        r#"
        services:
          app: {image: "@BUSYBOX@", command: [sleep, "1000"], init: true, volumes: ["./data:/data", "./src:/src"]}
        "#,
    );
    for file in ["data/README.md", "data/orders", "src/app.py"] {
        sandbox.write(file, "precious");
    }
    for line in ["init -q", "add data/README.md src"] {
        run(sandbox.program("git").args(line.split(' '))).ok();
    }
    sandbox.run("--copy t start").ok().says("in place of the folder data").says("shares the folder ./src");
    sandbox.run("--copy t exec -T app cp /etc/passwd /data/orders").ok();
    assert_eq!(sandbox.read("data/orders"), "precious");
    sandbox.run("copies remove t").ok();
}
