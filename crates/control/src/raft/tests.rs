use openraft::{
    StorageError,
    testing::log::{StoreBuilder, Suite},
};
use tempfile::TempDir;

use super::*;

struct OnDisk;

impl StoreBuilder<Types, Disk, Machine, TempDir> for OnDisk {
    async fn build(&self) -> Result<(TempDir, Disk, Machine), StorageError<Types>> {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk::open(&folder.path().join("raft.redb")).unwrap();
        Ok((folder, disk.clone(), Machine::open(disk).await.unwrap()))
    }
}

#[tokio::test]
async fn the_storage_passes_the_suite_of_openraft() {
    Suite::test_all(OnDisk).await.unwrap();
}

#[tokio::test]
async fn a_newer_format_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    Disk::open(&folder.path().join("file")).unwrap().set("format", &2).await.unwrap();
    assert!(Disk::open(&folder.path().join("file")).err().unwrap().to_string().contains("format"));
}
