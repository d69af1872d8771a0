//! The connection to the engine, and what its errors mean to a user.

use std::collections::HashMap;
use std::error::Error as _;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bollard::errors::Error as ApiError;
use bollard::{API_DEFAULT_VERSION, BollardRequest, Docker};
use futures::TryStreamExt;
use octo_core::{Environment, Error, Result, Timestamp};
use tokio::sync::OnceCell;

use crate::endpoint::Endpoint;
use crate::ssh::Tunnels;

/// Seconds in which the engine must begin to answer an ordinary request.
pub(crate) const PATIENCE: u64 = 120;

/// What the engine is and understands.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Version {
    api: (u32, u32),
    pub podman: bool,
}

impl Version {
    /// For work that must not ask the engine.
    pub const NEWEST: Self = Self { api: (1, u32::MAX), podman: false };

    /// Whether it has API 1.`minor`.
    pub fn has(self, minor: u32) -> bool {
        self.api >= (1, minor)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.api.0, self.api.1)
    }
}

/// What only the engine's slower `/info` tells.
pub(crate) struct Info {
    /// How far its clock is ahead of ours, at most.
    pub clock_lead: jiff::SignedDuration,
    pub has_containerd_store: bool,
    pub is_rootless: bool,
    pub id: String,
    /// The folder of its images and volumes, on its own host.
    pub root: String,
    /// As images name it.
    pub architecture: String,
}

pub(crate) struct Client {
    pub endpoint: Endpoint,
    /// Used only if the endpoint is ssh.
    pub tunnels: Arc<Tunnels>,
    api: OnceLock<Docker>,
    version: OnceCell<Version>,
    info: OnceCell<Info>,
}

impl Client {
    pub fn new(endpoint: Endpoint, environment: Environment) -> Self {
        let tunnels = Tunnels::new(endpoint.clone(), environment);
        Self { endpoint, tunnels, api: OnceLock::new(), version: OnceCell::new(), info: OnceCell::new() }
    }

    pub fn api(&self) -> Result<&Docker> {
        if let Some(api) = self.api.get() {
            return Ok(api);
        }
        let (url, version) = (self.endpoint.url(), API_DEFAULT_VERSION);
        let api = match &self.endpoint {
            Endpoint::Unix(_) => Docker::connect_with_unix(&url, PATIENCE, version),
            Endpoint::Tcp { certificates: None, .. } => Docker::connect_with_http(&url, PATIENCE, version),
            Endpoint::Tcp { certificates: Some(dir), .. } => {
                let [key, cert, ca] = ["key.pem", "cert.pem", "ca.pem"].map(|name| dir.join(name));
                Docker::connect_with_ssl(&url, &key, &cert, &ca, PATIENCE, version)
            }
            Endpoint::Ssh { .. } => {
                let tunnels = Arc::clone(&self.tunnels);
                let send = move |request| {
                    let tunnels = tunnels.clone();
                    async move { Ok(tunnels.send(request).await?) }
                };
                Docker::connect_with_custom_transport(send, Some("http://docker"), PATIENCE, version)
            }
        };
        let api = api.map_err(self.fault("connect"))?;
        Ok(self.api.get_or_init(|| api))
    }

    /// A connection whose requests carry `body`. bollard's types know only the newest API, and lack fields that
    /// older engines need, such as a container's `MacAddress` and a network's `CheckDuplicate`.
    pub fn sending(&self, body: &serde_json::Value) -> Result<Docker> {
        let body = bytes::Bytes::from(body.to_string());
        Ok(self.api()?.clone().with_request_modifier(move |mut request| {
            *request.body_mut() = bollard::body_full(body.clone());
            request
        }))
    }

    /// The JSON at `path`, such as `/containers/json?all=1`, if there is such a thing.
    ///
    /// bollard refuses a whole answer for one word that Docker doesn't use, so this borrows its only call that gives
    /// the bytes of a GET.
    pub async fn get(&self, path: String, what: &str) -> Result<Option<serde_json::Value>> {
        let api = self.api()?.clone().with_request_modifier(move |request| redirect(request, &path));
        let chunks = api.export_container("-").try_collect::<Vec<_>>();
        let chunks = tokio::time::timeout(Duration::from_secs(PATIENCE), chunks).await;
        let chunks = found(chunks.unwrap_or(Err(ApiError::RequestTimeoutError))).map_err(self.fault(what))?;
        let parsed = chunks.map(|chunks| serde_json::from_slice(&chunks.concat())).transpose();
        parsed.map_err(|cause| self.fault(what)(cause.into()))
    }

    pub async fn version(&self) -> Result<Version> {
        let ask = async || {
            let answer = self.api()?.version().await.map_err(self.fault("ask for the engine's version"))?;
            let numbers = answer.api_version.as_deref().and_then(|version| version.split_once('.'));
            let api = numbers.and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
            let podman = answer.components.iter().flatten().any(|part| part.name.contains("Podman"));
            let version = Version { api: api.unwrap_or_default(), podman };
            if !version.has(41) {
                let message = format!("the engine at {} has API {version}, and 1.41 is needed", self.endpoint.url());
                return Err(Error::unsupported(message).with_hint("upgrade to Docker 20.10 or later"));
            }
            Ok(version)
        };
        self.version.get_or_try_init(ask).await.copied()
    }

    pub async fn info(&self) -> Result<&Info> {
        let ask = async || {
            let asked = Timestamp::now();
            let info = self.get("/info".into(), "ask about the engine").await?.unwrap_or_default();
            let time = info["SystemTime"].as_str().and_then(|time| time.parse::<Timestamp>().ok());
            // A time between the question and the answer tells of no difference.
            let time = time.filter(|time| !(asked..=Timestamp::now()).contains(time));
            let mut facts = info["DriverStatus"].as_array().into_iter().flatten();
            let mut options = info["SecurityOptions"].as_array().into_iter().flatten();
            let word = |key: &str| info[key].as_str().unwrap_or_default();
            Ok(Info {
                is_rootless: options.any(|option| option == "name=rootless"),
                id: word("ID").to_owned(),
                root: word("DockerRootDir").to_owned(),
                architecture: octo_core::model::architecture(word("Architecture")).to_owned(),
                clock_lead: time.map(|time| time.duration_since(asked)).unwrap_or_default(),
                has_containerd_store: facts.any(|fact| fact[1] == "io.containerd.snapshotter.v1"),
            })
        };
        self.info.get_or_try_init(ask).await
    }

    /// Explains a failure to do `what`, such as "start shop-web-1".
    pub fn fault<W: fmt::Display>(&self, what: W) -> impl Fn(ApiError) -> Error + use<W> {
        let endpoint = self.endpoint.clone();
        move |cause| match cause {
            ApiError::DockerResponseServerError { status_code: 502..=504, message } => unreachable(&endpoint, &message),
            ApiError::DockerResponseServerError { status_code: 404, message } => {
                Error::not_found(format!("can't {what}: {}", message.trim()))
            }
            ApiError::DockerResponseServerError { message, .. } | ApiError::DockerStreamError { error: message } => {
                Error::failed(format!("can't {what}: {}", message.trim()))
            }
            ApiError::JsonDataError { .. } | ApiError::JsonSerdeError { .. } => {
                Error::failed(format!("can't {what}: the answer from {} makes no sense: {cause}", endpoint.url()))
            }
            ApiError::SocketNotFoundError(_) => unreachable(&endpoint, "there is no such socket"),
            ApiError::RequestTimeoutError => unreachable(&endpoint, "it gave no answer in time"),
            _ => {
                let root = std::iter::successors(cause.source(), |cause| (*cause).source()).last();
                unreachable(&endpoint, &root.map_or_else(|| cause.to_string(), ToString::to_string))
            }
        }
    }
}

/// `request` with another path and query, which must be encoded.
pub(crate) fn redirect(mut request: BollardRequest, path: &str) -> BollardRequest {
    let mut parts = request.uri().clone().into_parts();
    parts.path_and_query = path.parse().ok();
    // A request that is too long for a URI gets none, and fails.
    *request.uri_mut() = parts.try_into().unwrap_or_default();
    request
}

/// `text` as a part of a path or query.
pub(crate) fn encoded(text: &str) -> String {
    url::form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

pub(crate) fn unreachable(endpoint: &Endpoint, why: &str) -> Error {
    if let Endpoint::Ssh { address, podman, .. } = endpoint {
        return crate::ssh::explain(address, why, *podman);
    }
    let hint = match endpoint {
        Endpoint::Unix(_) if why.contains("ermission denied") => {
            "add your user to the group that owns the socket and log in again, or use a rootless engine"
        }
        Endpoint::Unix(path) if path.ends_with("podman.sock") => "start it with `systemctl --user start podman.socket`",
        Endpoint::Unix(_) => "start the engine, or name another with DOCKER_HOST or `octoctl.host`",
        _ => "check that it runs, and DOCKER_TLS_VERIFY and DOCKER_CERT_PATH; then try again",
    };
    Error::unavailable(format!("can't reach the Docker engine at {}: {}", endpoint.url(), why.trim())).with_hint(hint)
}

/// The HTTP status with which the engine refused a request.
pub(crate) fn status(error: &ApiError) -> Option<u16> {
    match error {
        ApiError::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

/// Makes "no such thing" an answer rather than an error.
pub(crate) fn found<T>(result: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    match result {
        Err(error) if status(&error) == Some(404) => Ok(None),
        other => other.map(Some),
    }
}

/// The filters of a listing, from pairs such as `("label", "a=b")`.
pub(crate) fn filters<'a>(pairs: impl IntoIterator<Item = (&'a str, String)>) -> Option<HashMap<String, Vec<String>>> {
    let mut filters = HashMap::<_, Vec<_>>::new();
    for (key, value) in pairs {
        filters.entry(key.to_owned()).or_default().push(value);
    }
    Some(filters)
}
