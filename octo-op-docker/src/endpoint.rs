//! Finds the engine as the docker CLI does.

use std::path::{Path, PathBuf};

use octo_core::operator::Destination;
use octo_core::{Error, Result, text};
use url::Url;

use crate::cli_config::CliConfig;

const DEFAULT_SOCKET: &str = "/var/run/docker.sock";

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Endpoint {
    Unix(PathBuf),
    /// `certificates` is the folder of `ca.pem`, `cert.pem` and `key.pem`; without it there is no TLS.
    Tcp {
        host: String,
        port: u16,
        certificates: Option<PathBuf>,
    },
    /// `authority` is `[USER@]HOST[:PORT]`, and `socket` is the engine's at the other end, unless it is empty.
    Ssh {
        host: String,
        authority: String,
        socket: String,
        podman: bool,
    },
}

impl Endpoint {
    /// `host` is `octoctl.host`, which wins over the variables and the current context.
    pub fn find(host: Option<&str>, config: &CliConfig) -> Result<Self> {
        let variable = |name| config.environment.non_empty(name);
        let runtime = |rest| variable("XDG_RUNTIME_DIR").map(|dir| Path::new(dir).join(rest));
        let host = host.filter(|host| !host.is_empty());
        if let Some(host) = host.or(variable(if config.podman { "CONTAINER_HOST" } else { "DOCKER_HOST" })) {
            let tls = variable("DOCKER_TLS_VERIFY").or(variable("DOCKER_TLS")).is_some() || host.starts_with("https:");
            let certificates = variable("DOCKER_CERT_PATH").map_or_else(|| config.dir.clone(), PathBuf::from);
            return Self::parse(host, tls.then_some(certificates), config.podman);
        }
        if config.podman {
            let own = runtime("podman/podman.sock").filter(|_| !nix::unistd::geteuid().is_root());
            return Ok(Self::Unix(own.unwrap_or_else(|| "/run/podman/podman.sock".into())));
        }
        if let Some(context) = config.current_context().filter(|name| !["", "default"].contains(name)) {
            return Self::of_context(context, &config.dir);
        }
        let rootless = runtime("docker.sock").filter(|socket| socket.exists() && !Path::new(DEFAULT_SOCKET).exists());
        Ok(Self::Unix(rootless.unwrap_or_else(|| DEFAULT_SOCKET.into())))
    }

    fn of_context(name: &str, dir: &Path) -> Result<Self> {
        let id = text::sha256(name);
        let meta = std::fs::read(dir.join("contexts/meta").join(&id).join("meta.json")).unwrap_or_default();
        let meta: serde_json::Value = serde_json::from_slice(&meta).unwrap_or_default();
        let host = meta["Endpoints"]["docker"]["Host"].as_str().ok_or_else(|| {
            Error::config(format!("there is no Docker context `{name}` in {}", dir.display()))
                .with_hint("choose another with `docker context use`, or set `octoctl.host`")
        })?;
        Self::parse(host, Some(dir.join("contexts/tls").join(&id).join("docker")).filter(|dir| dir.is_dir()), false)
    }

    fn parse(address: &str, certificates: Option<PathBuf>, podman: bool) -> Result<Self> {
        let bad = || {
            Error::config("the engine's address, from `octoctl.host` or DOCKER_HOST, is not valid")
                .about_key("host")
                .with_hint("write it as unix:///PATH, tcp://HOST:PORT or ssh://USER@HOST[/SOCKET], with no password")
        };
        let (scheme, rest) = address.split_once("://").unwrap_or(("tcp", address));
        if scheme == "unix" {
            return Ok(Self::Unix(std::path::absolute(rest).map_err(|_| bad())?));
        }
        // With a scheme that the parser doesn't know, it keeps port 80 or 443.
        let url = Url::parse(&format!("tcp://{rest}")).map_err(|_| bad())?;
        let host = url.host_str().ok_or_else(bad)?.to_owned();
        if host.starts_with('-') || rest.starts_with('-') || url.password().is_some() {
            return Err(bad());
        }
        // The shell at the other end reads it.
        let socket = url.path().trim_end_matches('/').to_owned();
        let is_plain = socket.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
        if !(socket.is_empty() || scheme == "ssh" && is_plain) {
            return Err(bad());
        }
        match scheme {
            "tcp" | "http" | "https" => {
                let port = url.port().unwrap_or(if certificates.is_some() { 2376 } else { 2375 });
                Ok(Self::Tcp { host, port, certificates })
            }
            "ssh" => Ok(Self::Ssh { host, authority: url.authority().to_owned(), socket, podman }),
            _ => Err(bad()),
        }
    }

    pub fn url(&self) -> String {
        match self {
            Self::Unix(path) => format!("unix://{}", path.display()),
            Self::Tcp { host, port, .. } => format!("tcp://{host}:{port}"),
            Self::Ssh { authority, socket, .. } => format!("ssh://{authority}{socket}"),
        }
    }

    /// What `ssh` is given to reach the engine: the destination, and a command that connects to it there.
    pub fn ssh_arguments(&self) -> Vec<String> {
        let Self::Ssh { authority, socket, podman, .. } = self else { return vec![] };
        let (program, flag) = if *podman { ("podman", "--url") } else { ("docker", "--host") };
        let mut arguments = vec![format!("ssh://{authority}"), program.to_owned()];
        arguments.extend((!socket.is_empty()).then(|| format!("{flag}=unix://{socket}")));
        arguments.extend(["system", "dial-stdio"].map(str::to_owned));
        arguments
    }

    /// The socket of an engine on this host.
    pub fn socket(&self) -> Option<&Path> {
        match self {
            Self::Unix(path) => Some(path),
            _ => None,
        }
    }

    /// The host at which the engine's published ports are found.
    pub fn host(&self) -> &str {
        match self {
            Self::Unix(_) => "127.0.0.1",
            Self::Tcp { host, .. } | Self::Ssh { host, .. } => host.trim_matches(['[', ']']),
        }
    }

    pub fn destination(&self) -> Destination {
        match self.socket().and_then(Path::to_str) {
            Some(DEFAULT_SOCKET | "/run/docker.sock") => Destination::new("local", ""),
            _ => Destination::new(self.url(), self.url()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_wins_over_the_variable_and_that_over_the_context() {
        let dir = tempfile::tempdir().unwrap();
        let meta = dir.path().join("contexts/meta").join(text::sha256("far"));
        std::fs::create_dir_all(&meta).unwrap();
        std::fs::write(meta.join("meta.json"), r#"{"Endpoints": {"docker": {"Host": "ssh://me@far:22"}}}"#).unwrap();
        std::fs::write(dir.path().join("config.json"), r#"{"currentContext": "far"}"#).unwrap();
        let find = |host, variables: &[(&str, &str)]| {
            let environment = variables.iter().copied().chain([("DOCKER_CONFIG", dir.path().to_str().unwrap())]);
            Endpoint::find(host, &CliConfig::load(&environment.collect(), false).unwrap()).map(|found| found.url())
        };
        assert_eq!(find(None, &[]).unwrap(), "ssh://me@far:22");
        assert_eq!(find(None, &[("DOCKER_HOST", "tcp://h"), ("DOCKER_TLS_VERIFY", "1")]).unwrap(), "tcp://h:2376");
        assert_eq!(find(Some("unix:///a b"), &[("DOCKER_HOST", "tcp://h")]).unwrap(), "unix:///a b");
        assert_eq!(find(Some("http://[::1]:80"), &[]).unwrap(), "tcp://[::1]:80");
        assert!(find(None, &[("DOCKER_CONTEXT", "gone")]).unwrap_err().message().contains("`gone`"));
        for bad in ["ftp://h", "tcp://", "ssh://-oProxyCommand=x", "ssh://me:pw@h", "tcp://h:99999", "unix://"] {
            assert!(find(Some(bad), &[]).is_err(), "{bad}");
        }
    }

    #[test]
    fn an_ssh_address_may_name_the_socket() {
        let dial = |address, podman| Endpoint::parse(address, None, podman).map(|it| it.ssh_arguments().join(" "));
        assert_eq!(dial("ssh://me@far/", false).unwrap(), "ssh://me@far docker system dial-stdio");
        assert_eq!(
            dial("ssh://core@far:22/run/podman/podman.sock", true).unwrap(),
            "ssh://core@far:22 podman --url=unix:///run/podman/podman.sock system dial-stdio"
        );
        for bad in ["ssh://far/a;b", "ssh://far/a b", "tcp://far/socket"] {
            assert!(dial(bad, false).is_err(), "{bad}");
        }
    }
}
