//! Splits a command line into words as Compose does: with quotes and backslashes, and nothing else of a shell.

use crate::deferred::{self, Part};
use crate::{Error, Result};

/// The words, and the shell operator at which they end if there is one.
pub(super) fn split(line: &str) -> Result<(Vec<String>, Option<char>)> {
    let (mut words, mut word) = (vec![], None::<String>);
    let (mut quote, mut escaped, mut in_parentheses) = (None, false, false);
    for part in deferred::parts(line) {
        let text = match part {
            Part::Text(text) => text,
            late => {
                let whole = if let Part::Value(value) = &late { value.placeholder() } else { String::new() };
                word.get_or_insert_default().push_str(if let Part::Computed(whole) = late { whole } else { &whole });
                continue;
            }
        };
        for c in text.chars() {
            match (c, quote) {
                _ if std::mem::take(&mut escaped) => word.get_or_insert_default().push(c),
                ('\\', None | Some('"')) => escaped = true,
                ('"' | '\'', None) if !in_parentheses => {
                    quote = Some(c);
                    word.get_or_insert_default();
                }
                // Backticks hold a word together, and stay in it.
                ('`', None | Some('`')) if !in_parentheses => {
                    quote = quote.xor(Some(c));
                    word.get_or_insert_default().push(c);
                }
                _ if quote == Some(c) => quote = None,
                (' ' | '\t' | '\r' | '\n', None) if !in_parentheses => words.extend(word.take()),
                (';' | '&' | '|' | '<' | '>', None) if !in_parentheses => {
                    // The 2 of `2>` belongs to the operator.
                    words.extend(word.filter(|word| c != '>' || !word.starts_with(|c: char| c.is_ascii_digit())));
                    return Ok((words, Some(c)));
                }
                _ => {
                    let word = word.get_or_insert_default();
                    in_parentheses =
                        quote.is_none() && c != ')' && (in_parentheses || (c == '(' && word.ends_with('$')));
                    word.push(c);
                }
            }
        }
    }
    if quote.is_some() || escaped || in_parentheses {
        return Err(Error::config("the command has a quote or `$(` that is never closed, or ends in `\\`")
            .with_hint("write it as a list of words"));
    }
    words.extend(word);
    Ok((words, None))
}
