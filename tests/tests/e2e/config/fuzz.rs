//! Seeded fuzzing of everything that reads a stack. `OCTO_TEST_FUZZ_CASES` makes a run longer.

#[path = "../../../../fuzz/src/lib.rs"]
mod targets;

use octo_core::operator::Granularity;
use octo_core::testing::Memory;
use octo_core::{Engine, Environment, Source, StackFile};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

#[rustfmt::skip]
const PIECES: &[&str] = &[
    " ", "\n", "\n  ", "\t", "\r", ":", ": ", "-", "- ", ",", "/", ".", "=", "#", "'", "\"", "\\", "[", "]", "{", "}", "(", ")",
    "|", ">", "&a ", "*a", "<<: ", "!reset ", "!override ", "!!", "? ", "---", "~", "%", "@", "$", "$$", "${", "${A", ":-", ":?",
    ":+", "{{", "}}", "{{-", "if ", "else", "end", "range ", "with ", "$x := ", "index ", "slice ", "printf ", "\"%9d%q\" ",
    ".configs", ".service", ".port", ".secrets.key", ".endpoints.app", " | b64enc", "toYaml ", "export ", "A", "é", "😀", "0",
    "-1", "80", "65536", "1e999", "99999999999999999999", "1-9", "/udp", "[::1]", "127.0.0.1", ":ro", "./", "../", "1h", "9g",
];

const SCALAR_KEYS: &[&str] = &[
    "ports: [@]",
    "expose: [@]",
    "volumes: [@]",
    "devices: [@]",
    "extra_hosts: [@]",
    "environment: [@]",
    "command: @",
    "restart: @",
    "stop_grace_period: @",
    "mem_limit: @",
    "cpus: @",
    "tmpfs: @",
    "user: @",
    "links: [@]",
    "pull_policy: @",
    "network_mode: @",
    "environment: {A: @}",
    "octocompose: {actions: {a: {command: a, schedule: @}}}",
    "octocompose: {health: [{tool: check-server-url, args: [@]}]}",
];

fn noise(most: usize) -> impl Strategy<Value = String> {
    prop::collection::vec(select(PIECES), 0..most).prop_map(|pieces| pieces.concat())
}

/// Loads each generated list of files, the first as the stack. What loads must also show, and render if it is valid.
fn survives(files: impl Strategy<Value = Vec<(&'static str, String)>>) {
    let cases = std::env::var("OCTO_TEST_FUZZ_CASES").map_or(1000, |cases| cases.parse().unwrap());
    let config = Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let (sandbox, loaded) = (super::sandbox(), std::cell::Cell::new(0));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let environment = Environment::from_iter([("OCTO_STATE_DIR", sandbox.state_dir().to_str().unwrap())]);
    let engine = Engine::new(environment).unwrap().with_operator(Memory::new(Granularity::Replica));
    let outcome = TestRunner::new(config).run(&files, |files| {
        files.iter().for_each(|(name, text)| std::fs::write(sandbox.path(name), text).unwrap());
        let mut source = Source::in_dir(sandbox.dir()).with_file(StackFile::Config(files[0].0.into()));
        source.operator = Some("memory".into());
        match runtime.block_on(engine.load(&source)) {
            Ok(project) => {
                loaded.set(loaded.get() + 1);
                prop_assert!(runtime.block_on(project.show(None, false)).is_ok());
                let _ = runtime.block_on(project.render(false));
            }
            Err(error) => prop_assert!(!error.to_string().is_empty()),
        }
        Ok(())
    });
    outcome.unwrap();
    assert!((cases / 100..cases).contains(&loaded.get()), "{} of {cases} inputs loaded", loaded.get());
}

fn with_key(key: &str) -> String {
    format!(
        "configs: {{a: [1, {{b: c}}]}}\nsecrets: {{key: {{generate: {{}}}}}}\nservices: {{app: {{image: a, {key}}}}}"
    )
}

#[test]
fn damaged_documents() {
    let documents = vec![
        ("octo.yaml", include_str!("../../../../examples/guestbook/octo.yaml").replace("  command:", "  image: a\n    command:")),
        ("octo.yaml", "x-a: &a {image: a, ports: ['80:80']}\nservices:\n  a: {<<: *a}\n  b:\n    extends: a\n    command: >\n      a b\n".into()),
        ("octo.toml", "[services.app]\nimage = \"a\"\nports = [80, {target = 81}]\nenvironment.A = 1.10\n".into()),
        ("octo.json", r#"{"services": {"app": {"image": "a", "volumes": ["./a:/a:ro"], "tty": true}}}"#.into()),
    ];
    let edits = prop::collection::vec((any::<Index>(), 0..4usize, noise(3)), 1..4);
    survives((select(documents), edits).prop_map(|((name, mut text), edits)| {
        for (at, length, new) in edits {
            let start = text.floor_char_boundary(at.index(text.len()));
            text.replace_range(start..text.floor_char_boundary(start + length), &new);
        }
        vec![(name, text)]
    }));
}

#[test]
fn short_forms_and_interpolation() {
    survives((select(SCALAR_KEYS), noise(7)).prop_map(|(key, value)| {
        vec![("octo.yaml", with_key(&key.replace('@', &serde_json::to_string(&value).unwrap())))]
    }));
}

#[test]
fn templates() {
    survives(prop::collection::vec(noise(4), 1..3).prop_map(|actions| {
        let template: String = actions.iter().map(|action| format!("{{{{{action}}}}}")).collect();
        vec![("octo.yaml", with_key(&format!("environment: {{A: {}}}", serde_json::to_string(&template).unwrap())))]
    }));
}

#[test]
fn env_files() {
    survives((noise(3), noise(12)).prop_map(|(name, value)| {
        vec![("octo.yaml", with_key("env_file: app.env")), ("app.env", format!("A{name}={value}"))]
    }));
}

#[test]
fn the_fuzz_targets_hold_for_their_seeds() {
    type Target = fn(&str);
    let of_text: [(&str, Target); 9] = [
        ("stack", targets::stack),
        ("template", targets::template),
        ("env_file", targets::env_file),
        ("words", targets::words),
        ("short_forms", targets::short_forms),
        ("cron", targets::cron),
        ("dockerignore", targets::dockerignore),
        ("dockerfile", targets::dockerfile),
        ("traffic", |text| targets::traffic(text.as_bytes())),
    ];
    for (name, target) in of_text {
        for seed in octo_tests::repository().join("fuzz/seeds").join(name).read_dir().unwrap() {
            target(&String::from_utf8_lossy(&std::fs::read(seed.unwrap().path()).unwrap()));
        }
    }
}
