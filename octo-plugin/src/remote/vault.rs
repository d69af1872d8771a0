//! `vault-client`: reads one path of Vault or OpenBao.

use std::path::Path;

use octo_core::checks::Flags;
use octo_core::plugin::{ToolCall, ToolOutput};
use octo_core::{Error, ErrorKind, Result};
use reqwest::{Certificate, Identity, Method};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Map, Value, json};
use url::{Host, Url};

use crate::remote::http;

const FLAGS: [&str; 11] = [
    "address",
    "path",
    "auth-method",
    "auth-mount",
    "role",
    "jwt-file",
    "namespace",
    "ca-cert",
    "ca-path",
    "client-cert",
    "client-key",
];
const SERVICE_ACCOUNT_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

pub(crate) async fn run(call: &ToolCall) -> Result<ToolOutput> {
    let flags = Flags::parse(&call.args, &FLAGS);
    let flags = flags.map_err(|error| error.with_hint(format!("its flags are --{}", FLAGS.join(", --"))))?;
    let options = Options { flags, call };
    let path = options.flags.get("path").or(options.flags.get("")).ok_or_else(|| Error::config("it needs --path"))?;
    let mut vault = Vault::connect(&options).await?;
    let logged_in = vault.log_in(&options).await?;
    let answer = vault.read(path.trim_matches('/')).await;
    // Revoking a token ends the leases that it took, so only one that took none is given back.
    if logged_in && !answer.as_ref().is_ok_and(|answer| answer["lease_id"].as_str().is_some_and(|id| !id.is_empty())) {
        let _ = vault.send(Method::POST, "auth/token/revoke-self", None).await;
    }
    let secrets = values(answer?).ok_or_else(|| Error::not_found(format!("Vault has no secret at {path}")))?;
    Ok(crate::tool_output(0, format!("{}\n", json!({"secrets": secrets})), String::new()))
}

/// The keys and values of an answer of either KV version. A value that isn't text becomes its JSON.
fn values(mut answer: Value) -> Option<Map<String, Value>> {
    let versioned = answer["data"]["metadata"].get("created_time").is_some();
    let Value::Object(data) = answer.pointer_mut(if versioned { "/data/data" } else { "/data" })?.take() else {
        return None;
    };
    let text = |value: Value| if value.is_string() { value } else { value.to_string().into() };
    Some(data.into_iter().map(|(key, value)| (key, text(value))).collect())
}

struct Options<'a> {
    flags: Flags,
    call: &'a ToolCall,
}

impl Options<'_> {
    fn get(&self, flag: &str, variable: &str) -> Option<&str> {
        self.flags.get(flag).or(self.call.env.non_empty(variable))
    }

    fn require(&self, flag: &str, variable: &str) -> Result<&str> {
        self.get(flag, variable).ok_or_else(|| Error::config(format!("it needs --{flag} or {variable}")))
    }

    /// A variable, or the content of the file that `NAME_FILE` names.
    fn credential(&self, name: &str) -> Result<Option<String>> {
        match (self.call.env.non_empty(name), self.call.env.non_empty(&format!("{name}_FILE"))) {
            (None, Some(file)) => self.file(file).map(Some),
            (value, _) => Ok(value.map(|value| value.trim().to_owned())),
        }
    }

    /// The only authorities to trust, if any are named. A file wins over a folder.
    fn authorities(&self) -> Result<Option<Vec<Certificate>>> {
        if let Some(file) = self.get("ca-cert", "VAULT_CACERT") {
            return http::certificates(&self.call.dir.join(file)).map(Some);
        }
        let Some(folder) = self.get("ca-path", "VAULT_CAPATH").map(|it| self.call.dir.join(it)) else {
            return Ok(None);
        };
        let found = http::certificates_in(&folder);
        if found.is_empty() {
            return Err(Error::config(format!("there are no PEM certificates in {}", folder.display()))
                .with_hint("check --ca-path or VAULT_CAPATH"));
        }
        Ok(Some(found))
    }

    /// The agent's address, unless it is a Unix socket, which this client can't reach.
    fn agent(&self) -> Option<&str> {
        self.call.env.non_empty("VAULT_AGENT_ADDR").filter(|address| !address.starts_with("unix://"))
    }

    /// The certificate to show to a Vault that asks for one.
    fn identity(&self) -> Result<Option<Identity>> {
        if self.get("client-cert", "VAULT_CLIENT_CERT").or(self.get("client-key", "VAULT_CLIENT_KEY")).is_none() {
            return Ok(None);
        }
        let certificate = self.require("client-cert", "VAULT_CLIENT_CERT")?;
        let key = self.require("client-key", "VAULT_CLIENT_KEY")?;
        let pem = format!("{}\n{}\n", self.file(certificate)?, self.file(key)?);
        Identity::from_pem(pem.as_bytes()).map(Some).map_err(|_| {
            Error::config(format!("{certificate} and {key} are not a certificate and its key"))
                .with_hint("both must be PEM files, and the key must have no passphrase")
        })
    }

    fn file(&self, path: impl AsRef<Path>) -> Result<String> {
        let path = self.call.dir.join(path);
        let text = std::fs::read_to_string(&path).map_err(|cause| Error::io("read", &path, &cause));
        Ok(text.map_err(|error| error.with_kind(ErrorKind::Config))?.trim().to_owned())
    }
}

struct Vault {
    client: reqwest::Client,
    base: Url,
    /// The address as the user knows it.
    shown: String,
    namespace: Option<String>,
    token: Option<SecretString>,
}

impl Vault {
    async fn connect(options: &Options<'_>) -> Result<Self> {
        let call = options.call;
        // As for Vault's CLI, the agent's address wins over the server's, and the flag over both.
        let address = options.flags.get("address").or(options.agent());
        let address = address.map_or_else(|| options.require("address", "VAULT_ADDR"), Ok)?;
        let mut base =
            http::parse(&if address.contains("://") { address.into() } else { format!("https://{address}") })?;
        let shown = base.origin().ascii_serialization();
        let mut builder = match options.authorities()? {
            Some(authorities) => http::builder().tls_certs_only(authorities),
            None => http::with_roots(http::builder(), &call.env)?,
        };
        if let Some(identity) = options.identity()? {
            builder = builder.identity(identity);
        }
        if let Some(route) = &call.route {
            let found = tokio::net::lookup_host((route.host.as_str(), route.port)).await;
            let found: Vec<_> =
                found.map_err(|cause| Error::unavailable(format!("{}: {cause}", route.host)))?.collect();
            // A name stays in the URL, for the certificate.
            match (base.host(), found.first()) {
                (Some(Host::Domain(name)), _) => builder = builder.resolve_to_addrs(name, &found),
                (_, Some(address)) => drop(base.set_ip_host(address.ip())),
                _ => {}
            }
            let _ = base.set_port(Some(route.port));
        } else {
            builder = http::with_proxies(builder, &call.env)?;
        }
        let namespace = options.get("namespace", "VAULT_NAMESPACE").map(str::to_owned);
        Ok(Self { client: http::finish(builder)?, base, shown, namespace, token: None })
    }

    /// Gets a token, and says whether it was made for this call.
    async fn log_in(&mut self, options: &Options<'_>) -> Result<bool> {
        let method = options.flags.get("auth-method").unwrap_or("token");
        let credentials = match method {
            "token" => {
                let saved = || options.file(Path::new(options.call.env.non_empty("HOME")?).join(".vault-token")).ok();
                self.token = options.credential("VAULT_TOKEN")?.or_else(saved).map(SecretString::from);
                // An agent may add a token of its own.
                if self.token.is_none() && options.agent().is_none() {
                    return Err(
                        Error::config("there is no Vault token").with_hint("set VAULT_TOKEN, or run `vault login`")
                    );
                }
                return Ok(false);
            }
            "approle" => {
                let role = options.credential("VAULT_ROLE_ID")?;
                let role =
                    role.ok_or_else(|| Error::config("AppRole login needs VAULT_ROLE_ID and VAULT_SECRET_ID"))?;
                json!({"role_id": role, "secret_id": options.credential("VAULT_SECRET_ID")?})
            }
            "kubernetes" => {
                let jwt = options.file(options.get("jwt-file", "VAULT_JWT_FILE").unwrap_or(SERVICE_ACCOUNT_TOKEN))?;
                json!({"role": options.require("role", "VAULT_ROLE")?, "jwt": jwt})
            }
            other => {
                return Err(Error::config(format!("--auth-method is token, approle or kubernetes, not `{other}`")));
            }
        };
        let path = format!("auth/{}/login", options.flags.get("auth-mount").unwrap_or(method).trim_matches('/'));
        let answer = self.send(Method::POST, &path, Some(&credentials)).await?;
        let token = answer["auth"]["client_token"].as_str().filter(|token| !token.is_empty());
        self.token = Some(token.ok_or_else(|| Error::failed(format!("Vault gave no token at {path}")))?.into());
        Ok(true)
    }

    /// Reads `path` as `vault kv get` does: version 2 keeps its values under `MOUNT/data/`.
    async fn read(&self, path: &str) -> Result<Value> {
        let mount = match self.send(Method::GET, &format!("sys/internal/ui/mounts/{path}"), None).await {
            Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
            other => other.unwrap_or_default(),
        };
        let full = mount["data"]["path"].as_str().filter(|_| mount["data"]["options"]["version"] == "2");
        // The mount's path may begin with namespaces that `path` leaves to the header.
        let mut prefixes =
            std::iter::successors(full, |full| Some(full.split_once('/')?.1).filter(|rest| !rest.is_empty()));
        match prefixes.find_map(|prefix| Some((prefix, path.strip_prefix(prefix)?))) {
            Some((prefix, rest)) if !rest.starts_with("data/") => {
                self.send(Method::GET, &format!("{prefix}data/{rest}"), None).await
            }
            _ => self.send(Method::GET, path, None).await,
        }
    }

    async fn send(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value> {
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().push("v1").extend(path.split('/'));
        }
        let attempt = || async {
            let mut request = self.client.request(method.clone(), url.clone()).header("x-vault-request", "true");
            let token = self.token.as_ref().map(ExposeSecret::expose_secret);
            for (name, value) in [("x-vault-token", token), ("x-vault-namespace", self.namespace.as_deref())] {
                request = value.into_iter().fold(request, |request, value| request.header(name, value));
            }
            let sent = body.into_iter().fold(request, reqwest::RequestBuilder::json).send().await;
            let response = sent.map_err(|cause| {
                let error = http::unreachable(&cause).context(format!("can't reach Vault at {}", self.shown));
                if error.hint().is_some() {
                    error.with_hint("give its authority as --ca-cert or VAULT_CACERT")
                } else {
                    error
                }
            })?;
            let status = response.status();
            // The engine keeps a MiB of a tool's output.
            let body = http::body(response, 1 << 20).await.map_err(|error| error.context("Vault's answer"))?;
            let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
            let reasons = answer["errors"].as_array().into_iter().flatten().filter_map(Value::as_str);
            let reasons = reasons.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ");
            let message = format!("Vault at {} answered {status} for {path}: {reasons}", self.shown);
            let message = message.trim_end_matches([':', ' ']);
            match status.as_u16() {
                200 if !answer.is_object() => {
                    Err(Error::failed(format!("{} doesn't answer as Vault does", self.shown))
                        .with_hint("check --address or VAULT_ADDR"))
                }
                200..300 => Ok(answer),
                403 => Err(Error::failed(message).with_hint("the token has expired, or its policy doesn't allow this")),
                404 if reasons.is_empty() => Err(Error::not_found(format!("Vault has no secret at {path}"))),
                501 | 503 => Err(Error::unavailable(message).with_hint("it must be initialised and unsealed")),
                // 412: a standby hasn't caught up yet.
                412 | 429 | 500.. => Err(Error::unavailable(message)),
                _ => Err(Error::failed(message)),
            }
        };
        http::retry(http::TRIES, attempt).await
    }
}
