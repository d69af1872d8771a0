//! Input past each stated limit is refused, within 200 MB of data.

use octo_tests::{Outcome, Sandbox, octoctl, run};

use super::sandbox;

#[track_caller]
fn validate(sandbox: &Sandbox) -> Outcome {
    run(sandbox.program("sh").args(["-c", r#"ulimit -d 200000 && exec "$0" config validate"#]).arg(octoctl()))
}

#[track_caller]
fn refused(file: &str, text: &str, cause: &str) {
    let sandbox = sandbox();
    sandbox.write_bytes(file, text.as_bytes());
    validate(&sandbox).exits(2).stderr_has(cause);
}

fn lines(count: usize, line: impl Fn(usize) -> String) -> String {
    (0..count).map(|n| line(n) + "\n").collect()
}

#[test]
fn a_large_file_or_an_endless_one() {
    refused("octo.yaml", &"# filler\n".repeat(2_000_000), "larger than 16 MiB");
    refused("octo.yaml", "services: {app: {image: a, env_file: /dev/zero}}", "larger than 16 MiB");
}

#[test]
fn deep_nesting_in_each_syntax() {
    let nested = |open: &str, close: &str| format!("{}{}", open.repeat(100_000), close.repeat(100_000));
    refused("octo.yaml", &format!("x-deep: {}", nested("[", "]")), "nested");
    refused("octo.yaml", &lines(200, |n| format!("{}x-a:", " ".repeat(n))), "nested");
    refused("octo.json", &format!(r#"{{"x-deep": {}}}"#, nested("[", "]")), "nested");
    refused("octo.toml", &format!("x-deep = {}", nested("[", "]")), "nested");
    refused("octo.yaml", &format!("name: '{}'", nested("${A:-", "}")), "nested");
    let image = |template: String| format!("services: {{app: {{image: '{template}'}}}}");
    refused("octo.yaml", &image(nested("{{if 1}}", "{{end}}")), "octo.yaml:1");
    refused("octo.yaml", &image(format!("{{{{{}}}}}", nested("(", ")"))), "octo.yaml:1");
}

#[test]
fn too_many_services_replicas_or_files() {
    let services = lines(10_001, |n| format!("  s{n}: {{image: a}}"));
    refused("octo.yaml", &format!("services:\n{services}"), "more than 10,000 services");
    refused("octo.yaml", "services: {app: {image: a, scale: 4000000000}}", "10000");
    let wide = lines(3, |n| format!("  s{n}: {{image: a, scale: 10000}}"));
    refused("octo.yaml", &format!("services:\n{wide}"), "20,000");
    let sandbox = sandbox();
    sandbox.stack(&format!("include:\n{}", lines(1001, |n| format!("  - url: ./{n}.yaml"))));
    for n in 0..1001 {
        std::fs::write(sandbox.path(&format!("{n}.yaml")), "{}").unwrap();
    }
    validate(&sandbox).exits(2).stderr_has("1,000");
}

#[test]
fn aliases_variables_and_templates_that_multiply() {
    let aliases = lines(30, |n| format!("x-{}: &a{} [*a{n}, *a{n}, *a{n}]", n + 1, n + 1));
    refused("octo.yaml", &format!("x-0: &a0 [ha]\n{aliases}"), "too much");

    let doubling = lines(60, |n| format!("  v{}: '{{{{.configs.v{n}}}}}{{{{.configs.v{n}}}}}'", n + 1));
    let user = "services: {app: {image: '{{.configs.v60}}'}}";
    refused("octo.yaml", &format!("configs:\n  v0: ha\n{doubling}{user}"), "octo.yaml:");
    let ranges = format!("{}{}", "{{range 1000}}".repeat(4), "{{end}}".repeat(4));
    refused("octo.yaml", &format!("services: {{app: {{image: '{ranges}'}}}}"), "too many steps");
    let recursion = r#"{{define "a"}}{{template "a"}}{{end}}{{template "a"}}"#;
    refused("octo.yaml", &format!("services: {{app: {{image: '{recursion}'}}}}"), "octo.yaml:1");

    let sandbox = sandbox();
    sandbox.stack("services: {app: {image: a}}");
    sandbox.write(".env", &format!("V0=ha\n{}", lines(60, |n| format!("V{}=${{V{n}}}${{V{n}}}", n + 1))));
    validate(&sandbox).exits(2).stderr_has("too much");
}
