//! What a relative bind source becomes on another machine.

use std::os::unix::fs::MetadataExt;

use octo_tests::{Sandbox, run, server};

use super::{User, commit, inside};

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
    sandbox.run("start").ok();
    assert_eq!(inside(&sandbox, "web", "ls /ignored; ls /app"), "code\nsettings");
    inside(&sandbox, "web", "echo row >/data/db; echo upload >/app/upload; printf b >/app/settings");
    assert_eq!(inside(&sandbox, "reader", "cat /data/db"), "row");
    let seen = || inside(&sandbox, "web", "cat /app/code /app/settings /app/upload /data/db");
    sandbox.write("app/code", "two");
    sandbox.run("start").ok();
    assert_eq!(seen(), "twobupload\nrow");
    sandbox.run("rollback").ok();
    assert_eq!(seen(), "onebupload\nrow");
    let without_git = User::of(&sandbox, "ci");
    std::fs::remove_dir_all(without_git.check_out().dir().join(".git")).unwrap();
    without_git.run("-p @PROJECT@ start").exits(2).stderr_has("git tracks no file of ./app");
    User::of(&sandbox, "colleague").run("-p @PROJECT@ down --volumes").ok();
    sandbox.run("down --volumes").ok();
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
