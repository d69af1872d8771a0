//! A publisher with a real GnuPG key.

use std::process::Command;

use octo_tests::http::Server;
use octo_tests::{Backend, Outcome, Running, Sandbox};

/// For `--faked-system-time`.
pub const LONG_AGO: &str = "20200101T000000";

pub struct Publisher {
    /// Its own, which also ends gpg's agent.
    sandbox: Sandbox,
    pub fingerprint: String,
}

impl Publisher {
    pub fn new() -> Self {
        Self::with_key("ed25519", "sign", "never")
    }

    /// With a key that was made [`LONG_AGO`].
    pub fn with_key(algorithm: &str, usage: &str, expires: &str) -> Self {
        let mut publisher = Self { sandbox: Sandbox::new(Backend::BareMetal), fingerprint: String::new() };
        publisher.gpg(
            &["--faked-system-time", LONG_AGO, "--quick-generate-key", "Acme <a@acme.test>", algorithm, usage, expires],
            b"",
        );
        let listed = publisher.gpg(&["--with-colons", "--list-keys"], b"").lines();
        publisher.fingerprint = listed.iter().find_map(|line| line.strip_prefix("fpr")).unwrap().replace(':', "");
        publisher
    }

    fn command(&self) -> Command {
        let mut command = self.sandbox.program("gpg");
        command.args(["--batch", "--yes", "--pinentry-mode", "loopback", "--passphrase", "", "--armor"]);
        command
    }

    pub fn gpg(&self, args: &[&str], input: &[u8]) -> Outcome {
        Running::with_input(self.command().args(args), input).wait().ok()
    }

    pub fn add_subkey(&self, expires: &str) {
        self.gpg(
            &["--faked-system-time", LONG_AGO, "--quick-add-key", &self.fingerprint, "ed25519", "sign", expires],
            b"",
        );
    }

    /// Revokes the key, or with `key 1` as `selection` its first subkey.
    pub fn revoke(&self, selection: &str) {
        let answers = format!("{selection}\nrevkey\ny\n1\n\ny\nsave\n");
        self.gpg(&["--command-fd", "0", "--edit-key", &self.fingerprint], answers.as_bytes());
    }

    pub fn key(&self) -> String {
        self.gpg(&["--export"], b"").stdout
    }

    pub fn sign(&self, content: &[u8], options: &[&str]) -> String {
        self.gpg(&[options, &["--detach-sign"]].concat(), content).stdout
    }

    /// Serves `content` and its signature, and gives the URL.
    pub fn publish(&self, server: &Server, path: &str, content: impl AsRef<[u8]>) -> String {
        server.serve(&format!("{path}.asc"), self.sign(content.as_ref(), &[]));
        server.serve(path, content.as_ref())
    }

    /// Has the user of `sandbox` trust the key as it is now.
    pub fn be_trusted(&self, sandbox: &Sandbox) {
        trust(sandbox, &self.key());
    }
}

pub fn trust(sandbox: &Sandbox, armored: &str) {
    let (trust, file) = (super::plugins(sandbox).trust(), sandbox.write_bytes("key.asc", armored.as_bytes()));
    for key in super::wait(trust.read(file.to_str().unwrap())).unwrap() {
        trust.add(&key).unwrap();
    }
}

/// A certificate for `localhost` and `vault` as `cert.pem` and `key.pem`, by the authority `ca.pem`.
pub fn certificates(sandbox: &Sandbox) {
    let script = "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
        $new -subj /CN=authority -keyout ca.key -out ca.pem
        $new -subj /CN=server -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
          -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:localhost,DNS:vault";
    octo_tests::run(sandbox.program("sh").args(["-ec", script])).ok();
}
