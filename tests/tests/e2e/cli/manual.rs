use octo_tests::{eventually_eq, http, in_own_network, octoctl, repository, run};

use super::sandbox;

#[test]
fn the_reference_in_the_docs_is_the_help_text() {
    let reference = sandbox("").run_bare("reference").ok().stdout;
    let page = std::fs::read_to_string(repository().join("docs/cli.md")).unwrap();
    let (_, in_page) = page.split_once("\n## Reference\n").unwrap();
    assert!(reference.contains("### octoctl config show") && !reference.contains("### octoctl agent"));
    assert!(in_page == reference, "replace what follows `## Reference` in docs/cli.md with `octoctl reference`");
}

#[test]
fn completions_pages_schema_and_version_need_no_stack_or_home() {
    let sandbox = sandbox("broken: [");
    let alone = |line: &str| run(sandbox.bare_command().env_clear().args(line.split(' '))).ok();
    for shell in ["zsh", "fish"] {
        alone(&format!("completions {shell}")).stdout_has("no-rollback");
    }
    sandbox.write_bytes("complete", alone("completions bash").stdout.as_bytes());
    let tab = ". ./complete; COMP_WORDS=(octoctl s) COMP_CWORD=1; _octoctl octoctl s octoctl; echo ${COMPREPLY[@]}";
    run(sandbox.program("bash").args(["-c", tab])).ok().stdout_has("start").stdout_has("secrets").lacks("shutdown");

    alone("man pages");
    assert!(sandbox.read("pages/octoctl-config-show.1").contains("reveal"));
    assert!(sandbox.path("pages/octoctl.1").exists() && !sandbox.path("pages/octoctl-agent.1").exists());
    assert!(alone("config schema").json()["properties"]["services"].is_object());
    assert_eq!(alone("version --json").json()["version"], env!("CARGO_PKG_VERSION"));
}

#[test]
fn the_readmes_sample_runs_as_printed_on_debian() {
    let Some(sandbox) = in_own_network() else { return };
    let readme = std::fs::read_to_string(repository().join("README.md")).unwrap();
    let block = |fence: &str| readme.split_once(fence).unwrap().1.split_once("```").unwrap().0;
    sandbox.write("octo.yaml", block("```yaml\n"));
    let path = format!("{}:{}", octoctl().parent().unwrap().display(), std::env::var("PATH").unwrap());
    for line in block("```sh\n").lines() {
        run(sandbox.program("sh").env("PATH", &path).args(["-c", line])).ok().lacks("warning");
        if line.contains("octoctl start") {
            http::await_body("127.0.0.1:8080", "/", "Directory listing");
            let password = sandbox.run_bare("secrets get password").ok().stdout;
            run(sandbox.program("redis-cli").env("REDISCLI_AUTH", &password).args(["-p", "6380", "ping"]))
                .stdout_has("PONG")
                .lacks("AUTH");
        }
    }
    eventually_eq("nothing is left", vec![], || sandbox.processes());
}
