//! `embedding DIR…` starts the stacks in those folders side by side, and prints their status and logs.

use futures::{TryStreamExt, future::try_join_all};
use octo_core::{Engine, Environment, Source, engine::ApplyOptions, event::Reporter, operator::LogOptions};
use octo_op_baremetal::{BareMetal, Launcher};
use octo_plugin::Standard;

type Result = std::result::Result<(), Box<dyn std::error::Error>>;

pub fn main() -> Result {
    let launcher = Launcher::hook(); // First: the services' supervisor is this program, run again.
    let engine = Engine::new(Environment::from_process())?.with_operator(BareMetal::new(launcher));
    let engine = Standard::add_to(engine).with_reporter(Reporter::new(|progress| eprintln!("{progress:?}")));
    let stacks = try_join_all(std::env::args().skip(1).map(|dir| start(&engine, dir)));
    futures::executor::block_on(stacks).map(drop) // Any executor will do.
}

async fn start(engine: &Engine, dir: String) -> Result {
    let project = engine.load(&Source::in_dir(dir)).await?;
    let (name, options) = (&project.stack().name, ApplyOptions::default()); // `options.cancel` ends a change early.
    println!("{name}: {} to change", project.plan(&options).await?.changes().count());
    println!("{name}: revision {}", project.apply(&options).await?.revision);
    for service in project.deployment().status(&[]).await?.services {
        println!("{name}: {} is {}", service.name, service.state);
    }
    let mut logs = project.deployment().logs(&[], &LogOptions::default()).await?;
    while let Some(log) = logs.try_next().await? {
        println!("{name}: {} said {}", log.label, String::from_utf8_lossy(&log.line.bytes));
    }
    Ok(())
}
