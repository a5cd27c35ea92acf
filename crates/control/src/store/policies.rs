use api::Version;
use chrono::{DateTime, Utc};
use sqlx::{Result, query, query_as, query_scalar};

use super::{Store, on_pool, text, time};

#[derive(sqlx::FromRow)]
struct VersionRow {
    policy: String,
    version: i64,
    author: String,
    message: String,
    restores: i64,
    shadow: bool,
    canary: i64,
    created_at: DateTime<Utc>,
    #[sqlx(default)]
    source: String,
}

impl VersionRow {
    fn split(self) -> (Version, String) {
        let Self { policy, version, author, message, restores, shadow, canary, created_at, source } = self;
        let (version, restores) = (version.cast_unsigned(), restores.cast_unsigned());
        (
            Version {
                policy,
                version,
                author,
                message,
                created_at_us: created_at.timestamp_micros(),
                restores,
                shadow,
                canary_percent: canary as u32,
            },
            source,
        )
    }
}

impl Store {
    pub async fn policies(&self) -> Result<Vec<String>> {
        let sql = "SELECT DISTINCT policy FROM policy_versions ORDER BY policy";
        on_pool!(self, |pool| query_scalar(sql).fetch_all(pool).await)
    }

    /// Returns false if that version exists already.
    pub async fn add_version(&self, version: &Version, source: &str) -> Result<bool> {
        let sql = "INSERT INTO policy_versions (policy, version, source, author, message, restores, created_at, shadow, canary)
                   VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) ON CONFLICT DO NOTHING";
        let added = on_pool!(self, |pool| {
            let insert = query(sql).bind(&version.policy).bind(version.version.cast_signed()).bind(source);
            let insert =
                insert.bind(text(&version.author)).bind(text(&version.message)).bind(version.restores.cast_signed());
            insert
                .bind(time(version.created_at_us))
                .bind(version.shadow)
                .bind(i64::from(version.canary_percent))
                .execute(pool)
                .await?
                .rows_affected()
        });
        Ok(added == 1)
    }

    /// The latest version and its text, if it is later than `version`.
    pub async fn latest_after(&self, policy: &str, version: u64) -> Result<Option<(Version, String)>> {
        self.one_version(
            "SELECT * FROM policy_versions WHERE policy = $1 AND version > $2 ORDER BY version DESC LIMIT 1",
            policy,
            version,
        )
        .await
    }

    /// The latest version before `version` that is no candidate, and its text.
    pub async fn live_before(&self, policy: &str, version: u64) -> Result<Option<(Version, String)>> {
        let sql = "SELECT * FROM policy_versions WHERE policy = $1 AND version < $2 AND NOT shadow AND canary = 0
                   ORDER BY version DESC LIMIT 1";
        self.one_version(sql, policy, version.min(i64::MAX.cast_unsigned())).await
    }

    /// Each version that has decided calls while `canary` was on canary, with its calls and its refusals.
    pub async fn tallies(&self, policy: &str, canary: u64) -> Result<Vec<(i64, i64, i64)>> {
        let sql = "SELECT version, calls, refused FROM canary_tallies WHERE policy = $1 AND canary = $2";
        on_pool!(self, |pool| query_as(sql).bind(policy).bind(canary.cast_signed()).fetch_all(pool).await)
    }

    pub async fn version(&self, policy: &str, version: u64) -> Result<Option<(Version, String)>> {
        self.one_version("SELECT * FROM policy_versions WHERE policy = $1 AND version = $2", policy, version).await
    }

    pub async fn history(&self, policy: &str) -> Result<Vec<Version>> {
        let sql = "SELECT policy, version, author, message, restores, created_at, shadow, canary FROM policy_versions WHERE policy = $1 ORDER BY version";
        let rows: Vec<VersionRow> = on_pool!(self, |pool| query_as(sql).bind(policy).fetch_all(pool).await?);
        Ok(rows.into_iter().map(|row| row.split().0).collect())
    }

    /// The policy, path and text of each file that `run` has published from.
    pub async fn watched_files(&self) -> Result<Vec<(String, String, String)>> {
        on_pool!(self, |pool| query_as("SELECT policy, path, source FROM watched_files").fetch_all(pool).await)
    }

    pub async fn save_watched_file(&self, policy: &str, path: &str, source: &str) -> Result<()> {
        let sql =
            "INSERT INTO watched_files VALUES ($1, $2, $3) ON CONFLICT (policy) DO UPDATE SET path = $2, source = $3";
        on_pool!(self, |pool| query(sql).bind(policy).bind(path).bind(source).execute(pool).await.map(drop))
    }
    async fn one_version(&self, sql: &'static str, policy: &str, version: u64) -> Result<Option<(Version, String)>> {
        let row: Option<VersionRow> =
            on_pool!(self, |pool| query_as(sql).bind(policy).bind(version.cast_signed()).fetch_optional(pool).await?);
        Ok(row.map(VersionRow::split))
    }
}
