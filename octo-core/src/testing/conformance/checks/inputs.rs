//! What a unit is given: arguments, variables, a folder and files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;

use super::super::bench::{Bench, IDLE, set};
use super::super::project::CALLERS_VARIABLE;
use super::{Checked, skip};
use crate::files::Scratch;
use crate::operator::{Role, UnitFile};
use crate::{Environment, files, text};

/// What a shell or a login sets by itself, perhaps to the value that the caller has too.
const SET_ANEW: [&str; 7] = ["PWD", "OLDPWD", "SHLVL", "_", "SHELL", "LOGNAME", "TERM"];

fn config(content: impl Into<Vec<u8>>, mode: u32) -> UnitFile {
    UnitFile { content: content.into(), mode, ..UnitFile::default() }
}

fn secret(content: impl Into<Vec<u8>>, mode: u32) -> UnitFile {
    UnitFile { secret: true, ..config(content, mode) }
}

pub async fn unchanged(bench: &Bench<'_>) -> Checked {
    const AWKWARD: &str = r#"x$$y $(HOME) ${HOME} a%20b "it's" é"#;
    const HIDDEN: &str = "made from a $ecret";
    let script = r#"echo "$PLAIN"; echo "$HIDDEN"; echo '$(PLAIN) $$ %n'; cat "$SETTINGS"; cat "$PASSWORD""#;
    let mut job = bench.unit("job", Role::Job, script).await?;
    set(&mut job, "PLAIN", AWKWARD);
    set(&mut job, "HIDDEN", HIDDEN);
    job.sensitive.insert(HIDDEN.into());
    bench.add_file(&mut job, "SETTINGS", config("one\ntwo\n", 0o444));
    bench.add_file(&mut job, "PASSWORD", secret("swordfish\n", 0o444));
    let expected = [AWKWARD, HIDDEN, "$(PLAIN) $$ %n", "one", "two", "swordfish"];
    bench.expect("two variables, an argument and two files", expected, bench.output(&job).await?);
    Ok(())
}

pub async fn entrypoint(bench: &Bench<'_>) -> Checked {
    let mut job = bench.unit("job", Role::Job, r#"echo "entrypoint, then $0""#).await?;
    job.service.entrypoint = job.service.command.replace(vec!["echo".into()]);
    bench.expect("the output of a unit with both", ["entrypoint, then echo"], bench.output(&job).await?);
    Ok(())
}

pub async fn environment(bench: &Bench<'_>) -> Checked {
    let what = "the caller's variables that the unit has";
    if !bench.project.layout.is_host() {
        let job = bench.unit("job", Role::Job, &format!("echo \"${{{CALLERS_VARIABLE}:-none}}\"")).await?;
        bench.expect(what, ["none"], bench.output(&job).await?);
        return Ok(());
    }
    // What leaks may be secret, so it stays out of the backend's log, and only names are reported.
    let job = bench.unit_with_data("job", Role::Job, r#"env > "$DATA/variables""#).await?;
    bench.finish(&job).await?;
    let found = bench.read_data("variables").await?;
    bench.require(!found.is_empty(), "the file to which the unit wrote its variables", "some", "none");
    // An operator that is compiled in can also leak those of this process.
    let callers = [&bench.project.context.environment, &Environment::from_process()];
    let is_leaked = |(name, value): &(&str, &str)| {
        let is_its_own = SET_ANEW.contains(name) || job.service.environment.contains_key(*name);
        !is_its_own && callers.iter().any(|caller| caller.get(name) == Some(value))
    };
    let variables = found.iter().filter_map(|line| line.split_once('='));
    let leaked = Vec::from_iter(variables.filter(is_leaked).map(|(name, _)| name));
    bench.require(leaked.is_empty(), what, "none", leaked);
    Ok(())
}

pub async fn working_dir(bench: &Bench<'_>) -> Checked {
    let starts_in = async |name: &str, given: Option<PathBuf>, expected: &Path| {
        let mut job = bench.unit(name, Role::Job, "pwd -P").await?;
        let what = format!("the folder of a unit whose `working_dir` is {given:?}");
        job.service.working_dir = given;
        bench.expect(&what, [expected.display().to_string()], bench.output(&job).await?);
        Ok(())
    };
    if bench.project.can.images {
        return starts_in("given", Some("/etc".into()), Path::new("/etc")).await;
    }
    let stack = files::real_path(&bench.project.context.dir);
    let folder = Scratch(stack.join("working dir"));
    files::create_private_dir(&folder.0)?;
    starts_in("unset", None, &stack).await?;
    starts_in("relative", Some("working dir".into()), &folder.0).await?;
    starts_in("absolute", Some(folder.0.clone()), &folder.0).await
}

pub async fn modes(bench: &Bench<'_>) -> Checked {
    let script = r#"stat -L -c %a "$KEY" "$PROGRAM"; od -An -tx1 "$KEY" | tr -d ' '"#;
    let mut job = bench.unit("job", Role::Job, script).await?;
    // A cluster lets the pod's group read every file.
    let key_mode = if bench.project.layout.is_host() { 0o400 } else { 0o440 };
    bench.add_file(&mut job, "KEY", secret(*b"\x00\xff\r\n\n", key_mode));
    bench.add_file(&mut job, "PROGRAM", config("#!/bin/sh\n", 0o555));
    let seen = bench.output(&job).await?;
    let [key, program, bytes] = &seen[..] else {
        bench.require(false, "what the unit found of its files", "two modes and the bytes", seen);
        return Ok(());
    };
    bench.expect("the mode of a secret", &format!("{key_mode:o}"), key);
    bench.expect("the mode of a config", "555", program.as_str());
    bench.expect("the bytes of a secret, in hex", "00ff0d0a0a", bytes.as_str());
    Ok(())
}

pub async fn secret_removal(bench: &Bench<'_>) -> Checked {
    let in_file = text::random(24, "abcdefghijklmnopqrstuvwxyz");
    let in_variable = text::random(24, "abcdefghijklmnopqrstuvwxyz");
    let mut spec = bench.unit("idle", Role::Service, IDLE).await?;
    bench.add_file(&mut spec, "KEY", secret(in_file.clone(), 0o444));
    set(&mut spec, "TOKEN", &in_variable);
    spec.sensitive.insert(in_variable.clone());
    // A unit that was stored as JSON has its files in base64.
    let secrets = [STANDARD.encode(&in_file), in_file, in_variable];
    let context = &bench.project.context;
    let own_folder = bench.project.files_folder(&spec.identity.name);
    let copies = || {
        let mut found = BTreeSet::new();
        let folders = [&context.state_dir, &context.dir].into_iter().chain(&own_folder);
        folders.for_each(|folder| search(folder, &secrets, &mut found));
        found
    };

    bench.start(&spec).await?;
    let before = copies();
    bench.remove(&spec).await?;
    let after = copies();
    bench.require(after.is_empty(), "files that hold the unit's secrets after `remove`", "none", &after);
    if before.is_empty() { skip("the operator keeps secrets where the suite can't look") } else { Ok(()) }
}

/// Adds the files under `folder` that hold one of `texts` to `found`.
fn search(folder: &Path, texts: &[String], found: &mut BTreeSet<PathBuf>) {
    const LARGEST: u64 = 4 << 20;
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        let Ok(metadata) = entry.metadata() else { continue };
        if metadata.is_dir() {
            search(&entry.path(), texts, found);
        } else if metadata.is_file() && metadata.len() < LARGEST {
            let content = std::fs::read(entry.path()).unwrap_or_default();
            if texts.iter().any(|text| memchr::memmem::find(&content, text.as_bytes()).is_some()) {
                found.insert(entry.path());
            }
        }
    }
}
