//! The files that a process's command names.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::deferred;

const EXTENSIONS: &str = "R bash cjs dll exs jar jl js lua mjs mts php pl ps1 py pyz rb sh ts zsh";
/// The words after which a file is run, without their versions.
const RUNNERS: &str = "Rscript bash bun dash deno dotnet elixir env exec java julia lua luajit node nodejs nodemon nohup perl \
    php pwsh pypy python ruby run sh ts-node tsx zsh";

/// Each of `texts`, and each word that a shell would find in one.
pub(crate) fn words_in(texts: &[String]) -> impl Iterator<Item = &str> {
    let is_separator = |c: char| c.is_whitespace() || ";&|()`'\"=".contains(c);
    let words = texts.iter().flat_map(move |text| text.split(is_separator).chain([text.as_str()]));
    words.filter(|word| !deferred::is_deferred(word))
}

/// The scripts that the command `argv` runs, for a process that works in `dir`. They need not exist yet.
///
/// A file in any other place of a command may be one that it writes, as with `cp a.js b.js`.
pub(crate) fn scripts_in(argv: &[String], dir: &Path) -> BTreeSet<PathBuf> {
    let script = |word: &str| {
        let path = crate::config::clean(&dir.join(word));
        let is_named_so = path.extension().is_some_and(|own| EXTENSIONS.split(' ').any(|known| own == known));
        let is_script = match path.metadata() {
            Ok(found) => found.is_file() && (is_named_so || (word.contains('/') && found.mode() & 0o111 != 0)),
            Err(_) => is_named_so && !word.contains(['$', '*', ':']),
        };
        is_script.then_some(path)
    };
    run_by(argv).into_iter().filter(|word| !deferred::is_deferred(word)).filter_map(script).collect()
}

/// The words that follow an interpreter and its options, or begin a further command of a shell's line.
fn run_by(argv: &[String]) -> Vec<&str> {
    let mut found = vec![];
    let mut is_run = false;
    for (index, command) in argv.iter().flat_map(|text| text.split([';', '&', '|', '\n']).enumerate()) {
        is_run |= index > 0;
        let words = command.split_whitespace().map(|word| word.trim_matches(['"', '\'', '(', ')']));
        for word in words.filter(|word| !word.starts_with('-') && !word.contains('=')) {
            found.extend(is_run.then_some(word));
            let name =
                word.rsplit('/').next().unwrap_or(word).trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
            is_run = RUNNERS.split(' ').any(|runner| runner == name);
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_run_is_a_script() {
        let scripts = |argv: &[&str]| {
            let argv = Vec::from_iter(argv.iter().map(|word| (*word).to_owned()));
            Vec::from_iter(scripts_in(&argv, Path::new("/nowhere")).iter().map(|it| it.display().to_string())).join(" ")
        };
        assert_eq!(scripts(&["venv/bin/python3.12", "-u", "app.py", "out.py"]), "/nowhere/app.py");
        assert_eq!(scripts(&["sh", "-c", "A=1 ./a.sh >b.js && exec java -jar c.jar"]), "/nowhere/a.sh /nowhere/c.jar");
        assert_eq!(scripts(&["esbuild", "in.ts", "--outfile=out.js"]), "");
        assert_eq!(scripts(&["./app.sh"]), "");
    }
}
