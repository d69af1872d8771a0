use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use crate::locked;

/// Accepts connections on loopback until it is dropped.
pub(crate) struct Acceptor {
    pub port: u16,
    closed: Arc<AtomicBool>,
}

impl Acceptor {
    /// Calls `handle` on a thread of its own for each connection.
    pub fn new(handle: impl Fn(TcpStream) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", crate::free_port())).unwrap();
        let acceptor = Self { port: listener.local_addr().unwrap().port(), closed: Arc::default() };
        let (closed, handle) = (acceptor.closed.clone(), Arc::new(handle));
        std::thread::spawn(move || {
            for stream in listener.incoming().take_while(|_| !closed.load(Ordering::SeqCst)).flatten() {
                let handle = handle.clone();
                std::thread::spawn(move || handle(stream));
            }
        });
        acceptor
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.closed.store(true, Ordering::SeqCst);
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

/// A TCP relay on loopback that can be cut, to lose a backend without disturbing other tests.
pub struct Relay {
    acceptor: Acceptor,
    /// The ends of its connections; `None` while it is cut.
    open: Arc<Ends>,
    /// What clients must send, and how much more often, for it to be cut.
    tripwire: Arc<Mutex<Option<(String, usize)>>>,
}

type Ends = Mutex<Option<Vec<TcpStream>>>;

fn cut(open: &Ends) {
    for end in locked(open).take().into_iter().flatten() {
        let _ = end.shutdown(Shutdown::Both);
    }
}

fn pump(mut from: &TcpStream, mut to: &TcpStream, watch: impl Fn(&[u8])) {
    let _ = to.set_nodelay(true);
    let mut buffer = vec![0; 64 << 10];
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        watch(&buffer[..count]);
        if to.write_all(&buffer[..count]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}

impl Relay {
    /// Relays to `HOST:PORT`.
    pub fn to(target: &str) -> Self {
        let open = Arc::new(Mutex::new(Some(vec![])));
        let tripwire = Arc::new(Mutex::new(None::<(String, usize)>));
        let (target, shared, wire) = (target.to_owned(), open.clone(), tripwire.clone());
        let acceptor = Acceptor::new(move |client| {
            let Ok(server) = TcpStream::connect(&target) else { return };
            match locked(&shared).as_mut() {
                Some(open) => open.extend([&client, &server].map(|end| end.try_clone().unwrap())),
                None => return,
            }
            let watch = |sent: &[u8]| {
                let is_reached = |(text, left): &mut (String, usize)| {
                    *left -= usize::from(String::from_utf8_lossy(sent).contains(&**text));
                    *left == 0
                };
                if locked(&wire).take_if(is_reached).is_some() {
                    cut(&shared);
                }
            };
            std::thread::scope(|scope| {
                scope.spawn(|| pump(&client, &server, watch));
                pump(&server, &client, |_| {});
            });
        });
        Self { acceptor, open, tripwire }
    }

    /// Its port.
    pub fn port(&self) -> u16 {
        self.acceptor.port
    }

    /// Its `HOST:PORT`.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port())
    }

    /// Closes every connection, and closes new ones at once.
    pub fn cut(&self) {
        cut(&self.open);
    }

    /// Cuts it just before clients send `text` for the `nth` time from now, which counts from 1.
    pub fn cut_at(&self, text: &str, nth: usize) {
        *locked(&self.tripwire) = Some((text.to_owned(), nth));
    }

    /// Whether it is cut.
    pub fn is_cut(&self) -> bool {
        locked(&self.open).is_none()
    }

    /// Relays new connections again, and for good.
    pub fn mend(&self) {
        *locked(&self.tripwire) = None;
        locked(&self.open).get_or_insert_default();
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.cut();
    }
}
