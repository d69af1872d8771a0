//! The shapes of `shapes.toml` give an application the same on Docker and on Kubernetes.
//!
//! Those of one group are the parts of one stack, so that they share its three deploys.

use std::collections::BTreeMap;

use octo_tests::{Backend, Running, Sandbox, eventually_eq, lab};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Shape {
    name: String,
    image: Option<String>,
    #[serde(default)]
    files: BTreeMap<String, String>,
    compose: String,
    #[serde(rename = "in")]
    service: String,
    ask: String,
    sees: [String; 3],
}

/// Makes what a word stands for.
type Value = fn() -> String;

fn groups() -> BTreeMap<String, Vec<Shape>> {
    toml::from_str(include_str!("shapes.toml")).unwrap()
}

macro_rules! on_both {
    ($($group:ident),*) => {
        $(mod $group {
            #[test]
            fn docker() {
                super::runs_the_same(stringify!($group), super::Backend::Docker);
            }

            #[test]
            fn kubernetes() {
                super::runs_the_same(stringify!($group), super::Backend::Kubernetes);
            }
        })*

        #[test]
        fn every_group_is_run_and_there_are_25_shapes() {
            assert_eq!(Vec::from_iter(groups().into_keys()), [$(stringify!($group)),*]);
            assert!(groups().into_values().flatten().count() >= 25);
        }
    };
}

on_both!(data, files, network, order, restricted);

impl Shape {
    fn fill(&self, sandbox: &Sandbox, text: &str, version: u32) -> String {
        let mut text =
            sandbox.expand(text).replace("@V@", &version.to_string()).replace("@OWN@", &self.own_image(sandbox));
        while let Some((before, (script, after))) =
            text.split_once("@RUN(").and_then(|(a, b)| Some((a, b.split_once(")@")?)))
        {
            let command = serde_json::json!(["sh", "-c", format!("trap exit TERM; {script}; sleep 3000 & wait")]);
            text = format!("{before}command: {command}, labels: {{v: '{version}'}}{after}");
        }
        let words: [(&str, Value); 3] =
            [("@NGINX@", lab::web_image), ("@POSTGRES@", lab::postgres_image), ("@LARGE@", || "x".repeat(3_000_000))];
        words
            .into_iter()
            .fold(text, |text, (word, value)| if text.contains(word) { text.replace(word, &value()) } else { text })
    }

    fn own_image(&self, sandbox: &Sandbox) -> String {
        format!("{}/{}-image-{}:latest", lab::registry(), sandbox.project(), self.service.replace('_', "-"))
    }

    fn write(&self, sandbox: &Sandbox, version: u32) {
        let fill = |text: &str| self.fill(sandbox, text, version);
        for (path, text) in &self.files {
            let is_new = sandbox.read(&fill(path)) != fill(text) || text.is_empty();
            is_new.then(|| sandbox.write_bytes(&fill(path), fill(text).as_bytes()));
        }
        sandbox.write_bytes(&format!("{}.yaml", self.service), fill(&self.compose).as_bytes());
        if let Some(lines) = self.image.as_ref().filter(|lines| version == 1 || lines.contains("@V@")) {
            let base = if lines.starts_with("FROM") { "" } else { "FROM @BUSYBOX@\n" };
            push_image(&self.own_image(sandbox), &fill(&format!("{base}{lines}")));
        }
    }
}

/// Builds an image, and leaves it only in the registry.
pub fn push_image(name: &str, dockerfile: &str) {
    // With the cache, two tests would share an image, and one could remove it before the other has tagged it.
    let build = ["build", "--no-cache", "--tag", name, "-"];
    Running::with_input(lab::docker_command().args(build), dockerfile.as_bytes()).wait().ok();
    lab::docker(&["push", name]).ok();
    lab::docker(&["image", "rm", "--force", name]);
}

fn runs_the_same(group: &str, backend: Backend) {
    let shapes = &groups()[group];
    let sandbox = Sandbox::new(backend).also(Backend::Docker);
    let includes = Vec::from_iter(shapes.iter().map(|shape| format!("{}.yaml", shape.service)));
    sandbox.write("compose.yaml", &format!("include: [{}]", includes.join(", ")));
    let mut registry = String::new();
    let mut disks = vec![];
    if backend == Backend::Kubernetes {
        registry = format!("--set octoctl.registry={}", lab::registry());
        if group == "restricted" {
            disks.push(lab::Disk::for_claim(sandbox.project(), "careful"));
            sandbox.kubectl(&["create", "namespace", sandbox.project()]).ok();
            sandbox
                .kubectl(&["label", "namespace", sandbox.project(), "pod-security.kubernetes.io/enforce=restricted"])
                .ok();
        }
    }
    for (step, (version, command)) in
        [(Some(1), "start"), (Some(2), "start"), (None, "rollback")].into_iter().enumerate()
    {
        version.into_iter().for_each(|version| shapes.iter().for_each(|shape| shape.write(&sandbox, version)));
        sandbox.run(&format!("{registry} {command}")).ok();
        for shape in shapes {
            eventually_eq(&format!("{}, after step {step}", shape.name), shape.sees[step].as_str(), || {
                let printed = sandbox.run_args(&["exec", "-T", &shape.service, "sh", "-c", &shape.ask]).stdout;
                Vec::from_iter(printed.split_whitespace()).join(" ")
            });
        }
    }
}
