//! Runs a command on a server through the user's own `ssh`, and tells why that has failed.

use std::fmt;
use std::io;
use std::path::Path;
use std::process::Stdio;

use tokio::process::{Child, Command};
use url::Url;

use crate::{Environment, Error};

/// No question is asked, and a connection that has gone silent ends within a minute.
const OPTIONS: [&str; 7] = ["-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30", "-o", "ServerAliveInterval=15"];

/// `ssh://[USER@]HOST[:PORT]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    host: String,
    authority: String,
}

impl Address {
    /// `None` if `text` is no such address, or has a password, or would be an option to ssh.
    pub fn parse(text: &str) -> Option<Self> {
        let url = Url::parse(text).ok().filter(|url| url.scheme() == "ssh" && url.password().is_none())?;
        let is_bare = ["", "/"].contains(&url.path()) && url.query().is_none() && url.fragment().is_none();
        let host =
            url.host_str().filter(|host| is_bare && !host.starts_with('-') && !url.authority().starts_with('-'))?;
        Some(Self { host: host.trim_matches(['[', ']']).to_owned(), authority: url.authority().to_owned() })
    }

    /// The server's name or address.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// Starts ssh with pipes for its three streams. The shell at the other end reads the words of `command`.
    pub fn run(&self, command: &[String], environment: &Environment) -> io::Result<Child> {
        let ssh = environment.find_program("ssh", Path::new("/")).ok_or_else(|| io::Error::other(NO_SSH))?;
        let mut ssh = Command::new(ssh);
        ssh.args(OPTIONS).arg("--").arg(self.to_string()).args(command).env_clear().envs(environment.iter());
        // In a group of its own, so that Ctrl-C leaves it for the requests that clean up. It ends with its input.
        ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        ssh.kill_on_drop(true).spawn()
    }

    /// The error for a connection that failed, given what ssh has `said`.
    pub fn explain(&self, said: &str) -> Error {
        let last = said.trim().lines().next_back().unwrap_or_default().trim();
        let says = |words: &[&str]| words.iter().any(|word| said.contains(word));
        let (cause, hint) = if says(&[NO_SSH]) {
            (NO_SSH, "install OpenSSH's client".to_owned())
        } else if says(&["HOST IDENTIFICATION HAS CHANGED", "has changed and you have requested strict checking"]) {
            let hint = "if the server was set up anew, remove its old key with `ssh-keygen -R`; if not, don't connect";
            ("its host key has changed", hint.to_owned())
        } else if says(&["Host key verification failed"]) {
            (
                "its host key is unknown",
                format!("run `ssh {self}` once and check the key; in CI, add it to known_hosts"),
            )
        } else if says(&["Permission denied (", "Too many authentication failures"]) {
            let hint =
                format!("`ssh {self}` must log in with no question: use `ssh-copy-id`, and `ssh-add` for a passphrase");
            ("it refuses the login", hint)
        } else if says(&["Could not resolve hostname"]) {
            ("its name is unknown", "check the address, and ~/.ssh/config".to_owned())
        } else if says(&["ssh: connect to host"]) {
            ("it doesn't answer", "check the address and port, and that sshd runs there".to_owned())
        } else {
            ("the connection has ended", "run the command again; it goes on from where this one has got to".to_owned())
        };
        let detail = if last.is_empty() || last == cause { String::new() } else { format!(" ({last})") };
        Error::unavailable(format!("{self}: {cause}{detail}")).with_hint(hint)
    }
}

const NO_SSH: &str = "ssh is not on PATH";

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ssh://{}", self.authority)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_never_an_option_a_path_or_a_password() {
        let address = Address::parse("ssh://me@[::1]:2222/").unwrap();
        assert_eq!((address.to_string().as_str(), address.host()), ("ssh://me@[::1]:2222", "::1"));
        for bad in
            ["far", "tcp://far", "ssh://", "ssh://-oProxyCommand=x", "ssh://-x@far", "ssh://a:b@far", "ssh://far/x"]
        {
            assert_eq!(Address::parse(bad), None, "{bad}");
        }
    }
}
