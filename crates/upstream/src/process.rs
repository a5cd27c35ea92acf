//! Starts a command, and ends it with all that it has started.

use std::{path::PathBuf, process::Stdio, sync::Arc, time::Duration};

use content::Masker;
use identity::Caller;
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use parking_lot::Mutex;
use policy::Command;
use tokio::{
    io::AsyncReadExt,
    process::{Child, ChildStderr, ChildStdin, ChildStdout},
    task::JoinHandle,
};

use crate::{credentials::Credentials, sandbox};

const LAST_WORDS: usize = 4096;

pub struct Launcher {
    /// Pawlgate's own binary.
    pub binary: PathBuf,
    /// The node's data, secrets, key and policy file.
    pub private: Vec<PathBuf>,
}

pub(crate) struct Process {
    /// Never waited for before its group is killed, so that the id stays its own.
    child: Child,
    /// The end of its standard error.
    said: Arc<Mutex<Vec<u8>>>,
    listening: JoinHandle<()>,
    masker: Masker,
}

impl Launcher {
    pub(crate) fn start(
        &self,
        command: &Command,
        credentials: &Credentials,
        caller: &Caller,
    ) -> Result<(Process, ChildStdin, ChildStdout), String> {
        let resolve = |text| credentials.resolve(text, caller);
        let inherited = [("PATH".into(), std::env::var("PATH").unwrap_or_default()), ("LANG".into(), "C.UTF-8".into())];
        let own = command.env.iter().map(|(name, value)| Ok((name.clone(), resolve(value)?)));
        let env: Vec<(String, String)> = inherited.into_iter().map(Ok).chain(own).collect::<Result<_, String>>()?;
        let words = command.words.iter().map(resolve).collect::<Result<Vec<_>, _>>()?;
        let (name, arguments) = words.split_first().ok_or("the command is empty")?;
        let cwd = std::path::absolute(command.cwd.clone().unwrap_or(".".into())).unwrap_or_default();
        let path = env.iter().rfind(|(name, _)| name == "PATH").map(|(_, path)| path);
        let program = which::which_in(name, path, &cwd).map_err(|_| format!("there is no program `{name}`"))?;
        let mut start = tokio::process::Command::new(if command.sandbox.is_some() { &self.binary } else { &program });
        if let Some(written) = &command.sandbox {
            let confinement = sandbox::grants::of(written, &program, arguments, &cwd, &self.private)?;
            start
                .args([sandbox::SUBCOMMAND, &serde_json::to_string(&confinement).map_err(|error| error.to_string())?])
                .arg(&program);
        }
        start.args(arguments).env_clear().envs(env).current_dir(&cwd).process_group(0);
        let mut child = start
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .map_err(|error| format!("cannot start `{name}` in {}: {error}", cwd.display()))?;
        let ((input, output), errors) =
            child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take()).ok_or("it has no pipes")?;
        let (said, secrets) = (Arc::default(), credentials.all_secrets(caller));
        let masker = Masker::new(secrets.iter().map(String::as_str)).map_err(|error| error.to_string())?;
        Ok((Process { child, listening: tokio::spawn(listen(errors, Arc::clone(&said))), said, masker }, input, output))
    }
}

impl Process {
    /// For the record of why it ended.
    pub(crate) async fn last_words(&self) -> String {
        for _ in (0..20).take_while(|_| !self.listening.is_finished()) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let said = String::from_utf8_lossy(&self.said.lock()).into_owned();
        let masked = self.masker.text(said.trim());
        masked.split_at(masked.ceil_char_boundary(masked.len().saturating_sub(1000))).1.into()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.listening.abort();
        self.child.id().map(|id| killpg(Pid::from_raw(id.cast_signed()), Signal::SIGKILL));
    }
}

async fn listen(mut errors: ChildStderr, said: Arc<Mutex<Vec<u8>>>) {
    let mut chunk = vec![0; LAST_WORDS];
    while let Ok(length @ 1..) = errors.read(&mut chunk).await {
        let mut said = said.lock();
        said.extend(chunk.iter().take(length));
        let excess = said.len().saturating_sub(LAST_WORDS);
        said.drain(..excess);
    }
}
