//! `trust`.

use std::io::IsTerminal;

use octo_core::plugin::Prompter;
use octo_core::{Error, Result};
use octo_plugin::{Key, Standard};

use super::Session;
use crate::args::Trust;
use crate::console::style::{Tone, is_yes, local_time, one_line, plural};
use crate::console::table::{cell, table, toned};

impl Session {
    pub(super) async fn trust(&self, command: Trust) -> Result<()> {
        let trust = Standard::new(self.engine.environment(), self.engine.state_dir()).trust();
        let add = |key: &Key| trust.add(key).and_then(|()| self.summary(&format!("Trusted {}.", describe(key))));
        match command {
            Trust::Add { key, .. } => trust.read(&key).await?.iter().try_for_each(add),
            Trust::Remove { fingerprint } => {
                self.summary(&format!("Removed {}.", describe(&trust.remove(&fingerprint)?)))
            }
            Trust::List(json) if json.on => self.console.json(&trust.list()?),
            Trust::List(_) => {
                let rows = trust.list()?.into_iter().map(|key| {
                    let expires = match key.expires {
                        _ if key.revoked => toned("revoked", Tone::Bad),
                        time => cell(time.map_or("never".to_owned(), local_time)),
                    };
                    [cell(&key.fingerprint), expires, cell(key.user_ids.join(", "))]
                });
                self.console.write(table(["FINGERPRINT", "EXPIRES", "OWNER"], rows, self.console.palette()))
            }
            // A file that has become trusted may name further keys.
            Trust::All { yes } => {
                let (mut seen, mut added) = (vec![], 0);
                loop {
                    let mut new: Vec<Key> = vec![];
                    let trusted = trust.list()?;
                    for url in self.engine.publisher_keys(&self.source).await? {
                        if seen.contains(&url) {
                            continue;
                        }
                        for key in trust.read(&url).await? {
                            let same = |other: &Key| other.fingerprint == key.fingerprint;
                            if trusted.iter().any(same) && !trust.is_new_at_its_url(&key)? {
                                // It may bring a later expiry, or a revocation.
                                trust.add(&key)?;
                            } else {
                                self.console.line(format!(
                                    "{}\n  from {}",
                                    one_line(&describe(&key)),
                                    one_line(&url)
                                ))?;
                                new.push(key);
                            }
                        }
                        seen.push(url);
                    }
                    match (new.len(), added) {
                        (0, 0) if seen.is_empty() => return self.summary("No include names a `key`."),
                        (0, 0) => return self.summary("All keys that the includes name are trusted already."),
                        (0, _) => return Ok(()),
                        (count, _) if !yes => self.confirm(&format!("Trust {}? [y/N]", plural(count, "key"))).await?,
                        _ => {}
                    }
                    new.iter().try_for_each(add)?;
                    added += new.len();
                }
            }
        }
    }

    async fn confirm(&self, question: &str) -> Result<()> {
        let answer = if std::io::stdin().is_terminal() {
            self.console.ask(question, false).await?
        } else {
            self.console.note(question);
            std::io::stdin().lines().next().and_then(|line| line.ok()).unwrap_or_default()
        };
        match is_yes(&answer) {
            true => Ok(()),
            false => Err(Error::failed("the keys were not trusted")
                .with_hint("compare the fingerprints with the publisher's, then answer `y` or give `--yes`")),
        }
    }
}

fn describe(key: &Key) -> String {
    format!("{} ({}){}", key.fingerprint, key.user_ids.join(", "), if key.revoked { ", which is revoked" } else { "" })
}
