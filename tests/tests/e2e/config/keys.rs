//! The table of Compose's keys in the manual is what the operators say of a sample of each.

use std::collections::BTreeSet;

use octo_tests::repository;

const OPERATORS: [&str; 4] = [
    "--operator baremetal",
    "--operator baremetal --set octoctl.supervisor=systemd",
    "--operator docker-compose",
    "--operator kubernetes",
];
/// These are the loader's or our own, and the same for every operator.
const NOT_LISTED: [&str; 9] =
    ["octocompose", "replicas", "enabled", "disabled", "depends", "extends", "env_file", "label_file", "profiles"];

#[test]
fn the_table_of_keys_is_what_the_operators_say() {
    let sandbox = super::sandbox();
    let samples: Vec<(&str, &str)> =
        include_str!("keys.txt").lines().map(|line| line.split_once(": ").unwrap()).collect();
    let sampled = samples.iter().map(|(key, _)| key.split(['.', ' ']).next().unwrap());
    let schema = sandbox.run_bare("config schema").ok().json();
    let known = schema["$defs"]["service"]["properties"].as_object().unwrap().keys().map(String::as_str);
    assert_eq!(BTreeSet::from_iter(sampled.chain(NOT_LISTED).chain(["x-octocompose"])), BTreeSet::from_iter(known));

    let row = |(label, value): &(&str, &str)| {
        let (path, form) = label.split_once(' ').unwrap_or((label, ""));
        let nested = path.rsplit('.').fold(value.to_string(), |inner, key| format!("{{{key}: {inner}}}"));
        sandbox.stack(&format!(
            "x-base: &base {{image: 'app:1', command: [app]}}\nservices: {{other: *base, app: {{<<: [{nested}, *base]}}}}\n\
             volumes: {{data: }}\nnetworks: {{back: }}\nconfigs: {{motd: {{content: hi}}}}\nsecrets: {{key: {{generate: {{}}}}}}\n"
        ));
        let verdicts = OPERATORS.map(|operator| {
            sandbox.run_bare(&format!("{operator} config show")).ok();
            let said = sandbox.run_bare(&format!("{operator} config validate"));
            // These depend on who runs the test, and where.
            let is_about_host = ["can make no cgroup", "a user's manager"].iter().any(|it| said.stderr.contains(it));
            match (said.code, said.stderr.contains("warning") && !is_about_host) {
                (0, false) => "yes",
                (0, true) => "warning",
                _ => said.exits(2).stderr.contains("app").then_some("error").unwrap(),
            }
        });
        format!("| {} | {} |\n", format!("`{path}` {form}").trim_end(), verdicts.join(" | "))
    };
    let table: String = samples.iter().map(row).collect();
    let page = std::fs::read_to_string(repository().join("docs/compose-keys.md")).unwrap();
    assert!(page.ends_with(&format!("---|\n{table}")), "docs/compose-keys.md must end with these rows:\n{table}");
}
