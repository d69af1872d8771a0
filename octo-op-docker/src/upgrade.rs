//! Connections that the engine turns over to HTTP/2, for BuildKit. bollard keeps its own to itself.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bollard::BollardRequest;
use futures::FutureExt;
use hyper::body::Incoming;
use hyper::upgrade::Upgraded;
use hyper::{Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use octo_core::{Error, Result};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};

use crate::client::{Client, PATIENCE, unreachable};
use crate::endpoint::Endpoint;

impl Client {
    /// Posts to `path`, and gives the connection once the engine has switched protocols.
    pub async fn upgrade(&self, path: &str, headers: &[(&str, &str)]) -> Result<Upgraded> {
        let start = Request::post(path).header(header::HOST, "docker");
        let start = start.header(header::CONNECTION, "Upgrade").header(header::UPGRADE, "h2c");
        let request = headers.iter().fold(start, |request, (name, value)| request.header(*name, *value));
        let request = request.body(bollard::body_full(bytes::Bytes::new())).map_err(Error::failed)?;
        let answer = tokio::time::timeout(Duration::from_secs(PATIENCE), self.send_alone(request)).await;
        let answer = answer.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
        let response = answer.map_err(|cause| unreachable(&self.endpoint, &cause.to_string()))?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Err(Error::failed(format!("the engine answered {} to BuildKit's {path}", response.status()))
                .with_hint("let a proxy in front of it pass that, or set DOCKER_BUILDKIT=0 for the old builder"));
        }
        hyper::upgrade::on(response).await.map_err(|cause| unreachable(&self.endpoint, &cause.to_string()))
    }

    async fn send_alone(&self, request: BollardRequest) -> io::Result<Response<Incoming>> {
        match &self.endpoint {
            Endpoint::Unix(path) => send(UnixStream::connect(path).await?, request).await,
            Endpoint::Ssh { .. } => self.tunnels.send(request).await,
            Endpoint::Tcp { port, certificates, .. } => {
                let host = self.endpoint.host();
                let stream = TcpStream::connect((host, *port)).await?;
                stream.set_nodelay(true)?;
                let Some(dir) = certificates else { return send(stream, request).await };
                let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
                let connector = tls(dir).map_err(io::Error::other)?;
                send(connector.connect(name, stream).await?, request).await
            }
        }
    }
}

async fn send(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: BollardRequest,
) -> io::Result<Response<Incoming>> {
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await;
    let (mut connection, driver) = handshake.map_err(io::Error::other)?;
    tokio::spawn(driver.with_upgrades().map(drop));
    connection.send_request(request).await.map_err(io::Error::other)
}

fn tls(dir: &Path) -> Result<TlsConnector, Box<dyn std::error::Error + Send + Sync>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_file_iter(dir.join("ca.pem"))?.flatten());
    let chain = CertificateDer::pem_file_iter(dir.join("cert.pem"))?.collect::<Result<_, _>>()?;
    let config = ClientConfig::builder_with_provider(Arc::new(crypto::aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_client_auth_cert(chain, PrivateKeyDer::from_pem_file(dir.join("key.pem"))?)?;
    Ok(Arc::new(config).into())
}
