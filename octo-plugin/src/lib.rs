//! Tools, built-in checks, downloads, signatures, Vault, executable operators and the front for OctoCompose.
//!
//! Give the engine a [`Standard`]. [`operator::serve`] turns a Rust operator into an executable one.
//!
//! Executable tools and operators, and the checks of a TCP port, are always there. These cargo features add the rest,
//! and are on by default:
//!
//! | feature | adds |
//! |---|---|
//! | `http` | `check-server-url` and `check-grpc`, without TLS |
//! | `https` | those with TLS; remote files and the programs of `repos`, with their signatures; Vault; webhooks |
//! | `front` | the proxy in front of a service's replicas |

mod checks;
#[cfg(feature = "front")]
pub mod front;
pub mod operator;
mod process;
#[cfg(feature = "https")]
mod remote;
#[cfg(feature = "http")]
mod request;
mod standard;

use octo_core::plugin::ToolOutput;

#[cfg(feature = "https")]
pub use remote::trust::{Key, Trust};
pub use standard::Standard;

fn tool_output(status: i32, stdout: String, stderr: String) -> ToolOutput {
    let mut output = ToolOutput::default();
    (output.status, output.stdout, output.stderr) = (status, stdout, stderr);
    output
}

/// Runs file or CPU work off the async threads.
#[cfg(any(feature = "front", feature = "https"))]
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> octo_core::Result<T> + Send + 'static,
) -> octo_core::Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(octo_core::Error::failed)?
}

/// Locks a mutex whose data stays valid even if a holder panicked.
fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
