//! One redb file: the log, and a few named values. Every write is synced before it returns.

use std::{io, path::Path, sync::Arc};

use anyhow::{Context, ensure};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};
use serde::{Serialize, de::DeserializeOwned};

pub(super) const LOG: TableDefinition<u64, &[u8]> = TableDefinition::new("log");
const VALUES: TableDefinition<&str, &[u8]> = TableDefinition::new("values");
const FORMAT: &[u8] = b"1";

#[derive(Clone)]
pub(crate) struct Disk(Arc<Database>);

impl Disk {
    pub(crate) fn open(file: &Path) -> anyhow::Result<Self> {
        let database = Database::builder()
            .set_cache_size(4 << 20)
            .create(file)
            .with_context(|| format!("cannot open {}", file.display()))?;
        let transaction = database.begin_write()?;
        transaction.open_table(LOG)?;
        let mut values = transaction.open_table(VALUES)?;
        let is_known = values.get("format")?.is_none_or(|format| format.value() == FORMAT);
        ensure!(is_known, "{} is in a format that this version cannot read", file.display());
        values.insert("format", FORMAT)?;
        drop(values);
        transaction.commit()?;
        Ok(Self(Arc::new(database)))
    }

    /// Random, and made with the file. A node that has lost its disk is therefore a stranger to the
    /// group, and cannot vote a second time under its old name.
    pub(super) async fn node_id(&self) -> io::Result<u64> {
        if let Some(id) = self.get("id")? {
            return Ok(id);
        }
        let id = uuid::Uuid::now_v7().as_u64_pair().1 >> 16 & u64::from(u32::MAX) | 1 << 32;
        self.set("id", &id).await.map(|()| id)
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, name: &str) -> io::Result<Option<T>> {
        self.read(|transaction| {
            Ok(transaction
                .open_table(VALUES)?
                .get(name)?
                .map(|json| serde_json::from_slice(json.value()))
                .transpose()?)
        })
    }

    pub(crate) fn set<T: Serialize>(
        &self,
        name: &'static str,
        value: &T,
    ) -> impl Future<Output = io::Result<()>> + use<T> {
        let json = serde_json::to_vec(value);
        self.write(move |transaction| put(transaction, name, &json?))
    }

    pub(super) fn read<T>(&self, read: impl FnOnce(&redb::ReadTransaction) -> anyhow::Result<T>) -> io::Result<T> {
        self.0
            .begin_read()
            .map_err(anyhow::Error::from)
            .and_then(|transaction| read(&transaction))
            .map_err(io::Error::other)
    }

    /// Off the async workers: a sync takes milliseconds.
    pub(super) fn write<W>(&self, write: W) -> impl Future<Output = io::Result<()>> + use<W>
    where
        W: FnOnce(&WriteTransaction) -> anyhow::Result<()> + Send + 'static,
    {
        let database = Arc::clone(&self.0);
        let commit = move || {
            let transaction = database.begin_write()?;
            write(&transaction)?;
            anyhow::Ok(transaction.commit()?)
        };
        async { tokio::task::spawn_blocking(commit).await?.map_err(io::Error::other) }
    }
}

pub(super) fn put(transaction: &WriteTransaction, name: &str, json: &[u8]) -> anyhow::Result<()> {
    transaction.open_table(VALUES)?.insert(name, json)?;
    Ok(())
}
