//! Postgres or SQLite. The store keeps rows and holds no policy logic. Each query is written once,
//! in the SQL that both understand; only the bulk insert and partitions differ.

mod activity;
mod append;
mod approvals;
mod chain;
mod nodes;
mod outbox;
mod pins;
mod policies;
mod row;
mod search;

use std::{borrow::Cow, path::Path, time::Duration};

use anyhow::Context;
pub use append::{Addition, RunUpdate, TallyUpdate};
pub use approvals::{ApprovalRow, Wanted};
pub use chain::{Link, PartRow};
use chrono::{DateTime, Utc};
pub(crate) use row::column;
pub use row::{Part, Row};
use sqlx::{
    ConnectOptions, PgPool, SqlitePool,
    migrate::MigrateError,
    postgres::{PgConnectOptions, PgPoolOptions},
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions},
};

/// An operator should hear quickly that the store is down.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Store(Pool);

#[derive(Clone)]
enum Pool {
    Postgres(PgPool),
    Sqlite(SqlitePool),
}

/// Compiles `$query` once for each kind of pool.
macro_rules! on_pool {
    ($store:expr, |$pool:ident| $query:expr) => {
        match &$store.0 {
            $crate::store::Pool::Postgres($pool) => $query,
            $crate::store::Pool::Sqlite($pool) => $query,
        }
    };
}
use on_pool;

impl Store {
    /// Does not connect yet. Where the URL names no `sslrootcert`, `extra_roots`, in PEM, stand in.
    pub fn postgres(url: &str, extra_roots: &[u8]) -> anyhow::Result<Self> {
        anyhow::ensure!(
            url.starts_with("postgres://") || url.starts_with("postgresql://"),
            "a Postgres URL begins with `postgres://`"
        );
        let mut options =
            url.parse::<PgConnectOptions>().context("the Postgres URL is malformed")?.application_name("pawlgate");
        if !extra_roots.is_empty() && !url.contains("sslrootcert") {
            options = options.ssl_root_cert_from_pem(extra_roots.into());
        }
        let options = options.disable_statement_logging().options([("client_min_messages", "warning")]);
        Ok(Self(Pool::Postgres(
            PgPoolOptions::new().max_connections(8).acquire_timeout(ACQUIRE_TIMEOUT).connect_lazy_with(options),
        )))
    }

    /// Brings the tables up to date. Several nodes may do so at once. The inner error is that the
    /// store cannot be reached, which may pass.
    pub async fn migrate(&self) -> anyhow::Result<anyhow::Result<()>> {
        let migrated = match &self.0 {
            Pool::Sqlite(pool) => sqlx::migrate!("./migrations/sqlite").run(pool).await,
            // On a connection of its own, whose error names the cause where a pool's would only say that it timed out.
            Pool::Postgres(pool) => match tokio::time::timeout(ACQUIRE_TIMEOUT, pool.connect_options().connect()).await
            {
                Ok(Ok(mut connection)) => {
                    sqlx::migrate!("./migrations/postgres").run_direct(None, &mut connection, false).await
                }
                Ok(Err(error)) => {
                    let cause =
                        error.as_database_error().map_or_else(|| error.to_string(), |refusal| refusal.message().into());
                    return Ok(Err(anyhow::anyhow!("cannot connect to Postgres: {cause}")));
                }
                Err(_) => return Ok(Err(anyhow::anyhow!("cannot connect to Postgres: it does not answer"))),
            },
        };
        migrated.map(Ok).map_err(explain)
    }

    /// [`Self::migrate`], for as long as it takes.
    pub(crate) async fn migrated(&self) -> anyhow::Result<()> {
        let mut is_logged = false;
        while let Err(error) = self.migrate().await? {
            if !std::mem::replace(&mut is_logged, true) {
                tracing::error!("halts and breakers work, and the rest waits: {error}");
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        Ok(())
    }

    pub async fn sqlite(file: &Path) -> anyhow::Result<Self> {
        let options =
            SqliteConnectOptions::new().filename(file).create_if_missing(true).journal_mode(SqliteJournalMode::Wal);
        let options = options
            .pragma("case_sensitive_like", "on")
            .busy_timeout(Duration::from_secs(30))
            .disable_statement_logging();
        let pool = SqlitePoolOptions::new().max_connections(4).connect_with(options).await;
        let pool = pool.with_context(|| format!("cannot open {}", file.display()))?;
        Ok(Self(Pool::Sqlite(pool)))
    }
}

fn explain(error: MigrateError) -> anyhow::Error {
    match error {
        MigrateError::VersionMissing(version) => {
            anyhow::anyhow!("the store is in format {version}, from a newer Pawlgate than this one")
        }
        other => anyhow::Error::new(other).context("cannot bring the store's tables up to date"),
    }
}

/// Postgres has no NUL in text, so the symbol for it stands in. JSON never holds a bare one.
fn text(text: &str) -> Cow<'_, str> {
    if text.contains('\0') { text.replace('\0', "␀").into() } else { text.into() }
}

/// Kept within the years that both stores can hold.
fn time(micros: i64) -> DateTime<Utc> {
    DateTime::from_timestamp_micros(micros.clamp(0, 253_402_300_799_000_000)).unwrap_or_default()
}
