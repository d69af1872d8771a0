//! The HTTP client: proxies, certificate authorities, redirects and retries.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use octo_core::{Backoff, Environment, Error, ErrorKind, Result};
use reqwest::{Certificate, Client, ClientBuilder, NoProxy, Proxy, Response, StatusCode, redirect};
use url::{Host, Url};

use crate::remote::github;
pub(crate) use crate::request::{body, builder, cause, header, too_large, unreachable};

/// Where Linux distributions keep their certificate authorities.
const BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// How often a request is tried.
pub(crate) const TRIES: u32 = 3;

/// Clients that are built when they are first used. Clones share them.
#[derive(Clone, Debug)]
pub(crate) struct Http(Arc<Clients>);

#[derive(Debug)]
struct Clients {
    environment: Environment,
    downloads: OnceLock<Result<Client>>,
    webhooks: OnceLock<Result<Client>>,
}

impl Http {
    pub fn new(environment: &Environment) -> Self {
        Self(Arc::new(Clients {
            environment: environment.clone(),
            downloads: OnceLock::new(),
            webhooks: OnceLock::new(),
        }))
    }

    pub fn client(&self) -> Result<&Client> {
        self.built(&self.0.downloads, builder)
    }

    fn built<'a>(&self, client: &'a OnceLock<Result<Client>>, builder: fn() -> ClientBuilder) -> Result<&'a Client> {
        let environment = &self.0.environment;
        let build = || finish(with_proxies(with_roots(builder(), environment)?, environment)?);
        client.get_or_init(build).as_ref().map_err(Error::clone)
    }

    /// One GET, whose answer is a success.
    pub async fn open(&self, url: &Url) -> Result<Response> {
        let mut response = self.client()?.get(url.clone()).send().await.map_err(|cause| unreachable(&cause))?;
        if response.status() == StatusCode::NOT_FOUND
            && let Some(request) = github::private_asset(self.client()?, &self.0.environment, url).await?
        {
            response = request.send().await.map_err(|cause| unreachable(&cause))?;
        }
        if response.status().is_success() { Ok(response) } else { Err(refusal(response.status())) }
    }

    /// A small file.
    pub async fn get(&self, url: &Url, limit: u64, tries: u32) -> Result<Vec<u8>> {
        let fetched = retry(tries, || async { body(self.open(url).await?, limit).await }).await;
        fetched.map_err(|error| error.context(format!("can't fetch {}", shown(url))))
    }

    pub async fn post(&self, url: &str, body: &serde_json::Value) -> Result<()> {
        let url = parse(url).map_err(|_| Error::config("a webhook must be an http:// or https:// URL"))?;
        // Most redirects turn a POST into a GET, whose success would hide that the event was lost.
        let client = self.built(&self.0.webhooks, || builder().redirect(redirect::Policy::none()))?;
        let request = client.post(url).json(body).timeout(Duration::from_secs(10));
        // The cause of a failed handshake may name the host.
        let failed = |cause: reqwest::Error| match (cause.is_timeout(), unreachable(&cause).kind()) {
            (true, _) => Error::unavailable("the webhook didn't answer in time"),
            (_, ErrorKind::Unavailable) => Error::unavailable("the webhook can't be reached"),
            _ => Error::failed("the webhook's certificate was refused"),
        };
        match request.send().await.map_err(failed)?.status() {
            status if status.is_success() => Ok(()),
            status => Err(Error::new(refusal(status).kind(), format!("the webhook answered {status}"))),
        }
    }
}

/// The client, which gives up on a server that is silent.
pub(crate) fn finish(builder: ClientBuilder) -> Result<Client> {
    let builder = builder.connect_timeout(Duration::from_secs(10)).read_timeout(Duration::from_secs(30));
    builder.build().map_err(|error| Error::config(format!("can't set up HTTP: {}", cause(&error))))
}

/// Trusts the authorities in `SSL_CERT_FILE` and `SSL_CERT_DIR`, else the system's.
pub(crate) fn with_roots(builder: ClientBuilder, environment: &Environment) -> Result<ClientBuilder> {
    let mut roots = environment.non_empty("SSL_CERT_FILE").map_or(Ok(vec![]), |file| certificates(file.as_ref()))?;
    let folders = environment.non_empty("SSL_CERT_DIR").into_iter().flat_map(std::env::split_paths);
    roots.extend(folders.flat_map(|folder| certificates_in(&folder)));
    if roots.is_empty() {
        roots = BUNDLES.iter().find_map(|file| certificates(&PathBuf::from(file)).ok()).unwrap_or_default();
    }
    Ok(builder.tls_certs_only(roots))
}

/// The certificates in a folder's PEM files.
pub(crate) fn certificates_in(folder: &Path) -> Vec<Certificate> {
    let files = folder.read_dir().into_iter().flatten().flatten();
    files.filter_map(|file| certificates(&file.path()).ok()).flatten().collect()
}

/// The certificates in a PEM file.
pub(crate) fn certificates(file: &Path) -> Result<Vec<Certificate>> {
    let pem = std::fs::read(file).map_err(|cause| Error::io("read", file, &cause).with_kind(ErrorKind::Config))?;
    let found = Certificate::from_pem_bundle(&pem).ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| Error::config(format!("{} holds no PEM certificates", file.display())))
}

/// Follows `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY`, in either case. Loopback is never proxied.
pub(crate) fn with_proxies(mut builder: ClientBuilder, environment: &Environment) -> Result<ClientBuilder> {
    let variable = |name: &str| environment.non_empty(&name.to_lowercase()).or(environment.non_empty(name));
    let exempt = format!("localhost,127.0.0.0/8,::1,{}", variable("NO_PROXY").unwrap_or_default());
    for name in ["HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY"] {
        let Some(url) = variable(name) else { continue };
        let proxy = match name {
            "HTTPS_PROXY" => Proxy::https(url),
            "HTTP_PROXY" => Proxy::http(url),
            _ => Proxy::all(url),
        };
        let proxy = proxy.map_err(|_| Error::config(format!("{name} is not a URL")))?;
        builder = builder.proxy(proxy.no_proxy(NoProxy::from_string(&exempt)));
    }
    Ok(builder)
}

pub(crate) fn parse(url: &str) -> Result<Url> {
    let parsed = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    parsed.ok_or_else(|| Error::config(format!("`{url}` is not an http:// or https:// URL")))
}

/// `url` without the parts that may be credentials.
pub(crate) fn shown(url: &Url) -> String {
    format!("{}://{}", url.scheme(), &url[url::Position::BeforeHost..url::Position::AfterPath])
}

pub(crate) fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        other => other == Some(Host::Domain("localhost")),
    }
}

/// The error for an answer that is no success.
pub(crate) fn refusal(status: StatusCode) -> Error {
    let kind = match status.as_u16() {
        // Object stores answer 403 for a file that isn't there.
        403 | 404 | 410 => ErrorKind::NotFound,
        408 | 429 | 500.. => ErrorKind::Unavailable,
        _ => ErrorKind::Failed,
    };
    Error::new(kind, format!("the server answered {status}"))
}

/// Repeats `attempt` while the server is unavailable.
pub(crate) async fn retry<T, F: Future<Output = Result<T>>>(tries: u32, attempt: impl Fn() -> F) -> Result<T> {
    let mut pauses = Backoff::new(Duration::from_millis(250), Duration::from_secs(2)).with_jitter();
    for _ in 1..tries {
        match attempt().await {
            Err(error) if error.kind() == ErrorKind::Unavailable => pauses.wait().await,
            other => return other,
        }
    }
    attempt().await
}
