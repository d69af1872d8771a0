//! The few forms of `sh` that units in memory understand. [`Memory`](super::Memory) lists them.

use std::collections::VecDeque;
use std::time::Duration;

use crate::model::Map;

/// What a script reads and writes.
pub(super) trait Surroundings {
    fn print(&mut self, line: String, to_stderr: bool);
    fn read(&self, path: &str) -> Option<String>;
    fn write(&mut self, path: &str, content: Option<String>);
}

/// Why a script gave control back.
pub(super) enum Pause {
    Sleeps(Duration),
    Exits(i32),
    /// It reached a program that this shell doesn't know.
    Serves,
}

/// When a statement runs, given the status of the one before it.
#[derive(Clone, Copy)]
enum When {
    Always,
    AfterSuccess,
    AfterFailure,
}

pub(super) struct Script {
    statements: VecDeque<(When, Vec<String>)>,
    status: i32,
    variables: Map<String>,
    on_stop: Option<String>,
}

impl Script {
    pub fn new(argv: &[String], variables: Map<String>) -> Self {
        let statements = match argv {
            [shell, flag, text, ..] if shell.ends_with("sh") && flag.starts_with('-') => parse(text, &variables),
            _ => [(When::Always, argv.to_vec())].into(),
        };
        Self { statements, status: 0, variables, on_stop: None }
    }

    /// What `trap` has set to run at the stop signal.
    pub fn trap(&self) -> Option<Self> {
        Some(Self::new(&["sh".into(), "-c".into(), self.on_stop.clone()?], self.variables.clone()))
    }

    pub fn resume(&mut self, around: &mut dyn Surroundings) -> Pause {
        while let Some((when, words)) = self.statements.pop_front() {
            if matches!((when, self.status), (When::AfterSuccess, 1..) | (When::AfterFailure, 0)) {
                continue;
            }
            let mut words: Vec<&str> = words.iter().map(String::as_str).skip_while(|word| *word == "exec").collect();
            if let Some(program) = words.first_mut() {
                *program = program.rsplit('/').next().unwrap_or_default();
            }
            let last = std::mem::take(&mut self.status);
            match words[..] {
                ["exit"] => return Pause::Exits(last),
                ["exit", status] => return Pause::Exits(status.parse().unwrap_or(2)),
                ["sleep", seconds] => {
                    let length = seconds.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
                    return length.map_or(Pause::Serves, Pause::Sleeps);
                }
                ["trap", action, ..] => self.on_stop = Some(action.to_owned()),
                _ => match builtin(&words, around) {
                    Some(passed) => self.status = i32::from(!passed),
                    None => return Pause::Serves,
                },
            }
        }
        Pause::Exits(self.status)
    }
}

/// Runs a command that takes no time, and says whether it passed. `None` if it is unknown.
fn builtin(words: &[&str], around: &mut dyn Surroundings) -> Option<bool> {
    match words {
        ["true" | "wait" | ":"] => {}
        ["false"] => return Some(false),
        ["echo", text @ .., ">&2"] => around.print(text.join(" "), true),
        ["echo", text @ .., how @ (">" | ">>"), path] => {
            let kept = around.read(path).filter(|_| *how == ">>").unwrap_or_default();
            around.write(path, Some(format!("{kept}{}\n", text.join(" "))));
        }
        ["echo", text @ ..] => around.print(text.join(" "), false),
        ["cat", path @ ..] => {
            let Some(content) = around.read(path.first().unwrap_or(&"/dev/stdin")) else { return Some(false) };
            content.lines().for_each(|line| around.print(line.to_owned(), false));
        }
        ["touch", path] => around.write(path, Some(around.read(path).unwrap_or_default())),
        ["rm", .., path] => around.write(path, None),
        ["test", "-e" | "-f", path] => return Some(around.read(path).is_some()),
        ["test", "!", "-e" | "-f", path] => return Some(around.read(path).is_none()),
        ["test", left, how @ ("=" | "!="), right] => return Some((left == right) == (*how == "=")),
        _ => return None,
    }
    Some(true)
}

/// Splits a script into statements of words, with variables filled in. `&` counts as `;`.
fn parse(text: &str, variables: &Map<String>) -> VecDeque<(When, Vec<String>)> {
    let (mut statements, mut when, mut words) = (VecDeque::new(), When::Always, vec![]);
    let (mut word, mut quote) = (None::<String>, None);
    let mut chars = text.chars().chain([';']).peekable();
    while let Some(next) = chars.next() {
        match (quote, next) {
            (Some(open), _) if open == next => quote = None,
            (None, '\'' | '"') => (quote, word) = (Some(next), Some(word.unwrap_or_default())),
            (None | Some('"'), '$') => {
                let name: String = std::iter::from_fn(|| chars.next_if(|c| c.is_alphanumeric() || *c == '_')).collect();
                word.get_or_insert_default().push_str(variables.get(&name).map_or("", String::as_str));
            }
            (None, '>') => {
                words.extend(word.take());
                let rest = std::iter::from_fn(|| chars.next_if(|c| ">&2".contains(*c)));
                words.push([next].into_iter().chain(rest).collect());
            }
            (None, ' ') => words.extend(word.take()),
            (None, ';' | '\n' | '&' | '|') => {
                words.extend(word.take());
                if !words.is_empty() {
                    statements.push_back((when, std::mem::take(&mut words)));
                }
                when = match chars.next_if_eq(&next) {
                    Some('&') => When::AfterSuccess,
                    Some('|') => When::AfterFailure,
                    _ => When::Always,
                };
            }
            _ => word.get_or_insert_default().push(next),
        }
    }
    statements
}
