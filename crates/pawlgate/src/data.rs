//! A node's data folder. It holds credentials and records, so only its owner can read it.

use std::{
    fs::{self, DirBuilder, File, OpenOptions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use base64::{Engine, engine::general_purpose::STANDARD};
use identity::Root;
use serde::{Deserialize, Serialize};

pub(crate) const DEFAULT: &str = ".pawlgate";
pub(crate) const SECRETS: &str = "secrets";
const ADMIN_FILE: &str = "admin.json";

/// How operator commands reach the control plane of `run`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Admin {
    pub(crate) control: String,
    pub(crate) token: String,
    pub(crate) tls_ca: Option<PathBuf>,
}

pub(crate) struct Folder {
    pub(crate) path: PathBuf,
    _lock: File,
}

impl Folder {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let create = || {
            let is_new = !path.exists();
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            if is_new {
                fs::write(path.join(".gitignore"), "*\n")?;
            }
            File::create(path.join("lock"))
        };
        let lock = create().with_context(|| format!("cannot use {} for data", path.display()))?;
        lock.try_lock()
            .map_err(|_| anyhow!("another pawlgate is using {}; give this one its own --data", path.display()))?;
        Ok(Self { path: path.to_owned(), _lock: lock })
    }

    /// A folder within, which is private even where this one existed before and is not.
    pub(crate) fn part(&self, name: &str) -> Result<PathBuf> {
        let path = self.path.join(name);
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&path)
            .with_context(|| format!("cannot create {}", path.display()))?;
        Ok(path)
    }

    /// The root secret of `run`, which is made at its first start.
    pub(crate) fn root(&self) -> Result<Root> {
        let file = self.path.join("secret");
        if !file.exists() {
            let mut secret = [0; 32];
            aws_lc_rs::rand::fill(&mut secret).map_err(|_| anyhow!("the system gives no random numbers"))?;
            write_private(&file, &STANDARD.encode(secret))?;
        }
        read_root(&file)
    }

    pub(crate) fn save_admin(&self, admin: &Admin) -> Result<()> {
        Ok(write_private(&self.path.join(ADMIN_FILE), &serde_json::to_string(admin)?)?)
    }
}

pub(crate) fn read_admin(folder: &Path) -> Result<Admin> {
    let text = fs::read(folder.join(ADMIN_FILE)).with_context(|| {
        format!(
            "no control plane is known in {}; give --data of a `pawlgate run`, or --control and --admin-token",
            folder.display()
        )
    })?;
    Ok(serde_json::from_slice(&text)?)
}

pub(crate) fn read_root(file: &Path) -> Result<Root> {
    let secret = fs::read(file).with_context(|| format!("cannot read the secret file {}", file.display()))?;
    Root::new(&secret).with_context(|| file.display().to_string())
}

pub(crate) fn write_private(path: &Path, text: &str) -> io::Result<()> {
    let draft = path.with_added_extension("new");
    let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    writeln!(file, "{text}")?;
    file.sync_all()?;
    fs::rename(draft, path)
}
