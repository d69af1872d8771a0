//! One function for each fuzz target. None may panic, and each asserts what must hold for any input.

// These are private to their crates, and need nothing else of them.
#[path = "../../octo-op-docker/src/image/dockerfile.rs"]
mod dockerfile;
#[path = "../../octo-plugin/src/front/sniff.rs"]
mod sniff;
#[path = "../../octo-core/src/state/unescape.rs"]
mod unescape;

use std::path::Path;
use std::str::FromStr;
use std::sync::LazyLock;

use futures::executor::block_on;
use octo_core::config::{parse_mount, parse_ports, read_env_files, split_words, to_yaml};
use octo_core::model::{ByteSize, Map, Restart, Span};
use octo_core::operator::Granularity;
use octo_core::testing::Memory;
use octo_core::{Engine, Environment, Project, Source, StackFile, Timestamp};
use serde_json::json;

/// It has no plugins, so it fetches and runs nothing. Its folders don't exist.
static ENGINE: LazyLock<Engine> = LazyLock::new(|| {
    let environment = Environment::from_iter([("OCTO_STATE_DIR", "/dev/null/state"), ("A", "a b"), ("EMPTY", "")]);
    Engine::new(environment).unwrap().with_operator(Memory::new(Granularity::Replica))
});

fn load(name: &str, text: String) -> Option<Project> {
    let mut source = Source::in_dir("/nonexistent/shop").with_file(StackFile::Text(name.into(), text));
    source.operator = Some("memory".into());
    block_on(ENGINE.load(&source)).inspect_err(|error| assert!(!error.report(false).is_empty())).ok()
}

/// YAML, TOML or a Procfile, by its first character. What loads can be validated and shown.
pub fn stack(input: &str) {
    let (name, text) = match input.split_at_checked(1) {
        Some(("T", text)) => ("octo.toml", text),
        Some(("P", text)) => ("Procfile", text),
        Some(("C", text)) => ("compose.yaml", text),
        _ => ("octo.yaml", input),
    };
    if let Some(project) = load(name, text.to_owned()) {
        let _ = project.validate();
        assert!(!to_yaml(&block_on(project.show(None, false)).unwrap()).is_empty());
    }
}

/// Variables and templates in one value.
pub fn template(input: &str) {
    let stack = json!({
        "configs": {"app": {"list": [1, "two", {"three": true}], "text": "é"}},
        "secrets": {"key": {"generate": {}}},
        "services": {"app": {"image": "app", "expose": [80], "scale": 2, "environment": {"VALUE": input}}},
    });
    if let Some(project) = load("octo.yaml", octo_core::text::json_as_yaml(stack.to_string())) {
        let value = project.stack().services["app"].variables().next().unwrap().1;
        assert!(input.contains('$') || input.contains("{{") || value == input, "{value:?}");
    }
}

/// A `.env` file.
pub fn env_file(input: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, input).unwrap();
    if let Ok(values) = read_env_files(&[file.path().to_owned()], Path::new("/"), ENGINE.environment()) {
        assert!(values.keys().all(|name| !name.contains(['=', '\0', '\n'])), "{values:?}");
    }
}

/// A command line. Its words, quoted, give themselves again.
pub fn words(input: &str) {
    if let Ok(words) = split_words(input) {
        let quoted = Vec::from_iter(words.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''"))));
        assert_eq!(split_words(&quoted.join(" ")).unwrap(), words);
    }
}

/// Ports, mounts, durations, sizes, restart policies and servers. What is stored as text reads back the same.
pub fn short_forms(input: &str) {
    fn reads_back<T: FromStr<Err: std::fmt::Debug> + ToString + PartialEq + std::fmt::Debug>(input: &str) {
        if let Ok(value) = input.parse::<T>() {
            assert_eq!(value.to_string().parse::<T>().unwrap(), value);
        }
    }
    reads_back::<Span>(input);
    reads_back::<ByteSize>(input);
    reads_back::<Restart>(input);
    if let Some(server) = octo_core::ssh::Address::parse(input) {
        assert_eq!(octo_core::ssh::Address::parse(&server.to_string()), Some(server));
    }
    let _ = parse_ports(input);
    let _ = parse_mount(input, Path::new("/shop"), ENGINE.environment());
}

/// A schedule. Its times go forward, by whole minutes.
pub fn cron(input: &str) {
    let Ok(rule) = input.parse::<octo_core::cron::Rule>() else { return };
    let mut time = Timestamp::from_second(1_700_000_001).unwrap();
    for _ in 0..3 {
        let Some(next) = rule.next_after(time) else { return };
        assert!(next > time && next.as_second() % 60 == 0, "{time}, then {next}");
        time = next;
    }
}

/// A path on the first line, and then rules. A build that skips a folder loses nothing that the rules keep.
pub fn dockerignore(input: &str) {
    let (path, rules) = input.split_once('\n').unwrap_or_default();
    let Ok(rules) = octo_core::dockerignore::Ignore::parse(rules) else { return };
    let path = path.split('/').filter(|part| !["", ".", ".."].contains(part)).collect::<std::path::PathBuf>();
    for folder in path.ancestors().skip(1).filter(|folder| rules.excludes(folder) && !rules.may_keep_under(folder)) {
        assert!(rules.excludes(&path), "{path:?} is kept, but {folder:?} is skipped");
    }
}

/// A Dockerfile.
pub fn dockerfile(input: &str) {
    let args = Map::from([("A".to_owned(), "base".to_owned())]);
    for target in [None, Some("a")] {
        dockerfile::sources(input, target, &args, Map::new());
    }
}

/// A client's first bytes, and output in which secrets are masked.
pub fn traffic(input: &[u8]) {
    sniff::is_http2_greeting(input);
    let has_line = input.trim_ascii_start().contains(&b'\n') && !input.starts_with(b"PRI * HTTP/2.0\r\n");
    for has_served_http in [false, true] {
        assert!(sniff::of_client(input, has_served_http).is_some() || !has_line, "a whole line must decide");
    }
    if let Some(plain) = unescape::unescape(input) {
        assert!(plain.origins.is_sorted() && plain.origins.len() == plain.bytes.len() + 1);
    }
}
