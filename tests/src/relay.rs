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
    open: Arc<Mutex<Option<Vec<TcpStream>>>>,
}

impl Relay {
    /// Relays to `HOST:PORT`.
    pub fn to(target: &str) -> Self {
        let open = Arc::new(Mutex::new(Some(vec![])));
        let (target, shared) = (target.to_owned(), open.clone());
        let acceptor = Acceptor::new(move |client| {
            let Ok(server) = TcpStream::connect(&target) else { return };
            match locked(&shared).as_mut() {
                Some(open) => open.extend([&client, &server].map(|end| end.try_clone().unwrap())),
                None => return,
            }
            let pump = |mut from: &TcpStream, mut to: &TcpStream| {
                let _ = to.set_nodelay(true);
                let _ = std::io::copy(&mut from, &mut to);
                let _ = to.shutdown(Shutdown::Write);
            };
            std::thread::scope(|scope| {
                scope.spawn(|| pump(&client, &server));
                pump(&server, &client);
            });
        });
        Self { acceptor, open }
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
        for end in locked(&self.open).take().into_iter().flatten() {
            let _ = end.shutdown(Shutdown::Both);
        }
    }

    /// Relays new connections again.
    pub fn mend(&self) {
        locked(&self.open).get_or_insert_default();
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.cut();
    }
}
