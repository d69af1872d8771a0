//! The way to a unit's port.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use super::super::bench::{Bench, IDLE, set, texts};
use super::{Checked, if_supported, skip};
use crate::model::{HIGH_PORTS, Port};
use crate::operator::{LogOptions, Role, UnitSpec};
use crate::{Error, Result, text};

const TARGET: u16 = 8080;

/// Answers each connection to `$HOST:$PORT` with `$ANSWER`. BusyBox's `nc` takes every address, so it is only for
/// containers.
const SERVER: &str = r#"trap 'exit 0' TERM
if command -v perl >/dev/null; then
  perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(LocalAddr => "$ENV{HOST}:$ENV{PORT}", Listen => 9, ReuseAddr => 1) or die $!;
$SIG{PIPE} = "IGNORE"; while ($c = $s->accept) { print $c "$ENV{ANSWER}\n"; close $c }' &
elif command -v python3 >/dev/null; then
  python3 -c 'import os, socket
s = socket.create_server((os.environ["HOST"], int(os.environ["PORT"])))
while True: s.accept()[0].sendall(os.environ["ANSWER"].encode() + b"\n")' &
elif [ "$HOST" = 0.0.0.0 ] && command -v nc >/dev/null; then
  while :; do echo "$ANSWER" | nc -l -p "$PORT" || sleep 1; done &
else
  echo "no server"
fi
echo up; sleep 3000 & wait"#;

pub async fn listening(bench: &Bench<'_>) -> Checked {
    let is_host = bench.project.layout.is_host();
    let answer = text::random_id();
    let mut spec = bench.unit("server", Role::Service, SERVER).await?;
    let published = unused_port()?;
    set(&mut spec, "ANSWER", &answer);
    set(&mut spec, "HOST", if is_host { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED });
    set(&mut spec, "PORT", if is_host { published } else { TARGET });
    let is_published_here = is_host || bench.project.can.front;
    if is_published_here {
        publish(&mut spec, published);
    } else {
        spec.service.expose.push(TARGET.to_string());
    }
    if is_host {
        spec.identity.listen.insert(TARGET, published);
    }
    let instance = bench.start(&spec).await?;
    if texts(&bench.lines(&instance, &LogOptions::default()).await?).contains(&"no server".to_owned()) {
        return skip("the unit has no `perl` or `python3` to listen with, nor `nc` in a container");
    }
    // Until here, a wrong route is never followed: it may lead to someone else's server.
    if instance.unit.listen != spec.identity.listen {
        bench.expect("the observed identity's `listen`", &spec.identity.listen, &instance.unit.listen);
        return Ok(());
    }
    if is_published_here {
        await_answer(bench, "its published port", ("127.0.0.1", published), &answer).await?;
        let unit = bench.find(&spec).await?;
        let told = Vec::from_iter(unit.instances.iter().flat_map(|one| &one.ports).map(|it| (it.target, it.port)));
        let expected = (TARGET, published);
        bench.require(told.iter().all(|told| *told == expected), "the observed ports", &format!("{expected:?}"), told);
    }
    let route = if_supported(bench.project.call("reach", bench.operator().reach(&instance, TARGET)).await)?;
    if is_host && !route.relayed && route.port != published {
        bench.expect("the port that `reach` gives", published, route.port);
        return Ok(());
    }
    Ok(await_answer(bench, "the route that `reach` gives", (&route.host, route.port), &answer).await?)
}

pub async fn fronted(bench: &Bench<'_>) -> Checked {
    // The suite holds the published port, as the front would.
    let held = TcpListener::bind("127.0.0.1:0").map_err(Error::failed)?;
    let published = held.local_addr().map_err(Error::failed)?.port();
    let mut spec = bench.unit("idle", Role::Service, IDLE).await?;
    publish(&mut spec, published);
    spec.fronted.insert(TARGET);
    if bench.project.layout.is_host() {
        spec.identity.listen.insert(TARGET, unused_port()?);
    }
    let instance = bench.start(&spec).await?;
    let route = bench.project.call("reach", bench.operator().reach(&instance, TARGET)).await?;
    bench.require(![0, published].contains(&route.port), "the route to a fronted port", "another port", route.port);
    Ok(())
}

fn publish(spec: &mut UnitSpec, port: u16) {
    let host_ip = Some("127.0.0.1".into());
    spec.service.ports.push(Port { target: TARGET, host_ip, published: Some(port.to_string()), ..Port::default() });
}

/// Binding to try a port would race: a child that another thread forks holds the socket until it execs.
fn unused_port() -> Result<u16> {
    let first = getrandom::u32().map_err(Error::failed)? as usize % HIGH_PORTS.len();
    let mut ports = HIGH_PORTS.cycle().skip(first).take(100);
    let unused = ports.find(|port| TcpStream::connect((Ipv4Addr::LOCALHOST, *port)).is_err());
    unused.ok_or_else(|| Error::failed("the suite found no free port"))
}

async fn await_answer(bench: &Bench<'_>, what: &str, address: (&str, u16), answer: &str) -> Result<()> {
    let first_line = || async {
        let mut line = String::new();
        let connection = tokio::net::TcpStream::connect(address).await?;
        BufReader::new(connection.take(100)).read_line(&mut line).await.map(|_| line)
    };
    let ask = || async {
        let said = tokio::time::timeout(Duration::from_secs(5), first_line()).await;
        Ok(said.unwrap_or_else(|late| Err(late.into())).unwrap_or_else(|cause| cause.to_string()))
    };
    let what = format!("the unit answers {answer:?} at {what}, {}:{}", address.0, address.1);
    bench.until(&what, ask, |said| said.trim_end() == answer).await.map(drop)
}
