//! What every HTTP request needs, a check's or a download's.

use octo_core::{Error, Result};
use reqwest::{Client, ClientBuilder, Response, redirect};

/// A client with no proxy and no certificate authorities.
pub(crate) fn builder() -> ClientBuilder {
    let redirects = redirect::Policy::custom(|attempt| {
        if attempt.previous().len() > 10 {
            attempt.error("too many redirects")
        } else if attempt.url().scheme() != "https" && attempt.previous().iter().any(|url| url.scheme() == "https") {
            attempt.error("it redirects from HTTPS to plain HTTP")
        } else {
            attempt.follow()
        }
    });
    let builder = Client::builder().user_agent(concat!("octocompose/", env!("CARGO_PKG_VERSION")));
    #[cfg(feature = "https")]
    let builder = builder.tls_certs_only([]);
    builder.no_proxy().referer(false).redirect(redirects)
}

pub(crate) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The innermost cause, which doesn't hold the URL.
pub(crate) fn cause(error: &reqwest::Error) -> String {
    let first = std::error::Error::source(error);
    let innermost = std::iter::successors(first, |cause| cause.source()).last();
    innermost.map_or_else(|| "the request failed".into(), ToString::to_string)
}

/// The error for a request that got no whole answer.
pub(crate) fn unreachable(error: &reqwest::Error) -> Error {
    let cause = cause(error);
    if cause.contains("certificate") {
        Error::failed(cause).with_hint("for a private certificate authority, set SSL_CERT_FILE to its PEM file")
    } else if error.is_redirect() || error.is_builder() {
        Error::failed(cause)
    } else {
        Error::unavailable(cause)
    }
}

pub(crate) fn too_large(limit: u64) -> Error {
    let size = if limit < 1 << 20 { format!("{} KiB", limit >> 10) } else { format!("{} MiB", limit >> 20) };
    Error::failed(format!("it is larger than the limit of {size}"))
}

pub(crate) async fn body(mut response: Response, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![];
    while let Some(chunk) = response.chunk().await.map_err(|cause| unreachable(&cause))? {
        bytes.extend_from_slice(&chunk);
        if bytes.len() as u64 > limit {
            return Err(too_large(limit));
        }
    }
    Ok(bytes)
}
