//! The keys of `build` that need buildx.

use octo_tests::{Backend, Sandbox, http, lab, run};

use super::{IDLE, cat, inspect};

#[test]
fn further_contexts_and_keys_reach_a_build_on_containerd() {
    let sandbox = Sandbox::on_server();
    sandbox.stack(&format!(
        r#"
        services:
          app:
            build:
              context: app
              dockerfile_inline: |
                FROM base
                ARG WORD
                COPY --from=assets a /a
                RUN --mount=type=secret,id=word --mount=type=ssh,id=deploy,required \
                  echo "$$WORD $$(cat /run/secrets/word)" >/word
              additional_contexts: {{base: "service:base", assets: ./assets}}
              args: {{WORD: "a, b"}}
              secrets: [word]
              ssh: [deploy=./key]
              network: none
              cache_to: ["type=local,dest=cache"]
            <<: {{{IDLE}}}
          base: {{build: base, scale: 0}}
        secrets: {{word: {{file: ./word}}}}
        "#
    ));
    run(sandbox.program("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", "key"])).ok();
    sandbox.write("base/Dockerfile", "FROM @BUSYBOX@\nCOPY b /b\n");
    for (file, text) in [("app/unused", ""), ("assets/a", "1"), ("base/b", "1"), ("word", "hidden")] {
        sandbox.write(file, text);
    }
    sandbox.run("start app").ok();
    assert_eq!(cat(&sandbox, "app", "/a /b /word"), "11a, b hidden");
    assert!(sandbox.path("cache/index.json").exists());

    // The same sources give the same image.
    let container = inspect(&sandbox, "app-1")["Id"].clone();
    sandbox.run("start --build app").ok();
    assert_eq!(inspect(&sandbox, "app-1")["Id"], container);
    for (file, expected) in [("assets/a", "21"), ("base/b", "22")] {
        sandbox.write(file, "2");
        sandbox.run("start app").ok();
        assert_eq!(cat(&sandbox, "app", "/a /b"), expected);
    }
    let mut elsewhere = sandbox.command();
    run(elsewhere.env("BUILDX_BUILDER", "other").args(["build", "app"]))
        .exits(1)
        .stderr_has("can't see the engine's image of `base`");
    sandbox.edit("octo.yaml", ">/word", "; exit 3");
    sandbox.run("start app").exits(1).stderr_has("can't build").stderr_has("code: 3");
}

#[test]
fn several_platforms_are_pushed_and_one_is_pulled_once_on_containerd() {
    let mut sandbox = Sandbox::on_server();
    let image = format!("{}/{}", lab::registry(), sandbox.project());
    let build = "{context: app, platforms: [linux/amd64, linux/arm64]}";
    sandbox.stack(&format!("services: {{app: {{image: '{image}', build: {build}, scale: 0}}}}"));
    sandbox.write("app/Dockerfile", "FROM scratch\nCOPY Dockerfile /@PROJECT@\n");
    sandbox.run("build --push").ok().says("pushed ").says("Built app");
    let tags = http::get(&lab::registry(), &format!("/v2/{}/tags/list", sandbox.project())).unwrap();
    assert!(tags.text().contains("latest"), "{tags:?}");

    // The engine now has both platforms under one name, and tells only of its own.
    sandbox.stack(&format!("services: {{app: {{image: '{image}', scale: 0}}}}"));
    sandbox.run("pull").ok();
    sandbox.set_env("DOCKER_DEFAULT_PLATFORM", "linux/arm64");
    sandbox.run("start").ok();
    sandbox.run("start").ok();
    let until = (octo_core::Timestamp::now().as_second() + 1).to_string();
    let events = sandbox.docker(&["events", "--since=1", "--until", &until, "--filter=event=pull"]).ok();
    assert_eq!(events.lines().iter().filter(|line| line.contains(&image)).count(), 2);
}

#[test]
fn what_the_builder_lacks_is_refused_or_left_out_with_a_warning() {
    let mut sandbox = Sandbox::new(Backend::Docker);
    sandbox.stack(&format!("services: {{app: {{build: {{context: app, sbom: true}}, {IDLE}}}}}"));
    sandbox.write("app/Dockerfile", "FROM @BUSYBOX@\nENV OF=@PROJECT@\n");
    sandbox.run("start").ok().stderr_has("without `build.sbom`").stderr_has("containerd image store");

    sandbox.edit("octo.yaml", "sbom: true", "privileged: true");
    sandbox.set_env("DOCKER_BUILDKIT", "0");
    sandbox.run("start").stderr_has("`build.privileged` needs buildx").exits(1);
}

#[test]
fn a_buildx_that_is_too_old_is_passed_over() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.stack(&format!("services: {{app: {{build: {{context: app, no_cache_filter: [work]}}, {IDLE}}}}}"));
    sandbox.write("app/Dockerfile", "FROM @BUSYBOX@ AS work\nENV OF=@PROJECT@\n");
    sandbox
        .script("config/cli-plugins/docker-buildx", "echo github.com/docker/buildx v0.12.1 30feaa1; [ $1 = version ]");
    run(sandbox.command().env("DOCKER_CONFIG", sandbox.path("config")).arg("start")).ok();
    assert_eq!(inspect(&sandbox, "app-1")["State"]["Running"], true);
}

#[test]
fn arguments_stay_off_the_command_line_and_a_name_that_is_taken_meanwhile_misleads_nothing_on_containerd() {
    let mut sandbox = Sandbox::on_server();
    let build = "{context: app, no_cache_filter: [work], network: none, args: {TOKEN: hidden, HOME: /theirs}}";
    sandbox.stack(&format!("services: {{app: {{build: {build}, {IDLE}}}}}"));
    let steps = "FROM @BUSYBOX@ AS work\nARG TOKEN\nARG HOME\nRUN echo $TOKEN $HOME $FTP_PROXY >/seen # @PROJECT@\n";
    sandbox.write("app/Dockerfile", steps);
    sandbox.write("config/config.json", r#"{"proxies": {"default": {"ftpProxy": "ftp://me:hidden@localhost"}}}"#);
    let wrapper = r#"
        echo "$@" >>@DIR@/lines
        docker-buildx "$@" || exit
        [ $1 = version ] || docker tag @BUSYBOX@ @PROJECT@-app
    "#;
    sandbox.script("config/cli-plugins/docker-buildx", wrapper);
    sandbox.set_env("DOCKER_CONFIG", sandbox.path("config"));
    sandbox.run("start").ok();
    assert_eq!(cat(&sandbox, "app", "/seen"), "hidden /theirs ftp://me:hidden@localhost");
    let lines = sandbox.read("lines");
    assert!(lines.contains("--build-arg=TOKEN ") && !lines.contains("hidden"), "{lines}");
}
