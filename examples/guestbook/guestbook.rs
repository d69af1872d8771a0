//! Both servers of the guestbook. `guestbook store ADDRESS` keeps the entries, and `guestbook web ADDRESS` shows them.
//!
//! The store reads two lines, the token and a new entry or nothing, and answers with every entry.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

/// The most that is read of a request.
const LIMIT: u64 = 16 * 1024;

fn main() -> io::Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let (serve, address): (fn(&TcpStream) -> io::Result<()>, _) = match &args[..] {
        [role, address] if role == "store" => (store, address),
        [role, address] if role == "web" => (web, address),
        _ => return Err(io::Error::other("usage: guestbook store|web ADDRESS")),
    };
    let listener = TcpListener::bind(address)?;
    println!("listening on {address}");
    for client in listener.incoming() {
        let client = client?;
        client.set_read_timeout(Some(Duration::from_secs(30)))?;
        std::thread::spawn(move || serve(&client).unwrap_or_else(|error| eprintln!("{error}")));
    }
    Ok(())
}

fn setting(name: &str) -> io::Result<String> {
    std::env::var(name).map_err(|_| io::Error::other(format!("{name} is not set")))
}

fn store(mut client: &TcpStream) -> io::Result<()> {
    let mut lines = BufReader::new(client.take(LIMIT)).lines();
    let (Some(token), Some(entry)) = (lines.next().transpose()?, lines.next().transpose()?) else { return Ok(()) };
    if token != setting("TOKEN")? {
        return Err(io::Error::other("refused a wrong token"));
    }
    let path = setting("ENTRIES")?;
    let mut file = File::options().create(true).append(true).open(&path)?;
    if !entry.is_empty() {
        file.write_all(format!("{entry}\n").as_bytes())?;
        println!("stored an entry");
    }
    client.write_all(&fs::read(path)?)
}

fn ask_store(entry: &str) -> io::Result<String> {
    let mut store = TcpStream::connect(setting("STORE")?)?;
    store.write_all(format!("{}\n{}\n", setting("TOKEN")?, entry.replace(char::is_control, " ")).as_bytes())?;
    io::read_to_string(store)
}

fn web(mut client: &TcpStream) -> io::Result<()> {
    let mut request = BufReader::new(client.take(LIMIT));
    let lines = request.by_ref().lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).map(|line| line.to_lowercase()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length:")?.trim().parse().ok());
    let form = io::read_to_string(request.take(length.unwrap_or(0)))?;
    let Some(first) = head.first() else { return Ok(()) };
    let answer = match first.split(' ').collect::<Vec<_>>()[..] {
        ["get", "/health", _] => Ok(("200 OK", "ok".to_owned())),
        ["get", "/", _] => page().map(|page| ("200 OK", page)),
        ["post", "/", _] => {
            let entry = decode(form.strip_prefix("entry=").unwrap_or_default());
            ask_store(&entry).map(|_| ("303 See Other\r\nLocation: /", String::new()))
        }
        _ => Ok(("404 Not Found", "not found".to_owned())),
    };
    let (status, body) = answer.unwrap_or_else(|error| ("502 Bad Gateway", format!("the store is away: {error}")));
    let headers = format!("Content-Type: text/html; charset=utf-8\r\nContent-Length: {}", body.len());
    client.write_all(format!("HTTP/1.1 {status}\r\nConnection: close\r\n{headers}\r\n\r\n{body}").as_bytes())
}

fn page() -> io::Result<String> {
    let escape = |text: &str| text.replace('&', "&amp;").replace('<', "&lt;");
    let title = escape(&setting("TITLE")?);
    let entries: String = ask_store("")?.lines().rev().map(|entry| format!("<li>{}</li>\n", escape(entry))).collect();
    Ok(format!(
        "<!doctype html>\n<title>{title}</title>\n<h1>{title}</h1>\n\
         <form method=post><input name=entry aria-label=Entry required> <button>Sign</button></form>\n\
         <ul>\n{entries}</ul>\n"
    ))
}

/// Undoes a form's encoding.
fn decode(text: &str) -> String {
    let text = text.replace('+', " ");
    let mut parts = text.split('%');
    let mut bytes = parts.next().unwrap_or_default().as_bytes().to_vec();
    for part in parts {
        let (code, rest) = part.split_at_checked(2).unwrap_or(("", part));
        bytes.push(u8::from_str_radix(code, 16).unwrap_or(b'?'));
        bytes.extend(rest.bytes());
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
