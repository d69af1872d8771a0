use std::net::TcpStream;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

/// Below the ephemeral range, so that no outgoing connection takes a port before the test binds it.
const PORTS: Range<u32> = 12_000..30_000;

/// A port on which nothing listens, and that no other running test process has or will get.
pub fn free_port() -> u16 {
    static TRIED: AtomicU32 = AtomicU32::new(0);
    let count = PORTS.end - PORTS.start;
    loop {
        let tried = TRIED.fetch_add(1, Ordering::Relaxed);
        assert!(tried < count, "no port is free");
        let port = (PORTS.start + (std::process::id().wrapping_mul(397) % count + tried) % count) as u16;
        let claim = crate::lock_file(&format!("port-{port}"));
        // Binding to try the port would race: a child that another thread forks holds the socket until it execs.
        if claim.try_lock().is_ok() && TcpStream::connect(("127.0.0.1", port)).is_err() {
            std::mem::forget(claim);
            return port;
        }
    }
}
