//! Finding the API server and the credentials for it.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use jiff::{SignedDuration, Timestamp};
use kube::client::{ClientBuilder, ConfigExt};
use kube::config::{AuthInfo, Cluster, Kubeconfig, NamedAuthInfo, NamedCluster, NamedContext};
use kube::{Client, Config};
use octo_core::operator::Context;
use octo_core::{Environment, Error, Result};
use tokio::sync::Mutex;
use tower::util::MapResponseLayer;
use tower::{BoxError, ServiceBuilder};

use crate::settings::Settings;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// The way to a cluster. Not finding one is an error only once the cluster is needed.
pub(crate) struct Access {
    /// The API server's address, or nothing if it isn't known.
    pub server: String,
    /// The namespace that the credentials name.
    pub namespace: Option<String>,
    config: Result<Config>,
    /// With the time at which it was made.
    client: Mutex<Option<(Client, Instant)>>,
    /// How many milliseconds the server's clock is ahead of ours.
    skew: Arc<AtomicI64>,
}

impl Access {
    pub fn find(settings: &Settings, context: &Context) -> Self {
        let found = kubeconfig(settings, context).and_then(|file| configure(file, settings, context));
        let (config, namespace) = match found {
            Ok((config, namespace)) => (Ok(config), namespace),
            Err(error) => (Err(error), None),
        };
        let server = config.as_ref().map(|config| config.cluster_url.to_string()).unwrap_or_default();
        let server = server.trim_end_matches('/').to_owned();
        Self { server, namespace, config, client: Mutex::default(), skew: Arc::default() }
    }

    /// The time by the server's clock, to about a second.
    pub fn now(&self) -> Timestamp {
        Timestamp::now() + SignedDuration::from_millis(self.skew.load(Ordering::Relaxed))
    }

    /// The client, made anew when a certificate from a credential plugin has expired.
    pub async fn client(&self) -> Result<Client> {
        let mut slot = self.client.lock().await;
        let is_valid = |client: &Client| client.valid_until().is_none_or(|end| end > Timestamp::now());
        if let Some((client, _)) = slot.as_ref().filter(|(client, _)| is_valid(client)) {
            return Ok(client.clone());
        }
        let config = self.config.clone()?;
        let skew = self.skew.clone();
        // A credential plugin is run and waited for.
        let make = move || client(config, skew);
        let client = tokio::task::spawn_blocking(make).await.map_err(Error::failed)?.map_err(|cause| {
            Error::unavailable(format!("can't use the credentials for {}: {}", self.server, first_line(&cause)))
        })?;
        Ok(slot.insert((client, Instant::now())).0.clone())
    }

    /// After a refusal: has the credential plugin run again, as kubectl does. It gives false if there is none.
    pub async fn renew(&self) -> bool {
        let has_plugin = self.config.as_ref().is_ok_and(|config| config.auth_info.exec.is_some());
        // The requests that were refused together share one run.
        self.client.lock().await.take_if(|(_, made)| has_plugin && made.elapsed() > Duration::from_secs(1));
        has_plugin
    }
}

/// kube's own connections hold a first request back until the handshake is acknowledged, which takes 40 ms each. Only
/// they go through a proxy, though, and tell when a plugin's certificate expires.
fn client(config: Config, skew: Arc<AtomicI64>) -> kube::Result<Client> {
    if config.proxy_url.is_some() || config.auth_info.exec.is_some() {
        return Ok(ClientBuilder::try_from(config)?.with_layer(&clock(skew)).build());
    }
    // It fails only if the program has chosen one.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let mut connector = TimeoutConnector::new(config.rustls_https_connector_with_connector(tcp)?);
    connector.set_connect_timeout(config.connect_timeout);
    connector.set_read_timeout(config.read_timeout);
    connector.set_write_timeout(config.write_timeout);
    let pool = legacy::Builder::new(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector);
    let service = ServiceBuilder::new()
        .layer(clock(skew))
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(pool);
    Ok(Client::new(service, config.default_namespace))
}

fn clock<B>(skew: Arc<AtomicI64>) -> MapResponseLayer<impl Fn(http::Response<B>) -> http::Response<B> + Clone> {
    MapResponseLayer::new(move |answer: http::Response<B>| {
        set_clock(&skew, answer.headers());
        answer
    })
}

fn set_clock(skew: &AtomicI64, headers: &http::HeaderMap) {
    let date = headers.get(http::header::DATE).and_then(|date| jiff::fmt::rfc2822::parse(date.to_str().ok()?).ok());
    let Some(date) = date else { return };
    // The header is cut to whole seconds, so a clock that is about right is better left alone.
    let ahead = date.timestamp().duration_since(Timestamp::now()).as_millis() as i64;
    skew.store(if (-2000..=0).contains(&ahead) { 0 } else { ahead }, Ordering::Relaxed);
}

/// Later lines of the library's errors may quote a file or a plugin's output, and so a credential.
fn first_line(cause: &dyn std::fmt::Display) -> String {
    cause.to_string().lines().next().unwrap_or_default().to_owned()
}

fn kubeconfig(settings: &Settings, context: &Context) -> Result<Kubeconfig> {
    let environment = &context.environment;
    // A kubeconfig's credentials go to another address only when the stack asks for both.
    if let (Some(api), None, None) = (&settings.api, &settings.kubeconfig, &settings.context) {
        let cluster = Cluster { server: Some(api.clone()), ..Cluster::default() };
        return Ok(made_up(cluster, AuthInfo::default(), None));
    }
    let home = environment.non_empty("HOME").map(Path::new);
    let paths: Vec<PathBuf> = match (&settings.kubeconfig, environment.non_empty("KUBECONFIG")) {
        (Some(path), _) => match (path.strip_prefix("~"), home) {
            (Ok(rest), Some(home)) => vec![home.join(rest)],
            _ => vec![context.dir.join(path)],
        },
        (None, Some(list)) => std::env::split_paths(list).filter(|path| path.is_file()).collect(),
        (None, None) => home.map(|home| home.join(".kube/config")).filter(|path| path.is_file()).into_iter().collect(),
    };
    if paths.is_empty() {
        return in_cluster(environment);
    }
    paths.iter().try_fold(Kubeconfig::default(), |merged, path| {
        Kubeconfig::read_from(path).and_then(|next| merged.merge(next)).map_err(|cause| {
            Error::config(format!("can't read the kubeconfig {}: {}", path.display(), first_line(&cause)))
        })
    })
}

fn in_cluster(environment: &Environment) -> Result<Kubeconfig> {
    let Some(host) = environment.non_empty("KUBERNETES_SERVICE_HOST") else {
        return Err(Error::unavailable("no Kubernetes cluster is configured: there is no kubeconfig")
            .with_hint("set KUBECONFIG or `octoctl.kubeconfig`, or `octoctl.api` and `octoctl.token`"));
    };
    let host = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
    let port = environment.non_empty("KUBERNETES_SERVICE_PORT").unwrap_or("443");
    let namespace = std::fs::read_to_string(format!("{SERVICE_ACCOUNT}/namespace")).ok();
    let cluster = Cluster {
        server: Some(format!("https://{host}:{port}")),
        certificate_authority: Some(format!("{SERVICE_ACCOUNT}/ca.crt")),
        ..Cluster::default()
    };
    let user = AuthInfo { token_file: Some(format!("{SERVICE_ACCOUNT}/token")), ..AuthInfo::default() };
    Ok(made_up(cluster, user, namespace.as_deref().map(str::trim)))
}

fn made_up(cluster: Cluster, user: AuthInfo, namespace: Option<&str>) -> Kubeconfig {
    let own = || "own".to_owned();
    let namespace = namespace.map(str::to_owned);
    let context = kube::config::Context { cluster: own(), user: Some(own()), namespace, ..Default::default() };
    Kubeconfig {
        current_context: Some(own()),
        contexts: vec![NamedContext { name: own(), context: Some(context), ..Default::default() }],
        clusters: vec![NamedCluster { name: own(), cluster: Some(cluster), ..Default::default() }],
        auth_infos: vec![NamedAuthInfo { name: own(), auth_info: Some(user), ..Default::default() }],
        ..Kubeconfig::default()
    }
}

fn configure(mut file: Kubeconfig, settings: &Settings, context: &Context) -> Result<(Config, Option<String>)> {
    let name = settings.context.clone().or(file.current_context.take()).unwrap_or_default();
    let chosen = file.contexts.iter().find(|known| known.name == name).and_then(|known| known.context.clone());
    let chosen = chosen.ok_or_else(|| {
        let hint = octo_core::text::suggest(&name, file.contexts.iter().map(|known| known.name.as_str()));
        Error::config(format!("the kubeconfig has no context `{name}`"))
            .with_hint(format!("name one in `octoctl.context`; {hint}"))
    })?;
    file.current_context = Some(name);

    let mut has_proxy = false;
    let clusters = file.clusters.iter_mut().filter(|known| known.name == chosen.cluster);
    for cluster in clusters.filter_map(|known| known.cluster.as_mut()) {
        has_proxy = cluster.proxy_url.is_some();
        cluster.server = settings.api.clone().or(cluster.server.take());
        if let Some(ca) = &settings.ca {
            cluster.certificate_authority_data = Some(STANDARD.encode(authority(ca, &context.dir)?));
        }
    }
    let mut config = Config::try_from(file)
        .map_err(|cause| Error::config(format!("can't use the kubeconfig: {}", first_line(&cause))))?;
    if let Some(token) = &settings.token {
        config.auth_info = Default::default();
        config.auth_info.token = Some(token.trim().to_owned().into());
    }
    if let Some(plugin) = &mut config.auth_info.exec {
        let variable = |(name, value): (&str, &str)| {
            HashMap::from([("name".to_owned(), name.to_owned()), ("value".to_owned(), value.to_owned())])
        };
        let own = plugin.env.take().unwrap_or_default();
        plugin.env = Some(context.environment.iter().map(variable).chain(own).collect());
    }
    if !has_proxy {
        config.proxy_url = proxy(&config.cluster_url, &context.environment);
    }
    config.connect_timeout = Some(Duration::from_secs(10));
    config.default_retry = false;
    config.headers.push((http::header::USER_AGENT, http::HeaderValue::from_static(crate::api::MANAGER)));
    Ok((config, chosen.namespace))
}

fn authority(ca: &str, dir: &Path) -> Result<Vec<u8>> {
    let is_pem = |text: &[u8]| String::from_utf8_lossy(text).contains("-----BEGIN CERTIFICATE-----");
    let inline = [Some(ca.as_bytes().to_vec()), STANDARD.decode(ca.trim()).ok(), std::fs::read(dir.join(ca)).ok()];
    inline.into_iter().flatten().find(|text| is_pem(text)).ok_or_else(|| {
        Error::config("`octoctl.ca` holds no certificate")
            .about_key("ca")
            .with_hint("give the path of a PEM file, or its text")
    })
}

/// The proxy that `HTTPS_PROXY` and `NO_PROXY` choose for `server`.
fn proxy(server: &http::Uri, environment: &Environment) -> Option<http::Uri> {
    let variable = |name: &str| environment.non_empty(name).or(environment.non_empty(&name.to_lowercase()));
    let proxy = variable("HTTPS_PROXY").filter(|_| server.scheme_str() == Some("https"))?;
    let host = server.host()?.trim_matches(['[', ']']);
    let address = host.parse::<IpAddr>().ok();
    let covers = |entry: &str| match (entry.split_once('/'), address) {
        (Some((network, bits)), Some(IpAddr::V4(address))) => {
            let network = network.parse::<std::net::Ipv4Addr>().ok().zip(bits.parse::<u32>().ok());
            network.is_some_and(|(network, bits)| (network.to_bits() ^ address.to_bits()).leading_zeros() >= bits)
        }
        _ => {
            let domain = entry.trim_start_matches(['*', '.']);
            let is_exact = domain == host || server.authority().is_some_and(|whole| whole == domain);
            entry == "*" || is_exact || host.ends_with(&format!(".{domain}"))
        }
    };
    let is_local = host == "localhost" || address.is_some_and(|address| address.is_loopback());
    if is_local || variable("NO_PROXY").is_some_and(|list| list.split(',').map(str::trim).any(covers)) {
        return None;
    }
    if proxy.contains("://") { proxy.parse().ok() } else { format!("http://{proxy}").parse().ok() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_proxy_comes_from_the_given_variables() {
        let environment: Environment =
            [("https_proxy", "proxy.test:3128"), ("NO_PROXY", ".inside.test, 10.0.0.0/8")].into_iter().collect();
        let chosen = |server: &str| proxy(&server.parse().unwrap(), &environment).map(|uri| uri.to_string());
        assert_eq!(chosen("https://api.outside.test").as_deref(), Some("http://proxy.test:3128/"));
        for direct in ["https://api.inside.test", "https://10.2.3.4:6443", "https://127.0.0.1:6443"] {
            assert_eq!(chosen(direct), None, "{direct}");
        }
    }
}
