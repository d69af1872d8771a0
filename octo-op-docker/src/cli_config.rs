//! The docker CLI's `config.json`: the current context, logins and proxies.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use bollard::auth::DockerCredentials;
use octo_core::event::Reporter;
use octo_core::model::Map;
use octo_core::{Environment, Error, Result};
use serde::Deserialize;
use tokio::io::AsyncWriteExt;

/// Docker Hub, as image names spell it.
pub(crate) const HUB: &str = "docker.io";
/// Docker Hub, as logins spell it.
const HUB_LOGIN: &str = "https://index.docker.io/v1/";
/// Long enough to type a keyring's password.
const HELPER_TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) struct CliConfig {
    pub environment: Environment,
    pub podman: bool,
    pub dir: PathBuf,
    file: File,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct File {
    auths: Option<Map<Login>>,
    creds_store: Option<String>,
    cred_helpers: Option<Map<String>>,
    current_context: Option<String>,
    proxies: Option<Map<Map<String>>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Login {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
    identitytoken: Option<String>,
    registrytoken: Option<String>,
}

impl File {
    fn read(path: &Path) -> Result<Self> {
        // Like the docker CLI, go on without a file that can't be read, such as one that `sudo` left.
        let bytes = std::fs::read(path).unwrap_or_default();
        if bytes.trim_ascii().is_empty() {
            return Ok(Self::default());
        }
        // The parser's own message may quote a password.
        serde_json::from_slice(&bytes).map_err(|cause| {
            Error::config(format!("{} is damaged at line {}", path.display(), cause.line()))
                .with_hint("mend it, or remove it and log in again")
        })
    }
}

impl CliConfig {
    pub fn load(environment: &Environment, podman: bool) -> Result<Self> {
        let under = |name, rest| environment.non_empty(name).map(|base| Path::new(base).join(rest));
        let chosen = environment.non_empty("DOCKER_CONFIG").map(PathBuf::from);
        let dir = chosen.or_else(|| under("HOME", ".docker")).unwrap_or_else(|| "/nonexistent".into());
        let mut file = File::read(&dir.join("config.json"))?;
        if podman {
            let lasting = under("XDG_CONFIG_HOME", "containers/auth.json");
            let lasting = lasting.or_else(|| under("HOME", ".config/containers/auth.json"));
            let own = environment.non_empty("REGISTRY_AUTH_FILE").map(PathBuf::from);
            let own = own.or_else(|| under("XDG_RUNTIME_DIR", "containers/auth.json"));
            let own = own.unwrap_or_else(|| format!("/run/containers/{}/auth.json", nix::unistd::getuid()).into());
            // Each wins over those before it.
            for path in lasting.into_iter().chain([own]) {
                let more = File::read(&path)?;
                file.auths.get_or_insert_default().extend(more.auths.unwrap_or_default());
                file.cred_helpers.get_or_insert_default().extend(more.cred_helpers.unwrap_or_default());
            }
        }
        Ok(Self { environment: environment.clone(), podman, dir, file })
    }

    pub fn current_context(&self) -> Option<&str> {
        self.environment.non_empty("DOCKER_CONTEXT").or(self.file.current_context.as_deref())
    }

    /// The proxy variables that containers and builds on the engine at `url` get.
    pub fn proxy_variables(&self, url: &str) -> Map<String> {
        let chosen = self.file.proxies.as_ref().and_then(|proxies| proxies.get(url).or(proxies.get("default")));
        let variables = chosen.into_iter().flatten().filter_map(|(key, value)| {
            let name = format!("{}_proxy", key.strip_suffix("Proxy")?);
            Some([(name.to_uppercase(), value.clone()), (name, value.clone())])
        });
        variables.flatten().collect()
    }

    /// The registries for which there may be a login.
    pub fn registries(&self) -> impl Iterator<Item = &str> {
        let logins = self.file.auths.iter().flat_map(Map::keys);
        logins.chain(self.file.cred_helpers.iter().flat_map(Map::keys)).map(|key| registry_of(key))
    }

    /// The login for `registry` and no other: from its helper, else the common store, else the file.
    pub async fn login(&self, registry: &str) -> Result<Option<DockerCredentials>> {
        let server = if registry == HUB { HUB_LOGIN } else { registry };
        let helper = entry(&self.file.cred_helpers, registry).or(self.file.creds_store.as_ref());
        let login = match helper.filter(|helper| !helper.is_empty()) {
            Some(helper) => self.ask(helper, server).await?,
            None => None,
        };
        let login = login.or_else(|| entry(&self.file.auths, registry)?.decode());
        Ok(login.map(|login| DockerCredentials { serveraddress: Some(server.to_owned()), ..login }))
    }

    /// As `login`. A broken helper must not stand in the way of a public image, so it is only a warning.
    pub async fn login_if_possible(&self, registry: &str, reporter: &Reporter) -> Option<DockerCredentials> {
        self.login(registry).await.unwrap_or_else(|error| {
            reporter.warn(error);
            None
        })
    }

    async fn ask(&self, helper: &str, server: &str) -> Result<Option<DockerCredentials>> {
        let name = format!("docker-credential-{helper}");
        let fault = |what: String| {
            let hint = format!("it is named in {}", self.dir.join("config.json").display());
            Error::failed(format!("the credential helper {name} {what}")).with_hint(hint)
        };
        let program = self.environment.find_program(&name, Path::new("/"));
        let mut command = tokio::process::Command::new(program.ok_or_else(|| fault("is not on PATH".into()))?);
        command.arg("get").env_clear().envs(self.environment.iter()).kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let talk = async {
            let mut child = command.spawn()?;
            if let Some(mut stdin) = child.stdin.take() {
                // A helper may answer without reading.
                let _ = stdin.write_all(server.as_bytes()).await;
            }
            child.wait_with_output().await
        };
        let output = tokio::time::timeout(HELPER_TIMEOUT, talk).await.map_err(|_| fault("gave no answer".into()))?;
        let output = output.map_err(|cause| fault(format!("can't be run: {cause}")))?;
        if !output.status.success() {
            let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).trim().to_owned();
            return if said.contains("credentials not found") {
                Ok(None)
            } else {
                Err(fault(format!("failed: {said}")))
            };
        }

        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Answer {
            username: String,
            secret: String,
        }
        let Answer { username, secret } =
            serde_json::from_slice(&output.stdout).map_err(|_| fault("gave an answer that is no login".into()))?;
        Ok(match username.as_str() {
            _ if secret.is_empty() => None,
            "<token>" => Some(DockerCredentials { identitytoken: Some(secret), ..Default::default() }),
            _ => Some(DockerCredentials { username: Some(username), password: Some(secret), ..Default::default() }),
        })
    }
}

impl Login {
    fn decode(&self) -> Option<DockerCredentials> {
        let decoded = self.auth.as_ref().and_then(|auth| STANDARD_NO_PAD.decode(auth.trim_end_matches('=')).ok());
        let decoded = String::from_utf8(decoded.unwrap_or_default()).unwrap_or_default();
        let pair = decoded.split_once(':');
        let login = DockerCredentials {
            username: pair.map(|pair| pair.0.to_owned()).or(self.username.clone()),
            password: pair.map(|pair| pair.1.to_owned()).or(self.password.clone()),
            identitytoken: self.identitytoken.clone(),
            registrytoken: self.registrytoken.clone(),
            ..Default::default()
        };
        (login != DockerCredentials::default()).then_some(login)
    }
}

fn entry<'a, T>(entries: &'a Option<Map<T>>, registry: &str) -> Option<&'a T> {
    let entries = entries.as_ref()?;
    entries.get(registry).or_else(|| entries.iter().find(|(key, _)| registry_of(key) == registry).map(|entry| entry.1))
}

/// The registry that a key of the file stands for. Old keys are URLs.
pub(crate) fn registry_of(key: &str) -> &str {
    match key.split_once("://").map_or(key, |(_, rest)| rest.split('/').next().unwrap_or(rest)) {
        "index.docker.io" | "registry-1.docker.io" => HUB,
        host => host,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(text: &str) -> Result<CliConfig> {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("config.json"), text).unwrap();
        CliConfig::load(&[("DOCKER_CONFIG", dir.path().to_str().unwrap())].into_iter().collect(), false)
    }

    #[tokio::test]
    async fn a_login_is_for_one_host_and_port() {
        let auths = r#"{"auths": {"https://index.docker.io/v1/": {"auth": "aHViOmE6Yg=="},
            "https://r.test:5000/v2/": {"username": "u", "password": "p"}, "empty.test": {}}}"#;
        let config = config(auths).unwrap();
        assert_eq!(config.login(HUB).await.unwrap().unwrap().password.unwrap(), "a:b");
        assert_eq!(config.login("r.test:5000").await.unwrap().unwrap().username.unwrap(), "u");
        for other in ["r.test", "r.test:5001", "empty.test"] {
            assert_eq!(config.login(other).await.unwrap(), None);
        }
    }

    #[tokio::test]
    async fn podmans_lasting_logins_yield_to_those_of_the_session() {
        let dir = tempfile::tempdir().unwrap();
        let lasting = r#"{"auths": {"a.test": {"username": "lasting"}, "b.test": {"username": "lasting"}}}"#;
        for (folder, text) in [(".config", lasting), ("run", r#"{"auths": {"a.test": {"username": "session"}}}"#)] {
            octo_core::files::replace(&dir.path().join(folder).join("containers/auth.json"), text.as_bytes(), false)
                .unwrap();
        }
        let home = dir.path().to_str().unwrap();
        let environment = [("HOME", home), ("XDG_RUNTIME_DIR", &format!("{home}/run"))].into_iter().collect();
        let config = CliConfig::load(&environment, true).unwrap();
        assert_eq!(config.login("a.test").await.unwrap().unwrap().username.unwrap(), "session");
        assert_eq!(config.login("b.test").await.unwrap().unwrap().username.unwrap(), "lasting");
        assert_eq!(CliConfig::load(&environment, false).unwrap().login("b.test").await.unwrap(), None);
    }

    #[test]
    fn proxies_become_variables_and_a_damaged_file_is_not_quoted() {
        let variables = config(r#"{"proxies": {"default": {"noProxy": "x"}}}"#).unwrap().proxy_variables("any");
        assert_eq!(variables.keys().collect::<Vec<_>>(), ["NO_PROXY", "no_proxy"]);
        let error = config(r#"{"auths": "hunter2"}"#).err().unwrap();
        assert!(error.message().contains("line 1") && !error.message().contains("hunter2"));
    }
}
