//! Writing unit files so that a user's text stays text.

use std::fmt::{Display, Write};

use octo_core::{Error, Result};

/// A unit file that is being written.
pub struct UnitText(String);

impl UnitText {
    pub fn new() -> Self {
        Self("# Written by OctoCompose, which overwrites any change.\n".to_owned())
    }

    pub fn section(&mut self, name: &str) -> &mut Self {
        let _ = writeln!(self.0, "\n[{name}]");
        self
    }

    /// Adds a setting. A user's text in `value` must have passed [`text`], [`quoted`] or [`command_line`].
    pub fn set(&mut self, key: &str, value: impl Display) -> &mut Self {
        let _ = writeln!(self.0, "{key}={value}");
        self
    }

    pub fn finish(self) -> String {
        self.0
    }
}

/// `value` for a setting that knows no quotes, such as a path.
pub fn text(value: &str) -> Result<String> {
    if value.contains(char::is_control) || value.ends_with(['\\', ' ']) || value.starts_with(' ') {
        return Err(Error::config(format!("{value:?} can't be written in a systemd unit"))
            .with_hint("avoid control characters, and a space or backslash at its end"));
    }
    Ok(value.replace('%', "%%"))
}

/// `word` as one item of a list, such as `Environment=`.
pub fn quoted(word: &str) -> String {
    if !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "/_.,:=+-".contains(c)) {
        return word.to_owned();
    }
    let escape = |c: char| match c {
        '%' => "%%".to_owned(),
        '"' | '\\' => format!("\\{c}"),
        _ if c.is_ascii_control() => format!("\\x{:02x}", c as u32),
        _ => c.to_string(),
    };
    format!("\"{}\"", word.chars().map(escape).collect::<String>())
}

/// `argv` for `ExecStart=` and its like. Variables are expanded in the arguments, and not in the program's path.
pub fn command_line(argv: &[String]) -> String {
    let word =
        |(index, word): (usize, &String)| quoted(&if index == 0 { word.clone() } else { word.replace('$', "$$") });
    argv.iter().enumerate().map(word).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_text_stays_one_word_of_one_line() {
        let argv = ["/bin/a b", "$HOME", "%h", ";", "", "x\nUser=root", "c:\\", "\""].map(String::from);
        assert_eq!(command_line(&argv), r#""/bin/a b" "$$HOME" "%%h" ";" "" "x\x0aUser=root" "c:\\" "\"""#);
        assert_eq!(text("/a b/100%").unwrap(), "/a b/100%%");
        assert!(text("/a\nUser=root").is_err() && text("/a\\").is_err());
    }
}
