//! Certificates without the internet: Pebble, the ACME test server, and a client that trusts only its root.

use std::error::Error;
use std::net::TcpStream;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::Request;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tempfile::TempDir;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::ServerName;

use crate::{PATIENCE, Running, eventually_ok, free_port, http, lab, run, spawn};

/// A lifetime for certificates that no test outlasts.
pub const LONG: Duration = Duration::from_secs(3600);

/// An image in the lab's registry with BusyBox, and Debian's Caddy on its PATH.
pub fn caddy_image() -> String {
    lab::image("caddy", &["/usr/bin/caddy"])
}

/// A certificate authority that really validates, with a DNS server of its own. Both end when it is dropped.
pub struct Pebble {
    directory: String,
    ca: String,
    root: String,
    dns_control: String,
    server: Running,
    _dns: Running,
    _dir: TempDir,
}

/// A host name at an address, as a client that trusts one root reaches it.
#[derive(Clone)]
pub struct Site {
    pub(crate) address: String,
    pub(crate) host: String,
    root: String,
}

/// What a [`Site`] answered.
#[derive(Debug)]
pub struct Answer {
    /// Such as 200.
    pub status: u16,
    /// Its body.
    pub text: String,
    /// The SHA-256 of the server's certificate.
    pub certificate: String,
}

impl Pebble {
    /// Starts it on `listen`, an IPv4 address of this host. It sends its challenges to these HTTP and HTTPS ports of
    /// loopback, or of the address given to [`Pebble::resolve_to`]. Its certificates are valid for `lifetime`.
    pub fn start(listen: &str, [http_port, https_port]: [u16; 2], lifetime: Duration) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let (certificate, key) = (dir.path().join("certificate.pem"), dir.path().join("key.pem"));
        let mut openssl = Command::new("openssl");
        openssl.args("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=pebble".split(' '));
        openssl.args(["-addext", &format!("subjectAltName=IP:{listen},IP:127.0.0.1")]);
        run(openssl.arg("-out").arg(&certificate).arg("-keyout").arg(&key)).ok();

        let [dns_address, dns_control, control] = [(); 3].map(|()| format!("127.0.0.1:{}", free_port()));
        let mut dns = Command::new("pebble-challtestsrv");
        dns.args(["-http01=", "-https01=", "-tlsalpn01=", "-defaultIPv6="]);
        let dns = spawn(dns.args(["-dns01", &dns_address, "-management", &dns_control]));

        let address = format!("{listen}:{}", free_port());
        let settings = json!({"pebble": {
            "listenAddress": address, "managementListenAddress": control,
            "certificate": certificate, "privateKey": key,
            "httpPort": http_port, "tlsPort": https_port, "certificateValidityPeriod": lifetime.as_secs(),
        }});
        let settings_file = dir.path().join("pebble.json");
        std::fs::write(&settings_file, settings.to_string()).unwrap();
        let mut server = Command::new("pebble");
        // By default it sleeps and refuses at random. Without reuse, a renewal has to pass a challenge too.
        server.envs([("PEBBLE_VA_NOSLEEP", "1"), ("PEBBLE_WFE_NONCEREJECT", "0"), ("PEBBLE_AUTHZREUSE", "0")]);
        let server = spawn(server.args(["-dnsserver", &dns_address, "-config"]).arg(settings_file));

        for address in [&dns_address, &dns_control, &control, &address] {
            eventually_ok(&format!("Pebble listens on {address}"), || TcpStream::connect(address));
        }
        let mut curl = Command::new("curl");
        curl.args(["-q", "-fsS", "--noproxy", "*", "--cacert"]).arg(&certificate);
        let root = run(curl.arg(format!("https://{control}/roots/0"))).ok().stdout;
        let ca = std::fs::read_to_string(certificate).unwrap();
        Self { directory: format!("https://{address}/dir"), ca, root, dns_control, server, _dns: dns, _dir: dir }
    }

    /// From now on every name leads its challenges to this IPv4 address.
    pub fn resolve_to(&self, ip: &str) {
        let answer = http::request(&self.dns_control, "POST", "/set-default-ipv4", &json!({"ip": ip}).to_string());
        assert_eq!(answer.unwrap().status, 200);
    }

    /// The URL of its ACME directory: the chart's `directory`.
    pub fn directory(&self) -> &str {
        &self.directory
    }

    /// The PEM text to trust for that URL: the chart's `ca`.
    pub fn ca(&self) -> &str {
        &self.ca
    }

    /// The PEM text of the root of the certificates that it issues.
    pub fn root(&self) -> &str {
        &self.root
    }

    /// What it has logged, which names each host that it was asked to validate.
    pub fn log(&self) -> String {
        self.server.stdout()
    }

    /// `host`, served at `HOST:PORT` with a certificate of this authority.
    pub fn site(&self, address: &str, host: &str) -> Site {
        Site { address: address.to_owned(), host: host.to_owned(), root: self.root.clone() }
    }
}

impl Site {
    /// Gets `path` on a new connection, and never tries again.
    pub fn get(&self, path: &str) -> Result<Answer, Box<dyn Error>> {
        self.send(Request::get(path).header("host", &self.host).body(Empty::new())?)
    }

    /// As [`Site::get`], for any request without a body.
    pub fn send(&self, request: Request<Empty<Bytes>>) -> Result<Answer, Box<dyn Error>> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async { tokio::time::timeout(PATIENCE, self.exchange(request)).await })?
    }

    /// Waits until `/` answers 200 with `text` in its body.
    #[track_caller]
    pub fn await_body(&self, text: &str) -> Answer {
        eventually_ok(&format!("https://{} answers {text:?}", self.host), || match self.get("/") {
            Ok(answer) if answer.status == 200 && answer.text.contains(text) => Ok(answer),
            other => Err(format!("{other:?}")),
        })
    }

    async fn exchange(&self, request: Request<Empty<Bytes>>) -> Result<Answer, Box<dyn Error>> {
        let stream = tokio::net::TcpStream::connect(&self.address).await?;
        let (stream, certificate) = self.secure(stream, "http/1.1").await?;
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let response = sender.send_request(request).await?;
        let status = response.status().as_u16();
        let text = String::from_utf8(response.into_body().collect().await?.to_bytes().into())?;
        Ok(Answer { status, text, certificate })
    }

    /// A whole handshake, never a resumed one, so the chain is verified each time. Also gives the certificate's hash.
    pub(crate) async fn secure(
        &self,
        stream: tokio::net::TcpStream,
        protocol: &str,
    ) -> Result<(TlsStream<tokio::net::TcpStream>, String), Box<dyn Error>> {
        let mut settings = crate::tls::settings_for_one_handshake(&self.root)?;
        settings.alpn_protocols = vec![protocol.into()];
        let name = ServerName::try_from(self.host.clone())?;
        let stream = TlsConnector::from(Arc::new(settings)).connect(name, stream).await?;
        let chain = stream.get_ref().1.peer_certificates().ok_or("no certificate")?;
        let certificate = octo_core::text::sha256(&chain[0]);
        Ok((stream, certificate))
    }
}
