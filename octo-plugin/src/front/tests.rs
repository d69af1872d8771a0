//! The proxy between raw clients and raw servers, so that each byte is the test's.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use octo_core::model::Protocol;
use octo_core::operator::Route;
use octo_core::operator::front::{Backend, Front, FrontPort, Routing, Standing};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};

use super::budget::Budget;
use super::service::Service;

const GET: &str = "GET / HTTP/1.1\r\nHost: shop\r\n\r\n";
const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

struct Bench {
    service: Service,
    port: FrontPort,
}

impl Bench {
    async fn new() -> Self {
        Self::with(FrontPort::default(), Budget::new(100)).await
    }

    async fn with(port: FrontPort, budget: Arc<Budget>) -> Self {
        let mut service = Service::restore(Routing::default(), &budget).await;
        loop {
            let free = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
            let port = FrontPort { host_ip: "127.0.0.1".into(), port: free, ..port.clone() };
            if service.hold(Front { ports: vec![port.clone()], home: None }, &BTreeSet::new()).await.is_ok() {
                return Self { service, port };
            }
        }
    }

    async fn admit(&mut self, unit: &str, port: u16, proxy_protocol: bool) {
        let routes = vec![(self.port.clone(), Route::direct("127.0.0.1", port))];
        self.service.admit(unit.into(), String::new(), Backend { routes, proxy_protocol, ..Backend::default() });
        self.service.publish().await;
    }

    async fn replica(&mut self, unit: &str) -> TcpListener {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        self.admit(unit, listener.local_addr().unwrap().port(), false).await;
        listener
    }

    async fn withdraw(&mut self, unit: &str) -> usize {
        let open = self.service.withdraw(unit);
        self.service.publish().await;
        open
    }

    async fn await_drained(&mut self, unit: &str) {
        while self.withdraw(unit).await > 0 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    async fn client(&self, first_words: &str) -> Peer {
        let mut client = Peer(TcpStream::connect(("127.0.0.1", self.port.port)).await.unwrap());
        client.say(first_words).await;
        client
    }
}

struct Peer(TcpStream);

impl Peer {
    async fn of(listener: &TcpListener) -> Self {
        Self(patiently(listener.accept()).await.unwrap().0)
    }

    async fn say(&mut self, text: &str) {
        self.0.write_all(text.as_bytes()).await.unwrap();
    }

    /// All that comes up to and with `end`.
    async fn hear(&mut self, end: &str) -> String {
        let mut heard = vec![];
        while !heard.ends_with(end.as_bytes()) {
            let byte = patiently(self.0.read_u8()).await;
            heard.push(byte.unwrap_or_else(|cause| panic!("{cause} after {}", heard.escape_ascii())));
        }
        String::from_utf8(heard).unwrap()
    }

    async fn rest(&mut self) -> String {
        let mut rest = String::new();
        let _ = patiently(self.0.read_to_string(&mut rest)).await;
        rest
    }

    async fn serve(&mut self, answer: &str) -> String {
        let head = self.hear("\r\n\r\n").await;
        self.say(answer).await;
        head
    }
}

async fn patiently<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(30), work).await.expect("it hangs")
}

fn was_asked(listener: TcpListener) -> bool {
    listener.into_std().unwrap().accept().is_ok()
}

#[tokio::test]
async fn a_request_ends_on_the_old_replica_and_the_next_goes_to_the_new_on_the_same_connection() {
    let mut bench = Bench::new().await;
    let old = bench.replica("old").await;
    let mut client =
        bench.client("GET /a HTTP/1.1\r\nHost: shop\r\nX-Forwarded-For: 10.0.0.1\r\nX-mIxEd: 1\r\n\r\n").await;
    let mut server = Peer::of(&old).await;
    let head = server.hear("\r\n\r\n").await;
    assert!(head.contains("X-Forwarded-For: 10.0.0.1, 127.0.0.1\r\n") && head.contains("X-mIxEd: 1\r\n"), "{head}");

    let new = bench.replica("new").await;
    assert_eq!(bench.withdraw("old").await, 1);
    server.say("HTTP/1.1 200 Fine\r\nConnection: close\r\nContent-Length: 3\r\n\r\nold").await;
    assert_eq!(client.hear("old").await, "HTTP/1.1 200 Fine\r\nContent-Length: 3\r\n\r\nold");
    bench.await_drained("old").await;
    client.say(GET).await;
    Peer::of(&new).await.serve(OK).await;
    assert_eq!(client.hear("ok").await, OK);
}

#[tokio::test]
async fn an_idle_client_holds_no_replica_back_even_if_it_has_never_spoken() {
    let mut bench = Bench::new().await;
    let old = bench.replica("old").await;
    let mut silent = bench.client("").await;
    let mut unused = Peer::of(&old).await;
    let new = bench.replica("new").await;
    bench.await_drained("old").await;
    assert_eq!(unused.rest().await, "");
    silent.say(GET).await;
    Peer::of(&new).await.serve(OK).await;
    assert_eq!(silent.hear("ok").await, OK);
}

#[tokio::test]
async fn a_request_that_reached_no_replica_is_tried_on_another_and_one_that_did_is_not() {
    let mut bench = Bench::new().await;
    let refusing = tokio::net::TcpSocket::new_v4().unwrap();
    refusing.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    bench.admit("a", refusing.local_addr().unwrap().port(), false).await;
    let crashing = bench.replica("b").await;
    let spared = bench.replica("c").await;
    let mut client = bench.client("POST / HTTP/1.1\r\nHost: shop\r\nContent-Length: 5\r\n\r\norder").await;
    Peer::of(&crashing).await.hear("order").await;
    assert!(client.rest().await.starts_with("HTTP/1.1 502"));
    assert!(!was_asked(spared));
}

#[tokio::test]
async fn a_stream_passes_as_it_comes_and_one_that_is_cut_short_shows_it() {
    let mut bench = Bench::new().await;
    let replica = bench.replica("a").await;
    let mut client =
        bench.client("POST / HTTP/1.1\r\nHost: shop\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nup\r\n").await;
    let mut server = Peer::of(&replica).await;
    server.hear("up\r\n").await;
    server.say("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\ndown\r\n").await;
    client.hear("down\r\n").await;
    client.say("0\r\n\r\n").await;
    server.hear("0\r\n\r\n").await;
    assert_eq!(bench.withdraw("a").await, 1);
    drop(server);
    assert_eq!(client.rest().await, "");
    bench.await_drained("a").await;
}

#[tokio::test]
async fn a_websocket_passes_both_ways_and_holds_its_replica() {
    let mut bench = Bench::new().await;
    let replica = bench.replica("a").await;
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
    let mut client = bench.client(&format!("GET / HTTP/1.1\r\nHost: shop\r\n{upgrade}")).await;
    let mut server = Peer::of(&replica).await;
    server.serve(&format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}hello")).await;
    assert!(client.hear("hello").await.contains(upgrade));
    assert_eq!(bench.withdraw("a").await, 1);
    client.say("ping").await;
    server.hear("ping").await;
    drop((client, server));
    bench.await_drained("a").await;
}

#[tokio::test]
async fn requests_that_come_in_pieces_or_all_at_once_are_each_answered() {
    let mut bench = Bench::new().await;
    let replica = bench.replica("a").await;
    tokio::spawn(async move {
        loop {
            let mut server = Peer::of(&replica).await;
            server.serve("HTTP/1.0 200 OK\r\n\r\nok").await;
        }
    });
    let mut client = bench.client(&GET.repeat(40)).await;
    for _ in 0..40 {
        client.hear("ok\r\n0\r\n\r\n").await;
    }
    for piece in ["GE", "T / HTTP/1.1\r\nHo", "st: shop\r\n\r", "\n"] {
        client.say(piece).await;
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    client.0.shutdown().await.unwrap();
    assert!(client.rest().await.ends_with("ok\r\n0\r\n\r\n"));
}

#[tokio::test]
async fn a_body_that_its_replica_did_not_read_is_never_taken_for_a_request() {
    let mut bench = Bench::new().await;
    let replica = bench.replica("a").await;
    let head = format!("POST / HTTP/1.1\r\nHost: shop\r\nContent-Length: {}\r\n\r\n", GET.len() + 1);
    let mut client = bench.client(&format!("{head}x")).await;
    Peer::of(&replica).await.serve("HTTP/1.1 413 Too Large\r\nConnection: close\r\nContent-Length: 2\r\n\r\nno").await;
    client.hear("\r\n\r\nno").await;
    client.say(GET).await;
    client.0.shutdown().await.unwrap();
    assert_eq!(client.rest().await, "");
    assert!(!was_asked(replica));
}

#[tokio::test]
async fn other_protocols_pass_unchanged_whoever_speaks_first() {
    let mut bench = Bench::new().await;
    let replica = bench.replica("a").await;
    let mut client = bench.client("").await;
    let mut server = Peer::of(&replica).await;
    server.say("220 mail\r\n").await;
    client.hear("220 mail\r\n").await;
    client.say(GET).await;
    assert_eq!(server.hear("\r\n\r\n").await, GET);

    let mut client = bench.client("\x16\x03\x01hello").await;
    client.0.shutdown().await.unwrap();
    let mut server = Peer::of(&replica).await;
    assert_eq!(server.rest().await, "\x16\x03\x01hello");
    server.say("last words").await;
    drop(server);
    assert_eq!(client.rest().await, "last words");
}

#[tokio::test]
async fn an_opaque_port_passes_http_as_bytes_and_can_announce_the_client() {
    let mut bench = Bench::with(FrontPort { is_opaque: true, ..FrontPort::default() }, Budget::new(100)).await;
    let replica = TcpListener::bind("127.0.0.1:0").await.unwrap();
    bench.admit("a", replica.local_addr().unwrap().port(), true).await;
    let client = bench.client(GET).await;
    let ports = format!("{} {}", client.0.local_addr().unwrap().port(), bench.port.port);
    assert_eq!(
        Peer::of(&replica).await.hear("\r\n\r\n").await,
        format!("PROXY TCP4 127.0.0.1 127.0.0.1 {ports}\r\n{GET}")
    );
}

#[tokio::test]
async fn a_replica_that_is_out_gets_nothing_and_one_that_is_starting_only_what_is_left() {
    let mut bench = Bench::new().await;
    let [out, starting, ready] = [bench.replica("a").await, bench.replica("b").await, bench.replica("c").await];
    bench.service.judge([("a".into(), Standing::Out), ("b".into(), Standing::Starting)].into());
    bench.service.publish().await;
    for _ in 0..3 {
        let _client = bench.client("PING\r\n").await;
        Peer::of(&ready).await.hear("PING\r\n").await;
    }
    drop(ready);
    let _client = bench.client("PING\r\n").await;
    Peer::of(&starting).await.hear("PING\r\n").await;
    assert!(!was_asked(out));
}

#[tokio::test]
async fn idle_clients_make_way_when_descriptors_run_out() {
    let mut bench = Bench::with(FrontPort::default(), Budget::new(2)).await;
    let replica = bench.replica("a").await;
    let mut idle = bench.client("").await;
    let _unused = Peer::of(&replica).await;
    let mut client = bench.client(GET).await;
    Peer::of(&replica).await.serve(OK).await;
    assert_eq!(client.hear("ok").await, OK);
    assert_eq!(idle.rest().await, "");
}

#[tokio::test]
async fn datagrams_follow_the_replicas() {
    let mut bench = Bench::with(FrontPort { protocol: Protocol::Udp, ..FrontPort::default() }, Budget::new(100)).await;
    let client = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    client.connect(("127.0.0.1", bench.port.port)).await.unwrap();
    // A socket that is connected elsewhere refuses everyone else.
    bench.admit("gone", client.local_addr().unwrap().port(), false).await;
    for unit in ["old", "new"] {
        let replica = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        bench.admit(unit, replica.local_addr().unwrap().port(), false).await;
        client.send(b"?").await.unwrap();
        let (_, front) = patiently(replica.recv_from(&mut [0; 8])).await.unwrap();
        replica.send_to(unit.as_bytes(), front).await.unwrap();
        let mut answer = [0; 3];
        patiently(client.recv(&mut answer)).await.unwrap();
        assert_eq!(answer, unit.as_bytes());
        bench.await_drained(unit).await;
    }
}

#[tokio::test]
async fn a_connection_that_has_carried_a_body_serves_no_other_client() {
    let mut bench = Bench::new().await;
    let replica = bench.replica("a").await;
    let mut other = bench.client(GET).await;
    Peer::of(&replica).await.serve("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\r\nok").await;
    other.hear("ok").await;
    let mut client = bench.client("GET / HTTP/1.1\r\nHost: shop\r\nContent-Length: 6\r\n\r\nPOST /").await;
    let mut sloppy = Peer::of(&replica).await;
    sloppy.serve(OK).await;
    client.hear("ok").await;
    other.say(GET).await;
    assert!(Peer::of(&replica).await.serve(OK).await.starts_with("GET / "));
    drop(client);
    assert_eq!(sloppy.rest().await, "POST /");
}

#[tokio::test]
async fn a_request_whose_client_has_left_ends_at_its_replica_too() {
    let mut bench = Bench::new().await;
    let replica = bench.replica("a").await;
    let client = bench.client(GET).await;
    let mut server = Peer::of(&replica).await;
    server.serve("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n").await;
    drop(client);
    assert_eq!(server.rest().await, "");
    bench.await_drained("a").await;
}

#[tokio::test]
async fn an_http2_stream_that_its_replica_never_looked_at_goes_to_the_next_or_is_refused() {
    const SETTINGS: &[u8] = &[0, 0, 0, 4, 0, 0, 0, 0, 0];
    const GOAWAY_BEFORE_ANY_STREAM: &[u8] = &[0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    const STATUS_200: &[u8] = &[0, 0, 1, 1, 5, 0, 0, 0, 1, 0x88];
    let mut bench = Bench::new().await;
    let replica = bench.replica("a").await;
    let (mut sender, connection) = h2::client::handshake(bench.client("").await.0).await.unwrap();
    tokio::spawn(connection);
    let serve = async |reply: &[u8]| {
        let mut server = Peer::of(&replica).await;
        server.0.write_all(SETTINGS).await.unwrap();
        let mut heard = vec![];
        // The type, flags and stream of the request's HEADERS frame.
        while !matches!(heard[..], [.., 1, 4 | 5, 0, 0, 0, 1]) {
            heard.push(patiently(server.0.read_u8()).await.unwrap());
        }
        server.0.write_all(reply).await.unwrap();
        server
    };
    let request = || hyper::Request::post("http://shop/").body(()).unwrap();

    let (answer, _body) = sender.send_request(request(), false).unwrap();
    let _leaving = serve(GOAWAY_BEFORE_ANY_STREAM).await;
    assert_eq!(patiently(answer).await.unwrap_err().reason(), Some(h2::Reason::REFUSED_STREAM));

    let (answer, _) = sender.send_request(request(), true).unwrap();
    let _servers = [serve(GOAWAY_BEFORE_ANY_STREAM).await, serve(STATUS_200).await];
    assert_eq!(patiently(answer).await.unwrap().status(), 200);
}

#[tokio::test]
async fn a_target_with_raw_json_passes_and_its_body_is_left_alone() {
    let mut bench = Bench::new().await;
    let replica = bench.replica("a").await;
    let mut client = bench.client("POST /?q={\"a\":1} HTTP/1.1\r\nHost: shop\r\nContent-Length: 3\r\n\r\n\"b\"").await;
    let mut server = Peer::of(&replica).await;
    assert!(server.hear("\r\n\r\n\"b\"").await.starts_with("POST /?q={%22a%22:1} HTTP/1.1\r\n"));
    server.say("HTTP/1.1 200 OK\r\nX(odd): 1\r\nContent-Length: 2\r\n\r\nok").await;
    assert_eq!(client.hear("ok").await, OK);
    for _ in 0..4 {
        client.say("GET /<a> HTTP/1.1\r\nIf-Match: \"b\"\r\n\r\n").await;
        let mut first = [0];
        // The front may keep its connection to the replica, or make another.
        server = tokio::select! {
            new = Peer::of(&replica) => new,
            Ok(1..) = server.0.peek(&mut first) => server,
        };
        assert!(server.serve(OK).await.starts_with("GET /%3Ca%3E HTTP/1.1\r\nIf-Match: \"b\"\r\n"));
        client.hear("ok").await;
    }
}

#[tokio::test]
async fn a_client_that_closes_its_half_after_a_long_upload_gets_its_answer() {
    let mut bench = Bench::new().await;
    let replica = bench.replica("a").await;
    let mut client = bench.client("POST / HTTP/1.1\r\nHost: shop\r\nContent-Length: 5\r\n\r\nord").await;
    let mut server = Peer::of(&replica).await;
    server.hear("ord").await;
    tokio::time::sleep(Duration::from_millis(6500)).await;
    client.say("er").await;
    client.0.shutdown().await.unwrap();
    server.hear("er").await;
    server.say(OK).await;
    assert_eq!(client.rest().await, OK);
}
