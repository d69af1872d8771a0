//! What a failed request means, in words that a user can act on.

use std::time::Duration;

use kube::core::Status;
use octo_core::Error;

/// The status of an answer that isn't Kubernetes', such as a proxy's "not found".
pub(crate) const FOREIGN: u16 = 421;
const QUOTA_HINT: &str = "raise `octoctl.quota`, or ask for less";
const UNFIT: &str = "failed to create typed patch object";

/// A request that failed, with its HTTP status, or 0 if it had no answer.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub code: u16,
    pub error: Error,
    /// How long the server asks to be left alone.
    pub pause: Duration,
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        refusal.error
    }
}

pub(crate) type Reply<T> = std::result::Result<T, Refusal>;

/// Turns a refusal with one of `codes` into `None`.
pub(crate) fn unless<T>(codes: &[u16], reply: Reply<T>) -> Reply<Option<T>> {
    match reply {
        Err(refusal) if codes.contains(&refusal.code) => Ok(None),
        other => other.map(Some),
    }
}

impl Refusal {
    /// Whether the same request may succeed in a moment.
    pub fn may_pass(&self) -> bool {
        matches!(self.code, 0 | 429 | 500 | 502..=504)
    }

    pub(super) fn of(server: &str, cause: kube::Error) -> Self {
        let foreign = |answer: &str| Self {
            code: FOREIGN,
            ..Self::new(server, 0, &format!("its answer{answer} is not Kubernetes'"))
        };
        match cause {
            kube::Error::Api(status) if is_the_servers(&status) => {
                let seconds = status.details.as_ref().map_or(0, |details| details.retry_after_seconds.min(10));
                Self { pause: Duration::from_secs(seconds.into()), ..Self::new(server, status.code, &status.message) }
            }
            kube::Error::Api(status) => match http::StatusCode::from_u16(status.code) {
                Ok(code) if code == 401 || code == 429 || code.is_server_error() => {
                    Self::new(server, status.code, &code.to_string())
                }
                Ok(code) => foreign(&format!(" ({code})")),
                Err(_) => foreign(""),
            },
            kube::Error::SerdeError(_) | kube::Error::FromUtf8(_) => foreign(""),
            kube::Error::BuildRequest(cause) => Self::new(server, 400, &cause.to_string()),
            cause => Self::lost(server, &cause),
        }
    }

    /// For a connection that failed or broke.
    pub(super) fn lost(server: &str, cause: &(dyn std::error::Error + 'static)) -> Self {
        let root = std::iter::successors(Some(cause), |cause| cause.source()).last().unwrap_or(cause);
        Self::new(server, 0, &root.to_string())
    }

    pub(super) fn new(server: &str, code: u16, message: &str) -> Self {
        let code = meant(code, message);
        let error = match code {
            0 if message.contains("certificate") => Error::unavailable(format!("can't trust {server}: {message}"))
                .with_hint("give the cluster's certificate authority in `octoctl.ca` or the kubeconfig"),
            0 | 502 => Error::unavailable(format!("can't reach Kubernetes at {server}: {message}"))
                .with_hint("check the address and the network, then run the command again"),
            429 | 503 | 504 => Error::unavailable(format!("Kubernetes at {server} can't serve now: {message}"))
                .with_hint("run the command again in a moment"),
            400 | 422 if message.contains(UNFIT) || message.contains("strict decoding") => Error::failed(format!(
                "Kubernetes refused: {message}"
            ))
            .with_hint("check `octocompose.kubernetes.patch`; `octoctl render` shows the manifests that it gives"),
            401 => Error::failed(format!("{server} did not accept the credentials"))
                .with_hint("renew `octoctl.token`, or log in to the cluster again"),
            403 if message.contains("exceeded quota") => Error::failed(message).with_hint(QUOTA_HINT),
            403 if message.contains(" cannot ") => Error::failed(format!("a permission is missing: {message}"))
                .with_hint("have it granted to this account; docs/kubernetes.md has a Role with all that is needed"),
            404 => Error::not_found(message),
            _ => Error::failed(format!("Kubernetes refused: {message}")),
        };
        Self { code, error, pause: Duration::ZERO }
    }
}

/// kube makes a status up from any other answer.
fn is_the_servers(status: &Status) -> bool {
    status.code != 0 && status.reason != "Failed to parse error data"
}

/// The status that tells whether to try again. The server's own doesn't in these cases.
fn meant(code: u16, message: &str) -> u16 {
    let has = |words: &[&str]| words.iter().any(|word| message.contains(word));
    match code {
        // A new quota has not been counted yet, or the server has only just started.
        403 if has(&["status unknown for quota", "not yet ready to handle request"]) => 503,
        // Charging an object to a quota raced with another write to that quota.
        409 if has(&["cannot be fulfilled on resourcequotas"]) => 503,
        500 if has(&[UNFIT]) => 400,
        500 if has(&["etcdserver:", "rpc error:", "context deadline exceeded", "shutting down"]) => 503,
        _ => code,
    }
}

#[cfg(test)]
mod tests {
    use super::meant;

    #[test]
    fn a_refusal_that_will_pass_is_told_from_one_that_will_not() {
        assert_eq!(meant(403, r#"secrets "a" is forbidden: status unknown for quota: q, resources: secrets"#), 503);
        assert_eq!(meant(403, r#"secrets "a" is forbidden: exceeded quota: q, requested: secrets=1"#), 403);
        assert_eq!(meant(409, r#"Operation cannot be fulfilled on resourcequotas "q": it has been modified"#), 503);
        assert_eq!(meant(409, r#"Operation cannot be fulfilled on leases.coordination.k8s.io "lock""#), 409);
        assert_eq!(meant(500, "etcdserver: leader changed"), 503);
    }
}
