//! What a relative bind source becomes on another machine.

use std::os::unix::fs::MetadataExt;

use octo_tests::{Sandbox, eventually, run, server};

use super::{User, commit, inside, kept_in};

const IDLE: &str = "image: '@BUSYBOX@', command: [sleep, '600'], stop_grace_period: 0s";

#[test]
fn files_travel_by_content_and_anyone_rolls_them_back() {
    let sandbox = Sandbox::on_server();
    let binds = "volumes: ['./app.conf:/app.conf', './site:/site:ro', '/etc/debian_version:/theirs:ro']";
    sandbox.stack(&format!("name: '@PROJECT@'\nservices: {{web: {{{IDLE}, {binds}}}}}"));
    for (path, text) in
        [("app.conf", "token=one"), ("site/page", "one"), ("site/same.log", "same"), ("site/.git/config", "x")]
    {
        sandbox.write(path, text);
    }
    sandbox.run("start").ok();
    let theirs = std::fs::read_to_string(server::path("/etc/debian_version")).unwrap();
    assert_eq!(inside(&sandbox, "web", "cat /theirs"), theirs.trim());
    let seen = || inside(&sandbox, "web", "cat /app.conf /site/page; echo; ls -A /site");
    assert_eq!(seen(), "token=oneone\npage\nsame.log");
    User::of(&sandbox, "ci").check_out().run("start").ok().stdout_has("up to date at revision 1");

    sandbox.write("app.conf", "token=two");
    sandbox.write("site/page", "two");
    sandbox.run("plan").ok().stdout_has("./app.conf").stdout_has("./site").lacks("token");
    sandbox.run("start").ok();
    assert_eq!(seen(), "token=twotwo\npage\nsame.log");
    let parcels = server::stores_of(&server::socket()).join(sandbox.project()).join("parcels");
    let copies =
        || parcels.read_dir().unwrap().filter_map(|it| it.unwrap().path().join("content/same.log").metadata().ok());
    assert_eq!(Vec::from_iter(copies().map(|copy| copy.nlink())), [2, 2], "the file that didn't change was sent again");

    run(sandbox.program("chmod").args(["600", "app.conf"])).ok();
    sandbox.run("start").ok();
    assert_eq!(inside(&sandbox, "web", "stat -c %a /app.conf"), "600");

    User::of(&sandbox, "colleague").run("-p @PROJECT@ rollback 1").ok();
    assert_eq!(seen(), "token=oneone\npage\nsame.log");
    sandbox.run("down --volumes").ok();
    assert_eq!(copies().count(), 0);
}

#[test]
fn a_writable_folder_is_a_volume_that_lasts_with_the_files_that_git_tracks() {
    let sandbox = Sandbox::on_server();
    let stack = |more: &str| {
        let writer = format!("{IDLE}, volumes: ['./data:/data', './ignored:/ignored', './app:/app'{more}]");
        sandbox.stack(&format!("services: {{web: {{{writer}}}, reader: {{{IDLE}, volumes: ['./data:/data:ro']}}}}"));
    };
    for (path, text) in [(".gitignore", "ignored\n"), ("ignored/mine", "x"), ("app/code", "one"), ("app/settings", "a")]
    {
        sandbox.write(path, text);
    }
    commit(&sandbox, ".gitignore app");
    sandbox.write("app/untracked", "x");
    sandbox.write("loose/file", "x");
    stack(", './loose:/loose'");
    sandbox.run("start").exits(2).stderr_has("./loose").stderr_has(":ro").stderr_has("named volume");
    stack(", './data/below:/below:ro'");
    sandbox.run("start").exits(2).stderr_has("./data/below lies in ./data");
    sandbox.write("public/page", "x");
    stack(", './public/uploads:/uploads'");
    sandbox.edit("octo.yaml", "./data:/data:ro", "./public:/public:ro");
    sandbox.run("start").exits(2).stderr_has("./public wouldn't hold what web writes to ./public/uploads");
    assert_eq!(sandbox.containers(), [""; 0]);

    stack("");
    run(sandbox.program("chmod").args(["777", "app"])).ok();
    sandbox.run("start").ok();
    assert_eq!(inside(&sandbox, "web", "stat -c %a /app"), "777");
    assert_eq!(inside(&sandbox, "web", "ls /ignored; ls /app"), "code\nsettings");
    inside(&sandbox, "web", "echo row >/data/db; echo upload >/app/upload; printf b >/app/settings");
    assert_eq!(inside(&sandbox, "reader", "cat /data/db"), "row");
    let seen = || inside(&sandbox, "web", "cat /app/code /app/settings /app/upload /data/db");
    sandbox.write("app/code", "two");
    sandbox.run("start").ok();
    assert_eq!(seen(), "twobupload\nrow");
    sandbox.run("rollback").ok();
    assert_eq!(seen(), "onebupload\nrow");
    sandbox.write("app/stale", "x");
    commit(&sandbox, "app/stale");
    sandbox.run("start").ok();
    ["app/stale", "app/settings"].iter().for_each(|path| std::fs::remove_file(sandbox.path(path)).unwrap());
    sandbox.run("start").ok();
    assert_eq!(inside(&sandbox, "web", "ls /app"), "code\nsettings\nupload", "only what the service has changed stays");
    sandbox.run("rollback").ok().lacks("had been changed");
    assert_eq!(seen(), "twobupload\nrow");
    let without_git = User::of(&sandbox, "ci");
    std::fs::remove_dir_all(without_git.check_out().dir().join(".git")).unwrap();
    without_git.run("-p @PROJECT@ start").exits(2).stderr_has("git tracks no file of ./app");
    User::of(&sandbox, "colleague").run("-p @PROJECT@ down --volumes").ok();
    sandbox.run("down --volumes").ok().stdout_has("it stands for a bound folder");
    sandbox.run("start").ok();
    assert_eq!(inside(&sandbox, "web", "cat /app/code /app/upload /data/db"), "twoupload\nrow");
}

#[test]
fn a_folder_that_compose_has_bound_there_stays_bound() {
    let sandbox = Sandbox::on_server();
    let write = |version: u32| {
        let binds = "volumes: ['./data:/data', './app.conf:/app.conf']";
        sandbox.write("compose.yaml", &format!("services: {{db: {{{IDLE}, {binds}, environment: {{V: {version}}}}}}}"));
    };
    write(1);
    sandbox.write("app.conf", "settings");
    // The engine makes both paths there, as folders.
    run(sandbox.program("docker-compose").env("DOCKER_HOST", server::socket()).args(["up", "--detach"])).ok();
    let there = server::path(sandbox.dir().parent().unwrap().to_str().unwrap());
    inside(&sandbox, "db", "echo row >/data/db");
    write(2);
    sandbox.run("start").ok();
    assert_eq!(inside(&sandbox, "db", "cat /data/db /app.conf"), "row\nsettings");
    sandbox.run("down").ok();
    User::of(&sandbox, "ci").check_out().run("-p @PROJECT@ start").ok();
    assert_eq!(inside(&sandbox, "db", "cat /data/db"), "row");
    std::fs::remove_dir_all(there).unwrap();
}

#[test]
fn a_bound_file_that_a_service_has_written_to_is_never_lost() {
    let sandbox = Sandbox::on_server();
    let binds = "volumes: ['./app.db:/app.db', './state.json:/state.json', './app.conf:/app.conf']";
    sandbox.stack(&format!("name: '@PROJECT@'\nservices: {{web: {{{IDLE}, {binds}}}}}"));
    let write = |text: &str| ["app.db", "state.json", "app.conf"].map(|path| sandbox.write(path, text));
    let seen = || inside(&sandbox, "web", "cat /app.db /state.json /app.conf");
    write("1");
    sandbox.run("start").ok();
    write("2");
    sandbox.run("start").ok();
    assert_eq!(seen(), "122", "only a database stays before it is written to");

    inside(&sandbox, "web", "printf a >/app.db; printf b >/state.json; printf c >/app.conf");
    write("3");
    let update = sandbox.run("start");
    let copy = server::path(kept_in(&update.ok().stderr_has("your ./state.json is not sent").stderr));
    assert_eq!(seen(), "ab3");
    sandbox.run("rollback 1").ok();
    assert_eq!(seen(), "ab1");
    let on_the_server = User::of(&sandbox, "admin").with("DOCKER_HOST", &server::socket());
    on_the_server.check_out().run("start").ok();
    assert_eq!(inside(&sandbox, "web", "cat /app.db /state.json"), "ab");

    sandbox.run("down --volumes").ok();
    assert_eq!(std::fs::read_to_string(copy).unwrap(), "c");
    let colleague = User::of(&sandbox, "colleague");
    for path in ["app.db", "state.json"].map(|name| colleague.check_out().dir().join(name)) {
        std::fs::remove_file(path).unwrap();
    }
    // Compose leaves a folder where it has missed a file.
    std::fs::create_dir(colleague.dir().join("app.db")).unwrap();
    colleague.run("start").ok();
    assert_eq!(seen(), "ab3");
}

#[test]
fn what_a_service_writes_among_tracked_files_is_kept_and_comes_back_with_its_version() {
    for order in ["stop-first", "start-first"] {
        let sandbox = Sandbox::on_server();
        let command = "command: [sh, -c, 'grep -q good /app/code && exec sleep 600'], stop_grace_period: 0s";
        let rest = format!("volumes: ['./app:/app'], deploy: {{update_config: {{order: {order}}}}}");
        sandbox.stack(&format!("services: {{web: {{image: '@BUSYBOX@', {command}, {rest}}}}}"));
        let check_in = |files: &[(&str, &str)]| {
            files.iter().for_each(|(path, text)| drop(sandbox.write(path, text)));
            commit(&sandbox, "app");
        };
        let seen = || inside(&sandbox, "web", "cat /app/code /app/settings /app/new");
        check_in(&[("app/code", "good"), ("app/settings", "1")]);
        sandbox.run("start").ok();
        inside(&sandbox, "web", "printf E >/app/settings; printf N >/app/new; mkdir /app/up; echo row >/app/up/load");

        check_in(&[("app/code", "bad"), ("app/settings", "2"), ("app/new/file", "x"), ("app/more/file", "x")]);
        sandbox.run("run web true").exits(2).stderr_has("web, which this doesn't update");
        sandbox.run("start").exits(1).stderr_has("./app/settings had been changed on the server");
        assert_eq!(seen(), "goodEN", "{order}");
        assert_eq!(inside(&sandbox, "web", "ls -A /app"), "code\nnew\nsettings\nup");

        std::fs::remove_dir_all(sandbox.path("app/new")).unwrap();
        check_in(&[("app/code", "good"), ("app/up", "file")]);
        let before = sandbox.containers();
        sandbox.run("start").exits(2).stderr_has("./app/up is a file here, and on the server a folder");
        assert_eq!((sandbox.containers(), seen()), (before, "goodEN".into()));

        std::fs::remove_file(sandbox.path("app/up")).unwrap();
        check_in(&[]);
        let copy = kept_in(&sandbox.run("start").ok().stderr).to_owned();
        assert_eq!([seen(), inside(&sandbox, "web", &format!("cat /{copy}"))], ["good2N", "E"]);
        sandbox.run("rollback 1").ok();
        assert_eq!(seen(), "goodEN");
    }
}

#[test]
fn data_at_a_path_of_the_server_is_found_by_every_caller_and_under_any_name() {
    let sandbox = Sandbox::on_server();
    let write = |service: &str, binds: &str| {
        let services = format!("services: {{{service}: {{{IDLE}, volumes: [{binds}]}}}}");
        sandbox.write("compose.yaml", &format!("name: '{}'\n{services}", sandbox.project()));
    };
    let binds = "'./data:/data', '~/home:/home', '${PWD}/here:/here'";
    let compose = |line: &str| {
        let mut compose = sandbox.program("docker-compose");
        run(compose.env("DOCKER_HOST", server::socket()).env("PWD", sandbox.dir()).args(line.split(' '))).ok();
    };
    write("db", "'./data:/data'");
    compose("up --detach");
    let there = server::path(sandbox.dir().parent().unwrap().to_str().unwrap());
    inside(&sandbox, "db", "printf 1 >/data/db");
    compose("down");

    write("db", binds);
    run(sandbox.command().env("PWD", sandbox.dir()).arg("start")).ok().stderr_has("./data stays");
    inside(&sandbox, "db", "printf 2 >/home/db; printf 3 >/here/db");
    let colleague = User::of(&sandbox, "colleague");
    let folder = colleague.dir().display().to_string();
    let colleague = colleague.with("PWD", &folder).with("HOME", &format!("{folder}/../home"));
    colleague.check_out().run("start").ok().stdout_has("up to date at revision 1");

    write("other", "'~/other/home:/home'");
    colleague.check_out().run("start").ok();
    assert_eq!(inside(&sandbox, "other", "ls /home"), "");
    write("renamed", binds);
    colleague.check_out().run("start").ok();
    assert_eq!(inside(&sandbox, "renamed", "cat /data/db /home/db /here/db"), "123");
    std::fs::remove_dir_all(there).unwrap();
}

#[test]
fn a_version_that_fails_its_validation_leaves_no_file_under_the_one_that_runs() {
    let sandbox = Sandbox::on_server();
    let validate = "octocompose: {validate: [{tool: run, args: [grep, -q, good, /app/code]}]}";
    sandbox.stack(&format!("services: {{web: {{{IDLE}, volumes: ['./app:/app'], {validate}}}}}"));
    sandbox.write("app/code", "good");
    commit(&sandbox, "app");
    sandbox.run("start").ok();
    sandbox.write("app/code", "bad");
    assert_ne!(sandbox.run("start").code, 0);
    assert_eq!(inside(&sandbox, "web", "cat /app/code"), "good");
}

#[test]
fn a_replica_that_outlives_a_failed_update_loses_nothing_of_a_file_that_it_has_open() {
    let sandbox = Sandbox::on_server();
    let script = "grep -q good /app/code || exit 1; exec 3>>/app/orders; trap \"echo late >&3\" USR1; while :; do sleep 0.1; done";
    let rest = "stop_grace_period: 0s, volumes: ['./app:/app'], deploy: {update_config: {order: start-first}}";
    sandbox.stack(&format!("services: {{web: {{image: '@BUSYBOX@', command: [sh, -c, '{script}'], {rest}}}}}"));
    let check_in = |files: &[(&str, &str)]| {
        files.iter().for_each(|(path, text)| drop(sandbox.write(path, text)));
        commit(&sandbox, "app");
    };
    check_in(&[("app/code", "good"), ("app/orders", "head\n"), ("app/about", "a file")]);
    sandbox.run("start").ok();
    inside(&sandbox, "web", "echo early >>/app/orders");
    std::fs::remove_file(sandbox.path("app/about")).unwrap();
    check_in(&[("app/code", "bad"), ("app/orders", "other\n"), ("app/about/index", "a folder")]);
    sandbox.run("start").exits(1).stderr_has("rolled back");
    inside(&sandbox, "web", "kill -USR1 1");
    eventually("it has written", || {
        inside(&sandbox, "web", "cat /app/orders /app/about") == "head\nearly\nlate\na file"
    });
}

#[test]
fn a_file_that_a_replica_has_open_and_writes_to_only_after_it_is_replaced_is_kept() {
    assert_late_writes_are_kept(&Sandbox::on_server(), "{}");
}

#[test]
fn late_writes_are_kept_under_a_volume_path_too() {
    let sandbox = Sandbox::on_server();
    assert_late_writes_are_kept(&sandbox, "{volume_path: '/srv/@PROJECT@'}");
    sandbox.run("down").ok();
    std::fs::remove_dir_all(server::path(&sandbox.expand("/srv/@PROJECT@"))).unwrap();
}

fn assert_late_writes_are_kept(sandbox: &Sandbox, settings: &str) {
    let script = "grep -q good /app/code || exit 1; exec 3>>/app/orders 4>>/app/old; \
                  trap \"echo asked >&3\" USR1; trap \"echo last >&3; echo last >&4; exit\" TERM; \
                  while :; do sleep 0.1; done";
    let rest = "volumes: ['./app:/app'], deploy: {update_config: {order: start-first}}";
    let web = format!("{{image: '@BUSYBOX@', command: [sh, -c, '{script}'], {rest}}}");
    sandbox.stack(&format!("octoctl: {settings}\nservices: {{web: {web}}}"));
    let check_in = |files: &[(&str, &str)]| {
        files.iter().for_each(|(path, text)| drop(sandbox.write(path, text)));
        commit(sandbox, "app");
    };
    check_in(&[("app/code", "good"), ("app/orders", "one\n"), ("app/old", "old\n"), ("app/page", "one")]);
    sandbox.run("start").ok();

    check_in(&[("app/code", "bad"), ("app/orders", "two\n")]);
    sandbox.run("start").exits(1).stderr_has("rolled back").lacks("had been changed");
    inside(sandbox, "web", "kill -USR1 1");
    eventually("it writes to the file at that path", || inside(sandbox, "web", "cat /app/orders") == "one\nasked");

    check_in(&[("app/code", "good"), ("app/orders", "one\n"), ("app/page", "two")]);
    sandbox.run("start").ok().lacks("had been changed");
    assert_eq!(inside(sandbox, "web", "ls -A /app"), "code\nold\norders\npage");
    let volumes = sandbox.docker(&["volume", "ls", "--quiet", "--filter", &format!("name={}_", sandbox.project())]);
    assert_eq!(volumes.ok().lines().len(), 1, "the unchanged files go with the replica");

    inside(sandbox, "web", "echo one >/app/orders; echo old >/app/old");
    std::fs::remove_file(sandbox.path("app/old")).unwrap();
    check_in(&[("app/orders", "three\n")]);
    sandbox.run("start").ok().stderr_has("./app/orders had been changed").stderr_has("./app/old had been changed");
    let kept = "cd /app; cat orders .octocompose-displaced/*/orders .octocompose-displaced/*/old";
    assert_eq!(inside(sandbox, "web", kept), "three\none\nlast\nold\nlast");
}

#[test]
fn data_stays_when_its_source_is_spelled_anew() {
    let sandbox = Sandbox::on_server();
    let start = |file: &str, binds: &str| {
        sandbox.write(file, &format!("services: {{web: {{{IDLE}, volumes: [{binds}]}}}}"));
        run(sandbox.command().env("PWD", sandbox.dir()).args(["-c", file, "start"])).ok()
    };
    let seen = || inside(&sandbox, "web", "cat /data/rows /app.db");
    sandbox.write("app.db", "seed");
    start("octo.yaml", "'./data:/data', './app.db:/app.db'");
    inside(&sandbox, "web", "printf 1 >/data/rows; printf 2 >/app.db");
    start("octo.yaml", "'${PWD}/data:/data', '${PWD}/app.db:/app.db'");
    assert_eq!(seen(), "12");
    start("octo.yaml", "'./data/part:/data/part', './app.db:/app.db'").stderr_has("stays in the volume");
    start("octo.yaml", "'./data:/data', './app.db:/app.db'");
    start("octo.yaml", "'/tmp/@PROJECT@/data:/data', './app.db:/app.db'").stderr_has("stays in the volume");
    start("octo.yaml", "'./data:/data', './app.db:/app.db'");
    assert_eq!(seen(), "12");
    sandbox.write("deploy/octo.yaml", &sandbox.read("octo.yaml").replace("'./", "'../"));
    User::of(&sandbox, "ci").check_out().run("-p @PROJECT@ -c deploy/octo.yaml start").ok().stderr_has("goes on with");
    assert_eq!(seen(), "12");
    for _ in 0..2 {
        start("deploy/octo.yaml", "'../data:/data', '../app.db:/app.db'");
        assert_eq!(seen(), "12");
    }
    std::fs::remove_dir_all(server::path(&sandbox.expand("/tmp/@PROJECT@"))).unwrap();
}

#[test]
fn what_a_service_saves_as_it_stops_is_named() {
    let sandbox = Sandbox::on_server();
    let command = r#"[sh, -c, 'trap "echo saved >/app.conf; exit" TERM; while :; do sleep 0.1; done']"#;
    sandbox.stack(&format!(
        "services: {{web: {{image: '@BUSYBOX@', command: {command}, volumes: ['./app.conf:/app.conf']}}}}"
    ));
    sandbox.write("app.conf", "one");
    sandbox.run("start").ok();
    sandbox.run("scale web=2").ok();
    sandbox.write("app.conf", "two");
    let copy = server::path(kept_in(&sandbox.run("start").ok().stderr));
    assert_eq!(std::fs::read_to_string(copy).unwrap(), "saved\n");
}
