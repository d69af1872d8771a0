//! Reads from a Dockerfile which images a build starts from or copies from. Its mistakes are left to the builder.

use std::collections::BTreeSet;

use octo_core::model::Map;

struct Stage {
    name: Option<String>,
    /// Images, and other stages by name or number.
    uses: Vec<String>,
}

/// The names that the stage `target`, or the last, needs and that are no stage's. `args` are the build's, and
/// `builtin` those that need no `ARG`.
pub(super) fn sources(text: &str, target: Option<&str>, args: &Map<String>, builtin: Map<String>) -> BTreeSet<String> {
    let stages = stages(text, args, builtin);
    let named = |name: &str| stages.iter().position(|stage| stage.name == Some(name.to_lowercase()));
    let mut open = Vec::from_iter(target.map_or(stages.len().checked_sub(1), named));
    let mut seen = BTreeSet::new();
    let mut sources = BTreeSet::new();
    while let Some(at) = open.pop() {
        let Some(stage) = stages.get(at).filter(|_| seen.insert(at)) else { continue };
        for (position, used) in stage.uses.iter().enumerate() {
            // FROM sees only earlier stages, so `FROM base AS base` means an image.
            let other =
                if position == 0 { named(used).filter(|other| *other < at) } else { named(used).or(used.parse().ok()) };
            match other {
                Some(other) => open.push(other),
                None if used != "scratch" && !used.is_empty() => drop(sources.insert(used.clone())),
                None => {}
            }
        }
    }
    sources
}

fn stages(text: &str, args: &Map<String>, mut variables: Map<String>) -> Vec<Stage> {
    let mut stages: Vec<Stage> = vec![];
    for line in instructions(text) {
        let mut words = line.split_whitespace().peekable();
        let keyword = words.next().unwrap_or_default().to_uppercase();
        let flags: Vec<&str> = std::iter::from_fn(|| words.next_if(|word| word.starts_with("--"))).collect();
        match (keyword.as_str(), stages.last_mut()) {
            ("ARG", None) => {
                for word in words {
                    let (name, default) = word.split_once('=').map_or((word, None), |(name, it)| (name, Some(it)));
                    let value = args.get(name).cloned().or_else(|| default.map(|it| expand(it, &variables)));
                    variables.extend(value.map(|value| (name.to_owned(), value)));
                }
            }
            ("FROM", _) => {
                let base = expand(words.next().unwrap_or_default(), &variables);
                stages.push(Stage { name: words.nth(1).map(str::to_lowercase), uses: vec![base] });
            }
            ("COPY" | "RUN", Some(stage)) => {
                let options = flags.iter().flat_map(|flag| flag.trim_start_matches("--mount=").split(','));
                let origins = options.filter_map(|option| option.trim_start_matches(['-', '"']).strip_prefix("from="));
                stage.uses.extend(origins.map(|origin| expand(origin, &variables)));
            }
            _ => {}
        }
    }
    stages
}

/// Each instruction on one line, without comments and here-documents.
fn instructions(text: &str) -> Vec<String> {
    let text = text.trim_start_matches('\u{feff}');
    let mut directives = text.lines().map_while(|line| line.strip_prefix('#')?.split_once('='));
    let has_backtick = directives.any(|(key, value)| key.trim().eq_ignore_ascii_case("escape") && value.trim() == "`");
    let escape = if has_backtick { '`' } else { '\\' };
    let mut all = vec![];
    let mut current = String::new();
    let mut lines = text.lines();
    while let Some(line) = lines.next() {
        let line = line.trim_end();
        if line.is_empty() || line.trim_start().starts_with('#') {
            continue;
        }
        current.push_str(line.strip_suffix(escape).unwrap_or(line));
        if line.ends_with(escape) {
            continue;
        }
        for end in current.split_whitespace().filter_map(|word| word.strip_prefix("<<")) {
            let end = end.trim_start_matches('-').trim_matches(['"', '\'']);
            // Without such a line, it was the shell's `<<`.
            let mut after = lines.clone();
            if !end.is_empty() && after.any(|line| line.trim() == end) {
                lines = after;
            }
        }
        all.push(std::mem::take(&mut current));
    }
    all
}

/// `word` without quotes, and with `$A`, `${A}`, `${A:-B}` and `${A:+B}` filled in.
fn expand(word: &str, variables: &Map<String>) -> String {
    let Some((before, rest)) = word.split_once('$') else { return word.replace(['"', '\''], "") };
    let name_length = |text: &str| text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len());
    let (expression, after) = match rest.strip_prefix('{') {
        Some(rest) => until_closing_brace(rest),
        None => rest.split_at(name_length(rest)),
    };
    let (name, modifier) = expression.split_at(name_length(expression));
    let value = variables.get(name).filter(|value| !(modifier.starts_with(':') && value.is_empty()));
    let value = match (modifier.trim_start_matches(':').split_at_checked(1), value) {
        (Some(("-", other)), None) | (Some(("+", other)), Some(_)) => expand(other, variables),
        (_, value) => value.cloned().unwrap_or_default(),
    };
    [expand(before, variables), value, expand(after, variables)].concat()
}

fn until_closing_brace(text: &str) -> (&str, &str) {
    let mut depth = 1;
    for (at, letter) in text.char_indices() {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        if depth == 0 {
            return (&text[..at], &text[at + 1..]);
        }
    }
    (text, "")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, target: Option<&str>, args: &[(&str, &str)]) -> Vec<String> {
        let args = args.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        sources(text, target, &args, Map::from([("TARGETARCH".into(), "arm64".into())])).into_iter().collect()
    }

    #[test]
    fn only_what_the_target_needs_counts() {
        let text = "FROM base AS base\nFROM unused AS Other\nfrom --platform=x \\\n # why\n base as arm64\n\
            RUN --mount=type=bind,from=tools,target=/t <<EOF\nFROM sql\nEOF\n\
            FROM $TARGETARCH\nCOPY --link --from=assets:1 / /\nCOPY --from=0 / /\nRUN echo --from=word\n";
        assert_eq!(read(text, None, &[]), ["assets:1", "base", "tools"]);
        assert_eq!(read(text, Some("other"), &[]), ["unused"]);
        assert_eq!(read("# escape=`\nFROM `\n  a\nFROM scratch\nCOPY --from=0 / /", None, &[]), ["a"]);
    }

    #[test]
    fn arguments_are_filled_in() {
        let text = "ARG HOST TAG=\"1\"\nARG IMAGE=${HOST:+$HOST/}app\nFROM $IMAGE:${NONE:-${TAG}}\n";
        assert_eq!(read(text, None, &[("NONE", "undeclared")]), ["app:1"]);
        assert_eq!(read(text, None, &[("HOST", "r.test"), ("TAG", "2")]), ["r.test/app:2"]);
        assert_eq!(read("FROM ${", None, &[]), [""; 0]);
    }
}
