use std::{
    env,
    fs::{self, OpenOptions},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
};

use anyhow::{Context, Result, bail};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

/// Finds a program on `PATH`, or where Debian and Homebrew keep those that they leave off it.
pub fn find_program(name: &str) -> Result<PathBuf> {
    let within =
        |folder: &str| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path().join("bin"));
    let mut elsewhere: Vec<_> =
        ["/usr/lib/postgresql", "/opt/homebrew/opt", "/usr/local/opt"].into_iter().flat_map(within).collect();
    elsewhere.sort_by(|a, b| b.cmp(a));
    let path = env::var_os("PATH").unwrap_or_default();
    let mut candidates =
        env::split_paths(&path).chain(elsewhere).chain(["/usr/sbin".into()]).map(|folder| folder.join(name));
    candidates.find(|file| file.is_file()).with_context(|| format!("`{name}` is not installed"))
}

/// A child whose output goes to a log file. It can be started again with the same command.
pub struct Process {
    command: Command,
    child: Child,
    log: PathBuf,
    /// What ends it and its own children at once.
    end_with: Signal,
}

impl Process {
    pub fn spawn(mut command: Command, log: &Path) -> Result<Self> {
        let file = OpenOptions::new().create(true).append(true).open(log)?;
        command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file);
        let child = command.spawn().with_context(|| format!("cannot start {}", command.get_program().display()))?;
        Ok(Self { command, child, log: log.to_owned(), end_with: Signal::SIGKILL })
    }

    pub(crate) fn ending_with(mut self, signal: Signal) -> Self {
        self.end_with = signal;
        self
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// Waits until `is_ready`. If the process ends first, the error holds its log.
    pub fn wait_until(&mut self, mut is_ready: impl FnMut(&Self) -> bool) -> Result<()> {
        let name = self.command.get_program().display().to_string();
        let waited = crate::wait_for(&name, || match self.child.try_wait()? {
            _ if is_ready(self) => Ok(Some(())),
            Some(status) => bail!("{name} ended with {status}"),
            None => Ok(None),
        });
        waited.with_context(|| self.log())
    }

    pub fn freeze(&mut self) {
        self.signal(Signal::SIGSTOP);
    }

    pub fn thaw(&mut self) {
        self.signal(Signal::SIGCONT);
    }

    /// Asks it to stop, and waits until it has.
    pub fn terminate(&mut self) -> Result<ExitStatus> {
        self.signal(Signal::SIGTERM);
        Ok(self.child.wait()?)
    }

    /// Ends it without warning.
    pub fn kill(&mut self) {
        self.signal(self.end_with);
        self.thaw();
        self.child.wait().ok();
    }

    pub fn restart(&mut self) -> Result<()> {
        self.kill();
        self.child = self.command.spawn()?;
        Ok(())
    }

    fn signal(&mut self, signal: Signal) {
        // Once it has been waited for, its id may be another's.
        if !self.has_ended() {
            kill(Pid::from_raw(self.child.id().cast_signed()), signal).ok();
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
