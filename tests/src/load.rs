use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use octo_core::Timestamp;

use crate::http;

/// Clients that ask again and again, each time on a new connection.
pub struct Load {
    done: Arc<AtomicBool>,
    clients: Vec<JoinHandle<Vec<Result<String, String>>>>,
}

impl Load {
    /// Starts them on `HOST:PORT`, where the fixture answers.
    pub fn on(address: &str) -> Self {
        let done = Arc::new(AtomicBool::new(false));
        // The slow requests are those in flight when a replica is told to end.
        let clients = ["/", "/slow/200"].map(|path| {
            let (address, done) = (address.to_owned(), done.clone());
            let ask = move || {
                std::thread::sleep(Duration::from_millis(20));
                match http::get(&address, path) {
                    Ok(answer) if answer.status == 200 => Ok(answer.text()),
                    Ok(answer) => Err(format!("{}: {} {}", Timestamp::now(), answer.status, answer.text())),
                    Err(error) => Err(format!("{}: {error}", Timestamp::now())),
                }
            };
            std::thread::spawn(move || {
                std::iter::repeat_with(ask).take_while(|_| !done.load(Ordering::SeqCst)).collect()
            })
        });
        Self { done, clients: clients.into() }
    }

    /// Ends them, and gives each answer or the reason why there was none.
    pub fn finish(mut self) -> Vec<Result<String, String>> {
        self.done.store(true, Ordering::SeqCst);
        self.clients.drain(..).flat_map(|client| client.join().unwrap()).collect()
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.done.store(true, Ordering::SeqCst);
    }
}
