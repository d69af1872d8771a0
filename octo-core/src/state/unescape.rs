//! Undoes the escapes of URLs and JSON. Encoders differ in what they escape, so no list of spellings has them all.

/// Text with its escapes undone.
pub(super) struct Unescaped {
    pub bytes: Vec<u8>,
    /// Where each byte, and then the end, stands in the original.
    pub origins: Vec<usize>,
}

/// `None` if `text` has no escape.
pub(super) fn unescape(text: &[u8]) -> Option<Unescaped> {
    let first = (0..text.len()).find(|at| escape_at(&text[*at..]).is_some())?;
    let mut plain = Unescaped { bytes: text[..first].to_vec(), origins: Vec::from_iter(0..first) };
    let mut at = first;
    while at < text.len() {
        let (meaning, length) = escape_at(&text[at..]).unwrap_or((Meaning::Byte(text[at]), 1));
        match meaning {
            Meaning::Byte(byte) => plain.bytes.push(byte),
            Meaning::Character(character) => plain.bytes.extend(character.encode_utf8(&mut [0; 4]).as_bytes()),
        }
        plain.origins.resize(plain.bytes.len(), at);
        at += length;
    }
    plain.origins.push(text.len());
    Some(plain)
}

enum Meaning {
    Byte(u8),
    Character(char),
}

/// What the escape at the beginning of `rest` stands for, and its length.
fn escape_at(rest: &[u8]) -> Option<(Meaning, usize)> {
    match rest {
        [b'%', high, low, ..] => {
            let mut byte = [0];
            hex::decode_to_slice([*high, *low], &mut byte).ok()?;
            Some((Meaning::Byte(byte[0]), 3))
        }
        // `\n`, `\u00e4`, or a surrogate pair.
        [b'\\', ..] => [2, 6, 12].into_iter().find_map(|length| {
            let quoted = [b"\"", rest.get(..length)?, b"\""].concat();
            Some((Meaning::Character(serde_json::from_slice(&quoted).ok()?), length))
        }),
        _ => None,
    }
}
