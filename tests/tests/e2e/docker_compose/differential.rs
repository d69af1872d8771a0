//! Each sequence in `sequences/` runs under Docker Compose and under ours, and the results must agree.
//!
//! A line `--- NAME` begins a file, and `---` alone the command lines. Those are bash, in which `dc` is the tool.
//! After each, its exit status, its output, and the project's containers, volumes and networks are compared. One that
//! ends in `# differs: TEXT` must not agree, and the manual's table of differences must have a row with that text. Under
//! ours a line must pass, unless it has `# fails`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use octo_tests::{Backend, Sandbox, free_port, lab, repository, run};
use regex_lite::{Captures, Regex};
use serde_json::Value;

use super::{Tool, shell};

const DIFFERS: &str = "# differs: ";

struct Sequence {
    files: Vec<(String, String)>,
    lines: Vec<String>,
}

fn folder() -> PathBuf {
    repository().join("tests/tests/e2e/docker_compose/sequences")
}

impl Sequence {
    fn read(name: &str) -> Self {
        let text = std::fs::read_to_string(folder().join(format!("{name}.txt"))).unwrap();
        let (files, lines) = text.split_once("\n---\n").unwrap();
        let file = |part: &str| part.split_once('\n').map(|(name, content)| (name.to_owned(), format!("{content}\n")));
        let files = files.trim_start_matches("--- ").split("\n--- ").filter_map(file).collect();
        Self { files, lines: lines.lines().filter(|line| !line.is_empty()).map(str::to_owned).collect() }
    }
}

/// What a line came to.
#[derive(PartialEq)]
struct Record {
    status: i32,
    stdout: String,
    engine: Vec<String>,
}

/// One tool's run of a sequence.
struct Side {
    sandbox: Sandbox,
    ports: [u16; 2],
    /// By name: the ids that it has stood for, in order.
    containers: BTreeMap<String, Vec<String>>,
    /// By service and path: the anonymous volumes that were mounted there.
    anonymous: BTreeMap<(String, String), Vec<String>>,
}

fn ordinal(seen: &mut Vec<String>, id: &str) -> usize {
    seen.iter().position(|known| known == id).unwrap_or_else(|| {
        seen.push(id.to_owned());
        seen.len() - 1
    })
}

impl Side {
    fn run(sequence: &Sequence, tool: Tool) -> Vec<(Record, String)> {
        let mut sandbox = Sandbox::new(Backend::Docker);
        let ports = [free_port(), free_port()];
        sandbox.set_env("PORT", ports[0].to_string());
        sandbox.set_env("PORT2", ports[1].to_string());
        sandbox.set_env("REGISTRY", lab::registry());
        sequence.files.iter().for_each(|(name, content)| drop(sandbox.write(name, content)));
        let mut side = Self { sandbox, ports, containers: BTreeMap::new(), anonymous: BTreeMap::new() };
        let record = |line: &String| {
            let outcome = shell(&side.sandbox, tool, line);
            (
                Record { status: outcome.code, stdout: side.neutral(&outcome.stdout), engine: side.engine() },
                outcome.stderr,
            )
        };
        sequence.lines.iter().map(record).collect()
    }

    /// `text` without what differs between any two runs.
    fn neutral(&self, text: &str) -> String {
        let mut text =
            text.replace(self.sandbox.dir().to_str().unwrap(), "DIR").replace(self.sandbox.project(), "PROJECT");
        for port in self.ports {
            text = text.replace(&format!(":{port}"), ":PORT");
        }
        let ids = Regex::new(r"\b([0-9a-f]{64}|[0-9a-f]{12})\b").unwrap();
        let text = ids.replace_all(&text, |id: &Captures| format!("ID{}", id[0].len()));
        let text = Regex::new(r"-run-[0-9a-zID]+").unwrap().replace_all(&text, "-run");
        Regex::new(r"(\S) +\n").unwrap().replace_all(&text, "$1\n").trim_end().to_owned()
    }

    /// What the engine has of the project. A container that was replaced has a higher number.
    fn engine(&mut self) -> Vec<String> {
        let filter = format!(r#"filters={{"label":["com.docker.compose.project={}"]}}"#, self.sandbox.project());
        let mut curl = std::process::Command::new("curl");
        curl.args(["-sG", "--unix-socket", "/var/run/docker.sock", "-d", "all=1", "--data-urlencode", &filter]);
        let answers =
            run(curl.args(["containers/json", "networks", "volumes"].map(|path| format!("http://docker/{path}")))).ok();
        let answers =
            Vec::from_iter(serde_json::Deserializer::from_str(&answers.stdout).into_iter::<Value>().flatten());
        let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
        let mut containers = items(&answers[0]);
        containers.sort_by_key(|container| container["Names"][0].to_string());
        let mut facts = Vec::from_iter(containers.iter().map(|container| self.describe(container)));
        facts.extend(
            items(&answers[1]).iter().map(|network| format!("network {} {}", network["Name"], network["Internal"])),
        );
        facts.extend(items(&answers[2]["Volumes"]).iter().map(|volume| format!("volume {}", volume["Name"])));
        for ((service, path), volumes) in &self.anonymous {
            let kept = volumes.iter().map(|name| PathBuf::from("/var/lib/docker/volumes").join(name).exists());
            facts.push(format!("anonymous volumes of {service} at {path}: {:?}", Vec::from_iter(kept)));
        }
        facts.sort();
        facts.iter().map(|fact| self.neutral(fact)).collect()
    }

    fn describe(&mut self, container: &Value) -> String {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let name = text(&container["Names"][0]);
        let number = ordinal(self.containers.entry(name.clone()).or_default(), &text(&container["Id"]));
        let service = text(&container["Labels"]["com.docker.compose.service"]);
        let mut details = vec![];
        // Secrets are copied, and not bound. The lines that read them compare what they hold.
        let is_secret = |mount: &&Value| text(&mount["Destination"]).starts_with("/run/secrets/");
        for mount in container["Mounts"].as_array().unwrap().iter().filter(|mount| !is_secret(mount)) {
            let path = text(&mount["Destination"]);
            let source = match mount["Name"].as_str() {
                Some(volume) if volume.len() == 64 => {
                    ordinal(self.anonymous.entry((service.clone(), path.clone())).or_default(), volume).to_string()
                }
                Some(volume) => volume.to_owned(),
                None => text(&mount["Source"]),
            };
            details.push(format!("{source}:{path}:{}", mount["RW"]));
        }
        let published =
            container["Ports"].as_array().into_iter().flatten().filter(|port| port["PublicPort"].is_number());
        details.extend(published.map(|port| format!("{}->{}/{}", port["IP"], port["PrivatePort"], port["Type"])));
        details.extend(container["NetworkSettings"]["Networks"].as_object().unwrap().keys().cloned());
        details.sort();
        let status = text(&container["Status"]);
        let exit = status.strip_prefix("Exited ").and_then(|rest| rest.split(' ').next()).unwrap_or_default();
        format!("{name} #{number} {} {exit} {} {details:?}", container["State"], container["Command"])
    }
}

impl Drop for Side {
    /// Both tools leave anonymous volumes behind, which nothing but these notes ties to the project.
    fn drop(&mut self) {
        let containers = self.sandbox.containers();
        run(lab::docker_command().args(["rm", "--force"]).args(containers).args(self.containers.values().flatten()));
        run(lab::docker_command().args(["volume", "rm", "--force"]).args(self.anonymous.values().flatten()));
    }
}

fn compare(name: &str) {
    let sequence = Sequence::read(name);
    let (theirs, ours) = std::thread::scope(|scope| {
        let theirs = scope.spawn(|| Side::run(&sequence, Tool::Theirs));
        let ours = Side::run(&sequence, Tool::Ours);
        (theirs.join().unwrap(), ours)
    });
    let mut faults = vec![];
    for (line, ((theirs, their_errors), (ours, our_errors))) in sequence.lines.iter().zip(theirs.iter().zip(&ours)) {
        // A line that neither can parse or find would agree too, and a crash of ours would differ.
        if (theirs == ours) != line.contains(DIFFERS) && (ours.status == 0) != line.contains("# fails") {
            continue;
        }
        let told = |own: &Record, other: &Record, errors: &str| {
            let facts = Vec::from_iter(own.engine.iter().filter(|fact| !other.engine.contains(fact)));
            let stdout = if own.stdout == other.stdout { "" } else { &own.stdout };
            format!("status {}, {facts:#?}\n{stdout}\n{}", own.status, errors.trim_end())
        };
        faults.push(format!(
            "$ {line}\nCompose: {}\nours: {}",
            told(theirs, ours, their_errors),
            told(ours, theirs, our_errors)
        ));
    }
    assert!(
        faults.is_empty(),
        "{} lines are not as expected; the first:\n\n{}",
        faults.len(),
        faults[..faults.len().min(4)].join("\n\n")
    );
}

macro_rules! sequences {
    ($($name:ident),* $(,)?) => {
        const SEQUENCES: &[&str] = &[$(stringify!($name)),*];
        $(#[test]
        fn $name() {
            compare(stringify!($name));
        })*
    };
}

sequences!(
    everyday,
    edits,
    pipeline,
    one_offs,
    listings,
    config,
    images,
    files,
    mounts,
    profiles,
    progress,
    differences
);

#[test]
fn there_are_enough_lines_and_each_difference_is_in_the_manual() {
    assert_eq!(folder().read_dir().unwrap().count(), SEQUENCES.len());
    let lines = Vec::from_iter(SEQUENCES.iter().flat_map(|name| Sequence::read(name).lines));
    assert!(lines.iter().filter(|line| line.contains("dc ") && !line.contains(DIFFERS)).count() >= 200);
    let manual = std::fs::read_to_string(repository().join("docs/compose.md")).unwrap();
    for (_, difference) in lines.iter().filter_map(|line| line.split_once(DIFFERS)) {
        assert!(
            manual.lines().any(|row| row.starts_with('|') && row.contains(difference)),
            "the manual lacks: {difference}"
        );
    }
}
