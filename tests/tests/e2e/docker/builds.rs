//! What a build is sent, in which order builds run, and whose image `start` takes.

use std::os::unix::fs::symlink;

use octo_tests::server::Store;
use octo_tests::{Backend, Sandbox, eventually, lab, on_both_stores, run, spawn};

use super::{IDLE, cat, inspect, shell, stored};

on_both_stores!(
    a_context_arrives_as_it_is_and_an_edit_that_keeps_size_and_time_is_seen,
    a_build_reaches_the_ssh_agent,
    an_image_is_built_after_its_bases_and_again_when_one_changes,
    a_pulled_release_runs_until_the_sources_change,
    an_image_that_the_user_built_runs_until_the_sources_change,
    a_build_from_other_sources_is_never_up_to_date,
);

/// A service `app`, with these further keys, whose image holds the file `v`.
fn versioned(store: Store, keys: &str) -> Sandbox {
    let sandbox = store.sandbox();
    sandbox.stack(&format!("services: {{app: {{build: app, {IDLE}, {keys}}}}}"));
    sandbox.write("app/Dockerfile", "FROM @BUSYBOX@\nARG RELEASE=dev\nENV RELEASE=$RELEASE OF=@PROJECT@\nCOPY v /v\n");
    sandbox.write("app/v", "one");
    sandbox
}

/// The old builder's search of its cache fails when another test deletes an image meanwhile.
fn build_with_docker(sandbox: &Sandbox, arguments: &str) {
    sandbox.docker(&Vec::from_iter(["build", "--no-cache"].into_iter().chain(arguments.split(' ')))).ok();
}

fn a_context_arrives_as_it_is_and_an_edit_that_keeps_size_and_time_is_seen(store: Store) {
    let sandbox = store.sandbox();
    sandbox.stack(&format!("services: {{app: {{build: {{context: app, dockerfile: ../Outside}}, {IDLE}}}}}"));
    sandbox.write("Outside", "FROM @BUSYBOX@\nCOPY link/größe /through\nCOPY *.sh /\nFROM @BUSYBOX@\nCOPY . /src\n");
    sandbox.write("app/a/größe", "one");
    sandbox.write("app/a-b/empty", "");
    sandbox.write_bytes("app/large", &vec![7; 5 << 20]);
    sandbox.script("app/tool.sh", "echo ran");
    symlink("a", sandbox.path("app/link")).unwrap();
    let backdate = || run(sandbox.program("touch").args(["-d", "2020-01-01", "app/a/größe"])).ok();
    backdate();
    run(sandbox.program("cp").args(["-a", "app", "earlier"])).ok();
    sandbox.run("start").ok();
    let listed = shell(&sandbox, "app-1", "cd /src; ls -A; readlink link; wc -c <large; ./tool.sh").ok().lines();
    assert_eq!(listed, ["a", "a-b", "large", "link", "tool.sh", "a", "5242880", "ran"]);

    for version in ["two", "six"] {
        sandbox.write("app/a/größe", version);
        backdate();
        sandbox.run("start").ok();
        assert_eq!(cat(&sandbox, "app", "/src/a/größe"), version);
    }
    // Another release takes the folder's place. None of its files has changed since the last build.
    std::fs::rename(sandbox.path("app"), sandbox.path("later")).unwrap();
    for (release, version) in [("earlier", "one"), ("later", "six"), ("earlier", "one"), ("later", "six")] {
        let _ = std::fs::remove_file(sandbox.path("app"));
        symlink(release, sandbox.path("app")).unwrap();
        sandbox.run("start").ok();
        assert_eq!(cat(&sandbox, "app", "/src/a/größe"), version);
    }
    // A build that copies single files is sent only those, and what their links lead to.
    sandbox.edit("Outside", &sandbox.expand("FROM @BUSYBOX@\nCOPY . /src\n"), "");
    sandbox.run("start").ok();
    assert_eq!(shell(&sandbox, "app-1", "/tool.sh; cat /through").ok().lines(), ["ran", "six"]);
}

fn a_build_reaches_the_ssh_agent(store: Store) {
    let mut sandbox = store.sandbox();
    sandbox.stack(&format!("services: {{app: {{build: {{context: app, ssh: [default], network: none}}, {IDLE}}}}}"));
    let image = lab::image("ssh-add", &["/usr/bin/ssh-add"]);
    let step = "RUN --mount=type=ssh /usr/bin/ssh-add -L >/keys # @PROJECT@";
    sandbox.write("app/Dockerfile", &format!("FROM {image}\n{step}\n"));
    sandbox.run("start").exits(2).stderr_has("SSH_AUTH_SOCK");

    let socket = sandbox.path("agent");
    let _agent = spawn(sandbox.program("ssh-agent").args(["-D", "-a"]).arg(&socket));
    eventually("the agent listens", || socket.exists());
    sandbox.set_env("SSH_AUTH_SOCK", &socket);
    run(sandbox.program("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", "key"])).ok();
    run(sandbox.program("ssh-add").arg("key")).ok();
    sandbox.run("start").ok();
    assert_eq!(cat(&sandbox, "app", "/keys"), sandbox.read("key.pub").trim());
}

fn an_image_is_built_after_its_bases_and_again_when_one_changes(store: Store) {
    let sandbox = store.sandbox();
    let prefix = format!("{}/{}", lab::registry(), sandbox.project());
    sandbox.stack(&format!(
        "
        services:
          app: {{build: {{context: app, args: {{BASE: '{prefix}-middle'}}}}, {IDLE}}}
          middle: {{build: middle, image: '{prefix}-middle', pull_policy: never, scale: 0}}
          tools: {{build: tools, image: '{prefix}-tools', pull_policy: never, scale: 0}}
          worker: {{image: '{prefix}-middle', {IDLE}}}
        "
    ));
    sandbox.write("app/Dockerfile", "ARG BASE\nFROM ${BASE}\nENV OWN=1\n");
    sandbox.write("middle/Dockerfile", &format!("FROM {prefix}-outside\nCOPY --from={prefix}-tools /v /v\n"));
    sandbox.write("tools/Dockerfile", "FROM @BUSYBOX@\nCOPY v /v\n");
    sandbox.write("tools/v", "one");
    let make_outside = |version: &str| {
        sandbox.write("outside/Dockerfile", &format!("FROM @BUSYBOX@\nENV OUTSIDE={version}\n"));
        build_with_docker(&sandbox, &format!("--tag {prefix}-outside outside"));
    };
    let seen = |service: &str| shell(&sandbox, &format!("{service}-1"), "echo $OUTSIDE $(cat /v)").ok().lines();
    make_outside("a");
    sandbox.run("start").ok();
    sandbox.run("plan --exit-code").ok();

    sandbox.write("tools/v", "two");
    sandbox.run("plan --exit-code app").exits(3);
    sandbox.run("plan --exit-code worker").exits(3);
    sandbox.run("start app").ok();
    assert_eq!([seen("app"), seen("worker")], [["a two"], ["a one"]]);

    make_outside("b");
    sandbox.run("plan --exit-code app").exits(3);
    sandbox.run("build app").ok();
    sandbox.run("start").ok().lacks("COPY");
    assert_eq!([seen("app"), seen("worker")], [["b two"], ["b two"]]);

    sandbox.write("tools/Dockerfile", &format!("FROM {prefix}-middle\n"));
    sandbox.run("start").exits(2).stderr_has("circle").stderr_has("middle, tools").stderr_has("octo.yaml");
}

fn a_pulled_release_runs_until_the_sources_change(store: Store) {
    let sandbox = versioned(store, &format!("image: '{}/@PROJECT@:live'", lab::registry()));
    let image = format!("{}/{}:live", lab::registry(), sandbox.project());
    // As CI does on another machine: through another name of the registry, so the engine's tag doesn't move.
    let release = |version: &str| {
        let elsewhere = image.replace("localhost", "127.0.0.1");
        sandbox.write("ci/Dockerfile", "FROM @BUSYBOX@\nENV OF=@PROJECT@\nCOPY v /v\n");
        sandbox.write("ci/v", version);
        build_with_docker(&sandbox, &format!("--tag {elsewhere} ci"));
        sandbox.docker(&["push", &elsewhere]).ok();
        sandbox.docker(&["image", "rm", &elsewhere]).ok();
    };
    let started = || {
        sandbox.run("start").ok();
        cat(&sandbox, "app", "/v")
    };
    sandbox.run("pull").ok().says("Nothing was pulled");
    assert_eq!(started(), "one");

    release("first");
    sandbox.run("pull").ok().says("Pulled app");
    assert_eq!(started(), "first");
    sandbox.run("plan --exit-code").ok();

    release("second");
    sandbox.write("app/v", "two");
    sandbox.docker(&["pull", &image]).ok();
    assert_eq!(started(), "second");
    // A pull that brings nothing new doesn't stand for an edit, whoever makes it.
    sandbox.write("app/v", "three");
    sandbox.run("pull").ok();
    sandbox.docker(&["pull", &image]).ok();
    assert_eq!(started(), "three");

    sandbox.edit("octo.yaml", "{build:", "{pull_policy: daily, build:");
    sandbox.run("pull").ok();
    assert_eq!(started(), "second");
    sandbox.write("app/v", "four");
    std::fs::remove_dir_all(stored(&sandbox, "*/docker-v1/pulled")).unwrap();
    sandbox.run("plan --exit-code").exits(3);
    assert_eq!(started(), "four");
}

fn an_image_that_the_user_built_runs_until_the_sources_change(store: Store) {
    let sandbox = versioned(store, "");
    let build = |release: &str| {
        build_with_docker(&sandbox, &format!("--build-arg RELEASE={release} --tag {}-app app", sandbox.project()));
    };
    let started = || {
        sandbox.run("start").ok();
        shell(&sandbox, "app-1", "echo $RELEASE $(cat /v)").ok().stdout.trim().to_owned()
    };
    // What another tool has left is older than this edit, even though it is tagged again after it.
    build("left");
    sandbox.write("app/v", "two");
    sandbox.docker(&["tag", &sandbox.expand("@PROJECT@-app"), &sandbox.expand("@PROJECT@-app:backup")]).ok();
    assert_eq!(started(), "dev two");

    build("1");
    assert_eq!(started(), "1 two");
    sandbox.run("plan --exit-code").ok();
    sandbox.write("app/v", "three");
    build("2");
    assert_eq!(started(), "2 three");
    sandbox.write("app/v", "four");
    assert_eq!(started(), "dev four");

    // The keys change, and no file does.
    build("3");
    assert_eq!(started(), "3 four");
    sandbox.run_args(&["--set", "services.app.build={context: app, args: {RELEASE: set}}", "start"]).ok();
    assert_eq!(shell(&sandbox, "app-1", "echo $RELEASE").ok().lines(), ["set"]);
    sandbox.run("build --push").ok().says("app is not pushed").lacks("and pushed");
}

fn a_build_from_other_sources_is_never_up_to_date(store: Store) {
    let sandbox = versioned(store, &format!("image: '{}/@PROJECT@', pull_policy: never", lab::registry()));
    let started = || {
        sandbox.run("start").ok();
        cat(&sandbox, "app", "/v")
    };
    assert_eq!(started(), "one");
    sandbox.write("app/v", "two");
    assert_eq!(started(), "two");
    sandbox.run("rollback").ok();
    assert_eq!(cat(&sandbox, "app", "/v"), "one");
    assert_eq!(started(), "two");

    // A colleague builds other sources under the same name.
    let container = inspect(&sandbox, "app-1")["Id"].clone();
    sandbox.write("other/Dockerfile", &sandbox.read("app/Dockerfile"));
    sandbox.write("other/v", "theirs");
    let mut colleague = sandbox.command();
    colleague.env("OCTO_STATE_DIR", sandbox.home().join("state"));
    run(colleague.args(["--set", "services.app.build=other", "build"])).ok();
    assert_eq!(started(), "two");
    assert_eq!(inspect(&sandbox, "app-1")["Id"], container);

    sandbox.write("app/v", "three");
    std::fs::remove_dir_all(stored(&sandbox, "*/docker-v1")).unwrap();
    assert_eq!(started(), "three");
}

#[test]
fn a_folder_that_cant_be_read_fails_only_the_build_that_copies_it() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.stack("name: @PROJECT@\nservices: {app: {build: site}}");
    sandbox.write("site/closed/file", "");
    run(sandbox.program("chmod").args(["0", "site/closed"])).ok();
    let build = |source: &str| {
        sandbox.write("site/Dockerfile", &format!("FROM @BUSYBOX@\nCOPY {source} /site/\n"));
        run(sandbox.program_of_docker_group(&octo_tests::octoctl()).args(["--operator", "docker", "build"]))
    };
    build("Dockerfile").ok();
    build(".").exits(1).says("closed").says(".dockerignore");
}

#[test]
fn a_note_of_the_earlier_release_still_tells_what_an_image_was_built_from() {
    let sandbox = versioned(Store::Classic, "");
    sandbox.run("start").ok();
    let file = stored(&sandbox, "*/docker-v1/built/*");
    let note: serde_json::Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    std::fs::write(&file, ["fingerprint", "image"].map(|key| note[key].as_str().unwrap()).join(" ")).unwrap();
    sandbox.run("plan --exit-code").ok();
    sandbox.write("app/v", "two");
    sandbox.run("plan --exit-code").exits(3);
}

#[test]
fn a_base_that_the_build_has_pulled_is_no_change() {
    let mut sandbox = versioned(Store::Classic, "");
    let base = format!("{}/{}-base", lab::registry(), sandbox.project());
    sandbox.docker(&["build", "--tag", &base, "app"]).ok();
    sandbox.docker(&["push", &base]).ok();
    sandbox.docker(&["image", "rm", &base]).ok();
    sandbox.write("app/Dockerfile", &format!("FROM {base}\nENV OWN=1\n"));
    sandbox.set_env("DOCKER_BUILDKIT", "0");
    sandbox.run("start").ok();
    sandbox.run("plan --exit-code").ok();
}

#[test]
fn a_builds_only_platform_wins_over_the_default() {
    let mut sandbox = versioned(Store::Classic, "");
    let own = sandbox.docker(&["version", "--format", "{{.Server.Os}}/{{.Server.Arch}}"]).ok().lines().remove(0);
    sandbox.edit("octo.yaml", "build: app", &format!("build: {{context: app, platforms: [{own}]}}"));
    sandbox.set_env("DOCKER_DEFAULT_PLATFORM", "linux/s390x");
    sandbox.run("start").ok();
    sandbox.run("plan --exit-code").ok();
}

#[test]
fn an_inline_dockerfile_follows_only_the_contexts_rules_and_these_must_be_readable() {
    let sandbox = versioned(Store::Classic, "");
    let inline = r#"build: {context: app, dockerfile_inline: "FROM @BUSYBOX@\nENV OF=@PROJECT@\nCOPY . /src"}"#;
    sandbox.edit("octo.yaml", "build: app", &sandbox.expand(inline));
    sandbox.write("app/Dockerfile.dockerignore", "v");
    sandbox.run("start").ok();
    assert_eq!(cat(&sandbox, "app", "/src/v"), "one");
    std::fs::create_dir(sandbox.path("app/.dockerignore")).unwrap();
    sandbox.run("start").exits(2).stderr_has("can't read").stderr_has(".dockerignore");
}

#[test]
fn secrets_that_a_killed_build_has_left_go_with_the_next() {
    let sandbox = Store::Classic.sandbox();
    let build = "{context: app, secrets: [word], network: none}";
    sandbox.stack(&format!("services: {{app: {{build: {build}, {IDLE}}}}}\nsecrets: {{word: {{file: ./word}}}}"));
    sandbox.write("word", "hidden");
    sandbox.write("app/Dockerfile", "FROM @BUSYBOX@\nRUN sleep 600 # @PROJECT@\n");
    let slow = sandbox.spawn("build");
    slow.await_output("RUN sleep");
    let lent = stored(&sandbox, "*/build-*/*");
    sandbox.write("app/Dockerfile", "FROM @BUSYBOX@\nENV OF=@PROJECT@\n");
    sandbox.run("build").ok();
    assert!(lent.exists());
    slow.kill();
    sandbox.run("build").ok();
    assert!(!lent.exists());
}

#[test]
fn a_secret_that_a_step_prints_in_two_pieces_is_masked() {
    let mut sandbox = Sandbox::new(Backend::Docker);
    sandbox.set_env("KEY", "first-half+second-half");
    sandbox.stack("secrets: {key: {environment: KEY}}\nservices: {app: {build: {context: app, secrets: [key]}}}");
    let step = "head -c 10 /run/secrets/key; sleep 1; tail -c +11 /run/secrets/key; : @PROJECT@";
    sandbox.write("app/Dockerfile", &format!("FROM @BUSYBOX@\nRUN --mount=type=secret,id=key {step}\n"));
    sandbox.run("build").ok().says("app: <secret>").lacks("-half");
}
