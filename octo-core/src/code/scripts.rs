//! The files that a process's command names.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex_lite::Regex;

use super::data::{is_data, may_be_data};
use crate::deferred;
use crate::git::Ignored;

const EXTENSIONS: &str = "R bash cjs dll exs jar jl js lua mjs mts php pl ps1 py pyz rb sh ts zsh";
/// Without their versions. Any file that follows one is run.
const INTERPRETERS: &str = "Rscript bash bun dash deno dotnet elixir java julia lua luajit node nodejs nodemon perl php \
    pwsh pypy python ruby sh ts-node tsx zsh";
/// A program follows these, perhaps after a number.
const WRAPPERS: &str = "env exec nice nohup run setsid timeout";
/// So it does these words of a shell, where they begin a command.
const KEYWORDS: &str = ". do else source then time";
/// Their options that take the next word.
const VALUED: &str = "-W -X -r --env-file --import --loader --require";
/// A command with one of these words builds something.
const BUILDING: &str = "assemble babel build compile esbuild make package swc tsc webpack";

/// A file that a command runs. It need not exist yet.
pub(crate) struct Script {
    pub path: PathBuf,
    /// An earlier command of the same line may make it.
    pub follows_command: bool,
    /// One of them builds something, as in `tsc && node dist/app.js`.
    pub follows_build: bool,
}

impl Script {
    /// Whether its command builds something, and git ignores it as it does what is made.
    pub fn is_ignored_output(&self) -> bool {
        let Some((folder, name)) = self.path.parent().zip(self.path.file_name()) else { return false };
        let is_ignored = |rules: Ignored| rules.has_all() || rules.has(name.as_ref(), false);
        self.follows_build && Ignored::in_folder(folder).is_some_and(is_ignored)
    }
}

/// Each of `texts`, and each word that a shell would find in one.
pub(crate) fn words_in(texts: &[String]) -> impl Iterator<Item = &str> {
    let is_separator = |c: char| c.is_whitespace() || ";&|()`'\"=".contains(c);
    let words = texts.iter().flat_map(move |text| text.split(is_separator).chain([text.as_str()]));
    words.filter(|word| !deferred::is_deferred(word))
}

/// The scripts that the command `argv` runs, for a process that works in `dir`: those that follow an interpreter and
/// its options, or begin a further command of a shell's line.
///
/// A file in any other place of a command may be one that it writes, as with `cp a.js b.js`.
pub(crate) fn scripts_in(argv: &[String], dir: &Path) -> Vec<Script> {
    let mut found = vec![];
    let mut present = dir.to_owned();
    let mut follows_build = false;
    for (index, command) in commands(argv, dir).iter().enumerate() {
        let (run, program) = run_by(command, index > 0);
        for (word, role) in run {
            // The `cd` may have been a subshell's.
            let places = [&present, dir].map(|dir| script(word, role, dir));
            let path = places.iter().flatten().find(|path| path.exists()).or(places[0].as_ref()).cloned();
            found.extend(path.map(|path| Script { path, follows_command: index > 0, follows_build }));
        }
        if let ["cd", folder] = program {
            present = crate::config::clean(&present.join(folder));
        }
        follows_build |= command.iter().any(|word| is_among(word, BUILDING));
    }
    found
}

/// The words of each command, as a shell would divide them. Variables that are set for one are left out.
fn commands<'a>(argv: &'a [String], dir: &Path) -> Vec<Vec<&'a str>> {
    let mut commands = vec![];
    for (index, part) in argv.iter().flat_map(|text| text.split([';', '&', '|', '\n']).enumerate()) {
        let mut command: Vec<&str> = if index == 0 { commands.pop().unwrap_or_default() } else { vec![] };
        if part.contains(' ') && dir.join(part).is_file() {
            command.push(part);
        } else {
            let words = quoted_words(part, dir).map(|word| word.trim_matches(['"', '\'', '(', ')']));
            let words = words.map(|word| word.trim_start_matches("$PWD/").trim_start_matches("${PWD}/"));
            command.extend(words.filter(|word| !word.contains('=')));
        }
        commands.push(command);
    }
    commands
}

/// Splits `text` at white space, but not in a quoted name of a file.
fn quoted_words<'a>(text: &'a str, dir: &Path) -> impl Iterator<Item = &'a str> {
    static WORD: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""[^"]*"|'[^']*'|\S+"#).expect("the pattern is valid"));
    let is_file = |word: &str| dir.join(word.trim_matches(['"', '\''])).is_file();
    let words = WORD.find_iter(text).map(|word| word.as_str());
    words.flat_map(move |word| if is_file(word) { vec![word] } else { Vec::from_iter(word.split_whitespace()) })
}

/// How a word is run.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Program,
    Interpreted,
}

/// The words of `command` that may be run, and its end from the last of those on.
fn run_by<'a, 'b>(command: &'b [&'a str], is_first_run: bool) -> (Vec<(&'a str, Role)>, &'b [&'a str]) {
    let mut run = vec![];
    let mut program = command;
    let mut next = is_first_run.then_some(Role::Program);
    let mut is_value = false;
    for (index, word) in command.iter().enumerate() {
        if word.starts_with('-') {
            // As in `bash -euo pipefail`.
            is_value = is_among(word, VALUED) || (word.ends_with('o') && !word.starts_with("--"));
            next = match *word {
                // The program comes from standard input.
                "-" | "-s" if next == Some(Role::Interpreted) => None,
                _ if word.ends_with('c') => next.and(Some(Role::Program)),
                _ => next,
            };
            continue;
        }
        if let Some(role) = next {
            run.push((*word, if is_value { Role::Program } else { role }));
            program = &command[index..];
        }
        let name = word.rsplit('/').next().unwrap_or(word).trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        let is_keyword = next.is_some() && is_among(word, KEYWORDS);
        let is_amount = word.trim_end_matches(['s', 'm', 'h']).parse::<f32>().is_ok();
        // Elsewhere it may only be named, as in `ln -s /bin/sh python`.
        next = if is_among(name, INTERPRETERS) && (index == 0 || next.is_some()) {
            Some(Role::Interpreted)
        } else if is_among(name, INTERPRETERS) || is_among(name, WRAPPERS) || is_keyword {
            Some(Role::Program)
        } else {
            next.filter(|_| is_value || is_amount)
        };
        is_value = false;
    }
    (run, program)
}

fn script(word: &str, role: Role, dir: &Path) -> Option<PathBuf> {
    let path = crate::config::clean(&dir.join(word));
    let is_named_so = path.extension().and_then(|own| own.to_str()).is_some_and(|own| is_among(own, EXTENSIONS));
    let is_script = match path.metadata() {
        Ok(found) if !found.is_file() => false,
        Ok(_) if role == Role::Interpreted => path.extension().is_none() || !(may_be_data(&path, 0) || is_data(&path)),
        Ok(found) => is_named_so || (word.contains('/') && found.mode() & 0o111 != 0),
        Err(_) => is_named_so && !word.contains(['$', '*', ':']),
    };
    (is_script && !deferred::is_deferred(&path.to_string_lossy())).then_some(path)
}

fn is_among(word: &str, list: &str) -> bool {
    list.split(' ').any(|known| known == word)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_run_is_a_script() {
        let scripts = |argv: &[&str]| {
            let argv = Vec::from_iter(argv.iter().map(|word| (*word).to_owned()));
            let show = |it: &Script| format!("{}{}", it.path.display(), if it.follows_build { "?" } else { "" });
            Vec::from_iter(scripts_in(&argv, Path::new("/no")).iter().map(show)).join(" ")
        };
        assert_eq!(scripts(&["venv/bin/python3.12", "-u", "-X", "dev", "app.py", "out.py"]), "/no/app.py");
        assert_eq!(scripts(&["sh", "-c", "A=1 ./a.sh >b.js && exec java -jar c.jar"]), "/no/a.sh /no/c.jar");
        assert_eq!(scripts(&["sh", "-c", "set -e; cd api && sh app.sh"]), "/no/api/app.sh");
        assert_eq!(scripts(&["bash", "-euo", "pipefail", "-c", "cd api; tsc && node app.js"]), "/no/api/app.js?");
        assert_eq!(scripts(&["node", "-r", "./setup.js", "-r", "dotenv/config", "app.js"]), "/no/setup.js /no/app.js");
        assert_eq!(scripts(&["esbuild", "in.ts", "--outfile=out.js"]), "");
        assert_eq!(scripts(&["./app.sh"]), "");
        assert_eq!(scripts(&["nice", "-n", "5", "timeout", "1h", "./app.sh"]), "/no/app.sh");
    }

    #[test]
    fn any_file_that_an_interpreter_is_given_is_a_script() {
        let dir = tempfile::tempdir().unwrap();
        for name in ["run", "my app.sh"] {
            std::fs::write(dir.path().join(name), "").unwrap();
            let found = scripts_in(&["sh".to_owned(), name.to_owned()], dir.path());
            assert_eq!(Vec::from_iter(found.into_iter().map(|it| it.path)), [dir.path().join(name)]);
        }
        let count = |line: &str| scripts_in(&["sh", "-c", line].map(str::to_owned), dir.path()).len();
        assert_eq!(["(cd web && true) && sh run", "python3 - run", "ln -s /bin/sh run"].map(count), [1, 0, 0]);
        let lines = ["exec sh 'my app.sh'", "if true; then ./a.sh; fi", r#"sh "$PWD/run""#, ". ./a.sh"];
        assert_eq!(lines.map(count), [1; 4]);
    }
}
