//! What the end-to-end suites share: a [`Sandbox`] for each test, and the [`lab`] with the real backends.
//!
//! ```text
//! on_every_backend!(a_service_answers);
//! fn a_service_answers(backend: Backend) {
//!     let sandbox = Sandbox::new(backend);
//!     let port = free_port();
//!     sandbox.stack(&r#"
//!         services:
//!           web:
//!             image: "@IMAGE@"
//!             command: ["@FIXTURE@", "{{.service.address}}", v1]
//!             ports: ["127.0.0.1:PORT:8080"]
//!     "#.replace("PORT", &port.to_string()));
//!     sandbox.run("start").ok();
//!     http::await_body(&sandbox.address("web", port, 8080), "/", "v1");
//! }
//! ```
//!
//! Helpers panic, with what is known, where a test should fail.

pub mod acme;
mod cleanup;
pub mod controller;
pub mod http;
pub mod lab;
mod load;
mod own_server;
mod ports;
mod process;
mod relay;
mod rerun;
mod sandbox;
pub mod server;
mod status;
mod terminal;
mod tls;
mod traffic;
mod wait;

pub use load::Load;
pub use own_server::OwnServer;
pub use ports::free_port;
pub use process::{Outcome, Running, is_alive, run, spawn};
pub use relay::Relay;
pub use rerun::{OUTER_ADDRESS, beside_systemd, in_own_network, is_rerun, on_small_disk, rerun_in};
pub use sandbox::{Backend, Sandbox, dedent, fixture, octoctl, repository, webserver};
pub use status::{InstanceStatus, ServiceStatus, Status};
pub use terminal::Terminal;
pub use traffic::{NGINX, Tally, Traffic, nginx_settings};
pub use wait::{PATIENCE, eventually, eventually_eq, eventually_ok};

/// Makes the tests `NAME::baremetal`, `NAME::docker` and `NAME::kubernetes` of each `fn NAME(Backend)`.
#[macro_export]
macro_rules! on_every_backend {
    ($($name:ident),+ $(,)?) => {
        $($crate::on_backends!($name: baremetal BareMetal, docker Docker, kubernetes Kubernetes);)+
    };
}

/// As [`on_every_backend!`], for what Kubernetes does without an agent or a front.
#[macro_export]
macro_rules! on_this_host {
    ($($name:ident),+ $(,)?) => {
        $($crate::on_backends!($name: baremetal BareMetal, docker Docker);)+
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! on_backends {
    ($name:ident: $($test:ident $backend:ident),+) => {
        mod $name {$(
            #[test]
            fn $test() {
                super::$name($crate::Backend::$backend);
            }
        )+}
    };
}

fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Opens a file whose lock all of this user's test processes share.
fn lock_file(name: &str) -> std::fs::File {
    let dir = std::env::temp_dir().join(format!("octo-test-locks-{}", nix::unistd::getuid()));
    std::fs::create_dir_all(&dir).expect("a folder for lock files");
    std::fs::File::create(dir.join(name)).expect("a lock file")
}
