use std::{os::unix::process::CommandExt, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::signal::Signal,
    unistd::{User, geteuid},
};
use tempfile::TempDir;

use crate::{Process, find_program, free_port};

const READY: &str = "database system is ready to accept connections";

pub struct Postgres {
    pub url: String,
    pub process: Process,
    _folder: TempDir,
}

impl Postgres {
    /// `settings` are given as `name=value`.
    pub fn start(settings: &[&str]) -> Result<Self> {
        let (folder, port) = (tempfile::Builder::new().prefix("pawlgate-postgres-").tempdir()?, free_port());
        Self::give_to_its_user(folder.path())?;
        let owner = owner()?;
        let command = |program: &str| {
            let mut command = Command::new(find_program(program)?);
            command.current_dir(folder.path()).args(["-D", "data"]).env("LC_ALL", "C");
            if let Some(owner) = &owner {
                command.uid(owner.uid.as_raw()).gid(owner.gid.as_raw());
            }
            anyhow::Ok(command)
        };
        let made = command("initdb")?.args(["-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync"]).output()?;
        ensure!(made.status.success(), "initdb failed: {}", String::from_utf8_lossy(&made.stderr));

        let mut server = command("postgres")?;
        server
            .args(["-h", "127.0.0.1", "-p", &port.to_string(), "-k", ""])
            .args(settings.iter().flat_map(|setting| ["-c", setting]));
        let mut process = Process::spawn(server, &folder.path().join("log"))?.ending_with(Signal::SIGQUIT);
        process.wait_until(|process| process.log().contains(READY))?;
        Ok(Self { url: format!("postgres://postgres@127.0.0.1:{port}/postgres"), process, _folder: folder })
    }

    pub fn give_to_its_user(path: &Path) -> Result<()> {
        Ok(std::os::unix::fs::chown(path, owner()?.map(|owner| owner.uid.as_raw()), None)?)
    }

    pub fn restart(&mut self) -> Result<()> {
        let starts = self.process.log().matches(READY).count();
        self.process.restart()?;
        self.process.wait_until(|process| process.log().matches(READY).count() > starts)
    }
}

/// Postgres will not run as root.
fn owner() -> Result<Option<User>> {
    geteuid().is_root().then(|| User::from_name("nobody")?.context("there is no user `nobody`")).transpose()
}
