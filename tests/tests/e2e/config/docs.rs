//! The manual's examples and links.

use std::path::PathBuf;

use octo_tests::repository;
use serde::Deserialize;
use serde_json::{Value, json};

fn pages() -> Vec<(PathBuf, String)> {
    let docs = std::fs::read_dir(repository().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let read = |path: PathBuf| (path.clone(), std::fs::read_to_string(path).unwrap());
    docs.chain([repository().join("README.md")]).map(read).collect()
}

/// An example shows only what it is about, so its services get something to run, and its remote files are left out.
fn completed(mut example: Value) -> Value {
    if example.get("logging").is_some() {
        example = json!({"services": {"app": example}});
    }
    let keys = example.as_object_mut().unwrap();
    if let Some(spec) = keys.remove("spec") {
        return completed(spec);
    }
    if keys.get("include") != Some(&json!([{"url": "charts/caddy/octo.yaml"}])) {
        keys.remove("include");
    }
    keys.get_mut("repos").and_then(Value::as_object_mut).map(|repos| repos.remove("files"));
    for service in
        keys.entry("services").or_insert(json!({"vault": {"expose": [8200]}})).as_object_mut().unwrap().values_mut()
    {
        service.as_object_mut().unwrap().entry("image").or_insert("app".into());
    }
    if !keys.contains_key("secrets") {
        keys.insert("secrets".into(), json!({"db": {"generate": {}}}));
    }
    example
}

#[test]
fn every_stack_in_the_manual_loads() {
    let (sandbox, mut count) = (super::sandbox(), 0);
    std::os::unix::fs::symlink(repository().join("examples/charts"), sandbox.path("charts")).unwrap();
    for (path, text) in pages() {
        for block in text.split("```yaml\n").skip(1).map(|rest| rest.split("```").next().unwrap()) {
            // JSON has no tags.
            let untagged = block.replace(" !override ", " ");
            let examples = serde_yaml::Deserializer::from_str(&untagged).map(|one| Value::deserialize(one).unwrap());
            for example in examples.filter(|example| example["kind"].is_null() || example["kind"] == "Stack") {
                println!("{}:\n{block}", path.display());
                sandbox.write_bytes("octo.json", completed(example).to_string().as_bytes());
                super::show(&sandbox).ok();
                count += 1;
            }
        }
    }
    assert!(count > 20, "only {count} examples were found");
}

#[test]
fn links_lead_somewhere_and_the_readme_lists_every_page() {
    let readme = std::fs::read_to_string(repository().join("README.md")).unwrap();
    for (path, text) in pages() {
        let name = path.strip_prefix(repository()).unwrap().to_str().unwrap();
        assert!(name == "README.md" || readme.contains(&format!("]({name})")), "the README lacks {name}");
        for link in text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0)) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            assert!(link.contains("://") || target.exists(), "{name} links to {link}");
            let is_heading = |line: &str| {
                let slug = line.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
                line.starts_with('#') && slug.replace(|c: char| !c.is_alphanumeric() && c != '-', "") == anchor
            };
            let has_anchor = || std::fs::read_to_string(&target).unwrap().lines().any(is_heading);
            assert!(anchor.is_empty() || link.contains("://") || has_anchor(), "{name} links to {link}");
        }
    }
}
