//! Small text helpers that core, plugins and operators share.

use sha2::{Digest, Sha256};

/// `HOST:PORT`, with an IPv6 address in brackets.
#[doc(hidden)]
pub fn address(host: &str, port: impl std::fmt::Display) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// `json`, so that YAML reads the same. That takes some characters for line breaks, or forbids them, unless they are escaped.
#[doc(hidden)]
pub fn json_as_yaml(json: String) -> String {
    let is_unsafe =
        |c: char| matches!(c, '\u{7F}'..='\u{9F}' | '\u{2028}' | '\u{2029}' | '\u{FEFF}' | '\u{FFFE}' | '\u{FFFF}');
    if !json.contains(is_unsafe) {
        return json;
    }
    json.chars().map(|c| if is_unsafe(c) { format!("\\u{:04x}", c as u32) } else { c.into() }).collect()
}

/// Whether `text` holds `path`, and not just a longer name that begins like it.
#[doc(hidden)]
pub fn mentions(text: &str, path: &str) -> bool {
    text.split(path).skip(1).any(|rest| !rest.starts_with(is_part_of_name))
}

/// `text` with each of the absolute paths in `moves` replaced by its partner, where it stands whole or begins a path.
#[doc(hidden)]
pub fn redirect(text: &str, moves: &[(String, String)]) -> String {
    let mut redirected = String::new();
    let mut rest = text;
    while let Some(next) = rest.chars().next() {
        // A flag such as `-I` may stand right before a path, and another path's beginning may not.
        let before = redirected.rsplit(|c: char| c != '/' && !is_part_of_name(c)).next().unwrap_or_default();
        let may_begin = before.is_empty() || before == "//" || (before.starts_with('-') && !before.contains('/'));
        let after = |from: &str| rest.strip_prefix(from).filter(|after| !after.starts_with(is_part_of_name));
        match moves.iter().filter(|_| may_begin).find_map(|(from, to)| Some((to, after(from)?))) {
            Some((to, after)) => {
                redirected += to;
                rest = after;
            }
            None => {
                redirected.push(next);
                rest = &rest[next.len_utf8()..];
            }
        }
    }
    redirected
}

fn is_part_of_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-.".contains(c)
}

/// `text` with control codes other than newline and tab spelled out, so that it can't drive a terminal.
#[doc(hidden)]
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() && c != '\n' && c != '\t' {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// The SHA-256 of `bytes`, in lower-case hex.
pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// `length` random characters out of `alphabet`, from the system's secure source.
///
/// # Panics
/// If `alphabet` is empty, or the system has no source of randomness.
pub fn random(length: usize, alphabet: &str) -> String {
    let alphabet: Vec<char> = alphabet.chars().collect();
    let mut draws = vec![[0; 8]; length];
    getrandom::fill(draws.as_flattened_mut()).expect("the system has a source of randomness");
    draws.into_iter().map(|draw| alphabet[(u64::from_ne_bytes(draw) % alphabet.len() as u64) as usize]).collect()
}

/// Eight random characters that suit any name.
pub fn random_id() -> String {
    random(8, "abcdefghijklmnopqrstuvwxyz0123456789")
}

/// The candidate that `word` is most likely a misspelling of.
#[doc(hidden)]
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    if word.len() > 100 {
        return None;
    }
    let distances = candidates.into_iter().map(|known| (strsim::damerau_levenshtein(word, known), known));
    distances.min().filter(|(distance, _)| *distance <= (word.len() / 3).max(2)).map(|(_, known)| known)
}

/// A hint for an unknown name: the nearest candidate, else the first few of them.
pub fn suggest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    let candidates: Vec<&str> = candidates.into_iter().collect();
    match (nearest(word, candidates.iter().copied()), candidates.len()) {
        (Some(known), _) => format!("did you mean `{known}`?"),
        (None, 0) => "there are none".to_owned(),
        (None, ..=12) => format!("there are: {}", candidates.join(", ")),
        (None, _) => format!("there are: {}, …", candidates[..12].join(", ")),
    }
}

/// `name` as a DNS label: lower case, with `-` for anything else. A long one is cut, and ends in a hash.
pub fn dns_label(name: &str) -> String {
    let label: String =
        name.chars().map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' }).collect();
    match label.trim_matches('-') {
        short if (1..=63).contains(&short.len()) => short.to_owned(),
        "" => sha256(name)[..8].to_owned(),
        long => format!("{}-{}", long[..54].trim_end_matches('-'), &sha256(name)[..8]),
    }
}

/// Whether `name` is safe in paths, labels and host names.
pub(crate) fn is_name(name: &str) -> bool {
    let fits = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    (1..=128).contains(&name.len()) && name.bytes().all(fits) && !name.starts_with(['.', '-'])
}

pub(crate) fn boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "y" | "on" => Some(true),
        "false" | "no" | "n" | "off" => Some(false),
        _ => None,
    }
}
