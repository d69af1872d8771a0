//! What `render` prints for other tools, and the objects that a stack brings beside its services.

use octo_tests::{Running, Sandbox, eventually, eventually_eq, lab};

use super::{await_answer, inside, object, sandbox};

fn render_and_apply(sandbox: &Sandbox) {
    let rendered = sandbox.run("render --reveal").ok().stdout;
    Running::with_input(lab::kubectl_command().args(["apply", "-f", "-"]), rendered.as_bytes()).wait().ok();
}

#[test]
fn what_is_rendered_applies_again_with_its_steps_and_in_waves() {
    let sandbox = sandbox(
        r#"
        volumes: {data: {}}
        services:
          my_db: {<<: *web, environment: {WORD: one}}
          app:
            <<: *idle
            volumes: ["data:/data"]
            depends_on: [my_db]
            octocompose: {init: [{tool: run, args: [sh, -c, "echo first >>/data/steps"]}]}
        "#,
    );
    render_and_apply(&sandbox);
    render_and_apply(&sandbox);
    let steps = || sandbox.kubectl(&["exec", "deployment/app", "-c", "app", "--", "cat", "/data/steps"]).lines();
    eventually_eq("the step has run once", ["first"], steps);
    let fetch = ["exec", "deployment/app", "-c", "app", "--", "timeout", "3", "wget", "-qO-", "http://my_db/"];
    eventually_eq("the name resolves", ["one"], || sandbox.kubectl(&fetch).lines());

    sandbox.run("status").says("Deployment/app was applied by kubectl").lacks("was changed");

    sandbox.edit("octo.yaml", "echo first", "echo second");
    render_and_apply(&sandbox);
    eventually_eq("the changed step has run", ["first", "second"], steps);
    let waves = r#"jsonpath={range .items[*]}{.metadata.annotations.argocd\.argoproj\.io/sync-wave}{"\n"}{end}"#;
    assert_eq!(sandbox.kubectl(&["get", "deployments,jobs", "-o", waves]).ok().lines(), ["3", "1", "2", "2"]);
}

#[test]
fn further_objects_are_planned_applied_rolled_back_and_removed() {
    let sandbox = sandbox("octoctl: {manifests: [extra]}\nservices: {app: {<<: *idle}}");
    let map = |name: &str, word: &str| {
        format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {name}}}, data: {{word: {word}}}}}")
    };
    sandbox.write("extra/a.yaml", &format!("{}\n---\n{}", map("kept", "one"), map("dropped", "one")));
    sandbox.run("plan").ok().says("ConfigMap/kept");
    sandbox.run("start").ok();
    sandbox.run("plan --exit-code").ok();

    sandbox.write("extra/a.yaml", &map("kept", "two"));
    sandbox.run("plan").ok().says("ConfigMap/kept").says("ConfigMap/dropped");
    sandbox.run("start").ok();
    assert_eq!(object(&sandbox, "configmap/kept")["data"]["word"], "two");
    sandbox.kubectl(&["get", "configmap/dropped"]).exits(1);
    sandbox.run("config diff 1 2").ok().says("ConfigMap/kept");
    sandbox.run("rollback").ok();
    assert_eq!(object(&sandbox, "configmap/kept")["data"]["word"], "one");
    object(&sandbox, "configmap/dropped");

    sandbox.write("extra/key.yaml", "{apiVersion: v1, kind: Secret, metadata: {name: key}, stringData: {a: b}}");
    sandbox.run("start").ok();
    sandbox.kubectl(&["create", "configmap", "theirs", "--from-literal=word=theirs"]).ok();
    sandbox.write("extra/b.yaml", &map("theirs", "ours"));
    sandbox.run("start").exits(1).says("is not this stack's");
    sandbox.run("down").ok();
    sandbox.kubectl(&["get", "configmap/kept"]).exits(1);
    object(&sandbox, "secret/key");
    sandbox.run("down --volumes").ok();
    sandbox.kubectl(&["get", "secret/key"]).exits(1);
    assert_eq!(object(&sandbox, "configmap/theirs")["data"]["word"], "theirs");
}

#[test]
fn an_autoscalers_count_outlasts_an_update() {
    let sandbox = sandbox(
        "services: {web: {<<: *web, environment: {WORD: one}, cpus: 0.1, octocompose: {kubernetes: {autoscale: {min: 1, max: 4}}}}}",
    );
    sandbox.run("start").ok();
    assert_eq!(object(&sandbox, "hpa/web")["spec"]["maxReplicas"], 4);
    sandbox.kubectl(&["scale", "deployment/web", "--replicas=2"]).ok();
    sandbox.edit("octo.yaml", "WORD: one", "WORD: two");
    sandbox.run("start").ok();
    assert_eq!(object(&sandbox, "deployment/web")["spec"]["replicas"], 2);
    await_answer(&sandbox, &[], "web", "web", "two");
    sandbox.run("plan --exit-code").ok();
    sandbox.run("scale web=1").exits(2).says("autoscale");

    sandbox.edit("octo.yaml", "services: {web: {", "volumes: {data: {}}\nservices: {web: {volumes: ['data:/data'], ");
    sandbox.run("config validate").exits(2).says("a second writer");
}

#[test]
fn a_namespace_that_would_refuse_the_new_pods_keeps_the_old_ones() {
    let sandbox = sandbox("volumes: {data: {}}\nservices: {db: {<<: *idle, user: nobody, volumes: ['data:/data']}}");
    let _disk = lab::Disk::for_claim(sandbox.project(), "data");
    super::create_namespace(&sandbox);
    sandbox.kubectl(&["label", "namespace", sandbox.project(), "pod-security.kubernetes.io/enforce=restricted"]).ok();
    sandbox.run("start").ok();
    let pod = inside(&sandbox, "db", "hostname");
    sandbox.edit("octo.yaml", "user: nobody", "user: root");
    sandbox.run("start").exits(2).says("would refuse its pods").says("runAsNonRoot");
    assert_eq!(inside(&sandbox, "db", "hostname"), pod);
}

#[test]
fn a_replica_that_is_down_is_replaced_before_any_sound_one() {
    let sandbox = sandbox(
        r#"
        services:
          ring:
            <<: *idle
            scale: 3
            environment: {WORD: one}
            healthcheck: {test: "test ! -e /tmp/down", interval: 1s, retries: 1}
            octocompose: {kubernetes: {kind: StatefulSet}}
        "#,
    );
    sandbox.run("start").ok();
    sandbox.kubectl(&["exec", "ring-0", "--", "touch", "/tmp/down"]).ok();
    sandbox.kubectl(&["wait", "--for=condition=Ready=false", "pod/ring-0"]).ok();
    sandbox.edit("octo.yaml", "WORD: one", "WORD: two");
    sandbox.run("start").ok();
    let ready = |pod: &serde_json::Value| {
        pod["status"]["conditions"].as_array().unwrap().iter().find(|it| it["type"] == "Ready").cloned()
    };
    let repaired = ready(&object(&sandbox, "pod/ring-0")).unwrap()["lastTransitionTime"].clone();
    for other in ["pod/ring-1", "pod/ring-2"] {
        assert!(object(&sandbox, other)["metadata"]["creationTimestamp"].as_str() >= repaired.as_str(), "{other}");
    }
    sandbox.run("plan --exit-code").ok();
}

#[test]
fn a_rendered_stack_runs_without_the_files_and_shows_only_those_that_git_has() {
    let mounts = "['./site:/site:ro', './local.conf:/local.conf:ro', './uploads:/uploads']";
    let sandbox = sandbox(&format!(
        "
        x-shared: {{environment: {{PIN: '${{PIN}}'}}}}
        secrets: {{my-pin: {{file: pin}}}}
        configs: {{login: {{content: 'pin=${{PIN}}'}}, own: {{file: own.conf}}, given: {{environment: PIN}}, key: {{file: site/key}}}}
        services: {{app: {{<<: *idle, volumes: {mounts}, configs: [login, own, given, key], secrets: [my-pin], env_file: .env, environment: {{OWN: '{{{{.service.configs.own}}}}'}}}}}}
        "
    ));
    sandbox.write(".env", "PIN=hush-pin");
    sandbox.write_bytes("pin", b"hush-pin\n");
    sandbox.write_bytes("site/empty", b"");
    sandbox.write("site/page", "hello");
    sandbox.write("site/edited", "a sample");
    sandbox.write("site/.env", "hush-variables");
    sandbox.write("site/key", "-----BEGIN PRIVATE KEY-----\nhush-key");
    octo_tests::run(sandbox.program("sh").args(["-c", "git init -q && git add site"])).ok();
    sandbox.write("site/edited", "hush-edited");
    sandbox.write("local.conf", "hush-untracked");
    sandbox.write("own.conf", "hush-config");
    sandbox.run("start").ok();
    inside(&sandbox, "app", "echo kept >/uploads/picture");
    let bare = sandbox.run("render --as stack").ok().says("hello").lacks("hush").stderr_has("local.conf that are");
    sandbox.write_bytes("bare.yaml", bare.stdout.as_bytes());
    let rendered = sandbox.run("render --as stack --reveal").ok().lacks("hush");
    sandbox.write_bytes("stack.yaml", rendered.stdout.as_bytes());
    std::fs::remove_dir_all(sandbox.path("site")).unwrap();
    std::fs::remove_file(sandbox.path("local.conf")).unwrap();

    sandbox.run("-c stack.yaml plan").ok().lacks("hello");
    sandbox.run("-c stack.yaml start").ok();
    // The Secrets stay while they are needed.
    sandbox.run("-c bare.yaml start").ok();
    sandbox.run("-c bare.yaml restart").ok();
    let read =
        r#"test -f /site/empty && echo "[$PIN]" $(cat /login) $(cat $OWN) $(cat /given) $(wc -c </run/secrets/my-pin)"#;
    assert_eq!(inside(&sandbox, "app", read), ["[hush-pin] pin=hush-pin hush-config hush-pin 9"]);
    let read =
        "for file in /site/page /site/edited /site/.env /local.conf /uploads/picture; do echo $(cat $file); done";
    assert_eq!(inside(&sandbox, "app", read), ["hello", "hush-edited", "hush-variables", "hush-untracked", "kept"]);
    sandbox.run("-c stack.yaml down --volumes").ok().says("stands for a bound folder");
    assert_eq!(super::ours(&sandbox, "pvc").len(), 1);
}

#[test]
fn a_rendered_service_that_changes_its_kind_never_has_two_writers() {
    let sandbox = sandbox("services: {db: {<<: *idle, volumes: [/data], scale: 1}}");
    render_and_apply(&sandbox);
    let write = ["exec", "deployment/db", "-c", "db", "--", "sh", "-c", "echo kept | tee /data/word"];
    eventually_eq("it has written", ["kept"], || sandbox.kubectl(&write).lines());
    sandbox.edit("octo.yaml", "scale: 1", "scale: 2");
    render_and_apply(&sandbox);
    let refusal = ["get", "pod/db-0", "-o", "jsonpath={.status.conditions[0].message}"];
    eventually("the new pod waits", || sandbox.kubectl(&refusal).stdout.contains("anti-affinity"));

    sandbox.kubectl(&["delete", "deployment/db"]).ok();
    let read = ["exec", "db-0", "-c", "db", "--", "cat", "/data/word"];
    eventually_eq("it has the data", ["kept"], || sandbox.kubectl(&read).lines());
}

#[test]
fn a_word_that_is_a_secret_by_chance_never_gets_its_next_value() {
    let variables = "{PIN: '{{.secrets.pin}}', AGAIN: '${PIN}', FOLDER: /data/busybox}";
    let own = "{init: [{tool: run, args: [echo, '${PIN}']}]}";
    let sandbox = sandbox(&format!(
        "
        secrets: {{pin: {{environment: PIN}}}}
        services: {{app: {{<<: *idle, environment: {variables}, octocompose: {own}}}}}
        "
    ));
    let render = |pin: &str, line: &str| {
        sandbox.write(".env", &format!("PIN={pin}"));
        sandbox.run(line).ok().stdout
    };
    let first = render("busybox", "render --as stack --reveal");
    let second = render("hush-hush", "render --as stack --reveal");
    let (_, old_stack) = first.rsplit_once("---\n").unwrap();
    let (new_secret, _) = second.rsplit_once("---\n").unwrap();
    sandbox.write_bytes("first.yaml", first.as_bytes());
    sandbox.write_bytes("mixed.yaml", format!("{new_secret}---\n{old_stack}").as_bytes());
    sandbox.write_bytes("second.yaml", second.as_bytes());
    sandbox.write_bytes("bare.yaml", render("hush-hush", "render --as stack").as_bytes());
    let seen = || inside(&sandbox, "app", "echo $PIN $AGAIN $FOLDER");

    sandbox.run("-c first.yaml start").ok();
    sandbox.run("-c mixed.yaml start").exits(1).stderr_has("has no key");
    assert_eq!(seen(), ["busybox busybox /data/busybox"]);
    // A change of one service brings the Secret that it reads.
    sandbox.run("-c second.yaml start app").ok();
    sandbox.run("-c bare.yaml start").ok();
    assert_eq!(seen(), ["hush-hush hush-hush /data/busybox"]);
}

#[test]
fn a_rendered_instance_has_its_own_secret_and_shows_no_secret_number() {
    let sandbox = sandbox(
        "
        octoctl: {name: blue}
        secrets: {pin: {environment: PIN}}
        services:
          app:
            <<: *idle
            environment:
              PIN: ${PIN}
        ",
    );
    sandbox.write(".env", "PIN=987654321");
    sandbox.run("render --as stack").ok().lacks("987654321").stdout_has(".blue-secrets/pin");
}

#[test]
fn a_stack_that_is_too_large_pushes_nothing() {
    // Nothing listens there, so a push would be the error.
    let sandbox =
        sandbox("octoctl: {registry: '127.0.0.1:1'}\nservices: {app: {<<: *idle, volumes: ['./site:/site:ro']}}");
    sandbox.write_bytes("site/large", &vec![b'x'; 1_500_000]);
    sandbox.run("render --as stack").exits(2).stderr_has("too large for a Secret").lacks("pushing");
}

#[test]
fn what_would_run_without_its_step_or_lose_its_volume_is_refused() {
    let sandbox = sandbox("");
    sandbox.script("migrate", "true");
    let render = |keys: &str| {
        super::write(&sandbox, "octo.yaml", &format!("services: {{db: *idle, app: {{<<: *idle, {keys}}}}}"));
        sandbox.run("render")
    };
    render("octocompose: {init: [{tool: ./migrate}]}")
        .exits(2)
        .stderr_has("can't be rendered")
        .stderr_has("octo.yaml:");
    render("octocompose: {init: [{tool: ./migrate, operators: [docker-compose]}]}").ok();
    render("octocompose: {validate: [{tool: ./migrate}]}").ok().stderr_has("can't be rendered");
    render("octocompose: {init: [{tool: run, args: [date], stops: [db]}]}").exits(2).stderr_has("can't stop db");
    render("deploy: {mode: global}, volumes: [/data]").exits(2).stderr_has("only as long as its pod");

    let image = "octocompose: {kubernetes: {image_config: {volumes: [/data]}}}";
    render(&format!("deploy: {{mode: global}}, tmpfs: [/data], {image}")).ok();
    sandbox.edit("octo.yaml", "tmpfs: [/data], ", "");
    for command in ["render", "start app"] {
        sandbox.run(command).exits(2).stderr_has("its image's volume at /data");
    }
}
