//! What holds for kept-alive connections where a Service, and no front, spreads them. The manual states exactly this.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use octo_tests::{Backend, Load, eventually, http};

use super::{Site, version_at};

/// The version that answers on a kept connection. `None` once that is closed.
fn ask(connection: &mut BufReader<TcpStream>) -> Option<String> {
    connection.get_mut().write_all(b"GET / HTTP/1.1\r\nHost: web\r\n\r\n").ok()?;
    let head: Vec<String> = connection.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: "))?.parse().ok()?;
    let body = std::io::read_to_string(connection.take(length)).ok()?;
    body.split(' ').next().map(str::to_owned)
}

#[test]
fn a_kept_connection_stays_with_its_pod_and_ends_with_it_while_new_ones_lose_nothing() {
    let site = Site::on(Backend::Kubernetes);
    site.deploy("v1").ok();
    let address = site.address();
    http::await_body(&address, "/", "v1 ");
    let stream = TcpStream::connect(&address).unwrap();
    stream.set_read_timeout(Some(std::time::Duration::from_secs(20))).unwrap();
    let mut kept = BufReader::new(stream);
    assert_eq!(ask(&mut kept).as_deref(), Some("v1"));

    let load = Load::on(&address);
    site.write("v2");
    let update = site.sandbox.spawn("start");
    eventually("the kept connection is closed", || ask(&mut kept).inspect(|it| assert_eq!(it, "v1")).is_none());
    assert_eq!(version_at(&address), "v2");
    update.wait().ok();
    let lost: Vec<_> = load.finish().into_iter().filter_map(Result::err).collect();
    assert!(lost.is_empty(), "{lost:#?}");
}
