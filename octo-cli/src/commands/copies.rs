//! `copies`.

use std::io::IsTerminal;
use std::path::PathBuf;

use octo_core::config::COPY_SEPARATOR;
use octo_core::engine::CopyListing;
use octo_core::plugin::Prompter;
use octo_core::{Error, Result};

use super::Session;
use crate::args::{Command, Copies, Json};
use crate::console::style::{few, is_yes};
use crate::console::table::{cell, table};

/// The copy of this stack that `copies remove` names, which the files must be read as.
pub fn copy_to_remove(command: &Command) -> Option<String> {
    let Command::Copies { command: Some(Copies::Remove { name }), .. } = command else { return None };
    name.clone().filter(|name| !name.contains(COPY_SEPARATOR))
}

/// What to do about a copy that has been started from another folder since this host did.
#[derive(Clone, Copy, PartialEq)]
enum Takeover {
    Respect,
    Ignore,
}

impl Session {
    pub(super) async fn copies(&self, command: Option<Copies>, json: Json) -> Result<()> {
        match command {
            None => self.list_copies(json),
            Some(Copies::Prune { yes }) => self.prune_copies(yes).await,
            Some(Copies::Remove { name: Some(project) }) if project.contains(COPY_SEPARATOR) => {
                let named = Vec::from_iter(self.engine.copies().into_iter().filter(|copy| copy.project == project));
                match named.as_slice() {
                    [copy] => self.interruptible(self.remove_listed(copy, Takeover::Ignore)).await,
                    [] => Err(Error::not_found(format!("this host knows no copy {project}"))
                        .with_hint("`octoctl copies` lists them")),
                    _ => Err(Error::usage(format!("there is a copy {project} on several destinations"))
                        .with_hint("run `octoctl copies remove NAME` in its folder, with the options that started it")),
                }
            }
            Some(Copies::Remove { .. }) => {
                let deployment = self.attach(&[]).await?;
                self.interruptible(deployment.remove_copy()).await?;
                self.summary(&format!("Removed {}, with its data.", deployment.project()))
            }
        }
    }

    fn list_copies(&self, json: Json) -> Result<()> {
        let copies = self.engine.copies();
        if json.on {
            return self.console.json(&copies);
        }
        let row = |copy: &CopyListing| {
            let ports = Vec::from_iter(copy.ports.iter().map(|(fixed, own)| format!("{own} for {fixed}")));
            let folder = format!("{}{}", copy.dir.display(), if copy.gone { " (gone)" } else { "" });
            [&copy.name, &copy.project, &few(&ports), &copy.destination, &folder].map(cell)
        };
        let headings = ["COPY", "PROJECT", "PORTS", "DESTINATION", "FOLDER"];
        self.console.write(table(headings, copies.iter().map(row), self.console.palette()))
    }

    async fn prune_copies(&self, yes: bool) -> Result<()> {
        let gone = Vec::from_iter(self.engine.copies().into_iter().filter(|copy| copy.gone));
        if gone.is_empty() {
            self.summary("No copy has lost its folder.")?;
        }
        let remove_all = async {
            let mut failures = vec![];
            for copy in &gone {
                if copy.removed || yes || self.confirm_loss(copy).await? {
                    // One whose destination is away must not keep the others.
                    let removed = self.remove_listed(copy, Takeover::Respect).await;
                    failures.extend(removed.err().map(|error| error.context(&copy.project)));
                }
            }
            self.engine.forget_lost_worktrees()?;
            Error::all(failures)
        };
        self.interruptible(remove_all).await
    }

    /// Asks whether a copy may go whose folder isn't known to have been deleted.
    async fn confirm_loss(&self, copy: &CopyListing) -> Result<bool> {
        let project = &copy.project;
        let doubt = format!("{} may have been moved, or be on a disk that is away", copy.dir.display());
        if std::io::stdin().is_terminal() {
            let answer = self.console.ask(&format!("{doubt}. Remove {project}, with its data? [y/N]"), false).await?;
            return Ok(is_yes(&answer));
        }
        self.summary(&format!("Left {project}: {doubt}. `octoctl copies remove {project}` or --yes removes it."))?;
        Ok(false)
    }

    async fn remove_listed(&self, copy: &CopyListing, takeover: Takeover) -> Result<()> {
        let respects = takeover == Takeover::Respect;
        let taker: Option<PathBuf> = match self.engine.reopen(&copy.state_dir).await {
            #[cfg(feature = "baremetal")]
            Err(error) if let Some(address) = error.server() => {
                let server = self.server(address.clone(), self.engine.pack_nothing(&address));
                let listed: Vec<CopyListing> = server.ask(&["copies", "--json"]).await?;
                // That login may have containers of the same name, on an engine or cluster.
                let there = listed.iter().find(|it| it.project == copy.project && it.operator == copy.operator);
                let taker = there.map(|it| &it.started_from).filter(|dir| respects && **dir != copy.started_from);
                if there.is_some() && taker.is_none() {
                    server.output_of(&["copies", "remove", "--", &copy.project]).await?;
                }
                if taker.is_none() {
                    self.engine.forget_copy(copy)?;
                }
                taker.cloned()
            }
            opened => {
                let deployment = opened?;
                let taker = if respects { deployment.taken_over_by().await? } else { None };
                if taker.is_none() {
                    deployment.remove_copy().await?;
                }
                taker
            }
        };
        let Some(dir) = taker else { return self.summary(&format!("Removed {}, with its data.", copy.project)) };
        self.engine.forget_copy(copy)?;
        self.summary(&format!("Left {}: it has been started from {} since.", copy.project, dir.display()))
    }
}
