//! The node's credential. It is kept on disk, so that a restart works after the join token has expired.

use std::{
    fs::{self, OpenOptions},
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use api::RegisterRequest;
use parking_lot::Mutex;
use tonic::{Status, transport::Channel};

pub(super) struct Credential {
    join_token: String,
    file: PathBuf,
    /// The file's first line. A node that is given another join token joins anew.
    joined_with: String,
    held: Mutex<Option<String>>,
}

impl Credential {
    pub(super) fn new(data: &Path, join_token: String) -> Self {
        let file = data.join("node-credential");
        let joined_with = format!("pawlgate-node 1 {}\n", blake3::hash(join_token.trim().as_bytes()));
        let held = fs::read_to_string(&file).ok().and_then(|saved| saved.strip_prefix(&joined_with).map(String::from));
        Self { join_token, file, joined_with, held: Mutex::new(held) }
    }

    pub(super) async fn get(&self, control: &Channel) -> Result<String, Status> {
        if let Some(held) = self.held.lock().clone() {
            return Ok(held);
        }
        let credential =
            super::client(control, &self.join_token)?.register(RegisterRequest {}).await?.into_inner().credential;
        self.replace(&credential);
        Ok(credential)
    }

    pub(super) fn replace(&self, credential: &str) {
        *self.held.lock() = Some(credential.into());
        let draft = self.file.with_extension("new");
        let file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft);
        let written = file.and_then(|mut file| write!(file, "{}{credential}", self.joined_with));
        if let Err(error) = written.and_then(|()| fs::rename(&draft, &self.file)) {
            tracing::warn!(%error, "cannot save the node credential; the next start will need a live join token");
        }
    }

    pub(super) fn forget(&self) {
        *self.held.lock() = None;
    }
}
