//! `secrets`.

use octo_core::Result;

use super::Session;
use crate::args::{Json, Secrets};
use crate::console::table::{cell, table};

impl Session {
    pub(super) async fn secrets(&self, command: Secrets) -> Result<()> {
        let (project, console) = (self.load(&[]).await?, &self.console);
        match command {
            Secrets::List(json) if json.on => console.json(&project.secrets()),
            Secrets::List(_) => {
                let secrets = project.secrets().into_iter();
                let rows =
                    secrets.map(|secret| [cell(secret.name), cell(secret.source), cell(secret.services.join(", "))]);
                console.write(table(["SECRET", "SOURCE", "SERVICES"], rows, console.palette()))
            }
            Secrets::Get { name, .. } => match self.interruptible(project.secret(&name)).await? {
                value if console.is_terminal() => console.document(&String::from_utf8_lossy(&value)),
                // A file or a program gets exactly the value.
                value => console.write(value),
            },
            Secrets::Rotate { names, force, wait } => {
                let mut options = self.options(&wait)?;
                options.rotate = names;
                options.force_rotate = force;
                self.applied(project.deployment(), &project.apply(&options).await?, Json { on: false })
            }
        }
    }
}
