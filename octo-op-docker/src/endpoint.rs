//! Finds the engine as the docker CLI does.

use std::path::{Path, PathBuf};

use octo_core::operator::Destination;
use octo_core::ssh::Address;
use octo_core::{Error, Result, text};
use url::Url;

use crate::cli_config::CliConfig;

pub(crate) const DEFAULT_SOCKET: &str = "/var/run/docker.sock";

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Endpoint {
    Unix(PathBuf),
    /// `certificates` is the folder of `ca.pem`, `cert.pem` and `key.pem`; without it there is no TLS.
    Tcp {
        host: String,
        port: u16,
        certificates: Option<PathBuf>,
    },
    /// `socket` is the engine's at the other end, unless it is empty.
    Ssh {
        address: Address,
        socket: String,
        podman: bool,
    },
}

impl Endpoint {
    /// `host` is `octoctl.host`, which wins over the variables and the current context.
    pub fn find(host: Option<&str>, config: &CliConfig) -> Result<Self> {
        let variable = |name| config.environment.non_empty(name);
        let host = host.filter(|host| !host.is_empty());
        if let Some(host) = host.or(variable(if config.podman { "CONTAINER_HOST" } else { "DOCKER_HOST" })) {
            let tls = variable("DOCKER_TLS_VERIFY").or(variable("DOCKER_TLS")).is_some() || host.starts_with("https:");
            let certificates = variable("DOCKER_CERT_PATH").map_or_else(|| config.dir.clone(), PathBuf::from);
            return Self::parse(host, tls.then_some(certificates), config.podman);
        }
        match config.current_context().filter(|name| !config.podman && !["", "default"].contains(name)) {
            Some(context) => Self::of_context(context, &config.dir),
            None => Ok(Self::of_this_machine(config)),
        }
    }

    pub fn of_this_machine(config: &CliConfig) -> Self {
        let runtime = |rest| config.environment.non_empty("XDG_RUNTIME_DIR").map(|dir| Path::new(dir).join(rest));
        if config.podman {
            let own = runtime("podman/podman.sock").filter(|_| !nix::unistd::geteuid().is_root());
            return Self::Unix(own.unwrap_or_else(|| "/run/podman/podman.sock".into()));
        }
        let rootless = runtime("docker.sock").filter(|socket| socket.exists() && !Path::new(DEFAULT_SOCKET).exists());
        Self::Unix(rootless.unwrap_or_else(|| DEFAULT_SOCKET.into()))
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
            "ssh" => {
                let address = Address::parse(&format!("ssh://{}", url.authority())).ok_or_else(bad)?;
                Ok(Self::Ssh { address, socket, podman })
            }
            _ => Err(bad()),
        }
    }

    pub fn url(&self) -> String {
        match self {
            Self::Unix(path) => format!("unix://{}", path.display()),
            Self::Tcp { host, port, .. } => format!("tcp://{host}:{port}"),
            Self::Ssh { address, socket, .. } => format!("{address}{socket}"),
        }
    }

    /// The command that connects to the engine at the other end of ssh.
    pub fn dial_command(&self) -> Vec<String> {
        let Self::Ssh { socket, podman, .. } = self else { return vec![] };
        let (program, flag) = if *podman { ("podman", "--url") } else { ("docker", "--host") };
        let mut arguments = vec![program.to_owned()];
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
            Self::Tcp { host, .. } => host.trim_matches(['[', ']']),
            Self::Ssh { address, .. } => address.host(),
        }
    }

    /// The socket on the engine's own host, if the address tells.
    pub fn named_socket(&self) -> Option<&str> {
        match self {
            Self::Unix(path) => path.to_str(),
            Self::Ssh { socket, .. } => Some(socket.as_str()).filter(|socket| !socket.is_empty()),
            Self::Tcp { .. } => None,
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
        let dial = |address, podman| Endpoint::parse(address, None, podman).map(|it| it.dial_command().join(" "));
        assert_eq!(dial("ssh://me@far/", false).unwrap(), "docker system dial-stdio");
        assert_eq!(
            dial("ssh://core@far:22/run/podman/podman.sock", true).unwrap(),
            "podman --url=unix:///run/podman/podman.sock system dial-stdio"
        );
        for bad in ["ssh://far/a;b", "ssh://far/a b", "tcp://far/socket"] {
            assert!(dial(bad, false).is_err(), "{bad}");
        }
    }
}
