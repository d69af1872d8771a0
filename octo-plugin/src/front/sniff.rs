//! Tells a protocol from its first bytes.

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const METHODS: [&str; 9] = ["GET", "HEAD", "POST", "PUT", "DELETE", "CONNECT", "OPTIONS", "TRACE", "PATCH"];
/// No other protocol begins with a method and a path of this length.
const LONGEST_LINE: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Protocol {
    Http1,
    Http2,
    Other,
}

/// What a client speaks that has begun with `bytes`. `None` if it may yet turn out to be HTTP.
///
/// A port that `has_served_http` waits for any method, since what passes as bytes gets no `X-Forwarded-For`. Any other
/// waits only for the usual ones, so as not to hold up a protocol whose messages don't end a line.
pub(super) fn of_client(bytes: &[u8], has_served_http: bool) -> Option<Protocol> {
    if bytes.starts_with(HTTP2_PREFACE) {
        return Some(Protocol::Http2);
    }
    if HTTP2_PREFACE.starts_with(bytes) {
        return None;
    }
    // Servers skip empty lines before a request.
    let text = bytes.trim_ascii_start();
    let line = text.split(|byte| *byte == b'\n').next().unwrap_or_default();
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let has_method = words.next().is_none_or(|word| word.iter().all(u8::is_ascii_graphic));
    if line.len() < text.len() {
        let is_version = |word: &[u8]| word.get(..5).is_some_and(|start| start.eq_ignore_ascii_case(b"HTTP/"));
        return Some(if has_method && words.skip(1).any(is_version) { Protocol::Http1 } else { Protocol::Other });
    }
    let agrees = |method: &str| method.bytes().chain([b' ']).zip(text).all(|(expected, byte)| expected == *byte);
    match has_method && (has_served_http || METHODS.into_iter().any(agrees)) {
        true if bytes.len() >= LONGEST_LINE => Some(Protocol::Http1),
        true => None,
        false => Some(Protocol::Other),
    }
}

/// Whether a server's first bytes are the SETTINGS frame that an HTTP/2 server may send unasked.
pub(super) fn is_http2_greeting(bytes: &[u8]) -> bool {
    matches!(bytes, [0, 0, length, 4, 0, 0, 0, 0, 0, ..] if length % 6 == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_http_is_http_and_nothing_else_is_kept_waiting() {
        let cases: [(&[u8], _); 13] = [
            (b"GET / HTTP/1.1\r\nHost", Some(Protocol::Http1)),
            (b"\r\nPROPFIND /a HTTP/1.0\n", Some(Protocol::Http1)),
            (b"GET  /  HTTP/1.1\r\n", Some(Protocol::Http1)),
            (HTTP2_PREFACE, Some(Protocol::Http2)),
            (b"PO", None),
            (b"GET /half", None),
            (b"PRI * HTTP/2.0\r\n", None),
            (b"\x16\x03\x01\x02\x00", Some(Protocol::Other)),
            (b"GET key\r\n", Some(Protocol::Other)),
            (b"PING", Some(Protocol::Other)),
            (b"*1\r\n$4\r\nPING\r\n", Some(Protocol::Other)),
            (b"OPTIONS * RTSP/1.0\r\n", Some(Protocol::Other)),
            (b"\x00\x00\x00\x08\x04\xd2\x16\x2f", Some(Protocol::Other)),
        ];
        for (bytes, expected) in cases {
            assert_eq!(of_client(bytes, false), expected, "{}", bytes.escape_ascii());
        }
    }

    #[test]
    fn where_http_has_been_served_no_request_slips_through_in_pieces() {
        let request = b" \r\nX /\x01 http/1.1\r\n";
        for length in 1..request.len() {
            assert_eq!(of_client(&request[..length], true), None, "{length}");
        }
        assert_eq!(of_client(request, true), Some(Protocol::Http1));
        assert_eq!(of_client(b"\x16\x03\x01", true), Some(Protocol::Other));
    }
}
