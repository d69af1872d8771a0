//! A port of a pod on this host's loopback, through the API server.

use std::sync::Arc;
use std::time::Duration;

use octo_core::Result;
use octo_core::operator::Route;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::api::Api;
use crate::exec::pods;

/// The protocol has no half-close, so after a client's last byte the answer is awaited until it pauses this long.
const LINGER: Duration = Duration::from_secs(5);

pub(crate) async fn open(api: Arc<Api>, pod: &str, port: u16) -> Result<Route> {
    // The listener can tell its clients nothing, so a missing permission or pod has to show here.
    api.within_deadline(pods(&api).await?.portforward(pod, &[port])).await?.abort();
    let pod = Arc::<str>::from(pod);
    let mut route = Route::through(move |client| relay(api.clone(), pod.clone(), port, client)).await?;
    route.ends_on_loopback = true;
    Ok(route)
}

async fn relay(api: Arc<Api>, pod: Arc<str>, port: u16, mut client: TcpStream) -> Option<()> {
    let mut forwarder = api.within_deadline(pods(&api).await.ok()?.portforward(&pod, &[port])).await.ok()?;
    let (mut from_pod, mut to_pod) = tokio::io::split(forwarder.take_stream(port)?);
    let refusal = forwarder.take_error(port)?;
    let _ = client.set_nodelay(true);
    let (mut from_client, mut to_client) = client.split();
    let (ending, ended) = tokio::sync::watch::channel(false);
    let upstream = async {
        tokio::select! {
            _ = tokio::io::copy(&mut from_client, &mut to_pod) => {}
            Some(_) = refusal => {}
        }
        ending.send_replace(true);
        std::future::pending().await
    };
    let downstream = async {
        let mut buffer = vec![0; 32 << 10];
        loop {
            let silence = async {
                let _ = ended.clone().wait_for(|ended| *ended).await;
                tokio::time::sleep(LINGER).await;
            };
            let count = tokio::select! {
                read = from_pod.read(&mut buffer) => read.ok().filter(|count| *count > 0)?,
                () = silence => return None,
            };
            to_client.write_all(&buffer[..count]).await.ok()?;
        }
    };
    let result = tokio::select! { result = upstream => result, result = downstream => result };
    forwarder.abort();
    result
}
