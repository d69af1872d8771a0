use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use octo_tests::controller::Installed;
use octo_tests::{eventually, eventually_eq, spawn};

use super::{assert_has, await_event, await_inside, await_reason, condition, parts, stack, wait};

#[test]
fn a_stack_is_applied_edited_rolled_back_and_repaired() {
    let installed = Installed::new(1, "");
    let (sandbox, name) = (&installed.sandbox, installed.sandbox.project());
    let (object, kubectl) =
        (&format!("stack/{name}"), |line: &str| sandbox.kubectl(&line.split(' ').collect::<Vec<_>>()).ok());
    let apply = |web: &str| {
        let spec = r#"
            octoctl: {operator: kubernetes}
            services:
              db: {<<: *idle, expose: [5432], ulimits: {nofile: 100}}
              migrate: {image: "@BUSYBOX@", command: ["true"], depends_on: [db]}
              web: {<<: *idle, depends_on: {migrate: {condition: service_completed_successfully}}, WEB}
        "#;
        installed.apply(&stack(name, &spec.replace("WEB", web))).ok();
    };
    apply("environment: {WORD: one}");
    wait(&installed, "condition=Ready", object);
    let ready = installed.get(object);
    assert_eq!((&ready["status"]["observedGeneration"], &ready["status"]["revision"]), (&1.into(), &1.into()));
    let warnings = ready["status"]["warnings"].to_string();
    assert_has(&warnings, "spec.services.db.ulimits: ");
    assert_has(&warnings, "spec.services.db.image: the controller reads no image");
    let table = kubectl("get stacks").stdout;
    let words: Vec<&str> = table.split_whitespace().take(11).collect();
    assert_eq!(words, ["NAME", "READY", "REASON", "SERVICES", "REVISION", "AGE", name, "True", "Ready", "3/3", "1"]);
    for part in ["deployment/web", "service/db", "job/migrate"] {
        assert_eq!(installed.get(part)["metadata"]["ownerReferences"][0]["uid"], ready["metadata"]["uid"], "{part}");
    }
    await_event(&installed, "Updated", "revision 1 is ready");

    apply("environment: {WORD: two}");
    wait(&installed, "condition=Ready", object);
    assert_eq!(installed.get(object)["status"]["revision"], 2);
    await_inside(&installed, "web", "echo $WORD", "two");
    assert_eq!(installed.get("deployment/db")["metadata"]["generation"], 1);

    let crash = r#"entrypoint: [sh, -c, "echo no luck; exit 3"], healthcheck: {test: [CMD, "false"]}"#;
    apply(&format!("environment: {{WORD: three}}, {crash}"));
    assert_has(&await_reason(&installed, name, "RolledBack"), "revision 3 failed, and was rolled back to revision 2");
    wait(&installed, "condition=Available", object);
    assert_eq!(condition(&installed.get(object), "Stalled")["status"], "True");
    await_inside(&installed, "web", "echo $WORD", "two");
    await_event(&installed, "RolledBack", "revision 2 runs again");

    // The revision that runs is looked after, though the spec is another.
    kubectl("delete service db");
    await_event(&installed, "Repaired", "db");
    assert!(parts(&installed, "services").contains(&"service/db".to_owned()));
    kubectl("set env deployment/web WORD=by-hand");
    await_event(&installed, "Drifted", "kubectl-set");
    await_event(&installed, "Repaired", "web");
    await_inside(&installed, "web", "echo $WORD", "two");

    // octoctl sees the same history, in which the failed spec was tried once, until another try is asked for.
    sandbox.stack("services: {web: {image: unused}}");
    let revisions = || sandbox.run("history --json").ok().json()["revisions"].as_array().unwrap().len();
    assert_eq!(revisions(), 3);
    kubectl(&format!("annotate {object} octocompose.dev/retry=now"));
    wait(&installed, "jsonpath={.status.observedRetry}=now", object);
    assert_has(&await_reason(&installed, name, "RolledBack"), "revision 4 failed");

    apply("imagee: x");
    assert_has(&await_reason(&installed, name, "Invalid"), "spec.services.web.imagee: ");
    kubectl("delete deployment web");
    eventually("web is back", || parts(&installed, "deployments").len() == 2);

    apply("environment: {WORD: two}");
    wait(&installed, "condition=Ready", object);
    assert_eq!((&installed.get(object)["status"]["revision"], revisions()), (&2.into(), 4));
}

#[test]
fn another_replica_finishes_the_update_of_a_leader_that_dies() {
    let installed = Installed::new(2, "");
    let apply = |word: &str| {
        // The second version is ready only once the test says so.
        let spec = r#"
            octoctl: {engine: {timeout: 10m}}
            services:
              db:
                <<: *idle
                environment: {WORD: VERSION}
                healthcheck: {test: "[ $$WORD = one -o -e /tmp/go ]", interval: 1s, timeout: 1m, retries: 600}
              web: {<<: *idle, environment: {WORD: VERSION}, depends_on: {db: {condition: service_healthy}}}
        "#;
        installed.apply(&stack("shop", &spec.replace("VERSION", word))).ok();
    };
    apply("one");
    wait(&installed, "condition=Ready", "stack/shop");
    installed.at_home(&["rollout", "status", "--timeout=180s", "deployment/octocompose-controller"]).ok();
    apply("two");
    eventually_eq("db is being updated", 2, || installed.get("deployment/db")["metadata"]["generation"].clone());

    let dead = installed.leader();
    kill(Pid::from_raw(installed.process_of(&dead).cast_signed()), Signal::SIGKILL).unwrap();
    installed.at_home(&["delete", "pod", &dead, "--wait=false"]).ok();
    eventually("another pod leads", || installed.leader() != dead);
    assert_eq!(await_reason(&installed, "shop", "Applying"), "the spec is being applied");
    assert_eq!(installed.get("deployment/web")["metadata"]["generation"], 1);

    eventually("the new db is told to go", || {
        let pods = installed.sandbox.kubectl(&["get", "pods", "-l", "app.kubernetes.io/name=db", "-o", "name"]).ok();
        let script = "touch /tmp/go; echo $WORD";
        pods.lines()
            .iter()
            .any(|pod| installed.sandbox.kubectl(&["exec", pod, "--", "sh", "-c", script]).stdout == "two\n")
    });
    wait(&installed, "condition=Ready", "stack/shop");
    assert_eq!(installed.get("stack/shop")["status"]["revision"], 2);
    await_inside(&installed, "web", "echo $WORD", "two");
}

#[test]
fn deletion_keeps_volumes_and_their_secrets() {
    // With a ClusterRole, as it is installed by default.
    let installed = Installed::with_flags(1, "--selector=test=@PROJECT@");
    let spec = r#"
        secrets: {password: {generate: {length: 16}}}
        services:
          db: {<<: *idle, volumes: ["data:/data"], environment: {PASSWORD: "{{.secrets.password}}"}}
        volumes: {data: {}}
    "#;
    let unlabelled = stack("other", "services: {web: *idle}").replace("test: ", "another: ");
    installed.apply(&(unlabelled + &stack("shop", spec))).ok();
    wait(&installed, "condition=Ready", "stack/shop");
    await_inside(&installed, "db", "echo $PASSWORD >/data/kept; wc -c </data/kept", "17");

    // Not even a spec that no longer loads holds the deletion up.
    installed.apply(&stack("shop", "services: 7")).ok();
    await_reason(&installed, "shop", "Invalid");
    installed.sandbox.kubectl(&["delete", "stack/shop", "--timeout=180s"]).ok();
    let kinds = "deployments,services,secrets,persistentvolumeclaims";
    assert_eq!(parts(&installed, kinds), ["persistentvolumeclaim/data"]);
    assert!(installed.get("pvc/data")["metadata"]["ownerReferences"].is_null());
    await_event(&installed, "Removed", "volumes and their secrets stay");

    installed.apply(&stack("shop", spec)).ok();
    wait(&installed, "condition=Ready", "stack/shop");
    await_inside(&installed, "db", "[ $PASSWORD = $(cat /data/kept) ] && echo same", "same");

    installed.sandbox.kubectl(&["delete", "stack/shop", "--cascade=orphan", "--timeout=180s"]).ok();
    assert_eq!(installed.get("deployment/db")["spec"]["replicas"], 1);
    let other = installed.get("stack/other");
    assert!(other["status"].is_null() && other["metadata"]["finalizers"].is_null(), "{other}");
}

#[test]
fn outside_the_cluster_it_starts_a_stack_once_what_it_lacked_is_there() {
    let installed = Installed::new(0, "");
    let (sandbox, home) = (&installed.sandbox, &installed.home);
    let flags = ["controller", "run", "--namespace", home, "--watch", sandbox.project()];
    let mut controller = spawn(sandbox.bare_command().env("WORD", "of-the-controller").args(flags));
    let spec = r#"
        octoctl: {name: one}
        secrets: {key: {external: true}}
        services: {web: {<<: *idle, secrets: [key], environment: {WORD: "${WORD:-unset}"}}}
    "#;
    installed.apply(&stack("shop", spec)).ok();
    assert_has(&await_reason(&installed, "shop", "Failed"), "the external Secret key is not in the namespace");
    sandbox.kubectl(&["create", "secret", "generic", "key", "--from-literal=key=opens"]).ok();
    wait(&installed, "condition=Ready", "stack/shop");
    await_inside(&installed, "one-web", "echo $WORD $(cat /run/secrets/key)", "unset opens");
    installed.apply(&stack("shop", &spec.replace("one", "two"))).exits(1).stderr_has("octoctl.name can't change");

    controller.signal(Signal::SIGTERM);
    controller.wait().ok().stderr_has("/shop: Updated: ").stderr_has("no longer leading");
    assert_eq!(installed.at_home(&["get", "leases", "-o", "jsonpath={..holderIdentity}"]).ok().stdout, "");
    assert_eq!(installed.get("deployment/one-web")["spec"]["replicas"], 1);
}

#[test]
fn a_service_gets_the_port_that_another_names_later() {
    let installed = Installed::new(1, "");
    let apply = |url: &str| {
        let spec =
            format!("services: {{db: {{<<: *idle, expose: [80]}}, web: {{<<: *idle, environment: {{URL: '{url}'}}}}}}");
        installed.apply(&stack("shop", &spec)).ok();
        await_reason(&installed, "shop", "Ready");
    };
    apply("db:80");
    apply("db:81");
    let ports = installed.sandbox.kubectl(&["get", "service/db", "-o", "jsonpath={.spec.ports[*].port}"]).ok();
    assert_eq!(ports.stdout, "80 81");
}

#[test]
fn the_status_follows_the_services_through_a_change() {
    let installed = Installed::new(1, "");
    installed.apply(&stack("shop", "services: {web: {<<: *idle}}")).ok();
    await_reason(&installed, "shop", "Ready");
    let step = "{tool: run, args: [sh, -c, 'trap exit TERM; sleep 3000 & wait'], stops: [web]}";
    installed.apply(&stack("shop", &format!("services: {{web: {{<<: *idle, octocompose: {{init: [{step}]}}}}}}"))).ok();
    wait(&installed, "condition=Available=False", "stack/shop");
    assert_eq!(condition(&installed.get("stack/shop"), "Ready")["reason"], "Applying");
}

#[test]
fn a_secret_of_the_namespace_is_masked_and_a_later_leader_removes_the_stack() {
    let installed = Installed::new(1, "");
    installed
        .sandbox
        .kubectl(&[
            "create",
            "secret",
            "generic",
            "login",
            "--from-literal=pin=hush-hush",
            "--from-literal=key=mum-word",
        ])
        .ok();
    let spec = r#"
        secrets: {pin: {external: true, name: login/pin}, unnamed: {kubernetes: login/key}}
        services:
          web:
            image: "@BUSYBOX@"
            secrets: [pin]
            command: [sh, -c, "echo wrong $$(cat /run/secrets/pin) mum-$$0; exit 1", word]
            # Else a busy node may report the exit only after the service has counted as ready.
            healthcheck: {test: [CMD, "false"]}
    "#;
    installed.apply(&stack("shop", spec)).ok();
    assert_has(&await_reason(&installed, "shop", "Failed"), "wrong <secret> <secret>");

    let scale =
        |count: &str| installed.at_home(&["scale", "deployment/octocompose-controller", "--replicas", count]).ok();
    scale("0");
    eventually("the leader has ended", || installed.at_home(&["get", "pods", "-o", "name"]).ok().lines().is_empty());
    installed.sandbox.kubectl(&["delete", "--wait=false", "stack/shop"]).ok();
    scale("1");
    await_event(&installed, "Removed", "volumes");
}

#[test]
fn a_rendered_stacks_new_secret_is_rolled_out_and_a_bad_one_rolled_back() {
    let installed = Installed::new(1, "");
    let sandbox = &installed.sandbox;
    sandbox.stack(
        r#"
        secrets: {pin: {file: pin}}
        services:
          db:
            image: "@BUSYBOX@"
            command: [sh, -c, 'echo "got $$PIN"; [ $${PIN#*-} != bad ] || exit 1; trap exit TERM; sleep 3000 & wait']
            environment: {PIN: "{{.secrets.pin}}"}
            volumes: [/data]
            octocompose:
              actions: {tell: {command: [sh, -c, 'echo $$OCTO_SECRET_NEW >>/data/told'], on: [rotate]}}
        "#,
    );
    let apply = |pin: &str| {
        sandbox.write("pin", pin);
        installed.apply(&sandbox.run("render --as stack --reveal").ok().stdout).ok();
    };
    apply("hush-one\n");
    await_reason(&installed, sandbox.project(), "Ready");
    apply("hush-two\n");
    await_event(&installed, "Updated", "revision 2 is ready");
    await_inside(&installed, "db", "echo $PIN $(cat /data/told)", "hush-two hush-two");

    apply("hush-bad\n");
    assert_has(&await_reason(&installed, sandbox.project(), "RolledBack"), "got <secret>");
    await_inside(&installed, "db", "echo $PIN $(tail -n 1 /data/told)", "hush-two hush-two");
    assert_eq!(installed.get(&format!("stack/{}", sandbox.project()))["metadata"]["generation"], 1);
}
