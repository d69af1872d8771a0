//! A service for tests: `octo-fixture ADDRESS VERSION [--sick]` serves HTTP at `HOST:PORT`, or a bare port on every address.
//!
//! | path | answer |
//! |---|---|
//! | `/health` | 200, or 503 while it is sick |
//! | `/sick`, `/heal` | switch its health |
//! | `/slow/MILLISECONDS` | as `/`, after that time |
//! | `/exit/STATUS` | as `/`; then it ends with that status |
//! | anything else | `VERSION INSTANCE`, which differs for each process; 503 while it is sick |
//!
//! On SIGTERM it answers the connections that have reached it, and ends with status 0.
//! `octo-fixture --check PORT` is a health check for it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::process::{ExitCode, exit};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigHandler, Signal, signal};

static ENDING: AtomicBool = AtomicBool::new(false);
static SICK: AtomicBool = AtomicBool::new(false);

fn main() -> io::Result<ExitCode> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--check", port] => check(port),
        [address, version] => serve(address, version),
        [address, version, "--sick"] => {
            SICK.store(true, SeqCst);
            serve(address, version)
        }
        _ => Err(io::Error::other("usage: octo-fixture ADDRESS VERSION [--sick] | --check PORT")),
    }
}

fn check(port: &str) -> io::Result<ExitCode> {
    let (mut stream, mut answer) = (TcpStream::connect(format!("127.0.0.1:{port}"))?, String::new());
    stream.write_all(b"GET /health HTTP/1.0\r\n\r\n")?;
    stream.read_to_string(&mut answer)?;
    Ok(if answer.starts_with("HTTP/1.1 200") { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

extern "C" fn note_signal(_: nix::libc::c_int) {
    ENDING.store(true, SeqCst);
}

fn serve(address: &str, version: &str) -> io::Result<ExitCode> {
    let (host, port) = address.rsplit_once(':').unwrap_or(("0.0.0.0", address));
    // SAFETY: the handler only stores to an atomic.
    unsafe { signal(Signal::SIGTERM, SigHandler::Handler(note_signal)) }?;
    let listener = TcpListener::bind(format!("{host}:{port}"))?;
    listener.set_nonblocking(true)?;
    let name = format!("{version} {:x}", SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos());
    println!("{version} listening on {port}");
    std::thread::scope(|scope| {
        loop {
            match listener.accept() {
                Ok((stream, _)) => drop(scope.spawn(|| answer(stream, &name))),
                Err(_) if ENDING.load(SeqCst) => return drop(listener),
                Err(_) => drop(poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], 250_u8)),
            }
        }
    });
    println!("{version} ended");
    Ok(ExitCode::SUCCESS)
}

fn answer(mut stream: TcpStream, name: &str) -> io::Result<()> {
    stream.set_read_timeout(Some(Duration::from_secs(30)))?;
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else { return Ok(()) };
    let switch = matches!(path, "/sick" | "/heal");
    if switch {
        SICK.store(path == "/sick", SeqCst);
    }
    if let Some(pause) = path.strip_prefix("/slow/").and_then(|pause| pause.parse().ok()) {
        std::thread::sleep(Duration::from_millis(pause));
    }
    let status = if SICK.load(SeqCst) && !switch { "503 Sick" } else { "200 OK" };
    let reply = format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{name}", name.len());
    stream.write_all(reply.as_bytes())?;
    if let Some(status) = path.strip_prefix("/exit/").and_then(|status| status.parse().ok()) {
        exit(status);
    }
    Ok(())
}
