//! Confines a command. A process can only confine itself, so Pawlgate starts itself with [`SUBCOMMAND`], and that
//! becomes the command.

pub(crate) mod grants;
#[cfg(target_os = "linux")]
mod linux;

use std::{ffi::OsString, os::unix::process::CommandExt, path::PathBuf, process::Command};

pub use grants::held;
#[cfg(target_os = "linux")]
use linux::confine;
use policy::Sandbox;
use serde::{Deserialize, Serialize};

pub const SUBCOMMAND: &str = "--confined";
const MISSING: &str = "there is no sandbox on this system, which needs Linux 6.2 or later with Landlock; `sandbox: none` on the upstream runs it unconfined";

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Confinement {
    pub(crate) grants: Sandbox,
    /// Folders whose names can be listed, and no more.
    pub(crate) list: Vec<PathBuf>,
}

/// `words` are the confinement in JSON, the program and its arguments. Returns only if it fails.
pub fn run(mut words: impl Iterator<Item = OsString>) -> String {
    let confinement = words.next().and_then(|json| serde_json::from_slice(json.as_encoded_bytes()).ok());
    let Some((confinement, program)) = confinement.zip(words.next()) else {
        return "this is for Pawlgate's own use".into();
    };
    confine(&confinement)
        .err()
        .unwrap_or_else(|| format!("cannot run {}: {}", program.display(), Command::new(&program).args(words).exec()))
}

/// Says why, if nothing can be confined here.
pub(crate) fn check() -> Result<(), String> {
    // What a thread does to itself ends with it.
    std::thread::spawn(|| confine(&Confinement::default())).join().unwrap_or_else(|_| Err(MISSING.into()))
}

#[cfg(not(target_os = "linux"))]
fn confine(_: &Confinement) -> Result<(), String> {
    Err(MISSING.into())
}
