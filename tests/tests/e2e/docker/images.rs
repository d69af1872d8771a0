//! Pulls, logins, builds and pushes.

use octo_tests::http::{self, Response, Server};
use octo_tests::server::Store;
use octo_tests::{lab, on_both_stores};
use serde_json::json;

use super::{IDLE, cat, containers, inspect, shell, volumes_of};

on_both_stores!(
    a_private_registry_gets_its_own_login_and_is_asked_for_latest_alone,
    a_build_logs_in_for_its_base,
    a_pull_or_build_that_fails_after_it_has_begun_gives_the_engines_text,
    an_image_is_built_when_its_sources_change_and_can_be_pushed_and_rolled_back,
);

/// `me:secret???>>>~~~`, which the two alphabets of base64 spell differently.
const LOGIN: &str = "bWU6c2VjcmV0Pz8/Pj4+fn5+";

/// A registry that wants [`LOGIN`], and whose every image is the lab's BusyBox.
fn private_registry(name: &str) -> Server {
    let busybox = lab::busybox();
    let (repository, tag) = busybox.split_once('/').and_then(|(_, name)| name.split_once(':')).unwrap();
    let (base, tag) = (format!("http://{}/v2/{repository}", lab::registry()), tag.to_owned());
    let prefix = format!("/v2/{name}");
    Server::new(move |request| {
        if request.headers.get("authorization") != Some(&format!("Basic {LOGIN}")) {
            let refusal = json!({"errors": [{"code": "UNAUTHORIZED", "message": "authentication required"}]});
            return Response::new(401, refusal.to_string()).with_header("www-authenticate", r#"Basic realm="test""#);
        }
        let rest = request.path.trim_start_matches(&prefix).replace("latest", &tag);
        Response::new(307, "").with_header("location", &format!("{base}{rest}"))
    })
}

fn a_private_registry_gets_its_own_login_and_is_asked_for_latest_alone(store: Store) {
    let mut sandbox = store.sandbox();
    let registry = private_registry(sandbox.project());
    let _tunnel = sandbox.lend_port(registry.port());
    let host = format!("127.0.0.1:{}", registry.port());
    sandbox.stack(&format!(
        "services: {{app: {{image: '{host}/@PROJECT@', command: [sleep, '600'], stop_grace_period: 0s}}}}"
    ));
    sandbox.set_env("DOCKER_CONFIG", sandbox.path("docker"));
    let others = json!({"127.0.0.1": {"auth": "b3RoZXI6b25l"}, "127.0.0.1:1": {"auth": "b3RoZXI6dHdv"}});

    sandbox.write("docker/config.json", &json!({"auths": others}).to_string());
    sandbox.run("plan").ok();
    assert_eq!(registry.requests().len(), 0);
    sandbox.run("start").exits(1).stderr_has(&format!("docker login {host}"));

    let mut auths = others.clone();
    auths[&host] = json!({"auth": LOGIN});
    sandbox.write("docker/config.json", &json!({"auths": auths}).to_string());
    sandbox.run("start").ok().lacks("secret");

    sandbox.script(
        "bin/docker-credential-test",
        r#"cat >"@DIR@/asked"; echo '{"Username": "me", "Secret": "secret???>>>~~~"}'"#,
    );
    let path = sandbox.context().environment.get("PATH").unwrap().to_owned();
    sandbox.set_env("PATH", format!("{}:{path}", sandbox.path("bin").display()));
    sandbox.write("docker/config.json", &json!({"auths": others, "credHelpers": {&host: "test"}}).to_string());
    sandbox.run("pull").ok();
    assert_eq!(sandbox.read("asked"), host);

    for request in registry.requests() {
        assert!(request.headers.get("authorization").is_none_or(|sent| sent.ends_with(LOGIN)), "{request:?}");
        assert!(!request.path.contains("tags/list"), "{request:?}");
    }
    let latest = sandbox.expand("/v2/@PROJECT@/manifests/latest");
    assert!(registry.requests().iter().any(|request| request.path == latest));
}

fn a_build_logs_in_for_its_base(store: Store) {
    for buildkit in ["1", "0"] {
        let mut sandbox = store.sandbox();
        let registry = private_registry(sandbox.project());
        let _tunnel = sandbox.lend_port(registry.port());
        let host = format!("127.0.0.1:{}", registry.port());
        sandbox.set_env("DOCKER_BUILDKIT", buildkit);
        sandbox.set_env("DOCKER_CONFIG", sandbox.path("docker"));
        sandbox.stack(&format!("services: {{app: {{build: app, {IDLE}}}}}"));
        sandbox.write("app/Dockerfile", &format!("FROM {host}/@PROJECT@\nCOPY v /v\n"));
        sandbox.write("app/v", "@PROJECT@");
        sandbox.run("start").exits(1).stderr_has("can't build");
        sandbox.write("docker/config.json", &json!({"auths": {host: {"auth": LOGIN}}}).to_string());
        sandbox.run("start").ok();
        assert_eq!(cat(&sandbox, "app", "/v"), sandbox.project());
    }
}

fn a_pull_or_build_that_fails_after_it_has_begun_gives_the_engines_text(store: Store) {
    let sandbox = store.sandbox();
    let kind = |name: &str| format!("application/vnd.docker.{name}");
    let blob = |name, digit: &str| json!({"mediaType": kind(name), "size": 9, "digest": format!("sha256:{}", digit.repeat(64))});
    let manifest = json!({"schemaVersion": 2, "mediaType": kind("distribution.manifest.v2+json"),
        "config": blob("container.image.v1+json", "1"), "layers": [blob("image.rootfs.diff.tar.gzip", "2")]});
    let registry = Server::new(move |request| match request.path.contains("/blobs/") {
        true => Response::new(404, r#"{"errors": [{"code": "BLOB_UNKNOWN", "message": "unknown blob"}]}"#),
        false => Response::new(200, manifest.to_string())
            .with_header("content-type", manifest["mediaType"].as_str().unwrap()),
    });
    sandbox.stack(&format!("services: {{app: {{image: '127.0.0.1:{}/hollow:1'}}}}", registry.port()));
    let _tunnel = sandbox.lend_port(registry.port());
    let reason = if store == Store::Classic { "unknown blob" } else { "not found" };
    sandbox.run("start").exits(1).stderr_has("can't pull").stderr_has(reason);

    sandbox.stack("services: {app: {build: {context: ., network: none}}}");
    sandbox.write("Dockerfile", "FROM @BUSYBOX@\nRUN echo the-reason-is-$((6 * 7)); exit 3\n");
    for buildkit in ["1", "0"] {
        let mut command = sandbox.command();
        let failed = octo_tests::run(command.env("DOCKER_BUILDKIT", buildkit).arg("start"));
        failed.exits(1).stderr_has("can't build").stderr_has("the-reason-is-42").stderr_has("code: 3");
    }
    assert_eq!(containers(&sandbox), [""; 0]);
}

fn an_image_is_built_when_its_sources_change_and_can_be_pushed_and_rolled_back(store: Store) {
    let sandbox = store.sandbox();
    let image = format!("{}/{}:1", lab::registry(), sandbox.project());
    sandbox.stack(&format!(
        r#"
        services:
          app:
            image: "{}"
            build: {{context: app, target: wanted, args: {{WORD: "a b&c"}}, labels: {{made: here}}, network: none}}
            stop_grace_period: 0s
        "#,
        image
    ));
    // Only BuildKit understands `--mount`.
    sandbox.write(
        "app/Dockerfile",
        r#"
        FROM @BUSYBOX@ AS wanted
        ARG WORD
        COPY . /src
        RUN --mount=type=tmpfs,target=/only-buildkit echo "$WORD" >/word
        VOLUME /state
        HEALTHCHECK --interval=1s --timeout=60s CMD ["true"]
        CMD ["sleep", "600"]
        FROM wanted
        RUN false
        "#,
    );
    sandbox.write("app/.dockerignore", "**/*.log\nprivate\n!private/shared\n");
    for file in ["version", "deep/debug.log", "private/key", "private/shared"] {
        sandbox.write(&format!("app/{file}"), "one\n");
    }
    sandbox.run("plan").ok();
    assert_ne!(sandbox.docker(&["image", "inspect", &image]).code, 0);

    sandbox.run("start").ok();
    let files = shell(&sandbox, "app-1", "cat /word; echo kept >/state/x; cd /src; find . -type f | sort").ok().lines();
    assert_eq!(files, ["a b&c", "./.dockerignore", "./Dockerfile", "./private/shared", "./version"]);
    assert_eq!(sandbox.status().service("app").health, "healthy");
    let first = inspect(&sandbox, "app-1");
    assert_eq!(first["Config"]["Labels"]["made"], "here");

    sandbox.write("app/deep/debug.log", "ignored\n");
    sandbox.run("plan --exit-code").ok();
    sandbox.write("app/version", "two\n");
    sandbox.run("plan --exit-code").exits(3);
    sandbox.run("start").ok();
    assert_eq!(shell(&sandbox, "app-1", "cat /src/version /state/x").ok().lines(), ["two", "kept"]);

    sandbox.run("build --push").ok();
    let tags = http::get(&lab::registry(), &format!("/v2/{}/tags/list", sandbox.project())).unwrap();
    assert!(tags.text().contains(r#"["1"]"#), "{tags:?}");

    sandbox.run("rollback").ok();
    assert_eq!(shell(&sandbox, "app-1", "cat /src/version /state/x").ok().lines(), ["one", "kept"]);
    sandbox.run("down --volumes").ok();
    assert_ne!(sandbox.docker(&["volume", "inspect", &volumes_of(&first)[0]]).code, 0);
}
