//! The arguments of the built-in checks, read once for validation, for probing and for backends that probe.

use crate::{Error, Result};

/// The names of the checks.
pub(crate) const NAMES: [&str; 4] = ["check-tcp", "check-open-tcp-port", "check-server-url", "check-grpc"];

/// A built-in check with its arguments.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum BuiltIn {
    /// `check-tcp`: something accepts connections there.
    Tcp(Address),
    /// `check-open-tcp-port`: nothing listens there.
    OpenPort(Address),
    /// `check-server-url`: a GET gives a status below 400. As with Kubernetes' probes, certificates aren't verified.
    #[non_exhaustive]
    Http {
        /// The server.
        address: Address,
        /// The path and query.
        path: String,
        /// Whether to speak HTTPS.
        tls: bool,
    },
    /// `check-grpc`: the health service answers SERVING.
    #[non_exhaustive]
    Grpc {
        /// The server.
        address: Address,
        /// The method's path, `/grpc.health.v1.Health/Check` unless `--endpoint` gives another.
        path: String,
        /// The gRPC service to ask about; empty for the server.
        service: String,
        /// Whether to speak TLS.
        tls: bool,
    },
}

/// Shows no path or command, which may hold a secret.
impl std::fmt::Debug for BuiltIn {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Tcp(address) => f.debug_tuple("Tcp").field(address).finish(),
            Self::OpenPort(address) => f.debug_tuple("OpenPort").field(address).finish(),
            Self::Http { address, .. } => f.debug_struct("Http").field("address", address).finish_non_exhaustive(),
            Self::Grpc { address, .. } => f.debug_struct("Grpc").field("address", address).finish_non_exhaustive(),
        }
    }
}

/// Where a check connects.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Address {
    /// A host and a port. Loopback means the instance that is checked.
    Tcp(String, u16),
    /// A Unix socket of this host.
    Unix(std::path::PathBuf),
}

impl Address {
    /// The port, if this is one of the checked instance, which `service` names too.
    pub(crate) fn own_port(&self, service: &str) -> Option<u16> {
        match self {
            Self::Tcp(host, port)
                if ["127.0.0.1", "localhost", "0.0.0.0", "::1", "::", service].contains(&host.as_str()) =>
            {
                Some(*port)
            }
            _ => None,
        }
    }
}

impl BuiltIn {
    /// Where it connects.
    pub fn address(&self) -> &Address {
        match self {
            Self::Tcp(address) | Self::OpenPort(address) | Self::Http { address, .. } | Self::Grpc { address, .. } => {
                address
            }
        }
    }

    /// The check that `tool` is with `args`, or `None` if `tool` is no built-in check.
    pub fn parse(tool: &str, args: &[String]) -> Result<Option<Self>> {
        let (flags, usage): (&[&str], _) = match tool {
            "check-tcp" | "check-open-tcp-port" => (&["port", "address"], "PORT, or --port and --address"),
            "check-server-url" => (
                &["address", "endpoint", "plaintext", "network"],
                "URL, or --address, --endpoint, --plaintext and --network",
            ),
            "check-grpc" => (
                &["address", "listen", "network", "endpoint", "service", "plaintext"],
                "--address or --listen, --network, --endpoint, --service and --plaintext",
            ),
            _ => return Ok(None),
        };
        let parsed = Flags::parse(args, flags).and_then(|flags| Self::from_flags(tool, &flags));
        parsed.map(Some).map_err(|error| error.context(tool).with_hint(format!("its arguments are {usage}")))
    }

    fn from_flags(tool: &str, flags: &Flags) -> Result<Self> {
        let tls = flags.get("plaintext").is_none_or(|value| value == "false");
        let path = |default: &str| format!("/{}", flags.get("endpoint").unwrap_or(default).trim_start_matches('/'));
        Ok(match (tool, flags.get("")) {
            ("check-tcp", _) => Self::Tcp(flags.address()?),
            ("check-open-tcp-port", _) => Self::OpenPort(flags.address()?),
            ("check-server-url", Some(text)) => {
                let url = url::Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
                let url = url.ok_or_else(|| Error::config("the URL must begin with http:// or https://"))?;
                let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned();
                let address = Address::Tcp(host, url.port_or_known_default().unwrap_or(80));
                let path = url[url::Position::BeforePath..url::Position::AfterQuery].to_owned();
                Self::Http { address, path, tls: url.scheme() == "https" }
            }
            ("check-server-url", None) => Self::Http { address: flags.address()?, path: path(""), tls },
            _ => {
                let service = flags.get("service").unwrap_or_default().to_owned();
                Self::Grpc { address: flags.address()?, path: path("grpc.health.v1.Health/Check"), service, tls }
            }
        })
    }
}

/// A built-in tool's `--name value` and `--name=value` arguments. The one without a name is under `""`.
#[doc(hidden)]
pub struct Flags(Vec<(String, String)>);

impl Flags {
    /// Reads `args`, refusing a name that isn't in `known`. `--plaintext` needs no value.
    pub fn parse(args: &[String], known: &[&str]) -> Result<Self> {
        let (mut flags, mut args) = (Self(vec![]), args.iter());
        while let Some(arg) = args.next() {
            let (name, value) = match arg.strip_prefix("--").map(|flag| flag.split_once('=').ok_or(flag)) {
                None => ("", arg.as_str()),
                Some(Ok(pair)) => pair,
                Some(Err("plaintext")) => ("plaintext", "true"),
                Some(Err(name)) => {
                    (name, args.next().ok_or_else(|| Error::config(format!("--{name} needs a value")))?.as_str())
                }
            };
            if !name.is_empty() && !known.contains(&name) {
                return Err(Error::config(format!("there is no flag --{name}")));
            }
            if flags.get(name).is_some() {
                return Err(Error::config("an argument is given twice"));
            }
            flags.0.push((name.to_owned(), value.to_owned()));
        }
        Ok(flags)
    }

    /// The value of `--name`.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    fn address(&self) -> Result<Address> {
        let given = self.get("address").or(self.get("listen"));
        match (self.get("network").unwrap_or("tcp"), given) {
            ("unix", Some(path)) => return Ok(Address::Unix(path.into())),
            ("tcp" | "unix", _) => {}
            (other, _) => return Err(Error::config(format!("the network is tcp or unix, not `{other}`"))),
        }
        let (host, port) = match (given, self.get("port").or(self.get(""))) {
            (Some(host), Some(port)) => (host, port),
            (Some(both), None) | (None, Some(both)) => both.rsplit_once(':').unwrap_or(("", both)),
            (None, None) => return Err(Error::config("it needs a port")),
        };
        let port = port.parse().map_err(|_| Error::config(format!("`{port}` is not a port")))?;
        Ok(Address::Tcp(if host.is_empty() { "127.0.0.1" } else { host.trim_matches(['[', ']']) }.to_owned(), port))
    }
}
