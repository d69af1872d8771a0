//! The images that revisions keep, and the disk space that builds take.

use octo_tests::server::Store;
use octo_tests::{Sandbox, lab, on_both_stores, run};

use super::{IDLE, cat, inspect};

on_both_stores!(
    a_prune_leaves_what_a_rollback_needs_and_a_lost_image_stops_nothing,
    a_lost_image_is_pulled_by_its_digest,
    many_builds_leave_only_the_kept_images_and_little_in_buildx_du,
);

/// A service `app`, whose images have the label `of=PROJECT`.
fn labelled(store: Store, steps: &str) -> Sandbox {
    let sandbox = store.sandbox();
    let build = "{context: app, labels: {of: '@PROJECT@'}, network: none}";
    sandbox.stack(&format!("octoctl: {{engine: {{history: 3}}}}\nservices: {{app: {{build: {build}, {IDLE}}}}}"));
    sandbox.write("app/Dockerfile", steps);
    sandbox
}

/// Deploys a version, and gives its image's id.
fn deploy(sandbox: &Sandbox, version: &str) -> String {
    sandbox.write("app/v", version);
    sandbox.run("start").ok();
    inspect(sandbox, "app-1")["Image"].as_str().unwrap().to_owned()
}

/// The ids of the service's images, with or without a tag.
fn images(sandbox: &Sandbox) -> std::collections::BTreeSet<String> {
    let label = sandbox.expand("label=of=@PROJECT@");
    sandbox.docker(&["image", "ls", "--quiet", "--no-trunc", "--filter", &label]).ok().lines().into_iter().collect()
}

fn a_prune_leaves_what_a_rollback_needs_and_a_lost_image_stops_nothing(store: Store) {
    let sandbox = labelled(store, "FROM @BUSYBOX@\nCOPY v /v\n");
    deploy(&sandbox, "one");
    let second = deploy(&sandbox, "two");
    sandbox.run("down").ok();
    sandbox.prune_images();
    sandbox.run("start").ok();
    sandbox.run("rollback 1").ok();
    assert_eq!(cat(&sandbox, "app", "/v"), "one");

    sandbox.docker(&["image", "rm", "--force", &second]).ok();
    let before = inspect(&sandbox, "app-1")["State"].clone();
    sandbox.run("rollback").exits(1).stderr_has("no longer on the engine");
    assert_eq!(inspect(&sandbox, "app-1")["State"], before);

    // Only the image that has the service's name outlasts the stack.
    let last = deploy(&sandbox, "three");
    sandbox.run("down --volumes").ok();
    assert_eq!(images(&sandbox), [last].into());
    sandbox.docker(&["image", "ls"]).ok().lacks(&sandbox.expand("octocompose.invalid/@PROJECT@"));
}

fn a_lost_image_is_pulled_by_its_digest(store: Store) {
    let sandbox = labelled(store, "FROM @BUSYBOX@\nCOPY v /v\n");
    sandbox.edit("octo.yaml", "{build:", &format!("{{image: '{}/{}', build:", lab::registry(), sandbox.project()));
    sandbox.write("app/v", "one");
    sandbox.run("build --push").ok();
    sandbox.run("start").ok();
    let first = inspect(&sandbox, "app-1")["Image"].as_str().unwrap().to_owned();
    deploy(&sandbox, "two");
    sandbox.docker(&["image", "rm", "--force", &first]).ok();
    sandbox.run("rollback").ok();
    assert_eq!(cat(&sandbox, "app", "/v"), "one");
}

fn many_builds_leave_only_the_kept_images_and_little_in_buildx_du(store: Store) {
    let builds: usize = std::env::var("OCTO_TEST_BUILDS").map_or(10, |count| count.parse().unwrap());
    let sandbox = labelled(
        store,
        "
        FROM @BUSYBOX@ AS work
        RUN head -c 99 /dev/urandom >/tool && echo @PROJECT@-once
        COPY v /v
        RUN head -c 1000000 /dev/urandom >/blob && echo @PROJECT@-each
        FROM @BUSYBOX@
        COPY --from=work /tool /blob /v /
        ",
    );
    let buildx = |args: &[&str]| run(sandbox.program("docker-buildx").args(args).arg("--builder=default")).ok();
    sandbox.write("stranger/Dockerfile", "FROM @BUSYBOX@\nRUN echo @PROJECT@-stranger\n");
    let build_stranger = || buildx(&["build", "--network=none", "--output=type=cacheonly", "stranger"]);
    build_stranger();

    let tagged = deploy(&sandbox, "tagged by the user");
    sandbox.docker(&["tag", &tagged, &sandbox.expand("@PROJECT@-app:mine")]).ok();
    let tool = cat(&sandbox, "app", "/tool");
    let used = deploy(&sandbox, "in a container of the user's");
    sandbox.docker(&["create", "--name", &sandbox.expand("mine-@PROJECT@"), &used, "true"]).ok();
    // This build becomes no revision.
    sandbox.write("app/v", "never started");
    sandbox.run("build").ok();
    let deployed: Vec<String> = (3..builds).map(|number| deploy(&sandbox, &number.to_string())).collect();

    let kept = deployed.iter().rev().take(3).cloned().chain([tagged, used]).collect();
    assert_eq!(images(&sandbox), kept);
    let cache = buildx(&["du", "--verbose"]).stdout;
    let records = |step: &str| cache.matches(&format!("{}-{step}", sandbox.project())).count();
    println!("after {builds} builds: {} images, {} records of the changing step", kept.len(), records("each"));
    // The containerd store can't drop our records without losing the stranger's.
    let changing = if store == Store::Classic { 5 } else { builds };
    assert_eq!([records("each"), records("once"), records("stranger")], [changing, 1, 1]);
    // Running its step again would leave a second record.
    build_stranger();
    assert_eq!(buildx(&["du", "--verbose"]).stdout.matches(&sandbox.expand("@PROJECT@-stranger")).count(), 1);
    assert_eq!(cat(&sandbox, "app", "/tool"), tool);
    sandbox.run(&format!("rollback {}", builds - 3)).ok();
    assert_eq!(cat(&sandbox, "app", "/v"), (builds - 3).to_string());
}

#[test]
fn a_revision_that_cant_be_read_for_a_while_keeps_its_image() {
    let sandbox = labelled(Store::Classic, "FROM @BUSYBOX@\nCOPY v /v\n");
    deploy(&sandbox, "one");
    deploy(&sandbox, "two");
    // Runs a line among the documents of the newest bundle of revisions.
    let tamper = |line: &str| {
        let script = r#"
            bundle=$(ls -t "$0"/documents/revision.* | head -n 1); cd "$(mktemp -d -p ~)"
            tar xzf "$bundle"; eval "$1"; tar czf ../bundle ./* --transform 's|^\./||'
            touch -r "$bundle" ../bundle; mv ../bundle "$bundle""#;
        let store = octo_tests::server::stores_of(lab::DOCKER_HOST).join(sandbox.project());
        run(sandbox.program("sh").args(["-ec", script]).arg(store).arg(line)).ok();
    };
    tamper("mv revision-1 ~; echo damaged >revision-1");
    deploy(&sandbox, "three");
    tamper("mv ~/revision-1 .");
    sandbox.run("rollback 1").ok();
    assert_eq!(cat(&sandbox, "app", "/v"), "one");
}

#[test]
fn a_service_that_has_left_the_history_leaves_no_image_and_nothing_in_buildx_du() {
    let sandbox = labelled(Store::Classic, "FROM @BUSYBOX@\nRUN echo @PROJECT@-step >/v\n");
    let is_cached = || {
        let usage = run(sandbox.program("docker-buildx").args(["du", "--verbose", "--builder=default"])).ok();
        usage.stdout.contains(&sandbox.expand("@PROJECT@-step"))
    };
    sandbox.run("start").ok();
    for (round, is_kept) in [true, true, false].into_iter().enumerate() {
        let other = format!("{{image: '@BUSYBOX@', environment: {{ROUND: {round}}}, {IDLE}}}");
        sandbox.stack(&format!("octoctl: {{engine: {{history: 3}}}}\nservices: {{other: {other}}}"));
        sandbox.run("start").ok();
        assert_eq!([!images(&sandbox).is_empty(), is_cached()], [is_kept; 2], "round {round}");
    }
}

#[test]
fn cache_that_stays_for_a_strangers_sake_is_still_known_as_ours_to_buildx_on_containerd() {
    let sandbox = labelled(Store::Containerd, "FROM scratch\nCOPY v /@PROJECT@\n");
    sandbox.write("stranger/Dockerfile", "FROM scratch\nCOPY Dockerfile /@PROJECT@-stranger\n");
    run(sandbox.program("docker-buildx").args(["build", "--builder=default", "--output=type=cacheonly", "stranger"]))
        .ok();
    let warns = |number: usize| {
        sandbox.write("app/v", &number.to_string());
        sandbox.run("build").ok().stderr.contains("old build cache stay")
    };
    // Five builds are kept, and twenty must have expired.
    assert_eq!((1..=26).filter(|number| warns(*number)).collect::<Vec<_>>(), [25, 26]);
}
