//! What a process sees and writes once its `inputs` have been brought back.

use std::process::Command;

use nix::unistd::geteuid;
use octo_tests::{eventually, eventually_eq, octoctl, run};

use super::Processes;
use crate::baremetal::users::{as_ordinary, service_user};

on_both_supervisors!(a_rollback_shows_the_old_inputs_and_loses_no_write, another_user_gets_the_old_program);

const STACK: &str = "
    services:
      db: {command: [sleep, '300']}
      app: {command: [sh, src/main.sh], restart: always, depends_on: [db], octocompose: {inputs: [src]}}
";

/// It tells what it sees, and writes in each way that a service does.
const MAIN: &str = r#"
    echo VERSION >>log
    echo VERSION >draft && mv draft replaced
    echo VERSION >>new-$(cat round)
    mkdir -p src/cache && echo VERSION >>src/cache/runs
    echo $(cat src/parts/*) >"$HOME/ran"
    exec sleep 300
"#;

fn go_back_and_forth(stack: &Processes, octoctl: &dyn Fn(&str)) {
    stack.stack(STACK);
    let release = |version: &str, round: &str| {
        stack.write("src/main.sh", &MAIN.replace("VERSION", version));
        stack.write("library", &format!("{version}\n"));
        stack.write("round", round);
        run(stack.program("chmod").args(["-R", "a+rwX", ".", "../home"])).ok();
    };
    stack.write("src/parts/dropped", "dropped\n");
    std::os::unix::fs::symlink("../../library", stack.path("src/parts/a")).unwrap();
    release("v1", "1");
    octoctl("start");
    assert_eq!(stack.ran(), "v1 dropped");
    std::fs::remove_file(stack.path("src/parts/dropped")).unwrap();
    std::fs::remove_dir_all(stack.path("src/cache")).unwrap();
    stack.write("src/parts/new", "new\n");
    release("v2", "2");
    octoctl("start");
    assert_eq!(stack.ran(), "v2 new");

    release("unreleased", "3");
    octoctl("rollback");
    assert_eq!(stack.ran(), "v1 dropped");
    octoctl("exec app grep -q v1 src/parts/a");
    octoctl("restart");
    assert_eq!(stack.ran(), "v1 dropped");
    octoctl("stop");
    assert_eq!(
        ["src/parts/a", "src/parts/new", "src/parts/dropped"].map(|it| stack.read(it)),
        ["unreleased\n", "new\n", ""]
    );
    assert_eq!(
        ["log", "replaced", "new-3", "src/cache/runs"].map(|it| stack.read(it)),
        ["v1\nv2\nv1\nv1\n", "v1\n", "v1\nv1\n", "v2\nv1\nv1\n"]
    );
    octoctl("start");
    assert_eq!(stack.ran(), "unreleased new");
}

fn a_rollback_shows_the_old_inputs_and_loses_no_write(stack: Processes) {
    go_back_and_forth(&stack, &|line| drop(stack.run(line).ok()));
}

#[test]
fn an_ordinary_user_goes_back_too() {
    let stack = Processes::builtin();
    // The build folder may be closed to that user.
    let program = stack.home().join("octoctl");
    run(stack.program("install").arg(octoctl()).arg(&program)).ok();
    run(stack.program("mkdir").args(["-m", "777"]).arg(stack.state_dir())).ok();
    go_back_and_forth(&stack, &|line| drop(run(as_ordinary(stack.program(&program)).args(line.split(' '))).ok()));
}

/// `octoctl` as in a container, where nothing can be mounted.
fn without_mounts(stack: &Processes) -> Command {
    let mut command = stack.program("unshare");
    command.args(if geteuid().is_root() { &["--"][..] } else { &["--map-root-user"] });
    command.args(["setpriv", "--bounding-set=-sys_admin"]).arg(octoctl());
    command
}

#[test]
fn where_nothing_can_be_mounted_links_do() {
    let stack = Processes::builtin();
    go_back_and_forth(&stack, &|line| drop(run(without_mounts(&stack).args(line.split(' '))).ok()));
}

#[test]
fn data_among_the_inputs_is_never_turned_back() {
    let stack = Processes::builtin();
    stack.stack("services: {app: {command: [sh, main.sh], restart: always, octocompose: {inputs: [., version.txt]}}}");
    let main = r#"echo x | tee -a rows.db >>rows.json; echo CODE $(cat version.txt rows.db rows.json) >"$HOME/ran"; exec sleep 300"#;
    for (version, rows) in [("v1", "x x"), ("v2", "x x x x")] {
        stack.write("main.sh", &main.replace("CODE", version));
        stack.write("version.txt", &format!("{version}\n"));
        stack.run("start").ok();
        assert_eq!(stack.ran(), format!("{version} {version} {rows}"));
    }
    stack.crash("app");
    assert_eq!(stack.ran(), format!("v2 v2{}", " x".repeat(6)));
    stack.run("start").ok();
    stack.ran();
    stack.run("rollback 2").ok().says("rows.json as it is now");
    assert_eq!(stack.ran(), format!("v2 v2{}", " x".repeat(10)));
    stack.run("rollback 1").ok().lacks("version.txt");
    assert_eq!(stack.ran(), format!("v1 v1{}", " x".repeat(12)));
    assert_eq!([stack.read("rows.db"), stack.read("rows.json")], ["x\n".repeat(6), "x\n".repeat(6)]);
}

#[test]
fn a_folder_that_is_brought_back_has_what_is_kept_inside_it_and_no_old_records() {
    let stack = Processes::builtin();
    stack.stack(
        "
        services:
          app:
            command: [sh, main.sh]
            restart: always
            volumes: ['./app.yaml:@DIR@/app.yaml:ro']
            octocompose: {inputs: [., geo.db]}
        ",
    );
    stack.write("main.sh", r#"echo $(cat app.yaml geo.db state.json; ls queue plugins) >"$HOME/ran"; exec sleep 300"#);
    for file in ["app.yaml", "geo.db", "../home/state.json", "queue/1.json", "plugins/old.js"] {
        stack.write(file, "one\n");
    }
    std::os::unix::fs::symlink("../home/state.json", stack.path("state.json")).unwrap();
    stack.run("start").ok();
    assert_eq!(stack.ran(), "one one one plugins: old.js queue: 1.json");

    std::fs::remove_file(stack.path("queue/1.json")).unwrap();
    for file in ["app.yaml", "geo.db", "../home/state.json"] {
        stack.write(file, "two\n");
    }
    stack.run("restart").ok();
    assert_eq!(stack.ran(), "two one two plugins: old.js queue:");

    stack.write("plugins/new/index.js", "");
    stack.write("plugins/new/package.json", "");
    stack.run("start").ok();
    assert_eq!(stack.ran(), "two two two plugins: new old.js queue:");
    stack.run("rollback 1").ok().says("plugins/new and 2 more");
    assert_eq!(stack.ran(), "one one two plugins: old.js queue:");
}

#[test]
fn an_edit_leaves_the_folders_real_and_the_state_folder_is_no_input() {
    let mut stack = Processes::builtin();
    let main = r#"echo VERSION >>src/new-$$; echo VERSION $(cat data) >"$HOME/ran"; exec sleep 300"#;
    for (inputs, state) in [("src", stack.state_dir()), (".", stack.path(".state"))] {
        stack.sandbox.set_env("OCTO_STATE_DIR", state);
        stack.stack(&format!(
            "services: {{app: {{command: [sh, src/main.sh], restart: always, octocompose: {{inputs: [{inputs}]}}}}}}"
        ));
        stack.write("data", "kept");
        stack.write("src/main.sh", &main.replace("VERSION", "v1"));
        stack.run("start").ok();
        stack.ran();
        stack.write("src/main.sh", &main.replace("VERSION", "v2"));
        stack.crash("app");
        assert_eq!(stack.ran(), "v1 kept");
        let new = format!("src/new-{}", stack.status().service("app").instances[0].pid.unwrap());
        // A mirror's writes come back when it ends.
        if inputs == "." || !geteuid().is_root() {
            stack.run("stop").ok();
        }
        assert_eq!(stack.read(&new), "v1\n");
        stack.run("down").ok();
    }
    stack.script("src/main.sh", "exec sleep 300");
    stack.run("start").ok();
    stack.run("start").ok().says("up to date");
}

#[test]
fn a_volume_among_the_inputs_is_no_part_of_them() {
    let stack = Processes::builtin();
    stack.write(
        "octo.yaml",
        "
        octoctl: {volume_path: volumes}
        volumes: {orders: }
        services:
          app:
            command: [sh, main.sh, '{{.service.volumes.orders}}/all.xml', bound/all.xml]
            volumes: ['orders:/orders', './bound:@DIR@/bound']
            restart: always
            octocompose: {inputs: [.]}
        ",
    );
    stack.write("bound/all.xml", "");
    let main = r#"echo x | tee -a $1 >>$2; echo CODE $(cat $1 $2) >"$HOME/ran"; exec sleep 300"#;
    for version in ["v1", "v2"] {
        stack.write("main.sh", &main.replace("CODE", version));
        stack.run("start").ok();
        stack.ran();
    }
    stack.crash("app");
    assert_eq!(stack.ran(), format!("v2{}", " x".repeat(6)));
    stack.run("rollback").ok().says("bound as it is now");
    assert_eq!(stack.ran(), format!("v1{}", " x".repeat(8)));
    stack.run("down --volumes").ok();
    run(stack.program("grep").args(["-r", "tee -a"]).arg(stack.state_dir())).exits(1);
}

#[test]
fn debian_python_goes_back_with_its_packages_and_its_virtual_environment() {
    let stack = Processes::builtin();
    stack.stack(
        "services: {app: {command: [venv/bin/python, app.py], restart: always, octocompose: {inputs: [shop, venv]}}}",
    );
    run(stack.program("python3").args(["-m", "venv", "--without-pip", "venv"])).ok();
    let packages =
        run(stack.program(stack.path("venv/bin/python")).args(["-c", "import site; print(site.getsitepackages()[0])"]));
    std::fs::write(format!("{}/library.py", packages.stdout.trim()), "").unwrap();
    stack.write("app.py", "import library, os, shop.m, time\nprint(shop.m.V, file=open(os.environ['HOME'] + '/ran', 'w'), flush=True)\ntime.sleep(300)");
    stack.write("shop/m.py", "V = 'module'");
    stack.run("start").ok();
    assert_eq!(stack.ran(), "module");
    stack.run("start").ok().says("up to date");
    stack.write("shop/m/__init__.py", "V = 'package'");
    stack.run("start").ok();
    assert_eq!(stack.ran(), "package");
    stack.write("shop/m/__init__.py", "V = 'mended'");
    stack.run("rollback").ok();
    assert_eq!(stack.ran(), "module");
    std::fs::remove_dir_all(stack.path("venv")).unwrap();
    stack.crash("app");
    assert_eq!(stack.ran(), "module");
    stack.run("restart").ok().says("works in a mirror");
}

#[test]
fn links_that_are_touched_or_rotated_cost_no_file() {
    let stack = Processes::builtin();
    stack.stack("services: {app: {command: [sh, main.sh], octocompose: {inputs: [main.sh]}}}");
    let rotate = "chown -hR $(id -u) .; mv log.1 log.2; mv log log.1; echo new >log";
    let octoctl = |line: &str| run(without_mounts(&stack).arg(line)).ok();
    for script in [format!("test -e log && {{ {rotate}; touch rotated; }}; exec sleep 300"), "exec sleep 300".into()] {
        stack.write("main.sh", &script);
        octoctl("start");
    }
    for (file, text) in [("log", "recent\n"), ("log.1", "old\n"), ("log.2", "ancient\n"), ("data", "precious\n")] {
        stack.write(file, text);
    }
    octoctl("rollback");
    eventually("it has rotated", || stack.run("exec app test -e rotated").code == 0);
    octoctl("stop");
    assert_eq!(
        ["log", "log.1", "log.2", "data"].map(|it| stack.read(it)),
        ["new\n", "recent\n", "old\n", "precious\n"]
    );
}

#[test]
fn a_write_goes_back_only_where_its_user_may_write() {
    let stack = Processes::builtin();
    let user = service_user().uid;
    let script = "test -d src/out && echo planted >src/out/file; exec sleep 300";
    stack.stack(&format!(
        "services: {{app: {{command: [sh, -c, '{script}'], user: '{user}', octocompose: {{inputs: [src]}}}}}}"
    ));
    let shell = |script: &str| run(stack.program("sh").args(["-ec", script])).ok();
    shell("mkdir -p src/out; chmod 777 src/out; mkdir -m 555 closed");
    stack.run("start").ok();
    shell("rm -r src/out; ln -s ../closed src/out");
    stack.run("restart").ok();
    eventually("it has written", || stack.run("exec app test -e src/out/file").code == 0);
    stack.run("stop").ok();
    assert!(!stack.path("closed/file").exists());
}

#[test]
fn a_write_to_a_copy_is_kept_and_leaves_the_users_file() {
    let stack = Processes::builtin();
    stack.stack("services: {app: {command: [sh, -c, 'test -e go && echo precious >>notes; exec sleep 300'], octocompose: {inputs: [notes]}}}");
    for version in ["v1\n", "v2\n"] {
        stack.write("notes", version);
        stack.run("start").ok();
    }
    stack.write("go", "");
    stack.run("rollback").ok();
    eventually_eq("it has written", "v1\nprecious\n", || stack.run("exec app cat notes").stdout);
    stack.run("down").ok().says("they are kept in");
    assert_eq!(stack.read("notes"), "v2\n");
    let kept = run(stack.program("grep").args(["-rlx", "precious"]).arg(stack.state_dir())).ok().lines();
    assert!(matches!(&kept[..], [only] if only.contains("/written/") && only.ends_with("/notes")), "{kept:?}");
}

fn another_user_gets_the_old_program(stack: Processes) {
    // A user's manager runs only that user's units.
    let user = if stack.supervisor == "builtin" { service_user().uid } else { geteuid() };
    stack.stack(&format!("services: {{api: {{command: [./app], user: '{user}'}}}}"));
    run(stack.program("chmod").arg("777").arg(stack.home())).ok();
    for version in ["v1", "v2"] {
        stack.release("app", &format!("{version} $(id -u)"));
        stack.run("start").ok();
        stack.ran();
    }
    stack.run("rollback").ok();
    assert_eq!(stack.ran(), format!("v1 {user}"));
    std::fs::remove_file(stack.path("app")).unwrap();
    stack.run("restart").ok();
    assert_eq!(stack.ran(), format!("v1 {user}"));
}
