//! A publisher's charts, and the user who runs and upgrades them.

use octo_core::text::sha256;
use octo_tests::http::Server;
use octo_tests::{Backend, Relay, Sandbox};
use serde_json::json;

use super::install::shell;
use super::platform;
use super::publisher::Publisher;

#[test]
fn a_signed_chart_runs_and_each_kind_of_tampering_is_refused() {
    let (user, acme, stranger, server) =
        (Sandbox::new(Backend::BareMetal), Publisher::new(), Publisher::new(), Server::empty());
    let network = Relay::to(&format!("127.0.0.1:{}", server.port()));
    user.script("shop", r#"echo "$1 $(cat "$2") $STAMP"; exec sleep 300"#);
    shell(&user, "tar czf shop.tgz shop; rm shop");
    let archive = std::fs::read(user.path("shop.tgz")).unwrap();
    let chart = user.expand(
        r#"
        include: [{url: repos.yaml}]
        configs:
          shop: {greeting: hello}
        services:
          shop:
            command: ["{{.configs.shop.greeting}}", "{{.repos.files.motto.path}}"]
            octocompose:
              init: [{tool: stamp}]
        "#,
    );
    let repos = json!({"repos": {
        "services": {"shop": {"baremetal": {"binary": {platform(): {"url": "shop.tgz", "sha256Url": "SUMS"}}}}},
        "tools": {"stamp": {"baremetal": {"binary": {platform(): {"url": "stamp"}}}}},
        "files": {"motto": {"url": "motto", "template": true}},
    }});
    let files = [
        ("/shop.yaml", chart.into_bytes()),
        ("/repos.yaml", repos.to_string().into_bytes()),
        ("/SUMS", format!("{}  shop.tgz\n", sha256(&archive)).into_bytes()),
        ("/shop.tgz", archive),
        ("/stamp", b"#!/bin/sh\ntouch ran; echo '{\"env\": {\"STAMP\": \"stamped\"}}'\n".to_vec()),
        ("/motto", b"from {{.projectID}}".to_vec()),
    ];
    files.iter().for_each(|(path, content)| drop(acme.publish(&server, path, content)));
    server.serve("/key.asc", acme.key());
    let stack = "include: [{url: BASE/shop.yaml, key: BASE/key.asc}]\nconfigs: {shop: {greeting: moin}}";
    user.stack(&stack.replace("BASE", &format!("http://{}", network.address())));
    let refused = |complaint: &str| {
        for earlier in [user.path("octo.lock"), user.state_dir().join("cache")] {
            octo_core::files::remove(&earlier).unwrap();
        }
        assert_ne!(user.run("start").stderr_has(complaint).code, 0);
        assert!(!user.path("ran").exists());
    };

    refused("which is not trusted");
    user.run("trust all --yes").ok().says("Acme");
    for (path, content) in &files {
        server.serve(path, [content.as_slice(), b"\n"].concat());
        refused(&format!("{path} doesn't match its s"));
        server.serve(path, content.as_slice());
    }
    let (path, chart) = &files[0];
    stranger.publish(&server, path, chart);
    refused(&stranger.fingerprint);
    server.serve(
        "/shop.yaml.asc",
        acme.sign(chart, &["--faked-system-time", "20200102T000000", "--default-sig-expire", "1d"]),
    );
    refused("has expired");
    acme.publish(&server, path, format!("include: [{{url: '{}'}}]", server.serve("/unsigned.yaml", "{}")));
    refused("unsigned.yaml has no signature");
    user.write("local.yaml", "{}");
    acme.publish(&server, path, user.expand("include: [{url: 'file://@DIR@/local.yaml'}]"));
    refused("local");

    acme.publish(&server, path, chart);
    user.run("start").ok();
    user.await_log("shop", &format!("moin from {} stamped", user.project()));
    user.run("down").ok();
    network.cut();
    user.run("start").ok();

    user.run("down").ok();
    network.mend();
    acme.revoke("");
    user.run(&format!("trust add {}", server.serve("/key.asc", acme.key()))).ok();
    std::fs::remove_file(user.path("ran")).unwrap();
    refused("which is revoked");
    user.run("start --insecure").ok().stderr_has("INSECURE");
}

#[test]
fn an_upgrade_by_tags_keeps_to_its_range_and_stops_at_the_first_failure() {
    let (user, acme, server) = (Sandbox::new(Backend::BareMetal), Publisher::new(), Server::empty());
    shell(&user, "git init -q tags; git -C tags commit -q --allow-empty -m x");
    for tag in ["v1.0.0", "v1.10.0", "v1.9.0", "v2.0.0", "v3.0.0", "v3.1.0-rc.1", "v4.0.0"] {
        shell(&user, &format!("git -C tags tag {tag}"));
        let init = json!([{"tool": "run", "args": [format!("echo {tag} >>steps; test ! -e broken-{tag}")]}]);
        let app = json!({"entrypoint": ["sh", "-c"], "command": [format!("exec sleep 300 # {tag}")], "octocompose": {"init": init}});
        acme.publish(&server, &format!("/{tag}/shop.yaml"), json!({"services": {"app": app}}).to_string());
    }
    let versions = json!({"format": "git", "url": user.expand("file://@DIR@/tags")});
    let backup = json!({"command": ["sh", "-c", "echo backup >>steps; test ! -e full"], "on": ["before-upgrade"]});
    let db = json!({"command": ["sleep", "300"], "octocompose": {"actions": {"backup": backup}}});
    let include = json!({"url": server.url("/v1.0.0/shop.yaml"), "versions": versions, "version": "<4"});
    user.stack(&json!({"include": [include], "services": {"db": db}}).to_string());
    acme.be_trusted(&user);
    user.run("start").ok();

    user.run("version --check").ok().stdout_has("v3.0.0");
    user.run("upgrade --dry-run").ok().says("v1.10.0").says("v2.0.0").says("v3.0.0");

    let full = user.write("full", "");
    user.run("upgrade").exits(1).stderr_has("`backup` failed");
    assert!(!user.read("octo.lock").contains("v1.10.0"));
    std::fs::remove_file(full).unwrap();

    let broken = user.write("broken-v2.0.0", "");
    user.run("upgrade").exits(1).stderr_has("v2.0.0");
    assert!(user.read("octo.lock").contains("v1.10.0"));
    std::fs::remove_file(broken).unwrap();
    user.run("upgrade").ok();
    let steps = user.read("steps").replace('\n', " ");
    assert_eq!(steps, "v1.0.0 backup backup v1.10.0 backup v2.0.0 backup v2.0.0 backup v3.0.0 ");
    user.run("plan --exit-code").ok();
    user.run("status").ok().stdout_has("at v3.0.0");
    user.run("history").ok().stdout_has("upgrade to v1.10.0");
    assert_ne!(user.run("upgrade v4.0.0").code, 0);
}

#[test]
fn the_lock_pins_the_files_and_programs_that_a_chart_fetches() {
    let (user, acme, server) = (Sandbox::new(Backend::BareMetal), Publisher::new(), Server::empty());
    let repos = json!({
        "services": {"shop": {"baremetal": {"binary": {platform(): {"url": "shop"}}}}},
        "files": {"motto": {"url": "motto"}},
    });
    let chart = json!({"repos": repos, "services": {"shop": {"command": ["{{.repos.files.motto.path}}"]}}});
    let program = |word: &str| format!("#!/bin/sh\necho {word}; exec sleep 300");
    acme.publish(&server, "/shop", program("first"));
    acme.publish(&server, "/motto", "first");
    user.stack(&json!({"include": [{"url": acme.publish(&server, "/chart.yaml", chart.to_string())}]}).to_string());
    acme.be_trusted(&user);
    user.run("start").ok();

    for (path, first, second) in
        [("/motto", "first".to_owned(), "second".to_owned()), ("/shop", program("first"), program("second"))]
    {
        let colleague = Sandbox::new(Backend::BareMetal);
        acme.be_trusted(&colleague);
        for file in ["octo.yaml", "octo.lock"] {
            colleague.write_bytes(file, user.read(file).as_bytes());
        }
        acme.publish(&server, path, second);
        colleague.run("start").stderr_has("octo.lock pins its checksum");
        assert_eq!(colleague.processes(), []);
        acme.publish(&server, path, first);
    }
}

#[test]
fn the_lock_pins_the_commit_of_a_branch_that_a_chart_builds() {
    let (user, acme, server) = (Sandbox::new(Backend::BareMetal), Publisher::new(), Server::empty());
    let commit = |word: &str| {
        user.script("source/shop", &format!("echo {word}; exec sleep 300"));
        shell(&user, "cd source; git init -q -b main; git add .; git commit -qm next");
    };
    // A chart can't name a folder of this host, but its user's git may lead to one.
    let (repo, rule) = (server.url("/source"), user.expand("[url \"file://@DIR@/source\"]\ninsteadOf = "));
    let lead_to_folder =
        |sandbox: &Sandbox| std::fs::write(sandbox.home().join(".gitconfig"), format!("{rule}{repo}")).unwrap();
    lead_to_folder(&user);
    let source = json!({"repo": repo, "ref": "main"});
    let chart = json!({"repos": {"services": {"shop": {"baremetal": {"source": source}}}}, "services": {"shop": {}}});
    user.stack(&json!({"include": [{"url": acme.publish(&server, "/chart.yaml", chart.to_string())}]}).to_string());
    acme.be_trusted(&user);
    commit("first");
    user.run("start").ok();

    commit("second");
    let colleague = Sandbox::new(Backend::BareMetal);
    lead_to_folder(&colleague);
    acme.be_trusted(&colleague);
    for file in ["octo.yaml", "octo.lock"] {
        colleague.write_bytes(file, user.read(file).as_bytes());
    }
    colleague.run("start").ok();
    colleague.await_log("shop", "first");
    assert_eq!(colleague.read("octo.lock"), user.read("octo.lock"));
}
